"""Learning the tokenizer of a neural model, and writing the files that transformers reads too."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from nextok._ngram import Unit, count_tokens
from nextok.checks import integer
from nextok.text.tokenizers.learning import MOST_BPE_TOKENS
from nextok.text.tokenizers.trained import FILES, TokenizerKind
from nextok.text.tokenizers.units import WORDS

# What BPE may merge within: a line feed stands alone, and the bounds keep long runs linear in time.
_BPE_PIECES = (
    r"\n| ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|[^\S\n]{1,32}(?!\S)|\s"
)
_MOST_ALPHABET_SHARE = 2 / 3  # of a BPE vocabulary; the rest is left for merges


@dataclass(frozen=True)
class Specials:
    by_role: dict[str, str]  # in the order of their ids
    unknown: str = "<unk>"
    frame: str = "$A"  # what `encode` puts around a text


PAD = 0  # the id of the pad token, where there is one
STREAM = Specials({})
ANSWERS = Specials({"eos_token": "</s>"})
TRANSLATION = Specials({"pad_token": "<pad>", "eos_token": "</s>"}, frame="$A </s>")
MASKED = Specials(
    {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"},
    unknown="[UNK]",
    frame="[CLS] $A [SEP]",
)


def write_tokenizer(
    folder: Path, kind: TokenizerKind, specials: Specials, texts: Iterable[str], vocab_size: int
) -> None:
    """`vocab_size` is an upper bound, and counts the special tokens."""
    by_role = dict(specials.by_role)
    if kind == "bpe":
        pipeline = _learn_bpe([*by_role.values()], list(texts), vocab_size)
    else:
        reserved = [*by_role.values(), specials.unknown, "\n"]
        pipeline = _learn_units(kind, reserved, specials.unknown, texts, vocab_size)
    if kind == "char":  # to the word tokenizer it is a word, as it is in many corpora
        by_role["unk_token"] = specials.unknown
    pipeline.add_special_tokens(
        [
            # A mask stands for a piece of BPE together with the space before it.
            AddedToken(token, special=True, lstrip=kind == "bpe" and role == "mask_token")
            for role, token in by_role.items()
        ]
    )
    framing = [(token, pipeline.token_to_id(token)) for token in specials.by_role.values()]
    pipeline.post_processor = TemplateProcessing(specials.frame, special_tokens=framing)
    settings = {
        # Without this name, a loader would substitute the class of the model's family.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "nextok_tokenizer": kind,
        **by_role,
        "split_special_tokens": "mask_token" not in by_role,  # only a mask is ever typed
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    for name, text in zip(FILES, (pipeline.to_str(), json.dumps(settings, indent=2)), strict=True):
        (folder / name).write_bytes(text.encode() + b"\n")


def _learn_units(
    kind: TokenizerKind, reserved: Sequence[str], unknown: str, texts: Iterable[str], size: int
) -> Tokenizer:
    integer(len(reserved) + 1)("vocab_size", size)
    unit = Unit.word if kind == "word" else Unit.character
    tokens = [token for token, _ in _ranked(texts, unit) if token not in reserved]
    ids = {token: token_id for token_id, token in enumerate([*reserved, *tokens][:size])}
    pipeline = Tokenizer(models.WordLevel(ids, unknown))
    if kind == "char":
        pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        pipeline.decoder = decoders.Fuse()
        return pipeline
    pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(WORDS.pattern), "removed", invert=True)
    pipeline.decoder = decoders.Sequence(
        [
            decoders.WordPiece(" ", cleanup=False),  # no word has this prefix, so all get a space
            decoders.Fuse(),
            decoders.Replace(Regex(r" ?\n ?"), "\n"),
        ]
    )
    return pipeline


def _learn_bpe(reserved: list[str], texts: list[str], size: int) -> Tokenizer:
    """Merges characters, not bytes, so that a Chinese one is a token before any word is.

    A character outside the alphabet is spelled in bytes.
    """
    alphabet = [chr(code) for code in range(0x80)]
    reserved = reserved + [f"<0x{byte:02X}>" for byte in range(0x80, 0x100)]
    least = len(reserved) + len(alphabet)
    integer(least, MOST_BPE_TOKENS)("vocab_size", size)
    alphabet += recurring_characters(texts)[: int((size - least) * _MOST_ALPHABET_SHARE)]
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        show_progress=False,
        special_tokens=reserved,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
    )
    learner = Tokenizer(models.BPE(byte_fallback=True))
    learner.pre_tokenizer = pre_tokenizers.Split(Regex(_BPE_PIECES), "isolated")
    learner.train_from_iterator(texts, trainer)
    pipeline = Tokenizer(learner.model)  # in which the bytes are not special tokens
    pipeline.pre_tokenizer = learner.pre_tokenizer
    pipeline.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return pipeline


def recurring_characters(texts: Iterable[str]) -> list[str]:
    """Those beyond ASCII, the commonest first."""
    ranked = _ranked(texts, Unit.character)
    return [character for character, count in ranked if count > 1 and not character.isascii()]


def _ranked(texts: Iterable[str], unit: Unit) -> list[tuple[str, int]]:
    counts = zip(*count_tokens((text.encode() for text in texts), unit), strict=True)
    return sorted(counts, key=lambda entry: (-entry[1], entry[0]))
