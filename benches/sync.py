#!/usr/bin/env python3
"""Measures `sluicefs sync` beside rsync and rclone on a mount. Needs root, rsync and rclone.

The S3 measures use the bucket in BENCH_BUCKET, with the usual AWS variables, and delete what they
put there. benches/peers/s3.sh runs a command beside a server of its own.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dev_cluster import Cluster, block, cluster, drop_caches, proc, run_measures, seconds, write

FILE_BYTES = 8000
FOLDER_FILES = 1000


def make_small(top: Path, count: int) -> None:
    for number in range(count):
        folder = top / str(number // FOLDER_FILES)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_bytes(block(number)[:FILE_BYTES])


def make_large(top: Path) -> None:
    top.mkdir()
    for number in range(4):
        write(top / str(number), 256, first=number * 256)


def sync(dev: Cluster, *flags: str) -> list[str]:
    ends = [str(dev.folder / "tree"), "default:/copy"]
    return [dev.binary, "sync", "--config", str(dev.folder / "client.toml"), *ends, *flags]


def timed(command: list[str]) -> float:
    drop_caches()
    return seconds(partial(check, command))


def check(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"{command[0]}: {done.stderr.strip()}")
    return done.stdout.strip()


def beside_rsync(make: Callable[[Path], None], binary: str, parent: Path) -> str:
    with cluster(binary, parent) as dev:
        make(dev.folder / "tree")
        theirs = timed(["rsync", "-aHAX", f"{dev.folder}/tree/", f"{dev.folder}/a/rsync"])
        ours = timed(sync(dev))
        check(sync(dev, "--verify"))
        return f"{ours:.1f} s, and rsync {theirs:.1f} s: {theirs / ours:.1f}x"


def rclone(*arguments: str) -> list[str]:
    settings = ["--s3-provider=Other", "--s3-env-auth", "--s3-no-check-bucket", "--config="]
    return ["rclone", *settings, f"--s3-endpoint={os.environ['AWS_ENDPOINT_URL']}", *arguments]


def server_seconds() -> float:
    """The time that the S3 server has spent on cores, if it is on this machine."""
    pid = os.environ.get("BENCH_S3_PID")
    ticks = proc(int(pid), "stat").rpartition(")")[2].split()[11:13] if pid else []
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def beside_rclone(make: Callable[[Path], None], binary: str, parent: Path) -> str:
    """Up and then down. rclone runs with 4 and 16 transfers, and its better time counts."""
    place, lines = f"{os.environ['BENCH_BUCKET']}/sluicefs-bench-{os.getpid()}", []
    with cluster(binary, parent) as dev:
        make(dev.folder / "tree")
        check(sync(dev))
        ours = [binary, "sync", "--config", f"{dev.folder}/client.toml"]
        for way in ["up", "down"]:
            theirs = []
            for transfers in [4, 16]:
                remote, local = f":s3:{place}/{transfers}", f"{dev.folder}/a/{transfers}"
                ends = [f"{dev.folder}/a/copy", remote] if way == "up" else [remote, local]
                theirs.append(timed(rclone("sync", f"--transfers={transfers}", *ends)))
            url, before = f"s3://{place}/ours", server_seconds()
            ends = ["default:/copy", url] if way == "up" else [url, "default:/back"]
            took = timed([*ours, *ends])
            busy = (server_seconds() - before) / took / (os.cpu_count() or 1)
            lines.append(
                f"{way} {took:.1f} s, and rclone {min(theirs):.1f} s: {min(theirs) / took:.2f}x"
                f" (the S3 server had {busy:.0%} of the cores)"
            )
        check(["diff", "-rq", f"{dev.folder}/tree", f"{dev.folder}/b/back"])
        check(rclone("purge", f":s3:{place}"))
    return "; ".join(lines)


def killed(binary: str, parent: Path) -> str:
    """An import of 200,000 files gets SIGKILL half-way, and is run again."""
    count = 200_000
    with cluster(binary, parent) as dev:
        make_small(dev.folder / "tree", count)
        with subprocess.Popen(sync(dev)) as first:
            while first.poll() is None and (landed := files_in(dev)) < count // 2:
                time.sleep(0.2)
            if first.returncode is not None:
                raise OSError("the import ended before it could be killed")
            first.kill()
        resumed, verified = check(sync(dev)), check(sync(dev, "--verify", "--delete"))
        # One that knows nothing of sync reads it all, through a mount.
        check(["diff", "-rq", f"{dev.folder}/tree", f"{dev.folder}/b/copy"])
        return f"killed at {landed:,} files; then {resumed}; {verified}"


def files_in(dev: Cluster) -> int:
    """Listing them would recall the importer's leases."""
    space = os.statvfs(dev.folder / "b")
    return space.f_files - space.f_ffree


if __name__ == "__main__":
    measures: dict[str, Callable[[str, Path], str]] = {
        "small": partial(beside_rsync, partial(make_small, count=20_000)),
        "large": partial(beside_rsync, make_large),
        "s3-small": partial(beside_rclone, partial(make_small, count=10_000)),
        "s3-large": partial(beside_rclone, make_large),
        "killed": killed,
    }
    sys.exit(run_measures(__doc__, measures))
