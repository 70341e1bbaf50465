"""The language tokens of a model that translates between many languages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nextok.errors import NextokError, Option

OPTIONS = "source_lang", "target_lang"
# NLLB's, mBART's and M2M-100's. The code is the part that matches a group.
_TOKEN = re.compile(r"([a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})|__([a-z]{2,3})__")
_MOST_SUGGESTED = 6


def code_of(token: str) -> str | None:
    found = _TOKEN.fullmatch(token)
    return found and (found[1] or found[2])


@dataclass(frozen=True, eq=False)
class Languages:
    ids: Mapping[str, int]  # by code
    ends_source: bool = False  # the source's token follows its end token; otherwise it comes first
    starts_decoder: bool = False  # the target's is the decoder's start; otherwise its first output

    def token(self, option: str, code: str | None) -> int:
        if code and code in self.ids:
            return self.ids[code]
        fault = f" is {code!r:.40}, which this model lacks" if code else " is missing"
        starts = [code[:2].lower()] if code else []
        near = [each for each in self.ids if each.startswith(tuple(starts))]
        near = near or [each for each in self.ids if each.startswith(("en", "zh", "de", "fr"))]
        raise NextokError(
            Option(option),
            f"{fault}; give one of its {len(self.ids)} codes, such as "
            f"{', '.join((near or [*self.ids])[:_MOST_SUGGESTED])}. `nextok info` lists them all.",
        )

    def frame(self, code: str | None, end: list[int]) -> tuple[list[int], list[int]]:
        """The tokens before and after a source."""
        token = self.token("source_lang", code)
        return ([], [*end, token]) if self.ends_source else ([token], end)

    def opening(self, code: str | None) -> list[int]:
        """What the decoder writes before a target."""
        token = self.token("target_lang", code)
        return [] if self.starts_decoder else [token]

    @property
    def setting(self) -> str:
        """The key of generation_config.json by which transformers chooses the target."""
        return "decoder_start_token_id" if self.starts_decoder else "forced_bos_token_id"

    def defaults(self, generation: Mapping[str, Any]) -> dict[str, Any]:
        """The languages that a checkpoint's generation settings name.

        A tokenizer's config may name a source too, but transformers saves English there unasked.
        """
        forced = (code for code, token in self.ids.items() if token == generation.get(self.setting))
        return {
            "source_lang": generation.get("source_lang"),
            "target_lang": generation.get("target_lang") or next(forced, None),
        }


def refuse_languages(given: Mapping[str, object]) -> None:
    """For a model without them."""
    for name in filter(given.get, OPTIONS):
        raise NextokError("This model has no language tokens; leave ", Option(name), " out.")
