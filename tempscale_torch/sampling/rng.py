"""Two uniform numbers per row, as 53-bit integers, from a generator or from a seed and an offset.

A seeded row's numbers are `mix(seed ^ constant_i ^ mix(offset * multiplier_i))` for i = 1, 2. The
offset is hashed differently for each number, so two different (seed, offset) pairs share both
numbers only by chance. `mix(0)` is 0, so `offset=0` leaves the seed unchanged.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..devices import copy_to_device
from .settings import broadcast_to_rows, convert_setting_to_tensor

# Converts a 53-bit integer to a float64 in [0, 1).
UNIFORM_SCALE = 2.0**-53
# The constants of SplitMix64 (Steele, Lea and Flood 2014), as signed integers.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
MULTIPLIERS = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))


class RandomSource(NamedTuple):
    """The input from which a backend derives its random numbers.

    Attributes:
        seed: `(rows, 2)` random bits, `(rows, 1)` seeds, or one seed for the batch.
        offset: `(rows, 1)` offsets, or one for the batch. Random bits ignore it.
    """

    seed: Tensor | int
    offset: Tensor | int = 0


def _shift_right_unsigned(bits: Any, shift: int) -> Any:
    return (bits >> shift) & ((1 << (64 - shift)) - 1)


def mix_bits(bits: Any) -> Any:
    """Hash each entry of an int64 tensor or array to 53 bits."""
    bits = (bits ^ _shift_right_unsigned(bits, 30)) * MULTIPLIERS[0]
    bits = (bits ^ _shift_right_unsigned(bits, 27)) * MULTIPLIERS[1]
    return _shift_right_unsigned(bits ^ _shift_right_unsigned(bits, 31), 11)


def create_random_source(
    logits: Tensor, generator: torch.Generator | None, seed: Any, offset: Any
) -> RandomSource:
    """Validate the randomness arguments for `(..., V)` logits."""
    has_offset = not isinstance(offset, int) or offset != 0
    if seed is None:
        if has_offset:
            raise ValueError("offset needs seed: a generator advances by itself")
        shape = logits.numel() // logits.shape[-1], 2
        if generator is None:
            return RandomSource(torch.randint(1 << 53, shape, device=logits.device))
        if isinstance(generator, int):
            raise TypeError(
                f"generator must be a torch.Generator. For a seed, pass seed={generator}"
            )
        bits = torch.randint(1 << 53, shape, device=generator.device, generator=generator)
        return RandomSource(copy_to_device(bits, logits.device))
    if generator is not None:
        raise ValueError("pass generator or seed, not both")
    seed = _convert_integers("seed", seed, logits)
    return RandomSource(seed, _convert_integers("offset", offset, logits) if has_offset else 0)


def _convert_integers(name: str, values: Any, logits: Tensor) -> Tensor | int:
    """Return a seed or an offset as an int64 value, or as `(rows, 1)` integers on the device."""
    is_on_host = logits.is_cuda and not (isinstance(values, Tensor) and values.is_cuda)
    if (
        is_on_host
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    ):
        raise ValueError(
            f"during CUDA graph capture, {name} must be a CUDA tensor that is updated in place "
            f"between replays; with a {type(values).__name__} on the host, every replay would "
            "repeat the same random numbers"
        )
    if isinstance(values, (int, np.integer)):
        return _wrap_to_int64(int(values))
    is_unseeded = []
    if isinstance(values, (list, tuple)):
        is_unseeded = [name == "seed" and value is None for value in values]
        values = [
            0 if is_none else _wrap_to_int64(value)
            for value, is_none in zip(values, is_unseeded, strict=True)
        ]
    integers, row_count = convert_setting_to_tensor(name, values), logits.shape[:-1].numel()
    if (integers.is_floating_point() and row_count) or (
        name == "seed" and integers.numel() != row_count
    ):
        raise ValueError(
            f"{name} must be an int, or contain an integer for each of the {row_count} rows; "
            f"got {integers.dtype} of shape {tuple(integers.shape)}"
        )
    integers = copy_to_device(broadcast_to_rows(name, integers, logits), logits.device)
    if any(is_unseeded):
        mask = copy_to_device(torch.tensor(is_unseeded, device="cpu"), logits.device)
        integers = torch.where(mask[:, None], torch.randint_like(integers, 1 << 62), integers)
    return integers


def _wrap_to_int64(value: Any) -> Any:
    if not isinstance(value, (int, np.integer)) or -(1 << 63) <= value < 1 << 63:
        return value
    return (int(value) + (1 << 63)) % (1 << 64) - (1 << 63)


def expand_batch_seed(seed: Tensor | int, logits: Tensor) -> Tensor:
    """Derive a different seed for each row of `logits` from one seed. A tensor is unchanged."""
    if isinstance(seed, Tensor):
        return seed
    return mix_bits(torch.arange(logits.shape[:-1].numel(), device=logits.device))[:, None] ^ seed


def compute_random_bits(source: RandomSource, logits: Tensor) -> Tensor:
    """Return `(rows, 2)` int64 random bits for `(rows, V)` logits."""
    seeds = expand_batch_seed(source.seed, logits)
    if seeds.shape[1] == 2:
        return seeds
    seeds, offset = seeds.long(), source.offset
    inputs = torch.cat([seeds ^ GOLDEN_GAMMA, seeds ^ MULTIPLIERS[1]], 1)
    if isinstance(offset, Tensor) or offset != 0:
        offsets = torch.ones_like(seeds) * offset
        inputs = inputs ^ mix_bits(torch.cat([offsets * GOLDEN_GAMMA, offsets * MULTIPLIERS[0]], 1))
    return mix_bits(inputs)
