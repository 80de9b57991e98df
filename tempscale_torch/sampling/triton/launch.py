"""Launching the kernels of `kernels.py`. The functions match those of the PyTorch backends."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...numerics import get_min_unmasked_logit
from ...triton_utils import CachedKernel, get_view_arguments, launch_kernel
from ..log_probs import RowStatistics, sum_over_duplicates
from ..rng import RandomSource
from ..settings import SCALAR_TYPES, Settings
from ..top_tokens import allocate_sample_outputs
from . import kernels
from .filters import SCRATCH_SEGMENT_COUNT, SEGMENT_ALIGNMENT, Layout
from .settings import encode_setting, get_row_stride

_UNUSED_BIT_COUNTS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}
# Small groups let a filter read few logits again. A program holds one value per group in
# registers, so beyond the maximum count the groups grow instead.
_GROUP_SIZE, _MAX_GROUP_COUNT = 128, 2048
# The number of half-precision logits that a program loads at a time, and its warp count.
_REDUCE_CONFIG, _ROW_CONFIG, _BLOCK_CONFIG = (2048, 1), (8192, 8), (4096, 4)
_MAX_REGISTER_COUNT = 128


class _LaunchPlan(NamedTuple):
    """The two kernels of a call, with the values that depend only on its signature."""

    reduce_kernel: CachedKernel
    reduce_layout: Layout
    row_kernel: CachedKernel
    row_layout: Layout
    sizes: tuple[int, ...]
    tiles_per_row: int
    scratch_size_per_row: int


@lru_cache(maxsize=256)
def _get_launch_plan(
    row_kernel: str, dtype: torch.dtype, sizes: torch.Size, *specialization: Any
) -> _LaunchPlan:
    """Return the plan for one signature. It is the same for every batch size.

    `specialization` completes the cache key. It must determine everything else that Triton
    specializes on: the device, the logits' strides and alignment, and the other arguments' types.
    """
    vocab_size, is_vectorized = sizes[-1], sizes[-1] % 16 == 0
    width = max(next_power_of_2(vocab_size), 256)  # Triton 3.6 cannot scan very short vectors.
    group_size = max(min(_GROUP_SIZE, width // 16), width // _MAX_GROUP_COUNT)

    def configure_kernel(
        kernel: Any, tile_size: int, warp_count: int, **options: int
    ) -> tuple[CachedKernel, Layout]:
        tile_size = tile_size * 2 // dtype.itemsize  # Float32 logits need twice the registers.
        tile_size = tile_size if is_vectorized else tile_size // 2  # Scalar loads need addresses.
        tile_group_count = max(min(tile_size, width) // group_size, 1)
        warp_count = min(max(tile_group_count * group_size * warp_count // tile_size, 1), 16)
        dtype_limits = _UNUSED_BIT_COUNTS[dtype], get_min_unmasked_logit(dtype)
        layout = Layout(
            width // group_size, group_size, tile_group_count, *dtype_limits, is_vectorized
        )
        return CachedKernel(kernel, num_warps=warp_count, **options), layout

    reduce_kernel, layout = configure_kernel(kernels.reduce_groups_kernel, *_REDUCE_CONFIG)
    segment_size = cdiv(vocab_size, group_size * SEGMENT_ALIGNMENT.value) * SEGMENT_ALIGNMENT.value
    return _LaunchPlan(
        reduce_kernel,
        layout,
        *configure_kernel(getattr(kernels, row_kernel), *_ROW_CONFIG, maxnreg=_MAX_REGISTER_COUNT),
        sizes=tuple(sizes),
        tiles_per_row=cdiv(vocab_size, group_size * layout.TILE_GROUP_COUNT),
        scratch_size_per_row=SCRATCH_SEGMENT_COUNT.value * segment_size,
    )


def _encode_settings(settings: Settings) -> tuple[tuple[Any, ...], ...]:
    """Return the settings' kernel arguments, their row strides and their dtypes."""
    values = settings[:4]
    arguments = (*map(encode_setting, values), int(settings.temperature_last))
    dtypes = tuple(getattr(value, "dtype", None) for value in values)
    return arguments, tuple(map(get_row_stride, values)), dtypes


_encode_settings_cached = lru_cache(maxsize=64)(_encode_settings)


def _launch_row_kernel(
    name: str,
    logits: Tensor,
    row_count: int,
    settings: Settings,
    reduce_arguments: tuple[Any, ...],
    row_arguments: tuple[Any, ...],
    signature: tuple[Any, ...],
) -> None:
    """Launch `reduce_groups_kernel`, and then the kernel `name` with one program per row.

    Args:
        reduce_arguments: Its arguments between the temperature and `SETTING_STRIDES`.
        row_arguments: The arguments between the settings and `SETTING_STRIDES`.
        signature: Determines the types of those arguments.
    """
    if not row_count:
        return
    is_scalar = SCALAR_TYPES.issuperset(map(type, settings))
    values, row_strides, dtypes = (_encode_settings_cached if is_scalar else _encode_settings)(
        settings
    )
    strides, device_index = logits.stride(), logits.get_device()
    specialization = strides, logits.data_ptr() % 16, device_index, row_strides, dtypes, signature
    plan = _get_launch_plan(name, logits.dtype, logits.shape[1:], specialization)
    scratch = logits.new_empty(row_count * plan.scratch_size_per_row, dtype=torch.float32)
    view = logits, plan.sizes, strides, scratch
    plan.reduce_kernel.launch(
        device_index,
        row_count * plan.tiles_per_row,
        (*view, values[0], *reduce_arguments, row_strides, plan.reduce_layout),
    )
    plan.row_kernel.launch(
        device_index, row_count, (*view, *values, *row_arguments, row_strides, plan.row_layout)
    )


def _encode_integers(value: Tensor | int, placeholder: Tensor) -> tuple[Tensor, int, int]:
    """Return a seed or an offset in the form that `settings.compute_random_bits` reads."""
    if isinstance(value, int):
        return placeholder, 0, value
    return value, value.shape[1], value.stride(0)


def _launch_sample(
    logits: Tensor,
    settings: Settings,
    source: RandomSource,
    outputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    top_n: int,
    is_raw: bool,
) -> None:
    tokens = outputs[0]
    seed, offset = _encode_integers(source.seed, tokens), _encode_integers(source.offset, tokens)
    _launch_row_kernel(
        "sample_kernel",
        logits,
        tokens.shape[0],
        settings,
        (int(settings.temperature_last or is_raw), None, 0, 0, False),
        (*seed, *offset, *outputs, top_n, int(is_raw)),
        (seed[0].dtype, offset[0].dtype, outputs[1] is None),
    )


def sample_tokens(logits: Tensor, settings: Settings, source: RandomSource) -> Tensor:
    """Compute `dispatch.sample_tokens`."""
    tokens = logits.new_empty(logits.numel() // logits.shape[-1], dtype=torch.long)
    _launch_sample(logits, settings, source, (tokens, None, None, None), 0, False)
    return tokens


def sample_with_log_probs(
    logits: Tensor, settings: Settings, source: RandomSource, top_n: int, is_raw: bool
) -> tuple[Tensor, ...]:
    """Compute `dispatch.sample_with_log_probs`."""
    outputs = allocate_sample_outputs(logits, top_n)
    _launch_sample(logits, settings, source, outputs, top_n, is_raw)
    return outputs


def compute_log_probs(
    logits: Tensor, tokens: Tensor, settings: Settings, ignore_index: int, needs_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `log_probs.compute_log_probs`."""
    row_count, token_count = tokens.shape
    log_probs = logits.new_empty(row_count, token_count, dtype=torch.float32)
    entropy = log_probs.new_empty(row_count if needs_entropy else 0)
    statistics = logits.new_empty(row_count, len(RowStatistics._fields), dtype=torch.float64)
    token_arguments = tokens.contiguous(), token_count, ignore_index
    _launch_row_kernel(
        "log_probs_kernel",
        logits,
        row_count,
        settings,
        (int(settings.temperature_last), *token_arguments, needs_entropy),
        (*token_arguments, log_probs, entropy if needs_entropy else None, statistics),
        (needs_entropy,),
    )
    return log_probs, entropy, statistics


def _launch_block_kernel(kernel: Any, logits: Tensor, statistics: Tensor, *arguments: Any) -> None:
    """Launch `kernel` with one program per block of each row."""
    block_size, block_count = _divide_into_blocks(logits.shape[-1])
    arguments = *get_view_arguments(logits), statistics.contiguous(), *arguments, block_size
    if len(statistics):
        launch_kernel(kernel, len(statistics) * block_count, *arguments, num_warps=_BLOCK_CONFIG[1])


def _divide_into_blocks(vocab_size: int) -> tuple[int, int]:
    """Return the block size and the number of blocks per row."""
    block_size = min(_BLOCK_CONFIG[0], next_power_of_2(vocab_size))
    return block_size, cdiv(vocab_size, block_size)


def compute_exponents(logits: Tensor, settings: Settings) -> Tensor:
    """Compute `reference.compute_exponents` for `(rows, V)` logits."""
    no_tokens = logits.new_empty(len(logits), 0, dtype=torch.long)
    *_, statistics = compute_log_probs(logits, no_tokens, settings, 0, False)
    exponents = logits.new_empty(logits.shape, dtype=torch.float32)
    _launch_block_kernel(kernels.exponents_kernel, logits, statistics, exponents)
    return exponents


def compute_log_probs_backward(
    logits: Tensor,
    tokens: Tensor,
    statistics: Tensor,
    grad_log_probs: Tensor,
    grad_entropy: Tensor | None,
    ignore_index: int,
    needs_logits_grad: bool,
    needs_temperature_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Compute `log_probs.compute_log_probs_backward`."""
    grad_logits = logits.new_empty(logits.shape if needs_logits_grad else 0)
    _, block_count = _divide_into_blocks(logits.shape[-1])
    terms = statistics.new_empty((len(tokens), block_count) if needs_temperature_grad else 0)
    summed_grads = None
    if tokens.shape[1] > 1:  # A filtered token's gradient, which the kernel skips, may be NaN.
        finite_grads = grad_log_probs.double().nan_to_num(0, 0, 0)
        summed_grads = sum_over_duplicates(tokens, finite_grads).contiguous()
    _launch_block_kernel(
        kernels.log_probs_backward_kernel,
        logits,
        statistics,
        *(tokens.contiguous(), tokens.shape[1], ignore_index),
        *(grad_log_probs, *grad_log_probs.stride(), summed_grads),
        *(grad_entropy, get_row_stride(grad_entropy)),
        grad_logits if needs_logits_grad else None,
        terms if needs_temperature_grad else None,
    )
    return grad_logits, terms.sum(1, keepdim=True) if needs_temperature_grad else terms
