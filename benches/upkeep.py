#!/usr/bin/env python3
"""Measures the reuse of space, reads after compaction, and an erasure code beside copies."""

import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from dev_cluster import (
    GIB,
    MIB,
    POOL,
    block,
    cluster,
    drop_caches,
    run_measures,
    seconds,
    verify,
    wait_for,
    write,
)

OVERWRITES = 100_000
RANKS = 4
ROUNDS = 5


def stream(path: Path) -> None:
    buffer = bytearray(MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def churn(binary: str, parent: Path) -> str:
    """Checkpoints and small files, of ten times the devices' raw size, come and go."""
    with cluster(binary, parent, "512MiB") as dev:
        a, status, written, began = dev.folder / "a", dev.status(), 0, time.monotonic()
        capacity, before = status["capacity_bytes"], status["used_bytes"]
        while written < 10 * capacity:
            write(a / "draft", 128, written // MIB)
            (a / "draft").rename(a / "latest")
            verify(dev.folder / "b/latest", 128, written // MIB)
            for number in range(100):
                (a / f"small-{number}").write_bytes(POOL[:20_000])
            written += 128 * MIB
        for path in a.iterdir():
            path.unlink()
        taken = time.monotonic() - began
        waited = wait_for("the space", lambda: dev.status()["used_bytes"] <= before)
        return (
            f"wrote, read and deleted {written / GIB:.1f} GiB on {capacity / GIB:.2f} GiB of raw "
            f"capacity in {taken:.0f} s; {waited:.0f} s later used_bytes is back at {before}"
        )


def compaction(binary: str, parent: Path) -> str:
    mibs, chance = 1024, random.Random(1)
    with cluster(binary, parent) as dev:
        a, b = dev.folder / "a", dev.folder / "b"
        write(a / "fresh", mibs)
        write(a / "worn", mibs)
        # The same bytes again, so that the file can be checked like any other.
        with (a / "worn").open("r+b", buffering=0) as file:
            for offset in (chance.randrange(mibs * 256) * 4096 for _ in range(OVERWRITES)):
                os.pwrite(file.fileno(), block(offset // MIB)[offset % MIB :][:4096], offset)

        def is_compact() -> bool:
            status = dev.status()
            copied = sum(node["compacted_bytes"] for node in status["nodes"])
            return bool(copied >= mibs * MIB * 0.99 and status["used_bytes"] < 6.2 * mibs * MIB)

        waited = wait_for("compaction", is_compact)
        times: dict[str, list[float]] = {"fresh": [], "worn": []}
        for name in list(times) * ROUNDS:
            drop_caches()
            times[name].append(seconds(partial(stream, b / name)))
        verify(b / "worn", mibs)
    fresh, worn = (mibs * MIB / 1e6 / statistics.median(it) for it in times.values())
    return (
        f"{waited:.0f} s after {OVERWRITES} overwrites of 4 KiB, a file reads at {worn:.0f} MB/s: "
        f"{worn / fresh:.0%} of a fresh one's {fresh:.0f}"
    )


def each_rank(work: Callable[[Path], None], folder: Path) -> float:
    with ThreadPoolExecutor(RANKS) as pool:
        return seconds(lambda: list(pool.map(work, (folder / str(it) for it in range(RANKS)))))


def coding(binary: str, parent: Path) -> str:
    """The two clusters take turns, and the first round of each is left out."""
    mibs = 256
    times: dict[str, list[tuple[float, float]]] = {"3x": [], "2+1": []}
    with cluster(binary, parent) as copied, cluster(binary, parent, protection="2+1") as coded:
        for _ in range(ROUNDS + 1):
            for dev, taken in zip((copied, coded), times.values(), strict=True):
                written = each_rank(partial(write, mibs=mibs), dev.folder / "a")
                drop_caches()
                taken.append((written, each_rank(stream, dev.folder / "b")))
                each_rank(partial(verify, mibs=mibs), dev.folder / "b")
                each_rank(Path.unlink, dev.folder / "a")
                wait_for("the space", partial(lambda it: it.status()["used_bytes"] == 0, dev))
    (write_3x, read_3x), (write_coded, read_coded) = (
        [RANKS * mibs * MIB / 1e6 / statistics.median(it) for it in zip(*taken[1:], strict=True)]
        for taken in times.values()
    )
    return (
        f"2+1 writes {write_coded:.0f} MB/s, {write_coded / write_3x:.2f}x of 3x's {write_3x:.0f}; "
        f"it reads {read_coded:.0f} MB/s, {read_coded / read_3x:.2f}x of {read_3x:.0f}"
    )


MEASURES: dict[str, Callable[[str, Path], str]] = {
    measure.__name__: measure for measure in (churn, compaction, coding)
}


if __name__ == "__main__":
    sys.exit(run_measures(__doc__, MEASURES))
