"""The solver: Halley steps choose where to expand the loss, and LBFGS minimizes the expansion.

Each expansion is one pass over the logits. A poor step costs a pass but no accuracy, since the
result is the minimum of the last expansion.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.block import Block
from ...data.row_chunk import SplitExampleReducer
from ...data.tiling import get_tile_size
from ..lbfgs import minimize
from .objective import compute_cumulants, sum_derivatives, sum_squared_gradients

# A Taylor series is used up to this error in log T, and up to this |d|.
_TOLERANCE, _MAX_RADIUS = 1e-6, 0.15
# Its radius of convergence is at least about pi / log C, so its coefficients grow by at most this.
_COEFFICIENT_RATIO = 4

# The limit on a step in log beta doubles each time that a step reaches it.
_INITIAL_STEP_LIMIT, _MAX_STEP_LIMIT = 2.0, 16.0
# Halley's correction may multiply or divide Newton's step by at most this.
_MAX_CORRECTION = 3
# A step longer than this fraction of the bracket may start a cycle, and is replaced by bisection.
_MAX_BRACKET_FRACTION = 0.8

# The initial beta is fitted on a sample, whose size these bound.
_MIN_SAMPLE_STRIDE, _MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_TILE_COUNT = 12, 1 << 14, 4
# The search on the sample stops after a step in log beta shorter than the tolerance.
_SAMPLE_STEP_TOLERANCE, _MAX_SAMPLE_STEP_COUNT = 0.3, 4


class Optimum(NamedTuple):
    """The minimum of the summed loss. Derivatives are in log T.

    Attributes:
        log_z: The weighted sum of the rows' `log Z`.
        curvature: The second derivative of the loss.
        squared_gradient_sum: The sum of the squared gradients of the examples.
    """

    beta: float
    log_z: float
    curvature: float
    squared_gradient_sum: float


# These two are several times as fast as `numpy.polynomial` on six coefficients.
def _evaluate_polynomial(coefficients: Sequence[float], argument: float) -> float:
    value = 0.0
    for coefficient in reversed(coefficients):
        value = value * argument + coefficient
    return value


def _differentiate_polynomial(coefficients: Sequence[float]) -> list[float]:
    return [power * coefficient for power, coefficient in enumerate(coefficients)][1:]


@dataclass(frozen=True)
class TaylorSeries:
    """Polynomials in d, lowest power first, for the inverse temperature `beta * (1 + d)`.

    Attributes:
        log_z: The weighted sum of the rows' `log Z`.
        squared_gradient_sum: The sum of the squared gradients of the examples.
    """

    beta: float
    log_z: Sequence[float]
    squared_gradient_sum: Sequence[float]

    def __add__(self, other: "TaylorSeries") -> "TaylorSeries":
        """Return the series of both sets of rows at the same beta, truncated to the lower order."""
        return TaylorSeries(
            self.beta,
            list(map(operator.add, self.log_z, other.log_z)),
            list(map(operator.add, self.squared_gradient_sum, other.squared_gradient_sum)),
        )

    def _build_normalized_loss(self, target_gap_sum: float) -> list[float]:
        """Return the loss polynomial, shifted to 0 at d = 0 and scaled to a curvature of 1."""
        coefficients = [0, self.log_z[1] + self.beta * target_gap_sum, *self.log_z[2:]]
        return [coefficient / (2 * self.log_z[2]) for coefficient in coefficients]

    def contains_minimum(self, target_gap_sum: float) -> bool:
        """Return whether the loss has its minimum within the radius where the series is accurate.

        The first truncated term is estimated from each of the last two. It changes the gradient by
        `truncation_coefficient * d^order`, which at a curvature of 1 is the error of the minimum.
        """
        if not self.log_z[2] > 0:
            return False
        loss = self._build_normalized_loss(target_gap_sum)
        order, gradient = len(loss) - 1, _differentiate_polynomial(loss)
        truncation_coefficient = max(
            power * abs(loss[power]) * _COEFFICIENT_RATIO ** (order + 1 - power)
            for power in (order - 1, order)
        )
        radius = min((_TOLERANCE / (truncation_coefficient + 1e-300)) ** (1 / order), _MAX_RADIUS)
        lower, upper = (_evaluate_polynomial(gradient, delta) for delta in (-radius, radius))
        return lower <= 0 <= upper

    def find_minimum(self, target_gap_sum: float) -> Optimum:
        """Minimize `log_z + beta * target_gap_sum` over log T with LBFGS."""
        loss = self._build_normalized_loss(target_gap_sum)
        gradient = _differentiate_polynomial(loss)

        def evaluate_loss(log_ratio: Tensor) -> tuple[float, Tensor]:
            delta = math.expm1(-log_ratio.item())
            log_gradient = -(1 + delta) * _evaluate_polynomial(gradient, delta)
            return _evaluate_polynomial(loss, delta), torch.full_like(log_ratio, log_gradient)

        # The parameter is log T minus its value at d = 0.
        start = torch.zeros(1, dtype=torch.float64, device="cpu")
        log_ratio = minimize(evaluate_loss, start, gradient_tolerance=1e-9, loss_tolerance=1e-20)
        delta = math.expm1(-log_ratio.item())
        curvature = _differentiate_polynomial(_differentiate_polynomial(self.log_z))
        squared_gradient_sum = max(_evaluate_polynomial(self.squared_gradient_sum, delta), 0)
        return Optimum(
            beta=self.beta * (1 + delta),
            log_z=_evaluate_polynomial(self.log_z, delta),
            curvature=_evaluate_polynomial(curvature, delta) * (1 + delta) ** 2,
            squared_gradient_sum=squared_gradient_sum * (1 + delta) ** 2,
        )


def expand_loss(
    blocks: Iterable[Block],
    beta: float,
    order: int,
    dtype: torch.dtype | None = None,
    *,
    include_unscaled: bool = False,
) -> tuple[TaylorSeries, float]:
    """Read `blocks` once.

    Returns:
        The Taylor series at `beta` and, with `include_unscaled`, the sum of `log Z` at T = 1.
    """
    sums, unscaled_log_z = np.zeros(order + 4), 0.0
    gradient_reducer = SplitExampleReducer(sum_squared_gradients)
    for block in blocks:
        cumulants, unscaled_row_log_z = compute_cumulants(
            block, [beta], order, dtype, include_unscaled=include_unscaled
        )
        sums += sum_derivatives(block, [beta], cumulants, gradient_reducer)[:, 0]
        if unscaled_row_log_z is not None:
            unscaled_log_z += block.apply_weights(unscaled_row_log_z).sum().item()
    polynomials = (
        [value / math.factorial(power) for power, value in enumerate(derivatives.tolist())]
        for derivatives in (sums[:-3], sums[-3:])
    )
    return TaylorSeries(beta, *polynomials), unscaled_log_z


class HalleySearch:
    """Bracketed Halley steps in log beta.

    At the optimum, the sum of the expected gaps equals `target_gap_sum`. The log of their ratio is
    nearly linear in log beta at both low and high confidence, so the steps search for its root.
    """

    def __init__(self, target_gap_sum: float) -> None:
        self._target_gap_sum = target_gap_sum
        self._min_beta, self._max_beta = 0.0, math.inf
        self._step_limit = _INITIAL_STEP_LIMIT

    def propose_beta(self, series: TaylorSeries) -> float:
        """Update the bracket with `series`, and return the beta of the next expansion."""
        _, linear, quadratic, cubic, *_ = series.log_z
        expected_gap, target_gap = -linear, series.beta * self._target_gap_sum
        if expected_gap > target_gap:
            self._min_beta = series.beta
        else:
            self._max_beta = series.beta

        step = math.copysign(math.inf, expected_gap - target_gap)
        if expected_gap > 0 and quadratic > 0 and target_gap > 0:
            elasticity = 2 * quadratic / expected_gap  # Minus the derivative of the log ratio.
            second_derivative = -6 * cubic / expected_gap - elasticity - elasticity**2
            newton_step = math.log(expected_gap / target_gap) / elasticity
            correction = 1 - newton_step * second_derivative / (2 * elasticity)
            step = newton_step / min(max(correction, 1 / _MAX_CORRECTION), _MAX_CORRECTION)
        if abs(step) > self._step_limit:
            step = math.copysign(self._step_limit, step)
            self._step_limit = min(2 * self._step_limit, _MAX_STEP_LIMIT)

        beta = series.beta * math.exp(step)
        bracket_width = math.log(self._max_beta / self._min_beta) if self._min_beta else math.inf
        if abs(step) > _MAX_BRACKET_FRACTION * bracket_width:
            beta = math.sqrt(self._min_beta) * math.sqrt(self._max_beta)
        if not 1e-36 < beta < 1e36:
            raise ValueError("the optimal temperature is outside [1e-36, 1e36]: rescale the logits")
        return beta


class RowSample:
    """Evenly spaced rows, copied into one small block on which the first steps are cheap."""

    def __init__(self, row_count: int, first_block: Block) -> None:
        self._class_count = first_block.class_count
        max_logit_count = _MAX_SAMPLE_TILE_COUNT * get_tile_size(first_block.max_logit.device)
        max_row_count = min(_MAX_SAMPLE_ROW_COUNT, max_logit_count // self._class_count + 1)
        # An odd stride samples both classes of alternating targets.
        self._stride = max(_MIN_SAMPLE_STRIDE, row_count // max_row_count) | 1
        self._row_offset = 0
        self._chunks: list[tuple[Tensor, Tensor]] = []

    def add_block(self, block: Block) -> None:
        start = -self._row_offset % self._stride
        self._row_offset += len(block)
        if start < len(block) and block.class_count == self._class_count:
            subset = block.select_rows(slice(start, None, self._stride))
            weight = subset.get_weights()
            tiles = subset.iterate_shifted_tiles()
            self._chunks += [(tile.clone(), weight[row_slice]) for row_slice, tile in tiles]

    def estimate_beta(self, initial_beta: float, mean_target_gap: float) -> float:
        """Approximate the optimum from the sampled logits and the `mean_target_gap` of all rows."""
        logits, weight = (torch.cat(column) for column in zip(*self._chunks, strict=True))
        self._chunks.clear()
        zeros = logits.new_zeros(len(weight))
        block = Block(logits, zeros, zeros, weight=weight)
        search, beta = HalleySearch(mean_target_gap * weight.sum().item()), initial_beta
        for _ in range(_MAX_SAMPLE_STEP_COUNT):
            series, _ = expand_loss([block], beta, order=3)
            beta = search.propose_beta(series)
            if abs(math.log(beta / series.beta)) < _SAMPLE_STEP_TOLERANCE:
                return beta
        return initial_beta
