"""How the scheduler shares passes among requests. Time is counted in the tokens computed, so no model has to run."""

from dataclasses import replace

import numpy as np
import pytest

from macft.adapters.adapter import Adapter
from macft.backends.decoding.sampling import Sampling
from macft.backends.self_check.small_model import small_spec
from macft.inference.generation import scheduler as scheduler_module
from macft.inference.generation.completions import Completion
from macft.inference.generation.scheduler import Scheduler
from macft.inference.generation.sequences import Chunk, Request, Row
from macft.planning.kv_cache import KvCacheBudget

PREFILL_BUDGET = 512
ROOMY = KvCacheBudget(token_bytes=1, row_bytes=0, free_bytes=1 << 40, max_rows=64)


def room_for(rows, longest):
    return replace(ROOMY, free_bytes=int(ROOMY.size(rows, longest) / 0.6) + 2)


class Server:
    """Plays the generator's part."""

    def __init__(self, budget=ROOMY):
        self.scheduler = Scheduler(small_spec(), budget)
        self.random = np.random.default_rng(0)
        self.now = 0
        self.first_token_at = {}

    def ask(self, count, length, max_tokens, client=None, start=(), adapter=None):
        request = Request(client, adapter)
        completions = []
        for _ in range(count):
            prompt = [*start, *self.random.integers(0, 9999, length).tolist()]
            completions.append(Completion(prompt, (), Sampling(max_tokens)))
            self.scheduler.add(completions[-1], request)
        return completions

    def step(self):
        scheduler = self.scheduler
        scheduler.schedule(PREFILL_BUDGET)
        rows = scheduler.active
        assert scheduler.fits(len(rows), max((len(row.tokens) for row in rows), default=0))
        decoding = [row for row in rows if row.cached_count and row.uncached_count == 1]
        chunks = scheduler.prefill_chunks([row for row in rows if row not in decoding], PREFILL_BUDGET)
        assert sum(size for _, size in chunks if size > 1) <= PREFILL_BUDGET
        chunks += [Chunk(row, 1) for row in decoding]
        assert chunks or not len(scheduler)
        scheduler.record(chunks)
        self.now += sum(size for _, size in chunks)
        for sequence, _ in chunks:
            if isinstance(sequence, Row) and not sequence.uncached_count:
                sequence.completion.add(1, 1 << 20)
                self.first_token_at.setdefault(sequence.completion, self.now)
        scheduler.drop_finished()

    def run(self, until=None):
        while len(self.scheduler) and (until is None or self.now < until):
            self.step()
        return self.now


LOADS = {  # Each is a budget, and the long requests' prompt tokens and answer tokens.
    "prompts": (ROOMY, 128, 8),
    "very long prompts": (ROOMY, 3000, 8),
    "all slots": (ROOMY, 20, 200),
    "all memory": (room_for(4, 640), 500, 30),
    "memory for one": (room_for(1, 640), 500, 8),
}


def wait_and_cost(load, requests, arrival):
    """Returns a short request's wait for its first token, and what it adds, as shares of the long ones' time alone."""
    budget, *sizes = LOADS[load]
    quiet_server = Server(budget)
    server = Server(budget)
    for _ in range(requests):
        quiet_server.ask(64 // requests, *sizes)
        server.ask(64 // requests, *sizes)
    total = quiet_server.run()
    # At worst, it arrives just as a pass begins.
    arrived = server.run(until=arrival * total)
    server.step()
    (short,) = server.ask(1, 12, 8)
    cost = server.run() - total
    return (server.first_token_at[short] - arrived) / total, cost / total


@pytest.mark.parametrize("arrival", [0, 0.4])
@pytest.mark.parametrize("requests", [1, 64])
@pytest.mark.parametrize("load", LOADS)
def test_a_short_request_behind_64_long_ones_waits_under_a_tenth_of_their_time(load, requests, arrival):
    wait, cost = wait_and_cost(load, requests, arrival)
    assert wait < 0.1 and cost < 0.03


def test_first_come_first_served_is_noticed(monkeypatch):
    monkeypatch.setattr(Scheduler, "_in_fair_order", lambda _, requests, _row_counts: requests)
    monkeypatch.setattr(scheduler_module, "_LENGTH_RATIO_TO_OVERTAKE", 1 << 20)
    assert wait_and_cost("prompts", 64, 0)[0] > 0.5


def test_never_preempting_is_noticed(monkeypatch):
    monkeypatch.setattr(scheduler_module, "_may_preempt", lambda *_: False)
    assert wait_and_cost("all slots", 1, 0.4)[0] > 0.5


@pytest.mark.parametrize("budget", [ROOMY, room_for(8, 256)])
def test_a_client_gets_half_however_many_requests_the_other_sends(budget):
    server = Server(budget)
    for _ in range(64):
        server.ask(1, 200, 20, client="many")
    server.run(until=2000)
    arrived = server.now
    second = server.ask(16, 200, 20, client="one")
    while not all(completion.generated for completion in second):
        server.step()
    assert 1.5 < (server.now - arrived) / (16 * 220) < 2.8


def test_short_requests_without_end_neither_starve_a_long_one_nor_have_much_computed_twice():
    server = Server(room_for(4, 640))
    long = server.ask(8, 500, 100)
    useful = 8 * 600
    while not all(completion.finish_reason for completion in long):
        if len(server.scheduler) < 12:
            server.ask(1, 12, 2)
            useful += 14
        server.step()
        assert server.now < 100_000
    assert server.run() < 1.06 * useful + 600


def test_a_row_that_needs_the_whole_cache_gets_it_in_the_end():
    server = Server(room_for(16, 64))
    server.ask(1, 12, 9)
    server.step()
    (long,) = server.ask(1, 600, 2)
    while not long.finish_reason:
        server.ask(3, 40, 3)
        server.step()
        assert server.now < 2 * 256 * 600


@pytest.mark.parametrize("same_adapter", [False, True])
def test_requests_that_interleave_each_compute_their_prefix_once(same_adapter):
    server = Server()
    adapter = Adapter()
    server.ask(16, 100, 1, start=range(1000), adapter=adapter)
    if same_adapter:
        server.ask(16, 100, 1, start=range(1, 1001), adapter=adapter)
    else:
        server.ask(16, 100, 1, start=range(1000), adapter=Adapter())
    assert server.run() == 2 * (1000 + 16 * 100)


def test_nested_prefixes_are_each_computed_once():
    server = Server()
    request = Request()
    instruction = server.random.integers(0, 9999, 300).tolist()
    for _ in range(4):
        passage = server.random.integers(0, 9999, 200).tolist()
        for _ in range(3):
            sentence = server.random.integers(0, 9999, 40).tolist()
            for _ in range(2):
                server.scheduler.add(Completion([*instruction, *passage, *sentence], (), Sampling(1)), request)
    while len(server.scheduler):
        server.step()
    assert server.now <= 300 + 4 * (200 + 3 * 41)


def test_separate_requests_share_a_prefix():
    server = Server()
    for _ in range(16):
        server.ask(1, 50, 1, start=range(1000))
    assert server.run() == 1000 + 16 * 50


@pytest.mark.parametrize("seed", range(8))
def test_any_traffic_ends_within_the_budget(seed):
    """`Server.step` checks the cache's size, the prefill budget, and that every pass does something."""
    random = np.random.default_rng(seed)
    server = Server(room_for(2 + 2 * seed, 512))
    adapters = [Adapter(), Adapter()]
    completions = []
    for _ in range(40):
        count, length, max_tokens, start = (int(2 ** random.uniform(0, most)) for most in (3, 9, 6, 9))
        completions += server.ask(count, length, max_tokens, random.integers(3), range(start), adapters[start % 2])
        for _ in range(random.integers(4)):
            server.step()
        random.choice(completions).finish_reason = "cancelled"
    server.run()
    assert all(completion.finish_reason for completion in completions)
