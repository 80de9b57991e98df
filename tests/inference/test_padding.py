"""A padded batch gives the result of its unpadded sequences, for any wrapper and task."""

import math

import pytest
import torch
from support import oracles
from support.language_models import (
    SEQUENCE_LENGTHS,
    add_lora_adapter,
    build_padded_batch,
    build_pretrained_model,
    compute_next_token_nll,
    compute_unpadded_logits,
    generate_sequences,
    pad_sequences,
)
from support.samples import (
    approx_relative,
    build_tiny_gpt,
    generate_multiclass_data,
    generate_multilabel_data,
)
from torch import nn

from tempscale_torch import TemperatureScaler, evaluate

transformers = pytest.importorskip("transformers")
MASK = torch.arange(12) < torch.tensor(SEQUENCE_LENGTHS)[:, None]
TOKEN_IDS = torch.arange(72).view(6, 12) + 5
CLASS_LABELS = torch.tensor([0, 1] * 3)


class FixedSignatureWrapper(nn.Module):
    """Forwards no `position_ids`."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids, attention_mask=None):
        return self.inner(input_ids, attention_mask=attention_mask).logits


class KwargsWrapper(FixedSignatureWrapper):
    def forward(self, input_ids, **kwargs):
        return self.inner(input_ids, **kwargs)


class ConstantModel(nn.Module):
    """Accepts any input, and returns fixed logits."""

    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, x, causal_mask=None, **kwargs):
        return self.logits


LANGUAGE_MODEL_BUILDERS = {
    "lora": lambda: add_lora_adapter(build_pretrained_model("GPT2LMHeadModel")),
    "roberta": lambda: build_pretrained_model("RobertaForCausalLM", is_decoder=True),
    "bart": lambda: build_pretrained_model("BartForCausalLM"),  # It accepts no position_ids.
    "fixed signature": lambda: FixedSignatureWrapper(build_pretrained_model("GPT2LMHeadModel")),
    "kwargs": lambda: KwargsWrapper(build_pretrained_model("GPT2LMHeadModel")),
}


@pytest.mark.parametrize("side", ["left", "right", "middle"])
@pytest.mark.parametrize("model_name", LANGUAGE_MODEL_BUILDERS)
def test_language_model_nll_is_independent_of_padding(model_name, side):
    model, sequences = LANGUAGE_MODEL_BUILDERS[model_name](), generate_sequences()
    expected = approx_relative(compute_next_token_nll(model, sequences))
    scaler = TemperatureScaler(model, task="causal_lm")
    report, _ = scaler.evaluate([build_padded_batch(sequences, side)])
    assert (report.n_samples, report.nll) == expected

    shifted_batch = build_padded_batch([sequence[:-1] for sequence in sequences], side)
    shifted_batch["labels"] = pad_sequences([sequence[1:] for sequence in sequences], side, 0)
    report, _ = TemperatureScaler(model).evaluate([shifted_batch])
    assert (report.n_samples, report.nll) == expected


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_format", ["no labels", "ignored labels", "padded labels", "tuple"])
def test_causal_fit_is_independent_of_padding(side, batch_format):
    model, input_ids = build_tiny_gpt()
    sequences = [row[: 8 + index] for index, row in enumerate(input_ids)]
    logits = torch.cat([logits[:-1] for logits in compute_unpadded_logits(model, sequences)])
    expected = oracles.fit_temperature(logits, torch.cat([sequence[1:] for sequence in sequences]))

    def collate_sequences(subset):
        inputs, labels = build_padded_batch(subset, side), pad_sequences(subset, side, -100)
        if batch_format == "tuple":
            return (*inputs.values(), labels)
        if batch_format != "no labels":
            inputs["labels"] = labels if batch_format == "ignored labels" else inputs["input_ids"]
        return transformers.BatchEncoding(inputs)

    batches = [collate_sequences(sequences[start : start + 4]) for start in range(0, 16, 4)]
    scaler = TemperatureScaler(model, task="causal_lm").fit(batches)
    assert (scaler.temperature, scaler.result.n_samples) == approx_relative((expected, len(logits)))
    before, after = scaler.evaluate(batches)
    assert before.perplexity > after.perplexity
    assert after.perplexity == approx_relative(math.exp(scaler.result.nll_after))


@pytest.mark.parametrize("passes_position_ids", [False, True])
def test_first_token_after_left_padding_is_excluded(passes_position_ids):
    """With `position_ids` the padding stays on the left, where it precedes a real token."""
    model, sequences = build_pretrained_model("GPT2LMHeadModel"), generate_sequences()
    batch = build_padded_batch(sequences, "left")
    if passes_position_ids:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    report, _ = TemperatureScaler(model, task="causal_lm").evaluate([batch])
    assert (report.n_samples, report.nll) == approx_relative(
        compute_next_token_nll(model, sequences)
    )


@pytest.mark.parametrize("wrap_model", [lambda model: model, KwargsWrapper, FixedSignatureWrapper])
def test_left_padded_sequence_classifier_receives_position_ids(wrap_model):
    model, sequences = build_pretrained_model("GPT2ForSequenceClassification"), generate_sequences()
    logits = torch.stack(compute_unpadded_logits(model, sequences))
    batch = build_padded_batch(sequences, "left") | {"labels": CLASS_LABELS}
    report, _ = TemperatureScaler(wrap_model(model)).evaluate([batch])
    assert report.nll == approx_relative(oracles.compute_losses(logits, CLASS_LABELS).mean())


def test_roberta_derives_its_own_position_ids():
    model = build_pretrained_model("RobertaForSequenceClassification")
    batch = build_padded_batch(generate_sequences(), "middle") | {"labels": CLASS_LABELS}
    report, _ = TemperatureScaler(model).evaluate([batch])
    assert report.nll == approx_relative(model(**batch).loss.item())


@pytest.mark.parametrize("ignore_index", [-100, None])
@pytest.mark.parametrize("layout", ["class last", "class first", "soft", "binary", "multilabel"])
def test_attention_mask_excludes_padding_in_every_task(layout, ignore_index, device):
    task = layout if layout in ("binary", "multilabel") else "multiclass"
    generate_data = generate_multiclass_data if task == "multiclass" else generate_multilabel_data
    logits, target = generate_data(600, 5)
    target = torch.eye(5)[target] if layout == "soft" else target
    logits, target = (logits[:, 0], target[:, 0]) if task == "binary" else (logits, target)
    mask = torch.arange(10) >= torch.randint(8, (60, 1))
    expected = evaluate(logits[mask.flatten()], target[mask.flatten()], task=task)
    logits, target = (values.unflatten(0, (60, 10)) for values in (logits, target))
    logits[~mask], target[~mask] = torch.nan, 0

    class IdentityModel(nn.Module):
        def forward(self, x, attention_mask):
            return x.mT if layout == "class first" else x

    class_dim = 1 if layout == "class first" else -1
    scaler = TemperatureScaler(IdentityModel(), class_dim=class_dim, task=task)
    batch = {"x": logits.to(device), "attention_mask": mask, "labels": target}
    report, _ = scaler.evaluate([batch] * 3, ignore_index=ignore_index)
    assert (report.n_samples, report.nll) == (3 * expected.n_samples, approx_relative(expected.nll))


def test_mask_is_not_applied_to_a_multilabel_target_of_equal_shape():
    logits, target = generate_multilabel_data(50, 6)
    mask = torch.arange(6) >= torch.randint(4, (50, 1))
    batch = {"logits": logits, "labels": target, "attention_mask": mask}
    assert TemperatureScaler(task="multilabel").fit([batch]).result.n_samples == 300


def test_left_padded_lora_distilgpt2_fits_the_unpadded_temperature(data_directory):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    lines = (data_directory / "text/sst2_dev.tsv").read_text(encoding="utf-8").splitlines()[1:13]
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    unpadded_batches = [tokenizer(line, return_tensors="pt") for line in lines]
    expected = TemperatureScaler(model, task="causal_lm").fit(unpadded_batches).temperature
    batch = tokenizer(lines, padding=True, padding_side="left", return_tensors="pt")
    scaler = TemperatureScaler(add_lora_adapter(model), task="causal_lm")
    assert scaler.fit([batch]).temperature == approx_relative(expected)


@pytest.mark.parametrize("mask", [MASK[:, None], MASK[:, None, None].float(), MASK[..., None]])
def test_mask_may_have_singleton_axes(mask):
    logits, target = generate_multiclass_data(72, 3)
    batch = {"x": TOKEN_IDS, "attention_mask": mask, "labels": target.view(6, 12)}
    report, _ = TemperatureScaler(ConstantModel(logits.view(6, 12, 3))).evaluate([batch])
    expected = oracles.compute_losses(logits, target)[MASK.flatten()].mean()
    assert report.nll == approx_relative(expected)


@pytest.mark.parametrize(
    ("inputs", "shape"),
    [
        ({"attention_mask": MASK[:, None] & MASK[..., None]}, (6, 12)),
        ({"attention_mask": MASK.tolist()}, (6, 12)),
        ({"attention_mask": MASK}, (12, 6)),
        ({"attention_mask": MASK}, (72,)),
        ({"x": {"ids": TOKEN_IDS, "attention_mask": MASK}}, (6, 12)),
        ({"x": (TOKEN_IDS, MASK)}, (6, 12)),
        ({"valid": MASK}, (6, 12)),
        ({"lengths": torch.tensor(SEQUENCE_LENGTHS)}, (6, 12)),
    ],
)
def test_other_mask_layout_is_rejected_unless_the_target_marks_the_padding(inputs, shape):
    logits, target = generate_multiclass_data(72, 3)
    scaler = TemperatureScaler(ConstantModel(logits.view(*shape, 3)))
    batch = {"x": TOKEN_IDS, **inputs, "labels": target.view(shape)}
    with pytest.raises(ValueError, match="may mark padding.*step="):
        scaler.evaluate([batch])
    batch["labels"] = target.where(MASK.flatten(), -100).view(shape)
    assert scaler.evaluate([batch])[0].n_samples == sum(SEQUENCE_LENGTHS)


@pytest.mark.parametrize(
    ("inputs", "shape"),
    [
        ({"lengths": torch.tensor(SEQUENCE_LENGTHS)}, (6, 1)),  # One prediction per sequence.
        ({"attention_mask": MASK}, (6, 4)),
        ({"causal_mask": torch.ones(12, 12).tril()}, (6, 12)),
        ({"causal_mask": torch.ones(6, 12, 12).tril()}, (6, 12)),
        ({"token_type_ids": (~MASK).long()}, (6, 12)),
        ({"src_lengths": torch.tensor(SEQUENCE_LENGTHS)}, (6, 12)),
        ({"predicate": torch.eye(12)[2:8].long()}, (6, 12)),
        ({"causal_mask": TOKEN_IDS[:, None] / 99}, (6, 12)),
        ({"causal_mask": (torch.arange(864).view(6, 12, 12) % 5 + torch.eye(12)) > 0}, (6, 12)),
    ],
)
def test_input_that_marks_no_padding_excludes_no_row(inputs, shape):
    logits, target = generate_multilabel_data(*shape)
    batch = {"x": TOKEN_IDS, **inputs, "labels": target}
    report, _ = TemperatureScaler(ConstantModel(logits), task="binary").evaluate([batch])
    assert report.n_samples == target.numel()


def test_additive_mask_and_mask_after_span_labels_are_rejected():
    class MaskedModel(ConstantModel):
        def forward(self, x, attention_mask=None):
            return self.logits

    scaler = TemperatureScaler(MaskedModel(torch.randn(6, 12, 2)))
    span_labels = (TOKEN_IDS % 12 == 6).long()
    with pytest.raises(ValueError, match="negative entries"):
        scaler.evaluate([{"x": TOKEN_IDS, "attention_mask": -1e4 * ~MASK, "labels": span_labels}])
    with pytest.raises(ValueError, match="any item after the inputs may be the target"):
        scaler.evaluate([(TOKEN_IDS, span_labels, MASK.long())])
    assert scaler.evaluate([(TOKEN_IDS, MASK.long(), span_labels)])[0].n_samples == MASK.sum()
    assert scaler.evaluate([{"token_ids": TOKEN_IDS, "labels": span_labels}])[0].n_samples == 72


def exclude_padding_by_weight(model, batch):
    mask = batch["attention_mask"]
    logits = model(**batch, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return logits, batch["input_ids"], mask


def exclude_padding_by_target(model, batch):
    logits, input_ids, mask = exclude_padding_by_weight(model, batch)
    return logits, input_ids.where(mask == 1, -100)


def forward_batch_unchanged(model, batch):
    return model(**batch), batch["input_ids"]


def move_padding_right(model, batch):
    order = (1 - batch["attention_mask"]).argsort(dim=1, stable=True)
    input_ids, mask = (batch[key].gather(1, order) for key in ("input_ids", "attention_mask"))
    return model(input_ids).logits, input_ids.where(mask == 1, -100)


@pytest.mark.parametrize(
    "step",
    [
        exclude_padding_by_weight,
        exclude_padding_by_target,
        forward_batch_unchanged,
        move_padding_right,
    ],
)
def test_causal_step_on_left_padding_gives_the_unpadded_nll(step):
    model, sequences = build_pretrained_model("GPT2LMHeadModel"), generate_sequences()
    scaler = TemperatureScaler(model, task="causal_lm")
    report, _ = scaler.evaluate([build_padded_batch(sequences, "left")], step=step)
    assert (report.n_samples, report.nll) == approx_relative(
        compute_next_token_nll(model, sequences)
    )
