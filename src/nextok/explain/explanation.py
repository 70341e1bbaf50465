"""What `Model.explain` returns, how much of a run it holds, and its JSON and HTML forms."""

import html
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import islice
from string import Template
from typing import Any, Self

import numpy as np

from nextok.checks import integer, refuse
from nextok.decoding.params import part_of
from nextok.decoding.request import Candidate, Generation

MAX_CANDIDATES = 100
MAX_INDICES = 256  # of layers, or of steps

# Unless the caller chooses:
FIRST_STEPS, LAST_STEPS = 32, 16  # are looked into
LISTED_STEPS = 512  # have their candidates, as well as those
LAYERS = 32

# The parts of the page, in page/.
_PANELS = "text", "candidates", "beams", "lookups", "guesses", "attention", "path", "options"
_STYLES = "theme", "layout", "heatmap", *_PANELS
# They share one scope, in this order.
_SHARED = "dom", "english", "chinese", "language", "format", "characters", "heatmap"
_SCRIPTS = *_SHARED, *_PANELS, "view"


@dataclass(frozen=True)
class Stage:
    name: str  # "model" first, then the penalties, bans and filters in the order they ran
    remaining: int  # tokens that can still be chosen
    entropy: float  # of the distribution over them, in nats
    removed: int = 0  # tokens that could be chosen before it, and not after
    # The likeliest of those, with their probabilities before it.
    best_removed: list[Candidate] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class StepCandidate:
    """A candidate, with its logit and its probability after each of its step's stages."""

    token_id: int
    text: str
    logits: list[float]
    probabilities: list[float]
    removed_by: str | None  # the name of a stage


@dataclass(frozen=True)
class Guess:
    """The logit lens: what the head makes of the vector that leaves a layer."""

    layer: int
    token_id: int
    text: str
    probability: float
    chosen_probability: float | None  # of the token that the step chose
    chosen_rank: int | None  # 1 for the likeliest


@dataclass(frozen=True)
class Lookup:
    """An n-gram that was looked for: the chosen token after this context."""

    context: list[str]
    logprob: float | None  # None if the model lacks the n-gram
    backoff: float | None  # then the log of the context's weight; None if it lacks that too


@dataclass(frozen=True)
class Step:
    index: int
    position: int  # of the token, or mask, whose vector made the prediction
    token_id: int | None  # None if every token was forbidden
    text: str
    logprob: float  # the model's own, before any option; natural log
    total: float  # the sum of the log-probabilities so far
    entropy: float  # of the model's own distribution, in nats
    stages: list[Stage] = field(repr=False)
    candidates: list[StepCandidate] = field(repr=False)
    guesses: list[Guess] = field(default_factory=list, repr=False)
    lookups: list[Lookup] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Explanation:
    """docs/explain.md describes every field. In a notebook it shows itself as the page."""

    generation: Generation | None  # None for a model that does not generate
    steps: list[Step] = field(repr=False)  # one for each new token, or each mask
    _facts: dict[str, Any] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as strict JSON holds it: a figure that is not finite is None."""
        return dict(json.loads(self._json()))

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        data = self._json().replace("<", "\\u003c")  # so that no text can end its element
        page = Template(page_file("index.html"))
        return page.substitute(style=page_style(), script=page_script(), data=data)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe title="nextok explain" sandbox="allow-scripts" '
            f'style="width: 100%; height: 800px; border: 0; resize: vertical" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe>'
        )

    def _json(self) -> str:
        facts = {"generation": self.generation, "steps": self.steps, **self._facts}
        # The largest part by far is known to be plain and finite already.
        plain = {key: value if key == "inside" else _plain(value) for key, value in facts.items()}
        return json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _plain(value: Any) -> Any:
    """With dataclasses as dicts, and None for a figure that is not finite."""
    return json.loads(json.dumps(value, default=vars), parse_constant=lambda _: None)


@cache
def page_style() -> str:
    return "\n".join(page_file("styles", f"{name}.css") for name in _STYLES)


@cache
def page_script() -> str:
    """It defines one global, `nextok`; see the end of view.js."""
    body = "\n".join(page_file("scripts", f"{name}.js") for name in _SCRIPTS)
    return f'(() => {{\n"use strict";\n{body}}})();\n'


def page_file(*path: str) -> str:
    return files("nextok.explain").joinpath("page", *path).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Selection:
    """The arguments of `explain` that say how much to keep. None leaves that to the defaults."""

    top: int
    layers: list[int] | None
    steps: list[int] | None

    @classmethod
    def checked(cls, top: object, layers: object, steps: object, depth: int) -> Self:
        """`depth` is how many layers the model has."""
        top = integer(1, MAX_CANDIDATES)("top", top)
        selection = cls(top, _indices("layers", layers), _indices("steps", steps))
        if selection.layers and selection.layers[-1] >= depth:
            wanted = f"from 0 to {depth - 1}" if depth else "left out for a model that has none"
            refuse("layers", selection.layers[-1], wanted)
        return selection

    def chosen_steps(self, count: int) -> list[int]:
        if self.steps is not None:
            return [step for step in self.steps if step < count]
        return [step for step in range(count) if not FIRST_STEPS <= step < count - LAST_STEPS]

    def chosen_layers(self, count: int) -> list[int]:
        if self.layers is not None:
            return [layer for layer in self.layers if layer < count]
        return spread(range(count), LAYERS)


def _indices(name: str, value: object) -> list[int] | None:
    if value is None:
        return None
    if isinstance(value, np.ndarray):
        value = value.tolist()
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    values = list(islice(value, MAX_INDICES + 1)) if many else [value]  # type: ignore[call-overload]
    if len(values) > MAX_INDICES:
        refuse(name, value, f"at most {MAX_INDICES} numbers")
    return sorted({part_of("Each of ", integer(0))(name, each) for each in values})


def spread(items: Sequence[int], count: int) -> list[int]:
    """At most `count` of the items, evenly spaced, with the last and if possible the first."""
    if len(items) <= count:
        return list(items)
    return [items[round(index)] for index in np.linspace(len(items) - 1, 0, count)[::-1]]


class Omissions(dict[str, dict[str, int]]):
    """For each kind of thing that was cut short, how many are shown and how many there were."""

    def note(self, what: str, shown: int, total: int) -> None:
        if shown < total:
            self.setdefault(what, {"shown": shown, "total": total})
