"""The options that were in force, and why generation ended."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from nextok.decoding.params import DECLARATIONS, DecodingParams
from nextok.decoding.request import Request
from nextok.decoding.sequence import Sequence
from nextok.explain.focus import Omissions

MOST_VALUES = 50  # of an option that is a list

_FOR_SAMPLING = "temperature", "top_k", "top_p", "min_p", "temperature_last", "seed"


def search_name(options: DecodingParams) -> str:
    if options.num_beams > 1:
        return "sampled_beam" if options.do_sample else "beam"
    return "sampling" if options.do_sample else "greedy"


def describe_options(
    request: Request, origins: Mapping[str, str], omissions: Omissions
) -> dict[str, dict[str, Any]]:
    options = request.options
    if options.seed is None and request.seed is not None:
        options, origins = replace(options, seed=request.seed), {**origins, "seed": "random"}
    unused = _unused(request)
    described = {}
    for name in DECLARATIONS:
        value = getattr(options, name)
        if isinstance(value, tuple):
            omissions.note(name, MOST_VALUES, len(value))
            value = list(value[:MOST_VALUES])
        elif isinstance(value, Mapping):
            omissions.note(name, MOST_VALUES, len(value))
            value = {str(token): bias for token, bias in islice(value.items(), MOST_VALUES)}
        elif callable(value):
            value = getattr(value, "__name__", type(value).__name__)
        described[name] = {"value": value, "origin": origins[name], "used": name not in unused}
    return described


def _unused(request: Request) -> set[str]:
    options = request.options
    unused: set[str] = set() if options.do_sample else {*_FOR_SAMPLING}
    if options.temperature == 0:  # which is what makes the search greedy
        unused.discard("temperature")
    if options.num_beams == 1:
        unused.add("early_stopping")
    if request.num_sequences == 1:  # there is nothing to rank
        unused.add("length_penalty")
    return unused


def describe_ending(request: Request, winner: Sequence | None) -> dict[str, Any]:
    """The reason, and the token, string or number that goes with it."""
    if winner is None or winner.finish_reason == "length":
        if request.max_tokens < request.options.max_new_tokens:
            return {"reason": "context", "detail": len(request.prompt) + request.max_tokens}
        return {"reason": "max_new_tokens", "detail": request.max_tokens}
    if winner.finish_reason == "blocked":
        return {"reason": "blocked", "detail": None}
    if winner.stop and winner.token_ids[-1] not in request.token_config.eos:
        return {"reason": "stop_string", "detail": winner.stop.string}
    return {"reason": "end_token", "detail": request.tokenizer.label(winner.token_ids[-1])}
