"""The autograd function behind `token_log_probs`. `log_probs.py` derives its gradients."""

from typing import Any

import torch
from torch import Tensor

from ..scaling import has_tangent, needs_gradient
from . import dispatch
from .settings import Setting, Settings

_FIRST_ORDER_ONLY = (
    "token_log_probs has only a first derivative, in reverse mode. For create_graph=True or "
    "forward mode, use log_probs(logits, temperature) and gather the tokens from it"
)


def compute_differentiable_log_probs(
    logits: Tensor, tokens: Tensor, settings: Settings, ignore_index: int, needs_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and the entropies of `log_probs.compute_log_probs`."""
    if has_tangent(logits, settings.temperature):
        raise RuntimeError(_FIRST_ORDER_ONLY)
    if needs_gradient(logits, settings.temperature):
        return _TokenLogProbs.apply(logits, *settings, tokens, ignore_index, needs_entropy)
    return dispatch.compute_log_probs(logits, tokens, settings, ignore_index, needs_entropy)[:2]


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        temperature: Setting,
        top_k: Setting,
        top_p: Setting,
        min_p: Setting,
        temperature_last: bool,
        tokens: Tensor,
        ignore_index: int,
        needs_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        settings = Settings(temperature, top_k, top_p, min_p, temperature_last)
        log_probs, entropy, statistics = dispatch.compute_log_probs(
            logits, tokens, settings, ignore_index, needs_entropy
        )
        ctx.save_for_backward(logits, tokens, statistics)
        ctx.ignore_index, ctx.needs_entropy = ignore_index, needs_entropy
        return log_probs, entropy

    @staticmethod
    def backward(
        ctx: Any, grad_log_probs: Tensor, grad_entropy: Tensor
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(_FIRST_ORDER_ONLY)
        needs_logits_grad, needs_temperature_grad = ctx.needs_input_grad[:2]
        grad_logits, grad_temperature = torch.ops.tempscale.log_probs_backward(
            *ctx.saved_tensors,
            grad_log_probs,
            grad_entropy if ctx.needs_entropy else None,
            ctx.ignore_index,
            needs_logits_grad,
            needs_temperature_grad,
        )
        return (
            grad_logits if needs_logits_grad else None,
            grad_temperature if needs_temperature_grad else None,
            *[None] * 7,
        )
