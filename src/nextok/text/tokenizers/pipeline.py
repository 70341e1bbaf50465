"""A tokenizer that the `tokenizers` library runs: that of most neural models."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat

import numpy as np
import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from nextok.errors import NextokError
from nextok.text.chat import ChatTemplate, Segment, checked_messages
from nextok.text.tokenizers.base import IdArray, Span, Tokenizer, checked_size, checked_text
from nextok.text.tokenizers.decoders import WordPiece, byte_level, decoder_of, whole_word
from nextok.text.words import WORD_OR_LINE_FEED

Frame = tuple[list[int], list[int]]  # the ids before and after a text

_GAP_PROBE = 1024
_UNKNOWN_CHARACTER = "\U0010fffd"  # a private-use character that no vocabulary holds


class PipelineTokenizer(Tokenizer):
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named: Mapping[str, str],
        frame: Frame,
        chat_template: str | None = None,
        kind: str | None = None,
    ) -> None:
        """`backend` adds no tokens itself: `frame` holds those before and after a text.

        `named` has the special tokens by role, and `kind` is set if nextok trained the tokenizer.
        """
        self._backend, self._named = backend, named
        self.chat_template, self._kind = chat_template, kind
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self.whole_words = kind == "word"
        self.line_feed = backend.model.token_to_id("\n") if self.whole_words else None
        self._decoder = whole_word if self.whole_words else decoder_of(backend)
        self._gapless, model_size = _extent(backend)

        self.size = checked_size(max(model_size, max(self._added, default=0) + 1))
        self.leading, self.trailing = tuple(frame[0]), tuple(frame[1])
        self.bos, self.eos, self.mask = (
            backend.token_to_id(named[role]) if role in named else None
            for role in ("bos_token", "eos_token", "mask_token")
        )
        self.unknown = self._find_unknown()
        if absent := [i for i in (*self.leading, *self.trailing) if self._find(i) is None]:
            raise ValueError(f"it puts the id {absent[0]} around a text, but has no such token")
        flagged = (token_id for token_id, token in self._added.items() if token.special)
        self.special = frozenset([*flagged, *self.leading, *self.trailing])
        self.strips_leading_space = self._adds_leading_space()

    def encode_chat(
        self,
        messages: object,
        continue_final_message: bool | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> list[int]:
        if self.chat_template is None:
            return super().encode_chat(messages)
        template, encoder = self._chat
        return encoder.encode(template.render(messages, continue_final_message, variables))

    def encode_answer(self, messages: object) -> tuple[list[int], list[int]]:
        if self.chat_template is None:
            return super().encode_answer(messages)
        template, encoder = self._chat
        prompt, answer = template.render_answer(checked_messages(messages))
        # A token may span the two, but a model that is given the prompt cannot write that one.
        # A line feed then stands in for the prompt, since a text's start may be given a space.
        for lead in prompt, [Segment("\n", False)], []:
            before, both = encoder.encode(lead), encoder.encode(lead + answer)
            if both[: len(before)] == before:
                break
        ids = both[len(before) :]
        if self.eos is not None and not (answer and answer[-1].special):
            ids.append(self.eos)
        return before if lead is prompt else encoder.encode(prompt), ids

    def encode_batch(self, texts: Sequence[str], *, target: bool = False) -> list[IdArray]:
        if self._kind in ("char", "word"):
            return [self._look_up(text) for text in texts]
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # one text at a time, the failure is explained
            return super().encode_batch(texts)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def piece_after(self, before: str, token_id: int) -> bytes:
        if isinstance(self._decoder, WordPiece):
            return self._decoder.after(before, self._find(token_id) or "").encode()
        return super().piece_after(before, token_id)

    @property
    def spacing_context(self) -> int:
        if isinstance(self._decoder, WordPiece):
            return WordPiece.CONTEXT
        return super().spacing_context

    def label(self, token_id: int) -> str:
        bare = isinstance(self._decoder, WordPiece) and self._find(token_id)
        return bare or super().label(token_id)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = _encode(self._backend, text).ids
        return ids

    def _split(self, text: str, target: bool) -> tuple[list[int], list[Span]]:
        encoding = _encode(self._backend, text)
        return encoding.ids, encoding.offsets

    def _token(self, token_id: int) -> str | None:
        added = self._added.get(token_id)
        token: str | None = added.content if added else self._backend.id_to_token(token_id)
        return token

    def _to_bytes(self, token_id: int, token: str) -> bytes:
        verbatim = token_id in self._added and self._decoder is byte_level
        return token.encode() if verbatim else self._decoder(token)

    @cached_property
    def _chat(self) -> tuple[ChatTemplate, "_SegmentEncoder"]:
        special = [token.content for token in self._added.values() if token.special]
        template = ChatTemplate(self.chat_template or "", self._named, special)
        return template, _SegmentEncoder(self._backend, self.unknown)

    def _look_up(self, text: str) -> IdArray:
        """Characters or words, which a dictionary finds many times faster than the library."""
        ids, added = self._lookup_table
        if any(token in text for token in added):
            return np.array(self._ids(text), np.uint32)
        units = re.findall(WORD_OR_LINE_FEED, text) if self.whole_words else text
        return np.fromiter(map(ids.get, units, repeat(self.unknown)), np.uint32)

    @cached_property
    def _lookup_table(self) -> tuple[dict[str, int], list[str]]:
        """The vocabulary, and the added tokens that the library matches before it splits a text."""
        as_text = self._backend.encode_special_tokens
        added = [token.content for token in self._added.values() if not (as_text and token.special)]
        return self._backend.get_vocab(with_added_tokens=False), added

    def _find_unknown(self) -> int | None:
        model = self._backend.model
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        if self._decoder is byte_level and None not in map(model.token_to_id, alphabet):
            return None
        try:
            tokens = model.tokenize(_UNKNOWN_CHARACTER)
        except Exception:  # it has no such token, and refuses unknown text
            return None
        return tokens[0].id if len(tokens) == 1 else None  # several are the character's bytes

    def _adds_leading_space(self) -> bool:
        word = "a"
        if self._backend.normalizer is not None:
            word = self._backend.normalizer.normalize_str(word)
        if self._backend.pre_tokenizer is not None:
            word = "".join(part for part, _ in self._backend.pre_tokenizer.pre_tokenize_str(word))
        return self._decoder(word).startswith(b" ")


class _SegmentEncoder:
    """Encodes a prompt in which only the segments marked special are special tokens.

    Encoding segments one by one would give each the leading space of a text's start, and ignore
    the tokens that swallow white space. So the whole prompt goes through a copy of the tokenizer
    that knows its special tokens only under names that nobody can guess.
    """

    def __init__(self, backend: tokenizers.Tokenizer, unknown: int | None) -> None:
        added = backend.get_added_tokens_decoder()
        secret = os.urandom(16).hex()
        self._aliases = {
            token.content: f"<{secret}:{token_id}>"
            for token_id, token in added.items()
            if token.special
        }
        aliased = {
            token_id: AddedToken(
                self._aliases[token.content],
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            if token.special
            else token
            for token_id, token in added.items()
        }
        self._aliased = bare_copy(backend)
        self._aliased.add_tokens(list(aliased.values()))
        self._true_ids = {self._aliased.token_to_id(t.content): i for i, t in aliased.items()}
        self._reserved = {i: t.content for i, t in added.items() if t.special and i != unknown}

    def encode(self, segments: Iterable[Segment]) -> list[int]:
        # Each is checked by itself, or an error would quote an alias.
        parts = (self._aliases[t] if special else checked_text(t) for t, special in segments)
        ids = []
        for token_id in _encode(self._aliased, "".join(parts)).ids:
            if token_id in self._true_ids:
                ids.append(self._true_ids[token_id])
            elif token_id in self._reserved:
                # Some vocabularies also list a special token as an ordinary entry: spell it out.
                letters = map(self._aliased.model.tokenize, self._reserved[token_id])
                ids += [token.id for tokens in letters for token in tokens]
            else:
                ids.append(token_id)
        return ids


def bare_copy(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Shares the vocabulary and steps, without added tokens, framing, truncation or padding."""
    copy = tokenizers.Tokenizer(backend.model)
    copy.normalizer = backend.normalizer
    copy.pre_tokenizer = backend.pre_tokenizer
    copy.decoder = backend.decoder
    return copy


def _encode(backend: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    # The batch methods start a thread pool, which makes the library complain after a fork.
    try:
        return backend.encode(text, add_special_tokens=False)
    except Exception as error:
        raise NextokError(
            f"The model's tokenizer cannot encode this text ({error}); "
            "remove the characters that its vocabulary lacks."
        ) from error
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic inside `tokenizers` is no Exception
        raise NextokError(
            f"The model's tokenizer is damaged ({error}); download or save it again."
        ) from error


def _extent(backend: tokenizers.Tokenizer) -> tuple[int, int]:
    """How many of the vocabulary's first ids are known to be in use, and its highest id + 1."""
    # Listing a large vocabulary is slow. A gap pushes ids past the count of entries: look there.
    count = backend.get_vocab_size(with_added_tokens=False)
    token_of = backend.model.id_to_token
    beyond = map(token_of, range(count, count + _GAP_PROBE))
    if count > _GAP_PROBE and token_of(count - 1) is not None and not any(beyond):
        return count, count
    return 0, max(backend.get_vocab(with_added_tokens=False).values()) + 1
