"""Figures and their alignment, for an explanation in a terminal."""

from collections.abc import Iterator, Sequence


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Every column but the last is aligned, so the width of a token never matters."""
    *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    for *figures, text in rows:
        yield "  ".join(["", *map(str.rjust, figures, widths), text]).rstrip(" ")


def figure(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "-inf"
    return f"{value:z.{digits}f}" if abs(value) < 1e6 else f"{value:.1e}"


def percent(share: float) -> str:
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.2%}"
