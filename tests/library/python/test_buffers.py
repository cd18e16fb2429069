import array
import ctypes
import mmap

import nodes
import numpy as np
import pytest
import torch

MIB = 1 << 20


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(5 * MIB + 1),
        lambda: memoryview(bytearray(99))[7:],
        lambda: array.array("d", [0] * 1000),
        lambda: mmap.mmap(-1, MIB),
        lambda: (ctypes.c_int * 50)(),
        lambda: np.zeros((300, 700), np.float16),
        lambda: np.zeros((), np.int64),
        lambda: np.zeros(9, [("Odd", "i4")]),
        lambda: torch.zeros(3, 1, 1000, dtype=torch.bfloat16)[1:],
        lambda: torch.zeros(0, 4),
    ],
)
def test_any_buffer_is_filled_by_the_socket_and_can_be_written(fs, stored, data, make):
    buffer = make()
    with nodes.counting() as counts:
        count = fs.read_into(stored, buffer, offset=3)
    found = bytes(
        buffer.view(torch.uint8).numpy().data if torch.is_tensor(buffer) else memoryview(buffer)
    )
    assert count == len(found) and found == data[3 : 3 + count]
    assert counts == ({"host_direct_bytes": count} if count else {})
    assert fs.write_from(stored, buffer) == count and fs.read_many([stored]) == [found]


def test_a_read_stops_at_the_end_of_the_file(fs, stored, data):
    buffer = bytearray(b"x" * 10)
    assert fs.read_into(stored, buffer, len(data) - 4) == 4 and buffer == data[-4:] + b"x" * 6
    assert fs.read_into(stored, buffer, 2**63 - 1) == 0
    for offset in (-1, 2**63):
        with pytest.raises(ValueError, match="offset"):
            fs.read_into(stored, buffer, offset)


def released():
    view = memoryview(bytearray(9))
    view.release()
    return view


def freed(kept=0):
    tensor = torch.zeros(MIB)
    tensor.untyped_storage().resize_(kept)
    return tensor


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: b"fixed", TypeError, "read-only"),
        (lambda: np.broadcast_to(np.zeros(3), 3), TypeError, "read-only"),
        (lambda: np.zeros(10)[::2], ValueError, "contiguous"),
        (lambda: np.zeros((3, 4), order="F"), ValueError, "contiguous"),
        (lambda: torch.zeros(3, 4).T, ValueError, "contiguous"),
        (lambda: torch.zeros(1).expand(99), ValueError, "contiguous"),
        (lambda: np.array([None] * 9), TypeError, "Python objects"),
        (lambda: torch.zeros(3, requires_grad=True), BufferError, "detach"),
        (released, ValueError, "released"),
        (freed, ValueError, "freed"),
        (lambda: freed(64), ValueError, "has 64 of its"),
        (lambda: None, TypeError, "not NoneType"),
        (lambda: [0] * 9, TypeError, "not list"),
    ],
)
def test_a_bad_buffer_is_refused_and_costs_the_file_nothing(fs, stored, data, make, kind, words):
    with pytest.raises(kind, match=words):
        fs.read_into(stored, make())
    if words != "read-only":
        with pytest.raises(kind, match=words):
            fs.write_from(stored, make())
    assert fs.stat(stored).st_size == len(data)


def test_many_files_come_in_order_whatever_their_folders_and_sizes(fs, folder, stored, data):
    files = {f"{folder}/{n % 3}/{n}": data[n : n * 701] for n in range(60)} | {stored: data}
    for n in range(3):
        fs.mkdir(f"{folder}/{n}")
    for path, content in files.items():
        fs.write_from(path, content)
    fs.symlink("0/3", f"{folder}/link")
    files[f"{folder}/link"] = files[f"{folder}/0/3"]
    paths = [*files, *list(files)[:9] * 500]
    assert fs.read_many(paths) == [files[path] for path in paths]
    assert fs.read_many([]) == []

    paths, rows = paths[:60], np.zeros((60, 60 * 700), np.uint8)
    assert fs.read_many(paths, rows) == [len(files[path]) for path in paths]
    assert all(bytes(row).startswith(files[path]) for path, row in zip(paths, rows, strict=True))


def test_a_short_buffer_or_a_folder_among_many_is_named_before_any_is_filled(fs, folder, stored):
    fs.write_from(f"{folder}/small", b"abc")
    buffers = [bytearray(3), bytearray(100)]
    with pytest.raises(ValueError, match="/data.* has 9437261 bytes, but its buffer has 100"):
        fs.read_many([f"{folder}/small", stored], buffers)
    with pytest.raises(IsADirectoryError, match=folder):
        fs.read_many([f"{folder}/small", folder], buffers)
    assert buffers[0] == bytes(3)
