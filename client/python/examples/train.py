"""Trains on two ranks from loose files, checkpoints each epoch, and resumes from the latest.

    sluicefs dev -- python train.py --epochs 2
    sluicefs dev -- python train.py --epochs 4      # goes on from epoch 2

It needs `torch` and `sluicefs`, and no mount.
"""

import argparse
import os
import tempfile
from typing import Any

import sluicefs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sluicefs.checkpoint import Reader, Writer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, Dataset, DistributedSampler

RANKS, CLASSES, FEATURES, SAMPLES = 2, 4, 256, 256


class Samples(Dataset[tuple[torch.Tensor, int]]):
    """Files named LABEL-NUMBER. Each worker reads a whole batch with one call."""

    def __init__(self, fs: sluicefs.FileSystem, folder: str) -> None:
        self.fs, self.folder, self.names = fs, folder, sorted(fs.listdir(folder))

    def __len__(self) -> int:
        return len(self.names)

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, int]]:
        names = [self.names[index] for index in indices]
        batch = torch.empty(len(names), FEATURES)
        self.fs.read_many([f"{self.folder}/{name}" for name in names], batch)
        return [(row, int(name.split("-")[0])) for row, name in zip(batch, names, strict=True)]


def make_samples(fs: sluicefs.FileSystem, folder: str) -> None:
    torch.manual_seed(0)
    centres = torch.randn(CLASSES, FEATURES)
    fs.makedirs(f"{folder}.tmp", exist_ok=True)
    for number in range(SAMPLES):
        label = number % CLASSES
        fs.write_from(f"{folder}.tmp/{label}-{number}", centres[label] + 4 * torch.randn(FEATURES))
    fs.rename(f"{folder}.tmp", folder)


def train(rank: int, meeting: str, fs: sluicefs.FileSystem, run: str, epochs: int) -> None:
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(FEATURES, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    done = max((int(name) for name in fs.listdir(run) if name.isdigit()), default=0)
    if done:
        loaded = state()
        dcp.load(loaded, storage_reader=Reader(f"{run}/{done}", fs=fs))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    samples = Samples(fs, f"{run}/samples")
    sampler = DistributedSampler[Any](samples)
    loader = DataLoader(samples, 16, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    for epoch in range(done + 1, epochs + 1):
        sampler.set_epoch(epoch)
        total = 0.0
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item()
        dcp.save(state(), storage_writer=Writer(f"{run}/{epoch}.tmp", fs=fs))
        if rank == 0:
            # A checkpoint that has its final name is whole.
            fs.rename(f"{run}/{epoch}.tmp", f"{run}/{epoch}")
            print(f"epoch {epoch}: loss {total / len(loader):.6f}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="example", help="its folder in the filesystem")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    fs = sluicefs.connect("default")
    if not fs.exists(f"{args.run}/samples"):
        make_samples(fs, f"{args.run}/samples")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/meeting", fs, args.run, args.epochs)
        torch.multiprocessing.spawn(train, arguments, nprocs=RANKS)


if __name__ == "__main__":
    main()
