import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.optimize import minimize
from scipy.special import log_softmax
from support import oracles
from support.samples import (
    approx_relative,
    generate_multiclass_data,
    generate_multilabel_data,
    load_real_logits,
)
from torch.nn import functional as F

from tempscale_torch import (
    AffineScaler,
    CalibrationWarning,
    NoOptimumError,
    cross_validate,
    evaluate,
    fit_temperature,
)
from tempscale_torch.data.block_builder import iterate_blocks
from tempscale_torch.data.rows import build_rows
from tempscale_torch.distributed import DistributedContext
from tempscale_torch.fitting import dataset
from tempscale_torch.fitting.affine import fit as affine_fit
from tempscale_torch.fitting.affine import objective

parametrize_structure = pytest.mark.parametrize("structure", ["bias", "vector", "matrix"])


def generate_distorted_data(structure, row_count=20000, seed=0):
    """Return calibrated logits, the logits that `structure` maps to them, and targets."""
    generator = torch.Generator().manual_seed(seed)
    features = (1.5 * torch.randn(row_count, 4, generator=generator)).log_softmax(1)
    calibrated = (
        torch.tensor([1.5, 0, -1, 0])
        + {
            "bias": features,
            "vector": features * torch.tensor([0.5, 1, 1.5, 2]),
            "matrix": features + features.roll(1, 1),
        }[structure]
    )
    return calibrated, 2 * features, calibrated.softmax(1).multinomial(1, generator=generator)[:, 0]


def fit_scaler(logits, target, structure="vector", **options):
    scaler = AffineScaler(num_classes=logits.shape[-1], structure=structure)
    return scaler.fit_logits(logits, target, **options)


@pytest.fixture
def base_penalty_only(monkeypatch):
    """Disable the shift and the evidence update of the penalty."""
    monkeypatch.setattr(objective, "_PRIOR_PSEUDO_COUNT", 1e12)
    monkeypatch.setattr(affine_fit, "_SHIFT_LOG_ODDS", math.inf)


@parametrize_structure
@pytest.mark.filterwarnings("ignore:.*label frequencies")  # From `fit_temperature`.
def test_fit_corrects_a_distortion_that_a_temperature_cannot(structure, device):
    _, logits, target = generate_distorted_data(structure)
    scaler = fit_scaler(logits.to(device), target, structure)
    assert scaler.result.nll_after == approx_relative(evaluate(scaler(logits), target).nll)
    calibrated, logits, target = generate_distorted_data(structure, seed=1)
    optimal_nll = evaluate(calibrated, target).nll
    baseline_nll = fit_temperature(logits, target).nll_after
    before, after = scaler.evaluate([(logits, target)])
    assert before.nll == approx_relative(evaluate(logits, target).nll)
    assert baseline_nll > 1.05 * optimal_nll
    assert after.nll - optimal_nll < 0.25 * (baseline_nll - optimal_nll)


@parametrize_structure
@pytest.mark.usefixtures("base_penalty_only")
def test_softmax_fit_minimizes_the_documented_objective(structure):
    _, logits, target = generate_distorted_data(structure, 300)
    scaled = oracles.to_float64_array(logits) / oracles.fit_temperature(logits, target)
    smoothing = min(1 / 300, 0.002 * oracles.compute_losses(scaled, target).mean())
    features = np.logaddexp(log_softmax(scaled, 1), math.log(smoothing / 4))
    penalty = np.full(20, 4 * (1 + (250 / 300) ** 2))
    penalty[4:][np.eye(4).ravel() == 0] = 12 * (1 + (400 / 300) ** 3)
    if structure == "bias":
        penalty[4] /= 4

    def calibrate_logits(parameters):
        matrix = parameters[4:].reshape(4, 4)
        weights = {"bias": matrix[0, 0] * np.eye(4), "vector": matrix * np.eye(4), "matrix": matrix}
        return features + features @ weights[structure].T + parameters[:4]

    def compute_objective(parameters):
        loss = oracles.compute_losses(calibrate_logits(parameters), target).sum()
        return loss + penalty @ parameters**2

    scaler = fit_scaler(logits, target, structure).requires_grad_(False)
    matrix = scaler.weight if structure == "matrix" else F.pad(scaler.weight, (0, 3))[:4].diag()
    actual = np.append(scaler.bias, matrix).astype(float)
    assert compute_objective(actual) - minimize(compute_objective, np.zeros(20)).fun < 0.02
    np.testing.assert_allclose(scaler(logits), calibrate_logits(actual), atol=1e-4)


@pytest.mark.usefixtures("base_penalty_only")
def test_sigmoid_fit_minimizes_the_documented_objective():
    calibrated, target = generate_multilabel_data(200, 1, 1)
    logits = 2 * calibrated + 1.5
    temperature = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(logits, target))
    features = oracles.to_float64_array(logits) / temperature

    def compute_objective(parameters):
        bias, weight = parameters
        rows = oracles.convert_sigmoid_to_softmax((1 + weight) * features + bias, target)
        return (
            oracles.compute_losses(*rows).sum() + (1 + (250 / 200) ** 2) * parameters @ parameters
        )

    scaler = AffineScaler(num_classes=1, task="binary").fit_logits(logits, target)
    expected = minimize(compute_objective, [0, 0]).x
    assert [scaler.bias.item(), scaler.weight.item()] == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("bias_std", [0.3, 4])
def test_bias_evidence_matches_numerical_integration(task, bias_std):
    scores, target = (values[:, 0] for values in generate_multilabel_data(400, 1, 1))
    scores = scores + 0.4
    logits = scores if task == "binary" else F.pad(scores[:, None], (1, 0))
    rows = build_rows(logits, target.long(), task, -1, None)
    blocks, class_count = list(iterate_blocks(rows)), rows.logits.shape[-1]
    data = dataset.Dataset(
        blocks, class_count, task == "binary", logits.device, DistributedContext()
    )
    fit = data.fit_temperature()
    variance = 2 * bias_std**2  # Of the difference of two softmax biases.

    def compute_loss(bias):
        scaled = scores.double() / fit.result.temperature + bias
        return F.binary_cross_entropy_with_logits(scaled, target.double(), reduction="sum").item()

    def compute_integrand(bias):
        return math.exp(compute_loss(0) - compute_loss(bias) - bias**2 / variance / 2)

    expected = math.log(quad(compute_integrand, -2, 2)[0] / math.sqrt(2 * math.pi * variance))
    affine_objective = objective.AffineObjective(data, "bias", fit, 1.0, None)
    gain, complexity = affine_objective.compute_bias_evidence([bias_std])[:, 0]
    assert gain > 1 and gain - complexity == pytest.approx(expected, abs=0.15)


@parametrize_structure
def test_biases_sum_to_zero_in_every_lbfgs_iteration(structure, monkeypatch):
    bias_sums, compute_loss = [], objective.AffineObjective._compute_loss

    def record_bias_sum(self, parameters):
        bias_sums.append(parameters[:, 0].sum().abs())
        return compute_loss(self, parameters)

    monkeypatch.setattr(objective.AffineObjective, "_compute_loss", record_bias_sum)
    fit_scaler(*generate_distorted_data(structure, 2000)[1:], structure)
    assert len(bias_sums) > 2 and max(bias_sums) < 1e-12


@parametrize_structure
def test_fit_is_invariant_to_masks_scale_zero_weights_and_layout(structure):
    _, logits, target = generate_distorted_data(structure, 2000)
    expected = fit_scaler(logits, target, structure)(logits)

    def assert_equivalent(actual):
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)

    masked = F.pad(logits, (0, 1), value=-1e9)
    output = fit_scaler(masked, target, structure)(masked)
    assert output[:, 4].isneginf().all()
    assert_equivalent(output[:, :4])
    assert_equivalent(fit_scaler(logits * 50 + 3, torch.eye(4)[target], structure)(logits * 50))
    extended, weight = torch.cat([logits, -logits]), (torch.arange(4000) < 2000) * 1e-3
    assert_equivalent(
        fit_scaler(extended, target.repeat(2), structure, sample_weight=weight)(logits)
    )
    images = logits.view(4, 500, 4).mT
    scaler = AffineScaler(num_classes=4, structure=structure, class_dim=1)
    scaler.fit(zip(images.split(1), target.view(4, 1, 500), strict=True))
    assert_equivalent(scaler(images).mT.flatten(0, 1))


def test_class_weights_change_the_log_odds_by_their_log_ratio():
    logits, target = generate_multiclass_data(20000, 2, 1)
    output = fit_scaler(logits, target, "bias", sample_weight=1 + 2 * target)(torch.zeros(2))
    assert output.diff().item() == pytest.approx(math.log(3), abs=0.1)


@parametrize_structure
@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
@pytest.mark.parametrize(("row_count", "class_count"), [(20, 30), (50, 30), (200, 30), (40, 3)])
def test_few_unbiased_rows_match_one_temperature(structure, row_count, class_count):
    test_set, ratios = generate_multiclass_data(5000, class_count, seed=99), []
    for seed in range(7):
        training_set = generate_multiclass_data(row_count, class_count, seed=seed)
        baseline = evaluate(*test_set, temperature=fit_temperature(*training_set).temperature)
        scaler = fit_scaler(*training_set, structure)
        ratios.append(scaler.evaluate_logits(*test_set)[1].nll / baseline.nll)
    assert np.median(ratios) < 1.01 and max(ratios) < 1.05


@parametrize_structure
@pytest.mark.parametrize(
    "class_log_prior", [(0, 0, 0), (2.5, 0, 0)], ids=["balanced", "imbalanced"]
)
@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
def test_few_rows_remove_a_large_bias(structure, class_log_prior):
    calibrated = 1.5 * torch.randn(4000, 3) + torch.tensor(class_log_prior)
    target = calibrated.softmax(1).multinomial(1)[:, 0]
    logits = 0.5 * calibrated + torch.tensor([-3.0, 2, 0])
    scalers = (
        fit_scaler(logits[rows], target[rows], structure) for rows in torch.arange(540).split(60)
    )
    nlls = [scaler.evaluate_logits(logits, target)[1].nll for scaler in scalers]
    assert np.median(nlls) < evaluate(calibrated, target).nll + 0.05


def test_rows_that_centering_ties_get_their_label_frequency():
    logits = torch.tensor([[1.0, 0.0], [3.0, 0.0], [0.0, 1.0]]).repeat(500, 1)
    scaler = fit_scaler(logits, torch.tensor([1, 0, 1] * 400 + [0, 0, 1] * 100))
    assert scaler(logits[0]).softmax(0)[1].item() == pytest.approx(0.8, abs=0.02)


def test_finite_mask_values_do_not_change_the_shift():
    calibrated, target = generate_multiclass_data(60, 3, 1, 0, 1.5)
    logits = calibrated + torch.tensor([6.0, 0, -3])
    is_masked = (torch.rand(60, 3) < 0.2) & (F.one_hot(target) == 0)
    finite, infinite = (
        fit_scaler(logits.masked_fill(is_masked, value), target).shift
        for value in (-1e4, -math.inf)
    )
    assert infinite[0] < -3
    torch.testing.assert_close(finite, infinite, atol=0.1, rtol=0)


@parametrize_structure
@pytest.mark.parametrize(
    ("name", "row_count", "max_nll"),
    [
        ("sst2_gpt2", 32, 0.37),
        ("sst2_gpt2", 100, 0.355),
        ("agnews_gpt2", 32, 0.82),
        ("agnews_gpt2", 100, 0.77),
    ],
)
@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
def test_prompted_model_reaches_a_low_nll_on_few_rows(
    data_directory, structure, name, row_count, max_nll
):
    logits, target, is_validation = load_real_logits(data_directory, name)
    nlls = []
    for _ in range(61 if name == "sst2_gpt2" else 9):
        rows = is_validation.nonzero()[torch.randperm(is_validation.sum())[:row_count], 0]
        scaler = fit_scaler(logits[rows], target[rows], structure)
        nlls.append(F.cross_entropy(scaler(logits[~is_validation]), target[~is_validation]).item())
    assert np.median(nlls) <= max_nll


@parametrize_structure
@pytest.mark.parametrize("bias", [0, 15])
def test_absent_class_warns_and_keeps_its_recall(structure, bias):
    unbiased, target = generate_multiclass_data(6000, 6)
    logits = unbiased + bias * torch.eye(6)[0]
    rows = (target != 3) & (torch.arange(6000) < 3000)
    with pytest.warns(CalibrationWarning, match="no target of class 3,"):
        scaler = fit_scaler(logits[rows], target[rows], structure)
    assert scaler.result.nll_after == approx_relative(
        evaluate(scaler(logits[rows]), target[rows]).nll
    )
    recall, baseline_recall = (
        (scores[target == 3].argmax(1) == 3).float().mean() for scores in (scaler(logits), unbiased)
    )
    assert recall > baseline_recall - (0.1 if bias else 0.02)


@parametrize_structure
def test_absent_class_keeps_its_recall_on_real_logits(structure, data_directory):
    logits, target, is_validation = load_real_logits(data_directory, "cifar10_resnet20")
    rows = (is_validation & (target != 3)).nonzero()[:2000, 0]
    with pytest.warns(CalibrationWarning, match="class 3,"):
        scaler = fit_scaler(logits[rows], target[rows], structure)
    test_logits = logits[~is_validation & (target == 3)]
    recall, baseline_recall = (
        (scores.argmax(1) == 3).float().mean() for scores in (scaler(test_logits), test_logits)
    )
    assert abs(recall - baseline_recall) < 0.02


@pytest.mark.parametrize("value", [0, 1])
def test_constant_label_gets_only_the_temperature(value):
    logits, target = generate_multilabel_data(2000, 3)
    logits[:, 1], target[:, 1] = logits[:, 1] + 8 * (2 * value - 1), value
    with pytest.warns(CalibrationWarning, match="negatives of label 1,"):
        scaler = AffineScaler(num_classes=3, task="multilabel").fit_logits(logits, target)
    torch.testing.assert_close(scaler(logits)[:, 1], logits[:, 1] / scaler.temperature)


@pytest.mark.filterwarnings("ignore:.*barely better")
def test_weak_unbiased_logits_get_no_shift():
    for seed in range(5):
        assert not fit_scaler(*generate_multiclass_data(3000, 4, 1.7, seed, 0.4)).shift.any()


def test_sigmoid_task_recovers_the_slope_and_bias_of_each_label():
    calibrated, target = generate_multilabel_data(30000, 3, 1)
    logits = calibrated * torch.tensor([0.5, 2, 4]) + torch.tensor([1.0, 0, -2])
    target[torch.rand(target.shape) < 0.2] = -100
    scaler = AffineScaler(num_classes=3, task="multilabel")
    scaler.fit_logits(logits.where(target >= 0, math.nan), target)
    assert (scaler(logits) - calibrated).abs().mean() < 0.06
    assert scaler.result.nll_after == approx_relative(
        evaluate(scaler(logits), target, task="multilabel").nll
    )
    binary = AffineScaler(num_classes=1, task="binary").fit_logits(logits[:, 2], target[:, 2])
    assert (binary(logits[:, 2]) - calibrated[:, 2]).abs().mean() < 0.06


@pytest.mark.parametrize("bias", [4, 5, 12])
def test_bias_that_leaves_no_useful_temperature_is_removed(bias):
    calibrated = 2 * torch.randn(2000) - 3
    target = torch.bernoulli(calibrated.sigmoid())
    scaler = AffineScaler(num_classes=1, task="binary").fit_logits(calibrated + bias, target)
    before, after = scaler.evaluate_logits(calibrated + bias, target)
    assert after.nll < 1.005 * evaluate(calibrated, target, task="binary").nll
    assert (scaler.result.nll_before, scaler.result.nll_after) == approx_relative(
        (before.nll, after.nll)
    )

    calibrated, target = generate_multiclass_data(2000, 4, 1, 0, 1.5)
    comparison = cross_validate(calibrated + torch.tensor([2 * bias, 0, 0, 0]), target)
    assert comparison.recommended == "bias"
    assert comparison.scores["bias"].nll < 1.01 * evaluate(calibrated, target).nll


def test_autocast_does_not_change_the_matrix_output():
    _, logits, target = generate_distorted_data("matrix", 2000)
    scaler = fit_scaler(logits, target, "matrix")
    assert torch.equal(torch.autocast("cpu")(scaler)(logits), scaler(logits))


def test_invalid_arguments_and_oversized_data_raise(monkeypatch):
    with pytest.raises(ValueError, match="structure='vector'"):
        AffineScaler(num_classes=3000, structure="matrix")
    with pytest.raises(ValueError, match="structure must"):
        AffineScaler(num_classes=3, structure="diagonal")
    with pytest.raises(ValueError, match="num_classes=3, got 4"):
        AffineScaler(num_classes=3).fit_logits(*generate_multiclass_data(50, 4))
    monkeypatch.setattr(dataset, "MAX_LOGIT_COUNT", 10**6)
    infinite_batches = iter(lambda: generate_multiclass_data(1000, 300), None)
    with pytest.raises(ValueError, match="TemperatureScaler"):
        AffineScaler(num_classes=300).fit(infinite_batches)


def test_errors_and_warnings_do_not_advise_affine_scaler():
    logits, target = generate_multiclass_data(2000, 2)
    with pytest.raises(NoOptimumError, match=r"untrained model\.$"):
        fit_scaler(logits, 1 - target)
    with pytest.warns(CalibrationWarning, match=r"barely better.*untrained model\.$"):
        fit_scaler(*generate_multiclass_data(20000, 2, 1.7, 0, 0.1))


def test_class_limit_error_names_the_command_line_option(run_cli):
    torch.save({"logits": torch.randn(5, 1001), "labels": torch.arange(5)}, "wide.pt")
    errors = run_cli("fit wide.pt --method matrix")[2]
    assert (
        "--method matrix supports at most 1,000 classes, got 1,001. Use --method vector" in errors
    )
