import csv
import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from nextok.cli.batch import Batch
from nextok.files.records import Source

PROMPTS = ["the cat", "", "北京 is", 'a, "b"', "the cat"]
SAMPLED = ("--max-new-tokens", 6, "--temperature", 1.5, "--seed", 7)
TOO_LONG = "龘" * 400


def write(name, lines):
    Path(name).write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return name


def read_table(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def sampled(model, prompt, index=0, **options):
    return model.generate(prompt, max_new_tokens=6, temperature=1.5, seed=7 + index, **options)


def test_greedy_tokens_are_those_of_transformers(cli, oracle, tiny_model):
    ids = tiny_model("llama").tokenizer.encode("the cat")
    expected = oracle("llama").generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)
    (result,) = cli("generate", "the cat", "--max-new-tokens", 8, "--json").objects
    assert result["token_ids"] == expected[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_prompt_gives_what_the_library_does(cli, tiny_model, name):
    expected = sampled(tiny_model(name), "say: the cat")
    words = "generate", "the cat", "--prefix", "say: ", *SAMPLED
    run = cli(*words, model=name)
    assert run.out == expected.text + "\n"
    assert "tokens/s" in run.err
    assert ("ended by length" in run.err) == (expected.finish_reason == "length")
    assert cli(*words, "--json", model=name).objects == [asdict(expected)]
    assert cli(*words, "--output", "out.csv", model=name).out == ""
    assert [row["text"] for row in read_table("out.csv")] == [expected.text]


@pytest.mark.parametrize("dash", [["-"], []])
def test_standard_input_is_one_prompt(cli, tiny_model, dash):
    run = cli("generate", *dash, *SAMPLED, stdin="the\r\ncat\n")
    assert run.out == sampled(tiny_model("llama"), "the\ncat").text + "\n"


def test_the_reported_seed_repeats_a_sample(cli):
    words = "generate", "a", "--do-sample", "--max-new-tokens", 20
    first = cli(*words)
    assert cli(*words, "--seed", re.search(r"--seed (\d+)", first.err)[1]).out == first.out


def test_truncating_says_what_was_cut_and_of_which_record(cli):
    words = "generate", "--truncate", *SAMPLED
    assert "nextok: Truncated the prompt from 1,201 tokens to 314" in cli(*words, TOO_LONG).err
    assert "nextok: Record 2: Truncated" in cli(*words, "-i", write("a.txt", ["a", TOO_LONG])).err


@pytest.mark.parametrize(
    ("name", "prompt", "option"),
    [("gpt2", "the cat ", "token_healing"), ("marian", "The cat sat. I am.", "split_sentences")],
)
def test_a_default_for_prompts_can_be_switched_off(cli, tiny_model, name, prompt, option):
    default, plain = (sampled(tiny_model(name), prompt, **{option: on}) for on in (True, False))
    assert default.token_ids != plain.token_ids
    words, off = ("generate", prompt, *SAMPLED), "--no-" + option.replace("_", "-")
    assert cli(*words, model=name).out == default.text + "\n"
    assert cli(*words, off, "--json", model=name).objects == [asdict(plain)]


def test_a_mostly_unknown_prompt_is_refused_or_skipped(cli):
    assert "mostly unknown" in cli("generate", "Привет", model="t5").refusal
    words = "-i", write("a.txt", ["Привет", "the cat Ж"]), "--on-error", "skip", "--json"
    run = cli("generate", *words, *SAMPLED, model="t5")
    assert [result["text"] is None for result in run.objects] == [True, False]
    assert re.search(r"line 1: .*mostly unknown", run.err)
    assert re.search(r"Record 2: .*'Ж'", run.err)


def test_a_full_context_is_named_as_the_cause(cli):
    run = cli("generate", "a", "--min-new-tokens", 400)
    assert "context is full" in run.err


def test_the_checkpoint_defaults_apply_until_overridden(cli, altered):
    words = "generate", "a", "--json", "-m", altered("llama", max_new_tokens=3, do_sample=True)
    (own,) = cli(*words, "--min-new-tokens", 3, model=None).objects
    (greedy,) = cli(*words, "--no-do-sample", model=None).objects
    assert len(own["token_ids"]) == 3
    assert own["seed"] is not None
    assert greedy["seed"] is None


def test_several_sequences_are_all_written(cli, tiny_model):
    texts = [h.text for h in sampled(tiny_model("llama"), "a", num_return_sequences=3).hypotheses]
    words = *SAMPLED, "--num-return-sequences", 3
    assert re.split(r"--- \d .* ---\n", cli("generate", "a", *words).out)[1:] == [
        text + "\n" for text in texts
    ]
    cli("generate", "--input", write("in.txt", ["a"]), "--output", "out.csv", *words)
    (row,) = read_table("out.csv")
    assert [row["text"], row["text_2"], row["text_3"]] == texts


def test_each_record_has_its_own_seed_and_an_empty_one_stays_empty(cli, tiny_model):
    model = tiny_model("llama")
    expected = [sampled(model, "so " + p, i).text if p else "" for i, p in enumerate(PROMPTS)]
    words = "generate", "--input", write("in.txt", PROMPTS), "--prefix", "so ", *SAMPLED
    results = cli(*words, "--json").objects
    assert [result["text"] for result in results] == expected
    assert [result["input"] for result in results] == PROMPTS
    assert [bool(line) for line in cli(*words).lines] == [bool(text) for text in expected]


def test_json_lines_may_hold_messages_and_ids(cli, tiny_model):
    prompts = [[{"role": "user", "content": "hi"}], [5, 6]]
    write("in.jsonl", [json.dumps({"id": 9, "prompt": prompt}) for prompt in prompts])
    results = cli("generate", "--input", "in.jsonl", *SAMPLED).objects
    expected = [sampled(tiny_model("llama"), prompt, i) for i, prompt in enumerate(prompts)]
    assert [(r["id"], r["token_ids"]) for r in results] == [(9, e.token_ids) for e in expected]
    assert "line 1: --prefix" in cli("generate", "--input", "in.jsonl", "--prefix", "a").refusal


def test_a_bad_record_stops_the_run_or_is_skipped(cli):
    write("in.jsonl", ['"a"', json.dumps(TOO_LONG), "{oops", '"b"'])
    words = "generate", "--input", "in.jsonl", *SAMPLED
    stopped, skipped = cli(*words), cli(*words, "--on-error", "skip")
    assert (stopped.status, stopped.out) == (2, skipped.lines[0] + "\n")
    assert "in.jsonl, line 2: The prompt has" in stopped.err
    assert [result["text"] is None for result in skipped.objects] == [False, True, True, False]
    assert re.findall(r"line (\d)", skipped.err) == ["2", "3"]
    assert "4 records (2 skipped)" in skipped.err


@pytest.mark.parametrize("output", ["out.txt", "out.jsonl", "out.csv"])
def test_a_repaired_input_resumes_to_the_same_bytes(cli, output):
    words = "generate", "-i", "in.txt", *SAMPLED, "-o"
    write("in.txt", ["=2*A1", *PROMPTS, TOO_LONG, "end"])
    assert cli(*words, output).status == 2
    write("in.txt", ["=2*A1", *PROMPTS, "repaired", "end"])
    assert "Resuming after 6 records" in cli(*words, output, "--resume").err
    cli(*words, f"whole-{output}")
    assert cli(*words, output, "--resume").status == 0
    assert Path(output).read_bytes() == Path(f"whole-{output}").read_bytes()
    assert len(list(Path().iterdir())) == 3


def test_resume_mixes_no_models_or_options(cli, tiny_folder):
    shutil.copytree(tiny_folder("llama"), "model")
    words = "generate", "-i", write("in.txt", ["a", TOO_LONG]), "-o", "out.txt", *SAMPLED
    cli(*words, "-m", "model", model=None)
    before, words = Path("out.txt").read_bytes(), (*words, "--resume", "--on-error", "skip")
    assert "another --top-k" in cli(*words, "--top-k", 3).refusal
    assert "another --prefix" in cli(*words, "--prefix", "x").refusal
    with Path("model/model.safetensors").open("r+b") as weights:  # retrained under the same name
        weights.seek(-4, 2)
        weights.write(b"\0\0\0\x3f")
    assert "another model" in cli(*words, "-m", "model", model=None).refusal
    assert Path("out.txt").read_bytes() == before
    assert "Resuming after 1 record" in cli(*words).err  # the same model, in another folder


@pytest.mark.parametrize(
    "words", ["generate a -o", "generate -i in.txt -o", "score a -o", "explain a --html"]
)
def test_the_model_is_never_overwritten(cli, tiny_folder, words):
    folder = shutil.copytree(tiny_folder("llama"), Path("model"))
    write("in.txt", ["a"])
    Path("link").symlink_to("model/model.safetensors")
    for name in "model/config.json", "model/tokenizer.json", "link":
        before = Path(name).read_bytes()
        assert "a file of the model" in cli(*words.split(), name, "-m", folder, model=None).refusal
        assert Path(name).read_bytes() == before


@pytest.mark.parametrize(
    "words",
    [
        *(f"{command} mine -o" for command in ("generate", "chat", "score", "embed")),
        "explain mine --html",
        "generate a --json-schema mine -o",
        "generate -i in.txt --json-schema=mine -o",
    ],
)
def test_no_file_that_a_command_names_is_overwritten(cli, words):
    write("in.txt", ["a"]), write("mine", ['{"const": 1}'])
    assert "also given as an input" in cli(*words.split(), "./mine").refusal
    assert Path("mine").read_text() == '{"const": 1}\n'


@pytest.mark.parametrize("command", ["generate", "chat", "score", "embed"])
def test_a_text_that_names_a_file_gets_a_notice(cli, command):
    assert "--input reads the file" not in cli(command, "in.txt").err
    assert "--input reads the file" in cli(command, write("in.txt", ["a"])).err


@pytest.mark.parametrize(
    "words",
    [
        *("generate -i - -o a.csv", "chat -o a", "chat -o a.json", "embed -o a.npy"),
        *("score --lines -o a.json", "score --tokens -o a.csv", "score -m {} -o a.jsonl"),
    ],
)
def test_an_empty_input_does_not_wipe_earlier_results(cli, tiny_folder, words):
    words = words.format(tiny_folder("gpt2"))
    output = Path(write(words.split()[-1], ["precious"]))
    assert "input empty" in cli(*words.split()).refusal
    assert output.read_text() == "precious\n"
    output.unlink()
    assert cli(*words.split()).status == 0


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("generate a --max-new-tokens 2", None),
        ("score a --tokens", None),
        ("generate -i a.txt --max-new-tokens 2", 1),
        ("chat --max-new-tokens 2", 2),
        ("score -i a.txt -i b.txt --tokens", 2),
        ("embed -i a.txt -i b.txt", 2),
    ],
)
def test_an_output_named_json_is_one_json_value(cli, words, count):
    write("a.txt", ["the cat"]), write("b.txt", ["北京"])
    printed = cli(*words.split(), "--json", stdin="a\nb\n").objects
    assert cli(*words.split(), "-o", "out.json", stdin="a\nb\n").status == 0
    assert len(printed) == (count or 1)
    assert json.loads(Path("out.json").read_bytes()) == (printed if count else printed[0])


def test_several_inputs_are_read_in_turn(cli):
    both = cli("generate", "-i", write("in.txt", PROMPTS), *SAMPLED).out
    first, second = write("a.txt", PROMPTS[:2]), write("b.txt", PROMPTS[2:])
    assert cli("generate", "-i", first, "-i", second, *SAMPLED).out == both
    assert "is the input" in cli("generate", "-i", first, "-i", second, "-o", second).refusal


def test_records_that_have_all_arrived_run_together():
    groups = []

    def work(first, records):
        groups.append([record.texts[0] for record in records])
        yield from groups[-1]

    with Source(write("in.txt", PROMPTS)) as source:
        assert [text for _, text in Batch(source, work, None).results(False)] == PROMPTS
    assert groups == [PROMPTS]
