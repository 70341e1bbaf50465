"""Train the textbook's one-layer decoder on a little Chinese, and follow 我喜欢 through it.

    pip install ".[train]"
    python examples/textbook.py

It prints every stage from two tokens to a distribution over the vocabulary, goes on generating,
and writes a page that shows the same for every step. A language model wrote the corpus.
"""

import argparse
import math
import sys
from pathlib import Path

import nextok

CORPUS = Path(__file__).with_suffix(".txt")
PROMPT = "我喜欢"  # "I like"

# What each point on a token's path holds, by its block and part.
STAGES = {
    ("embedding", "token"): "Embedding: each id picks a row of a table, times the root of 256",
    ("embedding", "position"): "Position: sines and cosines of where the token stands",
    ("embedding", "sum"): "X = embedding + position",
    ("attention", "query"): "Q = X Wq: what each token looks for",
    ("attention", "key"): "K = X Wk: what it can be found by",
    ("attention", "value"): "V = X Wv: what it hands on",
    ("attention", "mixed"): "Weights times V",
    ("attention", "update"): "Output projection",
    ("attention", "sum"): "Add X, the residual",
    ("attention", "norm"): "Layer norm",
    ("feed_forward", "hidden"): "Feed-forward: widen, then ReLU",
    ("feed_forward", "update"): "Feed-forward: narrow again",
    ("feed_forward", "sum"): "Add the residual",
    ("feed_forward", "norm"): "Layer norm; the last row predicts the next token",
}


def train(out: Path, steps: int) -> nextok.Model:
    return nextok.train(
        CORPUS,
        valid=CORPUS,  # so small a corpus can only be learned by heart, and here that will do
        out=out,
        arch="gpt",
        preset="classic",
        layers=1,
        width=256,
        heads=1,
        ff=1024,
        tied=False,
        tokenizer="bpe",
        vocab_size=860,  # with more, whole phrases of so small a corpus would become tokens
        context_length=24,
        batch_size=16,
        dropout=0.1,
        steps=steps,
        seed=0,
        threads=1,
        overwrite=True,
    )


def show_path(facts: dict) -> None:
    (stack,) = facts["inside"]["stacks"]
    tokens = facts["prompt"]
    count = len(tokens)

    def matrix(title: str, width: int, rows: list[list[float]]) -> None:
        print(f"\n{title}  [{count} x {width}]")
        for token, row in zip(tokens, rows, strict=False):
            cells = [f"{value:z7.2f}" for value in row[:6]]
            cells += [" masked"] * (min(width, 6) - len(cells)) + ["  ..."] * (width > 6)
            print(f"{''.join(cells)}  {token['text']}")

    print(f"\nTokens  [{count}]")
    for token in tokens:
        print(f"{token['token_id']:7}  {token['text']}")
    for point in stack["path"]:
        if point["part"] == "mixed":
            title = "Attention weights: softmax(Q K' / 16), with later tokens masked"
            matrix(title, count, stack["attention"][0]["weights"][0])
        matrix(STAGES[point["block"], point["part"]], point["width"], point["values"])


def show_choice(facts: dict) -> None:
    step = facts["steps"][0]
    print(
        f"\nHead and softmax: a probability for every token  [1 x {facts['model']['vocab_size']}]"
    )
    print("  logit" + "".join(f"{stage['name']:>13}" for stage in step["stages"]))
    for each in step["candidates"]:
        shares = "".join(
            f"{f'{share:.1%}' if share else '-':>13}" for share in each["probabilities"]
        )
        mark = "  <- drawn" if each["token_id"] == step["token_id"] else ""
        print(f"{each['logits'][0]:7.2f}{shares}  {each['text']!r}{mark}")


def show_rest(explanation: nextok.Explanation) -> None:
    print("\nEach token joins the input, and it all runs again. The log-probabilities add up:")
    print("      p    sum")
    text = PROMPT
    for step in explanation.steps:
        token = step.text.replace("\n", "↵")
        print(f"{math.exp(step.logprob):7.1%}{step.total:7.2f}  {text} + {token}")
        text += token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("runs/textbook"), help="is replaced")
    parser.add_argument("--steps", type=int, default=80, help="of training")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(encoding="utf-8")

    model = train(arguments.out, arguments.steps)
    sampling = {"temperature": 0.8, "top_k": 5, "top_p": 0.8, "seed": 0}
    explanation = model.explain(PROMPT, top=8, max_new_tokens=12, **sampling)
    facts = explanation.to_dict()
    show_path(facts)
    show_choice(facts)
    show_rest(explanation)
    page = arguments.out.with_name(f"{arguments.out.name}.html")
    page.write_text(explanation.to_html(), encoding="utf-8")
    print(f"\nOpen {page} in a browser, or try `nextok explain -m {arguments.out} 今天`.")


if __name__ == "__main__":
    main()
