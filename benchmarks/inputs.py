"""What a case is given: the run's settings, the models' names and the texts."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.pairing import BenchmarkError
from nextok.checkpoints.hub import locate

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / "build" / "benchmarks"

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
BART = "facebook/bart-large-cnn"
LABELS = {SMOLLM2: "SmolLM2", SMOLLM2_LARGE: "SmolLM2-1.7B", GPT2: "GPT-2", T5: "t5-small"}
# Folders of random weights, at published shapes.
LFM2, QWEN3_5 = str(CACHE / "random-LFM2-350M"), str(CACHE / "random-Qwen3.5-0.8B")
LABELS |= {LFM2: "LFM2-350M shape", QWEN3_5: "Qwen3.5-0.8B shape"}


def checkpoint(name: str) -> Path:
    """The folder that nextok loads, so that every peer starts from the same files."""
    return locate(name, None)


def tokenizer(name: str) -> Tokenizer:
    return Tokenizer.from_file(str(checkpoint(name) / "tokenizer.json"))


@dataclass(frozen=True)
class Run:
    pairs: int
    data: Path
    quick: bool
    reuse: bool = False  # models that the training cases have left
    rehearsal: bool = False  # of the GPU's cases, on the CPU
    large_pairs: int = 3  # for the 1.7B
    prompts: int | None = None  # of each of Spec-Bench's tasks, in a pair

    @property
    def large(self) -> str:
        """The 1.7B, or its stand-in in a quick run."""
        return SMOLLM2 if self.quick else SMOLLM2_LARGE

    def for_large(self) -> "Run":
        return replace(self, pairs=self.large_pairs)

    @property
    def device(self) -> str:
        """Where the GPU's cases run."""
        return "cpu" if self.rehearsal else "cuda"

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def file(self, name: str) -> Path:
        if not (path := self.data / name).is_file():
            raise BenchmarkError(f"{path} is missing; give --data a folder that holds {name}.")
        return path

    def lines(self, name: str) -> list[str]:
        return self.file(name).read_text(encoding="utf-8").removesuffix("\n").split("\n")

    def paragraphs(self) -> list[str]:
        """English prose: WikiText-2 without its headings and blank lines."""
        lines = (line.strip() for line in self.lines("wikitext2/test.txt"))
        return [line for line in lines if line and not line.startswith("=")]

    def windows(
        self, model: str, length: int, count: int, lines: list[str] | None = None
    ) -> list[list[int]]:
        """Token ids of `lines`, or of English prose. No two start alike, so none shares a cache."""
        texts = [f"{line}\n" for line in lines or self.paragraphs()]
        encodings = tokenizer(model).encode_batch(texts)
        ids = [token for encoding in encodings for token in encoding.ids]
        windows: dict[int, list[int]] = {}
        for start in range(0, len(ids) - length + 1, length):
            windows.setdefault(ids[start], ids[start : start + length])
        if len(windows) < count:
            raise BenchmarkError("There is too little text for so many pairs; lower --pairs.")
        return list(windows.values())[:count]

    def sentences(self, count: int) -> list[list[str]]:
        """Different English captions for the warm-up, which needs few, and for each pair."""
        lines = self.lines("multi30k/raw/train.en")
        if (self.pairs + 1) * count > len(lines):
            raise BenchmarkError("There are too few sentences for so many pairs; lower --pairs.")
        warm_up, *rest = (lines[number * count :][:count] for number in range(self.pairs + 1))
        return [warm_up[:64], *rest]


def to_german(sentences: list[str]) -> list[str]:
    return [f"translate English to German: {sentence}" for sentence in sentences]
