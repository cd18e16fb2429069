#!/usr/bin/env python3
"""Access patterns from public bug reports, against two mounts of one file system.

A case gets one fresh directory as seen through DIR_A and through DIR_B, and uses
only the standard library.
"""

import contextlib
import fcntl
import mmap
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import runner

CASES: dict[str, runner.Check] = {}


def case(function: runner.Check) -> runner.Check:
    CASES[function.__name__] = function
    return function


@case
def flock_excludes_other_mount(a: Path, b: Path) -> None:
    """An exclusive flock holds on every mount, until its owner is killed."""
    code = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX)"
    command = [sys.executable, "-uc", code + "; print(); input()", str(a / "lock")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout and holder.stdout.readline(), "flock failed"
        with (b / "lock").open("w") as rival:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
                raise AssertionError("both mounts hold the lock")
            holder.kill()
            fcntl.flock(rival, fcntl.LOCK_EX)


@case
def flock_shared_readers(a: Path, b: Path) -> None:
    """Read-only descriptors share a flock, keep a writer out and free it on close."""
    (a / "data").write_bytes(b"x")
    with (a / "data").open("r+b") as writer:
        with (b / "data").open("rb") as one, (b / "data").open("rb") as two:
            fcntl.flock(one, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(two, fcntl.LOCK_SH | fcntl.LOCK_NB)
            one.close()
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
                raise AssertionError("a writer got past a reader")
        fcntl.flock(writer, fcntl.LOCK_EX)


@case
def sqlite_two_writers(a: Path, b: Path) -> None:
    """Byte-range locks exclude across mounts and refresh the pages they guard."""
    code = """if True:
        import sqlite3, sys, time
        db = sqlite3.connect(sys.argv[1], 15, isolation_level=None)
        db.execute("PRAGMA synchronous=OFF")
        for _ in range(20):
            db.execute("BEGIN IMMEDIATE")
            db.execute("INSERT INTO t SELECT max(n) + 1 FROM t")
            time.sleep(0.005)
            db.execute("COMMIT")
    """
    with contextlib.closing(sqlite3.connect(a / "db")) as db:
        db.execute("CREATE TABLE t AS SELECT 0 AS n")
    commands = [[sys.executable, "-c", code, str(root / "db")] for root in (a, b)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(subprocess.call, commands)) == [0, 0]
    with contextlib.closing(sqlite3.connect(b / "db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert [n for (n,) in db.execute("SELECT n FROM t")] == list(range(41))


@case
def file_visible_after_miss(a: Path, b: Path) -> None:
    """A rank that looked too early finds the file once another rank has closed it."""
    assert not (b / "index").exists()
    assert os.listdir(b) == []
    (a / "index").write_bytes(b"offsets")
    assert (b / "index").read_bytes() == b"offsets"
    assert os.listdir(b) == ["index"]


@case
def checkpoint_dir_rename(a: Path, b: Path) -> None:
    """After a directory is renamed, no mount still sees its old name."""
    (a / "staging").mkdir()
    for rank, root in enumerate((a, b)):
        (root / f"staging/rank{rank}").write_text(str(rank))
    assert (b / "staging").is_dir() and not (b / "final").exists()
    (a / "staging").rename(a / "final")
    directory = os.open(a / "final", os.O_RDONLY)
    os.fsync(directory)
    os.close(directory)
    assert not (b / "staging").exists()
    assert [path.read_text() for path in sorted((b / "final").iterdir())] == ["0", "1"]


@case
def read_while_replaced(a: Path, b: Path) -> None:
    """An open file keeps its content when another mount renames over it."""
    old = os.urandom(4 << 20)
    (a / "lib").write_bytes(old)
    with (b / "lib").open("rb", buffering=0) as reader:
        head = reader.read(100)
        (a / "new").write_bytes(b"new")
        (a / "new").replace(a / "lib")
        assert (b / "lib").read_bytes() == b"new"
        assert os.fstat(reader.fileno()).st_size == len(old)
        assert head + reader.read() == old


@case
def rmtree_with_open_file(a: Path, b: Path) -> None:
    """A tree can be removed while both mounts still read one of its files."""
    data = os.urandom(1 << 20)
    (a / "run").mkdir()
    (a / "run/events").write_bytes(data)
    with (a / "run/events").open("rb") as near, (b / "run/events").open("rb") as far:
        shutil.rmtree(a / "run")
        assert os.listdir(b) == []
        assert near.read() == far.read() == data


@case
def reopen_after_append(a: Path, b: Path) -> None:
    """Opening after another mount's close reads past any cached size."""
    expected = b""
    for i in range(10):
        with (a / "log").open("ab") as out:
            out.write(line := b"line %d\n" % i)
        expected += line
        assert (b / "log").read_bytes() == expected
        (b / "log").stat()  # A read drops the cached attributes; cache them again.


@case
def alternating_appends(a: Path, b: Path) -> None:
    """O_APPEND lands at the true end of a file that another mount just extended."""
    for i, root in enumerate([a, b] * 5):
        with (root / "results").open("a") as out:
            out.write(str(i))
        (root / "results").stat()
    assert (a / "results").read_text() == (b / "results").read_text() == "0123456789"


@case
def interleaved_unaligned_writes(a: Path, b: Path) -> None:
    """Two mounts write disjoint records that share pages of one file."""
    size, count = 10_007, 100
    data = os.urandom(size * count)
    (a / "shared").touch()
    with (a / "shared").open("r+b") as even, (b / "shared").open("r+b") as odd:
        for i in range(count):
            record = data[i * size : (i + 1) * size]
            assert os.pwrite((even, odd)[i % 2].fileno(), record, i * size) == size
    assert (a / "shared").read_bytes() == (b / "shared").read_bytes() == data


@case
def tail_sees_no_zeros(a: Path, b: Path) -> None:
    """A reader that follows a growing file never gets ahead of its data."""
    lines = [b"%d," % i * 200 + b"\n" for i in range(100)]
    expected, seen = b"".join(lines), b""
    (a / "log").touch()

    def write() -> None:
        with (a / "log").open("ab", buffering=0) as out:
            for line in lines:
                out.write(line)
                time.sleep(0.002)

    with (b / "log").open("rb", buffering=0) as tail, ThreadPoolExecutor(1) as pool:
        writer, deadline = pool.submit(write), time.monotonic() + 5
        while len(seen) < len(expected) and time.monotonic() < deadline:
            seen += tail.read(1 << 16)
        writer.result()
    assert seen == expected, f"{len(seen)} bytes read, {seen.count(0)} of them zero"


@case
def mmap_weights(a: Path, b: Path) -> None:
    """Shared and private mappings both work, and outlive their descriptor."""
    (a / "weights").write_bytes(data := os.urandom(3_000_001))
    with (b / "weights").open("rb") as file:
        shared = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        private = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with shared, private:
        assert private[:] == data
        private[:8] = bytes(8)
        assert shared[:] == data
    assert (a / "weights").read_bytes() == data


@case
def mmap_write_without_msync(a: Path, b: Path) -> None:
    """Stores to a shared mapping reach other mounts after munmap and close."""
    data = os.urandom(1_000_003)
    with (a / "array").open("w+b") as file:
        file.truncate(len(data))
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[:] = data
    assert (b / "array").read_bytes() == data


@case
def presize_write_rename(a: Path, b: Path) -> None:
    """Create a private file, set its length, fill it and rename it into place."""
    data = os.urandom(2_000_000)
    descriptor, name = tempfile.mkstemp(dir=a)
    with open(descriptor, "wb") as out:
        out.truncate(len(data))
        out.write(data)
        out.flush()
        os.fchmod(descriptor, 0o644)
        os.rename(name, a / "model")
    assert (b / "model").read_bytes() == data


@case
def symlink_snapshot(a: Path, b: Path) -> None:
    """Relative symlinks into a blob store resolve, and can be pointed elsewhere."""
    (a / "snapshot").mkdir()
    assert not (b / "snapshot/config").exists()
    for blob in ("one", "two"):
        (a / blob).write_text(blob)
        (a / "snapshot/config").unlink(missing_ok=True)
        (a / "snapshot/config").symlink_to(f"../{blob}")
        assert os.readlink(b / "snapshot/config") == f"../{blob}"
        assert (b / "snapshot/config").read_text() == blob


@case
def statfs_free_space(a: Path, b: Path) -> None:
    """Tools that check for room before writing are told that there is some."""
    for root in (a, b):
        usage = shutil.disk_usage(root)
        assert 1 << 20 < usage.free <= usage.total, usage


@case
def seek_back_and_patch(a: Path, b: Path) -> None:
    """A container format goes back to fill in headers, and later adds members."""
    members = {name: os.urandom(1_500_000) for name in ("x", "y", "z")}
    for name, data in members.items():
        with zipfile.ZipFile(a / "arrays.zip", "a") as archive:
            archive.writestr(name, data)
    with zipfile.ZipFile(b / "arrays.zip") as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == members


@case
def copy_with_metadata(a: Path, b: Path) -> None:
    """A copy keeps its mode and modification time."""
    (a / "source").write_text("artifact")
    (a / "source").chmod(0o750)
    os.utime(a / "source", ns=(0, 1_600_000_000_123_456_789))
    shutil.copy2(a / "source", a / "copy")
    info = (b / "copy").stat()
    assert stat.S_IMODE(info.st_mode) == 0o750
    assert info.st_mtime_ns == 1_600_000_000_123_456_789
    assert (b / "copy").read_text() == "artifact"


@case
def sendfile_copy(a: Path, b: Path) -> None:
    """sendfile copies a file that this mount has never read, hole included."""
    data = os.urandom(1 << 20)
    with (a / "source").open("wb") as out:
        out.seek(1 << 20)
        out.write(data)
    with (b / "source").open("rb") as source, (b / "copy").open("wb") as out:
        while os.sendfile(out.fileno(), source.fileno(), None, 1 << 23):
            pass
    assert (a / "copy").read_bytes() == bytes(1 << 20) + data


if __name__ == "__main__":
    sys.exit(runner.run_all(CASES, runner.options(__doc__, CASES, timeout=30)))
