"""Train, generate with and score autoregressive language models.

>>> model = nextok.load("openai-community/gpt2")
>>> print(model.generate("I am a", max_new_tokens=20))

The names in `__all__` are the public interface. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from nextok.errors import NextokError

if TYPE_CHECKING:
    from nextok.decoding.filters import distribution
    from nextok.decoding.request import Candidate, Generation
    from nextok.explain.explanation import Explanation
    from nextok.loading import load
    from nextok.model import Model
    from nextok.scoring.results import Score
    from nextok.training import train

__version__ = "0.1.0"
__all__ = [
    "Candidate",
    "Explanation",
    "Generation",
    "Model",
    "NextokError",
    "Score",
    "distribution",
    "load",
    "train",
]

# Imported on first use, so that `nextok --help` waits for none of them.
_MODULES = {
    "Candidate": "decoding.request",
    "Explanation": "explain.explanation",
    "Generation": "decoding.request",
    "Model": "model",
    "Score": "scoring.results",
    "distribution": "decoding.filters",
    "load": "loading",
    "train": "training",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'nextok' has no attribute {name!r}")
    return getattr(import_module(f"nextok.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
