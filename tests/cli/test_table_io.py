"""Reading delimited text, JSON Lines and Parquet files."""

import csv
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pytest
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
from support.samples import approx_relative, parse_cli_json

FRAME = build_frame()
TEXT = FRAME.to_csv(index=False)
LINES = TEXT.splitlines()
NUMBERED_FRAME = pandas.DataFrame(LOGITS).add_prefix("logit_").assign(y=TARGET)
DECIMAL_COMMA_TEXT = FRAME.to_csv(index=False, sep=";", decimal=",")


def insert_line(line):
    """Return the sample table with `line` as data row 5."""
    return "\n".join([*LINES[:5], line, *LINES[5:]])


EQUIVALENT_TEXTS = {
    "comma": TEXT,
    "semicolon": FRAME.to_csv(index=False, sep=";"),
    "tab": FRAME.to_csv(index=False, sep="\t"),
    "pipe": FRAME.to_csv(index=False, sep="|"),
    "index": FRAME.to_csv(),
    "tab_and_index": FRAME.to_csv(sep="\t"),
    "quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "bom_and_crlf": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "double_spaced": TEXT.replace("\n", "\r\r\n"),
    "space_after_comma": TEXT.replace(",", ", "),
    "uppercase_header": "\n".join([LINES[0].upper(), *LINES[1:]]),
    "whitespace_line": insert_line("  \t "),
    "surrounding_empty_rows": f"\n{TEXT}\n,,,\n",
    "comment": f"# exported today\n{TEXT}",
    "trailing_separator": TEXT.replace("\n", ",\n"),
    "reversed_columns": FRAME.iloc[:, ::-1].to_csv(index=False),
    "text_columns": FRAME.assign(day="2024-01-31", text="a; b\nc").to_csv(index=False),
}


@pytest.mark.parametrize("form", EQUIVALENT_TEXTS)
def test_equivalent_texts_give_the_same_result_in_every_command(run_cli, form):
    Path("plain.csv").write_text(TEXT)
    expected = assert_fits(run_cli, "plain.csv --save scaler.json")["after"]["nll"]
    Path("table.csv").write_bytes(EQUIVALENT_TEXTS[form].encode())
    assert_fits(run_cli, "table.csv")
    result = parse_cli_json(run_cli("evaluate table.csv --scaler scaler.json --json"))
    assert result["after"]["nll"] == approx_relative(expected)
    assert_applies(run_cli, "scaler.json table.csv")


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "CSV.GZ", "txt"])
def test_compression_is_selected_by_suffix(run_cli, suffix):
    FRAME.to_csv(f"table.{suffix}", index=False)
    assert_fits(run_cli, f"table.{suffix}")


@pytest.mark.parametrize(
    ("content", "options", "pattern"),
    [
        (TEXT.encode("utf-16"), "--encoding utf-16", "--encoding"),
        (TEXT.encode("utf-16-le"), "--encoding utf-16-le", "--encoding"),
        (TEXT.replace("cat", "café").encode("cp1252"), "--encoding cp1252", "--encoding"),
        (DECIMAL_COMMA_TEXT.encode(), "--decimal ,", "data row 1, column 'cat'.*--decimal ,"),
        (NUMBERED_FRAME.to_csv(index=False, sep=":").encode(), "--separator :", "no label column"),
        (
            NUMBERED_FRAME.assign(text="a;b").rename(columns={"text": "c;d"}).to_csv().encode(),
            "--separator ,",
            "several possible separators.*--separator",
        ),
    ],
    ids=["utf_16", "utf_16_no_bom", "cp1252", "decimal_comma", "colon", "two_separators"],
)
def test_ambiguous_text_is_rejected_until_an_option_resolves_it(run_cli, content, options, pattern):
    Path("table.csv").write_bytes(content)
    assert_fails(run_cli, "fit table.csv", pattern)
    assert_fits(run_cli, f"table.csv {options}")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["records", "columns"])
def test_json_document_error_asks_for_json_lines(run_cli, orient, indent):
    FRAME.to_json("table.json", orient=orient, indent=indent)
    assert_fails(run_cli, "fit table.json", "not JSON Lines.*lines=True")


def test_zip_archive_must_contain_one_file_besides_macos_metadata(run_cli):
    with zipfile.ZipFile("table.csv.zip", "w") as archive:
        archive.writestr("table.csv", TEXT)
        archive.writestr("__MACOSX/._table.csv", "")
    assert_fits(run_cli, "table.csv.zip")
    with zipfile.ZipFile("table.csv.zip", "a") as archive:
        archive.writestr("other.csv", TEXT)
    assert_fails(run_cli, "fit table.csv.zip", "contains 2 files; expected one")


def test_one_float64_row_among_printed_float32_values_keeps_its_precision(run_cli):
    logits = np.tile([2.0, 1.0, 0.0], (5000, 1))
    logits[2] += 2.0**30  # In float32 its three logits would be equal.
    logits[2, :2] = logits[2, 1::-1]
    build_frame(logits=logits, target=np.argmax(logits, 1)).to_csv("table.csv", index=False)
    output = run_cli("evaluate table.csv --columns '*' --json")[1]
    assert json.loads(output)["before"]["accuracy"] == 1


def test_printed_float64_logits_keep_their_precision(run_cli):
    build_frame(logits=LOGITS.astype(float) + 1e7).to_csv("table.csv", index=False)
    assert_fits(run_cli, "table.csv")


def test_first_line_of_integers_requires_a_header_option(run_cli):
    np.savez("val.npz", logits=LOGITS, labels=TARGET)
    assert_fits(run_cli, "val.npz --save scaler.json")
    pandas.DataFrame(LOGITS, columns=[3, 5, 7]).to_csv("table.csv", index=False)
    assert_fails(run_cli, "apply scaler.json table.csv -o out.npy", "'3,5,7.*--no-header")
    assert_applies(run_cli, "scaler.json table.csv --header")
    assert "201 x 3" in run_cli("apply scaler.json table.csv --no-header -o out.npy")[1]


def test_apply_keeps_the_first_row_of_a_headerless_table_with_text_labels(run_cli):
    FRAME.to_csv("val.csv", index=False)
    assert_fits(run_cli, "val.csv --save scaler.json")
    pandas.concat([FRAME, FRAME]).to_csv("new.csv", index=False, header=False)
    assert_applies(run_cli, "scaler.json new.csv", np.tile(CALIBRATED_PROBS, (2, 1)))


@pytest.mark.parametrize("suffix", ["", ".csv"])
@pytest.mark.parametrize("options", [{}, {"delimiter": ",", "header": "note"}, {"fmt": "%12.6f"}])
def test_savetxt_output_is_read_without_options(run_cli, suffix, options):
    np.savetxt(f"logits{suffix}", LOGITS, **options)
    np.savetxt(f"labels{suffix}", TARGET, **options)
    assert_fits(run_cli, f"logits{suffix} labels{suffix}")


@pytest.mark.parametrize(
    "arguments",
    [
        "columns.jsonl",
        "lists.jsonl.gz",
        "probs.ndjson",
        "scores.jsonl --logits-key scores",
        "arrays.jsonl labels.npy",
    ],
)
def test_json_lines_give_the_same_temperature(run_cli, arguments):
    settings = {"orient": "records", "lines": True}
    FRAME.to_json("columns.jsonl", **settings)
    frame = pandas.DataFrame({"doc_id": range(200), "label": TARGET})
    frame.assign(logits=LOGITS.tolist()).to_json("lists.jsonl.gz", **settings)
    frame.assign(scores=LOGITS.tolist()).to_json("scores.jsonl", **settings)
    probs = np.exp(LOGITS.astype(float)) / np.exp(LOGITS).sum(1, keepdims=True)
    frame.assign(probs=probs.tolist()).to_json("probs.ndjson", **settings, double_precision=15)
    Path("arrays.jsonl").write_text("\n".join(map(json.dumps, LOGITS.tolist())))
    np.save("labels.npy", TARGET)
    assert_fits(run_cli, arguments)


@pytest.mark.parametrize(
    ("record", "pattern"),
    [
        ({"logits": [1, 2, 3], "y": 0}, "differ in length"),
        ({"logits": [{"score": 1}, {"score": 2}], "y": 0}, "not numeric"),
        ({"logits": [1, None], "y": 0}, "nan in row 1"),
        ({"logits": [1, 2], "y": {"name": "cat"}}, "data row 2.*not a class index"),
        ({"logits": [1, 2]}, "data row 2, column 'y' is empty"),
    ],
)
def test_malformed_json_record_error_names_the_cause(run_cli, record, pattern):
    Path("val.jsonl").write_text('{"logits": [1, 2], "y": 0}\n' + json.dumps(record))
    assert_fails(run_cli, "fit val.jsonl", pattern)


def test_null_in_parquet_is_rejected(run_cli):
    FRAME.assign(cat=FRAME.cat.drop(4)).to_parquet("table.parquet")
    assert_fails(run_cli, "fit table.parquet", "data row 5, column 'cat' is empty")


def test_partitioned_parquet_is_read_but_not_paired_with_a_labels_file(run_cli):
    FRAME.to_parquet("table.parquet", partition_cols=["label"])
    assert_fits(run_cli, "table.parquet")
    np.save("labels.npy", TARGET)
    assert_fails(run_cli, "fit table.parquet labels.npy", "partitioning reorders rows")


ARROW_LISTS = pandas.Series(
    LOGITS.tolist(), dtype=pandas.ArrowDtype(pyarrow.list_(pyarrow.float32()))
)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.assign(label=FRAME.label.astype("category")).set_index(TARGET),
        FRAME.convert_dtypes(),
        NUMBERED_FRAME,
        pandas.DataFrame({"logits": list(LOGITS), "label": TARGET}),
        pandas.DataFrame({"logits": ARROW_LISTS, "label": TARGET}),
    ],
    ids=["plain", "categorical", "nullable", "numbered", "lists", "arrow_lists"],
)
def test_parquet_gives_the_same_result(run_cli, frame):
    frame.to_parquet("table.parquet")
    assert_fits(run_cli, "table.parquet --save scaler.json")
    assert_applies(run_cli, "scaler.json table.parquet")


MALFORMED_TEXTS = {
    "title": ("My results\n" + TEXT, "title above"),
    "padded_title": ("My results,,,\n" + TEXT, "title above"),
    "no_labels": (FRAME[CLASS_NAMES].to_csv(index=False), "no label.*'NA'. Pass --labels-key"),
    "two_labels": (FRAME.assign(target=TARGET).to_csv(index=False), "several label columns"),
    "unknown_label": (insert_line("1,2,3,cat."), "data row 5: the label 'cat.' is not one of"),
    "empty_cell": (insert_line("1,,2,cat"), "data row 5, column 'big dog' is empty"),
    "error_cell": (insert_line("1,#N/A,2,cat"), "data row 5.*'#N/A' is not a number"),
    "empty_label": (insert_line("1,2,3,"), "data row 5, column 'label' is empty"),
    "extra_field": (insert_line("1,2,3,4,cat"), "Expected 4 fields in line 6"),
    "duplicate_name": (TEXT.replace("big dog", "cat", 1), "two columns are named 'cat'"),
    "list_column": ('logits,label\n"[1.5, 2]",0\n"[3, 2]",1', "'logits'.*Parquet or JSON Lines"),
    "header_only": (LINES[0], "only one line"),
    "empty": ("", "it is empty"),
    "one_long_line": ("0.5," * 400_000 + "1", "400,001 columns, and the column limit is 400,000"),
    "flattened_array": ("0.5," * 399_000 + "1", "only one line; expected one line per example"),
}


@pytest.mark.parametrize("form", MALFORMED_TEXTS)
def test_malformed_text_error_names_the_cause(run_cli, form):
    text, pattern = MALFORMED_TEXTS[form]
    Path("table.csv").write_text(text)
    assert_fails(run_cli, "fit table.csv", pattern)


def test_missing_pandas_error_names_the_package_and_arrays_still_work(run_cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "tempscale_torch.cli.table_io", raising=False)
    monkeypatch.setitem(sys.modules, "pandas", None)
    np.save("logits.npy", LOGITS)
    np.save("labels.npy", TARGET)
    assert_fits(run_cli, "logits.npy labels.npy --save scaler.json")
    assert_applies(run_cli, "scaler.json logits.npy")
    assert_fails(run_cli, "fit table.csv", "pip install pandas")


def test_real_table_gives_the_reference_temperature(run_cli, data_directory):
    result = assert_fits(run_cli, data_directory / "tables/agnews.csv", 1.27804)
    assert result["classes"] == ["World", "Sports", "Business", "Tech"]
