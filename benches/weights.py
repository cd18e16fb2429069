#!/usr/bin/env python3
"""Measures loading a model's weights in each usual way, against one sequential read of them.

They are written through one mount and read, cold and checked, through another. Needs root, torch
and safetensors.
"""

import mmap
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from dev_cluster import cluster, drop_caches, run_measures, seconds

MIB = 1 << 20
ROUNDS = 5
LAYERS = 11
LAYER_BYTES = {"norm": 4096} | dict.fromkeys("qkvo", 8 * MIB) | dict.fromkeys("gud", 22 * MIB)

Tensors = dict[str, torch.Tensor]


def by_reads(path: Path, target: memoryview, step: int) -> None:
    with path.open("rb", buffering=0) as file:
        for start in range(0, len(target), step):
            file.readinto(target[start : start + step])


def by_mapping(path: Path, target: memoryview) -> None:
    step = 16 * MIB
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping,
        memoryview(mapping) as source,
    ):
        for start in range(0, len(target), step):
            target[start : start + step] = source[start : start + step]


def into_model(load: Callable[[], Tensors], model: Tensors) -> None:
    """The model's order is not the order of a safetensors file."""
    loaded = load()
    for name, tensor in model.items():
        tensor.copy_(loaded[name])


def weights(binary: str, parent: Path) -> str:
    """Each way loads 1.05 GiB into memory that has been touched."""
    torch.manual_seed(0)
    saved = {
        f"{layer}.{name}": torch.randn(size // 4)
        for layer in range(LAYERS)
        for name, size in LAYER_BYTES.items()
    }
    model = {name: tensor.clone() for name, tensor in saved.items()}
    expected = safetensors.torch.save(saved)
    memory = memoryview(mmap.mmap(-1, len(expected) + 4096, flags=mmap.MAP_PRIVATE))
    # glibc copies backwards to just above the source's place in a page.
    backwards, forwards = (memory[at : at + len(expected)] for at in (16, 2048))

    def timed(load: Callable[[], None], target: memoryview | None) -> float:
        memory[:] = bytes(len(memory))
        for tensor in model.values():
            tensor.zero_()
        drop_caches()
        taken = seconds(load)
        if target is None:
            is_right = all(tensor.equal(saved[name]) for name, tensor in model.items())
        else:
            is_right = target.tobytes() == expected
        if not is_right:
            raise OSError("wrong bytes were loaded")
        return taken

    with cluster(binary, parent) as dev:
        (dev.folder / "a/model.safetensors").write_bytes(expected)
        torch.save(saved, dev.folder / "a/model.pt")
        path, pickled = dev.folder / "b/model.safetensors", dev.folder / "b/model.pt"
        ways: dict[str, tuple[Callable[[], None], memoryview | None]] = {
            "1 MiB reads": (partial(by_reads, path, forwards, MIB), forwards),
            "4 KiB reads": (partial(by_reads, path, forwards, 4096), forwards),
            "safetensors": (
                partial(into_model, partial(safetensors.torch.load_file, path), model),
                None,
            ),
            "torch.load(mmap=True)": (
                partial(into_model, partial(torch.load, pickled, mmap=True), model),
                None,
            ),
            "memcpy forwards": (partial(by_mapping, path, forwards), forwards),
            "memcpy backwards": (partial(by_mapping, path, backwards), backwards),
        }
        rounds = [{name: timed(*way) for name, way in ways.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in ways}
    return "; ".join(
        f"{name} {len(expected) / taken / 1e6:.0f} MB/s ({taken / medians['1 MiB reads']:.2f}x)"
        for name, taken in medians.items()
    )


if __name__ == "__main__":
    sys.exit(run_measures(__doc__, {"weights": weights}))
