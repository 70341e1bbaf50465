"""What an explanation saw inside the model, in lines for a terminal."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from nextok.cli.explain_tables import figure, percent, table
from nextok.cli.report import quoted

Facts = dict[str, Any]

_VALUES = 4  # of each vector
_ATTENDED = 4  # tokens
_PARTS = {"mixed": "weighted values", "update": "output", "sum": "add"}


def path(facts: Facts, step: Facts | None) -> Iterator[str]:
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
            "".join(f"{figure(value):>9}" for value in point["values"][row][:_VALUES]),
            f"... {point['block']}: {_PARTS.get(point['part'], point['part'])}".replace("_", " "),
        ]
        for point in stack["path"]
        if point["layer"] in (None, layer)
    ]
    if step:
        rows.append([f"1 x {facts['model']['vocab_size']}", "", "    head: logits, softmax"])
    yield from table(rows)
    if size := inside.get("state_size"):
        yield f"  The state is {size:,} numbers, however long the text."


def inside_step(facts: Facts, step: Facts) -> Iterator[str]:
    for lookup in step["lookups"]:
        ngram = " ".join(map(quoted, [*lookup["context"], step["text"]]))
        if lookup is step["lookups"][-1]:
            outcome = f"found, ln p = {figure(lookup['logprob'])}"
        else:
            outcome = f"not found; backing off adds {figure(lookup['backoff'] or 0)}"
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
    return ", ".join(f"{quoted(key['text'])} {percent(weight)}" for weight, key in ranked)
