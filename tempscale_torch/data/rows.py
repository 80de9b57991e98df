"""Aligning logits, targets and weights of any task and shape, with the class axis last.

A shape error whose remedy is `class_dim` or `task` has that `Parameter` in its `Message`.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .. import devices
from ..errors import Message, Parameter
from .conversion import Array, convert_to_tensor

Task = Literal["multiclass", "binary", "multilabel", "causal_lm"]
SIGMOID_TASKS = ("binary", "multilabel")
# The usual keys of the target in a batch or a file, in order of precedence.
TARGET_KEYS = ("labels", "target", "targets", "label", "y", "label_ids")
_BINARY, _MULTICLASS = Parameter("task", "binary"), Parameter("task", "multiclass")
# A CPU needs about 1 ms for this much data, as it does to launch the operations on a GPU.
_MAX_HOST_LOGIT_COUNT, _MAX_HOST_ROW_COUNT = 1 << 18, 1 << 13


@dataclass(frozen=True)
class Rows:
    """Views of the caller's data with consistent shapes. `validation.py` validates the values.

    Attributes:
        logits: `(..., C)`. In a sigmoid task, each of the C labels is a separate row.
        target: `(...)` class indices, or `(..., C)` for soft labels and sigmoid tasks.
        weight: One value per row, with the shape `shape`. A boolean weight is a selection mask.
        offset: The number of examples in earlier batches.
    """

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    task: Task
    ignore_index: int | None
    offset: int = 0

    @property
    def sigmoid(self) -> bool:
        return self.task in SIGMOID_TASKS

    @property
    def has_soft_labels(self) -> bool:
        return not self.sigmoid and self.target.ndim == self.logits.ndim

    @property
    def shape(self) -> torch.Size:
        """The shape with one entry per row."""
        return self.logits.shape if self.sigmoid else self.logits.shape[:-1]

    @property
    def nbytes(self) -> int:
        return self.logits.nbytes + self.target.nbytes

    def copy(self) -> "Rows":
        """Return a deep copy, which stays valid when the caller reuses its memory."""
        weight = None if self.weight is None else self.weight.clone()
        return replace(self, logits=self.logits.clone(), target=self.target.clone(), weight=weight)


def validate_task(task: str) -> None:
    if task not in get_args(Task):
        raise ValueError(f"task must be one of {get_args(Task)}, got {task!r}")


def build_rows(
    logits: Array,
    target: Array,
    task: Task,
    class_dim: int,
    ignore_index: int | None,
    sample_weight: Array | None = None,
    offset: int = 0,
) -> Rows:
    """Align the arguments as `Rows`, or raise ValueError if their shapes are inconsistent."""
    logits = _convert_logits(logits, task, class_dim)
    target = convert_to_tensor(target, "target").to(logits.device)
    align = {"binary": _align_binary, "multilabel": _align_multilabel}.get(task, _align_softmax)
    logits, target = align(logits, target, class_dim)
    if logits.ndim == 1:
        logits, target = logits[None], target[None]

    weight = None
    if sample_weight is not None:
        weight = convert_to_tensor(sample_weight, "sample_weight").to(logits.device)
        if task == "multilabel" and weight.ndim == logits.ndim:
            weight = weight.movedim(class_dim, -1)
        weight = _expand_weight(
            weight, logits.shape if task in SIGMOID_TASKS else logits.shape[:-1]
        )

    # `collect_logits` marks a shifted target by a position axis of size 1, with nothing to shift.
    if task == "causal_lm" and not (logits.ndim > 3 and logits.shape[-2] == 1):
        next_positions = (slice(None),) * (logits.ndim - 2) + (slice(1, None),)
        logits, target = logits[..., :-1, :], target[next_positions]
        weight = None if weight is None else weight[next_positions]
    return Rows(logits, target, weight, task, ignore_index, offset)


def build_unlabeled_rows(logits: Array, task: Task, class_dim: int) -> Rows:
    """Return `logits` as rows with an empty target. No position of "causal_lm" is dropped."""
    logits = _convert_logits(logits, task, class_dim)
    logits = logits[..., None] if task == "binary" else logits.movedim(class_dim, -1)
    return Rows(torch.atleast_2d(logits), logits.new_empty(0), None, task, None)


def move_small_rows_to_host(rows: Rows) -> Rows:
    """Return small GPU `rows` as a CPU copy, made with one host sync, and other rows unchanged.

    A CPU processes them in less time than it needs to launch the GPU operations.
    """
    is_small = (
        0 < rows.logits.numel() <= _MAX_HOST_LOGIT_COUNT
        and rows.shape.numel() <= _MAX_HOST_ROW_COUNT
    )
    if (
        rows.logits.is_cpu
        or not is_small
        or devices.should_use_triton(rows.logits, _MAX_HOST_LOGIT_COUNT + 1)
    ):
        return rows
    tensors = {name: value for name, value in vars(rows).items() if isinstance(value, Tensor)}
    buffers = [
        tensor.reshape(-1)[:, None].view(torch.uint8).flatten() for tensor in tensors.values()
    ]
    host_buffers = torch.cat(buffers).cpu().split([len(buffer) for buffer in buffers])
    host_tensors: dict[str, Any] = {
        name: buffer.clone().view(tensor.dtype).view(tensor.shape)  # The clone is aligned.
        for (name, tensor), buffer in zip(tensors.items(), host_buffers, strict=True)
    }
    return replace(rows, **host_tensors)


def _convert_logits(logits: Array, task: Task, class_dim: int) -> Tensor:
    """Return `logits` as a floating-point tensor, after validating `task` and `class_dim`."""
    validate_task(task)
    logits = convert_to_tensor(logits, "logits")
    if task != "binary" and not -logits.ndim <= class_dim < logits.ndim:
        details = f" must be an axis of logits {tuple(logits.shape)}, got {class_dim}"
        raise ValueError(Message(Parameter("class_dim"), details))
    return logits if logits.is_floating_point() else logits.double()


def _build_shape_error(
    requirement: str | Parameter, logits: Tensor, target: Tensor, *remedy: str | Parameter
) -> ValueError:
    shapes = f"; got logits {tuple(logits.shape)} and target {tuple(target.shape)}"
    return ValueError(Message(requirement, shapes, *remedy))


def _are_equal_when_squeezed(first: torch.Size, second: torch.Size) -> bool:
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def _align_binary(logits: Tensor, target: Tensor, class_dim: int) -> tuple[Tensor, Tensor]:
    if not _are_equal_when_squeezed(logits.shape, target.shape):
        requirement = Message(_BINARY, " needs one logit per target")
        raise _build_shape_error(
            requirement, logits, target, ". For one logit per class, use ", _MULTICLASS
        )
    return logits[..., None], target.reshape(logits.shape)[..., None]


def _align_multilabel(logits: Tensor, target: Tensor, class_dim: int) -> tuple[Tensor, Tensor]:
    if target.shape != logits.shape:
        requirement = Message(Parameter("task", "multilabel"), " needs one target per logit")
        raise _build_shape_error(
            requirement, logits, target, ". For one class index per row, use ", _MULTICLASS
        )
    return logits.movedim(class_dim, -1), target.movedim(class_dim, -1)


def _align_softmax(logits: Tensor, target: Tensor, class_dim: int) -> tuple[Tensor, Tensor]:
    binary_remedy = Message(". For one logit per row, use ", _BINARY)
    if logits.shape[class_dim] < 2 or (logits.ndim == 1 and target.numel() == logits.numel()):
        raise _build_shape_error(
            "logits must have at least two classes", logits, target, binary_remedy
        )
    aligned_logits = logits if class_dim == -1 else logits.movedim(class_dim, -1)
    row_shape = aligned_logits.shape[:-1]
    if target.shape == logits.shape:
        return aligned_logits, target.movedim(class_dim, -1)
    if _are_equal_when_squeezed(target.shape, row_shape):
        return aligned_logits, target if target.shape == row_shape else target.reshape(row_shape)

    remedy = binary_remedy if _are_equal_when_squeezed(target.shape, logits.shape) else ""
    for axis in reversed(range(logits.ndim)):
        if logits.shape[:axis] + logits.shape[axis + 1 :] == target.shape:
            remedy = Message(". The shapes match with ", Parameter("class_dim", axis))
    requirement = (
        f"target must have shape {tuple(row_shape)} (class indices) or {tuple(logits.shape)} "
        "(soft labels)"
    )
    raise _build_shape_error(requirement, logits, target, remedy)


def _expand_weight(weight: Tensor, row_shape: torch.Size) -> Tensor:
    """Expand `weight`, which can cover only the leading axes, to one value per row."""
    if _are_equal_when_squeezed(weight.shape, row_shape):
        return weight.reshape(row_shape)
    padded_shape = weight.shape + (1,) * (len(row_shape) - weight.ndim)
    if weight.ndim > len(row_shape) or any(
        actual not in (1, expected)
        for actual, expected in zip(padded_shape, row_shape, strict=True)
    ):
        raise ValueError(
            f"sample_weight must have shape {tuple(row_shape)} or its leading axes, "
            f"got {tuple(weight.shape)}"
        )
    return weight.reshape(padded_shape).expand(row_shape)
