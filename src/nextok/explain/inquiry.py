"""From a request, or a text with masks, to its explanation."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nextok.decoding.request import Generation, Request
from nextok.engines.protocol import NOT_FINITE, Feed, top
from nextok.errors import ModelFault, NextokError, notices
from nextok.explain.explanation import Explanation
from nextok.explain.focus import MOST_SEQUENCES, Focus, Omissions
from nextok.explain.recorder import Recorder
from nextok.explain.replay import Replay, labelled
from nextok.explain.settings import describe_ending, describe_options, search_name
from nextok.explain.steps import Step
from nextok.explain.subject import Subject
from nextok.explain.trail import ROUTINE, Trail

MOST_INPUT = 1024  # tokens shown of a prompt's end, or a source's start


class Inquiry:
    """Run `request` with `recorder` as its observer, and give its result to `explanation`."""

    def __init__(
        self, subject: Subject, focus: Focus, request: Request, origins: Mapping[str, str]
    ) -> None:
        if request.num_sequences > MOST_SEQUENCES:
            raise NextokError(
                f"explain follows at most {MOST_SEQUENCES} sequences, "
                f"not {request.num_sequences:,}; use fewer beams or samples."
            )
        self._subject, self._focus, self._origins = subject, focus, origins
        self.recorder = Recorder(focus)
        self.request = request

    def explanation(self, generation: Generation) -> Explanation:
        request, tokenizer, omissions = self.request, self._subject.tokenizer, Omissions()
        winner, count = self.recorder.winner(generation), len(generation.token_ids)
        steps: list[Step] = winner.notes[:] if winner else []
        source, prompt = request.source, request.prompt
        read = prompt + generation.token_ids[: len(steps) - 1]
        replay = Replay(source, prompt, read, steps, tokenizer, self._focus, omissions)
        steps, facts = _study(self._subject, replay)
        omissions.note("source", MOST_INPUT, len(source))
        omissions.note("prompt", MOST_INPUT, len(prompt))
        omissions.note("candidates", sum(bool(step.candidates) for step in steps), len(steps))
        blocked = steps[count] if len(steps) > count else None
        facts |= {
            "search": search_name(request.options),
            "options": describe_options(request, self._origins, omissions),
            "source": labelled(tokenizer, source, range(len(source))[:MOST_INPUT]),
            "prompt": labelled(tokenizer, prompt, range(len(prompt))[-MOST_INPUT:]),
            "ending": describe_ending(request, winner) | {"step": blocked},
            "beams": self.recorder.tree.describe(tokenizer, omissions),
        }
        return Explanation(generation, steps[:count], facts)


def explain_text(
    subject: Subject, focus: Focus, tokens: list[int], masks: list[int], missing: tuple[int, ...]
) -> Explanation:
    """For a model that reads a text whole. Each mask is a step, which takes its best token."""
    engine, tokenizer = subject.engine, subject.tokenizer
    steps: list[Step] = []
    rows = engine.step([Feed(engine.open(), tokens, masks)]) if masks else []
    for position, logits in zip(masks, rows, strict=True):
        if math.isnan(logits.normaliser):
            raise ModelFault(NOT_FINITE)
        trail = Trail(logits)
        logits.values[list(missing)] = -np.inf
        trail.rescored(ROUTINE, logits.values)
        steps.append(trail.step(top(logits.values, 1)[0], position, steps, focus.top, tokenizer))
    steps, facts = _study(subject, Replay([], tokens, tokens, steps, tokenizer, focus, Omissions()))
    facts |= {
        "search": None,
        "options": {},
        "source": [],
        "prompt": labelled(tokenizer, tokens, range(len(tokens))),
        "ending": None,
        "beams": [],
    }
    return Explanation(None, steps, facts)


def _study(subject: Subject, replay: Replay) -> tuple[list[Step], dict[str, Any]]:
    count = len(replay.steps)
    if replay.focus.steps and not replay.focus.chosen_steps(count):
        notices.warning("The steps chosen all lie beyond the last; there were %d.", count)
    steps, inside = subject.look_inside(replay)
    return steps, {
        "model": subject.describe(),
        "inside": inside,
        "omitted": replay.omissions.counts,
    }
