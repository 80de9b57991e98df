"""The regularized fit that the adaptive and affine methods share."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from .dataset import Dataset
from .lbfgs import minimize
from .result import Fit


def minimize_penalized_loss(
    compute_loss: Callable[[Tensor], tuple[float, Tensor]],
    compute_penalty_gradient: Callable[[Tensor], Tensor],
    map_to_parameters: Callable[[Tensor], Tensor],
    map_gradient: Callable[[Tensor], Tensor],
    start: Tensor,
    tolerances: tuple[float, float],
) -> tuple[Tensor, float]:
    """Minimize a loss plus a quadratic penalty by LBFGS. Return the parameters and their loss.

    Args:
        compute_loss: Returns the summed loss and its gradient.
        compute_penalty_gradient: Returns `P @ theta` for the penalty `theta @ P @ theta / 2`.
        map_to_parameters: A linear preconditioner, from coordinates in which the Hessian is close
            to the identity. `map_gradient` is its transpose.
        start: The initial point, in the preconditioned coordinates.
        tolerances: Those of the gradient, in standard errors, and of the objective, in nats.
    """
    loss_by_objective: dict[float, float] = {}  # Avoids a final pass over the data.

    def compute_objective(point: Tensor) -> tuple[float, Tensor]:
        parameters = map_to_parameters(point)
        loss, gradient = compute_loss(parameters)
        penalty_gradient = compute_penalty_gradient(parameters)
        objective = loss + (penalty_gradient * parameters).sum().item() / 2
        loss_by_objective[objective] = loss
        return objective, map_gradient(gradient + penalty_gradient)

    optimum = minimize(
        compute_objective, start, gradient_tolerance=tolerances[0], loss_tolerance=tolerances[1]
    )
    return map_to_parameters(optimum), loss_by_objective[min(loss_by_objective)]


def fit_with_effective_sample_size(
    dataset: Dataset,
    fit_parameters: Callable[[float], Fit],
    calibrate: Callable[..., Tensor],
    is_per_class: bool,
) -> Fit:
    """Fit, and refit with fewer effective rows if the residuals correlate within examples.

    Args:
        fit_parameters: Fits, given the effective sample size divided by the row count.
        calibrate: The transform, which takes the values of the fit as keyword arguments.
        is_per_class: Whether the transform has per-class parameters.
    """
    sample_ratio = dataset.compute_effective_sample_ratio()
    fit = fit_parameters(sample_ratio)
    transform = partial(
        calibrate, temperature=fit.result.temperature, is_sigmoid=dataset.is_sigmoid, **fit.values
    )
    inliers = dataset.select_inliers(fit.gap_limit)
    design_effect = inliers.compute_design_effect(transform, is_per_class)
    return fit_parameters(sample_ratio / design_effect) if design_effect > 1 else fit
