"""What a tokenizer's class implies, where its files are silent.

A bare vocabulary (vocab.txt, vocab.json or a SentencePiece model) does not say how a text is split
or framed, so that is taken from the class, as in transformers. A tokenizer.json says it all, and
the class only tells which of its special tokens has which role.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from nextok.text.tokenizers.settings import Settings
from nextok.text.tokenizers.spelling import SPACE_MARK

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Family:
    kind: (
        str  # of bare vocabulary: vocab.txt, vocab.json, or a SentencePiece model's BPE or Unigram
    )
    configure: Callable[[Tokenizer, Settings], None]
    default_tokens: Mapping[str, str] = field(default_factory=dict)
    frame: tuple[list[str], list[str]] | None = None  # the tokens around every text, if fixed


def _configure_gpt2(backend: Tokenizer, settings: Settings) -> None:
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


def _configure_t5(backend: Tokenizer, settings: Settings) -> None:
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
GENERIC = Family("Unigram", lambda backend, settings: None)
GPT2 = Family("vocab.json", _configure_gpt2, _tokens(bos=_END, eos=_END, unk=_END))
QWEN = Family("vocab.json", _configure_qwen, _tokens(eos=_END, unk=_END, pad=_END))
BART = Family(
    "vocab.json",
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
    "vocab.txt",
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


def families_of(settings: Settings) -> list[Family]:
    """Those that the settings name, the likeliest first."""
    named = [_BY_CLASS.get(settings.class_name), _BY_MODEL_TYPE.get(settings.model_type)]
    if settings.model_type == "qwen2":  # these checkpoints often name the wrong class
        named.reverse()
    return [family for family in named if family]


def family_of(settings: Settings, kind: str) -> Family:
    """The family of a bare vocabulary: the one named, unless that has another kind of file."""
    candidates = *families_of(settings), GPT2, BERT, LLAMA, GENERIC
    return next(family for family in candidates if family.kind == kind)
