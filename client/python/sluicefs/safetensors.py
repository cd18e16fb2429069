"""safetensors files, read straight into PyTorch's tensors on the host or a GPU.

A path is a URL, a path in a mount, or with `fs` any path of that filesystem. For loading it names
a file, or the `.index.json` of a model that is in several.
"""

import contextlib
import json
import os
import posixpath
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from ._filesystem import FileSystem, Path
from ._locations import locate
from ._native import Handle
from ._tensors import Part, Stored, as_bytes, on_device, read_parts

__all__ = ["load_file", "load_into", "save_file"]

# For each tensor's name: the axis along which ranks share it, or None if each has all of it.
Split: TypeAlias = Mapping[str, int] | Callable[[str], int | None]

_MAX_HEADER_BYTES = 100_000_000
_TORCH_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)
}


def _parse(name: str, entry: Any, start: int, size: int) -> Stored:
    shape, (first, end) = tuple(entry["shape"]), entry["data_offsets"]
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{name!r} has the unknown dtype {entry['dtype']!r}")
    if not all(type(number) is int and number >= 0 for number in (*shape, first, end)):
        raise ValueError(f"{name!r} has a size that is no whole number")
    stored = Stored(start + first, _DTYPES[entry["dtype"]], shape)
    if end - first != stored.size or start + end > size:
        raise ValueError(f"{name!r} does not fit its place, or the file is cut short")
    return stored


def _read_header(handle: Handle, path: str) -> dict[str, Stored]:
    length, size = int.from_bytes(handle.read(0, 8), "little"), handle.size()
    try:
        if length > min(_MAX_HEADER_BYTES, size - 8):
            raise ValueError(f"its header would have {length} bytes")
        entries = json.loads(handle.read(8, length)).items()
        return {
            name: _parse(name, entry, 8 + length, size)
            for name, entry in entries
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path!r} is no safetensors file: {error}") from None


@contextlib.contextmanager
def _open_all(
    path: Path, fs: FileSystem | None
) -> Iterator[list[tuple[Handle, dict[str, Stored]]]]:
    paths = [os.fsdecode(path)]
    if paths[0].endswith(".json"):
        index_fs, inside = locate(path, fs)
        with index_fs.open(inside, "rb") as file:
            index = json.load(file)
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise ValueError(f"{paths[0]!r} is no index of safetensors files: it has no weight_map")
        folder = posixpath.dirname(paths[0])
        paths = [posixpath.join(folder, name) for name in sorted(set(index["weight_map"].values()))]
    with contextlib.ExitStack() as stack:
        files = []
        for each in paths:
            each_fs, inside = locate(each, fs)
            handle = each_fs._native.open(inside, os.O_RDONLY)
            stack.callback(handle.close)
            files.append((handle, _read_header(handle, each)))
        yield files


def _share(
    name: str, shape: tuple[int, ...], split: Split | None, rank: int, world_size: int
) -> tuple[list[int], list[int]]:
    """The first corner and the shape of a rank's slice, as `torch.chunk` cuts them."""
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not one of {world_size}")
    starts, box = [0] * len(shape), list(shape)
    axis = split(name) if callable(split) else (split or {}).get(name)
    if axis is not None:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{name!r} has the shape {shape}, and so no axis {axis}")
        step = -(-shape[axis] // world_size)
        starts[axis] = min(rank * step, shape[axis])
        box[axis] = min(step, shape[axis] - starts[axis])
    return starts, box


def load_file(
    path: Path,
    device: torch.device | str | int = "cpu",
    *,
    split: Split | None = None,
    rank: int = 0,
    world_size: int = 1,
    fs: FileSystem | None = None,
) -> dict[str, torch.Tensor]:
    """Every tensor, or of those that `split` gives an axis for, this rank's slice."""
    tensors = {}
    with _open_all(path, fs) as files:
        for handle, header in files:
            parts = []
            for name, stored in header.items():
                starts, box = _share(name, stored.shape, split, rank, world_size)
                tensors[name] = torch.empty(box, dtype=stored.dtype, device=device)
                parts.append(Part(stored, starts, tensors[name]))
            read_parts(handle, parts)
    return tensors


def load_into(
    tensors: Mapping[str, torch.Tensor],
    path: Path,
    *,
    split: Split | None = None,
    rank: int = 0,
    world_size: int = 1,
    fs: FileSystem | None = None,
) -> list[str]:
    """Fills existing tensors, such as a model's `state_dict()`, converting where dtypes differ.

    Returns the names of those that it did not find. If any shape is wrong, it changes none.
    """
    with _open_all(path, fs) as files:
        plans = []
        for handle, header in files:
            parts = []
            for name, stored in header.items():
                if name in tensors:
                    starts, box = _share(name, stored.shape, split, rank, world_size)
                    if box != list(tensors[name].shape):
                        wanted = list(tensors[name].shape)
                        raise ValueError(f"{name!r} is {box} in the file, but {wanted} here")
                    parts.append(Part(stored, starts, tensors[name]))
            plans.append((handle, parts))
        for handle, parts in plans:
            read_parts(handle, parts)
        return [name for name in tensors if not any(name in header for _, header in files)]


def save_file(
    tensors: Mapping[str, torch.Tensor],
    path: Path,
    metadata: Mapping[str, str] | None = None,
    *,
    fs: FileSystem | None = None,
) -> None:
    """Writes tensors from where they are. The file gets its name only once it is durable."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise TypeError("the metadata's keys and values must be strings")
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    # Widest first, so that each is aligned for those who map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    end = 0
    for name, tensor in ordered:
        if tensor.dtype not in codes or name == "__metadata__":
            raise ValueError(f"safetensors can't hold {name!r}, of {tensor.dtype}")
        start, end = end, end + tensor.numel() * tensor.dtype.itemsize
        header[name] = {
            "dtype": codes[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    fs, inside = locate(path, fs, writing=True)
    draft = posixpath.join(posixpath.dirname(inside), f".{uuid.uuid4().hex}.tmp")
    file = fs.open(draft, "xb", buffering=0)
    try:
        with file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, tensor in ordered:
                with on_device(tensor.device):
                    file.write(as_bytes(tensor.resolve_conj().resolve_neg().contiguous()))
        fs.rename(draft, inside)
    except Exception:
        with contextlib.suppress(OSError):
            fs.remove(draft)
        raise
