"""From a prompt to its explanation: trace the search, then replay its result in the engine."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nextok.decoding.params import DECLARATIONS, DecodingParams, checked
from nextok.decoding.request import PRIVATE, Generation, Request, Scope
from nextok.decoding.sequence import Sequence
from nextok.decoding.task import JoinedHypothesis
from nextok.engines.protocol import Engine, Feed, top
from nextok.engines.sampler import check_finite
from nextok.errors import NextokError, Option, notices
from nextok.explain.explanation import LISTED_STEPS, Explanation, Omissions, Selection, Step
from nextok.explain.replay import Replay, inspect, labelled
from nextok.explain.trace import PADDING_STAGE, BeamTree, StepTrace, Tracer
from nextok.runtime import Runtime, require_one
from nextok.spec import Recurrent, Transformer

MAX_SEQUENCES = 64
MAX_INPUT = 1024  # tokens shown of a prompt's end, or a source's start
MAX_VALUES = 50  # of an option that is a list

_FOR_SAMPLING = "temperature", "top_k", "top_p", "min_p", "temperature_last", "seed"

Facts = dict[str, Any]  # the keys of `Explanation.to_dict` beside the generation and the steps


def explain(
    runtime: Runtime,
    prompt: object,
    options: Mapping[str, object],
    top: object = 10,
    layers: object = None,
    steps: object = None,
    scope: Scope = PRIVATE,
) -> Explanation:
    require_one("explain", prompt)
    selection = Selection.checked(top, layers, steps, _depth(runtime.engine))
    given = checked(options)
    if not runtime.can("generate"):
        if name := next(iter(given), None):
            raise NextokError(Option(name), f" must be left out: {runtime.name} does not generate.")
        return _explain_masks(runtime, prompt, selection)
    request = runtime.request(prompt, given, scope=scope)
    if (count := request.num_sequences) > MAX_SEQUENCES:
        raise NextokError(
            f"explain follows at most {MAX_SEQUENCES} sequences, not {count:,}; lower ",
            Option("num_beams" if request.options.num_beams > 1 else "num_return_sequences"),
            ".",
        )
    origins = runtime.generation_config.origins(given, len(request.prompt))
    if request.paragraph:
        return _explain_paragraph(runtime, request, origins, selection)
    tracer = Tracer(selection)
    generation = runtime.run(request, tracer)
    return Explanation(generation, *_describe_run(runtime, request, origins, tracer, generation))


def _describe_run(
    runtime: Runtime,
    request: Request,
    origins: Mapping[str, str],
    tracer: Tracer,
    generation: Generation,
) -> tuple[list[Step], Facts]:
    tokenizer, omissions = runtime.tokenizer, Omissions()
    source, prompt = request.source, request.prompt
    winner, count = tracer.winner(generation), len(generation.token_ids)
    steps: list[Step] = winner.notes[:] if winner else []
    fed = prompt + generation.token_ids[: len(steps) - 1]
    replay = Replay(source, prompt, fed, steps, tokenizer, tracer.selection, omissions)
    steps, facts = _describe_model(runtime, replay)
    omissions.note("source", MAX_INPUT, len(source))
    omissions.note("prompt", MAX_INPUT, len(prompt))
    omissions.note("candidates", sum(bool(step.candidates) for step in steps), len(steps))
    blocked = steps[count] if len(steps) > count else None
    return steps[:count], facts | {
        "search": _search_name(request.options),
        "options": _describe_options(request, origins, omissions),
        "source": labelled(tokenizer, source, range(len(source))[:MAX_INPUT]),
        "prompt": labelled(tokenizer, prompt, range(len(prompt))[-MAX_INPUT:]),
        "ending": _describe_ending(request, winner) | {"step": blocked},
        **tracer.tree.describe(tokenizer, omissions),
    }


def _explain_paragraph(
    runtime: Runtime, request: Request, origins: Mapping[str, str], selection: Selection
) -> Explanation:
    """Every sentence's steps, as one sequence. Attention and beams are the first sentence's."""
    for notice in (*request.notices, "The attention and beams shown are the first sentence's."):
        notices.warning(notice)
    ranks = range(request.options.num_return_sequences)
    joined = [JoinedHypothesis(request, rank) for rank in ranks]
    facts: Facts = {}
    source: list[int] = []
    steps: list[Step] = []
    sentences = 0
    for sentence in replace(request, notices=()).sentences():
        result = runtime.run(sentence, tracer := Tracer(selection))
        if not joined[0].finish_reason:
            own_steps, own = _describe_run(runtime, sentence, origins, tracer, result)
            facts = (facts or own) | {"ending": own["ending"]}
            steps += _renumbered(own_steps, steps)
            source += sentence.source
            sentences += 1
        for each in joined:
            each.add(result)
        if all(each.finish_reason for each in joined):
            break
        selection = replace(selection, layers=[], steps=None)
    omissions = Omissions()
    omissions.note("sentences", 1, sentences)
    omissions.note("source", MAX_INPUT, len(source))
    omissions.note("candidates", sum(bool(step.candidates) for step in steps), len(steps))
    facts["source"] = labelled(runtime.tokenizer, source, range(len(source))[:MAX_INPUT])
    facts["omitted"] |= omissions
    return Explanation(request.output([each.hypothesis() for each in joined]), steps, facts)


def _renumbered(steps: list[Step], before: list[Step]) -> list[Step]:
    count, total = len(before), before[-1].total if before else 0.0
    moved = [
        replace(step, index=index, position=count + step.position, total=total + step.total)
        for index, step in enumerate(steps, count)
    ]
    return [
        replace(step, stages=[], candidates=[]) if count and step.index >= LISTED_STEPS else step
        for step in moved
    ]


def _explain_masks(runtime: Runtime, text: object, selection: Selection) -> Explanation:
    """For an encoder. Each mask is a step, which takes its best token."""
    engine, tokenizer = runtime.engine, runtime.tokenizer
    tokens = runtime.prompts.encode(text, truncate=None)
    masks = runtime.mask_positions(tokens) if runtime.kind == "masked" else []
    steps: list[Step] = []
    rows = engine.step([Feed(engine.open(), tokens, masks)]) if masks else []
    for position, logits in zip(masks, rows, strict=True):
        trace = StepTrace(check_finite(logits))
        logits.values[list(runtime.token_config.missing)] = -np.inf
        trace.add_scores(PADDING_STAGE, logits.values)
        best = top(logits.values, 1)[0]
        steps.append(trace.step(best, position, steps, selection.top, tokenizer))
    replay = Replay([], tokens, tokens, steps, tokenizer, selection, Omissions())
    steps, facts = _describe_model(runtime, replay)
    prompt = labelled(tokenizer, tokens, range(len(tokens)))
    facts |= {"search": None, "options": {}, "source": [], "prompt": prompt}
    facts |= {"ending": None, **BeamTree().describe(tokenizer, replay.omissions)}
    return Explanation(None, steps, facts)


def _describe_model(runtime: Runtime, replay: Replay) -> tuple[list[Step], Facts]:
    """The steps, with whatever the engine adds to them, and the facts about the network."""
    count = len(replay.steps)
    if replay.selection.steps and not replay.selection.chosen_steps(count):
        notices.warning("The steps in %s all lie beyond the last of %d.", Option("steps"), count)
    steps, inside = inspect(runtime.engine, replay)
    path = Path(runtime.name)  # a page is for sharing, and its author's folders are not
    name = path.name if path.is_absolute() else runtime.name
    model = {"name": name, "kind": runtime.kind, "vocab_size": runtime.engine.vocab_size}
    return steps, {"model": model, "inside": inside, "omitted": replay.omissions}


def _depth(engine: Engine) -> int:
    """The layers of its deepest stack."""
    if isinstance(spec := getattr(engine, "spec", None), Transformer):
        return max(stack.layers for stack in spec.stacks.values())
    return spec.layers if isinstance(spec, Recurrent) else 0


def _search_name(options: DecodingParams) -> str:
    if options.num_beams > 1:
        return "sampled_beam" if options.do_sample else "beam"
    return "sampling" if options.do_sample else "greedy"


def _describe_options(
    request: Request, origins: Mapping[str, str], omissions: Omissions
) -> dict[str, dict[str, Any]]:
    options = request.options
    if options.seed is None and request.seed is not None:
        options, origins = replace(options, seed=request.seed), {**origins, "seed": "random"}
    unused = _unused(request)
    described = {}
    for name in DECLARATIONS:
        if name == "speculate":  # it explains nothing, since it changes no token
            continue
        value = getattr(options, name)
        if isinstance(value, tuple):
            omissions.note(name, MAX_VALUES, len(value))
            value = list(value[:MAX_VALUES])
        elif isinstance(value, Mapping) and name != "json_schema":  # part of one would mislead
            omissions.note(name, MAX_VALUES, len(value))
            value = {str(token): bias for token, bias in islice(value.items(), MAX_VALUES)}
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
    if not options.callable_tools:
        unused.add("tools" if options.tools else "tool_choice")
    if not options.callable_tools or options.named_tool:
        unused.add("parallel_tool_calls")
    return unused


def _describe_ending(request: Request, winner: Sequence | None) -> dict[str, Any]:
    """The reason, and the token, string or number that goes with it."""
    ends = request.token_config.eos
    if (
        winner and winner.stop and winner.token_ids[-1] not in ends
    ):  # even if it cut a grammar short
        return {"reason": "stop_string", "detail": winner.stop.string}
    if winner is None or winner.finish_reason == "length":
        if request.max_tokens < request.options.max_new_tokens:
            return {"reason": "context", "detail": len(request.prompt) + request.max_tokens}
        return {"reason": "max_new_tokens", "detail": request.max_tokens}
    if len(winner.notes) > len(winner.token_ids):  # its last step found no token
        return {"reason": "blocked", "detail": None}
    last = winner.token_ids[-1]
    reason = "end_token" if last in ends else "grammar_complete"
    if winner.finish_reason == "blocked":  # by a token that the checkpoint forced
        reason = "grammar_broken"
    return {"reason": reason, "detail": request.tokenizer.label(last)}
