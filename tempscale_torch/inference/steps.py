"""Converting one batch into `Rows`, with the caller's `step` or the default one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..data.conversion import convert_to_tensor
from ..data.rows import Rows, Task, build_rows
from ..errors import Parameter
from . import packing, padding
from .batch_parser import (
    COLLATE_ADVICE,
    ModelCall,
    ModelSignature,
    parse_batch,
    raise_batch_error,
    suggest_step,
)
from .outputs import LogitsKey, describe_structure, find_logits
from .pretrained import SpecialTokens, is_encoder

# Maps (model, batch) to (logits, target) or (logits, target, sample_weight).
Step = Callable[[Any, Any], tuple[Any, ...]]
# This many wrongly shifted labels, with no counterexample, raise before the last batch.
_MAX_SHIFTED_LABEL_COUNT = 256


@dataclass(frozen=True)
class OutputSpec:
    """The options that define how to interpret a model's output and its target."""

    task: Task
    class_dim: int
    logits_key: LogitsKey
    ignore_index: int | None


class LabelShiftValidator:
    """Detects labels that are the input tokens with the wrong shift for the task."""

    def __init__(self, is_causal: bool, ignore_index: int | None) -> None:
        self._is_causal, self._ignore_index = is_causal, ignore_index
        self._match_count, self._is_valid = 0, False

    def add_batch(self, token_ids: Tensor, target: Tensor, mask: Tensor | None = None) -> None:
        """Inspect one batch. `mask` is False at padded positions."""
        if self._is_valid or token_ids.shape != target.shape:
            return
        token_ids = token_ids.to(target.device)
        mask = torch.ones_like(target, dtype=torch.bool) if mask is None else mask.to(target.device)
        is_labeled = mask & (target.long() != self._ignore_index)
        if self._is_causal:
            self._is_valid = bool(is_labeled.any() & ((token_ids == target) | ~is_labeled).all())
            token_ids, target = token_ids[..., 1:], target[..., :-1]
            is_labeled = is_labeled[..., :-1] & mask[..., 1:]
        self._is_valid |= bool(((token_ids != target) & is_labeled).any())
        self._match_count += int(is_labeled.sum())
        if self._match_count >= _MAX_SHIFTED_LABEL_COUNT:
            self.validate_shift()

    def validate_shift(self) -> None:
        """Raise if all labels so far have the wrong shift."""
        if self._match_count and not self._is_valid:
            raise ValueError(
                "the labels are already the next tokens, and task='causal_lm' would shift them "
                "again: use task='multiclass', or omit the labels"
                if self._is_causal
                else "the labels repeat input_ids, as for a language model whose position t "
                "predicts token t + 1: use task='causal_lm'"
            )


class BatchRunner:
    """Runs a model on consecutive batches, and returns the `Rows` of each."""

    def __init__(self, model: nn.Module, step: Step | None, spec: OutputSpec) -> None:
        self._model, self._step, self._spec = model, step, spec
        self._is_causal, self._example_count = spec.task == "causal_lm", 0
        self.shift_validator = LabelShiftValidator(self._is_causal, spec.ignore_index)
        self._special_tokens = SpecialTokens(model)
        if step is None:
            self._signature = ModelSignature(model)
            self._needs_position_ids = "position_ids" in self._signature.keyword_names and not (
                padding.derives_position_ids(model) or is_encoder(model)
            )

    def __call__(self, batch: Any) -> Rows:
        rows = (
            self._run_default_step(batch)
            if self._step is None
            else self._run_step(self._step, batch)
        )
        self._example_count += len(rows.logits)
        return rows

    def _build_rows(self, logits: Any, target: Any, weight: Any = None) -> Rows:
        spec, offset = self._spec, self._example_count
        return build_rows(
            logits, target, spec.task, spec.class_dim, spec.ignore_index, weight, offset
        )

    def _run_step(self, step: Step, batch: Any) -> Rows:
        step_output = step(self._model, batch)
        if not isinstance(step_output, tuple | list) or len(step_output) not in (2, 3):
            raise ValueError(
                "step must return (logits, target) or (logits, target, sample_weight), "
                f"got {describe_structure(step_output)}"
            )
        output, target, *weight = step_output
        rows = self._build_rows(find_logits(output, self._spec.logits_key), target, *weight)
        inputs = batch if isinstance(batch, Mapping) else {}
        token_ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if isinstance(token_ids, Tensor) and isinstance(target, Tensor) and rows.logits.ndim > 2:
            self.shift_validator.add_batch(token_ids[..., : target.shape[-1]], target)
        if self._is_causal and isinstance(mask, Tensor):
            rows = padding.exclude_step_padding(rows, mask, token_ids)
        self._special_tokens.validate_padding_excluded(rows, token_ids)
        return rows

    def _run_default_step(self, batch: Any) -> Rows:
        batch = packing.remove_boundary_keys(batch)
        call = parse_batch(batch, self._signature, requires_target=not self._is_causal)
        inputs = batch if isinstance(batch, Mapping) else call.named_inputs
        if packing.find_sequence_starts(inputs) is not None:
            raise_batch_error(
                batch,
                "it packs several sequences in a row, and they would attend to each other. To be "
                "split, it must be a mapping with one value per token in every entry, and without "
                "an attention_mask",
            )
        target = _find_token_ids(call) if call.target is None else call.target
        if target is None:
            raise_batch_error(
                batch, f"it has no labels and no tensor of token ids. {COLLATE_ADVICE}"
            )
        call = call._replace(target=convert_to_tensor(target, "target"))
        # With a decoder, the target belongs to another sequence than the inputs.
        has_decoder = any(str(name).startswith("decoder_") for name in call.named_inputs) or (
            self._signature.is_encoder_decoder and call.target.ndim > 1
        )
        call = self._add_decoder_labels(call) if has_decoder else self._align_positions(call)
        logits = find_logits(self._model(*call.args, **call.kwargs), self._spec.logits_key)
        try:
            rows = self._build_rows(logits, call.target)
        except ValueError as error:
            if any(isinstance(item, Parameter) for item in getattr(error.args[0], "parts", ())):
                raise  # The message already names the option that fixes it.
            raise ValueError(f"{error}. {suggest_step(batch)}") from None

        mask = padding.find_target_mask(rows, call, batch, has_decoder)
        token_ids = None if has_decoder else _find_token_ids(call)
        if token_ids is not None and not rows.sigmoid and rows.logits.ndim > 2:
            if self._is_causal and not self._example_count and _is_mask(call.target, token_ids):
                raise ValueError(
                    f"cannot use the batch {describe_structure(batch)}: its target contains only 0 "
                    "and 1, and may be the attention mask. Pass a mapping with the keys "
                    "'input_ids' and 'attention_mask', or return the target from a step="
                )
            self.shift_validator.add_batch(token_ids, call.target, mask)
        if mask is None:
            self._special_tokens.validate_padding_excluded(rows, token_ids)
            return rows
        mask = (padding.get_next_token_mask(mask) if self._is_causal else mask).to(
            rows.logits.device
        )
        return replace(rows, weight=mask[..., None].expand(rows.shape) if rows.sigmoid else mask)

    def _add_decoder_labels(self, call: ModelCall) -> ModelCall:
        """Pass the target as `labels`, from which an encoder-decoder derives its decoder input."""
        has_input = {"decoder_input_ids", "decoder_inputs_embeds"} & set(call.named_inputs)
        accepts_labels = "labels" in self._signature.keyword_names
        if has_input or not (accepts_labels or self._signature.accepts_any_keyword):
            return call
        return call._replace(kwargs=call.kwargs | {"labels": call.target})

    def _align_positions(self, call: ModelCall) -> ModelCall:
        """Give each token of a padded batch the position that it has without padding."""
        mask = call.named_inputs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2 or "position_ids" in call.named_inputs:
            return call
        is_per_token = call.target.shape[:2] == mask.shape and (
            call.target.ndim > 2 or self._spec.task != "multilabel"
        )
        if not (is_per_token or self._needs_position_ids) or padding.is_right_padded(mask != 0):
            return call
        if is_per_token:
            return padding.move_padding_right(call, mask != 0)
        position_ids = padding.compute_position_ids(mask != 0)
        return call._replace(kwargs=call.kwargs | {"position_ids": position_ids})


def _find_token_ids(call: ModelCall) -> Tensor | None:
    """Return `input_ids`, or else the first input if it is an integer tensor."""
    value = call.named_inputs.get(
        "input_ids", next(iter([*call.args, *call.kwargs.values()]), None)
    )
    return value if isinstance(value, Tensor) and not value.is_floating_point() else None


def _is_mask(target: Tensor, token_ids: Tensor) -> bool:
    return bool(((target == 0) | (target == 1)).all() & (token_ids > 1).any())
