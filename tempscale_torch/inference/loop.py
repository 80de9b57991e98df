"""Running a model once over batches, and passing its logits to a consumer as `Rows`."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..data.conversion import convert_to_tensor
from ..data.rows import Rows
from ..data.tiling import BatchBuffer
from ..distributed import DistributedContext, is_sharded, remove_repeated_examples, unwrap_ddp
from .packing import split_packed_batch
from .pretrained import correct_pretrained_defaults
from .steps import BatchRunner, OutputSpec, Step


class Sink(Protocol):
    def add_rows(self, rows: Rows) -> None:
        """Consume `rows`, whose tensors are valid only during this call."""


def validate_model(model: object) -> None:
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module or None, got {type(model).__name__}")


def get_model_device(model: nn.Module) -> torch.device | None:
    tensor = next(model.parameters(), next(model.buffers(), None))
    return None if tensor is None or tensor.is_meta else tensor.device


def run_model(
    model: nn.Module | None,
    batches: Iterable[Any],
    sink: Sink,
    step: Step | None,
    spec: OutputSpec,
    context: DistributedContext,
    progress: bool | None,
) -> None:
    """Add the rows of all `batches` to `sink`. An error on one rank is raised on all ranks."""
    if step is None and isinstance(batches, Mapping):
        raise ValueError("batches must be an iterable of batches, got one mapping: pass [batch]")
    model = nn.Identity() if model is None else unwrap_ddp(model)
    needs_all_ranks = is_sharded(model)
    # Without a process group the ranks cannot be kept in lockstep, so their shards must stay equal.
    if not (needs_all_ranks and context.is_single_process):
        batches = remove_repeated_examples(batches)

    def add_to_sink(ready_rows: list[Rows]) -> None:
        for rows in ready_rows:
            sink.add_rows(rows)

    is_bar_disabled = None if progress is None else not progress
    with (
        context.propagate_errors(),
        use_eval_mode(model),
        correct_pretrained_defaults(model),
        torch.no_grad(),
        tqdm(batches, unit="batch", leave=False, disable=is_bar_disabled) as progress_bar,
    ):
        runner, buffer = BatchRunner(model, step, spec), BatchBuffer()
        device = get_model_device(model)
        batches = chain.from_iterable(
            split_packed_batch(_move_to_device(batch, device)) for batch in progress_bar
        )
        if needs_all_ranks:
            batches = context.iterate_in_lockstep(batches, replay_batch=runner)
        for index, batch in enumerate(batches):
            # No variable may reference the logits of one batch while the model computes the next.
            add_to_sink(buffer.add_rows(runner(batch)))
            if index == 0:  # A configuration error is raised without waiting for more batches.
                add_to_sink(buffer.flush())
        add_to_sink(buffer.flush())
        runner.shift_validator.validate_shift()


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, and restore the `training` flag of each submodule on exit."""
    training_flags = [(module, module.training) for module in model.modules()]
    try:
        with suppress(NotImplementedError):  # The mode of an exported module is fixed.
            model.eval()
        yield
    finally:
        # Parents come first, and `train` is called because modules may override it.
        for module, was_training in training_flags:
            if module.training != was_training:
                module.train(was_training)
        for module, was_training in training_flags:
            module.training = was_training


def _move_to_device(value: Any, device: torch.device | None) -> Any:
    """Return a batch of the same structure as `value`, with its arrays as tensors on `device`."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = convert_to_tensor(value, "an input")
    if isinstance(value, Tensor):
        return value if device is None else value.to(device)
    if isinstance(value, tuple | list) and not hasattr(value, "to"):
        construct = getattr(type(value), "_make", type(value))
        return construct(_move_to_device(item, device) for item in value)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update({key: _move_to_device(item, device) for key, item in value.items()})
        return mapping
    if hasattr(value, "to") and device is not None:  # A PackedSequence or a graph, for example.
        return copy.copy(value).to(device)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.init
        }
        return dataclasses.replace(value, **_move_to_device(fields, device))
    return value
