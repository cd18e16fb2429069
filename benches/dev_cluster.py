"""A `dev` cluster for a benchmark, and what its processes use."""

import contextlib
import json
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 60


def cpu_seconds(pids: list[int]) -> float:
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def proc(pid: int, name: str) -> str:
    return Path(f"/proc/{pid}/{name}").read_text()


def stat_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the third on."""
    return proc(pid, "stat").rpartition(") ")[2].split()


@dataclass
class Cluster:
    binary: str
    folder: Path
    pid: int
    ready_seconds: float

    def processes(self) -> list[int]:
        found = [self.pid]
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if int(stat_fields(pid)[1]) == self.pid:
                    found.append(pid)
        return found

    def status(self) -> Any:
        command = [self.binary, "status", "--json", "--config", f"{self.folder}/client.toml"]
        return json.loads(subprocess.check_output(command, timeout=TIMEOUT_SECONDS))


@contextlib.contextmanager
def cluster(binary: str, parent: Path, size: str = "16GiB") -> Iterator[Cluster]:
    """A new cluster that is mounted on `a` and `b` in its folder."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        command = [binary, "dev", "--dir", folder, "--size", size]
        command += ["--mount", f"{folder}/a", "--mount", f"{folder}/b"]
        began = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as dev:
            assert dev.stdout and dev.stderr
            try:
                spoke, _, _ = select.select([dev.stdout], [], [], TIMEOUT_SECONDS)
                if not spoke or b"mounted on" not in dev.stdout.readline():
                    dev.terminate()
                    raise OSError(f"dev did not mount: {dev.stderr.read().decode().strip()}")
                yield Cluster(binary, Path(folder), dev.pid, time.monotonic() - began)
            finally:
                dev.terminate()
