"""The flags of `nextok train`. One that is not given is None."""

from argparse import BooleanOptionalAction
from typing import Any

from nextok.cli.flags import add_json_flag
from nextok.cli.messages import flag_of
from nextok.cli.parser import Parser, integer, number, text
from nextok.training.neural.settings import DECLARATIONS
from nextok.training.ngram import DEFAULT_ORDER, MOST_ORDER

_BY_TYPE: dict[object, dict[str, Any]] = {
    int | None: {"type": integer, "metavar": "N"},
    float | None: {"type": number, "metavar": "X"},
    str | None: {"metavar": "NAME"},
    bool | None: {"action": BooleanOptionalAction},
}
_GROUPS = {
    "length": "length of a neural run",
    "shape": "shape (default: sized to the data and the length)",
    "rates": "rates (default: sized to the data and the length)",
}


def add_train_flags(parser: Parser) -> None:
    add = parser.add_argument
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("corpus", nargs="+", metavar="CORPUS", help="text, pairs or chats; - is standard input")
    add("-o", "--out", required=True, metavar="PATH", help="a folder; an n-gram's may be FILE.arpa")
    add("--arch", metavar="NAME", help="gpt (the default), rnn, lstm, seq2seq, bert or ngram")
    add("--from", dest="from_model", metavar="MODEL", help="fine-tune this Hub name or folder")
    add("--resume", **switch, help="go on with the run in --out")
    add("--overwrite", **switch, help="replace a model that is already at --out")
    add("--config", metavar="FILE", help="a TOML file of settings, named as these flags are")
    add("--threads", type=integer, metavar="N", help="default: the available cores")
    add("--device", metavar="NAME", help="cpu (the default) or cuda")
    add_json_flag(parser)

    add = parser.add_argument_group("data").add_argument
    files: dict[str, Any] = {"action": "append", "metavar": "FILE"}
    add("--target", **files, help="the targets of a CORPUS, line by line")
    add("--valid", **files, help="held-out data (neural default: a part of the corpus)")
    add("--valid-target", **files, help="the targets of --valid")
    add("--column", type=text, metavar="NAME", help="of the text or the source, in a table")
    add("--target-column", type=text, metavar="NAME", help="of the target, in a table")
    add("--encoding", metavar="NAME", help="of the files (default: detected)")
    add("--tokenizer", metavar="NAME", help="char, word or bpe (default: chosen from the text)")
    add("--vocab-size", type=integer, metavar="N", help="keep at most N tokens")

    groups = {key: parser.add_argument_group(title) for key, title in _GROUPS.items()}
    for name, setting in DECLARATIONS.items():
        group, help = groups[setting.metadata["group"]], setting.metadata["help"]
        group.add_argument(flag_of(name), **_BY_TYPE[setting.type], help=help)

    add = parser.add_argument_group("n-gram").add_argument
    add("--order", type=integer, metavar="N", help=f"1 to {MOST_ORDER} (default: {DEFAULT_ORDER})")
    add("--smoothing", metavar="NAME", help="kneser-ney (the default), mle or add-k")
    add("--add-k", type=number, metavar="K", help="what add-k adds to each count (default: 1)")
    add(
        "--prune",
        type=_counts,
        metavar="N",
        help="drop n-grams seen at most N times; or a count for each order, as in 0,0,1",
    )


def _counts(word: str) -> int | list[int]:
    counts = [integer(each) for each in word.split(",")]
    return counts if len(counts) > 1 else counts[0]
