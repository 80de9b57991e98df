"""Target classes at finite mask values and other outliers, in every variant of the fit."""

import math
import re

import pytest
import torch
from support import oracles
from support.samples import (
    approx_relative,
    build_rows_with_optimum,
    generate_multiclass_data,
    generate_multilabel_data,
    load_real_logits,
)
from torch.nn import functional as F

from tempscale_torch import (
    AdaptiveScaler,
    AffineScaler,
    CalibrationWarning,
    cross_validate,
    evaluate,
    fit_temperature,
)
from tempscale_torch.data import tiling
from tempscale_torch.data.rows import build_rows
from tempscale_torch.distributed import DistributedContext
from tempscale_torch.fitting.temperature.fit import StreamingFitter
from tempscale_torch.fitting.temperature.loss_grid import LossGrid
from tempscale_torch.metrics import OptimalTemperature

MASK_ERROR = "finite mask value on a target class"
REAL_SET_NAMES = [
    "agnews_gpt2",
    "cifar100_vgg19_bn",
    "cifar100_wideresnet",
    "cifar10_repvgg_a2",
    "cifar10_resnet20",
    "cifar10_resnet50_focal",
    "imagenet_resnet18_a1",
    "imdb_cleanlab",
    "pneumoniamnist_resnet50",
    "sst2_gpt2",
]


def build_400_rows(temperature):
    logits, target = build_rows_with_optimum(temperature)
    return logits.repeat(100, 1), target.repeat(100)


def mask_targets(logits, target, row_indices, mask_value):
    return logits.index_put((row_indices, target[row_indices]), logits.new_tensor(mask_value))


def apply_suggested_remedy(error, logits):
    expression = re.search("make it infinite: (.*)", str(error))[1]
    return eval(expression, {"torch": torch, "logits": logits})


@pytest.mark.parametrize("outlier_count", [1, 300])
@pytest.mark.parametrize("mask_value", [-9999, -1e4, -65504, -1e7, -9e8])
def test_target_at_a_distant_mask_value_is_excluded(run_fit, mask_value, outlier_count, device):
    inliers = logits, target = build_400_rows(3)
    logits = F.pad(torch.cat([logits, logits[:outlier_count]]), (0, 1), value=mask_value).to(device)
    logits[::2, 2] += 1.5  # An additive mask does not repeat exactly.
    target = F.pad(target, (0, outlier_count), value=2)
    with pytest.warns(CalibrationWarning, match=f"{outlier_count} rows were excluded.*below the"):
        result = run_fit(logits, target)
    assert result.temperature == approx_relative(3)
    assert (result.n_samples, result.n_impossible) == (400, outlier_count)
    assert result.nll_before == approx_relative(oracles.compute_losses(*inliers).mean())
    expected_nll = oracles.compute_losses(logits, target).mean()
    assert evaluate(logits, target).nll == approx_relative(expected_nll)


@pytest.mark.parametrize(
    ("scale", "mask_value", "dtype"),
    [
        (1, -100, torch.float32),
        (1, -100.1, torch.float64),
        (1, -100, torch.bfloat16),
        (1, -900, torch.float16),
        (100, -1e4, torch.float32),
        (0.01, -2, torch.float32),
    ],
)
@pytest.mark.parametrize("row_indices", [[-1], range(100, 110), range(0, 900, 3)], ids=len)
def test_target_at_a_near_mask_value_raises(run_fit, scale, mask_value, dtype, row_indices, device):
    logits, target = generate_multiclass_data(900, 6, 1)
    logits = mask_targets((scale * logits).to(dtype), target, torch.tensor(row_indices), mask_value)
    with pytest.raises(ValueError, match=f"in {len(row_indices)} rows.*{MASK_ERROR}") as error_info:
        run_fit(logits.to(device), target)
    with pytest.warns(CalibrationWarning, match=f"{len(row_indices)} rows were excluded"):
        result = run_fit(apply_suggested_remedy(error_info.value, logits), target)
    is_inlier = logits.amin(1) > mask_value
    expected = oracles.fit_temperature(logits[is_inlier], target[is_inlier])
    assert result.temperature == approx_relative(expected, 1e-4)


@pytest.mark.parametrize(
    "case", ["soft labels", "weights", "other masks", "mostly one class", "separable", "wide rows"]
)
def test_near_mask_value_is_detected_in_other_layouts(run_fit, case):
    logits, target = generate_multiclass_data(300, 2100 if case == "wide rows" else 6, 1)
    logits = mask_targets(logits, target, torch.tensor([5, 200]), -200)
    options = {}
    if case == "soft labels":
        target = 0.9994 * torch.eye(6)[target] + 1e-4
    elif case == "weights":
        options = {"sample_weight": 1e6 * torch.rand(300)}
    elif case == "mostly one class":
        logits[100:].masked_fill_(torch.arange(6) != target[100:, None], -200)
        logits[200, target[200] - 1] = 0
    elif case == "separable":
        target = logits.argmax(1).index_put((torch.tensor([5]),), target[5])
    elif case == "other masks":
        logits = F.pad(F.pad(logits, (0, 1), value=-900), (0, 1), value=-math.inf)
        logits = mask_targets(logits, target, torch.arange(10, 200), -1e5)
    with pytest.raises(ValueError, match=MASK_ERROR):
        run_fit(logits, target, **options)


@pytest.mark.parametrize("scale", [1e-2, 1, 2])
@pytest.mark.parametrize("case", ["additive", "normalized", "offset"])
def test_mask_value_that_does_not_repeat_raises(run_fit, case, scale):
    logits, target = generate_multiclass_data(1000, 4, 1.2, spread=1.5)
    is_target = F.one_hot(target, 4).bool()
    mask = ((torch.rand(1000, 4) < 0.2) & ~is_target).index_put((torch.arange(5),), is_target[:5])
    masked_logits = (
        scale
        * {
            "additive": logits - 100 * mask,
            "normalized": logits.masked_fill(mask, -100).log_softmax(1),
            "offset": (logits - 100 + 10 * torch.randn(1000, 1)).masked_fill(mask, -300),
        }[case]
    )
    with pytest.raises(ValueError, match=f"in 5 rows.*{MASK_ERROR}") as error_info:
        run_fit(masked_logits, target)
    with pytest.warns(CalibrationWarning, match="5 rows were excluded"):
        result = run_fit(apply_suggested_remedy(error_info.value, masked_logits), target)
    expected = oracles.fit_temperature(logits.masked_fill(mask, -1e4)[5:], target[5:])
    assert result.temperature == approx_relative(scale * expected, 1e-4)


def test_isolated_gap_is_detected_at_any_index_of_a_large_block():
    logits, target = generate_multiclass_data(10_007, 4, 1)
    for index in (0, 4321, 10_006):
        with pytest.raises(ValueError, match=MASK_ERROR):
            fit_temperature(mask_targets(logits, target, torch.tensor([index]), -100), target)


@pytest.mark.parametrize("case", ["label noise", "near duplicates", "heavy tail", "small weight"])
def test_large_target_gaps_that_are_no_mask_are_fitted(run_fit, case):
    (logits, target), options = generate_multiclass_data(500, 5, 1), {}
    if case == "small weight":
        logits[0, target[0]] = -100
        options = {"sample_weight": torch.ones(500).index_fill(0, torch.tensor(0), 1e-4)}
    elif case == "heavy tail":  # As in naive Bayes, the scale grows with the length of a text.
        logits *= (2 * torch.randn(500, 1)).exp()
        max_gap = (logits.amax(1) - logits[torch.arange(500), target]).max()
        logits[0], target[0] = F.pad(-3 * max_gap[None], (4, 0)), 4
    else:
        logits = torch.randn(500, 5) + 30 * F.one_hot(target, 5)
        if case == "near duplicates":
            logits = torch.cat([logits, logits + 1e-2 * torch.randn(500, 5)], 1)
        target[:2] = (target[:2] + 1) % 5
    expected = oracles.fit_temperature(logits, target, *options.values())
    assert run_fit(logits, target, **options).temperature == approx_relative(expected, 1e-4)


@pytest.mark.parametrize("sign", [-1, 1])
def test_near_mask_value_raises_in_a_sigmoid_task(run_fit, sign):
    logits, target = generate_multilabel_data(400, 3)
    logits[:200, 0], target[:200, 0] = 100 * sign, sign > 0
    assert run_fit(logits, target, task="multilabel").n_impossible == 0
    target[0, 0] = sign < 0
    with pytest.raises(ValueError, match="lies about 100 or more on the wrong side") as error_info:
        run_fit(logits, target, task="multilabel")
    with pytest.warns(CalibrationWarning, match="1 rows were excluded"):
        run_fit(apply_suggested_remedy(error_info.value, logits), target, task="multilabel")


def test_near_mask_value_is_detected_across_blocks_and_ranks(monkeypatch):
    logits, target = generate_multiclass_data(3000, 4, 1)
    logits = mask_targets(logits, target, torch.tensor([2900]), -200)
    shards = list(zip(logits.chunk(2), target.chunk(2), strict=True))
    shard_rows = [build_rows(*shard, "multiclass", -1, -100) for shard in shards]
    loss_grids, metrics = [LossGrid(False), LossGrid(False)], [OptimalTemperature() for _ in shards]
    for loss_grid, rows, metric, shard in zip(loss_grids, shard_rows, metrics, shards, strict=True):
        loss_grid.add_rows(rows)
        metric(*shard)
    assert loss_grids[0].compute_fit().result.n_samples == 1500
    metrics[0].merge_state(metrics[1])

    partly_cached = StreamingFitter(False, DistributedContext())
    partly_cached.add_rows(shard_rows[0])
    monkeypatch.setattr("tempscale_torch.fitting.temperature.fit._MAX_CACHED_BYTES", 0)
    partly_cached.add_rows(shard_rows[1])
    monkeypatch.setattr(
        DistributedContext, "gather", lambda *_: [grid.tables for grid in loss_grids]
    )
    all_ranks = DistributedContext(process_group="mock").all_reduce(LossGrid(False))
    monkeypatch.setattr(tiling, "get_tile_size", lambda _: 2048)
    for compute_result in (
        all_ranks.compute_fit,
        metrics[0].result,
        partly_cached.compute_fit,
        lambda: fit_temperature(logits, target),
    ):
        with pytest.raises(ValueError, match=f"in 1 rows.*{MASK_ERROR}"):
            compute_result()


@pytest.mark.parametrize(
    "case", ["no target", "clamped", "offset", "reference class", "discrete", "rounded"]
)
@pytest.mark.filterwarnings("ignore:.*better than")
def test_repeated_logits_that_are_no_masked_target_are_fitted(run_fit, case):
    logits, target = generate_multiclass_data(600, 2 if case == "reference class" else 4)
    logits = {
        "no target": lambda: F.pad(logits, (0, 1), value=-100),
        "clamped": lambda: logits.clamp(min=-2),
        "offset": lambda: (logits - 100).bfloat16(),
        "reference class": lambda: F.pad(logits.diff().sigmoid() + 2, (1, 0)),
        "discrete": lambda: logits.round().clamp(0, 2).masked_fill(logits < -3, -9),
        "rounded": lambda: (logits.softmax(1).round(decimals=2) + 0.01).log(),
    }[case]()
    if case == "reference class":
        target = (torch.rand(600) < 0.8).long()
    result = run_fit(logits, target)
    assert result.temperature == approx_relative(oracles.fit_temperature(logits, target), 1e-4)
    assert result.n_impossible == 0


@pytest.mark.parametrize(("scale", "mask_value"), [(1, -100), (1, -900), (15, -1e4)])
def test_real_logits_with_a_near_mask_value_raise(run_fit, data_directory, scale, mask_value):
    logits, target, _ = load_real_logits(data_directory, "cifar10_resnet20")
    with pytest.raises(ValueError, match=f"in 10 rows.*{MASK_ERROR}"):
        run_fit(mask_targets(scale * logits, target, torch.arange(10), mask_value), target)


@pytest.mark.parametrize("name", REAL_SET_NAMES)
@pytest.mark.filterwarnings("ignore:.*better than")
def test_real_logits_raise_for_a_mask_but_not_for_label_noise(run_fit, data_directory, name):
    logits, target = (column[:1000] for column in load_real_logits(data_directory, name)[:2])
    for row_count in (1, 10):
        with pytest.raises(ValueError, match=MASK_ERROR):
            run_fit(mask_targets(logits, target, torch.arange(row_count), -100), target)
    target[:2] = logits[:2].argmin(1)
    expected = oracles.fit_temperature(logits, target)
    assert run_fit(logits, target).temperature == approx_relative(expected, 1e-4)


@pytest.mark.parametrize("case", ["scaled row", "soft labels", "sigmoid", "otherwise separable"])
@pytest.mark.filterwarnings("ignore:.*is misclassified")
def test_single_outlier_is_excluded(run_fit, case):
    (logits, target), options = generate_multiclass_data(500, 6), {}
    if case == "sigmoid":
        (logits, target), options = generate_multilabel_data(500, 1), {"task": "binary"}
        logits[-1], target[-1] = 1e4, 0
    elif case == "scaled row":
        logits[-1], target[-1] = 1e5 * logits[-1], logits[-1].argmin()
    elif case == "soft labels":  # Label smoothing gives the masked class a small weight.
        target = 0.94 * torch.eye(6)[target] + 0.01
        logits[-1, target[-1].argmin()] = -1e4
    else:
        target = logits.argmax(1)
        logits[-1, target[-1]] = -1e4
    with pytest.warns(CalibrationWarning, match="1 rows were excluded"):
        result = run_fit(logits, target, **options)
    expected = fit_temperature(logits[:-1], target[:-1], **options)
    assert result.temperature == approx_relative(expected.temperature, 2e-3)
    assert result.status == expected.status


def test_outlier_is_excluded_where_most_rows_have_one_unmasked_class(run_fit):
    logits, target = generate_multiclass_data(1000, 4)
    is_masked = (torch.arange(1000) % 5 < 3)[:, None] & (torch.arange(4) != target[:, None])
    target[0] = (target[0] + 1) % 4
    with pytest.warns(CalibrationWarning, match="1 rows were excluded"):
        result = run_fit(logits.masked_fill(is_masked, -1e4), target)
    has_no_mask = ~is_masked.any(1)
    expected = oracles.fit_temperature(logits[has_no_mask], target[has_no_mask])
    assert result.temperature == approx_relative(expected, 1e-4)


def test_affine_fit_and_cross_validation_exclude_outliers():
    inliers = logits, target = generate_multiclass_data(600, 4)
    data = torch.cat([logits, torch.tensor([[0, 1, 2, -1e4]])]), F.pad(target, (0, 1), value=3)
    with pytest.warns(CalibrationWarning, match="excluded"):
        scaler, comparison = AffineScaler(num_classes=4).fit_logits(*data), cross_validate(*data)
    expected_scaler = AffineScaler(num_classes=4).fit_logits(*inliers)
    torch.testing.assert_close(scaler.state_dict(), expected_scaler.state_dict(), atol=1e-4, rtol=0)
    expected_nll = cross_validate(*inliers).scores["bias"].nll
    assert comparison.scores["bias"].nll == approx_relative(expected_nll)


def test_adaptive_fit_excludes_masked_targets_beside_a_large_gap():
    logits, target = generate_multiclass_data(2000, 4)
    logits[:9], target[:9] = 0, 0
    logits[:9, 0] = -400 / 1.6 ** torch.arange(9)  # A tail of target gaps, with none isolated.
    outputs = []
    for mask_value in (-1e4, -math.inf):
        masked_logits = mask_targets(logits, target, torch.arange(100, 140), mask_value)
        with pytest.warns(CalibrationWarning, match="40 rows were excluded"):
            outputs.append(AdaptiveScaler().fit_logits(masked_logits, target)(logits[140:]))
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*excluded")
def test_real_top_3_logits_fit_alike_with_a_finite_or_infinite_mask(run_fit, data_directory):
    logits, target, _ = load_real_logits(data_directory, "cifar10_resnet20")
    is_masked = logits < logits.topk(3).values[:, -1:]
    actual, expected = (
        run_fit(logits.masked_fill(is_masked, value), target) for value in (-9999, -math.inf)
    )
    assert actual.n_impossible == expected.n_impossible > 0
    assert actual.temperature == approx_relative(expected.temperature, 1e-4)
    assert actual.interval == approx_relative(expected.interval, 1e-4)


@pytest.mark.parametrize("scale", [1, 1e2, 1e3, 1e4])
def test_large_logits_and_near_duplicate_classes_are_no_outliers(run_fit, scale):
    assert run_fit(*build_400_rows(scale)).temperature == approx_relative(scale)
    logits, target = generate_multiclass_data(2000, 5)
    logits = scale * torch.cat([logits, logits + 1e-3 * torch.rand(2000, 5)], 1)
    result = run_fit(logits, target)
    assert result.temperature == approx_relative(oracles.fit_temperature(logits, target), 3e-5)
    assert result.n_impossible == 0


@pytest.mark.parametrize("name", REAL_SET_NAMES)
def test_no_real_set_loses_a_row_at_any_scale_or_dtype(run_fit, data_directory, name):
    logits, target, _ = load_real_logits(data_directory, name)
    expected = oracles.fit_temperature(logits, target)
    for scale, dtype in [
        *((scale, torch.float32) for scale in (1e-3, 100, 1e3, 3e4)),
        *((scale, dtype) for scale in (1, 1e3) for dtype in (torch.bfloat16, torch.float16)),
    ]:
        result = run_fit((logits.float() * scale).to(dtype), target)
        tolerance = 1e-4 if dtype == torch.float32 else 1e-2
        assert result.temperature == approx_relative(expected * scale, tolerance)
        assert result.n_impossible == 0
