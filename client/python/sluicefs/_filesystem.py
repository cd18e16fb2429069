"""A connection to one filesystem."""

import atexit
import contextlib
import errno
import io
import multiprocessing.util
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, TypeAlias, overload

from . import _native
from ._file import RawFile, check_offset, open_file

if TYPE_CHECKING:
    from ._native import _Attributes

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

SCHEME = "sluicefs://"
# The errors that say that nothing is at a path. Any other leaves that open.
LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# How many files `read_many` has open at once.
_GROUP_FILES = 4096
_HOST_CONFIG = "/etc/sluicefs/client.toml"

_connections: dict[tuple[str, str, float | None, int], "FileSystem"] = {}


def connect(
    name: str = "default", config: Path | None = None, *, timeout: float | None = None
) -> "FileSystem":
    """Connects to a filesystem, or returns this process's connection to it.

    `config` is a client.toml, by default the one in SLUICEFS_CONFIG or else the host's own.
    `timeout` replaces its setting of how many seconds a call keeps trying while the cluster is
    down.
    """
    path = config or os.environ.get("SLUICEFS_CONFIG")
    if not path and os.path.exists(_HOST_CONFIG):
        path = _HOST_CONFIG
    if not path:
        raise ValueError("no cluster is named; pass `config`, or set SLUICEFS_CONFIG")
    path = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
    key = (name, path, timeout, os.stat(path).st_mtime_ns)
    return _connections.get(key) or _connections.setdefault(key, FileSystem(name, path, timeout))


def _disconnect_all() -> None:
    _native.save_writes()
    for filesystem in list(_connections.values()):
        filesystem.close()


# A session that is left to expire holds back the freeing of deleted files for half a minute. A
# forked worker ends by `os._exit`, which runs no hook but its finalizers.
atexit.register(_disconnect_all)
multiprocessing.util.register_after_fork(
    _disconnect_all, lambda close: multiprocessing.util.Finalize(None, close, exitpriority=-100)
)


def _stat_result(attributes: "_Attributes") -> os.stat_result:
    mode, inode, links, uid, gid, size, *times, _ = attributes
    named: dict[str, float] = {}
    for name, nanoseconds in zip(("st_atime", "st_mtime", "st_ctime"), times, strict=True):
        named |= {name: nanoseconds / 1e9, f"{name}_ns": nanoseconds}
    seconds = (nanoseconds // 10**9 for nanoseconds in times)
    fields: Any = (mode, inode, 0, links, uid, gid, size, *seconds)
    return os.stat_result(fields, named)


class FileSystem:
    """What `connect` returns. Threads, forked children and pickles of it can all use it.

    Paths start at the filesystem's root, with or without a slash. They may also be URLs of this
    filesystem, or absolute paths in a mount of it. Errors are those of `os`.
    """

    def __init__(self, name: str, config: str, timeout: float | None) -> None:
        self.name = name
        self._arguments = (name, config, timeout)
        self._native = _native.Connection(name, config, timeout)

    def __repr__(self) -> str:
        return f"<sluicefs.FileSystem {self.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reconnect, self._arguments

    def __enter__(self) -> "FileSystem":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends this process's session once its files are closed. A later call starts another."""
        self._native.disconnect()

    def _path(self, path: Path) -> str:
        text = os.fsdecode(path)
        if "\0" in text:
            raise ValueError("embedded null byte")
        if not text.startswith(SCHEME):
            return text
        name, _, rest = text.removeprefix(SCHEME).partition("/")
        if name != self.name:
            raise ValueError(f"{text!r} is not in the filesystem {self.name!r}")
        return rest.lstrip("/")

    def open(
        self,
        path: Path,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """As the built-in `open`, with UTF-8 by default. Closing makes its writes durable."""
        name = self._path(path)
        return open_file(
            lambda flags: self._native.open(name, flags),
            name,
            mode,
            buffering,
            encoding,
            errors,
            newline,
        )

    @staticmethod
    def fsync(file: IO[Any]) -> None:
        """Flushes a file from `open`, and returns once its writes are durable and visible."""
        file.flush()
        raw = getattr(file, "buffer", file)
        raw = getattr(raw, "raw", raw)
        if not isinstance(raw, RawFile):
            raise io.UnsupportedOperation(f"{file!r} is not a SluiceFS file")
        raw.sync()

    def read_into(
        self, path: Path, buffer: object, offset: int = 0, *, timeout: float | None = None
    ) -> int:
        """Fills a contiguous buffer, DLPack or CUDA array from `offset`, on the host or a GPU.

        Returns the count of bytes, which is short only at the end of the file. Once this has
        returned or raised, nothing writes to the buffer.
        """
        left = _native.Countdown(timeout).left
        offset = check_offset(offset)
        handle = self._native.open(self._path(path), os.O_RDONLY, left())
        with contextlib.closing(handle):
            return handle.read_into(buffer, offset, left())

    def write_from(self, path: Path, buffer: object, offset: int | None = None) -> int:
        """Writes a buffer or array durably: as the whole file, or into it at `offset`."""
        start = 0 if offset is None else check_offset(offset)
        _native.check_source(buffer)
        flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if offset is None else 0)
        with contextlib.closing(self._native.open(self._path(path), flags)) as handle:
            return handle.write_from(buffer, start)

    @overload
    def read_many(self, paths: Iterable[Path], *, timeout: float | None = None) -> list[bytes]: ...

    @overload
    def read_many(
        self, paths: Iterable[Path], buffers: Iterable[object], *, timeout: float | None = None
    ) -> list[int]: ...

    def read_many(
        self,
        paths: Iterable[Path],
        buffers: Iterable[object] | None = None,
        *,
        timeout: float | None = None,
    ) -> Sequence[bytes | int]:
        """Reads whole files at once, and returns their bytes.

        With a buffer for each, it fills those instead and returns the counts. It raises the error
        of the first file that has one.
        """
        if isinstance(paths, str | bytes):
            raise TypeError("read_many takes a list of paths, not one")
        names = [self._path(path) for path in paths]
        places = None if buffers is None else list(buffers)
        if places is not None and len(places) != len(names):
            raise ValueError(f"there are {len(names)} paths and {len(places)} buffers")
        left = _native.Countdown(timeout).left
        results: list[bytes | int] = []
        for start in range(0, len(names), _GROUP_FILES):
            group = slice(start, start + _GROUP_FILES)
            if places is None:
                results += self._native.read_files(names[group], left())
            else:
                results += self._native.read_files_into(names[group], places[group], left())
        return results

    def stat(self, path: Path, *, follow_symlinks: bool = True) -> os.stat_result:
        return _stat_result(self._native.stat(self._path(path), follow_symlinks))

    def _mode(self, path: Path) -> int:
        try:
            return self.stat(path).st_mode
        except OSError as error:
            if error.errno not in LEADS_NOWHERE:
                raise
            return 0

    def exists(self, path: Path) -> bool:
        """Unlike `os.path.exists`, it raises if it can't tell, as when the cluster is down."""
        return self._mode(path) != 0

    def isdir(self, path: Path) -> bool:
        return stat.S_ISDIR(self._mode(path))

    def isfile(self, path: Path) -> bool:
        return stat.S_ISREG(self._mode(path))

    def scandir(self, path: Path = "") -> dict[str, os.stat_result]:
        """A directory's names, oldest first, and their attributes. It follows none of them."""
        return {name: _stat_result(found) for name, found in self._native.list(self._path(path))}

    def listdir(self, path: Path = "") -> list[str]:
        return [name for name, _ in self._native.list(self._path(path))]

    def walk(self, top: Path = "") -> Iterator[tuple[str, list[str], list[str]]]:
        """As `os.walk`, top down. Errors are raised, and every link counts as a file."""
        pending = [self._path(top)]
        while pending:
            folder = pending.pop()
            folders: list[str] = []
            files: list[str] = []
            for name, (mode, *_) in self._native.list(folder):
                (folders if stat.S_ISDIR(mode) else files).append(name)
            yield folder, folders, files
            pending += (posixpath.join(folder, name) for name in reversed(folders))

    def mkdir(self, path: Path, mode: int = 0o777) -> None:
        self._native.mkdir(self._path(path), mode)

    def makedirs(self, path: Path, mode: int = 0o777, exist_ok: bool = False) -> None:
        name = self._path(path)
        try:
            try:
                self.mkdir(name, mode)
            except FileNotFoundError:
                self.makedirs(posixpath.dirname(name.rstrip("/")), exist_ok=True)
                self.mkdir(name, mode)
        except FileExistsError:
            if not (exist_ok and self.isdir(name)):
                raise

    def remove(self, path: Path) -> None:
        self._native.unlink(self._path(path))

    unlink = remove

    def rmdir(self, path: Path) -> None:
        self._native.rmdir(self._path(path))

    def rmtree(self, path: Path) -> None:
        """Removes a directory and all beneath it. It follows no link, and refuses the root."""
        name = self._path(path).rstrip("/")
        found = self.stat(name, follow_symlinks=False)
        if not stat.S_ISDIR(found.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), name)
        if found.st_ino == self.stat("").st_ino or posixpath.basename(name) in (".", ".."):
            raise OSError(errno.EINVAL, "won't remove the root, or a path that ends in a dot", name)
        folders = []
        for folder, _, files in self.walk(name):
            folders.append(folder)
            for file in files:
                self.remove(posixpath.join(folder, file))
        for folder in reversed(folders):
            self.rmdir(folder)

    def rename(self, path: Path, new_path: Path) -> None:
        """Moves a name, over whatever has the new one. It fails if writes to it were lost."""
        self._native.rename(self._path(path), self._path(new_path))

    replace = rename

    def symlink(self, target: Path, path: Path) -> None:
        self._native.symlink(os.fsdecode(target), self._path(path))

    def readlink(self, path: Path) -> str:
        mode, *_, target = self._native.stat(self._path(path), False)
        if not stat.S_ISLNK(mode):
            raise OSError(errno.EINVAL, "not a symbolic link", os.fsdecode(path))
        return os.fsdecode(target)

    def chmod(self, path: Path, mode: int) -> None:
        self._native.chmod(self._path(path), mode)


def _reconnect(name: str, config: str, timeout: float | None) -> FileSystem:
    return connect(name, config, timeout=timeout)
