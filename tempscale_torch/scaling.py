"""Dividing logits by a temperature, and the log-probabilities of the result."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import devices
from .chunking import get_chunk_row_count
from .devices import can_inspect_values, can_read_without_sync, copy_to_device
from .numerics import (
    LOG2_E,
    MASK_THRESHOLD,
    MAX_ACCURATE_LOG_PROB,
    MIN_ACCURATE_TERM_SUM,
    cast_to_compute_dtype,
    exp2_,
    get_compute_dtype,
    get_mask_threshold,
    is_known_unmasked,
    replace_mask_values,
)

# Up to this element count on a CPU, the operation count determines the time, not the dtype.
_MAX_FLOAT64_ELEMENT_COUNT = 1 << 12
# The temporaries of a chunk of this size stay in the CPU cache.
_CHUNK_ELEMENT_COUNT = 1 << 18
# Below this element count, launching a Triton kernel takes longer than the memory pass it saves.
_MIN_KERNEL_ELEMENT_COUNT = 1 << 24


def validate_temperature(temperature: float | Tensor) -> None:
    """Raise ValueError unless every value of `temperature` is positive and finite."""
    if isinstance(temperature, Tensor):
        invalid_values = temperature.detach()[~((temperature > 0) & (temperature < math.inf))]
        if invalid_values.numel():
            validate_temperature(invalid_values[0].item())
    elif not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")


def is_float32_temperature(temperature: float) -> bool:
    """Return whether `temperature` and its reciprocal are normal float32 numbers."""
    return 1e-37 < temperature < 1e37


def _prepare_temperature(logits: Tensor, temperature: float | Tensor) -> float | Tensor:
    """Validate `temperature`. Where that would need a host sync, replace invalid values by NaN."""
    if isinstance(temperature, Tensor):
        # Broadcasting aligns the last axes, so per-row values would be applied to the columns.
        shape, missing_axes = tuple(temperature.shape), (1,) * (logits.ndim - temperature.ndim)
        sizes = zip(shape, logits.shape, strict=False)
        if (
            missing_axes
            and temperature.numel() > 1
            and all(size in (1, logits_size) for size, logits_size in sizes)
        ):
            raise ValueError(
                f"temperature of shape {shape} is ambiguous for logits {tuple(logits.shape)}. "
                f"Reshape it to {shape + missing_axes} for the leading axes, as in (B, 1), or to "
                f"{missing_axes + shape} for the trailing axes, as in (1, C)"
            )
        if not can_read_without_sync(temperature):
            return temperature.where((temperature > 0) & (temperature < math.inf), math.nan)
    validate_temperature(temperature)
    return temperature


def _is_eager(tensor: Tensor) -> bool:
    """Return False in compiled code and under a `torch.func` transform such as `vmap`."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor) is tensor


def needs_gradient(*values: object) -> bool:
    """Return whether reverse-mode autograd records an operation on `values`."""
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )


def has_tangent(*values: object) -> bool:
    """Return whether forward-mode autograd is differentiating any of `values`."""
    return not torch.compiler.is_compiling() and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def is_differentiated(*values: object) -> bool:
    """Return whether autograd tracks any of `values`, in either mode."""
    return needs_gradient(*values) or has_tangent(*values)


def divide_logits(
    logits: Tensor, temperature: float | Tensor, max_logit: Tensor | None = None
) -> Tensor:
    """Return `(logits - max_logit) / temperature` in the compute dtype, with -inf where masked.

    `temperature` must be valid. Masks are identified first, because the division can move a mask
    value above the mask threshold, and the subtraction can move a logit below it.
    """
    if isinstance(temperature, Tensor):
        if temperature.dtype != (dtype := get_compute_dtype(logits.dtype)):
            temperature = temperature.to(dtype)
        if temperature.ndim or not temperature.is_cpu:  # Every device accepts a CPU scalar.
            temperature = copy_to_device(temperature, logits.device)
    elif logits.dtype != torch.float64 and not is_float32_temperature(temperature):
        return _mask_and_divide(
            cast_to_compute_dtype(logits).double(), temperature, max_logit
        ).float()
    if max_logit is None and is_known_unmasked(logits):
        return cast_to_compute_dtype(logits) / temperature
    if needs_gradient(temperature) and not torch.jit.is_tracing():
        return _MaskedDivide.apply(logits, temperature, max_logit)
    return _mask_and_divide(logits, temperature, max_logit)


def _mask_and_divide(
    logits: Tensor, temperature: float | Tensor, max_logit: Tensor | None
) -> Tensor:
    if _should_use_kernel(logits, temperature, max_logit):
        from . import scaling_triton

        return scaling_triton.divide_logits(logits, temperature, max_logit)
    shifted = replace_mask_values(cast_to_compute_dtype(logits))
    if max_logit is not None:
        shifted -= max_logit
    if isinstance(temperature, Tensor) and (temperature.ndim or not _is_eager(temperature)):
        return shifted / temperature  # The result can be larger than `shifted`.
    return shifted.div_(temperature)


def _should_use_kernel(
    logits: Tensor, temperature: float | Tensor, max_logit: Tensor | None
) -> bool:
    tensors = [logits, temperature] if isinstance(temperature, Tensor) else [logits]
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and devices.should_use_triton(logits, _MIN_KERNEL_ELEMENT_COUNT)
        and all(_is_eager(tensor) and not is_differentiated(tensor) for tensor in tensors)
        and not hasattr(logits, "__tensor_flatten__")  # A DTensor or a nested tensor.
        and logits.numel() > 0
        and logits.is_contiguous()
        and (not isinstance(temperature, Tensor) or temperature.ndim == 0)
        and (max_logit is None or max_logit.shape == (*logits.shape[:-1], 1))
    )


class _MaskedDivide(torch.autograd.Function):
    """`_mask_and_divide`, without the `0 * inf` of masked logits in the temperature's gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, temperature: Tensor, max_logit: Tensor | None) -> Tensor:
        return _mask_and_divide(logits, temperature, max_logit)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        logits, temperature, max_logit = ctx.saved_tensors
        logits_grad = grad_output / temperature
        shifted = logits if max_logit is None else logits - max_logit
        products = logits_grad * shifted.where(logits > get_mask_threshold(logits.dtype), 0)
        temperature_grad = (
            -products.sum_to_size(temperature.shape).to(temperature.device) / temperature
        )
        max_logit_grad = None if max_logit is None else -logits_grad.sum_to_size(max_logit.shape)
        return logits_grad.sum_to_size(logits.shape), temperature_grad, max_logit_grad


def scale_logits(logits: Tensor, temperature: float | Tensor) -> Tensor:
    """Return `logits / temperature`, with finite gradients in both even if classes are masked.

    Args:
        logits: Any shape. Half precision is returned as float32, because dividing in half
            precision creates ties. Masked logits are returned as -inf.
        temperature: A positive, finite number, or a tensor of such numbers that broadcasts, such
            as `(B, 1)` for one value per row.

    Raises:
        ValueError: For any other temperature. A tensor that cannot be read without a host sync
            (on CUDA, in compiled code) gives NaN instead.

    Example:
        >>> scale_logits(torch.tensor([2.0, 1.0, 0.0]), 2.0)
        tensor([1.0000, 0.5000, 0.0000])
    """
    logits = logits if isinstance(logits, Tensor) else torch.as_tensor(logits)
    return divide_logits(logits, _prepare_temperature(logits, temperature))


def log_probs(logits: Tensor, temperature: float | Tensor = 1.0, *, dim: int = -1) -> Tensor:
    """Return `log_softmax(logits / temperature)`, accurate even for probabilities close to 1.

    Args:
        logits: `(..., C)`, with the classes along `dim`.
        temperature: As for `scale_logits`.
        dim: The class axis.

    Example:
        >>> log_probs(torch.tensor([8.0, 0.0, -4.0]), 0.25)
        tensor([-1.2664e-14, -3.2000e+01, -4.8000e+01])
    """
    logits = logits if isinstance(logits, Tensor) else torch.as_tensor(logits)
    temperature = _prepare_temperature(logits, temperature)
    if isinstance(temperature, Tensor) and temperature.ndim:
        logits = logits.expand(torch.broadcast_shapes(logits.shape, temperature.shape))
        temperature = temperature[(None,) * (logits.ndim - temperature.ndim)]
        if temperature.shape[dim] > 1:  # Per-class values can change the argmax, so divide first.
            return _compute_log_probs(divide_logits(logits, temperature), 1.0, dim)
    elif not isinstance(temperature, Tensor) and can_inspect_values(logits):
        element_count = logits.numel()
        if 0 < element_count <= _MAX_FLOAT64_ELEMENT_COUNT and logits.dtype == torch.float32:
            masked = torch.threshold(logits, MASK_THRESHOLD, -math.inf)
            result = masked.double().div_(temperature).log_softmax(dim)
            if result.max().item() < MAX_ACCURATE_LOG_PROB:
                return result.float()
        elif (
            element_count > _CHUNK_ELEMENT_COUNT
            and dim in (-1, logits.ndim - 1)
            and is_float32_temperature(temperature)
            and not is_differentiated(logits)
        ):
            return _compute_log_probs_in_chunks(logits, float(temperature))
    return _compute_log_probs(logits, temperature, dim)


def _compute_log_probs(logits: Tensor, temperature: float | Tensor, dim: int) -> Tensor:
    """Return `shifted - log1p(non_max_sum)`, for a `temperature` that is constant along `dim`.

    Shifting by the maximum before dividing preserves the digits of small gaps. The maximum's term
    is exactly 1. Excluding it from the sum preserves a tiny loss and its gradient.
    """
    max_logit, max_index = logits.max(dim, keepdim=True)
    max_logit = replace_mask_values(cast_to_compute_dtype(max_logit))
    shifted = divide_logits(logits, temperature, max_logit)
    scatter = Tensor.scatter_ if _is_eager(shifted) else Tensor.scatter  # `vmap` lacks `scatter_`.
    shifted = scatter(shifted, dim, max_index, -math.inf)
    # `exp2` is faster on a CPU, but the legacy ONNX exporter does not support it.
    terms = exp2_(shifted * LOG2_E) if can_read_without_sync(shifted) else shifted.exp()
    non_max_sum = terms.sum(dim, keepdim=True)
    # A row without a finite maximum has no distribution, and becomes NaN.
    log_normalizer = non_max_sum.log1p() + (max_logit - max_logit).detach()
    return scatter(shifted, dim, max_index, 0).sub_(log_normalizer)


def _compute_log_probs_in_chunks(logits: Tensor, temperature: float) -> Tensor:
    """Compute `_compute_log_probs` along the last axis in cache, without temporaries."""
    rows = logits.reshape(-1, logits.shape[-1])
    result = rows.new_empty(rows.shape, dtype=get_compute_dtype(rows.dtype))
    chunk_row_count = get_chunk_row_count(_CHUNK_ELEMENT_COUNT, rows.shape[1])
    scratch = torch.empty_like(result[:chunk_row_count])
    for chunk, shifted in zip(
        rows.split(chunk_row_count), result.split(chunk_row_count), strict=True
    ):
        torch.threshold(cast_to_compute_dtype(chunk), MASK_THRESHOLD, -math.inf, out=shifted)
        shifted -= shifted.amax(1, keepdim=True)
        terms = torch.mul(shifted, LOG2_E / temperature, out=scratch[: len(chunk)]).exp2_()
        term_sum = terms.sum(1, keepdim=True)
        if term_sum.min().item() > MIN_ACCURATE_TERM_SUM:
            log_normalizer = term_sum.log_()
        else:
            # An argmax takes five times as long as `amax`. Instead, `frac_` removes the terms that
            # are exactly 1, and the difference of the two sums counts them.
            fraction_sum = terms.frac_().sum(1, keepdim=True)
            log_normalizer = ((term_sum - fraction_sum).round_() - 1 + fraction_sum).log1p_()
        torch.add(log_normalizer.neg_(), shifted, alpha=1 / temperature, out=shifted)
    return result.view(logits.shape)
