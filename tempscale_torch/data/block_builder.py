"""Building `Block`s from `Rows`: select the rows, validate them, and compute their statistics."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..numerics import cast_to_compute_dtype, get_compute_dtype, get_mask_threshold
from .block import MIN_OUTLIER_GAP, Block
from .logit_evidence import CONCLUSIVE_SCORE, compute_row_evidence, validate_probability_evidence
from .row_chunk import RowChunk, iterate_chunks
from .rows import Rows
from .tiling import flatten_rows, iterate_tiles, unravel_index
from .validation import build_logit_constraint, validate_chunk

# Blocks take about 24 bytes per row, and are cached between passes up to this row count.
_MAX_CACHED_ROW_COUNT = 1 << 23


def iterate_blocks(rows: Rows, max_row_count: int | None = None) -> Iterator[Block]:
    """Yield the rows that are not ignored and have nonzero weight, in order.

    Raises:
        ValueError: With the index of the first invalid row.
    """
    for chunk in iterate_chunks(rows, max_row_count):
        chunk, mask = prepare_chunk(chunk, rows.ignore_index)
        # A CPU selects first, to skip unselected logits. A GPU selects last, since the size of the
        # selection needs a host synchronization, which it shares with the validation.
        if mask is not None and mask.is_cpu:
            if not len(index := mask.nonzero()[:, 0]):
                continue
            chunk, mask = chunk if len(index) == len(mask) else _select_rows(chunk, index), None
        logit_bounds = compute_logit_bounds(chunk)
        row_count, min_logit, max_logit = validate_chunk(rows, chunk, logit_bounds, mask)
        if not row_count:
            continue
        if mask is not None and row_count < len(mask):
            index = mask.nonzero_static(size=row_count)[:, 0]
            chunk, logit_bounds = _select_rows(chunk, index), logit_bounds[-1:, index]
        evidence = CONCLUSIVE_SCORE
        if min_logit >= 0:
            evidence = compute_row_evidence(chunk.logits, chunk.index, rows.sigmoid).sum().item()
        yield build_block(chunk, logit_bounds, min_logit, max_logit, evidence)


def validate_probabilities(rows: Rows) -> None:
    """Raise ValueError unless `rows.logits` contains probabilities in every selected row."""
    evidence = sum(block.logit_evidence for block in iterate_blocks(rows))
    validate_probability_evidence(evidence, rows.sigmoid)


class BlockSource:
    """An iterable of `iterate_blocks(rows)`, which caches the blocks unless there are too many."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        is_cached = rows.shape.numel() <= _MAX_CACHED_ROW_COUNT
        self._blocks = list(iterate_blocks(rows)) if is_cached else None

    def __iter__(self) -> Iterator[Block]:
        return iterate_blocks(self._rows) if self._blocks is None else iter(self._blocks)


def prepare_chunk(chunk: RowChunk, ignore_index: int | None) -> tuple[RowChunk, Tensor | None]:
    """Upcast the target and weight of `chunk`, and find its selected rows.

    Returns:
        The upcast chunk, and the mask of the rows that are not ignored and have nonzero weight, or
        None if that is known to be all rows.
    """
    target, weight, mask = chunk.target, chunk.weight, None
    if target is not None:
        target = target.double() if chunk.label_count else _upcast_target(target)
    if ignore_index is not None:
        row_targets = _compute_soft_label_maxima(chunk, ignore_index) if target is None else target
        if not row_targets.is_cpu or _may_contain(row_targets, ignore_index):
            mask = row_targets != ignore_index
    if weight is not None:
        mask = weight.bool() if mask is None else mask.logical_and_(weight.bool())
        weight = None if weight.dtype == torch.bool else weight.double()
    return replace(chunk, target=target, weight=weight), mask


def _upcast_target(target: Tensor) -> Tensor:
    """Cast `target` to a dtype in which a comparison with `ignore_index` is exact."""
    return target.to(get_compute_dtype(target.dtype) if target.is_floating_point() else torch.long)


def _compute_soft_label_maxima(chunk: RowChunk, ignore_index: int) -> Tensor:
    """Return the maximum of each soft label, which is `ignore_index` in an ignored row."""
    assert chunk.soft is not None
    if 0 <= ignore_index < chunk.class_count:
        raise ValueError("ignore_index cannot be a class of soft labels: use sample_weight")
    return torch.cat([_upcast_target(tile).amax(1) for _, tile in iterate_tiles(chunk.soft, None)])


def _may_contain(values: Tensor, value: int) -> bool:
    """Return False if `value` is outside the range of `values`. This is faster than `!=`."""
    low, high = values.aminmax()
    return not (value < low.item() or value > high.item())


def _select_rows(chunk: RowChunk, index: Tensor) -> RowChunk:
    target, weight = (
        None if values is None else values[index] for values in (chunk.target, chunk.weight)
    )
    return replace(chunk, index=index, target=target, weight=weight)


def compute_logit_bounds(chunk: RowChunk) -> Tensor:
    """Return `(k, n)` bounds on the selected rows: first a lower bound, and last the maximum."""
    logits, index = chunk.logits, chunk.index
    if chunk.label_count:
        return logits.T if index is None else logits[index].T
    if logits.is_cpu:  # The minimum of a whole tile is faster than that of each row.
        bounds = logits.new_empty(2, chunk.total_row_count if index is None else len(index))
        for row_slice, tile in iterate_tiles(logits, index):
            torch.amax(tile, 1, out=bounds[1, row_slice])
            bounds[0, row_slice] = tile.amin()
        return bounds
    bounds = logits.new_empty(2, *logits.shape[:-1])
    torch.aminmax(logits, dim=-1, out=bounds.unbind())
    return bounds.flatten(1) if index is None else bounds.flatten(1)[:, index]


def build_block(
    chunk: RowChunk, logit_bounds: Tensor, min_logit: float, max_logit: float, logit_evidence: float
) -> Block:
    """Return the block of a prepared and valid `chunk`, with no host synchronization.

    Args:
        logit_bounds: The result of `compute_logit_bounds`, which this function may modify.
        min_logit: A lower bound on all selected logits, as `max_logit` is an upper bound.
    """
    masked = min_logit <= get_mask_threshold(chunk.logits.dtype) or max_logit == math.inf
    max_gap = max(-min_logit, max_logit) if chunk.label_count else max_logit - min_logit
    max_gap = math.inf if masked else max_gap
    compute_fields = _compute_sigmoid_fields if chunk.label_count else _compute_softmax_fields
    fields = compute_fields(chunk, logit_bounds[-1], masked, max_gap >= MIN_OUTLIER_GAP)
    fields |= {"masked": masked, "max_gap": max_gap, "logit_evidence": logit_evidence}
    return Block(**vars(chunk) | fields)


def _compute_sigmoid_fields(
    chunk: RowChunk, selected_logits: Tensor, masked: bool, has_large_gap: bool
) -> dict[str, Any]:
    """Convert each logit z to the row `[0, z]`, and +inf (a probability of 1) to `[-inf, 0]`."""
    assert chunk.target is not None
    all_logits, logits = map(cast_to_compute_dtype, (chunk.logits[:, 0], selected_logits))
    pairs = torch.stack([all_logits.new_zeros(()).expand_as(all_logits), all_logits])
    max_logit, float64_logits = logits.clamp(min=0), logits.double()
    target_gap = float64_logits.clamp(min=0).addcmul_(chunk.target, float64_logits, value=-1)
    if masked:
        is_zero, is_one = logits <= get_mask_threshold(logits.dtype), logits == math.inf
        is_impossible = (is_zero & (chunk.target > 0)) | (is_one & (chunk.target < 1))
        target_gap.masked_fill_(is_zero | is_one, 0).masked_fill_(is_impossible, math.inf)
        max_logit.masked_fill_(is_one, 0)
        pairs[0].masked_fill_(all_logits == math.inf, -math.inf)
        pairs[1].nan_to_num_(posinf=0, neginf=-math.inf)
    max_target_gap = None
    if has_large_gap:
        max_target_gap = target_gap.maximum(logits.abs().where(target_gap > 0, 0))
    return {
        "logits": pairs.T,
        "max_logit": max_logit,
        "target_gap": target_gap,
        "soft_max_target_gap": max_target_gap,
    }


def _compute_softmax_fields(
    chunk: RowChunk, row_max: Tensor, masked: bool, has_large_gap: bool
) -> dict[str, Any]:
    logits = flatten_rows(chunk.logits) if chunk.logits.is_cpu else chunk.logits
    mask_threshold = get_mask_threshold(logits.dtype)
    max_logit = row_max.to(get_compute_dtype(logits.dtype))
    if masked:  # A fully masked row must not give -inf minus -inf.
        max_logit.masked_fill_(max_logit <= mask_threshold, 0)
    if chunk.target is None:
        return {"max_logit": max_logit} | _compute_soft_gaps(
            chunk, max_logit, masked, has_large_gap
        )

    target = chunk.target.long()
    if chunk.index is None:
        target_logit = logits.gather(-1, target.view(*logits.shape[:-1], 1)).view(-1)
    else:
        target_logit = logits[(*unravel_index(chunk.index, logits.shape[:-1]), target)]
    target_gap = max_logit.double() - target_logit
    if masked:
        target_gap.masked_fill_(target_logit <= mask_threshold, math.inf)
    return {"max_logit": max_logit, "target": target, "target_gap": target_gap}


def _compute_soft_gaps(
    chunk: RowChunk, max_logit: Tensor, masked: bool, has_large_gap: bool
) -> dict[str, Any]:
    """Return the mean gap and, if `has_large_gap`, the largest gap under each soft label."""
    assert chunk.soft is not None
    mean_gap, max_gap = max_logit.new_empty(2, len(max_logit), dtype=torch.float64)
    for (row_slice, tile), (_, labels) in zip(
        iterate_tiles(chunk.logits, chunk.index),
        iterate_tiles(chunk.soft, chunk.index),
        strict=True,
    ):
        labels = labels.double()
        shifted = tile.to(torch.float64, copy=True).sub_(max_logit[row_slice, None])
        if masked:
            shifted.masked_fill_(tile <= get_mask_threshold(tile.dtype), -math.inf)
        if has_large_gap:
            max_gap[row_slice] = -shifted.masked_fill_(labels == 0, 0).amin(1)
        mean_gap[row_slice] = -shifted.mul_(labels).sum(1) / labels.sum(1)
    return {"target_gap": mean_gap, "soft_max_target_gap": max_gap if has_large_gap else None}


def get_task_logits(block: Block) -> Tensor:
    """Return the `(..., C)` logits of `block`, or `(rows, label_count)` in a sigmoid task."""
    if not block.label_count:
        return block.logits
    return replace(block, index=None).get_sigmoid_logits().view(-1, block.label_count)


def replace_block_logits(block: Block, logits: Tensor) -> Block:
    """Return the rows of `block` with new `logits`, shaped like `get_task_logits(block)`."""
    chunk = replace(block, logits=logits.reshape(-1, 1) if block.label_count else logits)
    logit_bounds = compute_logit_bounds(chunk)
    min_logit, max_logit = torch.stack(logit_bounds.aminmax()).tolist()
    if not max_logit <= build_logit_constraint(logit_bounds, block.label_count > 0).max_value:
        raise ValueError("the calibrated logits contain NaN or +inf: check the scaler's parameters")
    return build_block(chunk, logit_bounds, min_logit, max_logit, block.logit_evidence)
