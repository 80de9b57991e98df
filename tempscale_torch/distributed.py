"""Collectives that propagate errors between ranks, and checks for data-parallel models."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from .data.accumulator import Accumulator
from .data.conversion import is_dtensor

type ProcessGroup = dist.ProcessGroup  # Evaluated lazily, since some builds of torch lack it.


class _SharedError(ValueError):
    """An error that every rank raises, so that it needs no further propagation."""


@dataclass(frozen=True)
class DistributedContext:
    """The ranks that fit together, or a single process if `process_group` is None.

    Attributes:
        device: The device of this rank. NCCL sends objects through the current CUDA device, which
            is device 0 on every rank of a program that never sets it.
    """

    process_group: "ProcessGroup | None" = None
    device: torch.device | None = None

    @property
    def is_single_process(self) -> bool:
        return self.process_group is None

    def gather[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        outcomes = self._gather_outcomes(value, None)
        for rank, (_, error_message) in enumerate(outcomes):
            if error_message is not None:
                raise _SharedError(f"rank {rank} failed with {error_message}")
        return [value for value, _ in outcomes]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise an error from one rank on the others, at their next `gather` or on exit."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, _SharedError):
                self._gather_outcomes(None, f"{type(error).__name__}: {error}")
            raise
        self.gather(None)

    def all_reduce[A: Accumulator](self, accumulator: A) -> A:
        """Sum `accumulator` over the ranks in place, with identical rounding on each."""
        if not self.is_single_process:
            rank_tables, accumulator.tables = self.gather(accumulator.tables), {}
            for name, table in (item for tables in rank_tables for item in tables.items()):
                accumulator.accumulate(name, table)
        return accumulator

    def iterate_in_lockstep[T](
        self, batches: Iterable[T], replay_batch: Callable[[T], object]
    ) -> Iterator[T]:
        """Yield `batches`, for a model whose forward pass needs every rank.

        A rank that finishes early calls `replay_batch` on its last batch until all have finished.
        """
        last_batch: list[T] = []
        for batch in batches:
            self._synchronize_step(has_batch=True, can_run=True)
            last_batch = [batch]
            yield batch
        while self._synchronize_step(has_batch=False, can_run=bool(last_batch)):
            replay_batch(last_batch[0])

    def _synchronize_step(self, has_batch: bool, can_run: bool) -> bool:
        """Return whether any rank has another batch."""
        have_batch, are_runnable = zip(*self.gather((has_batch, can_run)), strict=True)
        if any(have_batch) and not all(are_runnable):
            raise _SharedError("a sharded model needs at least one batch on every rank")
        return any(have_batch)

    def _gather_outcomes(self, value: Any, error_message: str | None) -> list[Any]:
        if self.is_single_process:
            return [(value, error_message)]
        outcomes: list[Any] = [None] * dist.get_world_size(self.process_group)
        is_cuda = self.device is not None and self.device.type == "cuda"
        with torch.cuda.device(self.device) if is_cuda else nullcontext():
            dist.all_gather_object(outcomes, (value, error_message), self.process_group)
        return outcomes


def remove_repeated_examples(source: Any) -> Any:
    """Return a loader or sampler without the examples that it repeats to equalize the shards.

    `source` is not modified: the result is `source` itself, a shallow copy or an iterator.
    """
    if isinstance(source, DistributedSampler):
        # It pads the indices at the end, and then gives rank r every `num_replicas`-th from r on.
        example_count = len(source.dataset)  # type: ignore[arg-type]
        last_index = source.rank + (len(source) - 1) * source.num_replicas
        is_padded = len(source) == math.ceil(example_count / source.num_replicas)
        return list(source)[:-1] if is_padded and last_index >= example_count else source
    if _is_dispatcher(source):
        return _iterate_dispatched_batches(source)
    attributes = getattr(source, "__dict__", {})
    # `even_batches` and `base_dataloader` are Accelerate's.
    changes = {"even_batches": False} if attributes.get("even_batches") else {}
    for name in attributes.keys() & {"base_dataloader", "batch_sampler", "sampler"}:
        if (replacement := remove_repeated_examples(attributes[name])) is not attributes[name]:
            changes[name] = replacement
    if not changes:
        return source
    # A DataLoader forbids these assignments, and its persistent workers keep the previous sampler.
    source = copy.copy(source)
    vars(source).update(changes, _iterator=None)
    return source


def _is_dispatcher(loader: Any) -> bool:
    """Return whether `loader` is Accelerate's `DataLoaderDispatcher`."""
    return "slice_fn" in getattr(loader, "__dict__", {})


def _iterate_dispatched_batches(loader: Any) -> Iterator[Any]:
    """Yield the batches of a dispatcher, which pads its last batch and splits it in rank order."""
    rank, rank_count = loader.state.process_index, loader.state.num_processes
    for batch in loader:
        if not loader.end_of_dataloader or loader._drop_last:
            yield batch
        elif (count := loader.remainder - rank * math.ceil(loader.remainder / rank_count)) > 0:
            yield loader.slice_fn(batch, slice(count), process_index=rank, num_processes=rank_count)


def unwrap_ddp(model: nn.Module) -> nn.Module:
    """Return the module inside DDP, whose own forward would wait for ranks with fewer batches."""
    uncompiled = getattr(model, "_orig_mod", model)
    return uncompiled.module if isinstance(uncompiled, DistributedDataParallel) else model


def is_sharded(model: nn.Module) -> bool:
    """Return whether a forward pass of `model` needs every rank."""
    return any(map(_is_fsdp_managed, model.modules())) or any(map(is_dtensor, model.parameters()))


def validate_scaler_not_sharded(scaler: nn.Module) -> None:
    """Raise if FSDP would overwrite the fitted parameters with its shards of the previous ones."""
    if _is_fsdp_managed(scaler) or any(map(is_dtensor, scaler.parameters(recurse=False))):
        raise ValueError(
            "a scaler whose own parameters are sharded cannot be fitted. Shard only the model, "
            f"and wrap it afterward: {type(scaler).__name__}(fully_shard(model))"
        )


def validate_not_data_parallel(model: nn.Module | None, batches: Any) -> None:
    """Raise if other ranks hold the rest of the data, for a fit without a `process_group`.

    Reducing over the default group instead would deadlock programs that fit on one rank only.
    """
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return
    samplers = (getattr(batches, name, None) for name in ("sampler", "batch_sampler"))
    is_loader_sharded = _is_dispatcher(batches) or any(
        getattr(sampler, name, 1) > 1
        for outer_sampler in samplers
        for sampler in (outer_sampler, getattr(outer_sampler, "sampler", None))
        for name in ("num_replicas", "num_processes")
    )
    if is_loader_sharded or any(
        isinstance(module, DistributedDataParallel) or _is_fsdp_managed(module)
        for module in (() if model is None else model.modules())
    ):
        raise ValueError(
            "the model or the loader is data-parallel, so each rank would fit a different T on its "
            "shard. Call fit(batches, process_group=torch.distributed.group.WORLD) on every rank. "
            "To fit on a single rank, pass the unwrapped model and all the data"
        )


def _is_fsdp_managed(module: nn.Module) -> bool:
    # Between a forward pass and its backward pass the parameters are unsharded. FSDP1 and FSDP2
    # both set this attribute, and have no public equivalent.
    return vars(module).get("_is_fsdp_managed_module", False)
