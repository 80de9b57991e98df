"""`evaluate`: the calibration report of precomputed logits."""

from collections.abc import Iterable

from torch import Tensor

from ..data.conversion import Array
from ..data.rows import Task, build_rows, move_small_rows_to_host
from .accumulator import MetricAccumulator
from .ece_variants import ExtraMetric
from .report import CalibrationReport


def evaluate(
    logits: Array,
    target: Array,
    *,
    temperature: float | Tensor = 1.0,
    n_bins: int = 15,
    extra: ExtraMetric | Iterable[ExtraMetric] = (),
    task: Task = "multiclass",
    class_dim: int = -1,
    ignore_index: int | None = -100,
    sample_weight: Array | None = None,
) -> CalibrationReport:
    """Measure how well `softmax(logits / T)` is calibrated.

    The arguments that are not listed here are those of `fit_temperature`.

    Args:
        temperature: The T that divides the logits.
        n_bins: The number of confidence bins.
        extra: Optional metrics: "adaptive_ece", "classwise_ece", "smooth_ece".

    Example:
        >>> import torch
        >>> logits = torch.tensor([[0.9, 0.1]] * 4).log()
        >>> round(evaluate(logits, [0, 0, 0, 1]).ece, 4)
        0.15
    """
    rows = build_rows(logits, target, task, class_dim, ignore_index, sample_weight)
    accumulator = MetricAccumulator(task, n_bins, extra, temperature)
    accumulator.add_rows(move_small_rows_to_host(rows))
    return accumulator.compute_report()
