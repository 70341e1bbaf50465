"""What `Model.explain` returns."""

import html
import json
import math
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from nextok.decoding.request import Generation
from nextok.explain.page import document
from nextok.explain.steps import Step


@dataclass(frozen=True)
class Explanation:
    """docs/explain.md describes every field. In a notebook it shows itself as the page."""

    generation: Generation | None  # None for a model that does not generate
    steps: list[Step] = field(repr=False)  # one for each new token, or each mask
    _facts: dict[str, Any] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as strict JSON holds it: a figure that is not finite is None."""
        return dict(json.loads(self._json()))

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return document(self._json())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe title="nextok explain" sandbox="allow-scripts" '
            f'style="width: 100%; height: 800px; border: 0; resize: vertical" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe>'
        )

    def _json(self) -> str:
        facts = {"generation": self.generation, "steps": self.steps, **self._facts}
        # The largest part by far is known to be plain and finite already.
        plain = {key: value if key == "inside" else _plain(value) for key, value in facts.items()}
        return json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return _plain(vars(value)) if is_dataclass(value) else value
