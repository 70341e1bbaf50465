"""Output under JSON schemas: its validity, its speed, and what a bad schema costs."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import nextok
from benchmarks import conversion, settings
from benchmarks.inputs import SMOLLM2, Run
from benchmarks.pairing import SETTLING_SECONDS, THREADS, Turn, alternate, total
from benchmarks.report import Row, figure, rate, rate_ratios, ratio_row, speed_row, verdict
from benchmarks.schemas import SCHEMAS, Schema
from benchmarks.serving_processes import llama_server, nextok_server, post

CHAT = "/v1/chat/completions"
_MOST_TOKENS = 256
_EXPLODING = [
    {"allOf": [{"anyOf": [{"required": [f"{n}{c}"]} for c in "ab"]} for n in range(30)]},
    {"patternProperties": {f"^p{n}_[a-z]*$": {"type": "string"} for n in range(900)}},
    {"type": "string", "allOf": [{"pattern": f"(a|b)*a(a|b){{{n}}}$"} for n in range(20, 40)]},
    {"type": "object", "properties": {f"p{n}": True for n in range(10_000)}},
]


def schema_validity(run: Run) -> Iterator[Row]:
    """500 seeded answers over 25 schemas, checked by jsonschema."""
    from jsonschema import Draft202012Validator as Validator

    model, endings, valid = nextok.load(SMOLLM2, threads=THREADS), Counter[str](), 0
    for request, schema in SCHEMAS.items():
        chats, check = (
            [_chat(request)] * run.size(20, 1),
            Validator(schema, format_checker=Validator.FORMAT_CHECKER),
        )
        for each in model.generate(chats, json_schema=schema, temperature=1.0, seed=0):
            endings[each.finish_reason] += 1
            valid += each.finish_reason == "stop" and check.is_valid(json.loads(each.text))
    yield Row(
        f"SmolLM2, full, {endings.total()} sampled answers over {len(SCHEMAS)} schemas: valid",
        f"{valid} of the {endings['stop']} that ended; {endings['length']} reached 256 tokens",
        "jsonschema",
        target=verdict("all", valid == endings["stop"] and not endings["blocked"]),
    )


def schema_speed(run: Run) -> Iterator[Row]:
    """Answers under the 25 schemas, against free text of the same lengths."""
    for speculate in True, False:
        turns = alternate(run.pairs, *_sides(speculate))
        work = f"SmolLM2, int8, {len(SCHEMAS)} schemas, {'with' if speculate else 'no'} speculation"
        least = 0.95 if speculate else None  # the target is for the defaults
        yield speed_row(work, "tokens", turns[1], "free text", turns[2], least)
        yield speed_row(f"{work}, each at first use", "tokens", turns[0], "free text", turns[2])


def schema_server(run: Run) -> Iterator[Row]:
    """The 25 schemas through the server, against llama.cpp's."""

    def ask(url: str, schemas: dict[str, Schema], number: int) -> Turn:
        start = time.perf_counter()
        answers = [_answer(url, *each, seed=number) for each in schemas.items()]
        tokens = sum(json.loads(text)["usage"]["completion_tokens"] for _, text in answers)
        turn = Turn(tokens, time.perf_counter() - start)
        time.sleep(SETTLING_SECONDS)
        return turn

    best = settings.llama_cpp(SMOLLM2, "q8_0", "decode").best()
    with (
        nextok_server(SMOLLM2, "int8") as our_url,
        llama_server(conversion.gguf(SMOLLM2, "q8_0"), 1, 1024, best) as their_url,
    ):
        taken = {
            request: schema
            for request, schema in SCHEMAS.items()
            if all(_answer(their_url, request, schema, n)[0] == 200 for n in range(run.pairs + 1))
        }
        sides = (partial(ask, url, taken) for url in (our_url, their_url))
        ours, theirs = alternate(run.pairs, *sides)
    yield ratio_row(
        f"SmolLM2, int8, served, the {len(taken)} schemas that both take",
        rate(ours, "tokens"),
        f"llama-server Q8_0: {rate(theirs, 'tokens')}",
        rate_ratios(ours, theirs),
        2,
    )


def schema_explosion(run: Run) -> Iterator[Row]:
    """Schemas that would take minutes or gigabytes to compile, sent beside a stream."""

    def longest_pause() -> float:
        fields = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        times = [time.perf_counter() for _ in post(url, "/v1/completions", **fields)]
        return max(later - earlier for earlier, later in pairwise(times))

    with nextok_server(SMOLLM2, "int8") as url, ThreadPoolExecutor(1) as other_client:
        alone, waits, statuses = longest_pause(), [], set()
        beside = other_client.submit(longest_pause)
        for schema in _EXPLODING:
            start = time.perf_counter()
            statuses.add(_answer(url, "Hello", schema, 0)[0])
            waits.append(time.perf_counter() - start)
        overlapped, pause = not beside.done(), beside.result()
    work = f"SmolLM2, int8, served, {len(_EXPLODING)} schemas that explode"
    is_met = statuses == {400} and max(waits) <= 1
    yield Row(f"{work}: slowest refusal", f"{figure(max(waits))} s", target=verdict("1 s", is_met))
    yield Row(
        f"{work}: another stream's longest pause",
        f"{figure(pause * 1000)} ms",
        f"alone: {figure(alone * 1000)} ms",
        target=verdict("no stall (250 ms)", overlapped and pause <= 0.25),
    )


def _sides(speculate: bool) -> list[partial[Turn]]:
    """Schemas that are new, the same again, and free text. Each has a model, and so its drafts."""
    lengths: dict[str, int] = {}

    def side(kind: str, model: nextok.Model, number: int) -> Turn:
        turns = []
        for request, schema in SCHEMAS.items():
            # A title makes a schema new to the cache, and changes no answer.
            options = {"json_schema": schema | ({"title": str(number)} if kind == "new" else {})}
            if kind == "free":
                options = dict.fromkeys(["min_new_tokens", "max_new_tokens"], lengths[request])
            options |= {"temperature": 0.8, "seed": number, "speculate": speculate}
            start = time.perf_counter()
            lengths[request] = len(model.generate(_chat(request), **options).token_ids)
            turns.append(Turn(lengths[request], time.perf_counter() - start))
        return total(turns)

    load = partial(nextok.load, SMOLLM2, precision="int8", threads=THREADS)
    return [partial(side, kind, load()) for kind in ("new", "known", "free")]


def _chat(request: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": request}]


def _answer(url: str, request: str, schema: Schema, seed: int) -> tuple[int, bytes]:
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama.cpp's own
    fields = sampling | {"seed": seed, "max_tokens": _MOST_TOKENS, "response_format": form}
    response = post(url, CHAT, messages=_chat(request), **fields)
    return response.status, response.read()
