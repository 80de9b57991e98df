"""`collect_logits`."""

import pytest
import torch
from support.language_models import (
    build_padded_batch,
    build_pretrained_model,
    compute_next_token_nll,
    generate_sequences,
)
from support.samples import approx_relative, generate_multiclass_data
from torch import nn

from tempscale_torch import (
    TemperatureScaler,
    collect_logits,
    cross_validate,
    evaluate,
    select_threshold,
)


def return_batch(model, batch):
    return batch


def test_classifier_rows_keep_their_order_on_the_cpu(device):
    expected_logits, expected_target = generate_multiclass_data(300, 4)
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4, eps=1e-12)).to(device)
    batches = zip(expected_logits.split(32), expected_target.split(32), strict=True)
    logits, target, sample_weight = collect_logits(model, batches)
    torch.testing.assert_close((logits, target), (expected_logits, expected_target))
    assert sample_weight is None and model.training
    assert cross_validate(logits, target).n_samples == 300
    assert select_threshold(logits, target, accuracy=0.7).coverage > 0


def generate_batch(layout, example_count, length):
    """Return the logits and the target of sequences, with the class axis last."""
    logits = 3 * torch.randn(example_count, length, 3)
    if layout == "soft":
        return logits, torch.rand_like(logits).softmax(-1)
    if layout in ("binary", "multilabel"):
        logits = logits[..., 0] if layout == "binary" else logits
        return logits, torch.rand_like(logits) < 0.5
    return logits, torch.randint(3, logits.shape[:2], dtype=torch.uint8)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("ignore_index", [-100, None])
@pytest.mark.parametrize(
    ("layout", "task", "class_dim"),
    [
        ("indices", "multiclass", -1),
        ("indices", "multiclass", 1),
        ("indices", "causal_lm", -1),
        ("soft", "multiclass", 1),
        ("soft", "causal_lm", -1),
        ("binary", "binary", -1),
        ("multilabel", "multilabel", -1),
        ("multilabel", "multilabel", 1),
    ],
)
def test_ragged_batches_give_the_streamed_report(
    layout, task, class_dim, ignore_index, is_weighted
):
    batches = []
    for example_count, length in [(4, 5), (1, 9), (6, 2)]:
        batch = generate_batch(layout, example_count, length)
        batch = [values.movedim(-1, class_dim) if values.ndim == 3 else values for values in batch]
        batches.append([*batch, torch.rand(example_count)] if is_weighted else batch)
    scaler = TemperatureScaler(task=task, class_dim=class_dim)
    expected, _ = scaler.evaluate(batches, step=return_batch, ignore_index=ignore_index)
    options = {"task": task, "class_dim": class_dim, "ignore_index": ignore_index}
    logits, target, sample_weight = collect_logits(None, batches, step=return_batch, **options)
    actual = evaluate(logits, target, sample_weight=sample_weight, **options)
    assert len(logits) == 11 and (sample_weight is None) == (not is_weighted and bool(ignore_index))
    assert (actual.n_samples, actual.nll) == approx_relative((expected.n_samples, expected.nll))


@pytest.mark.parametrize("task", ["causal_lm", "multiclass"])
def test_language_model_result_is_unpadded_and_shifted_once_under_either_task(task):
    model, sequences = build_pretrained_model("GPT2LMHeadModel"), generate_sequences()
    batches = [build_padded_batch(sequences[start : start + 2], "left") for start in (0, 2, 4)]
    logits, target, sample_weight = collect_logits(model, batches, task="causal_lm")
    assert logits.shape == (6, 11, 1, 200) and sample_weight is None
    report = evaluate(logits, target, task=task)
    assert (report.n_samples, report.nll) == approx_relative(
        compute_next_token_nll(model, sequences)
    )


@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3), (2, 2, 5, 3)])
def test_causal_batches_of_any_rank_are_shifted_once(shape):
    batch = torch.randn(shape), torch.randint(3, shape[:-1])
    logits, target, _ = collect_logits(None, [batch], step=return_batch, task="causal_lm")
    expected = evaluate(*batch, task="causal_lm").nll
    for task in ("causal_lm", "multiclass"):
        assert evaluate(logits, target, task=task).nll == approx_relative(expected)


def test_missing_classes_are_masked():
    logits, _, _ = collect_logits(None, [(torch.ones(1, 2), [0]), (torch.ones(1, 3), [2])])
    assert logits.tolist() == [[1, 1, -torch.inf], [1, 1, 1]]


def test_reused_output_buffer_is_copied():
    buffer = torch.empty(1, 2)
    batches = ((buffer.fill_(index), [0]) for index in range(3))
    assert collect_logits(None, batches)[0].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_invalid_arguments_are_named():
    batch = torch.ones(2, 3), [0, 1]
    with pytest.raises(ValueError, match="batches is empty"):
        collect_logits(None, [])
    with pytest.raises(ValueError, match="batches must agree.*example 2"):
        collect_logits(None, [batch, (torch.ones(1, 2, 3), [[0, 1]])])
    with pytest.raises(ValueError, match="task must be one of"):
        collect_logits(None, [batch], task="regression")
    with pytest.raises(TypeError, match="model must be an nn.Module"):
        collect_logits([batch], [batch])
