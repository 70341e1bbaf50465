"""The tokenizer in a GGUF file's metadata. It gives the ids that llama.cpp does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from nextok.errors import NextokError
from nextok.text.tokenizers.config import blaming
from nextok.text.tokenizers.decoders import SPACE_MARK
from nextok.text.tokenizers.pipeline import PipelineTokenizer
from nextok.text.tokenizers.sentencepiece import possible_merges

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # a token's types
# Phi-3's own tokenizer drops the white space after every added token but these. A file has no word
# for that, so llama.cpp goes by the model's name.
UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"
_KINDS = "llama", "gpt2", "t5"
_NORMALISING = "precompiled_charsmap", "remove_extra_whitespaces", "add_space_prefix"
_MOST_PIECE_CHARACTERS = 256  # finding a piece's merges takes the square of its length
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names only one end token, though a chat model's turn may end in another.
ENDS_OF_TURN = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<eos>", "<EOT>"),
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
}


class _Splitting(NamedTuple):
    """How a text is cut into words, within which byte pairs merge."""

    patterns: tuple[str, ...]  # each cuts up what the one before it gives
    whole_words: bool = False  # a word that is in the vocabulary is not built from merges
    adds_bos: bool = False

    def step(self) -> pre_tokenizers.Sequence:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, as_bytes])


_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    upper, lower = (rf"(?:(?=[\p{{L}}\p{{M}}])[^{other}])" for other in ("a-z", "A-Z"))
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
SPLITTINGS = {
    name: splitting
    for names, splitting in [
        ("gpt-2 phi-2 mpt olmo granite-docling", _Splitting((_GPT2,))),
        ("smollm starcoder refact command-r minerva-7b", _Splitting((_ONE, _GPT2))),
        ("llama-bpe llama3 llama-v3 falcon3 lfm2", _Splitting((_by_word(_THREE),), True, True)),
        ("dbrx smaug-bpe", _Splitting((_by_word(_THREE),))),
        ("qwen2 deepseek-r1-qwen stablelm2 megrez", _Splitting((_by_word(_ONE),))),
        ("qwen35", _Splitting((_by_word(_ONE, r"\p{L}\p{M}"),))),
        ("tekken pixtral", _Splitting((_by_case(_ONE),), True, True)),
        ("gpt-4o", _Splitting((_by_case(_THREE, f"(?:{_SUFFIX})?"),))),
    ]
    for name in names.split()
}


def load_gguf_tokenizer(path: Path, metadata: Mapping[str, Any]) -> PipelineTokenizer:
    def get(key: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", default)

    kind, pre = get("model"), get("pre")
    if kind not in _KINDS or (kind == "gpt2" and pre not in list(SPLITTINGS)):
        key, known = ("pre", SPLITTINGS) if kind == "gpt2" else ("model", _KINDS)
        raise NextokError(
            f"In {path}, tokenizer.ggml.{key} is {get(key)!a:.60}, which nextok does not support; "
            f"choose a file where it is one of {', '.join(known)}."
        )
    if kind == "t5" and (key := next(filter(get, _NORMALISING), "")):
        raise NextokError(
            f"{path} sets tokenizer.ggml.{key}, which nextok does not support where "
            "tokenizer.ggml.model is t5; choose another file."
        )
    with blaming(path):
        tokens = list(get("tokens"))
        types = get("token_type", [NORMAL] * len(tokens))[: len(tokens)]
        while types[len(tokens) - 1] == UNUSED:  # they pad the vocabulary to the model's size
            tokens.pop()
        ids = {token: index for index, token in enumerate(tokens)}
        if len(ids) < len(tokens) or "" in ids:
            raise ValueError("a token is empty, or is listed twice")
        if kind == "llama":
            backend = _sentencepiece(ids, get("scores"), get("add_space_prefix", True))
        elif kind == "t5":
            backend = _unigrams(tokens, get("scores"), get("unknown_token_id", 2))
        else:
            backend = _byte_pairs(ids, get("merges"), SPLITTINGS[pre])

        usual = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
        by_role = {role: get(f"{key}_token_id", usual.get(key)) for role, key in _ROLES.items()}
        named = {f"{role}_token": tokens[i] for role, i in by_role.items() if i in range(len(ids))}
        if is_endless(metadata):
            named.pop("eos_token", None)
        strips = any(
            name in str(metadata.get("general.name")).lower() for name in ("phi-3", "phi3")
        )
        backend.add_tokens(
            [
                AddedToken(
                    token,
                    special=type != USER_DEFINED or token in ENDS_OF_TURN,
                    rstrip=strips and token not in UNSTRIPPED,
                    normalized=False,
                )
                for token, type in zip(tokens, types, strict=False)
                if type in (UNKNOWN, CONTROL, USER_DEFINED) or token in ENDS_OF_TURN
            ]
        )
        adds_bos = get(
            "add_bos_token", SPLITTINGS[pre].adds_bos if kind == "gpt2" else kind == "llama"
        )
        frame = (
            [ids[named["bos_token"]]] if adds_bos else [],
            [ids[named["eos_token"]]] if get("add_eos_token", kind == "t5") else [],
        )
        template = metadata.get("tokenizer.chat_template")
        return PipelineTokenizer(backend, named, frame, str(template) if template else None)


def is_endless(metadata: Mapping[str, Any]) -> bool:
    """llama.cpp needs an end token, so an exported model of characters names its unknown one."""
    kind, end, unknown = (
        metadata.get(f"tokenizer.ggml.{key}")
        for key in ("model", "eos_token_id", "unknown_token_id")
    )
    return kind == "t5" and end == unknown


def _unigrams(tokens: list[str], scores: list[float], unknown: int) -> tokenizers.Tokenizer:
    entries = list(zip(tokens, scores, strict=False))
    backend = tokenizers.Tokenizer(models.Unigram(entries, unknown, byte_fallback=False))
    backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    backend.decoder = decoders.Replace(SPACE_MARK, " ")
    return backend


def _byte_pairs(ids: dict[str, int], merges: list[str], words: _Splitting) -> tokenizers.Tokenizer:
    pairs = [(merge[:cut], merge[cut + 1 :]) for merge in merges if (cut := merge.find(" ", 1)) > 0]
    backend = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=words.whole_words))
    backend.pre_tokenizer = words.step()
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(ids: dict[str, int], scores: list[float], spaced: bool) -> tokenizers.Tokenizer:
    """The pair that makes the piece of the highest score merges first."""
    if max(map(len, ids)) > _MOST_PIECE_CHARACTERS:
        raise ValueError(f"a token has over {_MOST_PIECE_CHARACTERS} characters")
    by_score = dict(sorted(ids.items(), key=lambda entry: -scores[entry[1]]))
    backend = tokenizers.Tokenizer(models.BPE(ids, possible_merges(by_score), byte_fallback=True))
    marks = normalizers.Replace(" ", SPACE_MARK)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE_MARK)] * spaced + [marks])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback()]
    )
    return backend
