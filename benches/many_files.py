#!/usr/bin/env python3
"""Compares a filesystem's rates at ten million files with those at one million. Needs root."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from dev_cluster import (
    Cluster,
    cluster_in,
    command_line,
    drop_caches,
    peak_mib,
    proc,
    seconds,
    start_watchdog,
)
from training_data import in_parallel

FILES_EACH = 1000
FILE_BYTES = 100
# Each rate is taken over this many folders' worth of files.
SAMPLE_FOLDERS = 200
WATCHDOG_SECONDS_EACH = 600


def path(top: Path, number: int) -> str:
    return f"{top}/{number // FILES_EACH}/{number:09}.jpg"


def create(top: Path, folders: list[int]) -> None:
    for folder in folders:
        os.mkdir(f"{top}/{folder}")
        for number in range(folder * FILES_EACH, (folder + 1) * FILES_EACH):
            descriptor = os.open(path(top, number), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            os.write(descriptor, number.to_bytes(FILE_BYTES))
            os.close(descriptor)


def look_up(top: Path, numbers: list[int]) -> None:
    for number in numbers:
        if os.stat(path(top, number)).st_size != FILE_BYTES:
            raise OSError(f"{path(top, number)}: the wrong size")


def list_all(top: Path, folders: list[int]) -> None:
    for folder in folders:
        sizes = [entry.stat().st_size for entry in os.scandir(f"{top}/{folder}")]
        if sizes != [FILE_BYTES] * FILES_EACH:
            raise OSError(f"{top}/{folder}: the wrong listing")


def node_peak(dev: Cluster) -> int:
    return max(peak_mib(pid) for pid in dev.processes() if "\0node\0" in proc(pid, "cmdline"))


def measure(binary: str, state: Path, made: int, folders: int) -> list[float]:
    """Grows it to so many folders, kills its nodes, starts them again, and reads it cold."""
    files, draw = SAMPLE_FOLDERS * FILES_EACH, random.Random(folders)
    with cluster_in(binary, state) as dev:
        first, making = folders - SAMPLE_FOLDERS, partial(create, state / "a")
        in_parallel(making, list(range(made, first)))
        times = [in_parallel(making, list(range(first, folders)))]
        subprocess.run(["sync", state / "a"], check=True, timeout=60)
        # A mount that outlived the nodes would leave write leases to wait for.
        time.sleep(5)
        peak = node_peak(dev)
        for node in state.glob("node*/pid"):
            os.kill(int(node.read_text()), signal.SIGKILL)
    drop_caches()
    with cluster_in(binary, state) as dev:
        last = folders * FILES_EACH - 1
        restart = dev.ready_seconds + seconds(Path(path(state / "a", last)).read_bytes)
        numbers = draw.sample(range(last), files)
        times.append(in_parallel(partial(look_up, state / "a"), numbers))
        drop_caches()
        chosen = draw.sample(range(folders), SAMPLE_FOLDERS)
        times.append(seconds(partial(list_all, state / "b", chosen)))
        for number in numbers[:FILES_EACH]:
            if Path(path(state / "b", number)).read_bytes() != number.to_bytes(FILE_BYTES):
                raise OSError(f"{path(state / 'b', number)}: wrong bytes")
        peak = max(peak, node_peak(dev))
    rates = [files / taken for taken in times]
    stored = sum(file.stat().st_blocks * 512 for file in state.glob("node1/**/*.redb"))
    print(
        f"{folders * FILES_EACH} files: create {rates[0]:.0f}/s, look up {rates[1]:.0f}/s, "
        f"list {rates[2]:.0f}/s; restart {restart:.1f} s; a node took {peak} MiB, "
        f"and stores {stored / 1e6:.0f} MB of metadata",
        flush=True,
    )
    return rates


def main() -> int:
    parser = command_line(__doc__, free_gib=32)
    parser.add_argument("--millions", type=int, choices=range(2, 101), default=10, metavar="N")
    args = parser.parse_args()
    start_watchdog(WATCHDOG_SECONDS_EACH * args.millions)
    with tempfile.TemporaryDirectory(dir=args.dir.resolve()) as state:
        few = measure(args.sluicefs, Path(state), 0, 1000)
        many = measure(args.sluicefs, Path(state), 1000, args.millions * 1000)
    print(", ".join(f"{new / old:.2f}x" for new, old in zip(many, few, strict=True)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
