"""`select_threshold` and `Threshold`."""

import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, logit, ndtr, softmax
from scipy.stats import binom
from support.samples import approx_relative, generate_multiclass_data

from tempscale_torch import Threshold, select_threshold
from tempscale_torch.evaluation import thresholds

LOGITS, TARGET = generate_multiclass_data(400, 4)
PREVALENCE, SEPARATION = 0.05, 3.0
PRIOR_LOGIT = logit(PREVALENCE) - SEPARATION**2 / 2


def generate_rare_positives(row_count, seed=0):
    """Return calibrated binary logits of two unit Gaussians `SEPARATION` apart, and targets."""
    generator = np.random.default_rng(seed)
    target = generator.random(row_count) < PREVALENCE
    return PRIOR_LOGIT + SEPARATION * generator.normal(SEPARATION * target), target


def compute_population_metrics(threshold):
    """Return the exact precision and recall of `threshold` on `generate_rare_positives`."""
    feature = (logit(min(threshold, 1)) - PRIOR_LOGIT) / SEPARATION
    recall, false_positive_rate = ndtr(SEPARATION - feature), ndtr(-feature)
    positive_rate = PREVALENCE * recall + (1 - PREVALENCE) * false_positive_rate
    return {"precision": PREVALENCE * recall / positive_rate if recall else 1, "recall": recall}


@pytest.mark.parametrize(
    ("goal", "other_metric"), [("precision", "recall"), ("recall", "precision")]
)
def test_binary_goal_is_missed_at_most_one_minus_level(goal, other_metric):
    results = []
    for seed in range(200):
        data = generate_rare_positives(3000, seed)
        threshold = select_threshold(*data, task="binary", level=0.8, **{goal: 0.8})
        results.append(compute_population_metrics(threshold.threshold))
    miss_count = sum(result[goal] < 0.8 for result in results)
    assert 5 <= miss_count <= binom.ppf(0.99, 200, 0.2)
    assert np.mean([result[other_metric] for result in results]) >= 0.65  # The optimum is 0.75.


def test_prediction_sets_miss_recall_at_close_to_one_minus_level():
    logits, target = generate_multiclass_data(100_000, 5)
    target_probs = softmax(logits.numpy() / 1.7, 1)[range(len(target)), target]
    miss_count = 0
    for seed in range(1, 201):
        data = generate_multiclass_data(500, 5, seed=seed)
        threshold = select_threshold(*data, recall=0.9, level=0.8, temperature=1.7)
        miss_count += np.mean(target_probs >= threshold.threshold) < 0.9
    assert 20 <= miss_count <= binom.ppf(0.99, 200, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("row_count", "accuracy"), [(5000, 0.95), (2000, 0.9), (20000, 0.99)])
def test_accuracy_is_guaranteed_with_near_optimal_coverage(row_count, accuracy):
    # At T = 1.7 the logits are calibrated, so the confidence is the probability of being correct.
    logits = generate_multiclass_data(400_000, 5, spread=5)[0]
    confidence = (logits / 1.7).softmax(1).amax(1).double().sort(descending=True).values
    prefix_accuracy = confidence.cumsum(0) / torch.arange(1, len(confidence) + 1)
    accepted_counts = []
    for seed in range(1, 201):
        data = generate_multiclass_data(row_count, 5, seed=seed, spread=5)
        threshold = select_threshold(*data, accuracy=accuracy, temperature=1.7)
        accepted_counts.append(int((confidence >= threshold.threshold).sum()))
    optimal_count = int((prefix_accuracy >= accuracy).sum())
    assert np.mean(np.array(accepted_counts) > optimal_count) <= 0.06
    assert np.mean(accepted_counts) >= 0.85 * optimal_count


def test_precision_threshold_is_found_despite_errors_among_the_highest_scores():
    target = torch.cat([torch.arange(300) % 4 > 0, torch.ones(1700), torch.zeros(18_000)])
    threshold = select_threshold(
        torch.linspace(9, -9, 20_000), target, precision=0.9, task="binary"
    )
    assert threshold.recall == 1


@pytest.mark.parametrize("row_count", [29, 100, 1000])
def test_recall_threshold_is_the_binomial_order_statistic(row_count):
    logits = np.linspace(-40, 3, row_count)  # The lowest probabilities are far below 1e-6.
    threshold = select_threshold(logits, np.ones(row_count), recall=0.9, task="binary")
    rank = np.flatnonzero(binom.cdf(range(row_count), row_count, 0.1) <= 0.05)[-1]
    assert threshold.threshold == approx_relative(expit(logits[rank]))
    assert threshold.recall == (row_count - rank) / row_count


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("goal", ["accuracy", "precision", "recall"])
def test_binary_mask_and_metrics_match_their_definitions(goal, shape):
    logits, target = generate_rare_positives(5000)
    options = {goal: 0.995 if goal == "accuracy" else 0.8, "temperature": 2, "task": "binary"}
    threshold = select_threshold(logits.reshape(shape), target, **options)
    expected = expit((abs(logits) if goal == "accuracy" else logits) / 2) >= threshold.threshold
    assert threshold.compute_mask(logits.reshape(shape)).tolist() == expected.tolist()
    assert 0 < threshold.coverage == expected.mean() < 1
    if goal == "accuracy":
        assert threshold.accuracy == ((logits > 0) == target)[expected].mean()
        assert threshold.precision is threshold.recall is None
        assert f"keeps {100 * threshold.coverage:.1f} % of the rows" in str(threshold)
    else:
        assert threshold.precision == threshold.accuracy == target[expected].mean()
        assert threshold.recall == expected[target].mean()
        assert f"precision {threshold.precision:.4f} and recall" in str(threshold)
    stricter = select_threshold(logits, target, level=0.9999, **options)
    assert (stricter.threshold - threshold.threshold) * (-1 if goal == "recall" else 1) > 0


@pytest.mark.parametrize("class_dim", [0, 1])
@pytest.mark.parametrize("goal", ["accuracy", "recall"])
def test_multiclass_mask_and_metrics_match_their_definitions(goal, class_dim, device, monkeypatch):
    monkeypatch.setattr(thresholds, "_MAX_CHUNK_ELEMENT_COUNT", 300)
    logits = LOGITS.movedim(1, class_dim).to(device)
    threshold = select_threshold(logits, TARGET, temperature=3, class_dim=class_dim, **{goal: 0.85})
    sets = softmax(LOGITS.double().numpy() / 3, 1) >= threshold.threshold
    expected = sets if goal == "recall" else sets.any(1)
    assert threshold.compute_mask(logits).tolist() == expected.tolist()
    assert threshold.coverage == sets.any(1).mean() > 0
    if goal == "recall":
        assert threshold.recall == sets[range(400), TARGET].mean()
        assert threshold.mean_set_size == sets.sum(1).mean()
        assert f"sets of {threshold.mean_set_size:.2f} classes" in str(threshold)


@pytest.mark.parametrize("goal", ["accuracy", "recall"])
def test_excluded_rows_and_one_hot_targets_do_not_change_the_threshold(goal):
    expected = select_threshold(LOGITS[100:], TARGET[100:], **{goal: 0.8}).to_dict()
    is_valid = torch.arange(400) >= 100
    logits = LOGITS.where(is_valid[:, None], math.nan)
    for target, sample_weight in [
        (TARGET.where(is_valid, -100), None),
        (torch.eye(4)[TARGET], is_valid),
    ]:
        actual = select_threshold(logits, target, sample_weight=sample_weight, **{goal: 0.8})
        assert actual.to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_prediction_sets_exclude_masked_classes(dtype):
    threshold = select_threshold(LOGITS, TARGET, recall=0.9, temperature=1e12)
    logits = torch.tensor([[1, 0, torch.finfo(dtype).min, -math.inf]], dtype=dtype)
    assert threshold.compute_mask(logits).tolist() == [[True, True, False, False]]


@pytest.mark.parametrize(("row_count", "error_count"), [(1, 0), (58, 0), (1000, 200)])
def test_unreachable_accuracy_accepts_no_row(row_count, error_count):
    logits = [[30.0, 0]] * row_count  # Tied rows cannot be separated.
    threshold = select_threshold(logits, torch.arange(row_count) < error_count, accuracy=0.95)
    assert (threshold.threshold, threshold.coverage) == (math.inf, 0)
    assert math.isnan(threshold.accuracy) and not threshold.compute_mask(logits).any()
    assert "no threshold reaches accuracy=0.95 at level=0.95" in str(threshold)


def test_minimum_row_count_without_errors_reaches_the_accuracy():
    assert select_threshold([[30.0, 0]] * 59, [0] * 59, accuracy=0.95).coverage == 1


@pytest.mark.parametrize("positive_count", [0, 28])
def test_recall_with_too_few_positives_predicts_every_row_positive(positive_count):
    logits, target = torch.linspace(5, -5, 100), torch.arange(100) < positive_count
    threshold = select_threshold(logits, target, recall=0.9, task="binary")
    assert threshold.threshold == 0 and threshold.compute_mask(logits).all()
    assert "only a threshold of 0 reaches recall=0.9" in str(threshold)


def test_float32_softmax_accepts_the_tied_rows_that_set_the_threshold():
    for max_logit in torch.linspace(3, 5, 30):
        logits = torch.tensor([[max_logit, 0.3, 0]] * 300 + [[0.5, 0.3, 0]] * 100)
        threshold = select_threshold(logits, [0] * 300 + [1] * 100, accuracy=0.9)
        assert (logits.softmax(1).amax(1) >= threshold.threshold).sum() == 300
        assert threshold.coverage == 0.75


@pytest.mark.parametrize(
    ("logits", "target", "options", "message"),
    [
        (LOGITS.view(4, 10, 10, 4), TARGET.view(4, 10, 10), {}, "independent rows"),
        (LOGITS, TARGET, {"task": "causal_lm"}, "independent rows"),
        (LOGITS, LOGITS > 0, {"task": "multilabel"}, "independent rows"),
        (LOGITS, LOGITS.softmax(1), {}, "soft labels"),
        (LOGITS[:, 0], LOGITS[:, 1].sigmoid(), {"task": "binary"}, "soft labels"),
        (LOGITS, TARGET, {"sample_weight": TARGET + 1}, "equal weight"),
        (LOGITS.softmax(1), TARGET, {}, "probabilities"),
        (LOGITS, TARGET, {"accuracy": 95}, "accuracy must be between"),
        (LOGITS, TARGET, {"accuracy": None, "recall": "0.9"}, "recall must be between"),
        (LOGITS, TARGET, {"level": 1}, "level must be between"),
        (LOGITS, TARGET, {"temperature": 0}, "temperature must be positive"),
        (LOGITS, TARGET, {"accuracy": None}, "exactly one of accuracy, precision and recall"),
        (LOGITS, TARGET, {"recall": 0.9}, "exactly one of"),
        (LOGITS, TARGET, {"accuracy": None, "precision": 0.9}, "precision needs task='binary'"),
    ],
)
def test_select_threshold_rejects_unsupported_input(logits, target, options, message):
    with pytest.raises(ValueError, match=message):
        select_threshold(logits, target, **{"accuracy": 0.9} | options)


@pytest.mark.parametrize(
    ("task", "logits", "message"),
    [
        ("multiclass", LOGITS.softmax(1), "probabilities"),
        ("multiclass", [[0, 1.0], [math.nan, 0]], "NaN"),
        ("multiclass", [[-math.inf, -math.inf]], "every class is masked"),
        ("multiclass", LOGITS[:, :1], "one logit per row"),
        ("binary", LOGITS[:, :2], "one logit per row"),
        ("binary", LOGITS[:, 0].sigmoid(), "probabilities"),
        ("binary", [math.nan], "NaN"),
    ],
)
def test_compute_mask_rejects_invalid_logits(task, logits, message):
    with pytest.raises(ValueError, match=message):
        Threshold(0.9, 0.5, 0.95, temperature=1, task=task).compute_mask(logits)


@pytest.mark.parametrize(
    ("task", "shape", "expected_shape"),
    [("multiclass", (0, 4), (0,)), ("multiclass", (4,), ()), ("binary", (1, 1), (1,))],
)
def test_compute_mask_accepts_an_empty_batch_and_a_single_row(task, shape, expected_shape):
    threshold = Threshold(0.9, 0.5, 0.95, temperature=1, task=task)
    assert threshold.compute_mask(torch.full(shape, 3.0)).shape == expected_shape


def test_threshold_round_trips_through_json_and_pickle():
    threshold = select_threshold(LOGITS, TARGET, recall=np.float32(0.9), temperature=torch.ones(1))
    assert Threshold(**json.loads(json.dumps(threshold.to_dict()))) == threshold
    assert pickle.loads(pickle.dumps(threshold)) == threshold


def test_threshold_without_a_recorded_temperature_raises_until_it_is_set():
    legacy = Threshold.__new__(Threshold)  # As unpickling a Threshold of release 0.2.0 does.
    vars(legacy).update(threshold=0.9, coverage=0.5, accuracy=0.95)
    assert "keeps 50.0 %" in str(legacy) and legacy.to_dict()["temperature"] is None
    with pytest.raises(ValueError, match="does not record its temperature"):
        legacy.compute_mask(LOGITS)
    mask = replace(legacy, temperature=2).compute_mask([[5.0, 0], [4, 0]])
    assert mask.tolist() == [True, False]
