"""`TemperatureScaler.fit` on data that is too large to cache: time, accuracy and peak memory.

`--coverage` measures the coverage of the confidence interval instead, which takes several minutes.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from common import (
    compute_exact_temperature,
    create_classifier_logits,
    format_time,
    load_model_and_tokens,
    measure_median_times,
    print_header,
    print_row,
)
from torch import Tensor

from tempscale_torch import TemperatureScaler, fit_temperature

MODEL_NAME = "distilbert/distilgpt2"
SEQUENCE_LENGTH, BATCH_SIZE = 256, 4


@torch.no_grad()
def run_forward_loop(model: torch.nn.Module, input_ids: Tensor) -> None:
    for batch in input_ids.split(BATCH_SIZE):
        model(batch)


def fit_model(model: torch.nn.Module, input_ids: Tensor) -> None:
    TemperatureScaler(model, task="causal_lm").fit(input_ids.split(BATCH_SIZE))


def fit_stream(batch: tuple[Tensor, Tensor], batch_count: int, class_dim: int = -1) -> float:
    return TemperatureScaler(class_dim=class_dim).fit([batch] * batch_count).temperature


def measure_model_run(token_count: int, should_fit: bool) -> tuple[float, float]:
    """Return the seconds of one run over the tokens, and the peak memory of the process in MB."""
    model, input_ids = load_model_and_tokens(MODEL_NAME, token_count, SEQUENCE_LENGTH)
    start_time = time.perf_counter()
    (fit_model if should_fit else run_forward_loop)(model, input_ids)
    seconds = time.perf_counter() - start_time
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def benchmark_model() -> None:
    """Compare the fit with a forward loop. Each run has its own process, for its peak memory."""
    print_header("distilgpt2", "forward loop", "fit", "ratio", "peak memory of the loop", "of fit")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        for token_count in (2048, 8192):
            runs = executor.map(measure_model_run, [token_count] * 2, [False, True])
            times, peaks = zip(*runs, strict=True)
            print_row(
                f"{token_count:,} tokens",
                *map(format_time, times),
                f"{times[1] / times[0]:.2f}",
                *(f"{megabytes:,.0f} MB" for megabytes in peaks),
            )


def benchmark_streams() -> None:
    """Compare the time per logit of a streamed fit with that of a fit on one batch in memory."""
    model, input_ids = load_model_and_tokens(MODEL_NAME, 1024, SEQUENCE_LENGTH)
    with torch.no_grad():
        text_batch = model(input_ids).logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten()
    print_header("stream", "time", "per logit", "per logit, in memory", "error in T")
    for name, (logits, target), batch_count, is_image in [
        ("5,100 x 50,257 (distilgpt2)", text_batch, 5, False),
        ("200,000 x 1,000", create_classifier_logits(10000, 1000), 20, False),
        ("10,000,000 x 19 (pixels)", create_classifier_logits(1000000, 19), 10, True),
    ]:
        batch = logits, target
        if is_image:
            images = logits.view(4, 500, 500, 19).movedim(-1, 1).contiguous()
            batch = images, target.view(4, 500, 500)
        start_time = time.perf_counter()
        temperature = fit_stream(batch, batch_count, class_dim=1)
        seconds = time.perf_counter() - start_time
        (in_memory_seconds,) = measure_median_times(partial(fit_temperature, logits, target))
        error = abs(temperature / compute_exact_temperature(logits, target, temperature) - 1)
        batch_times = seconds / batch_count, in_memory_seconds
        logit_times = (f"{1e9 * batch_time / logits.numel():.1f} ns" for batch_time in batch_times)
        print_row(name, f"{seconds:.1f} s", *logit_times, f"{error:.0e}")


def benchmark_cache_limit() -> None:
    """Time streams just below and above the 256 MB that the fit caches."""
    print_header("1,000 classes", "time")
    batch = create_classifier_logits(10000, 1000)
    for batch_count in (6, 7):
        (seconds,) = measure_median_times(partial(fit_stream, batch, batch_count))
        print_row(f"{40 * batch_count} MB", format_time(seconds))


def benchmark_coverage() -> None:
    """Measure how often the interval from 30 texts contains the T of all 900."""
    model, input_ids = load_model_and_tokens(MODEL_NAME, 900 * 64, 64)
    with torch.no_grad():
        logits = torch.cat(
            [model(batch).logits[:, :-1].bfloat16() for batch in input_ids.split(20)]
        )
    target = input_ids[:, 1:]
    true_temperature, covered_counts = fit_temperature(logits, target).temperature, [0, 0]
    generator = torch.Generator().manual_seed(0)
    for text_indices in torch.randint(len(input_ids), (300, 30), generator=generator):
        texts = logits[text_indices], target[text_indices]
        for index, data in enumerate([texts, [values.flatten(0, 1) for values in texts]]):
            lower, upper = fit_temperature(*data).interval
            covered_counts[index] += lower < true_temperature < upper
    print_header("distilgpt2, 30 texts of 64 tokens", "by text", "by row")
    print_row("coverage in 300 draws", *(f"{count / 3:.1f} %" for count in covered_counts))


if __name__ == "__main__":
    if "--coverage" in sys.argv:
        benchmark_coverage()
    else:
        benchmark_model()
        benchmark_streams()
        benchmark_cache_limit()
