"""The base class of the scalers: running the model, fitting, evaluating and saving."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self, cast

import torch
from torch import Tensor, nn

from ..data.block import Block
from ..data.block_builder import iterate_blocks
from ..data.conversion import Array
from ..data.rows import SIGMOID_TASKS, Rows, Task, build_rows, validate_task
from ..devices import preserve_precision
from ..distributed import (
    DistributedContext,
    ProcessGroup,
    validate_not_data_parallel,
    validate_scaler_not_sharded,
)
from ..evaluation.accumulator import MetricAccumulator
from ..evaluation.ece_variants import ExtraMetric
from ..evaluation.report import CalibrationReport
from ..fitting.methods import Fitter, Method, create_fitter, fit_method
from ..fitting.result import Fit, FitResult
from ..inference.loop import get_model_device, run_model, validate_model
from ..inference.outputs import LogitsKey, find_logits, replace_logits
from ..inference.steps import OutputSpec, Step
from ..scaling import is_float32_temperature, validate_temperature
from .folding import get_folded_temperature, validate_not_folded
from .forward_signature import WithModelSignature
from .serialization import InputSchema, ScalerState, write_state

# The maximum relative error of a fitted T after storing log T in float32.
_TEMPERATURE_TOLERANCE = 5e-6
_FOLD_ADVICE = (
    "Use TemperatureScaler.fold(example), which returns a calibrated model of the original class. "
    "Deploy other scalers with save and load_scaler, or export them. scaler.model is not calibrated"
)


class Scaler(nn.Module):
    """An optional model followed by a calibration transform whose first stage is a temperature.

    Attributes:
        model: The wrapped model, or None.
        log_temperature: The parameter log T, of shape `(1,)`.
        input_schema: The input of the last fit, which `save` records.
    """

    _SERIALIZED_NAME: ClassVar[str]  # The value of "method" in the JSON file.
    # Class-level defaults, because the pickles of earlier releases lack these attributes.
    input_schema = InputSchema()
    _ignore_index: int | None = -100
    _fitted_values: dict[str, Tensor] | None = None

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        temperature: float = 1.0,
        task: Task = "multiclass",
        class_dim: int = -1,
        logits_key: LogitsKey = "logits",
    ) -> None:
        super().__init__()
        validate_model(model)
        validate_task(task)
        validate_temperature(temperature)
        validate_not_folded(model, temperature)
        self.model = model
        self.task, self.class_dim, self.logits_key = task, class_dim, logits_key
        self.training = True if model is None else model.training
        device = next((tensor.device for tensor in self.parameters() if not tensor.is_meta), None)
        self.log_temperature = nn.Parameter(
            torch.full((1,), math.log(temperature), dtype=torch.float32, device=device)
        )

    @property
    def temperature(self) -> float:
        """The current T."""
        return math.exp(self.log_temperature.item())

    @property
    def method(self) -> Method:
        """The name of the calibration method, as in `cross_validate`."""
        return cast(Method, self._get_options().get("structure", self._SERIALIZED_NAME))

    @property
    def ignore_index(self) -> int | None:
        """The `ignore_index` of the last fit, or -100 before a fit."""
        return self._ignore_index

    @property
    def result(self) -> FitResult | None:
        """The result of the last fit, or None before a fit and after a parameter has changed."""
        result = vars(self).get("result")
        if result is None or self.log_temperature.is_meta:
            return None
        is_current = math.isclose(
            self.temperature, result.temperature, rel_tol=_TEMPERATURE_TOLERANCE
        ) and all(
            torch.equal(getattr(self, name).float().cpu(), value)
            for name, value in (self._fitted_values or {}).items()
        )
        if result.method != self.method:  # Pickles of earlier releases do not record the method.
            result = replace(result, method=self.method)
        return result if is_current else None

    @WithModelSignature
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the model's output with calibrated logits and without the uncalibrated `loss`."""
        model = self.model
        output = _return_logits(*args, **kwargs) if model is None else model(*args, **kwargs)
        if isinstance(output, Tensor):
            return self._calibrate_logits(output)
        logits = find_logits(output, self.logits_key)
        logits = logits if isinstance(logits, Tensor) else torch.from_numpy(logits)
        return replace_logits(output, self.logits_key, self._calibrate_logits(logits))

    def fit(
        self,
        batches: Iterable[Any],
        *,
        step: Step | None = None,
        ignore_index: int | None = -100,
        progress: bool | None = None,
        process_group: "ProcessGroup | None" = None,
    ) -> Self:
        """Run the model once over `batches` in eval mode, and fit on its uncalibrated logits.

        Args:
            batches: An iterable of `(input, target)` tuples, or of mappings that contain the
                model's keyword arguments and "labels". Without a model, the inputs are logits.
            step: For any other batch format: `step(model, batch)` returns `(logits, target)` or
                `(logits, target, sample_weight)`. It receives the batch on the model's device.
            ignore_index: Rows with this target are excluded.
            progress: Whether to show a progress bar. The default shows it only on a terminal.
            process_group: Fit on the combined data of these ranks, which must all call `fit`.

        Returns:
            This scaler. If the fit raises, the scaler is unchanged.
        """
        validate_scaler_not_sharded(self)
        if process_group is None:
            validate_not_data_parallel(self.model, batches)
        distributed = DistributedContext(process_group, self._model_device)
        sink = _ClassCountRecorder(
            create_fitter(
                self.method, getattr(self, "num_classes", 0), self._is_sigmoid, distributed
            )
        )
        output_spec = OutputSpec(self.task, self.class_dim, self.logits_key, ignore_index)
        run_model(self.model, batches, sink, step, output_spec, distributed, progress)
        class_counts = set[int]().union(*distributed.gather(sink.class_counts))
        fit = sink.fitter.compute_fit()
        fit.warn()  # Before any mutation, because a warning filter may raise.
        class_count = class_counts.pop() if len(class_counts) == 1 else None
        return self._apply_fit(fit, ignore_index, class_count)

    def fit_logits(
        self,
        logits: Array,
        target: Array,
        *,
        ignore_index: int | None = -100,
        sample_weight: Array | None = None,
    ) -> Self:
        """Fit on uncalibrated logits and return this scaler. See `fit_temperature`."""
        validate_scaler_not_sharded(self)
        rows = self._build_rows(logits, target, ignore_index, sample_weight)
        fit = fit_method(rows, self.method, getattr(self, "num_classes", 0))
        fit.warn()
        return self._apply_fit(fit, ignore_index, rows.logits.shape[-1])

    def evaluate(
        self,
        batches: Iterable[Any],
        *,
        step: Step | None = None,
        n_bins: int = 15,
        extra: ExtraMetric | Iterable[ExtraMetric] = (),
        ignore_index: int | Literal["as fitted"] | None = "as fitted",
        progress: bool | None = None,
        process_group: "ProcessGroup | None" = None,
    ) -> tuple[CalibrationReport, CalibrationReport]:
        """Run the model once over `batches`, and return the reports before and after calibration.

        The arguments are those of `fit` and of the function `evaluate`. `ignore_index` defaults
        to that of the last fit, or to -100 before a fit.
        """
        ignore_index = self._ignore_index if ignore_index == "as fitted" else ignore_index
        output_spec = OutputSpec(self.task, self.class_dim, self.logits_key, ignore_index)
        distributed = DistributedContext(process_group, self._model_device)
        accumulator = _PairedAccumulator(self, n_bins, extra)
        run_model(self.model, batches, accumulator, step, output_spec, distributed, progress)
        return accumulator.compute_reports(distributed)

    def evaluate_logits(
        self,
        logits: Array,
        target: Array,
        *,
        n_bins: int = 15,
        extra: ExtraMetric | Iterable[ExtraMetric] = (),
        ignore_index: int | Literal["as fitted"] | None = "as fitted",
        sample_weight: Array | None = None,
    ) -> tuple[CalibrationReport, CalibrationReport]:
        """Return the reports before and after calibration of the uncalibrated `logits`.

        The model is not run. The arguments are those of `fit_logits` and `evaluate`.
        """
        ignore_index = self._ignore_index if ignore_index == "as fitted" else ignore_index
        accumulator = _PairedAccumulator(self, n_bins, extra)
        accumulator.add_rows(self._build_rows(logits, target, ignore_index, sample_weight))
        return accumulator.compute_reports(DistributedContext())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calibration, without the model, to a JSON file for `load_scaler`."""
        write_state(self._get_state(), path)

    def calibrate_block(self, block: Block) -> tuple[Block, float]:
        """Return a block and a temperature whose quotient is the calibrated `block`."""
        raise NotImplementedError

    def clone_with_model(self, model: nn.Module | None, logits_key: LogitsKey) -> Self:
        """Return a scaler that has a copy of this calibration and wraps `model`."""
        return self._build_from_state(self._get_state()._replace(logits_key=logits_key), model)

    def __getattr__(self, name: str) -> Any:
        if name == "accepts_loss_kwargs":  # `transformers.Trainer` reads this from its model.
            raise TypeError(f"Trainer needs a loss, which a scaler does not return. {_FOLD_ADVICE}")
        if name in ("config", "device", "generate", "save_pretrained", "push_to_hub"):
            raise AttributeError(
                f"a scaler is not a PreTrainedModel and has no attribute {name!r}. {_FOLD_ADVICE}"
            )
        if name in ("fold", "fold_"):
            raise AttributeError(f"{type(self).__name__} cannot be folded. {_FOLD_ADVICE}")
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        prefix = "" if self.log_temperature.is_meta else f"temperature={self.temperature:.5g}, "
        return f"{prefix}task={self.task!r}"

    def _calibrate_logits(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def _get_options(self) -> dict[str, Any]:
        """Return the constructor arguments that are specific to the subclass."""
        return {}

    def _validate_parameters(self) -> None:
        """Raise if a finite parameter value is outside the domain of the transform."""
        if not is_float32_temperature(self.temperature):
            raise ValueError(f"temperature must be between 1e-37 and 1e37, got {self.temperature}")

    @property
    def _is_sigmoid(self) -> bool:
        return self.task in SIGMOID_TASKS

    @property
    def _model_device(self) -> torch.device | None:
        return get_model_device(self if self.model is None else self.model)

    def _build_rows(
        self, logits: Array, target: Array, ignore_index: int | None, sample_weight: Array | None
    ) -> Rows:
        """Build rows from logits, a model output, or the predictions of `Trainer.predict`."""
        is_array_tuple = isinstance(logits, tuple) and logits and getattr(logits[0], "ndim", 0) > 1
        if isinstance(logits, dict) or (is_array_tuple and not isinstance(target, tuple)):
            logits = find_logits(logits, self.logits_key)
        return build_rows(logits, target, self.task, self.class_dim, ignore_index, sample_weight)

    def _get_transform_parameters(self) -> dict[str, Tensor]:
        """Return the parameters and buffers other than `log_temperature` and the model's."""
        tensors = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        return {name: tensor for name, tensor in tensors if name != "log_temperature"}

    def _get_state(self) -> ScalerState:
        return ScalerState(
            self._SERIALIZED_NAME,
            self.temperature,
            self.task,
            int(self.class_dim),
            self.logits_key,
            None if self._ignore_index is None else int(self._ignore_index),
            self._get_options(),
            self._get_transform_parameters(),
            self.result,
            get_folded_temperature(self.model),
            self.input_schema,
        )

    @classmethod
    def _build_from_state(cls, state: ScalerState, model: nn.Module | None) -> Self:
        """Construct a scaler around `model`. Raise if the parameters of `state` do not match."""
        names = ("temperature", "task", "class_dim", "logits_key")
        scaler = cls(model, **{name: getattr(state, name) for name in names}, **state.options)
        expected_parameters = scaler._get_transform_parameters()
        if unexpected := state.parameters.keys() - expected_parameters.keys():
            raise ValueError(f"method {state.method!r} has no parameter {min(unexpected)!r}")
        for name, expected in expected_parameters.items():
            value = state.parameters[name]
            if value.shape != expected.shape or not value.float().isfinite().all():
                raise ValueError(f"{name} must be finite and have shape {tuple(expected.shape)}")
        scaler._ignore_index, scaler.input_schema = state.ignore_index, state.input_schema
        scaler._set_parameters(state.parameters, state.result)
        return scaler

    def _apply_fit(
        self, fit: Fit | None, ignore_index: int | None, class_count: int | None
    ) -> Self:
        """Record the input of a fit, and set all parameters from `fit` unless it is None."""
        self._ignore_index, self.input_schema = ignore_index, InputSchema(class_count)
        if fit is not None:
            with torch.inference_mode():  # The only mode that may write to an inference tensor.
                self.log_temperature.fill_(math.log(fit.result.temperature))
            self._set_parameters(fit.values, fit.result)
        return self

    def _set_parameters(self, values: Mapping[str, Tensor], result: FitResult | None) -> None:
        """Set the transform's parameters, and keep a copy by which `result` detects changes."""
        with torch.inference_mode():
            for name, value in values.items():
                getattr(self, name).copy_(value)
        self._fitted_values = {
            name: value.detach().float().cpu().clone() for name, value in values.items()
        }
        vars(self)["result"] = result

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if recurse and self.model is not None:
            self.model._apply(fn)
        return super()._apply(preserve_precision(fn), recurse=False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if f"{prefix}log_temperature" in state_dict:  # The last fit no longer applies.
            vars(self).update(result=None, input_schema=InputSchema())


class _ClassCountRecorder:
    """Forwards rows to `fitter`, and records the class counts that occur."""

    def __init__(self, fitter: Fitter) -> None:
        self.fitter, self.class_counts = fitter, set[int]()

    def add_rows(self, rows: Rows) -> None:
        self.class_counts.add(rows.logits.shape[-1])
        self.fitter.add_rows(rows)


class _PairedAccumulator:
    """Accumulates the metrics of the same rows before and after calibration."""

    def __init__(
        self, scaler: Scaler, n_bins: int, extra: ExtraMetric | Iterable[ExtraMetric]
    ) -> None:
        extra = [extra] if isinstance(extra, str) else list(extra)
        self._before, self._after = (
            MetricAccumulator(scaler.task, n_bins, extra) for _ in range(2)
        )
        self._calibrate_block = scaler.calibrate_block

    @torch.inference_mode()
    def add_rows(self, rows: Rows) -> None:
        for block in iterate_blocks(rows):
            self._before.add_block(block, 1.0)
            self._after.add_block(*self._calibrate_block(block))

    def compute_reports(
        self, distributed: DistributedContext
    ) -> tuple[CalibrationReport, CalibrationReport]:
        before, after = distributed.all_reduce(self._before), distributed.all_reduce(self._after)
        return before.compute_report(), after.compute_report()


def _return_logits(logits: Any) -> Any:
    return logits
