"""Calibration by a temperature and per-class parameters."""

from typing import Any, get_args

from torch import Tensor, nn

from ..data.rows import Task
from ..errors import Message, Parameter
from ..fitting.affine.transform import (
    MAX_MATRIX_CLASS_COUNT,
    Structure,
    calibrate_logits,
    validate_class_count,
)
from ..inference.outputs import LogitsKey
from .in_memory import InMemoryScaler


class AffineScaler(InMemoryScaler):
    """A temperature, followed by a regularized per-class affine transform.

    It corrects miscalibration that differs by class, so it can change the argmax. It has the
    methods of `TemperatureScaler`, but a fit stores all logits in memory.

    Args:
        num_classes: The number of classes, or of labels. A binary task has 1 logit.
        structure: "bias" shifts each class under one shared scale, "vector" scales each, and
            "matrix" also mixes them. In a sigmoid task the last two are per-label Platt scaling.

    The other arguments are those of `TemperatureScaler`.

    Attributes:
        bias: `(C,)`.
        weight: The offset from the identity: `(1,)`, `(C,)` or `(C, C)`, by structure.

    Example:
        >>> import torch
        >>> logits = torch.tensor([[1.0, 0.0], [3.0, 0.0], [0.0, 1.0]]).repeat(500, 1)
        >>> target = torch.tensor([1, 0, 1] * 400 + [0, 0, 1] * 100)
        >>> scaler = AffineScaler(num_classes=2).fit_logits(logits, target)
        >>> scaler(logits[:3]).argmax(-1)
        tensor([1, 0, 1])
    """

    _SERIALIZED_NAME = "affine"

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        num_classes: int,
        structure: Structure = "vector",
        temperature: float = 1.0,
        task: Task = "multiclass",
        class_dim: int = -1,
        logits_key: LogitsKey = "logits",
    ) -> None:
        super().__init__(
            model, temperature=temperature, task=task, class_dim=class_dim, logits_key=logits_key
        )
        if structure not in get_args(Structure):
            raise ValueError(f"structure must be one of {get_args(Structure)}, got {structure!r}")
        if num_classes < (1 if self._is_sigmoid else 2) or (task == "binary" and num_classes > 2):
            raise ValueError(f"num_classes={num_classes} is invalid for task={task!r}")
        is_matrix = structure == "matrix" and not self._is_sigmoid
        if is_matrix and num_classes > MAX_MATRIX_CLASS_COUNT:
            raise ValueError(
                Message(
                    Parameter("method", "matrix", "structure='matrix'"),
                    f" supports at most {MAX_MATRIX_CLASS_COUNT:,} classes, got {num_classes:,}",
                    ". Use ",
                    Parameter("method", "vector", "structure='vector'"),
                )
            )
        self.structure: Structure = structure
        self.num_classes = 1 if task == "binary" else int(num_classes)
        new_zeros = self.log_temperature.detach().new_zeros
        self.bias = nn.Parameter(new_zeros(self.num_classes))
        weight_shape = (1,) if structure == "bias" else self.bias.shape * (1 + is_matrix)
        self.weight = nn.Parameter(new_zeros(weight_shape))
        self.register_buffer("shift", new_zeros(self.num_classes))
        self.register_buffer("log_floor", new_zeros(()) - 1e30)  # -inf would give NaN gradients.

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, num_classes={self.num_classes}, structure={self.structure!r}"
        )

    def _get_options(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes, "structure": self.structure}

    def _infer_is_sigmoid(self, parameters: dict[str, Tensor]) -> bool | None:
        # Release 0.1.0 did not mark sigmoid tasks, so any other value is inconclusive.
        return True if parameters.get("log_floor") == 0 else None

    def _transform_rows(self, logits: Tensor) -> Tensor:
        validate_class_count(logits.shape[-1], self.num_classes)
        values = {name: getattr(self, name) for name in ("shift", "log_floor", "bias", "weight")}
        return calibrate_logits(logits, self.log_temperature[0].exp(), self._is_sigmoid, **values)
