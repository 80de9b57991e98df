"""Constructing a scaler from a method name, from a fit, or from a file."""

import os
from typing import Any

from torch import nn

from ..data.rows import Task
from ..fitting.methods import Method
from ..fitting.result import Fit
from ..inference.loop import validate_model
from .adaptive import AdaptiveScaler
from .affine import AffineScaler
from .base import Scaler
from .folding import validate_folded_temperature
from .serialization import attribute_errors_to_file, read_state
from .temperature import TemperatureScaler

_SCALER_CLASSES: dict[str, type[Scaler]] = {
    scaler_class._SERIALIZED_NAME: scaler_class
    for scaler_class in (TemperatureScaler, AdaptiveScaler, AffineScaler)
}


def create_scaler(
    method: Method,
    class_count: int,
    *,
    task: Task = "multiclass",
    class_dim: int = -1,
    ignore_index: int | None = -100,
    fit: Fit | None = None,
) -> Scaler:
    """Return a scaler for `method` without a model, with the parameters of `fit` or unfitted."""
    options: dict[str, Any] = {"task": task, "class_dim": class_dim}
    if method not in _SCALER_CLASSES:
        options |= {"num_classes": class_count, "structure": method}
    scaler = _SCALER_CLASSES.get(method, AffineScaler)(**options)
    return scaler._apply_fit(fit, ignore_index, class_count)


def load_scaler(path: str | os.PathLike[str], model: nn.Module | None = None) -> Scaler:
    """Load the scaler that `save` wrote to `path`, and wrap `model` in it.

    Raises:
        ValueError: If the file is damaged or has a newer format, or if `model` and the saved
            scaler's model differ in the temperature that is folded into them.
    """
    validate_model(model)  # Before reading, so that the error is not attributed to the file.
    state = read_state(path)
    if model is not None:
        validate_folded_temperature(model, state.folded_temperature)
    with attribute_errors_to_file(path):
        if state.method not in _SCALER_CLASSES:
            raise ValueError(
                f"method must be one of {tuple(_SCALER_CLASSES)}, got {state.method!r}"
            )
        # The constructor allocates `num_classes` elements, so bound it by the file's size first.
        class_count = state.options.get("num_classes")
        if class_count is not None and class_count != len(state.parameters["bias"]):
            raise ValueError(f"num_classes={class_count} must equal the length of bias")
        scaler = _SCALER_CLASSES[state.method]._build_from_state(state, model)
        scaler._validate_parameters()
    return scaler
