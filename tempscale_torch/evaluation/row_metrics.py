"""The confidence, outcome and losses of each row at one temperature."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.block import Block
from ..data.moments import compute_row_moments, compute_softmax_terms, get_exponent_scale
from ..numerics import LOG2_E, exp2_


class RowMetrics(NamedTuple):
    """`(n,)` tensors, which are float64 except for `class_index`.

    Attributes:
        correct: The target's probability of the predicted class.
        confidence: The probability of the predicted class, or of the positive in a sigmoid task.
        outcome: The target's probability of the class that `confidence` refers to.
        class_index: The predicted class, or the label in a sigmoid task.
    """

    nll: Tensor
    brier: Tensor
    correct: Tensor
    confidence: Tensor
    outcome: Tensor
    class_index: Tensor


def compute_beta(temperature: float) -> float:
    """Return the inverse of `temperature`, which is finite even for a denormal one."""
    return 1 / max(temperature, 1e-300)


def compute_row_metrics(block: Block, beta: float) -> RowMetrics:
    """Return the metrics of `softmax(beta * logits)` for the rows of `block`."""
    if block.label_count:
        return _compute_sigmoid_metrics(block, beta)
    _, non_max_sum, square_sum, predicted = compute_row_moments(
        block, non_max_beta=beta, predict=True
    )
    assert non_max_sum is not None and square_sum is not None and predicted is not None
    non_max_sum = non_max_sum.double()
    if block.masked:  # The terms of a fully masked row sum to 0. Its confidence is 0.
        non_max_sum = non_max_sum.where(non_max_sum >= 0, torch.inf)
    confidence = (1 + non_max_sum).reciprocal_()
    # The Brier score is sum(p^2) - 2 * sum(p * label) + sum(label^2).
    brier = (1 + square_sum.double()) * confidence.square()
    if block.target is not None:
        correct = (predicted == block.target).double()
        if block.masked:
            correct *= block.target_gap.isfinite()
        brier.addcmul_(confidence, exp2_(-beta * LOG2_E * block.target_gap), value=-2).add_(1)
    else:
        correct = torch.empty_like(confidence)
        for rows, probs in iterate_probability_tiles(block, beta):
            labels = block.get_soft_labels(rows)
            correct[rows] = labels.gather(1, predicted[rows, None])[:, 0]
            brier[rows] += torch.sub(labels, probs, alpha=2).mul_(labels).sum(1)
    nll = non_max_sum.log1p().add_(block.target_gap, alpha=beta)
    return RowMetrics(nll, brier.clamp_(min=0), correct, confidence, correct, predicted)


def _compute_sigmoid_metrics(block: Block, beta: float) -> RowMetrics:
    assert block.target is not None
    logits = block.get_sigmoid_logits().double()
    confidence = (beta * logits).sigmoid_()
    nll = exp2_(logits.abs().mul_(-beta * LOG2_E)).log1p_().add_(block.target_gap, alpha=beta)
    correct = block.target.where(logits > 0, 1 - block.target)
    brier = (confidence - block.target).square_()
    label_index = (
        block.get_flat_indices() % block.label_count
        if block.label_count > 1
        else torch.zeros_like(logits, dtype=torch.long)
    )
    return RowMetrics(nll, brier, correct, confidence, block.target, label_index)


def iterate_probability_tiles(block: Block, beta: float) -> Iterator[tuple[slice, Tensor]]:
    """Yield tiles of `softmax(beta * logits)`, in one reused buffer."""
    scale = get_exponent_scale(beta, block.max_logit.dtype)
    for rows, shifted in block.iterate_shifted_tiles():
        terms = compute_softmax_terms(block, shifted.mul_(scale), scale)
        yield rows, terms.div_(terms.sum(1, keepdim=True).clamp_(min=1))
