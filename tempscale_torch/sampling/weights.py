"""The unnormalized probabilities of the kept tokens, in few passes over memory, on any device.

`reference.compute_exponents` is the definition. Here all filters are one cutoff logit per row.
"""

import math

import torch
from torch import Tensor

from ..numerics import LOG2_E, get_compute_dtype, get_min_exponent, get_min_unmasked_logit
from .settings import SamplingParams, Setting, is_constant

# 2 to this power is 0 in every dtype.
_UNDERFLOW_EXPONENT = -1100
# Above this scale (T = 0.5), a language model's logits give denormal weights, which are slow.
_DENORMAL_SCALE = 3


def compute_max_logits(logits: Tensor) -> Tensor:
    """Return the `(rows, 1)` maxima in the compute dtype."""
    return logits.amax(1, keepdim=True).to(get_compute_dtype(logits.dtype))


def combine_cutoffs(
    max_logit: Tensor, rank_cutoff: Tensor | None, params: SamplingParams, dtype: torch.dtype
) -> Tensor:
    """Return the `(rows, 1)` smallest logits that are unmasked and pass every filter.

    Args:
        max_logit: Each row's maximum, in the compute dtype, which the result has too.
        rank_cutoff: The cutoff of top-k and top-p, or None if both are disabled.
        dtype: The dtype of the logits.
    """
    cutoff_logit = torch.full_like(max_logit, get_min_unmasked_logit(dtype))
    if rank_cutoff is not None:
        cutoff_logit = cutoff_logit.maximum(rank_cutoff)
    if not is_constant(params.min_p_gap_limit, math.inf):
        exact = max_logit.double() - params.min_p_gap_limit
        rounded = exact.to(max_logit.dtype)  # Rounding downward would admit one more value.
        rounded_up = rounded.where(rounded >= exact, rounded.nextafter(max_logit))
        cutoff_logit = cutoff_logit.maximum(rounded_up)
    return cutoff_logit


def compute_weights(
    logits: Tensor,
    max_logit: Tensor,
    cutoff_logit: Tensor,
    scale: Setting,
    out: Tensor,
    shifted_out: Tensor | None = None,
) -> Tensor:
    """Write `2^(scale * (logits - max_logit))` to `out`, with 0 for logits below `cutoff_logit`.

    A row that contains NaN or +inf gets a NaN weight. `shifted_out` receives `logits - max_logit`.
    """
    if not logits.is_cpu:
        logits = torch.where(logits < cutoff_logit, -math.inf, logits)
        return compute_unfiltered_weights(logits, max_logit, scale, out, shifted_out)

    # On the CPU, operations on booleans or on mixed dtypes are slow.
    if logits.dtype != max_logit.dtype:
        logits = out.copy_(logits)
    if not ((cutoff_logit - max_logit) * scale > _UNDERFLOW_EXPONENT).any():
        return compute_unfiltered_weights(logits, max_logit, scale, out, shifted_out)
    keep_mask = torch.ge(logits, cutoff_logit, out=torch.empty_like(out))
    return compute_unfiltered_weights(logits, max_logit, scale, out, shifted_out).mul_(keep_mask)


def compute_unfiltered_weights(
    logits: Tensor,
    max_logit: Tensor,
    scale: Setting,
    out: Tensor,
    shifted_out: Tensor | None = None,
) -> Tensor:
    """Compute `compute_weights` with no cutoff."""
    if isinstance(scale, Tensor):
        scale = scale.to(max_logit.dtype)
    shifted = torch.sub(logits, max_logit, out=out if shifted_out is None else shifted_out)
    if not out.is_cpu:
        return torch.mul(shifted, scale / LOG2_E, out=out).exp_()  # See `numerics.exp2_`.
    torch.mul(shifted, scale, out=out)
    if isinstance(scale, Tensor) or scale > _DENORMAL_SCALE:
        torch.threshold_(out, get_min_exponent(out.dtype), -math.inf)
    return out.exp2_()
