"""The affine fit: a shift and a temperature, then regularized per-class parameters.

One ridge strength cannot serve both an unbiased model and a strongly biased one, and a large bias
makes the optimal temperature very large or infinite. So the fit compares hypotheses about the bias
by their evidence (the marginal likelihood, in the Laplace approximation):

1. The bias is small. This is the default, with a shift of 0.
2. The bias is near minus the mean logits, as in a prompted language model with balanced classes.
   Centering uses no labels, so a few rows suffice to confirm it.
3. The bias is far from either. It is then fitted under the wide prior of the highest evidence.

The bias of an accepted hypothesis becomes the shift, and T is refitted on the shifted logits.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...errors import Message
from ..dataset import ClassStatistics, Dataset
from ..regularized import fit_with_effective_sample_size
from ..result import Fit, NoOptimumError
from ..temperature.diagnostics import AFFINE_ADVICE
from .objective import AffineObjective
from .transform import Structure, calibrate_logits

# The prior standard deviations of the bias around a shift: the narrow one, then the wide ones.
_BIAS_STDS = (0.3, 1.0, 4.0)
# The standard error of a shift estimated on n rows is about this over sqrt(n).
_SHIFT_ERROR_SCALE = 2.0
# The negative log prior odds, in nats, of any shift, and of a wide prior against the narrow one.
_SHIFT_LOG_ODDS, _WIDE_PRIOR_LOG_ODDS = 2.0, 1.5
# The prior standard deviation of the slope that is fitted jointly with a wide bias.
_SLOPE_STD = 10.0
_MIN_ROWS_PER_CLASS = 2
# Centering is tried if the temperature leaves this fraction of the label entropy. With many rows
# per class the data overrides any prior, so only a nearly flat fit is worth the extra time.
_WEAK_NLL_FRACTION, _FLAT_NLL_FRACTION, _MANY_ROWS_PER_CLASS = 0.5, 0.9, 1000
# A shift can make few rows nearly separable, and their optimal T too small. T is multiplied by
# `1 + (scale / summed NLL)^2`, up to a limit.
_SEPARABLE_LOSS_SCALE, _MAX_TEMPERATURE_FACTOR = 3.5, 2.5
# Centering ignores gaps above this multiple of the largest target gap, such as finite mask values.
_MASK_GAP_RATIO = 32
_MAX_LISTED_CLASS_COUNT = 10


@torch.inference_mode()
def fit_affine(dataset: Dataset, structure: Structure) -> Fit:
    """Fit the temperature and the parameters of `transform.calibrate_logits`."""
    try:
        unshifted_fit = dataset.fit_temperature()
    except NoOptimumError as error:
        unshifted_fit, message = None, _remove_affine_advice(error.args[0])

    def fit_parameters(sample_ratio: float) -> Fit:
        objective = _select_objective(dataset, structure, sample_ratio, unshifted_fit)
        if objective is None:
            raise NoOptimumError(message)
        if objective.shift is None:
            fit = objective.minimize()
        else:
            row_count = objective.statistics.row_counts.max().item() * sample_ratio
            fit = objective.minimize(_SHIFT_ERROR_SCALE / math.sqrt(row_count))
            nll_before = dataset.select_inliers(fit.gap_limit).compute_uncalibrated_nll()
            fit = fit._replace(result=replace(fit.result, nll_before=nll_before))
        warning = fit.low_signal_warning and _remove_affine_advice(fit.low_signal_warning)
        warnings = _build_absent_class_warnings(objective.statistics, dataset.is_sigmoid)
        return fit._replace(warnings=fit.warnings + warnings, low_signal_warning=warning)

    return fit_with_effective_sample_size(
        dataset, fit_parameters, calibrate_logits, is_per_class=True
    )


def _select_objective(
    dataset: Dataset, structure: Structure, sample_ratio: float, unshifted_fit: Fit | None
) -> AffineObjective | None:
    """Return the objective at the shift that the evidence favors, or None if no T is optimal."""
    build_objective = partial(_build_objective, dataset, sample_ratio, unshifted_fit)
    rows_per_class = dataset.count_rows() * sample_ratio / dataset.class_count
    min_log_evidence, nll_fraction, gap_limit = -math.inf, math.inf, math.inf
    if unshifted_fit is not None:
        if rows_per_class < _MIN_ROWS_PER_CLASS:
            return build_objective(structure, None)
        min_log_evidence = _SHIFT_LOG_ODDS - _sum_loss(unshifted_fit, sample_ratio)
        nll_fraction = unshifted_fit.result.nll_after / max(unshifted_fit.baseline, 1e-300)
        gap_limit = unshifted_fit.gap_limit

    initial_shifts: list[Tensor | None] = [] if unshifted_fit is None else [None]
    has_many_rows = rows_per_class >= _MANY_ROWS_PER_CLASS
    if nll_fraction > (_FLAT_NLL_FRACTION if has_many_rows else _WEAK_NLL_FRACTION):
        inliers = dataset.select_inliers(gap_limit)
        max_gap = _MASK_GAP_RATIO * inliers.compute_max_target_gap()
        statistics = inliers.compute_class_statistics(max_gap or math.inf)
        initial_shifts.insert(0, _normalize_shift(-statistics.mean_logits, statistics, dataset))
    for shift in initial_shifts:
        with suppress(ValueError):  # Reject a shift under which the logits cannot be fitted.
            objective, log_evidence = _refine_shift(build_objective, structure, shift, dataset)
            if objective.shift is None or log_evidence > min_log_evidence:
                return objective
    return None if unshifted_fit is None else build_objective(structure, None)


def _refine_shift(
    build_objective: Callable[[Structure, Tensor | None], AffineObjective],
    structure: Structure,
    shift: Tensor | None,
    dataset: Dataset,
) -> tuple[AffineObjective, float]:
    """Add to `shift` any bias that favors a wide prior. Return the objective and log evidence."""
    objective = build_objective(structure, shift)
    gains, complexities = objective.compute_bias_evidence(_BIAS_STDS)
    complexities[1:] += _WIDE_PRIOR_LOG_ODDS
    index = int((gains - complexities).argmax())
    if index == 0:
        return objective, gains[0] - complexities[0] - objective.initial_loss

    del objective  # Frees its features.
    objective = build_objective("bias", shift)
    fit = objective.minimize(_BIAS_STDS[index], _SLOPE_STD)
    bias, weight = fit.values["bias"], fit.values["weight"]
    penalty = objective.get_bias_precision(_BIAS_STDS[index]) * bias.square().sum().item() / 2
    shift = fit.values["shift"] + bias * fit.result.temperature / (1 + weight).clamp(min=0.1)
    shift = _normalize_shift(shift, objective.statistics, dataset)
    del objective
    objective = build_objective(structure, shift)
    return objective, -objective.initial_loss - penalty - complexities[index]


def _build_objective(
    dataset: Dataset,
    sample_ratio: float,
    unshifted_fit: Fit | None,
    structure: Structure,
    shift: Tensor | None,
) -> AffineObjective:
    """Return the objective of the logits plus `shift`, at a temperature fitted to them."""
    if shift is None and unshifted_fit is not None:
        return AffineObjective(dataset, structure, unshifted_fit, sample_ratio, None)
    assert shift is not None
    dataset = dataset.shift_logits(shift)
    fit = dataset.fit_temperature()
    if fit.result.status == "converged":  # A separable fit is already regularized.
        loss_ratio = _SEPARABLE_LOSS_SCALE / max(_sum_loss(fit, sample_ratio), 1)
        factor = min(1 + loss_ratio**2, _MAX_TEMPERATURE_FACTOR)
        lower, upper = fit.result.interval
        temperature, interval = fit.result.temperature * factor, (lower, upper * factor)
        fit = fit._replace(result=replace(fit.result, temperature=temperature, interval=interval))
    return AffineObjective(dataset, structure, fit, sample_ratio, shift)


def _sum_loss(fit: Fit, sample_ratio: float) -> float:
    return fit.result.nll_after * fit.result.n_samples * sample_ratio


def _normalize_shift(shift: Tensor, statistics: ClassStatistics, dataset: Dataset) -> Tensor:
    """Set the shift of the absent classes to 0, which in a softmax is the median of the others."""
    if not dataset.is_sigmoid:
        shift = shift - shift[~statistics.is_absent & (statistics.row_counts > 0)].median()
    return shift.masked_fill(statistics.is_absent, 0)


def _remove_affine_advice(message: str) -> Message:
    advice_items = Message(AFFINE_ADVICE).parts
    return Message(*(item for item in Message(message).parts if item not in advice_items))


def _build_absent_class_warnings(statistics: ClassStatistics, is_sigmoid: bool) -> tuple[str, ...]:
    """Return one warning that lists the absent classes, or no warning."""
    indices = statistics.is_absent.nonzero()[:, 0].tolist()
    if not indices:
        return ()
    listing = ", ".join(map(str, indices[:_MAX_LISTED_CLASS_COUNT]))
    if len(indices) > _MAX_LISTED_CLASS_COUNT:
        listing += f" and {len(indices) - _MAX_LISTED_CLASS_COUNT:,} more"
    cause = (
        "lacks either positives or negatives of label" if is_sigmoid else "has no target of class"
    )
    return (f"the data {cause} {listing}, so only the temperature is applied to it",)
