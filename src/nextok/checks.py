"""Checks on the values that callers pass. Each returns the value as a plain Python one."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import NoReturn, TypeVar

from nextok.errors import NextokError, Option

T = TypeVar("T")
Check = Callable[[str, object], T]  # takes the argument's name, for the message


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    """`name` is an option's keyword, or else a phrase such as "The prompt"."""
    subject = Option(name) if name.isidentifier() and name.islower() else name
    raise NextokError(subject, f" must be {wanted}, not {value!r:.60}.")


def suggestion(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    near = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"did you mean {near[0]}?" if near else None


def path_suggestion(missing: Path) -> str | None:
    """Asks about what exists and is spelt like a path, in the first part of it that does not."""
    from difflib import get_close_matches

    with suppress(OSError, ValueError, StopIteration):
        parent = next(filter(Path.is_dir, missing.parents))
        wrong, *rest = missing.relative_to(parent).parts
        paths = {each.name.lower(): each.joinpath(*rest) for each in parent.iterdir()}
        close = get_close_matches(wrong.lower(), paths, n=10)
        if near := [str(paths[name]) for name in close if paths[name].exists()]:
            return f"did you mean {' or '.join(near[:3])}?"
    return None


def integer(least: int, most: float = math.inf) -> Check[int]:
    def check(name: str, value: object) -> int:
        if type(value) is not bool and isinstance(value, Integral) and least <= int(value) <= most:
            return int(value)
        limits = f"from {least:,} to {most:,}" if most < math.inf else f"of at least {least}"
        refuse(name, value, f"an integer {limits}")

    return check


def number(wanted: str, allows: Callable[[float], bool] = math.isfinite) -> Check[float]:
    def check(name: str, value: object) -> float:
        with suppress(OverflowError):  # an integer too large for a float
            if type(value) is not bool and isinstance(value, Real) and allows(float(value)):
                return float(value)
        refuse(name, value, wanted)

    return check


def flag(name: str, value: object) -> bool:
    import numpy as np  # `nextok --help` imports this module

    if not isinstance(value, bool | np.bool_):
        refuse(name, value, "True or False")
    return bool(value)


def optional(check: Check[T], name: str, value: object) -> T | None:
    return None if value is None else check(name, value)
