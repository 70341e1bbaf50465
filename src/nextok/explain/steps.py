"""What is known of the choice of one token."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stage:
    name: str  # "model" first, then the penalties, bans and filters in the order they ran
    remaining: int  # tokens that can still be chosen
    entropy: float  # of the distribution over them, in nats


@dataclass(frozen=True)
class Contender:
    """A candidate, with its logit and its probability after each of its step's stages."""

    token_id: int
    text: str
    logits: list[float]
    probabilities: list[float]
    removed_by: str | None  # the name of a stage


@dataclass(frozen=True)
class Guess:
    """What the head makes of the vector that leaves a layer."""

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
    candidates: list[Contender] = field(repr=False)
    guesses: list[Guess] = field(default_factory=list, repr=False)
    lookups: list[Lookup] = field(default_factory=list, repr=False)
