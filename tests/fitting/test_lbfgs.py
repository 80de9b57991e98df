"""The LBFGS wrapper returns a minimum or raises."""

import math

import pytest
import torch
from support.samples import generate_multiclass_data

from tempscale_torch import AdaptiveScaler, AffineScaler, fit_temperature
from tempscale_torch.fitting import lbfgs
from tempscale_torch.metrics import OptimalTemperature

START = torch.zeros(2, dtype=torch.float64)
TOLERANCES = {"gradient_tolerance": 1e-9, "loss_tolerance": 1e-20}


def test_minimize_finds_the_minimum_of_a_quadratic():
    expected, curvature = START.new_tensor([3, -2]), START.new_tensor([1, 50])

    def compute_quadratic(point):
        gradient = curvature * (point - expected)
        return (gradient @ (point - expected)).item() / 2, gradient

    torch.testing.assert_close(lbfgs.minimize(compute_quadratic, START, **TOLERANCES), expected)


@pytest.mark.parametrize("slope", [1.0, math.nan])
def test_minimize_raises_without_a_minimum(slope):
    def compute_linear(point):
        return slope * point.sum().item(), torch.full_like(point, slope)

    with pytest.raises(ValueError, match="LBFGS did not converge"):
        lbfgs.minimize(compute_linear, START, **TOLERANCES)


@pytest.mark.parametrize(
    "fit_logits",
    [
        fit_temperature,
        lambda *data: OptimalTemperature()(*data),
        lambda *data: AdaptiveScaler().fit_logits(*data),
        lambda *data: AffineScaler(num_classes=4).fit_logits(*data),
    ],
)
def test_every_fit_raises_at_the_evaluation_limit(fit_logits, monkeypatch):
    monkeypatch.setattr(lbfgs, "_MAX_EVALUATION_COUNT", 2)
    with pytest.raises(ValueError, match=r"LBFGS did not converge.*the limit is 2\)"):
        fit_logits(*generate_multiclass_data(500, 4))
