"""The in-memory fit of one temperature, against float64 oracles."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from support import oracles
from support.samples import (
    approx_relative,
    build_rows_with_optimum,
    generate_multiclass_data,
    generate_multilabel_data,
)
from torch.nn import functional as F

from tempscale_torch import CalibrationWarning, fit_temperature, scale_logits
from tempscale_torch.data import block_builder
from tempscale_torch.fitting.temperature import solver
from tempscale_torch.fitting.temperature.reference import ReferenceScaler
from tempscale_torch.metrics import OptimalTemperature

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LOG_3 = math.log(3)


def compute_temperature(*args, **kwargs):
    return fit_temperature(*args, **kwargs).temperature


def assert_matches_oracle(logits, target, device="cpu"):
    expected = oracles.fit_temperature(logits, target)
    assert compute_temperature(logits.to(device), target) == approx_relative(expected)


def compute_median_margin(logits):
    return np.median(-logits.topk(2).values.diff().double())


@pytest.mark.parametrize("temperature", [1e-4, 1e-2, 0.3, 0.9, 1, 3, 1e2, 1e4])
def test_fit_finds_a_known_optimum(temperature, device):
    logits, target = build_rows_with_optimum(temperature)
    result = fit_temperature(logits.to(device), target)
    assert (result.temperature, result.status) == (approx_relative(temperature), "converged")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask_value", [-math.inf, -1e9, "min"])
@pytest.mark.parametrize("temperature", [3, 1e4])
def test_masked_class_does_not_change_the_optimum(temperature, mask_value, dtype, device):
    logits, target = build_rows_with_optimum(temperature, dtype)
    mask_value = torch.finfo(dtype).min if mask_value == "min" else mask_value
    masked_logits = F.pad(logits.double(), (0, 1), value=mask_value).to(dtype).to(device)
    expected = logits[0, 0].item() / LOG_3
    assert compute_temperature(masked_logits, target) == approx_relative(expected)


@pytest.mark.parametrize(
    ("logits", "target", "options"),
    [
        ([2 * LOG_3] * 4, [1, 1, 1, 0], {"task": "binary"}),
        ([[2 * LOG_3, 0]] * 2, [0, 1], {"sample_weight": [3, 1]}),
        ([[2 * LOG_3, 0]], [[0.75, 0.25]], {}),
    ],
    ids=["binary", "weights", "soft labels"],
)
def test_odds_of_3_to_1_give_the_analytic_optimum(logits, target, options):
    assert compute_temperature(logits, target, **options) == approx_relative(2)


def test_binary_fit_matches_the_two_class_oracle():
    data = [20.0, 3, 3, 3, 3], [1, 1, 1, 1, 0]
    expected = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(*data))
    assert compute_temperature(*data, task="binary") == approx_relative(expected)


def test_fit_accepts_a_class_that_is_never_the_target():
    logits, target = generate_multiclass_data(200, 5)
    assert_matches_oracle(logits, target.clamp(max=3))


def test_fit_is_unaffected_by_grad_mode_and_autocast_and_keeps_the_rng_state():
    logits, target = generate_multiclass_data(500, 4)
    rng_state, expected = torch.get_rng_state(), fit_temperature(logits, target)
    with torch.inference_mode():
        inference_logits = logits.clone()
        assert fit_temperature(inference_logits, target) == expected
    with torch.no_grad(), torch.autocast("cpu"):
        assert fit_temperature(inference_logits, target) == expected
    assert fit_temperature(logits.requires_grad_(), target) == expected
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(50, 2), (3000, 10), (90000, 4), (4000, 100), (40, 20000)])
def test_every_result_field_matches_the_oracle(shape, dtype, device):
    logits, target = generate_multiclass_data(*shape)
    logits, weight = logits.to(dtype), torch.rand(shape[0]) + 0.1
    original_logits = logits.clone()
    result = fit_temperature(logits.to(device), target, sample_weight=weight)
    expected = oracles.fit_temperature(logits, target, weight)
    assert result.temperature == approx_relative(expected)

    is_misclassified = logits[torch.arange(shape[0]), target] < logits.amax(1)
    misclassified_count = round(shape[0] * np.average(is_misclassified, weights=weight))
    quantile_ratio = stats.t.ppf(0.975, misclassified_count) / stats.norm.ppf(0.975)
    normal_interval = oracles.compute_interval(logits, target, expected, weight)
    expected_interval = [expected * (end / expected) ** quantile_ratio for end in normal_interval]
    assert result.interval == approx_relative(expected_interval, 1e-4)
    for nll, temperature in [(result.nll_before, 1), (result.nll_after, expected)]:
        losses = oracles.compute_losses(logits, target, temperature)
        assert nll == approx_relative(np.average(losses, weights=weight))
    assert result.n_samples == shape[0] and torch.equal(logits, original_logits)
    assert json.loads(json.dumps(result.to_dict()))["status"] == "converged"


def test_printed_result_shows_the_temperature_only_for_temperature_scaling():
    result = fit_temperature(*build_rows_with_optimum(3))
    assert str(result).startswith("T = 3 (95 % interval")
    assert str(replace(result, method="matrix")).splitlines() == [
        "matrix scaling, converged",
        str(result).splitlines()[1],
    ]


def generate_ill_conditioned_cases():
    logits, target = generate_multiclass_data(20000, 20)
    order = logits.amax(1).argsort()
    yield "sorted", logits[order], target[order]
    yield "two scales", torch.cat([logits[:10000] * 1e-3, logits[10000:] * 1e3]), target
    periodic_logits = logits.clone()
    periodic_logits[::13] *= 300  # The rows from which the initial beta is estimated.
    yield "unrepresentative sample", periodic_logits, target
    nearly_separable_target = logits.argmax(1)
    nearly_separable_target[0] = logits[0].topk(2).indices[1]
    yield "one misclassification", logits, nearly_separable_target
    yield "large offset", logits + 1e4, target
    masked_logits = logits.where(torch.rand(logits.shape) < 0.7, -1e4)
    yield "finite mask", masked_logits.scatter(1, target[:, None], 4.0), target
    yield "near chance", torch.tensor([[1.7, 0]]).expand(101, 2), torch.arange(101) % 2
    yield "identical rows", torch.eye(1000)[:1].expand(300, -1) * 5, (torch.arange(300) < 3).long()
    yield "ties", logits.round().clamp(max=3), target


@pytest.mark.parametrize(
    ("logits", "target"),
    [pytest.param(*data, id=name) for name, *data in generate_ill_conditioned_cases()],
)
def test_ill_conditioned_data_matches_the_oracle(logits, target, device):
    assert_matches_oracle(logits, target, device)


def test_large_fit_takes_one_pass_and_one_lbfgs_run(monkeypatch):
    solutions, block_sizes = [], []
    step, compute_cumulants = torch.optim.LBFGS.step, solver.compute_cumulants

    def record_solution(optimizer, closure):
        step(optimizer, closure)
        solutions.append(optimizer.param_groups[0]["params"][0].item())

    def record_block_size(block, *args, **kwargs):
        block_sizes.append(len(block))
        return compute_cumulants(block, *args, **kwargs)

    monkeypatch.setattr(torch.optim.LBFGS, "step", record_solution)
    monkeypatch.setattr(solver, "compute_cumulants", record_block_size)
    fit_temperature(*generate_multiclass_data(30000, 30))
    assert len(solutions) == 1 and solutions[0] != 0 and block_sizes.count(30000) == 1


def test_fit_is_inexact_without_lbfgs(monkeypatch):
    data = generate_multiclass_data(30000, 30)
    monkeypatch.setattr(torch.optim.LBFGS, "step", lambda *_: None)
    assert compute_temperature(*data) != approx_relative(oracles.fit_temperature(*data), 1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_in_memory_and_streamed_fits_match_the_reference(seed):
    logits, target = generate_multiclass_data(500, 3 + 40 * seed, 0.4 + seed, seed)
    logits[:, 0] = logits[:, 0].where(target == 0, -math.inf)
    weight = torch.rand(500)
    expected = ReferenceScaler().fit(logits, target, weight).log_temperature.exp().item()
    assert expected == approx_relative(oracles.fit_temperature(logits, target, weight), 1e-7)
    assert compute_temperature(logits, target, sample_weight=weight) == approx_relative(expected)
    assert OptimalTemperature()(logits, target, weight).item() == approx_relative(expected, 1e-4)


def test_search_bisects_where_halley_steps_would_cycle():
    """An expected gap with one sharp step makes Halley's method oscillate."""

    def build_series(beta):
        position = 40 * math.log(beta / 1.3)
        expected_gap, slope = 2 - math.tanh(position), 40 / math.cosh(position) ** 2 + 1e-3
        return solver.TaylorSeries(beta, [0, -beta * expected_gap, beta * slope / 2, 0], [])

    search, beta = solver.HalleySearch(2.0), 3.0
    for _ in range(25):
        beta = search.propose_beta(build_series(beta))
    assert beta == approx_relative(1.3, 1e-3)


def test_fit_matches_the_oracle_when_blocks_are_not_cached(monkeypatch):
    monkeypatch.setattr(block_builder, "_MAX_CACHED_ROW_COUNT", 100)
    data = generate_multilabel_data(30000, 7)
    expected = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(*data))
    assert compute_temperature(*data, task="multilabel") == approx_relative(expected)


@pytest.mark.parametrize("row_count", [1, 2, 7, 1000])
def test_separable_data_is_fitted_with_a_pseudo_error(row_count, device):
    logits = generate_multiclass_data(row_count, 3)[0]
    with pytest.warns(CalibrationWarning, match="more data") as records:
        result = fit_temperature(logits.to(device), logits.argmax(1))
    assert records[0].filename == __file__
    assert result.status == "separable" and 0 < result.interval[0] < result.interval[1] < math.inf
    if row_count > 1:
        pseudo_error = 0.5 * compute_median_margin(logits)
        expected = oracles.fit_temperature(logits, logits.argmax(1), extra_gap=pseudo_error)
        assert result.temperature == approx_relative(expected)


def test_pseudo_error_has_the_mean_weight():
    logits, weight = generate_multiclass_data(50, 3)[0], 1 + 99 * torch.rand(50)
    pseudo_error = 0.5 * compute_median_margin(logits) * weight.double().mean().item()
    with pytest.warns(CalibrationWarning, match="is misclassified"):
        actual = compute_temperature(logits, logits.argmax(1), sample_weight=weight)
    expected = oracles.fit_temperature(logits, logits.argmax(1), weight, pseudo_error)
    assert actual == approx_relative(expected)


@pytest.mark.parametrize(
    ("logits", "target"),
    [
        ([[2.0, 0]] * 4, [1, 1, 1, 0]),
        ([[2.0, 0]] * 4, [1, 1, 0, 0]),
        ([[0.3, 0.1, -0.7]] * 3, [0, 1, 2]),
        ([[2.0, 2]] * 4, [1, 1, 0, 0]),
        ([[2.0, 0, -math.inf]] * 4, [1, 1, 1, 0]),
        ([[2.0, -math.inf]] * 4, [0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_logits_no_better_than_chance_are_rejected(logits, target, dtype):
    with pytest.raises(ValueError, match="no better than chance.*order.*shift"):
        fit_temperature(torch.tensor(logits, dtype=dtype), target)


def test_rows_with_a_masked_target_are_excluded(device):
    logits, target = build_rows_with_optimum(3)
    logits = torch.cat([logits, torch.tensor([[0, -math.inf], [-math.inf, -1e9]])]).to(device)
    with pytest.warns(CalibrationWarning, match="2 rows"):
        result = fit_temperature(logits, [*target.tolist(), 1, 0])
    assert (result.temperature, result.n_samples, result.n_impossible) == (approx_relative(3), 4, 2)


@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
@given(st.integers(30, 300), st.integers(2, 60), st.floats(-9, 9), st.integers(0, 1 << 30))
def test_optimum_is_exact_and_invariant(row_count, class_count, log_temperature, seed):
    logits, target = generate_multiclass_data(
        row_count, class_count, math.exp(log_temperature), seed
    )
    result = fit_temperature(logits, target)
    assume(result.status == "converged")
    temperature = result.temperature
    assert temperature == approx_relative(oracles.fit_temperature(logits, target))
    scaled_nll = oracles.compute_losses(logits, target, temperature).mean()
    assert scaled_nll <= oracles.compute_losses(logits, target).mean()
    scaled_logits = scale_logits(logits, temperature)
    assert torch.equal(scaled_logits.argmax(1), logits.argmax(1))
    assert compute_temperature(scaled_logits, target) == approx_relative(1)
    order = torch.randperm(row_count)
    for equivalent_data in [
        (logits[order], target[order]),
        (logits.double() + 5 * torch.randn(row_count, 1), target),
        (F.pad(logits, (1, 0), value=-math.inf), target + 1),
    ]:
        assert compute_temperature(*equivalent_data) == approx_relative(temperature)


@pytest.mark.operation_counts
@pytest.mark.parametrize(
    ("row_count", "max_operation_count", "max_sync_count"), [(256, 3, 1), (1024, 160, 8)]
)
def test_cuda_fit_has_bounded_operation_counts(
    fake_cuda, row_count, max_operation_count, max_sync_count
):
    logits, target = generate_multiclass_data(row_count, 1000)
    cuda_data = logits.cuda(), target.cuda()
    with fake_cuda.measure() as counts:
        actual = compute_temperature(*cuda_data)
    assert actual == approx_relative(oracles.fit_temperature(logits, target))
    assert 0 < counts.ops.total() <= max_operation_count
    assert counts.syncs.total() <= max_sync_count


MEMORY_SCRIPT = """
import resource, torch
from tempscale_torch import evaluate, fit_temperature
def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
logits = torch.empty(64, 500, 4000, dtype=torch.bfloat16).normal_()
target = logits[..., :2000].argmax(-1)
target[:, ::3], target[:, 1::3] = -100, 0
fit_temperature(logits[0], target[0])
initial_peak = get_peak_megabytes()
for *data, class_dim in [
    (logits, target, -1), (logits[:, 1:, :2000], target[:, 1:], -1), (logits.mT, target, 1)
]:
    fit_temperature(*data, class_dim=class_dim)
    evaluate(*data, class_dim=class_dim)
print(get_peak_megabytes() - initial_peak)
"""


@pytest.mark.slow
def test_fit_does_not_copy_large_logits():
    process = subprocess.run([sys.executable, "-c", MEMORY_SCRIPT], capture_output=True, check=True)
    assert float(process.stdout) < 64  # The logits take 244 MB.
