"""Reading parts of stored arrays straight into PyTorch's tensors."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ._native import Handle

# Shorter runs cost more in round trips than reading the bytes between them does.
_LEAST_RUN_BYTES = 32 << 10
_STAGING_BYTES = 64 << 20


@dataclass(frozen=True)
class Stored:
    """An array that lies in a file in C order."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Part:
    """`out` gets the box of its own shape whose first corner is `starts`."""

    stored: Stored
    starts: Sequence[int]
    out: torch.Tensor

    def runs(self) -> tuple[list[int], int]:
        """Where the box's unbroken runs begin, and their length."""
        shape, box = self.stored.shape, self.out.shape
        strides = [
            math.prod(shape[axis + 1 :]) * self.stored.dtype.itemsize for axis in range(len(shape))
        ]
        axis = self.last_cut()
        if axis is None:
            return [self.stored.offset], self.stored.size
        first = self.stored.offset + sum(
            start * stride for start, stride in zip(self.starts, strides, strict=True)
        )
        steps = (range(0, box[outer] * strides[outer], strides[outer]) for outer in range(axis))
        return [first + sum(step) for step in itertools.product(*steps)], box[axis] * strides[axis]

    def last_cut(self) -> int | None:
        """The last axis that the box does not span."""
        cut = (axis for axis, size in enumerate(self.stored.shape) if self.out.shape[axis] < size)
        return max(cut, default=None)

    def is_finely_cut(self) -> bool:
        axis = self.last_cut()
        if axis is None or math.prod(self.out.shape[:axis]) == 1:
            return False
        return math.prod(self.out.shape[axis:]) * self.stored.dtype.itemsize < _LEAST_RUN_BYTES


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor, which DLPack can export whatever the dtype."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """PyTorch exports a GPU's tensors only while that GPU is the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _can_take_bytes(part: Part) -> bool:
    out = part.out
    is_plain = out.is_contiguous() and not out.is_conj() and not out.is_neg()
    return is_plain and out.dtype == part.stored.dtype and out.device.type in ("cpu", "cuda")


def _slabs(part: Part) -> Iterator[Part]:
    """Cuts it across its first axis, so that whole rows of each slab fit in the staging memory."""
    if not part.stored.shape:
        yield part
        return
    rows = max(_STAGING_BYTES // (part.stored.size // part.stored.shape[0]), 1)
    for at in range(0, part.out.shape[0], rows):
        yield replace(
            part, starts=(part.starts[0] + at, *part.starts[1:]), out=part.out[at : at + rows]
        )


def _read_staged(handle: Handle, part: Part) -> None:
    for slab in _slabs(part):
        starts, shape = list(slab.starts), list(slab.out.shape)
        axis = slab.last_cut() if slab.is_finely_cut() else None
        if axis is not None:
            starts[axis], shape[axis] = 0, slab.stored.shape[axis]
        staged = torch.empty(shape, dtype=slab.stored.dtype, device="cpu")
        read_parts(handle, [Part(slab.stored, starts, staged)])
        slab.out.copy_(
            staged if axis is None else staged.narrow(axis, slab.starts[axis], slab.out.shape[axis])
        )


def read_parts(handle: Handle, parts: Iterable[Part]) -> None:
    """Fills each part's tensor. Those that need no change on the way are all read at once."""
    direct: dict[torch.device, list[tuple[object, Sequence[int], int]]] = {}
    for part in parts:
        part = replace(part, out=part.out.detach())
        bounds = zip(part.starts, part.out.shape, part.stored.shape, strict=False)
        is_inside = all(0 <= start <= whole - size for start, size, whole in bounds)
        if not is_inside or not len(part.starts) == part.out.dim() == len(part.stored.shape):
            raise ValueError(
                f"{tuple(part.out.shape)} at {tuple(part.starts)} is not within {part.stored.shape}"
            )
        if part.out.is_meta:
            raise ValueError("a tensor on the meta device can't be filled; call to_empty() first")
        if part.out.numel() == 0:
            continue
        if _can_take_bytes(part) and not part.is_finely_cut():
            direct.setdefault(part.out.device, []).append((as_bytes(part.out), *part.runs()))
        else:
            _read_staged(handle, part)
    for device, reads in direct.items():
        with on_device(device):
            if handle.gather(reads) != sum(len(offsets) * length for _, offsets, length in reads):
                raise EOFError("the file ends within a tensor")
