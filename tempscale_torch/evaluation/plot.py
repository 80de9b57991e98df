"""The reliability diagram."""

from typing import TYPE_CHECKING, cast

from .report import CalibrationReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Identifies the inset Axes, so that a later call can overlay another report.
_HISTOGRAM_LABEL = "tempscale counts"
# The Okabe-Ito palette is colorblind-safe, and the markers distinguish the curves in grayscale.
_COLORS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00")
_MARKERS = "osD^v"


def plot_reliability(
    report: CalibrationReport, *, ax: "Axes | None" = None, label: str | None = None
) -> "Axes":
    """Plot accuracy against confidence, with 95 % intervals, above a histogram of bin counts.

    Args:
        report: The result of `evaluate`.
        ax: The Axes to draw on. Pass the result of an earlier call to overlay another report.
        label: The report's name in the legend.

    Returns:
        The Axes. Nothing is shown or saved: use `ax.figure.savefig(...)`.
    """
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plotting needs matplotlib: pip install matplotlib") from None
        _, ax = pyplot.subplots(figsize=(4.4, 5.2), layout="constrained")
    insets = [child for child in ax.child_axes if child.get_label() == _HISTOGRAM_LABEL]
    histogram_ax = cast("Axes", insets[0]) if insets else _set_up_axes(ax, report.positive_class)
    style_index = len(histogram_ax.patches) % len(_COLORS)
    color = _COLORS[style_index]

    points = [
        (entry.confidence, entry.accuracy, *entry.interval)
        for entry in report.bins
        if entry.interval
    ]
    confidence, accuracy, lower_bounds, upper_bounds = zip(*points, strict=True)
    ax.fill_between(confidence, lower_bounds, upper_bounds, color=color, alpha=0.14, linewidth=0)
    ece_text = f"ECE {100 * report.ece:.2f} %"
    if report.ece_floor is not None:
        ece_text += f", floor {100 * report.ece_floor:.2f} %"
    ax.plot(
        confidence,
        accuracy,
        color=color,
        marker=_MARKERS[style_index],
        markersize=4,
        linewidth=1.4,
        clip_on=False,
        label=f"{label} ({ece_text})" if label else ece_text,
    )
    ax.legend(loc="upper left", frameon=False, fontsize="small")
    edges = [0, *(entry.upper for entry in report.bins)]
    histogram_ax.stairs([entry.count for entry in report.bins], edges, color=color, linewidth=1.3)
    return ax


def _set_up_axes(ax: "Axes", is_sigmoid: bool) -> "Axes":
    """Draw the diagonal, labels and grid on `ax`, and return a new inset for the histogram."""
    ax.plot([0, 1], [0, 1], color="0.45", linestyle="--", linewidth=0.9)
    ax.set(xlim=(0, 1), ylim=(0, 1), ylabel="Fraction of positives" if is_sigmoid else "Accuracy")
    ax.tick_params(labelbottom=False)
    histogram_ax = ax.inset_axes((0, -0.25, 1, 0.2), sharex=ax, label=_HISTOGRAM_LABEL)
    histogram_ax.set(
        yscale="log", ylabel="Count", xlabel="Predicted probability" if is_sigmoid else "Confidence"
    )
    histogram_ax.update_datalim([(0, 0.7)])  # Keeps a bin with a count of 1 visible.
    histogram_ax.minorticks_off()
    for axes in (ax, histogram_ax):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92", linewidth=0.6)
        axes.set_axisbelow(True)
    return histogram_ax
