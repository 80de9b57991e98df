"""Files that earlier releases wrote must load. Never modify them; add files for a new format."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import oracles

import tempscale_torch
from tempscale_torch.cli import main
from tempscale_torch.metrics import CalibrationMetrics, OptimalTemperature

FORMAT_DIRECTORY = Path(__file__).parent / "formats"

pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method of metric")


def load_json(name):
    return json.loads((FORMAT_DIRECTORY / name).read_text())


def load_pickle(name):
    return pickle.loads(gzip.decompress((FORMAT_DIRECTORY / name).read_bytes()))


def extract_schema(value, path=""):
    """Return the path and type of every leaf of a JSON value."""
    if not isinstance(value, dict | list):
        return {(path, type(value))}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return set().union(*(extract_schema(item, f"{path}/{key}") for key, item in items))


@pytest.mark.parametrize("case", load_json("state_dicts.json"))
def test_scaler_state_dict_gives_the_stored_output(case):
    scaler = getattr(tempscale_torch, case["kind"])(**case["options"])
    scaler.load_state_dict({key: torch.tensor(value) for key, value in case["state"].items()})
    torch.testing.assert_close(scaler(torch.tensor(case["logits"])), torch.tensor(case["output"]))


@pytest.mark.parametrize("case", load_json("saved_scalers.json"))
def test_saved_scaler_gives_the_stored_output(case, tmp_path):
    path, logits = tmp_path / "scaler.json", torch.tensor(case["logits"])
    path.write_text(json.dumps(case["file"]))
    scaler = tempscale_torch.load_scaler(path)
    torch.testing.assert_close(scaler(logits), torch.tensor(case["output"]))
    assert {key: value.tolist() for key, value in scaler.state_dict().items()} == case["state"]
    scaler.save(path)
    assert extract_schema(json.loads(path.read_text())) >= extract_schema(case["file"])
    documented_output = oracles.apply_saved_scaler(case["file"], np.array(case["logits"]))
    np.testing.assert_allclose(documented_output, case["output"], rtol=1e-4, atol=1e-5)


def test_sampler_settings_round_trip():
    settings = {
        "temperature": 0.8,
        "top_k": None,
        "top_p": 0.9,
        "min_p": 0.0,
        "order": "temperature_last",
    }
    assert tempscale_torch.TokenSampler(**settings).to_dict() == settings


@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
def test_pickled_objects_of_0_1_0_remain_usable():
    pickled = load_pickle("pickles-0.1.0.gz")
    batch = logits, _ = pickled["logits"], pickled["target"]
    for name in ("temperature", "affine"):
        scaler = pickled[name]
        torch.testing.assert_close(scaler(logits), pickled["outputs"][name])
        assert scaler.result.n_samples == 200 and "converged" in str(scaler.result)
        assert scaler.evaluate([batch])[1].nll == pytest.approx(scaler.result.nll_after)
        tolerance = 0.02 if name == "affine" else 1e-6  # The affine fit changed after 0.1.0.
        assert scaler.temperature == pytest.approx(scaler.fit([batch]).temperature, rel=tolerance)
    assert torch.equal(pickled["sampler"](logits, seed=1), pickled["outputs"]["sampler"])
    assert "ece" in str(pickled["report"]) and "recommended" in str(pickled["comparison"])


@pytest.mark.filterwarnings("ignore:.*label frequencies")
def test_pickled_metrics_of_0_1_0_accept_more_batches():
    pickled = load_pickle("pickles-0.1.0.gz")
    batch = pickled["logits"], pickled["target"]
    expected_temperature = oracles.fit_temperature(*batch)
    for _ in range(2):
        pickled["optimal"].update(*batch)
        pickled["metrics"].update(*batch)
        assert pickled["optimal"].compute().item() == pytest.approx(expected_temperature, 1e-4)
        assert pickled["metrics"].compute()["ece"].item() == pytest.approx(pickled["report"].ece)
    assert pickled["optimal"].result().n_samples == 600


@pytest.mark.parametrize(
    ("name", "metric_class"), [("optimal", OptimalTemperature), ("metrics", CalibrationMetrics)]
)
def test_metric_state_dict_of_0_1_0_gives_the_stored_value(name, metric_class):
    pickled = load_pickle("metric-states-0.1.0.gz")
    module = torch.nn.ModuleDict({"metric": metric_class()})
    module.load_state_dict({"metric.sums": pickled[name]["state_dict"]["sums"]})
    torch.testing.assert_close(module["metric"].compute(), pickled[name]["value"])
    module["metric"].update(pickled["logits"], pickled["target"])
    torch.testing.assert_close(
        module["metric"].compute(), pickled[name]["value"], rtol=1e-4, atol=0
    )


def test_pickled_modules_and_results_of_0_2_0_are_unchanged():
    pickled = load_pickle("pickles-0.2.0.gz")
    logits, target, expected = pickled["logits"], pickled["target"], pickled["outputs"]
    scalers = {name: pickled[name] for name in ("temperature", "adaptive", "affine")}
    for name, scaler in (scalers | {"comparison": pickled["comparison"].scaler()}).items():
        torch.testing.assert_close(scaler(logits), expected[name])
        assert scaler.result.n_samples == 200 and "converged" in str(scaler.result)
    padded_batch = logits, target.index_fill(0, torch.tensor(0), 255)
    assert pickled["temperature"].evaluate([padded_batch])[1].n_samples == 199
    assert torch.equal(pickled["sampler"](logits, seed=1), expected["sampler"])
    assert pickled["report"].ece == pytest.approx(tempscale_torch.evaluate(logits, target).ece)
    assert pickled["result"].temperature == pytest.approx(pickled["temperature"].temperature)
    assert f"{pickled['threshold'].to_dict()['threshold']:.8g}" in str(pickled["threshold"])


@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
@pytest.mark.parametrize(
    "name", ["optimal", "optimal_masked", "optimal_separable", "optimal_multilabel", "metrics"]
)
def test_pickled_metric_and_state_dict_of_0_2_0_give_the_stored_value(name):
    """The case "metrics" was pickled with a pending batch."""
    case = load_pickle("pickles-0.2.0.gz")["metric_cases"][name]
    unpickled = case["metric"]
    restored = type(unpickled)(**case["options"])
    restored.persistent(True)
    restored.load_state_dict(case["state_dict"])
    unpickled._computed = None  # The pickle may contain the cached value.
    for metric in (unpickled, restored, pickle.loads(pickle.dumps(unpickled))):
        torch.testing.assert_close(metric.compute(), case["value"], rtol=1e-6, atol=0)
        assert metric.state_dict().keys() == restored.state_dict().keys()


def test_fit_command_keeps_every_json_key(tmp_path, capsys):
    np.savez(tmp_path / "val.npz", logits=[[4.0, 0]] * 8, labels=[0, 0, 0, 1] * 2)
    main(["fit", str(tmp_path / "val.npz"), "--json", "--bins", "2", "--cross-validate"])
    actual, expected = json.loads(capsys.readouterr().out), load_json("fit.json")
    assert extract_schema(actual) >= extract_schema(expected)
    assert actual["format"] == expected["format"]
    assert actual["temperature"] == pytest.approx(expected["temperature"])
