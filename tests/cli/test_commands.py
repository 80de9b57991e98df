"""The results of `fit`, `evaluate`, `apply` and `explore`."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pandas
import pytest
import torch
from support import oracles
from support.cli import LOGITS, TARGET, TEMPERATURE, assert_applies, assert_fails, assert_fits
from support.samples import (
    REAL_SET_METRICS,
    approx_relative,
    generate_multilabel_data,
    load_real_logits,
    parse_cli_json,
)

from tempscale_torch import TemperatureScaler, select_threshold
from tempscale_torch.cli import parser
from tempscale_torch.cli.error_messages import print_diagnostic
from tempscale_torch.data.rows import Task
from tempscale_torch.errors import Message, Parameter
from tempscale_torch.fitting.methods import METHODS

pytestmark = pytest.mark.filterwarnings("default::tempscale_torch.CalibrationWarning")
BIASED_LOGITS = LOGITS + np.array([9, 0, 0])
PROBS = oracles.softmax(LOGITS.astype(float), 1)


@pytest.fixture(autouse=True)
def _save_inputs(run_cli):
    np.savez("val.npz", logits=LOGITS, labels=TARGET)
    np.savez("biased.npz", logits=BIASED_LOGITS, labels=TARGET)


def apply_saved_scaler(logits):
    return oracles.apply_saved_scaler(json.loads(Path("scaler.json").read_text()), logits)


def save_binary_probabilities(probs, target):
    pandas.DataFrame({"score": probs, "label": target}).to_csv("binary.csv", index=False)


def test_table_shows_the_nll_before_and_after(run_cli):
    status, output, errors = run_cli("fit val.npz --cross-validate")
    assert (status, errors) == (0, "") and "recommended: temperature" in output
    cells = next(line.split()[1:] for line in output.splitlines() if line.startswith("nll"))
    expected = [oracles.compute_losses(LOGITS, TARGET, value).mean() for value in (1, TEMPERATURE)]
    assert list(map(float, cells)) == approx_relative(expected, 1e-4)


def test_evaluate_uses_the_given_temperature_and_bins(run_cli):
    result = parse_cli_json(run_cli("evaluate val.npz -T 2 --bins 5 --json"))
    expected = oracles.compute_report(LOGITS, TARGET, 2, n_bins=5)["ece"]
    assert (result["temperature"], result["after"]["ece"]) == (2, approx_relative(expected))


@pytest.mark.parametrize("option", [*(f"--method {name}" for name in METHODS), "--cross-validate"])
def test_fit_evaluate_and_apply_describe_the_saved_scaler(run_cli, option):
    fitted = parse_cli_json(run_cli(f"fit biased.npz {option} --save scaler.json --json"))
    evaluated = parse_cli_json(run_cli("evaluate biased.npz --scaler scaler.json --json"))
    calibrated = apply_saved_scaler(BIASED_LOGITS)
    expected_nll = approx_relative(oracles.compute_losses(calibrated, TARGET).mean(), 1e-4)
    method = fitted.get("cross_validation", {"recommended": option.split()[-1]})["recommended"]
    for result in (fitted, evaluated):
        assert (result["method"], result["after"]["nll"]) == (method, expected_nll)
        assert (result["temperature"] is None) == (method != "temperature")
    assert fitted["fit"]["nll_after"] == expected_nll
    assert_applies(run_cli, "scaler.json biased.npz", oracles.softmax(calibrated, 1))


def test_table_names_a_method_that_one_temperature_does_not_describe(run_cli):
    assert run_cli("fit biased.npz --method bias --save scaler.json")[0] == 0
    output = run_cli("evaluate biased.npz --scaler scaler.json")[1]
    assert output.splitlines()[0].split() == ["T", "=", "1", "bias"]


def test_cross_validation_succeeds_without_an_optimal_temperature(run_cli):
    logits, target = generate_multilabel_data(2000, 1)
    np.savez("shifted.npz", logits=logits + 30, labels=target * (torch.arange(2000) % 2)[:, None])
    assert run_cli("fit shifted.npz --task binary")[0] == 1
    result = parse_cli_json(run_cli("fit shifted.npz --task binary --cross-validate --json"))
    assert result["method"] == result["cross_validation"]["recommended"] != "temperature"


def test_max_ece_sets_the_exit_status_and_keeps_the_report(run_cli):
    assert_fits(run_cli, "val.npz --save scaler.json")
    ece = oracles.compute_report(BIASED_LOGITS, TARGET, TEMPERATURE)["ece"]
    command = "evaluate biased.npz --scaler scaler.json --json --max-ece"
    assert run_cli(f"{command} {ece + 1e-3}")[::2] == (0, "")
    status, output, errors = run_cli(f"{command} {ece - 1e-3}")
    assert status == 3 and "exceeds --max-ece" in errors
    assert json.loads(output)["after"]["ece"] == approx_relative(ece)


def test_fit_selects_a_threshold_at_the_fitted_temperature(run_cli):
    actual = assert_fits(run_cli, "val.npz --accuracy 0.8 --level 0.9")["threshold"]
    expected = select_threshold(LOGITS, TARGET, accuracy=0.8, level=0.9, temperature=TEMPERATURE)
    assert (actual["threshold"], actual["coverage"]) == approx_relative(
        (expected.threshold, expected.coverage)
    )


@pytest.mark.parametrize("goal", ["accuracy", "precision", "recall"])
def test_evaluate_selects_a_threshold_on_the_saved_scalers_output(run_cli, goal):
    logits, target = (values.numpy() for values in generate_multilabel_data(2000, 1))
    np.savez("binary.npz", logits=logits + 3, labels=target)
    assert run_cli("fit binary.npz --task binary --method bias --save scaler.json")[0] == 0
    result = parse_cli_json(
        run_cli(f"evaluate binary.npz --scaler scaler.json --{goal} 0.85 --json")
    )
    expected = select_threshold(
        apply_saved_scaler(logits + 3), target, task="binary", **{goal: 0.85}
    )
    assert 0 < expected.coverage < 1
    assert result["threshold"]["threshold"] == approx_relative(expected.threshold, 1e-4)
    assert "positive class" in run_cli("evaluate binary.npz --task binary")[1]


def test_scaler_fitted_on_probabilities_reads_probabilities_without_the_option(run_cli):
    logits, target = (values.numpy()[:, 0] for values in generate_multilabel_data(500, 1))
    save_binary_probabilities(1 / (1 + np.exp(-logits.astype(float))), target)
    temperature = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(logits, target))
    fitted = assert_fits(
        run_cli, "binary.csv --task binary --probs --save scaler.json", temperature
    )
    evaluated = parse_cli_json(run_cli("evaluate binary.csv --scaler scaler.json --json"))
    assert evaluated["after"] == fitted["after"]
    np.save("probs.npy", np.full(10, 0.371))
    expected = 1 / (1 + (0.629 / 0.371) ** (1 / temperature))
    assert_applies(run_cli, "scaler.json probs.npy", np.full(10, expected))
    np.save("logits.npy", logits)
    assert_fails(run_cli, "apply scaler.json logits.npy -o out.npy", "fitted on probabilities")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("probs.npz", "fitted on logits"),
        ("val.npz --probs", "fitted on logits"),
        ("val.npz --task multilabel", "fitted with --task multiclass"),
        ("val.npz --plot scaler.json", "would overwrite"),
    ],
)
def test_evaluate_rejects_input_that_conflicts_with_the_scaler(run_cli, arguments, pattern):
    assert_fits(run_cli, "val.npz --save scaler.json")
    np.savez("probs.npz", probs=PROBS, labels=TARGET)
    assert_fails(run_cli, f"evaluate {arguments} --scaler scaler.json", pattern)


@pytest.mark.parametrize(
    "command", ["evaluate probs.npz --scaler scaler.json", "apply scaler.json probs.npz -o out.npy"]
)
def test_probabilities_error_asks_for_the_logits_that_a_scaler_requires(run_cli, command):
    assert_fits(run_cli, "val.npz --save scaler.json")
    np.savez("probs.npz", logits=PROBS, labels=TARGET)
    assert_fails(run_cli, command, "the logits if the scaler was fitted on logits")


def test_evaluate_uses_the_saved_ignore_index_unless_one_is_given(run_cli):
    assert run_cli("fit val.npz --ignore-index 2 --save scaler.json")[0] == 0
    for option, expected in [("", (TARGET != 2).sum()), ("--ignore-index -100", 200)]:
        result = parse_cli_json(run_cli(f"evaluate val.npz --scaler scaler.json {option} --json"))
        assert result["after"]["n_samples"] == expected


@pytest.mark.parametrize("row_sum", [np.linspace(0.05, 0.9, 200)[:, None], 100], ids=["low", "100"])
def test_probabilities_are_normalized(run_cli, row_sum):
    np.savez("scaled.npz", logits=PROBS * row_sum, labels=TARGET)
    assert_fails(run_cli, "fit scaled.npz", "--probs")
    assert_fits(run_cli, "scaled.npz --probs --save scaler.json")
    assert_applies(run_cli, "scaler.json scaled.npz")


@pytest.mark.parametrize("method", METHODS)
def test_wrong_certain_predictions_give_infinite_nll_with_their_count(run_cli, method):
    logits, target = (values[:, 0] for values in generate_multilabel_data(500, 1))
    save_binary_probabilities(np.r_[logits.sigmoid(), 0, 1, 0, 1], np.r_[target, 1, 0, 0, 1])
    command = f"fit binary.csv --task binary --probs --method {method}"
    status, output, errors = run_cli(command)
    assert status == 0 and "probability 0 in 2 rows" in errors
    assert ["nll", "inf", "inf"] in [line.split() for line in output.splitlines()]
    result = parse_cli_json(run_cli(f"{command} --json"))
    assert (result["after"]["nll"], result["n_impossible"]) == (None, 2)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"task": "binary"}, (9,)),
        ({"class_dim": 1}, (2, 3, 4, 4)),
        ({"task": "causal_lm"}, (2, 5, 3)),
    ],
)
def test_apply_uses_the_saved_task_and_class_axis(run_cli, settings, shape):
    TemperatureScaler(temperature=2, **settings).save("scaler.json")
    scaled = torch.randn(shape)
    np.save("logits.npy", 2 * scaled.numpy())
    expected = (
        scaled.sigmoid() if len(shape) == 1 else scaled.softmax(settings.get("class_dim", -1))
    )
    assert_applies(run_cli, "scaler.json logits.npy", expected)


@pytest.mark.parametrize("name", REAL_SET_METRICS)
def test_real_files_give_the_reference_temperature(run_cli, data_directory, name):
    path = data_directory / "logits" / f"{name}.npz"
    assert_fits(run_cli, f"{path} --weights-key is_val", REAL_SET_METRICS[name][0])


def test_saved_matrix_scaler_reaches_the_reference_nll_on_held_out_rows(run_cli, data_directory):
    logits, target, is_val = load_real_logits(data_directory, "agnews_gpt2")
    np.savez("real.npz", logits=logits, labels=target, is_val=is_val, is_test=~is_val)
    assert run_cli("fit real.npz --weights-key is_val --method matrix --save scaler.json")[0] == 0
    command = "evaluate real.npz --weights-key is_test --scaler scaler.json --json"
    expected = oracles.compute_losses(apply_saved_scaler(logits[~is_val].numpy()), target[~is_val])
    assert parse_cli_json(run_cli(command))["after"]["nll"] == approx_relative(expected.mean())
    assert expected.mean() < 0.6933  # The test NLL of probmetrics' matrix scaling.


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        ("fit val.npz --bins 1000000000000", "--bins must be"),
        ("fit val.npz --plot val.npz", "would overwrite"),
        ("fit val.npz --accuracy 0.9 --cross-validate", "evaluate --scaler"),
        ("fit val.npz --recall 0.9 --method matrix", "evaluate --scaler"),
        ("fit val.npz --probs", "probabilities must"),
        ("fit val.npz --task binary", "--task multiclass"),
        ("fit val.npz --class-dim 2", "--class-dim"),
        ("evaluate val.npz --precision 0.9", "--task binary"),
        ("evaluate val.npz --accuracy 0.9 --recall 0.9", "--accuracy.*--recall"),
        ("evaluate val.npz --max-ece nan", "--max-ece must be between 0 and 1"),
        ("evaluate val.npz -T 0", "temperature must be"),
        ("explore 1 2 --target 2", "--target must be from 0 to 1"),
        ("explore 1 nan", "NaN"),
    ],
)
def test_invalid_argument_error_is_one_line(run_cli, command, pattern):
    assert_fails(run_cli, command, pattern)


@pytest.mark.parametrize(
    "command",
    ["fit val.npz --method bias --cross-validate", "evaluate val.npz -T 2 --scaler a.json"],
)
def test_conflicting_options_are_usage_errors(run_cli, command):
    with pytest.raises(SystemExit, match="2"):
        run_cli(command)


def test_parser_choices_equal_those_of_the_library():
    assert (get_args(parser._Method), get_args(parser._Task)) == (METHODS, get_args(Task))


def test_only_existing_options_are_suggested(capsys):
    parameters = Parameter("n_bins", 5), " ", Parameter("class_dim", 0), " ", Parameter("folds", 2)
    print_diagnostic("error", ValueError(Message(*parameters)))
    assert capsys.readouterr().err == "tempscale: error: --bins 5 --class-dim 0 folds=2\n"


def test_explore_prints_probabilities_nll_and_top_p_sets(run_cli):
    output = run_cli("explore 3 2 1 -T 0.5 --top-p 0.8 --target 1")[1]
    nll = math.log(math.exp(2) + 1 + math.exp(-2))
    assert output.splitlines()[1].split() == f"0.5 0.8668 0.1173 0.0159 {nll:.5g} 0 0,1".split()
    assert "1.2664e-14" in run_cli("explore [8, 0, -4] -T 0.25")[1]
    assert run_cli("explore -1e0 -inf 2") == run_cli("explore -1,-inf,2")


@pytest.mark.slow
def test_closed_pipe_is_not_an_error():
    command = [sys.executable, "-m", "tempscale_torch", "fit", "val.npz", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tempscale_torch", "fit", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in process.stderr.splitlines()}
    eager_modules = set() if sys.version_info >= (3, 15) else {"torch", "numpy"}  # No PEP 810.
    assert "--method" in process.stdout and "argparse" in imported
    assert imported & {"torch", "numpy"} == eager_modules


@pytest.mark.slow
def test_fitting_and_sampling_import_no_optional_library():
    code = """
import sys, torch
from tempscale_torch import *
logits = torch.tensor([[2.0, 0.0]] * 3)
sample(TemperatureScaler().fit([(logits, [0, 0, 1])])(logits))
optional = {*"torchmetrics transformers matplotlib triton safetensors pandas torch._dynamo".split()}
assert not optional & set(sys.modules), optional & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
