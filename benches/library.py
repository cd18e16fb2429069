#!/usr/bin/env python3
"""Measures the Python package beside a mount of the same cluster. Needs root and fio."""

import json
import mmap
import random
import statistics
import subprocess
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import sluicefs
from dev_cluster import (
    Cluster,
    cluster,
    command_line,
    cpu_seconds,
    drop_caches,
    proc,
    start_watchdog,
)

MIB = 1 << 20
SMALL_BYTES = 20_000
BATCH = 256
READERS = 16


@dataclass
class Sample:
    seconds: float
    # Of this process and the mounts; and of the nodes too.
    client_cpu: float
    all_cpu: float


def measure(dev: Cluster, work: Callable[[], object]) -> Sample:
    pids = dev.processes()
    mounts = [pid for pid in pids if proc(pid, "cmdline").split("\0")[1] == "mount"]

    def now() -> tuple[float, float, float]:
        own = time.process_time()
        return time.monotonic(), own + cpu_seconds(mounts), own + cpu_seconds(pids)

    drop_caches()
    before = now()
    work()
    return Sample(*(after - then for then, after in zip(before, now(), strict=True)))


def compare(
    dev: Cluster, ways: dict[str, Callable[[], object]], check: Callable[[], None], rounds: int
) -> dict[str, Sample]:
    """The medians of rounds in which the ways take turns."""
    samples: dict[str, list[Sample]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, work in ways.items():
            samples[name].append(measure(dev, work))
            check()
    return {
        name: Sample(
            *map(statistics.median, zip(*(vars(it).values() for it in taken), strict=True))
        )
        for name, taken in samples.items()
    }


def report(samples: dict[str, Sample], amount: float, unit: str) -> None:
    """The first way is the library's, and it is held against the fastest of the others."""
    for name, it in samples.items():
        cpu = f"CPU: client {it.client_cpu:.2f} s, with nodes {it.all_cpu:.2f} s"
        print(f"{name:36}{amount / it.seconds:8,.0f} {unit:8} {cpu}")
    ours, *others = samples.values()
    best = min(others, key=lambda it: it.seconds)
    print(
        f"=> {best.seconds / ours.seconds:.2f}x the mount's speed, for "
        f"{ours.client_cpu / best.client_cpu:.2f}x its client CPU and "
        f"{ours.all_cpu / best.all_cpu:.2f}x its CPU with the nodes\n"
    )


def disk_limit(folder: Path, size: int) -> float:
    options = f"--size={size} --rw=read --bs=1M --direct=1 --ioengine=io_uring --iodepth=32"
    command = ["fio", "--name=limit", f"--directory={folder}", "--output-format=json"]
    found = json.loads(subprocess.check_output(command + options.split(), timeout=600))
    return float(found["jobs"][0]["read"]["bw_bytes"])


def large(dev: Cluster, fs: sluicefs.FileSystem, size: int, rounds: int) -> None:
    buffer, chance = mmap.mmap(-1, size, mmap.MAP_PRIVATE), random.Random(0)
    for _ in range(size // MIB):
        buffer.write(chance.randbytes(MIB))
    fs.write_from("large", buffer)
    checksum, view = zlib.crc32(buffer), memoryview(buffer)

    def check() -> None:
        if zlib.crc32(buffer) != checksum:
            raise OSError("the large file's bytes are wrong")
        view[::4096] = bytes(size // 4096)

    def through_mount() -> None:
        with open(dev.folder / "b/large", "rb", buffering=0) as file:
            done = 0
            while done < size:
                done += file.readinto(view[done:])

    view[::4096] = bytes(size // 4096)
    ways = {"read_into": lambda: fs.read_into("large", buffer), "mount, readinto": through_mount}
    report(compare(dev, dict(ways), check, rounds), size / 1e6, "MB/s")
    print(f"fio reads the disk at {disk_limit(dev.folder, size) / 1e6:,.0f} MB/s\n")


def small(dev: Cluster, fs: sluicefs.FileSystem, count: int, rounds: int) -> None:
    chance = random.Random(1)
    files = {f"small/{n % 10}/{n}": chance.randbytes(SMALL_BYTES) for n in range(count)}
    for folder in range(10):
        fs.makedirs(f"small/{folder}")
    paths, found = chance.sample(list(files), count), list[bytes]()

    def check() -> None:
        if found != [files[path] for path in paths]:
            raise OSError("the small files' bytes are wrong")
        found.clear()

    def batches() -> None:
        for start in range(0, count, BATCH):
            found.extend(fs.read_many(paths[start : start + BATCH]))

    with ThreadPoolExecutor(READERS) as threads:
        list(threads.map(fs.write_from, files, files.values()))
        mounted = [dev.folder / "b" / path for path in paths]
        ways: dict[str, Callable[[], object]] = {
            f"read_many, {BATCH} at a time": batches,
            "mount, one reader": lambda: found.extend(map(Path.read_bytes, mounted)),
            f"mount, {READERS} readers": lambda: found.extend(
                threads.map(Path.read_bytes, mounted)
            ),
        }
        report(compare(dev, ways, check, rounds), count, "files/s")


def main() -> None:
    parser = command_line(__doc__, free_gib=10)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    start_watchdog()
    with (
        cluster(args.sluicefs, args.dir) as dev,
        sluicefs.connect("default", dev.folder / "client.toml") as fs,
    ):
        large(dev, fs, 2048 * MIB, args.rounds)
        small(dev, fs, 4000, args.rounds)


if __name__ == "__main__":
    main()
