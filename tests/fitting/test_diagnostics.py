"""The confidence interval, the tests against chance, and the errors for unusable data."""

import math
import pickle
import re

import numpy as np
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

from tempscale_torch import (
    AffineScaler,
    CalibrationWarning,
    NoOptimumError,
    cross_validate,
    evaluate,
    fit_temperature,
    log_probs,
    scale_logits,
)
from tempscale_torch.data import tiling


def count_shuffle_rejections(run_fit, logits, target, trial_count):
    """Return how many fits on shuffled targets raise `NoOptimumError`."""
    rejection_count = 0
    for _ in range(trial_count):
        try:
            run_fit(logits, target[torch.randperm(len(target))])
        except NoOptimumError as error:
            rejection_count += "no better than chance" in str(error)
        except CalibrationWarning:
            pass
    return rejection_count


def generate_images(image_count, seed, patch_count=4, patch_size=25, class_count=5, temperature=2):
    """Return logits and targets of images that consist of patches of identical pixels."""
    logits, target = generate_multiclass_data(
        image_count * patch_count, class_count, temperature, seed, 1.5
    )
    logits, target = logits.view(image_count, patch_count, -1), target.view(image_count, -1)
    return logits.repeat_interleave(patch_size, 1), target.repeat_interleave(patch_size, 1)


def test_shuffled_real_targets_are_rejected(data_directory):
    logits, target, _ = load_real_logits(data_directory, "cifar10_resnet20")
    assert count_shuffle_rejections(fit_temperature, logits[:1000], target[:1000], 300) >= 297


@pytest.mark.parametrize("mask_value", [None, -math.inf, -1e4])
def test_shuffled_targets_are_rejected(run_fit, mask_value, device):
    logits, target = generate_multiclass_data(1000, 4)
    if mask_value:  # A few rows have more unmasked classes than the others.
        logits = torch.cat([logits, logits.where(torch.rand(1000, 1) < 0.01, mask_value)], 1)
    assert count_shuffle_rejections(run_fit, logits.to(device), target, 20) == 20


def test_shuffled_examples_of_repeated_rows_are_rejected(run_fit):
    data = generate_multiclass_data(700, 4)
    logits, target = (values[:, None].repeat_interleave(30, 1) for values in data)
    assert count_shuffle_rejections(run_fit, logits, target, 8) == 8


def test_small_sets_of_a_weak_model_are_fitted(run_fit, data_directory):
    assert run_fit(*build_rows_with_optimum(3)).temperature == approx_relative(3)
    logits, target, _ = load_real_logits(data_directory, "sst2_gpt2")
    for subset in zip(logits[:1600].split(400), target[:1600].split(400), strict=True):
        expected = oracles.fit_temperature(*subset)
        assert run_fit(*subset).temperature == approx_relative(expected, 3e-5)


def test_fit_warns_if_barely_better_than_chance(run_fit):
    logits, target = generate_multiclass_data(100000, 2, 1.7, 0, 0.05)
    with pytest.warns(CalibrationWarning, match="barely better than chance.*class_dim.*Affine"):
        result = run_fit(logits, target)
    assert result.temperature == approx_relative(oracles.fit_temperature(logits, target), 1e-4)


def test_fit_warns_if_no_better_than_the_label_frequencies(run_fit):
    logits, target = generate_multiclass_data(3000, 4)
    logits[:, 0] += 8
    target = logits.argmax(1)[torch.randperm(3000)]
    with pytest.warns(CalibrationWarning, match="no better than the label frequencies"):
        run_fit(logits, target)
    with pytest.warns(CalibrationWarning, match="better than the label frequencies") as records:
        AffineScaler(num_classes=4).fit_logits(logits, target)
    assert not any("AffineScaler" in str(record.message) for record in records)


@pytest.mark.parametrize("mean_logit", [-2, 0, 2])
def test_biased_scores_get_the_advice_to_use_affine_scaler(run_fit, mean_logit):
    calibrated_logits = 2 * torch.randn(2000) + mean_logit
    target = torch.bernoulli(calibrated_logits.sigmoid())
    with pytest.raises((NoOptimumError, CalibrationWarning), match="AffineScaler"):
        run_fit(calibrated_logits + 40, target, task="binary")
    scaler = AffineScaler(num_classes=1, task="binary").fit_logits(calibrated_logits + 40, target)
    assert scaler.result.nll_after < 1.01 * evaluate(calibrated_logits, target, task="binary").nll


def test_classes_on_another_axis_are_reported_with_class_dim(data_directory):
    logits, target, _ = load_real_logits(data_directory, "cifar10_resnet20")
    images = logits.view(100, 10, 10, 10).movedim(-1, 1)
    with pytest.raises((NoOptimumError, CalibrationWarning), match="class_dim"):
        fit_temperature(images, target.view(100, 10, 10))


def test_unshifted_language_model_logits_are_reported_with_the_task(data_directory):
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    text = (data_directory / "text/wikitext2_valid.txt").read_text(encoding="utf-8")[:6000]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    input_ids = tokenizer(text, return_tensors="pt").input_ids[0, :1024].view(8, 128)
    logits = transformers.AutoModelForCausalLM.from_pretrained(name)(input_ids).logits.detach()
    with pytest.warns(CalibrationWarning, match="task='causal_lm'"):
        fit_temperature(logits, input_ids)
    for dtype in (torch.float32, torch.bfloat16):  # These logits lie near -100, and are no masks.
        result = fit_temperature(logits.to(dtype), input_ids, task="causal_lm")
        assert (result.temperature, result.n_impossible) == (approx_relative(1, 0.1), 0)


def test_no_optimum_error_survives_pickling():
    with pytest.raises(NoOptimumError) as error_info:
        fit_temperature([[2.0, 0]], [1])
    restored = pickle.loads(pickle.dumps(error_info.value))
    assert (type(restored), str(restored)) == (NoOptimumError, str(error_info.value))


@pytest.mark.parametrize("deviation", [0.08, 0.02])
def test_cosine_similarities_are_fitted(deviation):
    noise, target = generate_multiclass_data(2000, 4, 1, 0, 1)
    cosines = (0.24 + deviation * noise).clamp(min=0)
    expected = oracles.fit_temperature(cosines, target)
    assert fit_temperature(cosines, target).temperature == approx_relative(expected)


def test_rounded_and_truncated_probabilities_are_rejected():
    probs = generate_multiclass_data(2000, 50)[0].softmax(1)
    for stored_probs in (probs.round(decimals=2), probs.where(probs > 0.005, 0), probs.bfloat16()):
        with pytest.raises(ValueError, match="probabilities"):
            fit_temperature(stored_probs, probs.argmax(1))


@pytest.mark.filterwarnings("ignore:.*excluded")
def test_saturated_probabilities_are_fitted_after_the_suggested_conversion(run_fit, device):
    logits, target = generate_multilabel_data(60000, 1, 6)
    probs = logits.to(device).sigmoid()
    with pytest.raises(ValueError, match=re.escape("torch.logit(probs)")):
        run_fit(probs, target, task="binary")
    converted = torch.logit(probs)
    assert converted.isposinf().float().mean() > 0.05
    expected = oracles.fit_temperature(*oracles.convert_sigmoid_to_softmax(logits, target))
    assert run_fit(converted, target, task="binary").temperature == approx_relative(expected, 0.03)


def test_infinite_sigmoid_logit_is_a_probability_of_1():
    logits, target = generate_multilabel_data(500, 1)
    logits[:3, 0], target[:3, 0] = math.inf, torch.tensor([1, 1, 0.0])
    with pytest.warns(CalibrationWarning, match="1 rows were excluded"):
        scaler = AffineScaler(num_classes=1, task="binary").fit_logits(logits, target)
    assert scaler(logits)[:3].isposinf().all() and scaler(logits)[3:].isfinite().all()
    before, after = scaler.evaluate([(logits[:2], target[:2])])
    assert (before.nll, after.nll, after.accuracy) == (0, 0, 1)
    assert evaluate(logits, target, task="binary").nll == math.inf


@pytest.mark.parametrize("error_weight", [1e-6, 1e-11, 1e-20, 1e-35, 1e-200])
def test_tiny_misclassified_weight_is_fitted_or_rejected(run_fit, error_weight, device):
    logits, target = build_rows_with_optimum(3)
    logits, target = logits.repeat(100, 1), target.repeat(100)
    weight = torch.tensor([1, error_weight], dtype=torch.float64)[target]
    try:
        actual = run_fit(logits.to(device), target, sample_weight=weight).temperature
    except ValueError as error:
        assert "range of sample_weight" in str(error)
        assert run_fit is not fit_temperature and error_weight < 1e-9
    else:
        assert actual == approx_relative(logits[0, 0].item() / math.log(3 / error_weight), 1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("weight", [1e-200, 1e200])
def test_weights_whose_squares_leave_float64_are_rejected(weight):
    with pytest.raises(ValueError, match="sample_weight must have a mean between"):
        fit_temperature(*build_rows_with_optimum(3), sample_weight=np.full(4, weight))


@pytest.mark.parametrize("function", [scale_logits, log_probs])
@pytest.mark.parametrize(
    ("shape", "temperature_shape"), [((3, 5), (3,)), ((4, 4), (4,)), ((2, 2, 5), (2, 1))]
)
def test_ambiguous_temperature_shape_is_rejected(function, shape, temperature_shape):
    with pytest.raises(ValueError, match=r"\(B, 1\).*\(1, C\)"):
        function(torch.ones(shape), torch.ones(temperature_shape))


@pytest.mark.parametrize("convert_row", [list, np.array, torch.tensor])
def test_ragged_rows_are_rejected_with_padding_advice(convert_row):
    with pytest.raises(ValueError, match="pad .* with -inf"):
        fit_temperature([convert_row([1.0] * 3), convert_row([1.0] * 7)], [0, 0])


@pytest.mark.parametrize("tile_size", [None, 128, 1024])
def test_interval_is_grouped_by_example(run_fit, tile_size, device, monkeypatch):
    if tile_size:  # An example spans several blocks, or a block contains a few examples.
        monkeypatch.setattr(tiling, "get_tile_size", lambda _: tile_size)
    logits, target = generate_images(9, 0)
    weight = torch.rand(target.shape)
    target[torch.rand(target.shape) < 0.3], target[4] = -100, -100
    result = run_fit(logits.to(device), target, sample_weight=weight)
    expected = oracles.compute_example_interval(logits, target, result.temperature, weight)
    assert (result.interval, result.n_examples) == (approx_relative(expected, 3e-3), 8)
    assert "of 8 examples" in str(result) and "approximate" in str(result)


@pytest.mark.slow
def test_interval_is_grouped_by_example_for_long_texts_of_wide_rows(run_fit):
    logits, target = generate_images(6, 0, patch_count=600, patch_size=1, class_count=2048)
    result = run_fit(logits, target)
    expected = oracles.compute_example_interval(logits, target, result.temperature)
    assert result.interval == approx_relative(expected, 3e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tempscale_torch.CalibrationWarning")
def test_interval_covers_the_true_temperature_on_correlated_rows(run_fit):
    intervals = [run_fit(*generate_images(30, seed)).interval for seed in range(200)]
    assert 0.90 <= np.mean([lower < 2 < upper for lower, upper in intervals]) <= 0.98


@pytest.mark.filterwarnings("ignore:.*is misclassified")
@pytest.mark.parametrize(("row_count", "max_coverage"), [(20, 0.99), (400, 0.97)])
def test_interval_covers_the_true_temperature_on_independent_rows(row_count, max_coverage):
    """20 rows have about 5 misclassifications, where a normal quantile covers under 90 %."""
    datasets = (generate_multiclass_data(row_count, 5, 2, seed) for seed in range(400))
    intervals = [fit_temperature(*dataset).interval for dataset in datasets]
    assert 0.93 <= np.mean([lower < 2 < upper for lower, upper in intervals]) <= max_coverage


@pytest.mark.filterwarnings("ignore:.*is misclassified")
def test_interval_of_separable_data_is_wide():
    logits, _ = generate_multiclass_data(2000, 4)
    lower, upper = fit_temperature(logits, logits.argmax(1)).interval
    assert upper / lower > 2


@pytest.mark.parametrize("image_count", [1, 4])
def test_too_few_examples_give_no_interval(run_fit, image_count):
    logits, target = generate_images(image_count, 0, patch_count=300, patch_size=1)
    result = run_fit(logits, target)
    expected = oracles.fit_temperature(logits.flatten(0, 1), target.flatten())
    assert result.temperature == approx_relative(expected)
    assert result.interval == (0, math.inf) and "too few examples" in str(result)
    with pytest.raises(ValueError, match=f"from 2 to .*{image_count}"):
        cross_validate(logits, target)


def test_cross_validation_keeps_the_rows_of_an_example_in_one_fold():
    for seed in range(5):
        images = generate_images(30, seed, patch_size=100, temperature=3)
        assert cross_validate(*images).recommended == "temperature"
    logits, target = generate_multiclass_data(200, 4)
    repeated = cross_validate(logits[:, None].expand(-1, 9, -1), target[:, None].expand(-1, 9))
    expected = cross_validate(logits, target).scores["temperature"][:6]
    assert repeated.scores["temperature"][:6] == approx_relative(expected, 1e-4)
