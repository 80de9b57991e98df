"""Defaults of Hugging Face models that would make the logits depend on the padding."""

import pytest
import torch
from support import oracles
from support.language_models import (
    PAD_TOKEN_ID,
    build_padded_batch,
    build_pretrained_model,
    compute_next_token_nll,
    compute_unpadded_logits,
    generate_sequences,
    pad_sequences,
)
from support.samples import approx_relative
from torch import nn

from tempscale_torch import TemperatureScaler

EOS_TOKEN_ID = 2
CLASS_LABELS = torch.tensor([0, 1] * 3)


def forward_input_ids(model, batch):
    return model(batch["input_ids"]), batch.get("labels", batch["input_ids"])


@pytest.mark.parametrize("step", [None, forward_input_ids])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("config_pad_id", "pad_id"),
    [(PAD_TOKEN_ID, PAD_TOKEN_ID), (EOS_TOKEN_ID, EOS_TOKEN_ID), (None, EOS_TOKEN_ID)],
)
def test_padding_without_a_mask_is_rejected(config_pad_id, pad_id, side, step):
    model = build_pretrained_model("GPT2LMHeadModel", pad_token_id=config_pad_id)
    input_ids = pad_sequences(generate_sequences(), side, pad_id)
    batch = {"input_ids": input_ids, "special_tokens_mask": (input_ids == pad_id).long()}
    with pytest.raises(ValueError, match=f"token {pad_id}.*attention_mask"):
        TemperatureScaler(model, task="causal_lm").fit([batch], step=step)
    assert not model._forward_pre_hooks


TOKEN_IDS = torch.arange(3, 15).view(2, 6)


@pytest.mark.parametrize(
    ("batches", "pattern"),
    [
        ({"input_ids": TOKEN_IDS}, r"pass \[batch\]"),
        (TOKEN_IDS, r"input_ids\.split"),
        ([{"input_ids": row} for row in TOKEN_IDS.tolist()], "padding collator"),
        ([{"input_ids": row, "labels": row} for row in TOKEN_IDS.tolist()], "padding collator"),
    ],
)
def test_unbatched_input_error_names_the_remedy(batches, pattern):
    scaler = TemperatureScaler(build_pretrained_model("GPT2LMHeadModel"), task="causal_lm")
    with pytest.raises(ValueError, match=pattern):
        scaler.fit(batches)


def test_single_trailing_token_is_padding_unless_it_is_eos():
    model = build_pretrained_model("GPT2LMHeadModel", pad_token_id=EOS_TOKEN_ID)
    scaler, input_ids = TemperatureScaler(model, task="causal_lm"), torch.randint(3, 200, (4, 9))
    input_ids[0, -1] = input_ids[1, 0] = EOS_TOKEN_ID
    assert scaler.evaluate([input_ids])[0].n_samples == 32
    model.config.pad_token_id = input_ids[0, -1] = PAD_TOKEN_ID
    with pytest.raises(ValueError, match="attention_mask"):
        scaler.evaluate([input_ids])
    batch = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    assert scaler.evaluate([batch])[0].n_samples == 32


@pytest.mark.parametrize("ignore_index", [-100, PAD_TOKEN_ID])
def test_ignored_right_padding_needs_no_mask_in_a_causal_model(ignore_index):
    model, sequences = build_pretrained_model("GPT2LMHeadModel"), generate_sequences()
    batch = [pad_sequences(sequences, "right", value) for value in (PAD_TOKEN_ID, ignore_index)]
    scaler = TemperatureScaler(model, task="causal_lm")
    report, _ = scaler.evaluate([batch], ignore_index=ignore_index)
    expected = compute_next_token_nll(model, sequences)
    assert (report.n_samples, report.nll) == approx_relative(expected)


def test_encoder_needs_a_mask_and_right_padding():
    model, sequences = build_pretrained_model("BertForSequenceClassification"), generate_sequences()
    scaler = TemperatureScaler(model)
    with pytest.raises(ValueError, match="without an attention_mask"):
        scaler.fit([(pad_sequences(sequences, "right", PAD_TOKEN_ID), CLASS_LABELS)])
    with pytest.raises(ValueError, match="padding_side = 'right'"):
        scaler.fit([(build_padded_batch(sequences, "left"), CLASS_LABELS)])


def test_wrapper_that_derives_the_mask_is_accepted():
    class MaskingWrapper(nn.Sequential):
        def forward(self, input_ids):
            return self[0](input_ids, input_ids != PAD_TOKEN_ID)

    model, sequences = build_pretrained_model("BertForSequenceClassification"), generate_sequences()
    batch = pad_sequences(sequences, "right", PAD_TOKEN_ID), CLASS_LABELS
    assert_unpadded_nll(MaskingWrapper(model), sequences, batch)


@pytest.mark.parametrize("side", ["left", "right"])
def test_decoder_classifier_skips_a_padding_token_that_its_config_lacks(side):
    model, sequences = (
        build_pretrained_model("LlamaForSequenceClassification"),
        generate_sequences(),
    )
    batch = build_padded_batch(sequences, side, EOS_TOKEN_ID), CLASS_LABELS
    assert_unpadded_nll(model, sequences, batch)


@pytest.mark.slow
def test_wrapper_compiled_as_a_full_graph_is_accepted():
    class Wrapper(nn.Sequential):
        def forward(self, input_ids, attention_mask):
            return self[0](input_ids, attention_mask).logits

    model, sequences = build_pretrained_model("LlamaForCausalLM"), generate_sequences()
    compiled = torch.compile(Wrapper(model), backend="eager", fullgraph=True)
    batch = build_padded_batch(sequences, "left")
    report, _ = TemperatureScaler(compiled, task="causal_lm").evaluate([batch])
    assert report.nll == approx_relative(compute_next_token_nll(model, sequences)[1])


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_padding_without_a_mask_is_rejected_in_an_already_compiled_wrapper(in_place):
    wrapper = nn.Sequential(build_pretrained_model("BertForSequenceClassification")).eval()
    compile_module = nn.Module.compile if in_place else torch.compile
    compiled = compile_module(wrapper, backend="eager")
    compiled = wrapper if in_place else compiled
    input_ids = pad_sequences(generate_sequences(), "right", PAD_TOKEN_ID)
    with torch.no_grad():
        compiled(input_ids)
    with pytest.raises(ValueError, match="without an attention_mask"):
        TemperatureScaler(compiled).evaluate([(input_ids, CLASS_LABELS)])


def assert_unpadded_nll(model, sequences, batch):
    logits = torch.stack(compute_unpadded_logits(model, sequences))
    expected = oracles.compute_losses(logits, CLASS_LABELS).mean()
    assert TemperatureScaler(model).evaluate([batch])[0].nll == approx_relative(expected)


def test_decoder_labels_that_contain_the_pad_token_are_rejected():
    model = build_pretrained_model(
        "T5ForConditionalGeneration", d_ff=8, decoder_start_token_id=0, eos_token_id=2
    )
    batch = build_padded_batch(generate_sequences(), "right")
    with pytest.raises(ValueError, match="ignore_index.*decoder_attention_mask"):
        TemperatureScaler(model).fit([batch | {"labels": batch["input_ids"]}])


def test_counted_padding_of_an_embedding_is_rejected():
    scaler = TemperatureScaler(nn.Embedding(200, 5, padding_idx=PAD_TOKEN_ID))
    input_ids = pad_sequences(generate_sequences(), "right", PAD_TOKEN_ID)
    with pytest.raises(ValueError, match="padding token 1, whose target would be counted"):
        scaler.evaluate([(input_ids, input_ids % 5)])
    target = (input_ids % 5).where(input_ids != PAD_TOKEN_ID, -100)
    assert scaler.evaluate([(input_ids, target)])[0].n_samples == 48
