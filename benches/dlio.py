#!/usr/bin/env python3
"""Runs dlio-benchmark with scaled-down MLPerf Storage shapes. It gives no official result.

Each DIR is that of a system which a script in benches/peers has brought up. Needs root.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from dev_cluster import drop_caches

MOST_ACCELERATORS = 8
STEPS = 16
CHECKPOINT_RANKS = 4
CHECKPOINTS = 4
# A sixty-fourth of Llama 3 8B's 16 GB of weights and 96 GB of optimiser state, for each rank.
WEIGHT_BYTES = 16 * 10**9 // 64 // CHECKPOINT_RANKS
OPTIMISER_BYTES = 6 * WEIGHT_BYTES


@dataclass
class Shape:
    name: str
    format: str
    sample_bytes: int
    stdev_bytes: int
    batch: int
    step_seconds: float
    least_utilisation: int

    def settings(self, data: Path) -> dict[str, object]:
        return {
            "framework": "pytorch",
            "dataset.data_folder": data,
            "dataset.format": self.format,
            "dataset.num_files_train": self.batch * STEPS * MOST_ACCELERATORS,
            "dataset.num_files_eval": 0,
            "dataset.num_subfolders_train": 0,
            "dataset.num_subfolders_eval": 0,
            "dataset.num_samples_per_file": 1,
            "dataset.record_length": self.sample_bytes,
            "dataset.record_length_stdev": self.stdev_bytes,
            "dataset.record_length_resize": 65536,
            "reader.data_loader": "pytorch",
            "reader.batch_size": self.batch,
            "reader.read_threads": 2,
            "reader.file_shuffle": "seed",
            "reader.sample_shuffle": "seed",
            "train.epochs": 1,
            "train.total_training_steps": STEPS,
            "train.computation_time": self.step_seconds,
            "workflow.evaluation": False,
        }


SHAPES = [
    # An H100's step, with samples of a thirty-second of the size.
    Shape("unet3d", "npz", 146_600_628 // 32, 68_341_808 // 32, 7, 0.323, 90),
    # A B200's samples, with steps eight times as long, since the same cores decode them.
    Shape("retinanet", "jpeg", 322_957, 0, 24, 0.04755 * 8, 85),
]


def dlio(env: Path, ranks: int, settings: dict[str, object], report: str = "") -> Any:
    """Returns that file of its results."""
    with tempfile.TemporaryDirectory() as results:
        words = [f"++workload.{key}={value}" for key, value in settings.items()]
        words += [f"++workload.output.folder={results}", f"hydra.run.dir={results}"]
        launch = [f"{env}/bin/mpiexec", "-n", str(ranks), f"{env}/bin/dlio_benchmark"]
        done = subprocess.run(launch + words, capture_output=True, text=True, timeout=900)
        if done.returncode != 0:
            raise OSError(f"dlio_benchmark failed: {done.stderr[-2000:]}")
        return report and json.loads(Path(results, report).read_text())


def most_accelerators(env: Path, shape: Shape, data: Path, written: Path, read: Path) -> str:
    """Searches by halves. Every try is one epoch, of files that its mount has never read."""
    kept, missed, tries = 0, MOST_ACCELERATORS + 1, {}
    while missed - kept > 1:
        count = (kept + missed) // 2
        name, files = f"{shape.name}-{count}", shape.batch * STEPS * count
        for part in ("train", "valid"):
            (written / name / part).mkdir(parents=True)
        for sample in sorted((data / "train").iterdir())[:files]:
            shutil.copyfile(sample, written / name / "train" / sample.name)
        time.sleep(3)
        drop_caches()
        settings = shape.settings(read / name)
        settings |= {"workflow.generate_data": False, "dataset.num_files_train": files}
        metric = dlio(env, count, settings, "summary.json")["metric"]
        shutil.rmtree(written / name)
        tries[count] = metric["train_au_mean_percentage"]
        kept, missed = (count, missed) if tries[count] >= shape.least_utilisation else (kept, count)
    each = ", ".join(f"{count} at {share:.0f}%" for count, share in sorted(tries.items()))
    return f"{kept} accelerators ({each})"


def checkpoints(env: Path, data: Path, folder: Path) -> str:
    """Ranks meet between checkpoints, so the time from one start to the next is the slowest's."""
    settings = SHAPES[1].settings(data) | {
        "workflow.generate_data": False,
        "workflow.checkpoint": True,
        "reader.batch_size": 1,
        "reader.read_threads": 0,
        "train.computation_time": 0,
        "train.total_training_steps": CHECKPOINTS,
        "checkpoint.checkpoint_folder": folder,
        "checkpoint.type": "all_ranks",
        "checkpoint.steps_between_checkpoints": 1,
        "checkpoint.model_size": WEIGHT_BYTES,
        # It saves three tensors of this size.
        "checkpoint.optimization_groups": [OPTIMISER_BYTES // 3],
    }
    stats = dlio(env, CHECKPOINT_RANKS, settings, "per_epoch_stats.json")["1"]
    first, last = (datetime.fromisoformat(stats[f"ckpt{n}"]["start"]) for n in (1, CHECKPOINTS))
    saved = (CHECKPOINTS - 1) * CHECKPOINT_RANKS * (WEIGHT_BYTES + OPTIMISER_BYTES)
    return f"{saved / (last - first).total_seconds() / 1e6:.0f} MB/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", type=Path, help="an environment with dlio-benchmark and mpiexec")
    parser.add_argument("data", type=Path, help="a local folder, where 5 GB of samples are kept")
    parser.add_argument("dirs", type=Path, nargs="*", metavar="DIR")
    args = parser.parse_args()
    env, data = args.env.resolve(), args.data.resolve()
    for shape in SHAPES:
        if not (data / shape.name).exists():
            making = {"workflow.generate_data": True, "workflow.train": False}
            dlio(env, 2, shape.settings(data / "new") | making)
            (data / "new").rename(data / shape.name)
    for folder in args.dirs:
        name = f"dlio-{time.time_ns()}"
        written, read = (folder.resolve() / mount / name for mount in ("mnt-a", "mnt-b"))
        for shape in SHAPES:
            result = most_accelerators(env, shape, data / shape.name, written, read)
            print(f"{folder.name:12}{shape.name:12}{result}", flush=True)
        result = checkpoints(env, data / SHAPES[1].name, written / "checkpoints")
        print(f"{folder.name:12}{'checkpoint':12}{result}", flush=True)


if __name__ == "__main__":
    main()
