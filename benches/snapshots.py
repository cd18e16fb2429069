#!/usr/bin/env python3
"""Times `sluicefs snapshot create` on a filesystem of a thousand files, and on one of a million."""

import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from dev_cluster import TIMEOUT_SECONDS, cluster, run_measures, seconds

FOLDER_FILES = 1000
ROUNDS = 21


def take(binary: str, parent: Path) -> str:
    """Both are in one cluster and take turns. Each changes between its snapshots."""
    with cluster(binary, parent) as dev:

        def run(*arguments: str) -> None:
            command = [binary, "--config", f"{dev.folder}/client.toml", *arguments]
            subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT_SECONDS)

        for folder in range(1000):
            (dev.folder / f"a/{folder}").mkdir()
            for number in range(FOLDER_FILES):
                (dev.folder / f"a/{folder}/{number}").write_bytes(b"x" * 100)
        run("fs", "create", "small")
        run("sync", "default:/0", "small:/0")
        times: dict[str, list[float]] = {"small": [], "default": []}
        for number in range(ROUNDS):
            for name, taken in times.items():
                run("cp", __file__, f"{name}:/0/{number}")
                taken.append(seconds(partial(run, "snapshot", "create", name, f"s{number}")))
        small, large = (statistics.median(taken) * 1000 for taken in times.values())
        return (
            f"{small:.1f} ms of 1,000 files, {large:.1f} ms of 1,000,000: {large / small:.2f}x; "
            f"the first of each took {times['small'][0] * 1000:.1f} ms "
            f"and {times['default'][0] * 1000:.1f} ms"
        )


if __name__ == "__main__":
    sys.exit(run_measures(__doc__, {"take": take}))
