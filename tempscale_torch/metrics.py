"""torchmetrics adapters. Their state has a bounded size, and is summed across batches and ranks."""

import math
import struct
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from .data.block_builder import iterate_blocks
from .data.conversion import Array
from .data.rows import SIGMOID_TASKS, Rows, Task, build_rows, validate_task
from .data.tiling import BatchBuffer, get_tile_size
from .data.validation import is_known_valid
from .devices import copy_to_device, preserve_precision
from .evaluation.accumulator import MetricAccumulator, build_bins
from .evaluation.plot import plot_reliability
from .evaluation.report import CalibrationReport
from .fitting.result import CalibrationWarning, FitResult, NoOptimumError
from .fitting.temperature.loss_grid import TABLE_SHAPES, LossGrid
from .metric_migration import unpack_calibration_metrics, unpack_optimal_temperature
from .numerics import Float64Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["CalibrationMetrics", "OptimalTemperature"]

# Summing a few rows costs as much as summing thousands, so batches of up to this many logits are
# validated and then stored in the pending states, until they fill a tile or the state is read.
_MAX_PENDING_LOGIT_COUNT = 1 << 16
_PENDING_STATES = ("pending_logits", "pending_targets", "pending_weights")
_NO_WEIGHT = torch.empty(0, device="cpu")
# With more classes, `OptimalTemperature` skips the comparison with the label frequencies.
_MAX_COUNTED_CLASS_COUNT = 1024


class _TableMetric(Metric):
    """A metric whose states are named float64 tables of fixed shape."""

    is_differentiable = False
    full_state_update = False
    _is_in_forward = False
    pending_logits: list[Tensor]
    pending_targets: list[Tensor]
    pending_weights: list[Tensor]
    # Converts the "sums" vector of an earlier release to tables.
    _unpack_legacy_sums: Callable[[Float64Array], dict[str, Float64Array]]

    def __init__(self, task: Task, class_dim: int, ignore_index: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        validate_task(task)
        self.task, self.class_dim, self.ignore_index = task, class_dim, ignore_index

    @abstractmethod
    def _build_tables(self, batches: Iterable[Rows]) -> dict[str, Float64Array]:
        """Return the states for `batches` alone."""

    @abstractmethod
    def _compute_value(self, is_full_dataset: bool) -> Any:
        """Return the value of the states. Dataset-level checks run only if `is_full_dataset`."""

    def _register_states(self) -> None:
        for name, table in self._build_tables([]).items():
            self.add_state(name, torch.tensor(table), "max" if name == "class_count" else "sum")
        for name in _PENDING_STATES:
            self.add_state(name, [])
        # MetricCollection merges metrics whose states are close after the first update. The bytes
        # of the settings keep different metrics separate, even if that update had no rows.
        ignore_index = math.nan if self.ignore_index is None else self.ignore_index
        settings = get_args(Task).index(self.task), self.class_dim, ignore_index
        settings_bytes = struct.pack("4d", *settings, getattr(self, "temperature", 1))
        self.add_state("settings", torch.tensor(list(settings_bytes), dtype=torch.uint8), "max")

    def update(self, preds: Array, target: Array, sample_weight: Array | None = None) -> None:
        """Add a batch of logits, with the arguments of `fit_temperature`."""
        self._add_batch(
            build_rows(preds, target, self.task, self.class_dim, self.ignore_index, sample_weight)
        )

    def _add_batch(self, rows: Rows) -> None:
        logit_count = rows.logits.numel()
        if not 0 < logit_count <= _MAX_PENDING_LOGIT_COUNT:
            self._accumulate([rows])
            return
        if not is_known_valid(rows):
            list(iterate_blocks(rows))  # An invalid batch must raise now.
        self.pending_logits.append(rows.logits.clone())  # A model may reuse its output buffer.
        self.pending_targets.append(rows.target.clone())
        self.pending_weights.append(_NO_WEIGHT if rows.weight is None else rows.weight.clone())
        if len(self.pending_logits) * logit_count >= get_tile_size(rows.logits.device):
            self._flush()

    def _accumulate(self, batches: Iterable[Rows]) -> None:
        # States are replaced, never modified: the metrics of a MetricCollection may share them.
        for name, table in self._build_tables(batches).items():
            state, reduce = getattr(self, name), self._reductions[name]
            assert callable(reduce)
            increment = copy_to_device(torch.from_numpy(np.asarray(table)), state.device)
            setattr(self, name, reduce(torch.stack([state, increment])))

    def _iterate_pending_rows(self) -> Iterator[Rows]:
        buffer = BatchBuffer()
        for logits, target, weight in zip(
            self.pending_logits, self.pending_targets, self.pending_weights, strict=True
        ):
            row_weight = weight if weight.numel() else None
            yield from buffer.add_rows(
                Rows(logits, target, row_weight, self.task, self.ignore_index)
            )
        yield from buffer.flush()

    def _flush(self) -> None:
        if self.pending_logits:
            self._accumulate(self._iterate_pending_rows())
            self.pending_logits, self.pending_targets, self.pending_weights = [], [], []

    def _read_state(self, name: str) -> Float64Array:
        return getattr(self, name).cpu().numpy()

    def _create_scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float64, device=self.device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch, and return the value on that batch alone (NaN if it has no rows).

        With `dist_sync_on_step=True`, the batch is the union of those of all ranks.
        """
        # The inherited method would lose the state on an invalid batch, and would apply the
        # dataset-level checks to one batch.
        previous_states = self.metric_state
        for name, default in self._defaults.items():
            setattr(self, name, [] if isinstance(default, list) else default.clone())
        self._is_in_forward = True
        try:
            self.update(*args, **kwargs)
            with self.sync_context(self.dist_sync_fn, should_sync=self.dist_sync_on_step):
                self._forward_cache = self._compute_value(is_full_dataset=False)
        finally:
            self._is_in_forward = False
            if self._is_synced:
                self.unsync()
            self._reduce_states(previous_states)
        return self._forward_cache

    def compute(self) -> Any:
        return self._compute_value(is_full_dataset=True)

    def plot(self, val: Any = None, ax: "Axes | None" = None) -> Any:
        """Draw one result of `compute` or a list of them, by default the current one."""
        return self._plot(val, ax)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        """Sum the pending batches, and then the ranks. `compute` always calls this."""
        self._flush()
        super().sync(*args, **kwargs)

    def persistent(self, mode: bool = False) -> None:
        """Set whether `state_dict` contains the tables. It never contains logits or settings."""
        super().persistent(mode)
        self._persistent |= dict.fromkeys((*_PENDING_STATES, "settings"), False)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        self._flush()
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._flush()  # The loaded tables replace the pending batches too.
        if (sums := state_dict.pop(f"{prefix}sums", None)) is not None:
            self._load_legacy_sums(sums)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._computed = None

    def _load_legacy_sums(self, sums: Tensor) -> None:
        tables = self._build_tables([]) | self._unpack_legacy_sums(sums.cpu().numpy())
        for name, table in tables.items():
            setattr(self, name, torch.tensor(table, device=self.device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        sums, buffer = state.pop("sums", None), state.pop("_joiner", None)
        super().__setstate__(state)
        if sums is None:
            return
        # The metric was pickled by release 0.1.0 or 0.2.0.
        is_persistent = self._persistent["sums"]
        self._defaults, self._persistent, self._reductions = {}, {}, {}
        self._register_states()
        self.to(sums.device).persistent(is_persistent)
        self._load_legacy_sums(sums)
        self._accumulate(
            Rows(rows.logits, rows.target, rows.weight, self.task, self.ignore_index)
            for rows in (buffer._waiting if buffer else [])
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> Any:
        return super()._apply(preserve_precision(fn), exclude_state)


class CalibrationMetrics(_TableMetric):
    """The metrics of `evaluate`, as a dict of tensors: nll, perplexity, brier, ece, mce, accuracy.

    The arguments are those of `evaluate`; others are passed to `torchmetrics.Metric`.

    If the metric and the batch are on a GPU, `update` does not synchronize with the host. It then
    excludes a batch with invalid values from the sums, and `compute` raises the ValueError.

    Example:
        >>> metric = CalibrationMetrics()
        >>> metric.update(torch.tensor([[2.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1]))
        >>> metric.compute()["accuracy"].item()
        0.75
    """

    # In the order of `MetricAccumulator.compute_device_sums`, which ends with `bin_sums`.
    _SCALAR_STATES = (
        "invalid_batch_count",
        "row_count",
        "logit_evidence",
        "nll_sum",
        "brier_sum",
        "correct_sum",
    )
    _STATES = (*_SCALAR_STATES, "bin_sums")
    _unpack_legacy_sums = staticmethod(unpack_calibration_metrics)

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        n_bins: int = 15,
        task: Task = "multiclass",
        class_dim: int = -1,
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        super().__init__(task, class_dim, ignore_index, **kwargs)
        self.temperature, self.n_bins = temperature, n_bins
        self._register_states()

    def plot(self, val: Any = None, ax: "Axes | None" = None) -> Any:
        """Draw the reliability diagram of all batches, and return its figure and Axes.

        Like `compute`, it sums the ranks. The intervals treat the rows as independent. With `val`,
        it draws those values instead.
        """
        if val is not None:
            return self._plot(val, ax)
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            accumulator = self._restore_accumulator(is_full_dataset=True)
            row_count, bin_sums = int(self._read_state("row_count")), self._read_state("bin_sums")
        metrics: dict[str, Any] = accumulator.compute_metrics()
        report = CalibrationReport(
            **metrics,
            n_samples=row_count,
            positive_class=self.task in SIGMOID_TASKS,
            bins=build_bins(bin_sums),
            per_class={},
        )
        ax = plot_reliability(report, ax=ax)
        return ax.figure, ax

    def _create_accumulator(self) -> MetricAccumulator:
        return MetricAccumulator(self.task, self.n_bins, (), self.temperature)

    def _split_sums(self, sums: Any) -> list[Any]:
        """Split a vector, as a tensor or an array, into views with the shapes of the states."""
        scalar_count = len(self._SCALAR_STATES)
        return [*sums[:scalar_count], sums[scalar_count:].reshape(4, -1)]

    def _add_batch(self, rows: Rows) -> None:
        # `forward` synchronizes to compute its value, so it can raise for an invalid batch.
        is_on_device = rows.logits.device == self.device and not rows.logits.is_cpu
        if not is_on_device or self._is_in_forward or not rows.logits.numel():
            super()._add_batch(rows)
            return
        sums = self._create_accumulator().compute_device_sums(rows)
        sums[1:].masked_fill_(sums[0].sign_().bool(), 0)
        states = torch._foreach_add(
            [getattr(self, name) for name in self._STATES], self._split_sums(sums)
        )
        for name, state in zip(self._STATES, states, strict=True):
            setattr(self, name, state)

    def _build_tables(self, batches: Iterable[Rows]) -> dict[str, Float64Array]:
        accumulator = self._create_accumulator()
        for rows in batches:
            accumulator.add_rows(rows)
        tables = self._split_sums(np.append(0, accumulator.tables["sums"]))
        return dict(zip(self._STATES, tables, strict=True))

    def _restore_accumulator(self, is_full_dataset: bool) -> MetricAccumulator:
        sums = torch.cat([getattr(self, name).flatten() for name in self._STATES]).cpu().numpy()
        if invalid_batch_count := int(sums[0]):
            raise ValueError(
                f"update received invalid values in {invalid_batch_count:,} of its batches: NaN or "
                "+inf logits, a target out of range, or a negative or non-finite sample_weight. To "
                "get the row, call metric(preds, target) instead of update. Call reset to continue"
            )
        accumulator = self._create_accumulator()
        accumulator.accumulate("sums", sums[1:])
        if is_full_dataset:
            accumulator.validate_dataset()
        return accumulator

    def _compute_value(self, is_full_dataset: bool) -> dict[str, Tensor]:
        metrics = self._restore_accumulator(is_full_dataset).compute_metrics()
        return {name: self._create_scalar(value) for name, value in metrics.items()}


class OptimalTemperature(_TableMetric):
    """The T that `fit_temperature` would find on all batches so far, within 1e-4.

    Logits that are no better than chance, as early in training, give inf and a warning.

    Args:
        output: What `compute` returns: "temperature", or "nll" for the NLL after scaling, which
            compares checkpoints without counting the miscalibration that a T would remove.

    The other arguments are those of `fit_temperature`, or are passed to `torchmetrics.Metric`.

    Example:
        >>> metric = OptimalTemperature()
        >>> metric.update(torch.tensor([[2 * math.log(3), 0.0]] * 4), torch.tensor([0, 0, 0, 1]))
        >>> round(metric.compute().item(), 4), round(metric.result().nll_after, 4)
        (2.0, 0.5623)
    """

    _unpack_legacy_sums = staticmethod(unpack_optimal_temperature)

    def __init__(
        self,
        *,
        output: str = "temperature",
        task: Task = "multiclass",
        class_dim: int = -1,
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        if output not in ("temperature", "nll"):
            raise ValueError(f"output must be 'temperature' or 'nll', got {output!r}")
        super().__init__(task, class_dim, ignore_index, **kwargs)
        self.output = output
        self._register_states()

    def result(self) -> FitResult:
        """Return the full result. Like `compute`, it sums the ranks, so every rank must call it."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            loss_grid = self._restore_loss_grid()
        fit = loss_grid.compute_fit()
        fit.warn()
        return fit.result

    def _build_tables(self, batches: Iterable[Rows]) -> dict[str, Float64Array]:
        loss_grid = LossGrid(self.task in SIGMOID_TASKS)
        for rows in batches:
            loss_grid.add_rows(rows)
        counts = loss_grid.tables.get("label_counts", np.zeros((1, 0)))
        label_counts = np.zeros((2, _MAX_COUNTED_CLASS_COUNT))
        label_counts[: len(counts), : counts.shape[1]] = counts[:, :_MAX_COUNTED_CLASS_COUNT]
        tables = {name: loss_grid.tables[name] for name in TABLE_SHAPES}
        return tables | {
            "label_counts": label_counts,
            "class_count": np.array(counts.shape[1], float),
        }

    def _restore_loss_grid(self) -> LossGrid:
        is_sigmoid, class_count = self.task in SIGMOID_TASKS, int(self._read_state("class_count"))
        loss_grid = LossGrid(is_sigmoid)
        loss_grid.tables = {name: self._read_state(name) for name in TABLE_SHAPES}
        if 0 < class_count <= _MAX_COUNTED_CLASS_COUNT:
            label_counts = self._read_state("label_counts")[: 1 + is_sigmoid, :class_count]
            loss_grid.tables["label_counts"] = label_counts
        return loss_grid

    def _compute_value(self, is_full_dataset: bool) -> Tensor:
        loss_grid = self._restore_loss_grid()
        totals = loss_grid.sum_buckets().totals
        if not is_full_dataset and not totals.row_count:
            return self._create_scalar(math.nan)
        try:
            fit = loss_grid.compute_fit(is_full_dataset)
        except NoOptimumError as error:
            if is_full_dataset:
                warnings.warn(str(error), CalibrationWarning, stacklevel=4)
            temperature, nll = math.inf, totals.uniform_loss / totals.weight_sum
        else:
            if is_full_dataset:
                fit.warn(stacklevel=5)
            temperature, nll = fit.result.temperature, fit.result.nll_after
        return self._create_scalar(nll if self.output == "nll" else temperature)
