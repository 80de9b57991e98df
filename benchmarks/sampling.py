"""`sample` beside transformers' warpers and llama.cpp's sampler, on the CPU.

LLAMA_PREFIX names an installation of llama.cpp, such as the one that this makes:

    micromamba create -p "$LLAMA_PREFIX" -c conda-forge 'llama.cpp=*=cpu*'
"""

import ctypes
import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def load_llama() -> ctypes.CDLL:
    prefix = os.environ["LLAMA_PREFIX"]
    with tempfile.TemporaryDirectory() as directory:
        source, library_path = (
            Path(__file__).with_name("llama_sampler.cpp"),
            f"{directory}/sampler.so",
        )
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lllama", f"-Wl,-rpath,{prefix}/lib"]
        subprocess.run(
            ["g++", "-O2", "-shared", "-fPIC", source, *flags, "-o", library_path], check=True
        )
        return ctypes.CDLL(library_path)


LLAMA = load_llama()  # Before torch, which would load an older C++ runtime.

import torch  # noqa: E402
from common import (  # noqa: E402
    compute_model_logits,
    create_transformers_sampler,
    extend_vocabulary,
    format_comparison,
    format_time,
    measure_median_times,
    print_header,
    print_row,
)

from tempscale_torch import sample, sample_with_log_probs  # noqa: E402


def sample_with_llama(
    logits: torch.Tensor, temperature: float, top_p: float, top_k: int | None
) -> None:
    tokens = (ctypes.c_int64 * len(logits))()
    settings = ctypes.c_float(temperature), ctypes.c_float(top_p), top_k or 0
    LLAMA.sample_rows(ctypes.c_void_p(logits.data_ptr()), *logits.shape, *settings, tokens)


def cycle_batches(
    function: Callable[[torch.Tensor], Any], logits: torch.Tensor, batch_size: int
) -> Any:
    """Return a function that processes the next batch at each call, to average over rows."""
    batches = itertools.cycle(logits.split(batch_size))
    return lambda: function(next(batches))


def print_comparison(
    name: str,
    logits: torch.Tensor,
    batch_size: int,
    temperature: float,
    top_p: float,
    top_k: int | None = None,
    /,
    **options: Any,
) -> None:
    settings = {"temperature": temperature, "top_p": top_p, "top_k": top_k, **options}
    functions = [
        lambda batch: sample(batch, **settings),
        create_transformers_sampler(temperature, top_p, top_k),
    ]
    if logits.dtype == torch.float32 and not options:
        functions.append(lambda batch: sample_with_llama(batch, temperature, top_p, top_k))
    own_time, *peer_times = measure_median_times(
        *(cycle_batches(function, logits, batch_size) for function in functions)
    )
    print_row(
        name,
        batch_size,
        format_time(own_time),
        *[*(format_comparison(peer_time, own_time) for peer_time in peer_times), ""][:2],
    )


def print_log_prob_overhead(name: str, logits: torch.Tensor, **options: Any) -> None:
    settings = {"temperature": 0.8, "top_p": 0.9, **options}
    functions = [partial(sample, **settings)] + [
        partial(sample_with_log_probs, top_n=5, log_prob_mode=mode, **settings)
        for mode in ("raw", "processed")
    ]
    sample_time, *times = measure_median_times(
        *(cycle_batches(function, logits, 32) for function in functions)
    )
    print_row(
        name, format_time(sample_time), *(format_comparison(time, sample_time) for time in times)
    )


def main() -> None:
    torch.manual_seed(0)
    row_indices = torch.randperm(1024)[:256]
    gpt_logits = compute_model_logits("distilbert/distilgpt2")[0][row_indices]
    smol_logits = compute_model_logits("HuggingFaceTB/SmolLM2-135M-Instruct")[0][row_indices]
    extended_logits = extend_vocabulary(smol_logits, 128256)

    print_header("logits (T 0.8, p 0.9)", "batch", "sample", "transformers", "llama.cpp")
    for name, logits in [
        ("distilgpt2", gpt_logits),
        ("SmolLM2", smol_logits),
        ("128k", extended_logits),
    ]:
        for top_k, batch_size in itertools.product([None, 50], [1, 32]):
            print_comparison(
                f"{name}, k 50" if top_k else name, logits, batch_size, 0.8, 0.9, top_k
            )

    print_header("top-5 log-probabilities, batch 32", "sample", "raw", "processed")
    for name, logits in [("distilgpt2", gpt_logits), ("128k", extended_logits)]:
        print_log_prob_overhead(name, logits)
        print_log_prob_overhead(f"{name}, k 50", logits, top_k=50)

    print_header("case (distilgpt2)", "batch", "sample", "transformers", "llama.cpp")
    for batch_size in (1, 32):
        print_comparison("T 1.5, p 0.99", gpt_logits, batch_size, 1.5, 0.99)
        print_comparison("p 0.1", gpt_logits, batch_size, 0.8, 0.1)
        print_comparison("uniform rows", torch.zeros_like(gpt_logits), batch_size, 0.8, 0.9)
        print_comparison("bfloat16", gpt_logits.bfloat16(), batch_size, 0.8, 0.9)
        print_comparison(
            "temperature last", gpt_logits, batch_size, 0.8, 0.9, order="temperature_last"
        )
    row_settings = {
        "temperature": torch.linspace(0.5, 1.2, 32),
        "top_p": torch.linspace(0.95, 0.7, 32),
        "top_k": torch.arange(32) % 2 * 50,
        "seed": torch.arange(32),
    }
    print_comparison("per-row settings and seeds", gpt_logits, 32, 0.8, 0.9, **row_settings)
    print_comparison("large batch", gpt_logits, 256, 0.8, 0.9)
    for batch_size in (1, 32, 4096):
        print_comparison("10 classes", 3 * torch.randn(4096, 10), batch_size, 0.8, 0.9)


if __name__ == "__main__":
    main()
