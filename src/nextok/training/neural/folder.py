"""A training checkpoint: the best model so far, and all that is needed to go on."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.checkpoints.writer import write_checkpoint, write_like, write_tensors
from nextok.engines.protocol import Floats
from nextok.spec import Spec
from nextok.training.data.examples import Prepared
from nextok.training.neural.curve import draw_curve
from nextok.training.neural.learner import Learner
from nextok.training.neural.record import METRICS, Record, reading_checkpoint

_STATE = "training/state.safetensors"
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
        write_checkpoint(folder, self.spec, weights, self.data.generation)
        for path in self.data.tokenizer_folder.iterdir():
            shutil.copyfile(path, folder / path.name)


def write_progress(folder: Path, record: Record, state: Mapping[str, Tensor]) -> None:
    (folder / _STATE).parent.mkdir()
    write_tensors(folder, _STATE, {name: each.numpy(force=True) for name, each in state.items()})
    draw_curve(record, folder / _CURVE)
    record.files = sorted([METRICS, *(entry.name for entry in folder.iterdir())])
    record.write(folder)


def restore(learner: Learner, folder: Path) -> None:
    with reading_checkpoint(folder / _STATE) as path:
        try:
            learner.restore(load_file(path))
        except SafetensorError as error:
            raise ValueError(str(error)) from error
