"""The result of an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

# How many miscalibrated classes `str(report)` lists.
_MAX_LISTED_CLASS_COUNT = 3


class Bin(NamedTuple):
    """The rows whose confidence is in `[lower, upper)`; the last bin includes 1.

    Attributes:
        count: The row count, or the total weight.
        confidence: The mean confidence. None in an empty bin, as are `accuracy` and `interval`.
        accuracy: The fraction of correct predictions; in a sigmoid task, of positive targets.
        interval: The 95 % Wilson interval of `accuracy`.
    """

    lower: float
    upper: float
    count: float  # type: ignore[assignment]
    confidence: float | None
    accuracy: float | None
    interval: tuple[float, float] | None


class ClassReport(NamedTuple):
    """The rows predicted as one class; in a sigmoid task, all rows of one label.

    Attributes:
        count: The row count, or the total weight.
        confidence: The mean confidence.
        accuracy: The fraction of correct predictions; in a sigmoid task, of positive targets.
        gap: `confidence - accuracy`, positive if the model is over-confident.
    """

    count: float  # type: ignore[assignment]
    confidence: float
    accuracy: float
    gap: float


@dataclass(frozen=True)
class CalibrationReport:
    """Calibration metrics of a set of predictions. docs/mathematics.md defines each metric.

    Attributes:
        ece: The expected calibration error over equal-width bins: top-label, or
            positive-class in a sigmoid task.
        mce: The maximum calibration error over the same bins.
        brier: Summed over the classes; in a sigmoid task, of the positive class only.
        per_class: By class index, for the classes that were predicted at least once.
        positive_class: Whether the task is a sigmoid task.
        adaptive_ece: None unless requested in `extra`, as are `classwise_ece` and `smooth_ece`.
        ece_floor: The expected ECE of a perfectly calibrated model with the same rows and bins.
            An ECE close to it is sampling noise.
        miscalibrated: The classes whose gap is statistically significant, most significant first.
    """

    nll: float
    perplexity: float
    brier: float
    ece: float
    mce: float
    accuracy: float
    n_samples: int
    positive_class: bool
    bins: tuple[Bin, ...]
    per_class: dict[int, ClassReport]
    adaptive_ece: float | None = None
    classwise_ece: float | None = None
    smooth_ece: float | None = None
    ece_floor: float | None = None
    miscalibrated: tuple[int, ...] = ()

    def get_metrics(self) -> dict[str, float]:
        """Return the model's scalar metrics by name, which exclude `ece_floor`."""
        return {
            field.name: value
            for field in fields(self)
            if isinstance(value := getattr(self, field.name), float) and field.name != "ece_floor"
        }

    def to_dict(self) -> dict[str, Any]:
        """Return all fields as built-in Python types."""
        return {
            **self.get_metrics(),
            "ece_floor": self.ece_floor,
            "miscalibrated": list(self.miscalibrated),
            "n_samples": self.n_samples,
            "positive_class": self.positive_class,
            "bins": [
                {**entry._asdict(), "interval": entry.interval and list(entry.interval)}
                for entry in self.bins
            ],
            "per_class": [
                {"class": index, **entry._asdict()} for index, entry in self.per_class.items()
            ],
        }

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name}={value:.5g}" for name, value in self.get_metrics().items())
        return f"CalibrationReport({metrics}, n_samples={self.n_samples})"

    def __str__(self) -> str:
        cells = {name: f"{value:.5g}" for name, value in self.get_metrics().items()}
        if self.ece_floor is not None:
            cells["ece"] += f" (ece_floor, from sampling noise: {self.ece_floor:.3g})"
        lines = [f"{name:<14}{cell}" for name, cell in cells.items()]
        return "\n".join([*lines, f"{'rows':<14}{self.n_samples:,}", *format_class_lines(self)])


def format_class_lines(
    report: CalibrationReport, class_names: Sequence[str] | None = None
) -> list[str]:
    """Return one line for each of the most significantly miscalibrated classes."""
    lines = []
    for index in report.miscalibrated[:_MAX_LISTED_CLASS_COUNT]:
        count, confidence, accuracy, gap = report.per_class[index]
        name = f"class {index if class_names is None else class_names[index]}"
        if report.positive_class and report.per_class.keys() == {0}:
            name = "positive class"
        lines.append(
            f"{name:<13} {'over' if gap > 0 else 'under'}-confident by {abs(gap):.3f} "
            f"({confidence:.3f} against {accuracy:.3f}, count {count:,.6g})"
        )
    return lines
