"""Collecting a model's logits over batches into padded tensors."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from ..data.rows import Rows, Task, validate_task
from ..distributed import DistributedContext
from ..numerics import cast_to_compute_dtype
from .loop import run_model, validate_model
from .outputs import LogitsKey
from .steps import OutputSpec, Step


def collect_logits(
    model: nn.Module | None,
    batches: Iterable[Any],
    *,
    step: Step | None = None,
    progress: bool | None = None,
    task: Task = "multiclass",
    class_dim: int = -1,
    ignore_index: int | None = -100,
    logits_key: LogitsKey = "logits",
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Run `model` once over `batches`, in eval mode, and return its raw logits with their targets.

    The arguments are those of `TemperatureScaler` and its `fit`. Pass the same `task`, `class_dim`
    and `ignore_index` to the function that receives the result, such as `cross_validate`.

    Returns:
        `(logits, target, sample_weight)` on the CPU, with one entry of axis 0 per example, in
        order. Padding, from the batches or added to shorter sequences, has the target
        `ignore_index`; missing classes have the logit -inf. `sample_weight` is None unless `step`
        returns weights, or `ignore_index` is None and there is padding.

        For "causal_lm" the target is already shifted, and the shapes are `(B, L - 1, 1, C)` and
        `(B, L - 1, 1)`. The result is therefore the same with that task and with the default one.

    Example:
        >>> batches = [(torch.ones(1, 2, 3), [[0, 2]]), (torch.ones(1, 1, 3), [[1]])]
        >>> logits, target, sample_weight = collect_logits(None, batches)
        >>> logits.shape, target.tolist(), sample_weight
        (torch.Size([2, 2, 3]), [[0, 2], [1, -100]], None)
    """
    validate_model(model)
    validate_task(task)
    collector, spec = _Collector(), OutputSpec(task, class_dim, logits_key, ignore_index)
    run_model(model, batches, collector, step, spec, DistributedContext(), progress)
    if not collector.logits:
        raise ValueError("batches is empty")
    logits = _concatenate_padded(collector.logits, last_axis_value=-math.inf)
    target, weight = map(_concatenate_padded, (collector.targets, collector.weights))

    is_excluded = weight == 0
    if ignore_index is not None and is_excluded.any():
        # The dtype of the target may be unable to represent `ignore_index`.
        target = cast_to_compute_dtype(target) if target.is_floating_point() else target.long()
        target[is_excluded] = ignore_index
    has_weight = weight.dtype != torch.bool or (ignore_index is None and is_excluded.any())

    def restore_class_dim(values: Tensor) -> Tensor:
        if values.ndim < logits.ndim:
            return values
        return values[..., 0] if task == "binary" else values.movedim(-1, class_dim)

    sample_weight = restore_class_dim(weight) if has_weight else None
    return restore_class_dim(logits), restore_class_dim(target), sample_weight


class _Collector:
    """A sink that keeps a CPU copy of the logits, targets and weights of all rows."""

    def __init__(self) -> None:
        self.logits: list[Tensor] = []
        self.targets: list[Tensor] = []
        self.weights: list[Tensor] = []

    def add_rows(self, rows: Rows) -> None:
        weight = torch.ones(rows.shape, dtype=torch.bool) if rows.weight is None else rows.weight
        logits, target, weight = (
            values.to("cpu", copy=True) for values in (rows.logits, rows.target, weight)
        )
        if rows.task == "causal_lm":  # `build_rows` does not shift this layout again.
            index = (slice(None),) * weight.ndim + (None,) * max(1, 3 - weight.ndim)
            logits, target, weight = logits[index], target[index], weight[index]
        if self.logits and (logits.ndim, target.ndim) != (
            self.logits[0].ndim,
            self.targets[0].ndim,
        ):
            raise ValueError(
                "batches must agree in the number of axes of their logits and of their targets, "
                f"but example {rows.offset} differs from example 0"
            )
        self.logits.append(logits)
        self.targets.append(target)
        self.weights.append(weight)


def _concatenate_padded(tensors: list[Tensor], last_axis_value: float = 0) -> Tensor:
    """Concatenate `tensors` along axis 0, and empty the list, so that the memory does not double.

    The last axis is padded with `last_axis_value`, and the axes in between with 0.
    """
    max_shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    stop = sum(map(len, tensors))
    output = torch.empty(stop, *max_shape[1:], dtype=dtype, device="cpu")
    while tensors:
        tensor = tensors.pop()
        destination = output[stop - len(tensor) : stop].zero_()
        destination[..., tensor.shape[-1] :] = last_axis_value
        destination[tuple(map(slice, tensor.shape))] = tensor
        stop -= len(tensor)
    return output
