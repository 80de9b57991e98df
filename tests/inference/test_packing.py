"""A packed batch gives the result of its separate sequences."""

import pytest
import torch
from support.language_models import (
    add_lora_adapter,
    build_pretrained_model,
    compute_next_token_nll,
    generate_sequences,
)
from support.samples import approx_relative, build_tiny_gpt

from tempscale_torch import TemperatureScaler

transformers = pytest.importorskip("transformers")


def pack_sequences(sequences, **collator_options):
    collator = transformers.DataCollatorWithFlattening(**collator_options)
    return collator([{"input_ids": sequence} for sequence in sequences])


def forward_batch(model, batch):
    return model(**batch), batch["labels"]


def assert_unpacked_nll(model, sequences, batches, step=None):
    report, _ = TemperatureScaler(model, task="causal_lm").evaluate(batches, step=step)
    expected = compute_next_token_nll(model, sequences)
    assert (report.n_samples, report.nll) == approx_relative(expected)


@pytest.mark.parametrize("step", [None, forward_batch])
@pytest.mark.parametrize(
    ("class_name", "config_options"),
    [
        ("LlamaForCausalLM", {}),
        ("BloomForCausalLM", {}),  # It does not isolate packed sequences, even without a cache.
        ("MambaForCausalLM", {}),
        ("RobertaForCausalLM", {"is_decoder": True}),  # Its positions do not start at 0.
    ],
)
def test_packed_nll_equals_unpacked_nll(class_name, config_options, step):
    model, sequences = build_pretrained_model(class_name, **config_options), generate_sequences()
    batches = [pack_sequences(sequences[:5]), pack_sequences(sequences[5:])]
    assert_unpacked_nll(model, sequences, batches, step)


@pytest.mark.parametrize("step", [None, forward_batch])
@pytest.mark.parametrize(
    "collator_options",
    [
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        {"return_position_ids": False, "return_flash_attn_kwargs": True},
        {"return_position_ids": False, "return_seq_idx": True},
        {"return_tensors": "np"},
    ],
)
def test_every_boundary_format_is_split(collator_options, step):
    model = build_pretrained_model("LlamaForCausalLM")
    sequences = [*generate_sequences(), torch.tensor([7])]
    assert_unpacked_nll(model, sequences, [pack_sequences(sequences, **collator_options)], step)


@pytest.mark.parametrize("step", [None, forward_batch])
def test_packed_batch_without_position_ids_is_rejected(step):
    model, sequences = build_pretrained_model("LlamaForCausalLM"), generate_sequences()
    scaler, batch = (
        TemperatureScaler(model, task="causal_lm"),
        pack_sequences(sequences, return_position_ids=False),
    )
    with pytest.raises(ValueError, match="may pack several sequences.*position_ids"):
        scaler.evaluate([batch], step=step)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    assert scaler.evaluate([batch], step=step)[0].n_samples == 42
    single_batch = pack_sequences(sequences[:1], return_position_ids=False)
    assert_unpacked_nll(model, sequences[:1], [single_batch], step)


def test_several_packed_rows_without_labels_are_split():
    model, sequences = build_pretrained_model("GPT2LMHeadModel"), generate_sequences()
    packed = pack_sequences([sequences[index] for index in (0, 5, 1, 2, 3, 4)])
    batch = {key: packed[key].view(4, 12) for key in ("input_ids", "position_ids")}
    assert_unpacked_nll(model, sequences, [batch])


def test_packed_fit_has_the_unpacked_interval():
    model, input_ids = build_tiny_gpt()
    scaler = TemperatureScaler(model, task="causal_lm")
    expected = scaler.fit([input_ids]).result
    actual = scaler.fit([pack_sequences(input_ids)]).result
    assert (actual.n_examples, *actual.interval) == approx_relative((16, *expected.interval))


@pytest.mark.parametrize(
    "wrap_model",
    [
        lambda model: model,
        add_lora_adapter,
        pytest.param(lambda model: torch.compile(model, backend="eager"), marks=pytest.mark.slow),
    ],
)
def test_step_that_packs_sequences_runs_without_a_cache(wrap_model):
    model, sequences = wrap_model(build_pretrained_model("GPT2LMHeadModel")), generate_sequences()
    assert_unpacked_nll(
        model,
        sequences,
        [sequences],
        lambda model, batch: forward_batch(model, pack_sequences(batch)),
    )
    assert model.config.use_cache and not any(
        module._forward_pre_hooks for module in model.modules()
    )


@pytest.mark.parametrize("class_name", ["BloomForCausalLM", "MambaForCausalLM"])
def test_step_that_packs_for_a_model_without_isolation_is_rejected(class_name):
    scaler = TemperatureScaler(build_pretrained_model(class_name), task="causal_lm")
    with pytest.raises(ValueError, match="this model lets them attend to each other"):
        scaler.fit(
            [generate_sequences()],
            step=lambda model, batch: forward_batch(model, pack_sequences(batch)),
        )


def test_step_that_continues_from_a_cache_keeps_it():
    def continue_from_prefix(model, input_ids):
        prefix_output = model(input_ids[:, :2], position_ids=torch.arange(2)[None])
        output = model(input_ids[:, 2:], prefix_output.to_tuple()[1])
        return torch.cat([prefix_output.logits, output.logits], 1), input_ids

    model, sequences = build_pretrained_model("GPT2LMHeadModel"), generate_sequences()
    batches = [sequence[None] for sequence in sequences]
    assert_unpacked_nll(model, sequences, batches, continue_from_prefix)


@pytest.mark.parametrize(
    "convert_batch",
    [
        lambda batch: batch | {"attention_mask": torch.ones_like(batch["input_ids"])},
        lambda batch: batch | {"example_ids": torch.arange(6)},
        lambda batch: ({key: batch[key] for key in ("input_ids", "position_ids")}, batch["labels"]),
    ],
)
def test_packed_batch_that_cannot_be_split_is_rejected(convert_batch):
    scaler = TemperatureScaler(build_pretrained_model("GPT2LMHeadModel"), task="causal_lm")
    with pytest.raises(ValueError, match="packs several sequences in a row"):
        scaler.fit([convert_batch(pack_sequences(generate_sequences()))])


def test_step_that_passes_a_mask_with_packed_sequences_is_rejected():
    scaler = TemperatureScaler(build_pretrained_model("GPT2LMHeadModel"), task="causal_lm")
    batch = pack_sequences(generate_sequences()) | {"attention_mask": torch.ones(1, 48)}
    with pytest.raises(ValueError, match="Remove attention_mask"):
        scaler.fit([batch], step=forward_batch)


def test_packed_smollm2_fits_the_unpacked_temperature(data_directory):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lines = (data_directory / "text/sst2_dev.tsv").read_text(encoding="utf-8").splitlines()[1:9]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sequences = [torch.tensor(ids) for ids in tokenizer(lines).input_ids]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    scaler = TemperatureScaler(model, task="causal_lm")
    expected = scaler.fit(sequence[None] for sequence in sequences).temperature
    assert scaler.fit([pack_sequences(sequences)]).temperature == approx_relative(expected)
