"""Waiting for a condition, with a deadline. Each suite's `run` puts this folder on the path."""

import time


def wait_for(what, check, seconds=60):
    """Returns the first true value that `check` gives."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while not (found := check()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return found
