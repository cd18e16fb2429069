#!/usr/bin/env python3
"""Measures a `dev` cluster's start-up time, idle CPU, memory and failover."""

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from dev_cluster import cluster, cpu_seconds, peak_mib, proc, run_measures, verify, write

NODES = (1, 2, 3)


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
    measure.__name__: measure for measure in (idle, memory, failover)
}


if __name__ == "__main__":
    sys.exit(run_measures(__doc__, MEASURES))
