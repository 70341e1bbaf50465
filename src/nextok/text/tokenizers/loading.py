"""Load the tokenizer in a checkpoint's folder."""

from pathlib import Path

import tokenizers
from tokenizers import AddedToken, models

from nextok.errors import NextokError
from nextok.text.tokenizers import families
from nextok.text.tokenizers.base import Tokenizer
from nextok.text.tokenizers.pipeline import Frame, PipelineTokenizer, bare_copy
from nextok.text.tokenizers.sentencepiece_model import read_sentencepiece
from nextok.text.tokenizers.settings import Settings, reading
from nextok.text.tokenizers.tokenizer_file import (
    add_numbered,
    check_added_tokens,
    read_tokenizer_file,
)
from nextok.text.tokenizers.units import CharPipeline, WordPipeline

_MOST_SENTINELS = 100_000
_OWN_KINDS: dict[str, type[PipelineTokenizer]] = {"char": CharPipeline, "word": WordPipeline}
_VOCABULARY_FILES = (  # in order of preference
    "source.spm",
    "target.spm",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
)

# A pipeline that adds nothing to a text, the special tokens by role, and the ids around a text.
_Parts = tuple[tokenizers.Tokenizer, dict[str, str], Frame]


def load_tokenizer(folder: Path) -> Tokenizer:
    """It gives the ids that its tokenizer.json does, or without one those of transformers."""
    path = next((folder / name for name in _VOCABULARY_FILES if (folder / name).is_file()), None)
    if path is None:
        raise NextokError(
            f"{folder} holds no tokenizer; add the model's tokenizer.json, vocab.json with "
            "merges.txt, vocab.txt or SentencePiece model."
        )
    settings = Settings(folder)
    # Each vocabulary file answers for its own faults; any other is a setting of the wrong shape.
    with reading(folder / "tokenizer_config.json"):
        if path.suffix == ".spm":
            from nextok.text.tokenizers.marian import MarianTokenizer

            return MarianTokenizer(folder, settings)
        read = _from_tokenizer_file if path.name == "tokenizer.json" else _from_vocabulary
        backend, names, frame = read(path, settings)
        backend.encode_special_tokens = settings.get("split_special_tokens", False)
        template = settings.chat_template()
    own = _OWN_KINDS.get(str(settings.get("nextok_tokenizer")), PipelineTokenizer)
    with reading(path):
        check_added_tokens(backend)
        return own(backend, names, frame, template)


def _from_tokenizer_file(path: Path, settings: Settings) -> _Parts:
    """The settings may add tokens and give them roles. Nothing in the file is overruled."""
    with reading(path):
        backend, frame = read_tokenizer_file(path)
    own = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = settings.added_tokens()
    with reading(settings.added_tokens_file):
        new = [
            (token_id, token)
            for token_id, token in listed.items()
            if backend.id_to_token(token_id) is None and backend.token_to_id(token.content) is None
        ]
        add_numbered(backend, new)
    family = next(iter(families.families_of(settings)), families.GENERIC)
    defaults = {role: name for role, name in family.default_tokens.items() if name in own}
    named = settings.named_tokens(defaults)
    special = [*named.values(), *settings.extra_tokens()]
    special += [token for token in listed.values() if token.special]
    _add_special(backend, [t for t in special if backend.token_to_id(t.content) is not None])
    return backend, {role: token.content for role, token in named.items()}, frame


def _from_vocabulary(path: Path, settings: Settings) -> _Parts:
    is_t5 = settings.class_name == "T5Tokenizer" or settings.model_type == "t5"
    count = settings.get("extra_ids", 100) if is_t5 else 0
    if not isinstance(count, int) or count > _MOST_SENTINELS:
        raise ValueError(f"extra_ids is not a number up to {_MOST_SENTINELS}")
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(count))]
    with reading(path):
        stored = _read_vocabulary(path, sentinels)
        if not stored.get_vocab_size(with_added_tokens=False):
            raise ValueError("its vocabulary is empty")
    kind = type(stored.model).__name__ if path.suffix == ".model" else path.name
    family, backend = families.family_of(settings, kind), bare_copy(stored)
    family.configure(backend, settings)

    in_file, in_settings = stored.get_added_tokens_decoder(), settings.added_tokens()
    # A SentencePiece model's own tokens outrank added_tokens.json, but not tokenizer_config.json.
    by_id = in_file | in_settings if settings.get("added_tokens_decoder") else in_settings | in_file
    with reading(settings.added_tokens_file):
        add_numbered(backend, by_id.items())
    named = settings.named_tokens(family.default_tokens)
    special = [*named.values(), *settings.extra_tokens()]
    special += [AddedToken(s, special=True) for s in sentinels if stored.token_to_id(s) is not None]
    _add_special(backend, special)
    if family is families.BERT and "unk_token" in named:
        backend.model.unk_token = named["unk_token"].content

    names = {role: token.content for role, token in named.items()}
    roles = family.frame or (
        ["bos_token"] if settings.get("add_bos_token") else [],
        ["eos_token"] if settings.get("add_eos_token") else [],
    )
    ids = {role: backend.token_to_id(name) for role, name in names.items()}
    before, after = ([i for role in side if (i := ids.get(role)) is not None] for side in roles)
    return backend, names, (before, after)


def _read_vocabulary(path: Path, sentinels: list[str]) -> tokenizers.Tokenizer:
    if path.name == "vocab.txt":
        # Text mode ends lines only at \n and \r. A repeated entry keeps its last id.
        with path.open(encoding="utf-8-sig") as lines:
            ids = {line.rstrip("\n"): token_id for token_id, line in enumerate(lines)}
        return tokenizers.Tokenizer(models.WordPiece(ids))
    if path.name == "vocab.json":
        merges = path.with_name("merges.txt")
        if not merges.is_file():
            raise ValueError("merges.txt is not beside it")
        try:
            return tokenizers.Tokenizer(models.BPE.from_file(str(path), str(merges)))
        except Exception as error:
            raise ValueError(f"it or merges.txt is damaged: {error}") from error
    return read_sentencepiece(path, sentinels)


def _add_special(backend: tokenizers.Tokenizer, tokens: list[AddedToken]) -> None:
    """One that is already matched whole keeps its way with the white space around it."""
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    changed = {}
    for token in tokens:
        if token.content not in known or not known[token.content].special:
            changed[token.content] = known.setdefault(token.content, token)
            changed[token.content].special = True
    backend.add_tokens(list(changed.values()))
