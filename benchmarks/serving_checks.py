"""The server under a long mixed load, and under lm-evaluation-harness. Neither is timed."""

import asyncio
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import psutil

import nextok
from benchmarks.conversion import cached
from benchmarks.inputs import SMOLLM2, Run, checkpoint
from benchmarks.pairing import THREADS, Worker
from benchmarks.report import Row, figure, verdict
from benchmarks.schemas import SCHEMAS
from benchmarks.serving_processes import HOST, nextok_server

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
CLIENTS, MAX_REQUESTS = 24, 20  # so that some are turned away
_PROBE = {"prompt": "A man", "seed": 1, "max_tokens": 24, "logprobs": 2}
_PARAMETERS = [each for each in SCHEMAS.values() if each.get("type") == "object"]
_BAD = [
    {"temperature": -1},
    {"prompt": [10**9]},
    {"prompt": "word " * 3000},
    {"num_beams": 2, "n": 3},
    {"unknown": 1},
    {"json_schema": {"not": {}}},
    {"regex": "("},
    {"model": "another"},
]


def serve_soak(run: Run) -> Iterator[Row]:
    """2,000 mixed requests, some bad and some abandoned: faults, leaked cache and memory."""
    lines = run.lines("multi30k/raw/train.en")
    toy, half = cached("toy-llama", lambda path: _save_toy(path, lines)), run.size(1000, 40)
    with Worker(_Observed, toy) as server:
        load = _Load(server.url(), lines)
        asyncio.run(load.run(half))
        midway = server.memory()
        asyncio.run(load.run(half))
        end, leaked = server.memory(), server.leaked_bytes()
    work, outcomes = f"Toy model, {2 * half:,} mixed requests", load.outcomes
    faults = sum(count for name, count in outcomes.items() if name[0] == "5")
    listed = ", ".join(f"{name}: {count:,}" for name, count in sorted(outcomes.items()))
    yield Row(f"{work}: outcomes", listed, target=verdict("no 5xx", not faults))
    probes = f"{load.probes[True]} of {load.probes.total()}"
    same = verdict("all", not load.probes[False])
    yield Row(f"{work}: seeded answers that equal the idle server's", probes, target=same)
    yield Row(f"{work}: cache left in use", f"{leaked:,} bytes", target=verdict("0", not leaked))
    yield Row(
        f"{work}: memory",
        f"{figure(end / 1e6)} MB",
        f"after {half:,}: {figure(midway / 1e6)} MB",
        f"{end / midway:.2f}x",
        verdict("level (1.05x at most)", end <= 1.05 * midway),
    )


def serve_harness(run: Run) -> Iterator[Row]:
    """lm-evaluation-harness through the server, against its own transformers back end."""
    captions = [line.split() for line in run.lines("multi30k/raw/test2016.en")[: run.size(25, 4)]]
    # Which ending is the caption's? They differ in length, and some are the greedy choice.
    cuts = [-1 - index % 4 for index in range(len(captions))]
    endings = [" ".join(words[cut:]) for words, cut in zip(captions, cuts, strict=True)]
    documents = [
        {"start": " ".join(words[:cut]), "endings": (endings * 2)[index : index + 4]}
        for index, (words, cut) in enumerate(zip(captions, cuts, strict=True))
    ]
    folder = str(checkpoint(SMOLLM2))
    with Worker(_Harness, documents) as harness:
        with nextok_server(SMOLLM2, "full") as url:
            tokenizer = {"tokenizer": folder, "tokenizer_backend": "huggingface"}
            ours = harness.evaluate(
                "local-completions", model=SMOLLM2, base_url=url + COMPLETIONS, **tokenizer
            )
        theirs = harness.evaluate("hf", pretrained=folder, dtype="float32")
    pairs = list(zip(ours, theirs, strict=True))
    worst = max(abs(our[0] - their[0]) for our, their in pairs)
    work = f"SmolLM2, full, lm-evaluation-harness, {len(pairs)} continuations"
    against = "its transformers back end"
    yield Row(
        f"{work}: largest difference in log-likelihood",
        f"{worst:.1e}",
        against,
        target=verdict("1e-3", worst <= 1e-3),
    )
    yield Row(
        f"{work}: found to be greedy",
        str(sum(greedy for _, greedy in ours)),
        f"{against}: {sum(greedy for _, greedy in theirs)}",
        target=verdict("the same ones", all(our[1] == their[1] for our, their in pairs)),
    )


class _Observed:
    """The real server, in a process whose cache can be looked into."""

    def __init__(self, folder: Path) -> None:
        from nextok.server import ServerConfig, launcher
        from nextok.server.app import create_app

        self._runtime, listener = nextok.load(folder, threads=1)._runtime, launcher.bind(HOST, 0)
        self._url = launcher.url(listener)
        cache = 4000 * self._runtime.engine.cache_bytes_per_token  # often full
        app = create_app(
            self._runtime, ServerConfig("toy", max_requests=MAX_REQUESTS, cache_bytes=cache)
        )
        threading.Thread(
            target=launcher.Server(app, MAX_REQUESTS).run, args=[[listener]], daemon=True
        ).start()

    def url(self) -> str:
        return self._url

    def memory(self) -> int:
        time.sleep(1)  # for the last clients' departures to be noticed
        return psutil.Process().memory_info().rss

    def leaked_bytes(self) -> int:
        scheduler = self._runtime.scheduler
        with scheduler.lock.turn():
            scheduler.prefix_cache.evict(0)
            return self._runtime.engine.cache_bytes_in_use


class _Load:
    def __init__(self, url: str, lines: list[str]) -> None:
        self._url, self._lines, self._random = url, lines, random.Random(0)
        self.outcomes: Counter[str] = Counter()
        self.probes: Counter[bool] = Counter()

    async def run(self, count: int) -> None:
        import aiohttp

        async def client() -> None:
            for path, body, patience in requests:
                outcome = "left"
                with suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        outcome, answer = await post(path, body)
                    if body is _PROBE and outcome == "200":
                        self.probes[json.loads(answer)["choices"] == expected] += 1
                self.outcomes[outcome] += 1
                await asyncio.sleep(0.5 * (outcome == "429"))

        async def post(path: str, body: object) -> tuple[str, str]:
            data = body if isinstance(body, str) else json.dumps(body)
            async with session.post(path, data=data) as response:
                answer = await response.text()
                return "500" if '"server_error"' in answer else str(response.status), answer

        requests = (self._request() for _ in range(count))
        headers = {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(self._url, headers=headers) as session:
            expected = json.loads((await post(COMPLETIONS, _PROBE))[1])["choices"]
            await asyncio.gather(*(client() for _ in range(CLIENTS)))

    def _request(self) -> tuple[str, object, float | None]:
        """A path, a body, and how long its client waits."""
        pick, first = self._random.choice, self._random.randrange(40)
        text = " ".join(self._lines[first : first + pick([1, 1, 3, 30])])
        short = self._lines[first]
        search = pick([{}, {"temperature": 0}, {"top_p": 0.9, "n": 3}, {"num_beams": 3}])
        constraints = pick(
            [{}, {}, {"stop": ["e "]}, {"bad_words": ["man"], "repetition_penalty": 1.2}]
        )
        fields = (
            search | constraints | {"max_tokens": pick([1, 8, 32]), "stream": pick([False, True])}
        )
        chat = {"messages": [{"role": "user", "content": text}], **fields}
        endless = {"prompt": text, "max_tokens": 400, "min_new_tokens": 400}
        patience = pick([0.002, 0.02, 0.1, 0.5])
        form = {"type": "json_schema", "json_schema": {"schema": pick([*SCHEMAS.values()])}}
        function = {"name": "save", "parameters": pick(_PARAMETERS)}
        choice = {"tool_choice": pick(["auto", "required"])}
        asked = chat | {"messages": [{"role": "user", "content": short}], "max_tokens": 48}
        calling = asked | choice | {"tools": [{"type": "function", "function": function}]}
        items = choice | {"input": short, "tools": [{"type": "function", **function}]}
        requests = [
            (12, CHAT, asked | {"response_format": form}, pick([None, None, patience])),
            (8, CHAT, calling, pick([None, None, patience])),
            (
                4,
                "/v1/responses",
                items | {"max_output_tokens": 48, "stream": fields["stream"]},
                None,
            ),
            (2, "/v1/embeddings", {"input": [text, short]}, pick([None, patience])),
            (25, COMPLETIONS, {"prompt": pick([text, [text, short]]), **fields}, None),
            (15, CHAT, chat | pick([{}, {"logprobs": True, "top_logprobs": 3}]), None),
            (8, COMPLETIONS, {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": 0}, None),
            (8, COMPLETIONS, _PROBE, None),
            (3, "/playground/score", {"text": text}, pick([None, patience])),
            (
                3,
                "/playground/explain",
                {"prompt": short, "max_new_tokens": 8},
                pick([None, patience]),
            ),
            (20, COMPLETIONS, fields | endless, patience),
            (15, COMPLETIONS, {"prompt": text} | pick(_BAD), None),
            (2, CHAT, '{"messages": [', None),
            (1, CHAT, " " * (5 << 20), None),
        ]
        return self._random.choices(requests, [weight for weight, *_ in requests])[0][1:]


class _Harness:
    ENVIRONMENT: ClassVar = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "OMP_NUM_THREADS": str(THREADS),
        "TQDM_DISABLE": "1",
    }

    def __init__(self, documents: list[dict[str, Any]]) -> None:
        self._documents = documents

    def evaluate(self, back_end: str, **settings: object) -> list[tuple[float, bool]]:
        """Each continuation's log-likelihood, and whether greedy search would write it."""
        import lm_eval
        from lm_eval.tasks import TaskManager

        with TemporaryDirectory() as folder:
            (path := Path(folder, "endings.json")).write_text(json.dumps(self._documents))
            task = {
                "task": "endings",
                "dataset_path": "json",
                "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": folder},
                "test_split": "test",
                "output_type": "multiple_choice",
                "doc_to_text": "start",
                "doc_to_choice": "endings",
                "doc_to_target": 0,
                "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
            }
            results = lm_eval.simple_evaluate(
                back_end,
                settings,
                [task],
                batch_size=8,
                device="cpu",
                task_manager=TaskManager(include_defaults=False),
            )
        return [
            each for sample in results["samples"]["endings"] for each in sample["filtered_resps"]
        ]


def _save_toy(path: Path, lines: list[str]) -> None:
    """A Llama of one narrow layer, with random weights, a small vocabulary and a chat template."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    original = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM2))
    tokenizer = original.train_new_from_iterator(lines[:2000], 1000, show_progress=False)
    tokenizer.save_pretrained(path)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=1024,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(path)
