"""Public model outputs, and the metrics that were published for them."""

import numpy as np
import pytest
import torch
from support import oracles
from support.samples import REAL_SET_METRICS, approx_relative, load_real_logits

from tempscale_torch import AffineScaler, cross_validate, evaluate, fit_temperature

pytestmark = pytest.mark.filterwarnings("ignore:.*target class is masked")

# The normalized cross-entropy and the ECE in percent, each before and after scaling.
FERRER_AND_RAMOS_METRICS = {
    "cifar10_resnet20": [0.122, 0.101, 3.9, 0.9],
    "cifar100_vgg19_bn": [0.392, 0.247, 19.7, 4.6],
    "agnews_gpt2": [0.814, 0.797, 18.4, 11.5],
    "sst2_gpt2": [0.917, 0.858, 20.0, 18.9],
    "pneumoniamnist_resnet50": [0.802, 0.394, 7.7, 2.2],
}
# The test NLL of probmetrics' "svs" and "sms".
PROBMETRICS_NLLS = {
    "cifar10_resnet50_focal": {"vector": 0.1700, "matrix": 0.1686},
    "cifar10_resnet20": {"vector": 0.2134, "matrix": 0.2118},
    "cifar100_vgg19_bn": {"vector": 1.1446},
    "agnews_gpt2": {"vector": 0.7280, "matrix": 0.6933},
    "sst2_gpt2": {"vector": 0.3670, "matrix": 0.3581},
    "pneumoniamnist_resnet50": {"vector": 0.2599, "matrix": 0.2605},
}


def load_splits(data_directory, name):
    """Return the logits and targets of the validation split, and those of the test split."""
    logits, target, is_validation = load_real_logits(data_directory, name)
    return [(logits[mask], target[mask]) for mask in (is_validation, ~is_validation)]


@pytest.mark.parametrize(("name", "expected"), REAL_SET_METRICS.items())
def test_metrics_match_the_float64_reference(data_directory, name, expected):
    validation_data, test_data = load_splits(data_directory, name)
    temperature = fit_temperature(*validation_data).temperature
    before, after = evaluate(*test_data), evaluate(*test_data, temperature=temperature)
    actual = (temperature, before.nll, after.nll, before.ece, after.ece)
    assert actual[: len(expected)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", REAL_SET_METRICS)
def test_sorted_scaled_and_rounded_logits_match_the_oracle(data_directory, name):
    logits, target, _ = load_real_logits(data_directory, name)
    target_logits = logits.gather(1, target[:, None])[:, 0]
    order = (target_logits - logits.amax(1)).argsort()[target_logits.isinf().sum() :]
    logits, target = logits[order], target[order]
    variants = logits, logits * 1e-3, logits * 1e3, logits.bfloat16(), (logits * 1e3).bfloat16()
    for variant in variants:
        expected = oracles.fit_temperature(variant, target)
        assert fit_temperature(variant, target).temperature == approx_relative(expected)


def test_ece_matches_mukhoti_2020(data_directory):
    _, test_data = load_splits(data_directory, "cifar10_resnet50_focal")
    eces = [evaluate(*test_data, temperature=temperature).ece for temperature in (1, 1.1)]
    assert [round(100 * ece, 2) for ece in eces] == [1.55, 0.95]


@pytest.mark.parametrize(("name", "expected"), FERRER_AND_RAMOS_METRICS.items())
def test_metrics_match_ferrer_and_ramos_2025(data_directory, name, expected):
    logits, target, _ = load_real_logits(data_directory, name)
    folds = torch.tensor(np.load(data_directory / "logits" / f"{name}.npz")["fold"])
    scaled_logits = logits.clone()
    for fold in folds.unique():
        result = fit_temperature(logits[folds != fold], target[folds != fold])
        scaled_logits[folds == fold] /= result.temperature
    entropy = torch.special.entr(target.bincount() / len(target)).sum().item()
    reports = evaluate(logits, target), evaluate(scaled_logits, target)
    assert [round(report.nll / entropy, 3) for report in reports] == expected[:2]
    assert [round(100 * report.ece, 1) for report in reports] == expected[2:]


@pytest.mark.parametrize("structure", ["vector", "matrix"])
def test_affine_nll_is_no_worse_than_that_of_probmetrics(data_directory, structure):
    nll_ratios = []
    for name, peer_nlls in PROBMETRICS_NLLS.items():
        if structure in peer_nlls:
            validation_data, (logits, target) = load_splits(data_directory, name)
            scaler = AffineScaler(num_classes=logits.shape[1], structure=structure)
            scaler.fit_logits(*validation_data)
            nll_ratios.append(evaluate(scaler(logits), target).nll / peer_nlls[structure])
    assert np.log(nll_ratios).mean() <= 0 and max(nll_ratios) < 1.03


def test_cross_validation_recommends_the_matrix_for_biased_logits(data_directory):
    validation_data, _ = load_splits(data_directory, "agnews_gpt2")
    assert cross_validate(*validation_data).recommended == "matrix"
