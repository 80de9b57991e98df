"""The cutoff of long rows on the CPU, from a sort of only the tokens that could be kept.

1. With top-k, those are the tokens at or above the k-th largest logit.
2. With top-p alone, let the row's V weights sum to Z. The weights below `(1 - p) Z / V` sum to less
   than `(1 - p) Z`, so the others sum to more than `p Z`, and the cutoff is among them. For a
   language model that leaves a few thousand candidates.
3. Z is summed in float32. Where its rounding could move the cutoff, it is summed again in float64.
"""

import math

import numpy as np
import torch

from ..settings import FLOAT32_MASS_TOLERANCE, TOP_K_DISABLED, TOP_P_DISABLED
from ..weights import compute_weights
from . import sorting
from .sorting import Array, NumpySamplingParams, find_kth_largest


def find_cutoff(logits: Array, params: NumpySamplingParams) -> Array:
    """Return the `(rows, 1)` smallest logits that top-k and top-p keep."""
    cutoff_logits = np.full((len(logits), 1), -np.inf)
    top_k, mass_limit, scale = (
        np.broadcast_to(field, cutoff_logits.shape)[:, 0].tolist()
        for field in (params.top_k, params.mass_limit, params.filter_scale)
    )
    if TOP_K_DISABLED in top_k:
        maxima, totals = _compute_maxima_and_totals(
            logits, params.filter_scale, params.mask_threshold
        )
    for i, row in enumerate(logits):
        if top_k[i] != TOP_K_DISABLED:
            candidates = row.compress(~(row < find_kth_largest(row[None], top_k[i])[0]))  # And NaN.
            row_params = params.select_rows(slice(i, i + 1))
            cutoff_logits[i] = sorting.find_cutoff(candidates[None], row_params)
        elif mass_limit[i] != TOP_P_DISABLED and totals[i] > 0:  # False for an invalid row.
            cutoff_logits[i] = _find_top_p_cutoff(
                row, maxima[i], totals[i], mass_limit[i], scale[i], params.mask_threshold
            )
    return cutoff_logits


def _compute_maxima_and_totals(
    logits: Array, scale: float | Array, mask_threshold: float
) -> tuple[list[float], list[float]]:
    tensor = torch.from_numpy(logits)
    max_logit = tensor.amax(1, keepdim=True)
    min_unmasked = tensor.new_tensor(mask_threshold).nextafter(tensor.new_zeros(()))
    row_scale = scale if isinstance(scale, float) else torch.from_numpy(scale)
    weights = compute_weights(tensor, max_logit, min_unmasked, row_scale, torch.empty_like(tensor))
    return max_logit[:, 0].tolist(), weights.sum(1).tolist()


def _find_top_p_cutoff(
    row: Array,
    max_logit: float,
    total: float,
    mass_limit: float,
    scale: float,
    mask_threshold: float,
) -> float:
    """Return the smallest logit that top-p keeps in one row, whose weights sum to `total`."""
    min_weight = (1 - mass_limit) * total / len(row) / 2  # Halved, to allow for rounding.
    candidates = row.compress(row >= max(max_logit + math.log2(min_weight) / scale, mask_threshold))
    candidates.sort()
    unmasked = candidates[candidates.searchsorted(mask_threshold, "right") :]
    descending = unmasked[::-1].astype(np.float64)
    cumulative = np.add.accumulate(np.exp2((descending - max_logit) * scale))

    def find_crossing_logit(fraction: float) -> float:
        return descending[min(int(cumulative.searchsorted(fraction * total)), len(descending) - 1)]

    lower, upper = mass_limit - FLOAT32_MASS_TOLERANCE, mass_limit + FLOAT32_MASS_TOLERANCE
    if find_crossing_logit(lower) != find_crossing_logit(upper):
        _, (total,) = _compute_maxima_and_totals(row[None].astype(float), scale, mask_threshold)
    return find_crossing_logit(mass_limit)
