"""Sampling, log-probabilities, scaling, the fits and `evaluate` on a GPU, beside their peers.

It downloads nothing. TRL is timed if it is installed. To run only some sections, name them:
`python benchmarks/gpu.py sampling fits`.
"""

import itertools
import math
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import triton
from common import (
    compute_exact_temperature,
    create_classifier_logits,
    create_language_model_logits,
    create_transformers_log_probs,
    create_transformers_sampler,
    evaluate_with_torchmetrics,
    fit_with_lbfgs,
    format_comparison,
    format_time,
    measure_median_times,
    print_header,
    print_row,
)
from torch import Tensor

import tempscale_torch as ts
from tempscale_torch.metrics import CalibrationMetrics

Function = Callable[[], Any]
measure_times = partial(measure_median_times, seconds_per_round=0.05)


def format_microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:,.0f} us"


def disable_triton(function: Function) -> Function:
    def call_without_triton() -> Any:
        os.environ["TEMPSCALE_TRITON"] = "0"
        try:
            return function()
        finally:
            del os.environ["TEMPSCALE_TRITON"]

    return call_without_triton


def print_comparison(name: str, function: Function, *peers: Function, note: str = "") -> None:
    """Print the time by default, the time without Triton, and each peer's time."""
    own_time, native_time, *peer_times = measure_times(function, disable_triton(function), *peers)
    comparisons = [format_comparison(peer_time, own_time) for peer_time in peer_times]
    print_row(name, format_time(own_time), format_time(native_time), *comparisons, *note.split())


def measure_replay_time(function: Callable[[Tensor], Any], batches: tuple[Tensor, ...]) -> float:
    """Return the mean time of a replay, over one graph per batch, in a loop that never syncs."""
    graphs = [torch.cuda.CUDAGraph() for _ in batches]
    for graph, batch in zip(graphs, batches, strict=True):
        function(batch)
        with torch.cuda.graph(graph):
            function(batch)
    graphs *= 128 // len(graphs)
    return measure_times(lambda: [graph.replay() for graph in graphs])[0] / len(graphs)


def time_sampling(name: str, logits: Tensor, batch_size: int, **options: Any) -> None:
    settings = {"temperature": 0.8, "top_p": 0.9, **options}
    log_prob_options = {
        key: settings.pop(key) for key in ("top_n", "log_prob_mode") if key in options
    }
    peer, batches = create_transformers_sampler(**settings), logits.split(batch_size)[:32]
    if "per-row" in name:
        settings = {
            key: torch.full((batch_size,), value, device="cuda") for key, value in settings.items()
        }
        settings["seed"] = torch.arange(batch_size, device="cuda")
    method = ts.sample_with_log_probs if log_prob_options else ts.sample
    method = partial(method, **settings, **log_prob_options)
    batch_cycle = itertools.cycle(batches)  # Averages over rows, and keeps the cache cold.

    def sample_next() -> Any:
        return method(next(batch_cycle))

    times = measure_times(sample_next, disable_triton(sample_next), lambda: peer(next(batch_cycle)))
    print_row(
        name, batch_size, *map(format_microseconds, [measure_replay_time(method, batches), *times])
    )


def benchmark_sampling() -> None:
    print_header("T 0.8, p 0.9", "batch", "CUDA graph", "eager", "without Triton", "transformers")
    float32_logits = create_language_model_logits(1024, 128256, "cuda")[0]
    logits = float32_logits.bfloat16()
    gpt2_logits = create_language_model_logits(1024, 50257, "cuda")[0].bfloat16()
    time_sampling("128k, bfloat16", logits, 32)
    for batch_size in (1, 256):
        time_sampling("128k, bfloat16", logits, batch_size)
        time_sampling("k 50", logits, batch_size, top_k=50)
        time_sampling("per-row settings and seeds", logits, batch_size, top_k=50)
        time_sampling("no filter", logits, batch_size, top_p=1.0)
        time_sampling("k 1,000", logits, batch_size, top_k=1000)
        for top_n, mode in [(5, "raw"), (5, "processed"), (64, "raw")]:
            time_sampling(
                f"top {top_n}, {mode}", logits, batch_size, top_n=top_n, log_prob_mode=mode
            )
        time_sampling("float32", float32_logits, batch_size)
        time_sampling("flat rows (randn)", torch.randn_like(logits), batch_size)
        time_sampling("50,257 tokens", gpt2_logits, batch_size)
    time_sampling("10 classes", 3 * torch.randn(4096, 10, device="cuda"), 4096)


def benchmark_log_probs() -> None:
    logits, tokens = create_language_model_logits(8192, 151936, "cuda", torch.bfloat16)
    leaf = logits.detach().requires_grad_()

    def gather_log_softmax(logits: Tensor, tokens: Tensor) -> Tensor:
        return logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]

    def compute_native_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = logits.log_softmax(1)
        return log_probs.gather(1, tokens[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1)

    def compute_gradient(method: Any) -> Any:
        outputs = method(leaf, tokens)
        loss = sum(map(torch.sum, outputs)) if isinstance(outputs, tuple) else outputs.sum()
        return torch.autograd.grad(loss, leaf)

    cases = {
        "log-probabilities": [ts.token_log_probs, gather_log_softmax],
        "with entropy": [partial(ts.token_log_probs, return_entropy=True), compute_native_entropy],
    }
    has_trl = find_spec("trl") is not None
    if has_trl:
        from trl.trainer import utils

        cases["log-probabilities"].append(utils.selective_log_softmax)
        cases["with entropy"].append(utils.selective_log_softmax_and_entropy)
    print_header("8,192 x 151,936", "default", "without Triton", "log_softmax", *["TRL"] * has_trl)
    for name, methods in cases.items():
        print_comparison(name, *(partial(method, logits, tokens) for method in methods))
        print_comparison(
            f"{name}, backward", *(partial(compute_gradient, method) for method in methods)
        )
    top_tokens = logits.topk(64).indices
    print_comparison(
        "64 tokens per row, backward",
        partial(compute_gradient, lambda logits, _: ts.token_log_probs(logits, top_tokens)),
        partial(compute_gradient, lambda logits, _: logits.log_softmax(1).gather(1, top_tokens)),
    )
    gpt2_batch = create_language_model_logits(8192, 50257, "cuda", torch.bfloat16)
    print_comparison(
        "50,257 tokens", *(partial(method, *gpt2_batch) for method in cases["log-probabilities"])
    )
    expected = gather_log_softmax(logits[:256].double(), tokens[:256])
    for method in cases["log-probabilities"]:
        error = (method(logits[:256], tokens[:256]) - expected).abs().max()
        print(f"Largest error of {method.__name__}: {error:.0e}")

    print_header("8,192 x 151,936", "default", "without Triton", "transformers' warpers")
    for name, settings in [("p 0.9", {"top_p": 0.9}), ("k 50, p 0.9", {"top_k": 50, "top_p": 0.9})]:
        peer = create_transformers_log_probs(1.0, **settings)
        print_comparison(
            name,
            partial(ts.token_log_probs, logits, tokens, **settings),
            lambda peer=peer: [*map(peer, logits.split(1024), tokens.split(1024))],
        )


@torch.no_grad()
def benchmark_scaling() -> None:
    scaler = ts.TemperatureScaler(temperature=1.5).cuda()
    print_header("bfloat16, 128,256 tokens", "default", "without Triton", "plain PyTorch")
    for row_count in (1, 256, 4096):
        logits = create_language_model_logits(row_count, 128256, "cuda", torch.bfloat16)[0]
        cases = {
            "scaler": (scaler, lambda logits: logits.float() / 1.5),
            "log_probs": (
                partial(ts.log_probs, temperature=1.5),
                lambda logits: (logits.float() / 1.5).log_softmax(1),
            ),
            "sampling_probs": (
                partial(ts.sampling_probs, temperature=1.5),
                lambda logits: (logits.float() / 1.5).softmax(1),
            ),
        }
        for name, methods in cases.items():
            print_comparison(
                f"{name}, {row_count:,} rows", *(partial(method, logits) for method in methods)
            )


def benchmark_fits() -> None:
    cases = {
        "5,000 x 10": create_classifier_logits(5000, 10, "cuda"),
        "256 x 1,000": create_classifier_logits(256, 1000, "cuda"),
        "50,000 x 1,000": create_classifier_logits(50000, 1000, "cuda"),
        "4,000,000 x 19": create_classifier_logits(4000000, 19, "cuda"),
        "4,096 x 128,256": create_language_model_logits(4096, 128256, "cuda"),
    }
    print_header("fit_temperature", "default", "without Triton", "autograd LBFGS", "error in T")
    for name, batch in cases.items():
        temperature = ts.fit_temperature(*batch).temperature
        error = abs(temperature / compute_exact_temperature(*batch, temperature) - 1)
        functions = partial(ts.fit_temperature, *batch), partial(fit_with_lbfgs, *batch)
        print_comparison(name, *functions, note=f"{error:.0e}")

    print_header("evaluate", "default", "without Triton", "torchmetrics' ECE, NLL and Brier")
    for name, batch in cases.items():
        peer = partial(evaluate_with_torchmetrics, *batch)
        print_comparison(name, partial(ts.evaluate, *batch), peer)
        print_comparison(
            f"{name}, update", partial(CalibrationMetrics().cuda().update, *batch), peer
        )


def benchmark_streams() -> None:
    logits, tokens = create_language_model_logits(4096, 128256, "cuda", torch.bfloat16)
    pixels, labels = create_classifier_logits(8 * 512 * 1024, 19, "cuda")
    images = pixels.view(8, 512, 1024, 19).movedim(-1, 1).contiguous(), labels.view(8, 512, 1024)
    has_next_token = torch.arange(4096) % 1024 < 1023
    cases = {
        "4,096 x 128,256, bfloat16": ({}, (logits, tokens), (logits, tokens)),
        "the same as 4 sequences, causal": (
            {"task": "causal_lm"},
            (logits.view(4, 1024, -1), tokens.roll(1).view(4, 1024)),
            (logits[has_next_token], tokens[has_next_token]),
        ),
        "8 x 19 x 512 x 1,024 pixels": ({"class_dim": 1}, images, (pixels, labels)),
    }
    print_header("one streamed batch", "fit", "without Triton", "evaluate", "error in T")
    for name, (options, batch, flat_batch) in cases.items():
        scaler, batches = (
            ts.TemperatureScaler(**options),
            [batch] * math.ceil(4e9 / batch[0].nbytes),
        )
        fit = partial(scaler.fit, batches)
        times = measure_times(fit, disable_triton(fit), partial(scaler.evaluate, batches))
        temperature = fit().temperature
        error = abs(temperature / compute_exact_temperature(*flat_batch, temperature) - 1)
        print_row(name, *(format_time(seconds / len(batches)) for seconds in times), f"{error:.0e}")


SECTIONS = {
    "sampling": benchmark_sampling,
    "log_probs": benchmark_log_probs,
    "scaling": benchmark_scaling,
    "fits": benchmark_fits,
    "streams": benchmark_streams,
}


def main() -> int:
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    exit_status = 0
    for name in sys.argv[1:] or SECTIONS:
        try:
            SECTIONS[name]()
        except Exception:  # The remaining sections still run.
            traceback.print_exc()
            exit_status = 1
        torch.cuda.empty_cache()
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
