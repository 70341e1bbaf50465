"""Either kind of module, and its parameters under the spec's names."""

from collections.abc import Mapping

import torch
from torch import nn

from nextok import spec
from nextok.checkpoints.tensors import Tensor
from nextok.engines.pytorch.recurrent import Recurrent
from nextok.engines.pytorch.transformer import Transformer

Network = Transformer | Recurrent

_CELL_NAMES = {
    "weight_ih_l0": "input.weight",
    "bias_ih_l0": "input.bias",
    "weight_hh_l0": "state.weight",
}


def build(model: spec.Spec, dropout: float = 0) -> Network:
    """Its weights are yet to be initialised or loaded."""
    if isinstance(model, spec.Recurrent):
        return Recurrent(model, dropout)
    return Transformer(model, dropout)


def parameters(network: Network) -> dict[str, nn.Parameter]:
    return {
        ".".join(_CELL_NAMES.get(part, part) for part in name.split(".")): parameter
        for name, parameter in network.named_parameters()
        if parameter.requires_grad
    }


@torch.no_grad()
def load_weights(network: Network, tensors: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters(network).items():
        parameter.copy_(torch.from_numpy(tensors[name].values()))
