"""Tiny Hugging Face models, and batches of token sequences for them."""

import pytest
import torch
from torch import nn

from . import oracles

SEQUENCE_LENGTHS = [5, 12, 9, 3, 12, 7]
PAD_TOKEN_ID = 1
_SIZES = {
    "vocab_size": 200,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
_CONFIG_OPTIONS = {
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.8},
    "gpt2": {"bos_token_id": 2, "eos_token_id": 2},
    "llama": {"bos_token_id": 0},
    "mamba": {"bos_token_id": 0, "eos_token_id": 2},
}


def build_pretrained_model(class_name, **config_options):
    """Return a randomly initialized `transformers.<class_name>` whose logits depend on context."""
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    options = _SIZES | {"initializer_range": 0.8, "pad_token_id": PAD_TOKEN_ID}
    options |= _CONFIG_OPTIONS.get(model_class.config_class.model_type, {}) | config_options
    return model_class(model_class.config_class(**options)).eval()


def add_lora_adapter(model):
    """Wrap a GPT-2 language model in a PEFT adapter."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config).eval()


def generate_sequences():
    """Return random sequences of `SEQUENCE_LENGTHS` that contain no special token."""
    return [torch.randint(3, 200, (length,)) for length in SEQUENCE_LENGTHS]


def pad_sequences(sequences, side, padding_value):
    """Stack `sequences` with padding on the "left", on the "right" or in the "middle"."""
    if side != "middle":
        return nn.utils.rnn.pad_sequence(sequences, True, padding_value, padding_side=side)
    max_length = max(map(len, sequences))
    rows = (sequence.tolist() for sequence in sequences)
    return torch.tensor(
        [row[:2] + [padding_value] * (max_length - len(row)) + row[2:] for row in rows]
    )


def build_padded_batch(sequences, side, pad_token_id=PAD_TOKEN_ID):
    return {
        "input_ids": pad_sequences(sequences, side, pad_token_id),
        "attention_mask": (pad_sequences(sequences, side, -1) >= 0).long(),
    }


def compute_unpadded_logits(model, sequences):
    """Return the logits of each sequence, from a call of `model` on that sequence only."""
    outputs = (model(input_ids=sequence[None]) for sequence in sequences)
    return [getattr(output, "logits", output)[0].detach() for output in outputs]


def compute_next_token_nll(model, sequences):
    """Return the row count and the mean NLL of a language model on unpadded `sequences`."""
    logits = torch.cat([logits[:-1] for logits in compute_unpadded_logits(model, sequences)])
    target = torch.cat([sequence[1:] for sequence in sequences])
    return len(target), oracles.compute_losses(logits, target).mean().item()
