"""Blocks of validated rows, which every fit and every report reads."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ..numerics import get_mask_threshold
from .row_chunk import RowChunk
from .tiling import (
    ScratchBuffer,
    can_flatten_without_copy,
    flatten_rows,
    iterate_tiles,
    unravel_index,
)

# A target class with a smaller gap is never treated as masked.
MIN_OUTLIER_GAP = 500.0


@dataclass(frozen=True)
class Block(RowChunk):
    """A `RowChunk` whose n selected rows are valid, with their per-row statistics.

    `logits` are softmax rows in every task: a sigmoid logit z is the row `[0, z]`. `weight` is
    float64 and positive. `target` is int64, or float64 in a sigmoid task. The *gap* of a logit is
    the largest logit of its row minus that logit.

    Attributes:
        max_logit: `(n,)` the largest logit of each row, in the compute dtype.
        target_gap: `(n,)` float64, the gap of the target class, or the mean gap under a soft label.
            It is inf if that class is masked.
        soft_max_target_gap: `max_target_gap`, if the targets can be soft and `max_gap` is at least
            `MIN_OUTLIER_GAP`.
        masked: Whether any class is masked.
        max_gap: An upper bound on all gaps.
        gap_limit: If `masked`, classes with a larger gap are masked too.
        logit_evidence: The sum of the rows' scores, as defined in `logit_evidence.py`.
    """

    max_logit: Tensor
    target_gap: Tensor
    _: KW_ONLY
    soft_max_target_gap: Tensor | None = None
    masked: bool = False
    max_gap: float = math.inf
    gap_limit: float = math.inf
    logit_evidence: float = 1.0

    def __len__(self) -> int:
        return self.max_logit.shape[0]

    @property
    def max_target_gap(self) -> Tensor:
        """`(n,)` the largest gap among the classes with a nonzero target probability."""
        return self.target_gap if self.soft_max_target_gap is None else self.soft_max_target_gap

    def get_indices(self) -> Tensor:
        """Return `index`, or the indices of all rows if it is None."""
        device = self.max_logit.device
        return torch.arange(len(self), device=device) if self.index is None else self.index

    def get_flat_indices(self) -> Tensor:
        """Return the `(n,)` indices of the rows among the flattened `Rows`."""
        return self.get_indices() + self.start

    def get_weights(self) -> Tensor:
        """Return `weight`, or ones if it is None."""
        return torch.ones_like(self.target_gap) if self.weight is None else self.weight

    def apply_weights(self, values: Tensor) -> Tensor:
        """Multiply `(..., n)` values by the weights of their rows."""
        return values if self.weight is None else values * self.weight

    def get_sigmoid_logits(self) -> Tensor:
        """Return the `(n,)` logits of a sigmoid task, which are infinite in masked rows."""
        logits = self.logits[:, 1]
        if self.masked:
            logits = F.threshold(logits, get_mask_threshold(logits.dtype), -math.inf)
            logits -= self.logits[:, 0]
        return logits if self.index is None else logits[self.index]

    def get_soft_labels(self, row_slice: slice) -> Tensor:
        """Return the soft labels of one tile, normalized and in float64."""
        assert self.soft is not None
        if self.index is None and can_flatten_without_copy(self.soft):
            labels = flatten_rows(self.soft)[row_slice].double()
        else:
            indices = unravel_index(self.get_indices()[row_slice], self.soft.shape[:-1])
            labels = self.soft[indices].double()
        return labels / labels.sum(1, keepdim=True)

    def select_rows(self, rows: Tensor | slice) -> "Block":
        """Return a block of the given `rows` that shares this block's logits."""
        names = ("max_logit", "target_gap", "target", "weight", "soft_max_target_gap")
        fields = {name: value[rows] for name in names if (value := getattr(self, name)) is not None}
        return replace(self, index=self.get_indices()[rows], **fields)

    def filter_rows(self, mask: Tensor) -> "Block":
        """Return a block of the rows where `mask` is True."""
        rows = mask.nonzero()[:, 0]
        return self if len(rows) == len(self) else self.select_rows(rows)

    def select_inliers(self, gap_limit: float) -> "Block":
        """Return a block of the rows whose `max_target_gap` is less than `gap_limit`."""
        has_no_outliers = self.max_gap < gap_limit
        return self if has_no_outliers else self.filter_rows(self.max_target_gap < gap_limit)

    def iterate_shifted_tiles(
        self, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield tiles of `logits - max_logit`, with -inf where masked, in one reused buffer."""
        max_logit = self.max_logit.to(dtype or self.max_logit.dtype)[:, None]
        scratch = ScratchBuffer(max_logit.dtype, max_logit.device)
        for row_slice, tile in iterate_tiles(self.logits, self.index):
            shifted = scratch.get_view(*tile.shape)
            if self.masked or tile.dtype != max_logit.dtype:
                # The extra axis avoids torch's single-threaded routine for transposed copies.
                tile = shifted[None].copy_(tile[None])[0]
            if self.masked:
                torch.threshold_(tile, get_mask_threshold(self.logits.dtype), -math.inf)
            torch.sub(tile, max_logit[row_slice], out=shifted)
            if self.gap_limit < math.inf:
                torch.threshold_(shifted, -self.gap_limit, -math.inf)
            yield row_slice, shifted


def iterate_dense_tiles(block: Block) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield `(n, C)` logits with one column per class or label, targets and float64 weights.

    Each tile is valid until the next. Targets are `(n,)` class indices or `(n, C)` probabilities.
    Weights are `(n, 1)`. In a sigmoid task they are `(n, C)`, and an unselected entry has weight,
    logit and target 0.
    """
    weight = block.get_weights()
    if not block.label_count:
        for row_slice, logits in block.iterate_shifted_tiles():
            target = (
                block.get_soft_labels(row_slice)
                if block.target is None
                else block.target[row_slice]
            )
            yield logits, target, weight[row_slice, None]
        return

    assert block.target is not None
    columns = [block.get_sigmoid_logits(), block.target, weight]
    if block.masked:  # The loss of an infinite logit does not depend on any parameter.
        columns = [column.where(columns[0].isfinite(), 0) for column in columns]
    logits, target, weight = (
        block.scatter_rows(column).view(-1, block.label_count) for column in columns
    )
    yield logits, target, weight


def compute_weighted_labels(target: Tensor, weight: Tensor, logits: Tensor) -> Tensor:
    """Return a dense tile's `weight` times its one-hot or soft `target`, shaped like `logits`."""
    if target.ndim == 1:
        return torch.zeros_like(logits, dtype=weight.dtype).scatter_(1, target[:, None], weight)
    return target * weight
