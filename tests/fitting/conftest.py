import pytest

from tempscale_torch import TemperatureScaler, fit_temperature
from tempscale_torch.fitting.temperature import fit
from tempscale_torch.metrics import OptimalTemperature


@pytest.fixture(params=["memory", "stream", "metric"])
def run_fit(request, monkeypatch):
    """Return `fit_temperature`, or its equivalent on three batches, the last of one example."""
    if request.param == "memory":
        return fit_temperature
    monkeypatch.setattr(fit, "_MAX_CACHED_BYTES", 0)

    def fit_batches(logits, target, sample_weight=None, **options):
        columns = [logits, target] + [sample_weight] * (sample_weight is not None)
        chunks = (column.tensor_split([len(column) // 3, -1]) for column in columns)
        batches = list(zip(*chunks, strict=True))
        if request.param == "stream":
            return TemperatureScaler(**options).fit(batches, step=lambda _, batch: batch).result
        metric = OptimalTemperature(**options)
        for batch in batches:
            metric.update(*batch)
        return metric.result()

    return fit_batches
