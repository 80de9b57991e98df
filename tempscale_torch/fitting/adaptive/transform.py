"""The adaptive transform, which the fit and the module share.

Let g be a logit's gap to the maximum of its row, divided by T. The calibrated logit is
`-sharpness * phi(g)`.

1. `phi` is increasing and piecewise linear, with `phi(0) = 0`. Above the last knot it is
   logarithmic, so that no finite gap gives a probability of 0. It preserves the ranking.
2. `sharpness = exp(tanh(weight . x))` is one value per row, between 1 / e and e, where x contains
   three standardized features of the row's gaps.

A sigmoid logit z becomes `sign(z) * phi(|z| / T)`, without features, which could reorder scores.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from ...devices import copy_to_device, should_inspect_values
from ...numerics import LOG2_E, MASK_THRESHOLD, cast_to_compute_dtype, exp2_, is_known_unmasked

KNOTS = (0.0, 0.5, 1.5, 4.0)
# The last knot after a fit. Before a fit it is MAX_GAP, which makes `phi` the identity.
LAST_KNOT, MAX_GAP = 10.0, 1e30
SLOPE_COUNT, FEATURE_COUNT = len(KNOTS) + 1, 3
# Prevents overflow during a line search. Fitted log-slopes are far smaller.
MAX_LOG_SLOPE = 10
# The features ignore larger gaps, so that a mask value of -1e4 is equivalent to -inf.
FEATURE_GAP_LIMIT = 256.0
# `exp(-g / 2)` is negligible at this gap, and clamping there avoids denormal numbers.
_NEGLIGIBLE_GAP = 100.0
# Added to a feature before its logarithm, for rows of equal logits.
_FEATURE_OFFSET = 0.1
# Standardized features are clipped to this magnitude, for out-of-distribution rows.
_MAX_Z_SCORE = 3.0


def iterate_basis_functions(gaps: Tensor, last_knot: Tensor) -> Iterator[Tensor]:
    """Yield the non-decreasing functions of `gaps` (at most MAX_GAP) that the slopes multiply."""
    yield gaps.clamp(max=KNOTS[1])
    for knot, next_knot in pairwise(KNOTS[1:]):
        yield gaps.clamp(knot, next_knot).sub_(knot)
    yield gaps.minimum(last_knot).sub_(KNOTS[-1]).relu_()
    yield (gaps / last_knot).clamp_(min=1).log_().mul_(last_knot)


def compute_features(gaps: Tensor, is_bounded: bool) -> Tensor:
    """Return the `(..., 3)` features of `(..., C)` gaps, which are at most MAX_GAP.

    They are the logarithms of a soft count of the classes near the maximum, of the mean gap, and
    of the gaps' standard deviation. `is_bounded` states that all gaps are below FEATURE_GAP_LIMIT.
    """
    soft_count = exp2_(gaps.clamp(max=_NEGLIGIBLE_GAP).mul_(-LOG2_E / 2)).sum(-1)
    class_count: Tensor | int = gaps.shape[-1]
    if not is_bounded:
        is_included = gaps < FEATURE_GAP_LIMIT
        gaps, class_count = gaps * is_included, is_included.sum(-1).clamp(min=1)
    mean = gaps.sum(-1) / class_count
    std = ((gaps * gaps).sum(-1) / class_count - mean * mean).clamp(min=1e-12).sqrt()
    return torch.stack([soft_count, mean + _FEATURE_OFFSET, std + _FEATURE_OFFSET], -1).log()


def standardize_features(features: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return the clipped z-scores of `features`."""
    return ((features - mean) / std).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)


def calibrate_logits(
    logits: Tensor,
    temperature: float | Tensor,
    is_sigmoid: bool,
    *,
    log_slopes: Tensor,
    weight: Tensor,
    centre: Tensor,
    spread: Tensor,
    last_knot: Tensor,
) -> Tensor:
    """Transform `(..., C)` logits. Each row's maximum becomes 0, and masked logits become -inf.

    The keywords are state-dict keys; `centre` and `spread` are the features' mean and deviation.
    """
    logits = cast_to_compute_dtype(logits)
    logits = logits if is_known_unmasked(logits) else F.threshold(logits, MASK_THRESHOLD, -math.inf)
    log_slopes, weight, centre, spread, last_knot = (
        copy_to_device(value.to(logits.dtype), logits.device)
        for value in (log_slopes, weight, centre, spread, last_knot)
    )
    # Clamping the maximum keeps a fully masked row at -inf instead of NaN.
    distances = (
        logits.abs()
        if is_sigmoid
        else logits.amax(-1, keepdim=True).clamp(min=MASK_THRESHOLD) - logits
    )
    if isinstance(temperature, Tensor):
        temperature = temperature.to(logits.dtype)
    # Masks cost several more passes, which a CPU skips if there are none.
    is_bounded = should_inspect_values(logits) and bool(
        distances.amax() < FEATURE_GAP_LIMIT * temperature
    )
    if is_bounded:
        gaps = distances / temperature
    else:
        clamped = distances.clamp(max=MAX_GAP)
        gaps, overflow = (clamped / temperature).clamp(max=MAX_GAP), (distances - clamped).detach()

    # Elementwise operations preserve ties, which a matrix product might not.
    terms = zip(iterate_basis_functions(gaps, last_knot), log_slopes.exp().unbind(), strict=True)
    phi = torch.mul(*next(terms))
    for basis, slope in terms:
        phi.addcmul_(basis, slope)
    if is_sigmoid:
        return (phi if is_bounded else phi + overflow) * logits.sign()
    features = standardize_features(compute_features(gaps, is_bounded), centre, spread)
    output = phi * -(features * weight).sum(-1, keepdim=True).tanh().exp()
    return output if is_bounded else output - overflow
