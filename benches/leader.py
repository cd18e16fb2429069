#!/usr/bin/env python3
"""Measures what a filesystem's leader spends on a request, to check the large cluster's model."""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import sluicefs
from dev_cluster import cluster, run_measures

CLIENTS = 100
LOOKUPS = 2000
SMALL_FILES = 50
SMALL_BYTES = 100 << 10


def look_up(config: Path, client: int) -> int:
    """The library caches no name, so each call is one request."""
    with sluicefs.connect("default", config) as fs:
        fs.mkdir(str(client))
        for _ in range(LOOKUPS):
            fs.stat(str(client))
    return LOOKUPS


def create(config: Path, client: int) -> int:
    """The files are in the root, so that no call has a folder to look up."""
    data = os.urandom(SMALL_BYTES)
    with sluicefs.connect("default", config) as fs:
        for number in range(SMALL_FILES):
            fs.write_from(f"{client}-{number}", data)
    return SMALL_FILES


def cost(work: Callable[[Path, int], int], binary: str, parent: Path) -> str:
    with cluster(binary, parent) as dev, ProcessPoolExecutor(CLIENTS) as pool:
        filesystem = dev.status()["filesystems"][0]
        pid = int((dev.folder / f"node{filesystem['leader']}/pid").read_text())
        threads = {(it / "comm").read_text(): it for it in Path(f"/proc/{pid}/task").iterdir()}
        times = threads[f"group-{filesystem['id']}\n"] / "schedstat"
        began, before_ns = time.monotonic(), int(times.read_text().split()[0])
        count = sum(pool.map(partial(work, dev.folder / "client.toml"), range(CLIENTS)))
        rate, spent_ns = count / (time.monotonic() - began), int(times.read_text().split()[0])
    return (
        f"{(spent_ns - before_ns) / count / 1e3:.1f} µs of its thread each, at {rate:.0f} a second"
    )


if __name__ == "__main__":
    measures: dict[str, Callable[[str, Path], str]] = {
        "lookups": partial(cost, look_up),
        "small": partial(cost, create),
    }
    sys.exit(run_measures(__doc__, measures, free_gib=4))
