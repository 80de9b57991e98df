"""Histograms with logarithmic bins, which give the median of values that arrive in batches."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..numerics import Float64Array


class LogBins(NamedTuple):
    """Bins of equal width in log2, centered on 1. Values out of range go to the outermost bins.

    Example:
        >>> bins = LogBins(bins_per_octave=4, octave_count=16)
        >>> bins.compute_median(bins.build_histogram(np.array([0.1, 3, 70, np.inf])))
        3.0
    """

    bins_per_octave: int
    octave_count: int

    @property
    def bin_count(self) -> int:
        return self.bins_per_octave * self.octave_count

    def find_bins(self, values: Float64Array | float) -> NDArray[np.int64]:
        """Return the bin index of each positive value."""
        positions = (np.log2(values) + self.octave_count / 2) * self.bins_per_octave
        return np.asarray(np.clip(positions, 0, self.bin_count - 1)).astype(np.int64)

    def build_histogram(self, values: Float64Array) -> Float64Array:
        """Return `(2, bin_count)`: the count and the sum of the finite `values` in each bin."""
        values = values[values < np.inf]
        bins = self.find_bins(values)
        rows = [np.bincount(bins, weights, self.bin_count) for weights in (None, values)]
        return np.array(rows, np.float64)

    @staticmethod
    def compute_median(histogram: Float64Array) -> float:
        """Return the median with each value replaced by the mean of its bin, or 0 if empty."""
        counts, sums = histogram[:, histogram[0] > 0]
        if not len(counts):
            return 0.0
        cumulative = counts.cumsum()
        middle_bins = [
            cumulative.searchsorted(cumulative[-1] / 2, side) for side in ("left", "right")
        ]
        return float((sums[middle_bins] / counts[middle_bins]).mean())
