"""Conversion of tensors, arrays and lists to dense tensors."""

import sys
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array = Tensor | ArrayLike

_SUPPORTED_DTYPES = {torch.bool, torch.bfloat16, torch.float16, torch.float32, torch.float64} | {
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def is_dtensor(value: Any) -> bool:
    """Return whether `value` is a DTensor, without the slow import of that class."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def convert_to_tensor(values: Any, name: str) -> Tensor:
    """Return `values`, the argument called `name`, as a detached tensor, if possible as a view."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        if any(getattr(item, "shape", None) != values[0].shape for item in values):
            raise _build_ragged_error(values, name)
        values = torch.stack(values)
    if not isinstance(values, Tensor):
        values = _convert_with_numpy(values, name)
    if is_dtensor(values):
        raise ValueError(
            f"{name} is a DTensor. If the ranks have different rows, pass {name}.to_local() and a "
            f"process_group; if they have the same rows, pass {name}.full_tensor() without one"
        )
    if values.dtype not in _SUPPORTED_DTYPES:
        raise _build_dtype_error(name, values.dtype)
    if values.layout != torch.strided or values.is_nested:
        raise ValueError(f"{name} must be dense, not sparse or nested: convert it first")
    return values.detach() if values.requires_grad else values


def _convert_with_numpy(values: Any, name: str) -> Tensor:
    if getattr(values, "mask", None) is not None and np.ma.is_masked(values):
        raise ValueError(f"{name} is a masked array: use `filled`, and ignore_index in target")
    try:
        array = np.asarray(values)
    except ValueError:
        raise _build_ragged_error(values, name) from None
    if array.dtype == object and array.ndim == 1 and len(_get_item_shapes(array)) > 1:
        raise _build_ragged_error(array, name)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be a tensor, an array or a list of numbers (for classes, their "
            f"indices); got a {type(values).__name__} of dtype {array.dtype}"
        )
    if array.itemsize > 8:
        raise _build_dtype_error(name, array.dtype)
    if not array.dtype.isnative or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():  # The tensor is never written to.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _build_dtype_error(name: str, dtype: object) -> ValueError:
    return ValueError(f"{name} must be integers or real floats of 16 to 64 bits, got {dtype}")


def _get_item_shapes(items: Any) -> set[tuple[int, ...]]:
    arrays = (item if isinstance(item, Tensor) else np.asarray(item, object) for item in items)
    return {tuple(array.shape) for array in arrays}


def _build_ragged_error(items: Any, name: str) -> ValueError:
    """Return the error for a list whose items differ in shape."""
    shapes = sorted(_get_item_shapes(items))
    if name == "logits" and len({shape[-1:] for shape in shapes}) > 1:
        remedy = (
            "If rows differ in their number of classes, pad the shorter ones with -inf, as "
            "pad_sequence(rows, batch_first=True, padding_value=-math.inf) does"
        )
    elif len({shape[1:] for shape in shapes}) > 1:
        remedy = (
            "If they are batches of sequences, pad them to one length (logits with any value, "
            "target with ignore_index) before you concatenate them, or use collect_logits"
        )
    else:
        remedy = (
            "If they are batches of rows, concatenate them with torch.cat. If they are sequences, "
            "pad them to one length (logits with any value, target with ignore_index)"
        )
    return ValueError(
        f"{name} must be rectangular, got items of shapes {shapes[0]} and {shapes[-1]}. {remedy}"
    )
