import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
from support.samples import generate_multiclass_data, generate_multilabel_data
from torch import nn

from tempscale_torch import AdaptiveScaler, AffineScaler, TemperatureScaler, load_scaler
from tempscale_torch.scalers.factory import create_scaler
from tempscale_torch.scalers.serialization import InputSchema


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scaler.json"


def test_loaded_scaler_equals_the_saved_one(fitted_scaler, path):
    inputs = torch.randn(3, 4)
    fitted_scaler.save(path)
    content = json.loads(path.read_text(), parse_constant=pytest.fail)
    loaded = load_scaler(path, fitted_scaler.model)
    assert type(loaded) is type(fitted_scaler)
    assert content["temperature"] == fitted_scaler.temperature
    assert torch.equal(loaded(inputs), fitted_scaler(inputs))
    assert loaded.result == fitted_scaler.result is not None
    assert list(path.parent.iterdir()) == [path]


def test_input_schema_round_trips(fitted_scaler, path):
    assert fitted_scaler.input_schema == InputSchema(class_count=5)
    fitted_scaler.input_schema = InputSchema(5, tuple("abcde"), "probabilities")
    fitted_scaler.save(path)
    assert load_scaler(path).input_schema == (5, tuple("abcde"), "probabilities")


def test_file_without_the_keys_added_after_0_2_0_loads(fitted_scaler, path):
    fitted_scaler.save(path)
    content = json.loads(path.read_text())
    del content["class_count"], content["input_kind"], content["folded_temperature"]
    del content["result"]["method"]
    path.write_text(json.dumps(content | {"classes": list("abcde")}))
    loaded = load_scaler(path)
    assert loaded.input_schema == (5, tuple("abcde"), None)
    assert loaded.result.method == fitted_scaler.method


@pytest.mark.parametrize(("class_counts", "expected"), [((3, 3), 3), ((3, 4), None)])
def test_class_count_is_recorded_unless_it_varies(class_counts, expected):
    batches = [generate_multiclass_data(200, count) for count in class_counts]
    assert TemperatureScaler().fit(batches).input_schema.class_count == expected


def test_data_options_round_trip(path):
    logits = 2 * torch.randn(2, 3, 200)
    target = torch.bernoulli(logits.sigmoid()).index_fill(2, torch.tensor(0), 9)
    scaler = AffineScaler(num_classes=3, task="multilabel", class_dim=np.int64(1), logits_key="out")
    scaler.fit_logits(logits, target, ignore_index=np.int64(9)).save(path)
    loaded = load_scaler(path)
    assert torch.equal(loaded({"out": logits})["out"], scaler({"out": logits})["out"])
    assert loaded.result.interval == (0, math.inf)
    assert loaded.evaluate([(logits, target)])[1].n_samples == 2 * 3 * 199


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2.*upgrade"),
        ({"format": "1"}, "damaged"),
        ({"method": "isotonic"}, "method must be one of"),
        ({"temperature": -1}, "temperature must be positive"),
        ({"temperature": "2"}, "temperature cannot be"),
        ({"task": None}, "task must be one of"),
        ({"class_count": "5"}, "class_count cannot be"),
        ({"input_kind": "scores"}, "input_kind cannot be"),
        ({"folded_temperature": None}, "folded_temperature cannot be"),
        ({"options": {"num_classes": 10**12, "structure": "vector"}}, "num_classes"),
        ({"options": {"model": 1}}, "damaged"),
        ({"parameters": {"bias": [0] * 5}}, "'weight' is missing"),
        ({"result": {"interval": [1, 2]}}, "'temperature' is missing"),
        ({"parameters": dict.fromkeys(["bias", "weight", "shift", "log_floor"], [0] * 5)}, "shape"),
        ("{", "damaged"),
        ("[" * 100000, "damaged"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_damaged_file_raises(change, message, path):
    AffineScaler(num_classes=5).save(path)
    content = json.loads(path.read_text())
    path.write_text(change if isinstance(change, str) else json.dumps(content | change))
    with pytest.raises(ValueError, match=message):
        load_scaler(path)


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"method": "temperature"},
        {"last_knot": 0},
        {"spread": [1, 0, 1]},
        {"log_slopes": [1000] * 5},
    ],
    ids=str,
)
def test_parameter_outside_its_domain_raises(change, path):
    AdaptiveScaler().save(path)
    content = json.loads(path.read_text())
    (content if change.keys() <= content.keys() else content["parameters"]).update(change)
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="damaged"):
        load_scaler(path)


def test_failed_save_preserves_the_existing_file(path):
    scaler = TemperatureScaler(temperature=2)
    scaler.save(path)
    disk_full = OSError(28, "No space left")
    with mock.patch("os.fsync", side_effect=disk_full), pytest.raises(OSError, match=path.name):
        TemperatureScaler().save(path)
    scaler.log_temperature.data.fill_(math.nan)
    with pytest.raises(ValueError, match="not finite"):
        scaler.save(path)
    assert load_scaler(path).temperature == pytest.approx(2)
    assert list(path.parent.iterdir()) == [path]


def test_state_dict_round_trips_through_safetensors(fitted_scaler):
    safetensors = pytest.importorskip("safetensors.torch")
    restored, inputs = create_scaler(fitted_scaler.method, 5), torch.randn(3, 4)
    restored.model = nn.Linear(4, 5)
    restored.load_state_dict(safetensors.load(safetensors.save(fitted_scaler.state_dict())))
    assert torch.equal(restored(inputs), fitted_scaler(inputs))


@pytest.mark.parametrize(
    ("method", "source_task", "destination_task"),
    [
        ("adaptive", "multiclass", "multilabel"),
        ("adaptive", "multilabel", "multiclass"),
        ("vector", "multilabel", "multiclass"),
    ],
)
def test_state_dict_of_another_task_raises(method, source_task, destination_task):
    generate = generate_multiclass_data if source_task == "multiclass" else generate_multilabel_data
    state_dict = (
        create_scaler(method, 3, task=source_task).fit_logits(*generate(300, 3)).state_dict()
    )
    create_scaler(method, 3, task=source_task).load_state_dict(state_dict)
    with pytest.raises(ValueError, match=f"was fitted with task='{source_task}'"):
        create_scaler(method, 3, task=destination_task).load_state_dict(state_dict)
