#!/usr/bin/env python3
"""Measures very large datasets and the delay from a stopped mount.

Everything is written through one mount and read, cold and checked, through another. Needs root.
"""

import fcntl
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from dev_cluster import cluster, drop_caches, peak_mib, proc, run_measures, seconds

MIB = 1 << 20
WORKERS = 16
SAMPLE_BYTES = 1000
POOL = random.Random(0).randbytes(2 * MIB)


def sample(number: int) -> bytes:
    start = number * 4099 % MIB
    return POOL[start : start + SAMPLE_BYTES]


def place(number: int, folders: int) -> str:
    return f"{number % folders}/{number}"


def create(top: Path, folders: int, numbers: list[int]) -> None:
    for number in numbers:
        with open(f"{top}/{place(number, folders)}", "xb", buffering=0) as file:
            file.write(sample(number))


def read(top: Path, folders: int, numbers: list[int]) -> None:
    for number in numbers:
        descriptor = os.open(f"{top}/{place(number, folders)}", os.O_RDONLY)
        if os.read(descriptor, SAMPLE_BYTES + 1) != sample(number):
            raise OSError(f"{top}/{place(number, folders)}: wrong bytes")
        os.close(descriptor)


def walk(top: Path, count: int) -> None:
    seen = set()
    for folder in os.scandir(top):
        for entry in os.scandir(folder):
            if entry.stat().st_size != SAMPLE_BYTES or int(entry.name) in seen:
                raise OSError(f"{entry.path}: listed twice, or with the wrong size")
            seen.add(int(entry.name))
    if len(seen) != count:
        raise OSError(f"{top}: {len(seen)} of {count} files are listed")


def in_parallel(work: Callable[[list[int]], None], numbers: list[int]) -> float:
    size = -(-len(numbers) // WORKERS)
    shares = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        return seconds(lambda: pool.map(work, shares, 1))


def dataset(binary: str, parent: Path, count: int, folders: int) -> list[float]:
    """Prints and returns the rates of creating, of a walk and of a shuffled epoch."""
    with cluster(binary, parent) as dev:
        a, b = dev.folder / "a/set", dev.folder / "b/set"
        for folder in range(folders):
            (a / str(folder)).mkdir(parents=True)
        numbers = sorted(range(count), key=lambda number: number % folders)
        times = [in_parallel(partial(create, a, folders), numbers)]
        time.sleep(3)
        drop_caches()
        times.append(seconds(lambda: walk(b, count)))
        random.Random(1).shuffle(numbers)
        times.append(in_parallel(partial(read, b, folders), numbers))
        peaks: dict[str, int] = {}
        for pid in dev.processes():
            kind = proc(pid, "cmdline").split("\0")[1]
            peaks[kind] = max(peaks.get(kind, 0), peak_mib(pid))
    rates = [count / taken for taken in times]
    print(
        f"{count} files in {folders} folders: create {rates[0]:.0f}/s, walk {rates[1]:.0f}/s, "
        f"epoch {rates[2]:.0f}/s; peak MiB: mount {peaks['mount']}, node {peaks['node']}",
        flush=True,
    )
    return rates


def scaling(binary: str, parent: Path, count: int, folders: int) -> str:
    tenth = dataset(binary, parent, count // 10, max(1, folders // 10))
    whole = dataset(binary, parent, count, folders)
    ratios = (f"{large / small:.2f}x" for large, small in zip(whole, tenth, strict=True))
    return f"create, walk and epoch, to the rates for a tenth: {', '.join(ratios)}"


def stopped(binary: str, parent: Path) -> str:
    """How long one mount waits while the other is stopped with something in its way."""

    def read_lease(a: Path, b: Path) -> Callable[[], object]:
        (a / "file").write_text("old")
        time.sleep(1)
        (b / "file").read_text()
        return lambda: (a / "file").write_text("new")

    def lock(a: Path, b: Path) -> Callable[[], object]:
        descriptors.append(os.open(b / "file", os.O_CREAT | os.O_RDONLY))
        descriptors.append(os.open(a / "file", os.O_RDONLY))
        fcntl.flock(descriptors[0], fcntl.LOCK_EX)
        return lambda: fcntl.flock(descriptors[1], fcntl.LOCK_EX)

    def write_lease(a: Path, b: Path) -> Callable[[], object]:
        for number in range(200):
            (b / str(number)).write_text("bulk")
        return lambda: os.listdir(a)

    results = []
    for hold in (read_lease, lock, write_lease):
        descriptors: list[int] = []
        with cluster(binary, parent) as dev, ThreadPoolExecutor(1) as pool:
            a, b = dev.folder / "a", dev.folder / "b"
            servers = (pid for pid in dev.processes() if "\0--serve\0" in proc(pid, "cmdline"))
            (holder,) = (pid for pid in servers if proc(pid, "cmdline").endswith("/b\0"))
            call = hold(a, b)
            os.kill(holder, signal.SIGSTOP)
            try:
                waited = pool.submit(seconds, call).result(60)
            finally:
                os.kill(holder, signal.SIGCONT)
            for descriptor in descriptors:
                os.close(descriptor)
            if hold is read_lease and (b / "file").read_text() != "new":
                raise OSError("the mount that was stopped gave something stale")
        results.append(f"{hold.__name__.replace('_', ' ')} {waited:.1f} s")
    return ", ".join(results)


MEASURES: dict[str, Callable[[str, Path], str]] = {
    "tree": partial(scaling, count=1_200_000, folders=1000),
    "flat": partial(scaling, count=1_000_000, folders=1),
    "stopped": stopped,
}


if __name__ == "__main__":
    sys.exit(run_measures(__doc__, MEASURES))
