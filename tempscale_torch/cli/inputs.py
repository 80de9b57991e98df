"""Extracting the logits, labels and weights from the input files, and aligning them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.conversion import convert_to_tensor
from ..data.logit_evidence import is_normalized
from ..data.rows import SIGMOID_TASKS, TARGET_KEYS
from ..scalers.serialization import InputSchema
from . import array_io
from .column_selection import (
    LOGITS_KEYS,
    NUMBER,
    Table,
    are_classes_confirmed,
    has_default_names,
    normalize_name,
    select_class_columns,
    sort_numbered_names,
)
from .error_messages import format_names, translate_read_errors
from .parser import Options

_TWO_FILES_MESSAGE = "with two input files, each must contain one array or one table"


class InputData(NamedTuple):
    """The contents of the input files."""

    values: torch.Tensor  # Logits or probabilities.
    are_probabilities: bool
    labels: torch.Tensor | None
    weights: torch.Tensor | None
    class_names: tuple[str, ...] | None = None
    table: Table | None = None


def read_inputs(options: Options, schema: InputSchema) -> InputData:
    """Read `options.file` and `options.labels`. `schema` describes a saved scaler's input."""
    if isinstance(content := _read_file(options.file, options, schema.class_names or ()), Table):
        return _extract_from_table(content, options, schema)
    if options.columns or options.drop or options.keep_columns:
        raise ValueError(f"{options.file} is not a table, so it has no columns to select or drop")
    if isinstance(content, np.ndarray | torch.Tensor):
        content = {"logits": content}
        if options.command != "apply":
            labels = _read_labels(content["logits"], (), options)
            content[options.labels_key or "labels"] = _encode_labels(labels, (), options)[0]
    elif options.labels is not None:
        raise ValueError(_TWO_FILES_MESSAGE)
    return _extract_from_mapping(array_io.convert_to_mapping(content, options.file), options)


def _read_file(path: Path, options: Options, class_names: Sequence[str]) -> Any:
    if path.suffix.lower() in array_io.ARRAY_SUFFIXES:
        return array_io.load_arrays(path)
    from .table_io import read_table  # It requires pandas, which is optional.

    return read_table(path, options, class_names)


def _extract_from_mapping(arrays: Mapping[Any, Any], options: Options) -> InputData:
    def load_value(role: str, key: str | None, default_keys: Sequence[str]) -> tuple[str, Any]:
        keys = [name for default in default_keys for name in arrays if str(name).lower() == default]
        if (selected_key := key or next(iter(keys), "")) not in arrays:
            raise ValueError(
                f"{options.file} has no key {format_names([key] if key else default_keys)}; its "
                f"keys are {format_names(arrays)}. Select one with --{role}-key"
            )
        with translate_read_errors(options.file):
            return selected_key, arrays[selected_key]

    logits = load_value("logits", options.logits_key, LOGITS_KEYS)
    labels = options.command != "apply" and load_value("labels", options.labels_key, TARGET_KEYS)
    weights = options.weights_key and load_value("weights", options.weights_key, ())
    # A list contains batches if its items have more axes than the logits of one example.
    first_item = next(iter(logits[1]), None) if isinstance(logits[1], list | tuple) else None
    is_batched = getattr(first_item, "ndim", 0) > {"binary": 0, "causal_lm": 2}.get(options.task, 1)
    tensors: Any = [
        array_io.concatenate_batches(*item, is_batched, options.file) if item else None
        for item in (logits, labels, weights)
    ]
    return InputData(tensors[0], options.probs or logits[0].lower() == "probs", *tensors[1:])


def _extract_from_table(table: Table, options: Options, schema: InputSchema) -> InputData:
    has_label_column = options.command != "apply" and options.labels is None
    label_names = table.find_label_columns(options.labels_key) if has_label_column else []
    weight_names = table.match_columns([options.weights_key] if options.weights_key else [])[:1]
    names, is_confirmed = select_class_columns(table, label_names + weight_names, options, schema)
    if not names:
        raise ValueError(f"{table.path} has no class columns among {format_names(table.frame)}")
    # pandas stores columns, but a fit is twice as fast in row-major order. Copying 512 columns at a
    # time is faster than `contiguous`.
    values = torch.cat(convert_to_tensor(table.get_numbers(names), "logits").split(512, -1), -1)
    labels, are_probabilities = None, options.probs or names == ["probs"]
    classes = tuple(names) if table.has_header and not table.is_list_column(names[0]) else ()
    if options.command == "apply":
        _validate_row_alignment(table, None)
    else:
        cells = (
            table.get_labels(label_names) if label_names else _read_labels(table, classes, options)
        )
        indices, are_names = _encode_labels(cells, classes, options)
        file_order = list((dtypes := table.frame.dtypes).index.intersection(names, sort=False))
        if not (are_names or options.columns or names in (file_order, sort_numbered_names(names))):
            raise ValueError(
                f"the class columns of {table.path} are not in the scaler's order, so its label "
                "indices are ambiguous. Pass --columns if they follow the scaler's order"
            )
        is_confirmed |= are_classes_confirmed(indices, are_names, dtypes[names], options.task)
        labels = convert_to_tensor(indices, "labels")
    if not (is_confirmed or is_normalized(values)):
        raise ValueError(
            f"{table.path} has the columns {format_names(names)}, and nothing shows that each is a "
            "class. List the classes with --columns ('*' for all). For one score per row, pass "
            "--task binary --columns NAME"
        )
    weights = torch.tensor(table.get_numbers(weight_names)[:, 0]) if weight_names else None
    return InputData(values, are_probabilities, labels, weights, classes or None, table)


def _read_labels(logits: Any, classes: Sequence[str], options: Options) -> np.ndarray:
    """Return the labels in `options.labels`, whose rows must correspond to those of `logits`."""
    if (path := options.labels) is None:
        raise ValueError(f"{options.file} contains one array: pass the labels as a second file")
    shape = logits.frame.shape[:1] if isinstance(logits, Table) else logits.shape or (1,)
    row_count = shape[-1 if options.class_dim == 0 else 0]
    labels = table = _read_file(path, replace(options, header=None), classes)
    if isinstance(table, Table):
        if _is_header_misdetected(table, row_count, classes):
            table = _read_file(path, replace(options, header=not table.has_header), classes)
        if isinstance(logits, Table):
            _validate_row_alignment(logits, table)
        names, is_named = list(table.frame), table.has_header and table.frame.shape[1] > 1
        if is_named and set(names) == set(classes):
            names = list(classes)
        elif options.labels_key or (is_named and options.task != "multilabel"):
            names = table.find_label_columns(options.labels_key)
        labels = table.get_labels(names)
    elif not isinstance(labels, np.ndarray | torch.Tensor):
        raise ValueError(_TWO_FILES_MESSAGE)
    labels = np.atleast_1d(labels.tolist() if isinstance(labels, torch.Tensor) else labels)
    if abs(len(labels) - row_count) == 1 and Table in (type(logits), type(table)):
        raise ValueError(
            f"{options.file} has {row_count:,} rows and {path} has {len(labels):,}. If the first "
            f"line of {options.file} was misread, pass --header or --no-header"
        )
    return labels


def _is_header_misdetected(labels: Table, row_count: int, class_names: Sequence[str]) -> bool:
    """Return whether `row_count` contradicts how the first line of `labels` was read."""
    surplus, name = len(labels.frame) - row_count, labels.frame.columns[0]
    if not labels.has_header:  # `Series.to_csv` names its column "0".
        return surplus == 1 and labels.frame.iloc[0].tolist() == ["0"]
    is_label = labels.frame.shape[1] == 1 < len(class_names) and name in class_names
    return labels.row_keys is None and (is_label or (surplus == -1 and name not in TARGET_KEYS))


def _validate_row_alignment(logits: Table, labels: Table | None) -> None:
    """Raise if rows cannot be paired by position with `labels`, or with the output for None."""
    if logits.empty_rows and (labels is None or labels.empty_rows not in ([], logits.empty_rows)):
        raise ValueError(
            f"{logits.path}, data row {logits.empty_rows[0]} is empty. Skipping it would shift the "
            "rows after it: fill it in or remove it"
        )
    key_pairs = {"index": (logits.row_keys, labels and labels.row_keys)} | {
        f"column {name!r}": (logits.frame[name], labels.frame[name])
        for name, dtype in logits.frame.dtypes.items()
        if labels and labels.has_header and name in labels.frame and dtype.kind != "f"
    }
    for description, pair in key_pairs.items():
        first, second = ([] if keys is None else list(map(str, keys)) for keys in pair)
        if first != second and len(set(first)) == len(first) and set(first) == set(second):
            raise ValueError(
                f"the {description} shows that {logits.path} and the labels have the same rows in "
                "different orders. Sort both by it, or remove it to pair rows by position"
            )


def _encode_labels(labels: Any, classes: Sequence[str], options: Options) -> tuple[Any, bool]:
    """Convert `labels` to class indices or other numbers, and return whether they were names."""
    names = () if has_default_names(classes) or options.task in SIGMOID_TASKS else classes
    if labels.size != len(labels) or (labels.dtype.kind in "biuf" and not names):
        return labels, False
    import pandas

    codes, unique_labels = pandas.factorize(labels.ravel(), use_na_sentinel=False)
    texts, path = [str(label).strip() for label in unique_labels], options.labels or options.file
    values = list(map(_parse_value, texts))
    # Names match by value (01 and 1, TRUE and True), unless that would merge two classes.
    get_key: Any = _parse_value if len(set(map(_parse_value, names))) == len(names) else str
    lookup = {get_key(str(options.ignore_index)): options.ignore_index} | {
        get_key(name): index for index, name in enumerate(names)
    }
    indices = [lookup.get(get_key(text)) for text in texts]
    if names and None not in indices:
        are_indices = set(values) <= {*range(len(names)), options.ignore_index}
        spellings = {*map(normalize_name, names), str(options.ignore_index)}
        if are_indices and indices != values and not set(map(normalize_name, texts)) <= spellings:
            raise ValueError(
                f"the labels {format_names(texts)} in {path} could be class indices or the classes "
                f"{format_names(names)}. Spell them as in the header"
            )
        return np.array(indices)[codes], True
    if any(isinstance(value, str) for value in values):
        # Report a label that names no class, preferably one that is not a number either.
        code = max(codes, key=lambda code: (indices[code] is None, type(values[code]) is str))
        raise ValueError(
            f"{path}, data row {np.argmax(codes == code) + 1}: the label {texts[code]!r} is not "
            + (f"one of the class columns {format_names(names)}" if names else "a class index")
        )
    return np.array(values)[codes], False


def _parse_value(text: str) -> float | str:
    """Return the number or Boolean that `text` denotes, or else its normalized form."""
    if NUMBER.fullmatch(text) and text.lower() != "nan":
        return float(text.replace(",", "."))
    return {"false": 0.0, "true": 1.0}.get(text.lower(), normalize_name(text))
