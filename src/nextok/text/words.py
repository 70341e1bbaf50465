"""What makes a word, in scripts with and without spaces."""

import re
import unicodedata
from itertools import groupby, pairwise

WORD_OR_LINE_FEED = r"\n|[^ \t-\r]+"  # the tokens of a neural model's word tokenizer

_HAN = (
    "\u2e80-\u2fdf"  # radicals
    "\u3005\u3007\u3021-\u3029\u3038-\u303b"  # repetition marks and numerals
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00016fe2\U00016fe3\U00016ff0-\U00016ff6"
    "\U00020000-\U0003ffff"  # two planes set aside for the extensions
)
# Curly quotes, dashes and ellipses are left out: English uses the same ones.
_CHINESE_PUNCTUATION = (
    "\u3001-\u3003\u3008-\u3011\u3014-\u301f\u3030\u303d"
    "\ufe10-\ufe19\ufe30-\ufe6b"  # vertical and small forms
    "\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65\uffe0-\uffe6"  # full-width forms
)
_OTHER_UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f\U000116d0-\U000116ff"  # Myanmar
    "\u1780-\u17ff\u19e0-\u19ff"  # Khmer
    "\u1950-\u19df\u1a20-\u1aaf\uaa80-\uaadf"  # the Tai scripts
    "\u1b00-\u1b7f\ua980-\ua9df"  # Balinese, Javanese
    "\u3000-\u312f\u31a0-\u31ff\uff66-\uff9f\U0001aff0-\U0001b2ff"  # kana, Bopomofo, Nushu
    "\ua000-\ua4cf\U00016fe0-\U00018dff"  # Yi, Tangut, Khitan
)
_VARIATION_SELECTORS = "\ufe00-\ufe0f\U000e0100-\U000e01ef"  # they follow emoji and Han

# Where a script without spaces has been cut into words, a space follows every second to fifth
# letter. Spaces that only stand in for commas are rarer.
_SEGMENTED_SHARE = 1 / 6


def _is_among(character: str, ranges: str) -> bool:
    # `re` compiles a class on first use and remembers it, which keeps importing this cheap.
    return re.fullmatch(f"[{ranges}]", character) is not None


def is_word_character(character: str) -> bool:
    """Whether this is a letter, digit or combining mark of a script that spaces its words."""
    if character.isascii():
        return character.isalnum()
    category = unicodedata.category(character)
    in_words = category[0] in "LM" or category == "Nd"
    return in_words and not _is_among(character, _HAN + _OTHER_UNSPACED + _VARIATION_SELECTORS)


def is_unspaced(character: str) -> bool:
    """Whether this is a character or punctuation mark of a script without spaces."""
    return is_chinese(character) or _is_among(character, _OTHER_UNSPACED)


def is_chinese(character: str) -> bool:
    """Whether this is a Han character, or Chinese or full-width punctuation."""
    return not character.isascii() and _is_among(character, _HAN + _CHINESE_PUNCTUATION)


def is_chinese_punctuation(character: str) -> bool:
    return not character.isascii() and _is_among(character, _CHINESE_PUNCTUATION)


def is_unspaced_letter(character: str) -> bool:
    return character.isalpha() and not is_word_character(character)


def is_segmented(text: str) -> bool:
    """Whether spaces separate most of a text's words, by its script or by a word segmenter."""
    if text.isascii():
        return True
    runs = [(role, len(list(run))) for role, run in groupby(_roles(text))]
    unspaced = [length for role, length in runs if role == "u"]
    order = "".join(role for role, _ in runs)
    untagged = order.replace("u.w ", "u ")  # a segmenter may write parts of speech: 北京/ns
    cuts = sum(a == "u" and b == "u" for a, b in pairwise(untagged.replace(" ", "")))
    joins = sum(unspaced) - len(unspaced)
    return sum(unspaced) <= order.count("w") or cuts > _SEGMENTED_SHARE * (cuts + joins)


def mean_unspaced_length(text: str) -> float:
    """How many letters of scripts without spaces stand between two spaces, where any do."""
    roles = _roles(text)
    counts = [roles.count("u", *word.span()) for word in re.finditer(r"\S+", text, re.ASCII)]
    return sum(counts) / max(1, len(counts) - counts.count(0))


def _roles(text: str) -> str:
    """For each character: w in a spaced word, u for an unspaced letter, a space, or a dot."""

    def role(character: str) -> str:
        if is_word_character(character):
            return "w"
        return "u" if character.isalpha() else " " if character in " \t" else "."

    return text.translate({ord(character): role(character) for character in set(text)})
