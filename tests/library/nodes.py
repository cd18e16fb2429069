"""The nodes of the `dev` cluster that the tests run under, and the counters of this process."""

import contextlib
import os
import signal
import time
from pathlib import Path

import sluicefs
from waiting import wait_for

FOLDER = Path(os.environ["SLUICEFS_CONFIG"]).parent
PIDS = [int(path.read_text()) for path in sorted(FOLDER.glob("node*/pid"))]


def answer(call):
    """For a call with a short timeout, which may meet an election that an earlier stop caused."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return call()
        except TimeoutError:
            if time.monotonic() > deadline:
                raise


def _is_stopped(pid):
    return all(") T " in stat.read_text() for stat in Path(f"/proc/{pid}/task").glob("*/stat"))


@contextlib.contextmanager
def stopped(pids=PIDS):
    """None of them answers, and none closes a connection."""
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        wait_for("the nodes to stop", lambda: all(map(_is_stopped, pids)))
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def counting():
    """Afterwards the dict has the counters that changed, and by how much."""
    before, changes = sluicefs.counters(), {}
    yield changes
    after = sluicefs.counters().items()
    changes.update((name, now - before[name]) for name, now in after if now != before[name])
