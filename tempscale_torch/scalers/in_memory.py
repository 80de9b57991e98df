"""The base class of the scalers whose fit stores all logits."""

from typing import Any

import torch
from torch import Tensor

from ..data.block import Block
from ..data.block_builder import get_task_logits, replace_block_logits
from ..data.tiling import get_tile_size, iterate_tiles
from ..devices import should_inspect_values
from ..numerics import get_compute_dtype
from .base import Scaler


class InMemoryScaler(Scaler):
    """A scaler whose transform has parameters besides the temperature."""

    def calibrate_block(self, block: Block) -> tuple[Block, float]:
        return replace_block_logits(block, self._transform_tiles(get_task_logits(block))), 1.0

    def _transform_rows(self, logits: Tensor) -> Tensor:
        """Calibrate `(..., C)` logits."""
        raise NotImplementedError

    def _infer_is_sigmoid(self, parameters: dict[str, Tensor]) -> bool | None:
        """Return whether `parameters` were fitted for a sigmoid task, or None if undecidable."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        parameters = {
            name: value
            for name in self._get_transform_parameters()
            if (value := state_dict.get(prefix + name)) is not None and not value.is_meta
        }
        is_sigmoid = self._infer_is_sigmoid(parameters)
        if is_sigmoid not in (None, self._is_sigmoid):
            tasks = "'multilabel' or 'binary'" if is_sigmoid else "'multiclass' or 'causal_lm'"
            raise ValueError(
                f"the state dict was fitted with task={tasks}, but this scaler has "
                f"task={self.task!r}. Construct it with the same task, or use save and load_scaler"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _calibrate_logits(self, logits: Tensor) -> Tensor:
        if self.task == "binary":
            return self._transform_tiles(logits[..., None])[..., 0]
        if self.class_dim == -1:
            return self._transform_tiles(logits)
        return self._transform_tiles(logits.movedim(self.class_dim, -1)).movedim(-1, self.class_dim)

    def _transform_tiles(self, logits: Tensor) -> Tensor:
        """Apply `_transform_rows`, on a CPU by cache-sized tiles, which is three times as fast."""
        if (
            not should_inspect_values(logits)
            or logits.ndim < 2
            or logits.numel() <= 2 * get_tile_size(logits.device)
        ):
            return self._transform_rows(logits)
        tiles = iterate_tiles(logits, None)
        inputs = (logits, *self.parameters(recurse=False))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return torch.cat([self._transform_rows(tile) for _, tile in tiles]).view(logits.shape)
        output = logits.new_empty(logits.shape, dtype=get_compute_dtype(logits.dtype))
        for row_slice, tile in tiles:
            output.view(-1, logits.shape[-1])[row_slice] = self._transform_rows(tile)
        return output
