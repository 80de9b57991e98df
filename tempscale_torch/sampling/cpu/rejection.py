"""The CPU backend for long rows: top-p by rejection sampling, with no sort.

Draw a token from the entire row, and accept it if the mass strictly above it is below p. Otherwise
neither it nor any smaller logit is kept: exclude those and draw again. Every iteration draws from a
superset of the kept tokens in the correct proportions, so the result is exact. An iteration
excludes a uniform fraction of the remaining mass, so any row needs about `1 + ln(1 / p)` of them.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..rng import GOLDEN_GAMMA, mix_bits
from ..settings import FLOAT32_MASS_TOLERANCE, TOP_K_DISABLED, TOP_P_DISABLED
from ..weights import compute_unfiltered_weights
from . import sorting
from .sorting import Array, NumpySamplingParams, find_kth_largest, is_any, sample_index

# A draw selects a block of this many tokens by its sum, and then a token within it.
_BLOCK_SIZE = 256


def sample_tokens(
    logits: Array, max_logit: Array, params: NumpySamplingParams, random_bits: Array
) -> Array:
    """Return `(rows,)` tokens for valid rows, whose maxima are `max_logit`."""
    row_count, vocab_size = logits.shape
    buffers = np.empty((3, row_count, -(-vocab_size // _BLOCK_SIZE) * _BLOCK_SIZE), logits.dtype)
    buffers[..., vocab_size:] = 0
    draw_weights, filter_weights, scratch = torch.from_numpy(buffers).unbind()
    active_logits = torch.from_numpy(logits)

    def select_above(pivot: Array, weights: Tensor) -> tuple[Tensor, Array]:
        """Return the weights of the tokens strictly above `pivot`, and their sums by block."""
        out = scratch[: len(pivot)]
        torch.gt(active_logits, torch.from_numpy(pivot), out=out[:, :vocab_size])
        blocks = out.mul_(weights).view(len(pivot), -1, _BLOCK_SIZE)
        return blocks, blocks.sum(2).numpy()

    def fill_weights(scale: Any, out: Tensor) -> Tensor:
        scale = scale if isinstance(scale, float) else torch.from_numpy(scale)
        maxima = torch.from_numpy(max_logit)
        compute_unfiltered_weights(active_logits, maxima, scale, out[:, :vocab_size])
        return out

    # Tokens at or below the pivot are excluded: by a mask, by a filter, or by a rejection.
    pivot = np.full_like(max_logit, params.mask_threshold)
    if is_any(params.top_k != TOP_K_DISABLED):
        kth_logit = find_kth_largest(logits, params.top_k)
        pivot = np.maximum(pivot, _convert_to_pivot(kth_logit, logits.dtype))
    fill_weights(params.draw_scale, draw_weights)
    has_top_p = is_any(params.mass_limit != TOP_P_DISABLED)
    has_two_scales = has_top_p and is_any(params.filter_scale != params.draw_scale)
    filter_weights = (
        fill_weights(params.filter_scale, filter_weights) if has_two_scales else draw_weights
    )

    blocks, block_sums = select_above(pivot, filter_weights)
    total = block_sums.sum(1, np.float64, keepdims=True)
    limit = params.mass_limit * total
    is_stale = has_two_scales
    if is_any(params.min_p_gap_limit != np.inf):
        min_p_cutoff = max_logit.astype(np.float64) - params.min_p_gap_limit
        pivot = np.maximum(pivot, _convert_to_pivot(min_p_cutoff, logits.dtype))
        is_stale = True

    tokens, active_rows = np.empty(row_count, np.int64), np.arange(row_count)
    while True:
        if is_stale:
            blocks, block_sums = select_above(pivot, draw_weights)
        row_indices = np.arange(len(active_rows))
        block_index = sample_index(block_sums, random_bits[:, 0])
        index_in_block = sample_index(blocks.numpy()[row_indices, block_index], random_bits[:, 1])
        tokens[active_rows] = candidates = block_index * _BLOCK_SIZE + index_in_block
        if not has_top_p:
            return tokens

        pivot = active_logits.numpy()[row_indices, candidates][:, None]
        blocks, block_sums = select_above(pivot, filter_weights)
        mass_above = block_sums.sum(1, np.float64, keepdims=True)
        is_rejected = (mass_above >= limit) & (mass_above > 0)
        is_close = (abs(mass_above - limit) < FLOAT32_MASS_TOLERANCE * total) & (mass_above > 0)
        if (close_rows := np.flatnonzero(is_close)).size:
            source_rows = active_rows[close_rows]
            exact_cutoff = sorting.find_cutoff(logits[source_rows], params.select_rows(source_rows))
            is_rejected[close_rows] = pivot[close_rows] < exact_cutoff
        rejected_rows = np.flatnonzero(is_rejected)
        if not rejected_rows.size:
            return tokens
        random_bits = mix_bits(random_bits[rejected_rows] + GOLDEN_GAMMA)
        is_stale = has_two_scales or rejected_rows.size < row_indices.size
        if rejected_rows.size < row_indices.size:
            active_rows, pivot = active_rows[rejected_rows], pivot[rejected_rows]
            limit, total = limit[rejected_rows], total[rejected_rows]
            index = torch.from_numpy(rejected_rows)
            active_logits = active_logits.index_select(0, index)
            draw_weights = draw_weights.index_select(0, index)
            filter_weights = (
                filter_weights.index_select(0, index) if has_two_scales else draw_weights
            )


def _convert_to_pivot(cutoff_logit: Array, dtype: Any) -> Array:
    """Return a pivot such that `logit > pivot` is equivalent to `logit >= cutoff_logit`."""
    rounded = cutoff_logit.astype(dtype)
    pivot = np.where(rounded < cutoff_logit, rounded, np.nextafter(rounded, -np.inf))
    return np.minimum(pivot, rounded - np.finfo(dtype).tiny)  # Denormals may be flushed to 0.
