"""Calibration by one temperature."""

from typing import Any

import torch
from torch import Tensor, nn

from ..data.block import Block
from ..scaling import divide_logits
from .base import Scaler
from .folding import fold_model


class TemperatureScaler(Scaler):
    """`model(x) / T`, where T minimizes the NLL on validation data. The argmax is unchanged.

    A fit uses bounded memory for any amount of data.

    Args:
        model: A module that returns logits. Without one, this is a layer from logits to logits.
        temperature: The T to apply until a fit replaces it.
        task: As for `fit_temperature`.
        class_dim: The class axis of the logits.
        logits_key: The key, attribute or index of the logits if the output is not a tensor.

    Example:
        >>> logits, target = torch.tensor([[4.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1])
        >>> scaler = TemperatureScaler().fit([(logits, target)])
        >>> scaler(logits[0]).softmax(-1).detach()
        tensor([0.7500, 0.2500])
    """

    _SERIALIZED_NAME = "temperature"

    def fold(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Return a deep copy of the wrapped model whose logits are already divided by T.

        The copy has the class of the model, shares no storage with it, and does not depend on
        this library.

        Args:
            args: With `kwargs`, one example call of the model, on which the result is verified.

        Raises:
            ValueError: If no layer can be scaled exactly, or if the example does not use a
                parameter that may produce logits.

        Warns:
            CalibrationWarning: For half-precision weights, with the rounding error on the example.

        Example:
            >>> model, x = nn.Linear(3, 2), torch.ones(1, 3)
            >>> folded = TemperatureScaler(model, temperature=2).fold(x)
            >>> type(folded) is nn.Linear, torch.allclose(folded(x), model(x) / 2)
            (True, True)
        """
        return fold_model(
            self.model, self.temperature, self.logits_key, args, kwargs, in_place=False
        )

    def fold_(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Apply `fold` to the wrapped model in place, reset T to 1, and return the model.

        The output of the scaler is unchanged. If this raises, so are the model and the scaler.
        """
        model = fold_model(
            self.model, self.temperature, self.logits_key, args, kwargs, in_place=True
        )
        with torch.inference_mode():
            self.log_temperature.zero_()
        return model

    def _calibrate_logits(self, logits: Tensor) -> Tensor:
        return divide_logits(logits, self.log_temperature[0].exp())

    def calibrate_block(self, block: Block) -> tuple[Block, float]:
        return block, self.temperature
