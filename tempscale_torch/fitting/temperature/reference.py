"""The reference implementation of the fit: float64, any device, no validation.

`fit.py` and `loss_grid.py` are tested against it. They minimize the same loss over the same
parameter with the same optimizer, but read the logits once or twice instead of at every step.
"""

import torch
from torch import Tensor, nn


class ReferenceScaler(nn.Module):
    """`logits / T`, parameterized by log T so that T stays positive.

    Example:
        >>> logits, target = torch.tensor([[4.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1])
        >>> ReferenceScaler().fit(logits, target)(logits[0]).softmax(0).detach().float()
        tensor([0.7500, 0.2500])
    """

    def __init__(self) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, logits: Tensor) -> Tensor:
        # Masked logits are excluded from the division, whose gradient there would be 0 * inf.
        is_masked = logits.isneginf()
        scaled_logits = logits.double().masked_fill(is_masked, 0) / self.log_temperature.exp()
        return scaled_logits.masked_fill(is_masked, -torch.inf)

    def fit(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None
    ) -> "ReferenceScaler":
        """Minimize the weighted mean NLL of `(N, C)` logits and `(N,)` class indices."""
        self.to(logits.device)
        row_weight = torch.ones_like(target).double() if weight is None else weight.double()
        optimizer = torch.optim.LBFGS(
            self.parameters(),
            max_iter=200,
            tolerance_grad=1e-12,
            tolerance_change=1e-16,
            line_search_fn="strong_wolfe",
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            losses = nn.functional.cross_entropy(self(logits), target, reduction="none")
            loss = losses @ row_weight / row_weight.sum()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        return self
