"""argparse, failing in one sentence that names the flag and the remedy."""

import argparse
import glob
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from nextok.checks import suggestion
from nextok.errors import NextokError, notices

# Which values argparse takes for flags (-1e-3) or drops (--stop=--) depends on Python's version.
# So each is passed to it behind a character that no argument can hold.
_VALUE = "\0"
FILES_READ = "files_read"  # among the arguments: the words that flags may have read as files


class Flags:
    """A parser, or one of its groups."""

    def __init__(self, add: Callable[..., argparse.Action], actions: list[argparse.Action]) -> None:
        self._add, self._actions = add, actions

    def add_argument(self, *names: str, **settings: Any) -> None:
        if settings.get("action", "store") == "store":
            settings["action"] = _Once
        if (kind := settings.get("type", str)) in _METAVARS:
            settings.setdefault("metavar", _METAVARS[kind])
        action = self._add(*names, **settings)
        action.type = partial(_converted, action, kind)
        self._actions.append(action)


class Parser(Flags):
    epilog: str | None = None

    def __init__(self, command: str, summary: str) -> None:
        self.command = command
        self._parser = argparse.ArgumentParser(
            f"nextok {command}",
            description=f"{summary[:1].upper()}{summary[1:]}.",
            allow_abbrev=False,  # an abbreviation would break when a flag is added
            exit_on_error=False,
        )
        super().__init__(self._parser.add_argument, [])

    def add_argument_group(self, title: str) -> Flags:
        return Flags(self._parser.add_argument_group(title).add_argument, self._actions)

    @property
    def flags(self) -> dict[str, argparse.Action]:
        return {flag: action for action in self._actions for flag in action.option_strings}

    def parse(self, words: list[str]) -> argparse.Namespace | None:
        """The arguments, or None if the help was asked for and shown."""
        parser, see_help = self._parser, f"see `{self._parser.prog} --help`."
        positionals = [
            {"?": "[{}]", "+": "{}..."}.get(str(action.nargs), "{}").format(action.metavar)
            for action in self._actions
            if not action.option_strings
        ]
        parser.usage = " ".join([parser.prog, *positionals, "[options]"])
        parser.epilog = self.epilog
        required = [action for action in self._actions if action.required]
        for action in required:
            action.required = False  # or argparse would exit, in words of its own
        words = list(self._marked(words))
        try:
            arguments, extras = parser.parse_known_args(words)
        except SystemExit:
            return None
        except argparse.ArgumentError as error:
            raise NextokError(f"{error}; {see_help}") from None
        if extras and re.match("--?[A-Za-z]", flag := extras[0].partition("=")[0]):
            remedy = suggestion(flag, [*self.flags, "--help"]) or see_help
            raise NextokError(f"{parser.prog} has no option {flag:.60}; {remedy}")
        if extras:
            raise NextokError(
                f"Did not expect {extras[0].removeprefix(_VALUE)!r:.60}; put quotes round a text "
                "of several words, and -- before one that starts with a dash."
            )
        if missing := [action for action in required if getattr(arguments, action.dest) is None]:
            raise NextokError(f"{_name(missing[0])} is missing; {see_help}")
        reading = [flag for flag, action in self.flags.items() if "|FILE" in str(action.metavar)]
        if read := [
            value.removeprefix(_VALUE) for flag, value in pairwise(words) if flag in reading
        ]:
            setattr(arguments, FILES_READ, read)
        if sys.platform == "win32":
            for action in self._actions:
                given = getattr(arguments, action.dest, None)
                if given and action.metavar in ("FILE", "CORPUS"):
                    setattr(arguments, action.dest, _expanded(given))
        return arguments

    def _marked(self, words: list[str]) -> Iterator[str]:
        """The words, with `_VALUE` before all but the flags."""
        flags, unread = self.flags, deque(words)
        while unread and (word := unread.popleft()) != "--":
            flag, equals, value = word.partition("=")
            if flag not in flags:
                yield word if _is_flag(word) else _VALUE + word
                continue
            yield flag
            if (action := flags[flag]).nargs == 0:
                if equals:
                    raise NextokError(f"{flag} takes no value; leave out ={value:.60}.")
            elif equals:
                yield _VALUE + value
            elif action.nargs == "?":  # it takes the next word only if that is one of its choices
                chosen = unread and unread[0].lower() in (action.choices or ())
                yield _VALUE + (unread.popleft() if chosen else action.const)
            elif unread and not _is_flag(unread[0]):
                yield _VALUE + unread.popleft()
            else:
                remedy = f"write {_name(action)}=VALUE if that starts with a dash"
                raise NextokError(f"{_name(action)} needs a value; {remedy}.")
        yield from (_VALUE + word for word in unread)


class _Once(argparse.Action):
    """A later number or choice overrides an earlier one. Any other second value would be lost."""

    _earlier: Any = None

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if self._earlier not in (None, value):
            if not (self.choices or isinstance(value, int | float)):
                raise NextokError(
                    f"{parser.prog} takes one {flag}, and got both {self._earlier!r:.60} and "
                    f"{value!r:.60}; keep one."
                )
            notices.warning("%s %s overrides %s.", flag, value, self._earlier)
        self._earlier = value
        setattr(namespace, self.dest, value)


def _expanded(paths: str | list[str]) -> str | list[str]:
    """Windows' shells leave ~ and wildcards to the program. Brackets are part of a name there."""
    if isinstance(paths, str):
        return os.path.expanduser(paths)  # noqa: PTH111 (Path's may raise)
    return [
        match
        for path in map(os.path.expanduser, paths)
        for match in sorted(glob.glob(path.replace("[", "[[]"))) or [path]  # noqa: PTH207
    ]


def _is_flag(word: str) -> bool:
    """A negative number is none, nor is a text with a space."""
    return bool(re.fullmatch(r"-(?!\.?\d)[^ ]+", word.partition("=")[0]))


def _name(action: argparse.Action) -> str:
    return action.option_strings[-1] if action.option_strings else str(action.metavar)


def _converted(action: argparse.Action, convert: Callable[[str], Any], word: str) -> Any:
    try:
        value = convert(word := word.removeprefix(_VALUE))
    except argparse.ArgumentTypeError as error:
        raise NextokError(f"{_name(action)} {error}.") from None
    except ValueError:
        wanted = "a number" if convert is float else "an integer"
        raise NextokError(f"{_name(action)} must be {wanted}, not {word!r:.60}.") from None
    if action.choices and value not in action.choices:
        remedy = f"use one of {', '.join(map(repr, action.choices))}"
        raise NextokError(f"{_name(action)} cannot be {value!r:.60}; {remedy}.")
    return value


def text(word: str) -> str:
    """What the locale could not decode is taken as UTF-8."""
    try:
        return os.fsencode(word).decode() if re.search("[\ud800-\udfff]", word) else word
    except UnicodeError:
        raise argparse.ArgumentTypeError(
            "is not valid UTF-8; convert it, or put it in a file, whose encoding is detected"
        ) from None


_METAVARS = {int: "N", float: "X", text: "TEXT"}
