"""Sample data and assertions for the command-line tests."""

import re

import numpy as np
import pandas

from . import oracles
from .samples import approx_relative, generate_multiclass_data, parse_cli_json

LOGITS, TARGET = (values.numpy() for values in generate_multiclass_data(200, 3))
TEMPERATURE = oracles.fit_temperature(LOGITS, TARGET)
CALIBRATED_PROBS = oracles.softmax(LOGITS / TEMPERATURE, 1)
CLASS_NAMES = ["cat", "big dog", "NA"]


def build_frame(class_names=CLASS_NAMES, logits=LOGITS, target=TARGET):
    """Return one column per class, and a column of labels that are class names."""
    return pandas.DataFrame(logits, columns=class_names).assign(label=np.array(class_names)[target])


def assert_fits(run_cli, arguments, temperature=TEMPERATURE):
    """Assert that `fit` finds `temperature`, and return its JSON output."""
    outcome = run_cli(f"fit {arguments} --json")
    assert outcome[0] == 0, outcome[2]
    result = parse_cli_json(outcome)
    assert result["temperature"] == approx_relative(temperature)
    return result


def assert_fails(run_cli, command, pattern):
    """Assert that `command` exits with status 1 and prints only one line, matching `pattern`."""
    status, output, errors = run_cli(command)
    assert (status, output, errors.count("\n")) == (1, "", 1), errors
    assert re.search(pattern, errors), errors


def assert_applies(run_cli, arguments, expected=CALIBRATED_PROBS):
    """Assert that `apply` writes the probabilities `expected`."""
    status, _, errors = run_cli(f"apply {arguments} -o applied.npy")
    assert (status, errors) == (0, "")
    np.testing.assert_allclose(np.load("applied.npy"), expected, rtol=1e-4)
