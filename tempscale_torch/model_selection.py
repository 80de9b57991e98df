"""Choosing a calibration method by cross-validation."""

import math
import operator
from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from .data.block import Block
from .data.block_builder import iterate_blocks
from .data.conversion import Array
from .data.rows import Rows, Task, build_rows
from .distributed import DistributedContext
from .evaluation.accumulator import MetricAccumulator
from .evaluation.cross_validation import CrossValidation, MethodScore
from .fitting.dataset import Dataset
from .fitting.methods import METHODS, Method, fit_dataset
from .fitting.result import Fit, NoOptimumError
from .scalers.factory import create_scaler

# Above the first limit only "temperature" is compared; above the second, "matrix" is omitted.
_MAX_LOGIT_COUNT, _MAX_MATRIX_CLASS_COUNT = 1 << 26, 100
# Approximates the infinite T of a fold whose training rows are no better than chance.
_UNIFORM_TEMPERATURE = 1e30
# The relative NLL difference that rounding causes between equivalent transforms.
_NLL_TOLERANCE = 1e-5
# A summed NLL that is lower by less than this, in nats, is negligible evidence for a method.
_MIN_LOG_LIKELIHOOD_RATIO = 1.0
# With fewer groups the standard error is noisy, so a method must beat "temperature" by two.
_MIN_RELIABLE_GROUP_COUNT = 100
# A method whose NLL is higher than the lowest by more than this fraction is never recommended.
_MAX_EXCESS_FRACTION = 0.1


def cross_validate(
    logits: Array,
    target: Array,
    *,
    groups: Array | None = None,
    folds: int = 5,
    seed: int = 0,
    n_bins: int = 15,
    task: Task = "multiclass",
    class_dim: int = -1,
    ignore_index: int | None = -100,
    sample_weight: Array | None = None,
) -> CrossValidation:
    """Compare no scaling, temperature, adaptive and affine scaling on held-out folds.

    Folds and standard errors are by example (an entry of the first axis), so the tokens of one
    text or the pixels of one image share a fold. The standard errors are of paired differences.
    The recommendation depends on the NLL only. See `evaluate` for the other arguments.

    Args:
        groups: One id per example, such as a patient's, as integers or strings. The examples of
            a group share a fold, and the standard errors are by group.
        folds: The number of folds.
        seed: The seed of the random assignment to folds.

    Example:
        >>> logits = torch.tensor([[8.0, 0.0], [0.0, 8.0]]).repeat(100, 1)
        >>> cross_validate(logits, [0, 1] * 80 + [1, 0] * 20).recommended
        'temperature'
    """
    rows = build_rows(logits, target, task, class_dim, ignore_index, sample_weight)
    folds, class_count, device = operator.index(folds), rows.logits.shape[-1], rows.logits.device
    example_groups = _encode_groups(groups, rows)
    with torch.inference_mode():
        blocks = list(iterate_blocks(rows))
        dataset = Dataset(blocks, class_count, rows.sigmoid, device, DistributedContext())
        methods, first_fit = _fit_simplest_method(_list_methods(rows), dataset)
        inliers = dataset.select_inliers(first_fit.gap_limit)
        group_indices, group_count = _assign_groups(inliers, example_groups)
        if not 2 <= folds <= group_count:
            unit = "examples (entries of the first axis)" if first_fit.result.n_examples else "rows"
            unit = unit if groups is None else "distinct values of groups"
            raise ValueError(f"folds must be from 2 to the {group_count:,} {unit}, got {folds}")
        generator = torch.Generator().manual_seed(seed)
        group_folds = torch.randperm(group_count, generator=generator, device="cpu") % folds
        scores = _score_methods(
            methods, inliers, group_indices, group_folds.to(device), task, n_bins
        )
        recommended = _recommend_method(scores, first_fit.result.n_samples, group_count)
        first_fit.replace_nll(min(score.nll for score in scores.values())).warn()
        method, fit = next((name for name in methods if name == recommended), None), None
        if method is not None:
            fit = first_fit if method == methods[0] else fit_dataset(dataset, method)
            new_warnings = tuple(text for text in fit.warnings if text not in first_fit.warnings)
            fit._replace(warnings=new_warnings, low_signal_warning=None).warn()
    scaler = create_scaler(
        method or "temperature",
        class_count,
        task=task,
        class_dim=class_dim,
        ignore_index=ignore_index,
        fit=fit,
    )
    return CrossValidation(scores, recommended, folds, first_fit.result.n_samples, scaler)


def _list_methods(rows: Rows) -> tuple[Method, ...]:
    """Return the methods that apply to `rows`, simplest first."""
    if rows.logits.numel() > _MAX_LOGIT_COUNT:
        return ("temperature",)
    has_matrix = not rows.sigmoid and rows.logits.shape[-1] <= _MAX_MATRIX_CLASS_COUNT
    return tuple(method for method in METHODS if has_matrix or method != "matrix")


def _fit_simplest_method(
    methods: tuple[Method, ...], dataset: Dataset
) -> tuple[tuple[Method, ...], Fit]:
    """Drop the leading `methods` that have no optimum. Return the rest, and the first one's fit."""
    try:
        return methods, fit_dataset(dataset, methods[0])
    except NoOptimumError:
        if len(methods) == 1:
            raise
    return _fit_simplest_method(methods[1:], dataset)


def _encode_groups(groups: Array | None, rows: Rows) -> Tensor:
    """Return an integer group id for each example. By default each example is its own group."""
    example_count = len(rows.logits)
    if groups is None:
        return torch.arange(example_count, device=rows.logits.device)
    ids = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups, dtype=object)
    if ids.shape != (example_count,):
        raise ValueError(
            f"groups must have shape ({example_count},), one id for each entry of the first axis "
            f"of logits, got {ids.shape}"
        )
    codes: dict[object, int] = {}
    encoded = [codes.setdefault(group_id, len(codes)) for group_id in ids]
    for group_id in codes:
        if not isinstance(group_id, str | bytes | Real) or group_id != group_id:  # NaN
            raise ValueError(f"groups must contain only integers or strings, got {group_id!r}")
    return torch.tensor(encoded).to(rows.logits.device)


def _assign_groups(dataset: Dataset, example_groups: Tensor) -> tuple[list[Tensor], int]:
    """Return each block's `(n,)` group indices, and the number of groups that have rows."""
    example_indices = torch.cat(
        [block.get_flat_indices() // block.rows_per_example for block in dataset.blocks]
    )
    unique_groups, group_indices = example_groups[example_indices].unique(return_inverse=True)
    return list(group_indices.split([len(block) for block in dataset.blocks])), len(unique_groups)


def _score_methods(
    methods: tuple[Method, ...],
    dataset: Dataset,
    group_indices: list[Tensor],
    group_folds: Tensor,
    task: Task,
    n_bins: int,
) -> dict[str, MethodScore]:
    """Score "none" and `methods` on the out-of-fold rows. `group_folds` has each group's fold."""
    accumulators = {name: MetricAccumulator(task, n_bins) for name in ("none", *methods)}
    group_weights = torch.zeros_like(group_folds, dtype=torch.float64)
    group_losses = {name: torch.zeros_like(group_weights) for name in accumulators}
    for fold in range(int(group_folds.max()) + 1):
        training_set, test_blocks = _split_dataset(dataset, group_indices, group_folds == fold)
        calibrators = {"none": lambda block: (block, 1.0)}
        for method in methods:
            try:
                fit = fit_dataset(training_set, method)
            except NoOptimumError:
                calibrators[method] = lambda block: (block, _UNIFORM_TEMPERATURE)
            else:
                scaler = create_scaler(method, dataset.class_count, task=task, fit=fit)
                calibrators[method] = scaler.calibrate_block
        for block, block_groups in test_blocks:
            group_weights.index_add_(0, block_groups, block.get_weights())
            for name, calibrate_block in calibrators.items():
                row_losses = accumulators[name].add_block(*calibrate_block(block)).nll
                group_losses[name].index_add_(0, block_groups, block.apply_weights(row_losses))

    metrics = {name: accumulator.compute_metrics() for name, accumulator in accumulators.items()}
    best_losses = group_losses[min(metrics, key=lambda name: metrics[name]["nll"])]
    estimate_mean = partial(_estimate_weighted_mean, group_weights)
    return {
        name: MethodScore._make(
            tuple(metrics[name][key] for key in ("nll", "brier", "ece", "accuracy"))
            + estimate_mean(group_losses["none"] - losses)
            + estimate_mean(losses - best_losses)
        )
        for name, losses in group_losses.items()
    }


def _split_dataset(
    dataset: Dataset, group_indices: list[Tensor], is_test_group: Tensor
) -> tuple[Dataset, list[tuple[Block, Tensor]]]:
    """Return the training set, and the test blocks with the group indices of their rows."""
    training_blocks, test_blocks = [], []
    for block, block_groups in zip(dataset.blocks, group_indices, strict=True):
        is_test_row = is_test_group[block_groups]
        training_blocks.append(block.filter_rows(~is_test_row))
        if len(test_block := block.filter_rows(is_test_row)):
            test_blocks.append((test_block, block_groups[is_test_row]))
    return replace(dataset, blocks=list(filter(len, training_blocks))), test_blocks


def _estimate_weighted_mean(group_weights: Tensor, group_sums: Tensor) -> tuple[float, float]:
    """Return a weighted mean and its cluster-robust standard error, from per-group sums."""
    total_weight, group_count = group_weights.sum(), len(group_weights)
    mean = group_sums.sum() / total_weight
    residuals = (group_sums - mean * group_weights) / total_weight
    return mean.item(), residuals.norm().item() * math.sqrt(group_count / (group_count - 1))


def _recommend_method(scores: dict[str, MethodScore], row_count: int, group_count: int) -> str:
    """Return the simplest method whose NLL is not significantly above the lowest."""

    def is_competitive(name: str) -> bool:
        is_noisy = name == "temperature" and group_count < _MIN_RELIABLE_GROUP_COUNT
        score = scores[name]
        margin = min((2 if is_noisy else 1) * score.excess_error, _MAX_EXCESS_FRACTION * score.nll)
        min_margin = max(_MIN_LOG_LIKELIHOOD_RATIO / row_count, _NLL_TOLERANCE * score.nll)
        return score.excess <= max(margin, min_margin)

    return next(filter(is_competitive, scores))
