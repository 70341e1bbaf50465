"""From the files that a user names to what a neural model is trained on."""

from collections.abc import Callable
from itertools import chain, compress
from pathlib import Path
from typing import Literal

import numpy as np

from nextok.errors import NextokError
from nextok.files.datasets import Shape
from nextok.text.tokenizers import trained
from nextok.text.tokenizers.base import Tokenizer
from nextok.text.tokenizers.loading import load_tokenizer
from nextok.text.tokenizers.trained import TokenizerKind
from nextok.training.data import storing, vocabulary
from nextok.training.data.encoding import encode_records
from nextok.training.data.examples import Prepared, Records, Text
from nextok.training.data.spool import Files, Spool, spool
from nextok.training.data.unknowns import Unknowns

Kind = Literal["decoder", "encoder-decoder", "masked"]

_SHAPES: dict[Kind, tuple[Shape, ...]] = {
    "decoder": ("text", "pairs", "chat"),
    "encoder-decoder": ("pairs",),
    "masked": ("text",),
}


def prepare(
    scratch: Path,
    corpus: list[str],
    *,
    kind: Kind,
    target: list[str] | None = None,
    valid: list[str] | None = None,
    valid_target: list[str] | None = None,
    column: str | None = None,
    target_column: str | None = None,
    encoding: str | None = None,
    tokenizer: TokenizerKind | Path | None = None,
    vocab_size: int | None = None,
    resuming: bool = False,
    announce: Callable[[str], None] = lambda stage: None,
) -> Prepared:
    """Tokenise a corpus into `scratch`, an empty folder that must outlive the result.

    A `tokenizer` that is a path names a model's folder, whose tokenizer is used as it is.
    """
    if [*corpus, *(target or []), *(valid or []), *(valid_target or [])].count("-") > 1:
        raise NextokError("Standard input can be read only once; put the other text in a file.")
    if valid_target and not valid:
        raise NextokError("--valid-target has no sources; name their file with --valid.")
    files = Files(corpus, target or None, column, target_column, encoding)
    try:
        announce("Reading")
        read = spool(scratch / "corpus", files, _SHAPES[kind])
        held_out = None
        if valid:
            valid_files = files._replace(
                paths=valid, targets=valid_target or None, target_flag="--valid-target"
            )
            held_out = spool(scratch / "held-out", valid_files, (read.shape,))

        if isinstance(tokenizer, Path):
            folder, learned = tokenizer.absolute(), None
        elif read.shape == "chat":
            raise _no_template(read)
        else:
            announce("Learning the vocabulary")
            folder = learned = scratch.absolute() / "tokenizer"
            vocabulary.learn(folder, read, _specials(kind, read.shape), tokenizer, vocab_size)
        loaded = load_tokenizer(folder)
        if read.shape == "chat" and not loaded.has_chat_template:
            raise _no_template(read)

        announce("Tokenising")
        unknowns = Unknowns(loaded, learned=bool(learned), refuses=not resuming)
        parts: tuple[Text, Text] | tuple[Records, Records]
        references: list[str] = []
        if read.shape == "text":
            parts = _texts(read, held_out, loaded, unknowns)
        else:
            has_encoder = kind == "encoder-decoder"
            parts, references = _records(read, held_out, loaded, has_encoder, unknowns)
        for copy in filter(None, (read, held_out)):
            copy.path.unlink()
    except OSError as error:
        raise NextokError(
            f"Cannot write the tokenised corpus in {scratch} ({error.strerror or error}); "
            "free some disk space there."
        ) from None
    generation = _generation(kind, loaded) if learned else {}
    return Prepared(
        parts[0], parts[1], folder, learned, generation, references, storing.fingerprint(*parts)
    )


def _no_template(corpus: Spool) -> NextokError:
    return NextokError(
        f"{corpus.name} holds conversations, and this model has no chat template; "
        "fine-tune a chat model with --from, or train on text or pairs."
    )


def _specials(kind: Kind, shape: Shape) -> trained.SpecialTokens:
    if kind == "decoder":
        return trained.DECODER if shape == "text" else trained.DECODER_PAIRS
    return trained.MASKED if kind == "masked" else trained.ENCODER_DECODER


def _generation(kind: Kind, tokenizer: Tokenizer) -> dict[str, int]:
    ids = {} if tokenizer.eos is None else {"eos_token_id": tokenizer.eos}
    if kind == "decoder":  # an empty prompt starts a line
        return ids | {"bos_token_id": tokenizer.encode("\n")[0]}
    ids["pad_token_id"] = trained.PAD
    return ids if kind == "masked" else ids | {"decoder_start_token_id": trained.PAD}


def _texts(
    corpus: Spool, held_out: Spool | None, tokenizer: Tokenizer, unknowns: Unknowns
) -> tuple[Text, Text]:
    def stored(part: Spool, least: int) -> Text:
        text = storing.store_text(part.path.with_suffix(".ids"), part, tokenizer, least)
        unknowns.check(part, text)
        return text

    text = stored(corpus, storing.LEAST_TOKENS)
    if held_out is None:
        return storing.split_text(corpus.path.with_suffix(".ids"), text)
    return text, stored(held_out, storing.LEAST_HELD_OUT_TOKENS)


def _records(
    corpus: Spool,
    held_out: Spool | None,
    tokenizer: Tokenizer,
    has_encoder: bool,
    unknowns: Unknowns,
) -> tuple[tuple[Records, Records], list[str]]:
    """The two parts, and the targets of the held-out pairs."""
    (train, hashes), *others = (
        storing.store_records(
            part.path.with_suffix(".ids"), encode_records(part, tokenizer, has_encoder)
        )
        for part in filter(None, (corpus, held_out))
    )
    unknowns.check(corpus, train)
    if held_out:
        valid = others[0][0]
        unknowns.check(held_out, valid)
        chosen = np.ones(len(valid), bool)
    else:
        chosen = storing.held_out_records(hashes, corpus.name)
        train, valid = train.select(~chosen), train.select(chosen)
    pairs = chain.from_iterable((held_out or corpus).batches()) if corpus.shape == "pairs" else ()
    return (train, valid), [target for _, target in compress(pairs, chosen)]
