"""The peers' settings. Which are fastest depends on the processor, so the `tuning` cases try them.

They keep the winners in `SAVED`, which may also be edited. Without it, the defaults here apply.
"""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.inputs import CACHE, LABELS

SAVED = CACHE / "settings.json"
Settings = dict[str, str]


class Choice(NamedTuple):
    name: str
    default: Settings
    changes: list[Settings]  # each is tried on the default

    def best(self) -> Settings:
        return self.default | _saved().get(self.name, {})

    def save(self, settings: Settings) -> None:
        SAVED.write_text(json.dumps(_saved() | {self.name: settings}, indent=2), encoding="utf-8")


def llama_cpp(model: str, kind: str, work: str, depth: int = 0) -> Choice:
    """For "prefill" or "decode", after a context of `depth` tokens where that is not short.

    The names are those of llama-bench's flags.
    """
    name = f"llama.cpp {kind.upper()}, {LABELS[model]}, {work}"
    # A mapped file gets no huge pages.
    default = {"load-mode": "none", "flash-attn": "on", "repack": "1"}
    if not depth:
        return Choice(
            name, default, [{"load-mode": "mmap"}, {"flash-attn": "off"}, {"repack": "0"}]
        )
    # Deep into a context, flash attention can cost a third of the speed.
    default = llama_cpp(model, kind, work).best() | {"flash-attn": "off"}
    return Choice(f"{name} after {depth:,} tokens", default, [{"flash-attn": "on"}])


def llama_lookup() -> Choice:
    """llama-server's flags. Its repacked kernels take four rows, so drafts of 3 and 7 fill them.

    Its own defaults, a match of 12 tokens and a draft of 48, are meant for rewriting code.
    """

    def lookup(match: int, draft: int) -> Settings:
        sizes = {"spec-ngram-simple-size-n": str(match), "spec-ngram-simple-size-m": str(draft)}
        return {"spec-type": "ngram-simple", "spec-draft-n-max": str(draft), **sizes}

    changes = [lookup(3, 3), lookup(3, 7), lookup(2, 3) | {"spec-type": "ngram-cache"}]
    return Choice("llama-server, lookup", lookup(2, 3), changes)


def llama_draft() -> Choice:
    """llama-server's flags, with the draft model's quantisation in place of its path."""
    default = {"spec-type": "draft-simple", "spec-draft-model": "q8_0"}
    default |= {"spec-draft-n-max": "3", "spec-draft-p-min": "0"}
    changes = [
        {"spec-draft-model": "q4_0"},
        {"spec-draft-n-max": "7", "spec-draft-p-min": "0.5"},
        {"spec-draft-n-max": "3", "spec-draft-p-min": "0.4"},
    ]
    return Choice("llama-server, draft model", default, changes)


def ctranslate(model: str) -> Choice:
    """Environment variables. Left alone, it takes MKL only on Intel's processors."""
    changes = [{"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": packed} for packed in "01"]
    processor = Path("/proc/cpuinfo")
    if processor.exists() and "avx512bw" in processor.read_text():
        changes.append({"CT2_FORCE_CPU_ISA": "AVX512"})
    return Choice(f"CTranslate2 int8, {LABELS[model]}", {}, changes)


def flags(settings: Settings) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def describe(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items()) or "its defaults"


def _saved() -> dict[str, Settings]:
    return json.loads(SAVED.read_text(encoding="utf-8")) if SAVED.exists() else {}
