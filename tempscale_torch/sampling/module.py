"""`TokenSampler`: the sampling functions with their settings stored in a module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..devices import preserve_precision
from ..numerics import LOG2_E
from . import functional
from .dispatch import Backend
from .functional import LogProbMode, Offset, SampleOutput, Seed
from .generate import GenerateArguments
from .settings import (
    SETTING_RANGES,
    Order,
    Setting,
    convert_setting_to_tensor,
    is_scalar,
    validate_order,
    validate_row_values,
    validate_scalar,
    validate_settings,
)


class TokenSampler(nn.Module):
    """`sample` with stored settings. A temperature that is an `nn.Parameter` can be trained.

    Example:
        >>> sampler = TokenSampler(temperature=0.5, top_p=0.8)
        >>> sampler(torch.tensor([3.0, 2.0, 1.0]))
        tensor(0)
        >>> TokenSampler(**sampler.to_dict())
        TokenSampler(temperature=0.5, top_k=None, top_p=0.8, min_p=0.0, order='temperature_first')
    """

    _version = 2  # State dicts of version 1 omit the parameters.

    def __init__(
        self,
        *,
        temperature: Setting | None = 1.0,
        top_k: int | Tensor | None = None,
        top_p: Setting | None = 1.0,
        min_p: Setting | None = 0.0,
        order: Order = "temperature_first",
    ) -> None:
        super().__init__()
        validate_order(order)
        self.order = order
        for name, value in zip(SETTING_RANGES, (temperature, top_k, top_p, min_p), strict=True):
            if is_scalar(value):
                validate_scalar(name, value)
                setattr(self, name, value.item() if isinstance(value, np.generic) else value)
                continue
            tensor = convert_setting_to_tensor(name, value)
            validate_row_values(name, tensor.cpu())
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor, persistent=False)

    def forward(
        self,
        logits: Tensor,
        *,
        generator: torch.Generator | None = None,
        seed: Seed = None,
        offset: Offset = 0,
        backend: Backend = "auto",
    ) -> Tensor:
        """Draw one token per row. The arguments are those of `sample`."""
        settings = self._get_settings()
        return functional.sample(
            logits, **settings, generator=generator, seed=seed, offset=offset, backend=backend
        )

    def sample_with_log_probs(
        self,
        logits: Tensor,
        *,
        top_n: int = 0,
        log_prob_mode: LogProbMode = "processed",
        **options: Any,
    ) -> SampleOutput:
        """Call `sample_with_log_probs`. `options` are the keywords of `forward`."""
        return functional.sample_with_log_probs(
            logits, top_n=top_n, log_prob_mode=log_prob_mode, **self._get_settings(), **options
        )

    def probs(self, logits: Tensor) -> Tensor:
        """Return the distribution that `forward` draws from."""
        return functional.sampling_probs(logits, **self._get_settings())

    def log_probs(self, logits: Tensor, tokens: Tensor, **options: Any) -> Any:
        """Call `token_log_probs`. `options` are its `ignore_index` and `return_entropy`."""
        return functional.token_log_probs(logits, tokens, **self._get_settings(), **options)

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments as Python numbers, lists and strings."""
        return {
            name: value.tolist() if isinstance(value, Tensor) else value
            for name, value in self._get_settings().items()
        }

    def generate_kwargs(self, **options: Any) -> dict[str, Any]:
        """Return arguments that make Hugging Face's `generate` draw from this distribution.

        They contain a logits processor that converts scores to this sampler's log-probabilities.
        They disable the temperature, filters, penalties, guidance and beam search of the model's
        generation config. Its bans stay in force.

        Args:
            options: Further arguments of `generate`, which `|` also adds. A `logits_processor`
                or a penalty runs before the sampler.

        Raises:
            ValueError: For an option that would change the distribution after the sampler.
        """
        return GenerateArguments(self._process_scores) | options

    def _process_scores(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        *values, order = self._get_settings().values()
        settings = validate_settings(scores, tuple(values), order)
        return (functional.compute_filtered_exponents(scores, settings) / LOG2_E).log_softmax(-1)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())

    def _get_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*SETTING_RANGES, "order")}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(preserve_precision(fn), recurse)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if metadata.get("version") == 1:
            state_dict = dict(self.named_parameters(prefix.removesuffix("."))) | state_dict
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
