"""Verifying a fold on one example call of the model."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..inference.loop import use_eval_mode
from ..inference.outputs import LogitsKey, find_all_logits, iterate_named_tensors

# A logit below this is a mask value, which a model may write after its last layer.
_MASK_THRESHOLD = -9000
# An output may change with the logits if its key contains one of these words. The first tuple is
# for outputs with the shape of the logits, the second for outputs with one value per row.
_PER_CLASS_KEYWORDS = ("logit", "prob", "score", "prediction")
_PER_ROW_KEYWORDS = ("prob", "confidence", "loss")
# Models often keep the unused layer from which `nn.TransformerEncoder` cloned its own.
_HEADLESS_TYPES = (_Loss, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def get_scalable_parameters(layer: nn.Module) -> list[Tensor]:
    """Return the weight and any bias of `layer`, or [] if it has no floating-point weight."""
    by_name = dict(layer.named_parameters(recurse=False))
    parameters: list[Tensor] = [by_name[name] for name in ("weight", "bias") if name in by_name]
    are_scalable = all(
        type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.itemsize > 1
        for parameter in parameters
    )
    return parameters if "weight" in by_name and are_scalable else []


def swap_data(replacements: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Point each key of `replacements` at its value's storage, and return the inverse mapping."""
    originals = {tensor: tensor.data for tensor in replacements}
    for tensor, replacement in replacements.items():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = replacement.clone() if tensor.is_inference() else replacement
    torch.clear_autocast_cache()
    return originals


@contextmanager
def override_data(replacements: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Apply `swap_data` for the duration of the context."""
    originals = swap_data(replacements)
    try:
        yield
    finally:
        swap_data(originals)


class ReferenceRun:
    """The outputs of a model on the example call, before any parameter is scaled.

    Attributes:
        layers: The scalable layers that ran, in reverse order of execution.
        max_magnitude: The largest absolute value of an unmasked logit.
        eps: The machine epsilon of the least precise dtype among the weights and activations.
    """

    def __init__(self, model: nn.Module, logits_key: LogitsKey, call: Callable[[], Any]) -> None:
        self._model, self._logits_key, self._call = model, logits_key, call
        executed_layers: list[nn.Module] = []
        dtypes: set[torch.dtype] = set()

        def record_layer(layer: nn.Module, _: Any, output: Any) -> None:
            executed_layers.append(layer)
            # Under autocast the output is less precise than the weight.
            dtypes.update(
                tensor.dtype for _, tensor in iterate_named_tensors([layer.weight, output])
            )

        with self._hook_layers(record_layer):
            self._logits, self._other_outputs = self._run()
        self.layers = list(dict.fromkeys(reversed(executed_layers)))
        self.max_magnitude = max(
            head.where(head > _MASK_THRESHOLD, 0).abs().max().item() for head in self._logits
        )
        dtypes.update(head.dtype for head in self._logits)
        self.eps = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        if self._other_outputs:  # Random outputs differ between any two calls.
            for key in self.compare_outputs(1)[1]:
                del self._other_outputs[key]

    def compare_outputs(self, factor: float) -> tuple[float, list[Any]]:
        """Run the model with its current parameters, and compare it with the reference.

        Returns:
            The largest difference between the logits and `factor` times the reference logits, and
            the keys of the other outputs that changed.
        """
        logits, other_outputs = self._run()
        errors = []
        for actual, reference in zip(logits, self._logits, strict=True):
            if actual.shape != reference.shape:
                return math.inf, []
            error = (actual - factor * reference.double()).where(reference > _MASK_THRESHOLD, 0)
            errors.append(error.abs().nan_to_num(math.inf).max().item())
        return max(errors), [
            key
            for key, reference in self._other_outputs.items()
            if not self._is_close(other_outputs[key], reference)
        ]

    def find_unverified_tensor(self) -> str | None:
        """Return the name of a parameter or buffer that may produce logits for other inputs.

        The example verifies a tensor only if it affects the logits. A dataflow trace finds the
        tensors that reach the logits, and the terminal ones, which pass through no further layer.

        1. A terminal tensor is unverified if zeroing it changes no logit, as for the unselected
           branch of a `torch.where`.
        2. A tensor that reaches no output is unverified, as for a second head, unless it belongs to
           a feature extractor. Such a module feeds the logits through later layers only, so its
           unused tensors, such as the experts that the example was not routed to, do too.
        """
        named_tensors = [
            *self._model.named_parameters(remove_duplicate=False),
            *self._model.named_buffers(remove_duplicate=False),
        ]
        tracer = _DataflowTracer(tensor for _, tensor in named_tensors)
        with self._hook_layers(tracer.mark_layer_output), use_eval_mode(self._model), tracer:
            output = self._call()
        logit_sources, terminal = tracer.get_sources(find_all_logits(output, self._logits_key))
        output_sources, _ = tracer.get_sources(getattr(output, "__dict__", None) or output)

        name_counts = Counter(tensor for _, tensor in named_tensors)
        feature_extractors = _get_parent_names(
            name
            for name, tensor in named_tensors
            if tensor in logit_sources and name_counts[tensor] == 1
        ) - _get_parent_names(name for name, tensor in named_tensors if tensor in terminal)
        exempt = logit_sources | output_sources | set(_iterate_headless_tensors(self._model))
        for name, tensor in named_tensors:
            is_exempt = tensor in exempt or _get_parent_names([name]) & feature_extractors
            is_suspect = (tensor in terminal or not is_exempt) and tensor.is_floating_point()
            # Zeros need no scaling.
            is_suspect = is_suspect and (tensor.is_meta or bool(tensor.any()))
            if is_suspect and not (tensor in terminal and self._affects_logits(tensor)):
                return name
        return None

    def _affects_logits(self, tensor: Tensor) -> bool:
        with override_data({tensor: torch.zeros_like(tensor)}):
            return not all(map(torch.equal, self._run()[0], self._logits))

    def _hook_layers(self, hook: Callable[[nn.Module, Any, Any], None]) -> ExitStack:
        """Register a forward hook on every scalable layer, until the returned context exits."""
        handles = ExitStack()
        for layer in filter(get_scalable_parameters, self._model.modules()):
            handles.enter_context(layer.register_forward_hook(hook))
        return handles

    def _is_close(self, actual: Tensor, reference: Tensor) -> bool:
        # Nondeterministic kernels round differently in each call.
        tolerance = math.sqrt(self.eps) * reference.abs().nan_to_num(0, 0).max().item()
        return actual.shape == reference.shape and not (abs(actual - reference) > tolerance).any()

    def _run(self) -> tuple[list[Tensor], dict[Any, Tensor]]:
        """Return the logits, and by key or index the other outputs that a fold must preserve."""
        with use_eval_mode(self._model):
            output = self._call()
        logits = find_all_logits(output, self._logits_key)
        items: Any = enumerate(output) if isinstance(output, tuple | list) else ()
        other_outputs = {
            key: value.clone()
            for key, value in (output.items() if isinstance(output, Mapping) else items)
            if isinstance(value, Tensor)
            and value.is_floating_point()
            and value.ndim
            and value.numel()
            and not any(value is head for head in logits)
            and not _may_depend_on_logits(key, value, logits[0])
        }
        return [head.clone() for head in logits], other_outputs


class _DataflowTracer(TorchFunctionMode):
    """Records for every computed tensor which parameters and buffers it depends on."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._sources = WeakIdKeyDictionary()
        for tensor in tensors:
            self._set_sources(tensor, {tensor}, {tensor})

    def get_sources(self, value: Any) -> tuple[set[Tensor], set[Tensor]]:
        """Return the sources of the tensors in `value`, and the terminal ones among them."""
        sources: set[Tensor] = set()
        terminal: set[Tensor] = set()
        for _, tensor in iterate_named_tensors(value):
            if entry := self._sources.get(_get_base(tensor)):
                sources |= entry[0]
                terminal |= entry[1]
        return sources, terminal

    def mark_layer_output(self, layer: nn.Module, _: Any, output: Any) -> None:
        """Make the weight of `layer` the only terminal source of its `output`."""
        self._set_sources(output, self.get_sources(output)[0], {get_scalable_parameters(layer)[0]})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        written = args[0] if func is Tensor.__setitem__ else output
        self._set_sources(written, *self.get_sources([args, kwargs]))
        return output

    def _set_sources(self, value: Any, sources: set[Tensor], terminal: set[Tensor]) -> None:
        for _, tensor in iterate_named_tensors(value):
            self._sources[_get_base(tensor)] = sources, terminal


def _get_base(tensor: Tensor) -> Tensor:
    """Return the tensor that owns the storage, so that writes through a view are traced."""
    return tensor if tensor._base is None else tensor._base


def _get_parent_names(names: Iterable[str]) -> set[str]:
    """Return the names of all submodules that contain one of these parameters or buffers."""
    return {name[:index] for name in names for index, char in enumerate(name) if char == "."}


def _iterate_headless_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters and buffers of the submodules that by convention produce no logits."""
    for name, module in model.named_modules():
        backbone = module.base_model if hasattr(type(module), "base_model_prefix") else module
        # PEFT keeps the head that an adapter replaces as `original_module`.
        is_headless = isinstance(module, _HEADLESS_TYPES) or name.endswith(
            ("pooler", "original_module")
        )
        is_headless |= hasattr(type(module), "metric_state")  # A torchmetrics metric.
        if isinstance(backbone, nn.Module) and (is_headless or backbone is not module):
            yield from (*backbone.parameters(), *backbone.buffers())


def _may_depend_on_logits(key: Any, value: Tensor, logits: Tensor) -> bool:
    """Return whether an output may change with the logits, as their softmax does."""
    if value.shape == logits.shape:
        return isinstance(key, int) or any(word in str(key) for word in _PER_CLASS_KEYWORDS)
    return value.shape == logits.shape[:-1] and any(word in str(key) for word in _PER_ROW_KEYWORDS)
