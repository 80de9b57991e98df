"""Splitting `Rows` into chunks of bounded size, and summing over examples that span chunks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..chunking import iterate_row_slices
from . import tiling
from .rows import Rows

# On a CPU, flattening a chunk copies at most this many tiles.
_MAX_COPIED_TILE_COUNT = 2


@dataclass(frozen=True)
class RowChunk:
    """Consecutive rows, of which n are selected.

    An *example* is an entry of the caller's first axis, such as an image or a text. A chunk
    contains whole examples or a fragment of one.

    Attributes:
        logits: `(..., C)`, including unselected rows; `(rows, 1)` in a sigmoid task.
        index: `(n,)` the selected rows of the flattened `logits`, or None for all.
        target: `(n,)` class indices or sigmoid targets, or None for soft labels.
        soft: Soft labels with the shape of `logits`, or None.
        weight: `(n,)`, or None for ones.
        start: The index of the first row of `logits` among the flattened `Rows`.
        rows_per_example: The row count of an example, including unselected rows.
        split_example_index: The index of the example if the chunk is a fragment, else None.
        label_count: In a sigmoid task, the number of labels, which cycle along the rows; else 0.
    """

    logits: Tensor
    _: KW_ONLY
    index: Tensor | None = None
    target: Tensor | None = None
    soft: Tensor | None = None
    weight: Tensor | None = None
    start: int = 0
    rows_per_example: int = 1
    split_example_index: int | None = None
    label_count: int = 0

    @property
    def class_count(self) -> int:
        return self.logits.shape[-1]

    @property
    def total_row_count(self) -> int:
        """The number of rows, including unselected ones."""
        return self.logits.numel() // self.class_count

    def scatter_rows(self, values: Tensor) -> Tensor:
        """Expand `(..., n)` values to `(..., total_row_count)`, with 0 for unselected rows."""
        if self.index is None:
            return values
        output = values.new_zeros(*values.shape[:-1], self.total_row_count)
        return output.index_copy_(-1, self.index, values)

    def sum_by_example(self, values: Tensor) -> Tensor:
        """Sum `(..., n)` values within each example, or within the fragment of one."""
        if self.rows_per_example == 1:
            return values
        example_size = min(self.rows_per_example, self.total_row_count)
        return self.scatter_rows(values).unflatten(-1, (-1, example_size)).sum(-1)


def iterate_chunks(rows: Rows, max_row_count: int | None = None) -> Iterator[RowChunk]:
    """Yield `rows` in order, as chunks in which every row is selected."""
    if not rows.logits.numel():
        return
    # A quarter of a tile, so that the vectors with one value per row stay in cache too.
    max_row_count = max_row_count or tiling.get_tile_size(rows.logits.device) // 4
    label_count = rows.logits.shape[-1] if rows.sigmoid else 0
    start, rows_per_example = 0, rows.shape[1:].numel()
    for view_index in _iterate_view_indices(
        rows.logits, max(1, max_row_count // (label_count or 1))
    ):
        logits, target = rows.logits[view_index], rows.target[view_index]
        row_count = logits.numel() if rows.sigmoid else logits.shape[:-1].numel()
        example_index = rows.offset + start // rows_per_example
        yield RowChunk(
            logits.reshape(-1, 1) if rows.sigmoid else logits,
            target=None if rows.has_soft_labels else target.reshape(-1),
            soft=target if rows.has_soft_labels else None,
            weight=None if rows.weight is None else rows.weight[view_index].reshape(-1),
            start=start,
            rows_per_example=rows_per_example,
            split_example_index=example_index if row_count < rows_per_example else None,
            label_count=label_count,
        )
        start += row_count


def _iterate_view_indices(logits: Tensor, max_row_count: int) -> Iterator[tuple[int | slice, ...]]:
    """Yield indices that split `(..., C)` logits into views of at most `max_row_count` rows.

    1. If an entry of the first axis is within the limit, a view is a range of such entries.
       Otherwise each entry is split recursively.
    2. A CPU flattens each view to `(rows, C)`. That copies `logits[:, :-1]`, or images with their
       classes on axis 1, so the ranges of such logits are short. A range of one entry is split by
       step 1, since a single entry usually flattens without a copy. A GPU reads any view in place.
    """
    entry_row_count, row_limit = math.prod(logits.shape[1:-1]), max_row_count
    if logits.is_cpu and not tiling.can_flatten_without_copy(logits):
        max_copied_count = _MAX_COPIED_TILE_COUNT * tiling.get_tile_size(logits.device)
        row_limit = min(row_limit, max_copied_count // logits.shape[-1])
        row_limit = row_limit if row_limit >= 2 * entry_row_count else 0
    if entry_row_count <= row_limit:
        yield from zip(iterate_row_slices(len(logits), row_limit // entry_row_count))
        return
    for entry_index, entry in enumerate(logits):
        yield from ((entry_index, *index) for index in _iterate_view_indices(entry, max_row_count))


class SplitExampleReducer:
    """Sums a function of each example's total over chunks that arrive in row order.

    A chunk contains whole examples or a fragment of one. After each fragment, the result for the
    example's earlier fragments is replaced by the result for their new total. The running sum is
    therefore always correct, and no final flush is needed. Use one instance per statistic and pass.

    Args:
        reduce_examples: Maps per-example sums, as tensors or arrays, to a result that is additive
            over examples, such as `lambda sums: sums.square().sum(-1)`.
    """

    def __init__(self, reduce_examples: Callable[[Any], Any]) -> None:
        self._reduce_examples = reduce_examples
        self._previous: tuple[int | None, Any, Any] = (None, 0, 0)

    def compute_increment(self, chunk: RowChunk, example_sums: Any) -> Any:
        """Return what `chunk` adds to the statistic, given its `sum_by_example` values."""
        if chunk.split_example_index is None:
            return self._reduce_examples(example_sums)
        example_index, previous_sums, previous_result = self._previous
        if example_index != chunk.split_example_index:
            previous_sums = previous_result = 0
        example_sums = example_sums + previous_sums
        result = self._reduce_examples(example_sums)
        self._previous = chunk.split_example_index, example_sums, result
        return result - previous_result
