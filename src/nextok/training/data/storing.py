"""Writing token ids to disk, and holding some of them out."""

import hashlib
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nextok.errors import NextokError
from nextok.text.tokenizers.base import Tokenizer
from nextok.training.data.cutting import encode_stream
from nextok.training.data.encoding import Encoded
from nextok.training.data.examples import Records, Text, mapped
from nextok.training.data.spool import Spool

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT_TOKENS, MOST_HELD_OUT_RECORDS = 32_768, 1000
LEAST_TOKENS, LEAST_HELD_OUT_TOKENS = 16, 2
_PASSAGE_TOKENS = 2048


def store_text(path: Path, corpus: Spool, tokenizer: Tokenizer, least: int) -> Text:
    dtype = np.uint16 if tokenizer.size <= 1 << 16 else np.uint32
    with path.open("wb") as file:
        for ids in encode_stream(tokenizer, corpus.blocks()):
            file.write(ids.astype(dtype).data)
    tokens = mapped(path, dtype)
    if len(tokens) < least:
        raise NextokError(
            f"{corpus.name} comes to {len(tokens)} token{'s' * (len(tokens) != 1)}, and at least "
            f"{least} are needed; use more text."
        )
    return Text(tokens)


def split_text(path: Path, text: Text) -> tuple[Text, Text]:
    """Passages from all over the text change places with its end, in the file that it maps.

    The end itself would be one topic, or the last file: a poor sample, and a loss to the training.
    """
    count = int(len(text.tokens) * HELD_OUT_SHARE)
    count = min(max(count, LEAST_HELD_OUT_TOKENS), MOST_HELD_OUT_TOKENS)
    passages = count // _PASSAGE_TOKENS
    tokens = np.memmap(path, text.tokens.dtype, "r+")
    for index in range(passages):
        start = (len(tokens) - count) * (2 * index + 1) // (2 * passages)
        inside = tokens[start:][:_PASSAGE_TOKENS]
        at_end = tokens[index * _PASSAGE_TOKENS - count :][:_PASSAGE_TOKENS]
        inside[:], at_end[:] = at_end.copy(), inside.copy()
    tokens.flush()
    return Text(text.tokens[:-count]), Text(text.tokens[-count:])


def store_records(path: Path, encoded: Iterable[Encoded]) -> tuple[Records, NDArray[np.uint64]]:
    """The records, and for each a hash of its source."""
    lengths, hashes = array("q"), bytearray()
    flags_path = path.with_suffix(".flags")
    with path.open("wb") as ids, flags_path.open("wb") as flags:
        for records, prompt in encoded:
            digest = hashlib.blake2b(np.array(prompt, "<u4").data, digest_size=8).digest()
            for source, tokens, trained in records:
                ids.write(source.tobytes() + tokens.tobytes())
                flags.write(bytes(len(source)) + trained.tobytes())
                lengths.extend((len(source), len(tokens)))
                hashes += digest
    sizes = np.frombuffer(lengths, np.int64).reshape(-1, 2)
    totals = sizes.sum(axis=1)
    starts = totals.cumsum() - totals
    stored = Records(mapped(path, np.uint32), mapped(flags_path, np.bool_), starts, sizes)
    return stored, np.frombuffer(hashes, "<u8")


def held_out_records(hashes: NDArray[np.uint64], name: str) -> NDArray[np.bool_]:
    """Whole groups of records with one source, taken in the order of their hashes."""
    sources, counts = np.unique(hashes, return_counts=True)
    if len(sources) < 2:
        raise NextokError(
            f"{name} has {len(hashes):,} record{'s' * (len(hashes) > 1)} with 1 source, and "
            "holding some out needs at least 2 sources; add more, or name a file with --valid."
        )
    room = min(max(int(len(hashes) * HELD_OUT_SHARE), 1), MOST_HELD_OUT_RECORDS)
    fitting = np.flatnonzero(counts <= room)
    chosen = fitting[counts[fitting].cumsum() <= room] if len(fitting) else counts.argmin()
    return np.isin(hashes, sources[chosen])


def fingerprint(*parts: Text | Records) -> str:
    digest = hashlib.sha256()
    for part in parts:
        for values in vars(part).values():
            digest.update(f"{values.shape}".encode())
            digest.update(values.data)
    return digest.hexdigest()[:32]
