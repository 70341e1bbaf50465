"""What an explanation shows of a network's inside, against transformers and KenLM."""

import math

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from toy import ordinary_ids

import nextok

GPT2, T5, BERT = "openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-chinese"
EVERYTHING = {"output_attentions": True, "output_hidden_states": True}


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


def ids_of(tokens):
    return [token["token_id"] for token in tokens]


def positions_of(tokens):
    return [token["position"] for token in tokens]


def point(stack, block, layer, part):
    key = block, layer, part
    return next(
        each for each in stack["path"] if (each["block"], each["layer"], each["part"]) == key
    )


def assert_vectors(point, rows, expected):
    """The first values, and the root mean square of them all, to 1e-4 of the tensor's scale."""
    expected = np.asarray(expected, np.float64)[0, rows]
    tolerance = 1e-4 * max(1, np.abs(expected).max())
    assert point["width"] == expected.shape[1]
    assert_allclose(point["values"], expected[:, : len(point["values"][0])], 0, tolerance)
    assert_allclose(point["rms"], np.sqrt(np.mean(expected**2, axis=1)), 0, tolerance)


def assert_stack(stack, hidden_states, attentions, cross_attentions=()):
    rows = positions_of(stack["rows"])
    # The last of each block's points is its output. Transformers norms the last layer's.
    outputs = {each["layer"]: each for each in stack["path"] if each["block"] != "final_norm"}
    outputs[stack["layers"] - 1] = stack["path"][-1]
    for output, expected in zip(outputs.values(), hidden_states, strict=True):
        assert_vectors(output, rows, expected)
    assert len(stack["attention"]) == len(attentions) + len(cross_attentions)
    for each in stack["attention"]:
        keys = positions_of(stack["source_keys" if each["cross"] else "keys"])
        expected = (cross_attentions if each["cross"] else attentions)[each["layer"]][0].numpy()
        causal = stack["name"] == "decoder" and not each["cross"]
        for index, row in enumerate(rows):
            visible = [key for key in keys if key <= row or not causal]
            actual = [head[index] for head in each["weights"]]
            assert_allclose(actual, expected[:, row, visible], 0, 1e-4)


def check_against(oracle, explanation):
    """Returns the explanation's stacks and the oracle's output."""
    facts = explanation.to_dict()
    stacks, generation = facts["inside"]["stacks"], explanation.generation
    read = torch.tensor(
        [ids_of(facts["prompt"]) + (generation.token_ids[:-1] if generation else [])]
    )
    if not facts["source"]:
        out = oracle(read, **EVERYTHING)
        assert_stack(*stacks, out.hidden_states, out.attentions)
        return stacks, out
    out = oracle(torch.tensor([ids_of(facts["source"])]), decoder_input_ids=read, **EVERYTHING)
    assert_stack(stacks[0], out.encoder_hidden_states, out.encoder_attentions)
    assert_stack(stacks[1], out.decoder_hidden_states, out.decoder_attentions, out.cross_attentions)
    return stacks, out


@pytest.mark.parametrize("length", [5, 280])
@pytest.mark.parametrize("name", ["gpt2", "qwen3", "t5", "t5-bin", "bart", "marian"])
def test_generating_models(name, length, tiny_model, oracle):
    explanation = tiny_model(name).explain(ordinary_ids(length), num_beams=2, **exactly(12))
    check_against(oracle(name), explanation)


@pytest.mark.parametrize("length", [5, 280])
def test_a_masked_model(length, tiny_model, oracle):
    model, ids = tiny_model("bert"), ordinary_ids(length)
    ids[1] = ids[-1] = model.tokenizer.mask
    explanation = model.explain(ids, top=3)
    (stack,), _ = check_against(oracle("bert"), explanation)
    assert explanation.generation is None
    for step, filled in zip(explanation.steps, model.fill(ids, top=3), strict=True):
        assert {step.position - 1, step.position} <= set(positions_of(stack["rows"]))
        assert step.token_id == step.guesses[-1].token_id == filled[0].token_id
        shares = [each.probabilities[0] for each in step.candidates]
        assert shares == pytest.approx([each.probability for each in filled])


def test_an_encoder_without_a_head(tiny_model, oracle):
    explanation = tiny_model("bert-bare").explain("北京是中国的首都。")
    check_against(oracle("bert-bare"), explanation)
    assert explanation.steps == []


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "kind", "prompt", "options"),
    [
        (GPT2, "CausalLM", "The best way to learn a language is", exactly(32)),
        (T5, "Seq2SeqLM", "translate English to German: The cat sleeps.", {"num_beams": 3}),
        (BERT, "MaskedLM", "北京是[MASK]国的首都。", {}),
    ],
    ids=["gpt2", "t5", "bert"],
)
def test_real_models(name, kind, prompt, options):
    model = nextok.load(name)
    explanation = model.explain(prompt, **options)
    oracle = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    stacks, out = check_against(oracle.requires_grad_(False), explanation)
    # An explanation samples each vector, so the whole of them is checked where it is observed.
    *source, read = (ids_of(stack["rows"]) for stack in stacks)
    seen = model._runtime.engine.observe(model._runtime.engine.open(*source), read)
    states = [each.output for each in seen if each.name.endswith(("embedding", "feed_forward"))]
    expected = out.decoder_hidden_states if source else out.hidden_states
    for ours, theirs in zip([*states[:-1], seen[-1].output], expected, strict=True):
        assert_allclose(ours, theirs[0], 0, 1e-4 * float(theirs.abs().max()))
    assert explanation.to_dict()["omitted"] == {}
    assert len(explanation.to_html().encode()) < 3e6


def test_every_point_of_the_path(tiny_model, oracle):
    network, ids, seen = oracle("gpt2").transformer, ordinary_ids(6), {}
    block = network.h[1]
    hooks = [
        module.register_forward_hook(lambda module, given, out: seen.update({module: (given, out)}))
        for module in (network.wte, network.wpe, *block.modules())
    ]
    network(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    query, key, value = seen[block.attn.c_attn][1].chunk(3, dim=-1)
    expected = {
        ("embedding", None, "token"): seen[network.wte][1],
        ("embedding", None, "position"): seen[network.wpe][1],
        ("attention", 1, "norm"): seen[block.ln_1][1],
        ("attention", 1, "query"): query,
        ("attention", 1, "key"): key,
        ("attention", 1, "value"): value,
        ("attention", 1, "mixed"): seen[block.attn.c_proj][0][0],
        ("attention", 1, "update"): seen[block.attn.c_proj][1],
        ("attention", 1, "sum"): seen[block.ln_2][0][0],
        ("feed_forward", 1, "norm"): seen[block.ln_2][1],
        ("feed_forward", 1, "hidden"): seen[block.mlp.c_proj][0][0],
        ("feed_forward", 1, "update"): seen[block.mlp][1],
    }
    facts = tiny_model("gpt2").explain(ids, layers=1, max_new_tokens=1).to_dict()
    (stack,) = facts["inside"]["stacks"]
    assert {each["layer"] for each in stack["path"]} == {None, 1}
    assert facts["omitted"] == {"layers": {"shown": 1, "total": 2}}
    for key, vectors in expected.items():
        assert_vectors(point(stack, *key), range(6), vectors)


def test_each_layers_guess_is_the_head_applied_to_it(tiny_model, oracle):
    network = oracle("gpt2")
    explanation = tiny_model("gpt2").explain([7, 8], temperature=2, seed=0, **exactly(5))
    _, out = check_against(network, explanation)
    first = network.lm_head(network.transformer.ln_f(out.hidden_states[1]))
    for step in explanation.steps:
        for guess, logits in zip(step.guesses, [first, out.logits], strict=True):
            shares = logits[0, step.position].softmax(-1).numpy()
            assert guess.token_id == shares.argmax()
            assert guess.probability == pytest.approx(shares.max(), abs=1e-5)
            assert guess.chosen_probability == pytest.approx(shares[step.token_id], abs=1e-5)
            assert guess.chosen_rank == 1 + (shares > shares[step.token_id]).sum()


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("name", ["llama", "t5", "bart"])
def test_the_pass_that_is_watched_is_the_one_that_chose(name, precision, tiny_model):
    explanation = tiny_model(name, precision=precision).explain(ordinary_ids(270), **exactly(20))
    for step in explanation.steps:
        assert step.guesses[-1].chosen_probability == math.exp(step.logprob)


def test_the_alignment_is_the_later_layers_cross_attention(tiny_model, oracle):
    stacks, out = check_against(oracle("t5"), tiny_model("t5").explain("a fox", **exactly(4)))
    assert_allclose(stacks[1]["alignment"], out.cross_attentions[1][0].mean(0), 0, 1e-4)


def test_long_runs_are_cut_and_say_so(tiny_model, oracle):
    model = tiny_model("gpt2")
    explanation = model.explain(ordinary_ids(200), **exactly(100))
    (stack,), out = check_against(oracle("gpt2"), explanation)
    assert explanation.to_dict()["omitted"] == {
        "positions": {"shown": 64, "total": 299},
        "keys": {"shown": 96, "total": 299},
    }
    looked_into = [step.index for step in explanation.steps if step.guesses]
    assert looked_into == [*range(32), *range(84, 100)]
    heaviest = sum(out.attentions)[0].sum(0)[positions_of(stack["rows"])].argmax(-1)
    assert set(heaviest.tolist()) <= set(positions_of(stack["keys"]))

    chosen = model.explain(ordinary_ids(200), steps=np.array([50, 60]), **exactly(100))
    check_against(oracle("gpt2"), chosen)
    assert [step.index for step in chosen.steps[1:] if step.guesses] == [50, 60]


def test_the_source_and_the_output_each_count_their_own_columns(tiny_model):
    facts = tiny_model("t5").explain(ordinary_ids(120), layers=[0], **exactly(100)).to_dict()
    assert facts["omitted"]["source_keys"] == {"shown": 96, "total": len(facts["source"])}
    assert facts["omitted"]["keys"] == {"shown": 96, "total": 100}


def test_attention_keeps_to_its_budget_unless_layers_are_chosen(tiny_model, monkeypatch):
    monkeypatch.setattr("nextok.explain.replay.WEIGHTS", 100)
    for layers, shown in (None, [1]), ([0, 1], [0, 1]):
        facts = tiny_model("gpt2").explain(ordinary_ids(5), layers=layers, **exactly(1)).to_dict()
        assert [each["layer"] for each in facts["inside"]["stacks"][0]["attention"]] == shown
        assert ("attention_layers" in facts["omitted"]) == (layers is None)
    assert tiny_model("gpt2").explain("a", layers=[], **exactly(1)).to_dict()["inside"] is None


@pytest.mark.parametrize(("name", "vectors"), [("rnn", 2), ("lstm", 4)])
def test_a_recurrent_state(name, vectors, models):
    model, prompt = models(name), [5, 6, 7] * 90
    explanation = model.explain(prompt, **exactly(5))
    inside = explanation.to_dict()["inside"]
    (stack,) = inside["stacks"]
    assert (inside["architecture"], inside["state_size"]) == (name, vectors * inside["width"])
    expected = model.embed(prompt + explanation.generation.token_ids)[None]
    assert_vectors(point(stack, "recurrent", 1, "hidden"), positions_of(stack["rows"]), expected)


def test_back_offs_are_kenlms(ngram):
    import kenlm

    peer, lengths = kenlm.Model(ngram._runtime.name), set()
    for seed in range(6):
        explanation = ngram.explain("w0 w1", temperature=0.4 + seed / 5, seed=seed, **exactly(15))
        scores = list(peer.full_scores("w0 w1" + explanation.generation.text, eos=False))[2:]
        for step, (log10, length, _) in zip(explanation.steps, scores, strict=True):
            *missed, matched = step.lookups
            assert len(matched.context) + 1 == length
            assert [len(each.context) for each in step.lookups] == list(range(3, length - 2, -1))
            total = matched.logprob + sum(each.backoff or 0 for each in missed)
            assert total == pytest.approx(log10 * math.log(10), abs=1e-4)
            lengths.add(length)
    assert lengths == {1, 2, 3, 4}


def test_an_ngram_looks_no_further_back_than_its_line(ngram):
    (step,) = ngram.explain("w0 w1\nw0", max_new_tokens=1).steps
    assert step.lookups[0].context == ["<s>", " w0"]


@pytest.mark.parametrize("rows", [[-1], [3], [1, 0], [0, 0]])
def test_the_engine_refuses_rows_that_are_not_there(rows, tiny_model):
    engine = tiny_model("t5")._runtime.engine
    for ours, of_source in (rows, []), ([], rows):
        with pytest.raises(ValueError, match="rows"):
            engine.observe(engine.open([7, 8, 9]), [7, 8, 9], ours, of_source)
    with pytest.raises(ValueError, match="shape"):
        engine.logit_lens(np.zeros((len(rows), 3), np.float32))
