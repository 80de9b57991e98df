"""Folding a temperature into the last layer of a model.

Multiplying the weight and bias of a linear layer by 1 / T multiplies its output by 1 / T. One
example call determines which layers produce the logits, and that no nonlinearity follows them:

1. The candidates are the last layers that ran, first individually, and then those of equal width
   together, for heads that are summed or concatenated.
2. A candidate is multiplied by a large power of two, which is exact. The logits must grow by that
   factor. A soft cap, such as Gemma 2's, would look linear at a factor near 1.
3. A head that is tied to the embedding cannot change, since loading ties them again. The preceding
   normalization layer and the bias of the head are scaled instead. Some normalization layers, such
   as Gemma's, use `1 + weight`, so that form is a candidate too.
4. No parameter that the example leaves unverified may be able to produce logits.
"""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..distributed import is_sharded, unwrap_ddp
from ..fitting.result import CalibrationWarning
from ..inference.outputs import LogitsKey
from .fold_verification import ReferenceRun, get_scalable_parameters, override_data, swap_data

# How many of the last layers are candidates individually, and how many together.
_MAX_SINGLE_LAYERS, _MAX_JOINT_LAYERS = 6, 4
# Step 2 scales the logits to about this magnitude, which float16 can represent.
_PROBE_MAGNITUDE, _MAX_PROBE_FACTOR = 4096, 2.0**14
# Tolerances in units of eps times the largest logit, at the power of two and at 1 / T.
_HALF_PRECISION_TOLERANCES, _FULL_PRECISION_TOLERANCES = (1, 8), (256, 256)
# The attribute of a model, and the key of its saved configuration, that records the folded T.
_MARKER = "folded_temperature"
# A rounded copy of the folded T deviates from it by less than this fraction of its distance from 1.
_MAX_T_DEVIATION = 0.1

# The parameters to scale, each with the offset that the model adds to it before use.
type _Candidate = dict[Tensor, float]


def fold_model(
    model: nn.Module | None,
    temperature: float,
    logits_key: LogitsKey,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    in_place: bool,
) -> nn.Module:
    """Divide the logits of `model`, or of a deep copy, by `temperature`, and return that model.

    `args` and `kwargs` are the example call. After an error `model` is unchanged.
    """
    if model is None:
        raise ValueError("fold needs a model: construct the scaler as TemperatureScaler(model)")
    main_input_name = getattr(model, "main_input_name", None)  # Of a Hugging Face model.
    is_batch_positional = args and isinstance(args[0], Mapping) and main_input_name in args[0]
    if is_batch_positional or not (args or kwargs):
        raise ValueError("fold needs one example call to verify on: fold(x), or fold(**batch)")
    unwrapped = unwrap_ddp(model)
    unwrapped = getattr(unwrapped, "_orig_mod", unwrapped)
    if isinstance(unwrapped, torch.jit.ScriptModule) or is_sharded(unwrapped):
        _raise_fold_error("it is scripted or sharded", "Fold it before scripting or sharding")

    def run_reference(module: nn.Module) -> ReferenceRun:
        return ReferenceRun(module, logits_key, partial(module, *args, **kwargs))

    with torch.inference_mode(False), torch.no_grad():
        folded = unwrapped if in_place else _copy_model(unwrapped, run_reference)
        reference = run_reference(folded)
        candidate, error = _select_candidate(folded, reference, temperature)
        if name := reference.find_unverified_tensor():
            _raise_fold_error(
                f"{name!r} does not affect the logits of the example, and may leave those of other "
                "inputs uncalibrated",
                "Pass an example that uses it, delete it if it is unused, or deploy the scaler",
            )
        if dtype := next(
            (parameter.dtype for parameter in candidate if parameter.itemsize < 4), None
        ):
            warnings.warn(
                f"the folded weights are rounded to {dtype}. On the example that changes a "
                f"calibrated logit by up to {error:.2g}, and can reorder classes that are closer",
                CalibrationWarning,
                stacklevel=3,
            )
        swap_data(_scale_parameters(candidate, 1 / temperature))
    _record_fold(folded, candidate, temperature)
    return model if in_place else folded


def get_folded_temperature(model: nn.Module | None) -> float:
    """Return the product of the temperatures that were folded into `model`, or 1 if none was."""
    for module in () if model is None else model.modules():
        records = [vars(module), *_get_saved_records(module)]
        if temperature := next((record[_MARKER] for record in records if _MARKER in record), None):
            return temperature
    return 1.0


def validate_folded_temperature(model: nn.Module, expected_temperature: float) -> None:
    """Raise unless `model` has the folded temperature that a saved scaler's model had."""
    temperature = get_folded_temperature(model)
    if math.isclose(temperature, expected_temperature):
        return
    if temperature != 1:
        _raise_double_calibration_error(temperature)
    raise ValueError(
        f"this scaler was saved after T = {expected_temperature:.5g} was folded into its model, "
        "and would not calibrate an unfolded one. Pass the folded model, or save the scaler before "
        "fold_. If model was restored from a folded state dict, set "
        f"model.{_MARKER} = {expected_temperature!r}"
    )


def validate_not_folded(model: nn.Module | None, temperature: float) -> None:
    """Raise if the `temperature` of a new scaler is the one that is folded into `model`."""
    folded_temperature = get_folded_temperature(model)
    if abs(temperature - folded_temperature) < _MAX_T_DEVIATION * abs(folded_temperature - 1):
        _raise_double_calibration_error(folded_temperature)


def _raise_double_calibration_error(temperature: float) -> NoReturn:
    raise ValueError(
        f"T = {temperature:.5g} is already folded into model, so this scaler would calibrate it "
        "twice. Use the folded model without a scaler, or pass the original model"
    )


def _copy_model(model: nn.Module, run_reference: Callable[[nn.Module], ReferenceRun]) -> nn.Module:
    """Return a deep copy of `model` without the `forward` wrappers that trainers install.

    `deepcopy` does not copy closures, so such a wrapper could call the original model.
    """
    model = copy.deepcopy(model)
    for module in model.modules():
        if "_original_forward" in vars(module):  # Accelerate's mixed-precision wrapper.
            vars(module)["forward"] = vars(module).pop("_original_forward")
    for name, module in model.named_modules(prefix="model"):
        if getattr(vars(module).get("forward"), "__closure__", None):
            reference = run_reference(model)
            del vars(module)["forward"]
            if reference.compare_outputs(1)[0] > _get_tolerances(reference)[0]:
                _raise_fold_error(
                    f"{name}.forward is overridden by a closure, which cannot be copied",
                    "Use fold_, which works in place",
                )
    return model


def _select_candidate(
    model: nn.Module, reference: ReferenceRun, temperature: float
) -> tuple[_Candidate, float]:
    """Return the first candidate that passes step 2 and is exact at 1 / T, and its error there."""
    if not 0 < reference.max_magnitude < math.inf:
        _raise_fold_error("the logits of the example are all 0, or not finite", "Pass a real input")
    exponent = max(round(math.log2(_PROBE_MAGNITUDE / reference.max_magnitude)), 1)
    factors = min(2.0**exponent, _MAX_PROBE_FACTOR), 1 / temperature
    for candidate in _iterate_candidates(model, reference.layers):
        for factor, tolerance in zip(factors, _get_tolerances(reference), strict=True):
            with override_data(_scale_parameters(candidate, factor)):
                error, changed_keys = reference.compare_outputs(factor)
            if error > tolerance * factor:
                break
            if changed_keys:
                _raise_fold_error(
                    f"that would change its output {changed_keys[0]!r} too", "Deploy the scaler"
                )
        else:
            return candidate, error
    _raise_fold_error(
        "its logits are not proportional to the weights of its last layers. They may be capped or "
        "normalized, or come from a head that is quantized, pruned or otherwise reparametrized",
        "Fold before quantizing or pruning, or deploy the scaler",
    )


def _get_tolerances(reference: ReferenceRun) -> list[float]:
    """Return the absolute tolerances of the unscaled logits, at the power of two and at 1 / T."""
    tolerances = _HALF_PRECISION_TOLERANCES if reference.eps > 1e-4 else _FULL_PRECISION_TOLERANCES
    return [tolerance * reference.eps * reference.max_magnitude for tolerance in tolerances]


def _iterate_candidates(model: nn.Module, layers: list[nn.Module]) -> Iterator[_Candidate]:
    """Yield the candidates of steps 1 and 3. `layers` is in reverse order of execution."""
    use_counts = Counter(
        weight.data_ptr()
        for module in model.modules()
        for weight in get_scalable_parameters(module)[:1]
    )
    groups = [get_scalable_parameters(layer) for layer in layers]
    if len(groups) > 1 and use_counts[groups[0][0].data_ptr()] > 1:
        (_, *head_bias), (norm_weight, *norm_bias) = groups[:2]
        for offset in (0, 1):
            yield {norm_weight: offset, **dict.fromkeys(norm_bias + head_bias, 0)}
    untied = [group for group in groups if use_counts[group[0].data_ptr()] == 1]
    yield from (dict.fromkeys(group, 0.0) for group in untied[:_MAX_SINGLE_LAYERS])
    equal_width = [group for group in untied if len(group[0]) == len(untied[0][0])]
    for layer_count in range(2, min(_MAX_JOINT_LAYERS, len(equal_width)) + 1):
        yield {parameter: 0 for group in equal_width[:layer_count] for parameter in group}


def _scale_parameters(candidate: _Candidate, factor: float) -> dict[Tensor, Tensor]:
    """Return the new value of each parameter, such that `parameter + offset` grows by `factor`."""
    return {
        parameter: ((parameter.double() + offset) * factor - offset).to(parameter.dtype)
        if offset
        else parameter * factor
        for parameter, offset in candidate.items()
    }


def _record_fold(model: nn.Module, candidate: _Candidate, temperature: float) -> None:
    """Mark `model` as folded, and keep `save_pretrained` from dropping the temperature."""
    vars(model)[_MARKER] = total = temperature * get_folded_temperature(model)
    for module in model.modules():
        if hasattr(module, "save_pretrained") and any(
            parameter in candidate for parameter in module.parameters()
        ):
            for adapter_config in getattr(module, "peft_config", {}).values():
                adapter_config.auto_mapping = adapter_config.auto_mapping or {}
            for record in _get_saved_records(module):
                record[_MARKER] = total
    names = [name for name, parameter in model.named_parameters() if parameter in candidate]
    if hasattr(model, "peft_config") and not all("modules_to_save" in name for name in names):
        vars(model)["save_pretrained"] = _raise_adapter_save_error


def _get_saved_records(module: nn.Module) -> list[dict[str, Any]]:
    """Return the dictionaries of `module` whose entries `save_pretrained` writes to disk."""
    # `auto_mapping` is the only free-form field of a PEFT configuration.
    records = [config.auto_mapping for config in vars(module).get("peft_config", {}).values()]
    if hasattr(type(module), "base_model_prefix"):
        records.append(vars(module.config))
    return [record for record in records if record is not None]


def _raise_adapter_save_error(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "the temperature is folded into the base model, which saving an adapter omits. Save "
        "folded.merge_and_unload() instead. Only a PeftModel has that method, so load the adapter "
        "with peft.PeftModel.from_pretrained"
    )


def _raise_fold_error(cause: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"cannot fold the temperature into this model: {cause}. {remedy}. To generate text, "
        "multiply model.generation_config.temperature, or the temperature of a TokenSampler, by "
        "scaler.temperature"
    )
