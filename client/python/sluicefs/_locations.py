"""Calls on paths that name their own filesystem: URLs, and paths in a mount."""

import errno
import os
from collections.abc import Iterable
from typing import IO, Any

from . import _native
from ._filesystem import SCHEME, FileSystem, Path, connect


def locate(path: Path, fs: FileSystem | None = None) -> tuple[FileSystem, str]:
    """The filesystem that `sluicefs://FILESYSTEM/path` or a path in a mount is in, and the path
    there. With `fs`, any path of that filesystem will do."""
    if fs is not None:
        return fs, fs._path(path)
    text = os.fsdecode(path)
    if text.startswith(SCHEME):
        fs = connect(text.removeprefix(SCHEME).partition("/")[0])
        return fs, fs._path(text)
    found = _native.find_mount(text, True)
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
    fs, inside = locate(path)
    return fs.open(inside, mode, buffering, encoding, errors, newline)


def read_into(path: Path, buffer: object, offset: int = 0, *, timeout: float | None = None) -> int:
    """`FileSystem.read_into`, for a URL or a path in a mount."""
    fs, inside = locate(path)
    return fs.read_into(inside, buffer, offset, timeout=timeout)


def read_many(paths: Iterable[Path], *, timeout: float | None = None) -> list[bytes]:
    """`FileSystem.read_many`, for URLs or paths in mounts, all of one filesystem."""
    if isinstance(paths, str | bytes):
        raise TypeError("read_many takes a list of paths, not one")
    split = [os.path.split(os.fsdecode(path)) for path in paths]
    folders = {folder: locate(folder or ".") for folder in {folder for folder, _ in split}}
    filesystems = {fs for fs, _ in folders.values()}
    if len(filesystems) > 1:
        raise ValueError("the paths are in several filesystems; read each one's by itself")
    inside = (os.path.join(folders[folder][1], name) for folder, name in split)
    return filesystems.pop().read_many(inside, timeout=timeout) if split else []
