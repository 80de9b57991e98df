"""The text and the diagram of a `CalibrationReport`, and the text of a `CrossValidation`."""

from dataclasses import replace

import pytest
import torch
from support.samples import generate_multiclass_data

from tempscale_torch import cross_validate, evaluate, plot_reliability


def test_ece_floor_appears_in_the_text_dict_and_legend():
    report = evaluate(*generate_multiclass_data(400, 4))
    assert f"{report.ece_floor:.3g}" in str(report)
    assert report.to_dict()["ece_floor"] == report.ece_floor > 0
    legend_text = plot_reliability(report).get_legend().texts[0].get_text()
    assert f"floor {100 * report.ece_floor:.2f} %" in legend_text


@pytest.mark.parametrize(
    ("task", "shape", "expected"),
    [("binary", (200,), ["positive class"]), ("multilabel", (200, 2), ["class 0", "class 1"])],
)
def test_text_names_the_miscalibrated_classes_of_a_sigmoid_task(task, shape, expected):
    lines = str(evaluate(torch.full(shape, 2.0), torch.zeros(shape), task=task)).splitlines()
    names = [line.partition("over-confident")[0].strip() for line in lines if "confident" in line]
    assert sorted(names) == expected


def test_cross_validation_text_reports_a_lower_accuracy_and_separates_wide_columns():
    comparison = cross_validate(*generate_multiclass_data(400, 4))
    assert "lowers" not in str(comparison)
    score = comparison.scores["bias"]._replace(accuracy=0.25, nll=3e6, gain=-3e6, excess=3e6)
    text = str(replace(comparison, scores=comparison.scores | {"bias": score}, recommended="bias"))
    assert "lowers the accuracy" in text and "to 0.2500" in text
    assert {len(line.split()) for line in text.splitlines()[1:7]} == {11}
