"""Finding and replacing the logits in the output of a model."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

LogitsKey = str | int

_MAX_DESCRIBED_ITEMS = 6


def describe_structure(value: Any) -> str:
    """Return the dtypes and shapes in a batch or an output, for an error message."""
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        entries = (f"{key!r}: {describe_structure(item)}" for key, item in value.items())
        return f"{{{', '.join(entries)}}}"
    if isinstance(value, tuple | list):
        ellipsis = ", ..." if len(value) > _MAX_DESCRIBED_ITEMS else ""
        return f"({', '.join(map(describe_structure, value[:_MAX_DESCRIBED_ITEMS]))}{ellipsis})"
    return type(value).__name__


def iterate_named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in a nested `value` with its innermost mapping key, or with `name`."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from iterate_named_tensors(item, str(key))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from iterate_named_tensors(item, name)


def find_logits(output: Any, key: LogitsKey) -> Any:
    """Return `output` itself, its entry or attribute `key`, or the only array of a tuple."""
    logits = output if isinstance(output, Tensor | np.ndarray) else _resolve_key(output, key)[1]
    if not isinstance(logits, Tensor | np.ndarray):
        raise ValueError(
            f"found no logits under logits_key={key!r} in the output {describe_structure(output)}. "
            "Set logits_key to their key, attribute or index"
        )
    return logits


def find_all_logits(output: Any, key: LogitsKey) -> list[Tensor]:
    """Return the logits of every head, such as the start and end logits, unless `key` picks one."""
    if key == "logits" and isinstance(output, Mapping) and key not in output:
        heads = [item for name, item in output.items() if str(name).endswith("logits")]
        return heads or [find_logits(output, key)]
    if key == "logits" and type(output) in (tuple, list):
        heads = list(filter(_is_float_array, output))
        if len({head.shape for head in heads}) == 1:
            return heads
    return [find_logits(output, key)]


def replace_logits(output: Any, key: LogitsKey, logits: Tensor) -> Any:
    """Return a copy of `output` with these `logits`, and without the loss of the previous ones."""
    if isinstance(output, Tensor | np.ndarray):
        return logits
    location, _ = _resolve_key(output, key)
    output_type: Any = type(output)
    is_dataclass = hasattr(output_type, "__dataclass_fields__")
    if isinstance(output, Mapping):
        entries = {
            name: logits if name == location else value
            for name, value in output.items()
            if name != "loss"
        }
        if isinstance(output, defaultdict):
            return output_type(output.default_factory, entries)
        return output_type(**entries) if is_dataclass else output_type(entries)
    if isinstance(location, str):
        changes = {location: logits, **({"loss": None} if hasattr(output, "loss") else {})}
        if isinstance(output, tuple):
            return output._replace(**changes)  # type: ignore[attr-defined]
        if is_dataclass:
            return dataclasses.replace(output, **changes)
        output = copy.copy(output)
        vars(output).update(changes)
        return output
    values = [None if _is_loss(item) else item for item in output]
    values[location] = logits
    if hasattr(output, "_fields"):
        return output_type(*values)
    # Hugging Face puts the loss first, and omits it when there is none.
    return output_type(values[1:] if isinstance(key, str) and _is_loss(output[0]) else values)


def _resolve_key(output: Any, key: LogitsKey) -> tuple[LogitsKey, Any]:
    """Return the key or index of the logits in `output`, and the value there or None."""
    if isinstance(output, Mapping):
        return key, output.get(key)
    if isinstance(key, str) and hasattr(output, key):
        return key, getattr(output, key)
    if not isinstance(output, tuple | list):
        return key, None
    if key == "logits" and not hasattr(output, "_fields"):
        indices = [index for index, item in enumerate(output) if _is_float_array(item)]
        if len(indices) > 1:
            options = " or ".join(f"logits_key={index}" for index in indices)
            raise ValueError(
                f"the output {describe_structure(output)} contains several arrays that could be "
                f"the logits. Select one with {options}"
            )
        key = indices[0] if indices else 0
    return key, output[key] if isinstance(key, int) and -len(output) <= key < len(output) else None


def _is_loss(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim == 0 and item.is_floating_point()


def _is_float_array(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.ndim > 0 and item.dtype.kind == "f"
    return isinstance(item, Tensor) and item.ndim > 0 and item.is_floating_point()
