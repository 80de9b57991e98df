import json
import math

import numpy as np
import pytest
import torch
from support import oracles
from support.samples import (
    approx_relative,
    generate_multiclass_data,
    generate_multilabel_data,
    load_real_logits,
)

from tempscale_torch import AdaptiveScaler, CalibrationWarning, cross_validate, model_selection
from tempscale_torch.evaluation.cross_validation import MethodScore


@pytest.fixture
def temperature_only(monkeypatch):
    monkeypatch.setattr(model_selection, "_MAX_LOGIT_COUNT", 0)


def test_simplest_sufficient_method_is_recommended(device):
    calibrated = cross_validate(*generate_multiclass_data(2000, 4, 1))
    assert calibrated.recommended == "none" and calibrated.scaler().temperature == 1
    logits, target = generate_multiclass_data(2000, 4, 3, seed=1)
    assert cross_validate(logits, target).recommended == "temperature"
    biased_logits = logits + torch.tensor([4.0, 0, -3, 0])
    assert cross_validate(biased_logits.to(device), target).recommended == "bias"


@pytest.mark.parametrize(
    ("excess", "excess_error", "group_count", "expected"),
    [
        (0.019, 0.02, 1000, "temperature"),
        (0.021, 0.02, 1000, "bias"),
        (0.039, 0.02, 99, "temperature"),  # Two standard errors on few groups.
        (0.041, 0.02, 99, "bias"),
        (0.0009, 0.0001, 1000, "temperature"),  # Under 1 nat in total.
        (0.11, 0.2, 1000, "bias"),  # Over 10 % of the NLL.
    ],
)
def test_recommendation_follows_the_documented_margin(excess, excess_error, group_count, expected):
    best_score = MethodScore(1 - excess, *[0] * 7)
    scores = {
        "temperature": best_score._replace(nll=1, excess=excess, excess_error=excess_error),
        "bias": best_score,
    }
    assert model_selection._recommend_method(scores, 1000, group_count) == expected


def test_sigmoid_task_omits_the_matrix():
    scores = cross_validate(*generate_multilabel_data(500, 3), task="multilabel").scores
    assert list(scores) == ["none", "temperature", "adaptive", "bias", "vector"]


def test_scaler_is_an_independent_copy_of_the_fit_on_all_rows():
    logits, target = generate_multiclass_data(3000, 6, 1)
    logits = logits * (1 + 0.6 * torch.randn(3000, 1)).exp()
    comparison, model = cross_validate(logits, target), torch.nn.Identity()
    scaler = comparison.scaler(model)
    assert comparison.recommended == scaler.result.method == "adaptive" and scaler.model is model
    torch.testing.assert_close(scaler(logits), AdaptiveScaler().fit_logits(logits, target)(logits))
    scaler(logits).sum().backward()
    assert comparison.scaler().log_temperature.grad is None


@pytest.mark.usefixtures("temperature_only")
def test_leave_one_out_scores_match_the_oracle():
    logits, target = generate_multiclass_data(40, 3, 4)
    comparison = cross_validate(logits, target, folds=40)
    training_masks = ~torch.eye(40, dtype=torch.bool)
    temperatures = [oracles.fit_temperature(logits[mask], target[mask]) for mask in training_masks]
    scaled = logits / torch.tensor(temperatures)[:, None]
    gains = oracles.compute_losses(logits, target) - oracles.compute_losses(scaled, target)
    expected, score = oracles.compute_report(scaled, target), comparison.scores["temperature"]
    assert list(comparison.scores) == ["none", "temperature"]
    assert score[:4] == approx_relative([expected[name] for name in score._fields[:4]], 1e-4)
    assert (score.gain, score.gain_error) == approx_relative(
        (gains.mean(), gains.std(ddof=1) / 40**0.5), 1e-4
    )
    assert comparison.scores["none"].excess == approx_relative(score.gain) and score.excess == 0
    assert f"recommended: {comparison.recommended} (40 folds" in str(comparison)
    assert json.loads(json.dumps(comparison.to_dict()))["folds"] == 40


@pytest.mark.usefixtures("temperature_only")
@pytest.mark.parametrize(
    "convert_ids",
    [torch.as_tensor, np.ndarray.tolist, lambda ids: [f"patient {index}" for index in ids]],
)
def test_leave_one_group_out_weighted_scores_match_the_oracle(convert_ids, device):
    logits, target = generate_multiclass_data(90, 3, 4)
    weight, group_ids = 0.1 + torch.rand(90) ** 3, np.arange(90) ** 2 % 17 * 1000
    group_masks = [torch.tensor(group_ids == group_id) for group_id in np.unique(group_ids)]
    scaled, group_count = logits.clone(), len(group_masks)
    for mask in group_masks:
        scaled[mask] /= oracles.fit_temperature(logits[~mask], target[~mask], weight[~mask])
    losses = oracles.compute_losses(scaled, target)
    gains = oracles.compute_losses(logits, target) - losses
    fractions = oracles.to_float64_array(weight / weight.sum())
    residuals = [(fractions * (gains - fractions @ gains))[mask].sum() for mask in group_masks]
    standard_error = np.linalg.norm(residuals) * math.sqrt(group_count / (group_count - 1))
    score = cross_validate(
        logits.to(device),
        target,
        groups=convert_ids(group_ids),
        folds=group_count,
        sample_weight=weight,
    ).scores["temperature"]
    expected = fractions @ losses, fractions @ gains, standard_error
    assert (score.nll, score.gain, score.gain_error) == approx_relative(expected, 1e-4)


@pytest.mark.usefixtures("temperature_only")
def test_groups_of_sequences_equal_groups_of_their_rows():
    logits, target = generate_multiclass_data(600, 3, 3)
    target[:40] = -100
    group_ids = torch.arange(60) // 4
    by_sequence = cross_validate(logits.view(60, 10, 3), target.view(60, 10), groups=group_ids)
    by_row = cross_validate(logits, target, groups=group_ids.repeat_interleave(10))
    assert by_sequence.scores["temperature"] == approx_relative(by_row.scores["temperature"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be from 2 to the 60 rows"),
        ({"groups": [0, 1]}, r"groups must have shape \(60,\)"),
        ({"groups": np.zeros((60, 2))}, r"groups must have shape \(60,\)"),
        ({"groups": [0, 1, 2] * 20}, "from 2 to the 3 distinct values of groups, got 5"),
        ({"groups": [*range(59), math.nan]}, "groups must contain .* got nan"),
        ({"groups": ["a"] * 59 + [None]}, "groups must contain .* got None"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(*generate_multiclass_data(60, 3), **options)


def test_folds_depend_only_on_the_seed():
    logits, target = generate_multiclass_data(300, 3)
    rng_state, comparison = torch.get_rng_state(), cross_validate(logits, target)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert comparison == cross_validate(logits, target) != cross_validate(logits, target, seed=1)


def test_ignored_and_masked_rows_do_not_change_the_scores():
    logits, target = generate_multiclass_data(300, 3)
    padded_logits = torch.cat([torch.tensor([[math.nan] * 3, [0, 0, -math.inf]]), logits])
    with pytest.warns(CalibrationWarning, match="masked"):
        actual = cross_validate(padded_logits, [-100, 2, *target.tolist()]).scores["matrix"]
    assert actual.nll == approx_relative(cross_validate(logits, target).scores["matrix"].nll)


def test_folds_without_an_optimum_give_finite_scores():
    comparison = cross_validate([[2.0, 0]] * 3, [0, 0, 1], folds=3)
    assert all(math.isfinite(score.nll) for score in comparison.scores.values())


@pytest.mark.parametrize("name", ["sst2_gpt2", "agnews_gpt2"])
@pytest.mark.parametrize("row_count", [32, 100])
def test_bias_is_recommended_for_a_prompted_model_on_few_rows(data_directory, name, row_count):
    logits, target, _ = load_real_logits(data_directory, name)
    subsamples = torch.randperm(len(target)).split(row_count)[:9]
    methods = [cross_validate(logits[rows], target[rows]).recommended for rows in subsamples]
    assert methods.count("bias") >= 7, methods
