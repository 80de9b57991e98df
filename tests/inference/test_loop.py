"""Running a model over several batches."""

from dataclasses import dataclass

import pytest
import torch
from support import oracles
from support.samples import approx_relative, generate_multiclass_data
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tempscale_torch import TemperatureScaler


def test_one_batch_within_the_unit_interval_is_accepted_as_logits():
    batches = [
        (torch.tensor([0.5]), torch.tensor([1])),
        (torch.tensor([2.0, 3]), torch.tensor([0, 1])),
    ]
    expected = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax([0.5, 2, 3], [1, 0, 1]))
    assert TemperatureScaler(task="binary").fit(batches).temperature == approx_relative(expected)


@pytest.mark.parametrize("batch_size", [10, 400])
def test_model_runs_once_and_may_reuse_its_output_buffer(batch_size):
    class BufferedModel(nn.Module):
        row_count, buffer = 0, torch.empty(batch_size, 500)

        def forward(self, inputs):
            self.row_count += len(inputs)
            return self.buffer.copy_(inputs)

    logits, target = generate_multiclass_data(1200, 500)
    loader = DataLoader(TensorDataset(logits, target), batch_size, shuffle=True)
    scaler = TemperatureScaler(BufferedModel()).fit(loader)
    assert scaler.temperature == approx_relative(oracles.fit_temperature(logits, target))
    assert scaler.evaluate(loader)[1].nll == approx_relative(scaler.result.nll_after)
    assert scaler.model.row_count == 2400


def test_step_receives_the_model_in_eval_mode_and_the_batch_on_its_device(device):
    @dataclass
    class Batch:
        image: torch.Tensor
        metadata: dict

    logits, target = generate_multiclass_data(1200, 4)
    wrapped_model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4, eps=1e-12)).to(device)

    def run_step(model, batch):
        assert model is wrapped_model and not model.training and not torch.is_grad_enabled()
        assert batch.image.device.type == batch.metadata["label"][0].device.type == device
        return {"logits": model(batch.image)}, batch.metadata["label"][0]

    batch = Batch(logits, {"label": [target.numpy()], "name": "a"})
    scaler = TemperatureScaler(wrapped_model, temperature=5).fit([batch], step=run_step)
    assert scaler.temperature == approx_relative(oracles.fit_temperature(logits, target))
    assert batch.image is logits and wrapped_model.training


def test_segmentation_batches_of_different_sizes_exclude_the_void_label(device):
    model = nn.Conv2d(3, 19, 1)
    images = [5 * torch.randn(2, 3, height, 40) for height in (30, 50, 50)]
    with torch.no_grad():
        outputs = [model(image).movedim(1, -1) for image in images]
    masks = [
        torch.distributions.Categorical(logits=output / 2).sample().byte() for output in outputs
    ]
    for mask in masks:
        mask[:, :5] = 255
    logits = torch.cat([output.flatten(0, 2) for output in outputs])
    target = torch.cat([mask.flatten() for mask in masks])
    scaler = TemperatureScaler(model.double().to(device), class_dim=1)
    scaler.fit(zip(map(torch.Tensor.double, images), masks, strict=True), ignore_index=255)
    expected = oracles.fit_temperature(logits[target != 255], target[target != 255])
    assert scaler.temperature == approx_relative(expected)
