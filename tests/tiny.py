"""Tiny random checkpoints of every family and layout, each with a small real tokenizer.

`build(name, folder)` writes one and returns what transformers loads from it. Sizes are awkward on
purpose, and weights are large enough that attention and logits are far from uniform.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.torch
import torch
import transformers
from checkpoints.tiny_tokenizers import write_tokenizer

CONTEXT = 320


def write_json(path, content):
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def edit_json(path, **changes):
    """Set keys of a JSON file. `...` removes a key."""
    content = json.loads(path.read_text(encoding="utf-8")) | changes
    write_json(path, {key: value for key, value in content.items() if value is not ...})


@dataclass(frozen=True)
class Layout:
    architecture: str  # the transformers class
    config: dict
    saved_config: dict = field(default_factory=dict)  # edits to config.json; `...` removes a key
    dtype: torch.dtype = torch.float32
    format: str = "safetensors"  # or "zip" or "legacy", the two kinds of pytorch_model.bin
    shards: int = 1
    tied_names: slice = field(default_factory=lambda: slice(1))  # which of them are stored
    edit: Callable[[dict], dict] = dict  # last changes to the stored tensors
    spare_tokens: int = 0  # how many more the model has than its tokenizer
    tokenizer: str | None = None  # in tiny_tokenizers.py, if not its family's
    vision: dict | None = None  # then `config` is the text model's

    def vary(self, config=None, **changes):
        return replace(self, config=self.config | (config or {}), **changes)


def _random_like(tensor):
    return (torch.randn(tensor.shape) * tensor.float().std()).to(tensor.dtype)


def _own_head(tensors):
    return tensors | {"lm_head.weight": _random_like(tensors["lm_head.weight"])}


def _original_gpt2(tensors):
    masks = {f"h.{i}.attn.bias": torch.ones(1, 1, CONTEXT, CONTEXT).tril() for i in range(2)}
    return {name.removeprefix("transformer."): value for name, value in tensors.items()} | masks


def _with_frequencies(tensors):
    frequencies = 5000.0 ** -(torch.arange(0, 10, 2) / 10)
    names = [f"model.layers.{i}.self_attn.rotary_emb.inv_freq" for i in range(2)]
    return tensors | dict.fromkeys(names, frequencies)


def _without_positions(tensors):
    return {name: value for name, value in tensors.items() if "embed_positions" not in name}


def _bare_bart(tensors):
    del tensors["final_logits_bias"]
    return {name.removeprefix("model."): value for name, value in tensors.items()}


def _original_gemma3(tensors):
    return {
        name.removeprefix("model.").replace("language_model.", "language_model.model."): value
        for name, value in tensors.items()
    }


def _original_bert(tensors):
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in tensors.items()
    }
    return renamed | {
        "bert.embeddings.position_ids": torch.arange(CONTEXT).expand(1, -1),
        "bert.pooler.dense.weight": torch.randn(40, 40),
        "bert.pooler.dense.bias": torch.randn(40),
        "cls.seq_relationship.weight": torch.randn(2, 40),
        "cls.seq_relationship.bias": torch.randn(2),
    }


_ALL, _LAST = slice(None), slice(-1, None)
_TIED, _UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_SIZES = {
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
_ROTARY = _SIZES | {
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_TWO_STACKS = {
    "d_model": 40,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 72,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 56,
    "max_position_embeddings": CONTEXT,
}

_gpt2 = Layout("GPT2LMHeadModel", {"n_embd": 40, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT})
_llama = Layout("LlamaForCausalLM", _ROTARY)
_qwen2 = Layout(
    "Qwen2ForCausalLM", _ROTARY | {"hidden_size": 72, "num_attention_heads": 6}, spare_tokens=10
)
_qwen3 = Layout("Qwen3ForCausalLM", _ROTARY | {"head_dim": 24})
_t5 = Layout(
    "T5ForConditionalGeneration",
    {"d_model": 40, "d_kv": 24, "d_ff": 72, "num_layers": 2, "num_heads": 3}
    | {"n_positions": CONTEXT, "decoder_start_token_id": 0},
    saved_config={"scale_decoder_outputs": ..., "tie_word_embeddings": ...},
)
_flan = _t5.vary(
    _UNTIED | {"feed_forward_proj": "gated-gelu"},
    saved_config=_UNTIED | {"scale_decoder_outputs": ..., "dense_act_fn": ..., "is_gated_act": ...},
    tied_names=_ALL,
    edit=_own_head,
    spare_tokens=6,
)
_bart = Layout("BartForConditionalGeneration", _TWO_STACKS)
_marian = Layout(
    "MarianMTModel",
    _TWO_STACKS | {"activation_function": "swish", "scale_embedding": True},
    edit=_without_positions,
)
_bert = Layout("BertForMaskedLM", _SIZES)

_WINDOW = {"sliding_window": 21}
_YARN = {"rope_type": "yarn", "factor": 5.0, "original_max_position_embeddings": 64}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.2, 2.5, 4.5],
}
_SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_neox = Layout("GPTNeoXForCausalLM", _SIZES | {"hidden_size": 64})
_opt = Layout("OPTForCausalLM", _SIZES | {"ffn_dim": 72})
_phi3 = Layout("Phi3ForCausalLM", _ROTARY | _UNTIED | _WINDOW)
_gemma3 = Layout(
    "Gemma3ForCausalLM",
    {key: value for key, value in _ROTARY.items() if key != "rope_parameters"}
    | _WINDOW
    | {"num_hidden_layers": 3, "head_dim": 24, "query_pre_attn_scalar": 40}
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
)
_lfm2 = Layout(
    "Lfm2ForCausalLM",
    _ROTARY | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 20},
)
_qwen3_5 = Layout(
    "Qwen3_5ForCausalLM",
    _ROTARY
    | {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 24}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    | {"linear_key_head_dim": 12, "linear_value_head_dim": 20},
)
_mbart = Layout("MBartForConditionalGeneration", _TWO_STACKS | {"decoder_start_token_id": 2})
_m2m = Layout("M2M100ForConditionalGeneration", _TWO_STACKS, spare_tokens=108)
_roberta = Layout("RobertaForMaskedLM", _SIZES | {"max_position_embeddings": CONTEXT + 2})

_DECODERS = {
    "gpt2": _gpt2,
    "gpt2-original": _gpt2.vary(edit=_original_gpt2),
    "gpt2-float16": _gpt2.vary(dtype=torch.float16),
    "gpt2-legacy-bin": _gpt2.vary(format="legacy", tied_names=_ALL),
    "gpt2-untied": _gpt2.vary(_UNTIED | {"n_inner": 56, "activation_function": "relu2"}),
    "gpt2-unscaled": _gpt2.vary({"scale_attn_weights": False, "activation_function": "gelu"}),
    "llama": _llama,
    "llama-bfloat16": _llama.vary(dtype=torch.bfloat16),
    "llama-float16": _llama.vary(dtype=torch.float16),
    "llama-sharded": _llama.vary(shards=3),
    "llama-sharded-bin": _llama.vary(
        format="zip", shards=2, dtype=torch.bfloat16, edit=_with_frequencies
    ),
    "llama-untied": _llama.vary(_UNTIED | {"num_key_value_heads": 4}),
    "llama-head-only": _llama.vary(tied_names=_LAST),
    "llama-stored-twice": _llama.vary(tied_names=_ALL),
    "llama-copies-differ": _llama.vary(tied_names=_ALL, edit=_own_head),
    "llama-biases": _llama.vary(
        {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": 1}
    ),
    "llama-old-rotary": _llama.vary(
        saved_config={"rope_parameters": ..., "rope_theta": 700, "rope_scaling": None}
    ),
    "llama-linear": _llama.vary(
        saved_config={"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 2.5}}
    ),
    "llama3": _llama.vary({"head_dim": 24, "rope_parameters": _LLAMA3 | {"rope_theta": 900.0}}),
    "llama3-old-rotary": _llama.vary(
        saved_config={"rope_parameters": ..., "rope_theta": 900.0, "rope_scaling": _LLAMA3}
    ),
    "qwen2": _qwen2,
    "qwen2-untied": _qwen2.vary(
        _UNTIED, dtype=torch.bfloat16, saved_config={"layer_types": ..., "sliding_window": 32}
    ),
    "qwen3": _qwen3,
    "qwen3-biases": _qwen3.vary({"attention_bias": True}, tied_names=_ALL),
    "qwen3-window-yarn": _qwen3.vary(
        _WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
        saved_config={"layer_types": ..., "rope_parameters": ..., "rope_scaling": _YARN},
    ),
    "gpt_neox": _neox,
    "gpt_neox-serial": _neox.vary(
        {"use_parallel_residual": False, "attention_bias": False},
        saved_config={"rope_parameters": ..., "rotary_pct": 0.5, "rotary_emb_base": 700},
        dtype=torch.float16,
    ),
    "opt": _opt,
    "opt-350m": _opt.vary({"do_layer_norm_before": False, "word_embed_proj_dim": 24}),
    "olmo2": Layout("Olmo2ForCausalLM", _ROTARY | _UNTIED),
    "mistral": Layout("MistralForCausalLM", _ROTARY | _WINDOW | {"head_dim": 24}),
    "granite": Layout(
        "GraniteForCausalLM",
        _ROTARY
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "mlp_bias": True}
        | {"residual_multiplier": 0.6, "logits_scaling": 1.5},
    ),
    "smollm3": Layout(
        "SmolLM3ForCausalLM",
        _ROTARY | _WINDOW | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    ),
    "phi3": _phi3,
    "phi3-longrope": _phi3.vary(
        {"sliding_window": None, "hidden_size": 48, "original_max_position_embeddings": 32},
        saved_config={
            "rope_parameters": ...,
            "rope_scaling": _LONGROPE,
            "partial_rotary_factor": 0.5,
        },
    ),
    "gemma3_text": _gemma3,
    "gemma3-old-rotary": _gemma3.vary(
        saved_config={"rope_parameters": ..., "layer_types": ..., "sliding_window_pattern": 3}
        | {"rope_theta": 900, "rope_local_base_freq": 70}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        dtype=torch.bfloat16,
    ),
    "gemma3": _gemma3.vary(
        architecture="Gemma3ForConditionalGeneration", vision=_SIGLIP, edit=_original_gemma3
    ),
    "lfm2": _lfm2,
    "lfm2-biases": _lfm2.vary(
        {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False},
        saved_config={"layer_types": ...},
    ),
    "qwen3_5_text": _qwen3_5,
    "qwen3_5": _qwen3_5.vary(
        {"linear_num_value_heads": 2},
        architecture="Qwen3_5ForConditionalGeneration",
        vision={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
        | {"patch_size": 2, "out_hidden_size": 40, "num_position_embeddings": 4},
        dtype=torch.bfloat16,
    ),
}
_ENCODER_DECODERS = {
    "t5": _t5,
    "t5-bin": _t5.vary(
        {"num_decoder_layers": 3}
        | {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 50},
        format="zip",
        tied_names=_ALL,
    ),
    "t5-v5": _t5.vary(saved_config={}),
    "flan-t5": _flan,
    "flan-t5-v5": _flan.vary(saved_config={}, dtype=torch.bfloat16),
    "flan-t5-v5-tied": _flan.vary(saved_config={}, tied_names=slice(1), edit=dict),
    "bart": _bart,
    "bart-bare": _bart.vary({"scale_embedding": True}, edit=_bare_bart),
    "bart-uneven": _bart.vary(
        {"decoder_layers": 1, "decoder_attention_heads": 2}, tied_names=slice(2, 3)
    ),
    "marian": _marian,
    "marian-legacy-bin": _marian.vary(format="legacy", tied_names=_ALL, edit=dict),
    "marian-float16": _marian.vary(dtype=torch.float16, edit=dict),
    "mt5": _flan.vary(architecture="MT5ForConditionalGeneration"),
    "mbart": _mbart.vary({"scale_embedding": True}),
    "mbart-25": _mbart.vary({"decoder_start_token_id": None}, tokenizer="mbart-25"),
    "m2m_100": _m2m,
    "nllb": _m2m.vary(tokenizer="nllb", spare_tokens=2),
    "nllb-legacy": _m2m.vary(tokenizer="nllb-legacy", spare_tokens=2),
}
_ENCODERS = {
    "bert": _bert,
    "bert-original": _bert.vary(edit=_original_bert),
    "bert-bin": _bert.vary(format="zip", tied_names=_ALL, edit=_original_bert),
    "bert-untied": _bert.vary(_UNTIED | {"hidden_act": "relu"}),
    "bert-bare": _bert.vary(architecture="BertModel"),  # has hidden states, but no logits
    "roberta": _roberta.vary({"hidden_act": "relu", "type_vocab_size": 1}),
    "xlm-roberta": _roberta.vary(architecture="XLMRobertaForMaskedLM", tied_names=_ALL),
    "distilbert": Layout(
        "DistilBertForMaskedLM",
        {"dim": 40, "hidden_dim": 72, "n_layers": 2, "n_heads": 4}
        | {"max_position_embeddings": CONTEXT},
    ),
}
LAYOUTS = _DECODERS | _ENCODER_DECODERS | _ENCODERS
DECODERS, ENCODER_DECODERS, ENCODERS = map(tuple, (_DECODERS, _ENCODER_DECODERS, _ENCODERS))


def build(name, folder, layout=None):
    """Write a checkpoint, and return it as transformers loads it: float32, with eager attention."""
    layout, folder = layout or LAYOUTS[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    architecture = getattr(transformers, layout.architecture)
    family = architecture.config_class.model_type
    tokenizer = write_tokenizer(layout.tokenizer or family, folder)
    settings = {
        f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")
    }
    if family == "marian":
        settings["decoder_start_token_id"] = tokenizer.pad_token_id
    settings["vocab_size"] = len(tokenizer) + layout.spare_tokens
    settings |= json.loads(json.dumps(layout.config))
    if layout.vision:
        settings = {"text_config": settings, "vision_config": layout.vision, **_TIED}
    config = architecture.config_class(**settings)
    config.architectures = [layout.architecture]

    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(zlib.crc32(name.encode()))
        model = architecture(config)
        _randomise(model)
        _write_weights(folder, layout.edit(_stored(model, layout)), layout)
    config.save_pretrained(folder)
    edit_json(folder / "config.json", **layout.saved_config)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    return architecture.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _randomise(model):
    family = model.config.model_type
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        is_buffer = not isinstance(tensor, torch.nn.Parameter)
        if name == "final_logits_bias" or name.endswith(".bias"):
            tensor.normal_(0, 0.1)
        elif is_buffer or (family == "marian" and "embed_positions" in name):
            continue
        elif name.endswith(("A_log", "dt_bias")):  # some heads forget at once, and some hardly
            tensor.normal_(-1, 1)
        elif tensor.ndim == 1:
            tensor.normal_(float(tensor.any()), 0.2)  # a norm that adds 1 starts at 0
        elif "relative_attention_bias" in name:
            tensor.normal_(0, 1)
        elif len(tensor) == model.config.get_text_config().vocab_size:
            scaled_head = getattr(model.config, "scale_decoder_outputs", False)
            tensor.normal_(0, 1 if scaled_head else 0.3)
        else:
            inputs = tensor.shape[0 if ".c_" in name else -1]  # GPT-2's matrices are transposed
            tensor.normal_(0, _gain(name) * inputs**-0.5)


def _gain(name):
    if name.endswith(".q.weight"):  # T5 does not scale its scores
        return 0.3
    # Where the norm comes last, strong attention would make every position predict the same token.
    if name.endswith(("out_proj.weight", "attention.output.dense.weight")):
        return 0.5
    return 1.4


def _stored(model, layout):
    tied = {}
    for name, tensor in model.state_dict().items():
        tied.setdefault(tensor.data_ptr(), (tensor.to(layout.dtype), []))[1].append(name)
    return {
        name: tensor
        for tensor, names in tied.values()
        for name in (names[layout.tied_names] if len(names) > 1 else names)
    }


def _write_weights(folder, tensors, layout):
    safe = layout.format == "safetensors"
    stem, suffix = ("model", "safetensors") if safe else ("pytorch_model", "bin")
    weight_map = {}
    for index in range(layout.shards):
        part = f"-{index + 1:05}-of-{layout.shards:05}" if layout.shards > 1 else ""
        path = folder / f"{stem}{part}.{suffix}"
        shard = dict(list(tensors.items())[index :: layout.shards])
        weight_map |= dict.fromkeys(shard, path.name)
        if safe:
            copies = {name: tensor.clone().contiguous() for name, tensor in shard.items()}
            safetensors.torch.save_file(copies, path, metadata={"format": "pt"})
        else:
            torch.save(shard, path, _use_new_zipfile_serialization=layout.format == "zip")
    if layout.shards > 1:
        write_json(
            folder / f"{stem}.{suffix}.index.json", {"metadata": {}, "weight_map": weight_map}
        )
