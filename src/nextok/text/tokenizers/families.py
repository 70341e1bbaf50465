"""What transformers' tokenizer classes impose on a vocabulary.

transformers keeps only the vocabulary of a tokenizer.json whose class it knows, and rebuilds the
steps around it from tokenizer_config.json. Giving its ids means doing the same.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nextok.text.tokenizers.settings import Settings
from nextok.text.tokenizers.spelling import SPACE_MARK, steps

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Family:
    kind: str  # of vocabulary, as `_kind_of` names it
    configure: Callable[[Tokenizer, Settings], None]
    default_tokens: Mapping[str, str] = field(default_factory=dict)
    frame: tuple[list[str], list[str]] | None = None  # the tokens around every text, if fixed


def _configure_gpt2(backend: Tokenizer, settings: Settings) -> None:
    backend.model.unk_token = None
    backend.model.ignore_merges = False
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()


def _configure_qwen(backend: Tokenizer, settings: Settings) -> None:
    _configure_gpt2(backend, settings)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False), use_regex=False),
        ]
    )


def _configure_llama(backend: Tokenizer, settings: Settings) -> None:
    scheme = "always" if settings.get("legacy") else "first"
    if not settings.get("add_prefix_space", True):
        scheme = "never"
    backend.model.byte_fallback = True
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])


def _configure_t5(backend: Tokenizer, settings: Settings) -> None:
    stored = backend.normalizer
    candidates: Any = stored if isinstance(stored, normalizers.Sequence) else [stored]
    tables = (step for step in candidates if isinstance(step, normalizers.Precompiled))
    backend.normalizer = next(tables, None)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )


def _configure_bert(backend: Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()


def _tokens(**by_role: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in by_role.items()}


_END = "<|endoftext|>"
GENERIC = Family("any", lambda backend, settings: None)
GPT2 = Family("bytes", _configure_gpt2, _tokens(bos=_END, eos=_END, unk=_END))
QWEN = Family("bytes", _configure_qwen, _tokens(eos=_END, unk=_END, pad=_END))
BART = Family(
    "bytes",
    _configure_gpt2,
    _tokens(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"),
    frame=(["cls_token"], ["sep_token"]),
)
LLAMA = Family("BPE", _configure_llama, _tokens(bos="<s>", eos="</s>", unk="<unk>"))
T5 = Family(
    "Unigram",
    _configure_t5,
    _tokens(eos="</s>", unk="<unk>", pad="<pad>"),
    frame=([], ["eos_token"]),
)
BERT = Family(
    "WordPiece",
    _configure_bert,
    _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
    frame=(["cls_token"], ["sep_token"]),
)

_BY_CLASS = {
    "BartTokenizer": BART,
    "BertTokenizer": BERT,
    "GPT2Tokenizer": GPT2,
    "LlamaTokenizer": LLAMA,
    "Qwen2Tokenizer": QWEN,
    "RobertaTokenizer": BART,
    "T5Tokenizer": T5,
}
_BY_MODEL_TYPE = {"bart": BART, "bert": BERT, "gpt2": GPT2, "qwen2": QWEN, "qwen3": QWEN, "t5": T5}


def family_of(backend: Tokenizer, settings: Settings, fallback: Family) -> Family:
    """The family that the settings name, unless the vocabulary is plainly of another kind."""
    # Qwen2 checkpoints often name the wrong class, so transformers does not ask them.
    if settings.class_name and settings.model_type != "qwen2":
        family = _BY_CLASS.get(settings.class_name)
    else:
        family = _BY_MODEL_TYPE.get(settings.model_type)
    return family if family and family.kind == _kind_of(backend) else fallback


def _kind_of(backend: Tokenizer) -> str:
    byte_level = any(step["type"] == "ByteLevel" for step in steps(backend.pre_tokenizer))
    if byte_level and isinstance(backend.model, models.BPE):
        return "bytes"
    return type(backend.model).__name__
