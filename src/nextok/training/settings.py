"""What a user may set, declared once for Python, the command line and TOML files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from nextok.checks import Check, flag, integer, number, refuse
from nextok.errors import NextokError, Option

DEFAULT_MINUTES = 5.0

_POSITIVE = number("a positive number", lambda value: 0 < value < 1e9)
_NOT_NEGATIVE = number("zero or a positive number", lambda value: 0 <= value < 1e9)
_SHARE = number("at least 0 and below 1", lambda value: 0 <= value < 1)
_SIZE = integer(1, 1 << 20)


def one_of(names: Sequence[str]) -> Check[str]:
    def check(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in names:
            refuse(name, value, f"{', '.join(names[:-1])} or {names[-1]}")
        return value

    return check


def _setting(group: str, check: Check[Any], help: str) -> Any:
    return field(default=None, metadata={"group": group, "check": check, "help": help})


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to `plan`."""

    minutes: float | None = _setting("length", _POSITIVE, "finish in this time (default: 5)")
    steps: int | None = _setting("length", integer(1), "take this many steps: a repeatable run")

    preset: str | None = _setting(
        "shape", one_of(("modern", "classic")), "modern, or classic: the textbook Transformer"
    )
    layers: int | None = _setting("shape", integer(1, 1000), "of each stack")
    width: int | None = _setting("shape", _SIZE, "of the embeddings and hidden vectors")
    heads: int | None = _setting("shape", _SIZE, "of attention")
    ff: int | None = _setting("shape", _SIZE, "the feed-forward width")
    context_length: int | None = _setting("shape", _SIZE, "tokens in a training sequence")
    tied: bool | None = _setting("shape", flag, "use the embeddings as the head's weight")

    batch_size: int | None = _setting("rates", _SIZE, "sequences a step, over all processes")
    accumulate: int | None = _setting("rates", _SIZE, "split each batch so many ways, for memory")
    optimizer: str | None = _setting("rates", one_of(("muon", "adamw")), "muon or adamw")
    learning_rate: float | None = _setting("rates", _POSITIVE, "the peak rate of the matrices")
    warmup: float | None = _setting("rates", _SHARE, "the share of the run in which the rate rises")
    weight_decay: float | None = _setting("rates", _NOT_NEGATIVE, "times the rate, each step")
    clip: float | None = _setting("rates", _NOT_NEGATIVE, "the largest gradient norm; 0 for none")
    dropout: float | None = _setting("rates", _SHARE, "the share of units dropped")
    label_smoothing: float | None = _setting("rates", _SHARE, "the share spread over all tokens")
    mask_rate: float | None = _setting(
        "rates",
        number("above 0 and below 1", lambda value: 0 < value < 1),
        "the share of tokens that BERT predicts",
    )
    shortlist: int | None = _setting(
        "rates",
        integer(0, 1 << 20),
        "sampled softmax always has the commonest N tokens; 0 is exact",
    )
    seed: int | None = _setting("rates", integer(0, 2**63 - 1), "of everything random (default: 0)")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def refuse(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise NextokError(f"{reason}; leave ", Option(name), " out.")


DECLARATIONS = {each.name: each for each in fields(Settings)}


def checked_settings(values: Mapping[str, object]) -> Settings:
    settings = Settings(
        **{
            name: DECLARATIONS[name].metadata["check"](name, value)
            for name, value in values.items()
            if value is not None
        }
    )
    if settings.minutes and settings.steps:
        either = Option("minutes"), " or by ", Option("steps")
        raise NextokError("A run's length is given by ", *either, "; leave one of them out.")
    return settings
