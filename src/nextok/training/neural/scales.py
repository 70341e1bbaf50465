"""How large each tensor of a new model starts, and how fast it then moves.

The aim is the same in every architecture: embeddings and attention scores of about unit size,
sublayers that begin as the identity, and a first prediction that knows only which tokens are
common. One learning rate then serves them all.
"""

from typing import NamedTuple

import torch

from nextok.engines.positions import sinusoids
from nextok.engines.pytorch.network import Network, parameters
from nextok.spec import Attention, Recurrent, SinusoidalPositions, Spec, Transformer, tensor_shapes
from nextok.training.neural.plan import Plan

_VECTOR_PACE = 0.3  # of gains and biases


class Scale(NamedTuple):
    mean: float
    deviation: float
    pace: float  # multiplies the learning rate
    is_matrix: bool = False  # maps hidden vectors to hidden vectors


def paced_scales(spec: Spec, plan: Plan) -> dict[str, Scale]:
    found = _scales(spec)
    if plan.fine_tuning:  # its tensors have sizes of their own
        return {name: scale._replace(pace=1) for name, scale in found.items()}
    if plan.optimizer == "adamw":  # whose matrices want a far lower rate than Muon's
        return {
            name: scale if scale.is_matrix else scale._replace(pace=5 * scale.pace)
            for name, scale in found.items()
        }
    return found


def _scales(spec: Spec) -> dict[str, Scale]:
    found = {}
    for name, shape in tensor_shapes(spec):
        if name.endswith("norm.weight"):
            found[name] = Scale(1, 0, _VECTOR_PACE)
        elif name == "head.weight":
            found[name] = Scale(0, 0, 1 if isinstance(spec, Recurrent) else 2 / spec.width**0.5)
        elif name.endswith((".output.weight", ".down.weight")):
            found[name] = Scale(0, 0, 1, is_matrix=True)
        elif name.endswith(".weight"):
            found[name] = Scale(0, (3 * shape[1]) ** -0.5, 1, is_matrix=True)
        elif name.endswith(("relative_bias", "head.bias")):  # these are added to logits
            found[name] = Scale(0, 0, 4)
        else:
            found[name] = Scale(0, 0, _VECTOR_PACE)
    if isinstance(spec, Recurrent):
        return found | {"tokens": Scale(0, 0.1, 1)}
    return found | _transformer_scales(spec, found)


def _transformer_scales(spec: Transformer, usual: dict[str, Scale]) -> dict[str, Scale]:
    *_, stack = spec.stacks.values()
    unit = 1 / stack.embedding.scale
    found = {"tokens": Scale(0, 0.4 * unit, 2 * unit)}
    # T5 does not divide its scores by the root of a head's width, so its queries must be smaller.
    attention = stack.bodies(Attention)[0]
    shrink = attention.head_width**-0.5 / attention.scale
    for name, scale in usual.items():
        if name.endswith(".query.weight"):
            found[name] = scale._replace(deviation=scale.deviation * shrink, pace=shrink)
    if spec.head and spec.head.tied and (norm := spec.last_norm):
        # Embeddings suit a head only when scaled down. If nothing else does it, the last norm must.
        gain = spec.width**-0.5 / (unit * spec.head.scale)
        found[f"{norm}.weight"] = Scale(gain, 0, gain)
        if f"{norm}.bias" in usual:
            found[f"{norm}.bias"] = Scale(0, 0, gain)
    return found


@torch.no_grad()
def initialise(network: Network, spec: Spec) -> None:
    tensors = parameters(network)
    for name, scale in _scales(spec).items():
        tensor = tensors[name].normal_(scale.mean, scale.deviation)
        if name == "head.bias":  # Zipf's law: a learned vocabulary lists common tokens first
            tensor -= 1.3 * torch.arange(5, len(tensor) + 5).log()
        elif name.endswith(".positions"):  # waves that outweigh the tokens show BERT what is near
            waves = sinusoids(SinusoidalPositions(interleaved=True), *tensor.shape)
            tensor.copy_(torch.from_numpy(3 * waves))
