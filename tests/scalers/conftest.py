import math

import pytest
import torch
from support.samples import generate_multiclass_data
from torch import nn

from tempscale_torch.fitting.methods import METHODS
from tempscale_torch.scalers.factory import create_scaler


@pytest.fixture(params=METHODS)
def fitted_scaler(request):
    """A fitted scaler of each method around a `Linear(4, 5)` whose first class is masked."""
    logits, target = generate_multiclass_data(2000, 5)
    scaler = create_scaler(request.param, 5).fit_logits(logits + torch.arange(5), target)
    scaler.model = nn.Linear(4, 5)
    scaler.model.bias.data[0] = -math.inf
    return scaler.eval()
