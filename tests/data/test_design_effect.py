"""Rows with less information than their count suggests: duplicates, weights, smoothed labels."""

import math
from functools import partial

import pytest
import torch
from support.samples import approx_relative, generate_multiclass_data, generate_multilabel_data
from torch.nn import functional as F

from tempscale_torch import AdaptiveScaler, AffineScaler, evaluate, fit_temperature
from tempscale_torch.data import tiling

pytestmark = pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
parametrize_scalers = pytest.mark.parametrize(
    "create_scaler", [AdaptiveScaler, partial(AffineScaler, num_classes=4)]
)


def duplicate_rows(values):
    """Return each row as an example of 16 equal rows."""
    return values[:, None].expand(-1, 16, *values.shape[1:])


def assert_outputs_close(actual_scaler, expected_scaler, logits):
    torch.testing.assert_close(actual_scaler(logits), expected_scaler(logits), atol=0.02, rtol=0.01)


@parametrize_scalers
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_duplicated_rows_give_the_same_scaler(create_scaler, task, device):
    generate_data = generate_multiclass_data if task == "multiclass" else generate_multilabel_data
    logits, target = generate_data(60, 4)
    logits = logits.to(device)
    actual, expected = (create_scaler(task=task).to(device) for _ in range(2))
    actual.fit_logits(duplicate_rows(logits), duplicate_rows(target))
    assert_outputs_close(actual, expected.fit_logits(logits, target), logits)


@parametrize_scalers
def test_rows_of_negligible_weight_do_not_change_the_scaler(create_scaler):
    logits, target = generate_multiclass_data(2000, 4)
    weight = torch.where(torch.arange(2000) < 60, 1, 1e-7)
    actual = create_scaler().fit_logits(logits, target, sample_weight=weight)
    assert_outputs_close(actual, create_scaler().fit_logits(logits[:60], target[:60]), logits)


@parametrize_scalers
def test_slight_label_smoothing_with_an_absent_class_does_not_change_the_scaler(create_scaler):
    logits, target = generate_multiclass_data(100, 4)
    logits, target = logits[target != 3], target[target != 3]
    actual = create_scaler().fit_logits(logits, 0.99999 * F.one_hot(target, 4) + 0.00001 / 4)
    assert_outputs_close(actual, create_scaler().fit_logits(logits, target), logits)


def test_nll_after_matches_the_scaler_output_with_a_smoothed_absent_class():
    logits, target = generate_multiclass_data(900, 4)
    logits, soft_labels = logits[target != 3], 0.9 * F.one_hot(target[target != 3], 4) + 0.025
    scaler = AffineScaler(num_classes=4).fit_logits(logits, soft_labels)
    assert scaler.bias[3] == 0 and scaler.bias[:3].any()
    expected = F.cross_entropy(scaler(logits), soft_labels).item()
    assert scaler.result.nll_after == approx_relative(expected)


@pytest.mark.parametrize("structure", ["bias", "vector", "matrix"])
def test_affine_parameters_stay_zero_without_a_misclassification(structure):
    logits, _ = generate_multiclass_data(200, 4)
    scaler = AffineScaler(num_classes=4, structure=structure).fit_logits(logits, logits.argmax(1))
    assert not scaler.bias.any() and not scaler.weight.any()


def test_duplicated_rows_give_the_same_report_uncertainty(device):
    logits, target = generate_multiclass_data(200, 4, temperature=1)
    expected = evaluate(logits, target)
    actual = evaluate(duplicate_rows(logits.to(device)), duplicate_rows(target))
    assert actual.ece_floor == approx_relative(expected.ece_floor) and not actual.miscalibrated
    assert actual.bins[-1].interval == approx_relative(expected.bins[-1].interval)


def test_independent_miscalibrated_rows_give_the_same_report_in_any_shape():
    logits, target = generate_multiclass_data(3000, 4)
    expected = evaluate(logits, target)
    actual = evaluate(logits.view(30, 100, 4), target.view(30, 100))
    assert actual.ece_floor == approx_relative(expected.ece_floor)
    assert actual.bins[-1] == expected.bins[-1]


def test_example_split_across_blocks_counts_once(monkeypatch):
    logits, target = generate_multiclass_data(60, 4)
    report, scaler = evaluate(logits, target), AdaptiveScaler().fit_logits(logits, target)
    monkeypatch.setattr(tiling, "get_tile_size", lambda _: 20)  # Blocks of 5 rows.
    duplicates = duplicate_rows(logits), duplicate_rows(target)
    assert evaluate(*duplicates).ece_floor == approx_relative(report.ece_floor)
    assert_outputs_close(AdaptiveScaler().fit_logits(*duplicates), scaler, logits)


def test_duplicated_rows_do_not_trigger_the_significance_error_of_large_datasets():
    logits, target = torch.tensor([[2.0, 0.0]] * 40), (torch.arange(40) < 18).long()
    result = fit_temperature(duplicate_rows(logits), duplicate_rows(target))
    assert result.temperature == approx_relative(2 / math.log(22 / 18))


def test_bias_that_the_fit_removes_causes_no_design_effect():
    # Each image favors one class, whose bias makes the errors of all its pixels correlated.
    logits = torch.randn(6, 1000, 4) + 3 * torch.eye(4)[torch.arange(6) % 4, None]
    target = torch.multinomial(logits.flatten(0, 1).softmax(1), 1).view(6, 1000)
    logits += torch.tensor([1.5, 0, -1.5, 0])
    image_scaler = AffineScaler(num_classes=4).fit_logits(logits, target)
    pixel_scaler = AffineScaler(num_classes=4).fit_logits(logits.flatten(0, 1), target.flatten())
    assert_outputs_close(image_scaler, pixel_scaler, logits)
