"""`nextok export`: a model as a GGUF file, or as a plain checkpoint with its adapter merged."""

import math
import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nextok.checkpoints.checkpoint import Checkpoint, open_checkpoint
from nextok.checkpoints.hub import (
    hub_name,
    is_local,
    locate,
    model_files,
    module_finder,
    ngram_path,
    stamps,
)
from nextok.checkpoints.modules import read_modules
from nextok.checkpoints.safetensors_file import Progress
from nextok.checkpoints.writer import write_like
from nextok.checks import refuse
from nextok.cli import flags
from nextok.cli.messages import progress, remark
from nextok.cli.parser import Parser
from nextok.errors import NextokError
from nextok.files.output import is_one_of
from nextok.training.saving import LITTER, Destination


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a name on the Hub, of a model or an adapter")
    add("out", metavar="OUT", help="a file that ends in .gguf, or else a new folder")
    summary = "of a GGUF file's matrices: f16, the default, or 8 or 4 bits a weight"
    add("--type", type=str.lower, choices=("f16", "q8_0", "q4_0"), help=summary)
    summary = "accept a model that llama.cpp runs differently on some texts"
    add("--inexact", action="store_true", help=summary)
    add("--overwrite", action="store_true", help="replace a GGUF file that is already at OUT")
    flags.add_revision_flag(parser)


def run(arguments: Namespace) -> None:
    name, out = arguments.model, arguments.out
    if out in ("", "-"):
        refuse("OUT", out, "the path of a new folder or GGUF file")
    as_gguf = out.lower().endswith(".gguf")
    if not as_gguf:
        _check_folder(arguments)
    destination = Destination(out, not as_gguf, arguments.overwrite)
    if ngram_path(name):
        raise NextokError(
            f"{name} is an n-gram model, which has no such form; other programs take it as an "
            "ARPA file, which `nextok train --out NAME.arpa` writes."
        )
    folder = locate(name, arguments.revision)
    if not folder.is_dir():
        raise NextokError(f"{name} is a GGUF file already; export the model that it was made from.")
    if is_one_of(destination.path, model_files(str(folder))):
        raise NextokError(f"{out} is a file of the model, and would be lost; choose another path.")
    before = stamps(name) if is_local(name) else None
    checkpoint = open_checkpoint(folder)
    writer = _gguf_writer(checkpoint, arguments) if as_gguf else _folder_writer(checkpoint, folder)

    def write(path: Path) -> None:
        total = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
        with progress(total, "weight", wanted=True) as advance:
            writer(path, lambda share: advance(done := int(total * share), done))
        if before and stamps(name) != before:  # as when training saves meanwhile
            raise NextokError(f"The files of {name} changed while they were read; export it again.")

    with destination.scratch(0):  # which clears away what a killed export has left
        destination.save(write)
    files = [destination.path, *destination.path.rglob("*")]
    size = sum(path.stat().st_size for path in files)
    remark(f"Wrote {'' if as_gguf else 'the folder '}{out} ({size / 1e6:,.1f} MB).")


def _check_folder(arguments: Namespace) -> None:
    for flag in "type", "inexact", "overwrite":
        if getattr(arguments, flag):
            raise NextokError(
                f"--{flag} is for a GGUF file, and {arguments.out} would be a folder; leave it "
                "out, or end the name in .gguf."
            )
    with suppress(OSError, ValueError):  # a new folder, or a fault that `Destination` explains
        if {*os.listdir(os.path.expanduser(arguments.out))} - LITTER:  # noqa: PTH111, PTH208
            raise NextokError(f"{arguments.out} is not empty; choose a new or empty folder.")


def _gguf_writer(checkpoint: Checkpoint, arguments: Namespace) -> Callable[[Path, Progress], None]:
    from nextok.checkpoints.export.writer import GgufExport  # the gguf package is slow to import

    return GgufExport(checkpoint, arguments.type or "f16", arguments.inexact).write


def _folder_writer(checkpoint: Checkpoint, source: Path) -> Callable[[Path, Progress], None]:
    pooling = _pooling_files(source, checkpoint.folder)

    def write(folder: Path, progress: Progress) -> None:
        for name, path in pooling.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        write_like(
            folder, checkpoint, checkpoint.tensors, checkpoint.plain_pairs, progress=progress
        )

    return write


def _pooling_files(folder: Path, base: Path) -> dict[str, Path]:
    """Those of sentence-transformers, without which an embedding model gives other vectors."""
    files, (repository, _) = {}, hub_name(folder) or (None, None)

    def find(name: str) -> Path | None:
        if path := module_finder(folder, repository, base)(name):
            files[name] = path
        return path

    try:
        read_modules(find)
    except NextokError as error:
        remark(f"Any files of sentence-transformers are left out. {error}")
        return {}
    return files
