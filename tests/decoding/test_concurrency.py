"""Real engines give the same bits in any batch, and among threads, forks and interruptions."""

import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from toy import ordinary_ids

import nextok
from nextok.engines.locks import Abandoned, abandoned

PROMPTS = [ordinary_ids(length, seed=length) for length in (1, 15, 16, 17, 290, 33, 5, 270)]
LONG = {"max_new_tokens": 20, "min_new_tokens": 20}


def cached_tokens(model):
    return model._runtime.engine.cache_bytes_in_use // model._runtime.engine.cache_bytes_per_token


@pytest.mark.parametrize("name", ["gpt2", "llama-bfloat16", "qwen3", "t5", "bart"])
@pytest.mark.parametrize("precision", ["full", "int8", "int4"])
@pytest.mark.parametrize("search", [{"temperature": 1.5}, {"num_beams": 3}], ids=str)
def test_results_are_the_same_bit_for_bit(name, precision, search, tiny_folder):
    def load(threads):
        return nextok.load(tiny_folder(name), precision=precision, threads=threads)

    options = search | {"max_new_tokens": 20}
    alone = [load(1).generate(each, seed=i, **options) for i, each in enumerate(PROMPTS)]
    model = load(3)
    assert model.generate(PROMPTS, seed=0, **options) == alone
    assert model.generate(PROMPTS, seed=0, **options) == alone  # now from cached prefixes
    model.generate([*PROMPTS[4][:100], 7], **options)
    assert model.generate(PROMPTS[4], seed=4, **options) == alone[4]


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_preemption_changes_no_result(name, tiny_folder, tiny_model):
    model, prompts = nextok.load(tiny_folder(name), threads=1), [[7], [8], [9]]
    scheduler = model._runtime.scheduler
    scheduler.set_cache_size(1020 * model._runtime.engine.cache_bytes_per_token, max_prefixes=16)
    options = {"max_new_tokens": 300, "min_new_tokens": 300, "temperature": 1.5, "seed": 0}
    assert model.generate(prompts, **options) == tiny_model(name).generate(prompts, **options)
    assert scheduler.stats.generated_tokens == 900 + 256  # one of them started over


def test_an_abandoned_call_ends_between_steps(tiny_folder):
    model, left, steps = nextok.load(tiny_folder("gpt2")), threading.Event(), []

    def leave(tokens, logits):
        left.set()
        steps.append(model.logits([7]))  # within a step, the model's locks still give turns
        return logits

    with ThreadPoolExecutor(1, initializer=abandoned.set, initargs=[left]) as thread:
        call = thread.submit(model.generate, "a", logits_processor=leave, **LONG)
    assert isinstance(call.exception(), Abandoned)
    assert len(steps) == 1 and cached_tokens(model) == 0


def test_an_iterator_is_read_lazily_and_in_order(tiny_model):
    model, counter = tiny_model("gpt2"), itertools.count()
    results = model.generate(([6 + index % 50] for index in counter), max_new_tokens=3)
    first = list(itertools.islice(results, 70))
    assert first == [model.generate([6 + index % 50], max_new_tokens=3) for index in range(70)]
    assert next(counter) < 200
    results.close()


@pytest.mark.parametrize("last", [lambda: "\ud800", lambda: 1 / 0])
def test_results_before_a_fault_in_the_input_are_kept(last, tiny_model):
    results = tiny_model("gpt2").generate((make() for make in [str, str, last]), max_new_tokens=3)
    assert next(results) == next(results)
    with pytest.raises((nextok.NextokError, ZeroDivisionError), match=r"Prompt 2|division"):
        next(results)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 2])
def test_an_abandoned_stream_frees_its_cache(name, beams, tiny_folder):
    model = nextok.load(tiny_folder(name))
    stream = model.stream(PROMPTS[5], num_beams=beams, min_new_tokens=200)
    next(stream)
    assert cached_tokens(model) > 0
    del stream
    assert cached_tokens(model) == 0


def test_ctrl_c_frees_the_cache_and_spares_other_requests(tiny_folder):
    model = nextok.load(tiny_folder("gpt2"))
    options = {"temperature": 1.5, "seed": 1, **LONG}

    def interrupt(tokens, logits):
        if len(tokens) > 20:
            raise KeyboardInterrupt
        return logits

    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[1:4], logits_processor=interrupt, **LONG)
    assert cached_tokens(model) == 0

    stream = model.stream(PROMPTS[0], **options)
    pieces = [next(stream), next(stream)]
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[1], logits_processor=interrupt, **LONG)
    tokens = [token for piece in [*pieces, *stream] for token in piece.token_ids]
    assert tokens == model.generate(PROMPTS[0], **options).token_ids


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no timer signal")
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9, "repetition_penalty": 1.2}], ids=str)
def test_ctrl_c_at_any_moment_leaves_the_model_usable(tiny_folder, options):
    model = nextok.load(tiny_folder("gpt2"), threads=1)
    expected = model.generate("a", **LONG)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for index in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001 + index * 7e-6)
                for _ in range(10_000):
                    list(model.stream("a", **LONG, **options))
    finally:
        signal.signal(signal.SIGALRM, previous)
    results = []
    thread = threading.Thread(
        target=lambda: results.append(model.generate("a", **LONG)), daemon=True
    )
    thread.start()
    thread.join(60)
    assert results == [expected]


def test_a_failing_processor_disturbs_no_neighbour(tiny_model):
    model = tiny_model("gpt2")
    stream = model.stream("a", **LONG)
    first = next(stream)
    with pytest.raises(ZeroDivisionError):
        model.generate("b", logits_processor=lambda *_: 1 / 0)
    with pytest.raises(nextok.NextokError, match="cannot generate with the model"):
        model.generate("b", logits_processor=lambda *_: model.generate("c"))
    assert first.text + "".join(piece.text for piece in stream) == model.generate("a", **LONG).text


def test_threads_share_a_model(tiny_model):
    model = tiny_model("llama")

    def work(index):
        prompt = PROMPTS[index % len(PROMPTS)]
        options = {"seed": index, "temperature": 1.2, "num_beams": 1 + index % 2, **LONG}
        text = "".join(piece.text for piece in model.stream(prompt, **options))
        return text, model.generate(prompt, **options), model.score(prompt)

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(work, range(24))) == list(map(work, range(24)))


def test_a_thread_joins_a_long_request_in_progress(tiny_model):
    model, steps = tiny_model("gpt2"), []
    endless = {"max_new_tokens": 300, "min_new_tokens": 300}

    def count(tokens, logits):
        steps.append(len(tokens))
        time.sleep(0.001)
        return logits

    with ThreadPoolExecutor(1) as thread:
        thread.submit(model.generate, "a", logits_processor=count, **endless)
        while not steps:
            time.sleep(0.001)
        model.generate("b", max_new_tokens=2)
        assert len(steps) < 300


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.process
def test_a_model_works_after_a_fork_in_mid_generation(tiny_folder):
    model = nextok.load(tiny_folder("llama"), threads=2)
    expected = model.generate(PROMPTS, **LONG)
    second = nextok.load(tiny_folder("gpt2"))

    def consult(_, logits):  # so that one model's lock is wanted while another's is held
        second.logits([7])
        return logits

    def child():
        os._exit(model.generate(PROMPTS, **LONG) != expected)

    with ThreadPoolExecutor(1) as thread:
        busy = thread.submit(model.generate, PROMPTS * 8, logits_processor=consult, **LONG)
        for _ in range(3):
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(60)
            assert process.exitcode == 0
        assert busy.result() == expected * 8


def test_a_model_pickles_by_reference(tiny_folder, monkeypatch, tmp_path):
    monkeypatch.chdir(tiny_folder("llama").parent)
    model = nextok.load(tiny_folder("llama").name, precision="int8")
    monkeypatch.chdir(tmp_path)
    assert len(pickle.dumps(model)) < 1000
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(model.generate, ["a"]) == [model.generate("a")]
        assert pool.map(model.score, ["a fox"])[0].words == model.score("a fox").words


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux reports the status of a thread")
def test_idle_workers_sleep(tiny_folder):
    process = psutil.Process()
    before = {thread.id for thread in process.threads()}
    model = nextok.load(tiny_folder("gpt2"), threads=3)
    model.generate(PROMPTS, **LONG)
    workers = [psutil.Process(thread.id) for thread in process.threads() if thread.id not in before]
    assert len(workers) == 2
    for _ in range(1000):
        if all(worker.status() == psutil.STATUS_SLEEPING for worker in workers):
            return
        time.sleep(0.01)
    pytest.fail("the workers never went to sleep")


@pytest.mark.process
def test_memory_levels_off(tiny_folder):
    model = nextok.load(tiny_folder("gpt2"))

    def serve(first):
        prompts = (ordinary_ids(20, seed) for seed in range(first, first + 1500))
        assert sum(1 for _ in model.generate(prompts, max_new_tokens=3, top_p=0.9)) == 1500
        gc.collect()
        return psutil.Process().memory_info().rss

    start = serve(0)
    assert serve(2000) - start < 4 << 20
    assert cached_tokens(model) <= 16 * 32
