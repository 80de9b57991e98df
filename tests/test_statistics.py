"""The distribution functions, and the report fields that separate noise from miscalibration."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from support.samples import approx_relative, generate_multiclass_data, load_real_logits

from tempscale_torch import evaluate
from tempscale_torch.statistics import (
    compute_binomial_cdf,
    compute_student_quantile,
    compute_wilson_interval,
)


@pytest.mark.parametrize("probability", [1e-4, 0.05, 0.5, 0.999])
@pytest.mark.parametrize("trial_count", [1, 59, 300, 10**6])
def test_binomial_cdf_matches_scipy(trial_count, probability):
    distribution = stats.binom(trial_count, probability)
    for event_count in map(int, distribution.ppf([1e-12, 0.05, 0.5, 0.6, 0.999, 1])):
        actual = compute_binomial_cdf(event_count, trial_count, probability)
        assert actual == approx_relative(distribution.cdf(event_count), 1e-6)


@pytest.mark.parametrize("degrees_of_freedom", [4, 10, 1000])
def test_student_quantile_matches_scipy(degrees_of_freedom):
    expected = stats.t.ppf(0.975, degrees_of_freedom)
    assert compute_student_quantile(degrees_of_freedom) == approx_relative(expected, 1e-3)


@pytest.mark.parametrize("event_count", [0, 7, 20])
def test_wilson_interval_matches_scipy(event_count):
    expected = stats.binomtest(event_count, 20).proportion_ci(method="wilson")
    assert compute_wilson_interval(event_count / 20, 20) == pytest.approx(tuple(expected))


@pytest.mark.slow
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("row_count", "logit_scale", "n_bins"),
    [(40, 3, 15), (500, 3, 15), (500, 30, 15), (500, 3, 1), (3000, 6, 100)],
)
def test_ece_floor_is_the_mean_ece_of_a_calibrated_model(
    row_count, logit_scale, n_bins, is_weighted
):
    logits = generate_multiclass_data(row_count, 10, 1, spread=logit_scale)[0]
    weight = 0.5 + torch.rand(row_count) if is_weighted else None
    targets = logits.softmax(1).multinomial(1000, True).T
    reports = [evaluate(logits, target, n_bins=n_bins, sample_weight=weight) for target in targets]
    assert reports[0].ece_floor == approx_relative(np.mean([report.ece for report in reports]), 0.1)


def test_ece_floor_accounts_for_unequal_confidences_in_a_bin():
    probs = torch.tensor([0.02, 0.98]).repeat(2000)
    report = evaluate(probs.logit(), torch.bernoulli(probs), task="binary", n_bins=1)
    assert report.ece_floor == approx_relative(math.sqrt(2 / math.pi * 0.02 * 0.98 / 4000), 1e-3)


def test_calibrated_classes_are_not_listed_as_miscalibrated():
    reports = [evaluate(*generate_multiclass_data(3000, 200, 1, seed)) for seed in range(40)]
    assert np.mean([bool(report.miscalibrated) for report in reports]) <= 0.05


def test_repeated_rows_of_an_example_are_not_evidence_of_miscalibration():
    data = generate_multiclass_data(60, 3, 1)
    report = evaluate(*(tensor[:, None].repeat_interleave(500, 1) for tensor in data))
    assert not report.miscalibrated


def test_500_imagenet_rows_have_a_high_ece_floor_and_no_miscalibrated_class(data_directory):
    logits, target, is_validation = load_real_logits(data_directory, "imagenet_resnet18_a1")
    report = evaluate(logits[~is_validation], target[~is_validation])
    assert report.ece_floor == approx_relative(0.037, 0.1) and not report.miscalibrated
