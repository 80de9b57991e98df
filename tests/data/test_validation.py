"""Invalid input raises a ValueError that names the argument, the row and the remedy."""

import math

import numpy as np
import pytest
import torch
from support.samples import generate_multiclass_data

from tempscale_torch import evaluate, fit_temperature
from tempscale_torch.data.block_builder import iterate_blocks
from tempscale_torch.data.rows import build_rows
from tempscale_torch.data.validation import validate_logits
from tempscale_torch.errors import Parameter

LOGITS, TARGET = generate_multiclass_data(240, 12)
PROBS, ONES, BINARY_TARGET = LOGITS.softmax(1), torch.ones(240), TARGET % 2
RAGGED_LOGITS = [LOGITS[:60].view(4, 15, 12), LOGITS[60:].view(4, 45, 12)]


def replace_value(values, index, value):
    values = values.clone()
    values[index] = value
    return values


INVALID_VALUES = [
    (replace_value(LOGITS, (7, 1), math.nan), TARGET, {}, "logits.*NaN.*got nan in row 7"),
    (replace_value(LOGITS, 9, math.inf), replace_value(TARGET, 2, -100), {}, "got inf in row 9"),
    (replace_value(LOGITS, 65, math.nan).view(8, 30, 12), TARGET.view(8, 30), {}, r"row \(2, 5\)"),
    (LOGITS, replace_value(TARGET, 3, 12), {}, r"target.*\[0, 11\].*got 12 in row 3"),
    (LOGITS, replace_value(TARGET, 3, -1), {}, "ignore_index, got -1 in row 3"),
    (LOGITS, replace_value(TARGET.float(), 4, 1.5), {}, "got 1.5 in row 4"),
    (LOGITS, replace_value(TARGET.float(), 4, math.nan), {}, "got nan in row 4"),
    (LOGITS[None], replace_value(TARGET, 3, 12)[None], {"task": "causal_lm"}, r"row \(0, 3\)"),
    (LOGITS[:, 0], replace_value(BINARY_TARGET, 6, -1), {"task": "binary"}, r"1\].*-1 in row 6"),
    (replace_value(ONES, 6, math.nan), BINARY_TARGET, {"task": "binary"}, "NaN, got nan in row 6"),
    (LOGITS, TARGET, {"sample_weight": replace_value(ONES, 5, -1)}, "sample_weight.*-1 in row 5"),
    (LOGITS, TARGET, {"sample_weight": replace_value(ONES, 5, math.nan)}, "weight.*nan in row 5"),
    (LOGITS, TARGET, {"sample_weight": replace_value(ONES, 5, math.inf)}, "weight.*inf in row 5"),
    (LOGITS, TARGET, {"sample_weight": 0 * ONES}, "no rows"),
    (LOGITS, torch.full((240,), -100), {}, "no rows"),
    (LOGITS[:0], TARGET[:0], {}, "no rows"),
    (LOGITS, (LOGITS > 0).float(), {}, "must sum to 1.*task='multilabel'"),
    (LOGITS, LOGITS, {}, "must contain probabilities"),
    (LOGITS, PROBS, {"ignore_index": 0}, "cannot be a class of soft labels"),
]
INVALID_ARGUMENTS = [
    (LOGITS, TARGET[:-1], {}, r"shape \(240,\).*target \(239,\)"),
    (LOGITS, TARGET, {"task": "regression"}, "task must be one of"),
    (LOGITS, TARGET, {"sample_weight": torch.ones(12)}, "sample_weight must have shape"),
    (LOGITS, np.ma.masked_equal(TARGET.numpy(), 3), {}, "masked array"),
    (LOGITS, ["cat"] * 240, {}, "target must be a tensor"),
    ([[1.0, 2], [1.0]], [0, 0], {}, "logits must be rectangular.*pad the shorter ones with -inf"),
    (list(LOGITS.split(100)), TARGET, {}, "concatenate them with torch.cat"),
    (RAGGED_LOGITS, TARGET, {}, "batches of sequences, pad them to one length"),
    (LOGITS, [logits.argmax(2) for logits in RAGGED_LOGITS], {}, "batches of sequences, pad them"),
    (LOGITS, [[1, 2, 3], [4, 5]], {}, "If they are sequences, pad them"),
]


@pytest.mark.parametrize("function", [fit_temperature, evaluate])
@pytest.mark.parametrize(("logits", "target", "options", "message"), INVALID_VALUES)
def test_invalid_value_raises_an_error(function, logits, target, options, message, device):
    with pytest.raises(ValueError, match=message):
        function(logits.to(device), target, **options)


@pytest.mark.parametrize(("logits", "target", "options", "message"), INVALID_ARGUMENTS)
def test_invalid_argument_raises_an_error(logits, target, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(logits, target, **options)


@pytest.mark.parametrize(
    ("logits", "target", "options", "remedy"),
    [
        (LOGITS.view(4, 60, 12).mT, TARGET.view(4, 60), {}, Parameter("class_dim", 1)),
        (LOGITS, TARGET, {"class_dim": 2}, Parameter("class_dim")),
        (LOGITS[:, 0], BINARY_TARGET, {}, Parameter("task", "binary")),
        (LOGITS[:, :1], BINARY_TARGET, {}, Parameter("task", "binary")),
        (LOGITS, TARGET, {"task": "multilabel"}, Parameter("task", "multiclass")),
        (LOGITS[:, :2], BINARY_TARGET, {"task": "binary"}, Parameter("task", "multiclass")),
    ],
)
def test_shape_error_carries_the_parameter_that_fixes_it(logits, target, options, remedy):
    with pytest.raises(ValueError) as error:
        evaluate(logits, target, **options)
    assert remedy in error.value.args[0].parts


@pytest.mark.parametrize(
    ("logits", "task", "are_probabilities", "message"),
    [
        (replace_value(LOGITS, (7, 1), math.inf), "multiclass", False, "got inf in row 7"),
        (replace_value(LOGITS, (7, 1), math.nan), "multilabel", False, r"nan in row \(7, 1\)"),
        (replace_value(LOGITS, 239, -1e9), "causal_lm", False, "every class is masked.*row 239"),
        (replace_value(PROBS, 7, 0), "multiclass", True, "every class is masked.*row 7"),
        (LOGITS[:0], "multiclass", False, "empty"),
        (LOGITS, "multiclass", True, r"probabilities must be in \[0, 1\]"),
        (PROBS[:1], "multiclass", False, "looks like probabilities"),
        (0.5 * PROBS, "multiclass", False, "looks like probabilities"),
        (PROBS, "binary", False, "looks like probabilities"),
    ],
)
def test_invalid_unlabeled_logits_raise_an_error(logits, task, are_probabilities, message):
    with pytest.raises(ValueError, match=message):
        validate_logits(logits, task, -1, are_probabilities)


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_unlabeled_logits_in_the_unit_interval_raise_only_from_20_rows(task):
    logits = torch.tensor([[0.02, 0.6]])
    validate_logits(logits, task, -1, are_probabilities=False)
    with pytest.raises(ValueError, match="looks like probabilities"):
        validate_logits(logits.repeat(20, 1), task, -1, are_probabilities=False)


@pytest.mark.operation_counts
@pytest.mark.parametrize(("ignored_row_count", "max_operation_count"), [(0, 14), (5, 17)])
def test_building_a_block_synchronizes_once(ignored_row_count, max_operation_count, fake_cuda):
    target = replace_value(TARGET, slice(ignored_row_count), -100)
    rows = build_rows(LOGITS.cuda(), target, "multiclass", -1, -100)
    with fake_cuda.measure() as counts:
        (block,) = iterate_blocks(rows)
    assert len(block) == 240 - ignored_row_count
    assert counts.syncs.total() == 1 and counts.ops.total() <= max_operation_count, counts.ops
