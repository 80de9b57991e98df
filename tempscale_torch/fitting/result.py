"""The result, warning and error types of a fit."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

# With fewer examples, T has no confidence interval.
MIN_EXAMPLE_COUNT = 5
# With fewer examples, the interval is printed as approximate.
_ACCURATE_INTERVAL_EXAMPLE_COUNT = 30
_MIN_RELATIVE_IMPROVEMENT = 0.03


def is_clear_improvement(nll: float, baseline: float) -> bool:
    """Return whether `nll` is at least 3 % below the NLL `baseline`."""
    return nll <= (1 - _MIN_RELATIVE_IMPROVEMENT) * baseline


class CalibrationWarning(UserWarning):
    """The fit has a result, but the data limits its reliability."""


class NoOptimumError(ValueError):
    """The logits are no better than chance, so no temperature can be fitted."""


@dataclass(frozen=True)
class FitResult:
    """The outcome of a fit.

    Attributes:
        temperature: The T that minimizes the negative log-likelihood (NLL).
        interval: A 95 % confidence interval for T, or `(0, inf)` with fewer than 5 examples.
        nll_before: The mean NLL of the raw logits.
        nll_after: The mean NLL after scaling, on the same rows.
        n_samples: The number of fitted rows. In a multilabel task, each label is a row.
        n_impossible: The number of rows excluded because their target class is masked.
        status: "converged", or "separable" if no row is misclassified.
        n_examples: The number of entries of the first axis, if each contains several rows (tokens,
            pixels, labels). The interval treats the examples as independent, not the rows.
        method: "temperature", "adaptive", or an affine structure. Unless it is "temperature",
            `temperature` and `interval` describe only the first stage of the transform.
    """

    temperature: float
    interval: tuple[float, float]
    nll_before: float
    nll_after: float
    n_samples: int
    n_impossible: int
    status: Literal["converged", "separable"]
    n_examples: int | None = None
    method: str = "temperature"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in Python values."""
        return {**asdict(self), "interval": list(self.interval)}

    def __str__(self) -> str:
        interval = "95 % interval {:.4g} to {:.4g}".format(*self.interval)
        rows = f"{self.n_samples:,} rows"
        if self.n_examples is not None:
            rows += f" of {self.n_examples:,} example{'s' * (self.n_examples != 1)}"
            if self.n_examples < MIN_EXAMPLE_COUNT:
                interval = "too few examples for an interval"
            elif self.n_examples < _ACCURATE_INTERVAL_EXAMPLE_COUNT:
                interval += ", approximate with so few examples"
        transform = f"T = {self.temperature:.5g} ({interval})"
        excluded = f" ({self.n_impossible:,} impossible excluded)" if self.n_impossible else ""
        return (
            f"{transform if self.method == 'temperature' else f'{self.method} scaling'}, "
            f"{self.status}\nNLL {self.nll_before:.5g} -> {self.nll_after:.5g} on {rows}{excluded}"
        )


class Fit(NamedTuple):
    """A `FitResult` with the internal outputs of its fit.

    Attributes:
        warnings: Warnings about the data, which apply to every method.
        low_signal_warning: The warning that the scaled logits barely improve on `baseline`, if any.
        baseline: The mean NLL of the best predictor that ignores the logits.
        gap_limit: Rows with a target gap of at least this were excluded.
        values: The fitted parameters other than the temperature, by name.
    """

    result: FitResult
    warnings: tuple[str, ...]
    low_signal_warning: str | None
    baseline: float
    gap_limit: float
    values: Mapping[str, Tensor] = {}

    def replace_nll(self, nll: float) -> "Fit":
        """Return the fit with `nll_after=nll`, and no `low_signal_warning` if `nll` resolves it."""
        warning = None if is_clear_improvement(nll, self.baseline) else self.low_signal_warning
        return self._replace(result=replace(self.result, nll_after=nll), low_signal_warning=warning)

    def warn(self, stacklevel: int = 3) -> None:
        """Emit each warning as a `CalibrationWarning`, at the caller of the public function."""
        for message in filter(None, (*self.warnings, self.low_signal_warning)):
            warnings.warn(message, CalibrationWarning, stacklevel)
