"""The host time of an eager `sample` on the kernels, up to the launch. It needs no GPU.

A fake Triton driver compiles for sm_90 and launches nothing, and CPU tensors replace CUDA tensors.
The baseline launches through Triton's argument specialization instead of the cached kernels.
"""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton
from common import measure_median_times, print_header, print_row
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from tempscale_torch import devices, sample
from tempscale_torch.triton_utils import CachedKernel, launch_kernel


class FakeDriver:
    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def skip_module_load(kernel: Any) -> None:
    kernel._run = lambda *_: None


def launch_uncached(kernel: Any, device_index: int, program_count: int, arguments: Any) -> None:
    launch_kernel(kernel._kernel, program_count, *arguments, **kernel._options)


def main() -> None:
    triton.runtime.driver.set_active(FakeDriver())
    CompiledKernel._init_handles = skip_module_load
    devices.should_use_triton = lambda *_, **__: True
    logits, values = torch.zeros(1, 128256, dtype=torch.bfloat16), torch.full((1,), 0.9)
    cases = {
        "T 0.8, top-p 0.9": {"temperature": 0.8, "top_p": 0.9},
        "per-row settings and seeds": {
            "temperature": values,
            "top_p": values,
            "seed": values.long(),
        },
    }
    print_header(f"Triton {triton.__version__}", "sample", "without cached kernels")
    with (  # As on CUDA, nothing reads the settings or the tokens.
        patch("tempscale_torch.sampling.functional.can_read_without_sync", lambda _: False),
        patch("tempscale_torch.sampling.settings.can_read_without_sync", lambda _: False),
    ):
        for name, settings in cases.items():
            function = partial(sample, logits, **settings)
            times = measure_median_times(function)
            with patch.object(CachedKernel, "launch", launch_uncached):
                times += measure_median_times(function)
            print_row(name, *(f"{1e6 * seconds:.0f} us" for seconds in times))


if __name__ == "__main__":
    main()
