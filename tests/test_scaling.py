"""`scale_logits` and `log_probs`, on every code path."""

import math

import numpy as np
import pytest
import torch
from support.oracles import to_float64_array
from support.samples import approx_relative
from torch.autograd import forward_ad

from tempscale_torch import log_probs, scale_logits

each_function = pytest.mark.parametrize("function", [scale_logits, log_probs])
# On a CPU these take the float64, the general and the chunked path of `log_probs`.
each_shape = pytest.mark.parametrize("shape", [(8, 10), (50, 200), (3, 3, 40_000)])


def compute_expected_log_probs(logits, temperature):
    """Return float64 log-probabilities along the last axis, with `log1p` for tiny losses."""
    mask_threshold = -65504 if logits.dtype == torch.float16 else -9.9e8
    logits = to_float64_array(logits)
    logits = np.where(logits <= mask_threshold, -np.inf, logits)
    shifted = (logits - logits.max(-1, keepdims=True)) / temperature
    non_max_terms = np.exp(np.sort(shifted)[..., :-1])
    return shifted - np.log1p(non_max_terms.sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [(0.5, [0.867, 0.117, 0.016]), (1, [0.665, 0.245, 0.090]), (2, [0.506, 0.307, 0.186])],
)
def test_probabilities_match_a_worked_example(temperature, expected, device):
    logits = torch.tensor([2.0, 1, 0], device=device)
    assert scale_logits(logits, temperature).softmax(0).tolist() == pytest.approx(
        expected, abs=5e-4
    )
    assert log_probs(logits, temperature).exp().tolist() == pytest.approx(expected, abs=5e-4)


@each_shape
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("margin", [0, 10, 40])
def test_log_probs_has_a_small_relative_error_with_masks_ties_and_tiny_losses(
    shape, dtype, margin, device
):
    logits = torch.randn(shape) - 100
    rows = logits.view(-1, shape[-1])
    rows[0, 3] += margin
    rows[1, :3] = -90
    logits = logits.to(dtype)
    logits[..., -2:] = torch.tensor([-math.inf, max(-1e9, torch.finfo(dtype).min)], dtype=dtype)
    original = logits.clone()
    actual = log_probs(logits.to(device), 0.8)
    assert actual.dtype == torch.promote_types(dtype, torch.float32) and logits.equal(original)
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    expected = compute_expected_log_probs(logits, 0.8)
    np.testing.assert_allclose(to_float64_array(actual), expected, rtol=tolerance)


@each_shape
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -1e9])
def test_row_without_a_distribution_is_nan_and_other_rows_are_finite(shape, value, device):
    logits = torch.randn(shape, device=device)
    logits.view(-1, shape[-1])[0, : None if value < 0 else 1] = value
    rows = log_probs(logits, 2.0).view(-1, shape[-1]).cpu()
    assert rows[0].isnan().all() and rows[1:].isfinite().all()


@each_shape
@pytest.mark.parametrize("temperature", [1e-60, 1e-7, 1e9, 1e60])
def test_log_probs_supports_extreme_temperatures(shape, temperature):
    logits = torch.randn(shape) - 100
    logits[..., 0] = -1e9
    expected = torch.tensor(compute_expected_log_probs(logits, temperature)).float()
    torch.testing.assert_close(log_probs(logits, temperature), expected)


@pytest.mark.parametrize(
    ("row", "temperature"), [([-100, -101], 1e-7), ([2e9, 0], 1e9), ([-100, -100.01], 0.01)]
)
@pytest.mark.parametrize("dim", [0, 1])
def test_log_probs_shifts_before_dividing_by_a_per_row_temperature(row, temperature, dim):
    logits = torch.tensor([row] * 3, dtype=torch.float32).movedim(1, dim)
    expected = (logits.double() / temperature).log_softmax(dim).float()
    for argument in (temperature, torch.full((3, 1), temperature).movedim(1, dim)):
        torch.testing.assert_close(log_probs(logits, argument, dim=dim), expected)


@pytest.mark.parametrize("temperature_shape", [(), (5,), (3, 1, 1), (1, 4, 1), (2, 1, 1, 1)])
@pytest.mark.parametrize("dim", [-2, -1])
def test_log_probs_broadcasts_the_temperature_for_any_class_axis(temperature_shape, dim):
    logits, temperature = torch.randn(3, 4, 5), torch.rand(temperature_shape) + 0.5
    expected = (logits / temperature).log_softmax(dim)
    torch.testing.assert_close(log_probs(logits, temperature, dim=dim), expected)


@each_function
def test_empty_batch_gives_an_empty_result(function):
    assert function(torch.empty(0, 3), 2.0).shape == (0, 3)


@each_function
@pytest.mark.parametrize("temperature", [0, -1.0, math.nan, math.inf, torch.tensor([1.0, 0.0])])
def test_invalid_temperature_raises(function, temperature):
    with pytest.raises(ValueError, match="positive and finite"):
        function(torch.ones(2), temperature)


@each_function
@pytest.mark.parametrize("temperature_shape", [(), (3, 1), (4,)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_first_and_second_derivatives_match_finite_differences(
    function, temperature_shape, is_masked
):
    def compute_unmasked_columns(logits, temperature):
        mask = torch.tensor([0, 0, 0, -2e9 * is_masked])
        return function(logits + mask, temperature)[:, :3]

    logits = torch.randn(3, 4, dtype=torch.float64)
    logits[0, :2] = 5  # A tie for the maximum.
    temperature = torch.rand(temperature_shape, dtype=torch.float64) + 1
    inputs = logits.requires_grad_(), temperature.requires_grad_()
    assert torch.autograd.gradcheck(compute_unmasked_columns, inputs)
    assert torch.autograd.gradgradcheck(compute_unmasked_columns, inputs)


@pytest.mark.parametrize("max_logit", [12.0, 18.0, 40.0])
@pytest.mark.parametrize("temperature", [1.0, torch.ones((), requires_grad=True)])
def test_log_odds_of_a_confident_class_have_an_accurate_gradient(max_logit, temperature):
    logits = torch.tensor([max_logit, 0, -1], requires_grad=True)
    log_prob = log_probs(logits, temperature)[0]
    (gradient,) = torch.autograd.grad(log_prob - (-log_prob.expm1()).log(), logits)
    assert gradient.tolist() == approx_relative([1, -0.731059, -0.268941])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("mask_value", [-math.inf, -1e9, -3e38])
@each_function
def test_temperature_gradient_with_a_masked_class_equals_that_without_it(
    function, mask_value, dtype
):
    temperature = torch.tensor(0.5, requires_grad=True)
    mask_value = max(mask_value, -65504) if dtype == torch.float16 else mask_value
    masked, deleted = (
        function(torch.tensor(row, dtype=dtype), temperature).log_softmax(0)[1]
        for row in ([2.0, 1, mask_value], [2.0, 1])
    )
    actual, expected = (torch.autograd.grad(loss, temperature)[0] for loss in (masked, deleted))
    assert actual.item() == approx_relative(expected.item())


@each_shape
def test_forward_mode_derivative_matches_log_softmax(shape):
    with forward_ad.dual_level():
        logits = forward_ad.make_dual(torch.randn(shape), torch.randn(shape))
        actual = forward_ad.unpack_dual(log_probs(logits, 2.0)).tangent
        expected = forward_ad.unpack_dual((logits / 2).log_softmax(-1)).tangent
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_scale_logits_upcasts_and_maps_a_finite_mask_to_negative_infinity(dtype, device):
    logits = torch.tensor([1, max(-1e9, torch.finfo(dtype).min)], dtype=dtype, device=device)
    scaled = scale_logits(logits, 2)
    assert scaled.dtype == torch.promote_types(dtype, torch.float32)
    assert scaled.tolist() == [0.5, -math.inf] and logits[0] == 1


@pytest.mark.filterwarnings("error")  # torch warns if an operation has no batching rule.
@each_function
def test_vmap_matches_a_loop_with_and_without_gradients(function):
    def compute_first_value(row, temperature):
        return function(row, temperature)[0]

    logits, temperature = torch.randn(3, 4), torch.tensor(2.0)
    logits[:, -1] = -1e9
    for transformed in (function, torch.func.grad(compute_first_value, 1)):
        expected = torch.stack([transformed(row, temperature) for row in logits])
        torch.testing.assert_close(
            torch.vmap(transformed, (0, None))(logits, temperature), expected
        )


@pytest.mark.slow
@each_function
@pytest.mark.parametrize("is_learned", [False, True])
def test_compiled_function_has_no_graph_break_and_the_same_gradients(function, is_learned):
    logits = torch.randn(3, 4).index_fill(1, torch.tensor(3), -1e9).requires_grad_()
    temperature = torch.tensor(2.0, requires_grad=True) if is_learned else 2.0
    inputs = (logits, temperature) if is_learned else (logits,)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    actual, expected = compiled(logits, temperature), function(logits, temperature)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(result[:, 0].sum(), inputs) for result in (actual, expected))
    )


class LogProbsModule(torch.nn.Module):
    def forward(self, logits):
        return log_probs(logits, 2.0)


@pytest.mark.slow
@pytest.mark.onnx
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_log_probs_exports_to_onnx_with_mask_handling(dynamo, tmp_path):
    reference = pytest.importorskip("onnx.reference")
    module, logits, path = LogProbsModule().eval(), torch.randn(3, 4), str(tmp_path / "model.onnx")
    torch.onnx.export(module, (logits,), path, input_names=["logits"], dynamo=dynamo, verbose=False)
    logits[:, 0] = -1e9
    (actual,) = reference.ReferenceEvaluator(path).run(None, {"logits": logits.numpy()})
    np.testing.assert_allclose(actual, compute_expected_log_probs(logits, 2.0), rtol=1e-5)
