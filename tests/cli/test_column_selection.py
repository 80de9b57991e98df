"""Selecting the class columns of a table."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from support import oracles
from support.cli import (
    CALIBRATED_PROBS,
    CLASS_NAMES,
    LOGITS,
    TARGET,
    assert_applies,
    assert_fails,
    assert_fits,
    build_frame,
)
from support.samples import generate_multiclass_data, generate_multilabel_data

FRAME, NUMBERED_FRAME = build_frame(), build_frame(["logit_0", "logit_1", "logit_2"])
CONFIDENCE = CALIBRATED_PROBS.max(1)


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (FRAME.assign(label=TARGET), ""),
        (FRAME.assign(label=TARGET * 1.0), ""),
        (NUMBERED_FRAME.assign(label=TARGET).iloc[:, [2, 3, 0, 1]], ""),
        (NUMBERED_FRAME.assign(id=range(200)), "--columns 'logit_*'"),
        (FRAME.assign(id=range(200), weight=2), "--drop id --weights-key weight"),
        (FRAME.rename(columns={"label": "truth"}), "--labels-key truth"),
    ],
)
def test_confirmed_columns_are_the_classes(run_cli, frame, options):
    frame.to_csv("table.csv", index=False)
    assert_fits(run_cli, f"table.csv {options}")


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.assign(fold=TARGET[::-1]),
        FRAME.assign(unseen_class=0),
        FRAME.assign(id=range(200))[:8],
        FRAME.assign(label=TARGET, cat=TARGET[::-1]),
        FRAME.assign(label=TARGET, fold=TARGET[::-1]),
        FRAME.assign(label=TARGET, confidence=CONFIDENCE),
        FRAME.assign(label=TARGET + 1, confidence=CONFIDENCE),
        NUMBERED_FRAME.assign(loss=LOGITS.min(1)),
    ],
)
def test_surplus_numeric_column_is_rejected(run_cli, frame):
    frame.to_csv("table.csv", index=False)
    assert_fails(run_cli, "fit table.csv", "nothing shows that each is a class.*--columns")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("columns", ["fold logit", "logit prob", "id text logit", "logit pred"])
def test_binary_score_and_another_column_are_not_two_classes(run_cli, columns, suffix):
    logit, target = (values.numpy()[:, 0] for values in generate_multilabel_data(200, 1))
    frame = pandas.DataFrame({"id": range(200), "fold": np.arange(200) % 5, "text": "a b"})
    frame = frame.assign(logit=logit, prob=1 / (1 + np.exp(-logit)), pred=(logit > 0) * 1)
    frame = frame[columns.split()].assign(label=target.astype(int))
    getattr(frame, f"to_{suffix}")(f"table.{suffix}", index=False)
    assert_fails(run_cli, f"fit table.{suffix}", "nothing shows.*--task binary --columns")
    expected = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(logit, target))
    assert_fits(run_cli, f"table.{suffix} --task binary --columns logit", expected)


@pytest.mark.parametrize(
    ("names", "options"),
    [(["a", "b"], "--columns a b"), (["a", "b"], "--probs"), (["z0", "z1"], ""), ([0, 1], "")],
)
def test_two_classes_with_index_labels_are_confirmed_by_other_evidence(run_cli, names, options):
    logits, target = (values.numpy() for values in generate_multiclass_data(200, 2))
    values = oracles.softmax(logits, 1) if options == "--probs" else logits
    pandas.DataFrame(values, columns=names).assign(label=target).to_csv("table.csv", index=False)
    assert_fits(run_cli, f"table.csv {options}", oracles.fit_temperature(logits, target))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("id_format", ["{}", "{:05}", "#{}"])
@pytest.mark.parametrize("frame", [FRAME, NUMBERED_FRAME.assign(label=TARGET)])
def test_id_column_is_not_a_class(run_cli, frame, id_format, suffix):
    frame = frame.assign(id=list(map(id_format.format, range(200))), text="a b")
    getattr(frame, f"to_{suffix}")(f"table.{suffix}", index=False)
    assert len(assert_fits(run_cli, f"table.{suffix}")["classes"]) == 3


def test_integer_score_next_to_one_float_column_is_not_an_id(run_cli):
    frame = pandas.DataFrame({"score": range(200), "latency": LOGITS[:, 0], "label": TARGET % 2})
    frame.to_csv("table.csv", index=False)
    assert_fails(run_cli, "fit table.csv --task binary", "nothing shows")


@pytest.mark.parametrize("header", [False, True])
def test_unnamed_confidence_column_requires_columns_option(run_cli, header):
    pandas.DataFrame(np.c_[LOGITS, CONFIDENCE]).to_csv("logits.csv", index=False, header=header)
    np.save("labels.npy", TARGET)
    assert_fails(run_cli, "fit logits.csv labels.npy", "--columns")
    assert_fits(run_cli, "logits.csv labels.npy --columns 0 1 2")


@pytest.mark.parametrize(
    ("options", "label_count"),
    [
        ("--task multilabel --labels-key 'y_*'", 2),
        ("--task binary --labels-key y_a --columns a", 1),
    ],
)
def test_sigmoid_tasks_read_boolean_and_numeric_label_columns(run_cli, options, label_count):
    logits, target = (values.numpy() for values in generate_multilabel_data(300, 2))
    frame = pandas.DataFrame(logits, columns=["a", "b"])
    frame.assign(y_a=target[:, 0] > 0, y_b=target[:, 1]).to_csv("table.csv", index=False)
    rows = oracles.convert_sigmoid_to_softmax(logits[:, :label_count], target[:, :label_count])
    assert_fits(run_cli, f"table.csv {options}", oracles.fit_temperature(*rows))


@pytest.mark.parametrize("class_names", [CLASS_NAMES, ["target", "other", "y"], [3, 5, 7]])
def test_apply_finds_the_saved_classes_in_any_order(run_cli, class_names):
    frame = build_frame(class_names)
    frame.to_csv("val.csv", index=False)
    assert_fits(run_cli, "val.csv --labels-key label --save scaler.json")
    frame.iloc[:, [2, 0, 1]].assign(id=range(200)).to_csv("new.csv", index=False)
    assert_applies(run_cli, "scaler.json new.csv")


@pytest.mark.parametrize("frame", [FRAME, NUMBERED_FRAME], ids=["named", "numbered"])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("fitted_file", ["val.csv", "val.npz"])
def test_class_count_mismatch_error_has_both_counts(run_cli, frame, class_count, fitted_file):
    frame.to_csv("val.csv", index=False)
    np.savez("val.npz", logits=LOGITS, labels=TARGET)
    assert_fits(run_cli, f"{fitted_file} --save scaler.json")
    changed = frame.drop(columns="label").assign(logit_3=CONFIDENCE).iloc[:, :class_count]
    changed.assign(label=TARGET % 2).to_csv("new.csv", index=False)
    np.savez("new.npz", logits=changed, labels=TARGET % 2)
    for path in ("new.csv", "new.npz"):
        pattern = f" 3 .*{path} has {class_count}"
        assert_fails(run_cli, f"apply scaler.json {path} -o out.csv", pattern)
        assert_fails(run_cli, f"evaluate {path} --scaler scaler.json", pattern)


def test_apply_ignores_a_column_outside_the_class_numbering(run_cli):
    NUMBERED_FRAME.assign(confidence=CONFIDENCE).to_csv("val.csv", index=False)
    assert_fits(run_cli, "val.csv --columns 'logit_*' --save scaler.json")
    assert_applies(run_cli, "scaler.json val.csv")


def test_saved_class_count_does_not_confirm_an_integer_column(run_cli):
    np.savez("val.npz", logits=LOGITS, labels=TARGET)
    assert_fits(run_cli, "val.npz --save scaler.json")
    FRAME.assign(cat=range(200)).to_csv("new.csv", index=False)
    assert_fails(run_cli, "apply scaler.json new.csv -o out.csv", "--columns")


def test_scaler_file_without_class_count_and_input_kind_is_applied(run_cli):
    FRAME.to_csv("val.csv", index=False)
    assert_fits(run_cli, "val.csv --save scaler.json")
    content = json.loads(Path("scaler.json").read_text())
    del content["class_count"], content["input_kind"]
    Path("scaler.json").write_text(json.dumps(content))
    assert_applies(run_cli, "scaler.json val.csv")
    np.save("probs.npy", oracles.softmax(LOGITS, 1))
    assert_applies(run_cli, "scaler.json probs.npy --probs")
    np.save("wide.npy", np.tile(LOGITS, 2))
    assert_fails(run_cli, "apply scaler.json wide.npy -o out.npy", " 3 .* has 6")
