import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader


def test_a_thousand_forks_during_io_neither_hang_nor_corrupt(folder):
    # In a process of its own, which is far quicker to fork than this one.
    program = [sys.executable, Path(__file__).with_name("forking.py"), folder, "1000"]
    done = subprocess.run(program, capture_output=True, text=True, timeout=900)
    assert (done.returncode, done.stdout) == (0, "1000 children\n"), done.stderr


class Pieces:
    def __init__(self, fs, path):
        self.fs, self.path = fs, path

    def __len__(self):
        return 40

    def __getitem__(self, index):
        piece = bytearray(100_000)
        self.fs.read_into(self.path, piece, index * len(piece))
        return bytes(piece)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_read_with_their_parents_connection(fs, stored, data, method):
    loader = DataLoader(
        Pieces(fs, stored), None, num_workers=2, multiprocessing_context=method, timeout=120
    )
    assert b"".join(loader) == data[:4_000_000]


def write_and_leave(file):
    with pytest.raises(OSError, match="seek first"):
        file.write(b"child")
    file.seek(6)
    file.write(b"child")


def test_a_worker_may_not_write_at_its_parents_position_and_its_exit_commits(fs, folder):
    with fs.open(f"{folder}/f", "wb", 0) as file:
        worker = multiprocessing.get_context("fork").Process(target=write_and_leave, args=[file])
        worker.start()
        worker.join(60)
        file.write(b"parent")
    assert (worker.exitcode, fs.read_many([f"{folder}/f"])) == (0, [b"parentchild"])


def test_exit_commits_a_file_that_is_still_open(fs, folder):
    program = f"""
import ctypes, sluicefs
file = sluicefs.connect().open("{folder}/f", "wb", 0)
file.write(b"saved")
ctypes.CDLL(None).exit(0)"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert fs.read_many([f"{folder}/f"]) == [b"saved"]
