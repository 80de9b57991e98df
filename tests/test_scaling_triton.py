"""The division kernel, and the bytes that `scaler(logits)` and `log_probs` move on CUDA."""

import math
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from tempscale_torch import TemperatureScaler, log_probs, scale_logits


@pytest.fixture
def launch_spy(monkeypatch):
    module = pytest.importorskip("tempscale_torch.scaling_triton")
    monkeypatch.setattr(module, "launch_kernel", mock.Mock(wraps=module.launch_kernel))
    return module.launch_kernel


def generate_masked_logits(shape, dtype=torch.float32):
    logits = (3 * torch.randn(shape)).to(dtype)
    logits[..., 0] = max(-1e9, torch.finfo(dtype).min)
    logits.view(-1)[-1] = -math.inf
    return logits


@pytest.mark.parametrize("function", [scale_logits, log_probs])
@pytest.mark.parametrize("shape", [(1500, 3), (2, 3, 2500)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_kernel_matches_float64(function, shape, dtype, kernel_device, launch_spy):
    logits = generate_masked_logits(shape, dtype)
    expected = logits.double().where(logits > logits[..., :1], -math.inf) / 1.5
    expected = expected.log_softmax(-1) if function is log_probs else expected
    for temperature in (1.5, torch.tensor(1.5), torch.tensor(1.5, device=kernel_device)):
        actual = function(logits.to(kernel_device), temperature)
        torch.testing.assert_close(actual.cpu(), expected.float(), rtol=5e-6, atol=0)
    assert launch_spy.call_count == 3


def test_learned_temperature_uses_the_kernel_and_gets_its_gradient(kernel_device, launch_spy):
    logits = generate_masked_logits((4, 9)).to(kernel_device).requires_grad_()
    temperature = torch.tensor(1.5, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(loss[:-1].sum(), (logits, temperature))
        for loss in (
            log_probs(logits, temperature)[:, 1],
            (logits[:, 1:].clamp(min=-1e4) / temperature).log_softmax(1)[:, 0],
        )
    )
    torch.testing.assert_close(actual, expected)
    assert launch_spy.call_count == 1


def test_inputs_that_the_kernel_cannot_process_use_pytorch(kernel_device, launch_spy):
    logits = generate_masked_logits((100, 100)).to(kernel_device)
    expected = logits.where(logits > -1e8, -math.inf) / 2
    torch.testing.assert_close(scale_logits(logits.T, 2.0), expected.T)
    torch.testing.assert_close(scale_logits(logits, torch.full((100, 1), 2.0)), expected)
    torch.testing.assert_close(torch.vmap(scale_logits, (0, None))(logits, 2.0), expected)
    torch.testing.assert_close(log_probs(logits, 2.0, dim=0)[:, 1:], expected.log_softmax(0)[:, 1:])
    assert scale_logits(logits.clone().requires_grad_(), 2.0).requires_grad
    with forward_ad.dual_level():
        dual = scale_logits(forward_ad.make_dual(logits, torch.ones_like(logits)), 2.0)
        assert forward_ad.unpack_dual(dual).tangent[0, 1] == 0.5
    assert not launch_spy.called


def test_make_fx_records_the_kernel(kernel_device, launch_spy):
    example, logits = (generate_masked_logits((4, 9)).to(kernel_device) for _ in range(2))
    graph = make_fx(lambda tensor: scale_logits(tensor, 2.0), tracing_mode="fake")(example)
    torch.testing.assert_close(graph(logits)[:, 1:], logits[:, 1:] / 2)


@pytest.mark.operation_counts
@pytest.mark.parametrize(
    ("setting", "scaler_passes", "log_probs_passes"), [("1", 2, 8), ("0", 4, 12)]
)
def test_bytes_moved_on_cuda(fake_cuda, monkeypatch, setting, scaler_passes, log_probs_passes):
    monkeypatch.setenv("TEMPSCALE_TRITON", setting)
    logits, scaler = torch.randn(16, 4096, device="cuda"), TemperatureScaler(temperature=2).cuda()
    for function, pass_count in [(scaler, scaler_passes), (log_probs, log_probs_passes)]:
        with torch.no_grad(), fake_cuda.capture(), fake_cuda.measure() as counts:
            function(logits)
        # The tolerance is for vectors with one value per row.
        assert counts.moved / logits.nbytes == pytest.approx(pass_count, abs=0.01)
