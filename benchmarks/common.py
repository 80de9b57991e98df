"""Timing, table output, inputs and baselines shared by the benchmarks."""

import os
import statistics
import time
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F


def get_data_directory() -> Path:
    """Return the directory that contains logits/*.npz and text/wikitext2_valid.txt."""
    return Path(os.environ["TEMPSCALE_DATA"])


def import_probmetrics(module_name: str) -> ModuleType:
    """Import a submodule of probmetrics, such as "calibrators".

    Its dependency torchmin decorates functions with `torch.jit.script`, which torch 2.16 lacks. An
    identity decorator replaces it during the import, so those functions run eagerly.
    """
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        return import_module(f"probmetrics.{module_name}")


def measure_median_times(
    *functions: Callable[[], Any], seconds_per_round: float = 0.3, round_count: int = 3
) -> list[float]:
    """Return the median seconds per call of each function, after one warm-up call.

    The functions are interleaved in rounds, so that changes in machine load affect them equally.
    """
    durations: list[list[float]] = [[] for _ in functions]
    for function in functions:
        function()
    for _ in range(round_count):
        for function, function_durations in zip(functions, durations, strict=True):
            start = end = time.perf_counter()
            deadline = start + seconds_per_round
            while end < deadline:
                function()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                start, end = end, time.perf_counter()
                function_durations.append(end - start)
    return list(map(statistics.median, durations))


def format_time(seconds: float) -> str:
    """Format a duration in milliseconds."""
    return f"{1e3 * seconds:,.0f} ms" if seconds >= 0.1 else f"{1e3 * seconds:.3g} ms"


def format_comparison(peer_seconds: float, library_seconds: float) -> str:
    """Format a peer's time and its ratio to this library's time."""
    ratio = peer_seconds / library_seconds
    return f"{format_time(peer_seconds)} ({ratio:.{1 if ratio >= 2 else 2}f}x)"


def print_header(*column_names: str) -> None:
    """Print the torch version, the thread count and the header of a Markdown table."""
    print(f"\ntorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def create_classifier_logits(
    row_count: int, class_count: int, device: str = "cpu"
) -> tuple[Tensor, Tensor]:
    """Return synthetic logits whose optimal temperature is 1.7, and their targets."""
    generator = torch.Generator(device).manual_seed(0)
    logits = 3 * torch.randn(row_count, class_count, generator=generator, device=device)
    noise = torch.empty_like(logits).exponential_(generator=generator).log_()
    return 1.7 * logits, (logits - noise).argmax(1)


def create_language_model_logits(
    row_count: int, vocabulary_size: int, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """Return synthetic logits that resemble a language model's, and tokens sampled at T = 1.

    Token frequencies follow Zipf's law, and the entropy varies between rows. At T = 0.8 and
    top_p = 0.9 the median nucleus has about 20 tokens and one in ten has over 200, as with
    distilgpt2 on WikiText-2.
    """
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.empty(row_count, vocabulary_size, dtype=dtype, device=device)
    log_frequency = -0.9 * torch.arange(20, vocabulary_size + 20, device=device).log()
    tokens = []
    for chunk in logits.split(256):
        noise = torch.randn(chunk.shape, generator=generator, device=device)
        noise_scale = 2.8 + 3.2 * torch.rand(len(chunk), 1, generator=generator, device=device)
        chunk.copy_(10 + log_frequency + noise_scale * noise)
        tokens.append((chunk - noise.exponential_(generator=generator).log_()).argmax(1))
    return logits, torch.cat(tokens)


def load_model_and_tokens(
    model_name: str, token_count: int, sequence_length: int
) -> tuple[Any, Tensor]:
    """Return a pretrained model, and `token_count` WikiText-2 tokens as `(-1, sequence_length)`."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = (get_data_directory() / "text/wikitext2_valid.txt").read_text(encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    input_ids = tokenizer(text[: 8 * token_count], verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    return model, torch.tensor(input_ids[:token_count]).view(-1, sequence_length)


def compute_model_logits(model_name: str) -> tuple[Tensor, Tensor]:
    """Return 1,024 rows of a pretrained language model's logits, and the next tokens."""
    model, input_ids = load_model_and_tokens(model_name, 4 * 257, 257)
    with torch.no_grad():
        return model(input_ids[:, :-1]).logits.flatten(0, 1), input_ids[:, 1:].flatten()


def extend_vocabulary(logits: Tensor, vocabulary_size: int) -> Tensor:
    """Extend each row, to at most 4 times its size, with permuted copies of lower probability."""
    tails = logits.flip(1) - 4, logits.roll(999, 1) - 6, logits.roll(77, 1) - 8
    return torch.cat([logits, *tails], 1)[:, :vocabulary_size].contiguous()


def fit_with_lbfgs(
    logits: Tensor, target: Tensor, loss_function: Callable[..., Tensor] = F.cross_entropy
) -> float:
    """Fit the temperature by the usual baseline: autograd and LBFGS on its logarithm."""
    log_temperature = torch.zeros(1, device=logits.device, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_temperature], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = loss_function(logits / log_temperature.exp(), target)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return log_temperature.exp().item()


def compute_exact_temperature(logits: Tensor, target: Tensor, initial_temperature: float) -> float:
    """Return the float64 optimum, by three Newton steps from a nearby `initial_temperature`."""
    logits, inverse_temperature = logits.double(), 1 / initial_temperature
    target_logit_sum = logits.gather(1, target[:, None]).sum()
    for _ in range(3):
        probs = (inverse_temperature * logits).softmax(1)
        mean_logit = (probs * logits).sum(1, keepdim=True)
        curvature = (probs * (logits - mean_logit) ** 2).sum()
        inverse_temperature -= ((mean_logit.sum() - target_logit_sum) / curvature).item()
    return 1 / inverse_temperature


def evaluate_with_torchmetrics(logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """Return torchmetrics' ECE, and the NLL and Brier score from native PyTorch operations."""
    from torchmetrics.functional.classification import multiclass_calibration_error

    probs = logits.softmax(1)
    brier = (probs.square().sum(1) - 2 * probs.gather(1, target[:, None])[:, 0] + 1).mean()
    ece = multiclass_calibration_error(probs, target, logits.shape[1])
    return ece, F.cross_entropy(logits, target), brier


def _compose_warpers(
    temperature: float, top_p: float, top_k: int | None
) -> Callable[[Tensor], Tensor]:
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers = [TemperatureLogitsWarper(temperature)] if temperature != 1 else []
    warpers += [TopKLogitsWarper(top_k)] if top_k else []
    warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    return lambda logits: reduce(lambda scores, warp: warp(None, scores), warpers, logits.float())


def create_transformers_sampler(
    temperature: float, top_p: float, top_k: int | None = None
) -> Callable[[Tensor], Tensor]:
    """Return a function that samples from one step's logits as transformers' `generate` does."""
    warp = _compose_warpers(temperature, top_p, top_k)
    return lambda logits: torch.multinomial(warp(logits).softmax(-1), 1)


def create_transformers_log_probs(
    temperature: float, top_p: float, top_k: int | None = None
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function that computes token log-probabilities after transformers' warpers."""
    warp = _compose_warpers(temperature, top_p, top_k)
    return lambda logits, tokens: warp(logits).log_softmax(1).gather(1, tokens[:, None])[:, 0]
