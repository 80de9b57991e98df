"""The result of `cross_validate`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..formatting import format_table


class MethodScore(NamedTuple):
    """One method's metrics over all out-of-fold rows.

    Attributes:
        gain: The NLL without scaling minus this method's; `gain_error` is its standard error.
        excess: This method's NLL minus the lowest NLL; `excess_error` is its standard error.
    """

    nll: float
    brier: float
    ece: float
    accuracy: float
    gain: float
    gain_error: float
    excess: float
    excess_error: float


@dataclass(frozen=True)
class CrossValidation:
    """The result of `cross_validate`, which prints as a table.

    Attributes:
        scores: By method, simplest first: "none", "temperature", "adaptive", "bias", "vector",
            "matrix". Methods that the data is too large for, or that have no optimum on it, are
            omitted.
        recommended: The simplest method whose NLL is within one standard error of the best.
            docs/methods.md gives the bounds on that margin.
    """

    scores: dict[str, MethodScore]
    recommended: str
    folds: int
    n_samples: int
    _winner: Any = field(default=None, compare=False, repr=False)  # The recommended scaler.

    def scaler(self, model: nn.Module | None = None, *, logits_key: str | int = "logits") -> Any:
        """Return a scaler for the recommended method, fitted on all rows, that wraps `model`.

        For "none" that is a `TemperatureScaler` at T = 1.
        """
        if self._winner is None:
            raise ValueError("this result contains no fitted scaler; run cross_validate again")
        return self._winner.clone_with_model(model, logits_key)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in Python values."""
        scores = {name: score._asdict() for name, score in self.scores.items()}
        summary = {name: getattr(self, name) for name in ("recommended", "folds", "n_samples")}
        return {"scores": scores, **summary}

    def __str__(self) -> str:
        rows = [["method", "NLL", "gain over none", "behind the best", "Brier", "ECE", "accuracy"]]
        for name, score in self.scores.items():
            nll, brier, ece, accuracy, gain, gain_error, excess, excess_error = (
                f"{value:.4f}" for value in score
            )
            differences = f"{gain} +- {gain_error}", f"{excess} +- {excess_error}"
            rows.append([name, nll, *differences, brier, ece, accuracy])
        summary = f"recommended: {self.recommended} ({self.folds} folds, {self.n_samples:,} rows)"
        before, after = (self.scores[name].accuracy for name in ("none", self.recommended))
        if after < before - 1e-9:
            summary += f"\nIt lowers the accuracy from {before:.4f} to {after:.4f}"
        return f"{format_table(rows)}\n{summary}"
