"""Every accepted type, dtype, shape and memory layout of the input gives the same result."""

import math

import numpy as np
import pytest
import torch
from support import oracles
from support.samples import approx_relative, generate_multiclass_data, generate_multilabel_data
from torch.nn import functional as F

from tempscale_torch import evaluate, fit_temperature
from tempscale_torch.data import tiling
from tempscale_torch.data.rows import build_rows, move_small_rows_to_host

LOGITS, TARGET = generate_multiclass_data(240, 12)


def compute_results(logits, target, **options):
    result, report = fit_temperature(logits, target, **options), evaluate(logits, target, **options)
    return [result.temperature, result.nll_before, report.ece, report.brier, result.n_samples]


def copy_as_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def iterate_input_formats():
    """Yield a name, and the logits, target and options that are equivalent to the constants."""
    logits, target = LOGITS.numpy(), TARGET.numpy()
    yield "numpy", logits, target, {}
    yield "lists", logits.tolist(), target.tolist(), {}
    yield "list of tensors", list(LOGITS.clone().requires_grad_()), list(TARGET), {}
    yield "read-only", copy_as_read_only(logits), copy_as_read_only(target), {}
    yield "reversed", logits[::-1], target[::-1], {}
    yield "big-endian", logits.astype(">f4"), target.astype(">i2"), {}
    yield "fortran", np.asfortranarray(logits), target, {}
    for dtype in ["uint8", "uint16", "uint64", "int8", "float16", "float64"]:
        yield f"{dtype} target", logits, target.astype(dtype), {}
    yield "column target", LOGITS, TARGET[:, None], {}
    yield "one-hot", LOGITS, F.one_hot(TARGET), {}
    yield "bool one-hot", LOGITS, F.one_hot(TARGET).bool(), {}
    yield "classes first", LOGITS.T, TARGET, {"class_dim": 0}
    yield "strided", LOGITS.repeat_interleave(2, 1)[:, ::2], TARGET, {}
    images = LOGITS.view(4, 6, 10, 12).permute(0, 3, 1, 2).contiguous()
    yield "images", images, TARGET.view(4, 6, 10), {"class_dim": 1}
    yield "images, target with class axis", images, TARGET.view(4, 1, 6, 10), {"class_dim": 1}

    sequences, tokens = LOGITS.view(8, 30, 12), TARGET.view(8, 30)
    padded_logits = F.pad(sequences, (0, 0, 0, 1), value=math.nan)
    padded_tokens = F.pad(tokens, (0, 1), value=255)
    padded_soft_labels = F.pad(torch.eye(12)[tokens], (0, 0, 0, 1), value=-100)
    yield "sliced", padded_logits[:, :-1], tokens, {}
    yield "causal", padded_logits, F.pad(tokens, (1, 0)), {"task": "causal_lm"}
    options = {"ignore_index": 255, "class_dim": 1}
    yield "ignored NaN", padded_logits.mT, padded_tokens.byte(), options
    yield "zero weight", padded_logits, padded_tokens, {"sample_weight": padded_tokens != 255}
    yield "ignored soft labels", padded_logits, padded_soft_labels, {}
    yield "weight per example", sequences, tokens, {"sample_weight": [1e30] * 8}


@pytest.mark.parametrize("tile_size", [None, 64])
@pytest.mark.parametrize(
    ("logits", "target", "options"),
    [pytest.param(*arguments, id=name) for name, *arguments in iterate_input_formats()],
)
def test_input_format_does_not_change_the_result(logits, target, options, tile_size, monkeypatch):
    expected = compute_results(LOGITS, TARGET)
    if tile_size:
        monkeypatch.setattr(tiling, "get_tile_size", lambda _: tile_size)
    assert compute_results(logits, target, **options) == approx_relative(expected)


def test_uint8_target_does_not_wrap_around_to_ignore_index():
    logits, target = generate_multiclass_data(3000, 200)
    assert (target == 256 - 100).any()
    assert fit_temperature(logits, target.byte()).n_samples == 3000


def test_integer_weights_equal_repeated_rows(device):
    counts = torch.randint(4, (240,))
    actual = compute_results(LOGITS.to(device), TARGET, sample_weight=counts)
    expected = compute_results(
        LOGITS.repeat_interleave(counts, 0), TARGET.repeat_interleave(counts)
    )
    assert actual[:-1] == approx_relative(expected[:-1])


def test_soft_label_fit_matches_the_oracle(device):
    soft_labels = (LOGITS / 2 + torch.randn(LOGITS.shape)).softmax(1)
    expected = oracles.fit_temperature(LOGITS, soft_labels)
    assert fit_temperature(LOGITS.to(device), soft_labels).temperature == approx_relative(expected)


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_sigmoid_fit_skips_ignored_and_masked_labels(task, device):
    logits, target = generate_multilabel_data(300, 5)
    is_missing = torch.rand(300, 5) < 0.3
    logits[is_missing], target[is_missing] = math.nan, -100
    logits[0, 0], target[0, 0], logits[1, 0], target[1, 0] = -math.inf, 0, -1e9, 0
    is_selected = (target != -100) & (logits > -1e9)
    softmax_data = oracles.convert_sigmoid_to_softmax(logits[is_selected], target[is_selected])
    actual = fit_temperature(logits.to(device), target, task=task).temperature
    assert actual == approx_relative(oracles.fit_temperature(*softmax_data))


def test_binary_result_does_not_depend_on_axes_of_size_one():
    logits, target = generate_multilabel_data(60, 1)
    expected = approx_relative(compute_results(logits, target, task="binary"))
    assert compute_results(logits[:, 0], target.bool(), task="binary") == expected
    assert compute_results(logits.view(3, 1, 4, 5), target.view(3, 4, 5), task="binary") == expected


@pytest.mark.gpu
def test_single_strided_cuda_row_is_copied_to_the_host(monkeypatch):
    monkeypatch.delenv("TEMPSCALE_TRITON", raising=False)
    logits, target = LOGITS.cuda()[:1, ::2], torch.ones(3, 4, dtype=torch.long).cuda()[:1, 1]
    rows = move_small_rows_to_host(build_rows(logits, target, "multiclass", -1, -100))
    assert torch.equal(rows.logits, LOGITS[:1, ::2]) and torch.equal(rows.target, torch.tensor([1]))
