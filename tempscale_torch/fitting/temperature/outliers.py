"""Rows whose target class lies so far below the largest logit that it counts as masked.

A finite value such as -1e4 is a common mask. One row with its target class at that value adds 1e4
to `target_gap_sum`, and would determine T alone. Such a row is an *outlier*, and is excluded as it
is with -inf. The mask may have been added to the logits, so the test uses only distances:

1. The target gap is at least 1,000. This exempts near-duplicate classes.
2. It exceeds 100 median margins. This exempts logits that are merely large: on real data a target
   gap is at most 7 median margins, and 22 for a language model.
3. No target gap lies within a factor of 2 below. A mask is isolated; a heavy tail is not.

The test needs all rows, so they are grouped by target gap into *buckets*, each a factor of 2 wide,
and it includes or excludes entire buckets. A streamed fit sums each bucket separately.
`isolated_gaps.py` detects nearer mask values.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ...data.accumulator import Accumulator
from ...data.block import MIN_OUTLIER_GAP, Block
from ...devices import copy_to_device
from ...numerics import Float64Array
from ..log_histogram import LogBins
from .objective import compute_tile_margins

# Bucket 0 contains the gaps below MIN_OUTLIER_GAP, bucket 1 those below 1,000, and so on to 1e9.
BUCKET_COUNT = 22
# The lower edge of each bucket, and inf. GAP_LIMITS[k] excludes all but the first k buckets.
GAP_LIMITS = (0.0, *(MIN_OUTLIER_GAP * 2.0**power for power in range(BUCKET_COUNT - 1)), math.inf)
_MIN_MARGIN_MULTIPLE = 100
# The relative positions of the rows whose margins are sampled. Multiples of the golden ratio are
# evenly distributed, and alias with no period of the data.
_SAMPLE_POSITIONS = np.sort(np.arange(64) * (math.sqrt(5) - 1) / 2 % 1)
GAP_BINS = LogBins(bins_per_octave=8, octave_count=64)
# Margins to a mask value span fewer bins than this, and the others exceed this fraction of all.
_MAX_MASK_BIN_RANGE, _MIN_UNMASKED_FRACTION = 3, 0.02


def find_buckets(block: Block) -> Tensor:
    """Return each row's bucket, or `BUCKET_COUNT` if its target gap is infinite."""
    ratios = (block.max_target_gap / MIN_OUTLIER_GAP).clamp(0.5, 2.0 ** (BUCKET_COUNT - 2))
    _, exponents = torch.frexp(ratios)
    return exponents.masked_fill_(block.max_target_gap == math.inf, BUCKET_COUNT)


def accumulate_statistics(accumulator: Accumulator, block: Block) -> Float64Array:
    """Add `block` to the tables of the outlier test, and return its row count by bucket.

    "bucket_sums" has the row count and the sum of the target gaps, for each value of
    `find_buckets`. "sampled_margins" and "sampled_ranges" are histograms over `GAP_BINS`. A
    row's *range* is its largest finite gap.
    """
    sample = block
    if len(block) > 2 * len(_SAMPLE_POSITIONS):
        indices = torch.from_numpy((_SAMPLE_POSITIONS * len(block)).astype(np.int64))
        sample = block.select_rows(copy_to_device(indices, block.max_logit.device))
    columns = []
    for _, tile in sample.iterate_shifted_tiles():
        ranges = -(tile.nan_to_num_(neginf=0) if sample.masked else tile).amin(1)
        columns.append(torch.stack([ranges, compute_tile_margins(tile)]))
    # One transfer to the host: the ranges, the margins, and then the largest target gap.
    device_values = torch.cat([torch.cat(columns, 1).flatten(), block.max_target_gap.amax()[None]])
    values = device_values.cpu().numpy()
    for name, row in zip(
        ("sampled_ranges", "sampled_margins"), np.split(values[:-1], 2), strict=True
    ):
        histogram = GAP_BINS.build_histogram(row[row > 0])
        accumulator.accumulate(name, histogram * (len(block) / len(sample)))

    bucket_sums = np.zeros((2, BUCKET_COUNT + 1))
    if values[-1] >= MIN_OUTLIER_GAP:
        buckets, gaps = find_buckets(block).cpu().numpy(), block.max_target_gap.cpu().numpy()
        bucket_sums += [np.bincount(buckets, weights, BUCKET_COUNT + 1) for weights in (None, gaps)]
    else:
        bucket_sums[0, 0] = len(block)
    accumulator.accumulate("bucket_sums", bucket_sums)
    return bucket_sums[0]


def count_inlier_buckets(accumulator: Accumulator) -> int:
    """Return the index of the first bucket of outliers, by the rows accumulated so far."""
    min_gap = _MIN_MARGIN_MULTIPLE * _compute_median_margin(accumulator.tables["sampled_margins"])
    row_counts, gap_sums = accumulator.tables["bucket_sums"]
    for bucket in range(2, BUCKET_COUNT):
        mean_gap = (
            gap_sums[bucket] / row_counts[bucket] if row_counts[bucket] else GAP_LIMITS[bucket]
        )
        if mean_gap > min_gap and not row_counts[bucket - 1]:
            return bucket
    return BUCKET_COUNT


def _compute_median_margin(histogram: Float64Array) -> float:
    """Return the median margin, ignoring margins that are the distance to a mask value.

    Rows with one unmasked class have those. They form one narrow peak, far above the others.
    """
    first_large_bin = GAP_BINS.find_bins(MIN_OUTLIER_GAP)
    small_counts, large_counts = np.split(histogram[0], [first_large_bin])
    is_peak = large_counts.any() and np.ptp(large_counts.nonzero()) < _MAX_MASK_BIN_RANGE
    if is_peak and small_counts.sum() > _MIN_UNMASKED_FRACTION * histogram[0].sum():
        histogram = histogram[:, :first_large_bin]
    return GAP_BINS.compute_median(histogram)
