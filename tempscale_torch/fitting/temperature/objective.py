"""The summed loss as a function of the inverse temperature, beta = 1 / T.

1. With g the gaps of a row's logits, its loss is `log Z(beta) + beta * target_gap`, where
   `Z = sum(exp(-beta * g))`.
2. So the summed loss is `sum(w * log Z) + beta * target_gap_sum`. It depends on the targets only
   through `target_gap_sum = sum(w * target_gap)`.
3. `log Z(beta * (1 + d))` is the cumulant-generating function of `-beta * g` under the softmax at
   beta: its k-th derivative in d is the k-th cumulant. The first is `-beta` times the expected gap.

All derivatives in this package are taken in d, the relative change of beta. An example's
*gradient* is the first derivative of its loss. The sum of the squared gradients gives the
confidence interval of T.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.block import Block
from ...data.moments import compute_row_moments, compute_softmax_terms, get_exponent_scale
from ...data.row_chunk import SplitExampleReducer
from ...devices import create_tensor_like
from ...numerics import LOG2_E, Float64Array


class Totals(NamedTuple):
    """Sums over rows that do not depend on beta. As arrays, they are additive across blocks.

    Attributes:
        row_count: The number of fitted rows.
        excluded_row_count: The number of rows excluded because their target class is masked.
        logit_evidence: The sum of `Block.logit_evidence`.
        weight_sum: The sum of the weights.
        target_gap_sum: The weighted sum of the target gaps.
        misclassified_weight: The weight of the rows with a positive target gap.
        uniform_loss: The summed loss of a uniform distribution over the unmasked classes.
        example_count: The number of examples with at least one fitted row.
        grouped_block_count: The number of blocks whose examples contain several rows.
    """

    row_count: float = 0
    excluded_row_count: float = 0
    logit_evidence: float = 0
    weight_sum: float = 0
    target_gap_sum: float = 0
    misclassified_weight: float = 0
    uniform_loss: float = 0
    example_count: float = 0
    grouped_block_count: float = 0


def count_examples(row_counts: Tensor) -> Tensor:
    """Return the number of examples with a positive row count."""
    return row_counts.sign().sum()


def compute_totals(
    block: Block, gap_limit: float, example_counter: SplitExampleReducer | None
) -> Totals:
    """Return the totals of a block without excluded rows.

    Args:
        gap_limit: Classes with a gap of at least this count as masked.
        example_counter: A reducer of `count_examples`, or None to count no examples.
    """
    device_sums = {
        "target_gap_sum": block.apply_weights(block.target_gap).sum(),
        "misclassified_weight": block.apply_weights(block.target_gap.sign()).sum(),
    }
    if block.weight is not None:
        device_sums["weight_sum"] = block.weight.sum()
    if block.max_gap >= gap_limit:  # At beta = 0, Z is the number of unmasked classes.
        masked_block = replace(block, masked=True, gap_limit=gap_limit)
        unmasked_counts = compute_row_moments(masked_block, [0.0]).powers[0, 0]
        device_sums["uniform_loss"] = block.apply_weights(unmasked_counts.double().log()).sum()
    has_partial_examples = block.index is not None or block.split_example_index is not None
    if example_counter and has_partial_examples and block.rows_per_example > 1:
        row_counts = block.sum_by_example(torch.ones_like(block.target_gap))
        device_sums["example_count"] = example_counter.compute_increment(block, row_counts)
    sums = dict(zip(device_sums, torch.stack(list(device_sums.values())).tolist(), strict=True))
    sums.setdefault("weight_sum", len(block))
    sums.setdefault("uniform_loss", sums["weight_sum"] * math.log(block.class_count))
    sums.setdefault("example_count", len(block) // block.rows_per_example if example_counter else 0)
    return Totals(
        row_count=len(block),
        logit_evidence=block.logit_evidence,
        grouped_block_count=block.rows_per_example > 1,
        **sums,
    )


def convert_powers_to_cumulants(powers: Tensor) -> Tensor:
    """Convert `RowMoments.powers` to log2 Z and the cumulants of the exponent, in that shape."""
    order = powers.shape[0] - 1
    output = torch.empty_like(powers)
    log_z, *cumulants = output.unbind()
    moments = torch.div(powers[1:], powers[0], out=output[1:])[:-1].clone().unbind()
    torch.log2(powers[0], out=log_z)
    for degree in range(1, order):  # The recurrence from raw moments to cumulants.
        for lower in range(degree):
            coefficient = -math.comb(degree, lower)
            cumulants[degree].addcmul_(
                cumulants[lower], moments[degree - lower - 1], value=coefficient
            )
    return output


def compute_cumulants(
    block: Block,
    betas: Sequence[float],
    order: int,
    dtype: torch.dtype | None = None,
    *,
    include_unscaled: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Read the logits of `block` once.

    Returns:
        The output of `convert_powers_to_cumulants` and, with `include_unscaled`, each row's
        `log Z` at T = 1.
    """
    if block.label_count and block.max_logit.is_cpu:
        return _compute_sigmoid_cumulants(block, betas, order, dtype, include_unscaled)
    moments = compute_row_moments(
        block, betas, order, non_max_beta=1.0 if include_unscaled else None, dtype=dtype
    )
    unscaled_log_z = None if moments.non_max_sum is None else moments.non_max_sum.log1p_()
    return convert_powers_to_cumulants(moments.powers), unscaled_log_z


def _compute_sigmoid_cumulants(
    block: Block,
    betas: Sequence[float],
    order: int,
    dtype: torch.dtype | None,
    include_unscaled: bool,
) -> tuple[Tensor, Tensor | None]:
    """Compute `compute_cumulants` of a sigmoid task in closed form, for `order` 3 or 5.

    With x the exponent of the less likely class and p its probability, the row's exponent is x
    times a Bernoulli variable. With `v = p (1 - p)`, the cumulants of that variable are p, v,
    v (1 - 2 p), v (1 - 6 v) and v (1 - 2 p) (1 - 12 v). This takes a third of the operations of
    the general moments.
    """
    gaps = block.get_sigmoid_logits().to(dtype or block.max_logit.dtype).abs()
    scales = [get_exponent_scale(beta, gaps.dtype) for beta in betas]
    exponent = gaps * -create_tensor_like(gaps, scales)[:, None]
    output = gaps.new_empty(order + 1, *exponent.shape)
    log_z, mean, variance, third_cumulant, *higher_cumulants = output.unbind()

    odds = compute_softmax_terms(block, exponent, max(scales), variance)
    torch.add(odds, 1, out=log_z)
    probability = odds.div_(log_z)
    log_z.log2_()
    torch.mul(exponent, probability, out=mean)
    deviation = exponent - mean  # x (1 - p)
    torch.mul(mean, deviation, out=variance)
    torch.mul(variance, deviation.sub_(mean), out=third_cumulant)
    if higher_cumulants:
        squared_exponent = exponent.mul_(exponent)
        torch.sub(squared_exponent, variance, alpha=6, out=higher_cumulants[0]).mul_(variance)
        torch.sub(squared_exponent, variance, alpha=12, out=higher_cumulants[1]).mul_(
            third_cumulant
        )
    if not include_unscaled:
        return output, None
    return output, compute_softmax_terms(block, gaps.mul_(-LOG2_E), LOG2_E).log1p_()


def sum_squared_gradients(derivatives: Tensor) -> Tensor:
    """Return the sum of `g^2` and its two derivatives, `(3, betas)`, from each example's gradient
    g and its two derivatives, `(3, betas, examples)`. All are in bits."""
    matrices = derivatives.transpose(0, 1)
    with torch.autocast(derivatives.device.type, enabled=False):
        products = (matrices[:, :2] @ matrices.mT).permute(1, 2, 0)
    return torch.stack([products[0, 0], 2 * products[0, 1], 2 * (products[0, 2] + products[1, 1])])


def sum_derivatives(
    block: Block, betas: Sequence[float], cumulants: Tensor, gradient_reducer: SplitExampleReducer
) -> Float64Array:
    """Sum the output of `compute_cumulants` over the rows, overwriting it.

    Args:
        gradient_reducer: A reducer of `sum_squared_gradients`.

    Returns:
        `(order + 1 + 3, betas)`: `sum(w * log Z)` and its derivatives, and then the sum of the
        squared gradients and its first two derivatives.
    """
    weighted = block.apply_weights(cumulants)
    log_z_sums = weighted.sum(-1)
    # A row's gradient is its first cumulant plus the target's term. The derivatives of the
    # gradient are the second and third cumulants.
    scales = create_tensor_like(weighted, [beta * LOG2_E for beta in betas])[:, None]
    weighted[1].addcmul_(scales, block.apply_weights(block.target_gap).to(weighted.dtype))
    squared_sums = gradient_reducer.compute_increment(block, block.sum_by_example(weighted[1:4]))
    sums = torch.cat([log_z_sums, squared_sums]).cpu().numpy()

    # The exponents are in bits, so a quantity of degree k is LOG2_E^k times its value in nats.
    # log2 Z has degree 1, a cumulant its order, and a product the sum of its factors' degrees.
    degrees = [1, *range(1, len(cumulants)), 2, 3, 4]
    return sums / LOG2_E ** np.array(degrees)[:, None]


def sum_mean_gaps(blocks: Iterable[Block]) -> float:
    """Return the weighted sum of each row's mean unmasked gap.

    This is the expected `target_gap_sum` of random targets. Below it, the loss has a minimum.
    """
    total = 0.0
    for block in blocks:
        mean_gaps = torch.empty_like(block.target_gap)
        for row_slice, shifted_logits in block.iterate_shifted_tiles(torch.float64):
            mean_gaps[row_slice] = -shifted_logits.nan_to_num_(neginf=math.nan).nanmean(1)
        total += block.apply_weights(mean_gaps).sum().item()
    return total


def compute_margins(block: Block) -> Tensor:
    """Return each row's margin, its smallest positive gap, or inf if it has none."""
    return torch.cat([compute_tile_margins(tile) for _, tile in block.iterate_shifted_tiles()])


def compute_tile_margins(shifted_logits: Tensor) -> Tensor:
    """Return the margins of one of `Block.iterate_shifted_tiles`, overwriting it."""
    return -shifted_logits.masked_fill_(shifted_logits == 0, -math.inf).amax(1)


def compute_pseudo_error(totals: Totals, median_margin: float, mean_gap_sum: float) -> float:
    """Return the `target_gap_sum` to fit when no row is misclassified.

    It is that of half a misclassified row, with the mean weight and a gap of `median_margin`.
    The bound `mean_gap_sum` guarantees an optimum; it applies when there is a single row.
    """
    return 0.5 * min(median_margin * totals.weight_sum / totals.row_count, mean_gap_sum)
