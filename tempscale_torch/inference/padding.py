"""Finding the padded positions of a batch, and making its logits independent of them.

Right padding does not affect the logits. Left padding shifts every token to a later position, and
models number their positions in many ways, often behind wrappers that forward no `position_ids`.

1. If the target has one entry per token, the padding is moved to the right in both the inputs and
   the target. That is correct for any model.
2. Otherwise the model may read the last position, so the tokens cannot move. It receives
   `position_ids` that skip the padding, as in generation, unless it derives them itself.

Only an `attention_mask` with one entry per position identifies padding. Any other input that may
describe padding is ambiguous, and raises unless the target marks the padding with `ignore_index`.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..data.rows import Rows
from .batch_parser import ModelCall, is_padding_mask, raise_batch_error
from .outputs import iterate_named_tensors

# Sequence lengths, except those of an encoder's input.
_LENGTHS_KEY = re.compile(r"(?!src|source|enc)(.*_)?len(gth)?s?")


def is_right_padded(mask: Tensor) -> bool:
    return not (mask[:, 1:] > mask[:, :-1]).any()


def move_padding_right(call: ModelCall, mask: Tensor) -> ModelCall:
    """Apply step 1 for a boolean `(B, L)` `mask`."""
    order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
    example_indices = torch.arange(len(mask), device=mask.device)[:, None]

    def reorder_tokens(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: reorder_tokens(item) for key, item in value.items()}
        if isinstance(value, Tensor) and value.shape[:2] == mask.shape:
            return value[example_indices.to(value.device), order.to(value.device)]
        return value

    return ModelCall(tuple(map(reorder_tokens, call.args)), *map(reorder_tokens, call[1:]))


def compute_position_ids(mask: Tensor) -> Tensor:
    """Return the `position_ids` of step 2 for a boolean `(B, L)` `mask`."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def derives_position_ids(model: nn.Module) -> bool:
    """Return whether `model` computes positions from its tokens, as RoBERTa and Qwen2-VL do."""
    return any(
        getattr(getattr(module, "position_embeddings", None), "padding_idx", None) is not None
        or hasattr(type(module), "get_rope_index")
        for module in model.modules()
    )


def find_target_mask(rows: Rows, call: ModelCall, batch: Any, has_decoder: bool) -> Tensor | None:
    """Return which positions of the target are not padding, or None if no mask covers them."""
    is_causal = rows.task == "causal_lm"
    target_shape = call.target.shape if is_causal else rows.logits.shape[:-1]
    mask_name = "decoder_attention_mask" if has_decoder else "attention_mask"
    mask = call.named_inputs.get(mask_name)
    squeezed_shape = tuple(size for size in target_shape if size != 1)
    if (
        isinstance(mask, Tensor)
        and len(target_shape) > 1
        and mask.squeeze().shape == squeezed_shape
    ):
        if mask.is_floating_point() and (mask < 0).any():
            raise_batch_error(batch, f"its {mask_name} has negative entries; expected 0 and 1")
        return (mask != 0).reshape(target_shape)
    if mask is not None and is_causal:
        raise_batch_error(batch, f"its {mask_name} does not have the shape of the labels")
    # A positional input occurs twice, and the later occurrence has its name.
    all_inputs = _convert_list_masks([*call.args, call.kwargs | call.named_inputs])
    names = {tensor: name for name, tensor in iterate_named_tensors(all_inputs, "an input")}
    for tensor, name in names.items():
        is_encoder_input = has_decoder and not name.startswith("decoder_")
        if not is_encoder_input and _may_mark_counted_padding(name, tensor, target_shape, rows):
            raise_batch_error(batch, f"{name!r} may mark padding that the target does not exclude")
    return None


def exclude_step_padding(rows: Rows, mask: Tensor, token_ids: Any) -> Rows:
    """Exclude from the `rows` of a causal step the padding, and the token that follows it.

    `rows` is returned unchanged if the step reordered the positions of the batch: its counted
    targets are then neither within `mask`, nor equal to `token_ids`.
    """
    if not mask[..., 1:].shape == rows.shape == rows.target.shape:
        return rows
    mask = mask.to(rows.target.device) != 0
    weight = torch.ones_like(mask[..., 1:]) if rows.weight is None else rows.weight
    is_ignored = (weight == 0) | (rows.target == rows.ignore_index)
    is_aligned = (is_ignored | mask[..., 1:]).all() or (
        getattr(token_ids, "shape", None) == mask.shape
        and (is_ignored | (rows.target == token_ids[..., 1:].to(mask.device))).all()
    )
    return replace(rows, weight=weight * get_next_token_mask(mask)) if is_aligned else rows


def get_next_token_mask(mask: Tensor) -> Tensor:
    """Return the next-token predictions in which neither the input nor the target is padding."""
    return mask[..., 1:] & mask[..., :-1]


def _convert_list_masks(value: Any, name: str = "") -> Any:
    """Return the nested `value` with each mask that is a rectangular list as a tensor."""
    if isinstance(value, Mapping):
        return {key: _convert_list_masks(item, str(key)) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    is_matrix = all(isinstance(row, list) for row in value) and len(set(map(len, value))) == 1
    if "mask" in name and is_matrix:
        return torch.tensor(value)
    return [_convert_list_masks(item, name) for item in value]


def _may_mark_counted_padding(name: str, value: Tensor, shape: torch.Size, rows: Rows) -> bool:
    """Return whether the input `value` may mark padding whose target is not `ignore_index`."""
    if "mask" in name and value.shape == shape and len(shape) > 1:
        if rows.task == "causal_lm" or rows.ignore_index is None:
            return True
        # Either value of the mask may mean padding, so the counted positions must share one.
        is_counted = (rows.target != rows.ignore_index).reshape(*shape, -1).any(-1)
        return len(torch.unique(value.to(is_counted.device)[is_counted] != 0)) > 1
    # An input that is equal in all examples pads none of them.
    if not _may_describe_padding(name, value, shape) or (value == value[:1]).all():
        return False
    return rows.ignore_index is None or not (rows.target == rows.ignore_index).any()


def _may_describe_padding(name: str, value: Tensor, shape: torch.Size) -> bool:
    """Return whether the input `value` could be a mask of this `shape` in another layout."""
    if _LENGTHS_KEY.fullmatch(name):
        return len(shape) == 2 and value.shape == shape[:1] and bool((value <= shape[1]).all())
    if "mask" not in name:
        has_layout = value.shape == shape and not (
            value.is_floating_point() or name.endswith("ids")
        )
        return (
            has_layout and is_padding_mask(value, value) and bool(value[..., [0, -1]].any(-1).all())
        )
    if len(shape) == 2 and value.ndim > 2 and value.shape[-2:] == shape[1:] * 2:
        # In a query-by-key mask, only padding keeps a position from attending to itself.
        return len(value.diagonal(0, -2, -1).unique()) == 2
    # The mask is transposed, or the target is flattened.
    return (
        value.shape[1:].numel() > 1 and value.numel() == shape.numel() and len(value.unique()) == 2
    )
