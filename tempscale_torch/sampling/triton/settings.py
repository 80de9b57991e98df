"""The device counterparts of `settings.compute_params` and `rng.compute_random_bits`.

Running them inside a kernel saves about thirty small launches for per-row settings and seeds. The
constants and ranges are imported, so only the arithmetic is repeated.
"""

import struct
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import numerics
from ...triton_utils import INF
from .. import rng, settings

LOG2_E = tl.constexpr(numerics.LOG2_E)
TOP_K_DISABLED = tl.constexpr(settings.TOP_K_DISABLED)
TOP_P_DISABLED = tl.constexpr(settings.TOP_P_DISABLED)
_MIN_TEMPERATURE = tl.constexpr(settings.MIN_TEMPERATURE)
_MAX_TEMPERATURE = tl.constexpr(settings.MAX_TEMPERATURE)
_TOP_P_EPSILON = tl.constexpr(settings.TOP_P_EPSILON)
_MINIMA, _MAXIMA, _DISABLED_VALUES, _ = map(
    tl.constexpr, zip(*settings.SETTING_RANGES.values(), strict=True)
)
_GOLDEN_GAMMA, _MULTIPLIERS = tl.constexpr(rng.GOLDEN_GAMMA), tl.constexpr(rng.MULTIPLIERS)


class RowParams(NamedTuple):
    """One row's `SamplingParams`, and whether its settings are in range."""

    is_valid: tl.tensor
    draw_scale: tl.tensor
    filter_scale: tl.tensor
    top_k: tl.tensor
    mass_limit: tl.tensor
    min_p_gap_limit: tl.tensor


def encode_setting(setting: settings.Setting) -> Any:
    """Return a setting as a kernel argument: a tensor, or the bits of the negated float64.

    Triton would round a float to float32. It also compiles separate kernels for integers that fit
    in 32 bits, as the bits of 0.0 do. No valid setting's negated bits fit.
    """
    if isinstance(setting, Tensor):
        return setting
    return struct.unpack("q", struct.pack("d", -(setting + 0.0)))[0]


def get_row_stride(value: Any) -> int:
    """Return the stride between the rows of a tensor, or -1 for a number."""
    return value.stride(0) if isinstance(value, Tensor) else -1


@triton.jit
def load_setting(setting: tl.tensor, row_index: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Return one row's value of an encoded setting, in float64."""
    if STRIDE < 0:
        value = -setting.to(tl.int64).to(tl.float64, bitcast=True)
    else:
        value = tl.load(setting + row_index.to(tl.int64) * STRIDE).to(tl.float64)
    return value


@triton.jit
def compute_scale(temperature: tl.tensor) -> tl.tensor:
    """Return `SamplingParams.draw_scale`."""
    clamped = tl.where(temperature < _MIN_TEMPERATURE, _MIN_TEMPERATURE, temperature)
    clamped = tl.where(clamped > _MAX_TEMPERATURE, _MAX_TEMPERATURE, clamped)
    return tl.full((), LOG2_E, tl.float64) / clamped


@triton.jit
def compute_params(
    encoded_settings: tl.tuple,
    row_index: tl.tensor,
    temperature_last: tl.tensor,
    is_raw: tl.tensor,
    STRIDES: tl.constexpr,
) -> RowParams:
    """Return one row's parameters. With `is_raw`, all its settings are disabled."""
    values: tl.tuple = ()
    is_valid = row_index >= 0
    for i in tl.static_range(4):
        value = load_setting(encoded_settings[i], row_index, STRIDES[i])
        is_valid &= (value >= _MINIMA[i]) & (value <= _MAXIMA[i])
        values += (tl.where(is_raw, _DISABLED_VALUES[i], value),)
    temperature, top_k, top_p, min_p = values
    is_valid &= top_k == tl.floor(top_k)

    draw_scale = compute_scale(temperature)
    filter_scale = tl.where(temperature_last != 0, tl.full((), LOG2_E, tl.float64), draw_scale)
    top_k = tl.where((top_k >= 1) & (top_k < TOP_K_DISABLED), top_k, TOP_K_DISABLED)
    top_k = tl.where(temperature == 0, 1.0, top_k)
    mass_limit = tl.where(top_p < 1, top_p - _TOP_P_EPSILON, TOP_P_DISABLED)
    gap_limit = tl.full((), INF, tl.float64)
    if min_p > 0:
        gap_limit = tl.where(min_p == 1, 0.0, -tl.log2(min_p) + _TOP_P_EPSILON) / filter_scale
    return RowParams(is_valid, draw_scale, filter_scale, top_k, mass_limit, gap_limit)


@triton.jit
def _shift_right_unsigned(bits: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return (bits >> SHIFT) & ((1 << (64 - SHIFT)) - 1)


@triton.jit
def _mix_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ _shift_right_unsigned(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shift_right_unsigned(bits, 27)) * _MULTIPLIERS[1]
    return _shift_right_unsigned(bits ^ _shift_right_unsigned(bits, 31), 11)


@triton.jit
def compute_random_bits(
    seed_ptr: tl.tensor,
    seed_width: tl.tensor,
    seed: tl.tensor,
    offset_ptr: tl.tensor,
    offset_width: tl.tensor,
    offset: tl.tensor,
    row_index: tl.tensor,
) -> tl.tuple:
    """Return one row's two 53-bit integers.

    A tensor of the `RandomSource` is passed as a pointer, its width, and its row stride in `seed`
    or `offset`. An int is passed in `seed` or `offset` with width 0, and the pointer is not read.
    So all forms use one compiled kernel.
    """
    row_index, seed, offset = row_index.to(tl.int64), seed.to(tl.int64), offset.to(tl.int64)
    if offset_width > 0:
        offset = tl.load(offset_ptr + row_index * offset).to(tl.int64)
    row_seed = _mix_bits(row_index) ^ seed
    if seed_width > 0:
        row_seed = tl.load(seed_ptr + row_index * seed).to(tl.int64)
    first_bits = _mix_bits(row_seed ^ _GOLDEN_GAMMA ^ _mix_bits(offset * _GOLDEN_GAMMA))
    second_bits = _mix_bits(row_seed ^ _MULTIPLIERS[1] ^ _mix_bits(offset * _MULTIPLIERS[0]))
    if seed_width == 2:
        first_bits, second_bits = row_seed, tl.load(seed_ptr + row_index * seed + 1).to(tl.int64)
    return first_bits, second_bits


@triton.jit
def advance_bits(bits: tl.tensor) -> tl.tensor:
    """Return the random bits for the draw that follows a rejection."""
    return _mix_bits(bits + _GOLDEN_GAMMA)
