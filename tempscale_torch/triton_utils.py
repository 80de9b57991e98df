"""Row addressing and kernel launching, shared by all Triton kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INF = tl.constexpr(float("inf"))


def get_view_arguments(logits: Tensor) -> tuple[Tensor, tuple[int, ...], tuple[int, ...]]:
    """Return the first three arguments of every kernel, for `(..., C)` logits of two or more axes.

    The size of the first axis is omitted, so that a new batch size compiles no kernel.
    """
    return logits, tuple(logits.shape[1:]), logits.stride()


@triton.jit
def get_row_ptr(
    logits_ptr: tl.tensor, sizes: tl.tuple, strides: tl.tuple, row_index: tl.tensor
) -> tl.tensor:
    """Return the address of a row, where `row_index` indexes the flattened leading axes."""
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        logits_ptr += (row_index % sizes[axis - 1]).to(tl.int64) * strides[axis]
        row_index //= sizes[axis - 1]
    return logits_ptr + row_index.to(tl.int64) * strides[0]


def launch_kernel(
    kernel: Any, program_count: int, logits: Tensor, *arguments: Any, **options: Any
) -> Any:
    """Launch `kernel` on the device of its first argument, and return the compiled kernel."""
    with torch.cuda.device(logits.get_device()):  # A no-op for the interpreter's CPU tensors.
        return kernel[(program_count,)](logits, *arguments, enable_fp_fusion=True, **options)


class CachedKernel:
    """A kernel whose launches all have one specialization, which the caller guarantees.

    Triton derives the specialization from every argument at every launch, which takes several times
    as long as the launch itself. This class does so once, and then launches the compiled kernel.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._kernel, self._options = kernel, options
        self._compiled_kernel: Any = None  # It remains None in the interpreter.

    def launch(self, device_index: int, program_count: int, arguments: tuple[Any, ...]) -> None:
        """Launch the kernel. `arguments` includes its compile-time constants."""
        is_current_device = device_index < 0 or device_index == torch.cuda.current_device()
        if is_current_device and self._compiled_kernel is not None:
            self._compiled_kernel[program_count, 1, 1](*arguments)
        else:
            self._compiled_kernel = launch_kernel(
                self._kernel, program_count, *arguments, **self._options
            )
