"""Which batches a kind of model learns from, given the data."""

import math

import numpy as np

from nextok.checkpoints.checkpoint import Checkpoint
from nextok.errors import NextokError, notices
from nextok.spec import Recurrent, Spec
from nextok.training.data.examples import Prepared, Records, Text
from nextok.training.neural.batches import Batches, Examples, Lanes, MaskedWindows, Windows
from nextok.training.neural.plan import Material, Plan

_HELD_OUT_MASK_RATE = 0.15


def describe(data: Prepared) -> Material:
    if isinstance(data.train, Text):
        return Material(data.tokenizer.size, len(data.train.tokens))
    lengths = data.train.lengths
    longest = int(np.percentile(lengths.max(1), 99))
    return Material(data.tokenizer.size, int(lengths[:, 1].sum()), len(lengths), longest)


def make_batches(
    data: Prepared, spec: Spec, plan: Plan, base: Checkpoint | None, *, held_out: bool
) -> Batches:
    part = data.valid if held_out else data.train
    rows, length, seed = plan.batch_size, plan.context_length, 0 if held_out else plan.seed
    if isinstance(part, Records):
        start, most = None, math.inf
        if plan.fine_tuning and not isinstance(spec, Recurrent):
            most = spec.context_length
        if not isinstance(spec, Recurrent) and spec.encoder:
            settings = base.generation if base else data.generation
            start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
        return Examples(rows, length, seed, part, _fitting(part, length, most, held_out), start)
    if isinstance(spec, Recurrent):
        return Lanes(rows, length, seed, part.tokens)
    if spec.decoder:
        return Windows(rows, length, seed, part.tokens)
    tokenizer = data.tokenizer
    if tokenizer.mask is None:
        raise NextokError("The model's tokenizer has no mask token; choose another model.")
    frame = tokenizer.leading, tokenizer.trailing
    if length <= (added := sum(map(len, frame))):
        raise NextokError(f"context_length must be above {added} for BERT, not {length}.")
    rate = _HELD_OUT_MASK_RATE if held_out else plan.mask_rate
    doubling = 0 if held_out or plan.fine_tuning else min(200, (plan.steps or 10_000) // 8)
    return MaskedWindows(
        rows, length - added, seed, part.tokens, rate, tokenizer.mask, frame, doubling
    )


def _fitting(records: Records, length: int, most: float, held_out: bool) -> np.ndarray:
    """Cutting a record short would teach the model to stop early, or not at all."""
    lengths = records.lengths.max(1)
    usable = np.flatnonzero(lengths <= length)
    if len(usable) < len(records):
        problem = (
            f"{len(records) - len(usable):,} of the {len(records):,} "
            f"{'held-out' if held_out else 'training'} records are longer than {length:,} tokens"
        )
        remedy = "shorten them"
        if lengths.max() <= most:
            remedy += f", or start anew with --context-length {lengths.max()}"
        if not len(usable):
            raise NextokError(f"{problem}; {remedy}.")
        notices.warning("%s, and are left out; %s.", problem, remedy)
    return usable
