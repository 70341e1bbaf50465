"""A training checkpoint: the best model so far, and all that is needed to go on."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.checkpoints.safetensors_file import (
    read_safetensors,
    verify_safetensors,
    write_safetensors,
)
from nextok.checkpoints.tensors import Unsupported
from nextok.checkpoints.writer import write_checkpoint, write_like
from nextok.engines.protocol import Floats
from nextok.errors import NextokError
from nextok.spec import Spec
from nextok.training.data.examples import Prepared
from nextok.training.neural.curve import draw_curve
from nextok.training.neural.learner import Learner
from nextok.training.neural.record import Record, reading_checkpoint
from nextok.training.saving import METRICS, RUN_STATE

_CURVE = "loss.png"


@dataclass(frozen=True)
class ModelWriter:
    spec: Spec
    data: Prepared
    like: Path | None  # the model that is fine-tuned or resumed

    def write(self, folder: Path, weights: Mapping[str, Floats]) -> None:
        if self.like:
            write_like(folder, open_checkpoint(self.like), weights)
            return
        assert self.data.tokenizer_folder
        for path in self.data.tokenizer_folder.iterdir():
            shutil.copyfile(path, folder / path.name)
        write_checkpoint(folder, self.spec, weights, self.data.generation)


def write_progress(folder: Path, record: Record, state: Mapping[str, Tensor]) -> None:
    (folder / RUN_STATE).parent.mkdir()
    arrays = {name: each.numpy(force=True) for name, each in state.items()}
    write_safetensors(folder / RUN_STATE, arrays)
    draw_curve(record, folder / _CURVE)
    if not record.files:  # a resumed run also copies a template that the user has added
        files = filter(Path.is_file, folder.rglob("*"))
        record.files = sorted([METRICS, *(path.relative_to(folder).as_posix() for path in files)])
    record.write(folder)


def restore(learner: Learner, folder: Path) -> None:
    with reading_checkpoint(folder / RUN_STATE) as path:
        try:
            stored = read_safetensors(path)
            verify_safetensors(path)
            state = {
                name: torch.from_numpy(tensor.values())
                for name, tensor in stored.items()
                if not isinstance(tensor, Unsupported)
            }
        except NextokError as error:  # whose remedy is for a model's files
            raise ValueError from error
        learner.restore(state)
