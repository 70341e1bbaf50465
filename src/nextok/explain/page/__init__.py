"""The page that shows an explanation. Its parts are the files beside this one."""

from functools import cache
from importlib.resources import files
from string import Template

_PANELS = "text", "candidates", "beams", "lookups", "guesses", "attention", "path", "options"
_STYLES = "theme", "layout", "heatmap", *_PANELS
# They share one scope, in this order.
_SCRIPTS = "dom", "english", "chinese", "language", "format", "heatmap", *_PANELS, "view"


@cache
def style() -> str:
    return "\n".join(_read("styles", f"{name}.css") for name in _STYLES)


@cache
def script() -> str:
    """It defines one global, `nextok`; see the end of view.js."""
    body = "\n".join(_read("scripts", f"{name}.js") for name in _SCRIPTS)
    return f'(() => {{\n"use strict";\n{body}}})();\n'


def document(json_text: str) -> str:
    data = json_text.replace("<", "\\u003c")  # so that no text can end the element that holds it
    return Template(_read("index.html")).substitute(style=style(), script=script(), data=data)


def _read(*path: str) -> str:
    return files(__name__).joinpath(*path).read_text(encoding="utf-8")
