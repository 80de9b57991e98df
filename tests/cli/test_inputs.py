"""Aligning labels with the rows and the class columns of the logits."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from support import oracles
from support.cli import CLASS_NAMES, LOGITS, TARGET, assert_fails, assert_fits, build_frame
from support.samples import generate_multiclass_data, generate_multilabel_data, parse_cli_json

FRAME = build_frame()
LOGIT_FRAME = FRAME[CLASS_NAMES]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "header",
    ["TRUE,FALSE", "1.0,0.0", "-1,+1", "01,02,03", "1,0", "1,01", "a,A", "7,3,5", "nan,None"],
)
def test_labels_match_the_header_as_text(run_cli, header, suffix):
    class_names = header.split(",")
    logits, target = (values.numpy() for values in generate_multiclass_data(200, len(class_names)))
    frame = build_frame(class_names, logits, target)
    getattr(frame, f"to_{suffix}")(f"table.{suffix}", index=False)
    result = parse_cli_json(run_cli(f"evaluate table.{suffix} --json"))
    assert result["before"]["accuracy"] == pytest.approx((logits.argmax(1) == target).mean())
    assert set(result["classes"]) == set(class_names)


@pytest.mark.parametrize(
    ("class_names", "labels"),
    [
        (["01", "02", "03"], [1, 2, 3]),
        (["7", "3", "5"], [7.0, 3.0, 5.0]),
        (["TRUE", "FALSE", "unsure"], ["True", "false", "unsure"]),
        (["caf\u00e9", "b", "c"], ["cafe\u0301", " B ", "C"]),
    ],
)
def test_labels_match_the_header_by_value_and_case(run_cli, class_names, labels):
    build_frame(class_names).assign(label=np.array(labels)[TARGET]).to_csv("table.csv", index=False)
    assert_fits(run_cli, "table.csv")


def test_labels_that_could_be_indices_or_names_are_rejected(run_cli):
    build_frame(["TRUE", "FALSE"], LOGITS[:, :2], TARGET % 2).assign(label=TARGET % 2).to_csv(
        "a.csv"
    )
    assert_fails(run_cli, "evaluate a.csv", "could be class indices or the classes")


def test_ignored_label_does_not_turn_names_into_indices(run_cli):
    frame = build_frame(["2", "0", "1"])
    pandas.concat([frame, frame[:5].assign(label="-100")]).to_csv("table.csv", index=False)
    assert_fits(run_cli, "table.csv")


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize(
    "labels", [TARGET, TARGET * 1.0, FRAME.label], ids=["int", "float", "text"]
)
@pytest.mark.parametrize("name", [None, "truth"])
def test_series_is_read_as_labels_with_or_without_a_header(run_cli, labels, header, name):
    LOGIT_FRAME.to_csv("logits.csv", index=False)
    pandas.Series(list(labels), name=name).to_csv("labels.csv", index=False, header=header)
    assert_fits(run_cli, "logits.csv labels.csv")


def test_series_with_an_index_is_read_as_labels(run_cli):
    pandas.DataFrame(LOGITS).to_csv("logits.csv")
    pandas.Series(TARGET).to_csv("labels.csv")
    assert_fits(run_cli, "logits.csv labels.csv")


@pytest.mark.parametrize(
    ("lines", "label_count"),
    [(["2", *TARGET], 201), (["cat", *FRAME.label], 201), (["label", *TARGET[1:]], 199)],
)
def test_one_surplus_or_missing_label_is_rejected(run_cli, lines, label_count):
    LOGIT_FRAME.to_csv("logits.csv", index=False)
    Path("labels.csv").write_text("\n".join(map(str, lines)))
    assert_fails(run_cli, "fit logits.csv labels.csv", f"200 rows and labels.csv has {label_count}")


def test_label_columns_are_matched_to_classes_by_name(run_cli):
    logits, target = (values.numpy() for values in generate_multilabel_data(300, 3))
    pandas.DataFrame(logits, columns=list("abc")).to_csv("logits.csv", index=False)
    pandas.DataFrame(target, columns=list("abc"))[list("cab")].to_csv("labels.csv", index=False)
    expected = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(logits, target))
    assert_fits(run_cli, "logits.csv labels.csv --task multilabel", expected)


@pytest.mark.parametrize(
    ("index_label", "options", "pattern"),
    [(None, "", "the index shows"), ("id", "--drop id", "the column 'id' shows")],
)
def test_tables_in_different_row_orders_are_rejected(run_cli, index_label, options, pattern):
    LOGIT_FRAME.to_csv("logits.csv", index_label=index_label)
    FRAME.label[::-1].to_csv("labels.csv", index_label=index_label)
    assert_fails(run_cli, f"fit logits.csv labels.csv {options}", pattern)


def test_empty_rows_are_rejected_where_skipping_them_would_shift_rows(run_cli):
    FRAME.to_csv("val.csv", index=False)
    assert_fits(run_cli, "val.csv --save scaler.json")
    incomplete = LOGIT_FRAME.drop(4).reindex(FRAME.index)
    incomplete.to_csv("logits.csv", index=False)
    incomplete.to_parquet("logits.parquet")
    FRAME.label.drop(90).reindex(FRAME.index).to_csv("labels.csv", index=False)
    for path in ("logits.csv", "logits.parquet"):
        assert_fails(run_cli, f"apply scaler.json {path} -o out.csv", "data row 5 is empty")
        assert_fails(run_cli, f"fit {path} labels.csv", "data row 5 is empty")
    assert not Path("out.csv").exists()


def test_class_order_that_differs_from_the_scaler_is_rejected_where_it_matters(run_cli):
    FRAME.to_csv("val.csv", index=False)
    assert_fits(run_cli, "val.csv --save scaler.json")
    command = "apply scaler.json val.csv --columns NA cat 'big dog' -o out.csv"
    assert_fails(run_cli, command, "in the scaler's order")
    FRAME.assign(label=TARGET).iloc[:, ::-1].to_csv("new.csv", index=False)
    assert_fails(run_cli, "evaluate new.csv --scaler scaler.json", "label indices are ambiguous")
