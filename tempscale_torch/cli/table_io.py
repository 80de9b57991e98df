"""Reading delimited text, JSON Lines and Parquet files with pandas."""

import bz2
import csv
import gzip
import io
import lzma
import re
import warnings
import zipfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas

from .array_io import validate_expanded_size
from .column_selection import NUMBER, Table, find_text_columns, has_default_names, normalize_name
from .error_messages import ReadError, translate_read_errors
from .parser import Options

# The largest common vocabularies have about 262,000 tokens.
_MAX_COLUMN_COUNT = 400_000
_MAX_LINE_LENGTH = 128 * _MAX_COLUMN_COUNT
_SAMPLE_LINE_COUNT = 16  # These lines determine the separator and the header.
_INTEGER, _QUOTED_NUMBER = re.compile(r"[-+]?\d+"), re.compile(r'"[-+]?[.\d]+"')


def read_table(path: Path, options: Options, classes: Sequence[str]) -> Table:
    """Read `path` by its suffix. A first line that contains all of `classes` is a header."""
    with translate_read_errors(path):
        if path.suffix.lower() in (".parquet", ".pq"):
            return _read_parquet(path, options)
        with _open_text(path, options.encoding) as file:
            if not re.search(r"(?i)\.(jsonl?|ndjson)(\.\w+)?$", path.name):
                return _read_delimited_text(file, path, options, classes)
            frame = pandas.read_json(
                file, lines=True, dtype=False, convert_axes=False, precise_float=True
            )
        if len(frame) == 1 and all(isinstance(cell, dict) for cell in frame.iloc[0]):
            raise ReadError("it is not JSON Lines. Save it with orient='records', lines=True")
        return _build_table(frame, path, has_header=frame.columns.dtype.kind != "i")


def _open_text(path: Path, encoding: str) -> TextIO:
    """Open `path`, decompressed as its suffix specifies and within the expansion limit."""
    if (open_compressed := _DECOMPRESSORS.get(path.suffix.lower())) is None:
        return path.open(encoding=encoding, newline="")
    with open_compressed(path) as file:
        while file.read(1 << 24):
            validate_expanded_size(path, file.tell())
    return io.TextIOWrapper(open_compressed(path), encoding, newline="")


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # The member keeps the file open.
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise ReadError(f"it contains {len(names):,} files; expected one")
        return archive.open(names[0])


_DECOMPRESSORS: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def _read_parquet(path: Path, options: Options) -> Table:
    from pyarrow.parquet import ParquetDataset

    if path.is_dir() and options.labels:
        raise ReadError("partitioning reorders rows, so the labels must be one of its columns")
    dataset = ParquetDataset(path.resolve(strict=True))
    groups = (group.metadata for file in dataset.fragments for group in file.row_groups)
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    sizes = (max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
    validate_expanded_size(path, sum(sizes))
    frame = pandas.read_parquet(path, dtype_backend="pyarrow")
    has_index = (dataset.schema.pandas_metadata or {}).get("index_columns")
    return _build_table(frame, path, has_header=True, row_keys=frame.index if has_index else None)


def _read_delimited_text(
    file: TextIO, path: Path, options: Options, classes: Sequence[str]
) -> Table:
    numbered_lines = enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""))
    # np.savetxt prefixes its header with "# ".
    content = (item for item in numbered_lines if not re.match(r"# |\s*$", item[1]))
    if not (sample := dict(islice(content, _SAMPLE_LINE_COUNT))) or "\0" in sample[min(sample)]:
        raise UnicodeError if sample else ReadError("it is empty")
    file.seek(0)
    separator, rows = _split_sample(lines := list(sample.values()), options)
    header = _detect_header(rows, lines, classes) if options.header is None else options.header
    if header is None and path != options.labels:  # For labels, the row count decides.
        raise ReadError(f"{lines[0][:60]!r} may be a header or a row: pass --header or --no-header")
    # pandas needs 0.1 ms per column, and a flattened array has one column per logit.
    if len(lines) == 1 and (header or (path == options.file and options.command != "apply")):
        raise ReadError("it has only one line; expected one line per example")
    names = [cell if header else cell and str(index) for index, cell in enumerate(rows[0])]
    # `Table.get_numbers` reports the cell that gave a column mixed types.
    with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
        frame = pandas.read_csv(
            file if path.suffix.lower() in _DECOMPRESSORS else path,  # A path is twice as fast.
            compression=None,
            encoding=options.encoding,
            sep=r"\s+" if separator == " " else separator,
            decimal=options.decimal,
            names=range(len(names)),
            # `dtype` would store each column separately, which costs a copy of the logits.
            converters=dict.fromkeys(
                find_text_columns(names, path, options), lambda cell: cell or None
            ),
            skiprows=min(sample) + bool(header),
            skip_blank_lines=len(names) > 1,  # In a single column, a blank line is a missing value.
            skipinitialspace=lines[0].count(separator + " ") == lines[0].count(separator),
            keep_default_na=False,
            na_values=[""],
        )
    return _build_table(frame.set_axis(names, axis=1), path, bool(header), decimal=options.decimal)


def _split_sample(lines: list[str], options: Options) -> tuple[str, list[list[str]]]:
    """Return the separator that gives the first two rows equal widths, and the rows of `lines`."""
    csv.field_size_limit(_MAX_LINE_LENGTH)
    # Spaces separate only rows of numbers, so that "big dog" remains one label.
    has_spaces = len(lines[0].split()) > 1 and any(map(NUMBER.fullmatch, lines[-1].split()))
    detected = [mark for mark in ",;\t|".replace(options.decimal, "") if mark in lines[0]]
    samples, stripped_lines = {}, [line.strip(" \r\n") for line in lines]
    for separator in options.separator or detected or (" " if has_spaces else ";"):
        reader = csv.reader(stripped_lines, delimiter=separator, skipinitialspace=True)
        samples[separator] = [[cell.strip() for cell in row] for row in reader]
    consistent = [mark for mark, rows in samples.items() if 1 < len(rows[0]) == len(rows[:2][-1])]
    rows = samples[separator := (consistent or list(samples))[0]]
    if (count := len(rows[0])) > _MAX_COLUMN_COUNT:
        raise ReadError(f"it has {count:,} columns, and the column limit is {_MAX_COLUMN_COUNT:,}")
    if len(consistent) > 1 or len(rows[:2][-1]) > count:
        raise ReadError(
            f"{lines[0][:60]!r} has several possible separators, or fewer fields than the next "
            "line. Remove any title above the header, or pass --separator or --decimal"
        )
    return separator, rows


def _detect_header(rows: list[list[str]], lines: list[str], classes: Sequence[str]) -> bool | None:
    """Return whether the first row is a header, or None if it is ambiguous."""
    if (
        not (numbers := list(filter(NUMBER.fullmatch, rows[0])))
        or any(
            name and cells and not NUMBER.fullmatch(name) and all(map(NUMBER.fullmatch, cells))
            for name, *cells in zip(*rows[:3], strict=False)
        )
        or (classes and set(map(normalize_name, classes)) <= set(map(normalize_name, rows[0])))
        or (len(rows[0]) > 1 and has_default_names(list(filter(None, rows[0]))))
        or (_QUOTED_NUMBER.search(lines[0]) and not _QUOTED_NUMBER.search(lines[-1]))
    ):
        return True
    # Distinct integers above fractions, such as 3,5,7, could be class names.
    are_integers = len(set(filter(_INTEGER.fullmatch, numbers))) == len(numbers)
    numbers_below = filter(NUMBER.fullmatch, (cell for row in rows[1:] for cell in row))
    return None if are_integers and not all(map(_INTEGER.fullmatch, numbers_below)) else False


def _build_table(
    frame: Any, path: Path, has_header: bool, row_keys: Any = None, decimal: str = "."
) -> Table:
    """Remove empty rows, unnamed empty columns, and the unnamed index that pandas and R write."""
    frame.columns = [str(name).strip() for name in frame.columns]
    frame.index, empty_rows = pandas.RangeIndex(1, len(frame) + 1), []
    if frame.iloc[:, -1:].isna().any(axis=None):
        has_values = frame.notna().any(axis=1).to_numpy(bool)
        empty_rows = (np.flatnonzero(~np.trim_zeros(has_values, "b")) + 1).tolist()
        frame, row_keys = frame[has_values], None if row_keys is None else row_keys[has_values]
    if frame.empty:
        raise ReadError("it has no data rows")
    is_unnamed = frame.columns.isin(["", "Unnamed: 0"])
    for position in np.flatnonzero(is_unnamed)[frame.loc[:, is_unnamed].notna().any().to_numpy()]:
        texts = frame.iloc[:, position].astype(str).rename(None)
        if position or not has_header or texts.str.fullmatch(r"-?\d*\.\d+").any():
            raise ReadError(f"column {position + 1} has no name. Remove any title above the header")
        are_integers = texts.str.fullmatch(r"0|-?[1-9]\d{0,17}").all()
        row_keys = pandas.Index(texts.astype("int64") if are_integers else texts)
    frame = frame.loc[:, ~is_unnamed] if is_unnamed.any() else frame
    if frame.columns.has_duplicates:
        raise ReadError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    return Table(frame, path, has_header, row_keys, empty_rows, decimal)
