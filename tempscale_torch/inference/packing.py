"""Splitting a packed batch, which concatenates several sequences in one row.

Many models let the sequences of a row attend to each other: transformers isolates them only without
a cache, and only in some architectures. One call per sequence is correct for every model, and makes
each sequence one example in the confidence interval.
"""

import copy
import math
from collections.abc import Iterator, Mapping, MutableMapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .batch_parser import contains_numbers

# The keyword arguments of FlashAttention that describe the sequence boundaries.
_OFFSET_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k")
_MAX_LENGTH_KEYS = ("max_length_q", "max_length_k")
_BOUNDARY_KEYS = _OFFSET_KEYS + _MAX_LENGTH_KEYS


def find_sequence_starts(inputs: Mapping[Any, Any]) -> Tensor | None:
    """Return a `(B, L)` mask of the positions where a new sequence starts within a row.

    Returns None unless `inputs` is packed, without a query-by-key mask that isolates the sequences.
    """
    tokens = inputs.get("input_ids")
    tokens = inputs.get("inputs_embeds") if tokens is None else tokens
    has_custom_attention = getattr(inputs.get("attention_mask"), "ndim", 2) > 2
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or has_custom_attention:
        return None
    position_ids, sequence_indices, mask = (
        value if isinstance(value, Tensor) and value.shape == tokens.shape[:2] else None
        for value in map(inputs.get, ("position_ids", "seq_idx", "attention_mask"))
    )
    starts = torch.zeros(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    if position_ids is not None:
        starts[:, 1:] = position_ids.diff() != 1
        if mask is not None:  # Padding has arbitrary positions.
            starts[:, 1:] &= (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
        # Positions that jump without restarting are a custom numbering of one sequence.
        starts &= position_ids <= position_ids[:, :1]
    elif sequence_indices is not None:
        starts[:, 1:] = sequence_indices.diff() != 0
    elif isinstance(offsets := inputs.get(_OFFSET_KEYS[0]), Tensor):
        starts.view(-1)[offsets[1:-1].long()] = True
    else:  # Inspecting `starts` would synchronize with the host.
        return None
    return starts if starts[:, 1:].any() else None


def split_packed_batch(batch: Any) -> Iterator[Any]:
    """Yield one batch per sequence of a packed `batch`, or `batch` itself if it is not packed.

    A batch with an `attention_mask`, or with a numeric entry that is not per token, is not split.
    """
    is_candidate = isinstance(batch, MutableMapping) and batch.get("attention_mask") is None
    starts = find_sequence_starts(batch) if is_candidate else None
    if starts is None:
        if is_candidate and _has_unmarked_boundaries(batch):
            raise ValueError(
                "the labels have -100 at the first token and within the row, so the batch may pack "
                "several sequences. Pass position_ids, as with DataCollatorWithFlattening("
                "return_position_ids=True), or an attention_mask of ones if it is one sequence"
            )
        yield batch
        return
    keys = [key for key in batch if key not in _BOUNDARY_KEYS and contains_numbers(batch[key])]
    if any(getattr(batch[key], "shape", ())[:2] != starts.shape for key in keys):
        yield batch
        return
    for row, row_starts in enumerate(starts[:, 1:].cpu()):
        offsets = [0, *(row_starts.nonzero()[:, 0] + 1).tolist(), starts.shape[1]]
        for start, stop in pairwise(offsets):
            sequence = copy.copy(batch)
            sequence.update({key: batch[key][row : row + 1, start:stop] for key in keys})
            sequence.update({key: stop - start for key in _MAX_LENGTH_KEYS if key in batch})
            for key in filter(batch.__contains__, _OFFSET_KEYS):
                sequence[key] = batch[key].new_tensor([0, stop - start])
            yield sequence


def _has_unmarked_boundaries(batch: Mapping[Any, Any]) -> bool:
    """Return whether `batch` has the form of a flattened one that only its labels delimit."""
    token_ids, labels = batch.get("input_ids"), batch.get("labels")
    if len(batch) != 2 or not (isinstance(token_ids, Tensor) and isinstance(labels, Tensor)):
        return False
    if not labels.shape == token_ids.shape == (1, labels.numel()):
        return False
    is_ignored = labels[0] == -100
    follows_ignored = is_ignored[:-1] & ~is_ignored[1:]
    are_tokens = (is_ignored | (labels == token_ids)).all()
    return bool(are_tokens & follows_ignored[:1].any() & follows_ignored[1:].any())


def validate_sequence_isolation(
    model: nn.Module, inputs: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    """Raise unless a Hugging Face `model`, called with `options`, isolates packed sequences.

    Two short rows end in the same sequence of one token, whose output must not differ.
    """
    create_row = inputs["position_ids"].new_tensor
    probe = {"position_ids": create_row([[0, 1, 0]]) + inputs["position_ids"].min(), **options}
    if "seq_idx" in inputs:  # The kernels of state-space layers read the boundaries from it.
        probe["seq_idx"] = create_row([[0, 0, 1]]).int()
    forward = getattr(model, "_orig_mod", model).forward  # It bypasses hooks and compilation.
    first, second = (
        forward(input_ids=create_row([token_ids]), **probe)[0].flatten(0, -2)[-1]
        for token_ids in ([3, 4, 5], [6, 7, 5])
    )
    # Routing other tokens to other experts changes the rounding. The logits have an arbitrary mean.
    tolerance = math.sqrt(torch.finfo(first.dtype).eps) * first.float().std()
    if (first - second).float().std() > tolerance:
        raise ValueError(
            "position_ids packs several sequences in a row, but this model lets them attend to "
            "each other. Pass padded batches, or packed mappings with one value per token in "
            "every entry, which are split into sequences"
        )


def remove_boundary_keys(batch: Any) -> Any:
    """Return `batch` without the FlashAttention arguments, which one sequence does not need."""
    if isinstance(batch, Mapping) and len(batch.get(_OFFSET_KEYS[0], ())) == 2:
        return {key: value for key, value in batch.items() if key not in _BOUNDARY_KEYS}
    return batch
