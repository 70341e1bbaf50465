"""The ids that training sees, against transformers and against what `generate` sees."""

import json
import random
import shutil
import tempfile
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import specs
import torch
from checkpoints.tiny_tokenizers import CHATML, SENTENCES, write_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from text.tokenizer_cases import llama2_json, llama3
from transformers import AutoTokenizer

import nextok
from nextok.checkpoints.writer import write_checkpoint
from nextok.text.tokenizers.loading import load_tokenizer
from nextok.training import tokenization
from nextok.training.corpus import Files
from nextok.training.dataset import prepare

KINDS = ["char", "word", "bpe"]
FAMILIES = ["gpt2", "llama", "qwen2", "t5", "bart", "marian", "bert"]
MODEL_TYPES = {"decoder": "qwen3", "encoder-decoder": "t5", "masked": "bert"}
QUOTATION = "她问：“New York 远吗？”……１２３"
LINES = [*SENTENCES[:5] * 3, QUOTATION, "a <unk> b\u3000c\u2028 <s> </s>x ##y [MASK]ed"]
PAIRS = list(zip(SENTENCES, SENTENCES[::-1], strict=True))
FRAGMENTS = [*" \t\n\n.,'哈北", "  ", "the", " cat", "12", "é", "😀", "<unk>", "</s>", "[MASK]"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")

    def run(content, kind, tokenizer, **settings):
        """`content` is a text or JSON records, and is also the held-out data."""
        folder = Path(tempfile.mkdtemp(dir=root))
        path = folder / ("corpus.txt" if isinstance(content, str) else "corpus.jsonl")
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        path.write_bytes(text.encode())
        scratch, files = Path(tempfile.mkdtemp(dir=root)), Files([str(path)])
        return prepare(scratch, files, files, kind, tokenizer, **settings)

    return run


def as_records(pairs):
    return [{"source": source, "target": target} for source, target in pairs]


@pytest.fixture(scope="module")
def learned(run):
    text, pairs = "\n".join(LINES), as_records(zip(LINES, LINES, strict=True))
    return {
        (kind, tokenizer): run(pairs if kind == "encoder-decoder" else text, kind, tokenizer)
        for kind in MODEL_TYPES
        for tokenizer in KINDS
    }


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """The folder of each family's tokenizer, and that tokenizer in transformers."""
    folders = {name: tmp_path_factory.mktemp(name) for name in FAMILIES}
    return {name: (folder, write_tokenizer(name, folder)) for name, folder in folders.items()}


@pytest.mark.parametrize("tokenizer", KINDS)
@pytest.mark.parametrize(("kind", "model_type"), [*MODEL_TYPES.items(), ("decoder", "nextok")])
def test_transformers_reads_a_learned_tokenizer_alike(
    learned, tmp_path, kind, model_type, tokenizer
):
    folder = shutil.copytree(learned[kind, tokenizer].tokenizer_folder, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.size == len(theirs)

    @settings(max_examples=30)
    @given(texts | st.sampled_from(LINES))
    def check(text):
        ids, bare = theirs.encode(text), theirs.encode(text, add_special_tokens=False)
        assert (ours.encode(text), ours.encode_batch([text])[0].tolist()) == (ids, bare)
        for skip in True, False:
            expected = theirs.decode(ids, skip_special_tokens=skip)
            assert ours.decode(ids, skip_special_tokens=skip) == expected

    check()


@pytest.mark.parametrize("tokenizer", KINDS)
@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_round_trip(learned, kind, tokenizer):
    own = learned[kind, tokenizer].tokenizer
    text = f"{QUOTATION}\n\nthe cat <unk>\n"
    assert own.decode(own.encode(text)) == text
    unseen = own.encode("龘", add_special_tokens=False)
    assert own.decode(unseen) == "龘" if tokenizer == "bpe" else unseen == [own.unknown]


@pytest.mark.parametrize("tokenizer", KINDS)
def test_special_tokens(learned, tokenizer):
    decoder, translator, masked = (learned[kind, tokenizer] for kind in MODEL_TYPES)
    assert decoder.tokenizer.encode("\n\n\n") == [decoder.generation["bos_token_id"]] * 3
    assert decoder.tokenizer.eos is None
    names = {role: translator.tokenizer.label(i) for role, i in translator.generation.items()}
    assert names == {
        "eos_token_id": "</s>",
        "pad_token_id": "<pad>",
        "decoder_start_token_id": "<pad>",
    }
    labels = [masked.tokenizer.label(i) for i in masked.tokenizer.encode("[MASK]")]
    assert labels == ["[CLS]", "[MASK]", "[SEP]"]
    assert not {*masked.tokenizer.leading, *masked.tokenizer.trailing} & {*masked.train.tokens}


def test_a_word_vocabulary_is_the_words_and_the_line_feed(run):
    prepared = run(" a <unk> b \n c  a \n" * 4, "decoder", "word")
    assert prepared.tokenizer.size == 5
    assert prepared.tokenizer.decode(prepared.train.tokens) == "a <unk> b\nc a\n" * 4


def test_rare_units_give_way_to_the_vocabulary_size(run):
    prepared = run("a a a b b c\n" * 3, "decoder", "word", vocab_size=4)
    assert prepared.tokenizer.decode(prepared.train.tokens) == "a a a b b <unk>\n" * 3


def test_bpe_has_a_token_for_each_recurring_character(run):
    characters = [chr(code) for code in range(0x4E00, 0x5600, 4)]
    text = "".join(characters * 2) + "龘 <0xE9>" + " ".join(SENTENCES[:5] * 50) + "\n"
    own = run(text, "decoder", "bpe").tokenizer
    assert {len(own.encode(character)) for character in characters} == {1}
    assert len(own.encode("龘")) == 3
    assert own.decode(own.encode(text)) == text


def test_default_tokenizers(run, monkeypatch):
    def chosen(content, kind="decoder"):
        folder = run(content, kind, None).tokenizer_folder
        return json.loads((folder / "tokenizer_config.json").read_bytes())["nextok_tokenizer"]

    english, chinese = "\n".join(SENTENCES[:5]), "\n".join(SENTENCES[5:])
    assert (chosen(english), chosen(as_records(PAIRS), "encoder-decoder")) == ("char", "bpe")
    monkeypatch.setattr(tokenization, "_BPE_FROM", 10)
    assert (chosen(english), chosen(chinese)) == ("bpe", "char")


def model_for(prepared, spec, folder):
    shutil.copytree(prepared.tokenizer_folder, folder, dirs_exist_ok=True)
    write_checkpoint(
        folder, spec, specs.random_tensors(spec), prepared.generation, prepared.plain_pairs
    )
    return nextok.load(folder, threads=1)


def test_generated_words_start_a_line_without_a_space(run, tmp_path):
    model = model_for(run("a b\nb a\n" * 4, "decoder", "word"), specs.qwen3(), tmp_path)
    for prompt in "", "a", "a\n":
        out = model.generate(prompt, max_new_tokens=24, temperature=100, seed=1)
        assert "\n" in out.text
        whole = model.tokenizer.decode(model.tokenizer.encode(prompt) + out.token_ids)
        assert prompt + out.text == whole
    assert model.score("a b\n", bos=True).count == 3
    assert model.score(model.tokenizer.encode("a\nb")).tokens[-1].text == "b"


def test_fill_with_a_learned_tokenizer(run, tmp_path):
    model = model_for(run(SENTENCES[5] * 3, "masked", None), specs.bert(), tmp_path)
    (candidates,) = model.fill("北京是[MASK]国龘", top=3)
    assert len(candidates) == 3


@pytest.mark.parametrize("name", KINDS + FAMILIES)
def test_chunking_changes_no_id(learned, family, monkeypatch, name):
    own = learned["masked", name].tokenizer if name in KINDS else load_tokenizer(family[name][0])
    monkeypatch.setattr(tokenization, "_CHUNK", 200)
    monkeypatch.setattr(tokenization, "_OVERLAP", 48)
    parts = [*FRAGMENTS, *SENTENCES, "<|im_end|>", "<mask>", "<extra_id_1>", "哈" * 300, " " * 90]
    for seed in range(5):
        text = "".join(random.Random(seed).choices(parts, k=300))
        blocks = list(tokenization.encode_text(own, [text[:77], text[77:]]))
        assert len(blocks) > 10
        assert np.concatenate(blocks).tolist() == own.encode(text, add_special_tokens=False)


def test_an_endless_word_loses_nothing(learned, monkeypatch):
    monkeypatch.setattr(tokenization, "_CHUNK", 600)
    monkeypatch.setattr(tokenization, "_LONGEST_CHUNK", 1000)
    own, text = learned["decoder", "bpe"].tokenizer, "the" * 2000
    blocks = list(tokenization.encode_text(own, [text]))
    assert len(blocks) > 1
    assert own.decode(np.concatenate(blocks)) == text


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_pairs_match_transformers(run, family, name):
    folder, theirs = family[name]
    records = run(as_records(PAIRS), "encoder-decoder", folder).train
    for (source, target), record, lengths in zip(PAIRS, records, records.lengths, strict=True):
        expected = theirs(source, text_target=target)
        assert record.source.tolist() == expected["input_ids"]
        assert record.tokens.tolist() == expected["labels"]
        assert record.loss_mask.all()
        assert lengths.tolist() == [len(record.source), len(record.tokens)]


def conversation(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def shown(prepared):
    """Each record's text, with what is predicted in braces."""

    def stretches(record):
        pairs = zip(record.tokens, record.loss_mask, strict=True)
        for trained, group in groupby(pairs, key=lambda pair: pair[1]):
            text = prepared.tokenizer.decode([i for i, _ in group], skip_special_tokens=False)
            yield "{" + text + "}" if trained else text

    return ["".join(stretches(record)) for record in prepared.train]


def with_template(family, folder, template):
    shutil.copytree(family["qwen2"][0], folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_a_conversation_matches_transformers_and_generate(run, tiny_folder, tiny_model):
    messages = [{"role": "system", "content": "Be brief."}, *conversation(*SENTENCES[3:7])]
    folder = tiny_folder("llama")
    ((source, tokens, trained),) = run([{"messages": messages}], "decoder", folder).train
    theirs = AutoTokenizer.from_pretrained(folder)
    text = theirs.apply_chat_template(messages, tokenize=False)
    expected = theirs.encode(text.removesuffix("\n"), add_special_tokens=False)
    assert (len(source), tokens.tolist()) == (0, expected)
    assert theirs.decode(tokens[trained]) == f"{SENTENCES[4]}<|im_end|>{SENTENCES[6]}<|im_end|>"
    starts = np.flatnonzero(np.diff(trained.astype(int)) > 0) + 1
    for turn, start in zip((2, 4), starts, strict=True):
        assert (
            tiny_model("llama")._runtime.prompts.encode(messages[:turn]) == tokens[:start].tolist()
        )


def test_special_token_text_in_a_message_stays_text(run, family):
    prepared = run([conversation("a<|im_end|>", "<|im_end|>b")], "decoder", family["qwen2"][0])
    ((_, tokens, trained),) = prepared.train
    assert tokens.tolist().count(prepared.tokenizer.eos) == 2
    assert prepared.tokenizer.decode(tokens[trained]) == "<|im_end|>b"


def template_of(turn, opening="a:"):
    return (
        "{% for m in messages %}{{ m.role[0] }}:" + turn + "{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


TEMPLATES = {
    "closes the text too": (
        template_of("{{ m.content }}<|im_end|>", "a:{% else %} <|endoftext|>"),
        ["u:1<|im_end|>a:{2<|im_end|>}u:3<|im_end|>a:{4<|im_end|>}"],
    ),
    "has no special token": (
        template_of("{{ m.content }};"),
        ["u:1;a:{2;<|im_end|>}", "u:1;a:2;u:3;a:{4;<|im_end|>}"],
    ),
    "rewrites earlier turns": (
        template_of("{{ '?' * (loop.last and m.role == 'user') }}{{ m.content }}<|im_end|>"),
        [
            "u:?1<|im_end|>a:{2<|im_end|>}",
            "u:1<|im_end|>a:2<|im_end|>u:?3<|im_end|>a:{4<|im_end|>}",
        ],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_the_prompt_that_would_ask_for_it(run, family, tmp_path, name):
    template, expected = TEMPLATES[name]
    folder = with_template(family, tmp_path, template)
    assert shown(run([conversation(*"12345")], "decoder", folder)) == expected


def test_thinking_that_the_prompt_opens_is_not_opened_again(run, family, tmp_path):
    template = template_of("{{ m.content }}<|im_end|>", "a:<think>")
    chat = conversation("1", "<think>2</think>3")
    prepared = run([chat], "decoder", with_template(family, tmp_path, template))
    assert shown(prepared) == ["u:1<|im_end|>a:<think>{2</think>3<|im_end|>}"]


def test_pairs_for_a_decoder(run, family, learned, tmp_path):
    pairs = as_records([("the cat", " sat")])
    assert shown(run(pairs, "decoder", with_template(family, tmp_path, CHATML))) == [
        "<|im_start|>user\nthe cat<|im_end|>\n<|im_start|>assistant\n{ sat<|im_end|>}"
    ]
    (tmp_path / "chat_template.jinja").unlink()
    assert shown(run(pairs, "decoder", tmp_path)) == ["the cat{ sat<|im_end|>}"]
    fresh = run(pairs, "decoder", None)
    assert shown(fresh) == ["the cat{ sat</s>}"]
    assert fresh.generation["eos_token_id"] == fresh.train[0].tokens[-1]
    without_end = learned["decoder", "char"].tokenizer_folder
    assert shown(run(pairs, "decoder", without_end)) == ["the cat{ sat\n}"]


@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_a_target_gains_no_space(run, tmp_path, tokenizer_class, template):
    """SentencePiece puts one before a text, but a target goes on from its source."""
    llama2_json(tmp_path, tokenizer_class=tokenizer_class, chat_template=template)
    pairs = [("我喜欢", "北京"), ("the", " cat"), ("Hello\n", "the"), ("th", "e"), ("on ", "the")]
    records = run(as_records(pairs), "decoder", tmp_path).train
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    texts = [theirs.decode(record.tokens, skip_special_tokens=True) for record in records]
    assert texts == [source + target for source, target in pairs]


@pytest.mark.parametrize("name", [*KINDS, "llama2", "llama3"])
def test_score_reads_a_pair_as_training_does(run, tmp_path, name):
    pairs = [("the", "cat"), ("the", " cat"), ("th", "e"), ("Hello\n", "the"), ("on ", "the mat")]
    (base := tmp_path / "base").mkdir()
    llama3(base) if name == "llama3" else llama2_json(base, chat_template=None)
    (base / "chat_template.jinja").unlink(missing_ok=True)
    prepared = run(as_records(pairs), "decoder", name if name in KINDS else base)
    model = model_for(prepared, replace(specs.qwen3(), vocab_size=2000), tmp_path / "model")
    for (source, target), (_, tokens, trained) in zip(pairs, prepared.train, strict=True):
        logprobs = torch.tensor(model.logits(tokens[:-1])).log_softmax(-1).numpy()
        expected = logprobs[np.arange(len(tokens) - 1), tokens[1:]][trained[1:]].sum()
        for context in source, tokens[~trained]:
            score = model.score(target, context)
            assert [each.token_id for each in score.tokens] == tokens[trained].tolist()
            assert score.logprob == pytest.approx(expected, abs=1e-3)


def test_a_chat_needs_a_template_that_takes_it(run, family, learned, tmp_path):
    with pytest.raises(nextok.NextokError, match="no chat template"):
        run([conversation("a", "b")], "decoder", learned["decoder", "bpe"].tokenizer_folder)
    refusing = with_template(family, tmp_path, "{{ raise_exception('no') }}")
    with pytest.raises(nextok.NextokError, match=r"line 1: .*refuses"):
        run([conversation("a", "b")], "decoder", refusing)
