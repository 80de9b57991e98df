"""Labels that are the input tokens must have the shift that the task expects."""

import pytest
import torch
from support import oracles
from support.samples import approx_relative, build_tiny_gpt

from tempscale_torch import TemperatureScaler


@pytest.fixture(scope="module")
def model_and_tokens():
    torch.manual_seed(0)
    return build_tiny_gpt()


def test_correctly_shifted_labels_fit_the_optimum(model_and_tokens):
    model, input_ids = model_and_tokens
    logits = model(input_ids).logits[:, :-1].flatten(0, 1)
    expected = approx_relative(oracles.fit_temperature(logits, input_ids[:, 1:].flatten()))
    scaler = TemperatureScaler(model, task="causal_lm")
    assert scaler.fit(input_ids.split(4)).temperature == expected
    scaler.fit(
        [{"text": input_ids}], step=lambda model, batch: (model(batch["text"]), batch["text"])
    )
    assert scaler.temperature == expected
    shifted_batch = input_ids[:, :-1], input_ids[:, 1:]
    assert TemperatureScaler(model).fit([shifted_batch]).temperature == expected


@pytest.mark.parametrize("example_count", [1, 16])
@pytest.mark.parametrize("is_padded", [False, True])
def test_wrongly_shifted_labels_are_rejected(model_and_tokens, is_padded, example_count):
    model, input_ids = model_and_tokens[0], model_and_tokens[1][:example_count]
    inputs, shifted_labels = {"input_ids": input_ids}, input_ids.roll(-1, 1)
    if is_padded:  # The padding differs between the inputs and the labels.
        mask = (torch.arange(24) < 20).expand_as(input_ids)
        inputs = {"input_ids": input_ids.where(mask, 7), "attention_mask": mask}
    for method in (TemperatureScaler(model).fit, TemperatureScaler(model).evaluate):
        with pytest.raises(ValueError, match="repeat input_ids.*task='causal_lm'"):
            method([inputs | {"labels": input_ids}])
    with pytest.raises(ValueError, match="already the next tokens"):
        TemperatureScaler(model, task="causal_lm").fit([inputs | {"labels": shifted_labels}])


def test_step_that_shifts_causal_labels_is_rejected(model_and_tokens):
    def shift_labels(model, batch):
        return model(**batch).logits[:, :-1], batch["input_ids"][:, 1:]

    model, input_ids = model_and_tokens
    with pytest.raises(ValueError, match="already the next tokens"):
        TemperatureScaler(model, task="causal_lm").fit(
            [{"input_ids": input_ids}], step=shift_labels
        )
