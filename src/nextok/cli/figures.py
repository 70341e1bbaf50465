"""A score's figures, and the surprisal of its tokens or words, as fields and for reading."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from nextok.cli.report import Columns, quoted
from nextok.files.output import Output, harmless
from nextok.scoring.results import Score, Surprisal

Unit = Literal["tokens", "words"]

FIGURES = "logprob", "count", "perplexity", "bits_per_char", "bits_per_byte", "unknown"
_SPAN_FIELDS = "token_id", "text", "start", "end", "logprob", "bits"
PSEUDO = "pseudo-log-likelihood, which does not compare with a true log-probability"

# From each number of bits upwards. Backgrounds show a space too, and suit light and dark themes.
_SHADES = {
    0: "",
    3: "black on color(230)",
    6: "black on color(222)",
    10: "black on color(215)",
    15: "black on color(203)",
}


def figures(score: Score) -> dict[str, Any]:
    return {name: getattr(score, name) for name in (*FIGURES, "pseudo")}


def column_prefixes(columns: list[str]) -> list[str]:
    return [f"{column}_" for column in columns] if len(columns) > 1 else [""]


def span_names(entropy: bool) -> list[str]:
    return [*_SPAN_FIELDS, *["entropy", "rank"] * entropy]


def span_fields(span: Surprisal, entropy: bool, offset: int = 0) -> dict[str, Any]:
    values = {name: getattr(span, name) for name in span_names(entropy)}
    return values | {"start": span.start + offset, "end": span.end + offset}


def rounded(value: float | None, digits: int) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.{digits}f}" if abs(value) < 1e9 else f"{value:.3g}"


def readable(score: Score) -> dict[str, str]:
    kind = "pseudo-" if score.pseudo else ""
    unknown = f" ({score.unknown:,} unknown)" if score.unknown else ""
    return {
        "pseudo-log-likelihood" if score.pseudo else "log-probability": rounded(score.logprob, 3),
        "tokens scored": f"{score.count:,}{unknown}",
        f"{kind}perplexity": rounded(score.perplexity, 2),
        "bits per character": rounded(score.bits_per_char, 3),
        "bits per byte": rounded(score.bits_per_byte, 3),
    }


class SpanTable:
    """A row for each token or word. On a terminal the text is shaded by its surprisal."""

    def __init__(self, output: Output, unit: Unit, entropy: bool) -> None:
        self._output, self._entropy = output, entropy
        self._columns = Columns("start", "end", "bits", *["entropy", "rank"] * entropy, unit[:-1])
        self._painter = Painter() if output.is_terminal else None
        self._heading = self._columns.heading

    def add(self, spans: Sequence[Surprisal], offset: int) -> None:
        self._output.emit(self._heading)
        self._heading = ""
        rows = [self._row(span, offset) for span in spans]
        pieces = [
            piece
            for row, span in zip(rows, spans, strict=True)
            for piece in ((f"{row[:-1]}  ", None), (quoted(span.text), span.bits), ("\n", None))
        ]
        if self._painter:
            self._painter.paint(pieces)
        else:
            self._output.emit("".join(text for text, _ in pieces))

    def _row(self, span: Surprisal, offset: int) -> str:
        cells = [span.start + offset, span.end + offset, rounded(span.bits, 2)]
        cells += [rounded(span.entropy, 2), rounded(span.rank, 0)] * self._entropy
        return self._columns.row([*cells, ""])


class Painter:
    """Shades text on the terminal."""

    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(soft_wrap=True)

    @property
    def has_colour(self) -> bool:
        return bool(self._console.color_system) and not self._console.no_color

    def paint(self, pieces: Iterable[tuple[str, float | None]]) -> None:
        """Each piece is a text and its bits."""
        from rich.text import Text

        styled = [(harmless(text), _shade(bits or 0)) for text, bits in pieces]
        self._console.print(Text.assemble(*styled), end="")

    def paint_text(self, score: Score, unit: Unit) -> None:
        """The scored text itself. Tokens that share a character share their shade."""
        text, done = score._text, 0
        pieces: list[tuple[str, float | None]] = []
        for span in getattr(score, unit):
            if span.start < done:
                shown, bits = pieces.pop()
                pieces.append((shown + text[done : span.end], (bits or 0) + (span.bits or 0)))
            else:
                pieces.append((text[done : span.end], span.bits))
            done = max(done, span.end)
        self.paint([*pieces, (text[done:], None)])

    def paint_key(self) -> None:
        shades = [(f" {bits}+ ", bits) for bits in _SHADES]
        self.paint([("Surprisal in bits:", None), *shades, ("\n", None)])


def _shade(bits: float) -> str:
    return next((style for least, style in reversed(_SHADES.items()) if bits >= least), "")
