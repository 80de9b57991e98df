"""A scaler's `forward` that has the signature of the wrapped model.

`torch.export` and the ONNX exporters match `dynamic_shapes` and keyword inputs against the
signature, and `(*args, **kwargs)` matches no specification that was written for the model.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn


class WithModelSignature:
    """A method decorator. The bound method has the signature of `scaler.model.forward`.

    It stores nothing on the scaler, so copying and pickling are unaffected.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, scaler: nn.Module | None, _: type | None = None) -> Any:
        if scaler is None:
            return self._function
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces bytecode and needs no signature.
            return partial(self._function, scaler)
        model = vars(scaler).get("_modules", {}).get("model")
        template = _forward_logits if model is None else getattr(model.forward, "__func__", None)
        # The forward of a ScriptModule, for example, is not a Python method.
        function = _copy_signature(template, self._function) if template else self._function
        return MethodType(function, scaler)


def _forward_logits(self: nn.Module, logits: Any) -> Any:
    """Define the signature of a scaler without a model."""


@lru_cache(maxsize=64)
def _copy_signature(template: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Return a wrapper of `function` that has the signature of `template`."""

    @wraps(function)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(template)  # type: ignore[attr-defined]
    return forward
