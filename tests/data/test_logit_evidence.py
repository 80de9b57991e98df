"""Probabilities that are passed as logits raise an error, and logits that resemble them do not."""

import math

import pytest
import torch
from support import oracles
from support.samples import (
    REAL_SET_METRICS,
    approx_relative,
    generate_multiclass_data,
    generate_multilabel_data,
    load_real_logits,
)

from tempscale_torch import TemperatureScaler, evaluate, fit_temperature
from tempscale_torch.data.block_builder import validate_probabilities
from tempscale_torch.data.logit_evidence import compute_logits
from tempscale_torch.data.rows import build_rows

LOGITS, TARGET = generate_multiclass_data(400, 4, spread=1)
PROBS = LOGITS.softmax(1)
LABEL_MASS = torch.linspace(0.01, 0.9, 400)[:, None]
UNNORMALIZED_PROBS = {
    "constant_mass": 0.4 * PROBS,
    "variable_mass": LABEL_MASS * PROBS,
    "tiny_mass": 1e-6 * PROBS,
    "percentages": 100 * PROBS,
}
LOSSY_PROBS = {
    "integer_percentages": (100 * PROBS).round(),
    "confident_integer_percentages": (100 * (9 * LOGITS).softmax(1)).round(),
    "bfloat16_percentages": (100 * PROBS).bfloat16(),
    "two_decimals": generate_multiclass_data(400, 50)[0].softmax(1).round(decimals=2),
    "truncated": PROBS.where(PROBS > 0.2, 0),
    "almost_uniform": (0.01 * LOGITS).softmax(1),
    "almost_uniform_bfloat16": (0.01 * LOGITS).softmax(1).bfloat16(),
    "one_hot": torch.eye(4)[TARGET],
}
BOTH_REMEDIES = r"Pass probs\.log\(\) instead.*logits - logits\.max\(\)"


@pytest.mark.parametrize("function", [fit_temperature, evaluate])
@pytest.mark.parametrize("name", UNNORMALIZED_PROBS | LOSSY_PROBS)
def test_probabilities_raise_an_error_with_both_remedies(function, name, device):
    with pytest.raises(ValueError, match=BOTH_REMEDIES):
        function((UNNORMALIZED_PROBS | LOSSY_PROBS)[name].to(device), TARGET)


@pytest.mark.parametrize("name", UNNORMALIZED_PROBS)
def test_each_remedy_gives_the_optimum_of_its_interpretation(name):
    values = UNNORMALIZED_PROBS[name]
    validate_probabilities(build_rows(values, TARGET, "multiclass", -1, -100))
    as_probabilities = fit_temperature(compute_logits(values, "multiclass"), TARGET)
    assert as_probabilities.temperature == approx_relative(oracles.fit_temperature(LOGITS, TARGET))
    assert as_probabilities.nll_before == approx_relative(
        oracles.compute_losses(LOGITS, TARGET).mean()
    )
    as_logits = fit_temperature(values - values.max(), TARGET)
    assert as_logits.temperature == approx_relative(oracles.fit_temperature(values, TARGET))


def test_a_batch_that_resembles_cosines_does_not_decide_for_the_dataset():
    batches = [(torch.full((1, 4), 0.2), TARGET[:1]), (LABEL_MASS * PROBS, TARGET)]
    with pytest.raises(ValueError, match=BOTH_REMEDIES):
        TemperatureScaler().evaluate(batches)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("deviation", [0.01, 0.05])
@pytest.mark.parametrize("class_count", [2, 3, 4, 10])
def test_cosine_similarities_are_fitted(class_count, deviation, scale):
    noise, target = generate_multiclass_data(300, class_count, temperature=1, spread=1)
    cosines = scale * (0.25 + deviation * noise)
    expected = oracles.fit_temperature(cosines, target)
    assert fit_temperature(cosines, target).temperature == approx_relative(expected)


@pytest.mark.parametrize("row", [[0.0, 0.0], [0.01, 0.0], [100.0, 0.0], [3.0, 1.0], [0.5, -0.1]])
def test_small_non_negative_logits_are_evaluated(row):
    expected = math.log1p(math.exp(row[1] - row[0]))
    assert evaluate([row] * 4, [0] * 4).nll == pytest.approx(expected, abs=1e-7)


def test_sigmoid_scores_in_the_unit_interval_are_fitted_after_the_suggested_scaling():
    logits, target = generate_multilabel_data(300, 1)
    scores = logits.sigmoid()
    with pytest.raises(ValueError, match=r"torch\.logit\(probs\).*multiply them by 100"):
        evaluate(scores, target, task="binary")
    expected = oracles.compute_report(scores, target, sigmoid=True)["nll"]
    report = evaluate(100 * scores, target, task="binary", temperature=100)
    assert report.nll == approx_relative(expected)


@pytest.mark.parametrize("values", [LOGITS, PROBS.log(), 2 * PROBS, 50 * PROBS])
def test_declared_probabilities_with_invalid_values_raise_an_error(values):
    with pytest.raises(ValueError, match=r"must be in \[0, 1\].*task='multilabel'"):
        validate_probabilities(build_rows(values, TARGET, "multiclass", -1, -100))


@pytest.mark.parametrize("name", REAL_SET_METRICS)
def test_real_logits_are_accepted_and_their_probabilities_are_not(data_directory, name):
    logits, target, _ = load_real_logits(data_directory, name)
    for scale in (1e-3, 1, 1e3):
        assert evaluate(scale * logits, target).n_samples == len(target)
    for mass in (0.05, 0.5, 0.9, 100):
        with pytest.raises(ValueError, match=BOTH_REMEDIES):
            evaluate(mass * logits.softmax(1), target)
