"""One block's loss on a grid of temperatures, interpolated from exact values at about 25 knots.

The *grid sums* are three sums over the rows, as functions of beta: `w * log Z`; `w * expected gap`,
which is minus the derivative of the first in beta; and the squared gradients of the examples.

1. Each is interpolated as a logarithm, against `u = log(beta + offset)`. In those coordinates it
   is nearly linear at both ends: constant for small beta, and decreasing fast for large beta.
2. At a knot, one read of the logits gives a sum with two derivatives. Two knots then determine a
   quintic: the cubic through their values and slopes, plus a term for their curvatures.
3. That term is the error of the cubic, and bounds that of the quintic. Intervals where the error
   could move the optimum by more than the tolerance are subdivided, until none remains.

`compute_loss_grid` in tests/support/oracles.py evaluates every grid point instead.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...chunking import iterate_row_slices
from ...data.block import Block
from ...data.moments import should_use_kernel
from ...data.row_chunk import SplitExampleReducer
from ...data.rows import Rows
from ...data.tiling import get_tile_size
from ...numerics import Float64Array
from .histogram import GapHistogram
from .objective import (
    Totals,
    compute_cumulants,
    convert_powers_to_cumulants,
    sum_derivatives,
    sum_squared_gradients,
)

# From this class count, building a `GapHistogram` is faster than reading the rows once per knot.
_MIN_HISTOGRAM_CLASS_COUNT = 2048
# A histogram takes 24 kB per row, which limits the rows of a block.
_MAX_CPU_HISTOGRAM_ROW_COUNT, _MAX_GPU_HISTOGRAM_ROW_COUNT = 512, 4096
# `sum_derivatives` allocates about 20 numbers per pair of a row and a beta. One call takes a tile
# of such pairs; on a GPU, whose tiles are large, a tile divided by this.
_GPU_TILE_DIVISOR = 16
# The error allowed in log T.
_TOLERANCE = 2e-5
# The initial knot spacing in u; that of a block so small that knots cost nothing; and the minimum.
_MAX_SPACING, _SMALL_BLOCK_SPACING, _MIN_SPACING = 3.0, 0.08, 0.004
# The most subintervals into which one iteration divides an interval.
_MAX_SUBINTERVAL_COUNT = 8
# Empirical upper bounds on the ratio of the quintic's error to the cubic's: the first times the
# square root of the cubic's error, or the second times the squared interval width.
_ERROR_ROOT_FACTOR, _ERROR_WIDTH_FACTOR = 1.5, 0.3
# A lower elasticity is raised to this: such a block is at chance level, or contains mask values.
_MIN_ELASTICITY = 0.02
# In nats per row. 1e9 rows cannot distinguish a smaller gradient from 0.
_NEGLIGIBLE_GRADIENT = 1e-14
# Where a sum has underflowed, the ratio of a derivative to it is noise, and is clamped to this.
_MAX_DERIVATIVE_RATIO = 1e6
_EPSILON = 1e-300


def get_max_block_rows(rows: Rows) -> int | None:
    """Return the row limit of `interpolate_grid_sums` for blocks of `rows`, or None."""
    if rows.sigmoid or not _should_use_histogram(rows):
        return None
    return _MAX_CPU_HISTOGRAM_ROW_COUNT if rows.logits.is_cpu else _MAX_GPU_HISTOGRAM_ROW_COUNT


def _should_use_histogram(rows: Rows | Block) -> bool:
    # The kernel reads a row once for many temperatures, and a histogram would need atomics.
    is_wide = rows.logits.shape[-1] >= _MIN_HISTOGRAM_CLASS_COUNT
    return is_wide and not should_use_kernel(rows.logits)


class _QuinticSpline(NamedTuple):
    """The quintics of step 2, on [0, 1] across each interval. Each field is `(3, intervals)`.

    Attributes:
        left_value: The value at 0.
        delta: The value at 1 minus the value at 0.
        left_slope: The slope at 0, as `right_slope` is at 1.
        left_residual: The curvature at 0 minus that of the cubic, as `right_residual` is at 1.
    """

    left_value: Float64Array
    delta: Float64Array
    left_slope: Float64Array
    right_slope: Float64Array
    left_residual: Float64Array
    right_residual: Float64Array

    def evaluate(self, interval_index: NDArray[np.intp], fraction: Float64Array) -> Float64Array:
        left_value, delta, left_slope, right_slope, left_residual, right_residual = (
            field[:, interval_index] for field in self
        )
        complement = 1 - fraction
        cubic_term = complement * (left_slope - delta) - fraction * (right_slope - delta)
        quintic_term = (complement * left_residual + fraction * right_residual) / 2
        change = fraction * delta + fraction * complement * cubic_term
        change += (fraction * complement) ** 2 * quintic_term
        change[:2] = np.clip(change[:2], delta[:2], 0)  # The first two sums decrease monotonically.
        return left_value + np.minimum(change, 1)


def interpolate_grid_sums(
    block: Block, totals: Totals, grid: Float64Array
) -> tuple[Float64Array, float]:
    """Return the `(3, len(grid))` grid sums of `block`, and its sum of `log Z` at beta = 1."""
    histogram = GapHistogram(block) if _should_use_histogram(block) else None
    initial_values = _evaluate_knots(block, histogram, np.array([grid[0], 1.0]))
    # Below `offset` the loss is nearly linear in beta. It is 1 / the mean expected gap, or less if
    # the expected gap already decreases faster than that implies.
    expected_gap, gap_derivative = initial_values[:2, 1, 0]
    decay_rate = -gap_derivative / grid[0] / (expected_gap + _EPSILON)
    offset = 1 / max(expected_gap / totals.weight_sum, decay_rate, 1 / grid[-1])
    log_grid = np.log(grid + offset)
    log_range = log_grid[-1] - log_grid[0]
    knots_per_tile = get_tile_size(block.max_logit.device) // (len(block) * block.class_count)
    interval_count = max(
        math.ceil(log_range / _MAX_SPACING),
        min(knots_per_tile, int(log_range / _SMALL_BLOCK_SPACING)),
    )
    knots = np.linspace(log_grid[0], log_grid[-1], interval_count + 1)
    betas = np.append(grid[0], np.exp(knots[1:]) - offset)
    values = np.append(initial_values[..., :1], _evaluate_knots(block, histogram, betas[1:]), -1)

    while True:
        # The squared gradients may be 0 between knots, so a constant is added before the log.
        value_offset = np.array([_EPSILON, _EPSILON, values[0, 2].max() + _EPSILON])[:, None]
        widths = np.diff(knots)
        spline = _fit_spline(values, value_offset, 1 + offset / betas, widths)
        error_ratios = _estimate_error_ratios(spline, widths, values[0, 1, :-1], betas[1:], totals)
        if not (inaccurate := np.flatnonzero((error_ratios > 1) & (widths > _MIN_SPACING))).size:
            break
        # The error of a quintic is proportional to the sixth power of the interval width.
        ideal_counts = np.ceil(error_ratios[inaccurate] ** (1 / 6))
        split_counts = np.clip(ideal_counts, 2, _MAX_SUBINTERVAL_COUNT).astype(int)
        insert_indices = np.repeat(inaccurate + 1, split_counts - 1)
        fractions = np.concatenate([np.arange(1, count) / count for count in split_counts])
        new_knots = knots[insert_indices - 1] + fractions * widths[insert_indices - 1]
        new_betas = np.exp(new_knots) - offset
        knots = np.insert(knots, insert_indices, new_knots)
        betas = np.insert(betas, insert_indices, new_betas)
        values = np.insert(values, insert_indices, _evaluate_knots(block, histogram, new_betas), -1)

    indices = np.clip(np.searchsorted(knots, log_grid) - 1, 0, len(widths) - 1)
    log_values = spline.evaluate(indices, (log_grid - knots[indices]) / widths[indices])
    return np.exp(log_values) - value_offset, float(initial_values[0, 0, 1])


def _evaluate_knots(
    block: Block, histogram: GapHistogram | None, betas: Float64Array
) -> Float64Array:
    """Return `(3 derivatives, 3 grid sums, betas)`, with derivatives from order 0."""
    tile_divisor = 1 if block.max_logit.is_cpu else _GPU_TILE_DIVISOR
    max_pair_count = get_tile_size(block.max_logit.device) // tile_divisor
    chunk_sums = []
    for chunk in iterate_row_slices(len(betas), max(1, max_pair_count // block.total_row_count)):
        chunk_betas = betas[chunk].tolist()
        cumulants = (
            convert_powers_to_cumulants(histogram.compute_powers(chunk_betas, 3))
            if histogram
            else compute_cumulants(block, chunk_betas, 3)[0]
        )
        gradient_reducer = SplitExampleReducer(sum_squared_gradients)
        chunk_sums.append(sum_derivatives(block, chunk_betas, cumulants, gradient_reducer))
    sums = np.concatenate(chunk_sums, 1)
    return np.stack([sums[:3], -sums[1:4] / betas, sums[4:] / betas**2], 1)


def _fit_spline(
    values: Float64Array, value_offset: Float64Array, jacobian: Float64Array, widths: Float64Array
) -> _QuinticSpline:
    """Fit the spline through `log(values + value_offset)`. `jacobian` is `d(log beta) / du`."""
    positive_values = np.maximum(values[0], 0) + value_offset
    limit = _MAX_DERIVATIVE_RATIO * positive_values
    first_derivative, second_derivative = np.clip(values[1:], -limit, limit) / positive_values
    slope = first_derivative * jacobian  # The chain rule: from d to u, and from value to log value.
    curvature = second_derivative * jacobian**2 + slope - slope**2

    log_values = np.log(positive_values)
    delta = np.diff(log_values)
    left_slope, right_slope = slope[:, :-1] * widths, slope[:, 1:] * widths
    left_residual = curvature[:, :-1] * widths**2 - (6 * delta - 4 * left_slope - 2 * right_slope)
    right_residual = curvature[:, 1:] * widths**2 + (6 * delta - 2 * left_slope - 4 * right_slope)
    return _QuinticSpline(
        log_values[:, :-1], delta, left_slope, right_slope, left_residual, right_residual
    )


def _estimate_error_ratios(
    spline: _QuinticSpline,
    widths: Float64Array,
    expected_gap: Float64Array,
    betas: Float64Array,
    totals: Totals,
) -> Float64Array:
    """Return each interval's error in the expected gap, divided by the allowed error (step 3)."""
    # The quintic term peaks at the midpoint, where it is 1/32 of the mean residual.
    cubic_error = np.maximum(abs(spline.left_residual[1]), abs(spline.right_residual[1])) / 32
    reduction = np.maximum(_ERROR_ROOT_FACTOR * cubic_error**0.5, _ERROR_WIDTH_FACTOR * widths**2)
    error = expected_gap * np.minimum(cubic_error * np.minimum(reduction, 1), 1)

    # The error in log T is `error` divided by the rate at which the expected gap decreases.
    elasticity = np.minimum(-spline.left_slope[1], -spline.right_slope[1]) / widths
    rate = expected_gap * np.clip(elasticity, _MIN_ELASTICITY, 1)
    # If the optimum of all blocks lies in this interval, the expected gaps of the other blocks sum
    # to the remainder of this block's `target_gap_sum`, and they decrease too.
    rate = np.maximum(rate, totals.target_gap_sum - expected_gap)
    return error / np.maximum(_TOLERANCE * rate, _NEGLIGIBLE_GRADIENT * totals.weight_sum / betas)
