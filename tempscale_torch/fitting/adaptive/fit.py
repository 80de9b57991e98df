"""The adaptive fit: a temperature, then slopes and weights that are regularized toward it."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from ..dataset import Dataset
from ..log_histogram import LogBins
from ..regularized import fit_with_effective_sample_size
from ..result import Fit, NoOptimumError
from ..temperature.diagnostics import build_fit_warnings
from .objective import AdaptiveObjective
from .transform import calibrate_logits

# A target gap above this multiple of the median positive one belongs to a heavy tail.
_TAIL_RATIO = 32
# The number of misclassifications that the median requires.
_MIN_ERROR_COUNT = 10
_GAP_BINS = LogBins(bins_per_octave=4, octave_count=128)


@torch.inference_mode()
def fit_adaptive(dataset: Dataset) -> Fit:
    """Fit the temperature and the parameters of `transform.calibrate_logits`."""
    try:
        temperature_fit = dataset.fit_temperature()
    except NoOptimumError:
        if (fit := _fit_heavy_tailed(dataset, None)) is None:
            raise
        return fit
    return _fit_heavy_tailed(dataset, temperature_fit) or _fit_slopes(
        dataset.select_inliers(temperature_fit.gap_limit), temperature_fit
    )


def _fit_heavy_tailed(dataset: Dataset, temperature_fit: Fit | None) -> Fit | None:
    """Fit if the target gaps have a heavy tail, and otherwise return None.

    In models such as naive Bayes, a few gaps are so large that T is very large or does not exist.
    The logarithmic segment of the transform absorbs them, so the T of the other rows is tried as
    well. Rows that `temperature_fit` excluded are then part of the tail and are fitted too, unless
    their gaps are clustered like those of a finite mask value.
    """
    gap_limit = temperature_fit.gap_limit if temperature_fit else math.inf
    tail_threshold = _find_tail_threshold(dataset.select_inliers(gap_limit))
    if tail_threshold is None:
        return None
    initial_fits = [temperature_fit] if temperature_fit else []
    with suppress(NoOptimumError):
        initial_fits.append(dataset.select_inliers(tail_threshold).fit_temperature())
    gap_limit = gap_limit if _are_excluded_gaps_clustered(dataset, gap_limit) else math.inf
    inliers = dataset.select_inliers(gap_limit)
    row_count, nll_before = inliers.count_rows(), inliers.compute_uncalibrated_nll()
    excluded_count = dataset.count_rows() - row_count
    fits = []
    for fit in initial_fits:
        result = replace(
            fit.result, n_samples=row_count, n_impossible=excluded_count, nll_before=nll_before
        )
        warnings = build_fit_warnings(result, gap_limit)
        fits.append(
            _fit_slopes(
                inliers, fit._replace(result=result, warnings=warnings, gap_limit=gap_limit)
            )
        )
    return min(fits, key=lambda fit: fit.result.nll_after, default=None)


def _fit_slopes(dataset: Dataset, temperature_fit: Fit) -> Fit:
    """Fit the slopes and feature weights at the temperature of `temperature_fit`."""

    def fit_parameters(sample_ratio: float) -> Fit:
        values, nll = AdaptiveObjective(dataset, temperature_fit.result, sample_ratio).minimize()
        return temperature_fit.replace_nll(nll)._replace(values=values)

    return fit_with_effective_sample_size(
        dataset, fit_parameters, calibrate_logits, is_per_class=False
    )


def _are_excluded_gaps_clustered(dataset: Dataset, gap_limit: float) -> bool:
    """Return whether the finite target gaps from `gap_limit` upward lie within a factor of 2."""
    block_gaps = (block.max_target_gap for block in dataset.blocks)
    excluded_gaps = [gaps[(gaps >= gap_limit) & (gaps < math.inf)] for gaps in block_gaps]
    local_bounds = [bound.item() for gaps in excluded_gaps if len(gaps) for bound in gaps.aminmax()]
    bounds = [bound for rank in dataset.distributed.gather(local_bounds) for bound in rank]
    return max(bounds, default=0) <= 2 * min(bounds, default=0)


def _find_tail_threshold(dataset: Dataset) -> float | None:
    """Return the gap at which the heavy tail starts, or None if no target gap exceeds it."""
    histogram = np.zeros((2, _GAP_BINS.bin_count))
    for block in dataset.blocks:
        histogram += _GAP_BINS.build_histogram(block.target_gap[block.target_gap > 0].cpu().numpy())
    histogram = sum(dataset.distributed.gather(histogram), np.zeros_like(histogram))
    if histogram[0].sum() < _MIN_ERROR_COUNT:
        return None
    threshold = _TAIL_RATIO * _GAP_BINS.compute_median(histogram)
    return threshold if histogram[0, _GAP_BINS.find_bins(threshold) + 1 :].any() else None
