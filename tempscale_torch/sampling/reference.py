"""The definition of sampling, in PyTorch: any device, no host sync, one sort.

Every filter keeps the tokens at or above some logit, so together they are one cutoff per row.
"""

import math

import torch
from torch import Tensor

from ..numerics import cast_to_compute_dtype, exp2_, get_mask_threshold
from .rng import UNIFORM_SCALE
from .settings import TOP_P_DISABLED, SamplingParams, is_constant, needs_ranking


def find_cutoff(logits: Tensor, params: SamplingParams) -> Tensor:
    """Return the `(rows, 1)` smallest logits that top-k and top-p keep."""
    row_count, vocab_size = logits.shape
    if not needs_ranking(params):
        return logits.new_full((row_count, 1), -math.inf)
    sorted_logits = logits.sort(descending=True).values
    if isinstance(params.top_k, Tensor):
        cutoff_logit = sorted_logits.gather(1, params.top_k.clamp(max=vocab_size).long() - 1)
    else:
        cutoff_logit = sorted_logits[:, int(min(params.top_k, vocab_size)) - 1, None]
    if is_constant(params.mass_limit, TOP_P_DISABLED):
        return cutoff_logit
    weights = exp2_((sorted_logits.double() - sorted_logits[:, :1]) * params.filter_scale)
    is_unmasked = sorted_logits > get_mask_threshold(logits.dtype)
    cumulative = weights.where((sorted_logits >= cutoff_logit) & is_unmasked, 0).cumsum(1)
    # The token that crosses the limit is kept, and so are all tokens that tie with it.
    crossing_index = (cumulative < params.mass_limit * cumulative[:, -1:]).sum(1, keepdim=True)
    return cutoff_logit.maximum(sorted_logits.gather(1, crossing_index.clamp(max=vocab_size - 1)))


def compute_exponents(logits: Tensor, params: SamplingParams, cutoff_logit: Tensor) -> Tensor:
    """Return the tokens' base-2 log-weights: -inf if filtered, and NaN in an invalid row."""
    upcast_logits, mask_threshold = cast_to_compute_dtype(logits), get_mask_threshold(logits.dtype)
    max_logit = upcast_logits.detach().amax(1, keepdim=True)
    keep_mask = (logits >= cutoff_logit) & (logits > mask_threshold)
    if not is_constant(params.min_p_gap_limit, math.inf):
        keep_mask = keep_mask & (upcast_logits >= max_logit.double() - params.min_p_gap_limit)
    if not is_constant(params.is_greedy, False):
        tokens = torch.arange(logits.shape[1], device=logits.device)
        is_allowed = tokens == upcast_logits.argmax(1, keepdim=True)
        if isinstance(params.is_greedy, Tensor):
            is_allowed = is_allowed | ~params.is_greedy
        keep_mask = keep_mask & is_allowed
    scale, is_valid = params.draw_scale, (max_logit > mask_threshold) & (max_logit < math.inf)
    if isinstance(scale, Tensor):
        scale, is_valid = scale.to(upcast_logits.dtype), is_valid & (scale > 0)
    exponents = ((upcast_logits - max_logit) * scale).where(keep_mask, -math.inf)
    return exponents + torch.where(is_valid, 0, math.nan)


def sample_tokens(logits: Tensor, params: SamplingParams, random_bits: Tensor) -> Tensor:
    """Return `(rows,)` tokens, with -1 for an invalid row."""
    weights = exp2_(compute_exponents(logits, params, find_cutoff(logits, params)))
    tokens = sample_index(weights, random_bits[:, :1])[:, 0]
    return tokens.where(weights.amax(1) > 0, -1)


def sample_index(weights: Tensor, random_bits: Tensor) -> Tensor:
    """Draw `(rows, 1)` indices in proportion to `weights`, and never an index of weight 0."""
    # A parallel scan may round upward across a weight of 0, so those entries are zeroed after it.
    cumulative = weights.cumsum(1, dtype=torch.float64).where(weights > 0, 0)
    threshold = random_bits.double() * UNIFORM_SCALE * cumulative.amax(1, keepdim=True)
    return (cumulative > threshold).to(torch.uint8).argmax(1, keepdim=True)
