"""The options that were in force, and why generation ended."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from nextok.decoding.options import DECLARATIONS, Options
from nextok.decoding.request import Request
from nextok.decoding.results import Generation
from nextok.explain.focus import Omissions

MOST_VALUES = 50  # of an option that is a list

_FOR_SAMPLING = "temperature", "top_k", "top_p", "min_p", "temperature_last", "seed"


def search_name(options: Options) -> str:
    if options.num_beams > 1:
        return "sampled_beam" if options.do_sample else "beam"
    return "sampling" if options.do_sample else "greedy"


def describe_options(
    request: Request, origins: Mapping[str, str], omissions: Omissions
) -> dict[str, dict[str, Any]]:
    options = request.options
    if options.seed is None and request.seed is not None:
        options, origins = replace(options, seed=request.seed), {**origins, "seed": "random"}
    unused = {*(() if options.do_sample else _FOR_SAMPLING)}
    unused |= {"early_stopping"} if options.num_beams == 1 else set()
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


def describe_ending(request: Request, generation: Generation) -> dict[str, Any]:
    """The reason, and the token, string or number that goes with it."""
    tokens, options = generation.token_ids, request.options
    if generation.finish_reason == "blocked":
        return {"reason": "blocked", "detail": None}
    if generation.finish_reason == "length":
        if request.limit < options.max_new_tokens:
            return {"reason": "context", "detail": len(request.prompt) + request.limit}
        return {"reason": "max_new_tokens", "detail": request.limit}
    written = b"".join(map(request.tokenizer.piece, tokens)).decode(errors="replace")
    cuts = [
        stop
        for stop in options.stop
        if written.startswith((generation.text + stop, f" {generation.text}{stop}"))
    ]
    if cuts and tokens[-1] not in request.rules.end:
        return {"reason": "stop_string", "detail": min(cuts, key=len)}
    return {"reason": "end_token", "detail": request.tokenizer.label(tokens[-1])}
