"""N-gram models against KenLM, and how training grows with the corpus."""

import gzip
import math
import os
import shutil
import sys
import tarfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

import nextok
from benchmarks.conversion import cached, execute
from benchmarks.inputs import CACHE, Run
from benchmarks.pairing import BenchmarkError, Turn, Worker, alternate, timed
from benchmarks.report import Row, figure, speed_row, verdict
from benchmarks.usage import Usage, measure

ORDER = 5
_PTB_WORDS = 887_521
_PASSES = 10  # over the test set in a turn: one takes only milliseconds


def ngram_train(run: Run) -> Iterator[Row]:
    """Estimating a Penn Treebank 5-gram, from launch to exit, against lmplz."""
    lmplz = _lmplz()
    with TemporaryDirectory() as scratch:
        corpus, folder = _write_ptb(run, Path(scratch)), Path(scratch)
        # Its default, 80% of the machine's memory, is more than this corpus can use.
        options = "-o", ORDER, "-S", "256M", "-T", folder, "--discount_fallback", "--text", corpus
        as_arpa, as_folder, theirs = alternate(
            run.pairs,
            lambda _: Turn(1, _train(corpus, folder / "ours.arpa").seconds),
            lambda _: Turn(1, _train(corpus, folder / "ours").seconds),
            lambda _: Turn(1, measure(lmplz, *options, "--arpa", folder / "theirs.arpa").seconds),
        )
    work = f"Penn Treebank, estimating a {ORDER}-gram"
    yield speed_row(f"{work}, to ARPA", "", as_arpa, "lmplz", theirs, 1)
    yield speed_row(f"{work}, to a folder", "", as_folder, "lmplz, to ARPA", theirs, 1)


def ngram_use(run: Run) -> Iterator[Row]:
    """Loading that 5-gram and scoring the test sentences, against KenLM's Python module."""
    import kenlm  # noqa: F401 (to fail before the work)

    sentences = run.lines("ptb/ptb.test.txt")
    with TemporaryDirectory() as scratch:
        corpus = Path(scratch, "train.txt")
        corpus.write_text(_ptb(run), encoding="utf-8")
        folder, arpa = Path(scratch, "model"), Path(scratch, "model.arpa")
        for out in folder, arpa:
            model = nextok.train(corpus, arch="ngram", order=ORDER, out=out)
        with Worker(Nextok) as ours, Worker(KenLM) as peer:
            from_arpa, from_folder, their_loads = alternate(
                run.pairs,
                lambda _: ours.load(arpa),
                lambda _: ours.load(folder),
                lambda _: peer.load(arpa),
            )
            if not math.isclose(ours.total(sentences), peer.total(sentences), rel_tol=1e-6):
                raise BenchmarkError("nextok and KenLM give the test set different scores.")
            our_scores, their_scores = alternate(
                run.pairs, lambda _: ours.score(sentences), lambda _: peer.score(sentences)
            )
    work = f"Penn Treebank {ORDER}-gram"
    yield speed_row(f"{work}, loading a folder", "", from_folder, "KenLM, ARPA", their_loads, 10)
    yield speed_row(f"{work}, loading ARPA", "", from_arpa, "KenLM", their_loads)
    work += f", scoring a list of {len(sentences):,}"
    yield speed_row(work, "sentences", our_scores, "KenLM", their_scores, 1)
    score = model.score("\n".join(sentences))
    yield Row(
        f"Penn Treebank {ORDER}-gram, test perplexity",
        f"{score.perplexity:.2f} over {score.count:,} tokens",
        "Mikolov (2012): 141.2",
        f"{score.perplexity / 141.2:.4f}x",
        verdict("within 0.5%", abs(score.perplexity / 141.2 - 1) <= 0.005),
    )


def ngram_growth(run: Run) -> Iterator[Row]:
    """Training on synthetic text of the Penn Treebank's size and of ten times that."""
    sizes = [100, *(times * run.size(_PTB_WORDS, 20_000) for times in (1, 10))]
    with TemporaryDirectory() as scratch:
        corpora = [_write_synthetic(Path(scratch, f"{size}.txt"), size) for size in sizes]
        _train(corpora[0], Path(scratch, "warm-up"))
        rounds = [
            [_train(corpus, corpus.with_suffix("")) for corpus in corpora] for _ in range(run.pairs)
        ]
    work = f"A {ORDER}-gram of {sizes[2]:,} synthetic words"
    for field, name, unit, scale in (
        ("seconds", "time", "s", 1),
        ("peak_bytes", "memory", "MB", 1e6),
    ):
        start, small, large = (
            median(getattr(usage, field) for usage in usages)
            for usages in zip(*rounds, strict=True)
        )
        small, large = small - start, large - start
        each = f", {large / sizes[2]:.0f} bytes a word" if unit == "MB" else ""
        yield Row(
            f"{work}: {name} beyond start-up",
            f"{figure(large / scale)} {unit}{each}",
            f"{sizes[1]:,} words: {figure(small / scale)} {unit}",
            f"{large / small:.1f}x",
            verdict("about 10x (13x at most)", large / small <= 13),
        )


class Nextok:
    """Loading includes a first score, so that nothing is merely put off."""

    def load(self, path: Path) -> Turn:
        self._model = None  # freeing the last one is not part of loading
        return self._load(path)

    @timed
    def _load(self, path: Path) -> int:
        self._model = nextok.load(path)
        self.total(["the market"])
        return 1

    @timed
    def score(self, sentences: list[str]) -> int:
        for _ in range(_PASSES):
            self.total(sentences)
        return _PASSES * len(sentences)

    def total(self, sentences: list[str]) -> float:
        return sum([score.logprob for score in self._model.score(sentences)])


class KenLM(Nextok):
    @timed
    def _load(self, path: Path) -> int:
        import kenlm

        config = kenlm.Config()
        config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        self._model = kenlm.Model(str(path), config)
        self.total(["the market"])
        return 1

    def total(self, sentences: list[str]) -> float:
        return sum(map(self._model.score, sentences)) * math.log(10)


def _train(corpus: Path, out: Path) -> Usage:
    options = "--arch", "ngram", "--order", ORDER, "--out", out, "--overwrite"
    # With bytecode, as in an installed package.
    settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode")}
    with mock.patch.dict(os.environ, settings):
        return measure(sys.executable, "-m", "nextok", "train", corpus, *options)


def _ptb(run: Run) -> str:
    text = gzip.decompress(run.file("ptb/ptb.train.txt.gz").read_bytes()).decode()
    return text[:50_000] if run.quick else text


def _write_ptb(run: Run, folder: Path) -> Path:
    """With another name for <unk>, which lmplz refuses in a corpus."""
    (folder / "train.txt").write_text(_ptb(run).replace("<unk>", "_unk_"), encoding="utf-8")
    return folder / "train.txt"


def _write_synthetic(path: Path, words: int) -> Path:
    """Zipf's law over an open vocabulary. Half the words are favourites of the word before."""
    random = np.random.default_rng(words)
    ranks = (10 * random.pareto(0.55, words)).clip(max=1e12).astype(np.int64)
    for position in np.flatnonzero(random.random(words) < 0.5).tolist():
        ranks[position] = (ranks[position - 1] * 31 + ranks[position] // 8) % 1000
    ends = np.where(random.random(words) < 1 / 21, "\n", " ")
    path.write_text("".join(map("w{:x}{}".format, ranks.tolist(), ends.tolist())), encoding="ascii")
    return path


def _lmplz() -> Path:
    """From the PATH, or built from KenLM's source package, which takes CMake and Boost."""

    def build(path: Path) -> None:
        scratch, package = path.parent, f"kenlm=={version('kenlm')}"
        options = "--no-deps", "--no-binary", "kenlm", "--dest", scratch
        execute(sys.executable, "-m", "pip", "download", package, *options)
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extractall(scratch / "source", filter="data")
        settings = "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_POLICY_VERSION_MINIMUM=3.5"
        execute("cmake", "-S", next(scratch.glob("source/*")), "-B", scratch / "build", *settings)
        execute("cmake", "--build", scratch / "build", "--target", "lmplz", "--parallel", 2)
        (scratch / "build/bin/lmplz").rename(path)

    if found := shutil.which("lmplz"):
        return Path(found)
    if not shutil.which("cmake"):
        raise BenchmarkError("Put lmplz on the PATH, or install CMake and Boost to have it built.")
    return cached(f"lmplz-{version('kenlm')}", build)
