"""Marian's tokenizer: a SentencePiece model for each language, and ids from vocab.json."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from nextok.text.tokenizers.base import Span, Tokenizer, checked_size
from nextok.text.tokenizers.settings import Settings, read_object, reading
from nextok.text.tokenizers.spelling import Substituted

_DEFAULT_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_LANGUAGE_CODE = re.compile(">>.*?<<", re.DOTALL)
_SPELLING = Substituted(byte_fallback=True)


class MarianTokenizer(Tokenizer):
    """Where the languages have separate vocabularies, `size` and the pieces are the target's."""

    strips_leading_space = True

    def __init__(self, folder: Path, settings: Settings) -> None:
        named = {role: t.content for role, t in settings.named_tokens(_DEFAULT_TOKENS).items()}
        added = settings.added_tokens()
        special = {*named.values(), *(token.content for token in settings.extra_tokens())}
        special |= {token.content for token in added.values() if token.special}
        whole = {token.content: token_id for token_id, token in added.items()}

        required = [named["unk_token"], named["eos_token"]]
        ids = whole | _read_vocabulary(folder / "vocab.json", required)
        self._source = _Language(folder / "source.spm", ids, named["unk_token"])
        if settings.get("separate_vocabs"):
            ids = whole | _read_vocabulary(folder / "target_vocab.json", required)
        self._target = _Language(folder / "target.spm", ids, named["unk_token"])
        matched = sorted(ids.keys() & {*special, *whole}, key=len, reverse=True)
        self._whole = re.compile("|".join(map(re.escape, matched)))

        if isinstance(language := settings.get("source_lang"), str):
            self.language = language
        self.size = checked_size(max(ids.values()) + 1)
        self.eos = ids[named["eos_token"]]
        self.unknown = self._target.unknown
        self.trailing = (self.eos,)
        self.special = frozenset(ids[token] for token in special if token in ids)

    def _split(self, text: str, target: bool) -> tuple[list[int], list[Span]]:
        language = self._target if target else self._source
        tokens = []
        start = 0
        for match in self._whole.finditer(text):
            tokens += [*language.split(text, start, match.start()), (match[0], match.span())]
            start = match.end()
        tokens += language.split(text, start, len(text))
        ids = [language.ids.get(token, language.unknown) for token, _ in tokens]
        return ids, [span for _, span in tokens]

    def _token(self, token_id: int) -> str | None:
        return self._tokens.get(token_id)

    def _spell(self, token_id: int, token: str) -> bytes:
        return _SPELLING(token)

    @cached_property
    def _tokens(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self._target.ids.items()}


class _Language:
    def __init__(self, model: Path, ids: dict[str, int], unknown: str) -> None:
        with reading(model):
            self._processor = SentencePieceProcessor()
            self._processor.LoadFromSerializedProto(model.read_bytes())
        self.ids = ids
        self.unknown = ids[unknown]

    def split(self, text: str, start: int, end: int) -> Iterator[tuple[str, Span]]:
        """The tokens of text[start:end], which may open with a code such as >>deu<<."""
        if code := _LANGUAGE_CODE.match(text, start, end):
            yield code[0], code.span()
            start = code.end()
        found = self._processor.Encode(text[start:end], return_type="offset_mapping")
        for piece, (first, last) in zip(found["pieces"], found["offsets"], strict=True):
            # A piece without characters of its own belongs to the one that follows.
            yield piece, (start + first, min(start + max(last, first + 1), end))


def _read_vocabulary(path: Path, required: list[str]) -> dict[str, int]:
    ids = read_object(path)
    with reading(path):
        if set(map(type, ids.values())) != {int} or min(ids.values()) < 0:
            raise ValueError("it does not map tokens to ids")
        checked_size(max(ids.values()) + 1)
        if absent := [token for token in required if token not in ids]:
            raise ValueError(f"it lacks the token {absent[0]}")
    return ids
