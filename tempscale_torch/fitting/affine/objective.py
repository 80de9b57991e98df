"""The ridge-penalized loss of the affine transform at a fixed temperature.

The base penalties are those of Berta et al. (arXiv 2511.03685): on the summed loss, each parameter
group costs its size times its squared norm. They grow on few rows, and those of the bias and the
diagonal shrink if the data shows larger values than that prior predicts.

The bias of a class that is never the target has no finite optimum. Such an absent class is masked
during the fit, and its parameters stay 0, which is the mean of the others.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.block import compute_weighted_labels
from ...data.tiling import ScratchBuffer
from ...numerics import LOG2_E, Float64Array, exp2_
from ..dataset import Dataset
from ..regularized import minimize_penalized_loss
from ..result import Fit
from .transform import Structure, apply_affine, compute_features

# The row counts at which the penalties double, on and off the diagonal.
_ROW_COUNT_SCALE, _OFF_DIAGONAL_ROW_COUNT_SCALE = 250, 400
# Smoothing redistributes a probability of 1 / n, but at most this fraction of the NLL.
_MAX_SMOOTHING_FRACTION = 0.002
# The weight of the base penalty in the evidence update, as a number of observed parameters.
_PRIOR_PSEUDO_COUNT = 4
# The LBFGS tolerances of the gradient, in standard errors, and of the objective, in nats.
_TOLERANCES = (0.05, 1e-4)
# The base-2 exponent at which terms are clamped, so that their products are not denormal.
_MIN_EXPONENT = -900


class _Tile(NamedTuple):
    features: Tensor
    is_masked: Tensor | None
    weight: Tensor


class AffineObjective:
    """The penalized loss over a parameter table with one row per class: its bias, then weights.

    Args:
        temperature_fit: The temperature fit on `dataset`.
        sample_ratio: The effective sample size divided by the row count.
        shift: The shift that has been added to the logits of `dataset`, if any.

    Attributes:
        initial_loss: The summed loss of `temperature_fit`.
    """

    def __init__(
        self,
        dataset: Dataset,
        structure: Structure,
        temperature_fit: Fit,
        sample_ratio: float,
        shift: Tensor | None,
    ) -> None:
        self._dataset = dataset.select_inliers(temperature_fit.gap_limit)
        self._temperature_fit, initial_result = temperature_fit, temperature_fit.result
        self.shift = shift
        self.statistics = statistics = self._dataset.compute_class_statistics()
        self._is_sigmoid, self._is_tied = dataset.is_sigmoid, structure == "bias"
        self._is_matrix = structure == "matrix" and not dataset.is_sigmoid
        shape = dataset.class_count, 1 + (dataset.class_count if self._is_matrix else 1)
        self._origin = torch.zeros(shape, dtype=torch.float64, device=dataset.device)
        self._diagonal_mask = torch.zeros_like(self._origin)
        weight_columns = self._diagonal_mask[:, 1:]
        (weight_columns.diagonal() if self._is_matrix else weight_columns).fill_(1)
        self._is_absent = statistics.is_absent if statistics.is_absent.any() else None
        self._trainable_mask = self._build_trainable_mask(
            statistics.is_absent | (statistics.row_counts == 0)
        )

        row_count = max(sample_ratio * initial_result.n_samples, 1)
        label_row_counts = sample_ratio * statistics.row_counts
        self._total_weight = label_row_counts.sum().item() if self._is_sigmoid else row_count
        self._outcome_count = 2 if self._is_sigmoid else int(label_row_counts.count_nonzero())
        smoothing = min(1 / row_count, _MAX_SMOOTHING_FRACTION * initial_result.nll_after)
        self._log_floor = math.log(max(smoothing, 1e-30) / self._outcome_count)
        self._base_penalty = self._build_base_penalty(
            label_row_counts[:, None].clamp(min=1) if self._is_sigmoid else row_count
        )
        # The weights sum to the effective row count, so the fit is invariant to their scale.
        self._weight_scale = self._total_weight / statistics.total_weight
        self.initial_loss = initial_result.nll_after * row_count
        # A softmax over C classes has C - 1 free parameters per column of the table.
        self._free_fraction = 1 if self._is_sigmoid else 1 - 1 / max(self._outcome_count, 2)
        self._load_tiles()
        self._derivatives = self._compute_derivatives_at_origin()

    def get_bias_precision(self, bias_std: float) -> float:
        """Return the precision of a bias. A sigmoid's is the difference of two softmax biases."""
        return 1 / bias_std**2 / (2 if self._is_sigmoid else 1)

    def compute_bias_evidence(self, bias_stds: Sequence[float]) -> Float64Array:
        """Return `(2, len(bias_stds))`: the gain and the complexity of each Gaussian bias prior.

        Take the loss as quadratic in each bias, with gradient g and curvature h. Integrating over a
        prior of precision p gives a log evidence, relative to a bias of 0, of the gain
        `g^2 / (h + p) / 2` minus the complexity `log(1 + h / p) / 2`.
        """
        gradient, _, curvature = (self._derivatives * self._trainable_mask)[..., 0].cpu().numpy()
        curvature = curvature.clip(min=0) / self._free_fraction
        precisions = np.array([[self.get_bias_precision(std)] for std in bias_stds])
        gains = gradient**2 / (curvature + precisions)
        return np.sum([gains, self._free_fraction * np.log1p(curvature / precisions)], 2) / 2

    def minimize(self, bias_std: float | None = None, slope_std: float | None = None) -> Fit:
        """Return the fit whose values are the optimal keyword arguments of `calibrate_logits`.

        Args:
            bias_std: The minimum prior standard deviation of each bias.
            slope_std: Replaces the prior standard deviation of the weight of structure "bias".
        """
        if bias_std:
            self._base_penalty[:, 0].clamp_(max=self.get_bias_precision(bias_std))
        if slope_std:
            self._base_penalty[:, 1] = 1 / slope_std**2 / len(self._base_penalty)
        parameters, loss = self._origin, None
        # Without a misclassification, the parameters would only increase the confidence. A fit of
        # the shift proceeds, because rows with tied logits can still favor one class.
        if slope_std or self._temperature_fit.result.status != "separable":
            gradient, first_moments, second_moments = self._derivatives
            penalty = self._update_penalty(gradient, first_moments, second_moments)
            preconditioner = _Whitening(
                first_moments, second_moments, penalty, self._trainable_mask, self._is_tied
            )
            if not self._is_sigmoid:
                preconditioner.fix_gauge(penalty, self._is_matrix)
            parameters, loss = minimize_penalized_loss(
                self._compute_loss,
                penalty.mul,
                preconditioner.map_to_parameters,
                preconditioner.map_gradient,
                -self._free_fraction * preconditioner.map_gradient(gradient),  # One Newton step.
                _TOLERANCES,
            )
        if loss is None or self._is_absent is not None:  # The scaler masks no absent class.
            self._is_absent = None
            self._load_tiles()
            loss = self._compute_loss(parameters)[0]
        bias, weight = self._split_parameters(parameters)
        # A sigmoid task has no floor, and stores the otherwise impossible value 0 as a marker.
        log_floor = parameters.new_full((), 0 if self._is_sigmoid else self._log_floor)
        shift = torch.zeros_like(bias) if self.shift is None else self.shift
        values = {"shift": shift, "log_floor": log_floor, "bias": bias, "weight": weight}
        return self._temperature_fit.replace_nll(loss / self._total_weight)._replace(values=values)

    def _build_trainable_mask(self, is_absent: Tensor) -> Tensor:
        """Return 1 for each parameter that neither reads nor writes an absent class, else 0."""
        trainable_mask = (self._origin + 1) * ~is_absent[:, None]
        if self._is_matrix:
            trainable_mask[:, 1:] *= ~is_absent
        if self._is_tied:
            trainable_mask[:, 1] = 1
        return trainable_mask

    def _build_base_penalty(self, row_count: Tensor | float) -> Tensor:
        """Return the prior precision of each parameter."""
        outcome_count = self._outcome_count
        # A sigmoid parameter is the difference of two softmax parameters, with twice the variance.
        precision = 2 if self._is_sigmoid else 2 * outcome_count
        penalty = self._origin + precision * (1 + (_ROW_COUNT_SCALE / row_count) ** 2)
        if self._is_tied:  # The table has one copy of the shared weight per class.
            penalty[:, 1] /= len(penalty) * outcome_count
        if self._is_matrix:
            growth = 1 + (_OFF_DIAGONAL_ROW_COUNT_SCALE / row_count) ** 3
            is_off_diagonal = self._diagonal_mask[:, 1:] == 0
            penalty[:, 1:].masked_fill_(is_off_diagonal, precision * (outcome_count - 1) * growth)
        return penalty

    def _load_tiles(self) -> None:
        """Cache the features, and reduce the labels to their sufficient statistics.

        The target logits are linear in the parameters, so their weighted sum needs one coefficient
        per parameter and one constant.
        """
        self._tiles = []
        target_sums = F.pad(self._origin, (0, 1))
        for logits, target, weight in self._dataset.iterate_tiles():
            features, is_masked = compute_features(
                logits, self._temperature_fit.result.temperature, self._log_floor, self._is_sigmoid
            )
            buffer = ScratchBuffer(torch.float64, features.device)
            features = buffer.get_view(*features.shape).copy_(features)
            weight = weight * self._weight_scale
            labels = compute_weighted_labels(target, weight, features)
            if self._is_absent is not None and not self._is_sigmoid:
                # Label smoothing gives absent classes some mass, which is masked with them.
                weight = labels.masked_fill_(self._is_absent, 0).sum(1, keepdim=True)
            is_masked = is_masked if is_masked is not None and is_masked.any() else None
            self._tiles.append(_Tile(features, is_masked, weight))
            self._accumulate_products(labels, features, target_sums[:, :-1])
            target_sums[0, -1] += labels.mul_(features).sum()
        target_sums = self._dataset.all_reduce(target_sums)
        self._target_coefficients = target_sums[:, :-1]
        self._target_constant = target_sums[0, -1].item()

    def _split_parameters(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bias and the weight in their state-dict shapes."""
        if self._is_tied:
            return parameters[:, 0], parameters[:1, 1]
        return parameters[:, 0], parameters[:, 1:] if self._is_matrix else parameters[:, 1]

    def _update_penalty(
        self, gradient: Tensor, first_moments: Tensor, second_moments: Tensor
    ) -> Tensor:
        """Apply MacKay's evidence update to the base penalty, from one Newton step at the origin.

        1. Under the prior, `penalty * parameter^2` sums to about the effective number of
           parameters, to which each contributes `curvature / (curvature + penalty)`.
        2. If that sum is larger for the Newton step, the penalty is scaled by their ratio.
        """
        base_penalty = self._base_penalty
        whitening = _Whitening(
            first_moments, second_moments, base_penalty, self._trainable_mask, self._is_tied
        )
        # The per-class Newton steps ignore the coupling of the softmax, and overshoot together.
        damping = self._free_fraction
        step = damping * whitening.map_to_parameters(whitening.map_gradient(gradient))
        degrees_of_freedom = (
            damping * second_moments / (second_moments + base_penalty) * self._trainable_mask
        )
        bias_mask = torch.zeros_like(self._origin)
        bias_mask[:, 0] = 1
        penalty = base_penalty
        for group_mask in (bias_mask,) if self._is_tied else (bias_mask, self._diagonal_mask):
            observed = (group_mask * step**2 * base_penalty).sum() + _PRIOR_PSEUDO_COUNT
            expected = (group_mask * degrees_of_freedom).sum() + _PRIOR_PSEUDO_COUNT
            penalty = penalty * (expected / observed).clamp(max=1) ** group_mask
        return penalty

    def _predict_tile(self, tile: _Tile, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the log-normalizers, and the weighted probabilities."""
        logits = apply_affine(tile.features, tile.is_masked, *self._split_parameters(parameters))
        if self._is_sigmoid:
            log_normalizers = F.softplus(logits, threshold=40)
            return (log_normalizers * tile.weight).sum(), logits.sigmoid_().mul_(tile.weight)
        if self._is_absent is not None:
            logits.masked_fill_(self._is_absent, -math.inf)
        max_logit = logits.amax(1, keepdim=True)
        terms = exp2_(logits.sub_(max_logit).mul_(LOG2_E).clamp_(min=_MIN_EXPONENT))
        normalizers = terms.sum(1, keepdim=True)
        log_normalizers = normalizers.log().add_(max_logit)
        return (log_normalizers * tile.weight).sum(), terms.mul_(tile.weight / normalizers)

    def _accumulate_products(self, values: Tensor, features: Tensor, sums: Tensor) -> None:
        """Add to each parameter's entry of `sums` its class's `values` times its feature."""
        ones = values.new_ones(values.shape[0])
        sums[:, 0] += ones @ values
        sums[:, 1:] += (
            values.T @ features if self._is_matrix else (ones @ (values * features))[:, None]
        )

    def _compute_loss(self, parameters: Tensor) -> tuple[float, Tensor]:
        sums = parameters.new_zeros(1 + parameters.numel())
        for tile in self._tiles:
            log_normalizer_sum, probs = self._predict_tile(tile, parameters)
            sums[0] += log_normalizer_sum
            self._accumulate_products(probs, tile.features, sums[1:].view_as(parameters))
        sums = self._dataset.all_reduce(sums)
        loss = (sums[0] - (parameters * self._target_coefficients).sum()).item()
        gradient = sums[1:].view_as(parameters) - self._target_coefficients
        return loss - self._target_constant, gradient

    def _compute_derivatives_at_origin(self) -> Tensor:
        """Return the gradient, and the features' first and second moments weighted by p (1 - p)."""
        sums = self._origin.new_zeros(3, *self._origin.shape)
        for tile in self._tiles:
            _, probs = self._predict_tile(tile, self._origin)
            self._accumulate_products(probs, tile.features, sums[0])
            curvature = probs.addcmul_(probs, probs / tile.weight.clamp(min=1e-300), value=-1)
            self._accumulate_products(curvature, tile.features, sums[1])
            self._accumulate_products(curvature, tile.features**2, sums[2])
        sums = self._dataset.all_reduce(sums)
        sums[0] -= self._target_coefficients
        return sums


class _Whitening:
    """A preconditioner that centers and scales each class's features under the curvature.

    The tensor arguments have the shape of the parameter table.

    Args:
        is_tied: Whether the classes share one weight.
    """

    def __init__(
        self,
        first_moments: Tensor,
        second_moments: Tensor,
        penalty: Tensor,
        trainable_mask: Tensor,
        is_tied: bool,
    ) -> None:
        self._is_tied, self._trainable_mask = is_tied, trainable_mask
        self._gauge_weights: Tensor | None = None
        bias_curvature = second_moments[:, :1] + penalty[:, :1]
        self._mean = first_moments / bias_curvature * trainable_mask[:, :1]
        self._mean[:, 0] = 0
        curvature = second_moments + penalty - self._mean**2 * bias_curvature
        self._scale = self._tie_weights(curvature).rsqrt() * trainable_mask

    def fix_gauge(self, penalty: Tensor, is_matrix: bool) -> None:
        """Subtract from the parameters the components that a softmax is invariant to.

        These are a common bias and, in a matrix, a common weight per feature. The loss is flat
        along them, which slows LBFGS. At the optimum their penalty-weighted mean is 0.
        """
        penalty = penalty * self._trainable_mask
        self._gauge_weights = penalty / penalty.sum(0).clamp(min=1e-300)
        self._gauge_weights[:, 1:] *= is_matrix

    def map_to_parameters(self, point: Tensor) -> Tensor:
        parameters = self._tie_weights(point * self._scale)
        parameters[:, 0] -= (parameters * self._mean).sum(1)
        if self._gauge_weights is not None:
            parameters -= (self._gauge_weights * parameters).sum(0) * self._trainable_mask
        return parameters

    def map_gradient(self, gradient: Tensor) -> Tensor:
        centered = torch.addcmul(gradient, gradient[:, :1], self._mean, value=-1)
        return self._tie_weights(centered).mul_(self._scale)

    def _tie_weights(self, table: Tensor) -> Tensor:
        if self._is_tied:
            table[:, 1] = table[:, 1].mean()
        return table
