"""Writing probabilities, kept columns and plots."""

import json
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
import pytest
from support.cli import (
    CALIBRATED_PROBS,
    CLASS_NAMES,
    LOGITS,
    TARGET,
    assert_fails,
    assert_fits,
    build_frame,
)
from support.samples import approx_relative, generate_multiclass_data, parse_cli_json

FRAME = build_frame()
IDS = [f"{index:05}" for index in range(200)]


@pytest.fixture(autouse=True)
def _save_scaler(run_cli):
    FRAME.to_csv("val.csv", index=False)
    assert_fits(run_cli, "val.csv --save scaler.json")


def read_output(path):
    if path.endswith(".parquet"):
        return pandas.read_parquet(path)
    if path.endswith(".jsonl"):
        return pandas.DataFrame(map(json.loads, Path(path).read_text().splitlines()))
    separator = "\t" if path.endswith(".tsv") else ","
    return pandas.read_csv(path, sep=separator, dtype=str, keep_default_na=False)


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.jsonl", "out.parquet"])
@pytest.mark.parametrize("source", ["new.csv", "new.parquet", "new.jsonl"])
def test_kept_columns_are_copied_as_text(run_cli, source, output):
    kept = {"id": IDS, "text": [' a, "b"\nc', "NA", "1.50", "True"] * 50, "date": ["2024-01"] * 200}
    frame = FRAME.assign(**kept)
    frame.to_csv("new.csv", index=False)
    frame.to_parquet("new.parquet")
    frame.to_json("new.jsonl", orient="records", lines=True)
    assert run_cli(f"apply scaler.json {source} --keep-columns id text date -o {output}")[0] == 0
    actual = read_output(output)
    assert list(actual) == [*kept, *CLASS_NAMES] and actual[list(kept)].to_dict("list") == kept
    np.testing.assert_allclose(actual[CLASS_NAMES].astype(float), CALIBRATED_PROBS, rtol=1e-4)


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
@pytest.mark.parametrize("form", ["label_names", "label_indices", "binary"])
def test_output_with_kept_columns_can_be_evaluated(run_cli, form, output):
    logits, target = (values.numpy() for values in generate_multiclass_data(200, 2))
    frame = build_frame(["negative", "positive"], logits, target).assign(id=IDS, text="a, b")
    frame = frame if form == "label_names" else frame.assign(label=target)
    task, columns = "multiclass", "negative positive"
    if form == "binary":
        frame = frame.assign(positive=logits[:, 1] - logits[:, 0]).drop(columns="negative")
        task, columns = "binary", "positive"
    frame.to_csv("new.csv", index=False)
    command = f"fit new.csv --task {task} --columns {columns} --save scaler.json --json"
    expected = parse_cli_json(run_cli(command))["after"]["nll"]
    assert run_cli(f"apply scaler.json new.csv --keep-columns id text label -o {output}")[0] == 0
    result = parse_cli_json(run_cli(f"evaluate {output} --task {task} --probs --json"))
    assert result["before"]["nll"] == approx_relative(expected)


def test_json_lines_output_keeps_small_probabilities_and_writes_null(run_cli):
    build_frame(logits=8 * LOGITS).assign(note=[None, "a"] * 100).to_csv("new.csv", index=False)
    assert run_cli("apply scaler.json new.csv -o out.npy")[0] == 0
    assert run_cli("apply scaler.json new.csv --keep-columns note -o out.jsonl")[0] == 0
    expected = np.load("out.npy")
    assert expected.min() < 1e-12 and (read_output("out.jsonl")[CLASS_NAMES] == expected).all(
        axis=None
    )
    assert Path("out.jsonl").read_text().startswith('{"note": null, ')


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("index", [IDS, list(range(200, 0, -1))], ids=["text", "integer"])
def test_parquet_output_keeps_the_index(run_cli, index, suffix):
    getattr(FRAME.set_axis(index), f"to_{suffix}")(f"new.{suffix}")
    assert run_cli(f"apply scaler.json new.{suffix} -o out.parquet")[0] == 0
    assert list(pandas.read_parquet("out.parquet").index) == index


@pytest.mark.parametrize(
    ("class_names", "expected_header"),
    [
        (["=1+1", "@home", "a,b"], ["'=1+1", "'@home", "a,b"]),
        (["-1", "0", "+1"], ["-1", "0", "+1"]),
    ],
)
def test_formulas_are_escaped_and_the_output_can_be_evaluated(
    run_cli, class_names, expected_header
):
    frame = build_frame(class_names).assign(note="=SUM(A1)")
    frame.to_csv("val.csv", index=False)
    frame.label.to_csv("labels.csv", index=False)
    expected = assert_fits(run_cli, "val.csv --save scaler.json")["after"]["nll"]
    assert run_cli("apply scaler.json val.csv -o out.csv")[0] == 0
    assert run_cli("apply scaler.json val.csv --keep-columns note label -o kept.csv")[0] == 0
    assert list(read_output("out.csv")) == expected_header
    assert set(read_output("kept.csv").note) == {"'=SUM(A1)"}
    for arguments in ("out.csv labels.csv", "kept.csv"):
        result = parse_cli_json(run_cli(f"evaluate {arguments} --probs --json"))
        assert result["before"]["nll"] == approx_relative(expected)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("scaler.json new.npy -o new.npy", "would overwrite"),
        ("scaler.json new.npy -o link.npy", "would overwrite"),
        ("scaler.json nan.npy -o out.csv", "nan in row 200"),
        ("scaler.json new.npy -o out.xlsx", "must end in"),
        ("scaler.json val.csv --keep-columns label -o out.npy", "must end in"),
        ("scaler.json val.csv --keep-columns id -o out.csv", "no column 'id'"),
        ("scaler.json val.csv --keep-columns cat -o out.csv", "cat"),
        ("scaler.json new.npy -o missing/out.npy", "missing/out.npy"),
        ("new.npy val.csv -o out.csv", "is damaged"),
    ],
)
def test_failed_apply_leaves_the_directory_unchanged(run_cli, arguments, pattern):
    np.save("new.npy", LOGITS)
    np.save("nan.npy", np.append(LOGITS, [[0, np.nan, 0]], 0))
    Path("link.npy").symlink_to("new.npy")
    Path("out.csv").write_text("previous output")
    expected = read_directory()
    assert_fails(run_cli, f"apply {arguments}", pattern)
    assert read_directory() == expected


def test_full_disk_leaves_the_directory_unchanged(run_cli):
    expected = read_directory()
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")):
        assert_fails(run_cli, "apply scaler.json val.csv -o out.csv", "No space left.*out.csv")
    assert read_directory() == expected


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_apply_prints_one_line_and_leaves_no_file(run_cli, signal_number):
    expected, handler = read_directory(), signal.getsignal(signal.SIGTERM)
    # A shell starts background jobs with SIGINT ignored.
    interrupt_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch("os.fsync", lambda _: signal.raise_signal(signal_number)):
        outcome = run_cli("apply scaler.json val.csv -o out.csv")
    signal.signal(signal.SIGINT, interrupt_handler)
    assert outcome == (130, "", "tempscale: error: interrupted\n")
    assert read_directory() == expected and signal.getsignal(signal.SIGTERM) == handler


def test_plot_is_written_in_the_format_of_its_suffix(run_cli):
    pytest.importorskip("matplotlib")
    np.savez("val.npz", logits=LOGITS, labels=TARGET)
    assert_fits(run_cli, "val.npz --plot out.png")
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    assert_fails(run_cli, "fit val.npz --plot missing/out.png", "missing/out.png")
