"""Reading and writing the JSON file of a scaler. docs/deploying.md defines the format."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..atomic_write import replace_atomically
from ..fitting.result import FitResult

FORMAT_VERSION = 1
# Three times the size of the largest valid file, a matrix over 1,000 classes.
_MAX_FILE_BYTES = 64 << 20
# The keys that a file of release 0.2.0 may lack.
_DEFAULTS = {"folded_temperature": 1.0, "class_count": None, "classes": None, "input_kind": None}
_NONE = type(None)
_EXPECTED_TYPES = {
    "temperature": (int, float),
    "folded_temperature": (int, float),
    "class_dim": (int,),
    "logits_key": (str, int),
    "ignore_index": (int, _NONE),
    "class_count": (int, _NONE),
    "classes": (list, _NONE),
}


class InputSchema(NamedTuple):
    """The input that a scaler was fitted on. A field is None if it is unknown.

    Attributes:
        class_count: The size of the class axis; 1 for `task="binary"`.
        class_names: The column names of the table that `tempscale fit` read.
        input_kind: What the file that `tempscale fit` read contained.
    """

    class_count: int | None = None
    class_names: tuple[str, ...] | None = None
    input_kind: Literal["logits", "probabilities"] | None = None


class ScalerState(NamedTuple):
    """Everything that defines a scaler except its model.

    Attributes:
        method: "temperature", "adaptive" or "affine".
        options: The constructor arguments specific to `method`.
        parameters: The parameters and buffers other than `log_temperature`.
        folded_temperature: The T that had already been folded into the model, or 1.
    """

    method: str
    temperature: float
    task: str
    class_dim: int
    logits_key: str | int
    ignore_index: int | None
    options: dict[str, Any]
    parameters: dict[str, Tensor]
    result: FitResult | None
    folded_temperature: float
    input_schema: InputSchema


def write_state(state: ScalerState, path: str | os.PathLike[str]) -> None:
    """Write `state` to `path` atomically, with one top-level key per line."""
    content = {"format": FORMAT_VERSION, **state._asdict()}
    content["parameters"] = {name: value.tolist() for name, value in state.parameters.items()}
    if state.result is not None:  # JSON cannot represent infinity.
        interval = [bound if bound < math.inf else None for bound in state.result.interval]
        content["result"] = state.result.to_dict() | {"interval": interval}
    content["class_count"], content["classes"], content["input_kind"] = content.pop("input_schema")
    try:
        lines = [
            f' "{key}": {json.dumps(value, allow_nan=False)}' for key, value in content.items()
        ]
    except ValueError:
        raise ValueError("cannot save a scaler whose parameters are not finite") from None
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read_state(path: str | os.PathLike[str]) -> ScalerState:
    """Read the file at `path`, and validate its format version and value types."""
    with Path(path).open("rb") as file:
        encoded = file.read(_MAX_FILE_BYTES + 1)
    try:
        content = json.loads(encoded) if len(encoded) <= _MAX_FILE_BYTES else {}
    except (ValueError, RecursionError):
        content = {}
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged, or was not written by a scaler's save()")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, but this release reads formats up to {FORMAT_VERSION}; "
            "upgrade tempscale_torch"
        )
    with attribute_errors_to_file(path):
        return _parse_state(_DEFAULTS | content)


@contextmanager
def attribute_errors_to_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Re-raise the errors that invalid file content causes as a ValueError that names `path`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is damaged: the key {error} is missing") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _parse_state(content: dict[str, Any]) -> ScalerState:
    for key, expected_types in _EXPECTED_TYPES.items():
        if type(content[key]) not in expected_types:
            raise ValueError(f"{key} cannot be {content[key]!r}")
    if content["input_kind"] not in ("logits", "probabilities", None):
        raise ValueError(f"input_kind cannot be {content['input_kind']!r}")
    class_names = tuple(map(str, content["classes"] or ()))
    content["input_schema"] = InputSchema(
        content["options"].get("num_classes", content["class_count"]) or len(class_names) or None,
        class_names or None,
        content["input_kind"],
    )
    content["parameters"] = {
        name: torch.tensor(value, device="cpu") for name, value in content["parameters"].items()
    }
    if (result := content["result"]) is not None:
        lower, upper = (math.inf if bound is None else float(bound) for bound in result["interval"])
        method = content["options"].get("structure", content["method"])
        result |= {"interval": (lower, upper), "method": method}
        content["result"] = FitResult(*(result[field.name] for field in fields(FitResult)))
        for name in ("temperature", "nll_before", "nll_after", "n_samples", "n_impossible"):
            if type(result[name]) not in (int, float):
                raise ValueError(f"result.{name} must be a number, got {result[name]!r}")
    return ScalerState._make(content[name] for name in ScalerState._fields)
