"""Device transfers, host synchronization, and the choice between Triton and PyTorch."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

_PROXY_MODE_KEY = torch._C._TorchDispatchModeKey.PROXY
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Below this element count, the time of an operation is its fixed overhead.
_MIN_INSPECTED_ELEMENT_COUNT = 1 << 13


def can_read_without_sync(values: Tensor) -> bool:
    """Return whether Python can branch on `values` with no host sync and no graph break."""
    return values.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def can_inspect_values(values: Tensor) -> bool:
    """Return whether Python can branch on `values`, which excludes subclasses and `vmap`."""
    is_readable = type(values) is Tensor and can_read_without_sync(values)
    return is_readable and torch.func.debug_unwrap(values) is values


def should_inspect_values(values: Tensor) -> bool:
    """Return whether reading `values` in order to skip an operation is possible and faster."""
    return can_inspect_values(values) and values.numel() >= _MIN_INSPECTED_ELEMENT_COUNT


def copy_to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor to `device` without a host sync."""
    if not values.is_cpu or device.type == "cpu":
        return values.to(device)
    # CUDA reads pinned memory later, when the caller may have modified it. A clone is not pinned.
    return values.clone().to(device, non_blocking=True)


def create_tensor_like(template: Tensor, numbers: Any) -> Tensor:
    """Return `template.new_tensor(numbers)` without the host sync that it causes on CUDA."""
    values = torch.tensor(numbers, dtype=template.dtype, device="cpu")
    return values.to(template.device, non_blocking=True)


def preserve_precision(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap a `Module._apply` conversion so that it changes the device but never downcasts."""

    def convert_without_downcast(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return tensor.to(converted.device) if converted.itemsize < tensor.itemsize else converted

    return convert_without_downcast


def should_use_triton(
    logits: Tensor, min_element_count: int = 0, *, required: bool = False
) -> bool:
    """Return whether a Triton kernel processes `logits`.

    Args:
        min_element_count: Smaller logits use PyTorch, unless `TEMPSCALE_TRITON=1`.
        required: The caller passed `backend="triton"`, so raise instead of returning False.
    """
    if required:
        if logits.dtype not in KERNEL_DTYPES:
            raise ValueError(f"backend='triton' supports {KERNEL_DTYPES}, got {logits.dtype}")
        if not logits.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(f"backend='triton' needs logits on a CUDA device, got {logits.device}")
        if failure := _probe_triton(logits.get_device()):
            raise failure.error_type(f"backend='triton' cannot run: {failure.cause}")
        return True
    if not logits.is_cuda or logits.dtype not in KERNEL_DTYPES:
        return False
    if type(logits) is FakeTensor or torch._C._get_dispatch_mode(_PROXY_MODE_KEY) is not None:
        return False  # A fake tensor has no memory, and `make_fx` would not record a launch.
    setting = os.environ.get("TEMPSCALE_TRITON", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"TEMPSCALE_TRITON must be 0, 1 or unset, got {setting!r}")
    if setting == "0" or (setting == "" and logits.numel() < min_element_count):
        return False
    failure = _probe_triton(logits.get_device())
    if failure and failure.is_fixable:
        _warn_once(failure.cause)
    return not failure


class _TritonFailure(NamedTuple):
    cause: str
    is_fixable: bool = True
    error_type: type[Exception] = RuntimeError


@cache
def _probe_triton(device_index: int) -> _TritonFailure | None:
    """Return why the kernels cannot run on a device, or None. The CPU has index -1."""
    if device_index >= 0 and torch.version.hip:
        return _TritonFailure("the kernels do not support ROCm", is_fixable=False)
    if device_index >= 0 and (major := torch.cuda.get_device_capability(device_index)[0]) < 8:
        cause = f"the kernels need compute capability 8.0, and the device has {major}.x"
        return _TritonFailure(cause, is_fixable=False)
    try:
        triton = import_module("triton")
    except ImportError:
        cause = "Triton is not installed (pip install triton, Linux only)"
        return _TritonFailure(cause, sys.platform == "linux", ImportError)
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if device_index >= 0 and not any(map(shutil.which, compilers)):
        return _TritonFailure("Triton needs a C compiler: install gcc or clang, or set CC")
    if not triton.knobs.runtime.interpret:
        try:  # Builds Triton's driver module, which needs the Python headers and libcuda.
            triton.runtime.driver.active.get_current_target()
        except Exception as error:
            return _TritonFailure(f"Triton cannot build its driver (is Python.h missing?): {error}")
    return None


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"CUDA logits use the slower PyTorch path, because {cause}. "
        "Set TEMPSCALE_TRITON=0 to disable this warning",
        RuntimeWarning,
        stacklevel=2,
    )
