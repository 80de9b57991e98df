"""Correcting the defaults of Hugging Face models that make the logits depend on the batching.

A forward pre-hook sees the actual call, so it also covers a caller's `step` and wrapper modules.

| default | consequence | correction |
|---|---|---|
| `use_cache=True` | packed sequences attend to each other | `use_cache=False`, or an error |
| a packed row with `attention_mask` | the same | an error |
| `attention_mask=None` | tokens attend to padding | an error |
| `position_ids=None` | left padding shifts the positions | `position_ids` that skip it |
| pooling at position 0 | an encoder reads left padding | an error |
| pooling before `pad_token_id` | a decoder reads another padding token | that token is replaced |
| collated positions start at 0 | RoBERTa's start after `pad_token_id` | `position_ids=None` |
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..data.rows import Rows
from ..distributed import is_sharded
from .batch_parser import COLLATE_ADVICE, ModelSignature
from .packing import find_sequence_starts, validate_sequence_isolation
from .padding import compute_position_ids, derives_position_ids, is_right_padded


class SpecialTokens:
    """The token ids that a model's configuration, or else its first embedding, declares."""

    def __init__(self, model: nn.Module) -> None:
        config = next(
            (module.config.get_text_config() for module in _iterate_pretrained_models(model)), None
        )
        embeddings = (
            module
            for module in model.modules()
            if config is None and isinstance(module, nn.Embedding)
        )
        embedding = next(embeddings, None)
        self._vocab_size = getattr(config, "vocab_size", getattr(embedding, "num_embeddings", None))
        self.pad_token_id = getattr(config, "pad_token_id", getattr(embedding, "padding_idx", None))
        self._delimiter_ids: set[int | None] = set()
        for name in ("bos_token_id", "eos_token_id", "sep_token_id"):
            ids = getattr(config, name, None)
            self._delimiter_ids.update(ids if isinstance(ids, list | tuple) else [ids])
        self._has_ids = bool({self.pad_token_id, *self._delimiter_ids} - {None})

    def find_trailing_padding(self, token_ids: Tensor) -> int | None:
        """Return the id of the padding token that ends a row of `(B, L)` `token_ids`, if any does.

        Tokenizers often pad with a delimiter, such as EOS, which counts as padding if it repeats.
        """
        if token_ids.shape[1] < 2 or not self._has_ids:
            return None
        for previous_id, last_id in token_ids[:, -2:].tolist():
            padding_id = previous_id if last_id in self._delimiter_ids else self.pad_token_id
            if last_id == padding_id:
                return int(last_id)
        return None

    def validate_padding_excluded(self, rows: Rows, input_ids: Any) -> None:
        """Raise if unweighted `rows` count the padding at the end of a sequence."""
        has_token_rows = not rows.sigmoid and rows.target.ndim == len(rows.shape) == 2
        if not (self._has_ids and has_token_rows and rows.weight is None):
            return
        predicts_tokens = rows.task == "causal_lm" or rows.logits.shape[-1] == self._vocab_size
        token_ids = rows.target if predicts_tokens else input_ids
        if not isinstance(token_ids, Tensor) or token_ids.shape != rows.shape:
            return
        last_ids = token_ids[:, -2:].to(rows.target.device)
        if rows.ignore_index is not None:
            last_ids = last_ids.where(rows.target[:, -2:] != rows.ignore_index, torch.nan)
        if (token_id := self.find_trailing_padding(last_ids)) is not None:
            raise ValueError(
                f"a sequence ends in the padding token {token_id}, whose target would be counted. "
                "Set those targets to ignore_index, or pass an attention_mask (for a decoder's "
                "labels, decoder_attention_mask; from a step, return it as the weight). If these "
                "are real tokens, pass a mask of ones"
            )


class _CallCorrector:
    """The forward pre-hook of one Hugging Face model."""

    def __init__(self, model: nn.Module) -> None:
        self._signature, self._special_tokens = ModelSignature(model), SpecialTokens(model)
        self._is_encoder, self._derives_positions = is_encoder(model), derives_position_ids(model)
        # An extra forward pass on one rank would deadlock a sharded model.
        self._needs_isolation_check = not is_sharded(model)

    def __call__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = self._signature.positional_names[: len(args)]
        inputs = dict(zip(names, args, strict=False)) | kwargs
        changes = self._compute_changes(
            model, {name: value for name, value in inputs.items() if value is not None}
        )
        args = (*map(changes.pop, names, args), *args[len(names) :])
        return args, kwargs | changes

    def _compute_changes(self, model: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments to replace in a call with these `inputs`."""
        token_ids, position_ids = inputs.get("input_ids"), inputs.get("position_ids")
        if isinstance(token_ids, list) or (isinstance(token_ids, Tensor) and token_ids.ndim == 1):
            raise ValueError(f"input_ids must be a tensor of shape (B, L). {COLLATE_ADVICE}")
        if {"past_key_values", "cache"} & set(inputs):  # The call continues an earlier one.
            return {}
        if "attention_mask" in inputs:
            return self._correct_padded_call(model, inputs)
        if "position_ids" in inputs and find_sequence_starts(inputs) is not None:
            changes = {"use_cache": False} if "use_cache" in self._signature.keyword_names else {}
            if self._needs_isolation_check:
                validate_sequence_isolation(model, inputs, changes)
                self._needs_isolation_check = False
            return changes
        if not isinstance(token_ids, Tensor) or token_ids.ndim != 2:
            return {}
        edges = [token_ids[:, :2].flip(1)]
        if self._is_encoder or self._signature.is_encoder_decoder:
            edges.append(token_ids)  # Only bidirectional attention reaches right padding.
        for edge in edges:
            if (token_id := self._special_tokens.find_trailing_padding(edge)) is not None:
                raise ValueError(
                    f"input_ids is padded with the token {token_id}, which the model attends to "
                    "without an attention_mask. Pass the tokenizer's attention_mask, or a mask of "
                    "ones if these are real tokens"
                )
        if self._derives_positions and position_ids is not None and position_ids.ndim == 2:
            return {} if position_ids[:, 0].any() else {"position_ids": None}
        return {}

    def _correct_padded_call(self, model: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
        mask, token_ids = inputs["attention_mask"], inputs.get("input_ids")
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return {}
        if not self._is_encoder and find_sequence_starts(inputs) is not None:
            raise ValueError(
                "the batch packs several sequences in a row, and with an attention_mask they "
                "attend to each other. Remove attention_mask"
            )
        mask, changes = mask != 0, {}
        if "position_ids" not in inputs and not is_right_padded(mask):
            if self._is_encoder and (mask.any(1) & ~mask[:, 0]).any():
                raise ValueError(
                    "attention_mask has left padding, but an encoder pools and numbers its tokens "
                    "from position 0. Set tokenizer.padding_side = 'right'"
                )
            accepts_positions = "position_ids" in self._signature.keyword_names
            if accepts_positions and not (
                self._derives_positions or self._signature.is_encoder_decoder
            ):
                changes["position_ids"] = compute_position_ids(mask)
        pad_token_id = self._special_tokens.pad_token_id
        # `score` is the classification head of a decoder, which pools the last token.
        if not hasattr(model, "score") or pad_token_id is None or pad_token_id < 0:
            return changes
        if isinstance(token_ids, Tensor) and token_ids.shape == mask.shape:
            changes["input_ids"] = token_ids.where(mask, pad_token_id)
        return changes


@contextmanager
def correct_pretrained_defaults(model: nn.Module) -> Iterator[None]:
    """Correct every call of a Hugging Face model in `model` for the duration of the context."""
    with ExitStack() as handles:
        for module in _iterate_pretrained_models(model):
            hook = _CallCorrector(module)
            handles.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            # A compiled graph omits hooks that are added later, and cannot branch on values.
            if any(_is_compiled_around(parent, module) for parent in model.modules()):
                handles.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _is_compiled_around(parent: nn.Module, module: nn.Module) -> bool:
    """Return whether the hooks of `module` would run inside compiled code of `parent`."""
    wraps_module = parent is not module and "_orig_mod" in parent._modules
    return (wraps_module or parent._compiled_call_impl is not None) and module in parent.modules()


def is_encoder(model: nn.Module) -> bool:
    """Return whether `model` contains a bidirectional text encoder, such as BERT."""
    return any(
        type(module.config) in sys.modules["transformers"].MODEL_FOR_MASKED_LM_MAPPING
        and not getattr(module.config, "is_decoder", False)
        for module in _iterate_pretrained_models(model)
    )


def _iterate_pretrained_models(model: nn.Module) -> Iterator[Any]:
    """Yield the outermost Hugging Face models, or the wrappers that forward their attributes."""
    config = getattr(model, "config", None)
    if hasattr(model, "base_model_prefix") and hasattr(config, "get_text_config"):
        yield model
    else:
        for child in model.children():
            yield from _iterate_pretrained_models(child)
