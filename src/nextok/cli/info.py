"""`nextok info`: this installation, and a model's shape and defaults."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nextok import __version__
from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.checkpoints.hub import locate, ngram_path
from nextok.cli.flags import add_json_flag, add_revision_flag
from nextok.cli.messages import flag_of, quoted
from nextok.cli.parser import Parser
from nextok.decoding.generation_config import GenerationConfig, read_token_config
from nextok.decoding.params import DecodingParams
from nextok.engines.cpu.int4 import cache_file, cache_folder
from nextok.engines.cpu.weights import instruction_set
from nextok.errors import NextokError
from nextok.files.output import json_text
from nextok.files.writing import Report
from nextok.loading import DEFAULT_MODEL, kind_of, read_ngrams
from nextok.spec import Attention, FeedForward, Recurrent, Spec, Stack, tensor_shapes
from nextok.threads import default_threads

_HYBRID = "convolution", "linear_attention"


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="MODEL", help="a Hub name, a folder, or a GGUF or ARPA file"
    )
    parser.add_argument("-m", "--model", help="the same as MODEL")
    add_revision_flag(parser)
    add_json_flag(parser)


def run(arguments: Namespace) -> None:
    names = {arguments.name, arguments.model} - {None}
    if len(names) > 1 or (arguments.revision is not None and not names):
        raise NextokError("info describes one model; name exactly one.")
    facts = {
        "version": __version__,
        "instruction_set": instruction_set(),
        "threads": default_threads(),
    }
    if names:
        facts |= describe(names.pop(), arguments.revision)
    else:
        cached = _cached(cache_folder(), cache_folder().glob("*.int4"))
        facts |= {"default_model": DEFAULT_MODEL, "int4_cache": cached}
    with Report(arguments.json) as report:
        if arguments.json:
            report.rows([facts])
        else:
            report.facts({key.replace("_", " "): _shown(key, facts[key]) for key in facts})


def describe(name: str, revision: str | None) -> dict[str, Any]:
    """What a model's files say of it."""
    if path := ngram_path(name):
        levels, trained = read_ngrams(path, revision, None)
        return {
            "model": name,
            "kind": "n-gram",
            "order": len(levels),
            "ngrams": [len(level.tokens) for level in levels],
            "tokenizer": trained.kind,
            "vocab_size": trained.size,
        }
    folder = locate(name, revision)
    checkpoint = open_checkpoint(folder)
    tokenizer = checkpoint.load_tokenizer()
    spec, kind = checkpoint.spec, kind_of(checkpoint.spec)
    facts = {
        "model": name,
        "folder": str(folder),
        "family": checkpoint.family,
        "kind": kind,
        "parameters": sum(math.prod(shape) for _, shape in tensor_shapes(spec)),
        "vocab_size": spec.vocab_size,
        **_structure(spec),
        "int4_cache": _cached(cache_file(folder), [cache_file(folder)]),
    }
    if tokenizer.languages:
        facts["languages"] = list(tokenizer.languages.ids)
    if kind in ("decoder", "encoder-decoder"):
        generation = checkpoint.generation
        rules = read_token_config(generation, spec.vocab_size, [], tokenizer.eos, kind != "decoder")
        defaults = GenerationConfig(generation)
        facts["end_tokens"] = [
            {"token_id": token, "text": tokenizer.label(token)} for token in sorted(rules.eos)
        ]
        facts["defaults"] = {
            "max_new_tokens": DecodingParams.max_new_tokens,
            **defaults.lengths(prompt_length=1),
            **defaults.options(),
        }
    return facts


def _cached(place: Path, files: Iterable[Path]) -> dict[str, Any]:
    size = 0
    with suppress(OSError):  # it may not have been made
        size = sum(file.stat().st_size for file in files)
    return {"path": str(place), "bytes": size}


def _structure(spec: Spec) -> dict[str, Any]:
    if isinstance(spec, Recurrent):
        layers = {"cell": spec.cell, "layers": spec.layers}
        return {"context_length": None, "width": spec.width, **layers}
    stacks = {name: _shape(stack) for name, stack in spec.stacks.items()}
    return {"context_length": spec.context_length, "width": spec.width, **stacks}


def _shape(stack: Stack) -> dict[str, int]:
    attention = stack.first(Attention) or Attention(0, 0, 0, 1)
    kinds = (each.body.kind for each in stack.sublayers)
    return {
        "layers": stack.layers,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_width": attention.head_width,
        "feed_forward_width": stack.bodies(FeedForward)[0].width,
        **Counter(f"{kind}_layers" for kind in kinds if kind in _HYBRID),
    }


def _shown(key: str, value: Any) -> str:
    match key:
        case "encoder" | "decoder":
            others = (
                f", {kind.replace('_', ' ')} in {count} layers"
                for kind in _HYBRID
                if (count := value.get(f"{kind}_layers"))
            )
            return (
                "{layers} layers, {heads} heads ({kv_heads} key-value) of width {head_width}, "
                "feed-forward width {feed_forward_width:,}"
            ).format_map(value) + "".join(others)
        case "context_length" if value is None:
            return "unbounded"
        case "int4_cache":
            return f"{value['path']} ({value['bytes'] / 1e6:,.1f} MB)"
        case "languages":
            return " ".join(value)
        case "ngrams":
            return " + ".join(f"{count:,}" for count in value)
        case "end_tokens":
            shown = [f"{quoted(token['text'])} ({token['token_id']})" for token in value]
            return ", ".join(shown) or "none"
        case "defaults":
            return ", ".join(f"{flag_of(name)[2:]} {json_text(value[name])}" for name in value)
    return f"{value:,}" if isinstance(value, int) else str(value)
