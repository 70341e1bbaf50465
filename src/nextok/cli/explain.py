"""`nextok explain`: why the model chose each token, as a page, as JSON or as tables.

In the tables every token is quoted, with its control characters escaped.
"""

import json
import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from nextok.cli import flags
from nextok.cli.messages import counted, quoted, remark
from nextok.cli.parser import Parser, text
from nextok.errors import NextokError
from nextok.explain.explanation import MAX_INDICES
from nextok.files.output import Output, json_text
from nextok.model import Model

Facts = dict[str, Any]  # of `Explanation.to_dict`, or a part of it

DETAILED_STEPS = 4  # unless --steps chooses
_VALUES = 4  # of each vector
_ATTENDED = 4  # tokens
_OPTION_WIDTH = 200  # characters of a value

# A character that is spread over several tokens, whose labels have its bytes as escapes.
_LATER_BYTE = r"(?:\\x[89ab][0-9a-f])"
_CHARACTER = re.compile(rf"\\x[c-f][0-9a-f]{_LATER_BYTE}+")

_PARTS = {"mixed": "weighted values", "update": "output", "sum": "add"}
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
    "grammar_complete": "{} completed the grammar",
    "grammar_broken": "the checkpoint forced {}, which the grammar forbids",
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
    "finished": "finished hypotheses",
    "sentences": "sentences inside the network",
}


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("prompt", type=text, metavar="PROMPT", help="- is all of standard input")
    add("--chat", action="store_true", help="put PROMPT through the model's chat template")
    add("--html", metavar="FILE", help="write an interactive page; - is standard output")
    flags.add_json_flag(parser)
    add("--top", type=int, default=10, help="candidates a step (default: 10)")
    for name in "layers", "steps":
        summary = f"the {name} to look into, counted from 0, as in 0,4-7"
        add(f"--{name}", type=_numbers, metavar="LIST", help=summary)
    flags.add_model_flags(parser, generates=True)
    flags.add_decoding_flags(parser)


def run(arguments: Namespace) -> None:
    options, prompt = flags.decoding_options(arguments), flags.given_text(arguments.prompt)
    if arguments.html == "-" and arguments.json:
        raise NextokError("--html - and --json would share standard output; name a file.")
    flags.check_output(arguments.html, arguments, arguments.prompt)
    inputs = ["-"] if arguments.prompt == "-" else []
    # The file is opened first, so that a bad path costs no wait.
    with nullcontext() if arguments.html is None else Output(arguments.html, inputs) as page:
        model = Model(flags.load_model(arguments))
        if arguments.chat and not model.tokenizer.has_chat_template:
            raise NextokError("This model has no chat template; leave out --chat.")
        explanation = model.explain(
            [{"role": "user", "content": prompt}] if arguments.chat else prompt,
            top=arguments.top,
            layers=arguments.layers,
            steps=arguments.steps,
            **options,
        )
        if page:
            page.emit(explanation.to_html())
    if page and arguments.html != "-":
        remark(f"Wrote {page.name}; open it in a browser.")
    if arguments.json or not page:
        facts = explanation.to_dict()
        with Output() as output:
            output.emit(
                json_text(facts) + "\n" if arguments.json else describe(facts, arguments.steps)
            )


def _numbers(word: str) -> list[int]:
    numbers: set[int] = set()
    for part in word.split(",") if word else ():
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ArgumentTypeError(f"must be numbers and ranges, such as 0,4-7, not {word!r:.60}")
        numbers.update(span[: MAX_INDICES + 1])
        if len(numbers) > MAX_INDICES:
            raise ArgumentTypeError(f"names more than {MAX_INDICES}; choose fewer")
    return sorted(numbers)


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
        _path(facts, detailed[0] if detailed else None),
        *(_step(facts, step) for step in detailed),
        _summary(facts),
        _ending(facts, len(detailed), len(steps)),
    ]
    return "\n".join(filter(None, ("".join(f"{line}\n" for line in lines) for lines in sections)))


def _heading(facts: Facts) -> Iterator[str]:
    model, search = facts["model"], _SEARCHES.get(facts["search"])
    yield f"{quoted(model['name'])[1:-1]} ({model['kind']})" + (f", {search}" if search else "")
    name = "source" if facts["source"] else "prompt"
    yield f"{name.capitalize()}: {' '.join(_grouped([each['text'] for each in facts[name]]))}"
    for name, option in facts["options"].items():
        if origin := _ORIGINS.get(option["origin"]):
            value = option["value"]
            if name == "logit_bias":  # JSON has None for minus infinity
                value = {token: "-inf" if bias is None else bias for token, bias in value.items()}
            value = _as_json(value)
            if len(value) > _OPTION_WIDTH:
                value = f"{value[:_OPTION_WIDTH]}... {len(value) - _OPTION_WIDTH:,} more characters"
            yield f"  {name} = {value} ({origin}{'' if option['used'] else '; not used'})"


def _grouped(texts: Sequence[str]) -> Iterator[str]:
    """Each token, but those that share a character stand in brackets after it."""
    starts = [
        index for index, each in enumerate(texts) if not index or not re.match(_LATER_BYTE, each)
    ]
    for start, stop in pairwise([*starts, len(texts)]):
        group = texts[start:stop]
        tokens, joined = " ".join(map(quoted, group)), _joined(group)
        yield tokens if joined == "".join(group) else f"{quoted(joined)}({tokens})"


def _joined(texts: Iterable[str]) -> str:
    def character(match: re.Match[str]) -> str:
        return bytes.fromhex(match[0].replace("\\x", "")).decode(errors="backslashreplace")

    return _CHARACTER.sub(character, "".join(texts))


def _step(facts: Facts, step: Facts) -> Iterator[str]:
    choice = "every token is forbidden" if step["token_id"] is None else quoted(step["text"])
    yield f"{'Step' if facts['generation'] else 'Mask'} {step['index']}: {choice}"
    stages = step["stages"]
    rows = [["logit", *(stage["name"] for stage in stages), "token"]]
    for candidate in step["candidates"]:
        logits, remover = candidate["logits"], candidate["removed_by"]
        shares = [
            "-" if logit is None else _percent(share)
            for logit, share in zip(logits, candidate["probabilities"], strict=True)
        ]
        fate = f"  removed by {remover}" if remover else ""
        fate = "  <- chosen" if candidate["token_id"] == step["token_id"] else fate
        rows.append([_figure(logits[0]), *shares, quoted(candidate["text"]) + fate])
    rows.append(["", *(f"{stage['remaining']:,}" for stage in stages), "tokens left"])
    yield from _table(rows)
    for stage in stages:
        if best := stage["best_removed"]:
            listed = [f"{quoted(each['text'])} {_percent(each['probability'])}" for each in best]
            listed += _more(stage["removed"] - len(best))
            yield f"  {stage['name']} removed {', '.join(listed)}"
    yield from _inside_step(facts, step)
    if step["index"] < len(facts["beams"]):
        yield from _beams(facts, step["index"])


def _more(count: int) -> list[str]:
    return [f"and {count:,} more"] if count else []


def _beams(facts: Facts, index: int) -> Iterable[str]:
    levels, rows = facts["beams"], [["total", "score", "fate", "hypothesis"]]
    for node in levels[index]:
        texts, ancestor = [node["text"]], node
        for level in reversed(levels[:index]):
            ancestor = level[ancestor["parent"]]
            texts.append(ancestor["text"])
        score = "" if node["score"] is None else _figure(node["score"], 3)
        mark = "  <- leads to the result" if node["best"] else ""
        hypothesis = quoted(_joined(reversed(texts))) + mark
        rows.append([_figure(node["total"]), score, node["fate"], hypothesis])
    rows += [["", "", "", more] for more in _more(facts["beam_offers"][index] - len(levels[index]))]
    return ["  Beams:", *_table(rows)]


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
        rival = f"  over {quoted(best['text'])}, {_percent(best['probabilities'][0])}"
        figures = [_figure(step[name]) for name in columns]
        token = quoted(step["text"]) + ("" if chosen is best else rival)
        rows.append([str(step["index"]), _percent(chosen["probabilities"][0]), *figures, token])
    return _table(rows) if facts["steps"] else ()


def _ending(facts: Facts, detailed: int, steps: int) -> Iterator[str]:
    if generation := facts["generation"]:
        best, *others = generation["hypotheses"]
        if "sentences" not in facts["omitted"]:  # or the finished beams are only the first's
            others += facts["finished"][1 + len(others) :]
        yield f"Output: {_answer(best)}" + f" (score {_figure(best['score'], 3)})" * bool(others)
        for other in others:
            yield f"  then: {_answer(other)} (score {_figure(other['score'], 3)})"
        reason, detail = facts["ending"]["reason"], facts["ending"]["detail"]
        shown = quoted(detail) if isinstance(detail, str) else detail
        yield f"Ended because {_ENDINGS[reason].format(shown)}."
    cuts = [f"{detailed} of {counted(steps, 'step')} in detail"] if detailed < steps else []
    for name, count in facts["omitted"].items():
        what = _OMITTED.get(name, f"values of {name}")
        cuts.append(f"{count['shown']:,} of {count['total']:,} {what}")
    if cuts:
        yield f"Shown: {'; '.join(cuts)}. Choose with --steps and --layers, or see --html."


def _answer(hypothesis: Facts) -> str:
    calls = [call["function"] for call in hypothesis.get("tool_calls", ())]
    written = (f"{call['name']}({_as_json(call['arguments'])})" for call in calls)
    return " and a call of ".join([quoted(hypothesis["text"]), *written])


def _as_json(value: object) -> str:
    return quoted(json.dumps(value, ensure_ascii=False))[1:-1]


def _path(facts: Facts, step: Facts | None) -> Iterator[str]:
    """The shapes and first values of one token's vectors, through the first layer shown."""
    if not (inside := facts["inside"]) or not inside["stacks"]:
        return
    stack = inside["stacks"][-1]
    row = _row(stack, step) if step else 0
    if row is None:
        return
    token = stack["rows"][row]
    length = token["position"] + 1 if stack["name"] == "decoder" else len(facts["prompt"])
    layer = next((point["layer"] for point in stack["path"] if point["layer"] is not None), None)
    through = "" if layer is None else f", through layer {layer} of {stack['layers']}"
    yield f"The path of {quoted(token['text'])} (id {token['token_id']}){through}:"
    rows = [
        [
            f"{length} x {point['width']}",
            "".join(f"{_figure(value):>9}" for value in point["values"][row][:_VALUES]),
            f"... {point['block']}: {_PARTS.get(point['part'], point['part'])}".replace("_", " "),
        ]
        for point in stack["path"]
        if point["layer"] in (None, layer)
    ]
    if step:
        rows.append([f"1 x {facts['model']['vocab_size']}", "", "    head: logits, softmax"])
    yield from _table(rows)
    if size := inside.get("state_size"):
        yield f"  The state is {size:,} numbers, however long the text."


def _inside_step(facts: Facts, step: Facts) -> Iterator[str]:
    for lookup in step["lookups"]:
        ngram = " ".join(map(quoted, [*lookup["context"], step["text"]]))
        if lookup is step["lookups"][-1]:
            outcome = f"found, ln p = {_figure(lookup['logprob'])}"
        else:
            outcome = f"not found; backing off adds {_figure(lookup['backoff'] or 0)}"
        yield f"  {len(lookup['context']) + 1}-gram {ngram}: {outcome}"
    if step["guesses"]:
        runs = [list(run) for _, run in groupby(step["guesses"], lambda guess: guess["token_id"])]
        yield f"  Best guess by layer: {', '.join(map(_run_of_guesses, runs))}"
    stack = facts["inside"]["stacks"][-1] if facts["inside"] and facts["inside"]["stacks"] else None
    if stack is None or (row := _row(stack, step)) is None:
        return
    heads = [
        head[row] for each in stack["attention"] if not each["cross"] for head in each["weights"]
    ]
    if heads:
        yield f"  Attends to, on average: {_heaviest(stack['keys'], np.mean(heads, axis=0))}"
    if "alignment" in stack:
        yield f"  In the source: {_heaviest(stack['source_keys'], stack['alignment'][row])}"


def _row(stack: Facts, step: Facts) -> int | None:
    positions = [row["position"] for row in stack["rows"]]
    return positions.index(step["position"]) if step["position"] in positions else None


def _run_of_guesses(run: list[Facts]) -> str:
    first, last = run[0]["layer"], run[-1]["layer"]
    return f"{first}{f'-{last}' if last != first else ''} {quoted(run[0]['text'])}"


def _heaviest(keys: list[Facts], weights: Any) -> str:
    ranked = sorted(zip(weights, keys, strict=False), key=lambda pair: -pair[0])[:_ATTENDED]
    return ", ".join(f"{quoted(key['text'])} {_percent(weight)}" for weight, key in ranked)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Every column but the last is aligned, so the width of a token never matters."""
    *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    for *numbers, last in rows:
        yield "  ".join(["", *map(str.rjust, numbers, widths), last]).rstrip(" ")


def _figure(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "-inf"
    return f"{value:z.{digits}f}" if abs(value) < 1e6 else f"{value:.1e}"


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.2%}"
