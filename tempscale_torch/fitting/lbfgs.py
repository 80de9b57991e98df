"""A wrapper of `torch.optim.LBFGS` for objectives that compute their own gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The fits are preconditioned, and converge in a small fraction of this.
_MAX_EVALUATION_COUNT = 625


class _LBFGS(torch.optim.LBFGS):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # The inherited method imports torch._dynamo, which would add a second to the first fit.
        self.param_groups.append({**self.defaults, **param_group})


def minimize(
    function: Callable[[Tensor], tuple[float, Tensor]],
    start: Tensor,
    *,
    gradient_tolerance: float,
    loss_tolerance: float,
) -> Tensor:
    """Return the point that minimizes `function`, which returns its value and gradient.

    The tolerances are absolute, so the caller scales the problem to a curvature near 1.

    Raises:
        ValueError: If LBFGS reaches its evaluation limit, or stops at a non-finite point.
    """
    point = start.clone()

    def evaluate_objective() -> float:
        loss, point.grad = function(point)
        return loss

    optimizer = _LBFGS(
        [point],
        max_iter=_MAX_EVALUATION_COUNT,
        max_eval=_MAX_EVALUATION_COUNT,
        history_size=10,
        tolerance_grad=gradient_tolerance,
        tolerance_change=loss_tolerance,
        line_search_fn="strong_wolfe",
    )
    torch.optim.LBFGS.step(optimizer, evaluate_objective)
    evaluation_count = optimizer.state[point].get("func_evals", 0)
    if evaluation_count >= _MAX_EVALUATION_COUNT or not point.isfinite().all():
        raise ValueError(
            f"LBFGS did not converge in {evaluation_count} evaluations of the loss (the limit is "
            f"{_MAX_EVALUATION_COUNT}). Check logits and sample_weight for extreme values"
        )
    return point
