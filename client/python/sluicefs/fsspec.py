"""`sluicefs://FILESYSTEM/path` for fsspec, and so for pandas, pyarrow and Hugging Face datasets.

Installing the package registers it. The storage options are `config` and `timeout`, as for
`sluicefs.connect`.
"""

import contextlib
import datetime
import errno
import os
import posixpath
import shutil
import stat
import uuid
from typing import IO, Any

from fsspec import AbstractFileSystem

from ._filesystem import LEADS_NOWHERE, SCHEME, FileSystem, connect

_COPY_BYTES = 16 << 20


class SluiceFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Its paths start with a filesystem's name, as an object store's do with a bucket's."""

    protocol = "sluicefs"

    def __init__(self, config: str | None = None, timeout: float | None = None, **options: Any):
        super().__init__(config=config, timeout=timeout, **options)
        self._config = config
        self._timeout = timeout

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return os.fsdecode(path).removeprefix(SCHEME).strip("/")

    def _split(self, path: str) -> tuple[FileSystem, str]:
        name, _, inside = self._strip_protocol(path).partition("/")
        if not name:
            why = f"no filesystem is named; write {SCHEME}FILESYSTEM/path"
            raise FileNotFoundError(errno.ENOENT, why, path)
        return connect(name, self._config, timeout=self._timeout), inside.lstrip("/")

    def _describe(self, path: str, found: os.stat_result) -> dict[str, Any]:
        link: dict[str, Any] = {"islink": stat.S_ISLNK(found.st_mode)}
        if link["islink"]:
            fs, inside = self._split(path)
            link["destination"] = fs.readlink(inside)
            if fs.isfile(inside):
                found = fs.stat(inside)
        kinds = {stat.S_IFDIR: "directory", stat.S_IFREG: "file"}
        return {
            "name": path,
            "type": kinds.get(stat.S_IFMT(found.st_mode), "other"),
            "size": found.st_size,
            "mode": found.st_mode,
            "uid": found.st_uid,
            "gid": found.st_gid,
            "ino": found.st_ino,
            "mtime": found.st_mtime,
            **link,
        }

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        fs, inside = self._split(path)
        try:
            found = fs.stat(inside)
        except OSError as error:
            if error.errno not in LEADS_NOWHERE:
                raise
            raise FileNotFoundError(errno.ENOENT, error.strerror, path) from None
        return self._describe(self._strip_protocol(path), found)

    def _type(self, path: str) -> str | None:
        # The base class says no on any error, so a job would take an outage for no checkpoint.
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def lexists(self, path: str, **_: Any) -> bool:
        try:
            return bool(self._identify(path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        fs, inside = self._split(path)
        try:
            entries = sorted(fs.scandir(inside).items())
        except NotADirectoryError:
            return [self.info(path) if detail else self.info(path)["name"]]
        if not detail:
            return [f"{path}/{name}" for name, _ in entries]
        return [self._describe(f"{path}/{name}", found) for name, found in entries]

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self.info(path)["mtime"], datetime.UTC)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        fs, inside = self._split(path)
        (fs.makedirs if create_parents else fs.mkdir)(inside)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        fs, inside = self._split(path)
        fs.makedirs(inside, exist_ok=exist_ok)

    def rmdir(self, path: str) -> None:
        fs, inside = self._split(path)
        fs.rmdir(inside)

    def rm_file(self, path: str) -> None:
        fs, inside = self._split(path)
        fs.remove(inside)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if maxdepth is not None:
            raise ValueError("rm takes no maxdepth: a directory goes only with all that it holds")
        # Deepest first, in case one lies within another.
        for each in reversed(self.expand_path(path)):
            fs, inside = self._split(each)
            if recursive and stat.S_ISDIR(fs.stat(inside, follow_symlinks=False).st_mode):
                fs.rmtree(inside)
            else:
                fs.remove(inside)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        fs, inside = self._split(path1)
        if stat.S_ISLNK(fs.stat(inside, follow_symlinks=False).st_mode) and not fs.isfile(inside):
            new_fs, new = self._split(path2)
            new_fs.makedirs(posixpath.dirname(new), exist_ok=True)
            new_fs.symlink(fs.readlink(inside), new)
            return
        found = self.info(path1)
        if found["type"] == "directory":
            self.makedirs(path2, exist_ok=True)
            return
        is_near = fs is self._split(path2)[0]
        if is_near and self.exists(path2) and self.info(path2)["ino"] == found["ino"]:
            raise shutil.SameFileError(f"{path1!r} and {path2!r} are the same file")
        with self._open(path1, "rb") as source, self._open(path2, "wb") as copy:
            shutil.copyfileobj(source, copy, _COPY_BYTES)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """One name that stays in its filesystem is renamed atomically. Others are copied."""
        names = isinstance(path1, str) and isinstance(path2, str)
        if names and maxdepth is None and self.lexists(path1):
            (fs, old), (new_fs, new) = self._split(path1), self._split(path2)
            is_into = path2.endswith("/") or self.isdir(path2)
            # With a final slash, only what the directory holds goes into the other.
            if fs is new_fs and not (is_into and path1.endswith("/")):
                new = posixpath.join(new, posixpath.basename(old)) if is_into else new
                fs.makedirs(posixpath.dirname(new), exist_ok=True)
                fs.rename(old, new)
                return
        sources = {self._identify(each) for each in self.expand_path(path1)}
        for each in [path2] if isinstance(path2, str) else path2:
            if sources.intersection(self._folders_above(each)):
                raise OSError(errno.EINVAL, "can't move a directory into itself", each)
        super().mv(path1, path2, recursive, maxdepth, **options)

    def _identify(self, path: str) -> tuple[str, int]:
        fs, inside = self._split(path)
        return fs.name, fs.stat(inside, follow_symlinks=False).st_ino

    def _folders_above(self, path: str) -> set[tuple[str, int]]:
        """Those that hold the path or would, whatever links it leads through."""
        fs, inside = self._split(path)
        while not fs.isdir(inside):
            inside = posixpath.dirname(inside)
        found: set[tuple[str, int]] = set()
        while (folder := (fs.name, fs.stat(inside).st_ino)) not in found:
            found.add(folder)
            inside += "/.."
        return found

    def touch(self, path: str, truncate: bool = True, **_: Any) -> None:
        self._open(path, "wb" if truncate else "ab").close()
        fs, inside = self._split(path)
        fs._native.touch(inside)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **_: Any) -> IO[bytes]:
        fs, inside = self._split(path)
        if not autocommit and "r" not in mode and "w" not in mode:
            raise ValueError(f"a transaction can't open a file with mode {mode!r}")
        draft = inside if autocommit or "r" in mode else f"{inside}.{uuid.uuid4().hex}.tmp"
        try:
            file: Any = fs.open(draft, mode)
        except FileNotFoundError:
            if "r" in mode:
                raise
            fs.makedirs(posixpath.dirname(inside), exist_ok=True)
            file = fs.open(draft, mode)
        file.fs, file.path, file.size = self, path, file.raw._handle.size()
        if draft != inside:
            file.commit = lambda: fs.rename(draft, inside)
            file.discard = lambda: fs.remove(draft)
        return file  # type: ignore[no-any-return]

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        fs, inside = self._split(path)
        with contextlib.closing(fs._native.open(inside, os.O_RDONLY)) as handle:
            first, last, _step = slice(start, end).indices(handle.size())
            return handle.read(first, max(last - first, 0))
