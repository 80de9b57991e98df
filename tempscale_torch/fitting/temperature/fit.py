"""The entry points of the temperature fit: `fit_temperature` in memory, and `StreamingFitter`."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ...data.accumulator import Accumulator
from ...data.block import MIN_OUTLIER_GAP, Block
from ...data.block_builder import BlockSource, iterate_blocks
from ...data.conversion import Array
from ...data.row_chunk import SplitExampleReducer
from ...data.rows import Rows, Task, build_rows, move_small_rows_to_host
from ...data.tiling import get_tile_size
from ...data.validation import validate_dataset
from ...distributed import DistributedContext
from ..result import Fit, FitResult
from . import isolated_gaps, outliers
from .diagnostics import build_fit_result, build_underflow_error, count_labels, validate_mean_weight
from .interpolation import get_max_block_rows
from .loss_grid import GridSums, LossGrid
from .objective import (
    Totals,
    compute_margins,
    compute_pseudo_error,
    compute_totals,
    count_examples,
    sum_mean_gaps,
)
from .solver import HalleySearch, Optimum, RowSample, expand_loss

# A series of this order is accurate within about 4 % of its beta, so one pass often suffices.
_SERIES_ORDER = 5
# float32 rounding moves log T by about 1e-7 * mean / variance of the scaled gaps. Above this ratio,
# passes use float64.
_MAX_FLOAT32_CONDITION = 16
# They also do below this mean loss, since float32 terms under 1e-33 are flushed to 0.
_MIN_FLOAT32_LOSS = 1e-20
# Bisection alone would need fewer passes, so only a loss that underflows float64 reaches this.
_MAX_PASS_COUNT = 100
# The typical target gap of a calibrated classifier's misclassified rows gives the initial beta.
_TYPICAL_MISCLASSIFIED_GAP = 1.5
# Above this many tiles of logits, a pass costs more than estimating beta on a sample.
_MIN_SAMPLED_TILE_COUNT = {"cpu": 1, "cuda": 8}
# `StreamingFitter` caches this much for the in-memory fit: enough for ImageNet's validation logits.
_MAX_CACHED_BYTES = 256 << 20


def fit_temperature(
    logits: Array,
    target: Array,
    *,
    task: Task = "multiclass",
    class_dim: int = -1,
    ignore_index: int | None = -100,
    sample_weight: Array | None = None,
) -> FitResult:
    """Find the T that minimizes the negative log-likelihood of `softmax(logits / T)`.

    The result is within 1e-5 (relative) of the float64 optimum. The logits are never modified. They
    stay on their device, unless they are so small that a copy to the host is faster.

    Args:
        logits: `(..., C)`, a tensor or array. -inf, the dtype's minimum and -1e9 mask a class, and
            so does a finite mask value such as -1e4 that lies far below all other logits.
        target: `(...)` class indices or `(..., C)` soft labels. For "binary" and "multilabel",
            values in [0, 1] with the shape of `logits`.
        task: "multiclass", "binary" (`sigmoid(z / T)`), "multilabel", or "causal_lm" (position t
            predicts token t + 1).
        class_dim: The class axis of `logits`.
        ignore_index: Rows with this target are ignored.
        sample_weight: One weight per row, or per entry of the leading axes.

    Raises:
        ValueError: For invalid input, including a target class at a finite mask value that is
            too near the other logits to be excluded by its distance.
        NoOptimumError: For logits that are no better than chance.

    Warns:
        CalibrationWarning: If no row is misclassified, a target class is masked, or the scaled
            logits are barely better than chance.

    Example:
        >>> logits = torch.tensor([[3 * math.log(3), 0.0]] * 4)
        >>> round(fit_temperature(logits, [0, 0, 0, 1]).temperature, 4)
        3.0
    """
    fit = fit_rows(build_rows(logits, target, task, class_dim, ignore_index, sample_weight))
    fit.warn()
    return fit.result


@torch.inference_mode()
def fit_rows(rows: Rows) -> Fit:
    """Validate `rows` and fit their temperature."""
    return fit_blocks(BlockSource(move_small_rows_to_host(rows)))


@dataclass(frozen=True)
class InlierBlocks:
    """A re-iterable view of the rows of `blocks` whose target gaps are below `gap_limit`."""

    blocks: Iterable[Block]
    gap_limit: float

    def __iter__(self) -> Iterator[Block]:
        return filter(len, (block.select_inliers(self.gap_limit) for block in self.blocks))


def fit_blocks(blocks: Iterable[Block], loss_grid: LossGrid | None = None) -> Fit:
    """Fit the temperature of the re-iterable `blocks`, together with the rows in `loss_grid`."""
    row_count, sampling_benefit, max_gap, is_sigmoid = 0, 0.0, 0.0, False
    for block in blocks:
        device = block.max_logit.device
        min_logit_count = get_tile_size(device) * _MIN_SAMPLED_TILE_COUNT.get(device.type, 1)
        sampling_benefit += len(block) * block.class_count / min_logit_count
        row_count, max_gap = row_count + len(block), max(max_gap, block.max_gap)
        is_sigmoid = block.label_count > 0

    statistics, bucket_count = (
        Accumulator().merge_tables(loss_grid or Accumulator()),
        outliers.BUCKET_COUNT,
    )
    if max_gap >= MIN_OUTLIER_GAP or loss_grid:
        for block in blocks:
            outliers.accumulate_statistics(statistics, block)
        bucket_count = outliers.count_inlier_buckets(statistics)
    inliers = InlierBlocks(blocks, outliers.GAP_LIMITS[bucket_count])
    grid_sums = loss_grid.sum_buckets(bucket_count) if loss_grid else None
    totals, sample = _scan_blocks(inliers, row_count, statistics, sampling_benefit > 1)
    if grid_sums:
        totals = Totals(*np.add(totals, grid_sums.totals).tolist())
    validate_dataset(totals.row_count, totals.logit_evidence, is_sigmoid)
    validate_mean_weight(totals)
    if grid_sums or isolated_gaps.may_have_isolated_gaps(inliers):
        _validate_target_gaps(inliers, grid_sums, totals, statistics, is_sigmoid)

    gap_sum, beta = _initialize_search(inliers, totals)
    optimum, unscaled_log_z = None, math.nan
    if gap_sum:
        beta = sample.estimate_beta(beta, gap_sum / totals.weight_sum) if sample else beta
        optimum, unscaled_log_z = _find_optimum(inliers, grid_sums, totals, gap_sum, beta)
    return build_fit_result(
        optimum,
        totals,
        fitted_gap_sum=gap_sum,
        unscaled_log_z=unscaled_log_z,
        label_counts=statistics.tables["label_counts"],
        gap_limit=inliers.gap_limit,
    )


def _scan_blocks(
    inliers: InlierBlocks, row_count: int, statistics: Accumulator, should_sample: bool
) -> tuple[Totals, RowSample | None]:
    """Return the totals and a sample of `inliers`, and add their label counts to `statistics`.

    `row_count` includes the excluded rows.
    """
    sums, sample = np.zeros(len(Totals._fields)), None
    example_counter = SplitExampleReducer(count_examples)
    for block in inliers:
        sums += compute_totals(block, inliers.gap_limit, example_counter)
        statistics.accumulate("label_counts", count_labels(block))
        if should_sample:
            sample = sample or RowSample(row_count, block)
            sample.add_block(block)
    totals = Totals(*sums.tolist())
    return totals._replace(excluded_row_count=row_count - totals.row_count), sample


def _validate_target_gaps(
    inliers: InlierBlocks,
    grid_sums: GridSums | None,
    totals: Totals,
    statistics: Accumulator,
    is_sigmoid: bool,
) -> None:
    """Run `validate_no_isolated_gaps` on `inliers` and the rows of `grid_sums`."""

    def sum_expected_gaps(beta: float) -> float:
        series, _ = expand_loss(inliers, beta, order=3)
        return -series.log_z[1] / beta + (grid_sums.sum_expected_gaps(beta) if grid_sums else 0)

    if "sampled_margins" not in statistics.tables:
        for block in inliers:
            outliers.accumulate_statistics(statistics, block)
    histograms = [*map(isolated_gaps.build_gap_histogram, inliers)]
    histograms += [grid_sums.gap_histogram] if grid_sums else []
    isolated_gaps.validate_no_isolated_gaps(
        np.sum(histograms, 0),
        statistics,
        totals,
        sum_expected_gaps,
        is_sigmoid,
    )


def _initialize_search(inliers: InlierBlocks, totals: Totals) -> tuple[float, float]:
    """Return the target gap sum to fit, 0 if every row is constant, and an initial beta."""
    if totals.target_gap_sum:
        beta = _TYPICAL_MISCLASSIFIED_GAP * totals.misclassified_weight / totals.target_gap_sum
        return totals.target_gap_sum, min(beta, 1e30)
    margins = np.concatenate([compute_margins(block).cpu().numpy() for block in inliers])
    if not (margins := margins[margins < math.inf]).size:
        return 0.0, math.nan
    median_margin = float(np.median(margins))
    pseudo_error = compute_pseudo_error(totals, median_margin, sum_mean_gaps(inliers))
    return pseudo_error, math.log(2 * totals.row_count) / median_margin


def _find_optimum(
    inliers: InlierBlocks, grid_sums: GridSums | None, totals: Totals, gap_sum: float, beta: float
) -> tuple[Optimum | None, float]:
    """Expand the loss, starting at `beta`, until a series contains the minimum for `gap_sum`.

    Returns:
        The optimum if there is one, and the sum of `log Z` at T = 1.
    """
    # The loss of separable data is too small for float32.
    dtype = None if totals.target_gap_sum else torch.float64
    search, unscaled_log_z = HalleySearch(gap_sum), grid_sums.unscaled_log_z if grid_sums else 0.0
    for pass_index in range(_MAX_PASS_COUNT):
        series, pass_log_z = expand_loss(
            inliers, beta, _SERIES_ORDER, dtype, include_unscaled=pass_index == 0
        )
        unscaled_log_z += pass_log_z
        if grid_sums:
            series += grid_sums.fit_series(beta)
        mean, variance = -series.log_z[1], 2 * series.log_z[2]
        may_underflow = max(mean, beta * gap_sum) < _MIN_FLOAT32_LOSS * totals.weight_sum
        if dtype is None and (mean > _MAX_FLOAT32_CONDITION * variance or may_underflow):
            mean_gap_sum = sum_mean_gaps(inliers) + (grid_sums.values[1, 0] if grid_sums else 0)
            if mean_gap_sum <= gap_sum * (1 + 1e-10):
                return None, unscaled_log_z
            beta = search.propose_beta(series)
            dtype, search = torch.float64, HalleySearch(gap_sum)  # Discard the float32 bracket.
        elif series.contains_minimum(gap_sum):
            return series.find_minimum(gap_sum), unscaled_log_z
        else:
            beta = search.propose_beta(series)
    raise build_underflow_error(totals)


class StreamingFitter:
    """The fit on rows that are read once.

    A single process caches the first rows for `fit_blocks`. The others are summed in a `LossGrid`.
    """

    def __init__(self, sigmoid: bool, ranks: DistributedContext) -> None:
        self._loss_grid, self._context = LossGrid(sigmoid), ranks
        self._cached_blocks: list[Block] = []
        self._cached_bytes = 0

    @torch.inference_mode()
    def add_rows(self, rows: Rows) -> None:
        max_block_rows = get_max_block_rows(rows)
        if (
            self._cached_bytes + rows.nbytes <= _MAX_CACHED_BYTES
            and self._context.is_single_process
        ):
            self._cached_bytes += rows.nbytes
            self._cached_blocks += iterate_blocks(rows.copy(), max_block_rows)
            return
        # On a CPU, narrow rows take six times as long in a `LossGrid` as in `fit_blocks`, so they
        # stay cached. Other rows release their memory.
        if max_block_rows or not rows.logits.is_cpu:
            self._cached_bytes = _MAX_CACHED_BYTES + 1
            self._flush_cache()
        self._loss_grid.add_rows(rows)

    def _flush_cache(self) -> None:
        self._loss_grid.add_blocks(self._cached_blocks)
        self._cached_blocks = []

    @torch.inference_mode()
    def compute_fit(self) -> Fit:
        """Fit all rows added so far, on every rank."""
        if self._cached_blocks and not self._loss_grid.row_count:
            return fit_blocks(self._cached_blocks)
        if self._cached_blocks and self._loss_grid.sum_buckets().totals.target_gap_sum:
            return fit_blocks(self._cached_blocks, self._loss_grid)
        self._flush_cache()  # The median margin of separable data needs all rows in one histogram.
        return self._context.all_reduce(self._loss_grid).compute_fit()
