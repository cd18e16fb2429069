"""Commands, clusters and trees for the tests here."""

import contextlib
import os
import random
import stat
import subprocess
from functools import partial
from pathlib import Path

import waiting

BINARY = os.environ["SLUICEFS"]
PORT = 8333
SECRET = "a-secret-that-no-log-may-show"
MIB = 1 << 20
wait_for = partial(waiting.wait_for, seconds=90)


def attempt(*arguments, **variables):
    command, environment = [BINARY, *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert SECRET not in done.stdout + done.stderr
    return done


def run(*arguments, **variables):
    done = attempt(*arguments, **variables)
    assert (done.returncode, done.stderr) == (0, ""), done
    return done.stdout


def refusal(*arguments, **variables):
    """The lines of a command that must fail."""
    done = attempt(*arguments, **variables)
    assert done.returncode == 1, done
    return done.stderr.splitlines()


@contextlib.contextmanager
def started(*arguments):
    """The process gets SIGKILL at the end."""
    with subprocess.Popen([BINARY, *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def cluster(folder):
    """Gives its mount, and makes it the one that commands use meanwhile."""
    command = [BINARY, "dev", "--dir", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dev:
        try:
            assert any(line.startswith("ready") for line in dev.stdout)
            os.environ["SLUICEFS_CONFIG"] = f"{folder}/client.toml"
            yield folder / "mnt"
        finally:
            os.environ.pop("SLUICEFS_CONFIG", None)
            dev.terminate()
    assert not any(SECRET in log.read_text() for log in folder.glob("node*/log"))


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def write(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)


def files_in(top):
    return {str(it.relative_to(top)): it.read_bytes() for it in top.rglob("*") if it.is_file()}


def keys_in(s3, bucket, prefix=""):
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    return [it["Key"] for page in pages for it in page.get("Contents", [])]


def objects_in(s3, bucket, prefix=""):
    keys = keys_in(s3, bucket, prefix)
    return {
        key[len(prefix) :]: s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys
    }


def stored_runs(path):
    runs, end = [], 0
    with open(path, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            start = file.seek(end, os.SEEK_DATA)
            end = file.seek(start, os.SEEK_HOLE)
            runs.append((start, os.pread(file.fileno(), end - start, start)))
    return runs


def picture(top: Path):
    """All that a backup must keep: with each path, the first of its other names."""
    found, firsts = {}, {}
    for path in [top, *sorted(top.rglob("*"))]:
        name, it = path.relative_to(top), path.lstat()
        xattrs = os.listxattr(path, follow_symlinks=False)
        found[name] = (
            (it.st_mode, it.st_uid, it.st_gid, it.st_mtime_ns, it.st_rdev),
            firsts.setdefault(it.st_ino, name),
            {key: os.getxattr(path, key, follow_symlinks=False) for key in xattrs},
            path.is_symlink() and os.readlink(path),
            stat.S_ISREG(it.st_mode) and (it.st_size, hash(tuple(stored_runs(path)))),
        )
    return found
