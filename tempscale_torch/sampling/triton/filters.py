"""The sampling filters, as device functions for the kernels in `kernels.py`.

One program processes one row, which is divided into groups of consecutive tokens. The program
holds each group's maximum logit. To process the tokens at or above a cutoff, it lists the groups
whose maximum is at or above that cutoff and reads only those, which for a language model are a
small fraction of the row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...triton_utils import INF, get_row_ptr
from .. import settings
from .settings import TOP_K_DISABLED

# A row's scratch memory has these segments, each with one float32 per group: the maxima, the sums
# of the weights at the row's temperature and at T = 1, the sums for the entropy, and a group list.
MAXIMA, DRAW_SUMS, UNSCALED_SUMS, SHIFTED_SUMS, _GROUP_LIST, SCRATCH_SEGMENT_COUNT = map(
    tl.constexpr, range(6)
)
# A segment's size is a multiple of this, and so of the first kernel's `TILE_GROUP_COUNT`.
SEGMENT_ALIGNMENT = tl.constexpr(16)
FLOAT32_MASS_TOLERANCE = tl.constexpr(settings.FLOAT32_MASS_TOLERANCE)


class Layout(NamedTuple):
    """The compile-time division of a row into groups.

    Attributes:
        GROUP_COUNT: The number of groups, rounded up to a power of two.
        GROUP_SIZE: The number of tokens per group.
        TILE_GROUP_COUNT: The number of groups that a program loads at a time.
        UNUSED_BIT_COUNT: The low bits of a float32 that are 0 for the dtype of the logits.
        MIN_UNMASKED: The smallest logit that is not a mask value.
        IS_VECTORIZED: Whether the vocabulary size lets aligned rows use vector loads.
    """

    GROUP_COUNT: int
    GROUP_SIZE: int
    TILE_GROUP_COUNT: int
    UNUSED_BIT_COUNT: int
    MIN_UNMASKED: float
    IS_VECTORIZED: bool


class Row(NamedTuple):
    """The logits and the scratch memory of one row."""

    logits_ptr: tl.tensor
    stride: tl.tensor
    vocab_size: tl.tensor
    scratch_ptr: tl.tensor
    segment_size: tl.tensor


class Nucleus(NamedTuple):
    """The input of top-p: the tokens at or above `cutoff_logit`, whose weights sum to `total`."""

    cutoff_logit: tl.tensor
    total: tl.tensor
    scale: tl.tensor
    mass_limit: tl.tensor


@triton.jit
def get_row(
    logits_ptr: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    scratch_ptr: tl.tensor,
    row_index: tl.tensor,
    LAYOUT: tl.constexpr,
) -> Row:
    vocab_size = tl.cast(sizes[len(sizes) - 1], tl.int32)
    segment_size = tl.cdiv(vocab_size, LAYOUT.GROUP_SIZE * SEGMENT_ALIGNMENT) * SEGMENT_ALIGNMENT
    row_ptr = get_row_ptr(logits_ptr, sizes, strides, row_index)
    if not LAYOUT.IS_VECTORIZED:
        # The order of a sum depends on the pointer's known alignment, which here would vary with
        # the batch's shape. Adding 0 creates a value that can carry a fixed alignment hint.
        row_ptr = tl.multiple_of(row_ptr + (row_index >> 31), 1)
    return Row(
        row_ptr,
        tl.cast(strides[len(sizes)], tl.int64),
        vocab_size,
        scratch_ptr + row_index.to(tl.int64) * (segment_size * SCRATCH_SEGMENT_COUNT),
        segment_size,
    )


@triton.jit
def load_group(row: Row, group: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tuple:
    """Return one group's tokens and float32 logits, with -inf past the end of the row."""
    tokens = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
    logits = tl.load(row.logits_ptr + tokens * row.stride, tokens < row.vocab_size, -INF)
    return tokens, logits.to(tl.float32)


@triton.jit
def load_groups(
    row: Row, groups: tl.tensor, load_mask: tl.tensor, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Return `(groups, GROUP_SIZE)` float32 logits, with -inf outside the row or `load_mask`."""
    tokens = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    token_mask = load_mask[:, None] & (tokens < row.vocab_size)
    logits = tl.load(row.logits_ptr + tokens.to(tl.int64) * row.stride, token_mask, -INF)
    return logits.to(tl.float32)


@triton.jit
def compute_weights(
    logits: tl.tensor, max_logit: tl.tensor, cutoff_logit: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Return `weights.compute_weights` in the dtype of `scale`."""
    is_filtered = logits < cutoff_logit
    exponents = (logits.to(scale.dtype) - max_logit.to(scale.dtype)) * scale
    return tl.where(is_filtered, 0.0, tl.exp2(exponents))


@triton.jit
def get_segment_ptr(row: Row, segment: tl.tensor) -> tl.tensor:
    return row.scratch_ptr + row.segment_size * segment


@triton.jit
def load_segment(
    row: Row, segment: tl.tensor, PADDING: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Return a scratch segment's value for each group, and `PADDING` past the end of the row."""
    groups = tl.arange(0, LAYOUT.GROUP_COUNT)
    addresses = get_segment_ptr(row, segment) + groups
    return tl.load(addresses, groups * LAYOUT.GROUP_SIZE < row.vocab_size, PADDING)


@triton.jit
def encode_rank(logit: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return the signed rank of `logit` among the values of its dtype. Both zeros have rank 0."""
    rank = (tl.abs(logit).to(tl.int32, bitcast=True) >> LAYOUT.UNUSED_BIT_COUNT).to(tl.int64)
    return tl.where(logit < 0, -rank, rank)


@triton.jit
def decode_rank(rank: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Invert `encode_rank`."""
    magnitude = (tl.abs(rank).to(tl.int32) << LAYOUT.UNUSED_BIT_COUNT).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def tighten_cutoff(bound: tl.tensor, cutoff_logit: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return the smallest logit at or above both the float64 `bound` and `cutoff_logit`."""
    rank = encode_rank(bound.to(tl.float32), LAYOUT)
    rounded_up = decode_rank(rank + (decode_rank(rank, LAYOUT) < bound).to(tl.int64), LAYOUT)
    return tl.where(bound > cutoff_logit, rounded_up, cutoff_logit)


@triton.jit
def store_group_list(row: Row, is_selected: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Store the indices of the selected groups in scratch memory, and return their count."""
    running_count = tl.cumsum(is_selected.to(tl.int32), 0)
    tl.debug_barrier()  # All threads have finished reading the previous list.
    groups = tl.arange(0, LAYOUT.GROUP_COUNT).to(tl.float32)
    tl.store(get_segment_ptr(row, _GROUP_LIST) + running_count - 1, groups, is_selected)
    tl.debug_barrier()  # The new list is visible to all threads.
    return tl.max(running_count, 0)


@triton.jit
def load_listed_groups(
    row: Row, start: tl.tensor, list_length: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Return one tile of the group list from `start`: group indices, a validity mask and logits."""
    slots = start + tl.arange(0, LAYOUT.TILE_GROUP_COUNT)
    load_mask = slots < list_length
    groups = tl.load(get_segment_ptr(row, _GROUP_LIST) + slots, load_mask, 0.0).to(tl.int32)
    return groups, load_mask, load_groups(row, groups, load_mask, LAYOUT.GROUP_SIZE)


@triton.jit
def _sum_listed_groups(
    row: Row,
    list_length: tl.tensor,
    max_logit: tl.tensor,
    cutoff_logit: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Return the count and the weight of the listed groups' tokens at or above `cutoff_logit`."""
    TILE_GROUP_COUNT: tl.constexpr = LAYOUT.TILE_GROUP_COUNT
    counts = tl.zeros((TILE_GROUP_COUNT,), tl.int32)
    weights = tl.zeros((TILE_GROUP_COUNT,), tl.float64)
    for start in range(0, list_length, TILE_GROUP_COUNT):
        _, _, logits = load_listed_groups(row, start, list_length, LAYOUT)
        counts += tl.sum((logits >= cutoff_logit).to(tl.int32), 1)
        weights += tl.sum(compute_weights(logits, max_logit, cutoff_logit, scale), 1).to(tl.float64)
    return tl.sum(counts, 0), tl.sum(weights, 0)


@triton.jit
def compute_group_weights(
    row: Row,
    maxima: tl.tensor,
    max_logit: tl.tensor,
    cutoff_logit: tl.tensor,
    scale: tl.tensor,
    segment: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Return each group's weight at or above `cutoff_logit`. A cutoff overwrites `segment`."""
    scale = scale.to(tl.float32)
    if cutoff_logit > LAYOUT.MIN_UNMASKED:
        list_length = store_group_list(row, maxima >= cutoff_logit, LAYOUT)
        for start in range(0, list_length, LAYOUT.TILE_GROUP_COUNT):
            groups, load_mask, logits = load_listed_groups(row, start, list_length, LAYOUT)
            tile_sums = tl.sum(compute_weights(logits, max_logit, cutoff_logit, scale), 1)
            tl.store(get_segment_ptr(row, segment) + groups, tile_sums, load_mask)
        tl.debug_barrier()
        weights = tl.where(maxima >= cutoff_logit, load_segment(row, segment, 0.0, LAYOUT), 0.0)
    else:
        sums = load_segment(row, segment, 0.0, LAYOUT)  # Relative to each group's maximum.
        weights = sums * tl.exp2((maxima - max_logit) * scale)
    return weights


@triton.jit
def find_top_k_cutoff(
    row: Row,
    maxima: tl.tensor,
    max_logit: tl.tensor,
    top_k: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Return a cutoff that selects exactly the unmasked tokens that top-k keeps.

    1. Bisect for a logit that k group maxima are at or above. At least k tokens are at or above
       it, and all of them are in those groups.
    2. Bisect between that logit and `max_logit`, counting only the tokens of those groups.

    Each search ends when exactly k values are at or above `low`, or no value lies between its ends.
    """
    cutoff_logit = tl.full((), LAYOUT.MIN_UNMASKED, tl.float32)
    if top_k == 1:
        cutoff_logit = max_logit
    elif top_k < TOP_K_DISABLED:
        k = tl.minimum(top_k, 2.0**30).to(tl.int32)
        low, high = encode_rank(cutoff_logit, LAYOUT) - 1, encode_rank(max_logit, LAYOUT) + 1
        low_count = k + 1
        while (high - low > 1) & (low_count > k):
            middle = (low + high) >> 1
            count = tl.sum((maxima >= decode_rank(middle, LAYOUT)).to(tl.int32), 0)
            low, high = tl.where(count >= k, middle, low), tl.where(count >= k, high, middle)
            low_count = tl.where(count >= k, count, low_count)

        is_candidate = maxima >= tl.maximum(decode_rank(low, LAYOUT), cutoff_logit)
        list_length = store_group_list(row, is_candidate, LAYOUT)
        high, low_count = encode_rank(max_logit, LAYOUT) + 1, k + 1
        while (high - low > 1) & (low_count > k):
            middle = (low + high) >> 1
            bound = decode_rank(middle, LAYOUT)
            count, _ = _sum_listed_groups(row, list_length, max_logit, bound, max_logit, LAYOUT)
            low, high = tl.where(count >= k, middle, low), tl.where(count >= k, high, middle)
            low_count = tl.where(count >= k, count, low_count)
        cutoff_logit = tl.maximum(decode_rank(low, LAYOUT), cutoff_logit)
    return cutoff_logit


@triton.jit
def reaches_top_p(
    row: Row,
    max_logit: tl.tensor,
    cutoff_logit: tl.tensor,
    weight: tl.tensor,
    nucleus: Nucleus,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Return whether `weight`, of the tokens at or above `cutoff_logit`, reaches top-p's limit."""
    total = nucleus.total
    if tl.abs(weight - nucleus.mass_limit * total) < total * FLOAT32_MASS_TOLERANCE:
        # This is rare, so it sums the entire row again in float64.
        TILE_GROUP_COUNT: tl.constexpr = (LAYOUT.TILE_GROUP_COUNT + 7) // 8
        total, weight = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        for start in range(0, tl.cdiv(row.vocab_size, LAYOUT.GROUP_SIZE), TILE_GROUP_COUNT):
            groups = start + tl.arange(0, TILE_GROUP_COUNT)
            logits = load_groups(row, groups, groups >= 0, LAYOUT.GROUP_SIZE)
            weights = compute_weights(logits, max_logit, nucleus.cutoff_logit, nucleus.scale)
            total += tl.sum(weights)
            weight += tl.sum(tl.where(logits >= cutoff_logit, weights, 0.0))
    return weight >= nucleus.mass_limit * total


@triton.jit
def find_top_p_cutoff(
    row: Row, maxima: tl.tensor, max_logit: tl.tensor, nucleus: Nucleus, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Return a cutoff that selects exactly the tokens that top-p keeps.

    The bisection starts from the lower bound that `cpu/cutoff.py` derives. It ends when one token,
    or no value, lies between its ends.
    """
    input_cutoff, total, scale, mass_limit = nucleus
    bound = max_logit + tl.log2((1 - mass_limit) * total / row.vocab_size / 2) / scale
    low = encode_rank(tighten_cutoff(bound, input_cutoff, LAYOUT), LAYOUT) - 1
    high = encode_rank(max_logit, LAYOUT) + 1
    low_count, high_count = row.vocab_size + 2, 0
    while (high - low > 1) & (low_count - high_count > 1):
        middle = (low + high) >> 1
        cutoff_logit = tl.maximum(decode_rank(middle, LAYOUT), input_cutoff)
        list_length = store_group_list(row, maxima >= cutoff_logit, LAYOUT)
        count, weight = _sum_listed_groups(
            row, list_length, max_logit, cutoff_logit, scale.to(tl.float32), LAYOUT
        )
        if reaches_top_p(row, max_logit, cutoff_logit, weight, nucleus, LAYOUT):
            low, low_count = middle, count
        else:
            high, high_count = middle, count
    return tl.maximum(decode_rank(low, LAYOUT), input_cutoff)
