"""The affine transform, which the fit and the module share.

The features f are the log-probabilities of `(logits + shift) / T`, or in a sigmoid task those
values themselves. The calibrated logits are `f + weight * f + bias`, with a matrix product for a
2-D weight.
"""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ...devices import copy_to_device, should_inspect_values
from ...numerics import cast_to_compute_dtype, get_mask_threshold, is_known_unmasked
from ...scaling import divide_logits

Structure = Literal["bias", "vector", "matrix"]

# A larger matrix has millions of entries: too many to estimate, or to store in the LBFGS history.
MAX_MATRIX_CLASS_COUNT = 1000
# Above this `log_floor`, probabilities that underflow in float32 are negligible beside the floor.
_MIN_DOMINANT_LOG_FLOOR = -70


def validate_class_count(actual: int, expected: int) -> None:
    """Raise unless the logits have the `num_classes` of the scaler."""
    if actual != expected:
        raise ValueError(f"logits must have num_classes={expected}, got {actual}")


def _cast_like(values: Tensor, reference: Tensor) -> Tensor:
    return copy_to_device(values.to(reference.dtype), reference.device)


def compute_features(
    logits: Tensor, temperature: float | Tensor, log_floor: float | Tensor, is_sigmoid: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the features of `(..., C)` logits, 0 at masked classes, and that mask or None.

    `exp(log_floor)` is added to each probability (Laplace smoothing), so that an outlier neither
    dominates the fit nor is amplified by the weights.
    """
    is_masked = None if is_known_unmasked(logits) else logits <= get_mask_threshold(logits.dtype)
    scaled = (
        cast_to_compute_dtype(logits) / temperature
        if is_masked is None
        else divide_logits(logits, temperature)
    )
    if is_sigmoid:
        is_inf = logits == math.inf
        return scaled.masked_fill(is_inf if is_masked is None else is_masked | is_inf, 0), is_masked
    log_floor = _cast_like(torch.as_tensor(log_floor, dtype=scaled.dtype), scaled)
    if should_inspect_values(scaled) and log_floor > _MIN_DOMINANT_LOG_FLOOR:
        probs, floor = scaled.softmax(-1), log_floor.exp()  # Three times as fast as `logaddexp`.
        features = (probs + floor if probs.requires_grad else probs.add_(floor)).log_()
    else:
        features = torch.logaddexp(scaled.log_softmax(-1), log_floor)
    return features if is_masked is None else features.masked_fill(is_masked, 0), is_masked


def apply_affine(
    features: Tensor, is_masked: Tensor | None, bias: Tensor, weight: Tensor
) -> Tensor:
    """Return the calibrated logits of `features`, with -inf at masked classes."""
    bias, weight = _cast_like(bias, features), _cast_like(weight, features)
    if weight.ndim == 1:
        # The ONNX exporter of torch 2.11 fails on a Python scalar added to a parameter.
        output = torch.addcmul(bias, features, weight + torch.ones_like(weight))
    elif torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        with torch.autocast(features.device.type, enabled=False):
            output = features + F.linear(features, weight, bias)
    else:
        output = features + F.linear(features, weight, bias)
    return output if is_masked is None else output.masked_fill_(is_masked, -math.inf)


def calibrate_logits(
    logits: Tensor,
    temperature: float | Tensor,
    is_sigmoid: bool,
    *,
    shift: Tensor,
    log_floor: Tensor,
    bias: Tensor,
    weight: Tensor,
) -> Tensor:
    """Transform `(..., C)` logits. The keywords are state-dict keys."""
    logits = cast_to_compute_dtype(logits)
    shifted = logits + _cast_like(shift, logits)
    features, is_masked = compute_features(shifted, temperature, log_floor, is_sigmoid)
    output = apply_affine(features, is_masked, bias, weight)
    return output.masked_fill_(logits == math.inf, math.inf) if is_sigmoid else output
