"""Properties specific to the kernels. tests/sampling covers their sampling semantics."""

import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import oracles
from support.samples import approx_relative, generate_multiclass_data, generate_multilabel_data

from tempscale_torch import (
    evaluate,
    fit_temperature,
    sample,
    sample_with_log_probs,
    sampling_probs,
    token_log_probs,
)
from tempscale_torch.data import moments
from tempscale_torch.data.block_builder import iterate_blocks
from tempscale_torch.data.rows import build_rows
from tempscale_torch.metrics import OptimalTemperature
from tempscale_torch.sampling import functional, rng, settings

pytest.importorskip("triton")


@pytest.fixture
def _disable_pytorch_moments(monkeypatch):
    monkeypatch.setattr(moments, "_compute_moments_with_pytorch", None)


@pytest.mark.usefixtures("_disable_pytorch_moments")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(300, 5), (12, 2500)])
def test_fit_and_evaluate_match_the_oracle(kernel_device, shape, dtype):
    logits, target = generate_multiclass_data(*shape)
    logits, target = logits.to(dtype), target.clamp(min=1)
    logits[:, 0], logits[1, 1:3], target[::5] = -math.inf, logits[1].max(), -100
    selected_rows = logits[target > 0], target[target > 0]
    device_logits = logits.to(kernel_device).T.contiguous().T
    result, report = (
        fit_temperature(device_logits, target),
        evaluate(device_logits, target, temperature=2),
    )
    assert result.temperature == approx_relative(oracles.fit_temperature(*selected_rows))
    assert result.nll_before == approx_relative(oracles.compute_losses(*selected_rows).mean())
    expected = oracles.compute_report(*selected_rows, 2)
    assert {name: getattr(report, name) for name in expected} == approx_relative(expected)


@pytest.mark.usefixtures("_disable_pytorch_moments")
def test_sigmoid_fit_matches_the_oracle(kernel_device):
    logits, target = generate_multilabel_data(300, 3)
    result = fit_temperature(logits.to(kernel_device), target, task="multilabel")
    assert result.temperature == approx_relative(
        oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(logits, target))
    )


@pytest.mark.usefixtures("_disable_pytorch_moments")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("class_count", [2, 19, 700, 5000])
def test_moments_at_many_temperatures_match_the_oracle(kernel_device, class_count, dtype):
    logits = 4 * torch.randn(3, 5, class_count, device=kernel_device)
    logits[0, 0, 0], logits[0, 1, :2], logits[1, 1, 1] = -1e9, logits[0, 1].max(), -math.inf
    logits, target = logits[:, :-1], torch.zeros(3, 4, dtype=torch.long)
    target[2, 1] = -100
    (block,) = iterate_blocks(build_rows(logits, target, "multiclass", -1, -100))
    betas = [1e-6, 0.01, 0.3, 0.5, 1, 2, 5, 40, 1e4]
    actual = moments.compute_row_moments(
        block, betas, 3, non_max_beta=3.0, predict=True, dtype=dtype
    )
    expected = oracles.compute_row_moments(logits.cpu()[target == 0], betas, 3, 3.0)
    for actual_values, expected_values in zip(actual, expected, strict=True):
        tolerance = 1e-5 if dtype == torch.float32 else 1e-12
        np.testing.assert_allclose(actual_values.cpu(), expected_values, rtol=tolerance, atol=1e-28)


@pytest.mark.usefixtures("_disable_pytorch_moments")
def test_streaming_fit_matches_the_oracle(kernel_device):
    logits, target = generate_multiclass_data(24, 2100)
    metric = OptimalTemperature()
    metric.update(logits.to(kernel_device), target)
    assert metric.compute().item() == approx_relative(oracles.fit_temperature(logits, target), 3e-5)


@pytest.mark.parametrize("seed", [5, -(2**63), 2**64 - 1, torch.arange(40).flip(0)[::2] - 7])
@pytest.mark.parametrize("offset", [0, 3, -(2**40), torch.arange(20, dtype=torch.int32)])
def test_seeds_give_the_random_bits_of_the_reference(kernel_device, seed, offset, monkeypatch):
    logits = torch.randn(20, 300, device=kernel_device)
    tokens = sample(logits, seed=seed, offset=offset)
    random_bits = rng.compute_random_bits(
        rng.create_random_source(logits, None, seed, offset), logits
    )
    monkeypatch.setattr(
        functional, "create_random_source", lambda *_: rng.RandomSource(random_bits)
    )
    assert torch.equal(sample(logits), tokens) and len(tokens.unique()) > 15


def test_row_results_do_not_depend_on_the_batch(kernel_device):
    logits = (3 * torch.randn(4, 5000, device=kernel_device)).bfloat16()
    settings = {"temperature": [0.7, 1, 0, 1.3], "top_k": [0, 0, 0, 40], "top_p": [0.9, 1, 1, 0.8]}

    def compute_outputs(logits, seed, **settings):
        output = sample_with_log_probs(logits, top_n=3, seed=seed, offset=5, **settings)
        logits = logits.detach().requires_grad_()
        log_probs, entropy = token_log_probs(logits, output.tokens, return_entropy=True, **settings)
        assert torch.equal(log_probs, output.log_probs)
        return *output, entropy, *torch.autograd.grad((log_probs + entropy).sum(), logits)

    batch_outputs = compute_outputs(logits, [0, 1, 2, 3], **settings)
    for i in range(4):
        row_outputs = compute_outputs(
            logits[i], [i], **{name: values[i] for name, values in settings.items()}
        )
        torch.testing.assert_close(
            row_outputs, [values[i] for values in batch_outputs], rtol=0, atol=0
        )


def test_out_of_range_device_settings_invalidate_their_row(any_backend_device, monkeypatch):
    for module in (settings, functional):
        monkeypatch.setattr(module, "can_read_without_sync", lambda _: False)
    logits = torch.randn(5, 30, device=any_backend_device)
    for name, values in {
        "temperature": [0.5, -1, math.nan, math.inf, 0],
        "top_k": [-1, -2, 2.5, math.nan, 1e30],
        "top_p": [0, -0.1, 1.1, math.nan, 1],
        "min_p": [0, -0.1, 1.1, math.nan, 1],
    }.items():
        row_setting = {name: torch.tensor(values, device=any_backend_device)}
        tokens = sample(logits, **row_setting)
        assert tokens.clamp(max=0).tolist() == [0, -1, -1, -1, 0]
        actual = token_log_probs(logits, tokens.clamp(min=0), **row_setting)
        assert actual.isnan().tolist() == [False, True, True, True, False]


@pytest.mark.slow
@pytest.mark.kernel_compilation
def test_kernels_compile_and_new_values_add_no_variant():
    command = [sys.executable, Path(__file__).parent / "support/compile_kernels.py", "80", "90"]
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert int(process.stdout.split()[1]) >= 60


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_offsets_beyond_32_bits_address_the_correct_row(monkeypatch):
    monkeypatch.setenv("TEMPSCALE_TRITON", "1")
    logits = torch.zeros(17000, 128256, dtype=torch.bfloat16, device="cuda")
    expected_tokens = torch.randint(128256, (17000,), device="cuda")
    logits.scatter_(1, expected_tokens[:, None], 30.0)
    assert torch.equal(sample(logits, top_p=0.9, backend="triton"), expected_tokens)
    assert evaluate(logits, expected_tokens).accuracy == 1
    assert torch.equal(sample_with_log_probs(logits, top_n=1).top_tokens[:, 0], expected_tokens)
    token_log_probs(logits.requires_grad_(), expected_tokens, temperature=3).sum().backward()
    assert torch.equal(logits.grad.argmax(1), expected_tokens)


def test_probabilities_can_be_vmapped_over_the_temperature(kernel_device):
    logits, temperatures = (
        torch.randn(9, device=kernel_device),
        torch.tensor([0.5, 2.0], device=kernel_device),
    )
    with (
        mock.patch.object(settings, "can_read_without_sync", lambda _: False),
        mock.patch.object(functional, "can_read_without_sync", lambda _: False),
    ):
        probs = torch.vmap(lambda value: sampling_probs(logits, temperature=value))(temperatures)
    torch.testing.assert_close(probs, (logits / temperatures[:, None]).softmax(1))
