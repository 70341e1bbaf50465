"""GPT-2 in transformers, and embedding models in sentence-transformers, in float32."""

from benchmarks import inputs
from benchmarks.pairing import THREADS, timed
from benchmarks.runners import TUNED_ALLOCATOR

_BATCH = 64
_IGNORED = -100  # the target that cross_entropy skips


class Transformers:
    ENVIRONMENT = TUNED_ALLOCATOR

    def __init__(self, name: str) -> None:
        import torch
        import transformers

        torch.set_num_threads(THREADS)
        transformers.logging.disable_progress_bar()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            inputs.checkpoint(name),
            dtype=torch.float32,
            activation_function="gelu_pytorch_tanh",  # GPT-2's own function, in one kernel
        )
        self._tokenizer = inputs.tokenizer(name)

    @timed
    def score(self, texts: list[str]) -> int:
        import torch

        encodings = sorted(self._tokenizer.encode_batch(texts), key=len)
        start = self._model.config.bos_token_id
        rows = [torch.tensor([start, *encoding.ids]) for encoding in encodings]
        logprobs, count = [], 0
        with torch.inference_mode():
            for first in range(0, len(rows), _BATCH):
                batch = rows[first : first + _BATCH]
                ids = torch.nn.utils.rnn.pad_sequence(batch, True, _IGNORED)
                # Padding on the right needs no mask, and the last token predicts nothing.
                logits = self._model(ids[:, :-1].clamp(min=0), use_cache=False).logits
                targets = ids[:, 1:]
                losses = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), targets.flatten(), reduction="none"
                )
                logprobs += (-losses.view_as(targets).sum(1)).tolist()
                count += int((targets != _IGNORED).sum())
        return count


class SentenceTransformers:
    """In float32, as it comes. It sorts texts by length, so little of a batch is padding."""

    ENVIRONMENT = TUNED_ALLOCATOR

    def __init__(self, name: str) -> None:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(THREADS)
        self._model = SentenceTransformer(name, device="cpu")

    @timed
    def embed(self, texts: list[str]) -> int:
        return len(self._model.encode(texts, batch_size=128))
