"""Loading NumPy, torch and safetensors files without executing code from them."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy._core.multiarray import _reconstruct, scalar

from ..data.conversion import convert_to_tensor
from .error_messages import ReadError, translate_read_errors

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
# A file may expand by this ratio, or to this size if it is larger. Logits compress by under 10.
_MAX_EXPANSION_RATIO, _MIN_EXPANSION_LIMIT = 100, 1 << 30
# The globals that unpickling NumPy arrays and scalars requires. None of them executes other code.
_NUMPY_GLOBALS: list[Any] = [
    *(_reconstruct, scalar, np.ndarray, np.dtype),
    (_reconstruct, "numpy.core.multiarray._reconstruct"),  # The module path in NumPy 1.
    (scalar, "numpy.core.multiarray.scalar"),
    *{type(np.dtype(type_code)) for type_code in "?bBhHiIlLqQefdU"},
]


def validate_expanded_size(path: Path, byte_count: int) -> None:
    """Raise if `path` expands to `byte_count` bytes and that exceeds the expansion limit."""
    stored_size = sum(file.stat().st_size for file in (path, *path.rglob("*")))
    if byte_count > max(_MAX_EXPANSION_RATIO * stored_size, _MIN_EXPANSION_LIMIT):
        raise ReadError(
            f"it exceeds the expansion limit of {_MAX_EXPANSION_RATIO} times the file size or "
            "1 GiB, whichever is larger. Save it uncompressed",
        )


def _validate_zip_size(path: Path) -> bool:
    """Apply the expansion limit to a zip archive, and return whether it is compressed."""
    with zipfile.ZipFile(path) as archive:
        validate_expanded_size(path, sum(member.file_size for member in archive.infolist()))
        return any(member.compress_type for member in archive.infolist())


def load_arrays(path: Path) -> Any:
    """Return the contents of a file with one of `ARRAY_SUFFIXES`. An .npz file loads lazily."""
    with translate_read_errors(path), path.open("rb") as file:
        if (suffix := path.suffix.lower()) == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if suffix in (".npy", ".npz"):
            if zipfile.is_zipfile(file):
                _validate_zip_size(path)
            return np.load(path, mmap_mode="r", allow_pickle=False)
        if file.read(1) == b"\x80":  # The first byte of a pickle.
            raise ReadError(
                "it is a pickle or a legacy non-zip checkpoint, which cannot be loaded safely. If "
                "you trust it, re-save it: torch.save(torch.load(old, weights_only=False), new)",
            )
        with torch.serialization.safe_globals(_NUMPY_GLOBALS):
            return torch.load(path, "cpu", weights_only=True, mmap=not _validate_zip_size(path))


def convert_to_mapping(content: Any, path: Path) -> Mapping[Any, Any]:
    """Return named arrays from a dict, a `(logits, labels)` pair, or a list of either per batch."""
    if isinstance(content, Mapping):
        return content
    if isinstance(content, tuple | list) and content and (first := content[0]) is not None:
        if all(isinstance(batch, Mapping) and batch.keys() == first.keys() for batch in content):
            return {key: [batch[key] for batch in content] for key in first}
        are_pairs = all(isinstance(batch, tuple | list) and len(batch) == 2 for batch in content)
        # Two pairs are (logit batches, label batches) if the first pair contains only logits.
        if are_pairs and not (
            len(content) == 2 and np.ndim(first[0]) == np.ndim(first[1]) > np.ndim(content[1][0])
        ):
            content = [list(column) for column in zip(*content, strict=True)]
        if len(content) == 2:
            return {"logits": content[0], "labels": content[1]}
    raise ValueError(f"{path} has an unknown structure: save a dict with 'logits' and 'labels'")


def concatenate_batches(key: str, value: Any, is_batched: bool, path: Path) -> torch.Tensor:
    """Convert `value` to a tensor. With `is_batched`, a list of arrays is concatenated."""
    items = value if isinstance(value, list | tuple) and value else [value]
    # A pickle can reference one tensor many times, or store a tensor with stride 0.
    dense = (item for item in items if getattr(item, "layout", torch.strided) == torch.strided)
    with translate_read_errors(path):
        validate_expanded_size(path, sum(getattr(item, "nbytes", 0) for item in dense))
    batches = items if is_batched and np.ndim(items[0]) else [value]
    tensors = [convert_to_tensor(batch, repr(key)) for batch in batches]
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        raise ValueError(f"the batches of {key!r} in {path} differ in shape: pad them to one shape")
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
