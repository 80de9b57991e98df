"""The backend for a GPU without Triton: PyTorch operations, no host sync, and few bytes moved.

It differs from `reference.py` in three ways. Top-k selects its tokens and sorts only those. A
cumulative sum runs over blocks of tokens and then within one block, never over an entire row. A
greedy draw is one `max`.
"""

import math

import torch
from torch import Tensor

from ..chunking import get_chunk_row_count, iterate_row_slices
from ..numerics import get_min_unmasked_logit
from .reference import sample_index
from .settings import TOP_P_DISABLED, SamplingParams, Setting, is_constant, needs_ranking
from .weights import combine_cutoffs, compute_max_logits, compute_weights

_BLOCK_SIZE = 256
# The number of logits per chunk. A sort needs about 30 bytes for each.
_CHUNK_SIZE = 1 << 25


def sample_tokens(logits: Tensor, params: SamplingParams, random_bits: Tensor) -> Tensor:
    """Return `(rows,)` tokens, with -1 for an invalid row."""
    chunk_row_count = get_chunk_row_count(_CHUNK_SIZE, logits.shape[1])
    if len(logits) > chunk_row_count:
        chunks = [
            sample_tokens(logits[row_slice], params.select_rows(row_slice), random_bits[row_slice])
            for row_slice in iterate_row_slices(len(logits), chunk_row_count)
        ]
        return torch.cat(chunks)

    if is_constant(params.top_k, 1):
        max_logit, tokens = logits.max(1, keepdim=True)
    else:
        max_logit = compute_max_logits(logits)
        rank_cutoff = find_cutoff(logits, params) if needs_ranking(params) else None
        cutoff_logit = combine_cutoffs(max_logit, rank_cutoff, params, logits.dtype)
        if isinstance(params.is_greedy, Tensor):  # Keep only the maxima, and draw the first.
            cutoff_logit = max_logit.where(params.is_greedy, cutoff_logit)
            random_bits = random_bits * ~params.is_greedy
        weights = _compute_block_weights(logits, max_logit, cutoff_logit, params.draw_scale)
        block_index = sample_index(weights.sum(2, dtype=torch.float64), random_bits[:, :1])
        index_in_block = sample_index(_gather_block(weights, block_index), random_bits[:, 1:])
        tokens = block_index * _BLOCK_SIZE + index_in_block
    is_unmasked = max_logit.double() >= get_min_unmasked_logit(logits.dtype)
    return tokens.where(is_unmasked & (max_logit < math.inf) & (params.draw_scale > 0), -1)[:, 0]


def find_cutoff(logits: Tensor, params: SamplingParams) -> Tensor:
    """Compute `reference.find_cutoff` for parameters that need ranking."""
    vocab_size = logits.shape[1]
    uses_topk = not isinstance(params.top_k, Tensor) and params.top_k < vocab_size
    sorted_logits, _ = logits.topk(int(params.top_k)) if uses_topk else logits.sort(descending=True)
    last_index = sorted_logits.shape[1] - 1
    cutoff_logit = sorted_logits[:, -1:]
    if isinstance(params.top_k, Tensor):
        cutoff_logit = sorted_logits.gather(1, params.top_k.clamp(max=vocab_size).long() - 1)
    if is_constant(params.mass_limit, TOP_P_DISABLED):
        return cutoff_logit

    unmasked_cutoff = cutoff_logit.double().clamp(min=get_min_unmasked_logit(logits.dtype))
    max_logit = sorted_logits[:, :1].double()
    weights = _compute_block_weights(sorted_logits, max_logit, unmasked_cutoff, params.filter_scale)
    if uses_topk:  # The last token also carries the weight of its ties that `topk` omitted.
        weights.flatten(1)[:, last_index].mul_((logits >= cutoff_logit).sum(1) - last_index)

    # Find the block in which the cumulative sum crosses the limit, and then the token.
    block_sums = weights.sum(2)
    cumulative = block_sums.cumsum(1)
    limit = params.mass_limit * cumulative[:, -1:]
    block_index = (cumulative[:, :-1] < limit).sum(1, keepdim=True)
    preceding_sum = (cumulative - block_sums).gather(1, block_index)
    token_cumulative = preceding_sum + _gather_block(weights, block_index).cumsum(1)
    crossing_index = block_index * _BLOCK_SIZE + (token_cumulative < limit).sum(1, keepdim=True)
    return sorted_logits.gather(1, crossing_index.clamp(max=last_index)).maximum(cutoff_logit)


def _compute_block_weights(
    logits: Tensor, max_logit: Tensor, cutoff_logit: Tensor, scale: Setting
) -> Tensor:
    """Return `compute_weights` as `(rows, blocks, _BLOCK_SIZE)`, padded with zeros."""
    row_count, vocab_size = logits.shape
    weights = max_logit.new_empty(row_count, -(-vocab_size // _BLOCK_SIZE), _BLOCK_SIZE)
    weights[:, -1].zero_()
    compute_weights(logits, max_logit, cutoff_logit, scale, weights.flatten(1)[:, :vocab_size])
    return weights


def _gather_block(weights: Tensor, block_index: Tensor) -> Tensor:
    return weights.gather(1, block_index[:, :, None].expand(-1, 1, _BLOCK_SIZE))[:, 0]
