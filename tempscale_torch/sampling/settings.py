"""Validating the sampling settings, and deriving the parameters that every backend uses."""

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from torch import Tensor

from ..devices import can_read_without_sync, copy_to_device
from ..numerics import LOG2_E

Order = Literal["temperature_first", "temperature_last"]
# One number for all rows, or a tensor with one value per row.
Setting = float | Tensor

ORDERS = get_args(Order)
SCALAR_TYPES = {int, float, bool, type(None)}
# Keeps rounding from deciding a case such as [.4, .3, .2, .1] at top_p=0.7.
TOP_P_EPSILON = 1e-6
# Bounds the error of a fraction of a row's mass that was summed in float32. A fraction this close
# to top-p's limit is recomputed in float64, so that all backends keep the same tokens.
FLOAT32_MASS_TOLERANCE = 4e-6
# Outside this range, a temperature acts as 0 or as infinity on any float32 logits.
MIN_TEMPERATURE, MAX_TEMPERATURE = 5e-39, 1e37
# The values of `SamplingParams.top_k` and `SamplingParams.mass_limit` for a disabled filter.
TOP_K_DISABLED, TOP_P_DISABLED = float(1 << 40), 2.0


class SettingRange(NamedTuple):
    """The valid values of a setting, and the value that disables it."""

    minimum: float
    maximum: float
    disabled: float
    description: str


SETTING_RANGES = {
    "temperature": SettingRange(0.0, 1.7e308, 1.0, "finite and at least 0"),
    "top_k": SettingRange(-1.0, 1.7e308, 0.0, "an integer of at least -1"),
    "top_p": SettingRange(0.0, 1.0, 1.0, "between 0 and 1"),
    "min_p": SettingRange(0.0, 1.0, 0.0, "between 0 and 1"),
}


class Settings(NamedTuple):
    """The caller's settings, as floats or as `(rows, 1)` tensors on the device of the logits.

    Values are in range, unless validating them would have needed a host sync.
    """

    temperature: Setting
    top_k: Setting
    top_p: Setting
    min_p: Setting
    temperature_last: bool


# The settings under which the sampled distribution is `softmax(logits)`.
RAW_SETTINGS = Settings._make([*(valid.disabled for valid in SETTING_RANGES.values()), False])


class SamplingParams(NamedTuple):
    """Numbers, or `(rows, 1)` tensors: float64, and boolean for `is_greedy`.

    Attributes:
        draw_scale: A token is drawn in proportion to `2^(draw_scale * (logit - max_logit))`.
            NaN marks a row with an out-of-range setting that could not raise.
        filter_scale: The corresponding scale for top-p and min-p.
        top_k: At least 1, or `TOP_K_DISABLED`. It is 1 if all rows are known to be greedy.
        mass_limit: Top-p keeps a token if the strictly larger logits have less than this fraction
            of the mass. It is `TOP_P_DISABLED` for `top_p=1`.
        min_p_gap_limit: Min-p keeps the logits that are at most this far below the maximum.
        is_greedy: Whether a row selects its first maximum, regardless of the other fields.
    """

    draw_scale: Setting
    filter_scale: Setting
    top_k: Setting
    mass_limit: Setting
    min_p_gap_limit: Setting
    is_greedy: bool | Tensor

    def select_rows(self, row_slice: slice) -> Self:
        return type(self)._make(
            field[row_slice] if isinstance(field, Tensor) else field for field in self
        )


def needs_ranking(params: SamplingParams) -> bool:
    """Return whether top-k or top-p may be enabled."""
    return not (
        is_constant(params.top_k, TOP_K_DISABLED) and is_constant(params.mass_limit, TOP_P_DISABLED)
    )


def is_constant(setting: Setting, value: float) -> bool:
    """Return whether `setting` is known to equal `value` in every row."""
    return not isinstance(setting, Tensor) and setting == value


def is_scalar(value: Any) -> bool:
    """Return whether a setting is one value for all rows, and not a tensor, array or list."""
    return not isinstance(value, (Tensor, np.ndarray, list, tuple))


def convert_setting_to_tensor(name: str, values: Any) -> Tensor:
    """Convert a tensor, an array or a list, in which None disables the setting."""
    if isinstance(values, Tensor):
        if values.is_complex():
            raise ValueError(f"{name} must contain real numbers, got {values.dtype}")
        return values
    if name in SETTING_RANGES:
        values = _replace_none(values, SETTING_RANGES[name].disabled)
    array = np.array(values)
    if not torch.compiler.is_compiling() and array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must contain real numbers, got {values!r}")
    return torch.from_numpy(array)


def _replace_none(values: Any, replacement: float) -> Any:
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
    if isinstance(values, (list, tuple)):
        return [_replace_none(value, replacement) for value in values]
    return replacement if values is None else values


def broadcast_to_rows(name: str, values: Tensor, logits: Tensor) -> Tensor:
    """Return a `(rows, 1)` tensor with one value per row of `logits`."""
    row_shape = logits.shape[:-1]
    if values.shape == row_shape:
        return values.reshape(-1, 1)
    if values.ndim == logits.ndim and values.shape[-1] == 1:
        values = values[..., 0]
    # With fewer axes than the rows have, it is ambiguous which axes the values belong to.
    is_broadcastable = values.ndim == len(row_shape) and all(
        size in (1, row_size) for size, row_size in zip(values.shape, row_shape, strict=True)
    )
    if not is_broadcastable and values.numel() != 1:
        raise ValueError(
            f"{name} must be a number or have one value per row, shape {tuple(row_shape)}; "
            f"got shape {tuple(values.shape)}"
        )
    return (values if is_broadcastable else values.reshape(())).expand(row_shape).reshape(-1, 1)


def validate_order(order: str) -> None:
    if order not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, got {order!r}")


def _is_in_range(name: str, value: Any) -> Any:
    is_valid = (value >= SETTING_RANGES[name].minimum) & (value <= SETTING_RANGES[name].maximum)
    return is_valid & (value % 1 == 0) if name == "top_k" else is_valid


def validate_scalar(name: str, value: Any) -> float:
    """Return one value for all rows as a float, or raise a ValueError."""
    if value is None:
        return SETTING_RANGES[name].disabled
    if isinstance(value, str) or not _is_in_range(name, float(value)):
        raise ValueError(f"{name} must be {SETTING_RANGES[name].description}, got {value!r}")
    return float(value)


def validate_row_values(name: str, values: Tensor) -> None:
    """Raise for the first out-of-range entry of the CPU tensor `values`."""
    array = values.detach().double().numpy().ravel()
    with np.errstate(invalid="ignore"):
        is_valid = _is_in_range(name, array)
    if not is_valid.all():
        row_index = is_valid.argmin()
        raise ValueError(
            f"{name} must be {SETTING_RANGES[name].description}, "
            f"got {array[row_index]:g} in row {row_index}"
        )


def validate_settings(logits: Tensor, values: tuple[Any, ...], order: Order) -> Settings:
    """Return the settings for `(..., V)` logits. `values` is temperature, top-k, top-p, min-p."""
    if not torch.compiler.is_compiling() and SCALAR_TYPES.issuperset(map(type, values)):
        return _build_settings_cached(None, values, order)
    return _build_settings(logits, values, order)


def _build_settings(logits: Any, values: tuple[Any, ...], order: Order) -> Settings:
    validate_order(order)
    fields: list[Any] = []
    for name, value in zip(SETTING_RANGES, values, strict=True):
        if torch.compiler.is_compiling() and _is_symbolic(value):
            value = logits.new_ones((), dtype=torch.float64) * value
        if is_scalar(value):
            fields.append(validate_scalar(name, value))
            continue
        row_values = broadcast_to_rows(name, convert_setting_to_tensor(name, value), logits)
        if can_read_without_sync(row_values):
            validate_row_values(name, row_values)
        fields.append(copy_to_device(row_values, logits.device))
    return Settings._make([*fields, order == "temperature_last"])


def _is_symbolic(value: Any) -> bool:
    """Return whether the compiler has seen this number change. A branch on it would recompile."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return isinstance(value, (int, float)) and not has_static_value(value)


def compute_params(settings: Settings) -> SamplingParams:
    """Derive the parameters of the filters and the draw."""
    if not torch.compiler.is_compiling() and SCALAR_TYPES.issuperset(map(type, settings)):
        return _build_params_cached(settings)
    return _build_params(settings)


def _build_params(settings: Settings) -> SamplingParams:
    values: list[Any] = [
        value.detach().double() if isinstance(value, Tensor) else value for value in settings[:4]
    ]
    is_valid: Any = True
    for name, value in zip(SETTING_RANGES, values, strict=True):
        if isinstance(value, Tensor):
            is_valid = is_valid & _is_in_range(name, value)

    temperature, top_k, top_p, min_p = values
    clamped = _where(temperature > MAX_TEMPERATURE, MAX_TEMPERATURE, temperature)
    scale = LOG2_E / _where(temperature < MIN_TEMPERATURE, MIN_TEMPERATURE, clamped)
    filter_scale = LOG2_E if settings.temperature_last else scale
    gap_limit: Any = math.inf
    if not is_constant(min_p, 0):
        log2_min_p = min_p.log2() if isinstance(min_p, Tensor) else math.log2(min_p)
        gap_limit = (_where(min_p == 1, 0.0, TOP_P_EPSILON) - log2_min_p) / filter_scale
    enabled_top_k = _where((top_k >= 1) & (top_k < TOP_K_DISABLED), top_k, TOP_K_DISABLED)
    return SamplingParams(
        draw_scale=_where(is_valid, scale, math.nan),
        filter_scale=filter_scale,
        top_k=1.0 if is_constant(temperature, 0) else enabled_top_k,
        mass_limit=_where(top_p < 1, top_p - TOP_P_EPSILON, TOP_P_DISABLED),
        min_p_gap_limit=gap_limit,
        is_greedy=(temperature == 0) | (top_k == 1),
    )


# A decoding loop passes the same settings at every step.
_build_settings_cached = lru_cache(maxsize=64)(_build_settings)
_build_params_cached = lru_cache(maxsize=64)(_build_params)


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Apply `torch.where` in float64, to numbers as well as tensors."""
    if not isinstance(condition, Tensor):
        return if_true if condition else if_false
    if not isinstance(if_false, Tensor):
        if_false = condition.new_full((), if_false, dtype=torch.float64)
    return torch.where(condition, if_true, if_false)
