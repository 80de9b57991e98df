"""Histograms of the gaps of wide rows, which make each further temperature nearly free.

The sums in `RowMoments.powers` have the form `sum(f(g))` over a row's gaps g, with f smooth.

1. The bit pattern of a positive float32 increases with its value, and its low bits are linear in
   it between powers of 2. So the high bits of a gap are a bin index, with 32 bins per factor of 2,
   and the low bits are its offset s in that bin, from 0 to 1.
2. Within a bin, f is close to the parabola through its values at s = 0, 1/2 and 1. The sum of that
   parabola over the bin's gaps needs only their count, `sum(s)` and `sum(s^2)`.
3. Those three become quadrature weights on the three nodes. All rows share the nodes, so the sums
   for many temperatures are one matrix product.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...data.block import Block
from ...data.tiling import ScratchBuffer
from ...devices import create_tensor_like
from ...numerics import LOG2_E, exp2_, get_min_exponent

# Adding _MIN_GAP to every gap gives the smallest gaps, including 0, bins of equal width. Gaps above
# _MAX_GAP count as masked. Both lie well outside the temperatures of the loss grid.
_MIN_EXPONENT, _MAX_EXPONENT = -20, 26
_MIN_GAP, _MAX_GAP = 2.0**_MIN_EXPONENT, 2.0**_MAX_EXPONENT
_MANTISSA_BIT_COUNT, _EXPONENT_BIAS = 23, 127  # Of float32.
_MIN_GAP_BITS = (_EXPONENT_BIAS + _MIN_EXPONENT) << _MANTISSA_BIT_COUNT
_OFFSET_BIT_COUNT = _MANTISSA_BIT_COUNT - 5
_BIN_WIDTH = 1 << _OFFSET_BIT_COUNT
_BIN_COUNT = (_MAX_EXPONENT - _MIN_EXPONENT) << (_MANTISSA_BIT_COUNT - _OFFSET_BIT_COUNT)


class GapHistogram:
    """The quadrature nodes and weights of the rows of one block."""

    def __init__(self, block: Block) -> None:
        bins, count, offset_sum, squared_offset_sum = _compute_bin_moments(block)
        lagrange_weights = [  # For the nodes s = 0, 1/2 and 1.
            count - 3 * offset_sum + 2 * squared_offset_sum,
            4 * (offset_sum - squared_offset_sum),
            2 * squared_offset_sum - offset_sum,
        ]
        self._weights = torch.cat(lagrange_weights, 1)
        node_indices = torch.cat([2 * bins, 2 * bins + 1, 2 * bins + 2])
        node_bits = (node_indices << (_OFFSET_BIT_COUNT - 1)) + _MIN_GAP_BITS
        self._node_gaps = node_bits.int().view(torch.float32).double() - _MIN_GAP

    def compute_powers(self, betas: Sequence[float], order: int) -> Tensor:
        """Approximate `compute_row_moments(block, betas, order).powers`."""
        scales = create_tensor_like(self._node_gaps, betas) * -LOG2_E
        exponents = torch.outer(scales, self._node_gaps).clamp_(min=get_min_exponent(torch.float32))
        basis = [exp2_(exponents.clone())]
        for _ in range(order):
            basis.append(basis[-1] * exponents)
        return torch.stack(basis) @ self._weights.T


def _compute_bin_moments(block: Block) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the indices of the non-empty bins, and by row their count, `sum(s)` and `sum(s^2)`."""
    device = block.max_logit.device
    sums = torch.zeros(2, len(block), _BIN_COUNT + 1, dtype=torch.float64, device=device)
    index_buffer = ScratchBuffer(torch.long, device)
    offset_buffer = ScratchBuffer(torch.float64, device)
    min_gap = block.max_logit.new_full((), _MIN_GAP)
    # Scattering dominates the time. `count_unit` exceeds any sum of squares, so adding it to each
    # square makes one scatter count the gaps as well.
    count_unit = sums.new_full((), 2.0 ** (2 * _OFFSET_BIT_COUNT + block.class_count.bit_length()))
    for row_slice, shifted_logits in block.iterate_shifted_tiles():
        gaps = torch.sub(min_gap, shifted_logits, out=shifted_logits).float()
        if block.max_gap > _MAX_GAP / 2:
            gaps.clamp_(max=_MAX_GAP)
        bits = gaps.view(torch.int32).sub_(_MIN_GAP_BITS)
        index = index_buffer.get_view(*bits.shape).copy_(bits)
        index.bitwise_right_shift_(_OFFSET_BIT_COUNT)
        offset = offset_buffer.get_view(*bits.shape).copy_(bits.bitwise_and_(_BIN_WIDTH - 1))
        sums[0, row_slice].scatter_add_(1, index, offset)
        squares = torch.addcmul(count_unit, offset, offset, out=offset)
        sums[1, row_slice].scatter_add_(1, index, squares)

    bins = torch.arange(_BIN_COUNT, device=device)
    if bins.is_cpu:  # On a GPU the empty bins cost less than a host synchronization.
        bins = bins[sums[1, :, :_BIN_COUNT].sum(0) > 0]
    offset_sum, packed_sum = sums.index_select(2, bins)
    count = (packed_sum / count_unit).floor_()
    return bins, count, offset_sum / _BIN_WIDTH, (packed_sum - count * count_unit) / _BIN_WIDTH**2
