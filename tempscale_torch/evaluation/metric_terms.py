"""The per-row terms that `MetricAccumulator` sums, computed with no host synchronization."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.block import Block
from ..data.block_builder import build_block, compute_logit_bounds, prepare_chunk
from ..data.logit_evidence import compute_row_evidence
from ..data.row_chunk import RowChunk
from ..data.validation import build_constraints
from ..devices import create_tensor_like
from .ece_variants import compute_bin_index
from .row_metrics import RowMetrics, compute_row_metrics


class MetricTerms(NamedTuple):
    """The contributions of n rows to a report.

    Attributes:
        totals: `(6,)` float64: the number of invalid rows, the number of selected rows, their logit
            evidence, and the weighted sums of `nll`, `brier` and `correct`.
        row_terms: `(5, n)` float64: the weight w, `w * confidence`, `w * outcome`, `w^2` and
            `w^2 * confidence * (1 - confidence)`.
        bin_index: `(n,)` the confidence bin of each row.
        class_index: `(n,)` the `class_index` of `RowMetrics`.
    """

    totals: Tensor
    row_terms: Tensor
    bin_index: Tensor
    class_index: Tensor


def compute_block_terms(
    block: Block, metrics: RowMetrics, n_bins: int, counts: Tensor | None = None
) -> MetricTerms:
    """Return the terms of `block` from its `metrics`. `counts` replaces the first three totals."""
    weight, confidence = block.get_weights(), metrics.confidence
    variance = block.apply_weights(torch.addcmul(confidence, confidence, confidence, value=-1))
    row_terms = torch.stack([weight, confidence, metrics.outcome, weight, variance])
    if block.weight is not None:
        row_terms[1:] *= weight
    if counts is None:
        counts = create_tensor_like(weight, [0, len(block), block.logit_evidence])
    losses = (block.apply_weights(values).sum(0, keepdim=True) for values in metrics[:3])
    bin_index = compute_bin_index(confidence, n_bins)
    return MetricTerms(torch.cat([counts, *losses]), row_terms, bin_index, metrics.class_index)


def compute_chunk_terms(
    chunk: RowChunk, ignore_index: int | None, beta: float, n_bins: int, use_kernel: bool
) -> MetricTerms:
    """Return the terms of an unvalidated `chunk`. Those of unselected and invalid rows are 0.

    Args:
        use_kernel: Whether to use the Triton kernel, unless the labels are soft. The rest of this
            function is its reference implementation.
    """
    if use_kernel and chunk.soft is None:
        from .metric_terms_triton import launch_terms_kernel

        return MetricTerms(*launch_terms_kernel(chunk, ignore_index, beta, n_bins))
    chunk, mask = prepare_chunk(chunk, ignore_index)
    logit_bounds = compute_logit_bounds(chunk)
    violations = [
        constraint.find_violations() for constraint in build_constraints(chunk, logit_bounds)
    ]
    is_invalid = torch.stack(violations).any(0)
    is_invalid, is_used = (
        (is_invalid, ~is_invalid) if mask is None else (mask & is_invalid, mask & ~is_invalid)
    )
    evidence = compute_row_evidence(chunk.logits, None, chunk.label_count > 0).where(is_used, 0)
    counts = torch.stack([is_invalid, is_used, evidence]).sum(1)

    target = None if chunk.target is None else chunk.target.where(is_used, 0)
    weight = is_used.double() if chunk.weight is None else chunk.weight.where(is_used, 0)
    chunk = replace(chunk, target=target, weight=weight)
    block = build_block(chunk, logit_bounds, -math.inf, math.inf, logit_evidence=0)
    metrics = RowMetrics._make(
        values.where(is_used, 0) for values in compute_row_metrics(block, beta)
    )
    return compute_block_terms(block, metrics, n_bins, counts)
