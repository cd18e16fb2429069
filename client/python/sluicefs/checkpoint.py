"""A writer and a reader for `torch.distributed.checkpoint`.

    dcp.save(state, storage_writer=sluicefs.checkpoint.Writer("sluicefs://default/run/step-100"))
    dcp.load(state, storage_reader=sluicefs.checkpoint.Reader("sluicefs://default/run/step-100"))

The files are PyTorch's own, so its stock classes read and write the same checkpoints on a mount.
A path is a URL, a path in a mount, or with `fs` any path of that filesystem.
"""

import contextlib
import dataclasses
import io
import os
import posixpath
import struct
import zipfile
from collections.abc import Generator
from typing import IO, Any

import torch
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.filesystem import FileSystemBase
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from . import _native
from ._filesystem import SCHEME, FileSystem, Path
from ._locations import locate
from ._tensors import Part, Stored, read_parts

__all__ = ["Reader", "Writer"]

# Finding a shorter tensor's bytes in its archive takes longer than copying them.
_LEAST_DIRECT_BYTES = 1 << 20


class _Storage(FileSystemBase):
    def __init__(self, fs: FileSystem | None) -> None:
        self.fs = fs

    @contextlib.contextmanager
    def create_stream(self, path: Path, mode: str) -> Generator[Any, None, None]:
        fs, inside = locate(path, self.fs, writing="r" not in mode)
        with fs.open(inside, mode) as file:
            yield file

    def concat_path(self, path: Path, suffix: str) -> str:
        return posixpath.join(os.fsdecode(path), suffix)

    def init_path(self, path: Path) -> str:
        return os.fsdecode(path)

    def rename(self, path: Path, new_path: Path) -> None:
        fs, inside = locate(path, self.fs, writing=True)
        fs.rename(inside, locate(new_path, self.fs)[1])

    def mkdir(self, path: Path) -> None:
        fs, inside = locate(path, self.fs, writing=True)
        fs.makedirs(inside, exist_ok=True)

    def exists(self, path: Path) -> bool:
        fs, inside = locate(path, self.fs)
        return fs.exists(inside)

    def rm_file(self, path: Path) -> None:
        fs, inside = locate(path, self.fs, writing=True)
        fs.remove(inside)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        text = os.fsdecode(checkpoint_id)
        return text.startswith(SCHEME) or _native.find_mount(text, False) is not None


class Writer(FileSystemWriter):
    """Takes the options of `FileSystemWriter`. Every file is durable before the save ends."""

    def __init__(self, path: Path, *, fs: FileSystem | None = None, **options: Any) -> None:
        # Closing a file syncs it, and there is no descriptor for PyTorch to sync.
        options["sync_files"] = False
        super().__init__("", **options)
        self.fs = _Storage(fs)  # type: ignore[assignment]
        self.path = self.fs.init_path(os.fsdecode(path))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return _Storage.validate_checkpoint_id(checkpoint_id)


class _Window(io.RawIOBase):
    """A range of a file, as a file. Nothing is read ahead, since only its ends are looked at."""

    def __init__(self, handle: _native.Handle, start: int, length: int) -> None:
        self._handle, self._start, self._length, self._position = handle, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max((0, self._position, self._length)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        room = memoryview(buffer)[: max(self._length - self._position, 0)]
        count = self._handle.read_into(room, self._start + self._position)
        self._position += count
        return count


def _find_tensor(archive: IO[bytes], start: int) -> Stored | None:
    """Where the tensor lies in what `torch.save` wrote at `start`, if it lies there in C order."""
    tensor = torch.load(archive, map_location="meta", weights_only=True)
    with zipfile.ZipFile(archive) as members:
        names = {name.partition("/")[2]: name for name in members.namelist()}
        if [name for name in names if name.startswith("data/")] != ["data/0"]:
            return None
        if "byteorder" in names and members.read(names["byteorder"]) != b"little":
            return None
        member = members.getinfo(names["data/0"])
    is_plain = type(tensor) is torch.Tensor and not tensor.is_conj() and not tensor.is_neg()
    if not is_plain or not tensor.is_contiguous() or member.compress_type != zipfile.ZIP_STORED:
        return None
    # A local header has 30 bytes, which end with the lengths of two fields that follow.
    archive.seek(member.header_offset + 26)
    data = member.header_offset + 30 + sum(struct.unpack("<HH", archive.read(4)))
    skipped = tensor.storage_offset() * tensor.dtype.itemsize
    stored = Stored(start + data + skipped, tensor.dtype, tuple(tensor.shape))
    return stored if skipped + stored.size <= member.file_size else None


class Reader(FileSystemReader):
    """Reads only the slices that this rank needs of large tensors, straight into its own."""

    def __init__(self, path: Path, *, fs: FileSystem | None = None, **options: Any) -> None:
        super().__init__("", **options)
        self._given = fs
        self.fs = _Storage(fs)  # type: ignore[assignment]
        self.path = self.fs.init_path(os.fsdecode(path))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return _Storage.validate_checkpoint_id(checkpoint_id)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        large: dict[str, list[ReadItem]] = {}
        rest = []
        for item in plan.items:
            place = self.storage_data[item.storage_index]
            is_plain = item.type == LoadItemType.TENSOR and not place.transform_descriptors
            if is_plain and place.length >= _LEAST_DIRECT_BYTES:
                large.setdefault(place.relative_path, []).append(item)
            else:
                rest.append(item)
        for name, items in large.items():
            fs, inside = locate(self.fs.concat_path(self.path, name), self._given)
            with contextlib.closing(fs._native.open(inside, os.O_RDONLY)) as handle:
                rest += [item for item in items if not self._read_direct(handle, item, planner)]
        return super().read_data(dataclasses.replace(plan, items=rest), planner)

    def _read_direct(self, handle: _native.Handle, item: ReadItem, planner: LoadPlanner) -> bool:
        place = self.storage_data[item.storage_index]
        archive = io.BufferedReader(_Window(handle, place.offset, place.length))
        stored = _find_tensor(archive, place.offset)
        if stored is None:
            return False
        out = planner.resolve_tensor(item).detach()
        if out.shape != item.lengths:
            raise ValueError(f"{item.storage_index.fqn!r} is {item.lengths}, not {out.shape}")
        read_parts(handle, [Part(stored, item.storage_offsets, out)])
        planner.commit_tensor(item, out)
        return True
