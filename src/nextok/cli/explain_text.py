"""An explanation as tables for a terminal. Every token is quoted, with its controls escaped."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nextok.cli.explain_inside import inside_step, path
from nextok.cli.explain_tables import figure, percent, table
from nextok.cli.messages import counted
from nextok.cli.report import quoted

Facts = dict[str, Any]  # of `Explanation.to_dict`, or a part of it

DETAILED_STEPS = 4  # unless --steps chooses

_SEARCHES = {
    "greedy": "greedy search",
    "sampling": "sampling",
    "beam": "beam search",
    "sampled_beam": "sampled beam search",
}
_ORIGINS = {
    "caller": "given",
    "checkpoint": "from the checkpoint",
    "implied": "follows from the others",
    "random": "picked at random",
}
_ENDINGS = {
    "end_token": "the end token {} was chosen",
    "stop_string": "the text reached the stop string {}",
    "max_new_tokens": "it reached --max-new-tokens {}",
    "context": "the model's context of {} tokens is full",
    "blocked": "the options forbid every token",
}
_OMITTED = {
    "prompt": "prompt tokens",
    "source": "source tokens",
    "candidates": "steps' candidates",
    "positions": "positions inside the network",
    "source_positions": "positions inside the encoder",
    "layers": "layers",
    "attention_layers": "layers' attention",
    "keys": "attended tokens",
    "source_keys": "attended source tokens",
    "beam_steps": "steps' beams",
    "beam_offers": "beam continuations",
}


def describe(facts: Facts, chosen: list[int] | None) -> str:
    """Details first, so that the summary is what stays on the screen."""
    blocked = facts["ending"] and facts["ending"]["step"]
    steps = [*facts["steps"], *([blocked] if blocked else [])]
    if chosen is None:
        detailed = [step for step in steps if step["index"] < DETAILED_STEPS or step is blocked]
    else:
        detailed = [steps[index] for index in chosen if index < len(steps)]
    sections = [
        _heading(facts),
        path(facts, detailed[0] if detailed else None),
        *(_step(facts, step) for step in detailed),
        _summary(facts),
        _ending(facts, len(detailed), len(steps)),
    ]
    return "\n".join(filter(None, ("".join(f"{line}\n" for line in lines) for lines in sections)))


def _heading(facts: Facts) -> Iterator[str]:
    model, search = facts["model"], _SEARCHES.get(facts["search"])
    yield f"{quoted(model['name'])[1:-1]} ({model['kind']})" + (f", {search}" if search else "")
    name = "source" if facts["source"] else "prompt"
    yield f"{name.capitalize()}: {' '.join(quoted(token['text']) for token in facts[name])}"
    for name, option in facts["options"].items():
        if origin := _ORIGINS.get(option["origin"]):
            value = option["value"]
            if isinstance(value, dict):  # a bias is None for minus infinity
                value = {token: "-inf" if bias is None else bias for token, bias in value.items()}
            value = quoted(json.dumps(value, ensure_ascii=False))[1:-1]
            yield f"  {name} = {value} ({origin}{'' if option['used'] else '; not used'})"


def _step(facts: Facts, step: Facts) -> Iterator[str]:
    choice = "every token is forbidden" if step["token_id"] is None else quoted(step["text"])
    yield f"{'Step' if facts['generation'] else 'Mask'} {step['index']}: {choice}"
    stages = step["stages"]
    rows = [["logit", *(stage["name"] for stage in stages), "token"]]
    for candidate in step["candidates"]:
        logits, remover = candidate["logits"], candidate["removed_by"]
        shares = [
            "-" if logit is None else percent(share)
            for logit, share in zip(logits, candidate["probabilities"], strict=True)
        ]
        fate = f"  removed by {remover}" if remover else ""
        fate = "  <- chosen" if candidate["token_id"] == step["token_id"] else fate
        rows.append([figure(logits[0]), *shares, quoted(candidate["text"]) + fate])
    rows.append(["", *(f"{stage['remaining']:,}" for stage in stages), "tokens left"])
    yield from table(rows)
    yield from inside_step(facts, step)
    if step["index"] < len(facts["beams"]):
        yield from _beams(facts["beams"], step["index"])


def _beams(levels: Sequence[list[Facts]], index: int) -> Iterable[str]:
    rows = [["total", "score", "fate", "hypothesis"]]
    for node in levels[index]:
        texts, ancestor = [node["text"]], node
        for level in reversed(levels[:index]):
            ancestor = level[ancestor["parent"]]
            texts.append(ancestor["text"])
        score = "" if node["score"] is None else figure(node["score"], 3)
        mark = "  <- leads to the result" if node["best"] else ""
        hypothesis = quoted("".join(reversed(texts))) + mark
        rows.append([figure(node["total"]), score, node["fate"], hypothesis])
    return ["  Beams:", *table(rows)]


def _summary(facts: Facts) -> Iterable[str]:
    columns = {"logprob": "ln p", "total": "sum", "entropy": "entropy"}
    if not facts["generation"]:  # masks are guessed apart, so the chain rule does not hold
        del columns["total"]
    rows = [["step" if facts["generation"] else "mask", "probability", *columns.values(), "token"]]
    for step in facts["steps"]:
        if not step["candidates"]:
            continue
        best, *_ = candidates = step["candidates"]
        chosen = next(each for each in candidates if each["token_id"] == step["token_id"])
        rival = f"  over {quoted(best['text'])}, {percent(best['probabilities'][0])}"
        figures = [figure(step[name]) for name in columns]
        token = quoted(step["text"]) + ("" if chosen is best else rival)
        rows.append([str(step["index"]), percent(chosen["probabilities"][0]), *figures, token])
    return table(rows) if facts["steps"] else ()


def _ending(facts: Facts, detailed: int, steps: int) -> Iterator[str]:
    if generation := facts["generation"]:
        best, *others = generation["hypotheses"]
        yield f"Output: {quoted(best['text'])}" + (
            f" (score {figure(best['score'], 3)})" * bool(others)
        )
        for other in others:
            yield f"  then: {quoted(other['text'])} (score {figure(other['score'], 3)})"
        reason, detail = facts["ending"]["reason"], facts["ending"]["detail"]
        shown = quoted(detail) if isinstance(detail, str) else detail
        yield f"Ended because {_ENDINGS[reason].format(shown)}."
    cuts = [f"{detailed} of {counted(steps, 'step')} in detail"] if detailed < steps else []
    for name, count in facts["omitted"].items():
        what = _OMITTED.get(name, f"values of {name}")
        cuts.append(f"{count['shown']:,} of {count['total']:,} {what}")
    if cuts:
        yield f"Shown: {'; '.join(cuts)}. Choose with --steps and --layers, or see --html."
