"""A table in memory, and the selection of its class and label columns.

A column of ids or confidences that is parsed as logits would silently change the fit. Without
`--columns`, the numeric columns are therefore the classes only if their names, their row sums, a
saved scaler or the labels confirm it.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.rows import SIGMOID_TASKS, TARGET_KEYS
from ..scalers.serialization import InputSchema
from .error_messages import format_names
from .parser import Options

LOGITS_KEYS = ("logits", "probs", "predictions")
NUMBER = re.compile(r"(?i)[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf(inity)?|nan)")
# Matches the start of text that a spreadsheet would evaluate as a formula. Numbers are exempt.
FORMULA_START = r"(?![-+]?[\d.]+([eE][-+]?\d+)?$)(?= *[-=+@\t\r])"
COLUMNS_REMEDY = "List the classes with --columns ('*' for all), or exclude others with --drop"
# Also matches the malformed numbers of a class column, such as "(0.5)" and "0,5".
_NUMBER_LIKE = r"\W*\d+([.,]\d*)?([eE][-+]?\d+)?\W*"


class Table(NamedTuple):
    """The contents of a table file."""

    frame: Any  # The nonempty rows, indexed by their data row number, which starts at 1.
    path: Path
    has_header: bool  # If False, the column names are "0", "1" and so on.
    row_keys: Any  # The pandas index that the file stores, or None.
    empty_rows: list[int]  # The numbers of the empty rows before the last nonempty row.
    decimal: str

    def match_columns(self, patterns: Sequence[str]) -> list[str]:
        """Return the columns that match each name or shell pattern, in the order of `patterns`."""
        selected, names = [], self.frame.columns
        for pattern in map(str.strip, patterns):
            if not (matches := [pattern] if pattern in names else _match_names(names, pattern)):
                raise ValueError(f"{self.path} has no column {pattern!r} in {format_names(names)}")
            selected += sort_numbered_names(matches) or matches
        return list(dict.fromkeys(selected))

    def find_label_columns(self, labels_key: str | None) -> list[str]:
        """Return the columns that `labels_key` matches, or the one with a standard label name."""
        names = [name for name in self.frame if name.lower() in TARGET_KEYS]
        if not labels_key and len(names) != 1:
            raise ValueError(
                f"{self.path} has {'several label columns' if names else 'no label column'} among "
                f"{format_names(names or self.frame)}. Pass --labels-key or a second file. A "
                "header must be the first line, without a title above it or a leading '# '"
            )
        return self.match_columns([labels_key]) if labels_key else names

    def is_list_column(self, name: str) -> bool:
        """Return whether the column `name` contains one list per row."""
        return isinstance(self.frame[name].iloc[0], list | np.ndarray)

    def has_ids(self, name: str) -> bool:
        """Return whether the first 100 cells of `name` are integers, over 10 of them distinct."""
        texts = set(map(str, self.frame[name][:100]))
        return len(texts) > 10 and all(re.fullmatch(r"\W*\d+", text) for text in texts)

    def get_numbers(self, names: list[str]) -> np.ndarray:
        """Return the columns `names`, or one list column, as a matrix of numbers."""
        import pandas

        if len(names) == 1 and self.is_list_column(names[0]):
            cells = self.frame[names[0]].to_numpy()
            try:
                return np.stack([np.asarray(cell, getattr(cell, "dtype", float)) for cell in cells])
            except (TypeError, ValueError):
                raise ValueError(
                    f"the lists of {names[0]!r} in {self.path} differ in length or are not "
                    "numeric. Pad logits with -inf"
                ) from None
        frame, marks = self.frame[names], str.maketrans(self.decimal + ".", "." + self.decimal)
        for name in [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biuf"]:
            frame[name] = pandas.to_numeric(frame[name].astype(str).str.translate(marks), "coerce")
        byte_count = max(dtype.itemsize if dtype.kind == "f" else 8 for dtype in set(frame.dtypes))
        if np.isnan((values := frame.to_numpy(f"f{byte_count}")).max()):
            row_index, column_index = np.argwhere(np.isnan(values))[0].tolist()
            self._raise_cell_error(self.frame[names[column_index]], row_index)
        return np.asarray(values)

    def get_labels(self, names: list[str]) -> np.ndarray:
        """Return one column without converting its text, or several columns as a matrix."""
        if len(names) > 1 or self.is_list_column(names[0]):
            return self.get_numbers(names)
        if (column := self.frame[names[0]]).isna().any():
            self._raise_cell_error(column, column.isna().argmax())
        return np.asarray((column.astype(str) if column.dtype.kind == "O" else column).to_numpy())

    def _raise_cell_error(self, column: Any, row_index: int) -> None:
        cell = "" if column.isna().iloc[row_index] else str(column.iloc[row_index])
        raise ValueError(
            f"{self.path}, data row {column.index[row_index]}, column {column.name!r}"
            + (f": {cell[:60]!r} is not a number" if cell else " is empty")
            + ". Pass --decimal ," * bool("," in cell and NUMBER.fullmatch(cell))
            + ". Save a column of lists as Parquet or JSON Lines" * cell.startswith("[")
        )


def select_class_columns(
    table: Table, reserved: list[str], options: Options, schema: InputSchema
) -> tuple[list[str], bool]:
    """Return the class columns, and whether they are confirmed without inspecting the labels."""
    frame = table.frame
    excluded = {*reserved, *table.match_columns([*options.drop, *options.keep_columns])}
    # Delimited text stores a list as a string, which `Table.get_numbers` reports.
    keys = [key for key in LOGITS_KEYS if key in frame and str(frame[key].iloc[0]).startswith("[")]
    if patterns := options.columns or ([options.logits_key] if options.logits_key else keys[:1]):
        return [name for name in table.match_columns(patterns) if name not in excluded], True
    kinds = {
        name: dtype.kind
        for name, dtype in frame.dtypes.items()
        if name not in excluded and (dtype.kind == "f" or name.lower() not in TARGET_KEYS)
        if dtype.kind in "biuf"
        or frame[name][:100].astype(str).str.fullmatch(_NUMBER_LIKE).mean() >= 0.5
    }
    if schema.class_names and table.has_header:
        return _match_saved_classes(table, schema.class_names, kinds), True
    # Next to a single column of float logits, a column of integers could be the binary score.
    if list(kinds.values()).count("f") >= (1 if options.probs else 2):
        kinds = {
            name: kinds[name] for name in kinds if kinds[name] == "f" or not table.has_ids(name)
        }
    names = sort_numbered_names(kinds)
    is_confirmed = not all(map(str.isdecimal, names)) or list(kinds.values()) == ["f"]
    # A saved class count confirms columns of one dtype. `commands` reports any other count.
    is_count_proof = schema.class_count != len(kinds) or len(set(kinds.values())) == 1
    return names or list(kinds), is_confirmed or bool(schema.class_count and is_count_proof)


def _match_saved_classes(table: Table, classes: Sequence[str], kinds: dict[str, str]) -> list[str]:
    """Return the column of each saved class. `kinds` maps numeric columns to their dtype kind."""
    lookup = {normalize_name(name): name for name in table.frame}
    names = (name if name in table.frame else lookup.get(normalize_name(name)) for name in classes)
    selected = dict.fromkeys(filter(None, names))
    # Any other column of floats could be a new class. Among numbered classes, it needs their stem.
    stem = re.sub(r"\d+", "", classes[0]).lower() if sort_numbered_names(classes) else None
    actual = list(selected) + [
        name
        for name, kind in kinds.items()
        if kind == "f" and name not in selected and name.lower() not in TARGET_KEYS
        if not stem or re.sub(r"\d+", "", name).lower() == stem
    ]
    if not len(actual) == len(selected) == len(classes):
        raise ValueError(
            f"the scaler was fitted on {len(classes):,} classes ({format_names(classes)}), but "
            f"{table.path} has {len(actual):,} among {format_names(table.frame)}. {COLUMNS_REMEDY}"
        )
    return actual


def are_classes_confirmed(labels: np.ndarray, are_names: bool, dtypes: Any, task: str) -> bool:
    """Return whether the encoded `labels` prove that each column in `dtypes` is a class."""
    # With a surplus column, its name or the last index would not occur.
    all_occur = np.isin(range(len(dtypes)) if are_names else (0, len(dtypes) - 1), labels).all()
    # The indices 0 and 1 also fit a binary score and any other column, unless neither has a name.
    is_matrix = len(dtypes) > 2 or all(map(str.isdecimal, dtypes.index))
    is_proof = all_occur and (are_names or (is_matrix and len({item.kind for item in dtypes}) == 1))
    # The library compares a matrix of labels with the shape of the logits.
    return labels.size != len(labels) or (task not in SIGMOID_TASKS and bool(is_proof))


def find_text_columns(names: Sequence[str], path: Path, options: Options) -> list[int]:
    """Return the positions of the index, label and kept columns, which must remain text."""
    selected = [name for key in options.keep_columns for name in _match_names(names, key.strip())]
    # Parsing a label column is faster, and equivalent unless a class name is a number.
    needs_text = path == options.labels if options.labels else any(map(NUMBER.fullmatch, names))
    if options.command != "apply" and needs_text:
        labels = [name for name in names if len(names) == 1 or name.lower() in TARGET_KEYS]
        labels = _match_names(names, options.labels_key) if options.labels_key else labels
        selected = labels if len(labels) == 1 else []
    return [index for index, name in enumerate(names) if name in ("", "Unnamed: 0", *selected)]


def _match_names(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def normalize_name(name: str) -> str:
    """Return `name` without differences in case, Unicode form and formula escaping."""
    return unicodedata.normalize("NFC", re.sub(f"^'{FORMULA_START}", "", name)).casefold()


def has_default_names(names: Sequence[str]) -> bool:
    """Return whether `names` are "0", "1" and so on, which pandas gives to unnamed columns."""
    return list(names) == list(map(str, range(len(names))))


def sort_numbered_names(names: Collection[str]) -> list[str]:
    """Sort names such as logit_0, logit_1 by number. Return [] unless they count up from 0 or 1."""
    matches = list(filter(None, (re.fullmatch(r"(.*?)(\d{1,9})(\D*)", name) for name in names)))
    numbered = {int(match[2]): match[0] for match in matches}
    ordered = [numbered.get(index + (0 not in numbered), "") for index in range(len(names))]
    return ordered if all(ordered) and len({match.group(1, 3) for match in matches}) == 1 else []
