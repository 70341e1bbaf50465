"""`source_lang` and `target_lang`, against transformers' tokenizers and its search."""

import json
import shutil

import pytest
import tiny
import torch
from checkpoints.tiny_tokenizers import _sentencepiece
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import nextok
from nextok import NextokError
from nextok.cli.main import main

CODES = {
    "nllb": ("zho_Hans", "deu_Latn"),
    "nllb-legacy": ("zho_Hans", "deu_Latn"),
    "mbart": ("zh_CN", "de_DE"),
    "mbart-25": ("zh_CN", "de_DE"),
    "m2m_100": ("zh", "de"),
}
SOURCE, TARGET = "北京是中国的首都", "the cat sat on the mat"


def languages(name):
    return dict(zip(("source_lang", "target_lang"), CODES[name], strict=True))


def encoded(folder, name):
    tokenizer = AutoTokenizer.from_pretrained(
        folder, src_lang=CODES[name][0], tgt_lang=CODES[name][1]
    )
    batch = tokenizer(SOURCE, text_target=TARGET, return_tensors="pt")
    target = batch["labels"][0, -1 if name in ("mbart-25", "nllb-legacy") else 0].item()
    return batch["input_ids"], batch["labels"], target


@pytest.mark.parametrize("name", CODES)
def test_each_call_puts_the_languages_where_transformers_does(
    name, tiny_folder, tiny_model, oracle
):
    model, given = tiny_model(name), languages(name)
    source, labels, target = encoded(tiny_folder(name), name)
    assert model._runtime.request(SOURCE, given).source == source[0].tolist()

    start = [target] if name == "mbart-25" else [2, target]
    words = [token for token in labels[0].tolist() if token != target]
    inputs = torch.tensor([start + words[:-1]])
    logprobs = oracle(name)(source, decoder_input_ids=inputs).logits[0].log_softmax(-1)
    expected = logprobs[range(len(logprobs)), start[1:] + words].sum().item()
    assert model.score(TARGET, context=SOURCE, **given).logprob == pytest.approx(expected, abs=2e-3)
    best = model.predict(SOURCE, **given)[0]
    assert best.probability == pytest.approx(
        logprobs[len(start) - 1, best.token_id].exp().item(), abs=1e-4
    )

    # transformers gives padding no position, and nextok never writes an unknown or absent token.
    banned = [1, 3, *model._runtime.token_config.missing]
    setting = "decoder_start_token_id" if name == "mbart-25" else "forced_bos_token_id"
    search = {"num_beams": 3, "max_new_tokens": 8}
    theirs = oracle(name).generate(source, suppress_tokens=banned, **search, **{setting: target})
    ours = model.generate(SOURCE, logit_bias={1: -torch.inf}, **search, **given)
    assert ours.token_ids == theirs[0, 1:].tolist()
    assert CODES[name][1] not in ours.text.split()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "target_lang is missing; give one of its 202 codes, such as .*eng_Latn"),
        ({"target_lang": "deu_Latn"}, "source_lang is missing"),
        ({"target_lang": "zh"}, "target_lang is 'zh', which .* such as zho_Hans, zho_Hant"),
        (
            {"target_lang": "deu_Latn", "source_lang": "English"},
            "source_lang is 'English'.*eng_Latn",
        ),
    ],
)
def test_a_missing_or_unknown_language_suggests_codes(given, message, tiny_model):
    with pytest.raises(NextokError, match=message):
        tiny_model("nllb").generate(SOURCE, **given)
    with pytest.raises(NextokError, match=message):
        tiny_model("nllb").score(TARGET, context=SOURCE, **given)


def test_another_model_takes_no_language(tiny_model):
    with pytest.raises(NextokError, match="no language tokens; leave target_lang out"):
        tiny_model("marian").generate(SOURCE, target_lang="de")


def test_the_commands_take_them(tiny_folder, tiny_model, capsys):
    flags = [
        "-m",
        str(tiny_folder("m2m_100")),
        "--source-lang",
        "zh",
        "--target-lang",
        "de",
        "--json",
    ]
    for command in (
        ["generate", SOURCE],
        ["predict", SOURCE],
        ["score", TARGET, "--context", SOURCE],
    ):
        assert main([*command, *flags]) == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert first["text"] == tiny_model("m2m_100").generate(SOURCE, **languages("m2m_100")).text
    assert main(["info", *flags[:2], "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["languages"]) == 100


def test_a_bare_sentencepiece_model_has_fairseqs_ids(tiny_folder, tiny_model, tmp_path):
    for name, ids in ("mbart", ["zh_CN"]), ("xlm-roberta", []):
        folder = shutil.copytree(tiny_folder(name), tmp_path / name)
        (folder / "tokenizer.json").unlink()
        (folder / "sentencepiece.bpe.model").write_bytes(_sentencepiece(120))
        bare, whole = nextok.load(folder).tokenizer, tiny_model(name).tokenizer
        text = f"{TARGET}<mask>"
        assert (bare.encode(text), bare.size) == (whole.encode(text), whole.size)
        assert [bare.languages.ids[code] for code in ids] == [whole.languages.ids[c] for c in ids]


@pytest.mark.parametrize("name", ["nllb", "mbart-25"])
def test_fine_tuning_learns_one_direction_and_keeps_it(name, tiny_folder, tmp_path):
    (pairs := tmp_path / "pairs.tsv").write_text(f"{SOURCE}\t{TARGET}\n" * 8, "utf-8")
    run = {"out": tmp_path / "tuned", "from_model": tiny_folder(name), "valid": pairs}
    run |= {"steps": 40, "learning_rate": 0.01, "threads": 1}
    with pytest.raises(NextokError, match="source_lang is missing"):
        nextok.train(pairs, **run)
    assert nextok.train(pairs, **run, **languages(name)).generate(SOURCE).text == TARGET
    source, labels, _ = encoded(tiny_folder(name), name)
    theirs = AutoModelForSeq2SeqLM.from_pretrained(run["out"]).generate(
        source, max_length=tiny.CONTEXT
    )
    assert theirs[0, 1:].tolist() == labels[0, : -1 if name == "mbart-25" else None].tolist()
