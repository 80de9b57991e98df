"""`compute_row_moments` as one Triton kernel, which reads a row once for many temperatures.

A program processes a group of rows and a group of temperatures. The programs for the same rows are
adjacent in the grid, so a row is read from memory once and then from cache. Each thread accumulates
its own sums until the end of the row. There are no atomics.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..devices import create_tensor_like
from ..numerics import get_min_unmasked_logit
from ..triton_utils import INF, get_row_ptr, get_view_arguments, launch_kernel
from .block import Block

_MAX_SCALES_PER_PROGRAM = 4
# A thread has registers for this many float32 accumulators.
_MAX_SUMS_PER_THREAD = 64
# A thread issues this many loads before it uses the first, which hides their latency.
_LOADS_PER_THREAD = 16
_WARP_COUNT = 4
# 2 to this power is 0 even in float64, and 0 times the exponent's powers is not NaN.
_MIN_EXPONENT = tl.constexpr(-2000.0)


@triton.jit
def _accumulate_powers(
    sums: tl.tuple, shifted: tl.tensor, scales: tl.tuple, POWER_COUNT: tl.constexpr
) -> tl.tuple:
    """Add `2^x * x^k` to each of `sums`, which are ordered by scale and then by the power k."""
    new_sums: tl.tuple = ()
    for scale_index in tl.static_range(len(scales)):
        exponent = tl.maximum(shifted * scales[scale_index], _MIN_EXPONENT)
        term = tl.exp2(exponent)
        for power in tl.static_range(POWER_COUNT):
            new_sums += (sums[scale_index * POWER_COUNT + power] + term,)
            term *= exponent
    return new_sums


@triton.jit(do_not_specialize=["row_count", "scale_count"])
def row_moments_kernel(
    logits_ptr: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    index_ptr: tl.tensor,
    max_logit_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    output_ptr: tl.tensor,
    predicted_ptr: tl.tensor,
    row_count: tl.tensor,
    scale_count: tl.tensor,
    gap_limit: tl.tensor,
    MIN_UNMASKED_LOGIT: tl.constexpr,
    POWER_COUNT: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    UNROLL_COUNT: tl.constexpr,
) -> None:
    """Write `non_max_sum` and then `powers` to the `(1 + POWER_COUNT, scales, rows)` output.

    `index_ptr`, `predicted_ptr` and `gap_limit` can be None.
    """
    DTYPE: tl.constexpr = output_ptr.dtype.element_ty
    TILE_SHAPE: tl.constexpr = (BLOCK_ROWS, BLOCK_CLASSES)
    # Rows and scales past the end are clamped to the last, and store the same values as it does.
    scale_group_count = tl.cdiv(scale_count, BLOCK_SCALES)
    first_row = tl.program_id(0) // scale_group_count * BLOCK_ROWS
    rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), row_count - 1)
    scale_indices: tl.tuple = ()
    scales: tl.tuple = ()
    for offset in tl.static_range(BLOCK_SCALES):
        first_scale = tl.program_id(0) % scale_group_count * BLOCK_SCALES
        scale_indices += (tl.minimum(first_scale + offset, scale_count - 1),)
        scales += (tl.load(scales_ptr + scale_indices[offset]),)
    source_rows = rows
    if index_ptr is not None:
        source_rows = tl.load(index_ptr + rows).to(tl.int32)
    row_ptrs = get_row_ptr(logits_ptr, sizes, strides, source_rows)[:, None]
    max_logit = tl.load(max_logit_ptr + rows).to(DTYPE)[:, None]

    class_count = sizes[len(sizes) - 1]
    sums = (tl.zeros(TILE_SHAPE, DTYPE),) * (BLOCK_SCALES * POWER_COUNT)
    max_counts, argmax = (
        tl.zeros(TILE_SHAPE, DTYPE),
        tl.zeros(TILE_SHAPE, tl.int32) + class_count - 1,
    )
    for start in range(0, class_count, UNROLL_COUNT * BLOCK_CLASSES):
        tiles: tl.tuple = ()
        for step in tl.static_range(UNROLL_COUNT):
            columns = start + step * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)[None, :]
            tile_ptrs = row_ptrs + columns.to(tl.int64) * strides[len(sizes)]
            tiles += (tl.load(tile_ptrs, columns < class_count, -INF),)
        for step in tl.static_range(UNROLL_COUNT):
            logits = tiles[step].to(DTYPE)
            # Terms that are exactly 1 are counted separately, so that they absorb no small terms.
            max_counts += (logits == max_logit).to(DTYPE)
            is_excluded = (logits < MIN_UNMASKED_LOGIT) | (logits == max_logit)
            shifted = tl.where(is_excluded, -INF, logits - max_logit)
            if gap_limit is not None:
                shifted = tl.where(shifted > -gap_limit, shifted, -INF)
            sums = _accumulate_powers(sums, shifted, scales, POWER_COUNT)
            if predicted_ptr is not None:
                columns = start + step * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)[None, :]
                argmax = tl.minimum(argmax, tl.where(logits == max_logit, columns, class_count))

    max_count, power_stride = tl.sum(max_counts, 1), scale_count.to(tl.int64) * row_count
    for offset in tl.static_range(BLOCK_SCALES):
        output_ptrs = output_ptr + scale_indices[offset].to(tl.int64) * row_count + rows
        below_max_sum = tl.sum(sums[offset * POWER_COUNT], 1)
        tl.store(output_ptrs, below_max_sum + (max_count - 1))
        tl.store(output_ptrs + power_stride, below_max_sum + max_count)
        for power in tl.static_range(1, POWER_COUNT):
            power_ptrs = output_ptrs + (1 + power) * power_stride
            tl.store(power_ptrs, tl.sum(sums[offset * POWER_COUNT + power], 1))
    if predicted_ptr is not None:
        tl.store(predicted_ptr + rows, tl.min(argmax, 1))


def launch_moments_kernel(
    block: Block,
    scales: list[float],
    order: int,
    non_max_scale: float | None,
    predict: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Return the fields of `RowMoments`."""
    row_count, class_count, beta_count = len(block), block.class_count, len(scales)
    if non_max_scale is not None:  # The squares of the terms are the terms at twice the scale.
        square_scale = min(2 * non_max_scale, torch.finfo(dtype).max)
        scales = [*scales, non_max_scale] + [square_scale] * predict
    output = block.max_logit.new_empty(2 + order, len(scales), row_count, dtype=dtype)
    predicted = output.new_empty(row_count, dtype=torch.long) if predict else None

    block_scales = min(next_power_of_2(len(scales)), _MAX_SCALES_PER_PROGRAM)
    registers_per_logit = next_power_of_2(block_scales * (order + 1) * dtype.itemsize // 4)
    logits_per_thread = min(max(_MAX_SUMS_PER_THREAD // registers_per_logit, 1), 8)
    tile_size = logits_per_thread * 32 * _WARP_COUNT
    # The reduction across threads costs as much as several logits, so a short row gets few threads.
    threads_per_row = max(next_power_of_2(class_count) // _LOADS_PER_THREAD // 2, 1)
    block_classes = min(
        threads_per_row * logits_per_thread, tile_size, next_power_of_2(class_count)
    )
    block_rows = tile_size // block_classes
    launch_kernel(
        row_moments_kernel,
        cdiv(row_count, block_rows) * cdiv(len(scales), block_scales),
        *get_view_arguments(block.logits),
        None if block.index is None else block.index.contiguous(),
        block.max_logit.contiguous(),
        create_tensor_like(output, scales),
        output,
        predicted,
        row_count,
        len(scales),
        block.gap_limit if block.gap_limit < math.inf else None,
        MIN_UNMASKED_LOGIT=get_min_unmasked_logit(block.logits.dtype),
        POWER_COUNT=order + 1,
        BLOCK_SCALES=block_scales,
        BLOCK_ROWS=block_rows,
        BLOCK_CLASSES=block_classes,
        UNROLL_COUNT=min(
            _LOADS_PER_THREAD // logits_per_thread, cdiv(class_count, block_classes), 4
        ),
        num_warps=_WARP_COUNT,
    )
    non_max_sum = None if non_max_scale is None else output[0, beta_count]
    return output[1:, :beta_count], non_max_sum, output[0, -1] if predict else None, predicted
