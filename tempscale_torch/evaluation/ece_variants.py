"""The optional calibration errors: adaptive, class-wise and smooth ECE.

Each variant is a pair of functions. One computes the table of a block, which `MetricAccumulator`
sums, and the other computes the error from that sum.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.block import Block
from ..numerics import Float64Array
from .row_metrics import RowMetrics, iterate_probability_tiles

ExtraMetric = Literal["adaptive_ece", "classwise_ece", "smooth_ece"]

# The number of intervals of the grid on which the smooth ECE is computed.
_SMOOTH_GRID_SIZE = 1 << 13
# The number of copies of each sum on a GPU, if the row count is divisible by it.
_MAX_COPY_COUNT = 256


def compute_bin_index(confidence: Tensor, n_bins: int) -> Tensor:
    """Return the index of each equal-width bin. A confidence of 1 is in the last bin."""
    return (confidence * n_bins).clamp_(max=n_bins - 1).long()


def sum_by_index(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Sum `(k, n)` values into `(k, size)`, grouped by their `(n,)` index."""
    # On a GPU, adjacent rows add to different copies of the sums, since atomic additions to one
    # address are serial. On a CPU, padding keeps the threads' sums on separate cache lines.
    if not values.is_cpu and len(index) >= size * _MAX_COPY_COUNT:
        values = values.unflatten(1, (-1, math.gcd(len(index), _MAX_COPY_COUNT)))
        index = index.view(values.shape[1:])
    sums = values.new_zeros(len(values), size + 32, *values.shape[2:])
    sums = sums.scatter_add_(1, index.expand_as(values), values)[:, :size]
    return sums if sums.ndim == 2 else sums.sum(2)


def _compute_residuals(block: Block, metrics: RowMetrics) -> Tensor:
    """Return `(2, n)`: the weights, and the weighted residuals `confidence - outcome`."""
    residual = metrics.confidence - metrics.outcome
    return block.apply_weights(torch.stack([torch.ones_like(residual), residual]))


def _compute_adaptive_table(
    block: Block, metrics: RowMetrics, beta: float, n_bins: int
) -> list[Float64Array]:
    """Return the confidence, weight and residual of each row: the bin edges depend on all rows."""
    return [torch.cat([metrics.confidence[None], _compute_residuals(block, metrics)]).cpu().numpy()]


def _compute_adaptive_ece(table: list[Float64Array], n_bins: int) -> float:
    """Return the ECE over bins of equal weight."""
    confidence, *columns = np.concatenate(table, 1)
    # Tied rows at a bin edge are split proportionally, so that the row order does not matter.
    _, rank = np.unique(confidence, return_inverse=True)
    weight, residual = (np.append(0, np.bincount(rank, column).cumsum()) for column in columns)
    edge_residuals = np.interp(np.linspace(0, weight[-1], n_bins + 1), weight, residual)
    return float(abs(np.diff(edge_residuals)).sum() / weight[-1])


def _compute_classwise_table(
    block: Block, metrics: RowMetrics, beta: float, n_bins: int
) -> Float64Array:
    """Return one column per class: its residual sum in each bin, followed by its weight."""
    class_count = block.label_count or block.class_count
    table = metrics.nll.new_zeros(n_bins + 1, class_count)
    weight, residual = _compute_residuals(block, metrics)
    if block.label_count:
        bin_index = compute_bin_index(metrics.confidence, n_bins)
        table.view(-1).scatter_add_(0, bin_index * class_count + metrics.class_index, residual)
        table[-1].scatter_add_(0, metrics.class_index, weight)
        return table.cpu().numpy()
    table[-1] = weight.sum()
    for rows, tile in iterate_probability_tiles(block, beta):
        probs = tile.double()
        bin_index = compute_bin_index(probs, n_bins)
        if block.target is None:
            probs -= block.get_soft_labels(rows)
        else:
            probs[torch.arange(len(probs), device=probs.device), block.target[rows]] -= 1
        table.scatter_add_(0, bin_index, probs.mul_(weight[rows, None]))
    return table.cpu().numpy()


def _compute_classwise_ece(table: Float64Array, n_bins: int) -> float:
    """Return the mean over the classes of the ECE of each one's probability (Kull et al. 2019)."""
    table = table[:, table[-1] > 0]
    return float((abs(table[:-1]).sum(0) / table[-1]).mean())


def _compute_smooth_table(
    block: Block, metrics: RowMetrics, beta: float, n_bins: int
) -> Float64Array:
    """Return the weights and residuals on a fine grid, each split linearly between two points."""
    left_index = compute_bin_index(metrics.confidence, _SMOOTH_GRID_SIZE)
    values = _compute_residuals(block, metrics)
    right_values = values * (metrics.confidence * _SMOOTH_GRID_SIZE - left_index)
    table = sum_by_index(left_index, values - right_values, _SMOOTH_GRID_SIZE + 1)
    return (table + sum_by_index(left_index + 1, right_values, _SMOOTH_GRID_SIZE + 1)).cpu().numpy()


def _compute_smooth_ece(table: Float64Array, n_bins: int) -> float:
    """Return the ECE under a reflected Gaussian kernel as wide as it (Blasiok, Nakkiran 2023)."""
    residual = table[1] / table[0].sum()
    # Reflection at 0 and 1 equals smoothing on a circle of length 2, with each row mirrored.
    spectrum = 2 * np.fft.rfft(residual, 2 * _SMOOTH_GRID_SIZE).real
    frequency = np.pi * np.arange(len(spectrum))
    low, high = 0.0, 1.0
    for _ in range(30):  # The error decreases with the width, so bisection finds the fixed point.
        width = (low + high) / 2
        damping = np.exp(-np.minimum((frequency * width) ** 2 / 2, 200))
        error = abs(np.fft.irfft(spectrum * damping)).sum() / 2
        low, high = (width, high) if error > width else (low, width)
    return float(error)


class EceVariant(NamedTuple):
    compute_table: Callable[[Block, RowMetrics, float, int], Any]
    compute_error: Callable[[Any, int], float]


_VARIANTS = {
    "adaptive_ece": EceVariant(_compute_adaptive_table, _compute_adaptive_ece),
    "classwise_ece": EceVariant(_compute_classwise_table, _compute_classwise_ece),
    "smooth_ece": EceVariant(_compute_smooth_table, _compute_smooth_ece),
}


def get_ece_variants(extra: str | Iterable[str]) -> dict[str, EceVariant]:
    """Return the variants that `extra` names, or raise ValueError for an unknown name."""
    names = [extra] if isinstance(extra, str) else list(extra)
    if unknown_names := [name for name in names if name not in _VARIANTS]:
        raise ValueError(f"extra must contain only {tuple(_VARIANTS)}, got {unknown_names[0]!r}")
    return {name: _VARIANTS[name] for name in names}
