"""`TokenSampler.generate_kwargs` in Hugging Face's `generate`."""

import copy
import math

import pytest
import torch
from support.samples import build_tiny_gpt

from tempscale_torch import TokenSampler
from tempscale_torch.sampling import functional

transformers = pytest.importorskip("transformers")
OUTPUT_OPTIONS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
SAMPLER = TokenSampler(temperature=3, top_k=120, top_p=0.9, min_p=0.001)
CONFIGS = [
    {},
    {"do_sample": False, "num_beams": 3},
    {"do_sample": True, "temperature": 0.1, "top_k": 2, "top_p": 0.3, "repetition_penalty": 1.5},
    {"do_sample": True, "min_p": 0.5, "typical_p": 0.2, "epsilon_cutoff": 0.05, "eta_cutoff": 0.5},
    {"do_sample": True, "top_h": 0.2},
    {"guidance_scale": 3.0, "exponential_decay_length_penalty": (1, 3.0), "eos_token_id": 199},
    {"dola_layers": "high", "assistant_ensemble_weight": 0.5},
]


@pytest.mark.parametrize("config", CONFIGS)
def test_generation_config_does_not_change_the_distribution(config):
    model, input_ids = build_tiny_gpt()
    model.generation_config.update(**config)
    output = model.generate(
        input_ids[:, :3], max_new_tokens=6, **SAMPLER.generate_kwargs(), **OUTPUT_OPTIONS
    )
    logits, tokens = torch.stack(output.logits, 1), output.sequences[:, 3:]
    torch.testing.assert_close(torch.stack(output.scores, 1).exp(), SAMPLER.probs(logits))
    scores = model.compute_transition_scores(output.sequences, output.scores)
    torch.testing.assert_close(scores, SAMPLER.log_probs(logits, tokens))
    assert (tokens != logits.argmax(-1)).float().mean() > 0.5


def test_sampler_accepts_generation_config_values():
    config = transformers.GenerationConfig(do_sample=True, top_p=0.9)
    settings = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    assert (
        None in settings.values() and TokenSampler(**settings).to_dict().items() > settings.items()
    )
    logits = torch.randn(3, 20)
    assert torch.equal(
        TokenSampler(**settings).probs(logits), TokenSampler(top_p=0.9).probs(logits)
    )


def test_greedy_sampler_with_a_penalty_matches_greedy_search():
    model, input_ids = build_tiny_gpt()
    options = {"max_new_tokens": 8, "repetition_penalty": 3.0}
    actual = model.generate(
        input_ids[:, :3], **TokenSampler(temperature=0).generate_kwargs() | options
    )
    assert torch.equal(actual, model.generate(input_ids[:, :3], do_sample=False, **options))


@pytest.mark.parametrize("config", [{}, CONFIGS[2]])
def test_identical_assistant_has_every_draft_accepted(config):
    model, input_ids = build_tiny_gpt()
    model.generation_config.update(**config)
    assistant, forward_calls = copy.deepcopy(model), []
    assistant.generation_config.update(
        num_assistant_tokens=5,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0,
    )
    model.register_forward_hook(lambda *_: forward_calls.append(1))
    options = {"max_new_tokens": 48, "assistant_model": assistant}
    assert model.generate(input_ids[:1, :3], **options, **SAMPLER.generate_kwargs()).shape == (
        1,
        51,
    )
    assert len(forward_calls) == 48 // 6


def test_watermark_is_detected():
    model, input_ids = build_tiny_gpt()
    watermark = transformers.WatermarkingConfig(bias=3.0)
    model.config.bos_token_id = 200  # The detector needs one.
    detector = transformers.WatermarkDetector(model.config, "cpu", watermark)
    for config in (watermark, None):
        options = {"max_new_tokens": 60, "watermarking_config": config}
        output = model.generate(input_ids[:4, :3], **options, **SAMPLER.generate_kwargs())
        assert detector(output[:, 3:]).tolist() == [config is watermark] * 4


def test_nan_row_raises(monkeypatch):
    model, input_ids = build_tiny_gpt()
    model.lm_head.register_forward_hook(
        lambda _, __, output: output.index_fill(-1, input_ids[0, :1], math.nan)
    )
    with pytest.raises(ValueError, match="got NaN"):
        model.generate(input_ids[:, :3], max_new_tokens=1, **SAMPLER.generate_kwargs())
    monkeypatch.setattr(
        functional, "can_read_without_sync", lambda _: False
    )  # As on CUDA, or compiled.
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        model.generate(input_ids[:, :3], max_new_tokens=1, **SAMPLER.generate_kwargs())


def test_generation_config_bans_stay_in_force():
    model, input_ids = build_tiny_gpt()
    model.generation_config.no_repeat_ngram_size = 1
    model.generation_config.sequence_bias = [[[token], -math.inf] for token in range(1, 100)]
    sequences = model.generate(input_ids[:, :1], max_new_tokens=30, **SAMPLER.generate_kwargs())
    assert not ((sequences[:, 1:] > 0) & (sequences[:, 1:] < 100)).any()
    assert [len(sequence.unique()) for sequence in sequences] == [31] * len(sequences)


def ban_odd_tokens(input_ids, scores):
    return scores.index_fill(-1, torch.arange(1, scores.shape[-1], 2), -math.inf)


def merge_in_place(arguments, options):
    arguments.update(options)
    return arguments


@pytest.mark.parametrize(
    "merge",
    [
        lambda options: SAMPLER.generate_kwargs(**options),
        lambda options: SAMPLER.generate_kwargs() | options,
        lambda options: options | SAMPLER.generate_kwargs(),
        lambda options: SAMPLER.generate_kwargs(**options).copy() | {"logits_processor": None},
        lambda options: merge_in_place(SAMPLER.generate_kwargs(), options),
    ],
)
def test_callers_processor_runs_before_the_sampler(merge):
    model, input_ids = build_tiny_gpt()
    arguments = merge({"logits_processor": [ban_odd_tokens], "max_new_tokens": 3, **OUTPUT_OPTIONS})
    output = model.generate(input_ids[:, :3], **arguments)
    expected = SAMPLER.probs(ban_odd_tokens(None, torch.stack(output.logits, 1)))
    torch.testing.assert_close(torch.stack(output.scores, 1).exp(), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "paged"},
        {"assistant_ensemble_weight": 0.5},
        {"temperature": 0.5},
        {"num_beams": 2},
        {"do_sample": False},
    ],
)
def test_options_that_bypass_the_sampler_raise(options):
    model, input_ids = build_tiny_gpt()
    (name,) = options
    with pytest.raises(ValueError, match=name):
        SAMPLER.generate_kwargs(**options)
    with pytest.raises(ValueError, match=name):
        SAMPLER.generate_kwargs() | options
    with pytest.raises((TypeError, NotImplementedError), match=name):
        model.generate(input_ids, max_new_tokens=1, **SAMPLER.generate_kwargs(), **options)


def test_guidance_can_be_enabled():
    model, input_ids = build_tiny_gpt()
    options = {"max_new_tokens": 6, "guidance_scale": 3.0}
    actual = model.generate(input_ids[:1, :3], **TokenSampler(top_k=1).generate_kwargs(**options))
    assert torch.equal(actual, model.generate(input_ids[:1, :3], do_sample=False, **options))


def test_generate_installs_no_warper(monkeypatch):
    model, input_ids = build_tiny_gpt()
    processor_counts = []
    monkeypatch.setattr(
        transformers.LogitsProcessorList,
        "__call__",
        lambda processors, _, scores: processor_counts.append(len(processors)) or scores,
    )
    model.generate(input_ids, max_new_tokens=1, **SAMPLER.generate_kwargs(top_k=None, min_p=0.0))
    assert processor_counts == [1]
