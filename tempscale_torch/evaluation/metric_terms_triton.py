"""`compute_chunk_terms` as one Triton kernel, for class indices and sigmoid targets.

A program reads its rows twice: once for their maxima, and once for the softmax terms. The sums over
classes are float32, and the per-row results float64. There are no atomics.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..data import logit_evidence
from ..data.moments import get_exponent_scale
from ..data.row_chunk import RowChunk
from ..devices import create_tensor_like
from ..numerics import get_min_unmasked_logit
from ..triton_utils import INF, get_row_ptr, get_view_arguments, launch_kernel

# Each thread has registers for 8 logits, and for the float64 results of one row.
_WARP_COUNT = 8
_MAX_BLOCK_ROWS = 32 * _WARP_COUNT
_TILE_SIZE = 8 * _MAX_BLOCK_ROWS
# Up to this class count a row gets one thread, since all threads of a row repeat its float64 work.
_MAX_SERIAL_CLASS_COUNT = 32

# Triton's cache key includes a global constant only if it is a `constexpr`.
_CONCLUSIVE_SCORE = tl.constexpr(logit_evidence.CONCLUSIVE_SCORE)
_NEUTRAL_SCORE = tl.constexpr(logit_evidence.NEUTRAL_SCORE)
_COSINE_SCORE = tl.constexpr(logit_evidence.COSINE_SCORE)
_PROBABILITY_SCORE = tl.constexpr(logit_evidence.PROBABILITY_SCORE)
_ROUNDED_SUM_TOLERANCE = tl.constexpr(logit_evidence.ROUNDED_SUM_TOLERANCE)
_NORMALIZED_SUM_TOLERANCE = tl.constexpr(logit_evidence.NORMALIZED_SUM_TOLERANCE)
_MIN_COSINE = tl.constexpr(logit_evidence.MIN_COSINE)
_MAX_COSINE = tl.constexpr(logit_evidence.MAX_COSINE)
_MAX_SIGMOID_PROBABILITY = tl.constexpr(logit_evidence.MAX_SIGMOID_PROBABILITY)


@triton.jit
def _compute_log1p(value: tl.tensor) -> tl.tensor:
    """Return `log(1 + value)` for a float64 `value >= 0`, with a relative error of 1e-8."""
    return tl.where(value < 1e-8, value, tl.log(1 + value))


@triton.jit
def _score_softmax_rows(row_min: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Return the scores that `logit_evidence.py` defines."""
    is_fraction = row_sum <= 1 + _ROUNDED_SUM_TOLERANCE
    unit = tl.where(is_fraction, 1.0, 100.0)
    sum_error = tl.abs(row_sum / unit - 1)
    has_valid_sum = is_fraction | (sum_error <= _ROUNDED_SUM_TOLERANCE)
    is_cosine = (
        (row_min >= _MIN_COSINE * unit)
        & (row_max <= _MAX_COSINE * unit)
        & (sum_error > _NORMALIZED_SUM_TOLERANCE)
    )
    scores = tl.where(is_cosine, _COSINE_SCORE, _PROBABILITY_SCORE)
    scores = tl.where((row_sum != row_max) | (row_max == 1), scores, _NEUTRAL_SCORE)
    return tl.where((row_min >= 0) & has_valid_sum, scores, _CONCLUSIVE_SCORE)


@triton.jit
def _compute_softmax_metrics(
    row_ptrs: tl.tensor,
    class_count: tl.tensor,
    class_stride: tl.tensor,
    target: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    MIN_UNMASKED_LOGIT: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> tl.tuple:
    """Return each row's validity and logit evidence, followed by the fields of `RowMetrics`."""
    zeros = tl.zeros((row_ptrs.shape[0], BLOCK_CLASSES), tl.float32)
    minima, maxima, sums, argmax = (
        zeros + INF,
        zeros - INF,
        zeros,
        zeros.to(tl.int32) + class_count - 1,
    )
    for start in range(0, class_count, BLOCK_CLASSES):
        columns = start + tl.arange(0, BLOCK_CLASSES)[None, :]
        load_mask = columns < class_count
        tile_ptrs = row_ptrs[:, None] + columns.to(tl.int64) * class_stride
        logits = tl.load(tile_ptrs, load_mask, -INF).to(tl.float32)
        logits = tl.where(logits == logits, logits, INF)  # NaN is invalid, as +inf is.
        argmax = tl.where(logits > maxima, columns, argmax)
        maxima = tl.maximum(maxima, logits)
        minima = tl.minimum(minima, tl.where(load_mask, logits, INF))
        sums += tl.where(load_mask, logits, 0.0)
    max_logit = tl.max(maxima, 1)
    evidence = _score_softmax_rows(tl.min(minima, 1), max_logit, tl.sum(sums, 1))
    predicted = tl.min(tl.where(maxima == max_logit[:, None], argmax, class_count), 1)
    is_unmasked = max_logit >= MIN_UNMASKED_LOGIT
    predicted = tl.where(is_unmasked, predicted, class_count - 1)

    term_sums, square_sums = zeros, zeros
    for start in range(0, class_count, BLOCK_CLASSES):
        columns = start + tl.arange(0, BLOCK_CLASSES)[None, :]
        tile_ptrs = row_ptrs[:, None] + columns.to(tl.int64) * class_stride
        logits = tl.load(tile_ptrs, columns < class_count, -INF).to(tl.float32)
        # The maximum's term of 1 is omitted, so that it absorbs no small terms.
        is_excluded = (logits < MIN_UNMASKED_LOGIT) | (columns == predicted[:, None])
        terms = tl.exp2(tl.where(is_excluded, -INF, (logits - max_logit[:, None]) * scale))
        term_sums += terms
        square_sums += terms * terms
    non_max_sum = tl.sum(term_sums, 1).to(tl.float64)
    square_sum = tl.sum(square_sums, 1).to(tl.float64)

    is_class_index = (target >= 0) & (target < class_count) & (target == tl.floor(target))
    target_index = tl.where(is_class_index, target, 0.0).to(tl.int64)
    target_logit = tl.load(row_ptrs + target_index * class_stride).to(tl.float32)
    target_gap = max_logit.to(tl.float64) - target_logit.to(tl.float64)
    scaled_gap = tl.where(target_logit < MIN_UNMASKED_LOGIT, INF, beta * target_gap)
    confidence = tl.where(is_unmasked, 1 / (1 + non_max_sum), 0.0)
    brier = ((1 + square_sum) * confidence - 2 * tl.exp(-scaled_gap)) * confidence + 1
    correct = (is_unmasked & (predicted == target_index)).to(tl.float64)
    nll = _compute_log1p(non_max_sum) + scaled_gap
    is_valid = is_class_index & (max_logit < INF)
    return is_valid, evidence, nll, tl.maximum(brier, 0.0), correct, confidence, correct, predicted


@triton.jit
def _compute_sigmoid_metrics(
    logits: tl.tensor,
    target: tl.tensor,
    label_index: tl.tensor,
    beta: tl.tensor,
    MIN_UNMASKED_LOGIT: tl.constexpr,
) -> tl.tuple:
    """Return the same values as `_compute_softmax_metrics`, for float32 sigmoid `logits`."""
    is_valid = (target >= 0) & (target <= 1) & (logits == logits)
    is_probability = (logits >= 0) & (logits <= _MAX_SIGMOID_PROBABILITY)
    evidence = tl.where(is_probability, _PROBABILITY_SCORE, _CONCLUSIVE_SCORE)
    scaled_gap = beta * tl.where(logits < MIN_UNMASKED_LOGIT, INF, tl.abs(logits)).to(tl.float64)
    non_max_term = tl.exp(-scaled_gap)
    confidence = tl.where(logits > 0, 1.0, non_max_term) / (1 + non_max_term)
    incorrect = tl.where(logits > 0, 1 - target, target)
    nll = _compute_log1p(non_max_term) + incorrect * tl.where(incorrect > 0, scaled_gap, 0.0)
    brier = (confidence - target) * (confidence - target)
    return is_valid, evidence, nll, brier, 1 - incorrect, confidence, target, label_index


@triton.jit(
    do_not_specialize=["row_count", "label_count", "n_bins"],
    do_not_specialize_on_alignment=["target_ptr", "weight_ptr"],
)
def metric_terms_kernel(
    logits_ptr: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    target_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    row_terms_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    row_count: tl.int64,
    label_count: tl.int64,
    n_bins: tl.int64,
    SIGMOID: tl.constexpr,
    MIN_UNMASKED_LOGIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """Write the fields of `MetricTerms`, with one column of `totals` per program.

    `settings_ptr` points to beta, its exponent scale and `ignore_index` (NaN for None) in float64.
    `weight_ptr` can be None.
    """
    program_index = tl.program_id(0)
    rows = program_index * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    store_mask = rows < row_count
    source_rows = tl.where(store_mask, rows, 0)
    beta, scale = tl.load(settings_ptr), tl.load(settings_ptr + 1).to(tl.float32)
    target = tl.load(target_ptr + source_rows).to(tl.float64)
    weight = tl.full((BLOCK_ROWS,), 1.0, tl.float64)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + source_rows).to(tl.float64)
    row_ptrs = get_row_ptr(logits_ptr, sizes, strides, source_rows)
    if SIGMOID:
        logits = tl.load(row_ptrs).to(tl.float32)
        results = _compute_sigmoid_metrics(
            logits, target, rows % label_count, beta, MIN_UNMASKED_LOGIT
        )
    else:
        results = _compute_softmax_metrics(
            row_ptrs,
            sizes[len(sizes) - 1],
            strides[len(sizes)],
            target,
            beta,
            scale,
            MIN_UNMASKED_LOGIT,
            BLOCK_CLASSES,
        )
    is_valid, evidence, nll, brier, correct, confidence, outcome, class_index = results

    is_selected = store_mask & ~(target == tl.load(settings_ptr + 2)) & ~(weight == 0)
    is_used = is_selected & is_valid & (weight > 0) & (weight < INF)
    tl.store(totals_ptr + program_index, tl.sum((is_selected & ~is_used).to(tl.float64)))
    totals = (is_used, evidence, weight * nll, weight * brier, weight * correct)
    for offset in tl.static_range(len(totals)):
        total = tl.sum(tl.where(is_used, totals[offset].to(tl.float64), 0.0))
        tl.store(totals_ptr + (1 + offset) * tl.num_programs(0) + program_index, total)
    variance = weight * weight * confidence * (1 - confidence)
    row_terms = (weight, weight * confidence, weight * outcome, weight * weight, variance)
    for offset in tl.static_range(len(row_terms)):
        term = tl.where(is_used, row_terms[offset], 0.0)
        tl.store(row_terms_ptr + offset * row_count + rows, term, store_mask)
    bin_index = tl.minimum(tl.where(is_used, confidence * n_bins, 0.0).to(tl.int64), n_bins - 1)
    tl.store(indices_ptr + rows, bin_index, store_mask)
    tl.store(indices_ptr + row_count + rows, tl.where(is_used, class_index, 0), store_mask)


def launch_terms_kernel(
    chunk: RowChunk, ignore_index: int | None, beta: float, n_bins: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the fields of `MetricTerms`."""
    assert chunk.target is not None
    row_count = chunk.total_row_count
    block_classes = min(triton.next_power_of_2(chunk.class_count), _TILE_SIZE)
    block_classes = 1 if chunk.class_count <= _MAX_SERIAL_CLASS_COUNT else block_classes
    block_rows = min(_TILE_SIZE // block_classes, _MAX_BLOCK_ROWS)
    program_count = triton.cdiv(row_count, block_rows)
    totals = chunk.logits.new_empty(6, program_count, dtype=torch.float64)
    row_terms, indices = (
        totals.new_empty(5, row_count),
        totals.new_empty(2, row_count, dtype=torch.long),
    )
    scale = get_exponent_scale(beta, torch.float32)
    launch_kernel(
        metric_terms_kernel,
        program_count,
        *get_view_arguments(chunk.logits),
        chunk.target.contiguous(),
        None if chunk.weight is None else chunk.weight.contiguous(),
        create_tensor_like(
            totals, [beta, scale, math.nan if ignore_index is None else ignore_index]
        ),
        totals,
        row_terms,
        indices,
        row_count,
        chunk.label_count,
        n_bins,
        SIGMOID=chunk.label_count > 0,
        MIN_UNMASKED_LOGIT=get_min_unmasked_logit(chunk.logits.dtype),
        BLOCK_ROWS=block_rows,
        BLOCK_CLASSES=block_classes,
        num_warps=_WARP_COUNT,
    )
    return totals.sum(1), row_terms, indices[0], indices[1]
