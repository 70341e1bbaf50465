"""RNNs and LSTMs on the native engine, against torch.nn.RNN and torch.nn.LSTM."""

import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from functools import cache
from itertools import product

import numpy as np
import pytest
import specs
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nextok
from nextok import NextokError
from nextok.checkpoints.writer import write_checkpoint
from nextok.engines import _native as native
from nextok.engines.protocol import Feed
from nextok.scoring import passages
from nextok.scoring.results import joined

SPECS = {
    "lstm": specs.recurrent("lstm", width=21),
    "rnn": specs.recurrent("rnn", tied=False, width=21),
    "lstm-wide": specs.recurrent("lstm", tied=False, width=80, layers=3),
    "rnn-narrow": specs.recurrent("rnn", width=1, layers=1),
}
IDS = np.random.default_rng(0).integers(1, specs.VOCAB, 700).tolist()
TEXT = "the quick fox, 我住在北京.\nit jumps over lazy dogs. "
token_lists = st.lists(st.integers(1, specs.VOCAB - 1), min_size=1, max_size=30)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in SPECS}
    for name, folder in made.items():
        specs.save(folder, SPECS[name])
    return made


@pytest.fixture(scope="module")
def load(folders):
    return cache(lambda name, **settings: nextok.load(folders[name], **settings))


def reference(name, ids):
    """The logits, the last layer's outputs, and the last state."""
    spec = SPECS[name]
    weights = {key: torch.from_numpy(each) for key, each in specs.random_tensors(spec).items()}
    network = getattr(torch.nn, spec.cell.upper())(spec.width, spec.width, spec.layers)
    state = {}
    for layer in range(spec.layers):
        state[f"weight_ih_l{layer}"] = weights[f"cells.{layer}.input.weight"]
        state[f"weight_hh_l{layer}"] = weights[f"cells.{layer}.state.weight"]
        state[f"bias_ih_l{layer}"] = weights[f"cells.{layer}.input.bias"]
        state[f"bias_hh_l{layer}"] = torch.zeros_like(state[f"bias_ih_l{layer}"])
    network.load_state_dict(state)
    outputs, last = network.requires_grad_(False)(weights["tokens"][ids])
    head = weights["tokens" if spec.tied else "head.weight"]
    return outputs @ head.T + weights["head.bias"], outputs, last


def chain(name, ids):
    table = reference(name, ids[:-1])[0].double().log_softmax(-1)
    return table[range(len(ids) - 1), ids[1:]].tolist()


def logprobs(score):
    return [token.logprob for token in score.tokens]


@pytest.mark.parametrize("name", SPECS)
def test_logits_and_vectors_equal_torch(name, load):
    logits, outputs, _ = reference(name, IDS)
    assert_allclose(load(name).logits(IDS), logits, atol=2e-5)
    assert_allclose(load(name).embed(IDS), outputs, atol=2e-5)
    best = load(name).predict(IDS, top=1)[0]
    assert best.token_id == logits[-1].argmax()
    assert best.probability == pytest.approx(logits[-1].softmax(0).max().item(), rel=1e-4)


@pytest.mark.parametrize("name", ["lstm", "rnn"])
def test_an_observer_sees_every_layer(name, load):
    engine = load(name)._runtime.engine
    state = engine.open()
    engine.observe(state, IDS[:4])
    embedding, *layers = engine.observe(state, IDS[4:9])
    assert_array_equal(embedding.output, specs.random_tensors(SPECS[name])["tokens"][IDS[4:9]])
    assert [layer.name for layer in layers] == ["cells.0", "cells.1"]
    for step in range(5):
        last = reference(name, IDS[: 5 + step])[2]
        expected = {"hidden": last[0], "cell": last[1]} if name == "lstm" else {"hidden": last}
        for part, vectors in expected.items():
            assert_allclose([layer.parts[part][step] for layer in layers], vectors, atol=1e-5)
    assert_array_equal(layers[-1].output, load(name).embed(IDS[:9])[4:])


@pytest.mark.parametrize("name", ["lstm", "rnn", "lstm-wide"])
def test_int8_stays_near(name, load):
    full, int8 = load(name).logits(IDS), load(name, precision="int8").logits(IDS)
    assert 0 < np.linalg.norm(int8 - full) / np.linalg.norm(full) < 0.02


def test_the_portable_kernels_agree(folders, tmp_path):
    program = (
        "import sys, numpy, nextok;"
        f"numpy.save(sys.argv[2], nextok.load(sys.argv[1]).logits({IDS}));"
        "assert 'torch' not in sys.modules and 'safetensors' not in sys.modules"
    )
    command = [sys.executable, "-c", program, folders["lstm"], tmp_path / "logits"]
    subprocess.run(command, env=os.environ | {"NEXTOK_ISA": "portable"}, check=True)
    assert_allclose(np.load(tmp_path / "logits.npy"), reference("lstm", IDS)[0], atol=2e-5)


@given(
    st.lists(token_lists, min_size=1, max_size=9),
    st.sampled_from(["lstm-wide", "rnn"]),
    st.sampled_from(["full", "int8", "int4"]),
)
def test_neither_batch_nor_threads_change_a_bit(load, sequences, name, precision):
    engine = load(name, precision=precision, threads=2)._runtime.engine
    together = engine.step([Feed(engine.open(), ids, range(len(ids))) for ids in sequences])
    engine, alone = load(name, precision=precision, threads=1)._runtime.engine, []
    for ids in sequences:
        state = engine.open()
        alone += [engine.step([Feed(state, [token], [0])])[0] for token in ids]
    assert_array_equal([row.values for row in together], [row.values for row in alone])
    assert [row.normaliser for row in together] == [row.normaliser for row in alone]


@pytest.mark.parametrize("precision", ["full", "int8", "int4"])
@pytest.mark.parametrize(
    "search",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"temperature": 1.5, "top_p": 0.9, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 3, "bad_words": ["北"]},
        {"num_beams": 3, "temperature": 1.2},
    ],
    ids=str,
)
def test_scoring_repeats_the_logprobs_of_generating(precision, search, load):
    model, prompt = load("lstm", precision=precision), IDS[:300]
    options = {"max_new_tokens": 20, "seed": 0, **search}
    result = model.generate(prompt, **options)
    for each in result.hypotheses:
        assert len(each.token_ids) == 20
        assert logprobs(model.score(each.token_ids, context=prompt)) == each.logprobs
    assert model.generate([prompt, "the fox"], **options)[0] == result
    pieces = model.stream(prompt, **options | {"num_return_sequences": 1})
    single = model.generate(prompt, **options | {"num_return_sequences": 1})
    assert "".join(piece.text for piece in pieces) == single.text


def test_a_wide_beam_equals_brute_force(load):
    model, prompt = load("rnn"), IDS[:5]
    endings = [list(pair) for pair in product(range(specs.VOCAB), repeat=2)]
    scores = [score.logprob for score in model.score(endings, context=prompt)]
    found = model.generate(prompt, max_new_tokens=2, num_beams=specs.VOCAB)
    assert found.token_ids == endings[np.argmax(scores)]


@pytest.mark.parametrize("name", ["lstm", "rnn"])
@pytest.mark.parametrize("context", [None, "a dog, " * 50])
def test_the_state_is_carried_through_a_long_text(name, context, load, monkeypatch):
    model, text, settings = load(name), TEXT * 12, {"bos": False, "word_correction": False}
    whole = model.score(text, context, **settings)
    ids = model.tokenizer.encode((context or "") + text)
    assert logprobs(whole) == pytest.approx([None, *chain(name, ids)][-len(text) :], abs=1e-4)

    read, score = [], model._runtime.engine.score

    def counting(batch, *asked):
        read.extend(token for feed in batch for token in feed.tokens)
        return score(batch, *asked)

    monkeypatch.setattr(passages, "PART_CHARACTERS", 70)
    monkeypatch.setattr(passages, "MARGIN", 20)
    monkeypatch.setattr(model._runtime.engine, "score", counting)
    assert model.score(text, context, **settings).tokens == whole.tokens
    assert read == ids[:-1]
    first, _, second = model.score([text, "fox", text], context, **settings)
    assert first.tokens == second.tokens == whole.tokens


def test_memory_does_not_grow_with_the_text(load, monkeypatch):
    monkeypatch.setattr(passages, "PART_CHARACTERS", 2000)

    def peak(copies):
        tracemalloc.start()
        parts = load("rnn-narrow")._runtime.scorer().parts(iter([TEXT * 10] * copies))
        assert joined(parts, detail=False).count == len(TEXT) * 10 * copies
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(90) < 1.2 * peak(30)


@given(st.lists(st.tuples(st.integers(0, 40), token_lists, token_lists), min_size=2, max_size=8))
def test_contexts_that_begin_alike_give_the_same_as_alone(load, cases):
    model = load("lstm")
    contexts = [IDS[:shared] + own for shared, own, _ in cases]
    texts = [text for *_, text in cases]
    assert model.score(texts, contexts) == list(map(model.score, texts, contexts))


def test_a_window_limits_what_is_remembered(load):
    ids = IDS[:40]
    expected = [None, *chain("lstm", ids[:16])]
    for start in range(4, 25, 4):
        expected += chain("lstm", ids[start : start + 16])[-4:]
    actual = logprobs(load("lstm").score(ids, bos=False, window=16, stride=4))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_model_pickles_and_starts_from_nothing(load):
    model = load("lstm")
    copy = pickle.loads(pickle.dumps(model))
    assert copy.generate("", max_new_tokens=9) == model.generate("\n", max_new_tokens=9)


@pytest.mark.parametrize("tensor", ["tokens", "cells.0.state.weight", "cells.1.input.bias"])
@pytest.mark.parametrize("precision", ["full", "int8", "int4"])
def test_weights_that_are_not_finite_are_an_error(tensor, precision, tmp_path):
    tensors = specs.save(tmp_path, SPECS["lstm"])
    tensors[tensor][2] = np.nan
    write_checkpoint(tmp_path, SPECS["lstm"], tensors, {})
    model = nextok.load(tmp_path, precision=precision)
    for call in model.generate, model.score, model.embed:
        with pytest.raises(NextokError, match="not finite"):
            call([2, 3, 4])


def test_the_native_boundary_refuses_what_does_not_fit(load):
    engine = load("lstm")._runtime.engine
    state = engine.open()
    for tokens, wanted, targets in [
        ([specs.VOCAB], [], []),
        ([-1], [], []),
        ([], [], []),
        ([1], [1], [1]),
        ([1, 2], [1, 0], [1, 1]),
        ([1], [0], []),
        ([1], [0], [specs.VOCAB]),
    ]:
        with pytest.raises(ValueError, match=r"token|row"):
            engine.score([Feed(state, tokens, wanted)], targets)
    assert not state.vectors.any()
    with pytest.raises(ValueError, match="needs a state"):
        engine.step([Feed(load("rnn")._runtime.engine.open(), [1], [0])])
    assert engine.step([]) == []

    def matrix(*shape):
        part = native.Stored(
            "", 0, native.Format.float32, shape, (1, 1), np.empty(0, np.float32), []
        )
        return native.Loader().add([part], False, None, [])

    table, square = matrix(9, 4), matrix(4, 4)
    for cell, head, lstm in [(square, table, True), (table, table, False), (square, square, False)]:
        with pytest.raises(ValueError, match="do not fit"):
            native.Recurrent(table, [native.Cell(cell, cell)], head, lstm, 1)


def test_info_describes_it(folders):
    command = [sys.executable, "-m", "nextok", "info", folders["lstm"], "--json"]
    facts = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    shape = {"kind": "decoder", "cell": "lstm", "layers": 2, "width": 21, "context_length": None}
    assert facts.items() >= shape.items()
    assert facts["parameters"] == 37 * 21 + 37 + 2 * (2 * 84 * 21 + 84)
