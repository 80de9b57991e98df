import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import oracles
from support.samples import approx_relative, generate_multiclass_data, generate_multilabel_data

from tempscale_torch import evaluate
from tempscale_torch.evaluation.ece_variants import sum_by_index

VARIANTS = ["adaptive_ece", "classwise_ece", "smooth_ece"]


@pytest.mark.parametrize("row_count", [100, 1001, 4096])
def test_sum_by_index_equals_a_one_hot_product(row_count, device):
    index, values = torch.randint(3, (row_count,)), torch.rand(2, row_count, dtype=torch.float64)
    actual = sum_by_index(index.to(device), values.to(device), 3)
    torch.testing.assert_close(actual.cpu(), values @ torch.eye(3).double()[index])


def test_adaptive_and_classwise_ece_match_their_definitions(device):
    logits, target = generate_multiclass_data(3000, 6)
    report = evaluate(logits.to(device), target, extra=VARIANTS)
    probs = softmax(oracles.to_float64_array(logits), axis=1)
    labels = oracles.encode_one_hot(target, 6)
    residuals = (probs - labels)[np.arange(3000), probs.argmax(1)]
    bin_residuals = residuals[probs.max(1).argsort()].reshape(15, -1).mean(1)
    assert report.adaptive_ece == approx_relative(abs(bin_residuals).mean())
    class_errors = [
        oracles.compute_binned_error(*columns, np.ones(3000), 15)[0]
        for columns in zip(probs.T, labels.T, strict=True)
    ]
    assert report.classwise_ece == approx_relative(np.mean(class_errors))
    soft_label_report = evaluate(logits, labels, extra=VARIANTS)
    assert soft_label_report.get_metrics() == approx_relative(report.get_metrics())
    assert evaluate(logits, target).smooth_ece is None


def test_multilabel_classwise_ece_is_the_mean_of_the_binary_errors():
    logits, target = generate_multilabel_data(1000, 3)
    label_errors = [
        oracles.compute_report(*columns, sigmoid=True)["ece"]
        for columns in zip(logits.T, target.T, strict=True)
    ]
    report = evaluate(logits, target, task="multilabel", extra=VARIANTS)
    assert report.classwise_ece == approx_relative(np.mean(label_errors))


def test_adaptive_ece_of_tied_calibrated_rows_is_zero():
    logits = torch.tensor([[0.9, 0.1]] * 100).log()
    assert evaluate(logits, [0] * 90 + [1] * 10, extra=VARIANTS).adaptive_ece < 1e-6


@pytest.mark.parametrize("temperature", [0.6, 1, 1.5])
def test_smooth_ece_matches_relplot(temperature):
    relplot = pytest.importorskip("relplot")
    logits, target = generate_multiclass_data(5000, 5, temperature, spread=1.2)
    confidence, predicted = logits.double().softmax(1).max(1)
    expected = relplot.smECE(confidence.numpy(), (predicted == target).double().numpy())
    report = evaluate(logits, target, extra="smooth_ece")
    assert report.smooth_ece == pytest.approx(expected, abs=3e-4)


def test_smooth_ece_conserves_the_weight_at_a_confidence_of_one():
    report = evaluate([[99.0, 0]] * 10, [0] * 7 + [1] * 3, extra="smooth_ece")
    assert report.smooth_ece == approx_relative(0.3)
