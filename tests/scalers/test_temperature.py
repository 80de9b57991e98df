import copy
import io
import math
import pickle
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import oracles
from support.samples import (
    approx_relative,
    build_rows_with_optimum,
    build_tiny_gpt,
    generate_multiclass_data,
)
from torch import nn

from tempscale_torch import AffineScaler, TemperatureScaler, evaluate, fit_temperature

parametrize_scaler = pytest.mark.parametrize(
    "create_scaler", [TemperatureScaler, partial(AffineScaler, num_classes=2)]
)


@parametrize_scaler
def test_fit_does_not_modify_the_model(create_scaler, device):
    model = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(2, eps=1e-12), nn.Dropout(0.5)).to(device)
    model[2].eval()
    model[1].bias.requires_grad_(False)
    model[1].weight.grad = torch.ones(2, device=device)
    state = copy.deepcopy(model.state_dict())
    scaler = create_scaler(model)
    parameter = scaler.log_temperature
    for _ in range(2):
        assert scaler.fit(
            [build_rows_with_optimum(3)]
        ) is scaler and scaler.temperature == approx_relative(3)
    assert [module.training for module in model.modules()] == [True, True, True, False]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[1].weight.grad.tolist() == [1, 1] and not model[1].bias.requires_grad
    assert scaler.log_temperature is parameter and parameter.grad is None
    assert parameter.shape == (1,) and parameter.device.type == device


@parametrize_scaler
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_fit_succeeds_in_every_grad_mode(create_scaler, mode):
    normal_scaler = create_scaler()
    with mode():
        mode_scaler = create_scaler()
        assert normal_scaler.fit([build_rows_with_optimum(3)]).temperature == approx_relative(3)
    assert mode_scaler.fit_logits(*build_rows_with_optimum(3)).temperature == approx_relative(3)
    normal_scaler(build_rows_with_optimum(3)[0]).sum().backward()
    assert normal_scaler.log_temperature.grad.isfinite()


@parametrize_scaler
def test_failed_fit_leaves_the_scaler_unchanged(create_scaler):
    def iterate_until_interrupt():
        yield build_rows_with_optimum(5)
        raise KeyboardInterrupt

    scaler = create_scaler(nn.Dropout()).fit([build_rows_with_optimum(3)])
    result, state = scaler.result, copy.deepcopy(scaler.state_dict())
    logits, target = build_rows_with_optimum(5)
    for error, batches in [
        (KeyboardInterrupt, iterate_until_interrupt()),
        (ValueError, [(logits, 1 - target)]),
        (ValueError, [build_rows_with_optimum(5), (logits * math.nan, target)]),
        (ValueError, []),
        (UserWarning, [(logits, 0 * target)]),  # The tests turn a CalibrationWarning into an error.
    ]:
        with pytest.raises(error):
            scaler.fit(batches)
        assert scaler.result is result and scaler.model.training
        torch.testing.assert_close(scaler.state_dict(), state, rtol=0, atol=0)


@parametrize_scaler
def test_temperature_is_preserved_by_copies_and_casts(create_scaler):
    scaler = create_scaler(nn.Linear(2, 2)).fit_logits(*build_rows_with_optimum(3))
    restored = create_scaler(nn.Linear(2, 2)).fit_logits(*build_rows_with_optimum(7))
    buffer = io.BytesIO()
    torch.save(scaler.state_dict(), buffer)
    restored.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    assert restored.result is None
    copies = [restored, copy.deepcopy(scaler).half(), pickle.loads(pickle.dumps(scaler))]
    nn.Sequential(scaler).to(torch.bfloat16)
    assert [clone.temperature for clone in [scaler, *copies]] == approx_relative([3] * 4, 1e-6)
    assert scaler.model.weight.dtype == torch.bfloat16
    assert scaler(torch.ones(1, 2).bfloat16()).dtype == torch.float32
    assert scaler.double().log_temperature.dtype == torch.float64
    assert scaler.to("meta").log_temperature.is_meta


def test_constructor_registers_one_parameter_and_validates_arguments():
    scaler = TemperatureScaler(nn.Linear(2, 2), temperature=2)
    assert set(scaler.state_dict()) == {"log_temperature", "model.weight", "model.bias"}
    assert "temperature=2," in repr(scaler) and not hasattr(scaler, "weight")
    with pytest.raises(ValueError, match="temperature"):
        TemperatureScaler(temperature=0)
    with pytest.raises(TypeError, match="nn.Module"):
        TemperatureScaler(torch.relu)


@pytest.mark.parametrize("structure", [None, "vector", "matrix"])
def test_gradients_are_finite_with_masked_classes(structure):
    scaler = AffineScaler(num_classes=3, structure=structure) if structure else TemperatureScaler()
    for _ in range(2):
        logits = torch.tensor([[2.0, 1, -math.inf], [1, 2, -3e38]], requires_grad=True)
        nn.functional.cross_entropy(scaler(logits), torch.tensor([0, 1])).backward()
        assert all(tensor.grad.isfinite().all() for tensor in [logits, *scaler.parameters()])
        assert scaler.log_temperature.grad != 0
        scaler.fit_logits(*generate_multiclass_data(300, 3, temperature=0.5))


Pair = namedtuple("Pair", "hidden logits")


@dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor | None


@pytest.mark.parametrize(
    ("wrap_logits", "key", "wrap_expected"),
    [
        (lambda logits: (logits, "more"), "logits", None),
        (lambda logits: ["more", logits], 1, None),
        (lambda logits: (torch.tensor(1.0), logits), "logits", lambda logits: (logits,)),
        (lambda logits: OrderedDict(out=logits, aux=1), "out", None),
        (lambda logits: {"logits": logits, "loss": 1}, "logits", lambda logits: {"logits": logits}),
        (lambda logits: (logits, torch.tensor(1.0)), "logits", lambda logits: (logits, None)),
        (lambda logits: SimpleNamespace(logits=logits), "logits", None),
        (lambda logits: defaultdict(list, logits=logits), "logits", None),
        (lambda logits: Pair(1, logits), "logits", None),
        (lambda logits: Output(logits, 1), "logits", lambda logits: Output(logits, None)),
    ],
)
def test_forward_preserves_the_output_type(wrap_logits, key, wrap_expected):
    class Model(nn.Module):
        def forward(self, inputs, factor=1):
            return wrap_logits(inputs * factor)

    scaler = TemperatureScaler(Model(), logits_key=key).fit([build_rows_with_optimum(2)])
    assert scaler.temperature == approx_relative(2)
    with torch.no_grad():
        scaled = torch.tensor([12.0]) / scaler.log_temperature.exp()
        assert repr(scaler(torch.tensor([4.0]), factor=3)) == repr(
            (wrap_expected or wrap_logits)(scaled)
        )


def test_unmatched_string_logits_key_raises():
    logits = torch.ones(2)
    for output, key in [
        ((logits, logits), "main"),
        (namedtuple("Out", "aux out")(logits, logits), "logits"),
    ]:
        with pytest.raises(ValueError, match="found no logits"):
            TemperatureScaler(logits_key=key)(output)


def test_hugging_face_output_has_scaled_logits_and_no_loss():
    model, input_ids = build_tiny_gpt()
    raw, output = (
        model(input_ids, labels=input_ids),
        TemperatureScaler(model, temperature=2)(input_ids, labels=input_ids),
    )
    assert type(output) is type(raw) and output.loss is None and output[0] is output.logits
    torch.testing.assert_close(output.logits, raw.logits / 2)
    with pytest.raises(ValueError, match=r"logits_key='scores'.*'logits': float32\[16, 24, 200\]"):
        TemperatureScaler(model, logits_key="scores")(input_ids)


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_results_are_independent_of_batch_size(batch_size, device):
    logits, target = generate_multiclass_data(1000, 300)
    batches = list(zip(logits.to(device).split(batch_size), target.split(batch_size), strict=True))
    scaler = TemperatureScaler().fit(iter(batches))
    assert scaler.temperature == approx_relative(oracles.fit_temperature(logits, target))
    assert scaler.result.interval == approx_relative(fit_temperature(logits, target).interval)
    extra = ["adaptive_ece", "classwise_ece", "smooth_ece"]
    reports = scaler.evaluate(iter(batches), extra=extra)
    for report, temperature in zip(reports, (1, scaler.temperature), strict=True):
        assert report.get_metrics() == approx_relative(
            evaluate(logits, target, temperature=temperature, extra=extra).get_metrics()
        )


def test_progress_bar_is_shown_only_on_request(capsys):
    TemperatureScaler().fit([build_rows_with_optimum(3)])
    assert capsys.readouterr() == ("", "")
    TemperatureScaler().fit([build_rows_with_optimum(3)], progress=True)
    assert "batch" in capsys.readouterr().err
