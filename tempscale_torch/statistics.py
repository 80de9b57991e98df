"""Distribution functions, confidence intervals and significance tests."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .numerics import NORMAL_QUANTILE_95, Float64Array

# The probability that `find_miscalibrated_classes` returns any calibrated class.
_FAMILY_ERROR_RATE = 0.05
_MIN_CLASS_ROW_COUNT = 5


def compute_binomial_pmf(event_count: int, trial_count: int, probability: float) -> float:
    """Return the probability of exactly `event_count` events in `trial_count` trials."""
    non_event_count = trial_count - event_count
    return math.exp(
        math.lgamma(trial_count + 1)
        - math.lgamma(event_count + 1)
        - math.lgamma(non_event_count + 1)
        + event_count * math.log(probability)
        + non_event_count * math.log1p(-probability)
    )


def compute_binomial_cdf(event_count: int, trial_count: int, probability: float) -> float:
    """Return the probability of at most `event_count` events in `trial_count` trials."""
    if event_count >= trial_count:
        return 1.0
    if event_count > trial_count * probability:  # Sum the upper tail, whose terms decrease.
        return 1 - compute_binomial_cdf(trial_count - event_count - 1, trial_count, 1 - probability)
    # Each term is a ratio times its successor. Terms 10 standard deviations away are negligible.
    counts = np.arange(event_count, max(event_count - 10 * math.isqrt(event_count) - 40, 0), -1)
    ratios = counts / (trial_count - counts + 1) * (1 - probability) / probability
    last_term = compute_binomial_pmf(event_count, trial_count, probability)
    return last_term * float(1 + np.cumprod(ratios).sum())


def compute_student_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5 % quantile of Student's t, by Fisher's expansion around the normal quantile.

    The relative error is under 0.1 % for `degrees_of_freedom >= 4`.
    """
    normal = NORMAL_QUANTILE_95
    terms = (
        normal,
        (normal**3 + normal) / 4,
        (5 * normal**5 + 16 * normal**3 + 3 * normal) / 96,
        (3 * normal**7 + 19 * normal**5 + 17 * normal**3 - 15 * normal) / 384,
        (79 * normal**9 + 776 * normal**7 + 1482 * normal**5 - 1920 * normal**3 - 945 * normal)
        / 92160,
    )
    return sum(term / degrees_of_freedom**power for power, term in enumerate(terms))


def compute_wilson_interval(proportion: float, effective_row_count: float) -> tuple[float, float]:
    """Return the 95 % Wilson interval of a `proportion` observed in `effective_row_count` rows."""
    shrinkage = NORMAL_QUANTILE_95**2 / effective_row_count
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    radius = math.sqrt(shrinkage * (proportion * (1 - proportion) + shrinkage / 4)) / (
        1 + shrinkage
    )
    return max(center - radius, 0.0), min(center + radius, 1.0)


def compute_expected_bin_error(
    weight_sum: float, confidence_sum: float, squared_weight_sum: float, variance_sum: float
) -> float:
    """Return the expected `|sum(weight * (confidence - outcome))|` of a calibrated bin.

    1. Model the bin as a binomial with the bin's effective row count and mean confidence. Its mean
       absolute deviation has a closed form (de Moivre). The normal approximation would be
       inaccurate where the bin expects less than one misclassification.
    2. Unequal confidences within the bin reduce the variance, so rescale to the actual standard
       deviation.

    Args:
        weight_sum: `sum(weight)`.
        confidence_sum: `sum(weight * confidence)`.
        squared_weight_sum: `sum(weight^2)`.
        variance_sum: `sum(weight^2 * confidence * (1 - confidence))`.
    """
    if not weight_sum or not 0 < (confidence := confidence_sum / weight_sum) < 1:
        return 0.0
    row_count = max(round(weight_sum * (weight_sum / squared_weight_sum)), 1)
    probability = min(confidence, 1 - confidence)
    event_count = math.floor(row_count * probability) + 1
    event_probability = compute_binomial_pmf(event_count, row_count, probability)
    deviation = 2 * event_count * (1 - probability) * event_probability
    return deviation * math.sqrt(variance_sum / (row_count * probability * (1 - probability)))


def compute_tail_exponent(
    row_counts: NDArray[Any], observed: Float64Array, expected: Float64Array | float
) -> Float64Array:
    """Return `row_counts * KL(observed, expected)`, for the means of outcomes in [0, 1].

    A one-sided deviation from `expected` at least as large as `observed` has a probability of at
    most `exp(-result)` (Chernoff-Hoeffding).
    """
    observed, expected = (np.clip(mean, 1e-12, 1 - 1e-12) for mean in (observed, expected))
    return row_counts * (
        observed * np.log(observed / expected)
        + (1 - observed) * np.log((1 - observed) / (1 - expected))
    )


def find_miscalibrated_classes(
    row_counts: Float64Array, confidence: Float64Array, accuracy: Float64Array
) -> list[int]:
    """Return the indices where `accuracy` differs from `confidence`, most significant first."""
    exponents = compute_tail_exponent(row_counts, accuracy, confidence)
    min_exponent = math.log(2 * len(row_counts) / _FAMILY_ERROR_RATE)
    is_significant = (exponents > min_exponent) & (row_counts >= _MIN_CLASS_ROW_COUNT)
    return [index for index in np.argsort(-exponents).tolist() if is_significant[index]]
