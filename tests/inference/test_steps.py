"""`step=`, the default step, and the state that a scaler keeps from its fit."""

import copy
import pickle
from functools import partial

import pytest
import torch
from support import oracles
from support.samples import approx_relative, generate_multiclass_data
from torch import nn
from torch.nn import functional as F

from tempscale_torch import AffineScaler, TemperatureScaler, evaluate
from tempscale_torch.fitting.temperature import fit

LOGITS, TARGET = generate_multiclass_data(1200, 4)
OPTIMUM = oracles.fit_temperature(LOGITS, TARGET)
parametrize_scalers = pytest.mark.parametrize(
    "build_scaler", [TemperatureScaler, partial(AffineScaler, num_classes=4)]
)


@pytest.mark.parametrize("max_cached_bytes", [1 << 30, 5000, 0])
@pytest.mark.parametrize("batch_size", [7, 400])
def test_step_weights_apply_on_every_code_path(max_cached_bytes, batch_size, device, monkeypatch):
    monkeypatch.setattr(fit, "_MAX_CACHED_BYTES", max_cached_bytes)
    weight = torch.rand(1200) * (TARGET + 1) * (torch.arange(1200) % 9 > 0)
    weight_buffer = torch.empty(batch_size)

    def run_step(model, batch):
        return model(batch[0]), batch[1], weight_buffer[: len(batch[2])].copy_(batch[2])

    columns = (column.split(batch_size) for column in (LOGITS.to(device), TARGET, weight))
    batches = list(zip(*columns, strict=True))
    scaler = TemperatureScaler().fit(batches, step=run_step)
    expected_temperature = oracles.fit_temperature(LOGITS, TARGET, weight)
    assert scaler.temperature == approx_relative(expected_temperature, 3e-5)
    expected_metrics = evaluate(LOGITS, TARGET, sample_weight=weight).get_metrics()
    assert scaler.evaluate(batches, step=run_step)[0].get_metrics() == approx_relative(
        expected_metrics
    )
    actual = AffineScaler(num_classes=4).fit(batches, step=run_step)
    expected = AffineScaler(num_classes=4).fit_logits(LOGITS, TARGET, sample_weight=weight)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def test_step_may_upsample_the_logits():
    def upsample_logits(model, batch):
        return F.interpolate(model(batch[0]), scale_factor=4), batch[1]

    labels = F.interpolate(TARGET.view(3, 1, 20, 20).float(), scale_factor=4)[:, 0]
    batches = [(LOGITS.view(3, 20, 20, 4).movedim(-1, 1), labels)]
    scaler = TemperatureScaler(class_dim=1)
    with pytest.raises(ValueError, match="target must have shape.*step="):
        scaler.fit(batches)
    assert scaler.fit(batches, step=upsample_logits).temperature == approx_relative(OPTIMUM)


def test_step_may_stack_two_heads():
    def stack_heads(model, batch):
        return torch.stack(model(batch["x"]), 1), torch.stack([batch["start"], batch["end"]], 1)

    batch = {"x": LOGITS.chunk(2), "start": TARGET[:600], "end": TARGET[600:]}
    result = TemperatureScaler().fit([batch], step=stack_heads).result
    assert (result.temperature, result.n_examples) == (approx_relative(OPTIMUM), 600)


@pytest.mark.parametrize("step_output", [LOGITS, (LOGITS,), (LOGITS, TARGET, TARGET, TARGET), None])
def test_invalid_step_output_is_rejected(step_output):
    with pytest.raises(ValueError, match=r"step must return \(logits, target\)"):
        TemperatureScaler().fit([0], step=lambda *_: step_output)


@pytest.mark.parametrize("pack_heads", [tuple, list, lambda heads: (torch.tensor(1.0), *heads)])
def test_output_with_several_arrays_needs_logits_key(pack_heads):
    class TwoHeadModel(nn.Module):
        def forward(self, inputs):
            return pack_heads([inputs.flip(1), inputs])

    index, batches = len(pack_heads([LOGITS, LOGITS])) - 1, [(LOGITS, TARGET)]
    scaler = TemperatureScaler(TwoHeadModel())
    for method, argument in [(scaler.fit, batches), (scaler.evaluate, batches), (scaler, LOGITS)]:
        with pytest.raises(ValueError, match=f"could be the logits.*logits_key={index}"):
            method(argument)
    scaler = TemperatureScaler(TwoHeadModel(), logits_key=index).fit(batches)
    assert scaler.temperature == approx_relative(OPTIMUM)
    assert torch.equal(scaler(LOGITS)[index - 1], LOGITS.flip(1))


def test_encoder_decoder_receives_labels_and_uses_only_the_decoder_mask():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=9, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    scaler, labels = TemperatureScaler(model), torch.randint(2, 9, (8, 6))
    mask = (torch.arange(6) < torch.randint(1, 7, (8, 1))).long()
    for inputs in (
        {"input_ids": labels[:, 1:]},
        {"input_ids": labels.flip(1), "attention_mask": mask},
    ):
        batch = inputs | {"labels": labels}
        report, _ = scaler.evaluate([batch])
        assert (report.n_samples, report.nll) == (48, approx_relative(model(**batch).loss.item()))
    batch["decoder_attention_mask"] = mask.flip(0)
    assert scaler.evaluate([batch])[0].n_samples == mask.sum()


@parametrize_scalers
@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")  # Class 0 has no target.
def test_evaluate_defaults_to_the_ignore_index_of_the_fit(build_scaler):
    batches = [(LOGITS, TARGET)]
    for scaler in (
        build_scaler().fit(batches, ignore_index=0),
        build_scaler().fit_logits(LOGITS, TARGET, ignore_index=0),
    ):
        scaler = pickle.loads(pickle.dumps(scaler))
        assert scaler.evaluate(batches)[1].n_samples == scaler.result.n_samples == sum(TARGET > 0)
        assert scaler.evaluate(batches, ignore_index=None)[1].n_samples == 1200
        assert scaler.fit(batches).evaluate(batches)[1].n_samples == 1200


@parametrize_scalers
def test_result_is_none_after_a_parameter_update(build_scaler):
    fitted = build_scaler().fit_logits(LOGITS, TARGET)
    assert copy.deepcopy(fitted).double().half().result == fitted.result is not None
    for name, _ in fitted.named_parameters():
        scaler = copy.deepcopy(fitted)
        F.cross_entropy(scaler(LOGITS[:9]), TARGET[:9]).backward()
        torch.optim.SGD([getattr(scaler, name)], 0.01).step()
        assert scaler.result is None


@parametrize_scalers
@pytest.mark.parametrize("is_training", [False, True])
def test_scaler_adopts_and_preserves_the_training_flag(build_scaler, is_training):
    scaler = build_scaler(nn.Dropout().train(is_training)).fit([(LOGITS, TARGET)])
    assert scaler.training == scaler.model.training == is_training
