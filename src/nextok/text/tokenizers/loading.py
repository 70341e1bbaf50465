"""Load the tokenizer in a checkpoint's folder."""

from pathlib import Path

import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers

from nextok.errors import NextokError
from nextok.text.tokenizers import families
from nextok.text.tokenizers.base import Tokenizer
from nextok.text.tokenizers.families import Family
from nextok.text.tokenizers.pipeline import PipelineTokenizer, bare_copy
from nextok.text.tokenizers.sentencepiece_model import read_sentencepiece
from nextok.text.tokenizers.settings import Settings, reading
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


def load_tokenizer(folder: Path) -> Tokenizer:
    """A tokenizer that gives the same ids as transformers' AutoTokenizer."""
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
        return _load_pipeline(path, settings)


def _load_pipeline(path: Path, settings: Settings) -> Tokenizer:
    is_t5 = settings.class_name == "T5Tokenizer" or settings.model_type == "t5"
    count = settings.get("extra_ids", 100) if is_t5 else 0
    if not isinstance(count, int) or count > _MOST_SENTINELS:
        raise ValueError(f"extra_ids is not a number up to {_MOST_SENTINELS}")
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(count))]
    with reading(path):
        stored, fallback = _read_vocabulary(path, sentinels)
        if not stored.get_vocab_size(with_added_tokens=False):
            raise ValueError("its vocabulary is empty")

    family = families.family_of(stored, settings, fallback)
    backend = bare_copy(stored)
    family.configure(backend, settings)
    named = settings.named_tokens(family.default_tokens)
    special = [*named.values(), *settings.extra_tokens()]
    special += [AddedToken(s, special=True) for s in sentinels if stored.token_to_id(s) is not None]
    backend.add_tokens(_added_tokens(stored, settings, special))
    backend.encode_special_tokens = settings.get("split_special_tokens", False)
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    if family is families.BERT and "unk_token" in named:
        backend.model.unk_token = named["unk_token"].content

    names = {role: token.content for role, token in named.items()}
    if family.frame is None and path.name == "tokenizer.json":
        frame = _stored_frame(stored)
    else:
        before, after = family.frame or (
            ["bos_token"] if settings.get("add_bos_token") else [],
            ["eos_token"] if settings.get("add_eos_token") else [],
        )
        ids = {role: backend.token_to_id(name) for role, name in names.items()}
        frame = (
            [token_id for role in before if (token_id := ids.get(role)) is not None],
            [token_id for role in after if (token_id := ids.get(role)) is not None],
        )
    own = _OWN_KINDS.get(str(settings.get("nextok_tokenizer")), PipelineTokenizer)
    return own(backend, names, frame, settings.chat_template())


def _read_vocabulary(path: Path, sentinels: list[str]) -> tuple[tokenizers.Tokenizer, Family]:
    """What a file holds, and the family to assume if the settings name none that fits."""
    if path.name == "tokenizer.json":
        return tokenizers.Tokenizer.from_buffer(path.read_bytes()), families.GENERIC
    if path.name == "vocab.txt":
        # Text mode ends lines only at \n and \r. A repeated entry keeps its last id.
        with path.open(encoding="utf-8-sig") as lines:
            ids = {line.rstrip("\n"): token_id for token_id, line in enumerate(lines)}
        return tokenizers.Tokenizer(models.WordPiece(ids)), families.BERT
    if path.name == "vocab.json":
        merges = path.with_name("merges.txt")
        if not merges.is_file():
            raise ValueError("merges.txt is not beside it")
        try:
            backend = tokenizers.Tokenizer(models.BPE.from_file(str(path), str(merges)))
        except Exception as error:
            raise ValueError(f"it or merges.txt is damaged: {error}") from error
        backend.pre_tokenizer = pre_tokenizers.ByteLevel()
        return backend, families.GPT2
    backend = read_sentencepiece(path, sentinels)
    return backend, families.LLAMA if isinstance(backend.model, models.BPE) else families.GENERIC


def _added_tokens(
    stored: tokenizers.Tokenizer, settings: Settings, special: list[AddedToken]
) -> list[AddedToken]:
    """Every token to match whole, in the order that gives each its id."""
    in_file, in_settings = stored.get_added_tokens_decoder(), settings.added_tokens()
    # tokenizer.json outranks added_tokens.json, but not tokenizer_config.json.
    by_id = in_file | in_settings if settings.get("added_tokens_decoder") else in_settings | in_file
    tokens = {by_id[token_id].content: by_id[token_id] for token_id in sorted(by_id)}
    for token in special:
        tokens.setdefault(token.content, token).special = True
    return list(tokens.values())


def _stored_frame(stored: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer.json puts before and after a text."""
    probe = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a"))
    probe.post_processor = stored.post_processor
    encoding = probe.encode("a")
    position = encoding.special_tokens_mask.index(0)
    return encoding.ids[:position], encoding.ids[position + 1 :]
