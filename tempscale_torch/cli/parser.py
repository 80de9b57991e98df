"""Command-line argument parsing."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from .. import __version__

_COMMAND_SUMMARIES = {
    "fit": "fit a scaler, and report the metrics before and after it",
    "evaluate": "report the metrics before and after a saved scaler or a temperature",
    "apply": "write the calibrated probabilities from a saved scaler",
    "explore": "show the effect of temperature and top-p on one row of logits",
}
_REPORTS, _READERS = "fit evaluate", "fit evaluate apply"
_EXCLUSIVE_OPTIONS = ({"method", "cross_validate"}, {"scaler", "temperature"})
_Method = Literal["temperature", "adaptive", "bias", "vector", "matrix"]
_Task = Literal["multiclass", "binary", "multilabel", "causal_lm"]


@dataclass(frozen=True)
class Options:
    """The parsed arguments. An `Annotated` field defines an option: its type, commands and help."""

    command: str
    explicit_names: frozenset[str]  # The fields that were set on the command line.
    file: Path = Path()
    labels: Path | None = None
    output: Path = Path()
    logits: Sequence[float] = ()
    method: Annotated[_Method, "fit", "the calibration method"] = "temperature"
    cross_validate: Annotated[bool, "fit", "compare all methods; --save the best one"] = False
    save: Annotated[Path | None, "fit", "save the scaler as JSON"] = None
    scaler: Annotated[Path | None, "evaluate", "a saved scaler to evaluate"] = None
    temperature: Annotated[float, "evaluate", "a temperature to evaluate"] = 1.0
    max_ece: Annotated[float, "evaluate", "exit with status 3 above this ECE"] = 1.0
    keep_columns: Annotated[Sequence[str], "apply", "columns to copy to the output"] = ()
    probs: Annotated[bool, _READERS, "the values are probabilities"] = False
    logits_key: Annotated[str | None, _READERS, "default: logits, probs or predictions"] = None
    labels_key: Annotated[str | None, _REPORTS, "default: labels, label, target, y, ..."] = None
    weights_key: Annotated[str | None, _REPORTS, "row weights; 0 or False excludes a row"] = None
    columns: Annotated[Sequence[str], _READERS, "the class columns; accepts 'logit_*'"] = ()
    drop: Annotated[Sequence[str], _READERS, "columns to exclude"] = ()
    header: Annotated[bool | None, _READERS, "whether the first line of file is a header"] = None
    separator: Annotated[str | None, _READERS, r"a character, such as ';', ' ' or $'\t'"] = None
    decimal: Annotated[Literal[".", ","], _READERS, "the decimal mark (default: '.')"] = "."
    encoding: Annotated[str, _READERS, "the text encoding (default: UTF-8)"] = "utf-8-sig"
    task: Annotated[_Task, _REPORTS, "the prediction task"] = "multiclass"
    class_dim: Annotated[int, _REPORTS, "the class axis"] = -1
    ignore_index: Annotated[int | None, _REPORTS, "the label of rows to exclude"] = -100
    bins: Annotated[int, _REPORTS, "the number of confidence bins"] = 15
    accuracy: Annotated[float | None, _REPORTS, "select a threshold with this accuracy"] = None
    precision: Annotated[float | None, _REPORTS, "select a threshold with this precision"] = None
    recall: Annotated[float | None, _REPORTS, "select a threshold with this recall"] = None
    level: Annotated[float, _REPORTS, "the confidence level of the threshold"] = 0.95
    json: Annotated[bool, _REPORTS, "print one JSON object instead of a table"] = False
    plot: Annotated[Path | None, _REPORTS, "save the reliability diagram (.png, .pdf)"] = None
    temperatures: Annotated[Sequence[float], "explore", "default: 0.25 to 4"] = (0.25, 0.5, 1, 2, 4)
    target: Annotated[int, "explore", "the target class index (default: 0)"] = 0
    top_p: Annotated[float, "explore", "the probability mass to keep"] = 0.9


def parse_options(argv: Sequence[str] | None) -> Options:
    """Parse `argv`, or `sys.argv` if it is None."""
    parser, arguments = _build_parser(), sys.argv[1:] if argv is None else argv
    if "explore" in arguments[:1]:  # It accepts a list with commas and brackets.
        arguments = re.findall(r"[^\s,\[\]]+", " ".join(arguments))
    # argparse would parse "-1e3" and "-inf" as options, unless a space precedes them.
    values = vars(parser.parse_args([re.sub(r"^-(\.?\d|inf)", r" -\1", arg) for arg in arguments]))
    for names in filter(set(values).issuperset, _EXCLUSIVE_OPTIONS):
        parser.error(f"pass only one of --{' and --'.join(sorted(names))}".replace("_", "-"))
    return Options(**values, explicit_names=frozenset(values))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tempscale", description="Calibrate a model's saved logits.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers, add = parser.add_subparsers(dest="command", required=True), {}
    for command, text in _COMMAND_SUMMARIES.items():
        settings: Any = {"help": text, "description": text, "argument_default": argparse.SUPPRESS}
        add[command] = subparsers.add_parser(command, **settings).add_argument
    add["apply"]("scaler", type=Path, help="a file from fit --save or scaler.save")
    add["apply"]("-o", "--output", type=Path, required=True, help="a table or an .npy file")
    add["explore"]("logits", nargs="+", type=float, help="for example: 2 1 -1")
    for command in _READERS.split():
        add[command]("file", type=Path, help="a table, or .npz, .npy, .pt or .safetensors")
    for command in _REPORTS.split():
        add[command]("labels", type=Path, nargs="?", default=None, help="a file of labels")
    for field in (field for field in fields(Options) if get_origin(field.type) is Annotated):
        value_type, commands, text = get_args(field.type)
        flags = ["-T"] * ("temperature" in field.name) + ["--" + field.name.replace("_", "-")]
        text += f" (default: {field.default})" if field.default and "default" not in text else ""
        for command in commands.split():
            add[command](*flags, help=text, **_get_argument_settings(value_type))
    return parser


def _get_argument_settings(value_type: Any) -> dict[str, Any]:
    """Return the keywords of `add_argument` that parse a `value_type`."""
    settings: dict[Any, dict[str, Any]] = {
        bool: {"action": "store_true"},
        bool | None: {"action": argparse.BooleanOptionalAction},
        Sequence[str]: {"nargs": "+", "metavar": "NAME"},
        Sequence[float]: {"nargs": "+", "type": float, "metavar": "T"},
    }
    members = get_args(value_type) or (value_type,)  # The choices, or a type and perhaps None.
    return settings.get(
        value_type,
        {"choices": members} if get_origin(value_type) is Literal else {"type": members[0]},
    )
