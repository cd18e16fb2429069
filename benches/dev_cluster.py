"""A `dev` cluster for a benchmark, and what its processes use."""

import argparse
import contextlib
import json
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BRIDGE = Path(__file__).resolve().parents[1] / "tests/bridge"
TIMEOUT_SECONDS = 60
MIB = 1 << 20
GIB = 1 << 30
# Each MiB of a file starts at its own place in here, so that a misplaced one shows.
POOL = memoryview(random.Random(0).randbytes(9 * MIB))


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, timeout=900)


def cpu_seconds(pids: list[int]) -> float:
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def proc(pid: int, name: str) -> str:
    return Path(f"/proc/{pid}/{name}").read_text()


@dataclass
class Cluster:
    binary: str
    folder: Path
    pid: int
    ready_seconds: float

    def processes(self) -> list[int]:
        found = [self.pid]
        for pid in found:
            found.extend(map(int, proc(pid, f"task/{pid}/children").split()))
        return found

    def status(self) -> Any:
        command = [self.binary, "status", "--json", "--config", f"{self.folder}/client.toml"]
        return json.loads(subprocess.check_output(command, timeout=TIMEOUT_SECONDS))


@contextlib.contextmanager
def cluster_in(
    binary: str, folder: Path, size: str = "16GiB", protection: str = "3x"
) -> Iterator[Cluster]:
    """The cluster of that folder, which is made if it has none. It is mounted on `a` and `b`."""
    command = [binary, "dev", f"--dir={folder}", "--size", size, "--protection", protection]
    command += ["--mount", f"{folder}/a", "--mount", f"{folder}/b"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as dev:
        assert dev.stdout and dev.stderr
        try:
            spoke, _, _ = select.select([dev.stdout], [], [], TIMEOUT_SECONDS)
            if not spoke or b"mounted on" not in dev.stdout.readline():
                dev.terminate()
                raise OSError(f"dev did not mount: {dev.stderr.read().decode().strip()}")
            yield Cluster(binary, folder, dev.pid, time.monotonic() - began)
        finally:
            dev.terminate()


@contextlib.contextmanager
def cluster(
    binary: str, parent: Path, size: str = "16GiB", protection: str = "3x"
) -> Iterator[Cluster]:
    """A new one, which is deleted afterwards."""
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        cluster_in(binary, Path(folder), size, protection) as dev,
    ):
        yield dev


def peak_mib(pid: int) -> int:
    return int(proc(pid, "status").partition("VmHWM:")[2].split()[0]) >> 10


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def wait_for(what: str, holds: Callable[[], bool], limit_seconds: int = 300) -> float:
    began = time.monotonic()
    while not holds():
        if time.monotonic() > began + limit_seconds:
            raise OSError(f"waited too long for {what}")
        time.sleep(0.5)
    return time.monotonic() - began


def block(number: int) -> memoryview:
    start = number * 4099 % (8 * MIB)
    return POOL[start : start + MIB]


def write(path: Path, mibs: int, first: int = 0) -> None:
    with path.open("wb") as file:
        for number in range(first, first + mibs):
            file.write(block(number))
        file.flush()
        os.fsync(file.fileno())


def verify(path: Path, mibs: int, first: int = 0) -> None:
    with path.open("rb") as file:
        for number in range(first, first + mibs):
            if file.read(MIB) != block(number).tobytes():
                raise OSError(f"{path}: wrong bytes in MiB {number - first}")


def drop_caches() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def command_line(about: str, free_gib: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("dir", type=Path, help=f"a folder with {free_gib} GiB free")
    parser.add_argument("--sluicefs", default="target/release/sluicefs", metavar="PATH")
    return parser


def own_namespaces() -> None:
    """Runs this script again, in a network of its own that has a bridge for more namespaces."""
    if os.environ.get("SLUICEFS_BENCH_PID") != str(os.getpid()):
        os.environ["SLUICEFS_BENCH_PID"] = str(os.getpid())
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, *sys.argv])
    run(BRIDGE, "up")


def start_watchdog(limit_seconds: int = 1800) -> None:
    """Ends a measure that hangs in a mount, by way of the clean-up that Ctrl-C gets."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(limit_seconds)


def run_measures(
    about: str, measures: dict[str, Callable[[str, Path], str]], free_gib: int = 32
) -> int:
    """The command line of a script whose measures each take the binary and a folder."""
    parser = command_line(about, free_gib)
    parser.add_argument("--only", choices=measures, action="append", help="may be repeated")
    args = parser.parse_args()
    for name in args.only or measures:
        start_watchdog()
        try:
            print(f"{name:12}{measures[name](args.sluicefs, args.dir)}", flush=True)
        except OSError as error:
            print(f"{name}: {error}", file=sys.stderr)
            return 1
    return 0
