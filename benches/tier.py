#!/usr/bin/env python3
"""Measures staged reads and a write-back burst against the local XFS that holds the cache.

Needs root. It runs in a network namespace of its own, and throttles that one's loopback.
"""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from dev_cluster import (
    MIB,
    Cluster,
    cluster,
    drop_caches,
    own_namespaces,
    run,
    run_measures,
    seconds,
    verify,
    write,
)

ROUNDS = 5
FILES = 4
FILE_MIBS = 512
BURST_MIBS = 256


@contextlib.contextmanager
def tiered(binary: str, parent: Path, *flags: str) -> Iterator[tuple[Cluster, Path, Path]]:
    """A cluster, a new XFS, and a mount with its cache on that."""
    peer = Path(__file__).parent / "peers/peer.sh"
    with cluster(binary, parent) as dev, contextlib.ExitStack() as stack:
        run(peer, "up", "xfs", dev.folder / "xfs")
        stack.callback(run, peer, "down", "xfs", dev.folder / "xfs")
        xfs, point = dev.folder / "xfs/mnt-a", dev.folder / "c"
        point.mkdir()
        command: list[str | Path] = [
            binary,
            "mount",
            "default",
            point,
            "--cache-dir",
            xfs / "cache",
        ]
        command += ["--config", dev.folder / "client.toml", *flags]
        mount = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(mount.terminate)
        if not (mount.stdout and mount.stdout.readline()):
            raise OSError("the mount did not start")
        yield dev, xfs, point


def served_bytes(dev: Cluster) -> int:
    # The nodes report once a second.
    time.sleep(3)
    return sum(it["read_bytes"] for node in dev.status()["nodes"] for it in node["devices"])


def in_parallel(threads: int, work: Callable[[int], object]) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return seconds(lambda: list(pool.map(work, range(FILES))))


def read(folder: Path, number: int) -> None:
    buffer = bytearray(MIB)
    with (folder / str(number)).open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def save(folder: Path, mibs: int, number: int) -> None:
    write(folder / str(number), mibs, number)


def compare(ours: list[float], local: list[float], mibs: int) -> tuple[str, float]:
    """The speeds, and the median ratio of our times to the local ones beside them."""
    rates = [mibs * MIB / 1e6 / statistics.median(times) for times in (ours, local)]
    ratio = statistics.median(one / other for one, other in zip(ours, local, strict=True))
    return f"{rates[0]:.0f} MB/s, and XFS {rates[1]:.0f}", ratio


def staged(flags: list[str], binary: str, parent: Path) -> str:
    with tiered(binary, parent, *flags) as (dev, xfs, mount):
        for folder in (dev.folder / "a", xfs):
            in_parallel(FILES, partial(save, folder, FILE_MIBS))
        results, before = [run(binary, "stage", mount).split(";")[0]], served_bytes(dev)
        for readers in (1, FILES):
            times: dict[Path, list[float]] = {mount: [], xfs: []}
            for folder in [*times] * ROUNDS:
                drop_caches()
                times[folder].append(in_parallel(readers, partial(read, folder)))
            speeds, ratio = compare(times[mount], times[xfs], FILES * FILE_MIBS)
            results.append(f"{readers} at a time: {speeds}: {1 / ratio:.0%}")
        for number in range(FILES):
            verify(mount / str(number), FILE_MIBS, number)
        return "; ".join([*results, f"the nodes served {served_bytes(dev) - before} bytes"])


def burst(binary: str, parent: Path) -> str:
    with tiered(binary, parent, "--write-back") as (dev, xfs, mount):
        stalls: dict[Path, list[float]] = {xfs: [], mount: []}
        drains, mibs = [], FILES * BURST_MIBS
        for number in range(ROUNDS):
            for top, times in stalls.items():
                (top / str(number)).mkdir()
                drop_caches()
                times.append(in_parallel(FILES, partial(save, top / str(number), BURST_MIBS)))
                rate = f"{mibs * MIB / statistics.median(stalls[xfs]) / 10:.0f}bps"
                run(
                    *f"tc qdisc replace dev lo root tbf rate {rate} burst 256k latency 20ms".split()
                )
            drains.append(seconds(lambda: run(binary, "drain", mount)))
        run("tc", "qdisc", "del", "dev", "lo", "root")
        for number in range(FILES):
            verify(dev.folder / f"b/0/{number}", BURST_MIBS, number)
        speeds, ratio = compare(stalls[mount], stalls[xfs], mibs)
        return f"{speeds}: {ratio:.2f}x the stall, then {statistics.median(drains):.0f} s to drain"


if __name__ == "__main__":
    own_namespaces()
    measures: dict[str, Callable[[str, Path], str]] = {
        "staged": partial(staged, []),
        "direct": partial(staged, ["--direct-reads", "64MiB"]),
        "burst": burst,
    }
    sys.exit(run_measures(__doc__, measures))
