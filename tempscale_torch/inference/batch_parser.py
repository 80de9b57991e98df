"""Parsing a batch into model inputs and a target, when the caller passes no `step`.

Only unambiguous batches are accepted. In particular no numeric entry is discarded, since it may be
a weight, a mask or another target. Any other batch raises an error that suggests a `step`.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ..data.rows import TARGET_KEYS
from .outputs import describe_structure

COLLATE_ADVICE = (
    "If the batch is one example, pass a DataLoader with a padding collator instead of the "
    "dataset, or input_ids.split(batch_size) instead of a tensor"
)
_WEIGHT_KEY = re.compile(r"((sample|example|instance|loss)_)?weights?")
# Keys that are safe to discard: example identifiers, and auxiliary outputs of tokenizers.
_METADATA_KEY = re.compile(r"(.*_)?(ids?|idx|index|indices|mapping)|special_tokens_mask")
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# The attributes under which torch.compile, FSDP, DDP, a scaler and PEFT store the wrapped model.
_WRAPPED_MODEL_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "module", "model", "base_model")


class ModelSignature:
    """The parameters that a model accepts.

    Attributes:
        positional_names: The parameters that can be passed by position.
        required_names: The positional parameters that have no default.
        keyword_names: The parameters that can be passed by keyword. If `forward` has `**kwargs`, as
            a PEFT adapter does, this includes those of a wrapped Hugging Face model.
        accepts_any_keyword: Whether `forward` has `**kwargs` and wraps no Hugging Face model.
        is_encoder_decoder: Whether the model is, or wraps, a Hugging Face encoder-decoder.
    """

    def __init__(self, model: nn.Module) -> None:
        parameters = _get_parameters(_unwrap_model(model))
        positional = [
            parameter
            for parameter in parameters
            if parameter.kind not in (*_VARIADIC_KINDS, parameter.KEYWORD_ONLY)
        ]
        self.positional_names = [parameter.name for parameter in positional]
        self.required_names = [
            parameter.name for parameter in positional if parameter.default is parameter.empty
        ]

        pretrained = [
            module for module in model.modules() if hasattr(type(module), "base_model_prefix")
        ]
        has_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        if has_kwargs:
            parameters += [
                parameter for module in pretrained for parameter in _get_parameters(module)
            ]
        self.keyword_names = {
            parameter.name for parameter in parameters if parameter.kind not in _VARIADIC_KINDS
        }
        self.accepts_any_keyword = has_kwargs and not pretrained
        self.is_encoder_decoder = any(
            getattr(getattr(module, "config", None), "is_encoder_decoder", False)
            for module in (model, *pretrained[:1])
        )


def _unwrap_model(model: nn.Module) -> nn.Module:
    """Return the innermost module to which wrappers forward their `*args` and `**kwargs`."""
    children = dict(model.named_children())
    name = next((name for name in _WRAPPED_MODEL_NAMES if name in children), None)
    if name and (
        name == "_orig_mod"
        or all(parameter.kind in _VARIADIC_KINDS for parameter in _get_parameters(model))
    ):
        return _unwrap_model(children[name])
    return model


def _get_parameters(model: nn.Module) -> list[Parameter]:
    if isinstance(model, torch.jit.ScriptModule):  # A traced forward has no Python signature.
        return [
            Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD)
            for argument in model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
            if not argument.has_default_value()
        ]
    return list(inspect.signature(model.forward).parameters.values())


class ModelCall(NamedTuple):
    """A parsed batch.

    Attributes:
        named_inputs: Every input whose name is known, whether it is passed by position or by
            keyword, and any `attention_mask`, even if the model does not accept one.
        target: None if the batch has none.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named_inputs: dict[str, Any]
    target: Any = None


def parse_batch(batch: Any, signature: ModelSignature, requires_target: bool) -> ModelCall:
    """Return the call that `batch` describes, or raise a ValueError if it is ambiguous."""
    if isinstance(batch, Mapping):
        call = _parse_mapping(batch, signature)
    elif isinstance(batch, tuple | list) and batch:
        call = _parse_sequence(batch, signature)
    elif isinstance(batch, Tensor):
        call = ModelCall((batch,), {}, {})
    else:
        raise_batch_error(batch, "it is not a tuple, a mapping or a tensor")
    if call.target is None and requires_target:
        raise_batch_error(
            batch,
            "it has no target. Pass an iterable of batches, each with its 'labels', or for a "
            "language model set task='causal_lm'",
        )
    entry = call.target[0] if isinstance(call.target, list | tuple) and call.target else None
    is_nested = isinstance(entry, Mapping) or (isinstance(entry, Tensor) and entry.ndim > 0)
    if is_nested or isinstance(call.target, Mapping):
        raise_batch_error(batch, "its target is not a single array")
    return call


def _parse_mapping(batch: Mapping[Any, Any], signature: ModelSignature) -> ModelCall:
    target_keys = [
        key
        for key in TARGET_KEYS
        if batch.get(key) is not None and key not in signature.required_names
    ]
    if len(target_keys) > 1:
        raise_batch_error(batch, f"any of {target_keys} may be the target")
    inputs = {key: value for key, value in batch.items() if key not in target_keys}
    call = _bind_inputs(inputs, signature, batch, signature.positional_names[:1] == ["batch"])
    return call._replace(target=batch[target_keys[0]] if target_keys else None)


def _parse_sequence(batch: Sequence[Any], signature: ModelSignature) -> ModelCall:
    first_item, *remaining = batch
    input_count = max(1, len(signature.required_names))
    if isinstance(first_item, Mapping):
        accepts_mapping = len(signature.required_names) == 1 and "input_ids" not in first_item
        call = _bind_inputs(first_item, signature, batch, accepts_mapping)
    else:
        is_nested = isinstance(first_item, tuple | list) and 1 < input_count <= len(first_item)
        args = tuple(first_item if is_nested else batch[:input_count])
        remaining = list(batch[1 if is_nested else input_count :])
        call = ModelCall(args, {}, dict(zip(signature.positional_names, args, strict=False)))
    remaining = list(filter(contains_numbers, remaining))
    accepts_mask = "attention_mask" in signature.keyword_names - set(call.named_inputs)
    if len(remaining) == 2 and accepts_mask and _are_mask_and_target(remaining, first_item):
        mask_input = {"attention_mask": remaining.pop(0)}
        call = ModelCall(call.args, mask_input, call.named_inputs | mask_input)
    if len(remaining) > 1:
        raise_batch_error(batch, "any item after the inputs may be the target, weights or a mask")
    return call._replace(target=remaining[0] if remaining else None)


def _bind_inputs(
    inputs: Mapping[Any, Any], signature: ModelSignature, batch: Any, accepts_mapping: bool
) -> ModelCall:
    """Match `inputs` to the model's parameters, or pass them as one if it `accepts_mapping`."""
    for key in inputs:
        if _WEIGHT_KEY.fullmatch(str(key)) and key not in signature.required_names:
            raise_batch_error(batch, f"{key!r} may contain sample weights")
    if accepts_mapping and signature.positional_names[0] not in inputs:
        return ModelCall((inputs,), {}, dict(inputs))

    kwargs = {key: value for key, value in inputs.items() if key in signature.keyword_names}
    unbound = {
        key: value for key, value in inputs.items() if key not in kwargs and contains_numbers(value)
    }
    mask_input = {key: unbound.pop(key) for key in {"attention_mask"} & set(unbound)}
    args: tuple[Any, ...] = ()
    if signature.required_names and signature.required_names[0] not in kwargs:
        # The first parameter receives the only unbound input.
        keys = [key for key in unbound if key == "input_ids" or not _is_metadata(key)] or [*unbound]
        if len(keys) != 1 or len(set(signature.required_names) - set(kwargs)) > 1:
            raise_batch_error(
                batch, f"its keys do not match the parameters {signature.positional_names}"
            )
        args = (unbound.pop(keys[0]),)
    if signature.accepts_any_keyword and not any("mask" in str(key) for key in unbound):
        return ModelCall(args, kwargs | unbound | mask_input, kwargs | unbound | mask_input)
    if data_keys := [key for key in unbound if not _is_metadata(key)]:
        raise_batch_error(
            batch, f"the model does not accept {data_keys[0]!r}, which may be a mask or weights"
        )
    mask_names = [name for name in signature.positional_names if "mask" in name]
    if mask_input and (missing_names := [name for name in mask_names if name not in kwargs]):
        raise_batch_error(
            batch, f"'attention_mask' may be intended for the parameter {missing_names[0]!r}"
        )
    return ModelCall(args, kwargs, kwargs | mask_input)


def _is_metadata(key: Any) -> bool:
    return bool(_METADATA_KEY.fullmatch(str(key)))


def contains_numbers(value: Any) -> bool:
    """Return whether a nested `value` contains any number, as opposed to only text or paths."""
    if isinstance(value, Mapping | tuple | list):
        return any(map(contains_numbers, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor | int | float | np.number)


def _are_mask_and_target(items: list[Any], inputs: Any) -> bool:
    """Return whether the two `items` are an attention mask and a target, in this order.

    Labels that mark one span have the form of a mask too. The mask is then the superset.
    """
    mask, target = items
    return is_padding_mask(mask, inputs) and not (
        is_padding_mask(target, inputs)
        and target.shape == mask.shape
        and (target >= mask).all()
        and (target > mask).any()
    )


def is_padding_mask(mask: Any, inputs: Any) -> bool:
    """Return whether `mask` has one run of 1s per sequence of `inputs`, and 0s elsewhere."""
    input_shape = getattr(inputs, "shape", ())
    if not isinstance(mask, Tensor) or mask.ndim < 2 or input_shape[: mask.ndim] != mask.shape:
        return False
    run_counts = mask[..., :1].sum(-1) + (mask[..., 1:] > mask[..., :-1]).sum(-1)
    return bool(((mask == 0) | (mask == 1)).all() & (run_counts <= 1).all())


def suggest_step(batch: Any) -> str:
    """Return the text of an error message that shows a `step` for `batch`."""
    keys: list[Any] = []
    if isinstance(batch, Mapping | tuple | list):
        keys = list(batch if isinstance(batch, Mapping) else range(len(batch)))
    keys = [key for key in keys if contains_numbers(batch[key])]
    weight_keys = [key for key in keys if _WEIGHT_KEY.fullmatch(str(key)) or key == 2]
    target_keys = [key for key in TARGET_KEYS if key in keys]
    input_keys = [key for key in keys if key not in (*weight_keys, *target_keys, "attention_mask")]
    # Metadata comes last, so that it is suggested only for lack of another entry.
    input_keys.sort(key=lambda key: key != "input_ids" and _is_metadata(key))
    target_keys += [key for key in input_keys[1:] if not _is_metadata(key)]
    target_keys += ["input_ids"] if "input_ids" in keys else []
    inputs = f"batch[{input_keys[0]!r}]" if input_keys else "batch"
    if "attention_mask" in keys:
        inputs += ", attention_mask=batch['attention_mask']"
    target = f"batch[{target_keys[0]!r}]" if target_keys else "target"
    weight = f", such as batch[{weight_keys[0]!r}]," if weight_keys else ""
    return (
        f"Specify the logits and the target, as in step=lambda model, batch: "
        f"(model({inputs}), {target}). A third item{weight} weights the rows, and excludes those "
        "where it is 0. The step may also resize or select the logits"
    )


def raise_batch_error(batch: Any, cause: str) -> NoReturn:
    raise ValueError(
        f"cannot use the batch {describe_structure(batch)}: {cause}. {suggest_step(batch)}"
    )
