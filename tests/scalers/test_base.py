import pytest
import torch
from support import oracles
from support.samples import approx_relative, generate_multiclass_data

from tempscale_torch import TemperatureScaler


def test_evaluate_logits_matches_the_oracle_before_and_after(fitted_scaler):
    logits, target = generate_multiclass_data(500, 5, seed=1)
    weight = torch.rand(500)
    reports = fitted_scaler.evaluate_logits(logits, target, sample_weight=weight, n_bins=7)
    fitted_scaler.model = None
    for report, scores in zip(reports, (logits, fitted_scaler(logits).detach()), strict=True):
        losses = torch.as_tensor(oracles.compute_losses(scores, target))
        assert report.nll == approx_relative((losses @ weight.double() / weight.sum()).item())
        assert len(report.bins) == 7


def test_evaluate_logits_defaults_to_the_ignore_index_of_the_fit():
    logits, target = generate_multiclass_data(500, 5)
    target[:100] = 255
    scaler = TemperatureScaler().fit_logits(logits, target, ignore_index=255)
    assert scaler.evaluate_logits(logits, target)[1].n_samples == 400
    with pytest.raises(ValueError, match="255"):
        scaler.evaluate_logits(logits, target, ignore_index=None)


def test_printed_result_shows_a_temperature_only_for_temperature_scaling(fitted_scaler):
    text, method = str(fitted_scaler.result), fitted_scaler.method
    assert text.startswith("T = " if method == "temperature" else f"{method} scaling")
    assert ("interval" in text) == (method == "temperature")
