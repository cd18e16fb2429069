#!/usr/bin/env python3
"""Times a cold `import torch` from an environment on each system, and a cold load of weights.

Each DIR is that of a system which a script in benches/peers has brought up. Needs root.
"""

import argparse
import statistics
import time
from pathlib import Path

from dev_cluster import drop_caches, run

ROUNDS = 3

SAVE = """
import sys, torch, safetensors.torch
tensors = {str(n): torch.full([4 << 20], float(n)) for n in range(64)}
safetensors.torch.save_file(tensors, sys.argv[1])
"""
# Prints the two times. Copying each tensor makes the mapping read all of it.
LOAD = """
import sys, time
began = time.monotonic()
import torch
imported = time.monotonic()
import safetensors.torch
assert torch.__file__.startswith(sys.argv[2]), torch.__file__
model = {str(n): torch.zeros(4 << 20) for n in range(64)}
ready = time.monotonic()
for name, tensor in safetensors.torch.load_file(sys.argv[1]).items():
    model[name].copy_(tensor)
print(imported - began, time.monotonic() - ready)
assert all((tensor == int(name)).all() for name, tensor in model.items())
"""


def start(top: Path) -> list[float]:
    drop_caches()
    said = run(top / "env/bin/python", "-IB", "-c", LOAD, top / "model.safetensors", top)
    return [float(word) for word in said.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", type=Path, help="a conda environment with torch and safetensors")
    parser.add_argument("dirs", type=Path, nargs="+", metavar="DIR")
    args = parser.parse_args()
    for folder in args.dirs:
        name = f"startup-{time.time_ns()}"
        written, read = (folder.resolve() / mount / name for mount in ("mnt-a", "mnt-b"))
        written.mkdir()
        run("cp", "-R", "--preserve=mode,timestamps", args.env, written / "env")
        run(args.env / "bin/python", "-c", SAVE, written / "model.safetensors")
        time.sleep(3)
        rounds = [start(read) for _ in range(ROUNDS)]
        for step, times in zip(["import", "load"], zip(*rounds, strict=True), strict=True):
            first, later = times[0], statistics.median(times[1:])
            print(f"{folder.name:12}{step:8}first {first:.2f} s, then {later:.2f} s", flush=True)


if __name__ == "__main__":
    main()
