"""`token_log_probs` beside TRL and transformers, on the CPU: time, error and peak memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import (
    compute_model_logits,
    create_transformers_log_probs,
    extend_vocabulary,
    format_comparison,
    format_time,
    measure_median_times,
    print_header,
    print_row,
)
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import selective_log_softmax, selective_log_softmax_and_entropy

from tempscale_torch import token_log_probs

Method = Callable[[Tensor, Tensor], Any]


def measure_peak_megabytes(function: Callable[[], Any]) -> float:
    """Return how far a call raises the process's resident memory. Linux only."""

    def read_status(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    baseline = read_status("VmRSS:")
    function()
    return read_status("VmHWM:") - baseline


def bind_inputs(
    method: Method, logits: Tensor, tokens: Tensor, backward: bool
) -> Callable[[], Any]:
    if not backward:
        return partial(method, logits, tokens)
    leaf = logits.detach().requires_grad_()

    def compute_gradient() -> Any:
        outputs = method(leaf, tokens)
        loss = sum(map(torch.sum, outputs)) if isinstance(outputs, tuple) else outputs.sum()
        return torch.autograd.grad(loss, leaf)

    return compute_gradient


def measure_error(method: Method, logits: Tensor, tokens: Tensor, top_p: float) -> float:
    """Return the largest error against float64 over 128 rows."""
    exact_logits, tokens = logits[:128].double(), tokens[:128]
    if top_p < 1:
        descending = exact_logits.sort(descending=True).values
        last_index = (descending.softmax(1).cumsum(1)[:, :-1] < top_p - 1e-6).sum(1, keepdim=True)
        exact_logits[exact_logits < descending.gather(1, last_index)] = -torch.inf
    expected = exact_logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
    errors = method(logits[:128], tokens) - expected
    return errors.nan_to_num(0, torch.inf, torch.inf).abs().max().item()


def compare_log_probs(
    name: str, logits: Tensor, tokens: Tensor, backward: bool = False, top_p: float = 1.0
) -> None:
    peer = create_transformers_log_probs(1.0, top_p) if top_p < 1 else selective_log_softmax
    methods = partial(token_log_probs, top_p=top_p), peer
    functions = [bind_inputs(method, logits, tokens, backward) for method in methods]
    own_time, peer_time = measure_median_times(*functions)
    errors = "; ".join(f"{measure_error(method, logits, tokens, top_p):.0e}" for method in methods)
    peaks = "; ".join(f"{measure_peak_megabytes(function):,.0f}" for function in functions)
    print_row(name, format_time(own_time), format_comparison(peer_time, own_time), errors, peaks)


def compare_entropy(name: str, logits: Tensor, tokens: Tensor, backward: bool) -> None:
    with_entropy = partial(token_log_probs, return_entropy=True)
    methods = with_entropy, token_log_probs, selective_log_softmax_and_entropy
    functions = [bind_inputs(method, logits, tokens, backward) for method in methods]
    own_time, base_time, peer_time = measure_median_times(*functions)
    peaks = "; ".join(f"{measure_peak_megabytes(function):,.0f}" for function in functions[::2])
    overhead, comparison = f"{own_time / base_time:.2f}", format_comparison(peer_time, own_time)
    print_row(name, format_time(own_time), overhead, comparison, peaks)


def compare_chunked_head() -> None:
    """Measure the training step of docs/sampling.md, with distilgpt2's shapes."""
    head = torch.nn.Linear(768, 50257, bias=False).requires_grad_(False)
    hidden_states, tokens = (
        torch.randn(2048, 768, requires_grad=True),
        torch.randint(50257, (2048,)),
    )

    def compute_loss(hidden_states: Tensor, tokens: Tensor) -> Tensor:
        return sum(token_log_probs(head(hidden_states), tokens, return_entropy=True)).sum()

    def compute_chunked_loss(hidden_states: Tensor, tokens: Tensor) -> Tensor:
        chunks = zip(hidden_states.split(256), tokens.split(256), strict=True)
        return sum(checkpoint(compute_loss, *chunk, use_reentrant=False) for chunk in chunks)

    def compute_trl_loss(hidden_states: Tensor, tokens: Tensor) -> Tensor:
        return sum(selective_log_softmax_and_entropy(head(hidden_states), tokens)).sum()

    print_header("2,048 x 768 hidden states", "chunks of 256 rows", "all rows", "TRL, all rows")
    compute_chunked_loss(hidden_states[:8], tokens[:8]).backward()  # Runs the lazy imports.
    functions = [
        bind_inputs(method, hidden_states, tokens, backward=True)
        for method in (compute_chunked_loss, compute_loss, compute_trl_loss)
    ]
    print_row("peak MB", *(f"{measure_peak_megabytes(function):,.0f}" for function in functions))


def main() -> None:
    compare_chunked_head()
    smol_logits, smol_tokens = compute_model_logits("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, logits, tokens in [
        ("1,024 x 50,257 (distilgpt2)", *compute_model_logits("distilbert/distilgpt2")),
        ("512 x 151,936", extend_vocabulary(smol_logits[:512], 151936), smol_tokens[:512]),
    ]:
        cases = [
            (f"{dtype}{', with backward' * backward}", logits.to(getattr(torch, dtype)), backward)
            for dtype in ("float32", "bfloat16")
            for backward in (False, True)
        ]
        print_header(name, "token_log_probs", "peer", "largest errors", "peak MB")
        for case_name, case_logits, backward in cases:
            compare_log_probs(case_name, case_logits, tokens, backward)
        compare_log_probs("float32, top-p 0.9", logits, tokens, top_p=0.9)
        print_header(name, "with entropy", "over no entropy", "TRL", "peak MB")
        for case_name, case_logits, backward in cases:
            compare_entropy(case_name, case_logits, tokens, backward)


if __name__ == "__main__":
    main()
