"""A fixed-size summary of any number of rows, from which T can be fitted.

It contains the grid sums of `interpolation.py` at each temperature of a fixed grid, separately for
each bucket of `outliers.py`. At the end the inlier buckets are added, and LBFGS minimizes the
polynomial through the six grid points around the optimum.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import polynomial

from ...data.accumulator import Accumulator
from ...data.block import Block
from ...data.block_builder import iterate_blocks
from ...data.row_chunk import SplitExampleReducer
from ...data.rows import Rows
from ...data.validation import validate_dataset
from ...numerics import Float64Array
from ..log_histogram import LogBins
from ..result import Fit
from . import isolated_gaps, outliers
from .diagnostics import build_fit_result, build_underflow_error, count_labels, validate_mean_weight
from .interpolation import get_max_block_rows, interpolate_grid_sums
from .objective import Totals, compute_margins, compute_pseudo_error, compute_totals, count_examples
from .solver import Optimum, TaylorSeries

# Inverse temperatures from 2^-18 to 2^18, dense enough for six of them to give a local series.
GRID = np.exp2(np.linspace(-18, 18, 36 * 32 + 1))
_NEIGHBOR_COUNT = 3  # Grid points on each side of the optimum.
# Below this elasticity of the expected gap, float32 rounding would determine the optimum.
_MIN_ELASTICITY = 1e-5
# If the expected gap falls to this fraction over the first grid points, the grid starts too late.
_PLATEAU_FRACTION = 0.999
# Below this mean loss per row, the interpolation between temperatures is inaccurate.
_MIN_MEAN_LOSS = 1e-11
# Separable data needs the median margin, to a higher precision than the outlier test.
_MARGIN_BINS = LogBins(bins_per_octave=128, octave_count=48)

# The table "label_counts" is not listed, since its width is the class count.
TABLE_SHAPES = {
    "totals": (outliers.BUCKET_COUNT, len(Totals._fields)),
    "unscaled_log_z": (outliers.BUCKET_COUNT,),
    "grid_sums": (outliers.BUCKET_COUNT, 3, len(GRID)),
    "margins": (2, _MARGIN_BINS.bin_count),
    "bucket_sums": (2, outliers.BUCKET_COUNT + 1),
    "sampled_margins": (2, outliers.GAP_BINS.bin_count),
    "sampled_ranges": (2, outliers.GAP_BINS.bin_count),
    "target_gaps": (outliers.BUCKET_COUNT, 3, outliers.GAP_BINS.bin_count),
}


class GridSums(NamedTuple):
    """The sums of a set of rows.

    Attributes:
        values: `(3, len(GRID))`, the grid sums.
        unscaled_log_z: The weighted sum of `log Z` at T = 1.
        gap_histogram: The sum of `build_gap_histogram`.
    """

    totals: Totals
    values: Float64Array
    unscaled_log_z: float
    gap_histogram: Float64Array

    def sum_expected_gaps(self, beta: float) -> float:
        """Interpolate the weighted sum of the expected gaps at `beta`."""
        return float(np.interp(beta, GRID, self.values[1]))

    def fit_series(self, beta: float) -> TaylorSeries:
        """Return the polynomials through the grid points around `beta`."""
        index = int(np.searchsorted(GRID, beta))
        if not _NEIGHBOR_COUNT <= index <= len(GRID) - _NEIGHBOR_COUNT:
            raise _build_range_error(is_above_range=index < _NEIGHBOR_COUNT)
        neighbors = slice(index - _NEIGHBOR_COUNT, index + _NEIGHBOR_COUNT)
        deltas = GRID[neighbors] / beta - 1
        coefficients = polynomial.polyfit(deltas, self.values[1:, neighbors].T, len(deltas) - 1)
        expected_gap, squared_gradients = coefficients.T
        log_z = polynomial.polyint(
            -beta * expected_gap, k=self.values[0, index], lbnd=deltas[_NEIGHBOR_COUNT]
        )
        return TaylorSeries(beta, log_z.tolist(), (beta**2 * squared_gradients).tolist())

    def find_optimum(self, target_gap_sum: float) -> Optimum | None:
        """Find the beta at which the decreasing sum of expected gaps equals `target_gap_sum`."""
        expected_gap = self.values[1]
        index = int((expected_gap > target_gap_sum).sum())
        if index < _NEIGHBOR_COUNT:
            if expected_gap[_NEIGHBOR_COUNT] <= _PLATEAU_FRACTION * expected_gap[0]:
                raise _build_range_error(is_above_range=True)
            return None
        beta = float(GRID[min(index, len(GRID) - 1)])
        mean_loss = beta * target_gap_sum / self.totals.weight_sum
        if mean_loss < _MIN_MEAN_LOSS and self.totals.target_gap_sum:
            raise build_underflow_error(self.totals)
        series = self.fit_series(beta)
        if 2 * series.log_z[2] < _MIN_ELASTICITY * -series.log_z[1]:
            return None
        return series.find_minimum(target_gap_sum)


def _build_range_error(is_above_range: bool) -> ValueError:
    limit, direction = ("above 2e5", "down") if is_above_range else ("below 4e-6", "up")
    return ValueError(
        f"the optimal temperature is {limit}, the limit of a streamed fit: scale the logits "
        f"{direction}, or use fit_logits"
    )


class LossGrid(Accumulator):
    """The loss on a grid of temperatures, with the counts that a `FitResult` needs."""

    def __init__(self, sigmoid: bool) -> None:
        super().__init__()
        self._is_sigmoid = sigmoid
        self.tables = {name: np.zeros(shape) for name, shape in TABLE_SHAPES.items()}

    @property
    def row_count(self) -> float:
        """The number of rows added, including those that the fit excludes."""
        return float(self.tables["bucket_sums"][0].sum())

    def add_rows(self, rows: Rows) -> None:
        """Validate `rows` and add them."""
        self.add_blocks(iterate_blocks(rows, get_max_block_rows(rows)))

    @torch.inference_mode()
    def add_blocks(self, blocks: Iterable[Block]) -> None:
        """Add blocks of at most `get_max_block_rows` rows, with all rows of each example."""
        example_counter = SplitExampleReducer(count_examples)
        gradient_reducers: dict[int, SplitExampleReducer] = defaultdict(
            lambda: SplitExampleReducer(np.square)
        )
        for bucket, block, gap_limit in self._split_by_bucket(blocks):
            # An example is counted in bucket 0 only.
            totals = compute_totals(block, gap_limit, None if bucket else example_counter)
            values, unscaled_log_z = interpolate_grid_sums(block, totals, GRID)
            if block.split_example_index is not None:
                gradient = totals.target_gap_sum - values[1]
                values[2] = gradient_reducers[bucket].compute_increment(block, gradient)
            self.tables["totals"][bucket] += totals
            self.tables["unscaled_log_z"][bucket] += unscaled_log_z
            self.tables["grid_sums"][bucket] += values
            self.accumulate("label_counts", count_labels(block))
            self.tables["target_gaps"][bucket] += isolated_gaps.build_gap_histogram(block)
            if not bucket and not Totals(*self.tables["totals"][0]).target_gap_sum:
                margins = compute_margins(block).cpu().numpy()
                self.accumulate("margins", _MARGIN_BINS.build_histogram(margins))

    def _split_by_bucket(self, blocks: Iterable[Block]) -> Iterator[tuple[int, Block, float]]:
        """Yield each bucket of each block: its index, its rows, and the gap that masks a class."""
        for block in blocks:
            row_counts = outliers.accumulate_statistics(self, block)
            inlier_bucket_count = outliers.count_inlier_buckets(self)
            for bucket in np.flatnonzero(row_counts[: outliers.BUCKET_COUNT]).tolist():
                subset = block
                if row_counts[bucket] < len(block):
                    subset = block.filter_rows(outliers.find_buckets(block) == bucket)
                limit_index = min(max(inlier_bucket_count, bucket + 2), outliers.BUCKET_COUNT)
                yield bucket, subset, outliers.GAP_LIMITS[limit_index]

    def sum_buckets(self, bucket_count: int | None = None) -> GridSums:
        """Sum the first `bucket_count` buckets, by default the inliers. Other rows are excluded."""
        buckets = slice(bucket_count or outliers.count_inlier_buckets(self))
        totals = Totals(*self.tables["totals"][buckets].sum(0).tolist())
        return GridSums(
            totals._replace(excluded_row_count=self.row_count - totals.row_count),
            self.tables["grid_sums"][buckets].sum(0),
            float(self.tables["unscaled_log_z"][buckets].sum()),
            self.tables["target_gaps"][buckets].sum(0),
        )

    def compute_fit(self, is_full_dataset: bool = True) -> Fit:
        """Fit the rows added so far. Dataset-level checks run only if `is_full_dataset`."""
        bucket_count = outliers.count_inlier_buckets(self)
        totals, values, unscaled_log_z, gap_histogram = grid_sums = self.sum_buckets(bucket_count)
        gap_limit = outliers.GAP_LIMITS[bucket_count]
        if is_full_dataset:
            validate_dataset(totals.row_count, totals.logit_evidence, self._is_sigmoid)
            isolated_gaps.validate_no_isolated_gaps(
                gap_histogram,
                self,
                totals,
                grid_sums.sum_expected_gaps,
                self._is_sigmoid,
            )
        validate_mean_weight(totals)
        gap_sum = totals.target_gap_sum or compute_pseudo_error(
            totals, _MARGIN_BINS.compute_median(self.tables["margins"]), values[1, 0]
        )
        return build_fit_result(
            grid_sums.find_optimum(gap_sum) if gap_sum else None,
            totals,
            fitted_gap_sum=gap_sum,
            unscaled_log_z=unscaled_log_z,
            label_counts=self.tables.get("label_counts"),
            gap_limit=gap_limit,
        )
