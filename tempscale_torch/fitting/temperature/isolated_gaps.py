"""Detection of masked target classes that are too near to be excluded by `outliers.py`.

A mask value such as -100 still determines T. It may have been added to the logits or normalized
with them, so the test reads only the target gaps, and only their ratios. The fit raises if the rows
whose target gap is at least some g meet all of these conditions:

1. g is over twice the next lower target gap. The factor grows with the ratio of that gap to a
   typical one, since the largest values of a heavy tail are far apart too.
2. g exceeds 5 median margins, and few rows have a margin or a range near g, other than at g.
   This exempts label noise, whose gaps are like those of any other class.
3. The rows contribute over 0.1 % of `target_gap_sum`, so they change T.
4. At the optimal T of the other rows, their mean gap m (at most 1.5 g) exceeds 20 nats. The
   expected gap decreases in beta, so this needs no fit: at `beta = 20 / m`, the sum of the expected
   gaps still exceeds that of the other rows' target gaps.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from ...data.accumulator import Accumulator
from ...data.block import Block
from ...numerics import Float64Array
from .objective import Totals
from .outliers import GAP_BINS

_MIN_GAP_RATIO, _MIN_MARGIN_MULTIPLE, _MIN_GAP_SUM_FRACTION, _MIN_SCALED_GAP = 2, 5, 1e-3, 20
# "Near" is in the first or last of the three intervals between these multiples of g.
_NEAR_EDGES, _MAX_NEAR_FRACTION = np.array([0.5, 0.75, 1.5, 3]), 0.03
# The median of few margins can be small by chance. At this row count, their multiple is doubled.
_SMALL_ROW_COUNT = 20
# Condition 4 must hold by this factor. Among near-duplicate classes, both its sides are equal.
_MIN_EXPECTED_GAP_RATIO = 1.1
# The margin of a row with one unmasked class is the distance to the mask. If most margins are that
# large, the median is taken of the others, given this fraction and count of them.
_MIN_UNMASKED_FRACTION, _MIN_UNMASKED_COUNT = 0.2, 50
# `may_have_isolated_gaps` samples this many gaps twice, and reads those within this factor of the
# largest.
_SAMPLE_SIZE, _MAX_MASK_RANGE = 512, 4


def may_have_isolated_gaps(blocks: Iterable[Block]) -> bool:
    """Return False if a sample of the target gaps rules out condition 1, as it usually does."""
    samples = [np.zeros(1)]
    for block in blocks:
        sample, stride = block.target_gap, len(block) // _SAMPLE_SIZE
        if stride > 4:  # Evenly spaced gaps, and the largest gap of each subset.
            end = stride * _SAMPLE_SIZE
            maxima = sample[:end].view(stride, -1).amax(0)
            sample = torch.cat([sample[::stride], maxima, sample[end:]])
        samples.append(sample.cpu().numpy())
    gaps = np.sort(np.concatenate(samples))
    gaps = gaps[max(int(gaps.searchsorted(gaps[-1] / _MAX_MASK_RANGE)), 1) - 1 :]
    # The test compares the means of bins, whose ratio is up to 19 % larger.
    return bool((1.2 * gaps[1:] > _MIN_GAP_RATIO * gaps[:-1]).any())


def build_gap_histogram(block: Block) -> Float64Array:
    """Return the count, sum and weighted sum of the positive target gaps in each of `GAP_BINS`."""
    gaps = block.target_gap
    columns = torch.stack([gaps, block.apply_weights(gaps)]).cpu().numpy()
    columns = columns.compress(columns[0] > 0, axis=1)
    bins = GAP_BINS.find_bins(columns[0])
    return np.array([np.bincount(bins, row, GAP_BINS.bin_count) for row in (None, *columns)], float)


def validate_no_isolated_gaps(
    gap_histogram: Float64Array,
    statistics: Accumulator,
    totals: Totals,
    sum_expected_gaps: Callable[[float], float],
    is_sigmoid: bool,
) -> None:
    """Raise if some rows of `gap_histogram` meet the four conditions.

    Args:
        statistics: Has the tables of `accumulate_statistics`.
        sum_expected_gaps: Maps beta to the weighted sum of the expected gaps of all fitted rows.
    """
    counts, sums, weighted_sums = gap_histogram[:, gap_histogram[0] > 0]
    gaps = sums / counts
    lower_gaps, margins = np.append(0, gaps[:-1]), statistics.tables["sampled_margins"]
    sampled_counts = margins[0] + statistics.tables["sampled_ranges"][0]
    for index in np.flatnonzero(gaps > _MIN_GAP_RATIO * lower_gaps):
        gap, lower_gap, isolated_sum = gaps[index], lower_gaps[index], weighted_sums[index:].sum()
        margin = _compute_unmasked_margin(margins, gap)
        typical_gap = max(margin, sums[:index].sum() / max(counts[:index].sum(), 1))
        _, lower_counts, _, upper_counts, _ = np.split(
            sampled_counts, GAP_BINS.find_bins(gap * _NEAR_EDGES)
        )
        mean_gap = min(sums[index:].sum() / counts[index:].sum(), _NEAR_EDGES[2] * gap)
        # As in a separable fit, half a misclassified row bounds the beta of the other rows.
        pseudo_error = 0.5 * margin * totals.weight_sum / totals.row_count
        other_sum = totals.target_gap_sum - isolated_sum + pseudo_error
        if (
            2 * gap * typical_gap > lower_gap**2
            and gap > _MIN_MARGIN_MULTIPLE * (1 + _SMALL_ROW_COUNT / totals.row_count) * margin
            and lower_counts.sum() + upper_counts.sum() < _MAX_NEAR_FRACTION * totals.row_count
            and isolated_sum > _MIN_GAP_SUM_FRACTION * totals.target_gap_sum
            and sum_expected_gaps(_MIN_SCALED_GAP / mean_gap) > _MIN_EXPECTED_GAP_RATIO * other_sum
        ):
            raise _build_error(counts[index:].sum(), gap, lower_gap, is_sigmoid)


def _compute_unmasked_margin(histogram: Float64Array, mask_gap: float) -> float:
    """Return the median margin, without those near `mask_gap` if they are the majority."""
    lower_histogram = histogram[:, : GAP_BINS.find_bins(mask_gap / _MIN_GAP_RATIO)]
    lower_count, count = lower_histogram[0].sum(), histogram[0].sum()
    is_mostly_masked = (
        max(_MIN_UNMASKED_FRACTION * count, _MIN_UNMASKED_COUNT) < lower_count <= count / 2
    )
    return GAP_BINS.compute_median(lower_histogram if is_mostly_masked else histogram)


def _build_error(row_count: float, gap: float, lower_gap: float, is_sigmoid: bool) -> ValueError:
    limit = f"{0.7 * gap:.3g}"
    remedy = f"logits.masked_fill(logits < logits.amax(-1, keepdim=True) - {limit}, -torch.inf)"
    location = "below the largest logit"
    if is_sigmoid:
        remedy = f"logits.where(logits.abs() < {limit}, logits * torch.inf)"
        location = "on the wrong side of 0"
    return ValueError(
        f"in {row_count:,.0f} rows the target logit lies about {gap:.4g} or more {location}, and "
        f"in the others at most about {lower_gap:.3g}. That indicates a finite mask value on a "
        "target class, whose size would determine T. To exclude those rows from the fit, make it "
        f"infinite: {remedy}"
    )
