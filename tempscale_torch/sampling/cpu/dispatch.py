"""The CPU backend. A row's algorithm depends on its own length and settings, not on its batch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...chunking import get_chunk_row_count, iterate_row_slices
from ...numerics import get_mask_threshold
from ..settings import SamplingParams
from . import cutoff, rejection, sorting
from .sorting import Array, NumpySamplingParams, find_kth_largest

# Up to these vocabulary sizes, sorting is faster than rejection and than `cutoff.find_cutoff`.
_MAX_SORTED_SAMPLE_SIZE, _MAX_SORTED_CUTOFF_SIZE = 1024, 4096
# Top-k finds its candidates from the maxima of groups of at most this many tokens.
_MAX_GROUP_SIZE = 32
# The number of logits per chunk: it amortizes the call overhead and stays close to the cache size.
_CHUNK_SIZE = 1 << 19


def _convert_params(logits: Tensor, params: SamplingParams) -> NumpySamplingParams:
    *fields, is_greedy = (field.numpy() if isinstance(field, Tensor) else field for field in params)
    converted = NumpySamplingParams._make([*fields, get_mask_threshold(logits.dtype)])
    if not isinstance(is_greedy, np.ndarray) or not is_greedy.any():
        return converted
    return converted._replace(top_k=np.where(is_greedy, 1, converted.top_k))


def _convert_logits(logits: Tensor) -> Array:
    return (logits.float() if logits.itemsize < 4 else logits).numpy()


def _iterate_chunks(row_count: int, vocab_size: int, chunk_size: int) -> Iterator[slice]:
    return iterate_row_slices(row_count, get_chunk_row_count(chunk_size, vocab_size))


@np.errstate(all="ignore")
def find_cutoff(logits: Tensor, params: SamplingParams) -> Tensor:
    """Compute `reference.find_cutoff` without sorting long rows."""
    row_count, vocab_size = logits.shape
    cutoff_logits, numpy_params = np.empty((row_count, 1)), _convert_params(logits, params)
    is_long = vocab_size > _MAX_SORTED_CUTOFF_SIZE
    algorithm, chunk_size = (cutoff, 2 * _CHUNK_SIZE) if is_long else (sorting, _CHUNK_SIZE // 8)
    for row_slice in _iterate_chunks(row_count, vocab_size, chunk_size):
        chunk, chunk_params = logits[row_slice], numpy_params.select_rows(row_slice)
        cutoff_logits[row_slice] = algorithm.find_cutoff(_convert_logits(chunk), chunk_params)
    return torch.from_numpy(cutoff_logits).to(logits.dtype)


@np.errstate(all="ignore")
def sample_tokens(logits: Tensor, params: SamplingParams, random_bits: Tensor) -> Tensor:
    """Return `(rows,)` tokens, with -1 for an invalid row."""
    numpy_params, bits = _convert_params(logits, params), random_bits.numpy()
    row_count, vocab_size = logits.shape
    is_long = vocab_size > _MAX_SORTED_SAMPLE_SIZE
    algorithms = _LONG_ROW_ALGORITHMS if is_long else _SHORT_ROW_ALGORITHMS
    top_k = numpy_params.top_k
    algorithm_index = (top_k > 1) * 1 + (top_k > max(1, is_long * vocab_size // 32))
    if isinstance(algorithm_index, int):
        algorithm, chunk_size = algorithms[algorithm_index]
        if 0 < row_count * vocab_size <= chunk_size:
            return torch.from_numpy(algorithm(_convert_logits(logits), numpy_params, bits))

    tokens = np.empty(row_count, np.int64)
    for i, (algorithm, chunk_size) in enumerate(algorithms):
        row_indices = np.flatnonzero(np.broadcast_to(algorithm_index == i, (row_count, 1)))
        for row_slice in _iterate_chunks(row_indices.size, vocab_size, chunk_size):
            index = row_slice if row_indices.size == row_count else row_indices[row_slice]
            chunk = _convert_logits(logits[index])
            tokens[index] = algorithm(chunk, numpy_params.select_rows(index), bits[index])
    return torch.from_numpy(tokens)


def _find_valid_rows(max_logit: Array, params: NumpySamplingParams) -> Array:
    is_unmasked = max_logit > params.mask_threshold
    return (is_unmasked & (max_logit < np.inf) & (params.draw_scale > 0))[:, 0]


def _sample_greedy(logits: Array, params: NumpySamplingParams, random_bits: Array) -> Array:
    tokens = logits.argmax(1)  # The index of a NaN, if there is one.
    max_logit = logits[np.arange(len(logits)), tokens, None]
    return np.where(_find_valid_rows(max_logit, params), tokens, -1)


def _sample_by_rejection(logits: Array, params: NumpySamplingParams, random_bits: Array) -> Array:
    max_logit = torch.from_numpy(logits).amax(1, keepdim=True).numpy()
    is_valid = _find_valid_rows(max_logit, params)
    if is_valid.all():
        return rejection.sample_tokens(logits, max_logit, params, random_bits)
    tokens = np.full(len(logits), -1)
    if is_valid.any():
        valid_params, valid_bits = params.select_rows(is_valid), random_bits[is_valid]
        tokens[is_valid] = _sample_by_rejection(logits[is_valid], valid_params, valid_bits)
    return tokens


def _sample_from_candidates(
    logits: Array, params: NumpySamplingParams, random_bits: Array
) -> Array:
    """Sort only the tokens at or above the k-th largest group maximum: k tokens and a few more."""
    row_count, vocab_size = logits.shape
    max_k = params.top_k if isinstance(params.top_k, float) else params.top_k.max()
    # A group's tokens are strided, because likely tokens tend to be adjacent.
    group_size = int(min(_MAX_GROUP_SIZE, vocab_size // (8 * max_k)))
    group_count = vocab_size // group_size
    grouped_size = group_size * group_count
    groups = logits[:, :grouped_size].reshape(row_count, group_size, group_count)
    maxima = groups.max(1) if row_count == 1 else torch.from_numpy(groups).amax(1).numpy()
    min_unmasked = np.nextafter(logits.dtype.type(params.mask_threshold), 0)
    bound = np.maximum(find_kth_largest(maxima, params.top_k), min_unmasked)
    # The comparisons below are negated so that they select NaN.
    if row_count == 1:
        (tokens,) = (~(logits[0] < bound[0])).nonzero()
        if not tokens.size:
            return np.full(1, -1)
        slots = sorting.sample_tokens(logits[:, tokens], params, random_bits)
        return slots if slots[0] < 0 else tokens[slots]

    # Reading the selected groups and the ungrouped remainder is faster than another full pass.
    group_rows, group_indices = np.divmod(np.flatnonzero(~(maxima < bound)), group_count)
    if np.bincount(group_rows, minlength=1).max() > 4 * max_k:  # Ties would pad every row's list.
        row_tokens = [
            _sample_from_candidates(logits[row], params.select_rows(row), random_bits[row])
            for row in iterate_row_slices(row_count, 1)
        ]
        return np.concatenate(row_tokens)
    is_candidate = ~(groups[group_rows, :, group_indices] < bound[group_rows])
    selection, member = np.divmod(np.flatnonzero(is_candidate), group_size)
    flat_indices = (group_rows * vocab_size + group_indices)[selection] + member * group_count
    remainder_rows, remainder_tokens = (~(logits[:, grouped_size:] < bound)).nonzero()
    remainder_indices = remainder_rows * vocab_size + grouped_size + remainder_tokens
    token_rows, tokens = np.divmod(np.sort(np.append(flat_indices, remainder_indices)), vocab_size)
    row_starts = np.searchsorted(token_rows, np.arange(row_count))
    slots = np.arange(len(tokens)) - row_starts[token_rows]
    candidates = np.full((row_count, slots.max(initial=0) + 1), -np.inf, logits.dtype)
    candidates[token_rows, slots] = logits[token_rows, tokens]
    drawn_slots = sorting.sample_tokens(candidates, params, random_bits)
    return np.append(tokens, -1)[np.where(drawn_slots < 0, -1, row_starts + drawn_slots)]


# The algorithm and its chunk size for top_k=1, for a small top_k, and for any other.
_LONG_ROW_ALGORITHMS = [
    (_sample_greedy, 4 * _CHUNK_SIZE),
    (_sample_from_candidates, 4 * _CHUNK_SIZE),
    (_sample_by_rejection, _CHUNK_SIZE),
]
_SHORT_ROW_ALGORITHMS = [_LONG_ROW_ALGORITHMS[0], *[(sorting.sample_tokens, _CHUNK_SIZE // 8)] * 2]
