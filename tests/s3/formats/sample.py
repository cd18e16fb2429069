"""What the samples hold. Those that have been committed depend on every line of it."""

import contextlib
import subprocess
from pathlib import Path

from rig import BINARY, MIB, noise, wait_for, write

HERE = Path(__file__).parent
NODES = [f"node{number}" for number in (1, 2, 3)]


def repeating(seed, size):
    """It compresses well, and a misplaced block shows."""
    return (noise(seed, 4099) * (size // 4099 + 1))[:size]


CODED, LOGGED, UNDRAINED = repeating(1, 9 * MIB), repeating(2, 70_000), repeating(3, 5 * MIB)
# The first half of the volume.
BLOCKS = repeating(6, MIB // 2)


def fill(top):
    files = {f"many/{number}": repeating(4, 100 + number) for number in range(200)}
    write(top, files | {"large": repeating(5, 5 * MIB), "empty": b"", "a b/é": b"x"})
    script = """ln large again; ln -s ../large many/link; mkfifo pipe
        printf changed | dd of=large bs=1 seek=70000 conv=notrunc status=none
        truncate -s 1G holes; echo end >> holes
        chmod -R u=rwX,go=rX .; setfacl -m u:7:rw large; chown 7:8 empty; chmod 4755 empty
        python3 -c 'import os; os.setxattr("large", "user.note", b"kept")'
        find . -exec touch -h -d @1700000000 {} +"""
    subprocess.run(["sh", "-ec", script], cwd=top, check=True, timeout=60)
    return top


@contextlib.contextmanager
def writing_back(folder, *flags):
    """A mount whose tier is `folder/tier`, with its process."""
    point = folder / "local"
    point.mkdir()
    command = [BINARY, "mount", "default", point, "--cache-dir", folder / "tier", "--write-back"]
    with subprocess.Popen([*command, *flags]) as mount:
        try:
            wait_for("the mount", point.is_mount)
            yield point, mount
        finally:
            mount.terminate()
