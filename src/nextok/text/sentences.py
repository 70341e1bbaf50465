"""A source cut into the sentences that a translator was trained on, and their answers joined."""

import re
from typing import NamedTuple

from nextok.text.words import is_chinese

# T5's "translate English to German:", and its rewordings for Flan-T5.
_TRANSLATE = re.compile(
    r" *translate(?: [\w-]{1,20}){0,4}? (?:in)?to(?: [\w()-]{1,20}){1,3} ?:\s*", re.IGNORECASE
)
_TARGET_CODE = re.compile(r" *>>[^\s<>]{1,30}<<\s*")  # Marian's >>deu<<
_TASK = re.compile(r" *[a-z][a-z0-9 ]{0,40}:\s", re.IGNORECASE)  # T5's others, as "summarize: "
_LINE = re.compile(r"[^\r\n\u2028\u2029]+")
# Each has its own abbreviations. English rules, the fallback, also know Chinese full stops.
_LANGUAGES = {
    "arabic": "ar",
    "chinese": "zh",
    "dutch": "nl",
    "french": "fr",
    "german": "de",
    "greek": "el",
    "italian": "it",
    "japanese": "ja",
    "polish": "pl",
    "portuguese": "pt",
    "romanian": "ro",
    "russian": "ru",
    "spanish": "es",
    "ara": "ar",
    "zho": "zh",
    "nld": "nl",
    "fra": "fr",
    "deu": "de",
    "ell": "el",
    "ita": "it",
    "jpn": "ja",
    "pol": "pl",
    "por": "pt",
    "ron": "ro",
    "rus": "ru",
    "spa": "es",
}


class Sentences(NamedTuple):
    sources: list[str]  # each with its prefix
    gaps: list[str]  # what stands before each sentence, and after the last


def asks_for_translation(source: str) -> bool:
    return bool(_TRANSLATE.match(source))


def without_prefix(source: str) -> str:
    match = _TRANSLATE.match(source) or _TARGET_CODE.match(source) or _TASK.match(source)
    return source[match.end() :] if match else source


def split(source: str, language: str | None) -> Sentences | None:
    """None for a lone sentence. What has no letter, such as a rule or an emoji, joins a gap."""
    from sentencex import segment

    prefix, text = _prefixed(source)
    if len(lines := [*_LINE.finditer(text)]) == 1:  # as read from a file: that end parts nothing
        text = text.rstrip("\r\n")
    sources, gaps, end, code = [], [], 0, _code(prefix, language)
    for line in lines:
        own, rest = _prefixed(line[0])
        position = line.start() + len(own)
        if own:
            prefix, code = own, _code(own, language)
        for sentence in map(str.strip, segment(code, rest)):
            start = text.index(sentence, position)
            position = start + len(sentence)
            if any(map(str.isalpha, sentence)):
                sources.append(f"{prefix.strip()} {sentence}".lstrip())
                gaps.append(text[end : line.start() if own else start])
                end, own = position, ""
    gaps.append(text[end:])
    is_lone = len(sources) == 1 and not "".join(gaps).strip(" ")
    return Sentences(sources, gaps) if sources and not is_lone else None


def joint(before: str, gap: str) -> str:
    """What follows a translation, if more does. Whether that is a space is up to its language."""
    if gap.strip(" \u3000"):
        return gap
    return " " if before and not is_chinese(before[-1]) else ""


def _prefixed(text: str) -> tuple[str, str]:
    match = _TRANSLATE.match(text) or _TARGET_CODE.match(text)
    return (match[0], text[match.end() :]) if match else ("", text)


def _code(prefix: str, language: str | None) -> str:
    named = re.search(r"(\w+) (?:in)?to ", prefix.lower())
    name = named[1] if named else language or ""
    return _LANGUAGES.get(name, name if len(name) == 2 else "en")
