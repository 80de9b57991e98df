"""`divide_logits` as one Triton kernel: no PyTorch operation upcasts, masks and divides at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .numerics import get_mask_threshold
from .triton_utils import INF, launch_kernel

_TILE_ELEMENT_COUNT = 2048


@triton.jit(do_not_specialize=["row_count"])
def divide_kernel(
    logits_ptr: tl.tensor,
    max_logit_ptr: tl.tensor,
    output_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    temperature: tl.tensor,
    row_count: tl.int64,
    column_count: tl.int64,
    MASK_THRESHOLD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Process one tile of contiguous logits. `max_logit_ptr` and `temperature_ptr` can be None."""
    tile_index, tiles_per_row = tl.program_id(0).to(tl.int64), tl.cdiv(column_count, BLOCK_COLUMNS)
    rows = tile_index // tiles_per_row * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tile_index % tiles_per_row * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    offsets, in_bounds = (
        rows * column_count + columns,
        (rows < row_count) & (columns < column_count),
    )
    logits = tl.load(logits_ptr + offsets, in_bounds, 0).to(tl.float32)
    shifted = tl.where(logits <= MASK_THRESHOLD, -INF, logits)
    if max_logit_ptr is not None:
        shifted -= tl.load(max_logit_ptr + rows, rows < row_count, 0)
    if temperature_ptr is not None:
        temperature = tl.load(temperature_ptr)
    tl.store(output_ptr + offsets, tl.div_rn(shifted, temperature), in_bounds)


def _allocate_output(logits: Tensor, *_: Tensor | None) -> Tensor:
    return logits.new_empty(logits.shape, dtype=torch.float32)


def _launch_divide(logits: Tensor, temperature: Tensor, max_logit: Tensor | None) -> Tensor:
    # Without `max_logit`, one long row keeps the loads vectorized for any class count.
    column_count = logits.numel() if max_logit is None else logits.shape[-1]
    row_count, output = logits.numel() // column_count, _allocate_output(logits)
    block_columns = min(triton.next_power_of_2(column_count), _TILE_ELEMENT_COUNT)
    block_rows = _TILE_ELEMENT_COUNT // block_columns
    launch_kernel(
        divide_kernel,
        triton.cdiv(row_count, block_rows) * triton.cdiv(column_count, block_columns),
        logits,
        None if max_logit is None else max_logit.contiguous(),
        output,
        *((None, temperature.item()) if temperature.is_cpu else (temperature, 1.0)),
        row_count,
        column_count,
        MASK_THRESHOLD=get_mask_threshold(logits.dtype),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )
    return output


# As an operator, the launch is visible to dispatch modes such as `FakeTensorMode` and `make_fx`.
_LIBRARY = torch.library.Library("tempscale", "FRAGMENT")
_LIBRARY.define("divide_logits(Tensor logits, Tensor temperature, Tensor? max_logit) -> Tensor")
_LIBRARY.impl("divide_logits", _launch_divide, "CompositeExplicitAutograd")
_LIBRARY.impl("divide_logits", _allocate_output, "Meta")


def divide_logits(logits: Tensor, temperature: float | Tensor, max_logit: Tensor | None) -> Tensor:
    """Divide contiguous `logits` by a scalar, after subtracting a `(..., 1)` `max_logit`."""
    if not isinstance(temperature, Tensor):
        temperature = torch.tensor(temperature, dtype=torch.float32, device="cpu")
    return torch.ops.tempscale.divide_logits(logits, temperature, max_logit)
