"""Tell the encoding of bytes that do not declare one."""

import re

# The everyday characters of each encoding, in order of preference on a tie. They decide first,
# because charset-normalizer often takes a line of French for Big5, or of GBK for nothing at all.
_EVERYDAY = {
    "cp1252": re.compile(
        rb"[\x80\x84-\x86\x8a\x8c\x91-\x97\x99\x9a\x9c\x9e-\xa3\xa5\xa7\xa9-\xab\xae\xb0-\xfc]"
    ),
    "gb18030": re.compile(rb"[\xa1-\xa3\xb0-\xd7][\xa1-\xfe]"),
    "cp950": re.compile(rb"[\xa1-\xc6][\x40-\x7e\xa1-\xfe]"),
}
_EVERYDAY_SHARE = 0.8
# Letters of other scripts come in runs; accented letters stand between plain ones.
_RUN = re.compile(rb"[\xa1-\xff]{3,}|(?<![A-Za-z])[\xb0-\xff][\xa1-\xff](?![A-Za-z])")
_SHIFT_JIS_KANA = re.compile(rb"(?:\x82[\x9f-\xf1]){2}")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_ASCII = bytes(range(128))


def guess_encoding(block: bytes) -> str:
    """The encoding of some whole lines; UTF-8 when no other is convincing."""
    lines = [line for line in block.splitlines() if not line.isascii()][:200]
    sample = b"\n".join(lines)
    if _is_mostly_utf8(sample):
        return "utf-8"
    shares = {encoding: _everyday_share(sample, encoding) for encoding in _EVERYDAY}
    likeliest = max(shares, key=shares.__getitem__)
    is_everyday = shares[likeliest] >= _EVERYDAY_SHARE
    # A short line of Chinese can be valid UTF-8 by chance; a line of anything else is not.
    is_chinese = is_everyday and likeliest != "cp1252"
    if not is_chinese and 4 * sum(map(_is_mostly_utf8, lines)) >= len(lines):
        return "utf-8"
    if is_everyday:
        return likeliest
    if len(sample.translate(None, _ASCII)) < 8:  # stray bytes are evidence of nothing
        return "utf-8"

    from charset_normalizer import from_bytes

    # Cyrillic and Japanese compete so that they are not taken for rare Chinese.
    candidates = [*_EVERYDAY, "cp1251"] + (["cp932"] if _SHIFT_JIS_KANA.search(sample) else [])
    best = from_bytes(sample, cp_isolation=candidates, preemptive_behaviour=False).best()
    return best.encoding if best else "utf-8"


def guess_wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a byte-order mark: the one that gives the most plain ASCII."""
    head = head[:4096]
    if 4 * head.count(0) < len(head) and not is_binary(head) and _is_mostly_utf8(head):
        return None  # a stray NUL
    counts = {}
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = head.decode(encoding, "replace")
        plain = len(text.encode("ascii", "ignore"))
        clean = "\ufffd" not in text[:-1] and not _CONTROL.search(text)
        # Most bytes decode as UTF-16, but the line ends of other encodings get lost on the way.
        if clean and plain and (text.count("\n") >= head.count(b"\n") / 4):
            counts[encoding] = plain
    return max(counts, key=counts.__getitem__, default=None)


def is_binary(head: bytes) -> bool:
    """Whether a file starts with more control characters than text ever has."""
    start = head[:4096].decode("latin-1")
    controls = len(_CONTROL.findall(start))
    return start.startswith("%PDF-") or controls > 2 + len(start) // 50


def _is_mostly_utf8(sample: bytes) -> bool:
    """Whether valid characters outnumber bad sequences by more than GBK manages by chance."""
    text = sample.decode(errors="replace")
    bad = text.count("\ufffd") - sample.count("\ufffd".encode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - bad
    return valid >= 3 * bad


def _everyday_share(sample: bytes, encoding: str) -> float:
    if encoding == "cp1252":
        sample = _RUN.sub(lambda run: b"\xff" * len(run[0]), sample)
    characters = re.findall(r"[^\x00-\x7f]", sample.decode(encoding, "replace"))[:2000]
    everyday = (_EVERYDAY[encoding].fullmatch(c.encode(encoding, "ignore")) for c in characters)
    return sum(map(bool, everyday)) / len(characters)
