#!/usr/bin/env python3
"""Trains on loose JPEGs for three epochs, the first cold, beside the same job on synthetic data.

Each DIR has one system's `mnt-a` and `mnt-b`, from `peers/`. The files are written through one and
read through the other. With no GPU, a small model is trained and a sleep fills the rest of each
step. Needs root, torch and torchvision.
"""

import argparse
import io
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import torch
from dev_cluster import drop_caches
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

CLASSES = 10
FILES = 6400
SIDE = 64
BATCH = 32
WORKERS = 4
EPOCHS = 3


def fill(top: Path) -> None:
    def save(number: int) -> None:
        pixels = numpy.random.default_rng(number).integers(256, size=(SIDE, SIDE, 3), dtype="u1")
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG")
        (top / f"{number * CLASSES // FILES}/{number}.jpg").write_bytes(encoded.getvalue())

    for label in range(CLASSES):
        (top / str(label)).mkdir(parents=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(FILES)))


def train(dataset: Dataset[tuple[torch.Tensor, ...]], step_seconds: float) -> list[float]:
    """Returns each epoch's time."""
    loader = DataLoader(dataset, BATCH, True, num_workers=WORKERS, persistent_workers=True)
    model = torch.nn.Linear(3 * (SIDE // 8) ** 2, CLASSES)
    optimizer, times = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(EPOCHS):
        began, seen = time.monotonic(), 0
        for images, labels in loader:
            due = time.monotonic() + step_seconds
            optimizer.zero_grad()
            guesses = model(images[:, :, ::8, ::8].flatten(1) / 255)
            torch.nn.functional.cross_entropy(guesses, labels).backward()
            optimizer.step()
            seen += len(labels)
            time.sleep(max(0, due - time.monotonic()))
        times.append(time.monotonic() - began)
        if seen != FILES:
            raise OSError(f"an epoch had {seen} of {FILES} files")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dirs", type=Path, nargs="+", metavar="DIR")
    parser.add_argument("--step-ms", type=float, action="append", required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    images = torch.randint(256, (FILES, 3, SIDE, SIDE), dtype=torch.uint8)
    synthetic = TensorDataset(images, torch.randint(CLASSES, (FILES,)))
    for step_ms in args.step_ms:
        baseline = train(synthetic, step_ms / 1000)
        for folder in args.dirs:
            # Ends a run that hangs in a mount.
            signal.alarm(900)
            # New files each time, since some systems keep data in their own processes.
            name = f"jpegs-{time.time_ns()}"
            fill(folder / "mnt-a" / name)
            time.sleep(3)
            drop_caches()
            files = ImageFolder(folder / "mnt-b" / name, PILToTensor())
            times = train(files, step_ms / 1000)
            each = ", ".join(
                f"{one / other:.0%}" for one, other in zip(baseline, times, strict=True)
            )
            print(
                f"{step_ms:g} ms  {folder.name:12}{sum(baseline) / sum(times):.1%} ({each})",
                flush=True,
            )


if __name__ == "__main__":
    main()
