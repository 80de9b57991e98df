"""The `FitResult` of an optimum: its confidence interval, and the tests against two baselines.

1. The standard error of log T is the sandwich estimate, `sqrt(squared_gradient_sum) / curvature`.
2. For independent rows of weight 1 from a calibrated model, those two sums are equal. Their ratio,
   the design effect, is the weight that is equivalent to one such row. It accounts for weights,
   soft labels and correlated rows at once.
3. Let the gain be the loss of a uniform distribution minus the fitted loss. If the targets are
   independent of the logits, `sqrt(2 * gain / design effect)` is a half-normal variable.

The second baseline ignores the logits and predicts the label frequencies.
"""

import math

import numpy as np
import torch

from ...chunking import iterate_row_slices
from ...data.block import Block
from ...data.tiling import get_tile_row_count
from ...errors import Message, Parameter
from ...numerics import Float64Array
from ...statistics import compute_student_quantile
from ..result import MIN_EXAMPLE_COUNT, Fit, FitResult, NoOptimumError, is_clear_improvement
from .objective import Totals
from .solver import Optimum

# Random targets exceed this z-score once in 700 trials. The weakest real model tested reaches 5 on
# 400 rows and 2 on 100, which sets the effective row counts from which a lower one warns or raises.
_MIN_Z_SCORE = 3
_WARNING_ROW_COUNT, _ERROR_ROW_COUNT = 150, 500
# The comparison with the label frequencies needs this many misclassified rows. It exempts constant
# logits that scale to those frequencies, whose NLL equals the entropy within the tolerance.
_MIN_MISCLASSIFIED_COUNT, _ENTROPY_TOLERANCE = 10, 1e-4
# With a mean weight above this or below its inverse, squared weights leave the range of float64.
_MAX_MEAN_WEIGHT = 1e100
# The labels of a larger block, which only a GPU has, are subsampled for counting.
_MAX_COUNTED_ROW_COUNT = 1 << 18

# The last part of the messages about uninformative logits. The affine fit removes it.
AFFINE_ADVICE = Message(
    " Scores that rank well but are all too high or too low need a bias, which ",
    Parameter("method", "bias", "AffineScaler"),
    " fits",
)
_LOW_SIGNAL_CAUSES = Message(
    "The usual causes: labels in another order than the model's classes, rows shuffled separately "
    "from their labels, classes on another axis (",
    Parameter("class_dim"),
    "), a missing shift for a language model (",
    Parameter("task", "causal_lm"),
    "), or an untrained model.",
    AFFINE_ADVICE,
)
_NO_OPTIMUM_MESSAGE = Message(
    "the logits predict the target no better than chance, so no temperature can be fitted. ",
    _LOW_SIGNAL_CAUSES,
)


def build_fit_result(
    optimum: Optimum | None,
    totals: Totals,
    *,
    fitted_gap_sum: float,
    unscaled_log_z: float,
    label_counts: Float64Array | None,
    gap_limit: float,
) -> Fit:
    """Return the fit at `optimum`, or raise a `NoOptimumError` that names the likely causes.

    Args:
        optimum: None if the loss decreases monotonically in T.
        fitted_gap_sum: `totals.target_gap_sum`, or the pseudo-error that replaced it.
        unscaled_log_z: The weighted sum of `log Z` at T = 1.
        label_counts: The sum of `count_labels` over the blocks, if available.
        gap_limit: The target gap from which rows were excluded.
    """
    if optimum is None:
        raise NoOptimumError(_NO_OPTIMUM_MESSAGE)
    weight_sum, target_gap_sum = totals.weight_sum, totals.target_gap_sum
    nll_before = (unscaled_log_z + target_gap_sum) / weight_sum
    nll = max(optimum.log_z + optimum.beta * target_gap_sum, 0) / weight_sum
    # A pseudo-error is one more example, with its own gradient.
    pseudo_error_gradient = optimum.beta * (fitted_gap_sum - target_gap_sum)
    gradient_variance = optimum.squared_gradient_sum + pseudo_error_gradient**2
    unbounded_row_count = weight_sum * optimum.curvature / (gradient_variance + 1e-300)
    effective_row_count = min(unbounded_row_count, totals.row_count)

    uniform_nll = totals.uniform_loss / weight_sum
    is_significant = 2 * (uniform_nll - nll) * unbounded_row_count >= _MIN_Z_SCORE**2
    if nll >= uniform_nll or (effective_row_count >= _ERROR_ROW_COUNT and not is_significant):
        raise NoOptimumError(_NO_OPTIMUM_MESSAGE)
    entropy, frequency_nll = _compute_frequency_nlls(label_counts, totals.row_count)
    misclassified_count = effective_row_count * totals.misclassified_weight / weight_sum
    comparison = None
    if not (is_significant and is_clear_improvement(nll, uniform_nll)):
        comparison = f"barely better than chance ({uniform_nll:.4g})"
    elif (
        not is_clear_improvement(nll, frequency_nll)
        and misclassified_count >= _MIN_MISCLASSIFIED_COUNT
        and not math.isclose(nll, entropy, rel_tol=_ENTROPY_TOLERANCE)
    ):
        qualifier = "no" if nll >= frequency_nll else "barely"
        comparison = f"{qualifier} better than the label frequencies ({frequency_nll:.4g})"
    warning = None
    if comparison and effective_row_count >= _WARNING_ROW_COUNT:
        warning = Message(
            f"with an NLL of {nll:.4g}, the scaled model is {comparison}. ", _LOW_SIGNAL_CAUSES
        )

    example_count = int(totals.example_count) if totals.grouped_block_count else None
    standard_error = math.sqrt(gradient_variance) / optimum.curvature
    result = FitResult(
        temperature=1 / optimum.beta,
        interval=_compute_interval(1 / optimum.beta, standard_error, totals, example_count),
        nll_before=nll_before,
        # Rounding must not put the minimum above the loss at T = 1.
        nll_after=min(nll, nll_before) if target_gap_sum else nll,
        n_samples=int(totals.row_count),
        n_impossible=int(totals.excluded_row_count),
        status="converged" if target_gap_sum else "separable",
        n_examples=example_count,
    )
    baseline = min(uniform_nll, frequency_nll)
    return Fit(result, build_fit_warnings(result, gap_limit), warning, baseline, gap_limit)


def _compute_interval(
    temperature: float, standard_error: float, totals: Totals, example_count: int | None
) -> tuple[float, float]:
    """Return the 95 % interval of `temperature`, from the `standard_error` of its logarithm."""
    # The misclassified rows dominate the squared gradients, so they bound the degrees of freedom.
    error_rate = totals.misclassified_weight / totals.weight_sum
    degrees_of_freedom = max(round(totals.row_count * error_rate), 1)
    if example_count is not None:
        if example_count < MIN_EXAMPLE_COUNT:
            return 0.0, math.inf
        # The gradients of the examples sum to 0, which removes one degree of freedom.
        degrees_of_freedom = min(degrees_of_freedom, example_count - 1)
        standard_error *= math.sqrt(example_count / (example_count - 1))
    quantile = compute_student_quantile(degrees_of_freedom)
    factor = math.exp(min(abs(quantile * standard_error), 100))
    return temperature / factor, temperature * factor


def build_fit_warnings(result: FitResult, gap_limit: float) -> tuple[str, ...]:
    """Return the warnings about excluded rows and separable data."""
    messages = []
    if result.n_impossible:
        distance = f", or lies more than {gap_limit:,.0f} below the largest logit"
        messages.append(
            f"{result.n_impossible:,} rows were excluded from the fit: their target class is masked"
            f"{distance * (gap_limit < math.inf)}, so its probability is 0 at every temperature"
        )
    if result.status == "separable":
        messages.append(
            f"none of these {result.n_samples:,} rows is misclassified, so they do not determine "
            "T. It was fitted as if half a row were. Fit on more data, held out from training"
        )
    return tuple(messages)


def validate_mean_weight(totals: Totals) -> None:
    mean_weight = totals.weight_sum / totals.row_count
    if not 1 / _MAX_MEAN_WEIGHT < mean_weight < _MAX_MEAN_WEIGHT:
        raise ValueError(
            f"sample_weight must have a mean between 1e-100 and 1e100, got {mean_weight:.3g}. Only "
            "the ratios of the weights matter, so divide them by the largest"
        )


def build_underflow_error(totals: Totals) -> ValueError:
    """Return the error for an optimum at which the loss is too small to compute."""
    mean_gap = totals.target_gap_sum / (totals.misclassified_weight or 1)
    return ValueError(
        "the range of sample_weight, or of the soft labels, is too wide: the misclassified rows "
        f"have {totals.misclassified_weight / totals.weight_sum:.0e} of the weight, and a mean "
        f"target gap of {mean_gap:.0e}. Increase the smallest values, or set them to 0"
    )


def count_labels(block: Block) -> Float64Array:
    """Return the weight of each class, `(1, C)`. In a sigmoid task it is `(2, labels)`: the weight
    of each label's negatives and positives."""
    if block.label_count:
        assert block.target is not None
        targets = block.scatter_rows(block.apply_weights(block.target)).view(-1, block.label_count)
        label_weights: torch.Tensor | int = len(targets)
        if block.weight is not None or block.index is not None:
            label_weights = block.scatter_rows(block.get_weights()).view_as(targets).sum(0)
        positives = targets.sum(0)
        return torch.stack([label_weights - positives, positives]).cpu().numpy()
    if block.target is None:
        weight = block.get_weights()
        tile_row_count = get_tile_row_count(block.max_logit.device, block.class_count)
        row_slices = iterate_row_slices(len(block), tile_row_count)
        sums = [weight[row_slice] @ block.get_soft_labels(row_slice) for row_slice in row_slices]
        return torch.stack(sums).sum(0, keepdim=True).cpu().numpy()
    # Counted on the host, since a GPU would need atomics.
    subset = slice(None, None, len(block) // _MAX_COUNTED_ROW_COUNT | 1)
    target = block.target[subset].cpu().numpy()
    weights = None if block.weight is None else block.weight[subset].cpu().numpy()
    counts = np.bincount(target, weights, block.class_count).astype(np.float64)
    return counts[None] * (len(block) / len(target))


def _compute_frequency_nlls(
    label_counts: Float64Array | None, row_count: float
) -> tuple[float, float]:
    """Return the entropy of the labels, and the leave-one-out NLL of their frequencies.

    The entropy underestimates that NLL with many classes and few rows. The leave-one-out estimate
    uses Witten-Bell smoothing: one pseudo-count per observed class is distributed over all classes,
    up to 0.5 each. Both are inf without `label_counts`.
    """
    if label_counts is None:
        return math.inf, math.inf
    # Each column is one distribution.
    counts = label_counts if len(label_counts) == 2 else label_counts.T
    counts = counts * (row_count / counts.sum())
    is_observed = counts > 0
    observed_counts = counts[is_observed]
    column_sums = np.broadcast_to(counts.sum(0), counts.shape)[is_observed]
    pseudo_count = min(is_observed.mean(), 0.5)
    held_out_probs = (np.maximum(observed_counts - 1, 0) + pseudo_count) / (
        np.maximum(column_sums - 1, 0) + pseudo_count * len(counts)
    )
    entropy = -observed_counts @ np.log(observed_counts / column_sums) / row_count
    return float(entropy), float(-observed_counts @ np.log(held_out_probs) / row_count)
