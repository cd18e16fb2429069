import contextlib
import copy
import errno
import os
import socket
import threading
import time
import urllib.request
from types import SimpleNamespace

import pynvml
import pytest
import torch
from nodes import stopped
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families
from sluicefs.monitor import Watched

FILES = 24


def scrape(port, name):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {it.name: it.value for it in samples if it.labels == {"loader": name}}


class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with self.paths[index].open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return len(file.read())


@contextlib.contextmanager
def throttled():
    """The nodes run for a moment, three times a second."""
    done = threading.Event()

    def throttle():
        while not done.wait(0.003):
            with stopped():
                time.sleep(0.3)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_the_wait_is_scraped_and_rises_when_storage_is_throttled(fs, folder, mounted, monkeypatch):
    for number in range(FILES):
        fs.write_from(f"{folder}/{number}", os.urandom(2 << 20))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"port {port}") as refusal:
            Watched([], port=port, address="127.0.0.1")
        assert refusal.value.errno == errno.EADDRINUSE
    monkeypatch.setenv("LOCAL_RANK", "3")
    loader = torch.utils.data.DataLoader(Files(mounted), 2, num_workers=1, persistent_workers=True)
    list(loader)
    waits = []
    for name, storage in [("free", contextlib.nullcontext), ('slow "\n', throttled)]:
        watched = Watched(loader, name, port=port - 3, address="127.0.0.1")
        with storage():
            assert sum(int(sizes.sum()) for sizes in watched) == FILES << 21
        found = scrape(port, name)
        assert found["sluicefs_loader_wait_seconds_count"] == len(watched) == FILES // 2
        assert found["sluicefs_loader_step_seconds_count"] == FILES // 2
        waits.append(found["sluicefs_loader_wait_seconds_sum"])
    print("waits:", waits)
    assert waits[1] > 2 * waits[0]
    assert copy.copy(watched).dataset is loader.dataset


def test_each_gpu_that_nvml_can_measure_has_its_figure(monkeypatch):
    def rates(gpu):
        if gpu == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=85)

    for name, double in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUUID": "GPU-{}".format,
        "nvmlDeviceGetUtilizationRates": rates,
    }.items():
        monkeypatch.setattr(pynvml, name, double)
    labels = ({"gpu": str(gpu), "uuid": f"GPU-{gpu}"} for gpu in (0, 1))
    found = [REGISTRY.get_sample_value("sluicefs_gpu_utilization_ratio", it) for it in labels]
    assert found == [None, 0.85]
