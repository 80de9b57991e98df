"""Mask values, compute dtypes and numerical constants."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .devices import can_inspect_values

Float64Array = NDArray[np.float64]

NORMAL_QUANTILE_95 = 1.959963984540054  # The 97.5 % quantile, for two-sided 95 % intervals.
LOG2_E = 1 / math.log(2)
# A float64 `log_softmax` has an absolute error of 1e-16, so it is exact in float32 below this.
MAX_ACCURATE_LOG_PROB = -1e-8
# A larger sum of softmax terms loses at most one digit to the maximum's term of 1.
MIN_ACCURATE_TERM_SUM = 1.1

# -1e9 rounded to bfloat16, so that a mask value remains one after a cast to that dtype.
MASK_THRESHOLD = -998244352.0
_FLOAT16_MASK_THRESHOLD = torch.finfo(torch.float16).min
_MIN_UNMASKED_LOGITS = {
    torch.float16: _FLOAT16_MASK_THRESHOLD + 2.0**-8,
    torch.float32: MASK_THRESHOLD + 2.0**6,
    torch.float64: MASK_THRESHOLD + 2.0**-23,
}


def get_min_exponent(dtype: torch.dtype) -> float:
    """Return the base-2 exponent below which a softmax term is treated as 0.

    Such a term is negligible relative to the largest term, which is 1. Dropping it avoids
    subnormal numbers, which are three times slower on a CPU.
    """
    return -1000.0 if dtype == torch.float64 else -110.0


def get_mask_threshold(dtype: torch.dtype) -> float:
    """Return the largest logit of `dtype` that denotes a masked class."""
    return _FLOAT16_MASK_THRESHOLD if dtype == torch.float16 else MASK_THRESHOLD


def get_min_unmasked_logit(dtype: torch.dtype) -> float:
    """Return the smallest value of the compute dtype that exceeds `get_mask_threshold(dtype)`."""
    return _MIN_UNMASKED_LOGITS.get(dtype, _MIN_UNMASKED_LOGITS[torch.float32])


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for arithmetic on logits of `dtype`: float32 or float64."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def replace_mask_values(logits: Tensor, mask_threshold: float = MASK_THRESHOLD) -> Tensor:
    """Return a copy of `logits` with -inf in place of every value at or below `mask_threshold`."""
    if torch.jit.is_tracing():  # The legacy ONNX exporter does not support `threshold`.
        return logits.masked_fill(logits <= mask_threshold, -math.inf)
    return torch.threshold(logits, mask_threshold, -math.inf)


def cast_to_compute_dtype(logits: Tensor) -> Tensor:
    """Cast `logits` to their compute dtype, so that masked classes remain masked."""
    if logits.dtype == torch.float16:  # Its mask value is an ordinary logit in float32.
        return replace_mask_values(logits, _FLOAT16_MASK_THRESHOLD).float()
    return logits if logits.dtype in (torch.float32, torch.float64) else logits.float()


def is_known_unmasked(logits: Tensor) -> bool:
    """Return True if the values can be inspected and none is masked.

    Reading the logits costs half as much as writing a masked copy.
    """
    return (
        can_inspect_values(logits)
        and logits.numel() > 0
        and logits.min().item() > get_mask_threshold(logits.dtype)
    )


def exp2_(exponents: Tensor, out: Tensor | None = None) -> Tensor:
    """Compute `2^exponents`, in place or into `out`.

    On a CPU, `exp2` is five times as fast as `exp` where results underflow. On CUDA, torch compiles
    `exp2` at run time, which fails on some installations.
    """
    if out is None:
        return exponents.exp2_() if exponents.is_cpu else exponents.div_(LOG2_E).exp_()
    if exponents.is_cpu:
        return torch.exp2(exponents, out=out)
    return torch.div(exponents, LOG2_E, out=out).exp_()
