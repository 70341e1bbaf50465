"""A GGUF file's tensors under the spec's names, with what the converter did to them undone."""

from pathlib import Path

import numpy as np

from nextok import spec
from nextok.checkpoints.families.family import Names, Source, look_up, nested
from nextok.checkpoints.tensors import StoredTensors, Tensor, Unsupported
from nextok.errors import NextokError

_LAYER = {
    **{f"{kind}.norm": "attn_norm" for kind in ("attention", "convolution", "linear_attention")},
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.gate": "attn_gate",
    "attention.output": "attn_output",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "attention.output_norm": "post_attention_norm",
    "convolution.input": "shortconv.in_proj",
    "convolution.filter": "shortconv.conv",
    "convolution.output": "shortconv.out_proj",
    "linear_attention.qkv": "attn_qkv",
    "linear_attention.filter": "ssm_conv1d",
    "linear_attention.gate": "attn_gate",
    "linear_attention.strength": "ssm_beta",
    "linear_attention.decay": "ssm_alpha",
    "linear_attention.decay_bias": "ssm_dt.bias",
    "linear_attention.decay_log": "ssm_a",
    "linear_attention.head_norm": "ssm_norm",
    "linear_attention.output": "ssm_out",
    "feed_forward.norm": "ffn_norm",
    "feed_forward.gate": "ffn_gate",
    "feed_forward.up": "ffn_up",
    "feed_forward.down": "ffn_down",
    "feed_forward.output_norm": "post_ffw_norm",
}
_NAMES = {
    "tokens": "token_embd.weight",
    "decoder.positions": "position_embd.weight",
    **nested("decoder.{}", "blk.{}", _LAYER),
    "decoder.final_norm": "output_norm",
    "head.weight": "output.weight",
}
_OTHER_NAMES = {
    "lfm2": {"decoder.final_norm": "token_embd_norm"},
    "qwen3_5_text": {"decoder.{}.feed_forward.norm": "blk.{}.post_attention_norm"},
}
# In these, the numbers that rotate together are neighbours, rather than half a head apart.
PERMUTED = "llama", "granite", "smollm3"


def tensor_names(family: str) -> Names:
    return _NAMES | _OTHER_NAMES.get(family, {})


def bind(
    path: Path, family: str, model: spec.Transformer, stored: StoredTensors
) -> dict[str, Tensor]:
    """Every stored tensor is accounted for."""
    names, tensors = tensor_names(family), {}
    for sublayer in model.stacks["decoder"].sublayers:
        _unfuse(stored, f"blk.{sublayer.layer}.", sublayer.body)
    attention = model.stacks["decoder"].first(spec.Attention)
    for name, shape in spec.tensor_shapes(model):
        tensor = _claim(path, stored, look_up(names, name).name, shape)
        if name.endswith(".filter.weight"):
            tensor = Tensor.of(tensor.values().reshape(shape))
        elif name.endswith(".decay_log"):
            with np.errstate(all="ignore"):
                tensor = Tensor.of(np.log(-tensor.values()))
        elif attention and family in PERMUTED and name.split(".")[-2:-1] in (["query"], ["key"]):
            pairs = np.arange(shape[0]).reshape(-1, attention.head_width // 2, 2)
            tensor = tensor.select(pairs.transpose(0, 2, 1).ravel().tolist())
        tensors[name] = tensor
    if stored:
        raise NextokError(
            f"{path} holds {min(stored)!a:.80}, for which nextok's {family} model has no place; "
            "choose another file."
        )
    return tensors


def _claim(path: Path, stored: StoredTensors, name: str, shape: spec.Shape) -> Tensor:
    tensor, expected = stored.pop(name, None), (shape[0], shape[2]) if len(shape) == 3 else shape
    if tensor is None:
        problem = f"lacks the tensor {name}"
    elif isinstance(tensor, Unsupported):
        problem = f"stores {name} as {tensor.dtype}, which nextok does not support"
    elif tensor.shape != expected:
        problem = f"gives {name} the shape {list(tensor.shape)}, and its settings {list(expected)}"
    else:
        return tensor
    raise NextokError(f"{path} {problem}; choose another file, or convert the model again.")


def _unfuse(stored: StoredTensors, layer: str, body: spec.Body) -> None:
    """Which matrices are stored as one depends on the architecture and the converter's age."""

    def split(fused: str, parts: dict[str, int], groups: int = 1) -> None:
        for leaf in ".weight", ".bias":
            whole = stored.get(layer + fused + leaf)
            others = (layer + part + leaf for part in parts if part != fused)
            if (
                isinstance(whole, Tensor)
                and whole.shape[0] == sum(parts.values())
                and not any(name in stored for name in others)
            ):
                del stored[layer + fused + leaf]
                shares = tuple(rows // groups for rows in parts.values())
                for index, part in enumerate(parts):
                    source = Source(fused, part=index, shares=shares, groups=groups)
                    stored[layer + part + leaf] = source.extract(whole)

    match body:
        case spec.Attention(heads, kv_heads, width):
            queries, keys = heads * width, kv_heads * width
            split(
                "attn_qkv", {"attn_q": queries * (1 + body.gated), "attn_k": keys, "attn_v": keys}
            )
            if body.gated:
                split("attn_q", {"attn_q": queries, "attn_gate": queries}, groups=heads)
        case spec.LinearAttention(heads):
            split(
                "attn_qkv_gate", {"attn_qkv": body.channels, "attn_gate": heads * body.value_width}
            )
            split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        case spec.FeedForward(width, gated=True):
            split("ffn_up", {"ffn_gate": width, "ffn_up": width})
