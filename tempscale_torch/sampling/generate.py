"""The arguments that make Hugging Face's `generate` draw from one logits processor's output."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]

# `generate` reads omitted arguments from the model's generation config, or uses defaults such as
# top_k=50. The steps below would run after the sampler, so they have to remain disabled.
_FIXED_ARGUMENTS = {
    "do_sample": True,
    "num_beams": 1,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "assistant_ensemble_weight": None,
}
# These penalties run before the sampler, so the caller may enable them. Bans are not listed, and
# therefore stay in force.
_DEFAULT_ARGUMENTS = {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1.0,
    "dola_layers": None,
}


class _PagedCacheGuard:
    """Makes `cache_implementation="paged"` raise. Otherwise it would ignore all logits processors.

    That code path rejects any `negative_prompt_attention_mask`, and puts its repr in the error.
    Every other path reads that argument only under guidance.
    """

    def __repr__(self) -> str:
        return "<set by TokenSampler, which cache_implementation='paged' would ignore>"


class GenerateArguments(dict[str, Any]):
    """A dict whose updates, including `|`, keep the sampler as the last step before the draw."""

    def __init__(self, processor: LogitsProcessor) -> None:
        from transformers import GenerationConfig, LogitsProcessorList

        config = GenerationConfig()  # `generate` rejects the options of later releases.
        arguments = _FIXED_ARGUMENTS | _DEFAULT_ARGUMENTS
        super().__init__(
            {name: value for name, value in arguments.items() if hasattr(config, name)},
            logits_processor=LogitsProcessorList([processor]),
            negative_prompt_attention_mask=_PagedCacheGuard(),
        )

    def __setitem__(self, name: str, value: Any) -> None:
        if name in _FIXED_ARGUMENTS:
            if value in (_FIXED_ARGUMENTS[name], None) or (name == "min_p" and value == 0):
                return
            raise ValueError(
                f"{name}={value!r} would change the distribution after the sampler has computed "
                "it. Remove it, and set temperature, top_k, top_p and min_p on the TokenSampler"
            )
        if name == "cache_implementation" and value == "paged":
            raise ValueError("cache_implementation='paged' would ignore the sampler: remove it")
        if name == "logits_processor":
            *earlier, last = self[name]
            added = [processor for processor in value or () if processor not in self[name]]
            value = type(self[name])([*earlier, *added, last])
        is_guidance = name == "guidance_scale" and value not in (None, 1)
        guard_name = "negative_prompt_attention_mask"
        if is_guidance and isinstance(self.get(guard_name), _PagedCacheGuard):
            del self[guard_name]
        super().__setitem__(name, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def copy(self) -> Self:
        duplicate = dict.__new__(type(self))
        dict.update(duplicate, self)
        return duplicate

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __ior__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        self.update(other)
        return self

    def __or__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        return self.copy().__ior__(other)

    def __ror__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        is_added = (name for name in other if name not in self or name == "logits_processor")
        return self | {name: other[name] for name in is_added}
