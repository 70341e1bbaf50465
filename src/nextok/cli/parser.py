"""argparse, failing in one sentence, and the types of the values that flags take."""

import argparse
import os
import re
from typing import Any, NoReturn

from nextok.checks import suggestion
from nextok.errors import NextokError, notices

Flags = argparse._ActionsContainer  # a parser, or one of its groups


class _Once(argparse.Action):
    """A later number or choice overrides an earlier one. Any other second value would be lost."""

    _earlier: Any = None

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if self._earlier not in (None, value):
            if not (self.choices or self.type in (integer, number)):
                raise NextokError(
                    f"{parser.prog} takes one {flag}, and got both {self._earlier!r:.60} and "
                    f"{value!r:.60}; keep one."
                )
            notices.warning("%s %s overrides %s.", flag, value, self._earlier)
        self._earlier = value
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, summary: str) -> None:
        super().__init__(
            prog=f"nextok {command}",
            description=f"{summary[:1].upper()}{summary[1:]}.",
            allow_abbrev=False,  # an abbreviation would break when a flag is added
        )
        # Before Python 3.14, argparse takes -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")
        for action in None, "store":
            self.register("action", action, _Once)

    def parse(self, words: list[str]) -> argparse.Namespace | None:
        """The arguments, or None if the help was asked for and shown."""
        positionals = [
            {"?": "[{}]", "+": "{}..."}.get(str(action.nargs), "{}").format(action.metavar)
            for action in self._actions
            if not action.option_strings
        ]
        self.usage = " ".join([self.prog, *positionals, "[options]"])
        try:
            arguments, extras = self.parse_known_args(self._with_bare_values(words))
        except SystemExit:
            return None
        if extras := [word for word in extras if word != "--"]:
            self._refuse_extra(extras[0])
        return arguments

    def error(self, message: str) -> NoReturn:
        remedy = f"see `{self.prog} --help`"
        if match := re.fullmatch(r"argument (?:-\w/)?(\S+): (.*)", message, re.DOTALL):
            name, problem = match.groups()
            if problem == "expected one argument":
                message = f"{name} needs a value"
                remedy = f"write {name}=VALUE if that starts with a dash"
            elif choice := re.fullmatch(r"invalid choice: (.*) \(choose from (.*)\)", problem):
                message, remedy = f"{name} cannot be {choice[1]:.60}", f"use one of {choice[2]}"
            elif problem.startswith("not allowed with argument"):
                message, remedy = f"{name} cannot go with {problem.split()[-1]}", "choose one"
            elif problem.startswith("ignored explicit argument"):
                message = f"{name} takes no value"
            else:  # from one of the types below, which give their own remedy
                raise NextokError(f"{name} {problem}.")
        elif match := re.fullmatch(r"the following arguments are required: (.*)", message):
            message = f"{match[1]} is missing"
        raise NextokError(f"{message}; {remedy}.")

    def _with_bare_values(self, words: list[str]) -> list[str]:
        """A flag whose value is optional takes the next word only if that is one of its choices."""
        words = words.copy()
        for index, (word, following) in enumerate(zip(words, [*words[1:], ""], strict=False)):
            if word == "--":
                break
            action = self._option_string_actions.get(word)
            if action and action.nargs == "?" and following.lower() not in (action.choices or ()):
                words[index] = f"{word}={action.const}"
        return words

    def _refuse_extra(self, word: str) -> NoReturn:
        if not re.match(r"--?[A-Za-z]", word):
            raise NextokError(
                f"Did not expect {word!r:.60}; put quotes round a text of several words, and -- "
                "before one that starts with a dash."
            )
        flag = word.partition("=")[0]
        remedy = suggestion(flag, self._option_string_actions) or f"see `{self.prog} --help`."
        raise NextokError(f"{self.prog} has no option {flag:.60}; {remedy}")


def text(word: str) -> str:
    """What the locale could not decode is taken as UTF-8."""
    try:
        return os.fsencode(word).decode() if re.search("[\ud800-\udfff]", word) else word
    except UnicodeError:
        raise argparse.ArgumentTypeError(
            "is not valid UTF-8; convert it, or put it in a file, whose encoding is detected"
        ) from None


def integer(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be an integer, not {word!r:.60}") from None


def number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number, not {word!r:.60}") from None
