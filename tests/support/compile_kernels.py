"""Compiles every kernel launch without a GPU. tests/test_triton.py runs this script.

    python tests/support/compile_kernels.py 80 90

The launches come from the library's own code on meta tensors, which also shows that it reads no
value. It asserts that no kernel uses atomics or exceeds its spill limit, that a new setting
value compiles no kernel, and that a cached launch uses the kernel that Triton would select. It
prints Triton's version and the number of compiled kernels.
"""

import subprocess
import sys
import tempfile
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget

from tempscale_torch import (
    devices,
    sample,
    sample_with_log_probs,
    sampling_probs,
    scaling_triton,
    token_log_probs,
)
from tempscale_torch.data.block import Block
from tempscale_torch.data.moments import compute_row_moments
from tempscale_torch.data.row_chunk import iterate_chunks
from tempscale_torch.data.rows import build_rows
from tempscale_torch.evaluation.metric_terms import compute_chunk_terms
from tempscale_torch.sampling.settings import RAW_SETTINGS
from tempscale_torch.sampling.triton import launch
from tempscale_torch.triton_utils import CachedKernel, launch_kernel

VOCAB_SIZE = 128256
SETTING_VALUES = [
    {"temperature": 0},
    {"temperature": -0.0, "top_p": 0},
    {"temperature": 1e-320, "top_k": 50},
    {"temperature": 1e300, "top_k": -1, "min_p": 1},
    {"top_k": 1, "top_p": None, "min_p": 0.1},
    {"top_k": 2**40, "order": "temperature_last"},
]
SEED_VALUES = [{"seed": 0}, {"seed": 1, "offset": 1}, {"seed": 2**40, "offset": 2**35}]
SEED_VALUES += [{"seed": 2**64 - 1}, {"seed": [1, None, 3], "offset": [16, 0, 1]}]

compiled_binaries, original_run = set(), triton.JITFunction.run
selected_kernels = {}


class FakeDriver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps one cache per device.

    def get_current_stream(self, device):
        return 0


def count_spill_stores(cubin):
    """Return the number of instructions that store a register to local memory."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        machine_code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file.name])
    assert b"LDG" in machine_code
    return machine_code.count(b"STL")


def compile_without_launch(kernel, logits, *args, grid, warmup, **kwargs):
    assert all(arg.is_meta for arg in (logits, *args) if isinstance(arg, torch.Tensor))
    assert kwargs["enable_fp_fusion"]
    compiled = original_run(kernel, logits, *args, grid=grid, warmup=True, **kwargs)
    if compiled.hash not in compiled_binaries:
        assert "atom." not in compiled.asm["ptx"] and "red.global" not in compiled.asm["ptx"]
        if logits.shape[-1] == VOCAB_SIZE:
            # `sample_kernel` is at its register limit. With log-probabilities it has two parts.
            max_spill_count = 0
            if kernel.fn.__name__ == "sample_kernel":
                has_log_probs = "fp32" in compiled.src.signature["log_probs_ptr"]
                max_spill_count = 32 if has_log_probs else 4
            spill_count = count_spill_stores(compiled.asm["cubin"])
            assert spill_count <= max_spill_count, (kernel, logits.dtype, spill_count)
        compiled_binaries.add(compiled.hash)
    return compiled


def verify_cached_launch(cached_kernel, device_index, program_count, arguments):
    kernel, options = cached_kernel._kernel, cached_kernel._options
    compiled = launch_kernel(kernel, program_count, *arguments, **options)
    assert selected_kernels.setdefault(cached_kernel, compiled) is compiled, arguments


def launch_sampling_kernels(logits, seed=None, offset=0, top_n=1, raw=False, **settings):
    tokens = torch.empty(logits.shape[:-1], dtype=torch.long)
    sample(logits, **settings, seed=seed, offset=offset)
    options = {"top_n": top_n, "log_prob_mode": "raw" if raw else "processed"}
    sample_with_log_probs(logits, **settings, **options, seed=seed, offset=offset)
    token_log_probs(logits, tokens, **settings, ignore_index=top_n)
    sampling_probs(logits, **settings)


def launch_training_kernels(logits, return_entropy=True):
    tokens = torch.empty(logits.shape[:-1], dtype=torch.long)
    _, _, statistics = launch.compute_log_probs(
        logits, tokens.view(-1, 1), RAW_SETTINGS, 0, return_entropy
    )
    grad = torch.empty(tokens.numel(), 1)
    grad_entropy = grad[:, 0] if return_entropy else None
    launch.compute_log_probs_backward(
        logits, tokens.view(-1, 1), statistics, grad, grad_entropy, 0, True, return_entropy
    )


def create_block(logits, has_index=False):
    row_values = torch.empty(logits.shape[:-1].numel())
    return Block(logits, row_values, row_values, index=row_values.long() if has_index else None)


def launch_metric_kernel(logits, task="multiclass", ignore_index=-100, beta=1.0, bin_count=15):
    target = logits if task == "multilabel" else torch.empty(logits.shape[:-1], dtype=torch.long)
    (chunk,) = iterate_chunks(build_rows(logits, target, task, -1, ignore_index))
    compute_chunk_terms(chunk, ignore_index, beta, bin_count, use_kernel=True)


def assert_new_values_compile_nothing():
    logits = torch.empty(3, VOCAB_SIZE, dtype=torch.bfloat16)
    kernel_count = len(compiled_binaries)
    for options in [*SETTING_VALUES, *SEED_VALUES, {"top_n": 64, "raw": True}, {"top_n": 0}]:
        launch_sampling_kernels(logits, **options)
    for row_count in (1, 16):
        launch_sampling_kernels(torch.empty(row_count, VOCAB_SIZE, dtype=torch.bfloat16))
    for ignore_index, beta, bin_count in [(None, 0.0, 1), (1, 1e30, 16), (2**40, 2.0, 100000)]:
        launch_metric_kernel(logits, "multiclass", ignore_index, beta, bin_count)
    assert len(compiled_binaries) == kernel_count


def compile_all_kernels(is_exhaustive):
    for dtype in (torch.bfloat16, torch.float32):
        logits = torch.empty(3, VOCAB_SIZE, dtype=dtype)
        launch_sampling_kernels(logits, top_p=0.9)
        launch_training_kernels(logits)
        launch_training_kernels(logits, return_entropy=False)
        compute_row_moments(create_block(logits), [0.5] * 9, 3)
        launch_metric_kernel(logits)
        scaling_triton._launch_divide(logits, torch.tensor(2.0, device="cpu"), None)
        scaling_triton._launch_divide(logits, torch.empty(()), torch.empty(3, 1))
        block = create_block(logits, has_index=True)
        compute_row_moments(block, [0.5], 7, non_max_beta=1.0)
        compute_row_moments(block, non_max_beta=1.0, predict=True)
    assert_new_values_compile_nothing()
    if not is_exhaustive:
        return
    compute_row_moments(block, [0.5], 5, dtype=torch.float64)
    launch_metric_kernel(torch.empty(300, 19))
    launch_metric_kernel(torch.empty(300, 19), "multilabel")
    # Triton converts arguments that equal 1 to constants, and 3.6 cannot compile short scans.
    for vocab_size in (1, 2, 3072, 50257, 262144):
        logits = torch.empty(3, vocab_size, dtype=torch.bfloat16)
        launch_sampling_kernels(logits)
        launch_training_kernels(logits)
        compute_row_moments(create_block(logits), [0.5] * 9, 3)
    sample(torch.empty(3, 3088, dtype=torch.bfloat16)[:, 1:3073])  # A misaligned view.
    sample(torch.empty(3, 3088, dtype=torch.bfloat16)[:, :3072])
    values = torch.empty(3, 5)
    settings = {"temperature": values, "top_k": values.long(), "top_p": values.half()}
    logits = torch.empty(3, 700, 5, dtype=torch.float16).mT
    launch_sampling_kernels(
        logits, **settings, min_p=values, seed=values.int(), offset=values.int()
    )
    compute_row_moments(create_block(logits), [0.5] * 9, 3)


if __name__ == "__main__":
    warnings.simplefilter("error", FutureWarning)
    triton.JITFunction.run, CachedKernel.launch = compile_without_launch, verify_cached_launch
    devices.should_use_triton = lambda *_, **__: True
    for architecture in map(int, sys.argv[1:]):
        triton.runtime.driver.set_active(FakeDriver(architecture))
        selected_kernels.clear()
        with torch.device("meta"):
            compile_all_kernels(is_exhaustive=architecture == 90)
    print(triton.__version__, len(compiled_binaries))
