"""Fits, reports, scalers and sampling on varied CPU inputs, against native PyTorch.

Arguments select the cases whose name contains any of them: `sweep.py "8 x 10" binary`.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from common import (
    create_classifier_logits,
    create_transformers_sampler,
    fit_with_lbfgs,
    format_comparison,
    format_time,
    measure_median_times,
    print_header,
    print_row,
)
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.classification import MulticlassCalibrationError

import tempscale_torch as ts
from tempscale_torch.metrics import CalibrationMetrics, OptimalTemperature


class Case(NamedTuple):
    name: str
    run_library: Callable[[], Any]
    run_peer: Callable[[], Any]


def evaluate_natively(logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """Return the NLL, Brier score and ECE."""
    log_probs = logits.float().log_softmax(1)
    probs = log_probs.exp()
    confidence, predicted = probs.max(1)
    bin_indices = (confidence * 15).long().flatten()
    residuals = (confidence - (predicted == target).float()).flatten()
    brier = probs.square().sum(1) - 2 * probs.gather(1, target[:, None])[:, 0] + 1
    ece = bin_indices.bincount(residuals).abs().sum() / len(bin_indices)
    return F.nll_loss(log_probs, target), brier.mean(), ece


def compute_top_p_probs_natively(logits: Tensor) -> Tensor:
    sorted_probs, order = (logits / 0.8).softmax(-1).sort(descending=True)
    nucleus = sorted_probs.where(sorted_probs.cumsum(-1) - sorted_probs < 0.9, 0)
    return torch.zeros_like(logits).scatter_(-1, order, nucleus / nucleus.sum(-1, keepdim=True))


def build_calibration_cases(
    name: str, logits: Tensor, target: Tensor, **options: Any
) -> Iterator[Case]:
    yield Case(
        f"fit_temperature, {name}",
        lambda: ts.fit_temperature(logits, target, **options),
        lambda: fit_with_lbfgs(logits, target),
    )
    if not target.is_floating_point():
        yield Case(
            f"evaluate, {name}",
            lambda: ts.evaluate(logits, target, **options),
            lambda: evaluate_natively(logits, target),
        )


def build_input_format_cases() -> Iterator[Case]:
    for shape in [(200, 3), (100000, 2), (1000000, 2), (128, 250000), (50000, 10), (100000, 100)]:
        name = "{:,} x {:,}".format(*shape)
        yield from build_calibration_cases(name, *create_classifier_logits(*shape))
    pixel_logits, pixel_target = create_classifier_logits(8 * 256 * 256, 21)
    image_logits = pixel_logits.view(8, 256, 256, 21).movedim(-1, 1).contiguous()
    yield from build_calibration_cases(
        "class_dim=1", image_logits, pixel_target.view(8, 256, 256), class_dim=1
    )
    logits, target = create_classifier_logits(20000, 300)
    yield from build_calibration_cases("bfloat16", logits.bfloat16(), target)
    yield from build_calibration_cases("soft labels", logits, 0.9 * F.one_hot(target) + 0.1 / 300)
    yield from build_calibration_cases(
        "half ignored", logits, target.where(target % 2 == 0, 0), ignore_index=0
    )
    weight = torch.rand(20000)

    def compute_weighted_loss(scaled: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(scaled, target, reduction="none") @ weight / weight.sum()

    yield Case(
        "fit_temperature, weights",
        lambda: ts.fit_temperature(logits, target, sample_weight=weight),
        lambda: fit_with_lbfgs(logits, target, compute_weighted_loss),
    )
    labels = torch.bernoulli((logits / 2).sigmoid())
    for task, shape in [("multilabel", logits.shape), ("binary", (-1,))]:
        yield Case(
            f"fit_temperature, {task}, {labels.numel():,} logits",
            partial(ts.fit_temperature, logits.view(shape), labels.view(shape), task=task),
            partial(fit_with_lbfgs, logits, labels, F.binary_cross_entropy_with_logits),
        )


def create_batches(row_count: int, class_count: int) -> list[tuple[Tensor, Tensor]]:
    logits, target = create_classifier_logits(row_count, class_count)
    return list(zip(logits.split(64), target.split(64), strict=True))


def run_epoch(metric: Any, batches: list[tuple[Tensor, Tensor]]) -> Any:
    metric.reset()
    for batch in batches:
        metric.update(*batch)
    return metric.compute()


def build_streaming_cases() -> Iterator[Case]:
    batches, scaler = create_batches(10000, 10), ts.TemperatureScaler()
    yield Case(
        f"fit, {len(batches)} batches",
        lambda: scaler.fit(batches),
        lambda: fit_with_lbfgs(*map(torch.cat, zip(*batches, strict=True))),
    )
    yield Case(
        f"evaluate, {len(batches)} batches",
        lambda: scaler.evaluate(batches),
        lambda: [
            evaluate_natively(logits / temperature, target)
            for logits, target in batches
            for temperature in (1, 2)
        ],
    )
    metric_batches = create_batches(64 * 500, 12)
    for metric in (CalibrationMetrics(), OptimalTemperature()):
        yield Case(
            f"{type(metric).__name__}, 500 batches of 64 x 12",
            partial(run_epoch, metric, metric_batches),
            partial(run_epoch, MulticlassCalibrationError(12), metric_batches),
        )


def build_fitted_scaler_cases() -> Iterator[Case]:
    logits, target = create_classifier_logits(20000, 300)
    affine = ts.AffineScaler(num_classes=300).fit_logits(logits, target).requires_grad_(False)
    yield Case(
        "AffineScaler forward",
        lambda: affine(logits),
        lambda: (logits / 2).log_softmax(1) * affine.weight + affine.bias,
    )
    adaptive = ts.AdaptiveScaler().fit_logits(logits, target).requires_grad_(False)
    for rows in (logits[:8], logits[:1000], logits):
        yield Case(
            f"AdaptiveScaler forward, {len(rows):,} x 300, against one softmax",
            partial(adaptive, rows),
            partial(rows.softmax, 1),
        )


def build_inference_cases(row_count: int, class_count: int) -> Iterator[Case]:
    name = f"{row_count:,} x {class_count:,}"
    logits, tokens = create_classifier_logits(row_count, class_count)
    scaler = ts.TemperatureScaler(temperature=2)
    log_temperature = torch.nn.Parameter(scaler.log_temperature.detach())
    forward_functions = lambda: scaler(logits), lambda: logits / log_temperature.exp()
    yield Case(f"forward, {name}", *map(torch.no_grad(), forward_functions))
    yield Case(f"forward with autograd, {name}", *forward_functions)
    yield Case(
        f"log_probs, {name}",
        lambda: ts.log_probs(logits, 2.0),
        lambda: (logits / 2).log_softmax(-1),
    )
    yield Case(
        f"token_log_probs, {name}",
        lambda: ts.token_log_probs(logits, tokens, temperature=2.0),
        lambda: (logits / 2).log_softmax(-1).gather(-1, tokens[:, None]),
    )
    settings = {"temperature": 0.8, "top_p": 0.9}
    yield Case(
        f"sampling_probs, {name}",
        lambda: ts.sampling_probs(logits, **settings),
        lambda: compute_top_p_probs_natively(logits),
    )
    yield Case(
        f"sample, {name}",
        lambda: ts.sample(logits, **settings),
        partial(create_transformers_sampler(**settings), logits),
    )
    yield Case(
        f"sample unfiltered, {name}",
        lambda: ts.sample(logits),
        lambda: logits.softmax(-1).multinomial(1),
    )
    yield Case(
        f"sample greedy, {name}",
        lambda: ts.sample(logits, temperature=0),
        lambda: logits.argmax(-1),
    )


def build_cases() -> Iterator[Case]:
    for shape in [(8, 10), (100000, 2), (24, 131072)]:
        yield from build_inference_cases(*shape)
    yield from build_fitted_scaler_cases()
    yield from build_streaming_cases()
    yield from build_input_format_cases()


def print_scaling_table() -> None:
    """Print how the time of the slower fits grows with ten times the rows."""
    print_header("1,000 classes", "2,000 rows", "20,000 rows")
    datasets = create_classifier_logits(2000, 1000), create_classifier_logits(20000, 1000)
    warnings.simplefilter("ignore", ts.CalibrationWarning)  # 2,000 rows lack some classes.
    for name, fit in [
        ("cross_validate", ts.cross_validate),
        ("vector fit", ts.AffineScaler(num_classes=1000).fit_logits),
        ("adaptive fit", ts.AdaptiveScaler().fit_logits),
    ]:
        small_time, large_time = measure_median_times(
            *(partial(fit, *dataset) for dataset in datasets), round_count=1
        )
        print_row(name, format_time(small_time), format_comparison(large_time, small_time))


def main(name_filters: list[str]) -> None:
    print_header("case", "tempscale_torch", "native PyTorch")
    for name, *functions in build_cases():
        if not name_filters or any(text in name for text in name_filters):
            library_time, peer_time = measure_median_times(*functions, seconds_per_round=0.1)
            print_row(name, format_time(library_time), format_comparison(peer_time, library_time))
    if not name_filters:
        print_scaling_table()


if __name__ == "__main__":
    main(sys.argv[1:])
