"""Translate a file of English sentences on a Ray cluster, or on this machine if there is none.

    pip install "ray[data]"
    python examples/translate_with_ray.py sentences.txt translations/

The output folder gets JSON Lines files with the columns `text` and `translation`.
"""

import sys
from pathlib import Path

import ray

import nextok


class Translator:
    def __init__(self, model: nextok.Model) -> None:
        self.model = model  # it arrives as a reference, and each worker loads it once

    def __call__(self, batch: dict) -> dict:
        sources = [f"translate English to German: {text}" for text in batch["text"]]
        results = self.model.generate(sources, num_beams=4, truncate=True)
        return {"text": batch["text"], "translation": [result.text for result in results]}


def main(sentences: str, output: str) -> None:
    ray.init()
    model = nextok.load("google-t5/t5-small", precision="int8", threads=1)
    workers = max(1, int(ray.cluster_resources()["CPU"]) - 1)  # one core reads and writes
    translated = ray.data.read_text(str(Path(sentences).resolve())).map_batches(
        Translator,
        fn_constructor_args=[model],
        batch_size=64,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=workers),
    )
    translated.write_json(str(Path(output).resolve()), force_ascii=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
