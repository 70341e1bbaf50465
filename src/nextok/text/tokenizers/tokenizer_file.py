"""Reading a tokenizer.json, and refusing what `tokenizers` would panic at or silently renumber.

Parsing the whole file a second time would slow every start, so only its small parts are checked.
"""

import base64
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from nextok.text.tokenizers.pipeline import Frame, bare_copy
from nextok.text.tokenizers.settings import added_token
from nextok.text.tokenizers.spelling import flattened, steps


def read_tokenizer_file(path: Path) -> tuple[Tokenizer, Frame]:
    """A pipeline that puts nothing around a text, and the ids that the file does put there."""
    text = path.read_text(encoding="utf-8-sig")
    for step in flattened(_member(text, "normalizer", "{")):
        if step.get("type") == "Precompiled":
            normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"], validate=True))
    if (prefix := _member(text, "continuing_subword_prefix", '"')) and '"merges"' in text:
        _check_merges(json.loads(text)["model"].get("merges", ()), prefix)
    stored = Tokenizer.from_str(text)
    if not stored.get_vocab_size(with_added_tokens=False):
        raise ValueError("its vocabulary is empty")
    backend = bare_copy(stored)
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None  # which would make the ids random
    entries = _member(text, "added_tokens", "[") or ()
    add_numbered(backend, [(entry["id"], added_token(entry)) for entry in entries])
    return backend, _frame(stored)


def add_numbered(backend: Tokenizer, tokens: Iterable[tuple[int, AddedToken]]) -> None:
    """The library numbers added tokens itself, so see that each gets the id that it was given."""
    ordered = sorted(tokens, key=lambda pair: pair[0])
    backend.add_tokens([token for _, token in ordered])
    for token_id, token in ordered:
        if not token.content:
            raise ValueError(f"the added token {token_id} is empty")
        if (actual := backend.token_to_id(token.content)) != token_id:
            raise ValueError(
                f"the added token {token.content!r:.40} is given the id {token_id}, but its place "
                f"in the vocabulary is {actual}"
            )


def check_added_tokens(backend: Tokenizer) -> None:
    """A token that can match no characters makes the library panic in the middle of a text."""
    tokens, normalizer = backend.get_added_tokens_decoder().values(), backend.normalizer
    some_strip = any(token.rstrip for token in tokens)
    for token in tokens:
        matched = token.content
        if token.normalized and normalizer is not None:
            matched = normalizer.normalize_str(matched)
        if not matched or (matched.isspace() and token.lstrip and some_strip):
            raise ValueError(
                f"nothing is left of the added token {token.content!r:.40} once a text is "
                f"{'stripped' if matched else 'normalised'}"
            )


def _member(text: str, name: str, opening: str) -> Any:
    """A value by its key. No vocabulary entry is taken for it, since those have numbers."""
    found = re.search(rf'"{name}"\s*:\s*(?={re.escape(opening)})', text)
    return found and json.JSONDecoder().raw_decode(text, found.end())[0]


def _check_merges(merges: Iterable[str | list[str]], prefix: str) -> None:
    """The library cuts the prefix off unseen, and aborts the process if that splits a character."""
    for merge in merges:
        if not (merge.split(" ") if isinstance(merge, str) else merge)[-1].startswith(prefix):
            raise ValueError(f"the merge {merge!r:.40} lacks the subword prefix {prefix!r:.40}")


def _frame(stored: Tokenizer) -> Frame:
    for step in steps(stored.post_processor):
        named = {
            part["SpecialToken"]["id"] for part in step.get("single", ()) if "SpecialToken" in part
        }
        if undefined := named.difference(step.get("special_tokens", ())):
            raise ValueError(f"its post_processor does not define {min(undefined)!r:.40}")
    probe = Tokenizer(models.WordLevel({"a": 0}, "a"))
    probe.post_processor = stored.post_processor
    encoding = probe.encode("a")
    position = encoding.special_tokens_mask.index(0)
    return encoding.ids[:position], encoding.ids[position + 1 :]
