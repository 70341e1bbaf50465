"""A SentencePiece model file as a `tokenizers.Tokenizer`.

The `sentencepiece` library shows neither a model's kind nor its normalisation table without
protobuf, so the five fields needed are read here.
"""

import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

# Field numbers and enumerations of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE, _PIECE_TYPE = 1, 2, 3
_TRAINER_MODEL_TYPE = 3
_NORMALIZER_TABLE = 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_UNIGRAM, _BPE = 1, 2


def read_sentencepiece(path: Path, sentinels: list[str]) -> Tokenizer:
    """`sentinels` follow the file's own pieces, as T5's do."""
    model = _fields(path.read_bytes())
    pieces = [_fields(piece) for piece in model[_PIECES]]
    texts = [piece[_PIECE_TEXT][0].decode() for piece in pieces]
    types = [_last(piece[_PIECE_TYPE], _NORMAL) for piece in pieces]
    if _UNKNOWN not in types or not model[_NORMALIZER]:
        raise ValueError("it is not a whole SentencePiece model")
    unknown, byte_fallback = types.index(_UNKNOWN), _BYTE in types

    model_type = _last(_fields(_last(model[_TRAINER], b""))[_TRAINER_MODEL_TYPE], _UNIGRAM)
    if model_type == _UNIGRAM:
        scores = [struct.unpack("<f", _last(piece[_PIECE_SCORE], bytes(4)))[0] for piece in pieces]
        entries = list(zip(texts, scores, strict=True))
        entries += [(sentinel, 0.0) for sentinel in sentinels if sentinel not in texts]
        backend = Tokenizer(models.Unigram(entries, unknown, byte_fallback))
        whole = {_CONTROL}
    elif model_type == _BPE:
        ids = {text: token_id for token_id, text in enumerate(texts)}
        backend = Tokenizer(models.BPE(ids, _merges(ids), byte_fallback=byte_fallback))
        whole = {_CONTROL, _USER_DEFINED}
    else:
        raise ValueError("only unigram and BPE SentencePiece models are supported")

    if table := _last(_fields(model[_NORMALIZER][-1])[_NORMALIZER_TABLE], b""):
        backend.normalizer = normalizers.Precompiled(table)
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    backend.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != _USER_DEFINED)
            for text, kind in zip(texts, types, strict=True)
            if kind in whole or kind == _UNKNOWN
        ]
    )
    return backend


def _merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to make a piece from two others. Pieces are stored in the order they merge."""
    return [
        (text[:cut], text[cut:])
        for text in ids
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]


def _last(values: list[Any], default: Any) -> Any:
    return values[-1] if values else default


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    """The values of a protobuf message by field number, each an integer or bytes."""
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, position = _varint(message, position)
            fields[number].append(value)
            continue
        if wire_type == 2:
            length, position = _varint(message, position)
        else:
            length = {1: 8, 5: 4}.get(wire_type, len(message))
        if position + length > len(message):
            raise ValueError("it is not a whole SentencePiece model")
        fields[number].append(message[position : position + length])
        position += length
    return fields


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it is not a whole SentencePiece model")
