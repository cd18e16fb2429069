#!/usr/bin/env python3
"""Measures reads into a GPU and writes from it, beside the ways through the host. Needs root."""

import os
import statistics
import zlib
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import sluicefs
import sluicefs.safetensors
import torch
from dev_cluster import GIB, cluster, command_line, drop_caches, seconds, start_watchdog

SIZE = 2 * GIB
TENSORS = 64

Ways = dict[str, Callable[[], object]]


def compare(ways: Ways, check: Callable[[str], None], rounds: int) -> None:
    """Prints the medians of rounds in which the ways take turns, and each one's to the last."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, work in ways.items():
            drop_caches()
            torch.cuda.synchronize()
            times[name].append(seconds(work) + seconds(torch.cuda.synchronize))
            check(name)
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    *_, last = medians.values()
    for name, median in medians.items():
        spread = f"{SIZE / max(times[name]) / 1e6:,.0f} to {SIZE / min(times[name]) / 1e6:,.0f}"
        print(f"{name:44}{SIZE / median / 1e6:8,.0f} MB/s {last / median:6.2f}x   ({spread})")
    print(flush=True)


def writes(fs: sluicefs.FileSystem, mount: Path, data: torch.Tensor, rounds: int) -> None:
    pinned = data.cpu().pin_memory()
    checksum = zlib.crc32(pinned.numpy().data)

    def through_mount() -> None:
        with open(mount / "written", "wb") as file:
            file.write(pinned.copy_(data).numpy().data)
            os.fsync(file.fileno())

    def check(name: str) -> None:
        if zlib.crc32(fs.read_many(["written"])[0]) != checksum:
            raise OSError(f"{name}: wrong bytes")
        fs.remove("written")

    ways: Ways = {
        "write_from the GPU": lambda: fs.write_from("written", data),
        "write_from pinned host memory": lambda: fs.write_from("written", pinned),
        "a copy to pinned memory, then the mount": through_mount,
    }
    compare(ways, check, rounds)


def reads(fs: sluicefs.FileSystem, mount: Path, data: torch.Tensor, rounds: int) -> None:
    fs.write_from("large", data)
    gpu, pinned = torch.zeros_like(data), torch.zeros(SIZE, dtype=torch.uint8, pin_memory=True)

    def through_mount() -> None:
        with open(mount / "large", "rb") as file:
            file.readinto(pinned.numpy().data)
        gpu.copy_(pinned)

    def check(name: str) -> None:
        if not (pinned.cuda() if "host" in name else gpu).equal(data):
            raise OSError(f"{name}: wrong bytes")
        gpu.zero_()
        pinned.zero_()

    ways: Ways = {
        "read_into the GPU": lambda: fs.read_into("large", gpu),
        "read_into pinned host memory": lambda: fs.read_into("large", pinned),
        "the mount to pinned memory, then a copy": through_mount,
    }
    compare(ways, check, rounds)


def weights(fs: sluicefs.FileSystem, mount: Path, data: torch.Tensor, rounds: int) -> None:
    tensors = {str(number): part for number, part in enumerate(data.chunk(TENSORS))}
    sluicefs.safetensors.save_file(tensors, "weights", fs=fs)
    path, found = mount / "weights", dict[str, torch.Tensor]()

    def check(name: str) -> None:
        if not all(found.pop(key).equal(tensor) for key, tensor in tensors.items()):
            raise OSError(f"{name}: wrong bytes")

    ways: Ways = {
        "our safetensors loader": lambda: found.update(
            sluicefs.safetensors.load_file(path, "cuda")
        ),
        "safetensors' own, on the mount": lambda: found.update(
            safetensors.torch.load_file(path, "cuda")
        ),
    }
    compare(ways, check, rounds)


def main() -> None:
    parser = command_line(__doc__, free_gib=48)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    start_watchdog()
    data = torch.randint(256, (SIZE,), dtype=torch.uint8, device="cuda")
    for measure in (reads, weights, writes):
        with (
            cluster(args.sluicefs, args.dir) as dev,
            sluicefs.connect("default", dev.folder / "client.toml") as fs,
        ):
            measure(fs, dev.folder / "b", data, args.rounds)


if __name__ == "__main__":
    main()
