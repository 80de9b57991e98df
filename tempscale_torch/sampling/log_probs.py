"""Token log-probabilities, entropy and their gradients in PyTorch, one tile of rows at a time.

Let s be a row's logits minus their maximum, and b its inverse temperature. A kept token has the
weight `w = exp(b * s)`, and any other has 0. With `Z = sum(w)`, `p = w / Z` and `m = sum(p * s)`:

1. A token's log-probability is `b * s - log(Z)`, and the entropy is `log(Z) - b * m`. The
   maximum's weight of 1 is kept out of the sum, so that `log1p` is accurate for a confident token.
2. Let token j have the incoming gradient `g[j]`, let G be the sum of those, and let E be the
   incoming gradient of the entropy. With the kept set constant, the gradient of logit j is
   `b * (g[j] * (1 - p[j]) - p[j] * (G - g[j] + E * b * (s[j] - m)))`.
3. The outputs depend on the logits and T only through `s / T`, so the gradient of T is
   `-b * sum(s * the gradient of the logits)`.

The backward pass therefore needs only the logits and one `RowStatistics` per row.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..chunking import get_chunk_row_count, iterate_row_slices
from ..numerics import (
    LOG2_E,
    MAX_ACCURATE_LOG_PROB,
    MIN_ACCURATE_TERM_SUM,
    get_compute_dtype,
    get_mask_threshold,
)
from . import cuda
from .cpu import dispatch as cpu
from .settings import Settings, compute_params, is_constant, needs_ranking
from .weights import combine_cutoffs, compute_max_logits, compute_weights

# The number of logits per tile: it stays in the CPU's cache, and amortizes a GPU's launches.
_CPU_TILE_SIZE, _GPU_TILE_SIZE = 3 << 19, 1 << 24
# Up to this many logits, the time of `compute_log_probs` is the overhead of its operations.
_MAX_SMALL_SIZE = 1 << 14


class RowStatistics(NamedTuple):
    """The columns of a `(rows, 6)` float64 tensor.

    Attributes:
        max_logit: The maximum logit.
        cutoff_logit: The smallest logit that is kept.
        scale: `b / ln(2)`. It is 0 in a greedy or ignored row, which has no gradient.
        non_max_sum: `Z - 1`. It is NaN in an invalid row, or if a token is out of range.
        mean_shifted_logit: m if the entropy was requested, and otherwise 0.
        greedy_token: The only kept token of a greedy row, and otherwise -1.
    """

    max_logit: Tensor
    cutoff_logit: Tensor
    scale: Tensor
    non_max_sum: Tensor
    mean_shifted_logit: Tensor
    greedy_token: Tensor


def compute_log_probs(
    logits: Tensor, tokens: Tensor, settings: Settings, ignore_index: int, needs_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probabilities of `(rows, K)` tokens, the entropies and the `RowStatistics`.

    The logits are `(..., V)`. The entropies are `(rows,)`, or empty without `needs_entropy`.
    """
    params, compute_dtype = compute_params(settings), get_compute_dtype(logits.dtype)
    statistics = logits.new_zeros(len(tokens), len(RowStatistics._fields), dtype=torch.float64)
    max_logit, cutoff_logit, scale, non_max_sum, mean_shifted, greedy_token = statistics.split(1, 1)
    may_be_greedy = not is_constant(params.is_greedy, False)
    is_ignored = tokens == ignore_index
    is_row_ignored = is_ignored.all(1, keepdim=True) & (tokens.shape[1] > 0)
    can_skip_tiles = logits.is_cpu and bool(is_row_ignored.any())
    for row_slice, tile, weights, shifted in _iterate_tiles(logits.detach(), needs_entropy):
        if can_skip_tiles and is_row_ignored[row_slice].all():
            continue
        tile_params, rank_cutoff = params.select_rows(row_slice), None
        if needs_ranking(params):
            rank_cutoff = (cpu if logits.is_cpu else cuda).find_cutoff(tile, tile_params)
        if logits.is_cpu and tile.dtype != compute_dtype:  # One conversion for all passes below.
            tile = weights.copy_(tile)
        max_logit[row_slice] = tile_max = compute_max_logits(tile)
        tile_cutoff = combine_cutoffs(tile_max, rank_cutoff, tile_params, logits.dtype)
        cutoff_logit[row_slice] = tile_cutoff
        if may_be_greedy:
            greedy_token[row_slice] = tile.argmax(1, keepdim=True)
        compute_weights(tile, tile_max, tile_cutoff, tile_params.draw_scale, weights, shifted)
        non_max_sum[row_slice] = _sum_non_max_weights(weights)
        if shifted is not None:  # A masked token's product is 0 * -inf.
            mean_shifted[row_slice] = shifted.mul_(weights).nansum(1, keepdim=True)

    safe_tokens, token_logits = _gather_token_logits(logits.detach(), tokens)
    are_tokens_valid = ((tokens == safe_tokens) | is_ignored).all(1, keepdim=True)
    is_valid = (non_max_sum >= 0) & (params.draw_scale > 0) & are_tokens_valid
    is_kept, is_deterministic = token_logits >= cutoff_logit, is_row_ignored
    if may_be_greedy:
        is_greedy = is_valid & params.is_greedy
        greedy_token.masked_fill_(~is_greedy, -1)
        is_kept, is_deterministic = is_kept & ~is_greedy, is_deterministic | is_greedy
    else:
        greedy_token.fill_(-1)
    scale.add_(params.draw_scale)
    mean_shifted.div_(1 + non_max_sum)
    non_max_sum.masked_fill_(~is_valid, math.nan)
    statistics[:, 2:5].masked_fill_(is_deterministic, 0)

    beta, log_total = scale / LOG2_E, non_max_sum.log1p()
    log_probs = ((token_logits - max_logit) * beta).where(is_kept, -math.inf) - log_total
    log_probs.masked_fill_(is_ignored | (is_deterministic & (tokens == greedy_token)), 0)
    entropy = (log_total - beta * mean_shifted)[:, 0] if needs_entropy else beta.new_empty(0)
    return log_probs.to(compute_dtype), entropy.to(compute_dtype), statistics


def compute_small_log_probs(logits: Tensor, tokens: Tensor, settings: Settings) -> Tensor | None:
    """Return the log-probabilities from a float64 `log_softmax`, or None if that is not equivalent.

    It is equivalent for small CPU logits with no filter, mask, ignored token or invalid value.
    """
    if logits.dtype == torch.float64 or not 0 < logits.numel() <= _MAX_SMALL_SIZE:
        return None
    params = compute_params(settings)
    has_filter = needs_ranking(params) or not is_constant(params.min_p_gap_limit, math.inf)
    if has_filter or not is_constant(params.is_greedy, False) or not tokens.numel():
        return None
    if not logits.min().item() > get_mask_threshold(logits.dtype):
        return None
    rows = logits if logits.ndim == 2 else logits.flatten(0, -2)
    if settings.temperature != 1:
        rows = rows.double().mul_(params.draw_scale / LOG2_E)
    try:
        log_probs = rows.log_softmax(1, torch.float64).gather(1, tokens)
    except RuntimeError:  # A token is out of range.
        return None
    return log_probs.float() if log_probs.max().item() < MAX_ACCURATE_LOG_PROB else None


def _sum_non_max_weights(weights: Tensor) -> Tensor:
    """Return each row's sum minus 1. In a confident row, `frac` removes the only weight of 1."""
    total = weights.sum(1, keepdim=True)
    is_confident, non_max_sum = (total >= 1) & (total < MIN_ACCURATE_TERM_SUM), total - 1
    if not weights.is_cpu:
        return weights.frac().sum(1, keepdim=True).where(is_confident, non_max_sum)
    row_indices = is_confident.nonzero()[:, 0]
    exact_sums = weights.index_select(0, row_indices).frac_().sum(1, keepdim=True)
    return non_max_sum.index_copy_(0, row_indices, exact_sums)


def _gather_token_logits(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(rows, K)` tokens clamped to the vocabulary, and their logits in float64."""
    safe_tokens = tokens.clamp(0, logits.shape[-1] - 1)
    token_logits = logits.gather(-1, safe_tokens.view(*logits.shape[:-1], tokens.shape[1]))
    return safe_tokens, token_logits.view_as(tokens).double()


def compute_log_probs_backward(
    logits: Tensor,
    tokens: Tensor,
    statistics: Tensor,
    grad_log_probs: Tensor,
    grad_entropy: Tensor | None,
    ignore_index: int,
    needs_logits_grad: bool,
    needs_temperature_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the logits and the `(rows, 1)` gradient of T, each empty if unneeded.

    A row whose incoming gradients are all 0 gets zeros, even if it is invalid.
    """
    compute_dtype, vocab_size = get_compute_dtype(logits.dtype), logits.shape[-1]
    max_logit, cutoff_logit, scale, non_max_sum, mean_shifted, _ = statistics.split(1, 1)
    beta, total = scale / LOG2_E, 1 + non_max_sum
    safe_tokens, token_logits = _gather_token_logits(logits, tokens)
    # A filtered token passes no gradient, even if a loss turned its -inf into NaN.
    is_filtered = (token_logits < cutoff_logit) & ~total.isnan()
    token_grads = grad_log_probs.double().masked_fill(is_filtered | (tokens == ignore_index), 0)
    grad_sum = token_grads.sum(1, keepdim=True)
    entropy_grad = torch.zeros_like(beta) if grad_entropy is None else grad_entropy[:, None]
    is_inactive = (beta == 0) | ((token_grads == 0).all(1, keepdim=True) & (entropy_grad == 0))

    # With g[j] = 0, step 2 is `w * weight_factor + w * s * product_factor`.
    weight_factor = -beta * (grad_sum - entropy_grad * beta * mean_shifted) / total
    product_factor = -beta * beta * entropy_grad / total
    limit = torch.finfo(compute_dtype).max  # At a tiny T, inf * 0 would be NaN.
    factors = torch.cat([weight_factor, product_factor], 1).clamp(-limit, limit)
    row_values = torch.cat([statistics[:, :3], factors], 1).to(compute_dtype)
    grad_logits = _allocate_gradient(logits) if needs_logits_grad else logits.new_empty(0)
    flat_grad_logits = grad_logits.view(-1, vocab_size)
    moments = statistics.new_empty(len(tokens), 2)
    needs_products = grad_entropy is not None or needs_temperature_grad
    for row_slice, tile, weights, shifted in _iterate_tiles(logits, needs_products):
        *weight_arguments, tile_weight_factor, tile_product_factor = row_values[row_slice].split(
            1, 1
        )
        tile_max, tile_cutoff, tile_scale = weight_arguments
        compute_weights(tile, tile_max, tile_cutoff, tile_scale, weights, shifted)
        if shifted is not None:
            shifted.clamp_(min=-limit)
            if needs_temperature_grad:
                products = shifted * weights
                moments[row_slice] = torch.stack([products.sum(1), (products * shifted).sum(1)], 1)
        if not needs_logits_grad:
            continue
        tile_grad = flat_grad_logits[row_slice]
        # On the CPU, an operation that also converts the dtype is slower than two operations.
        out = weights if logits.is_cpu and logits.dtype != compute_dtype else tile_grad
        if shifted is None:
            torch.mul(weights, tile_weight_factor, out=out)
        else:
            shifted.mul_(weights)
            torch.addcmul(weights.mul_(tile_weight_factor), shifted, tile_product_factor, out=out)
        if out is not tile_grad:
            tile_grad.copy_(out)
        if not logits.is_cpu or is_inactive[row_slice].any():
            tile_grad.masked_fill_(is_inactive[row_slice], 0)

    token_shifted = (token_logits - max_logit).masked_fill(is_filtered, 0)
    grad_temperature = statistics.new_empty(0)
    if needs_temperature_grad:
        token_term = beta * (token_grads * token_shifted).sum(1, keepdim=True)
        grad_temperature = -beta * (token_term + (moments * factors).sum(1, keepdim=True))
        grad_temperature.masked_fill_(is_inactive, 0)
    if needs_logits_grad:  # The tokens' own entries, whose terms nearly cancel, use float64.
        token_grads = sum_over_duplicates(safe_tokens, token_grads)
        token_weights = (beta * token_shifted).exp().masked_fill(is_filtered, 0)
        other_terms = grad_sum - token_grads + entropy_grad * beta * (token_shifted - mean_shifted)
        entries = token_grads * (non_max_sum + (1 - token_weights)) - token_weights * other_terms
        entries = (beta * entries / total).masked_fill(is_inactive, 0)
        # On the CPU, `scatter_` would copy an entire half-precision tensor to float32.
        row_indices = torch.arange(len(tokens), device=tokens.device)[:, None]
        flat_grad_logits[row_indices, safe_tokens] = entries.to(logits.dtype)
    return grad_logits, grad_temperature


def sum_over_duplicates(tokens: Tensor, values: Tensor) -> Tensor:
    """Return, for each of the `(rows, K)` tokens, the sum of `values` over all its occurrences."""
    if tokens.shape[1] <= 1:
        return values
    sorted_tokens, order = tokens.sort()
    cumulative = torch.nn.functional.pad(values.gather(1, order).cumsum(1), (1, 0))
    start, end = (torch.searchsorted(sorted_tokens, tokens, right=right) for right in (False, True))
    return cumulative.gather(1, end) - cumulative.gather(1, start)


def _iterate_tiles(
    logits: Tensor, needs_second_buffer: bool
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | None]]:
    """Yield each tile's slice of all rows, its logits, and one or two buffers of its shape."""
    vocab_size = logits.shape[-1]
    tile_size = _CPU_TILE_SIZE if logits.is_cpu else _GPU_TILE_SIZE
    tile_size //= 3 if needs_second_buffer else 1  # Both buffers have to stay in the cache.
    tile_row_count = get_chunk_row_count(tile_size, vocab_size)
    buffer_shape = min(tile_row_count, logits.numel() // vocab_size), vocab_size
    compute_dtype = get_compute_dtype(logits.dtype)
    buffers = logits.new_empty(1 + needs_second_buffer, *buffer_shape, dtype=compute_dtype)
    start = 0
    for matrix in _iterate_matrices(logits, tile_row_count):
        for row_slice in iterate_row_slices(len(matrix), tile_row_count):
            tile = matrix[row_slice]
            second_buffer = buffers[1, : len(tile)] if needs_second_buffer else None
            yield slice(start, start + len(tile)), tile, buffers[0, : len(tile)], second_buffer
            start += len(tile)


def _iterate_matrices(logits: Tensor, max_copied_row_count: int) -> Iterator[Tensor]:
    """Yield `(..., V)` logits as consecutive matrices, which are views or small copies."""
    rows_per_item = math.prod(logits.shape[1:-1])
    if logits.ndim == 2 or logits.is_contiguous():
        yield logits.flatten(0, -2)
    elif rows_per_item > max_copied_row_count:
        for item in logits.unbind():
            yield from _iterate_matrices(item, max_copied_row_count)
    else:
        for items in logits.split(max_copied_row_count // rows_per_item):
            yield items.flatten(0, -2)


def _allocate_gradient(logits: Tensor) -> Tensor:
    """Return an uninitialized contiguous tensor with the shape and dtype of `logits`."""
    if not logits.is_cpu or not logits.numel():
        return logits.new_empty(logits.shape)
    # Page faults can take most of a backward pass. NumPy requests huge pages from Linux, which
    # makes the first write seven times as fast.
    memory = torch.from_numpy(np.empty(logits.nbytes, np.uint8))
    return logits.new_empty(0).set_(memory.untyped_storage()).view(logits.shape)
