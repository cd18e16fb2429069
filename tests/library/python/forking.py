"""Forks again and again while threads read, write and connect. Each child uses what it inherits."""

import faulthandler
import gc
import os
import random
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import sluicefs

folder, forks = sys.argv[1], int(sys.argv[2])
DATA = random.Random(0).randbytes(3 << 20)
done = threading.Event()


def sockets():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if "socket:" in link or "eventpoll" in link]


inherited = sockets()
fs = sluicefs.connect("default")
fs.write_from(f"{folder}/data", DATA)
shared = fs.open(f"{folder}/data", "rb", 0)
log = fs.open(f"{folder}/log", "ab", 0)


def read():
    buffer = bytearray(len(DATA))
    assert fs.read_into(f"{folder}/data", buffer) == len(DATA) and buffer == DATA


def write():
    start = random.randrange(1000)
    fs.write_from(f"{folder}/written", DATA[start:300_000])
    assert fs.read_many([f"{folder}/written"]) == [DATA[start:300_000]]


def reconnect():
    with sluicefs.connect("default", timeout=99) as other:
        assert other.isfile(f"{folder}/data")


def repeat(work):
    turns = 0
    while not done.wait(0.005):
        work()
        turns += 1
    return turns


def child(number):
    signal.alarm(60)
    assert len(sockets()) == len(inherited), sockets()
    assert set(sluicefs.counters().values()) == {0}
    shared.seek(number * 1000)
    assert shared.read(50_000) == DATA[number * 1000 :][:50_000]
    if number % 10 == 0:
        fs.write_from(f"{folder}/{number}", DATA[number:9999])
    # Dropping the parent's objects must leave its connections and its unsaved writes alone.
    shared.close()
    log.close()
    fs.close()
    gc.collect()


faulthandler.dump_traceback_later(840, exit=True)
with ThreadPoolExecutor(3) as threads:
    workers = [threads.submit(repeat, work) for work in (read, write, reconnect)]
    try:
        for number in range(forks):
            log.write(b"%d\n" % number)
            if (pid := os.fork()) == 0:
                try:
                    child(number)
                    os._exit(0)
                finally:
                    traceback.print_exc()
                    os._exit(1)
            assert os.waitpid(pid, 0)[1] == 0, f"child {number} failed"
    finally:
        done.set()
    assert all(worker.result() > 0 for worker in workers)

log.close()
assert fs.read_many([f"{folder}/log"]) == [b"".join(b"%d\n" % number for number in range(forks))]
written = range(0, forks, 10)
assert fs.read_many(f"{folder}/{n}" for n in written) == [DATA[n:9999] for n in written]
print(f"{forks} children")
