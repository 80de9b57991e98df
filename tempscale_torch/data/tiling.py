"""Reading `(..., C)` logits of any memory layout in tiles: ranges of rows that fit in cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..chunking import get_chunk_row_count, iterate_row_slices
from .rows import Rows

# With fewer classes, a scratch tile is column-major, because reducing a short last axis is slow.
_MIN_ROW_MAJOR_CLASS_COUNT = 10


def get_tile_size(device: torch.device) -> int:
    """Return the logit count of a tile: what fits in a CPU's cache, or amortizes a GPU launch."""
    return 1 << 19 if device.type == "cpu" else 1 << 24


def get_tile_row_count(device: torch.device, class_count: int) -> int:
    return get_chunk_row_count(get_tile_size(device), class_count)


def can_flatten_without_copy(values: Tensor) -> bool:
    """Return whether the leading axes of `(..., C)` values can be viewed as one axis."""
    axes = [axis for axis in zip(values.shape[:-1], values.stride(), strict=False) if axis[0] > 1]
    return all(
        outer_stride == size * stride for (_, outer_stride), (size, stride) in pairwise(axes)
    )


def unravel_index(index: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """Return `torch.unravel_index(index, shape)` without its host synchronization on CUDA."""
    if len(shape) == 1:
        return (index,)
    return (*unravel_index(index // shape[-1], shape[:-1]), index % shape[-1])


def flatten_rows(values: Tensor) -> Tensor:
    """Reshape `(..., C)` values to `(N, C)`. If that needs a copy, it keeps the memory order."""
    if values.ndim == 2 or values.stride(-1) == 1:
        return values.flatten(0, -2)
    return values.movedim(-1, 0).flatten(1).T


def iterate_tiles(values: Tensor, index: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Yield the rows of `values` in `index`, or all rows, as tiles with their slices of `index`."""
    if values.is_cpu or can_flatten_without_copy(values):
        values = flatten_rows(values)  # On a CPU, `iterate_chunks` bounds the size of a copy.
    elif index is None:
        index = torch.arange(values.shape[:-1].numel(), device=values.device)
    row_count = len(values if index is None else index)
    for rows in iterate_row_slices(row_count, get_tile_row_count(values.device, values.shape[-1])):
        if index is None:
            yield rows, values[rows]
        elif values.ndim > 2:
            yield rows, values[unravel_index(index[rows], values.shape[:-1])]
        elif values.stride(1) == 1:
            yield rows, values.index_select(0, index[rows])
        else:
            yield rows, values.T.gather(1, index[rows].expand(values.shape[1], -1)).T


class ScratchBuffer:
    """Memory that consecutive tiles reuse, so that a pass allocates only once."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._view = self._storage = torch.empty(0, dtype=dtype, device=device)

    def get_view(self, *shape: int) -> Tensor:
        """Return an uninitialized `(..., rows, classes)` tensor that is fast to reduce by row."""
        if self._view.shape != shape:
            size = math.prod(shape)
            if size > self._storage.shape[0]:
                self._storage = self._storage.new_empty(size)
            *batch_shape, row_count, class_count = shape
            if class_count < _MIN_ROW_MAJOR_CLASS_COUNT:
                self._view = self._storage[:size].view(*batch_shape, class_count, row_count).mT
            else:
                self._view = self._storage[:size].view(shape)
        return self._view


class BatchBuffer:
    """Concatenates small batches up to a tile, to amortize the fixed cost of processing a batch.

    Each method returns the batches that are ready to process.
    """

    def __init__(self) -> None:
        self._pending: list[Rows] = []
        self._layout: tuple[Any, ...] = ()
        self._logit_count = 0

    def add_rows(self, rows: Rows) -> list[Rows]:
        """Queue a copy of `rows`, unless they fill more than half a tile."""
        logits, target, capacity = rows.logits, rows.target, get_tile_size(rows.logits.device)
        if 2 * logits.numel() > capacity:
            return [*self.flush(), rows]
        weight_dtype = None if rows.weight is None else rows.weight.dtype
        layout = (
            logits.shape[1:],
            logits.dtype,
            logits.device,
            target.ndim,
            target.dtype,
            weight_dtype,
        )
        can_append = layout == self._layout and self._logit_count + logits.numel() <= capacity
        ready = [] if can_append else self.flush()
        self._pending.append(rows.copy())  # A model can reuse its output buffer.
        self._layout, self._logit_count = layout, self._logit_count + logits.numel()
        return ready

    def flush(self) -> list[Rows]:
        """Empty the queue, and return its batches concatenated to at most one."""
        pending, self._pending, self._logit_count = self._pending, [], 0
        if len(pending) < 2:
            return pending
        names = ["logits", "target"] + ["weight"] * (pending[0].weight is not None)
        tensors: dict[str, Any] = {
            name: torch.cat([getattr(rows, name) for rows in pending]) for name in names
        }
        return [replace(pending[0], **tensors)]
