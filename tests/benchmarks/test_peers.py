"""A ratio means nothing unless the peer does the same work, so each is held to transformers."""

import pytest
import torch
import transformers
from simulated_gpu import Graph, simulated

import nextok
from benchmarks.gpu import models
from benchmarks.inputs import Run
from benchmarks.runners import nanogpt
from benchmarks.runners.gpt_fast import GptFast, Llama, captured
from benchmarks.runners.gpu_transformers import Compiled, Dynamic

TINY = models.SMOLLM2.sized(Run(pairs=1, data=None, quick=True))
PROMPTS = [[7, 300, 41, 41, 2, 511, 98], [19, 5, 260]]
RECIPE = nanogpt.Recipe(2, 2, 16, context=8, batch=4, steps=150, dropout=0.2, compiled=False)


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):  # compiling takes most of a minute
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.write_checkpoint(TINY, path := tmp_path_factory.mktemp("random") / "model")
    return path


@pytest.fixture(scope="module")
def reference(folder):
    return Dynamic(folder, "cpu", torch.float32)


@pytest.mark.parametrize(
    ("shape", "published"), [(models.SMOLLM2, 134_515_008), (models.LLAMA, 1_235_814_400)]
)
def test_a_shape_has_the_real_models_parameters(shape, published):
    with torch.device("meta"):
        config = transformers.LlamaConfig(**shape.config, tie_word_embeddings=True)
        model = transformers.LlamaForCausalLM(config)
    assert dict(models._tensor_sizes(shape.config)) == {
        name: tensor.shape for name, tensor in model.named_parameters()
    }
    assert model.num_parameters() == published


def test_nextok_and_transformers_read_the_same_model(folder, reference):
    model = nextok.load(folder)
    assert model.logits(PROMPTS[0]) == pytest.approx(reference.logits(PROMPTS[0]), abs=1e-4)
    result = model.generate(PROMPTS[0], max_new_tokens=12, do_sample=True, seed=0)
    expected = reference.logprobs(PROMPTS[0], result.token_ids)
    assert result.logprobs == pytest.approx(expected, abs=1e-4)
    texts = {model.tokenizer.decode([1, token]) for token in range(TINY.config["vocab_size"])}
    assert len(texts) == TINY.config["vocab_size"]


def test_gpt_fasts_logits_after_a_prompt_and_after_each_step(folder, reference):
    model, ids = Llama(folder, "cpu", 10, torch.float32), torch.tensor(PROMPTS[0])
    positions = torch.arange(len(ids))
    parts = slice(4), slice(4, 5), slice(5, 6), slice(6, 7)
    logits = torch.cat([model.logits(ids[part], positions[part]) for part in parts])
    assert logits.numpy() == pytest.approx(reference.logits(PROMPTS[0])[3:], abs=1e-4)


def test_gpt_fasts_graph_feeds_itself_and_forgets_the_last_prompt(folder, reference):
    peer, count = GptFast(folder, "cpu", 20, torch.float32), 14
    with simulated():
        peer._step, replays = captured(peer._step), Graph.replays
        found = [peer.new_tokens(prompt, count) for prompt in PROMPTS]
    assert Graph.replays - replays == len(PROMPTS) * (count - 1)
    assert found == [reference.new_tokens([prompt], count)[0] for prompt in PROMPTS]
    assert peer.decode(PROMPTS[0], 13).units == 13


@pytest.mark.parametrize("beams", [1, 4])
def test_the_static_cache_changes_no_token_and_never_moves(folder, reference, beams):
    peer, addresses = Compiled(folder, "cpu", torch.float32), set()
    for prompt in PROMPTS[0], PROMPTS[0][::-1]:
        assert peer.new_tokens([prompt], 12, beams) == reference.new_tokens([prompt], 12, beams)
        (cache,) = peer._caches.values()
        addresses.add(tuple(layer.keys.data_ptr() for layer in cache.layers))
    assert len(addresses) == 1


def test_nanogpt_is_gpt2_and_is_judged_as_score_judges(folder, tmp_path):
    torch.manual_seed(0)
    model = nanogpt.Gpt(RECIPE, TINY.config["vocab_size"]).eval().requires_grad_(False)
    for tensor in model.parameters():
        tensor.add_(torch.randn_like(tensor) / 4)
    gpt2 = _as_gpt2(model)
    windows = torch.randint(1, 512, (3, RECIPE.context))
    assert model(windows).item() == pytest.approx(gpt2(windows, labels=windows).loss.item())

    gpt2.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    judge = nextok.load(tmp_path)
    for length in range(RECIPE.context, 3 * RECIPE.context):
        ids = torch.randint(1, 512, (length,))
        score = judge.score(ids.tolist(), bos=False)
        assert model.loss_by_score(ids) == pytest.approx(-score.logprob / score.count, abs=1e-4)


def test_nanogpt_stops_at_the_goal_or_else_gives_its_best(tmp_path, monkeypatch):
    monkeypatch.setattr(nanogpt, "THREADS", torch.get_num_threads())
    (text := tmp_path / "text.txt").write_text("to be or not to be " * 20)
    peer = nanogpt.NanoGpt(text, text, RECIPE)
    (_, first, soon), (_, best, late) = peer.reach(100, seed=0), peer.reach(0, seed=0)
    assert (soon, late) == (50, RECIPE.steps)
    assert best < first


def _as_gpt2(model):
    config = transformers.GPT2Config(
        vocab_size=len(model.head.weight),
        n_positions=RECIPE.context,
        n_embd=RECIPE.width,
        n_layer=RECIPE.layers,
        n_head=RECIPE.heads,
        activation_function="gelu",
        bos_token_id=None,
        eos_token_id=models.END,
    )
    gpt2 = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    body, (_, *blocks, norm) = gpt2.transformer, model.body
    pairs = [(body.wte, model.head.weight), (body.wpe, model.positions), (body.ln_f, norm.weight)]
    for theirs, ours in zip(body.h, blocks, strict=True):
        pairs += [
            (theirs.ln_1, ours.attention_input[0].weight),
            (theirs.attn.c_attn, ours.attention_input[1].weight.T),
            (theirs.attn.c_proj, ours.attention_output.weight.T),
            (theirs.ln_2, ours.feed_forward[0].weight),
            (theirs.mlp.c_fc, ours.feed_forward[1].weight.T),
            (theirs.mlp.c_proj, ours.feed_forward[3].weight.T),
        ]
    for module, weight in pairs:  # its biases start at zero, and nanoGPT has none
        module.weight.copy_(weight)
    return gpt2
