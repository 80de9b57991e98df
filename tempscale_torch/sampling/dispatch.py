"""The only module that selects a sampling backend, in eager and in compiled code.

A compiler records each backend call as one custom operator, which selects the backend when it runs.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .. import devices
from ..numerics import get_compute_dtype
from . import cuda, log_probs, reference
from .cpu import dispatch as cpu
from .rng import RandomSource, compute_random_bits, expand_batch_seed
from .settings import RAW_SETTINGS, Settings, compute_params, needs_ranking
from .top_tokens import allocate_sample_outputs, find_top_tokens

Backend = Literal["auto", "reference", "cpu", "cuda", "triton"]

# An `ignore_index` that no token equals.
NO_IGNORE_INDEX = -(1 << 40)
_BACKENDS = get_args(Backend)
_NATIVE_BACKENDS = {"reference": reference, "cpu": cpu, "cuda": cuda}


def sample_tokens(
    logits: Tensor, settings: Settings, source: RandomSource, backend: Backend
) -> Tensor:
    """Return `(rows,)` tokens for logits of two or more axes, with -1 for an invalid row."""
    if torch.compiler.is_compiling() and backend != "reference":
        # In torch 2.11, `is_exporting` is also true under `torch.compile`.
        is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if not (is_exporting and backend == "auto"):
            arguments = *_flatten_settings(settings), *_flatten_source(source, logits), backend
            return torch.ops.tempscale.sample(logits.detach(), *arguments)
        backend = "reference"  # An exported or traced program must run without this library.
    elif backend == "auto" and torch.jit.is_tracing():
        backend = "reference"
    return _run_sample(logits, settings, source, backend)


def sample_with_log_probs(
    logits: Tensor,
    settings: Settings,
    source: RandomSource,
    backend: Backend,
    top_n: int,
    is_raw: bool,
) -> tuple[Tensor, ...]:
    """Return the contiguous fields of a `SampleOutput`, with the leading axes flattened."""
    if torch.compiler.is_compiling():
        arguments = *_flatten_settings(settings), *_flatten_source(source, logits), backend
        return torch.ops.tempscale.sample_with_log_probs(logits.detach(), *arguments, top_n, is_raw)
    return _run_sample_with_log_probs(logits, settings, source, backend, top_n, is_raw)


def compute_log_probs(
    logits: Tensor, tokens: Tensor, settings: Settings, ignore_index: int, needs_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `log_probs.compute_log_probs` or its kernels."""
    if torch.compiler.is_compiling():
        arguments = *_flatten_settings(settings), ignore_index, needs_entropy
        return torch.ops.tempscale.log_probs(logits, tokens, *arguments)
    backend = _get_log_probs_backend(logits)
    return backend.compute_log_probs(logits, tokens, settings, ignore_index, needs_entropy)


def compute_small_log_probs(logits: Tensor, tokens: Tensor, settings: Settings) -> Tensor | None:
    """Run `log_probs.compute_small_log_probs` in eager CPU code, and otherwise return None."""
    is_native = devices.can_inspect_values(logits) and not devices.should_use_triton(logits)
    return log_probs.compute_small_log_probs(logits, tokens, settings) if is_native else None


def compute_exponents(logits: Tensor, settings: Settings, is_differentiable: bool) -> Tensor:
    """Return `reference.compute_exponents`, up to a constant per row, for `(rows, V)` logits."""
    is_recording = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not (is_differentiable or is_recording) and devices.should_use_triton(logits):
        tensors = (value for value in (logits, *settings) if isinstance(value, Tensor))
        if all(torch.func.debug_unwrap(tensor) is tensor for tensor in tensors):  # Not in `vmap`.
            return _import_kernels().compute_exponents(logits, settings)
    params = compute_params(settings)
    backend = reference if is_recording or not needs_ranking(params) else _get_native(logits)
    return reference.compute_exponents(logits, params, backend.find_cutoff(logits.detach(), params))


@cache
def _import_kernels() -> ModuleType:
    return import_module(f"{__package__}.triton.launch")


def _get_native(logits: Tensor) -> ModuleType:
    return cpu if logits.is_cpu else cuda


def _get_log_probs_backend(logits: Tensor) -> ModuleType:
    return _import_kernels() if devices.should_use_triton(logits) else log_probs


def _select_backend(logits: Tensor, backend: str) -> ModuleType | None:
    """Return the PyTorch or NumPy backend that `backend` names, or None for the kernels."""
    if backend in ("auto", "triton"):
        uses_triton = devices.should_use_triton(logits, required=backend == "triton")
        return None if uses_triton else _get_native(logits)
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {_BACKENDS}, got {backend!r}")
    if backend == "cpu" and not logits.is_cpu:
        raise ValueError(f"backend='cpu' needs logits on the CPU, got {logits.device}")
    return _NATIVE_BACKENDS[backend]


def _run_sample(logits: Tensor, settings: Settings, source: RandomSource, backend: str) -> Tensor:
    if logits.requires_grad:
        logits = logits.detach()
    if (native_backend := _select_backend(logits, backend)) is None:
        return _import_kernels().sample_tokens(logits, settings, source)
    rows = logits if logits.ndim == 2 else logits.flatten(0, -2)
    random_bits = compute_random_bits(source, rows)
    return native_backend.sample_tokens(rows, compute_params(settings), random_bits)


def _run_sample_with_log_probs(
    logits: Tensor, settings: Settings, source: RandomSource, backend: str, top_n: int, is_raw: bool
) -> tuple[Tensor, ...]:
    logits = logits.detach()
    if _select_backend(logits, backend) is None:
        return _import_kernels().sample_with_log_probs(logits, settings, source, top_n, is_raw)
    tokens = _run_sample(logits, settings, source, backend)[:, None]
    if top_n:
        top_tokens = find_top_tokens(logits, top_n).flatten(0, -2)
        tokens = torch.cat([tokens, top_tokens.masked_fill(tokens < 0, -1)], 1)
    settings = RAW_SETTINGS if is_raw else settings
    values, *_ = log_probs.compute_log_probs(logits, tokens, settings, NO_IGNORE_INDEX, False)
    outputs = tokens[:, 0], values[:, 0], tokens[:, 1:], values[:, 1:]
    return tuple(output.clone(memory_format=torch.contiguous_format) for output in outputs)


def _flatten_settings(settings: Settings) -> tuple[list[Tensor | None], list[float], bool]:
    """Separate the tensors from the numbers, because an operator's arguments have fixed types."""
    tensors = [value.detach() if isinstance(value, Tensor) else None for value in settings[:4]]
    numbers = [0.0 if isinstance(value, Tensor) else value for value in settings[:4]]
    return tensors, numbers, settings.temperature_last


def _unflatten_settings(
    tensors: list[Tensor | None], numbers: list[float], temperature_last: bool
) -> Settings:
    pairs = zip(tensors, numbers, strict=True)
    values = (number if tensor is None else tensor for tensor, number in pairs)
    return Settings._make([*values, temperature_last])


def _flatten_source(source: RandomSource, logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the seed and the offset as tensors, except for the default offset."""
    seeds = expand_batch_seed(source.seed, logits)
    if isinstance(source.offset, Tensor) or source.offset != 0:
        return seeds, torch.ones_like(seeds, dtype=torch.long) * source.offset
    return seeds, None


def _unflatten_sample_arguments(logits: Tensor, *arguments: Any) -> tuple[Any, ...]:
    seed, offset, *options = arguments[3:]
    source = RandomSource(seed, 0 if offset is None else offset)
    return logits, _unflatten_settings(*arguments[:3]), source, *options


def _infer_sample(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.numel() // logits.shape[-1], dtype=torch.long)


def _infer_log_probs(logits: Tensor, tokens: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    row_count, needs_entropy = tokens.shape[0], arguments[-1]
    values = logits.new_empty(tokens.shape, dtype=get_compute_dtype(logits.dtype))
    statistics = values.new_empty(row_count, len(log_probs.RowStatistics._fields))
    return values, values.new_empty(row_count if needs_entropy else 0), statistics.double()


def _infer_log_probs_backward(
    logits: Tensor, tokens: Tensor, statistics: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor]:
    needs_logits_grad, needs_temperature_grad = arguments[-2:]
    grad_logits = logits.new_empty(logits.shape if needs_logits_grad else 0)
    return grad_logits, statistics.new_empty((tokens.shape[0], 1) if needs_temperature_grad else 0)


_LIBRARY = torch.library.Library("tempscale", "DEF")
_SETTINGS_SCHEMA = "Tensor?[] tensors, float[] numbers, bool temperature_last"
_SAMPLE_SCHEMA = f"Tensor logits, {_SETTINGS_SCHEMA}, Tensor seed, Tensor? offset, str backend"


def _define_operator(schema: str, implementation: Any, infer_outputs: Any) -> None:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, infer_outputs, "Meta")


_define_operator(
    f"sample({_SAMPLE_SCHEMA}) -> Tensor",
    lambda *arguments: _run_sample(*_unflatten_sample_arguments(*arguments)),
    _infer_sample,
)
_define_operator(
    f"sample_with_log_probs({_SAMPLE_SCHEMA}, SymInt top_n, bool is_raw) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _run_sample_with_log_probs(*_unflatten_sample_arguments(*arguments)),
    lambda logits, *arguments: allocate_sample_outputs(logits, arguments[-2]),
)
_define_operator(
    f"log_probs(Tensor logits, Tensor tokens, {_SETTINGS_SCHEMA}, int ignore_index, "
    "bool needs_entropy) -> (Tensor, Tensor, Tensor)",
    lambda logits, tokens, *arguments: _get_log_probs_backend(logits).compute_log_probs(
        logits, tokens, _unflatten_settings(*arguments[:3]), *arguments[3:]
    ),
    _infer_log_probs,
)
_define_operator(
    "log_probs_backward(Tensor logits, Tensor tokens, Tensor statistics, Tensor grad_log_probs, "
    "Tensor? grad_entropy, int ignore_index, bool needs_logits_grad, bool needs_temperature_grad) "
    "-> (Tensor, Tensor)",
    lambda logits, *arguments: _get_log_probs_backend(logits).compute_log_probs_backward(
        logits, *arguments
    ),
    _infer_log_probs_backward,
)
