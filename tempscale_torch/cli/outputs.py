"""Formatting reports, and writing plots and probabilities."""

import json
import re
from collections.abc import Mapping, Sequence
from csv import QUOTE_MINIMAL, QUOTE_NONNUMERIC
from pathlib import Path
from typing import Any

import numpy as np

from ..atomic_write import replace_atomically
from ..evaluation.plot import plot_reliability
from ..evaluation.report import CalibrationReport, format_class_lines
from ..formatting import format_table
from .column_selection import FORMULA_START, NUMBER, Table
from .parser import Options


def format_reports(reports: Mapping[str, CalibrationReport], classes: Sequence[str] | None) -> str:
    """Format one column of metrics per report, and the last report's miscalibrated classes."""
    rows = [["", *reports]] + [
        [field, *(f"{getattr(report, field):#.5g}" for report in reports.values())]
        for name in reports["T = 1"].get_metrics()
        for field in ((name, "ece_floor") if name == "ece" else (name,))
    ]
    rows.append(["rows", *(f"{report.n_samples:,}" for report in reports.values())])
    names = classes and [name if name.isprintable() else repr(name) for name in classes]
    lines = format_class_lines(list(reports.values())[-1], names)
    if names and (count := len(names)) > 1:
        lines.insert(0, f"{count:,} classes: {', '.join(names[:12])}{', ...' * (count > 12)}")
    return "\n\n".join(filter(None, [format_table(rows), "\n".join(lines)]))


def validate_output_paths(options: Options) -> None:
    """Raise if an output has an unsupported suffix, or would overwrite an input or other output."""
    suffixes = [".csv", ".tsv", ".jsonl", ".parquet"] + [".npy"] * (not options.keep_columns)
    if (is_apply := options.command == "apply") and options.output.suffix.lower() not in suffixes:
        raise ValueError(f"{options.output} must end in one of {', '.join(suffixes)}")
    used_paths = list(filter(None, [options.file, options.labels, options.scaler]))
    for path in filter(None, [options.plot, options.save, options.output if is_apply else None]):
        for other in used_paths:
            if path.resolve() == other.resolve() or (
                path.exists() and other.exists() and path.samefile(other)
            ):
                raise ValueError(f"{path} would overwrite {other}: choose another path")
        used_paths.append(path)


def write_plot(reports: Mapping[str, CalibrationReport], path: Path) -> None:
    """Write one reliability diagram of all `reports` to `path`."""
    axes: Any = None
    for label, report in reports.items():
        axes = plot_reliability(report, ax=axes, label=label)
    with replace_atomically(path) as temporary_path:
        axes.figure.savefig(temporary_path, dpi=200, format=path.suffix[1:] or "png")


def write_probs(probs: Any, classes: Sequence[str], table: Table | None, options: Options) -> None:
    """Write the array `probs` to `options.output`. A table also gets the columns to keep."""
    with replace_atomically(options.output) as path, path.open("wb") as file:
        if (suffix := path.suffix.lower()) == ".npy":
            return np.save(file, np.ascontiguousarray(probs))
        frame = _build_frame(probs, classes, table, options)
        if suffix == ".parquet":
            frame.to_parquet(file)
        elif suffix == ".jsonl":  # `to_json` would round small probabilities to 15 decimals.
            records = frame.astype(object).where(frame.notna(), None).to_dict("records")
            file.writelines(f"{json.dumps(record, default=str)}\n".encode() for record in records)
        else:
            for name in frame.select_dtypes(exclude="number"):
                frame[name] = frame[name].astype(object).map(_escape_formula)
            # Quotes mark numeric class names as a header when the file is read back.
            quoting = QUOTE_NONNUMERIC if any(map(NUMBER.fullmatch, classes)) else QUOTE_MINIMAL
            frame = frame.rename(columns=_escape_formula)
            frame.to_csv(file, sep="," if suffix == ".csv" else "\t", index=False, quoting=quoting)


def _build_frame(probs: Any, classes: Sequence[str], table: Table | None, options: Options) -> Any:
    import pandas

    if probs.ndim > 2:
        raise ValueError(f"a table cannot store the shape {probs.shape}: write an .npy file")
    probs = probs if options.task == "binary" else probs.swapaxes(options.class_dim, -1)
    frame = pandas.DataFrame(probs, table and table.row_keys)
    frame.columns = classes or [f"class_{index}" for index in frame]
    for position, name in enumerate(table.match_columns(options.keep_columns) if table else []):
        frame.insert(position, name, table and table.frame[name].array)
    return frame


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return re.sub(f"^{FORMULA_START}", "'", cell) if isinstance(cell, str) else cell
