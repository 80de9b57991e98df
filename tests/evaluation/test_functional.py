import json
import math

import pytest
import torch
from scipy.stats import binomtest
from support import oracles
from support.samples import approx_relative, generate_multiclass_data, generate_multilabel_data
from torchmetrics.functional import calibration_error

from tempscale_torch import evaluate, plot_reliability


def assert_metrics_close(report, expected):
    assert {name: getattr(report, name) for name in expected} == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("use_soft_labels", [False, True])
@pytest.mark.parametrize("shape", [(500, 3), (70000, 5), (700, 1000)])
def test_softmax_report_matches_the_oracle(shape, use_soft_labels, device):
    logits, target = generate_multiclass_data(*shape)
    target = (logits / 2 + torch.randn(shape)).double().softmax(1) if use_soft_labels else target
    weight = torch.rand(shape[0])
    report = evaluate(logits.to(device), target, temperature=1.3, n_bins=7, sample_weight=weight)
    assert_metrics_close(report, oracles.compute_report(logits, target, 1.3, weight, 7))
    assert report.perplexity == approx_relative(math.exp(report.nll))


def test_sigmoid_report_matches_the_oracle(device):
    logits, target = generate_multilabel_data(30000, 3)
    report = evaluate(logits.to(device), target, temperature=1.3, task="multilabel")
    assert_metrics_close(report, oracles.compute_report(logits, target, 1.3, sigmoid=True))
    positive_rates = [label_report.accuracy for label_report in report.per_class.values()]
    assert positive_rates == approx_relative(target.mean(0).tolist())


def test_ece_matches_torchmetrics():
    logits, target = generate_multiclass_data(3000, 10, temperature=0.8)
    expected = calibration_error(logits.softmax(1), target, "multiclass", num_classes=10)
    assert evaluate(logits, target).ece == approx_relative(expected.item(), 1e-4)
    logits, target = generate_multilabel_data(3000, 1, temperature=0.7)
    expected = calibration_error(logits.sigmoid(), target.long(), "binary")
    assert evaluate(logits, target, task="binary").ece == approx_relative(expected.item(), 1e-4)


def test_confidence_of_one_is_in_the_last_bin(device):
    logits = torch.tensor([[0.95, 0.05], [1, 0]], device=device).log().clamp(min=-200)
    assert evaluate(logits, [0, 1], n_bins=10).ece == approx_relative(0.475)


def test_logits_in_the_unit_interval_are_not_treated_as_probabilities(device):
    logits = torch.tensor([[0.9, 0.1, 0.8]], device=device)
    expected = evaluate(logits + 5, [0]).get_metrics()
    assert evaluate(logits, [0]).get_metrics() == approx_relative(expected)


def test_sums_over_many_rows_do_not_lose_precision(device):
    logits = torch.tensor([[0.9, 0.1]], device=device).log().expand(10**6, 2)
    target = torch.arange(10**6) % 10 == 0
    assert evaluate(logits, target).ece < 1e-6
    float16_data = logits[:70000].half(), target[:70000]
    assert_metrics_close(evaluate(*float16_data), oracles.compute_report(*float16_data))


def test_nll_of_a_confident_row_does_not_round_to_zero(any_backend_device):
    logits = torch.tensor([[8.0, 0, -4]], device=any_backend_device)
    assert evaluate(logits, [0], temperature=0.25).nll == approx_relative(1.2664e-14, 1e-4)


def test_ties_predict_the_first_class_and_masked_targets_give_infinite_nll(device):
    logits = torch.tensor([[1, 3, 3], [0, -math.inf, 1], [-math.inf] * 3], device=device)
    assert_metrics_close(evaluate(logits[:1], [1]), oracles.compute_report(logits[:1], [1]))
    extra = ["adaptive_ece", "classwise_ece", "smooth_ece"]
    report = evaluate(logits, [1, 1, 0], extra=extra)
    assert report.nll == report.perplexity == math.inf and report.accuracy == approx_relative(1 / 3)
    assert all(math.isfinite(getattr(report, name)) for name in ["brier", "ece", *extra])


def test_report_identifies_the_overconfident_class():
    logits, target = generate_multiclass_data(6000, 4, temperature=1)
    logits[:, 2] += 3
    report = evaluate(logits, target)
    assert max(report.per_class, key=lambda index: report.per_class[index].gap) == 2
    assert report.per_class[2].count == (logits.argmax(1) == 2).sum()
    assert "class 2       over-confident" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()


def test_bin_interval_matches_the_wilson_interval_of_scipy():
    bins = evaluate(*generate_multiclass_data(6000, 4)).bins
    assert len(bins) == 15 and bins[0].accuracy is None
    binomial = binomtest(round(bins[-1].accuracy * bins[-1].count), int(bins[-1].count))
    assert bins[-1].interval == approx_relative(tuple(binomial.proportion_ci(method="wilson")))


@pytest.mark.parametrize(
    ("name", "value"), [("n_bins", 0), ("n_bins", 2.5), ("temperature", 0), ("extra", "x")]
)
def test_invalid_option_raises_an_error(name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        evaluate(*generate_multiclass_data(5, 2), **{name: value})


def test_two_reports_are_plotted_on_the_same_axes():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    data = generate_multiclass_data(2000, 5)
    before, after = evaluate(*data), evaluate(*data, temperature=1.7)
    axes = plot_reliability(before, label="raw")
    assert plot_reliability(after, ax=axes, label="scaled") is axes
    (count_axes,) = axes.child_axes
    accuracies = [report_bin.accuracy for report_bin in after.bins if report_bin.count]
    assert list(axes.lines[-1].get_ydata()) == accuracies
    assert [patch.get_data().values.sum() for patch in count_axes.patches] == [2000, 2000]
    assert len(axes.collections) == len(axes.get_legend().texts) == 2
    pyplot.close(axes.figure)
