"""N-gram models from their definitions, with dictionaries and no care for speed."""

import random
from collections import Counter, defaultdict
from functools import cache
from itertools import accumulate

SAM = ["I am Sam", "Sam I am", "I do not like green eggs and ham"]
MIXED = "她问：“New York 远吗？”……１２３"


def zipf_lines(count, words=60, seed=0):
    """Sentences with enough repeats for every Kneser-Ney discount of a low order to be defined."""
    rng = random.Random(seed)
    names = [f"w{rank}" for rank in range(words)]
    weights = list(accumulate(1 / (rank + 1) ** 1.3 for rank in range(words)))
    return [
        " ".join(rng.choices(names, cum_weights=weights, k=rng.randrange(9))) for _ in range(count)
    ]


def estimate(sentences, order, smoothing="kneser-ney", k=1, prune=0, vocabulary=()):
    """p(word, history), where a history is a tuple that begins with <s>."""
    raw = Counter()
    for sentence in sentences:
        words = ("<s>", *sentence, "</s>")
        for end in range(2, len(words) + 1):
            raw.update(words[start:end] for start in range(max(0, end - order), end))
    size = len({"<unk>", *vocabulary, *(ngram[-1] for ngram in raw)} - {"<s>"})
    preceders = Counter(ngram[1:] for ngram in raw)
    counts = {
        ngram: preceders[ngram]
        if smoothing == "kneser-ney" and len(ngram) < order and ngram[0] != "<s>"
        else raw[ngram]
        for ngram in raw
    }
    followers = defaultdict(dict)
    for ngram, count in counts.items():
        followers[ngram[:-1]][ngram[-1]] = count

    @cache
    def discounts(length):
        if smoothing == "mle":
            return 0, 0, 0
        n = Counter(count for ngram, count in counts.items() if len(ngram) == length)
        if n[1] and n[2] and n[3]:
            y = n[1] / (n[1] + 2 * n[2])
            found = 1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]
            if min(found) > 0:
                return found
        return 0.5, 1, 1.5

    def p(word, history):
        history = history[max(0, len(history) - order + 1) :]
        seen = followers[history]
        total = sum(seen.values())
        if smoothing == "add-k":
            return (seen.get(word, 0) + k) / (total + k * size)
        shorter = p(word, history[1:]) if history else 1 / size
        if not total:
            return shorter
        kept = {
            each: count - discounts(len(history) + 1)[min(count, 3) - 1]
            for each, count in seen.items()
            if not history or raw[(*history, each)] > prune
        }
        return (kept.get(word, 0) + (total - sum(kept.values())) * shorter) / total

    return p


def entries_of(arpa):
    """{n-gram: (log10 probability, back-off)} from the text of a tab-separated ARPA file."""
    rows = [line.split("\t") for line in arpa.split("\n") if "\t" in line]
    return {tuple(row[1].split(" ")): (float(row[0]), float([*row, 0][2])) for row in rows}


def back_off(entries, history, word):
    """The log10 probability that the ARPA format defines."""
    if (*history, word) in entries:
        return entries[(*history, word)][0]
    return entries.get(tuple(history), (0, 0))[1] + back_off(entries, history[1:], word)
