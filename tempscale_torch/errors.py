"""Error and warning messages that carry the parameters they name."""

from collections.abc import Callable
from typing import NamedTuple, Self


class Parameter(NamedTuple):
    """A parameter that a message names.

    Attributes:
        name: The keyword, such as "task".
        value: The value that the message suggests, if any.
        python_text: Replaces `name=value` where Python has no such keyword.
    """

    name: str
    value: object = None
    python_text: str = ""

    def __str__(self) -> str:
        keyword = self.name if self.value is None else f"{self.name}={self.value!r}"
        return self.python_text or keyword


class Message(str):
    """The argument of an exception or warning, concatenated from text and `Parameter`s.

    Its string value names the parameters as Python keywords. `cli` calls `format_parameters` to
    name them as command-line options.

    Example:
        >>> message = Message("use ", Parameter("task", "binary"))
        >>> message, message.format_parameters(lambda p: f"--{p.name} {p.value}")
        ("use task='binary'", 'use --task binary')
    """

    parts: tuple[str | Parameter, ...]

    def __new__(cls, *parts: str | Parameter) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(
            item for fragment in parts for item in getattr(fragment, "parts", [fragment])
        )
        return message

    def format_parameters(self, formatter: Callable[[Parameter], str]) -> str:
        """Return the text with each parameter formatted by `formatter`."""
        return "".join(
            fragment if isinstance(fragment, str) else formatter(fragment)
            for fragment in self.parts
        )
