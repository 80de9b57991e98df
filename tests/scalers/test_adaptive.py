import math
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from support import oracles
from support.samples import (
    approx_relative,
    generate_multiclass_data,
    generate_multilabel_data,
    load_real_logits,
)

from tempscale_torch import (
    AdaptiveScaler,
    CalibrationWarning,
    NoOptimumError,
    TemperatureScaler,
    evaluate,
    fit_temperature,
)
from tempscale_torch.fitting import dataset
from tempscale_torch.fitting.adaptive import objective


def generate_heteroscedastic_data(row_count, class_count=6, seed=0):
    """Return calibrated logits, those logits at a random temperature per row, and targets."""
    calibrated_logits, target = generate_multiclass_data(row_count, class_count, 1, seed)
    noise = torch.randn(row_count, 1, generator=torch.Generator().manual_seed(seed + 99))
    return calibrated_logits, calibrated_logits * (1 + 0.6 * noise).exp(), target


def fit_scaler(logits, target, **options):
    return AdaptiveScaler().fit_logits(logits, target, **options)


def test_fit_corrects_row_dependent_temperatures(device):
    _, logits, target = generate_heteroscedastic_data(8000)
    scaler = fit_scaler(logits.to(device), target)
    assert scaler.result.nll_after == approx_relative(evaluate(scaler(logits), target).nll)
    calibrated_logits, logits, target = generate_heteroscedastic_data(20000, seed=1)
    optimal_nll, baseline_nll = (
        evaluate(calibrated_logits, target).nll,
        fit_temperature(logits, target).nll_after,
    )
    after = scaler.evaluate([(logits.to(device), target)])[1]
    assert (
        after.nll - optimal_nll < 0.5 * (baseline_nll - optimal_nll)
        and baseline_nll > 1.1 * optimal_nll
    )


@pytest.mark.parametrize("cache_size", [0, 1 << 23])
def test_fit_minimizes_the_documented_objective(cache_size, monkeypatch):
    monkeypatch.setattr(objective, "_MAX_CACHED_LOGIT_COUNT", cache_size)
    _, logits, target = generate_heteroscedastic_data(600, 12)
    array = oracles.to_float64_array(logits)
    gaps = (array.max(1, keepdims=True) - array) / oracles.fit_temperature(array, target)
    features = np.log([np.exp(-gaps / 2).sum(1), gaps.mean(1) + 0.1, gaps.std(1) + 0.1]).T
    features = ((features - features.mean(0)) / features.std(0)).clip(-3, 3)
    knots = np.array([0, 0.5, 1.5, 4, 10])

    def calibrate_logits(parameters):
        slopes = np.exp(parameters[:5])
        phi = np.interp(gaps, knots, np.append(0, np.cumsum(slopes[:4] * np.diff(knots))))
        phi += slopes[4] * 10 * np.log(np.maximum(gaps / 10, 1))
        return -phi * np.exp(np.tanh(features @ parameters[5:]))[:, None]

    def compute_objective(parameters):
        slope_penalty = (
            0.05 * parameters[:5] @ parameters[:5] + 0.3 * (np.diff(parameters[:5]) ** 2).sum()
        )
        growth = 1 + (50 / ((logits.argmax(1) != target).sum().item() + 0.5)) ** 2
        return oracles.compute_losses(calibrate_logits(parameters), target).sum() + growth * (
            slope_penalty + 3 * parameters[5:] @ parameters[5:]
        )

    scaler = fit_scaler(logits, target)
    actual = np.append(scaler.log_slopes.detach(), scaler.weight.detach()).astype(float)
    assert compute_objective(actual) - minimize(compute_objective, np.zeros(8)).fun < 0.02
    np.testing.assert_allclose(
        scaler(logits).detach(), calibrate_logits(actual), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_unfitted_scaler_preserves_probabilities(task):
    logits = 100 * torch.randn(50, 7)
    expected = logits - logits.amax(1, keepdim=True) * (task == "multiclass")
    torch.testing.assert_close(AdaptiveScaler(task=task)(logits), expected)


@pytest.mark.parametrize("shape", [(3000, 37), (9, 70001)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_forward_preserves_ranking_and_ties_and_ignores_row_offsets(shape, scale, device):
    scaler = fit_scaler(*generate_heteroscedastic_data(3000)[1:]).to(device)
    logits = (scale * (8 * torch.randn(shape)).bfloat16().float()).to(device)
    with torch.no_grad():
        output = scaler(logits)
    sorted_logits, order = logits.sort()
    assert output.isfinite().all() and torch.equal(output.argmax(1), logits.argmax(1))
    increments, is_tie = output.gather(1, order).diff(), sorted_logits.diff() == 0
    assert (increments >= 0).all() and is_tie.any() and not increments[is_tie].any()
    assert (increments[~is_tie] > 0).float().mean() > 0.95
    torch.testing.assert_close(scaler(logits.double() + 5 * scale), scaler(logits.double()))
    torch.testing.assert_close(scaler(logits[:2]), output[:2])


def test_out_of_distribution_rows_give_finite_logits():
    scaler = fit_scaler(*generate_heteroscedastic_data(3000)[1:])
    output = scaler(torch.tensor([[0.0] * 6, [1e30, 0, 0, 0, 0, -1e8], [1e-20, 0, 0, 0, 0, 0]]))
    assert (
        output.softmax(1)[:, 0].tolist() == approx_relative([1 / 6, 1, 1 / 6])
        and output.isfinite().all()
    )


def test_fit_is_invariant_to_masks_scale_zero_weights_layout_and_outliers():
    _, logits, target = generate_heteroscedastic_data(2000)
    expected = fit_scaler(logits, target)(logits).softmax(1)

    def assert_equivalent(output):
        torch.testing.assert_close(output.softmax(1)[:, :6], expected, atol=2e-3, rtol=0)

    for mask_value in (-math.inf, -1e9, -1e4):
        masked = torch.nn.functional.pad(logits, (0, 2), value=mask_value)
        output = fit_scaler(masked, target)(masked)
        assert output[:, 6:].isneginf().all() == (mask_value < -1e4)
        assert_equivalent(output)
    assert_equivalent(fit_scaler(50 * logits + 3, torch.eye(6)[target])(50 * logits))
    extended, weight = torch.cat([logits, -logits]), (torch.arange(4000) < 2000) * 1e-3
    assert_equivalent(fit_scaler(extended, target.repeat(2), sample_weight=weight)(logits))
    images = logits.view(40, 50, 6).mT
    scaler = AdaptiveScaler(class_dim=1).fit(
        zip(images.split(7), target.view(40, 50).split(7), strict=True)
    )
    assert_equivalent(scaler(images).mT.flatten(0, 1))
    data_with_outlier = (
        torch.cat([logits, torch.tensor([[0, 1, 2, 3, 4, -1e4]])]),
        [*target.tolist(), 5],
    )
    with pytest.warns(CalibrationWarning, match="1 rows were excluded"):
        assert_equivalent(fit_scaler(*data_with_outlier)(logits))


def test_integer_weights_equal_repeated_rows():
    _, logits, target = generate_heteroscedastic_data(20000)
    counts = 1 + 3 * (target == logits.argmax(1))
    repeated = fit_scaler(logits.repeat_interleave(counts, 0), target.repeat_interleave(counts))
    weighted = fit_scaler(logits, target, sample_weight=counts)
    assert weighted.result.nll_after == approx_relative(repeated.result.nll_after, 1e-3)


def test_sigmoid_task_preserves_signs_and_order():
    calibrated_logits, target = generate_multilabel_data(5000, 3, temperature=1)
    logits = calibrated_logits * calibrated_logits.abs()
    scaler = AdaptiveScaler(task="multilabel").fit_logits(logits, target)
    assert scaler.result.nll_after == approx_relative(
        evaluate(scaler(logits), target, task="multilabel").nll
    )
    assert (
        scaler.result.nll_after < 1.005 * evaluate(calibrated_logits, target, task="multilabel").nll
    )
    scores = torch.cat(
        [torch.tensor([-math.inf]), torch.arange(-400, 401) / 4, torch.tensor([math.inf])]
    )
    output = scaler(scores[:, None])[:, 0]
    assert (
        torch.equal(output.sign(), scores.sign())
        and (output.diff() > 0).all()
        and output[-1] == math.inf
    )


def test_gradients_are_finite_with_masked_classes():
    scaler = fit_scaler(*generate_heteroscedastic_data(1000)[1:]).double()
    logits = torch.tensor(
        [[2.0, 1.3, -math.inf, -30], [0, 0, 0, 0]], dtype=torch.float64, requires_grad=True
    )
    scaler(logits).log_softmax(1)[:, 1].sum().backward()
    assert all(
        tensor.grad.isfinite().all() and tensor.grad.any()
        for tensor in [logits, *scaler.parameters()]
    )
    assert torch.autograd.gradcheck(
        scaler, 9 * torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    )


def test_random_targets_and_oversized_data_raise(monkeypatch):
    logits, target = generate_multiclass_data(2000, 4)
    with pytest.raises(NoOptimumError):
        fit_scaler(logits, target.flip(0))
    monkeypatch.setattr(dataset, "MAX_LOGIT_COUNT", 1000)
    with pytest.raises(ValueError, match="in-memory fit supports at most"):
        fit_scaler(logits, target)


REAL_SET_NAMES = [
    *("cifar10_resnet50_focal", "cifar10_resnet20", "cifar10_repvgg_a2", "cifar100_vgg19_bn"),
    *("cifar100_wideresnet", "imagenet_resnet18_a1", "agnews_gpt2", "sst2_gpt2"),
    "pneumoniamnist_resnet50",
]


def compute_ratios_to_temperature(logits, target, rows, test_rows):
    scalers = (
        scaler_class().fit_logits(logits[rows], target[rows])
        for scaler_class in (AdaptiveScaler, TemperatureScaler)
    )
    report, baseline = (
        scaler.evaluate_logits(logits[test_rows], target[test_rows])[1] for scaler in scalers
    )
    assert report.accuracy == baseline.accuracy
    return report.nll / baseline.nll, report.ece / baseline.ece


def test_real_sets_improve_on_one_temperature(data_directory):
    real_sets = (load_real_logits(data_directory, name) for name in REAL_SET_NAMES)
    ratios = np.array(
        [
            compute_ratios_to_temperature(logits, target, is_validation, ~is_validation)
            for logits, target, is_validation in real_sets
        ]
    )
    nll, ece = np.exp(np.log(ratios).mean(0))
    assert nll <= 0.955 and ece <= 0.75 and ratios[:, 0].max() <= 1.01


@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
@pytest.mark.parametrize("row_count", [50, 100, 200, "two errors"])
def test_few_rows_match_one_temperature(data_directory, row_count):
    for name in REAL_SET_NAMES[:6]:
        logits, target, is_validation = load_real_logits(data_directory, name)
        ratios = []
        for _ in range(5):
            rows = is_validation.nonzero()[torch.randperm(is_validation.sum()), 0]
            is_correct = (logits.argmax(1) == target)[rows]
            rows = (
                rows[:row_count]
                if isinstance(row_count, int)
                else torch.cat([rows[is_correct][:300], rows[~is_correct][:2]])
            )
            ratios.append(compute_ratios_to_temperature(logits, target, rows, ~is_validation)[0])
        assert np.median(ratios) < 1.02, name


def test_heavy_tailed_naive_bayes_logits_are_calibrated():
    datasets, naive_bayes = (
        pytest.importorskip(f"sklearn.{name}") for name in ("datasets", "naive_bayes")
    )
    images, target = datasets.load_digits(return_X_y=True)
    logits = naive_bayes.GaussianNB().fit(images[:900], target[:900]).predict_log_proba(images)
    report = fit_scaler(logits[900:1350], target[900:1350]).evaluate(
        [(logits[1350:], target[1350:])]
    )[1]
    assert report.nll < 0.9 and report.ece < 0.08


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets RLIMIT_AS")
def test_binary_fit_needs_under_60_bytes_per_logit_and_reports_a_shortage():
    script = textwrap.dedent("""
        import resource, pytest, torch
        from tempscale_torch import AdaptiveScaler
        torch.set_num_threads(1)
        logits = 2 * torch.randn(8_000_000)
        target = torch.bernoulli(logits.sigmoid())
        scaler = AdaptiveScaler(task="binary").fit_logits(logits[:5000], target[:5000])
        used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 60 * len(logits),) * 2)
        assert scaler.fit_logits(logits, target).result.n_samples == len(logits)
        with pytest.raises(MemoryError, match="80,000,000 logits needs about 2.6 GB"):
            scaler.fit_logits(logits.expand(10, -1), target.expand(10, -1))
    """)
    subprocess.run([sys.executable, "-c", script], check=True)
