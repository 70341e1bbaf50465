"""GGUF files, hybrids and embedding models beside their peers, and more families' accuracy."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nextok
from benchmarks import conversion
from benchmarks.divergence import log_softmax
from benchmarks.generation import prefill_against_llama, stream_against_llama
from benchmarks.inputs import LFM2, QWEN3_5, SMOLLM2, Run, checkpoint
from benchmarks.pairing import THREADS, Worker, alternate
from benchmarks.report import Row, speed_row, verdict
from benchmarks.runners.ours import Nextok
from benchmarks.runners.pytorch import SentenceTransformers

KINDS = "q4_0", "q4_k_m"
_REAL_WEIGHTS = {
    "EleutherAI/pythia-160m": "CausalLM",
    "FacebookAI/roberta-base": "MaskedLM",
    "FacebookAI/xlm-roberta-base": "MaskedLM",
    "distilbert/distilbert-base-uncased": "MaskedLM",
}
_EMBEDDERS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
_SHAPES: dict[str, dict[str, Any]] = {
    LFM2: {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "block_ff_dim": 6656,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    QWEN3_5: {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
}


def gguf_stream(run: Run) -> Iterator[Row]:
    """One stream of the 1.7B from a Q4_0 and a Q4_K_M file, against llama.cpp on the same."""
    for kind in KINDS:
        path = conversion.gguf(run.large, kind)
        yield from stream_against_llama(run.for_large(), run.large, path, kind, 1.25, count=64)


def gguf_prefill(run: Run) -> Iterator[Row]:
    """A 256-token prompt to the same two files."""
    for kind in KINDS:
        yield prefill_against_llama(run, conversion.gguf(run.large, kind), kind, 1.5)


def hybrid_stream(run: Run) -> Iterator[Row]:
    """One stream in int8 at LFM2's and Qwen3.5's smallest shapes, against llama.cpp Q8_0."""
    for model in _SHAPES:
        yield from stream_against_llama(run, hybrid(model), "int8", "q8_0", 1.25, count=64)


def embedding(run: Run) -> Iterator[Row]:
    """1,000 sentences, against sentence-transformers: the vectors, and the speed in int8."""
    from sentence_transformers import SentenceTransformer

    sentences = run.sentences(run.size(1000, 8))
    for name in _EMBEDDERS:
        label, texts = name.partition("/")[2], sentences[1] + run.paragraphs()[:20]
        expected = SentenceTransformer(name, device="cpu").encode(texts)
        full, int8 = (
            nextok.load(name, precision=precision, threads=THREADS).embed(texts, pooling="auto")
            for precision in ("full", "int8")
        )
        largest = np.abs(full - expected).max()
        yield Row(
            f"{label}, largest difference in any value",
            f"{largest:.1e}; in int8, the least cosine is {(int8 * expected).sum(1).min():.4f}",
            "sentence-transformers",
            target=verdict("1e-4 at most", largest <= 1e-4),
        )
        with Worker(Nextok, name, "int8") as ours, Worker(SentenceTransformers, name) as peer:
            turns = alternate(
                run.pairs, *(partial(_embed, each, sentences) for each in (ours, peer))
            )
        work = f"{label}, {len(sentences[1]):,} sentences, int8"
        yield speed_row(work, "sentences", turns[0], "sentence-transformers", turns[1], 1.5)


def family_logprobs(run: Run) -> Iterator[Row]:
    """Log-probabilities of Pythia, RoBERTa, XLM-R and DistilBERT, against transformers."""
    import torch
    import transformers

    text, length = " ".join(run.paragraphs()[:12]) + " 北京是中国的首都。", run.size(500, 32)
    for name, task in _REAL_WEIGHTS.items():
        model, folder = nextok.load(name, threads=THREADS), checkpoint(name)
        ids = model.tokenizer.encode(text)
        same = ids == transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
        ids = ids[: length - 20] + ids[-20:]
        load = getattr(transformers, f"AutoModelFor{task}").from_pretrained
        with torch.inference_mode():
            single, double = (
                log_softmax(load(folder, dtype=dtype)(torch.tensor([ids])).logits[0].numpy())
                for dtype in (torch.float32, torch.float64)
            )
        ours = log_softmax(model.logits(ids))
        largest = (differences := np.abs(ours - single)).max()
        own = differences[range(len(ids) - 1), ids[1:] if task == "CausalLM" else ids[:-1]].max()
        yield Row(
            f"{name.partition('/')[2]}, largest difference in any log-probability, {length} tokens",
            f"{largest:.1e}; of the text's own tokens, {own:.1e}; "
            f"from float64, {np.abs(ours - double).max():.1e}",
            f"transformers float32; from float64, {np.abs(single - double).max():.1e}",
            target=verdict("2e-3 at most", same and largest <= 2e-3),
        )


def _embed(side: Worker, sentences: list[list[str]], number: int) -> Any:
    return side.embed(sentences[number])


def hybrid(model: str) -> str:
    """The folder of a checkpoint with random weights, made if need be."""

    def build(folder: Path) -> None:
        import torch
        import transformers

        settings = _SHAPES[model] | {"tie_word_embeddings": True, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(**settings)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            folder
        )
        # The converter takes only tokenizers that it knows, so this is SmolLM2's, made longer.
        transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM2)).save_pretrained(folder)
        stored = json.loads((folder / "tokenizer.json").read_bytes())
        vocabulary = stored["model"]["vocab"]
        vocabulary |= {f"Ġword{n}": n for n in range(len(vocabulary), config.vocab_size)}
        (folder / "tokenizer.json").write_text(json.dumps(stored))

    return str(conversion.cached(Path(model).name, build))
