"""The fit on rows that are read once and summed in a `LossGrid`."""

import math
import weakref

import numpy as np
import pytest
import torch
from support import oracles
from support.samples import (
    approx_relative,
    build_rows_with_optimum,
    generate_multiclass_data,
    generate_multilabel_data,
)

from tempscale_torch import CalibrationWarning, TemperatureScaler, fit_temperature
from tempscale_torch.data.rows import build_rows
from tempscale_torch.fitting.temperature import fit
from tempscale_torch.fitting.temperature.loss_grid import GRID, LossGrid


@pytest.fixture(autouse=True)
def gridded_block_sizes(monkeypatch):
    """Disable the cache, and return the sizes of the blocks that reach a `LossGrid`.

    Every test must add at least one.
    """
    block_sizes, add_blocks = [], LossGrid.add_blocks

    def record_block_sizes(loss_grid, blocks):
        blocks = list(blocks)
        block_sizes.extend(map(len, blocks))
        add_blocks(loss_grid, blocks)

    monkeypatch.setattr(fit, "_MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(LossGrid, "add_blocks", record_block_sizes)
    yield block_sizes
    assert block_sizes


def fit_streamed(logits, target, batch_count=4, **options):
    batches = zip(logits.chunk(batch_count), target.chunk(batch_count), strict=True)
    return TemperatureScaler(**options).fit(batches).result


@pytest.mark.parametrize("scale", [1e-4, 1, 5e3])
@pytest.mark.parametrize("shape", [(40, 2), (200000, 2), (20000, 19), (800, 1000), (300, 5000)])
def test_streamed_result_matches_the_in_memory_result(shape, scale, device):
    logits, target = generate_multiclass_data(*shape)
    logits = logits * scale
    logits[:, 0] = logits[:, 0].where((target == 0) | (torch.rand(shape[0]) < 0.8), -math.inf)
    actual, expected = fit_streamed(logits.to(device), target), fit_temperature(logits, target)
    assert actual.temperature == approx_relative(oracles.fit_temperature(logits, target), 3e-5)
    assert actual.interval == approx_relative(expected.interval, 1e-3)
    assert actual.nll_before == approx_relative(expected.nll_before, 1e-4)
    assert actual.nll_after == approx_relative(expected.nll_after, 1e-4)
    assert (actual.n_samples, actual.status) == (shape[0], "converged")


@pytest.mark.parametrize("class_count", [10, 5000])
def test_result_is_independent_of_the_order_of_drifting_batches(class_count):
    batches = [
        generate_multiclass_data(300000 // class_count, class_count, temperature, seed)
        for seed, temperature in enumerate([0.01, 1, 30, 300])
    ]
    expected = oracles.fit_temperature(*map(torch.cat, zip(*batches, strict=True)))
    actual = TemperatureScaler().fit(batches).temperature
    assert actual == approx_relative(expected, 1e-4)
    assert TemperatureScaler().fit(batches[::-1]).temperature == approx_relative(actual, 1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(60000, 2), (8000, 19), (40, 50000), (8, 300000)])
@pytest.mark.parametrize("gap", [1e-3, 3.3, 13.37])
def test_identical_rows_give_the_analytic_optimum(shape, gap, dtype):
    """Their loss has the highest curvature, which is the worst case of the interpolation."""
    row_count, class_count = shape
    logits = torch.zeros(shape, dtype=dtype)
    logits[:, 0] = gap
    expected = logits[0, 0].item() / math.log((row_count - 1) * (class_count - 1))
    result = fit_streamed(logits, torch.arange(row_count) == 0, 2)
    assert result.temperature == approx_relative(expected, 1e-4)


@pytest.mark.parametrize("factor", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("seed", range(4))
def test_one_row_of_a_much_larger_scale_keeps_the_accuracy(factor, seed):
    logits, target = generate_multiclass_data(500, 300, seed=seed)
    logits[0] *= factor
    target[0] = logits[0].topk(2).indices[seed % 2 * (factor < 1e3)]
    expected = approx_relative(oracles.fit_temperature(logits, target), 1e-4)
    assert fit_streamed(logits, target, 1).temperature == expected
    separate_batches = [(logits[:1], target[:1]), (logits[1:], target[1:])]
    assert TemperatureScaler().fit(separate_batches).temperature == expected


@pytest.mark.parametrize("scales", [(1, 1), (0.01, 30), (30, 0.01)])
def test_cached_and_gridded_rows_are_fitted_together(
    scales, device, gridded_block_sizes, monkeypatch
):
    monkeypatch.setattr(fit, "_MAX_CACHED_BYTES", 1 << 20)
    logits, target = generate_multiclass_data(60000, 10)
    logits = logits * torch.tensor(scales).repeat_interleave(30000)[:, None]
    logits[[0, -1], target[[0, -1]]] = -1e7
    with pytest.warns(CalibrationWarning, match="2 rows were excluded"):
        actual = fit_streamed(logits.to(device), target, 3)
        expected = fit_temperature(logits, target)
    assert actual.temperature == approx_relative(expected.temperature, 3e-5)
    assert actual.nll_before == approx_relative(expected.nll_before, 3e-5)
    assert actual.nll_after == approx_relative(expected.nll_after, 1e-4)
    assert actual.interval == approx_relative(expected.interval, 1e-4)
    assert actual.n_samples == 59998
    assert sum(gridded_block_sizes) == (40000 if device == "cpu" else 60000)


def test_streamed_multilabel_result_matches_the_oracle():
    data = generate_multilabel_data(100000, 5)
    result = fit_streamed(*data, 10, task="multilabel")
    expected = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(*data))
    assert (result.temperature, result.n_samples) == (approx_relative(expected, 1e-4), 500000)
    expected_interval = fit_temperature(*data, task="multilabel").interval
    assert result.interval == approx_relative(expected_interval, 1e-4)


@pytest.mark.parametrize("shape", [(3000, 1, 5), (40, 25, 19), (6, 4, 2500)])
def test_interpolated_grid_sums_match_the_exact_ones(shape):
    example_count, rows_per_example, class_count = shape
    logits, target = generate_multiclass_data(example_count * rows_per_example, class_count)
    loss_grid = LossGrid(False)
    loss_grid.add_rows(
        build_rows(logits.view(shape), target.view(shape[:2]), "multiclass", -1, -100)
    )
    subset = slice(400, 700, 10)  # T from 45 down to 0.07.
    expected = oracles.compute_loss_grid(logits, target, GRID[subset], rows_per_example)
    actual = loss_grid.sum_buckets().values[:, subset]
    np.testing.assert_allclose(actual[:2], expected[:2], rtol=2e-4, atol=1e-5 * expected[1, 19])
    np.testing.assert_allclose(actual[2], expected[2], rtol=2e-2)


def test_streamed_separable_data_matches_the_in_memory_result():
    logits, _ = generate_multiclass_data(3001, 4)
    with pytest.warns(CalibrationWarning, match="is misclassified"):
        actual = fit_streamed(logits, logits.argmax(1))
        expected = fit_temperature(logits, logits.argmax(1))
    assert actual.status == "separable"
    assert actual.temperature == approx_relative(expected.temperature, 2e-3)


def test_streamed_row_with_a_masked_target_is_excluded():
    logits, target = generate_multiclass_data(3001, 4)
    logits[0, target[0]] = -math.inf
    with pytest.warns(CalibrationWarning, match="masked"):
        assert fit_streamed(logits, target).n_impossible == 1


@pytest.mark.parametrize("target", [[1, 1, 1, 0], [1, 1, 0, 0]])
@pytest.mark.parametrize("scale", [1e-3, 3])
def test_streamed_logits_no_better_than_chance_are_rejected(target, scale):
    with pytest.raises(ValueError, match="no better than chance"):
        fit_streamed(build_rows_with_optimum(scale)[0], torch.tensor(target))


@pytest.mark.parametrize(("temperature", "message"), [(1e-7, "below 4e-6"), (1e6, "above 2e5")])
def test_optimum_outside_the_grid_is_rejected(temperature, message):
    with pytest.raises(ValueError, match=message):
        fit_streamed(*build_rows_with_optimum(temperature))


def test_streamed_probabilities_are_rejected():
    logits, target = generate_multiclass_data(3001, 4)
    with pytest.raises(ValueError, match="probabilities"):
        fit_streamed(logits.softmax(1), target)


@pytest.mark.slow
def test_row_counts_are_exact_beyond_float32():
    logits, _ = build_rows_with_optimum(3)
    row_count = (1 << 24) + 1
    batch = logits[:1].expand(row_count, 2), (torch.arange(row_count, dtype=torch.int32) % 4 == 0)
    scaler = TemperatureScaler().fit([batch])
    assert (scaler.result.n_samples, scaler.temperature) == (row_count, approx_relative(3, 1e-4))
    report, _ = scaler.evaluate([batch])
    assert sum(confidence_bin.count for confidence_bin in report.bins) == row_count


def test_logits_are_released_before_the_next_batch():
    class ReleaseCheckingModel(torch.nn.Module):
        previous_storage = staticmethod(lambda: None)

        def forward(self, inputs):
            assert self.previous_storage() is None
            logits = inputs.clone()
            self.previous_storage = weakref.ref(logits.untyped_storage())
            return logits

    batches = [generate_multiclass_data(300, 1000)] * 3
    assert TemperatureScaler(ReleaseCheckingModel()).fit(batches).result.n_samples == 900
