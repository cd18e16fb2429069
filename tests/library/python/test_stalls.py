import os
import re
import signal
import socket
import threading
from pathlib import Path

import nodes
import pytest
import sluicefs

CONFIG = Path(os.environ["SLUICEFS_CONFIG"])


def test_other_threads_run_and_ctrl_c_stops_a_read_for_good(fs, stored, data):
    buffer = bytearray(len(data))
    fs.read_into(stored, buffer)
    with fs.open(stored, "rb", 0) as file:
        # The timer's thread needs the GIL to send the signal.
        with nodes.stopped(), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            file.readinto(buffer)
        buffer[:] = bytes(len(data))
        assert file.read() == data
    assert not any(buffer)


def test_nothing_is_written_after_many_reads_are_interrupted(fs, stored, data):
    buffer = bytearray(len(data))
    fs.read_into(stored, buffer)
    # Opened last, so that its reads go to the targets with no question to the leader.
    handle = fs._native.open(stored, os.O_RDONLY)
    with nodes.stopped(), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        handle.gather([(memoryview(buffer)[:9_000_000], range(0, 9_000_000, 30_000), 30_000)])
    buffer[:] = bytes(len(data))
    assert fs.read_many([stored]) == [data] and not any(buffer)


def test_a_timeout_raises_and_the_next_call_works(fs, stored, data):
    with nodes.stopped():
        with pytest.raises(TimeoutError):
            fs.read_into(stored, bytearray(1), timeout=0.2)
        with pytest.raises(TimeoutError):
            fs.read_many([stored], timeout=0.2)
    assert fs.read_many([stored]) == [data]


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_a_timeout_that_is_not_positive_is_refused(fs, stored, timeout):
    with pytest.raises(ValueError, match="positive"):
        fs.read_into(stored, bytearray(1), timeout=timeout)
    with pytest.raises(ValueError, match="positive"):
        fs.read_many([stored], timeout=timeout)


def test_an_outage_does_not_pass_for_a_missing_file(stored):
    fs = nodes.answer(lambda: sluicefs.connect("default", timeout=0.5))
    with fs, nodes.stopped(), pytest.raises(TimeoutError, match="nodes are running"):
        fs.exists(stored)


def test_a_cluster_that_is_not_there_or_a_bad_config_is_named(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        (tmp_path / "c").write_text(re.sub(r"127\.0\.0\.1:\d+", address, CONFIG.read_text()))
        with pytest.raises(TimeoutError, match=f"8 s .{address}"):
            sluicefs.connect("default", tmp_path / "c")
    (tmp_path / "c").write_text(CONFIG.read_text().replace('token = "', 'token = "x'))
    with pytest.raises(PermissionError):
        sluicefs.connect("default", tmp_path / "c")
    (tmp_path / "c").write_text("tokne = 1")
    with pytest.raises(ValueError, match="did you mean `token`"):
        sluicefs.connect("default", tmp_path / "c")
    with pytest.raises(FileNotFoundError, match="no filesystem named"):
        sluicefs.connect("other")
    with pytest.raises(ValueError, match="positive"):
        sluicefs.connect("default", timeout=float("nan"))
