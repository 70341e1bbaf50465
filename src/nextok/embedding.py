"""A vector for each text: its hidden vectors, computed in flat batches, and then pooled."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from nextok.checkpoints.modules import Modules, normalised
from nextok.checks import flag, optional, refuse
from nextok.decoding.params import DecodingParams, checked
from nextok.engines.protocol import NOT_FINITE, Floats
from nextok.errors import ModelFault, NextokError, notices
from nextok.runtime import MAX_NOTICES, Runtime
from nextok.text.prompts import Note

POOLINGS = "auto", "mean", "cls", "last"
OPTIONS = "bos", "truncate", "source_lang", "continue_final_message", "chat_template_kwargs"

# From the rows that count, and their positions from 1.
_POOLS: dict[str, Callable[[Floats, range], Floats]] = {
    "mean": lambda rows, _: rows.mean(axis=0),
    "cls": lambda rows, _: rows[0].copy(),
    "lasttoken": lambda rows, _: rows[-1].copy(),
    "max": lambda rows, _: rows.max(axis=0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, places: np.average(rows, 0, np.array(places, np.float32)),
}

_Input = tuple[list[int], int]  # a text's ids, and how many of the first are not pooled


class Embedder:
    """Embeds any number of texts under one set of options."""

    def __init__(
        self,
        runtime: Runtime,
        pooling: object,
        normalize: object,
        options: Mapping[str, object],
        note: Note = notices.warning,
    ) -> None:
        runtime.require("embed")
        if not isinstance(pooling, str) or pooling not in POOLINGS:
            refuse("pooling", pooling, f"{', '.join(map(repr, POOLINGS[:-1]))} or 'last'")
        given, normalize = checked(options, OPTIONS), optional(flag, "normalize", normalize)
        self._engine, self._params = runtime.engine, DecodingParams(**given)
        self._prompts, _ = runtime.translating(given, writes=False)
        own = runtime.read_modules() if pooling == "auto" else None
        mode = {"auto": "mean", "last": "lasttoken"}.get(pooling, pooling)
        self._modules = modules = own or Modules((mode,))
        self._steps = [
            each for each in modules.steps if normalize is not False or each != normalised
        ]
        self._steps += [normalised] * bool(normalize)
        self._truncates = given.get("truncate", own is not None)
        if own:  # it was trained as an encoder is: on a text's start, between its special tokens
            most = min(own.max_tokens or np.inf, self._prompts.context_length)
            self._prompts = replace(self._prompts, context_length=int(most), has_encoder=True)
        self.tokens = self._notices = 0
        self._show = note

    def each(self, texts: Iterable[object]) -> Generator[Floats | NextokError, None, None]:
        """A vector or an error for each text, in order. An error may stand in for a text."""
        for group in self._groups(texts):
            batch = [each[0] for each in group if not isinstance(each, NextokError)]
            hidden, end = self._engine.embed(batch) if batch else np.empty(0, np.float32), 0
            self.tokens += len(hidden)
            for each in group:
                if isinstance(each, NextokError):
                    yield each
                else:
                    yield self._pooled(hidden[end : (end := end + len(each[0]))], each[1])

    def _groups(self, texts: Iterable[object]) -> Iterator[list[_Input | NextokError]]:
        group: list[_Input | NextokError] = []
        room = self._engine.step_tokens
        for text in texts:
            try:
                each = text if isinstance(text, NextokError) else self._input(text)
            except NextokError as error:
                each = error
            size = 1 if isinstance(each, NextokError) else len(each[0])
            if size > room and group:
                yield group
                group, room = [], self._engine.step_tokens
            group.append(each)
            room -= size
        yield group

    def _input(self, text: object) -> _Input:
        prompts, params, modules, skipped = self._prompts, self._params, self._modules, 0
        if isinstance(text, str):
            text = self._spelt(modules.prompt + text)
            if modules.prompt and not modules.pools_prompt:
                prompt = prompts.tokenize(self._spelt(modules.prompt))
                skipped = len(prompts.leading(params.bos)) + len(prompt)
        ids = prompts.tokenize(text, *params.chat)
        prompts.note_unknown(text, ids, self._note)
        return prompts.build_input(text, ids, params.bos, self._truncates, 0, self._note), skipped

    def _spelt(self, text: str) -> str:
        return text.lower() if self._modules.lower_case else text

    def _note(self, notice: str) -> None:
        self._notices += 1
        if self._notices <= MAX_NOTICES:
            self._show(notice + " No more are shown." * (self._notices == MAX_NOTICES))

    def _pooled(self, hidden: Floats, skipped: int) -> Floats | NextokError:
        skipped = min(skipped, len(hidden) - 1)
        rows, places = hidden[skipped:], range(skipped + 1, len(hidden) + 1)
        vector = np.concatenate([_POOLS[mode](rows, places) for mode in self._modules.modes])
        if not np.isfinite(vector).all():
            return ModelFault(NOT_FINITE)
        for step in self._steps:
            vector = step(vector)
        return vector
