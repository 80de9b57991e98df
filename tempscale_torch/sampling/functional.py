"""The public sampling functions and the validation of their inputs."""

import math
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn, get_args, overload

import numpy as np
import torch
from torch import Tensor

from ..devices import can_read_without_sync, copy_to_device
from ..numerics import exp2_
from ..scaling import is_differentiated
from . import dispatch
from .autograd import compute_differentiable_log_probs
from .dispatch import NO_IGNORE_INDEX, Backend
from .rng import create_random_source
from .settings import Order, Setting, Settings, validate_settings

Seed = int | Tensor | Sequence[int | None] | None
Offset = int | Tensor | Sequence[int]
LogProbMode = Literal["processed", "raw"]

_LOG_PROB_MODES = get_args(LogProbMode)


class SampleOutput(NamedTuple):
    """The result of `sample_with_log_probs` for `(..., V)` logits.

    Attributes:
        tokens: `(...)` int64, the drawn tokens.
        log_probs: `(...)`, their log-probabilities.
        top_tokens: `(..., top_n)` int64, in descending order of logit, with ties by lower index.
        top_log_probs: `(..., top_n)`, their log-probabilities: -inf if masked or filtered.
    """

    tokens: Tensor
    log_probs: Tensor
    top_tokens: Tensor
    top_log_probs: Tensor


def sample(
    logits: Tensor,
    *,
    temperature: Setting | None = 1.0,
    top_k: int | Tensor | None = None,
    top_p: Setting | None = 1.0,
    min_p: Setting | None = 0.0,
    order: Order = "temperature_first",
    generator: torch.Generator | None = None,
    seed: Seed = None,
    offset: Offset = 0,
    backend: Backend = "auto",
) -> Tensor:
    """Draw one token per row: temperature, top-k, top-p, min-p, draw.

    Each filter applies to the renormalized output of the previous one, and keeps all ties at its
    cutoff. Each setting is a number, or a tensor with one value per row. None disables it.

    Args:
        logits: `(..., V)`. -inf, the dtype's minimum and -1e9 mask a token.
        temperature: Divides the logits. 0 selects the first maximum.
        top_k: Keeps a token if fewer than k are more likely. 0 and -1 disable it; 1 is greedy.
        top_p: Keeps a token if the more likely tokens have a mass below `top_p - 1e-6`.
        min_p: Keeps a token that is at least `min_p` times as likely as the most likely token.
        order: "temperature_last" applies the temperature after the filters, as llama.cpp does.
        generator: The source of randomness, by default torch's global generator.
        seed: Replaces the generator. With one integer per row, a row's token does not depend on
            the other rows. None in a list uses the global generator. An int seeds the batch.
        offset: The decoding step, as an int or one per row. Each (seed, offset) pair is an
            independent random stream.
        backend: "reference", "cpu", "cuda" or "triton". "auto" selects the fastest available.

    Returns:
        int64 `(...)`.

    Raises:
        ValueError: For a setting out of range, or a row with NaN, +inf or no unmasked token. Where
            raising would need a host sync (on CUDA, in compiled code), such a row yields -1.

    Example:
        >>> sample(torch.tensor([3.0, 2.0, 1.0]), temperature=0.5, top_p=0.8)
        tensor(0)
    """
    batched_logits = _validate_logits(logits)
    settings = validate_settings(logits, (temperature, top_k, top_p, min_p), order)
    source = create_random_source(logits, generator, seed, offset)
    tokens = dispatch.sample_tokens(batched_logits, settings, source, backend)
    _validate_drawn_tokens(logits, tokens)
    return tokens if logits.ndim == 2 else tokens.view(logits.shape[:-1])


def sample_with_log_probs(
    logits: Tensor,
    *,
    top_n: int = 0,
    log_prob_mode: LogProbMode = "processed",
    temperature: Setting | None = 1.0,
    top_k: int | Tensor | None = None,
    top_p: Setting | None = 1.0,
    min_p: Setting | None = 0.0,
    order: Order = "temperature_first",
    generator: torch.Generator | None = None,
    seed: Seed = None,
    offset: Offset = 0,
    backend: Backend = "auto",
) -> SampleOutput:
    """Draw the tokens of `sample`, with their log-probabilities and the `top_n` most likely tokens.

    The result has no gradient. Where `sample` yields -1, all tokens are -1 and all values NaN.

    Args:
        top_n: The number of most likely tokens to return, from 0 to V.
        log_prob_mode: "processed" reports the sampled distribution. "raw" reports
            `log_softmax(logits)`, as OpenAI-style APIs do, also for greedy rows.

    The other arguments are those of `sample`.

    Example:
        >>> logits = torch.tensor([0.1, 0.6, 0.3]).log()
        >>> output = sample_with_log_probs(logits, top_n=2, log_prob_mode="raw", temperature=0)
        >>> output.tokens, output.top_tokens, output.top_log_probs.exp()
        (tensor(1), tensor([1, 2]), tensor([0.6000, 0.3000]))
    """
    batched_logits = _validate_logits(logits)
    if not isinstance(top_n, (int, np.integer)) or not 0 <= top_n <= logits.shape[-1]:
        raise ValueError(
            f"top_n must be one integer from 0 to {logits.shape[-1]}, got {top_n!r}. If requests "
            "differ, pass the largest and slice the result"
        )
    if log_prob_mode not in _LOG_PROB_MODES:
        raise ValueError(f"log_prob_mode must be one of {_LOG_PROB_MODES}, got {log_prob_mode!r}")
    settings = validate_settings(logits, (temperature, top_k, top_p, min_p), order)
    source = create_random_source(logits, generator, seed, offset)
    outputs = dispatch.sample_with_log_probs(
        batched_logits, settings, source, backend, int(top_n), log_prob_mode == "raw"
    )
    _validate_drawn_tokens(logits, outputs[0])
    if logits.ndim != 2:
        outputs = tuple(output.view(logits.shape[:-1] + output.shape[1:]) for output in outputs)
    return SampleOutput(*outputs)


def sampling_probs(
    logits: Tensor,
    *,
    temperature: Setting | None = 1.0,
    top_k: int | Tensor | None = None,
    top_p: Setting | None = 1.0,
    min_p: Setting | None = 0.0,
    order: Order = "temperature_first",
) -> Tensor:
    """Return the distribution that `sample` draws from, shaped like the logits.

    The result is float32 or float64, and differentiable in the logits and the temperature. An
    entry of 0 passes no gradient. Where `sample` yields -1, the row is NaN.

    Example:
        >>> sampling_probs(torch.tensor([0.4, 0.3, 0.2, 0.1]).log(), top_p=0.7)
        tensor([0.5714, 0.4286, 0.0000, 0.0000])
    """
    _validate_logits(logits)
    settings = validate_settings(logits, (temperature, top_k, top_p, min_p), order)
    weights = exp2_(compute_filtered_exponents(logits, settings))
    probs = weights / weights.sum(-1, keepdim=True)
    # A loss such as the entropy has an infinite slope at 0, which would make the entire row NaN.
    return probs.masked_fill(probs == 0, 0) if probs.requires_grad else probs


@overload
def token_log_probs(
    logits: Tensor, tokens: Tensor, *, return_entropy: Literal[False] = False, **options: object
) -> Tensor: ...


@overload
def token_log_probs(
    logits: Tensor, tokens: Tensor, *, return_entropy: Literal[True], **options: object
) -> tuple[Tensor, Tensor]: ...


def token_log_probs(  # type: ignore[misc]
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: Setting | None = 1.0,
    top_k: int | Tensor | None = None,
    top_p: Setting | None = 1.0,
    min_p: Setting | None = 0.0,
    order: Order = "temperature_first",
    ignore_index: int | None = -100,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the log-probabilities of `tokens` under the distribution that `sample` draws from.

    The result is differentiable in the logits and the temperature, with the set of kept tokens
    constant. A masked or filtered token gives -inf and passes no gradient. Except for the
    gradient, no tensor of the size of the logits is allocated or saved.

    Args:
        logits: `(..., V)`, any view. Row t is for token t: the tokens are not shifted.
        tokens: Integers, `(...)` for one per row or `(..., K)` for several.
        ignore_index: This token gives 0 and no gradient. A row whose tokens are all ignored may
            contain NaN, and has entropy 0.
        return_entropy: Also return the `(...)` differentiable entropy of each row, in nats.

    The other arguments are those of `sample`.

    Returns:
        A float32 or float64 tensor shaped like `tokens`, or `(log_probs, entropy)`.

    Raises:
        ValueError: As `sample` does, and for a token outside `[0, V)`. Where raising would need a
            host sync (on CUDA, in compiled code), the row yields NaN.

    Example:
        >>> logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
        >>> token_log_probs(logits, torch.tensor([0, 1, 2]), top_p=0.7).exp()
        tensor([0.5714, 0.4286, 0.0000])
    """
    batched_logits = _validate_logits(logits)
    settings = validate_settings(logits, (temperature, top_k, top_p, min_p), order)
    ignore_index = NO_IGNORE_INDEX if ignore_index is None else operator.index(ignore_index)
    row_tokens = _flatten_tokens(tokens, logits)
    if not (return_entropy or ignore_index >= 0 or is_differentiated(logits, settings.temperature)):
        small_log_probs = dispatch.compute_small_log_probs(batched_logits, row_tokens, settings)
        if small_log_probs is not None:
            return small_log_probs.view_as(tokens)
    log_probs, entropy = compute_differentiable_log_probs(
        batched_logits, row_tokens, settings, ignore_index, return_entropy
    )
    if can_read_without_sync(log_probs) and math.isnan(log_probs.detach().sum()):
        is_out_of_range = (row_tokens < 0) | (row_tokens >= logits.shape[-1])
        if len(invalid_tokens := row_tokens[is_out_of_range & (row_tokens != ignore_index)]):
            raise ValueError(
                f"tokens must be in [0, {logits.shape[-1] - 1}] or equal ignore_index, "
                f"got {int(invalid_tokens[0])}"
            )
        _raise_invalid_row_error(logits, log_probs.isnan().any(1))
    log_probs = log_probs.view(tokens.shape)
    return (log_probs, entropy.view(logits.shape[:-1])) if return_entropy else log_probs


def compute_filtered_exponents(logits: Tensor, settings: Settings) -> Tensor:
    """Return the base-2 log-weights of `(..., V)` logits, with -inf for the filtered tokens."""
    temperature = settings.temperature
    is_differentiable = is_differentiated(logits, temperature)
    rows = logits.reshape(-1, logits.shape[-1])
    exponents = dispatch.compute_exponents(rows, settings, is_differentiable)
    if can_read_without_sync(exponents) and exponents[:, 0].isnan().any():
        _raise_invalid_row_error(logits, exponents[:, 0].isnan())
    if is_differentiable and isinstance(temperature, Tensor):
        # The exponents are proportional to 1 / T. This factor is 1, and has that derivative.
        temperature = temperature.where(temperature > 0, 1)
        factor, is_kept = (temperature.detach() / temperature).to(exponents), exponents.isfinite()
        exponents = (exponents.where(is_kept, 0) * factor).where(is_kept, exponents)
    return exponents.view(logits.shape)


def _flatten_tokens(tokens: Tensor, logits: Tensor) -> Tensor:
    """Return the tokens as contiguous `(rows, K)` int64 on the device of the logits."""
    if not isinstance(tokens, Tensor):
        raise TypeError(f"tokens must be a tensor, got {type(tokens).__name__}")
    row_shape, dtype = logits.shape[:-1], tokens.dtype
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    if not is_integer or not (tokens.shape == row_shape or tokens.shape[:-1] == row_shape):
        raise ValueError(
            f"tokens must be integers of shape {tuple(row_shape)}, one per row of the logits, or "
            f"have one more axis for several; got {dtype} of shape {tuple(tokens.shape)}"
        )
    tokens_per_row = 1 if tokens.ndim == len(row_shape) else tokens.shape[-1]
    row_tokens = tokens.reshape(logits.numel() // logits.shape[-1], tokens_per_row)
    if dtype != torch.long or tokens.device != logits.device:
        row_tokens = copy_to_device(row_tokens.long(), logits.device)
    return row_tokens.contiguous()


def _validate_logits(logits: Tensor) -> Tensor:
    """Return the logits with at least two axes."""
    if type(logits) is not Tensor:
        if not isinstance(logits, Tensor):
            raise TypeError(f"logits must be a tensor, got {type(logits).__name__}")
        if hasattr(logits, "full_tensor"):  # A kernel cannot read a DTensor's memory.
            raise ValueError("logits is a DTensor: pass logits.full_tensor()")
    shape = logits.shape
    if not logits.is_floating_point() or not shape or shape[-1] == 0:
        raise ValueError(
            "logits must be floating-point, of shape (..., V) with V at least 1; "
            f"got {logits.dtype} of shape {tuple(shape)}"
        )
    return logits if len(shape) > 1 else logits[None]


def _validate_drawn_tokens(logits: Tensor, tokens: Tensor) -> None:
    """Raise if a backend returned -1, provided that reading `tokens` needs no host sync."""
    if can_read_without_sync(tokens) and (
        -1 in tokens.tolist() if tokens.shape[0] < 100 else tokens.numpy().min() < 0
    ):
        _raise_invalid_row_error(logits, tokens < 0)


def _raise_invalid_row_error(logits: Tensor, invalid_mask: Tensor) -> NoReturn:
    row_index = tuple(invalid_mask.view(logits.shape[:-1]).nonzero()[0].tolist())
    row = logits[row_index]
    cause = "NaN" if row.isnan().any() else "+inf" if row.isposinf().any() else "only masked tokens"
    raise ValueError(
        "logits must contain no NaN or +inf, and an unmasked token in each row; "
        f"got {cause} in row {row_index if len(row_index) > 1 else sum(row_index)}"
    )
