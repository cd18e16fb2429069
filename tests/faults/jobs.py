"""A checkpoint writer on one mount, and a reader on another that checks every byte."""

import multiprocessing
import os
import random
import time
import traceback

POOL = random.Random(0).randbytes(12 << 20)
SIZES = [100, 70_000, 900_000, 5 << 20]
# Every so many steps one is kept to the end. The others go once the reader has passed them.
KEPT_STEP = 37


def checkpoint(step):
    return POOL[step * 4099 % (7 << 20) :][: SIZES[step % len(SIZES)]]


def verify(folder, step):
    with (folder / f"step-{step}").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert file.read() == checkpoint(step), f"{folder}: step {step} has wrong bytes"


class Job:
    """Each side is a process, since a process that is started flushes its parent's open files."""

    def __init__(self, written, read):
        self.written, self.read = written, read
        self.saved, self.verified = (multiprocessing.Value("q", 0) for _ in range(2))
        self.longest = multiprocessing.Value("d", 0)
        self.stopping, self.deleted = multiprocessing.Event(), 0
        sides = (self.save_next, self.verify_next)
        self.sides = [
            multiprocessing.Process(target=self.repeat, args=[it], daemon=True) for it in sides
        ]
        for side in self.sides:
            side.start()

    def repeat(self, work):
        try:
            while not self.stopping.wait(0.05):
                work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def timed(self, call, *arguments):
        began = time.monotonic()
        call(*arguments)
        with self.longest.get_lock():
            self.longest.value = max(self.longest.value, time.monotonic() - began)

    def save(self, step):
        with (self.written / "draft").open("wb") as file:
            file.write(checkpoint(step))
            file.flush()
            os.fsync(file.fileno())
        (self.written / "draft").rename(self.written / f"step-{step}")

    def save_next(self):
        self.timed(self.save, self.saved.value)
        self.saved.value += 1
        if self.deleted < self.verified.value:
            if self.deleted % KEPT_STEP:
                self.timed((self.written / f"step-{self.deleted}").unlink)
            self.deleted += 1

    def verify_next(self):
        while self.verified.value < self.saved.value:
            self.timed(verify, self.read, self.verified.value)
            self.verified.value += 1
        if self.verified.value:
            self.timed(verify, self.read, random.randrange(0, self.verified.value, KEPT_STEP))

    def progress(self):
        assert all(side.is_alive() for side in self.sides), f"the job on {self.written} has failed"
        return self.verified.value

    def take_longest(self):
        with self.longest.get_lock():
            longest, self.longest.value = self.longest.value, 0
        return longest

    def finish(self):
        """Reads again all that was kept. Returns how many checkpoints there were."""
        self.stopping.set()
        for side in self.sides:
            side.join(60)
            assert side.exitcode == 0, f"the job on {self.written} has failed"
        kept = range(0, self.saved.value, KEPT_STEP)
        for step in [*kept, *range(self.verified.value, self.saved.value)]:
            verify(self.read, step)
        return self.saved.value
