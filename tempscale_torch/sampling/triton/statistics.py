"""The device counterparts of `log_probs.py` and `top_tokens.py`, for one row per program."""

import triton
import triton.language as tl

from ...triton_utils import INF
from ..log_probs import RowStatistics
from . import filters
from .filters import SHIFTED_SUMS, Nucleus, Row, compute_weights
from .settings import LOG2_E, TOP_P_DISABLED, RowParams

STATISTIC_COUNT = tl.constexpr(len(RowStatistics._fields))
_NAN_BITS = tl.constexpr(0x7FC00000)  # Triton checks that each global constant equals itself.
_MAX_INDEX, _MIN_KEY = tl.constexpr((1 << 31) - 1), tl.constexpr(-(1 << 63))


@triton.jit
def _sum_weighted(weights: tl.tensor, shifted: tl.tensor) -> tl.tuple:
    """Return the float64 sums of `weights` and of `weights * shifted`, which may be -inf."""
    products = tl.where(weights > 0, weights * shifted, 0.0)
    return tl.sum(weights.to(tl.float64)), tl.sum(products.to(tl.float64))


@triton.jit
def _sum_non_max_tokens(
    row: Row,
    maxima: tl.tensor,
    max_logit: tl.tensor,
    max_token: tl.tensor,
    cutoff_logit: tl.tensor,
    scale: tl.tensor,
    segment: tl.tensor,
    NEEDS_ENTROPY: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Return the sums of w and `w * s` over the kept tokens other than `max_token`.

    The second is valid only with `NEEDS_ENTROPY`. The stored sums are not overwritten.
    """
    scale, max_group = scale.to(tl.float32), max_token // LAYOUT.GROUP_SIZE
    is_other_group = tl.arange(0, LAYOUT.GROUP_COUNT) != max_group
    tokens, logits = filters.load_group(row, max_group, LAYOUT.GROUP_SIZE)
    weights = tl.where(
        tokens == max_token, 0.0, compute_weights(logits, max_logit, cutoff_logit, scale)
    )
    weight_sum, shifted_sum = _sum_weighted(weights, logits - max_logit)
    if cutoff_logit > LAYOUT.MIN_UNMASKED:
        is_listed = is_other_group & (maxima >= cutoff_logit)
        list_length = filters.store_group_list(row, is_listed, LAYOUT)
        for start in range(0, list_length, LAYOUT.TILE_GROUP_COUNT):
            _, _, tile = filters.load_listed_groups(row, start, list_length, LAYOUT)
            tile_weights = compute_weights(tile, max_logit, cutoff_logit, scale)
            weight_sum += tl.sum(tl.sum(tile_weights, 1).to(tl.float64), 0)
            if NEEDS_ENTROPY:
                products = tl.where(tile_weights > 0, tile_weights * (tile - max_logit), 0.0)
                shifted_sum += tl.sum(tl.sum(products, 1).to(tl.float64), 0)
    else:  # A group's stored sums are relative to its own maximum.
        factors = tl.where(is_other_group, tl.exp2((maxima - max_logit) * scale), 0.0)
        group_weights = factors * filters.load_segment(row, segment, 0.0, LAYOUT)
        group_sum, group_shifted_sum = _sum_weighted(group_weights, maxima - max_logit)
        weight_sum += group_sum
        if NEEDS_ENTROPY:
            within_groups = factors * filters.load_segment(row, SHIFTED_SUMS, 0.0, LAYOUT)
            shifted_sum += group_shifted_sum + tl.sum(within_groups.to(tl.float64), 0)
    return weight_sum, shifted_sum


@triton.jit
def compute_row_statistics(
    row: Row,
    maxima: tl.tensor,
    params: RowParams,
    is_valid: tl.tensor,
    draw_segment: tl.tensor,
    filter_segment: tl.tensor,
    NEEDS_ENTROPY: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> RowStatistics:
    """Return a row's statistics. The segments hold the group sums at its two scales."""
    max_logit, scale = tl.max(maxima, 0), params.draw_scale
    cutoff_logit = tl.full((), LAYOUT.MIN_UNMASKED, tl.float32)
    non_max_sum = tl.full((), _NAN_BITS, tl.int32).to(tl.float32, bitcast=True).to(tl.float64)
    mean_shifted, greedy_token = tl.zeros((), tl.float64), tl.full((), -1, tl.int32)
    if is_valid:
        groups = tl.arange(0, LAYOUT.GROUP_COUNT)
        max_group = tl.min(tl.where(maxima == max_logit, groups, _MAX_INDEX), 0)
        tokens, logits = filters.load_group(row, max_group, LAYOUT.GROUP_SIZE)
        max_token = tl.min(tl.where(logits == max_logit, tokens, _MAX_INDEX), 0)
        if params.top_k == 1:
            greedy_token, scale, non_max_sum = max_token, scale * 0, tl.zeros((), tl.float64)
        else:
            cutoff_logit = filters.find_top_k_cutoff(row, maxima, max_logit, params.top_k, LAYOUT)
            if params.mass_limit < TOP_P_DISABLED:
                filter_sum, _ = _sum_non_max_tokens(
                    row,
                    maxima,
                    max_logit,
                    max_token,
                    cutoff_logit,
                    params.filter_scale,
                    filter_segment,
                    False,
                    LAYOUT,
                )
                total = 1 + filter_sum
                nucleus = Nucleus(cutoff_logit, total, params.filter_scale, params.mass_limit)
                cutoff_logit = filters.find_top_p_cutoff(row, maxima, max_logit, nucleus, LAYOUT)
            min_p_cutoff = max_logit - params.min_p_gap_limit
            cutoff_logit = filters.tighten_cutoff(min_p_cutoff, cutoff_logit, LAYOUT)
            non_max_sum, shifted_sum = _sum_non_max_tokens(
                row,
                maxima,
                max_logit,
                max_token,
                cutoff_logit,
                scale,
                draw_segment,
                NEEDS_ENTROPY,
                LAYOUT,
            )
            if NEEDS_ENTROPY:
                mean_shifted = shifted_sum / (1 + non_max_sum)
    return RowStatistics(max_logit, cutoff_logit, scale, non_max_sum, mean_shifted, greedy_token)


@triton.jit
def load_row_statistics(statistics_ptr: tl.tensor, row_index: tl.tensor) -> RowStatistics:
    address = statistics_ptr + row_index.to(tl.int64) * STATISTIC_COUNT
    return RowStatistics(
        tl.load(address).to(tl.float32),
        tl.load(address + 1).to(tl.float32),
        tl.load(address + 2),
        tl.load(address + 3),
        tl.load(address + 4),
        tl.load(address + 5).to(tl.int32),
    )


@triton.jit
def compute_log_total(statistics: RowStatistics) -> tl.tensor:
    """Return `log1p(non_max_sum)`. Both branches have a relative error below 2e-8."""
    non_max_sum = statistics.non_max_sum
    return tl.where(non_max_sum < 1e-8, non_max_sum, tl.log(1 + non_max_sum))


@triton.jit
def is_token_kept(logits: tl.tensor, tokens: tl.tensor, statistics: RowStatistics) -> tl.tensor:
    is_allowed = (tokens == statistics.greedy_token) | (statistics.greedy_token < 0)
    return (logits >= statistics.cutoff_logit) & is_allowed


@triton.jit
def load_log_probs(
    row: Row, tokens: tl.tensor, load_mask: tl.tensor, statistics: RowStatistics
) -> tl.tensor:
    """Return the float64 log-probabilities of `tokens`, which are NaN in an invalid row."""
    logits = tl.load(row.logits_ptr + tokens * row.stride, load_mask, 0.0).to(tl.float32)
    shifted = logits.to(tl.float64) - statistics.max_logit.to(tl.float64)
    is_kept = is_token_kept(logits, tokens, statistics)
    log_weights = tl.where(is_kept, shifted * (statistics.scale / LOG2_E), -INF)
    return log_weights - compute_log_total(statistics)


@triton.jit
def _encode_keys(logits: tl.tensor, indices: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return int64 keys that order by logit, and then by lower index."""
    return (filters.encode_rank(logits, LAYOUT) << 32) | (indices ^ _MAX_INDEX).to(tl.int64)


@triton.jit
def store_top_tokens(
    row: Row,
    maxima: tl.tensor,
    statistics: RowStatistics,
    is_valid: tl.tensor,
    tokens_ptr: tl.tensor,
    log_probs_ptr: tl.tensor,
    top_n: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Store the `top_n` most likely tokens and their log-probabilities, reading one group for each.

    A group's key is that of its best token that has not been stored. So the largest key names the
    group of the next token.
    """
    groups = tl.arange(0, LAYOUT.GROUP_COUNT)
    group_keys = _encode_keys(maxima, groups * LAYOUT.GROUP_SIZE, LAYOUT)
    group_keys = tl.where(groups * LAYOUT.GROUP_SIZE < row.vocab_size, group_keys, _MIN_KEY)
    for slot in range(top_n):
        token = tl.full((), -1, tl.int32)
        if is_valid:
            max_key = tl.max(group_keys, 0)
            group = (max_key.to(tl.int32) ^ _MAX_INDEX) // LAYOUT.GROUP_SIZE
            tokens, logits = filters.load_group(row, group, LAYOUT.GROUP_SIZE)
            keys = _encode_keys(logits, tokens, LAYOUT)
            keys = tl.where((tokens < row.vocab_size) & (keys <= max_key), keys, _MIN_KEY)
            token_key = tl.max(keys, 0)
            token = token_key.to(tl.int32) ^ _MAX_INDEX
            next_key = tl.max(tl.where(keys < token_key, keys, _MIN_KEY), 0)
            group_keys = tl.where(groups == group, next_key, group_keys)
        tl.store(tokens_ptr + slot, token)
        tl.store(log_probs_ptr + slot, load_log_probs(row, token, is_valid, statistics))
