"""What the scheduler puts into each step, and what it holds afterwards, on a toy engine."""

import math

import numpy as np
import pytest
from toy import END, Guessing, TrackedEngine, arbitrary_logits, tracked

from nextok.decoding import scheduler as module
from nextok.decoding.request import PRIVATE, Scope
from nextok.decoding.scheduler import Job, Scheduler, Stats, cache_tokens
from nextok.decoding.search import Observer
from nextok.errors import ModelFault

PIECES = "abcdefgh"
LOGITS = arbitrary_logits(len(PIECES) + 1)


def repeating(tokens):
    """A model that writes its last token again, so that a feed shows whose it is."""
    return 9.0 * (np.arange(len(PIECES) + 1) == tokens[-1])


class Loop:
    def __init__(self, logits=repeating, kind="decoder", step_tokens=256):
        self.runtime = tracked(PIECES, logits, kind)
        self.engine, self.scheduler = self.runtime.engine, self.runtime.scheduler
        self.engine.step_tokens = step_tokens

    def add(self, prompt, new=1, observer=None, on_prompt_logits=None, scope=PRIVATE, **options):
        options = {"max_new_tokens": new, "min_new_tokens": new, **options}
        self.scheduler.add(
            job := Job(
                self.runtime.request(prompt, options, scope=scope), observer, on_prompt_logits
            )
        )
        return job

    def run(self, steps=None):
        """The feeds of so many steps, or of all that are left."""
        self.engine.steps.clear()
        for _ in range(steps or 100):
            self.scheduler.step()
        assert steps or not (self.scheduler.running or self.scheduler.waiting)
        return self.engine.steps


def output(job):
    return job.search.ranked()[0].token_ids[:]


def test_prefill_is_chunked_by_the_token_budget_and_never_delays_a_decode():
    loop = Loop(step_tokens=4)
    loop.add([1], 4), loop.add([2] * 9, 2), loop.add([3] * 3), loop.add([4])
    assert loop.run() == [
        [[1], [2] * 3],
        [[1], [2] * 4],
        [[1], [2] * 2, [3] * 2],
        [[1], [2], [3], [4]],
    ]
    assert loop.scheduler.stats == Stats(prompt_tokens=14, cached_tokens=0, generated_tokens=8)


def test_a_source_counts_against_the_budget_and_stays_out_of_the_prefix_cache():
    loop = Loop(kind="encoder-decoder", step_tokens=8)
    sources, open_state = [], loop.engine.open
    loop.engine.open = lambda source=(): sources.append(source) or open_state()
    for _ in range(3):
        loop.add([1, 2, 3])
    assert loop.run() == [[[END], [END]], [[END]]]
    assert (loop.scheduler.stats.prompt_tokens, loop.engine.held) == (9, [])
    assert sources == [[1, 2, 3]] * 3


def test_jobs_wait_in_order_for_room_in_the_batch(monkeypatch):
    monkeypatch.setattr(module, "MAX_SEQUENCES", 4)
    loop = Loop()
    loop.add([1], 2, num_beams=3)
    assert loop.scheduler.has_room
    loop.add([2])
    assert not loop.scheduler.has_room
    loop.add([3], num_return_sequences=5, do_sample=True), loop.add([4])
    first, second, *rest = loop.run()
    assert (first, len(second), rest) == ([[1], [2]], 3, [[[3]], [[4]]])  # one alone always runs
    assert loop.scheduler.stats.generated_tokens == 6 + 1 + 5 + 1


@pytest.mark.parametrize(("short", "steps"), [(0, [[[1], [2]]]), (1, [[[1]], [[2]]])])
def test_jobs_wait_for_room_in_the_kv_cache(short, steps):
    loop = Loop()
    jobs = loop.add([1]), loop.add([2])
    loop.scheduler.set_cache_size(sum(job.reserved_tokens for job in jobs) - short, 0)
    assert loop.run() == steps


def test_a_reservation_covers_the_pages_of_the_source_the_prompt_and_each_sequence():
    request = Loop(kind="encoder-decoder").runtime.request([1] * 100, {"num_beams": 3})
    assert cache_tokens(request, 50) == (100 + 16) + (1 + 16) + 3 * (50 + 2 * 16)


@pytest.fixture
def tight(monkeypatch):
    """Room for three one-token prompts with two new tokens each, or two with eight."""
    monkeypatch.setattr(module, "FIRST_RESERVE", 2)
    loop = Loop()
    loop.scheduler.set_cache_size(3 * cache_tokens(loop.runtime.request([1], {}), 2), 16)
    return loop


def test_the_youngest_job_is_preempted_and_goes_first_when_there_is_room(tight):
    jobs = [tight.add([token], 3) for token in (1, 2, 3, 4)]
    assert tight.run(3) == [[[1], [2], [3]]] * 2 + [[[1], [2]]]
    assert tight.scheduler.stats.prompt_tokens == 3
    assert list(tight.scheduler.waiting) == jobs[2:] and jobs[2].search is None
    assert tight.run() == [[[3], [4]]] * 3
    assert [output(job) for job in jobs] == [[token] * 3 for token in (1, 2, 3, 4)]


def test_a_reservation_doubles_up_to_the_limit(tight):
    job, lengths = tight.add([1], 10), []
    while not job.done:
        tight.run(1)
        lengths.append(job.reserved_length)
    assert lengths == [2, 2, 4, 4, 8, 8, 8, 8, 10, 10]


def test_a_job_that_is_alone_may_outgrow_the_cache(tight):
    tight.scheduler.set_cache_size(1, 0)
    tight.add([1], 9)
    assert len(tight.run()) == 9


def test_a_job_with_a_logits_processor_is_never_preempted(tight):
    seen = []
    tight.scheduler.cache_capacity += 3
    tight.add([1], 6), tight.add([2], 6)
    job = tight.add([3], 5, logits_processor=lambda ids, logits: seen.append(len(ids)) or logits)
    assert job.reserved_length == 5
    assert tight.run(3)[-1] == [[1], [3]]
    tight.run()
    assert seen == [1, 2, 3, 4, 5]


def test_the_prefix_cache_gives_way_to_running_jobs(tight):
    tight.add([8, 8])
    tight.run()
    tight.add([1], 2), tight.add([2], 2), tight.add([3], 2)
    assert [8, 8] in tight.engine.held
    tight.run(1)
    assert [8, 8] not in tight.engine.held


def test_the_cache_size_is_in_bytes_and_bounds_the_prefix_cache_too():
    loop = Loop()
    loop.engine.cache_bytes_per_token = 4
    loop.scheduler.set_cache_size(4003, max_prefixes=1)
    loop.add([1]), loop.add([2])
    loop.run()
    assert (loop.scheduler.cache_capacity, loop.engine.held) == (1000, [[2]])


def test_all_of_a_blocked_sequence_is_cached():
    loop = Loop(LOGITS)
    job = loop.add([1], 20, no_repeat_ngram_size=1)
    loop.run()
    assert loop.scheduler.stats.generated_tokens == len(output(job)) == len(PIECES) - 1
    assert loop.add([1, *output(job), 1]) and loop.run() == [[[1]]]


def test_a_conversation_prefills_only_what_is_new():
    loop = Loop(LOGITS)
    first = loop.add([1, 2, 3], 5)
    loop.run()
    *computed, last = output(first)
    assert loop.engine.held == [[1, 2, 3, *computed]]
    second = loop.add([1, 2, 3, *computed, last, 8])
    assert loop.run() == [[[last, 8]]]
    assert second.cached_tokens == 7
    assert loop.scheduler.stats == Stats(prompt_tokens=5, cached_tokens=7, generated_tokens=6)


@pytest.mark.parametrize("search", [{"num_beams": 2}, {"top_k": 3, "num_return_sequences": 2}])
def test_of_several_sequences_only_the_prompt_is_cached(search):
    loop = Loop(LOGITS)
    job = loop.add([1, 2], 4, **search)
    loop.run()
    assert (job.error, loop.engine.held) == (None, [[1, 2]])


def test_a_prompt_is_cached_as_soon_as_it_is_prefilled():
    loop = Loop(step_tokens=4)
    loop.add([1] * 7 + [2], 9), loop.add([1] * 7 + [3])
    assert loop.run(3) == [[[1] * 4], [[1, 1, 1, 2]], [[2], [3]]]


@pytest.mark.parametrize("new", [0, 2])
def test_prompt_logits_come_for_every_token_but_the_first(new, monkeypatch):
    monkeypatch.setattr(module, "STEP_TOKENS", 2)
    loop, prompt, seen = Loop(LOGITS), [1, 2, 3, 4, 5, 6], {}
    cached = loop.add(prompt, 2)
    loop.run()
    job = loop.add(prompt, new, on_prompt_logits=lambda at, rows: seen.update(enumerate(rows, at)))
    assert loop.run()[:3] == [[[1, 2]], [[3, 4]], [[5, 6]]]
    assert {at: row.values.tolist() for at, row in seen.items()} == {
        at: LOGITS(prompt[:at]).astype(np.float32).tolist() for at in range(1, 6)
    }
    assert job.done and not job.error
    assert [each.token_ids[:] for each in job.search.ranked()] == [output(cached)] * bool(new)


def test_an_aborted_job_frees_its_cache_at_once():
    loop = Loop()
    done, running = loop.add([1]), loop.add([2], 9)
    loop.run(2)
    waiting = loop.add([3])
    for job in done, running, waiting:
        loop.scheduler.abort(job)
    assert not (loop.scheduler.running or loop.scheduler.waiting)
    assert loop.engine.held == [[1]]
    assert [bool(job.error) for job in (done, running, waiting)] == [False, True, True]


def test_a_job_that_is_aborted_during_a_step_keeps_its_state_until_the_step_ends():
    def aborting(tokens):
        if tokens == [1, 1]:
            loop.scheduler.abort(jobs[1])
        return repeating(tokens)

    loop = Loop(aborting)
    jobs = [loop.add([token], 3) for token in (1, 2, 3)]
    assert loop.run() == [[[1], [2], [3]]] * 2 + [[[1], [3]]]
    assert (output(jobs[2]), loop.scheduler.stats.generated_tokens) == ([3] * 3, 7)
    assert loop.engine.held == [[1] * 3, [3] * 3]


def test_a_job_that_is_aborted_while_the_lock_is_busy_takes_no_further_step():
    loop = Loop()
    job, _ = loop.add([1], 3), loop.add([2], 2)
    loop.run(1)
    job.done = True  # all that `abort` can do then
    assert loop.run() == [[[2]]]


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("length", [1, 2, 3])
def test_logits_that_are_not_finite_fail_one_job_only(length, search):
    def failing(tokens):
        return repeating(tokens) + (math.nan if (tokens[0], len(tokens)) == (1, length) else 0)

    loop = Loop(failing)
    bad = loop.add([1, 1], 3, on_prompt_logits=lambda *_: None, **search)
    good = loop.add([2], 3)
    with np.errstate(invalid="ignore"):
        loop.run()
    assert isinstance(bad.error, ModelFault)
    assert (output(good), loop.engine.held) == ([2] * 3, [[2] * 3])


@pytest.mark.parametrize(("error", "held"), [(KeyboardInterrupt, [[8]]), (ModelFault, [])])
def test_after_a_failed_step_the_running_jobs_start_over_in_order(error, held):
    failures, starts = [error], []

    def failing(tokens):
        if tokens == [2, 2] and failures:
            raise failures.pop()
        return repeating(tokens)

    class Counting(Observer):
        def on_start(self):
            starts.append(self)

    loop = Loop(failing)
    loop.add([8])
    jobs = loop.add([1], 3, Counting()), loop.add([2], 3)
    with pytest.raises(error):
        loop.run()
    assert (tuple(loop.scheduler.waiting), loop.engine.held) == (jobs, held)
    assert loop.run() == [[[1], [2]]] * 3 and len(starts) == 2


def test_ctrl_c_while_a_job_is_in_both_queues_runs_it_once():
    class Interrupted(list):
        def append(self, job):
            super().append(job)
            raise KeyboardInterrupt

    loop = Loop()
    loop.add([1], 2)
    loop.scheduler.running = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        loop.run()
    loop.scheduler.running = list(loop.scheduler.running)
    assert loop.run() == [[[1]], [[1]]]


def test_a_step_cannot_start_within_a_step():
    loop = Loop()
    job = loop.add([1], logits_processor=lambda *_: loop.scheduler.step())
    loop.run()
    assert "cannot generate" in str(job.error) and job.error.options == ["logits_processor"]


class SamplingEngine(TrackedEngine):
    """A `Sampler` that notes which feeds came with parameters, and gives logits all the same."""

    max_cache_bytes = 10_000

    def sample(self, batch, params):
        self.had_params = [each is not None for each in params]
        return self.step(batch)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(module, "STEPS_BETWEEN_PREFILLS", 2)
    loop = Loop()
    loop.engine = SamplingEngine(len(PIECES) + 1, repeating)
    loop.scheduler = Scheduler(loop.engine)
    return loop


def test_on_a_gpu_new_jobs_are_prefilled_together(gpu):
    gpu.add([1], 5)
    gpu.run(1)
    gpu.add([2])
    assert gpu.run(2) == [[[1]], [[1]]]
    gpu.add([3])
    assert gpu.run(1) == [[[1], [2], [3]]]
    assert gpu.engine.had_params == [True, False, False]
    gpu.add([4])
    assert gpu.run(2) == [[[1]], [[4]]]  # with nothing to decode, there is no reason to wait


def test_on_a_gpu_new_jobs_join_a_prefill_in_progress(gpu):
    gpu.engine.step_tokens = 4
    gpu.add([1], 3), gpu.add([2] * 5), gpu.add([3])
    assert gpu.run(2) == [[[1], [2] * 3], [[1], [2] * 2, [3]]]


def test_a_gpu_bounds_the_cache_and_verifies_no_drafts(gpu):
    assert gpu.scheduler.cache_capacity == 10_000
    gpu.scheduler = Scheduler(gpu.engine, Guessing(lambda _: [1, 1]))
    gpu.add([1], 4)
    assert gpu.run() == [[[1]]] * 4


def test_a_newcomer_shares_the_step_with_a_long_prompt():
    loop = Loop(step_tokens=8)
    loop.add([1] * 100, scope=Scope("first"))
    loop.run(2)
    newcomer = loop.add([2] * 3, scope=Scope("second"))
    assert sorted(loop.run(1)[0]) == [[1] * 5, [2] * 3] and output(newcomer) == [2]


def test_newcomers_without_end_leave_a_long_prompt_half_of_each_step():
    loop = Loop(step_tokens=8)
    long = loop.add([1] * 40, scope=Scope("first"))
    for step in range(10):
        for client in range(3):
            loop.add([2] * 3, scope=Scope((step, client)))
        loop.run(1)
    assert long.done


@pytest.mark.parametrize("width", [module.MAX_SEQUENCES, 2 * module.MAX_SEQUENCES])
def test_a_newcomer_joins_a_full_batch_of_samples(width):
    loop = Loop()
    wide = loop.add([1], 50, scope=Scope("first"), do_sample=True, num_return_sequences=width)
    loop.run(2)
    newcomer = loop.add([2], 5, scope=Scope("second"))
    loop.run(6)
    assert newcomer.done and not wide.done
    assert len(wide.search.live[0].token_ids) >= 5


def test_a_shared_beginning_is_prefilled_once():
    loop = Loop()
    jobs = [loop.add([1] * 64 + [row] * 4) for row in range(2, 8)]
    assert sum(len(feed) for step in loop.run() for feed in step) == 64 + 4 * len(jobs)
    assert [output(job) for job in jobs] == [[row] for row in range(2, 8)]
