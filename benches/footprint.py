#!/usr/bin/env python3
"""Measures a `dev` cluster's start-up time, idle CPU, memory, reuse of space and failover."""

import os
import random
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from dev_cluster import cluster, cpu_seconds, peak_mib, proc, run_measures

MIB = 1 << 20
GIB = 1 << 30
NODES = (1, 2, 3)
# Each MiB of a file starts at its own place in here, so that a misplaced one shows.
POOL = memoryview(random.Random(0).randbytes(9 * MIB))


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


def idle(binary: str, parent: Path) -> str:
    with cluster(binary, parent) as dev:
        write(dev.folder / "a/file", 64)
        verify(dev.folder / "b/file", 64)
        pids = dev.processes()
        began, before = time.monotonic(), cpu_seconds(pids)
        time.sleep(30)
        share = (cpu_seconds(pids) - before) / (time.monotonic() - began)
        return (
            f"ready in {dev.ready_seconds:.2f} s; "
            f"its {len(pids)} processes together use {share:.2%} of a core"
        )


def memory(binary: str, parent: Path) -> str:
    with cluster(binary, parent) as dev:
        write(dev.folder / "a/large", 10 * 1024)
        verify(dev.folder / "b/large", 10 * 1024)
        peaks = []
        for pid in dev.processes():
            peaks.append(f"{proc(pid, 'cmdline').split(chr(0))[1]} {peak_mib(pid)}")
        return f"peak MiB resident after writing and reading 10 GiB: {', '.join(peaks)}"


def churn(binary: str, parent: Path) -> str:
    with cluster(binary, parent, "2GiB") as dev:
        capacity, written, began = dev.status()["capacity_bytes"], 0, time.monotonic()
        while written < 3 * capacity:
            write(dev.folder / "a/file", 1024, written // MIB)
            verify(dev.folder / "b/file", 1024, written // MIB)
            (dev.folder / "a/file").unlink()
            written += GIB
        return (
            f"wrote, read and deleted {written // GIB} GiB on {capacity / GIB:.1f} GiB "
            f"of raw capacity in {time.monotonic() - began:.0f} s"
        )


def failover(binary: str, parent: Path) -> str:
    """The longest that a synced write and its read on the other mount take after a kill -9."""
    longest: dict[str, float] = {"leader": 0, "follower": 0}
    for role in ["leader", "follower"] * 5:
        with cluster(binary, parent) as dev:
            leader = dev.status()["filesystems"][0]["leader"]
            node = leader if role == "leader" else leader % len(NODES) + 1
            for step in range(20):
                if step == 5:
                    os.kill(int((dev.folder / f"node{node}/pid").read_text()), signal.SIGKILL)
                began = time.monotonic()
                write(dev.folder / f"a/{step}", 8, step)
                verify(dev.folder / f"b/{step}", 8, step)
                longest[role] = max(longest[role], time.monotonic() - began)
    return "longest write and read over 5 kills: " + ", ".join(
        f"{role} {seconds:.2f} s" for role, seconds in longest.items()
    )


MEASURES: dict[str, Callable[[str, Path], str]] = {
    measure.__name__: measure for measure in (idle, memory, churn, failover)
}


if __name__ == "__main__":
    sys.exit(run_measures(__doc__, MEASURES))
