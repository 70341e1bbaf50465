"""What a tokenizer cannot read of a prompt. A model answers that as fluently as anything else."""

from collections.abc import Iterable

from nextok.errors import NextokError
from nextok.text.tokenizers.base import Tokenizer
from nextok.text.words import is_word_character

_MOST_NAMED = 10


def unknown_parts(tokenizer: Tokenizer, text: str) -> tuple[list[str], int]:
    """A text's unknown characters, or a word model's unknown words, and how many it has in all.

    Tokens will not do as the measure: a run of unknown characters may be a single one.
    """
    ids, spans = tokenizer.spans(text)
    name = None if tokenizer.unknown is None else tokenizer.label(tokenizer.unknown).strip()
    unknown, special = list[str](), list[str]()  # a mask, say, is in no language
    for token, (start, end) in zip(ids, spans, strict=True):
        if token == tokenizer.unknown or token in tokenizer.special:
            part = "".join(text[start:end].split())
            (unknown if token == tokenizer.unknown and part != name else special).append(part)
    if tokenizer.whole_words:
        return unknown, sum(token != tokenizer.line_feed for token in ids) - len(special)
    return list("".join(unknown)), len("".join(text.split())) - sum(map(len, special))


def refuse_mostly_unknown(tokenizer: Tokenizer, text: str, subject: str) -> None:
    parts, count = unknown_parts(tokenizer, text)
    # A word model meets new words all the time. But unspaced text is one word to it, however long.
    is_new_word = tokenizer.whole_words and len(parts) == 1 and not _is_unspaced(parts[0])
    if 2 * len(parts) > count and not is_new_word:
        raise NextokError(
            f"{subject} is mostly unknown to the model: the vocabulary lacks {len(parts):,} of its "
            f"{_counted(tokenizer, count)} ({_named(parts)}); use a model that knows this language."
        )


def unknown_notice(tokenizer: Tokenizer, texts: Iterable[str]) -> str | None:
    parts = [part for text in texts for part in unknown_parts(tokenizer, text)[0]]
    if not parts:
        return None
    return (
        f"The model's vocabulary lacks {_named(parts)}, so it reads "
        f"{_counted(tokenizer, len(parts))} as unknown."
    )


def _is_unspaced(text: str) -> bool:
    return any(letter.isalpha() and not is_word_character(letter) for letter in text)


def _counted(tokenizer: Tokenizer, count: int) -> str:
    return f"{count:,} {'word' if tokenizer.whole_words else 'character'}{'s' * (count != 1)}"


def _named(parts: list[str]) -> str:
    distinct = list(dict.fromkeys(parts))
    named = ", ".join(repr(part[:30]) for part in distinct[:_MOST_NAMED])
    return named + f" and {len(distinct) - _MOST_NAMED:,} more" * (len(distinct) > _MOST_NAMED)
