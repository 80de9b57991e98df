"""`token_log_probs`: values, gradients, and agreement with `sample`."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import oracles

from tempscale_torch import TokenSampler, devices, sample, sampling_probs, token_log_probs
from tempscale_torch.sampling import functional, log_probs, reference
from tempscale_torch.sampling.cpu import dispatch as cpu
from tempscale_torch.sampling.cpu import sorting

TEMPERATURE_LAST = {"order": "temperature_last"}
SETTINGS = [
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.6, "top_p": 0.6, **TEMPERATURE_LAST},
    {"temperature": 2, "top_k": 7},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, **TEMPERATURE_LAST},
    {"temperature": 3, "top_k": 900, "top_p": 0.5},
    {"min_p": 0.01},
    {"temperature": 1e9},
    {"temperature": 0},
]


def create_edge_case_logits(rows, vocab_size, dtype):
    """Return logits with ties at and below the maximum, each kind of mask, and a large offset."""
    logits = (3 * torch.randn(rows, vocab_size)).to(dtype)
    logits[0] = logits[0].round()
    logits[1, [2, -1]] = logits[1].max()
    logits[1, 5], logits[1, 6], logits[2] = -math.inf, torch.finfo(dtype).min, logits[2] - 90
    return logits


def convert_to_float64(logits):
    return (
        logits.cpu().double().masked_fill(logits.cpu() == torch.finfo(logits.dtype).min, -math.inf)
    )


def compute_expected_log_probs(logits, **settings):
    rows = [
        oracles.compute_sampling_log_probs(row, **settings)
        for row in convert_to_float64(logits.detach())
    ]
    return torch.tensor(np.stack(rows))


def compute_expected_gradients(logits, tokens, grad_output, **settings):
    """Differentiate in float64 through a softmax over the tokens that the oracle keeps."""
    is_kept = compute_expected_log_probs(logits, **settings).isfinite()
    leaf_logits = convert_to_float64(logits.detach()).where(is_kept, 0).requires_grad_()
    temperature = torch.full(
        (len(leaf_logits), 1), settings.get("temperature", 1) or 1.0, dtype=torch.float64
    )
    values = (
        (leaf_logits / temperature.requires_grad_())
        .masked_fill(~is_kept, -math.inf)
        .log_softmax(1)
        .gather(1, tokens)
    )
    grad_logits, grad_temperature = torch.autograd.grad(
        values, (leaf_logits, temperature), grad_output.double() * is_kept.gather(1, tokens)
    )
    return grad_logits, grad_temperature[:, 0]


def assert_close(actual, expected, rtol=1e-6, atol=3e-6):
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("settings", SETTINGS)
def test_log_probs_match_the_oracle(any_backend_device, settings, dtype):
    for vocab_size in (12, 5003):
        logits = create_edge_case_logits(3, vocab_size, dtype)
        order = logits.argsort(descending=True)
        expected = compute_expected_log_probs(logits, **settings)
        # The tokens on both sides of the cutoff, the most and least likely, and a masked one.
        cutoff_ranks = expected.isfinite().sum(1, keepdim=True) + torch.arange(-3, 3)
        tokens = torch.cat(
            [order.gather(1, cutoff_ranks.clamp(0, vocab_size - 1)), order[:, [0, 1, -1, -2]]], 1
        )
        actual = token_log_probs(logits.to(any_backend_device), tokens, **settings)
        assert actual.dtype == torch.promote_types(dtype, torch.float32)
        assert_close(actual, expected.gather(1, tokens), *[1e-12] * 2 * (dtype == torch.float64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("token_count", [1, 36])
@pytest.mark.parametrize("settings", SETTINGS)
def test_gradients_match_float64_autograd(autograd_device, settings, token_count, dtype):
    logits = create_edge_case_logits(4, 4500, dtype)
    logits[3, 9] = 17  # Nearly certain, so the two terms of its gradient nearly cancel.
    tokens = logits.argsort(descending=True)[:, [0, 1, 0, 5, 2000, -1, *range(30)][:token_count]]
    grad_output = torch.randn(tokens.shape)
    leaf_logits = logits.to(autograd_device).requires_grad_()
    temperature = torch.full(
        (4,), settings.get("temperature", 1), dtype=torch.float64, requires_grad=True
    )
    values = token_log_probs(leaf_logits, tokens, **settings | {"temperature": temperature})
    values.backward(grad_output.to(autograd_device))
    grad_logits, grad_temperature = compute_expected_gradients(
        logits, tokens, grad_output, **settings
    )
    rounding = 2**-7 if devices.should_use_triton(logits) else 2**-8  # The interpreter truncates.
    assert_close(leaf_logits.grad, grad_logits, 2e-5 if dtype == torch.float32 else rounding, 1e-6)
    is_small = grad_logits.abs() < 1e-4  # Entries that the tolerance above would let be 0.
    assert_close(
        (leaf_logits.grad.cpu().double() * is_small).sum(1),
        (grad_logits * is_small).sum(1),
        1e-2,
        1e-6,
    )
    assert_close(temperature.grad, grad_temperature, 1e-5, 2e-5)


def test_gradcheck_passes_for_logits_and_temperature():
    logits = torch.randn(2, 3, 9, dtype=torch.float64)
    tokens, temperature = (
        logits.topk(2).indices,
        torch.tensor(0.8, dtype=torch.float64, requires_grad=True),
    )

    def compute_log_probs(leaf_logits, temperature):
        return token_log_probs(leaf_logits, tokens, temperature=temperature, top_k=5)

    assert torch.autograd.gradcheck(
        lambda temperature: compute_log_probs(logits, temperature), temperature
    )
    assert torch.autograd.gradcheck(compute_log_probs, (logits.requires_grad_(), temperature))
    values = TokenSampler(temperature=temperature, top_k=5).log_probs(logits, tokens)
    assert torch.autograd.grad(values.sum(), temperature) == torch.autograd.grad(
        compute_log_probs(logits, temperature).sum(), temperature
    )


def test_filtered_token_keeps_ppo_gradients_finite(autograd_device):
    model = torch.nn.Linear(3, 4, bias=False).to(autograd_device)
    model.weight.data.copy_(torch.tensor([[3.0, 2, -4, 0]] * 3).T)
    sampler, tokens = TokenSampler(top_p=0.9), torch.tensor([0, 2, 1])
    values = sampler.log_probs(model(torch.eye(3, device=autograd_device)), tokens)
    ratio = (values + 1).exp()
    advantage = torch.tensor([-1.0, 1, 1], device=autograd_device)
    loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    # The KL estimate has an infinite slope at the filtered token.
    (loss + ((-1 - values).exp() + values).nan_to_num(0).mean()).backward()
    assert ratio[1] == 0 and model.weight.grad.isfinite().all()
    assert model.weight.grad.count_nonzero(0).tolist() == [2, 0, 2]


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_top_p_limit_is_decided_in_float64(any_backend_device, side, dtype):
    """The mass above one token is within 1e-11 of the limit, below float32's resolution."""
    logits = (2 * torch.randn(6, 6000)).to(dtype)
    tokens = logits.argsort(descending=True)[:, 300]
    is_above = logits > logits.gather(1, tokens[:, None])
    top_p = (
        (compute_expected_log_probs(logits, temperature=0.9).exp() * is_above).sum(1)
        + 1e-6
        + side * 1e-11
    )
    actual = token_log_probs(logits.to(any_backend_device), tokens, temperature=0.9, top_p=top_p)
    assert actual.isfinite().tolist() == [side > 0] * 6


@pytest.mark.parametrize("vocab_size", [50, 5000])
def test_per_row_settings_match_the_oracle(any_backend_device, vocab_size):
    row_settings = [
        {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | row for row in SETTINGS
    ]
    row_settings = [
        {name: row[name] for name in ("temperature", "top_k", "top_p", "min_p")}
        for row in row_settings
    ]
    setting_tensors = torch.tensor(
        [list(row.values()) for row in row_settings], dtype=torch.float64, device=any_backend_device
    )
    logits = create_edge_case_logits(len(row_settings), vocab_size, torch.float32)
    tokens = logits.argsort(descending=True)[:, [0, 1, 6, 7, 30]]
    expected = torch.cat(
        [
            compute_expected_log_probs(leaf_logits[None], **row)
            for leaf_logits, row in zip(logits, row_settings, strict=True)
        ]
    )
    sampler = TokenSampler(**dict(zip(row_settings[0], setting_tensors.T, strict=True)))
    assert_close(
        sampler.log_probs(logits.to(any_backend_device), tokens), expected.gather(1, tokens)
    )


@pytest.mark.parametrize("tile_size", [None, 100])
def test_views_match_log_softmax(autograd_device, tile_size, monkeypatch):
    if tile_size:
        monkeypatch.setattr(log_probs, "_CPU_TILE_SIZE", tile_size)
        monkeypatch.setattr(log_probs, "_GPU_TILE_SIZE", tile_size)
    storage = torch.randn(2, 2, 4, 24, device=autograd_device, requires_grad=True)
    for view in (
        storage[0, :, :-1],
        storage[:, :1, ::2, ::3],
        storage[0, 0, 0],
        storage[0].mT[:, :3],
        storage[:0],
    ):
        for extra_size in [(), (1,), (3,)]:
            tokens = torch.randint(4, view.shape[:-1] + extra_size, dtype=torch.int32)
            actual = token_log_probs(view, tokens, temperature=2)
            index = (
                tokens.to(autograd_device).long()
                if extra_size
                else tokens.to(autograd_device).long()[..., None]
            )
            expected = (view / 2).log_softmax(-1).gather(-1, index).view(tokens.shape)
            torch.testing.assert_close(actual, expected)
            grads = (
                torch.autograd.grad(values.mul(2).sum(), storage)[0]
                for values in (actual, expected)
            )
            torch.testing.assert_close(*grads)


def test_invalid_rows_and_tokens_yield_nan_without_a_sync(autograd_device, monkeypatch):
    monkeypatch.setattr(functional, "can_read_without_sync", lambda _: False)
    logits = torch.randn(7, 4200)
    logits[1, -1], logits[2, 0], logits[3] = math.nan, math.inf, -1e9
    tokens = logits.argmax(1)
    tokens[4], tokens[5] = -1, 4200
    logits = logits.to(autograd_device).requires_grad_()
    for settings in ({}, {"top_p": 0.9}, {"top_k": 3}, {"temperature": 0}):
        values = token_log_probs(logits, tokens, **settings)
        assert values.isnan().tolist() == [False] + [True] * 5 + [False]
        (grad,) = torch.autograd.grad(values.where(~values.isnan(), 0).sum(), logits)
        assert grad.isfinite().all() and not grad[1:6].any()
    (grad,) = torch.autograd.grad(token_log_probs(logits, tokens).sum(), logits)
    assert grad.isnan().any(1).tolist() == [False] + [True] * 5 + [False]


@pytest.mark.parametrize(
    ("logits", "tokens", "message"),
    [
        (torch.zeros(2, 3), torch.tensor([-100, -1]), r"in \[0, 2\] or equal ignore_index, got -1"),
        (torch.zeros(2, 3), torch.tensor([0, 3]), "got 3"),
        (torch.zeros(2, 3), torch.zeros(2), "tokens must be integers"),
        (torch.zeros(2, 5, 3), torch.zeros(2, 4).long(), r"shape \(2, 5\).*\(2, 4\)"),
        (torch.tensor([[0, 1], [0, math.nan]]), torch.tensor([0, 0]), "got NaN in row 1"),
    ],
)
def test_invalid_input_raises(logits, tokens, message):
    with pytest.raises(ValueError, match=message):
        token_log_probs(logits, tokens)


@given(
    st.lists(st.integers(-40, 40), min_size=1, max_size=60),
    st.sampled_from([0, 1e-3, 0.7, 1, 9, 1e30]),
    st.integers(0, 20),
    st.floats(0, 1),
    st.sampled_from([0, 0, 0.01, 0.3, 1]),
    st.sampled_from(["temperature_first", "temperature_last"]),
    st.booleans(),
)
def test_random_settings_match_the_oracle(values, temperature, top_k, top_p, min_p, order, is_long):
    row = torch.tensor([*values, -1e9 * 8]) / 8
    settings = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "order": order,
    }
    if (
        temperature == 1e30 and min_p == 1
    ):  # The oracle's probabilities would all round to one value.
        settings["min_p"] = 0.5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_MAX_SORTED_CUTOFF_SIZE", 0 if is_long else 100)
        actual = token_log_probs(row, torch.arange(len(row)), **settings)
    assert_close(actual, compute_expected_log_probs(row[None], **settings)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("settings", SETTINGS[1:6])
def test_drawn_tokens_have_finite_log_probs(device, settings, dtype):
    logits = (0.3 * torch.randn(200, 6000)).to(device, dtype)
    for backend in ("auto", "reference", "cuda"):
        tokens = sample(logits, **settings, backend=backend)
        assert token_log_probs(logits, tokens, **settings).isfinite().all()


def test_language_model_logits_match_the_oracle(data_directory):
    hf = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    text = (data_directory / "text/wikitext2_valid.txt").read_text(encoding="utf-8")[:300]
    input_ids = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model_logits = hf.AutoModelForCausalLM.from_pretrained(name)(input_ids).logits[0, :-1].detach()
    for logits in (model_logits, model_logits.bfloat16().float()):
        for settings in SETTINGS[:5]:
            tokens = torch.stack([input_ids[0, 1:], sample(logits, **settings)], 1)
            leaf_logits, grad_output = logits.clone().requires_grad_(), torch.randn(tokens.shape)
            values = token_log_probs(leaf_logits, tokens, **settings)
            values.backward(grad_output)
            assert_close(
                values, compute_expected_log_probs(logits, **settings).gather(1, tokens), 0, 1e-5
            )
            assert_close(
                leaf_logits.grad,
                compute_expected_gradients(logits, tokens, grad_output, **settings)[0],
                2e-5,
                1e-6,
            )
            assert values[:, 1].isfinite().all()


def test_only_candidate_tokens_are_sorted(monkeypatch):
    sorted_widths, original_function = [], sorting.find_cutoff
    monkeypatch.setattr(
        sorting,
        "find_cutoff",
        lambda logits, params: (
            sorted_widths.append(logits.shape[1]) or original_function(logits, params)
        ),
    )
    monkeypatch.setattr(reference, "find_cutoff", None)
    logits, settings = 4 * torch.randn(2, 50000), {"top_k": [0, 50], "top_p": 0.9}
    values = token_log_probs(logits, logits.argmax(1), **settings)
    torch.testing.assert_close(values.exp(), sampling_probs(logits, **settings).amax(1))
    assert sorted_widths == [50, 50]


@pytest.mark.real_gpu
@pytest.mark.slow
def test_fullgraph_compile_matches_eager(device):
    torch.compiler.reset()
    sampler = TokenSampler(top_k=30, top_p=0.9)

    def compute_loss(logits, tokens, temperature):
        values, entropy = token_log_probs(
            logits[:, :-1], tokens, temperature=temperature, min_p=0.001, return_entropy=True
        )
        return (
            values.exp().sum()
            + entropy.sum()
            + sampler.log_probs(logits[:, :-1], tokens[..., 0]).sum()
        )

    compiled = torch.compile(compute_loss, fullgraph=True)
    for length in (5, 7):
        logits = torch.randn(2, length, 300, device=device).requires_grad_()
        tokens = logits[:, :-1].topk(2).indices
        temperature = torch.tensor(0.7, device=device, requires_grad=True)
        results = [
            compute_log_probs(logits, tokens, temperature)
            for compute_log_probs in (compiled, compute_loss)
        ]
        torch.testing.assert_close(
            *((result, torch.autograd.grad(result, (logits, temperature))) for result in results)
        )


MEMORY_SCRIPT = """
import resource, torch
from tempscale_torch import token_log_probs
def get_peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
z = torch.empty(4, 601, 50000, dtype=torch.bfloat16).normal_(0, 4)[:, :-1].requires_grad_()
y = z[..., :9].argmax(-1)
torch.autograd.grad(token_log_probs(small := z[0, :9], y[0, :9], top_p=0.9).sum(), small)
before = get_peak()
values, entropy = token_log_probs(z, y, top_p=0.9, return_entropy=True)
print(get_peak() - before)
torch.autograd.grad((values.exp() + entropy).sum(), z)
print(get_peak() - before - z.nbytes / 2**20)
"""


@pytest.mark.slow
def test_peak_memory_is_only_the_gradient():
    output = subprocess.run(
        [sys.executable, "-c", MEMORY_SCRIPT], capture_output=True, check=True
    ).stdout
    assert [float(extra_size) < 30 for extra_size in output.split()] == [
        True,
        True,
    ]  # The logits: 229 MB.


def test_unsupported_derivatives_raise():
    logits, tokens = torch.randn(2, 5, requires_grad=True), torch.tensor([0, 3])
    with pytest.raises(RuntimeError, match="first derivative"):
        torch.autograd.grad(token_log_probs(logits.tanh(), tokens).sum(), logits, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivative"):
        torch.func.jvp(
            lambda leaf_logits: token_log_probs(leaf_logits, tokens),
            (logits.detach(),),
            (logits.detach(),),
        )


def test_tiny_temperature_gives_a_zero_gradient():
    logits = torch.tensor([3.0, 2.0, 1.0], requires_grad=True)
    (2 * token_log_probs(logits, torch.tensor(0), temperature=1e-40)).backward()
    assert logits.grad.tolist() == [0, 0, 0]


def test_default_device_does_not_affect_probabilities():
    logits = torch.randn(2, 5000)
    with torch.device("meta"):
        probs = sampling_probs(logits, top_p=0.9)
    assert torch.equal(probs, sampling_probs(logits, top_p=0.9))


def test_integer_generator_and_complex_setting_raise():
    with pytest.raises(TypeError, match="seed=3"):
        sample(torch.zeros(3), generator=3)
    with pytest.raises(ValueError, match="real numbers"):
        sample(torch.zeros(3), temperature=torch.tensor(1j))


@pytest.mark.parametrize("settings", SETTINGS)
def test_entropy_and_its_gradients_match_float64_autograd(autograd_device, settings):
    logits = create_edge_case_logits(4, 4500, torch.float32)
    logits[3, 9] = 30  # A confident row, whose entropy is about 1e-7.
    is_kept = compute_expected_log_probs(logits, **settings).isfinite()
    tokens, grad_output = logits.argmax(1), torch.randn(2, 4)
    initial_temperature = torch.full((4, 1), settings.get("temperature", 1), dtype=torch.float64)

    inputs = logits.to(autograd_device).requires_grad_(), initial_temperature.requires_grad_()
    options = settings | {"temperature": inputs[1], "return_entropy": True}
    actual = torch.stack(token_log_probs(inputs[0], tokens, **options))
    actual_grads = torch.autograd.grad(actual, inputs, grad_output.to(autograd_device))

    inputs = logits.detach().double().where(is_kept, 0).requires_grad_(), inputs[1]
    scaled = inputs[0] / inputs[1].where(inputs[1] > 0, 1)
    all_log_probs = scaled.masked_fill(~is_kept, -math.inf).log_softmax(1)
    entropy = -(all_log_probs.exp() * all_log_probs.where(is_kept, 0)).sum(1)
    expected = torch.stack([all_log_probs.gather(1, tokens[:, None])[:, 0], entropy])
    expected_grads = torch.autograd.grad(expected, inputs, grad_output.double())
    assert_close(actual, expected.detach(), 1e-5, 1e-14)
    tolerance = expected_grads[0].abs().amax(1, keepdim=True).clamp(min=1e-9)
    assert_close(actual_grads[0].cpu() / tolerance, expected_grads[0] / tolerance, 0, 2e-5)
    assert_close(actual_grads[1], expected_grads[1], 1e-4, 1e-6)


@pytest.mark.parametrize("padding_count", [0, 5000])
@pytest.mark.parametrize("settings", [{}, {"top_k": 3}])
def test_confident_token_has_full_relative_precision(autograd_device, settings, padding_count):
    logits = torch.tensor([18.0, *[-math.inf] * padding_count, 0, -1], device=autograd_device)
    expected = -math.log1p(math.exp(-18) + math.exp(-19))
    assert token_log_probs(logits, torch.tensor(0), **settings).item() == pytest.approx(
        expected, 1e-5, 0
    )
    log_prob = token_log_probs(logits.requires_grad_(), torch.tensor(0), **settings)
    log_odds = log_prob - (-log_prob.expm1()).log()
    (grad,) = torch.autograd.grad(log_odds, logits)
    assert log_odds.item() == pytest.approx(17.687, abs=1e-3)
    assert grad[[0, -2, -1]].tolist() == pytest.approx([1, -0.7311, -0.2689], abs=1e-4)
    tiny_log_prob = token_log_probs(3 * logits.detach(), torch.tensor(0), **settings)
    assert tiny_log_prob.item() == pytest.approx(-math.exp(-54) - math.exp(-57), 1e-5, 0)


@pytest.mark.parametrize("ignore_index", [-100, 0])
@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"temperature": 0}])
def test_ignored_tokens_give_zero_and_ignored_rows_may_contain_nan(
    autograd_device, settings, ignore_index
):
    logits = torch.randn(3, 300)
    logits[:, 0], logits[1] = 1, math.nan
    tokens = logits.argsort(descending=True)[:, :2]
    tokens[1], tokens[2, 1] = ignore_index, ignore_index
    logits, is_counted = logits.to(autograd_device).requires_grad_(), tokens[::2] != ignore_index
    temperature = torch.tensor(settings.get("temperature", 0.8) * 1.0, requires_grad=True)
    options = settings | {"temperature": temperature, "return_entropy": True}
    values, entropy = token_log_probs(logits, tokens, ignore_index=ignore_index, **options)
    expected, expected_entropy = token_log_probs(logits[::2], tokens[::2].clamp(min=0), **options)
    expected = expected.where(is_counted.to(autograd_device), 0)
    assert values[1].tolist() == [0, 0] and entropy[1] == 0
    torch.testing.assert_close((values[::2], entropy[::2]), (expected, expected_entropy))
    losses = values.sum() + entropy.sum(), expected.sum() + expected_entropy.sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, (logits, temperature)) for loss in losses)
    )


def test_ignore_index_none_rejects_minus_100():
    with pytest.raises(ValueError, match="got -100"):
        token_log_probs(torch.zeros(3), torch.tensor(-100), ignore_index=None)


def test_result_can_be_masked_in_place(autograd_device):
    logits = torch.randn(2, 5, device=autograd_device, requires_grad=True)
    values = token_log_probs(logits, torch.tensor([0, 1]))
    values[0] = 0
    values.sum().backward()
    assert logits.grad.count_nonzero(1).tolist() == [0, 5]


@pytest.mark.parametrize("settings", SETTINGS)
def test_probabilities_without_a_gradient_match_the_oracle(any_backend_device, settings):
    logits = create_edge_case_logits(3, 4500, torch.bfloat16)
    actual = sampling_probs(logits.to(any_backend_device), **settings)
    assert_close(actual, compute_expected_log_probs(logits, **settings).exp(), 1e-5, 0)


@pytest.mark.parametrize("temperature", [1, 0.3, 1e-20, 1e20])
def test_small_input_path_matches_the_tiled_path(temperature, monkeypatch):
    logits, tokens = 3 * torch.randn(2, 4, 10) - 90, torch.randint(10, (2, 4, 3))
    tokens = tokens.where(
        tokens != logits.argmax(-1, keepdim=True), logits.argmin(-1, keepdim=True)
    )
    with monkeypatch.context() as patch:
        patch.setattr(log_probs, "compute_log_probs", None)
        actual = token_log_probs(logits, tokens, temperature=temperature)
    monkeypatch.setattr(log_probs, "_MAX_SMALL_SIZE", 0)
    torch.testing.assert_close(actual, token_log_probs(logits, tokens, temperature=temperature))
