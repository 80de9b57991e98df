"""The n most likely tokens of each row in PyTorch, on any device, with no sort of a long row.

Order tokens by descending logit and then by index, and groups of consecutive tokens by their first
token in that order. The first n tokens lie in the first n groups, so only those are read again.
"""

import torch
from torch import Tensor

from ..numerics import get_compute_dtype

_GROUP_SIZE = 128


def allocate_sample_outputs(logits: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the uninitialized fields of a `SampleOutput`, with the leading axes flattened."""
    row_count, dtype = logits.numel() // logits.shape[-1], get_compute_dtype(logits.dtype)
    return (
        logits.new_empty(row_count, dtype=torch.long),
        logits.new_empty(row_count, dtype=dtype),
        logits.new_empty(row_count, top_n, dtype=torch.long),
        logits.new_empty(row_count, top_n, dtype=dtype),
    )


def find_top_tokens(logits: Tensor, top_n: int) -> Tensor:
    """Return the first `top_n` indices of a stable descending sort of `(..., V)` logits."""
    vocab_size = logits.shape[-1]
    group_count = vocab_size // _GROUP_SIZE
    if group_count <= top_n:
        return _select_top_indices(logits, top_n)
    grouped_size = group_count * _GROUP_SIZE
    maxima = logits[..., :grouped_size].unflatten(-1, (group_count, _GROUP_SIZE)).amax(-1)
    groups = _select_top_indices(maxima, top_n).sort().values
    members = torch.arange(_GROUP_SIZE, device=logits.device)
    remainder = (members + grouped_size)[: vocab_size - grouped_size].expand(*groups.shape[:-1], -1)
    candidates = torch.cat([(groups[..., None] * _GROUP_SIZE + members).flatten(-2), remainder], -1)
    return candidates.gather(-1, _select_top_indices(logits.gather(-1, candidates), top_n))


def _select_top_indices(values: Tensor, count: int) -> Tensor:
    """Return `topk`'s indices, with ties in index order, which `topk` itself does not guarantee."""
    if values.dtype == torch.float64:
        return values.sort(descending=True, stable=True).indices[..., :count]
    # The bits of a magnitude increase with it, so these unique keys have the required order.
    values = values.float()
    ranks = values.abs().view(torch.int32) * values.sign().int()
    negative_indices = torch.arange(0, -values.shape[-1], -1, device=values.device)
    return torch.add(negative_indices, ranks, alpha=values.shape[-1]).topk(count).indices
