"""The choice between the kernels and PyTorch, on the fake CUDA device."""

import math
import shutil
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from support import oracles
from support.samples import approx_relative, generate_multiclass_data
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tempscale_torch import (
    TemperatureScaler,
    TokenSampler,
    devices,
    evaluate,
    fit_temperature,
    sample,
    sample_with_log_probs,
    sampling_probs,
    token_log_probs,
)
from tempscale_torch.data import moments, rows

pytestmark = pytest.mark.operation_counts

CALLS = {
    "sample": (lambda logits, _: sample(logits, top_p=0.9), "sample_kernel"),
    "sample_with_log_probs": (lambda logits, _: sample_with_log_probs(logits), "sample_kernel"),
    "token_log_probs": (token_log_probs, "log_probs_kernel"),
    "sampling_probs": (lambda logits, _: sampling_probs(logits, top_k=3), "exponents_kernel"),
    "generate": (
        lambda logits, _: TokenSampler().generate_kwargs()["logits_processor"](None, logits),
        "exponents_kernel",
    ),
    "fit_temperature": (fit_temperature, "row_moments_kernel"),
    "fit": (lambda *batch: TemperatureScaler().fit([batch]), "row_moments_kernel"),
    "evaluate": (evaluate, "metric_terms_kernel"),
}


@pytest.fixture(autouse=True)
def _use_default_backend(fake_cuda, monkeypatch):
    monkeypatch.delenv("TEMPSCALE_TRITON")
    monkeypatch.setattr(rows, "_MAX_HOST_LOGIT_COUNT", 0)
    yield
    devices._probe_triton.cache_clear()
    devices._warn_once.cache_clear()


def find_launched_kernels(fake_cuda, function, row_count, class_count):
    logits, target = (values.cuda() for values in generate_multiclass_data(row_count, class_count))
    with fake_cuda.measure() as counts:
        function(logits, target)
    return {name for name in counts.ops if name.endswith("_kernel")}


@pytest.mark.parametrize(("function", "kernel_name"), CALLS.values(), ids=CALLS)
def test_default_calls_reach_a_kernel_unless_disabled(
    fake_cuda, monkeypatch, function, kernel_name
):
    monkeypatch.setattr(moments, "_MIN_KERNEL_LOGIT_COUNT", 12 * 20)
    assert kernel_name in find_launched_kernels(fake_cuda, function, 12, 20)
    monkeypatch.setenv("TEMPSCALE_TRITON", "0")
    assert not find_launched_kernels(fake_cuda, function, 12, 20)


@pytest.mark.parametrize("function", [fit_temperature, evaluate])
def test_small_fit_and_evaluation_compile_no_kernel(fake_cuda, function):
    assert not find_launched_kernels(fake_cuda, function, 5000, 10)
    assert moments.should_use_kernel(torch.empty(50000, 1000, device="cuda"))


def fail_driver_build(monkeypatch):
    import triton

    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    driver = mock.Mock(**{"active.get_current_target.side_effect": OSError("no Python.h")})
    monkeypatch.setattr(triton.runtime, "driver", driver)


FAILURES = {
    "pip install triton": (lambda patch: patch.setitem(sys.modules, "triton", None), 1),
    "C compiler": (lambda patch: patch.setattr(shutil, "which", lambda _: None), 1),
    "no Python.h": (fail_driver_build, 1),
    "capability 8.0": (
        lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5)),
        0,
    ),
    "ROCm": (lambda patch: patch.setattr(torch.version, "hip", "7.0"), 0),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_fallback_is_correct_and_warns_once_if_fixable(fake_cuda, cause):
    install_failure, expected_warning_count = FAILURES[cause]
    logits, target = generate_multiclass_data(40, 30)
    cuda_logits = logits.cuda()
    expected = np.stack([oracles.compute_sampling_log_probs(row, top_p=0.9) for row in logits])
    devices._probe_triton.cache_clear()
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True, action="always") as caught,
        fake_cuda.measure() as counts,
    ):
        install_failure(patch)
        patch.setattr(moments, "_MIN_KERNEL_LOGIT_COUNT", 0)
        tokens = sample(cuda_logits, top_p=0.9)
        log_probs = token_log_probs(cuda_logits, tokens, top_p=0.9).cpu()
        probs = sampling_probs(cuda_logits, top_p=0.9).cpu()
        result, report = fit_temperature(cuda_logits, target), evaluate(cuda_logits, target)
        with pytest.raises((ImportError, RuntimeError), match=cause):
            sample(cuda_logits, backend="triton")
    assert [cause in str(warning.message) for warning in caught] == [True] * expected_warning_count
    assert not [name for name in counts.ops if name.endswith("_kernel")]
    np.testing.assert_allclose(log_probs, expected[np.arange(40), tokens.cpu()], atol=1e-6)
    np.testing.assert_allclose(probs, np.exp(expected), atol=1e-6)
    assert log_probs.min() > -math.inf
    assert result.temperature == approx_relative(oracles.fit_temperature(logits, target))
    assert report.nll == approx_relative(oracles.compute_losses(logits, target).mean())


def test_invalid_environment_variable_raises(monkeypatch):
    monkeypatch.setenv("TEMPSCALE_TRITON", "off")
    with pytest.raises(ValueError, match="TEMPSCALE_TRITON must be 0, 1 or unset"):
        sample(torch.zeros(2, device="cuda"))


def test_named_backend_rejects_unsupported_logits(monkeypatch):
    with pytest.raises(ValueError, match="float64"):
        sample(torch.zeros(2, device="cuda").double(), backend="triton")
    with pytest.raises(ValueError, match="on the CPU"):
        sample(torch.zeros(2, device="cuda"), backend="cpu")
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="on a CUDA device"):
        sample(torch.zeros(2), backend="triton")


def test_fake_tensors_and_make_fx_use_pytorch_operations():
    logits, decisions = torch.zeros(2, 5, device="cuda"), []
    make_fx(lambda values: decisions.append(devices.should_use_triton(logits)) or values + 1)(
        torch.ones(1)
    )
    fake_logits = FakeTensor(FakeTensorMode(), torch.empty(2, 5, device="meta"), logits.device)
    assert devices.should_use_triton(logits) and decisions == [False]
    assert fake_logits.is_cuda and not devices.should_use_triton(fake_logits)
