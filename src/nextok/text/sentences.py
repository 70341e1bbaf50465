"""Splitting a source into sentences, as translation models expect, and joining the results."""

import re
from itertools import groupby, pairwise
from typing import NamedTuple

from nextok.text.words import is_chinese, is_unspaced

# T5's "translate English to German:", and its rewordings for Flan-T5.
_TRANSLATE = re.compile(
    r" *translate(?: [\w-]{1,20}){0,4}? (?:in)?to(?: [\w()-]{1,20}){1,3} ?:\s*", re.IGNORECASE
)
_TARGET_CODE = re.compile(r" *>>[^\s<>]{1,30}<<\s*")  # Marian's >>deu<<
_TASK = re.compile(r" *[a-z][a-z0-9 ]{0,40}:\s", re.IGNORECASE)  # T5's others, as "summarize: "
_LINE = re.compile(r"[^\r\n\u2028\u2029]+")
_SENTENCE_END = re.compile(r"[.!?…][\"'”’»)]*(\s|$)|[。！？]")
_CLOSED = re.compile(r"[.!?…:;。！？：；][\"'”’»)」』）]{0,3}$")
_RUNNING_TEXT = re.compile(r"(?!\w{1,2}[.)、]\s)[\"“‘(「（$£€]?\w")  # and no item of a list
_NARROWEST, _NARROWEST_FULL = 20, 40  # columns, of a line that was wrapped
# Each has its own abbreviations. English rules, the fallback, also know Chinese full stops.
_LANGUAGES = {
    "ar": ("arabic", "ara"),
    "de": ("german", "deu"),
    "el": ("greek", "ell"),
    "es": ("spanish", "spa"),
    "fr": ("french", "fra"),
    "it": ("italian", "ita"),
    "ja": ("japanese", "jpn"),
    "nl": ("dutch", "nld"),
    "pl": ("polish", "pol"),
    "pt": ("portuguese", "por"),
    "ro": ("romanian", "ron"),
    "ru": ("russian", "rus"),
    "zh": ("chinese", "zho"),
}


class Sentences(NamedTuple):
    sources: list[str]  # each with its prefix
    gaps: list[str]  # what stands before each sentence, and after the last


def asks_for_translation(source: str) -> bool:
    return bool(_TRANSLATE.match(source))


def is_blank(source: str) -> bool:
    """Whether there is nothing to translate. A model would invent a sentence."""
    return not _prefixed(source)[1].strip()


def without_prefix(source: str) -> str:
    match = _TRANSLATE.match(source) or _TARGET_CODE.match(source) or _TASK.match(source)
    return source[match.end() :] if match else source


def split(source: str, language: str | None) -> Sentences | None:
    """None for a lone sentence. What has no letter, such as a rule or an emoji, joins a gap."""
    from sentencex import segment

    prefix, text = _prefixed(source)
    blocks = groupby(text.splitlines(keepends=True), str.isspace)
    text = "".join(_unwrapped(list(lines)) for _, lines in blocks)
    lines = [*_LINE.finditer(text)]
    if len(lines) == 1:  # as read from a file: that end separates nothing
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


def _unwrapped(lines: list[str]) -> str:
    """Lines that no blank one separates, without the breaks that hard wrapping put in sentences.

    Headings, lists and a file's one sentence a line keep theirs.
    """
    widths = [len(line) + sum(map(is_chinese, line)) for line in map(str.rstrip, lines)]
    unfinished = [
        width >= _NARROWEST and _may_continue(line, following.lstrip())
        for width, (line, following) in zip(widths, pairwise(lines), strict=False)
    ]
    full = max(_NARROWEST_FULL, 0.8 * max(widths))
    is_punctuated = any(map(_SENTENCE_END.search, lines))
    is_prose = is_punctuated or lines[0].lstrip()[:1].isupper()
    # Before a capital, or in a script without any, only the lines' even length shows the wrapping.
    filled = [is_open and width >= full for is_open, width in zip(unfinished, widths, strict=False)]
    is_filled = is_punctuated and 2 * sum(filled) >= len(filled)
    parts = lines[:1]
    for index, line in enumerate(lines[1:]):
        last, first = lines[index].rstrip()[-1:], line.lstrip()[:1]
        runs_on = unfinished[index] and is_prose and (first.islower() or last in ",，、")
        if runs_on or (is_filled and filled[index]):
            is_tight = last == "-" or is_unspaced(last) or is_unspaced(first)
            parts[-1:] = parts[-1].rstrip(), "" if is_tight else " ", line.lstrip()
        else:
            parts.append(line)
    return "".join(parts)


def _may_continue(line: str, following: str) -> bool:
    is_open = line.endswith(("\n", "\r")) and not _CLOSED.search(line.rstrip())
    return is_open and bool(_RUNNING_TEXT.match(following)) and not _prefixed(following)[0]


def _prefixed(text: str) -> tuple[str, str]:
    match = _TRANSLATE.match(text) or _TARGET_CODE.match(text)
    return (match[0], text[match.end() :]) if match else ("", text)


def _code(prefix: str, language: str | None) -> str:
    named = re.search(r"(\w+) (?:in)?to ", prefix.lower())
    name = named[1] if named else language or ""
    codes = (code for code, names in _LANGUAGES.items() if name in names)
    return next(codes, name if len(name) == 2 else "en")
