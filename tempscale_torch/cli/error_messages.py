"""One-line diagnostics that name command-line options instead of Python parameters."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import Message, Parameter
from .parser import Options

_OPTION_NAMES = {"n_bins": "bins", "sample_weight": "weights_key"}


class ReadError(ValueError):
    """An input file cannot be read. `translate_read_errors` adds its path."""


def print_diagnostic(severity: str, error: BaseException | str) -> None:
    """Print an exception or a message, with any notes, as one line on standard error."""
    text, message = str(error), next(iter(getattr(error, "args", ())), error)
    if isinstance(message, Message):
        text = message.format_parameters(_format_parameter)
    elif isinstance(error, ModuleNotFoundError) and error.name:
        text = f"a required package is missing: pip install {error.name.partition('.')[0]}"
    elif is_out_of_memory(error):
        text = "the data does not fit in memory. An .npy file is memory-mapped and needs less"
    text = ". ".join([text, *getattr(error, "__notes__", ())])
    print(f"tempscale: {severity}:", *text.split(), file=sys.stderr)


def _format_parameter(parameter: Parameter) -> str:
    """Format `parameter` as its option, or as Python text if no such option exists."""
    name = _OPTION_NAMES.get(parameter.name, parameter.name)
    option = f"--{name.replace('_', '-')}" + f" {parameter.value}" * (parameter.value is not None)
    option += ", or the logits if the scaler was fitted on logits" * (name == "probs")
    return option if name in Options.__dataclass_fields__ else str(parameter)


def format_names(names: Iterable[str]) -> str:
    """Format the first 8 of `names` as a comma-separated list."""
    return ", ".join((texts := list(map(repr, names)))[:8]) + ", ..." * (len(texts) > 8)


def is_out_of_memory(error: BaseException | str) -> bool:
    """Return whether `error` is an allocation failure, which each library reports differently."""
    pattern = "(?i)allocate memory|not enough memory|bad_alloc|C error: out of memory"
    return isinstance(error, MemoryError) or bool(re.search(pattern, str(error)))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert a loader's exception to a ValueError, omitting any advice to load unsafely."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError) or is_out_of_memory(error):
            raise
        expected = "JSON Lines (lines=True)" if ".json" in path.suffixes else path.suffix or "text"
        cause = f"it is truncated, damaged or not {expected} ({error})"
        if isinstance(error, ReadError) or getattr(error, "errno", None):
            cause = getattr(error, "strerror", str(error))
        elif isinstance(error, UnicodeError) or type(error) is LookupError:
            cause = (
                "it is not text in the expected encoding. Pass --encoding, such as cp1252 or "
                "utf-16. A binary file needs its format's suffix; export a spreadsheet as CSV"
            )
        elif re.search("(?i)pickl|objects", repr(error)):
            cause = "it is damaged or contains pickled objects, which could execute code"
        raise ValueError(f"cannot read {path}: {cause}") from None
