"""Probability thresholds with a guaranteed accuracy, precision or recall."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..chunking import get_chunk_row_count
from ..data.block_builder import iterate_blocks
from ..data.conversion import Array, convert_to_tensor
from ..data.rows import SIGMOID_TASKS, Rows, Task, build_rows
from ..data.validation import validate_dataset, validate_logits
from ..errors import Message, Parameter
from ..numerics import Float64Array, cast_to_compute_dtype
from ..scaling import divide_logits, validate_temperature
from ..statistics import compute_binomial_cdf, compute_tail_exponent
from .row_metrics import compute_row_metrics

Goal = Literal["accuracy", "precision", "recall"]

# The ratio between the row counts of consecutive candidate thresholds.
_GROWTH_FACTOR = 1.01
# A threshold is the score of a row times this factor, so that a float32 softmax accepts that row
# and its ties. Rounding could otherwise reject a whole group of tied rows.
_ROUNDING_FACTOR = 1 - 1e-6
# Bounds the float64 copy of the logits in `compute_mask`.
_MAX_CHUNK_ELEMENT_COUNT = 1 << 20


@dataclass(frozen=True)
class Threshold:
    """The result of `select_threshold`. The metrics describe the rows that it was selected on.

    Attributes:
        threshold: The minimum probability of an accepted prediction, a predicted positive or a
            class in a prediction set. If no other value reaches the goal, it is inf for accuracy
            and precision, and 0 for recall.
        coverage: The fraction of rows that are accepted, are predicted positive or have a
            non-empty prediction set.
        accuracy: The fraction of those rows that are correct; NaN if there are none.
        precision: Equal to `accuracy` for predicted positives; otherwise None.
        recall: The fraction of positives that are predicted positive, or of prediction sets that
            contain the target. None if `goal` is "accuracy".
        mean_set_size: The mean class count of a prediction set; otherwise None.
        goal: The guaranteed metric. `goal_value` is its guaranteed minimum.
        temperature: The argument of `select_threshold`, as are `level`, `task` and `class_dim`.
            None in a pickle of release 0.2.0, which did not record these arguments.
    """

    threshold: float
    coverage: float
    accuracy: float
    precision: float | None = None
    recall: float | None = None
    mean_set_size: float | None = None
    goal: Goal = "accuracy"
    goal_value: float | None = None
    level: float | None = None
    temperature: float | None = None
    task: Task = "multiclass"
    class_dim: int = -1

    def compute_mask(self, logits: Array) -> Tensor:
        """Apply the threshold, with the task, class axis and temperature it was selected with.

        Args:
            logits: New rows, unscaled and in the layout that `select_threshold` received.

        Returns:
            A boolean `(N,)` tensor of accepted rows or predicted positives. For prediction sets,
            a boolean `(N, C)` tensor of the classes in each set.
        """
        if self.temperature is None:
            raise ValueError(
                "this Threshold does not record its temperature, task and class_dim. Call "
                "select_threshold again, or set them with "
                "dataclasses.replace(threshold, temperature=..., task=..., class_dim=...)"
            )
        logits = convert_to_tensor(logits, "logits")
        if logits.numel():
            validate_logits(logits, self.task, self.class_dim, are_probabilities=False)
        is_sigmoid = self.task in SIGMOID_TASKS
        if logits.squeeze().ndim > 1 if is_sigmoid else logits.shape[self.class_dim] == 1:
            raise ValueError(
                f"a Threshold of task={self.task!r} needs {'' if is_sigmoid else 'more than '}one "
                f"logit per row, got logits {tuple(logits.shape)}"
            )
        logits = logits.reshape(-1, 1) if is_sigmoid else logits.movedim(self.class_dim, -1)
        chunks = _iterate_probs(logits, self.temperature, self.task)
        if self.mean_set_size is not None:
            return torch.cat([probs >= self.threshold for probs in chunks]).view(logits.shape)
        scores = (probs.amax(1) if self.goal == "accuracy" else probs[:, 1] for probs in chunks)
        return torch.cat([score >= self.threshold for score in scores]).view(logits.shape[:-1])

    def to_dict(self) -> dict[str, Any]:
        """Return all fields as built-in Python types."""
        return asdict(self)

    def __str__(self) -> str:
        requirement = f"{self.goal}={self.goal_value} at level={self.level}"
        if self.threshold == math.inf:
            requirement = requirement if self.level else "the accuracy"
            return f"no threshold reaches {requirement}: use more rows or a lower {self.goal}"
        if self.goal == "recall" and self.threshold == 0:
            return f"only a threshold of 0 reaches {requirement}: use more rows or a lower recall"
        condition = f">= {self.threshold:.8g}"
        if self.recall is None:
            return (
                f"confidence {condition} keeps {100 * self.coverage:.1f} % of the rows, "
                f"of which {100 * self.accuracy:.2f} % are correct"
            )
        if self.mean_set_size is None:
            return (
                f"probability {condition} predicts {100 * self.coverage:.3g} % of the rows "
                f"positive, with precision {self.precision:.4f} and recall {self.recall:.4f}"
            )
        return (
            f"probability {condition} gives prediction sets of {self.mean_set_size:.2f} classes on "
            f"average, of which {100 * self.recall:.2f} % contain the target"
        )


@torch.inference_mode()
def select_threshold(
    logits: Array,
    target: Array,
    *,
    accuracy: float | None = None,
    precision: float | None = None,
    recall: float | None = None,
    level: float = 0.95,
    temperature: float | Tensor = 1.0,
    task: Task = "multiclass",
    class_dim: int = -1,
    ignore_index: int | None = -100,
    sample_weight: Array | None = None,
) -> Threshold:
    """Select a threshold on the probabilities of `logits / T` that guarantees one goal.

    With probability `level`, the goal holds on new rows from the same distribution. The rows must
    be independent. Pass exactly one of `accuracy`, `precision` and `recall`, between 0 and 1. The
    arguments that are not listed here are those of `evaluate`.

    Args:
        accuracy: The minimum accuracy of the rows whose confidence reaches the threshold.
        precision: The minimum precision of the positive class, for `task="binary"`.
        recall: The minimum recall of the positive class, for `task="binary"`. For multiclass, the
            minimum fraction of prediction sets that contain the target.
        level: The confidence level of the guarantee, between 0 and 1.
        sample_weight: May only exclude rows, with 0 or False.

    Raises:
        ValueError: For data that the guarantee does not cover: several rows per example (tokens,
            pixels, labels), soft labels, and unequal weights.

    Example:
        >>> logits = torch.tensor([[5.0, 0.0]] * 500 + [[1.0, 0.0]] * 500)
        >>> threshold = select_threshold(logits, [0] * 800 + [1] * 200, accuracy=0.95)
        >>> threshold.coverage, threshold.compute_mask([[0.0, 6.0], [2.0, 0.0]])
        (0.5, tensor([ True, False]))
    """
    goal, goal_value = _parse_goal(
        {"accuracy": accuracy, "precision": precision, "recall": recall}, level, task
    )
    validate_temperature(temperature)
    temperature, level = float(temperature), float(level)
    rows = build_rows(logits, target, task, class_dim, ignore_index, sample_weight)
    row_indices, scores, outcomes = _compute_scores(rows, goal, temperature)
    if goal == "recall":
        cutoff = _find_recall_cutoff(scores[outcomes == 1], goal_value, level)
    else:
        cutoff = _find_precision_cutoff(scores, outcomes, goal_value, level)

    is_selected = scores >= cutoff
    selected_count, correct_count = int(is_selected.sum()), float(outcomes[is_selected].sum())
    mean_set_size = None
    if goal == "recall" and task not in SIGMOID_TASKS:
        chunks = _iterate_probs(rows.logits, temperature, task)
        set_sizes = torch.cat([(probs >= cutoff).sum(1) for probs in chunks])[row_indices]
        selected_count = int(set_sizes.count_nonzero())
        mean_set_size = int(set_sizes.sum()) / len(scores)
    correct_fraction = correct_count / (selected_count or math.nan)
    return Threshold(
        threshold=cutoff,
        coverage=selected_count / len(scores),
        accuracy=correct_fraction,
        precision=correct_fraction if goal != "accuracy" and task in SIGMOID_TASKS else None,
        recall=None if goal == "accuracy" else correct_count / (float(outcomes.sum()) or math.nan),
        mean_set_size=mean_set_size,
        goal=goal,
        goal_value=goal_value,
        level=level,
        temperature=temperature,
        task=task,
        class_dim=int(class_dim),
    )


def _parse_goal(values: dict[Goal, float | None], level: float, task: Task) -> tuple[Goal, float]:
    """Validate the goals and `level`, and return the name and value of the one requested goal."""
    requested = {name: value for name, value in values.items() if value is not None}
    if len(requested) != 1:
        accuracy, precision, recall = map(Parameter, values)
        raise ValueError(
            Message("pass exactly one of ", accuracy, ", ", precision, " and ", recall)
        )
    goal, goal_value = requested.popitem()
    for name, value in ((goal, goal_value), ("level", level)):
        if not isinstance(value, Real | Tensor) or not 0 < value < 1:
            raise ValueError(Message(Parameter(name), f" must be between 0 and 1, got {value!r}"))
    if goal == "precision" and task == "multiclass":
        raise ValueError(
            Message(
                Parameter("precision"),
                " needs ",
                Parameter("task", "binary"),
                " and one logit per row: the positive class's logit minus the negative class's. "
                "For the predictions of all classes, use ",
                Parameter("accuracy"),
            )
        )
    return goal, float(goal_value)


def _compute_scores(
    rows: Rows, goal: Goal, temperature: float
) -> tuple[Tensor, Float64Array, Float64Array]:
    """Validate `rows`, and return the index, score and outcome of each row that is not excluded.

    The score is the probability that the threshold applies to. The outcome is 1 if the row should
    reach the threshold, and 0 otherwise.
    """
    if rows.shape[1:].numel() > 1 or rows.task == "causal_lm":
        raise ValueError(
            "the guarantee needs independent rows, and the tokens, pixels or labels of one example "
            "are correlated. Pass one randomly chosen row per example"
        )
    blocks = list(iterate_blocks(rows))
    logit_evidence = sum(block.logit_evidence for block in blocks)
    validate_dataset(len(blocks), logit_evidence, rows.task in SIGMOID_TASKS)
    weights = [block.weight for block in blocks if block.weight is not None]
    if weights and len(torch.cat(weights).unique()) > 1:
        raise ValueError(
            Message(
                "the guarantee needs rows of equal weight: ",
                Parameter("sample_weight"),
                " may only be 0 or 1",
            )
        )
    row_indices = torch.cat([block.get_flat_indices() for block in blocks])
    if rows.target.is_floating_point() and rows.target[row_indices].frac().any():
        raise ValueError("the guarantee needs one class per row, but target contains soft labels")

    columns = []
    for block in blocks:
        metrics = compute_row_metrics(block, 1 / temperature)
        score, outcome = metrics.confidence, metrics.outcome
        if goal == "accuracy" and rows.task in SIGMOID_TASKS:
            score, outcome = score.maximum(1 - score), metrics.correct
        elif goal == "recall" and rows.task not in SIGMOID_TASKS:
            score, outcome = (-metrics.nll).exp(), torch.ones_like(outcome)
        columns.append(torch.stack([score, outcome]))
    scores, outcomes = torch.cat(columns, 1).cpu().numpy()
    return row_indices, scores, outcomes


def _iterate_probs(logits: Tensor, temperature: float, task: Task) -> Iterator[Tensor]:
    """Yield chunks of float64 class probabilities; `(n, 2)` in a sigmoid task."""
    chunk_row_count = get_chunk_row_count(_MAX_CHUNK_ELEMENT_COUNT, logits.shape[-1])
    for chunk in logits.reshape(-1, logits.shape[-1]).split(chunk_row_count):
        scaled = divide_logits(cast_to_compute_dtype(chunk).double(), temperature)
        if task in SIGMOID_TASKS:
            yield torch.cat([-scaled, scaled], 1).sigmoid_()
        else:
            yield scaled.softmax(1)


def _find_recall_cutoff(positive_scores: Float64Array, recall: float, level: float) -> float:
    """Return the highest threshold with a guaranteed `recall`: an order statistic of the scores.

    The score of rank m (ascending, from 0) exceeds the true `1 - recall` quantile only if at most m
    scores are below that quantile, and their count is binomial.
    """
    row_count = len(positive_scores)
    valid_rank_count = bisect.bisect_right(
        range(row_count),
        1 - level,
        key=lambda rank: compute_binomial_cdf(rank, row_count, 1 - recall),
    )
    if not valid_rank_count:
        return 0.0
    return float(np.sort(positive_scores)[valid_rank_count - 1]) * _ROUNDING_FACTOR


def _find_precision_cutoff(
    scores: Float64Array, outcomes: Float64Array, precision: float, level: float
) -> float:
    """Return a low threshold above which the mean outcome is guaranteed to reach `precision`.

    1. Sort by descending score. For the first k rows, a binomial test (Clopper-Pearson) rejects a
       true mean below `precision` if they contain improbably few errors.
    2. Test increasing k in a fixed order. A test that passes hands its significance level on to
       the next one; a test that fails forfeits it (Wiens' fallback procedure). The probability of
       passing any invalid k is then at most the sum of the levels that were allocated.
    3. Tests at small k have little power, and tests at large k miss small valid subsets. So
       allocate `1 - level` equally to starting points that approximately double in k.
    """
    order = np.argsort(-scores)
    scores = scores[order]
    # k rows without an error have a p-value of `precision^k`.
    start_count = max(1, round(math.log2(len(scores) / math.log(1 - level, precision))))
    start_significance = (1 - level) / start_count
    min_count = min(math.ceil(math.log(start_significance, precision)), len(scores))
    step_count = math.ceil(math.log(len(scores) / min_count, _GROWTH_FACTOR))
    ranks = np.geomspace(min_count, len(scores), step_count + 1).round().astype(int)
    cutoffs = np.unique(scores[ranks - 1])[::-1] * _ROUNDING_FACTOR
    selected_counts = np.searchsorted(-scores, -cutoffs, "right")  # Includes ties.
    starts = np.geomspace(min_count, max(min_count, len(scores) // 2), start_count).round()
    allocations = np.bincount(np.searchsorted(selected_counts, starts), minlength=len(cutoffs))
    error_counts = np.cumsum(1 - outcomes[order])[selected_counts - 1]
    # The Chernoff bound passes most tests without the slower exact p-value.
    observed = np.maximum(1 - error_counts / selected_counts, precision)
    p_value_bounds = np.exp(-compute_tail_exponent(selected_counts, observed, precision)).tolist()

    lowest_cutoff, significance = math.inf, 0.0
    for index, allocation in enumerate(allocations.tolist()):
        significance += allocation * start_significance
        if significance and (
            p_value_bounds[index] <= significance
            or compute_binomial_cdf(
                int(error_counts[index]), int(selected_counts[index]), 1 - precision
            )
            <= significance
        ):
            lowest_cutoff = float(cutoffs[index])
        else:
            significance = 0.0
    return lowest_cutoff
