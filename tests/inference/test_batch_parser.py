"""Which batches `fit` and `evaluate` accept without a `step`."""

import re
from collections import UserDict
from pathlib import Path

import pytest
import torch
from support import oracles
from support.samples import approx_relative, build_rows_with_optimum
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tempscale_torch import TemperatureScaler

LOGITS, TARGET = build_rows_with_optimum(3)
HALF_LOGITS, WEIGHT = LOGITS / 2, torch.ones(4)
TOKEN_LOGITS, TOKEN_TARGET = LOGITS[:, None].expand(4, 3, 2), TARGET[:, None].expand(4, 3)
MASK = torch.tensor([[1, 1, 0]] * 4)


class SingleInputModel(nn.Module):
    def forward(self, x, return_features=False):
        return x


class TwoInputModel(nn.Module):
    def forward(self, x, y):
        return x + y


class OptionalMaskModel(nn.Module):
    def forward(self, x, mask=None):
        return x


class KwargsModel(nn.Module):
    def forward(self, **inputs):
        return inputs["x"]


class MappingInputModel(nn.Module):
    def forward(self, batch):
        return batch["a"] + batch["b"]


class ListInputModel(nn.Module):
    def forward(self, views):
        return sum(views)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (None, (LOGITS.numpy(), TARGET.tolist())),
        (None, {"logits": LOGITS, "labels": TARGET, "index": torch.arange(4)}),
        (SingleInputModel(), [LOGITS, TARGET, ["a.png"] * 4, {"path": [Path("a.png")] * 4}]),
        (SingleInputModel(), {"image": LOGITS, "label": TARGET, "path": ["a.png"] * 4}),
        (SingleInputModel(), {"image": LOGITS, "index": torch.arange(4), "labels": TARGET}),
        (SingleInputModel(), UserDict(x=LOGITS, target=TARGET, index=torch.arange(4))),
        (SingleInputModel(), ({"x": LOGITS}, TARGET)),
        (OptionalMaskModel(), (LOGITS, TARGET, ("a.png",) * 4)),
        (TwoInputModel(), (HALF_LOGITS, HALF_LOGITS, TARGET)),
        (TwoInputModel(), ((HALF_LOGITS, HALF_LOGITS), TARGET)),
        (TwoInputModel(), {"x": HALF_LOGITS, "y": HALF_LOGITS, "labels": TARGET}),
        (MappingInputModel(), ({"a": HALF_LOGITS, "b": HALF_LOGITS}, TARGET)),
        (MappingInputModel(), {"a": HALF_LOGITS, "b": HALF_LOGITS, "labels": TARGET}),
        (KwargsModel(), {"x": LOGITS, "extra": TARGET, "labels": TARGET}),
        (ListInputModel(), ([HALF_LOGITS, HALF_LOGITS], TARGET)),
    ],
)
def test_unambiguous_batch_fits_the_optimum(model, batch):
    assert TemperatureScaler(model).fit([batch] * 3).temperature == approx_relative(3)


@pytest.mark.parametrize(
    "wrap_model",
    [
        TemperatureScaler,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.export.export(model, (LOGITS, LOGITS + 1)).module(),
        *[lambda model: torch.jit.trace(model, (LOGITS, LOGITS))] * hasattr(torch.jit, "trace"),
    ],
)
def test_signature_is_resolved_through_wrappers(wrap_model):
    scaler = TemperatureScaler(wrap_model(TwoInputModel()))
    assert scaler.fit([(HALF_LOGITS, HALF_LOGITS, TARGET)] * 3).temperature == approx_relative(3)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ((LOGITS, TARGET), r"float32\[4, 2\]: it has no target.*iterable of batches"),
        ([{"x": LOGITS}], r"'x': float32\[4, 2\]\}: it has no target.*'labels'"),
        ([{"a": LOGITS, "b": LOGITS, "labels": TARGET}], r"keys do not match.*\['x', "),
        (["text"], "str: it is not a tuple"),
        ([(LOGITS, TARGET)] * 2 + [(LOGITS, TARGET[:3]), (LOGITS[:3], TARGET)], "must have shape"),
        ([(LOGITS, TARGET)] * 2 + [(LOGITS, TARGET + 1)], "got 2 in row 11"),
        ([(LOGITS.softmax(1), TARGET)] * 3, "probabilities"),
    ],
)
def test_invalid_batch_error_names_the_cause(batches, message):
    with pytest.raises(ValueError, match=message):
        TemperatureScaler(SingleInputModel()).fit(batches)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (SingleInputModel(), (LOGITS, TARGET, WEIGHT)),
        (SingleInputModel(), (LOGITS, TARGET, TARGET)),
        (SingleInputModel(), (LOGITS, TARGET, ["a.png"] * 4, WEIGHT.tolist())),
        (OptionalMaskModel(), (LOGITS, TARGET, TARGET)),
        (SingleInputModel(), {"x": LOGITS, "labels": TARGET, "target": TARGET}),
        (SingleInputModel(), {"x": LOGITS, "labels": TARGET, "meta": {"importance": WEIGHT}}),
        *(
            (SingleInputModel(), {"x": LOGITS, "y": TARGET, key: WEIGHT})
            for key in ("weight", "weights", "sample_weight", "w")
        ),
        (MappingInputModel(), {"a": LOGITS, "b": LOGITS, "weight": WEIGHT, "labels": TARGET}),
        (SingleInputModel(), ({"x": LOGITS, "weights": WEIGHT}, TARGET)),
        (None, {"logits": LOGITS, "labels": TARGET, "weight": WEIGHT}),
        (SingleInputModel(), {"x": TOKEN_LOGITS, "labels": TOKEN_TARGET, "mask": MASK}),
        (OptionalMaskModel(), {"x": TOKEN_LOGITS, "labels": TOKEN_TARGET, "mask": MASK}),
        (OptionalMaskModel(), {"x": LOGITS, "labels": TARGET, "attention_mask": MASK}),
        (KwargsModel(), {"x": LOGITS, "labels": TARGET, "padding_mask": MASK}),
        (SingleInputModel(), (LOGITS, [TARGET] * 4)),
        (SingleInputModel(), (LOGITS, [{"labels": label} for label in TARGET])),
        (SingleInputModel(), (TOKEN_LOGITS, TOKEN_TARGET.repeat(1, 4))),
    ],
)
def test_ambiguous_batch_error_suggests_a_step(model, batch):
    scaler = TemperatureScaler(model)
    for method in (scaler.fit, scaler.evaluate):
        with pytest.raises(ValueError, match="step=lambda model, batch"):
            method([batch])


@pytest.mark.parametrize(
    "batch", [(LOGITS, TARGET, WEIGHT), {"image": LOGITS, "label": TARGET, "weights": WEIGHT}]
)
def test_suggested_step_runs_unchanged(batch):
    scaler = TemperatureScaler(SingleInputModel())
    with pytest.raises(ValueError) as error_info:
        scaler.fit([batch])
    step = eval(re.search(r"step=(lambda .*?\))\. ", str(error_info.value))[1])
    assert scaler.fit([batch], step=step).temperature == approx_relative(3)


@pytest.mark.parametrize(
    "batch",
    [
        {"x": LOGITS},
        {"id": TARGET, "image": LOGITS, "class": TARGET},
        {"input_ids": MASK, "attention_mask": MASK},
        {"x": LOGITS, "label": TARGET, "importance": WEIGHT},
        (LOGITS, TARGET[:3]),
        (LOGITS,),
        LOGITS,
    ],
)
def test_suggested_step_names_only_entries_of_the_batch(batch):
    with pytest.raises(ValueError, match="step=lambda") as error_info:
        TemperatureScaler(SingleInputModel()).fit([batch])
    for subscript in re.findall(r"batch\[.*?\]", str(error_info.value)):
        assert isinstance(eval(subscript), torch.Tensor) and subscript != "batch['id']"


@pytest.mark.parametrize(
    ("batch", "remedy"),
    [
        ((TOKEN_LOGITS.mT, TOKEN_TARGET), "class_dim=1"),
        ((LOGITS[:, :1], TARGET), "task='binary'"),
    ],
)
def test_error_that_an_option_fixes_does_not_suggest_a_step(batch, remedy):
    with pytest.raises(ValueError, match=remedy) as error_info:
        TemperatureScaler().fit([batch])
    assert "step" not in str(error_info.value)


@pytest.mark.parametrize("mask", [MASK, MASK == 0])
def test_custom_mask_is_accepted_if_labels_exclude_the_padding(mask):
    batch = {"x": TOKEN_LOGITS, "labels": TOKEN_TARGET.where(MASK > 0, -100), "mask": mask}
    assert TemperatureScaler(OptionalMaskModel()).fit([batch]).result.n_samples == 8


class RequiredMaskModel(nn.Module):
    def forward(self, input_ids, mask):
        return torch.zeros(*input_ids.shape, 9)


@pytest.mark.parametrize("model", [RequiredMaskModel(), nn.Embedding(9, 9)])
@pytest.mark.parametrize("item_count", [2, 3])
def test_mask_in_a_tuple_is_never_parsed_as_labels(model, item_count):
    input_ids = torch.randint(2, 9, MASK.shape) * MASK
    with pytest.raises(ValueError, match="mask.*step="):
        TemperatureScaler(model, task="causal_lm").fit([(input_ids, MASK, input_ids)[:item_count]])


def test_token_classification_batch_formats_fit_the_same_temperature():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, num_labels=5,
        initializer_range=1.0,
    )  # fmt: skip
    model = transformers.BertForTokenClassification(config).eval()
    input_ids = torch.randint(50, (20, 12))
    mask = (torch.arange(12) < torch.randint(4, 13, (20, 1))).long()
    logits = model(input_ids, mask).logits.detach()
    labels = torch.distributions.Categorical(logits=logits / 2).sample().where(mask > 0, -100)
    expected = approx_relative(oracles.fit_temperature(logits[mask > 0], labels[mask > 0]))
    scaler = TemperatureScaler(model)
    assert scaler.fit(DataLoader(TensorDataset(input_ids, mask, labels), 6)).temperature == expected
    batch = {"input_ids": input_ids, "attention_mask": mask, "labels": labels, "text": ["a"] * 20}
    assert scaler.fit([batch]).temperature == expected
    assert scaler.fit([batch | {"labels": labels.clamp(min=0)}]).temperature == expected
    with pytest.raises(ValueError, match="does not accept 'mask'.*step="):
        scaler.fit([{"input_ids": input_ids, "mask": mask, "labels": labels}])
    trainer_predictions = (logits.where(mask[..., None] > 0, -100).numpy(), input_ids.numpy())
    assert scaler.fit_logits(trainer_predictions, labels.numpy()).temperature == expected
