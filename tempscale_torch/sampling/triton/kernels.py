"""The sampling kernels. `filters.py` describes the division of a row into groups.

`reduce_groups_kernel` reads the logits once, with many programs per row. `sample_kernel` or
`log_probs_kernel` then processes each row in one program. There are no atomics, and a row's
arithmetic does not depend on its batch.

Every argument that a setting controls is an unspecialized integer of a fixed type, so that a new
value compiles no kernel. `launch.py` relies on this to cache the compiled kernels.
"""

import triton
import triton.language as tl

from ...triton_utils import INF, get_row_ptr
from .. import rng
from . import filters, statistics
from .filters import (
    DRAW_SUMS,
    FLOAT32_MASS_TOLERANCE,
    MAXIMA,
    SHIFTED_SUMS,
    UNSCALED_SUMS,
    Nucleus,
    Row,
    compute_group_weights,
    compute_weights,
    get_segment_ptr,
)
from .settings import (
    LOG2_E,
    RowParams,
    advance_bits,
    compute_params,
    compute_random_bits,
    compute_scale,
    load_setting,
)

_UNIFORM_SCALE = tl.constexpr(rng.UNIFORM_SCALE)
# The number of requested tokens that a program loads at a time.
_TOKEN_BLOCK_SIZE = tl.constexpr(32)
_SETTING_NAMES = ["temperature", "top_k", "top_p", "min_p", "temperature_last"]
_RANDOM_NAMES = ["seed_ptr", "seed_width", "seed", "offset_ptr", "offset_width", "offset"]
_TOKEN_NAMES = ["tokens_ptr", "token_count", "ignore_index"]
_GRADIENT_NAMES = ["grad_ptr", "grad_row_stride", "grad_token_stride"]
_GRADIENT_NAMES += ["grad_entropy_ptr", "grad_entropy_stride"]


@triton.jit
def _inspect_tokens(
    tokens_ptr: tl.tensor,
    token_count: tl.tensor,
    ignore_index: tl.tensor,
    row_index: tl.tensor,
    vocab_size: tl.tensor,
) -> tl.tuple:
    """Return whether a row's tokens are all ignored, and whether all others are in range."""
    ignored_count, invalid_count = 0, 0
    for start in range(0, token_count, _TOKEN_BLOCK_SIZE):
        slots = start + tl.arange(0, _TOKEN_BLOCK_SIZE)
        load_mask = slots < token_count
        tokens = tl.load(tokens_ptr + row_index.to(tl.int64) * token_count + slots, load_mask, 0)
        is_ignored = load_mask & (tokens == ignore_index)
        ignored_count += tl.sum(is_ignored.to(tl.int32), 0)
        invalid_count += tl.sum(
            (~is_ignored & ((tokens < 0) | (tokens >= vocab_size))).to(tl.int32), 0
        )
    return (ignored_count == token_count) & (token_count > 0), invalid_count == 0


@triton.jit(do_not_specialize=["temperature", "needs_unscaled_sums", *_TOKEN_NAMES])
def reduce_groups_kernel(
    logits_ptr: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    scratch_ptr: tl.tensor,
    temperature: tl.tensor,
    needs_unscaled_sums: tl.int32,
    tokens_ptr: tl.tensor,
    token_count: tl.int32,
    ignore_index: tl.int64,
    NEEDS_ENTROPY: tl.constexpr,
    SETTING_STRIDES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Store each group's maximum logit, and the sums of its weights relative to that maximum."""
    tile_count = tl.cdiv(sizes[len(sizes) - 1], LAYOUT.GROUP_SIZE * LAYOUT.TILE_GROUP_COUNT)
    row_index, tile_index = tl.program_id(0) // tile_count, tl.program_id(0) % tile_count
    row = filters.get_row(logits_ptr, sizes, strides, scratch_ptr, row_index, LAYOUT)
    groups = tile_index * LAYOUT.TILE_GROUP_COUNT + tl.arange(0, LAYOUT.TILE_GROUP_COUNT)
    load_mask = groups >= 0
    if tokens_ptr is not None:
        is_ignored, _ = _inspect_tokens(
            tokens_ptr, token_count, ignore_index, row_index, row.vocab_size
        )
        load_mask = groups < tl.where(is_ignored, 0, LAYOUT.GROUP_COUNT)
    logits = filters.load_groups(row, groups, load_mask, LAYOUT.GROUP_SIZE)
    scale = compute_scale(load_setting(temperature, row_index, SETTING_STRIDES[0])).to(tl.float32)
    maxima = tl.max(logits, 1)
    tl.store(get_segment_ptr(row, MAXIMA) + groups, maxima)
    weights = compute_weights(logits, maxima[:, None], LAYOUT.MIN_UNMASKED, scale)
    tl.store(get_segment_ptr(row, DRAW_SUMS) + groups, tl.sum(weights, 1))
    if NEEDS_ENTROPY:
        products = tl.where(weights > 0, weights * (logits - maxima[:, None]), 0.0)
        tl.store(get_segment_ptr(row, SHIFTED_SUMS) + groups, tl.sum(products, 1))
    if needs_unscaled_sums != 0:  # Reloading from the cache frees registers in the common case.
        logits = filters.load_groups(row, groups, load_mask, LAYOUT.GROUP_SIZE)
        unit_scale = tl.full((), LOG2_E, tl.float32)
        unscaled = compute_weights(logits, maxima[:, None], LAYOUT.MIN_UNMASKED, unit_scale)
        tl.store(get_segment_ptr(row, UNSCALED_SUMS) + groups, tl.sum(unscaled, 1))


@triton.jit
def _is_row_valid(row: Row, LAYOUT: tl.constexpr) -> tl.tensor:
    """Test the row's sum, which is NaN after NaN or +inf, and 0 if all tokens are masked."""
    return tl.sum(filters.load_segment(row, DRAW_SUMS, 0.0, LAYOUT), 0) > 0


@triton.jit
def _sum_in_float64(weights: tl.tensor) -> tl.tensor:
    return tl.sum(weights.to(tl.float64), 0)


@triton.jit
def _sample_index(weights: tl.tensor, random_bits: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Compute `reference.sample_index`."""
    cumulative = tl.where(weights > 0, tl.cumsum(weights.to(tl.float64), 0), 0.0)
    threshold = random_bits.to(tl.float64) * _UNIFORM_SCALE * tl.max(cumulative, 0)
    return tl.min(tl.where(cumulative > threshold, tl.arange(0, SIZE), SIZE - 1), 0)


@triton.jit
def _sample_token(
    row: Row,
    maxima: tl.tensor,
    params: RowParams,
    filter_segment: tl.tensor,
    first_bits: tl.tensor,
    second_bits: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Draw a group by its weight, and then a token in it. `cpu/rejection.py` derives top-p."""
    _, draw_scale, filter_scale, top_k, mass_limit, min_p_gap_limit = params
    max_logit = tl.max(maxima, 0)
    if top_k == 1:  # A greedy row selects its first kept token.
        first_bits, second_bits = first_bits * 0, second_bits * 0
    top_k_cutoff = filters.find_top_k_cutoff(row, maxima, max_logit, top_k, LAYOUT)
    filter_weights = compute_group_weights(
        row, maxima, max_logit, top_k_cutoff, filter_scale, filter_segment, LAYOUT
    )
    total = _sum_in_float64(filter_weights)
    cutoff_logit = filters.tighten_cutoff(max_logit - min_p_gap_limit, top_k_cutoff, LAYOUT)
    is_stale = cutoff_logit > top_k_cutoff  # `filter_weights` includes tokens below the cutoff.

    token = -1
    while token < 0:
        draw_weights = filter_weights
        if is_stale | (filter_segment != DRAW_SUMS):
            draw_weights = compute_group_weights(
                row, maxima, max_logit, cutoff_logit, draw_scale, DRAW_SUMS, LAYOUT
            )
        group = _sample_index(draw_weights, first_bits, LAYOUT.GROUP_COUNT)
        tokens, logits = filters.load_group(row, group, LAYOUT.GROUP_SIZE)
        weights = compute_weights(logits, max_logit, cutoff_logit, draw_scale.to(tl.float32))
        token = group * LAYOUT.GROUP_SIZE + _sample_index(weights, second_bits, LAYOUT.GROUP_SIZE)
        logit = tl.max(tl.where(tokens == token, logits, -INF), 0)

        # The groups that contain a larger logit bound the mass above the token, which accepts
        # most draws without reading another logit.
        cutoff_logit = filters.decode_rank(filters.encode_rank(logit, LAYOUT) + 1, LAYOUT)
        max_mass_above = _sum_in_float64(tl.where(maxima >= cutoff_logit, filter_weights, 0.0))
        if (logit < max_logit) & (max_mass_above >= (mass_limit - FLOAT32_MASS_TOLERANCE) * total):
            filter_weights = compute_group_weights(
                row, maxima, max_logit, cutoff_logit, filter_scale, filter_segment, LAYOUT
            )
            mass_above = _sum_in_float64(filter_weights)
            nucleus = Nucleus(top_k_cutoff, total, filter_scale, mass_limit)
            if filters.reaches_top_p(row, max_logit, cutoff_logit, mass_above, nucleus, LAYOUT):
                token, is_stale = -1, False
                first_bits, second_bits = advance_bits(first_bits), advance_bits(second_bits)
    return token


@triton.jit(do_not_specialize=[*_SETTING_NAMES, *_RANDOM_NAMES, "top_n", "is_raw"])
def sample_kernel(
    logits_ptr: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    scratch_ptr: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    temperature_last: tl.int32,
    seed_ptr: tl.tensor,
    seed_width: tl.int32,
    seed: tl.int64,
    offset_ptr: tl.tensor,
    offset_width: tl.int32,
    offset: tl.int64,
    tokens_ptr: tl.tensor,
    log_probs_ptr: tl.tensor,
    top_tokens_ptr: tl.tensor,
    top_log_probs_ptr: tl.tensor,
    top_n: tl.int32,
    is_raw: tl.int32,
    SETTING_STRIDES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Store each row's token. With `log_probs_ptr`, compute `dispatch.sample_with_log_probs`."""
    row_index = tl.program_id(0)
    row = filters.get_row(logits_ptr, sizes, strides, scratch_ptr, row_index, LAYOUT)
    maxima = filters.load_segment(row, MAXIMA, -INF, LAYOUT)
    settings = (temperature, top_k, top_p, min_p)
    params = compute_params(settings, row_index, temperature_last, False, SETTING_STRIDES)
    filter_segment = tl.where(temperature_last != 0, UNSCALED_SUMS, DRAW_SUMS)
    is_valid = params.is_valid & _is_row_valid(row, LAYOUT)
    if log_probs_ptr is not None:  # This comes first, because the draw overwrites the stored sums.
        row_statistics = statistics.compute_row_statistics(
            row,
            maxima,
            compute_params(settings, row_index, temperature_last, is_raw != 0, SETTING_STRIDES),
            is_valid,
            tl.where(is_raw != 0, UNSCALED_SUMS, DRAW_SUMS),
            filter_segment,
            False,
            LAYOUT,
        )
        top_tokens_ptr += row_index.to(tl.int64) * top_n
        top_log_probs_ptr += row_index.to(tl.int64) * top_n
        statistics.store_top_tokens(
            row, maxima, row_statistics, is_valid, top_tokens_ptr, top_log_probs_ptr, top_n, LAYOUT
        )
    first_bits, second_bits = compute_random_bits(
        seed_ptr, seed_width, seed, offset_ptr, offset_width, offset, row_index
    )
    token = -1
    if is_valid:
        token = _sample_token(row, maxima, params, filter_segment, first_bits, second_bits, LAYOUT)
    tl.store(tokens_ptr + row_index, token)
    if log_probs_ptr is not None:
        log_prob = statistics.load_log_probs(row, token, is_valid, row_statistics)
        tl.store(log_probs_ptr + row_index, log_prob)


@triton.jit(do_not_specialize=[*_SETTING_NAMES, *_TOKEN_NAMES])
def log_probs_kernel(
    logits_ptr: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    scratch_ptr: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    temperature_last: tl.int32,
    tokens_ptr: tl.tensor,
    token_count: tl.int32,
    ignore_index: tl.int64,
    log_probs_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    SETTING_STRIDES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Compute `log_probs.compute_log_probs` for `token_count` tokens per row."""
    row_index = tl.program_id(0)
    row = filters.get_row(logits_ptr, sizes, strides, scratch_ptr, row_index, LAYOUT)
    maxima = filters.load_segment(row, MAXIMA, -INF, LAYOUT)
    settings = (temperature, top_k, top_p, min_p)
    params = compute_params(settings, row_index, temperature_last, False, SETTING_STRIDES)
    is_ignored, are_tokens_valid = _inspect_tokens(
        tokens_ptr, token_count, ignore_index, row_index, row.vocab_size
    )
    # An ignored row was not read, so it appears to be masked, and is invalid here.
    is_valid = params.is_valid & are_tokens_valid & _is_row_valid(row, LAYOUT)
    filter_segment = tl.where(temperature_last != 0, UNSCALED_SUMS, DRAW_SUMS)
    row_statistics = statistics.compute_row_statistics(
        row, maxima, params, is_valid, DRAW_SUMS, filter_segment, entropy_ptr is not None, LAYOUT
    )
    for start in range(0, token_count, _TOKEN_BLOCK_SIZE):
        slots = start + tl.arange(0, _TOKEN_BLOCK_SIZE)
        offsets = row_index.to(tl.int64) * token_count + slots
        tokens = tl.load(tokens_ptr + offsets, slots < token_count, 0)
        load_mask = (slots < tl.where(is_valid, token_count, 0)) & (tokens != ignore_index)
        log_probs = statistics.load_log_probs(row, tokens, load_mask, row_statistics)
        log_probs = tl.where(tokens == ignore_index, 0.0, log_probs)
        tl.store(log_probs_ptr + offsets, log_probs, slots < token_count)
    if entropy_ptr is not None:
        mean_log_weight = row_statistics.mean_shifted_logit * (row_statistics.scale / LOG2_E)
        entropy = statistics.compute_log_total(row_statistics) - mean_log_weight
        tl.store(entropy_ptr + row_index, tl.where(is_ignored, 0.0, entropy))
    address = statistics_ptr + row_index.to(tl.int64) * statistics.STATISTIC_COUNT
    for i in tl.static_range(statistics.STATISTIC_COUNT):
        tl.store(address + i, tl.where(is_ignored, 0.0, row_statistics[i].to(tl.float64)))


@triton.jit
def _locate_block(
    logits_ptr: tl.tensor, sizes: tl.tuple, strides: tl.tuple, BLOCK_SIZE: tl.constexpr
) -> tl.tuple:
    """Return this program's row index, block index, row address and tokens."""
    block_count = tl.cdiv(sizes[len(sizes) - 1], BLOCK_SIZE)
    row_index, block_index = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    tokens = block_index * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    return row_index, block_index, get_row_ptr(logits_ptr, sizes, strides, row_index), tokens


@triton.jit
def exponents_kernel(
    logits_ptr: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    statistics_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute `reference.compute_exponents` from the statistics of `log_probs_kernel`."""
    vocab_size, stride = sizes[len(sizes) - 1], strides[len(sizes)]
    row_index, _, row_ptr, tokens = _locate_block(logits_ptr, sizes, strides, BLOCK_SIZE)
    logits = tl.load(row_ptr + tokens.to(tl.int64) * stride, tokens < vocab_size).to(tl.float32)
    row_statistics = statistics.load_row_statistics(statistics_ptr, row_index)
    exponents = (logits - row_statistics.max_logit) * row_statistics.scale.to(tl.float32)
    exponents = tl.where(statistics.is_token_kept(logits, tokens, row_statistics), exponents, -INF)
    exponents += row_statistics.non_max_sum.to(tl.float32) * 0  # NaN in an invalid row.
    offsets = row_index.to(tl.int64) * vocab_size + tokens
    tl.store(exponents_ptr + offsets, exponents, tokens < vocab_size)


@triton.jit(do_not_specialize=[*_TOKEN_NAMES, *_GRADIENT_NAMES])
def log_probs_backward_kernel(
    logits_ptr: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    statistics_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    token_count: tl.int32,
    ignore_index: tl.int64,
    grad_ptr: tl.tensor,
    grad_row_stride: tl.int64,
    grad_token_stride: tl.int64,
    summed_grad_ptr: tl.tensor,
    grad_entropy_ptr: tl.tensor,
    grad_entropy_stride: tl.int64,
    grad_logits_ptr: tl.tensor,
    grad_temperature_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute `log_probs.compute_log_probs_backward`, with one term of T's gradient per block.

    With several tokens per row, `summed_grad_ptr` holds their `sum_over_duplicates`.
    """
    vocab_size, stride = sizes[len(sizes) - 1], strides[len(sizes)]
    row_index, block_index, row_ptr, tokens = _locate_block(logits_ptr, sizes, strides, BLOCK_SIZE)
    row_index = row_index.to(tl.int64)
    row_statistics = statistics.load_row_statistics(statistics_ptr, row_index)
    max_logit, cutoff_logit = row_statistics.max_logit, row_statistics.cutoff_logit
    scale, non_max_sum = (
        row_statistics.scale.to(tl.float32),
        row_statistics.non_max_sum.to(tl.float32),
    )
    beta, has_gradient, is_invalid = scale / LOG2_E, scale != 0, ~(non_max_sum >= 0)
    load_mask = tokens < tl.where(has_gradient, vocab_size, 0)
    logits = tl.load(row_ptr + tokens.to(tl.int64) * stride, load_mask, -INF).to(tl.float32)

    tokens_ptr, grad_ptr = (
        tokens_ptr + row_index * token_count,
        grad_ptr + row_index * grad_row_stride,
    )
    grad_sums = tl.zeros((_TOKEN_BLOCK_SIZE,), tl.float64)
    token_terms = tl.zeros((_TOKEN_BLOCK_SIZE,), tl.float32)
    nonzero_counts = tl.zeros((_TOKEN_BLOCK_SIZE,), tl.int32)
    counted_slot_count = tl.where(has_gradient, token_count, 0)
    for start in range(0, counted_slot_count, _TOKEN_BLOCK_SIZE):
        slots = start + tl.arange(0, _TOKEN_BLOCK_SIZE)
        targets = tl.load(tokens_ptr + slots, slots < token_count, 0)
        is_counted = (slots < token_count) & (targets != ignore_index)
        is_in_range = is_counted & (targets >= 0) & (targets < vocab_size)
        target_logits = tl.load(row_ptr + targets * stride, is_in_range, 0.0).to(tl.float32)
        is_counted &= ~(target_logits < tl.where(is_invalid, -INF, cutoff_logit))
        grads = tl.load(grad_ptr + slots * grad_token_stride, is_counted, 0.0)
        grad_sums += grads.to(tl.float64)
        token_terms += tl.where(is_counted, grads * (target_logits - max_logit), 0.0)
        nonzero_counts += (grads != 0).to(tl.int32)
    grad_sum, is_active = tl.sum(grad_sums, 0), tl.sum(nonzero_counts, 0) > 0
    grad_entropy, mean_shifted = 0.0, row_statistics.mean_shifted_logit.to(tl.float32)
    if grad_entropy_ptr is not None:
        grad_entropy = tl.load(
            grad_entropy_ptr + row_index * grad_entropy_stride, has_gradient, 0.0
        )
        is_active |= grad_entropy != 0

    # Step 2 with g[j] = 0.
    weights = compute_weights(logits, max_logit, cutoff_logit, scale)
    terms = weights * grad_sum.to(tl.float32)
    if grad_entropy_ptr is not None:
        entropy_terms = weights * (beta * (logits - max_logit - mean_shifted))
        terms += tl.where(weights > 0, grad_entropy * entropy_terms, 0.0)
    factor = beta / (1 + non_max_sum)
    grad_logits = tl.where(is_active, terms * -factor, 0.0)
    if grad_temperature_ptr is not None:
        term = tl.sum(tl.where(grad_logits == 0, 0.0, grad_logits * (logits - max_logit)), 0)
        term += tl.where(block_index == 0, beta * tl.sum(token_terms, 0), 0.0)
        tl.store(grad_temperature_ptr + tl.program_id(0), tl.where(is_active, -beta * term, 0.0))
    if grad_logits_ptr is not None:
        grad_logits_ptr += row_index * vocab_size
        tl.store(grad_logits_ptr + tokens, grad_logits, tokens < vocab_size)
        tl.debug_barrier()  # The entries of the requested tokens are overwritten below.
        for start in range(0, tl.where(is_active & ~is_invalid, token_count, 0), _TOKEN_BLOCK_SIZE):
            slots = start + tl.arange(0, _TOKEN_BLOCK_SIZE)
            targets = tl.load(tokens_ptr + slots, slots < token_count, -1)
            is_in_block = (targets >= 0) & (targets // BLOCK_SIZE == block_index)
            is_in_block &= targets != ignore_index
            target_logits = tl.load(row_ptr + targets * stride, is_in_block, -INF).to(tl.float32)
            target_grads = grad_sum
            if summed_grad_ptr is not None:
                summed_grad_offsets = row_index * token_count + slots
                target_grads = tl.load(summed_grad_ptr + summed_grad_offsets, is_in_block, 0.0)
            target_weights = compute_weights(target_logits, max_logit, cutoff_logit, scale)
            other_terms = target_weights * (grad_sum - target_grads).to(tl.float32)
            deviations = beta * (target_logits - max_logit - mean_shifted)
            other_terms += grad_entropy * (target_weights * deviations)
            entries = target_grads.to(tl.float32) * (non_max_sum + (1 - target_weights))
            entries = (entries - tl.where(target_weights > 0, other_terms, 0.0)) * factor
            tl.store(grad_logits_ptr + targets, entries, target_logits >= cutoff_logit)
