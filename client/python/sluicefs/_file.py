"""File objects, in the layers that the built-in `open` gives."""

import errno
import io
import operator
import os
from collections.abc import Callable
from typing import IO, Any, cast

from ._native import Handle

BUFFER_BYTES = 128 << 10

_FLAGS = {"r": 0, "w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_CREAT}


def check_offset(offset: int, name: str = "offset") -> int:
    if not 0 <= operator.index(offset) < 1 << 63:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {offset}")
    return operator.index(offset)


class RawFile(io.RawIOBase):
    """An unbuffered file. `readinto` and `write` take GPU arrays too."""

    def __init__(self, handle: Handle, name: str, mode: str) -> None:
        self._handle = handle
        self.name = name
        self.mode = mode
        self._positioned_by = os.getpid()
        # None is the end of the file, which is known only once appends have been committed.
        self._position: int | None = None if "a" in mode else 0

    def __repr__(self) -> str:
        return f"<sluicefs file {self.name!r}, mode {self.mode!r}>"

    def _open(self, allows: bool = True, use: str = "") -> Handle:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if not allows:
            raise io.UnsupportedOperation(f"the file is not open for {use}")
        return self._handle

    def readable(self) -> bool:
        return "r" in self.mode or "+" in self.mode

    def writable(self) -> bool:
        return "r" not in self.mode or "+" in self.mode

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: object, /) -> int:
        handle = self._open(self.readable(), "reading")
        start = self.tell()
        count = handle.read_into(buffer, start, streaming=True)
        self._position = start + count
        return count

    def readall(self) -> bytes:
        start = self.tell()
        data = self._open(self.readable(), "reading").read(start, None)
        self._position = start + len(data)
        return data

    def write(self, buffer: object, /) -> int:
        handle = self._open(self.writable(), "writing")
        start = None if "a" in self.mode else self._position
        if start is not None and self._positioned_by != os.getpid():
            why = "a forked child would write over its parent's bytes; seek first, or use mode 'a'"
            raise OSError(errno.EINVAL, why, self.name)
        count = handle.write_from(buffer, start)
        if count:
            self._position = None if start is None else start + count
        return count

    def tell(self) -> int:
        self._open()
        return self.seek(0, os.SEEK_END) if self._position is None else self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        handle = self._open()
        if whence == os.SEEK_END:
            offset += handle.stat()[5]
        elif whence == os.SEEK_CUR:
            offset += self.tell()
        elif whence != os.SEEK_SET:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence}")
        if offset < 0:
            raise OSError(errno.EINVAL, "can't seek before the start of the file", self.name)
        self._position = check_offset(offset)
        if whence != os.SEEK_CUR:
            self._positioned_by = os.getpid()
        return self._position

    def truncate(self, size: int | None = None, /) -> int:
        position = self.tell()
        size = position if size is None else check_offset(size, "size")
        self._open(self.writable(), "writing").truncate(size)
        return size

    def sync(self) -> None:
        """Returns once the writes so far are durable, and visible to every client."""
        self._open().sync()

    def close(self) -> None:
        """Syncs a file that is open for writing."""
        if not self.closed:
            try:
                self._handle.close()
            finally:
                super().close()


def open_file(
    open_handle: Callable[[int], Handle],
    name: str,
    mode: str,
    buffering: int,
    encoding: str | None,
    errors: str | None,
    newline: str | None,
) -> IO[Any]:
    kinds = [letter for letter in mode if letter in _FLAGS]
    letters = set(mode)
    if len(kinds) != 1 or len(letters) < len(mode) or letters - {*"rwxabt+"} or letters >= {*"bt"}:
        raise ValueError(f"invalid mode: {mode!r}")
    if "b" in mode and (encoding, errors, newline) != (None, None, None):
        raise ValueError("binary mode takes no encoding, errors or newline")
    if "b" not in mode:
        if buffering == 0:
            raise ValueError("can't have unbuffered text I/O")
        # A wrong encoding must be refused before the file is cut to nothing.
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8", errors, newline)

    access = os.O_RDWR if "+" in mode else os.O_RDONLY if "r" in mode else os.O_WRONLY
    raw_mode = f"{kinds[0]}b{'+' if '+' in mode else ''}"
    raw = RawFile(open_handle(access | _FLAGS[kinds[0]]), name, raw_mode)
    if buffering == 0:
        return cast(IO[bytes], raw)
    layers: dict[int, Any] = {
        os.O_RDWR: io.BufferedRandom,
        os.O_RDONLY: io.BufferedReader,
        os.O_WRONLY: io.BufferedWriter,
    }
    file: Any = layers[access](raw, buffering if buffering > 1 else BUFFER_BYTES)
    if "b" not in mode:
        file = io.TextIOWrapper(file, encoding or "utf-8", errors, newline, buffering == 1)
        file.mode = mode
    return cast(IO[Any], file)
