"""The CPU backend for short rows. NumPy has a low call overhead and a vectorized sort."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..rng import UNIFORM_SCALE
from ..settings import TOP_K_DISABLED, TOP_P_DISABLED

Array = NDArray[Any]


class NumpySamplingParams(NamedTuple):
    """`SamplingParams` as floats or arrays, with the logit at or below which a token is masked."""

    draw_scale: Any
    filter_scale: Any
    top_k: Any
    mass_limit: Any
    min_p_gap_limit: Any
    mask_threshold: float

    def select_rows(self, index: Array | slice) -> Self:
        return type(self)._make(
            field if isinstance(field, float) else field[index] for field in self
        )


def is_any(condition: Any) -> bool:
    return condition if isinstance(condition, bool) else bool(condition.any())


def sample_index(weights: Array, random_bits: Array) -> Array:
    """Draw one index per row in proportion to `weights`, or -1 if the row contains NaN.

    A weight of 0 adds nothing to the cumulative sum, so its index is never drawn.
    """
    cumulative = np.add.accumulate(weights, 1, np.float64)
    total = cumulative[:, -1]
    return (random_bits * UNIFORM_SCALE * total < cumulative.T).argmax(0) - np.isnan(total)


def find_kth_largest(values: Array, k: Any) -> Array:
    """Return the `(rows, 1)` k-th largest values, or the minimum where `k` exceeds the row."""
    width = values.shape[1]
    if isinstance(k, float):
        index = max(width - int(k), 0)
        return np.partition(values, index)[:, index, None]
    return np.take_along_axis(np.sort(values), np.maximum(width - k, 0).astype(np.intp), 1)


def _upcast_and_mask(logits: Array, params: NumpySamplingParams) -> Array:
    logits = logits.astype(np.float64, order="C")
    logits[logits <= params.mask_threshold] = -np.inf
    return logits


def _find_max_and_cutoff(logits: Array, params: NumpySamplingParams) -> tuple[Array, Any]:
    has_top_k = is_any(params.top_k != TOP_K_DISABLED)
    if not is_any(params.mass_limit != TOP_P_DISABLED):
        cutoff_logit = find_kth_largest(logits, params.top_k) if has_top_k else -np.inf
        return logits.max(1, keepdims=True), cutoff_logit
    sorted_logits = logits.copy()
    sorted_logits.sort()
    sorted_logits = sorted_logits[:, ::-1]  # NaN comes first.
    max_logit, row_indices = sorted_logits[:, :1], np.arange(len(logits))
    weights = np.exp2((sorted_logits - max_logit) * params.filter_scale)
    if has_top_k:
        kth_index = np.minimum(params.top_k, logits.shape[1]).astype(np.intp) - 1
        cutoff_logit = sorted_logits[row_indices[:, None], kth_index]
        weights *= sorted_logits >= cutoff_logit
        np.maximum(sorted_logits, cutoff_logit, out=sorted_logits)
    cumulative = np.add.accumulate(weights, 1)
    reaches_limit = cumulative >= params.mass_limit * cumulative[:, -1:]
    reaches_limit[:, -1] = True
    return max_logit, sorted_logits[row_indices, reaches_limit.argmax(1), None]


def find_cutoff(logits: Array, params: NumpySamplingParams) -> Array:
    """Return the `(rows, 1)` smallest logits that top-k and top-p keep."""
    return _find_max_and_cutoff(_upcast_and_mask(logits, params), params)[1]


def sample_tokens(logits: Array, params: NumpySamplingParams, random_bits: Array) -> Array:
    """Return `(rows,)` tokens. An invalid row has a NaN weight, so its token is -1."""
    logits = _upcast_and_mask(logits, params)
    max_logit, cutoff_logit = _find_max_and_cutoff(logits, params)
    if is_any(params.min_p_gap_limit != np.inf):
        cutoff_logit = np.maximum(cutoff_logit, max_logit - params.min_p_gap_limit)
    weights = np.exp2((logits - max_logit) * params.draw_scale) * (logits >= cutoff_logit)
    return sample_index(weights, random_bits[:, 0])
