"""`select_threshold` against MAPIE at the same level, on simulated data.

Each row reports how often the goal is missed on the population, the mean of the metric that is
traded against the goal, and the median time per selection.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from common import format_comparison, format_time, print_header, print_row
from mapie.risk_control import BinaryClassificationController
from scipy.special import expit, logit, softmax

from tempscale_torch import select_threshold

LEVEL = 0.95
TRIAL_COUNT = 200
POPULATION_ROW_COUNT = 2_000_000
GENERATOR = np.random.default_rng(0)

Sample = tuple[np.ndarray, np.ndarray]


class Case(NamedTuple):
    name: str
    generate_sample: Callable[[int], Sample]
    row_count: int
    goal: str
    goal_value: float


def generate_binary(prevalence: float, separation: float, noise: float, row_count: int) -> Sample:
    """Return calibrated logits of two Gaussians; a fraction `noise` of positives is flipped."""
    features = GENERATOR.normal(separation * (GENERATOR.random(row_count) < prevalence))
    probs = (1 - noise) * expit(logit(prevalence) + separation * (features - separation / 2))
    return logit(probs.clip(max=1 - 1e-15)), GENERATOR.random(row_count) < probs


def generate_multiclass(row_count: int) -> Sample:
    """Return calibrated logits of 5 classes, and targets."""
    logits = GENERATOR.normal(0, 4, (row_count, 5))
    return logits, (logits + GENERATOR.gumbel(size=logits.shape)).argmax(1)


def convert_to_binary(sample: Sample, goal: str) -> Sample:
    """Return each row's score and outcome, on which the goal is a binary precision or recall."""
    logits, target = sample
    if logits.ndim == 1:
        return expit(logits), target
    probs = softmax(logits, 1)
    if goal == "accuracy":
        return probs.max(1), probs.argmax(1) == target
    return probs[np.arange(len(target)), target], np.ones(len(target), bool)


def select_with_library(sample: Sample, case: Case) -> float:
    task = "binary" if sample[0].ndim == 1 else "multiclass"
    return select_threshold(
        *sample, task=task, level=LEVEL, **{case.goal: case.goal_value}
    ).threshold


def select_with_mapie(sample: Sample, case: Case) -> float:
    """Return MAPIE's least conservative valid threshold."""
    is_recall = case.goal == "recall"
    scores, outcomes = convert_to_binary(sample, case.goal)
    default_grid = np.linspace(0, 0.99, 100)
    controller = BinaryClassificationController(
        lambda scores: np.stack([1 - scores, scores], 1),
        "recall" if is_recall else "precision",
        case.goal_value,
        LEVEL,
        # With a candidate above every score, MAPIE finds no valid precision threshold at all.
        list_predict_params=default_grid[default_grid <= scores.max()],
    )
    with warnings.catch_warnings(action="ignore"):  # It warns if no threshold is valid.
        valid = controller.calibrate(scores, outcomes).valid_predict_params
    return valid.max(initial=0) if is_recall else valid.min(initial=np.inf)


def compute_population_metrics(
    population: Sample, goal: str, thresholds: np.ndarray
) -> tuple[np.ndarray, str, np.ndarray]:
    """Return the goal metric per threshold, and the name and values of the competing metric."""
    scores, outcomes = convert_to_binary(population, goal)
    positive_count = outcomes.sum()
    true_counts = positive_count - np.searchsorted(np.sort(scores[outcomes]), thresholds)
    counts = len(scores) - np.searchsorted(np.sort(scores), thresholds)
    precision = np.where(counts, true_counts / counts.clip(min=1), 1)
    recall = true_counts / positive_count
    if goal == "accuracy":
        return precision, "coverage", counts / len(scores)
    if goal == "precision":
        return precision, "recall", recall
    if population[0].ndim == 1:
        return recall, "precision", precision
    probs = np.sort(softmax(population[0], 1), None)
    return recall, "set size", (len(probs) - np.searchsorted(probs, thresholds)) / len(scores)


def run_case(case: Case) -> None:
    thresholds, durations = np.empty((2, 2, TRIAL_COUNT))
    for trial in range(TRIAL_COUNT):
        sample = case.generate_sample(case.row_count)
        for index, select in enumerate((select_with_library, select_with_mapie)):
            start = time.perf_counter()
            thresholds[index, trial] = select(sample, case)
            durations[index, trial] = time.perf_counter() - start
    population = case.generate_sample(POPULATION_ROW_COUNT)
    achieved, metric_name, metric = compute_population_metrics(population, case.goal, thresholds)
    library_time, mapie_time = map(statistics.median, durations)
    print_row(
        f"{case.name}, {case.row_count:,} rows",
        f"{case.goal} {case.goal_value}",
        "{:.1%}; {:.1%}".format(*(achieved < case.goal_value).mean(1)),
        "{} {:.3f}; {:.3f}".format(metric_name, *metric.mean(1)),
        f"{format_time(library_time)}; {format_comparison(mapie_time, library_time)}",
    )


def main() -> None:
    print_header("data", "goal", "missed: ours; MAPIE", "ours; MAPIE", "time: ours; MAPIE")
    rare = "1.8 % positive", partial(generate_binary, 0.018, 3, 0)
    noisy = "30 % positive, noisy labels", partial(generate_binary, 0.3, 3, 0.05)
    multiclass = "5 classes", generate_multiclass
    for case in [
        Case(*rare, 2000, "precision", 0.5),
        Case(*rare, 20_000, "precision", 0.8),
        Case(*noisy, 5000, "precision", 0.9),
        Case(*rare, 5000, "recall", 0.9),
        Case(*noisy, 5000, "recall", 0.9),
        Case(*multiclass, 2000, "accuracy", 0.95),
        Case(*multiclass, 2000, "recall", 0.9),
    ]:
        run_case(case)


if __name__ == "__main__":
    main()
