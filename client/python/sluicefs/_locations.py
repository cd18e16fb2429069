"""Calls on paths that name their own filesystem: URLs, and paths in a mount."""

import errno
import os
from collections.abc import Iterable
from typing import IO, Any

from . import _native
from ._filesystem import SCHEME, FileSystem, Path, connect


def locate(
    path: Path, fs: FileSystem | None = None, *, writing: bool = False
) -> tuple[FileSystem, str]:
    """The filesystem that `sluicefs://FILESYSTEM/path` or a path in a mount is in, and the path
    there. With `fs`, any path of that filesystem will do. `writing` refuses a read-only mount."""
    if fs is not None:
        return fs, fs._path(path)
    text = os.fsdecode(path)
    if text.startswith(SCHEME):
        fs = connect(text.removeprefix(SCHEME).partition("/")[0])
        return fs, fs._path(text)
    found = _native.find_mount(text, writing)
    if found is None:
        why = f"not in a SluiceFS mount; write {SCHEME}FILESYSTEM/path, or use sluicefs.connect()"
        raise OSError(errno.EINVAL if os.path.lexists(text) else errno.ENOENT, why, text)
    name, config, inside = found
    return connect(name, config), inside


def open(
    path: Path,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> IO[Any]:
    """`FileSystem.open`, for a URL or a path in a mount."""
    fs, inside = locate(path, writing=not set(mode).isdisjoint("wxa+"))
    return fs.open(inside, mode, buffering, encoding, errors, newline)


def read_into(path: Path, buffer: object, offset: int = 0, *, timeout: float | None = None) -> int:
    """`FileSystem.read_into`, for a URL or a path in a mount."""
    fs, inside = locate(path)
    return fs.read_into(inside, buffer, offset, timeout=timeout)


def read_many(paths: Iterable[Path], *, timeout: float | None = None) -> list[bytes]:
    """`FileSystem.read_many`, for URLs or paths in mounts, all of one filesystem."""
    if isinstance(paths, str | bytes):
        raise TypeError("read_many takes a list of paths, not one")
    names = [os.fsdecode(path) for path in paths]
    split = [os.path.split(name) for name in names]
    folders = {folder: locate(folder or ".") for folder in {folder for folder, _ in split}}
    places = [(folders[top][0], os.path.join(folders[top][1], name)) for top, name in split]
    try:
        return _read_places(places, timeout)
    except FileNotFoundError:
        # It may be a link whose target only the mount can follow.
        return _read_places([locate(name) for name in names], timeout)


def _read_places(places: list[tuple[FileSystem, str]], timeout: float | None) -> list[bytes]:
    if len({fs for fs, _ in places}) > 1:
        raise ValueError("the paths are in several filesystems; read each one's by itself")
    return places[0][0].read_many((path for _, path in places), timeout=timeout) if places else []
