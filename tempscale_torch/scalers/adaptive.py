"""Calibration by a row-dependent temperature."""

import torch
from torch import Tensor, nn

from ..data.rows import Task
from ..fitting.adaptive.transform import (
    FEATURE_COUNT,
    KNOTS,
    MAX_GAP,
    MAX_LOG_SLOPE,
    SLOPE_COUNT,
    calibrate_logits,
)
from ..inference.outputs import LogitsKey
from .in_memory import InMemoryScaler

_PARAMETER_NAMES = ("log_slopes", "weight", "centre", "spread", "last_knot")


class AdaptiveScaler(InMemoryScaler):
    """A temperature that depends on the row and on each logit's gap to the row's maximum.

    It preserves the ranking within each row, and has nine parameters for any class count. It has
    the methods and arguments of `TemperatureScaler`, but a fit stores all logits in memory. The
    maximum of each output row is 0.

    Attributes:
        log_slopes: `(5,)`, one per segment of the gaps, from the smallest gaps to the largest.
        weight: `(3,)`, the weights of the row features in the row's inverse temperature.

    Example:
        >>> logits = torch.tensor([[1.0, 0.0], [0.0, 8.0]]).repeat(1000, 1)
        >>> target = torch.tensor([0, 1] * 800 + [1, 1] * 100 + [1, 0] * 100)
        >>> scaler = AdaptiveScaler().fit_logits(logits, target)
        >>> scaler(logits[:2]).softmax(-1).detach().round(decimals=1)
        tensor([[0.8000, 0.2000],
                [0.1000, 0.9000]])
    """

    _SERIALIZED_NAME = "adaptive"

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        temperature: float = 1.0,
        task: Task = "multiclass",
        class_dim: int = -1,
        logits_key: LogitsKey = "logits",
    ) -> None:
        super().__init__(
            model, temperature=temperature, task=task, class_dim=class_dim, logits_key=logits_key
        )
        new_zeros = self.log_temperature.detach().new_zeros
        self.log_slopes = nn.Parameter(new_zeros(SLOPE_COUNT))
        self.weight = nn.Parameter(new_zeros(FEATURE_COUNT))
        self.register_buffer("centre", new_zeros(FEATURE_COUNT))
        self.register_buffer("spread", torch.ones_like(self.weight.detach()))
        self.register_buffer("last_knot", new_zeros(()) + MAX_GAP)

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        if self.last_knot < KNOTS[-1] or self.spread.min() <= 0:
            raise ValueError(f"last_knot must be at least {KNOTS[-1]}, and spread must be positive")
        if self.log_slopes.max() > MAX_LOG_SLOPE:
            raise ValueError(f"log_slopes must be at most {MAX_LOG_SLOPE}")

    def _infer_is_sigmoid(self, parameters: dict[str, Tensor]) -> bool | None:
        if {"centre", "last_knot"} <= parameters.keys() and parameters["last_knot"] < MAX_GAP / 2:
            return not parameters["centre"].any()  # A sigmoid task has no features.
        return None

    def _transform_rows(self, logits: Tensor) -> Tensor:
        values = {name: getattr(self, name) for name in _PARAMETER_NAMES}
        return calibrate_logits(logits, self.log_temperature[0].exp(), self._is_sigmoid, **values)
