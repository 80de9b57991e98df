"""`TokenSampler`, compiled sampling, and agreement with transformers."""

import copy
import json
import math

import pytest
import torch

import tempscale_torch
from tempscale_torch import TemperatureScaler, TokenSampler, sample, sampling_probs


@pytest.mark.parametrize("top_p", [0.9, torch.tensor([0.9, 0.5])])
def test_to_dict_restores_the_sampler(top_p):
    sampler = TokenSampler(temperature=0.7, top_k=5, top_p=top_p, order="temperature_last").half()
    saved = json.loads(json.dumps(sampler.to_dict()))
    assert list(saved) == ["temperature", "top_k", "top_p", "min_p", "order"]
    assert all(f"{name}={value!r}" in repr(sampler) for name, value in saved.items())
    logits = torch.randn(2, 30)
    expected = sampling_probs(logits, **{**saved, "top_p": top_p})
    assert torch.equal(TokenSampler(**saved).probs(logits), expected)
    assert torch.equal(sampler(logits, seed=1), sample(logits, **saved, seed=1))


@pytest.mark.parametrize(
    "invalid_settings", [{"top_p": 2}, {"top_k": [1, -2]}, {"order": ""}, {"min_p": "0"}]
)
def test_constructor_rejects_invalid_settings(invalid_settings):
    with pytest.raises(ValueError, match=f"{next(iter(invalid_settings))} must"):
        TokenSampler(**invalid_settings)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"), [(0.8, 0, 0.9, 0), (1.3, 50, 0.95, 0.02)]
)
def test_kept_tokens_match_transformers_on_real_logits(
    data_directory, temperature, top_k, top_p, min_p
):
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    text = (data_directory / "text/wikitext2_valid.txt").read_text(encoding="utf-8")[:500]
    input_ids = transformers.AutoTokenizer.from_pretrained(name)(
        text, return_tensors="pt"
    ).input_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(name)(input_ids).logits[0].detach()
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 10**6),
    ]
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    expected_mask = (
        transformers.LogitsProcessorList(warpers)(input_ids, logits.double()) > -math.inf
    )
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    actual_mask = sampling_probs(logits, **settings) > 0
    cutoff_logit = logits.where(actual_mask, math.inf).amin(1, keepdim=True)
    assert ((logits - cutoff_logit)[actual_mask != expected_mask].abs() < 1e-3).all()
    assert (actual_mask == expected_mask).all(1).float().mean() > 0.9
    for _ in range(10):
        assert actual_mask.gather(1, sample(logits, **settings)[:, None]).all()


@pytest.mark.real_gpu
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.slow
def test_fullgraph_compile_matches_eager(backend, device):
    torch.compiler.reset()
    scaler, sampler = TemperatureScaler(temperature=2).to(device), TokenSampler(top_k=9, top_p=0.9)

    @torch.compile(fullgraph=True)
    def decode_step(logits, temperature, seed):
        seeded = tempscale_torch.sample(
            logits, temperature=temperature, top_p=0.9, seed=seed, backend=backend
        )
        return seeded, sampler(scaler(logits), backend=backend)

    logits, seed = torch.randn(64, 2000, device=device), torch.arange(64, device=device)
    temperature = torch.full((64,), 0.7, device=device)
    expected = sample(logits, temperature=0.7, top_p=0.9, seed=seed, backend=backend)
    is_kept = sampler.probs(logits / 2) > 0
    logits[0, 5], temperature[1], expected[:2] = math.nan, -1, -1
    with torch.no_grad():
        (seeded, first), (_, second) = (decode_step(logits, temperature, seed) for _ in "12")
    assert torch.equal(seeded, expected) and first[0] == -1
    assert is_kept[1:].gather(1, first[1:, None]).all() and not torch.equal(first, second)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.slow
def test_changing_settings_and_shapes_stay_within_the_recompile_limit(backend):
    torch.compiler.reset()
    compiled = torch.compile(sample, fullgraph=True, backend="aot_eager")
    for row_count in range(14):  # More values than the compiler would compile one by one.
        temperature, top_k, top_p = row_count / 10, row_count + 3, 1 - row_count / 20
        settings = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": top_p / 9,
            "seed": row_count,
            "offset": row_count,
            "backend": backend,
        }
        logits = torch.randn(row_count + 2, 50)
        assert torch.equal(compiled(logits, **settings), sample(logits, **settings))


@pytest.mark.slow
def test_seeds_created_in_compiled_code_match_eager():
    def draw_tokens(logits):
        return (
            sample(logits, seed=2**63 + 5, offset=2**40),
            sample(logits, seed=torch.arange(4) + 2**62, offset=torch.arange(4)),
            sample(logits, seed=[1, None, 2**63, 4], temperature=[0.5, 0, None, 2.0]),
        )

    logits = torch.randn(4, 50)
    torch.testing.assert_close(
        torch.compile(draw_tokens, fullgraph=True)(logits), draw_tokens(logits)
    )


@pytest.mark.filterwarnings("ignore")
def test_tracing_does_not_freeze_the_tokens():
    traced = torch.jit._trace.trace(TokenSampler(temperature=0), torch.eye(3))  # Public in 2.11.
    assert traced(torch.eye(3).flip(0)).tolist() == [2, 1, 0]


def test_exported_program_has_only_aten_operators():
    program = torch.export.export(TokenSampler(top_p=0.1), (torch.randn(2, 9),))
    assert "tempscale" not in program.graph_module.code
    assert program.module()(9 * torch.eye(9)[:2]).tolist() == [0, 1]


def test_device_path_neither_syncs_nor_mixes_devices():
    """Meta tensors use CUDA's code path. They raise on any read, and with a CPU operand."""
    logits, row_values = (
        torch.empty(2, 5000, device="meta").bfloat16(),
        torch.empty(2, device="meta"),
    )
    per_row = {
        "temperature": row_values,
        "top_k": row_values.long(),
        "top_p": row_values,
        "min_p": row_values,
    }
    outputs = [
        sample(TemperatureScaler().to("meta")(logits), **per_row, seed=row_values.long()),
        sample(logits, top_p=torch.tensor([0.5, 0.9]), seed=[1, 2]),
        TokenSampler(top_k=5, top_p=0.9, min_p=0.1)(logits),
        sampling_probs(logits, **per_row).argmax(1),
    ]
    assert {(output.device.type, output.shape) for output in outputs} == {("meta", (2,))}


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("backend", ["reference", "cuda", "triton"])
def test_cuda_graph_replays_with_fresh_randomness(backend):
    logits = torch.randn(32, 128256, device="cuda").bfloat16()
    sampler = TokenSampler(temperature=torch.full((32,), 0.8), top_p=0.9).cuda()
    sampler(logits, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture fails on any host sync.
        tokens = sampler(logits, backend=backend)
    draws = [graph.replay() or tokens.clone() for _ in range(2)]
    assert not torch.equal(*draws)
    assert (sampler.probs(logits).gather(1, torch.stack(draws, 1)) > 0).all()


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_cuda_graph_of_a_serving_step_follows_its_offset(backend):
    logits = torch.randn(8, 128256, device="cuda").bfloat16()
    seeds, offsets = torch.arange(8, device="cuda"), torch.zeros(8, dtype=torch.long, device="cuda")

    def decode_step():
        options = {"top_n": 5, "seed": seeds, "offset": offsets, "backend": backend}
        output = TokenSampler(top_p=0.9).sample_with_log_probs(logits, **options)
        return *output, *TokenSampler().log_probs(logits, output.tokens, return_entropy=True)

    first_tokens, graph = decode_step()[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = decode_step()
    offsets += 1
    graph.replay()
    torch.testing.assert_close(outputs, decode_step(), rtol=0, atol=0)
    assert not torch.equal(outputs[0], first_tokens)


@pytest.mark.real_gpu
@pytest.mark.slow
def test_sample_with_log_probs_compiles_with_fullgraph(device):
    torch.compiler.reset()
    sampler, logits = TokenSampler(top_p=0.9), torch.randn(2, 3, 2000, device=device)
    compiled = torch.compile(sampler.sample_with_log_probs, fullgraph=True)
    for offset, top_n in enumerate([5, 2, 3]):
        options = {"top_n": top_n, "log_prob_mode": "raw", "seed": 4, "offset": offset}
        expected = sampler.sample_with_log_probs(logits, **options)
        torch.testing.assert_close(compiled(logits, **options), expected)


def test_parameter_temperature_is_registered_and_trained():
    sampler = copy.deepcopy(
        TokenSampler(temperature=torch.nn.Parameter(torch.tensor(2.0))).double()
    )
    assert [name for name, _ in sampler.named_parameters()] == ["temperature"]
    sampler.log_probs(torch.tensor([1.0, 0.0]), torch.tensor(0)).backward()
    assert sampler.temperature.grad.item() == pytest.approx(-0.25 / (1 + math.exp(0.5)))
    sampler.load_state_dict({"temperature": torch.tensor(3.0)})
    assert sampler.to_dict()["temperature"] == 3


def test_state_dict_of_0_2_0_loads_into_a_parameter_temperature():
    model = torch.nn.Sequential(TokenSampler(temperature=torch.nn.Parameter(torch.tensor(2.0))))
    state_dict = torch.nn.Sequential(torch.nn.Identity()).state_dict()  # Empty, and of version 1.
    model.load_state_dict(state_dict)
    assert model[0].temperature == 2
    state_dict._metadata["0"]["version"] = 2
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state_dict)
