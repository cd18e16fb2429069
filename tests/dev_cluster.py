"""A pytest plugin: one `dev` cluster, on a loopback that `run` has made for it."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from waiting import wait_for

assert os.getppid() == 1, "start these with their folder's `run`, which gives them a loopback"


class Cluster:
    def __init__(self, folder):
        self.folder, self.binary = folder, folder / "bin/sluicefs"
        self.binary.parent.mkdir()
        # The build folder may be closed to other users.
        shutil.copy(os.environ["SLUICEFS"], self.binary)
        os.environ["SLUICEFS_CONFIG"] = str(folder / "d/client.toml")

    def run(self, *arguments, check=True):
        done = subprocess.run(
            [self.binary, *arguments], capture_output=True, text=True, timeout=180
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    @contextlib.contextmanager
    def running(self, *command):
        with subprocess.Popen(command) as process:
            try:
                yield
            finally:
                process.terminate()

    @contextlib.contextmanager
    def mounted(self, *flags):
        point = Path(tempfile.mkdtemp(dir=self.folder))
        with self.running(self.binary, "mount", "default", point, *flags):
            wait_for("a mount", point.is_mount)
            yield point


@contextlib.contextmanager
def started():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        dev = Cluster(Path(folder))
        with dev.running(dev.binary, "dev", "--dir", f"{folder}/d", "--size", "4GiB"):
            wait_for("dev", (dev.folder / "d/mnt").is_mount)
            yield dev


@pytest.fixture(scope="session")
def cluster():
    with started() as dev:
        yield dev


@pytest.fixture
def doomed_cluster(monkeypatch):
    """One that a test may wreck."""
    monkeypatch.setenv("SLUICEFS_CONFIG", "")
    with started() as dev:
        yield dev


@pytest.fixture(scope="session")
def top(cluster):
    """A plain mount."""
    return cluster.folder / "d/mnt"
