"""Generating for one prompt, as `generate` and `chat` do."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from time import perf_counter
from typing import TYPE_CHECKING, Any

from nextok.cli.messages import remark, speed
from nextok.cli.report import Report
from nextok.decoding.request import FinishReason, Generation
from nextok.errors import NextokError
from nextok.files.records import Format

if TYPE_CHECKING:  # `load` imports the model while the weights are being read
    from nextok.decoding.request import Request
    from nextok.runtime import Runtime

_JSON_FIELDS = "text", "token_ids", "logprobs", "finish_reason", "score", "seed", "hypotheses"


def field_names(format: Format, sequences: int) -> list[str]:
    if format == "jsonl":
        return list(_JSON_FIELDS)
    texts = ["text", *(f"text_{rank}" for rank in range(2, sequences + 1))]
    return texts if format == "lines" else [*texts, "finish_reason", "score", "seed"]


def fields(generation: Generation, format: Format) -> dict[str, Any]:
    hypotheses = generation.hypotheses
    values = vars(generation) | {"hypotheses": [vars(each) for each in hypotheses]}
    values |= {f"text_{rank}": each.text for rank, each in enumerate(hypotheses, 1)}
    return {name: values[name] for name in field_names(format, len(hypotheses))}


class Answer:
    """`text` holds what has been shown of the best sequence, even after an interruption."""

    def __init__(
        self,
        model: "Runtime",
        prompt: object,
        options: Mapping[str, Any],
        body: list[int] | None = None,
    ) -> None:
        """`body` has the prompt's tokens, if they are known."""
        self._runtime = model
        self._request = model.request(prompt, options, body=body)
        self._chose_seed = "seed" not in options
        self.text = ""

    def show(self, report: Report) -> None:
        started = perf_counter()
        streams = report.format == "lines" and self._request.options.num_return_sequences == 1
        tokens, endings = self._stream(report) if streams else self._complete(report)
        notes = [speed(tokens, perf_counter() - started), *_ending(self._request, endings)]
        if self._chose_seed and self._request.seed is not None:
            notes.append(f"--seed {self._request.seed} repeats it")
        remark("; ".join(notes))

    def _stream(self, report: Report) -> tuple[int, list[FinishReason | None]]:
        tokens = 0
        try:
            with closing(self._runtime.stream(self._request)) as pieces:
                for piece in pieces:
                    tokens += len(piece.token_ids)
                    self.text += piece.text
                    report.emit(piece.text)
        except (KeyboardInterrupt, NextokError):
            if self.text:
                report.emit("\n")
            raise
        report.emit("\n")
        return tokens, [piece.finish_reason]

    def _complete(self, report: Report) -> tuple[int, list[FinishReason | None]]:
        (generation,) = self._runtime.generate([self._request])
        if isinstance(generation, NextokError):
            raise generation
        self.text, hypotheses = generation.text, generation.hypotheses
        if report.format == "lines":
            for rank, each in enumerate(hypotheses, 1):
                report.emit(f"--- {rank} (score {each.score:.3f}) ---\n{each.text}\n")
        else:
            report.rows([fields(generation, report.format)])
        tokens = sum(len(each.token_ids) for each in hypotheses)
        return tokens, [each.finish_reason for each in hypotheses]


def _ending(request: "Request", endings: Sequence[FinishReason | None]) -> list[str]:
    notes = []
    if "length" in endings:
        full = request.max_tokens < request.options.max_new_tokens
        limit = "the model's context is full" if full else f"--max-new-tokens {request.max_tokens}"
        notes.append(f"ended by length ({limit})")
    if "blocked" in endings:
        notes.append("blocked, since the options forbid every token")
    return notes
