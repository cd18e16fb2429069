"""load.py OWN OTHER: writes checksummed files in OWN, and checks those that appear in OTHER.

For each line of input it prints how many it has written and checked. Any error ends it.
"""

import hashlib
import os
import random
import select
import sys
from pathlib import Path

PAUSE_SECONDS = 0.05


def seal(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(bytes(path) + body).digest() + body


def write(path: Path) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("xb") as file:
        file.write(seal(path, random.randbytes(int(2 ** random.uniform(8, 21)))))
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)


def check(path: Path) -> None:
    found = path.read_bytes()
    assert found == seal(path, found[32:]), f"{path} has the wrong bytes"


def main(own: Path, other: Path) -> None:
    own.mkdir()
    written = checked = 0
    while True:
        write(own / str(written))
        written += 1
        if other.exists() and str(checked) in os.listdir(other):
            check(other / str(checked))
            checked += 1
        if select.select([sys.stdin], [], [], PAUSE_SECONDS)[0]:
            if not sys.stdin.readline():
                break
            print(written, checked, flush=True)
    # What was written or read before a restart must be there after it.
    for number in range(written):
        check(own / str(number))


main(*map(Path, sys.argv[1:]))
