"""The rows of an in-memory fit, and statistics over all ranks' rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.accumulator import Accumulator
from ..data.block import Block, compute_weighted_labels, iterate_dense_tiles
from ..data.block_builder import get_task_logits, replace_block_logits
from ..data.design_effect import (
    DesignEffectAccumulator,
    compute_design_effect,
    has_multiple_rows_per_example,
)
from ..data.moments import compute_row_moments
from ..distributed import DistributedContext
from ..errors import Message, Parameter
from ..numerics import cast_to_compute_dtype
from .result import Fit
from .temperature.fit import InlierBlocks, fit_blocks
from .temperature.loss_grid import LossGrid

# An affine fit stores one float64 feature per logit: 2 GB at this limit.
MAX_LOGIT_COUNT = 1 << 28
SIZE_ADVICE = Message(
    ". Fit on a random subset, or use ", Parameter("method", "temperature", "TemperatureScaler")
)
# Labels whose variance is below this fraction of their squared mean are constant up to rounding.
_VARIANCE_TOLERANCE = 1e-10


def validate_logit_count(logit_count: int) -> None:
    """Raise if `logit_count` exceeds the limit of an in-memory fit."""
    if logit_count > MAX_LOGIT_COUNT:
        cause = (
            f"logits has at least {logit_count:,} elements; an in-memory fit supports at most "
            f"{MAX_LOGIT_COUNT:,}"
        )
        raise ValueError(Message(cause, SIZE_ADVICE))


class ClassStatistics(NamedTuple):
    """Per-class statistics, each over the rows in which the class is not masked.

    Attributes:
        row_counts: `(C,)`.
        mean_logits: `(C,)` the weighted mean logit, or 0 for a class without rows.
        total_weight: The weight of all rows.
        is_absent: `(C,)` whether the class is never the target, even under label smoothing. In a
            sigmoid task, whether the label is always positive or always negative.
    """

    row_counts: Tensor
    mean_logits: Tensor
    total_weight: float
    is_absent: Tensor


@dataclass(frozen=True)
class Dataset:
    """This rank's blocks. The methods that return statistics reduce over all ranks."""

    blocks: Sequence[Block]
    class_count: int
    is_sigmoid: bool
    device: torch.device
    distributed: DistributedContext

    def iterate_tiles(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the logits, target and weight of each tile; see `iterate_dense_tiles`."""
        return (tile for block in self.blocks for tile in iterate_dense_tiles(block))

    def all_reduce(self, local_sums: Tensor) -> Tensor:
        """Sum a tensor over the ranks, with the same rounding on each."""
        if self.distributed.is_single_process:
            return local_sums
        return torch.stack(self.distributed.gather(local_sums.cpu())).sum(0).to(self.device)

    def select_inliers(self, gap_limit: float) -> "Dataset":
        """Return the rows whose target gap is below `gap_limit`."""
        return replace(self, blocks=list(InlierBlocks(self.blocks, gap_limit)))

    def shift_logits(self, shift: Tensor) -> "Dataset":
        """Return the same rows with the `(C,)` vector `shift` added to their logits."""
        blocks = []
        for block in self.blocks:
            logits = cast_to_compute_dtype(get_task_logits(block))
            blocks.append(replace_block_logits(block, logits + shift.to(logits)))
        return replace(self, blocks=blocks)

    def fit_temperature(self) -> Fit:
        """Fit one temperature."""
        if self.distributed.is_single_process:
            return fit_blocks(self.blocks)
        loss_grid = LossGrid(self.is_sigmoid)
        loss_grid.add_blocks(self.blocks)
        return self.distributed.all_reduce(loss_grid).compute_fit()

    def count_rows(self) -> int:
        """Return the number of rows."""
        return sum(self.distributed.gather(sum(map(len, self.blocks))))

    def compute_effective_sample_ratio(self) -> float:
        """Return Kish's effective sample size, `sum(w)^2 / sum(w^2)`, over the row count."""
        sums = torch.zeros(3, dtype=torch.float64, device=self.device)
        for block in self.blocks:
            weight = block.get_weights()
            sums[0] += len(block)
            sums[1:] += torch.stack([weight.sum(), weight @ weight])
        row_count, weight_sum, squared_weight_sum = self.all_reduce(sums).tolist()
        return weight_sum / row_count * weight_sum / squared_weight_sum

    def compute_design_effect(
        self, transform: Callable[[Tensor], Tensor], is_per_class: bool
    ) -> float:
        """Return the design effect of the residuals under a fitted `transform`.

        Before a fit, the systematic errors that it corrects would inflate the estimate.

        Args:
            is_per_class: Whether `transform` has per-class parameters. If not, the residual of a
                row is the derivative of its loss in its inverse temperature.
        """
        sums, accumulator = Accumulator(), DesignEffectAccumulator()
        for block in filter(has_multiple_rows_per_example, self.blocks):
            residuals = _iterate_residuals(block, transform, is_per_class or self.is_sigmoid)
            accumulator.add_tiles(sums, block, residuals)
        return compute_design_effect(self.distributed.all_reduce(sums))

    def compute_uncalibrated_nll(self) -> float:
        """Return the mean NLL at T = 1."""
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        for block in self.blocks:
            non_max_sum = compute_row_moments(block, non_max_beta=1.0).non_max_sum
            assert non_max_sum is not None
            losses = non_max_sum.log1p() + block.target_gap
            sums += block.apply_weights(torch.stack([losses, torch.ones_like(losses)])).sum(1)
        loss_sum, weight_sum = self.all_reduce(sums).tolist()
        return loss_sum / weight_sum

    def compute_max_target_gap(self) -> float:
        """Return the largest target gap, or 0 without rows."""
        local_max = max((block.max_target_gap.max().item() for block in self.blocks), default=0.0)
        return max(self.distributed.gather(local_max))

    def compute_class_statistics(self, max_gap: float = math.inf) -> ClassStatistics:
        """Compute the `ClassStatistics`. A gap of `max_gap` or more counts as masked."""
        sums = torch.zeros(5, self.class_count, dtype=torch.float64, device=self.device)
        for logits, target, weight in self.iterate_tiles():
            is_unmasked = logits.abs() < max_gap
            is_unmasked = (is_unmasked & (weight > 0) if self.is_sigmoid else is_unmasked).double()
            sums[0] += is_unmasked.sum(0)
            sums[1] += _sum_weighted_rows(is_unmasked, weight)
            if target.ndim == 1:  # A one-hot label equals its square.
                sums[2:4].index_add_(1, target, weight.T.expand(2, -1))
            else:
                sums[2:4] += _sum_weighted_rows(torch.stack([target, target * target]), weight)
            sums[4] += _sum_weighted_rows(logits.nan_to_num(neginf=0) * is_unmasked, weight)
        row_counts, weight_sums, label_sums, square_sums, logit_sums = self.all_reduce(sums)
        mean_labels = label_sums / weight_sums
        is_absent = square_sums / weight_sums <= mean_labels**2 * (1 + _VARIANCE_TOLERANCE)
        if not self.is_sigmoid:  # A class that is always the target has constant labels too.
            is_absent &= mean_labels * row_counts.count_nonzero() < 0.5
        return ClassStatistics(
            row_counts,
            logit_sums / weight_sums.clamp(min=1e-300),
            (weight_sums if self.is_sigmoid else label_sums).sum().item(),
            is_absent & (row_counts > 0),
        )


def _sum_weighted_rows(values: Tensor, weight: Tensor) -> Tensor:
    """Sum `(..., n, C)` values over n, with `(n, 1)` or `(n, C)` weights."""
    return weight[:, 0] @ values if weight.shape[1] == 1 else (weight * values).sum(-2)


def _iterate_residuals(
    block: Block, transform: Callable[[Tensor], Tensor], is_per_class: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the weighted residuals and the weights of each dense tile of `block`."""
    for logits, target, weight in iterate_dense_tiles(block):
        calibrated = transform(logits)
        probs = calibrated.sigmoid() if block.label_count else calibrated.softmax(1)
        residuals = probs * weight - compute_weighted_labels(target, weight, calibrated)
        if not is_per_class:
            residuals = (residuals * calibrated.nan_to_num(neginf=0)).sum(1, keepdim=True)
        yield residuals, weight
