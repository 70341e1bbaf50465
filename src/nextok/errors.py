"""How nextok speaks to its user: one exception, and a logger for notices.

Python, the command line and the server each spell an option in their own way. So a message holds
an `Option`, and whichever of them shows it says how it is spelled.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

notices = logging.getLogger("nextok")  # an `Option` goes among a notice's arguments


@dataclass(frozen=True)
class Option:
    """An option that a message names, by its keyword, perhaps with a value that it suggests."""

    name: str
    value: object = None

    def __str__(self) -> str:
        if self.value is None:
            return self.name
        quote = '"' * isinstance(self.value, str)
        return f"{self.name}={quote}{self.value}{quote}"


class NextokError(Exception):
    """A failure that input caused. The message names the cause and the remedy.

    It is given in parts: `NextokError("It does not fit; use ", Option("precision", "int8"), ".")`.
    """

    def __init__(self, *parts: str | Option) -> None:
        super().__init__(*parts)

    def __str__(self) -> str:
        return self.spelled(str)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def spelled(self, spell: Callable[[Option], str]) -> str:
        return "".join(spell(part) if isinstance(part, Option) else part for part in self.args)

    @property
    def options(self) -> list[str]:
        """The keywords that the message names. The first is to blame."""
        return [part.name for part in self.args if isinstance(part, Option)]

    def prefixed(self, preface: str) -> Self:
        """The same error, after words that say where it arose."""
        return type(self)(preface, *self.args)


class ContextOverflow(NextokError):
    """An input is longer than the model can take."""


class ModelFault(NextokError):
    """The model failed on a request that was in order."""
