"""Per-row sums over the classes of a block, from which the fit and the metrics are computed.

`compute_row_moments` in tests/support/oracles.py is the reference implementation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import devices
from ..chunking import iterate_row_slices
from ..numerics import LOG2_E, exp2_, get_min_exponent
from .block import Block
from .tiling import ScratchBuffer, get_tile_size

# Almost the largest float32. Multiplied by it, a gap of 1e-31 exceeds any class index.
_ARGMAX_GAP_SCALE = 3e38
# Below this size a kernel saves about 1 ms per call, and takes 0.6 s to compile. Streamed batches
# are concatenated to at least half a tile, so they exceed it.
_MIN_KERNEL_LOGIT_COUNT = 1 << 22


class RowMoments(NamedTuple):
    """Sums of the softmax terms `2^x`, where `x = beta * (logits - max_logit) / ln 2`.

    Attributes:
        powers: `(order + 1, len(betas), n)`, the sums of `2^x * x^k` for k from 0 to `order`.
        non_max_sum: `(n,)` the sum of the terms at `non_max_beta` minus 1, with no cancellation.
        non_max_square_sum: `(n,)` the same for the squares of those terms.
        predicted: `(n,)` the first class with the largest logit.
    """

    powers: Tensor
    non_max_sum: Tensor | None = None
    non_max_square_sum: Tensor | None = None
    predicted: Tensor | None = None


def should_use_kernel(logits: Tensor) -> bool:
    """Return whether a fit or an evaluation reads `logits` with a Triton kernel."""
    return devices.should_use_triton(logits, _MIN_KERNEL_LOGIT_COUNT)


def compute_row_moments(
    block: Block,
    betas: Sequence[float] = (),
    order: int = 0,
    *,
    non_max_beta: float | None = None,
    predict: bool = False,
    dtype: torch.dtype | None = None,
) -> RowMoments:
    """Compute the moments of `block` at the inverse temperatures `betas`, in one read.

    `non_max_sum` needs `non_max_beta`. `non_max_square_sum` and `predicted` need `predict` too.
    """
    dtype = dtype or block.max_logit.dtype
    scales = [get_exponent_scale(beta, dtype) for beta in betas]
    non_max_scale = None if non_max_beta is None else get_exponent_scale(non_max_beta, dtype)
    arguments = block, scales, order, non_max_scale, predict, dtype
    if should_use_kernel(block.logits):
        from .moments_triton import launch_moments_kernel

        return RowMoments(*launch_moments_kernel(*arguments))
    return _compute_moments_with_pytorch(*arguments)


def get_exponent_scale(beta: float, dtype: torch.dtype) -> float:
    """Return `beta / ln 2`, clamped so that it is neither 0 nor inf in `dtype`."""
    limits = torch.finfo(dtype)
    return min(max(beta * LOG2_E, limits.tiny), limits.max)


def compute_softmax_terms(
    block: Block, exponents: Tensor, scale: float, out: Tensor | None = None
) -> Tensor:
    """Return `2^exponents`, with exactly 0 for masked classes, in place or in `out`.

    Args:
        exponents: Shifted logits of `block` times at most `scale`. They may be clamped in place.
    """
    min_exponent = get_min_exponent(exponents.dtype)
    if scale * block.max_gap > -min_exponent:
        exponents.clamp_(min=min_exponent)
    terms = exp2_(exponents, out)
    return torch.threshold_(terms, 2 ** (min_exponent + 1), 0) if block.masked else terms


def _compute_moments_with_pytorch(
    block: Block,
    scales: list[float],
    order: int,
    non_max_scale: float | None,
    predict: bool,
    dtype: torch.dtype,
) -> RowMoments:
    row_count, class_count, device = len(block), block.class_count, block.max_logit.device
    powers = block.max_logit.new_empty(order + 1, len(scales), row_count, dtype=dtype)
    term_sum, non_max_sum, square_sum, negative_argmax = powers.new_empty(4, row_count)
    exponent_buffer, term_buffer = ScratchBuffer(dtype, device), ScratchBuffer(dtype, device)
    # A small block processes many scales per operation, to amortize the operation's overhead.
    scale_group_size = max(1, get_tile_size(device) // (row_count * class_count))
    scale_tensor = devices.create_tensor_like(powers, scales) if len(scales) > 1 else None
    negative_index = torch.arange(0, -class_count, -1, dtype=dtype, device=device) if predict else 0

    for rows, shifted in block.iterate_shifted_tiles(dtype):
        if predict:
            # `argmax` is several times slower than `amax`. The key `-index - huge * gap` is the
            # negative index for the largest logits and far lower for all others, so its maximum
            # is the negative of the first such index.
            keys = term_buffer.get_view(*shifted.shape)
            torch.add(negative_index, shifted, alpha=_ARGMAX_GAP_SCALE, out=keys)
            torch.amax(keys, 1, out=negative_argmax[rows])
        if non_max_scale is not None:
            exponents = term_buffer.get_view(*shifted.shape) if scales else shifted
            torch.mul(shifted, non_max_scale, out=exponents)
            terms = compute_softmax_terms(block, exponents, non_max_scale)
            torch.sum(terms, 1, out=term_sum[rows])
            # The maximum's term of 1 would absorb terms below 1e-7. `frac` removes all such 1s.
            torch.sum(terms.frac_(), 1, out=non_max_sum[rows])
            if predict:
                if non_max_scale * block.max_gap > -get_min_exponent(dtype) / 2:
                    terms.clamp_(min=2 ** (get_min_exponent(dtype) / 2))
                torch.sum(terms.mul_(terms), 1, out=square_sum[rows])
        for group in iterate_row_slices(len(scales), scale_group_size):
            if scale_tensor is None:
                exponents, outputs = shifted.mul_(scales[0]), powers[:, 0, rows]
            else:
                exponents = exponent_buffer.get_view(len(scales[group]), *shifted.shape)
                torch.mul(shifted, scale_tensor[group, None, None], out=exponents)
                outputs = powers[:, group, rows]
            terms = term_buffer.get_view(*exponents.shape)
            terms = compute_softmax_terms(block, exponents, max(scales[group]), terms)
            for power, output in enumerate(outputs.unbind()):
                torch.sum(terms.mul_(exponents) if power else terms, -1, out=output)

    if non_max_scale is None:
        return RowMoments(powers)
    tie_count = term_sum.sub_(non_max_sum).round_().sub_(1)  # All but one of the removed 1s.
    if not predict:
        return RowMoments(powers, non_max_sum.add_(tie_count))
    # The index is inf in a fully masked row, and NaN in an unvalidated invalid one.
    predicted = negative_argmax.neg_().nan_to_num_(posinf=class_count - 1).long()
    return RowMoments(powers, non_max_sum.add_(tie_count), square_sum.add_(tie_count), predicted)
