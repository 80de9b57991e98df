"""The penalized loss of the adaptive transform.

With B a logit's basis functions, a the slopes and s its row's sharpness, the row's loss is
`log(sum(exp(-s * a . B))) + s * a . B_target`. Its gradient in a is `s * (B_target - E[B])`, with
the expectation under the calibrated probabilities, and that in s is `a . (B_target - E[B])`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.block import Block
from ...data.tiling import ScratchBuffer
from ...numerics import LOG2_E, exp2_, get_min_exponent
from ..dataset import Dataset
from ..regularized import minimize_penalized_loss
from ..result import FitResult
from .transform import (
    FEATURE_COUNT,
    FEATURE_GAP_LIMIT,
    LAST_KNOT,
    MAX_GAP,
    MAX_LOG_SLOPE,
    SLOPE_COUNT,
    compute_features,
    iterate_basis_functions,
    standardize_features,
)

# The coefficients, on the summed loss, of the squared log-slopes, of the squared differences of
# adjacent log-slopes, and of the squared feature weights.
_SLOPE_PENALTY, _DIFFERENCE_PENALTY, _WEIGHT_PENALTY = 0.05, 0.3, 3.0
# Only misclassifications bound the confidence, so the penalty doubles at this many of them.
_ERROR_COUNT_SCALE = 50
_MIN_FEATURE_STD = 0.05
# Up to this many logits, tiles are cached between passes, at 24 to 40 bytes per logit.
_MAX_CACHED_LOGIT_COUNT = 1 << 23
# The LBFGS tolerances of the gradient, in standard errors, and of the objective, in nats.
_TOLERANCES = (0.05, 1e-4)


class _Tile(NamedTuple):
    gaps: Tensor  # (n, C)
    basis: Tensor  # (SLOPE_COUNT, n, C)
    is_masked: Tensor | None  # (n, C)
    target_basis: Tensor  # (SLOPE_COUNT, n)
    error_mass: Tensor  # (n,) the label mass on classes other than the argmax
    weight: Tensor  # (n,)
    is_bounded: bool  # Whether all gaps are below FEATURE_GAP_LIMIT.


class AdaptiveObjective:
    """The penalized loss over one parameter vector: the log-slopes, then the feature weights.

    Args:
        initial_result: The result of the temperature fit.
        sample_ratio: The effective sample size divided by the row count.
    """

    def __init__(self, dataset: Dataset, initial_result: FitResult, sample_ratio: float) -> None:
        self._dataset, self._temperature = dataset, initial_result.temperature
        self._effective_row_count = initial_result.n_samples * sample_ratio
        self._origin = torch.zeros(
            SLOPE_COUNT + FEATURE_COUNT, dtype=torch.float64, device=dataset.device
        )
        logit_count = sum(len(block) * block.class_count for block in dataset.blocks)
        self._cached_tiles: list[_Tile] | None = None
        if logit_count <= _MAX_CACHED_LOGIT_COUNT:
            self._cached_tiles = list(self._iterate_tiles())

        self._features: list[Tensor] = []  # For each tile, `(n, FEATURE_COUNT)`.
        sums = self._origin.new_zeros(2 + 2 * FEATURE_COUNT)
        for tile in self._iterate_tiles():
            self._features.append(
                tile.gaps.new_zeros(()).expand(len(tile.gaps), FEATURE_COUNT)
                if dataset.is_sigmoid
                else compute_features(tile.gaps, tile.is_bounded)
            )
            counts = torch.stack([torch.ones_like(tile.weight), tile.error_mass], 1)
            features = self._features[-1].double()
            sums += tile.weight @ torch.cat([counts, features, features**2], 1)
        sums = self._dataset.all_reduce(sums)
        total_weight, means = sums[0].item(), sums / sums[0]
        self._feature_mean, mean_squares = means[2:].view(2, FEATURE_COUNT)
        variance = mean_squares - self._feature_mean**2
        self._feature_std = variance.clamp(min=_MIN_FEATURE_STD**2).sqrt()
        self._penalty = self._build_penalty(means[1].item() * self._effective_row_count)
        # The weights sum to the effective row count, so the fit is invariant to their scale.
        self._weight_scale = self._effective_row_count / total_weight
        for features in () if dataset.is_sigmoid else self._features:
            features.copy_(standardize_features(features, self._feature_mean, self._feature_std))

    def minimize(self) -> tuple[dict[str, Tensor], float]:
        """Return the optimal keyword arguments of `calibrate_logits`, and their mean NLL."""
        # The outer product of the row gradients at the origin approximates the Hessian.
        outer_product = torch.zeros_like(self._penalty)
        for tile, features in zip(self._iterate_tiles(), self._features, strict=True):
            gradients = _compute_row_losses(tile, features, self._origin)[1:]
            outer_product += (gradients * tile.weight) @ gradients.T
        hessian = self._penalty + self._dataset.all_reduce(outer_product) * self._weight_scale
        inverse_factor = torch.linalg.cholesky(hessian).inverse()
        parameters, loss = minimize_penalized_loss(
            self._compute_loss,
            self._penalty.matmul,
            inverse_factor.T.matmul,
            inverse_factor.matmul,
            self._origin,
            _TOLERANCES,
        )
        values = {
            "log_slopes": parameters[:SLOPE_COUNT].clamp(max=MAX_LOG_SLOPE),
            "weight": parameters[SLOPE_COUNT:],
            "centre": self._feature_mean,
            "spread": self._feature_std,
            "last_knot": parameters.new_full((), LAST_KNOT),
        }
        return values, loss / self._effective_row_count

    def _iterate_tiles(self) -> Iterable[_Tile]:
        blocks = self._dataset.blocks
        return self._cached_tiles or (
            tile for block in blocks for tile in _build_tiles(block, self._temperature)
        )

    def _build_penalty(self, error_count: float) -> Tensor:
        """Return the matrix P of the penalty `theta @ P @ theta / 2`."""
        penalty = torch.diag(self._origin + _WEIGHT_PENALTY)
        identity = torch.eye(SLOPE_COUNT, dtype=penalty.dtype, device=penalty.device)
        differences = identity.diff(dim=0)
        penalty[:SLOPE_COUNT, :SLOPE_COUNT] = (
            _SLOPE_PENALTY * identity + _DIFFERENCE_PENALTY * differences.T @ differences
        )
        return 2 * (1 + (_ERROR_COUNT_SCALE / (error_count + 0.5)) ** 2) * penalty

    def _compute_loss(self, parameters: Tensor) -> tuple[float, Tensor]:
        sums = parameters.new_zeros(1 + len(parameters))
        for tile, features in zip(self._iterate_tiles(), self._features, strict=True):
            sums += _compute_row_losses(tile, features, parameters) @ tile.weight
        sums = self._dataset.all_reduce(sums) * self._weight_scale
        return sums[0].item(), sums[1:]


def _compute_row_losses(tile: _Tile, features: Tensor, parameters: Tensor) -> Tensor:
    """Return a float64 `(1 + parameter count, n)` tensor: each row's loss, then its gradient."""
    parameters = parameters.to(tile.gaps.dtype)
    slopes = parameters[:SLOPE_COUNT].clamp(max=MAX_LOG_SLOPE).exp()
    log_sharpness = (features @ parameters[SLOPE_COUNT:]).tanh_()
    sharpness = log_sharpness.exp()
    exponents = _combine_basis(slopes, tile.basis).mul_(-LOG2_E * sharpness[:, None])
    # Half of the minimum exponent keeps the products below out of the denormal range.
    terms = exp2_(exponents.clamp_(min=get_min_exponent(exponents.dtype) / 2))
    if tile.is_masked is not None:
        terms.masked_fill_(tile.is_masked, 0)
    normalizer = terms.sum(1)

    output = normalizer.new_empty(1 + len(parameters), len(normalizer))
    loss, slope_gradient, weight_gradient = output.split([1, SLOPE_COUNT, FEATURE_COUNT])
    basis_sums = (tile.basis * terms).sum(2)
    torch.addcdiv(tile.target_basis, basis_sums, normalizer, value=-1, out=slope_gradient)
    slope_gradient.mul_(slopes[:, None]).mul_(sharpness)
    tanh_derivative = 1 - log_sharpness * log_sharpness
    torch.mul(features.T, slope_gradient.sum(0) * tanh_derivative, out=weight_gradient)
    torch.addcmul(normalizer.log(), sharpness, slopes @ tile.target_basis, out=loss[0])
    return output.double()


def _stack_basis(gaps: Tensor) -> Tensor:
    basis = ScratchBuffer(gaps.dtype, gaps.device).get_view(SLOPE_COUNT, *gaps.shape)
    for index, values in enumerate(iterate_basis_functions(gaps, gaps.new_full((), LAST_KNOT))):
        basis[index].copy_(values)
    return basis


def _combine_basis(slopes: Tensor, basis: Tensor) -> Tensor:
    """Return `a . B` for each logit. With few classes, `basis` is stored in class-major order."""
    is_class_major = not basis.is_contiguous()
    contiguous = basis.mT if is_class_major else basis
    combined = (slopes @ contiguous.flatten(1)).view(contiguous.shape[1:])
    return combined.T if is_class_major else combined


def _build_tiles(block: Block, temperature: float) -> Iterator[_Tile]:
    weight = block.get_weights()
    is_bounded = block.max_gap < FEATURE_GAP_LIMIT * temperature
    for row_slice, shifted in block.iterate_shifted_tiles():
        is_masked = shifted == -math.inf if block.masked else None
        gaps = (shifted / -temperature).clamp_(max=MAX_GAP)
        basis = _stack_basis(gaps)
        if block.target is None or block.label_count:
            labels = _get_label_distribution(block, row_slice).to(basis.dtype)
            target_basis, error_mass = (basis * labels).sum(2), (gaps.sign() * labels).sum(1)
        else:
            target = block.target[row_slice, None].expand(SLOPE_COUNT, -1, 1)
            target_basis = basis.gather(2, target)[..., 0]
            error_mass = target_basis[0].sign()
        yield _Tile(gaps, basis, is_masked, target_basis, error_mass, weight[row_slice], is_bounded)


def _get_label_distribution(block: Block, row_slice: slice) -> Tensor:
    if block.target is None:
        return block.get_soft_labels(row_slice)
    return torch.stack([1 - block.target[row_slice], block.target[row_slice]], 1)
