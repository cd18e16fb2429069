"""These tests run under `dev`, with two mounts: see `../run`."""

import os
import random
import uuid
from pathlib import Path

import pytest
import sluicefs


@pytest.fixture
def fs():
    return sluicefs.connect("default")


@pytest.fixture
def folder():
    """A new folder's path in the filesystem."""
    name = uuid.uuid4().hex
    sluicefs.connect("default").mkdir(name)
    return name


@pytest.fixture
def mounted(folder):
    """The same folder, through a mount."""
    return Path(os.environ["MOUNT"], folder)


@pytest.fixture(scope="session")
def data():
    return random.Random(0).randbytes((9 << 20) + 77)


@pytest.fixture
def stored(fs, folder, data):
    """The path of a file that holds `data`."""
    fs.write_from(f"{folder}/data", data)
    return f"{folder}/data"
