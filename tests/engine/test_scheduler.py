"""The scheduler, against a cache that holds for each position the whole prefix that was computed there."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ktiree
from ktiree.engine.scheduler import Request, Scheduler
from ktiree.kvcache.block_tables import BlockPool, blocks_for


class Simulation:
    def __init__(self, blocks, step_tokens=100, writes_previous_block=False):
        self.scheduler, self.step_tokens = (
            Scheduler(BlockPool(blocks), writes_previous_block=writes_previous_block),
            step_tokens,
        )
        self.memory, self.left, self.computed = [[None] * 64 for _ in range(blocks)], {}, 0

    def add(self, prompt, new_tokens, drafts=0):
        self.scheduler.add(request := Request(list(prompt)))
        self.left[request] = [min(new_tokens, 64 * len(self.memory) - len(prompt) + 1), drafts]
        return request

    def cancel(self, request):
        self.scheduler.remove(request)
        del self.left[request]

    def step(self):
        scheduler = self.scheduler
        planned = scheduler.plan(lambda length: self.step_tokens, 6)
        assert sum(len(work.tokens) for work in planned) <= self.step_tokens
        assert sum(work.rows for work in planned) <= 6
        while scheduler.copies:
            old, new = scheduler.copies.pop(0)
            self.memory[new] = list(self.memory[old])
        for request, tokens, _ in planned:
            text = request.tokens[: request.cached] + tokens
            for at in range(request.cached, len(text)):
                self.memory[request.table[at // 64]][at % 64] = hash(tuple(text[: at + 1]))
            self.computed += len(tokens)
        for request, tokens, rows in planned:
            request.cached = min(request.cached + len(tokens), len(request.tokens))
            self.check_contents(request)
            if rows:
                request.tokens.append(len(request.tokens) % 3)
                left = self.left[request]
                left[0] -= 1
                request.draft = [9] * min(left[1], left[0] - 1)
                if not left[0]:
                    self.cancel(request)
        self.check_blocks()
        return planned

    def check_contents(self, history):
        for at in {*range(0, history.cached, 16), *range(history.cached)[-2:]}:
            assert self.memory[history.table[at // 64]][at % 64] == hash(tuple(history.tokens[: at + 1]))

    def check_blocks(self):
        pool, holders = self.scheduler.pool, [*self.scheduler.requests, *self.scheduler.remembered]
        blocks = [block for each in holders for block in each.table]
        assert dict(pool._owners) == {block: blocks.count(block) for block in blocks}
        assert pool.free == pool.capacity - len(set(blocks))
        for each in holders:
            self.check_contents(each)


PROMPTS = st.tuples(st.integers(0, 200), st.integers(0, 2), st.integers(1, 150)).map(
    lambda p: [7] * p[0] + [p[1]] * p[2]
)
ARRIVALS = st.tuples(st.just("add"), PROMPTS, st.integers(1, 90), st.integers(0, 4))
EVENTS = st.one_of(ARRIVALS, st.tuples(st.sampled_from(["step", "cancel", "pause"]), st.integers(0, 30)))


@settings(max_examples=100)
@given(st.integers(1, 10), st.sampled_from([7, 100, 512]), st.booleans(), st.lists(EVENTS, min_size=5, max_size=25))
def test_no_block_is_lost_or_overwritten_and_nobody_starves(blocks, step_tokens, writes_previous_block, events):
    simulation = Simulation(blocks, step_tokens, writes_previous_block)
    requests = simulation.scheduler.requests

    def step():
        first = next((each for each in requests if each.wanted), None)
        assert [work.request for work in simulation.step()[:1]] == ([first] if first else [])

    for kind, *details in events:
        if kind == "add" and blocks_for(len(details[0])) > blocks:
            with pytest.raises(ktiree.CacheFullError, match="never fit"):
                simulation.add(*details)
        elif kind == "add":
            simulation.add(*details)
        elif kind == "step":
            for _ in range(details[0]):
                step()
        elif requests:
            chosen = list(requests)[details[0] % len(requests)]
            if kind == "cancel":
                simulation.cancel(chosen)
            else:
                chosen.wanted = not chosen.wanted
    for each in requests:
        each.wanted = True
    for _ in range(sum(len(each.tokens) + left for each, (left, _) in simulation.left.items())):
        if requests:
            step()
    assert not requests
    for history in list(simulation.scheduler.remembered):
        simulation.scheduler.forget(history)
    assert simulation.scheduler.pool.free == blocks


def test_prefill_and_decode_share_a_step():
    simulation = Simulation(20)
    simulation.add([1] * 5, 9)
    simulation.add([2] * 250, 9)
    steps = [[(len(work.tokens), work.rows) for work in simulation.step()] for _ in range(4)]
    assert steps == [[(5, 1), (95, 0)], [(1, 1), (99, 0)], [(1, 1), (56, 1)], [(1, 1), (1, 1)]]


def test_prompts_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation(8, step_tokens=512)
    for last in range(4):
        simulation.add([7] * 256 + [last], 1)
    while simulation.left:
        simulation.step()
    assert simulation.computed == 256 + 4


def test_a_preempted_request_recovers_the_blocks_that_were_not_needed():
    simulation = Simulation(5, step_tokens=512)
    simulation.add([1] * 60, 10)
    simulation.add([2] * 220, 20)
    while simulation.left:
        simulation.step()
    assert simulation.scheduler.preemptions == 1
    assert simulation.computed <= 60 + 10 + 220 + 20 + 64


def test_finished_sequences_do_not_pile_up():
    simulation = Simulation(1000, step_tokens=2000)
    simulation.check_blocks = lambda: None
    for first in range(12):
        simulation.add([first] * 1280, 1)
        simulation.step()
    assert 1000 - simulation.scheduler.pool.free <= 128 + 20
