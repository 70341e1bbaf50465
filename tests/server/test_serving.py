"""What the API answers, against the library and transformers, through the official client."""

import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch
from server.harness import HELLO, NAME
from toy import END, ordinary_ids, scripted, toy

import nextok
from nextok.runtime import Runtime
from nextok.server.serving import ApiError, check_model

KINDS = ["gpt2", "llama", "t5", "ngram", "lstm"]
SEARCHES = [
    {"temperature": 0},
    {"temperature": 1.3, "seed": 5, "top_p": 0.9},
    {"num_beams": 3},
    {"num_beams": 3, "temperature": 1.3, "seed": 5},
]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_a_completion_is_the_librarys(name, search, served, library):
    expected = library(name).generate("the fox", max_new_tokens=12, **search)
    answer = served(name).complete("the fox", search, max_tokens=12, logprobs=0)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert choice.logprobs.token_logprobs == expected.logprobs
    assert answer.usage.prompt_tokens == len(library(name)._runtime.prompts.encode("the fox"))
    assert answer.usage.completion_tokens == len(expected.token_ids)
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + len(expected.token_ids)
    assert answer.model == NAME


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize("n", [1, 3])
def test_a_joined_stream_is_the_whole_answer(name, search, n, served):
    fields = {"prompt": ["the fox", "a"], "n": n, "logprobs": 2, "echo": name != "t5", **search}
    whole = served(name).post(**fields).json()
    *chunks, last = served(name).chunks(stream_options={"include_usage": True}, **fields)
    parts = defaultdict(list)
    for chunk in chunks:
        assert chunk["usage"] is None and chunk["id"] == last["id"]
        parts[chunk["choices"][0]["index"]] += chunk["choices"]
    assert [choice["index"] for choice in whole["choices"]] == sorted(parts) == [*range(2 * n)]
    for choice in whole["choices"]:
        own = parts[choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert [part["finish_reason"] for part in own if part["finish_reason"]] == [
            own[-1]["finish_reason"]
        ]
        assert own[-1]["finish_reason"] == choice["finish_reason"]
        for key, values in choice["logprobs"].items():
            assert [value for part in own for value in part["logprobs"][key]] == values
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_the_defaults_are_openais(serve, altered, library):
    settings = {"temperature": 0.1, "top_p": 0.2, "max_new_tokens": 3, "repetition_penalty": 1.5}
    server = serve(nextok.load(altered("gpt2", **settings)))
    (choice,) = server.complete("a").choices
    options = {"temperature": 1, "repetition_penalty": 1.5, "seed": choice.seed}
    assert choice.text == library("gpt2").generate("a", max_new_tokens=16, **options).text
    assert len({server.complete("a").choices[0].text for _ in range(5)}) > 1
    endless = {str(token): -100 for token in server.runtime.token_config.eos}
    assert (
        server.chat(logit_bias=endless).usage.total_tokens == server.runtime.engine.context_length
    )


def test_the_default_temperature_leaves_a_checkpoints_beam_search_alone(serve, altered, library):
    server = serve(nextok.load(altered("t5", num_beams=3)))
    expected = library("t5").generate("a fox", num_beams=3, max_new_tokens=16)
    assert server.complete("a fox").choices[0].text == expected.text


def test_every_option_is_a_field(served, library):
    options = {
        "max_new_tokens": 30,
        "min_new_tokens": 20,
        "truncate": True,
        "bos": False,
        "token_healing": True,
        "split_sentences": False,
        "continue_final_message": False,
        "chat_template_kwargs": {"enable_thinking": False},
        "ignore_settings": ["max_time"],
        "do_sample": True,
        "temperature": 0.7,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.001,
        "temperature_last": True,
        "seed": 3,
        "num_return_sequences": 2,
        "num_beams": 2,
        "length_penalty": 0.5,
        "early_stopping": "never",
        "repetition_penalty": 1.3,
        "repetition_window": 9,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.1,
        "no_repeat_ngram_size": 2,
        "bad_words": ["fox"],
        "logit_bias": {"9": 4},
        "stop": ["zzz"],
        "speculate": False,
    }
    options |= {
        "regex": "[a-z ]+",
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "tools": [],
    }
    others = "json_schema", "choices", "grammar", "source_lang", "target_lang", "logits_processor"
    assert {*options, *others} == set(nextok.decoding.params.DECLARATIONS)
    expected = library("llama").generate(ordinary_ids(400), **options).hypotheses
    choices = served("llama").complete(ordinary_ids(400), options).choices
    assert [choice.text for choice in choices] == [each.text for each in expected]


def test_prompts_of_every_form(served, library):
    server, model = served("gpt2"), library("gpt2")

    def texts(prompt):
        return [choice.text for choice in server.complete(prompt, seed=7).choices]

    prompts = ["the fox", "北京", ""]
    expected = [each.text for each in model.generate(prompts, seed=7, top_k=999, max_new_tokens=16)]
    assert texts(prompts) == expected
    assert texts([model.tokenizer.encode(prompt) for prompt in prompts[:2]]) == expected[:2]
    assert texts(model.tokenizer.encode(prompts[0])) == texts(prompts[0]) == expected[:1]
    assert texts(None) == texts("")


def test_n_and_best_of(served, library):
    server = served("gpt2")
    options = {"temperature": 1.5, "seed": 2}
    ranked = library("gpt2").generate("a", num_return_sequences=4, max_new_tokens=16, **options)
    texts = [each.text for each in ranked.hypotheses]
    samples = [choice.text for choice in server.complete("a", n=4, **options).choices]
    assert sorted(samples) == sorted(texts)
    assert samples[0] == server.complete("a", **options).choices[0].text
    best = server.complete("a", n=2, best_of=4, **options)
    assert [choice.text for choice in best.choices] == texts[:2]
    assert best.usage.completion_tokens == sum(len(each.token_ids) for each in ranked.hypotheses)
    first, second = server.complete("a", n=2, temperature=0).choices
    assert first.text == second.text == library("gpt2").generate("a", max_new_tokens=16).text


def test_a_negative_seed_is_reported_as_one_that_replays(served):
    choices = served("gpt2").complete(["a", "a"], seed=-1).choices
    assert [choice.seed for choice in choices] == [2**64 - 1, 0]
    for choice in choices:
        assert served("gpt2").complete("a", seed=choice.seed).choices[0].text == choice.text


@pytest.mark.parametrize("search", [{"temperature": 1.5, "seed": 1}, {"num_beams": 3}], ids=str)
def test_logprobs_are_those_of_transformers(search, served, oracle, library):
    prompt, label = ordinary_ids(290), library("gpt2").tokenizer.label  # read in two chunks
    options = {"repetition_penalty": 1.4, "min_new_tokens": 8, **search}
    ids = prompt + library("gpt2").generate(prompt, max_new_tokens=8, **options).token_ids
    rows = oracle("gpt2")(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    served("gpt2").complete(prompt)  # a cached prefix must not hide the prompt's logits
    (choice,) = served("gpt2").choices(
        prompt=prompt, echo=True, logprobs=3, max_tokens=8, **options
    )
    logprobs = choice["logprobs"]
    assert logprobs["tokens"] == [label(token) for token in ids]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    expected = rows[range(len(rows)), ids[1:]]
    np.testing.assert_allclose(logprobs["token_logprobs"][1:], expected, atol=2e-4)
    for top, row, token in zip(logprobs["top_logprobs"][1:], rows, ids[1:], strict=True):
        listed = [*row.topk(3).indices.tolist(), token]
        assert top == pytest.approx({label(each): row[each].item() for each in listed}, abs=2e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama", "ngram", "lstm"])
@pytest.mark.parametrize("bos", [None, True])
def test_echo_scores_a_prompt(name, bos, served, library):
    text = "the fox sleeps " * 30 + "ok" if name in ("ngram", "lstm") else "他说 龘𠮷😀 ok"
    answer = served(name).post(prompt=text, echo=True, logprobs=0, max_tokens=0, bos=bos).json()
    # Unlike `score`, echo adds a start token only if the tokenizer does, as lm-eval expects.
    score = library(name).score(text, eos=False, bos=bos or name in ("llama", "ngram"))
    (choice,), tokens = answer["choices"], score.tokens
    assert (choice["text"], choice["finish_reason"]) == (text, "length")
    assert choice["logprobs"]["text_offset"] == [token.start for token in tokens]
    expected = [token.logprob for token in tokens]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-5)
    assert answer["usage"]["completion_tokens"] == 0


def test_echo_scores_each_line_of_an_ngram_prompt(served, library):
    text = "the fox\r\nthe dog sleeps\n"
    (choice,) = served("ngram").choices(prompt=text, echo=True, logprobs=1, max_tokens=0)
    logprobs = choice["logprobs"]
    assert logprobs["text_offset"] == [0, 3, 7, 9, 9, 12, 16, 23, 24]
    total = sum(filter(None, logprobs["token_logprobs"]))
    assert total == pytest.approx(library("ngram").score(text).logprob, abs=1e-5)


def test_echo_of_a_truncated_prompt_leaves_out_the_added_start_token(served, library):
    prompt, model = ordinary_ids(400), library("gpt2")
    fields = {"echo": True, "logprobs": 0, "max_tokens": 0, "truncate": True, "bos": True}
    (choice,) = served("gpt2").choices(prompt=prompt, **fields)
    kept = prompt[1 - model._runtime.engine.context_length :]
    assert choice["logprobs"]["tokens"] == [model.tokenizer.label(token) for token in kept]
    assert None not in choice["logprobs"]["token_logprobs"]


def test_offsets_follow_the_text_where_a_new_line_drops_a_space(serve):
    model = scripted([" a", "\n", " b", " c"])
    model.tokenizer.line_feed = 2
    (choice,) = serve(model).choices(prompt=[2], temperature=0, logprobs=0, echo=True)
    assert choice["text"] == "\na\nb c"
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 3, 4, 6]


def test_echo_alone_and_no_new_tokens(served):
    server = served("t5")
    plain, echoed = (server.complete("a fox", temperature=0, echo=e) for e in (False, True))
    assert echoed.choices[0].text == "a fox" + plain.choices[0].text
    nothing = server.complete("a fox", max_tokens=0, n=2).choices
    assert [(each.text, each.finish_reason) for each in nothing] == [("", "length")] * 2


def test_text_streams_in_whole_characters_and_stops_short(serve):
    text = "他说\u2028龘𠮷😀 ok STOP more"
    data = text.encode()
    server = serve(scripted([data[start : start + 2] for start in range(0, len(data), 2)]))
    fields = {"temperature": 0, "max_tokens": 50, "logprobs": 0}
    chunks = [
        each.choices[0] for each in server.complete([END], stop="STOP", stream=True, **fields)
    ]
    assert "".join(chunk.text for chunk in chunks) == text.partition("STOP")[0]
    assert len(chunks) > 10 and chunks[-1].finish_reason == "stop"
    offsets = server.complete([END], **fields).choices[0].logprobs.text_offset
    starts = [*range(0, len(data), 2), len(data)]
    assert offsets == [len(data[:start].decode(errors="ignore")) for start in starts]
    assert "\u2028" not in server.post(prompt=[END], stream=True, **fields).text


def test_what_json_and_openai_have_no_word_for(serve):
    server = serve(toy(["a", "b"], lambda tokens: [-np.inf, 0, -np.inf]))
    (choice,) = server.choices(prompt=[1, 2], echo=True, logprobs=2, bad_words=["a"])
    assert choice["logprobs"]["token_logprobs"] == [None, -9999]
    assert choice["finish_reason"] == "content_filter"
    beams = server.complete([1], {"num_beams": 2}, n=2, max_tokens=2).choices
    assert [(each.text, each.finish_reason) for each in beams] == [
        ("aa", "length"),
        ("", "content_filter"),
    ]


def test_alternatives_leave_out_ids_that_the_tokenizer_lacks(serve):
    model = toy(["a", "b"], lambda tokens: [0, 1, 2, 9])
    engine = model._runtime.engine
    engine.vocab_size += 1
    model = nextok.Model(Runtime("toy", "decoder", engine, model.tokenizer, {"eos_token_id": []}))
    (choice,) = serve(model).choices(prompt=[1], logprobs=2, max_tokens=1, temperature=0)
    assert list(choice["logprobs"]["top_logprobs"][0]) == ["b", "a"]


def test_a_chat_is_the_librarys(served, library):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = library("llama").generate(messages, temperature=1, seed=4, max_new_tokens=20)
    parts = [{"type": "text", "text": text} for text in ("Hello", " 北京")]
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    fields = {"seed": 4, "max_completion_tokens": 20, "logprobs": True, "top_logprobs": 2}
    (choice,) = served("llama").chat(sent, **fields).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    tokens = choice.logprobs.content
    assert [token.logprob for token in tokens] == expected.logprobs
    data = b"".join(bytes(token.bytes or []) for token in tokens)
    assert data.decode(errors="replace") == expected.text
    likeliest = library("llama").predict(messages, top=2)
    assert [each.token for each in tokens[0].top_logprobs] == [each.text for each in likeliest]

    first, *middle, last = (c.choices[0] for c in served("llama").chat(sent, stream=True, **fields))
    assert (first.delta.role, last.finish_reason) == ("assistant", expected.finish_reason)
    assert "".join(each.delta.content for each in middle) == expected.text
    assert [token for each in middle for token in each.logprobs.content] == tokens


def test_a_messages_name_goes_to_the_template(serve, folder, tmp_path):
    copy = shutil.copytree(folder("gpt2"), tmp_path / "named")
    (copy / "chat_template.jinja").write_text("{{ messages[0].name }}: {{ messages[0].content }}")
    server = serve(nextok.load(copy, threads=1))
    chat = server.chat([{"role": "user", "name": "Ann", "content": "the fox"}], max_tokens=1)
    assert chat.usage.prompt_tokens == server.complete("Ann: the fox").usage.prompt_tokens
    assert chat.choices[0].logprobs is None


def test_the_clients_stream_helper_and_a_returned_message(served):
    server, fields = served("gpt2"), {"n": 2, "seed": 1, "max_tokens": 9}
    whole = server.chat(**fields)
    with server.client.chat.completions.stream(model=NAME, messages=HELLO, **fields) as stream:
        list(stream)
        joined = stream.current_completion_snapshot
    assert [c.message.content for c in joined.choices] == [c.message.content for c in whole.choices]
    again = server.chat([*HELLO, whole.choices[0].message.model_dump(), *HELLO], max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens == 13  # the first message, whole


@pytest.mark.parametrize("asked", ["runs/five", "runs/five/", "./runs/five", "five"])
def test_a_folder_is_the_same_model_however_a_shell_spells_it(asked):
    check_model(asked, "runs/five/")
    with pytest.raises(ApiError):
        check_model(asked, "runs/six/")


def test_models(served, folder):
    client = served("gpt2").client
    assert [model.id for model in client.models.list()] == [NAME]
    assert client.models.retrieve(NAME).id == client.models.retrieve("tiny").id == NAME
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError) as refusal:
        client.completions.create(model=str(folder("llama")), prompt="a")
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


def test_a_name_that_is_not_unicode_is_served_escaped(serve):
    server = serve(model_name="runs/\udcff")  # as Python reads a path that is not UTF-8
    (card,) = server.client.models.list()
    assert card.id == server.post(model=card.id).json()["model"] == "runs/\\udcff"


PARAGRAPH = "translate this to German: The cat sat. Is it Paris?\nThey went home!"


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_a_paragraph_is_answered_as_the_library_does(search, served, library):
    count = 1 if search == SEARCHES[0] else 2
    options = {"max_new_tokens": 5, "num_return_sequences": count, **search}
    expected = library("t5").generate(PARAGRAPH, **options).hypotheses
    fields = {"prompt": PARAGRAPH, "max_tokens": 5, "n": 2, "logprobs": 2, **search}
    whole, chunks = served("t5").post(**fields).json(), served("t5").chunks(**fields)
    for choice, hypothesis in zip(whole["choices"], expected * (2 // count), strict=True):
        listed = choice["logprobs"]
        assert (choice["text"], listed["token_logprobs"]) == (hypothesis.text, hypothesis.logprobs)
        own = [
            each
            for chunk in chunks
            for each in chunk["choices"]
            if each["index"] == choice["index"]
        ]
        assert "".join(each["text"] for each in own) == choice["text"]
        assert [each["finish_reason"] for each in own] == [None, None, hypothesis.finish_reason]
        for token, offset, others in zip(
            listed["tokens"], listed["text_offset"], listed["top_logprobs"], strict=True
        ):
            assert len(others) >= 2
            rest = (PARAGRAPH + choice["text"])[offset:]
            assert token.startswith("<") or rest.lstrip(" ").startswith(token.strip())
    tokens = sum(len(each["logprobs"]["tokens"]) for each in whole["choices"])
    assert whole["usage"]["completion_tokens"] == tokens
    assert whole["usage"]["prompt_tokens"] > len(library("t5").tokenizer.encode(PARAGRAPH))


def test_a_paragraphs_sentences_are_not_cut_at_openais_default(served, library):
    options = {"temperature": 0, "min_new_tokens": 15}
    expected = library("t5").generate(PARAGRAPH, **options)
    assert len(expected.token_ids) > 3 * 16
    assert served("t5").choices(prompt=PARAGRAPH, **options)[0]["text"] == expected.text
    many = [PARAGRAPH + " Go on." * 90, PARAGRAPH]
    texts = [each.text for each in library("t5").generate(many, max_new_tokens=1, stop="\n")]
    choices = served("t5").choices(prompt=many, max_tokens=1, temperature=0, stop="\n")
    assert [choice["text"] for choice in choices] == texts


def test_nor_is_a_translation_of_one_sentence(served, serve, library):
    server, asked = served("t5"), "translate this to German: The cat sat."
    endless = {"temperature": 0, "logit_bias": {"9": 100}}
    expected = library("t5").generate(asked, **endless).token_ids
    assert len(expected) > 16

    def lengths(server, prompt, **fields):
        choices = server.choices(prompt=prompt, logprobs=0, **endless, **fields)
        return [len(choice["logprobs"]["tokens"]) for choice in choices]

    assert lengths(server, [asked, "The cat sat."]) == [len(expected), 16]
    assert lengths(server, "The cat sat.", split_sentences=True) == [len(expected)]
    assert lengths(server, asked, max_tokens=3) == [3]
    assert lengths(served("gpt2"), asked) == [16]
    small = serve("t5", cache_bytes=150 * server.runtime.engine.cache_bytes_per_token)
    assert 16 < lengths(small, asked)[0] < 150  # the default gives way to the cache
    translator = serve("t5")
    translator.runtime.prompts = replace(translator.runtime.prompts, translates=True)
    assert lengths(translator, "The cat sat.") == lengths(translator, [7, 8]) == [len(expected)]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("prompt", ["the fox ", " "])
def test_a_healed_prompt_is_echoed_whole(name, prompt, served, library):
    options = {"temperature": 0, "logit_bias": {library(name).tokenizer.encode(" the")[-1]: 99}}
    expected = library(name).generate(prompt, max_new_tokens=2, **options)
    fields = {"prompt": prompt, "echo": True, "logprobs": 0, **options}
    (choice,) = served(name).choices(max_tokens=2, **fields)
    tokens = choice["logprobs"]["tokens"]
    assert choice["text"] == "".join(tokens) == prompt + expected.text == prompt + "the the"
    assert choice["logprobs"]["text_offset"] == [
        len("".join(tokens[:i])) for i in range(len(tokens))
    ]
    (scored,) = served(name).choices(max_tokens=0, **fields)
    assert "".join(scored["logprobs"]["tokens"]) == prompt


def test_a_begun_answer_goes_on(served, library):
    messages = [*HELLO, {"role": "assistant", "content": "It is ", "tool_calls": None}]
    for options in {}, {"continue_final_message": False}:
        expected = library("llama").generate(messages, max_new_tokens=5, **options)
        answer = served("llama").chat(messages, options, max_tokens=5, temperature=0)
        assert answer.choices[0].message.content == expected.text


def test_notices_go_to_the_client(served):
    server, fields = served("t5"), {"prompt": "Ж " + "the cat " * 400, "truncate": True}
    unknown, cut = server.post(**fields).json()["notices"]
    assert "'Ж'" in unknown and cut.startswith("Truncated")
    first, *others = server.chunks(**fields)
    assert first["notices"] == [unknown, cut] and not any("notices" in each for each in others)
    assert "notices" not in server.post(prompt="the cat").json()
    several = server.post(prompt=["the cat", fields["prompt"]], truncate=True).json()
    assert several["notices"] == [f"Prompt 1: {unknown}", f"Prompt 1: {cut}"]
    error = server.post(prompt="Привет").json()["error"]
    assert error["param"] == "prompt" and "mostly unknown" in error["message"]


def test_a_request_can_switch_off_a_lacking_setting(serve, altered):
    server = serve(nextok.load(altered("gpt2", guidance_scale=2.0)))
    tries = {}, {"guidance_scale": 3}, {"guidance_scale": 1}, {"ignore_settings": "guidance_scale"}
    assert [server.post(prompt="a", **each).status_code for each in tries] == [400, 400, 200, 200]
