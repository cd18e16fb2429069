"""Tells Prometheus how long a training loop waits for its data, and how busy the GPUs are.

    for batch in sluicefs.monitor.Watched(loader, port=9400):
        ...

It needs `prometheus-client`, and for the GPUs `nvidia-ml-py`. The data may be on any file system.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar, cast

from prometheus_client import REGISTRY, Histogram, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

Batch = TypeVar("Batch")

_SECONDS = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_WAIT = Histogram(
    "sluicefs_loader_wait_seconds", "The wait for each batch", ["loader"], buckets=_SECONDS
)
_STEP = Histogram(
    "sluicefs_loader_step_seconds", "The time spent on each batch", ["loader"], buckets=_SECONDS
)
_STARTING = threading.Lock()


class _Gpus(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            import pynvml
        except ImportError:
            return
        busy = GaugeMetricFamily(
            "sluicefs_gpu_utilization_ratio",
            "The share of NVML's last sample in which a kernel ran",
            labels=["gpu", "uuid"],
        )
        with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            for index in range(pynvml.nvmlDeviceGetCount()):
                # A GPU in MIG mode has no such figure.
                with contextlib.suppress(pynvml.NVMLError):
                    gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                    percent = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu
                    busy.add_metric([str(index), pynvml.nvmlDeviceGetUUID(gpu)], percent / 100)
        yield busy


REGISTRY.register(_Gpus())


@functools.cache
def _serve(address: str, port: int) -> None:
    try:
        start_http_server(port, address)
    except OSError as error:
        why = f"can't serve metrics on {address} port {port}: {error.strerror}"
        raise OSError(error.errno, why) from None


class Watched(Generic[Batch]):
    """A loader, or any iterable, that gives the same batches and times them.

    `name` labels its metrics. They are in `prometheus_client`'s default registry. With a `port`,
    that is also served over HTTP, on `port + $LOCAL_RANK`, so that a host's ranks don't collide.
    """

    def __init__(
        self,
        loader: Iterable[Batch],
        name: str = "train",
        *,
        port: int | None = None,
        address: str = "0.0.0.0",
    ) -> None:
        self.loader, self.name = loader, name
        if port is not None:
            with _STARTING:
                _serve(address, port + int(os.environ.get("LOCAL_RANK") or 0))

    def __iter__(self) -> Iterator[Batch]:
        wait, step = _WAIT.labels(self.name), _STEP.labels(self.name)
        asked = time.perf_counter()
        for batch in self.loader:
            given = time.perf_counter()
            wait.observe(given - asked)
            yield batch
            asked = time.perf_counter()
            step.observe(asked - given)

    def __len__(self) -> int:
        return len(cast(Sized, self.loader))

    def __getattr__(self, name: str) -> Any:
        # A copy is asked for attributes before it has any.
        return getattr(object.__getattribute__(self, "loader"), name)
