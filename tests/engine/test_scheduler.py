"""The scheduler, against a cache that holds for each position the whole prefix that was computed there."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktiree.engine.request import Request
from ktiree.engine.scheduler import Scheduler
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.manager import CacheManager


class Simulation:
    """It is also the scheduler's one cache group."""

    window = 0

    def __init__(self, blocks, step_tokens=100, **options):
        self.capacity, self.step_tokens = blocks, step_tokens
        self.scheduler = Scheduler(CacheManager([self]), **options)
        self.memory, self.left, self.computed = [[None] * 64 for _ in range(blocks)], {}, 0

    def place_block(self, block):
        pass

    def copy_block(self, old, new):
        self.memory[new] = list(self.memory[old])

    def add(self, prompt, new_tokens, drafts=0, **fields):
        self.scheduler.add(request := Request(list(prompt), **fields))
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
        for request, allocation, tokens, *_ in planned:
            text = request.tokens[: request.cached] + tokens
            for at in range(request.cached, len(text)):
                self.memory[allocation.tables[0][at // 64]][at % 64] = hash(tuple(text[: at + 1]))
            self.computed += len(tokens)
        for request, allocation, tokens, rows, _ in planned:
            request.cached = min(request.cached + len(tokens), len(request.tokens))
            self.check_contents(request.tokens[: request.cached], allocation)
            if rows:
                request.tokens.append(len(request.tokens) % 3)
                left = self.left[request]
                left[0] -= 1
                request.draft = [9] * min(left[1], left[0] - 1)
                if not left[0]:
                    self.cancel(request)
        self.check_blocks()
        return planned

    def finish(self):
        while self.left:
            self.step()

    def reused(self, prompt, new_tokens=1, **fields):
        """Runs a prompt to its end, and returns how many of its tokens were not computed."""
        before, request = self.computed, self.add(prompt, new_tokens, **fields)
        while request in self.left:
            self.step()
        return len(prompt) + new_tokens - 1 - (self.computed - before)

    def check_contents(self, tokens, allocation):
        for at in {*range(0, len(tokens), 16), *range(len(tokens))[-2:]}:
            assert self.memory[allocation.tables[0][at // 64]][at % 64] == hash(tuple(tokens[: at + 1]))

    def check_blocks(self):
        scheduler = self.scheduler
        holders = [(request.tokens[: request.cached], allocation) for request, allocation in scheduler.running.items()]
        holders += [(prefix.tokens, prefix.allocation) for prefix in scheduler.prefixes]
        owners = Counter(block for _, allocation in holders for block in allocation.tables[0])
        assert scheduler.cache.free_tokens == 64 * (self.capacity - len(owners))
        assert scheduler.cache._allocators[0]._owners == owners
        for each in holders:
            self.check_contents(*each)


PROMPTS = st.tuples(st.integers(0, 200), st.integers(0, 2), st.integers(1, 150)).map(
    lambda p: [7] * p[0] + [p[1]] * p[2]
)
ARRIVALS = st.tuples(st.just("add"), PROMPTS, st.integers(1, 90), st.integers(0, 4))
EVENTS = st.one_of(ARRIVALS, st.tuples(st.sampled_from(["step", "cancel", "pause"]), st.integers(0, 30)))


@settings(max_examples=100)
@given(st.integers(1, 10), st.sampled_from([7, 100, 512]), st.booleans(), st.lists(EVENTS, min_size=5, max_size=25))
def test_no_block_is_lost_or_overwritten_and_nobody_starves(blocks, step_tokens, writes_previous_block, events):
    simulation = Simulation(blocks, step_tokens, writes_previous_block=writes_previous_block)
    requests, passed_over = simulation.scheduler.requests, Counter()

    def step():
        first = next((each for each in requests if not each.is_paused), None)
        served = [work.request for work in simulation.step()]
        passed_over[first] = 0 if first is None or first in served else passed_over[first] + 1
        assert passed_over[first] <= len(requests) // 3  # Only decoding requests take turns, at least three a step.
        assert bool(served) == bool(first)

    for kind, *details in events:
        if kind == "add":
            if blocks_for(len(details[0])) <= blocks:
                simulation.add(*details)
        elif kind == "step":
            for _ in range(details[0]):
                step()
        elif requests:
            chosen = list(requests)[details[0] % len(requests)]
            if kind == "cancel":
                simulation.cancel(chosen)
            else:
                chosen.is_paused = not chosen.is_paused
    for each in requests:
        each.is_paused = False
    for _ in range(sum(len(each.tokens) + left for each, (left, _) in simulation.left.items())):
        if requests:
            step()
    assert not requests
    for prefix in simulation.scheduler.prefixes:
        simulation.scheduler.prefixes.remove(prefix)
    assert simulation.scheduler.cache.free_tokens == 64 * blocks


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
    simulation.finish()
    assert simulation.computed == 256 + 4


def test_a_preempted_request_recovers_the_blocks_that_were_not_needed():
    simulation = Simulation(5, step_tokens=512)
    simulation.add([1] * 60, 10)
    simulation.add([2] * 220, 20)
    simulation.finish()
    assert simulation.scheduler.preemptions == 1
    assert simulation.computed <= 60 + 10 + 220 + 20 + 64


def test_a_short_prompt_does_not_wait_for_long_ones():
    simulation = Simulation(100)
    for tokens in ([1] * 1000, [1] * 1000 + [2], [3] * 1000):  # The second waits for the prefix of the first.
        simulation.add(tokens, 1)
    short = simulation.add([4] * 10, 2)
    for _ in range(2):
        assert sum(len(work.tokens) for work in simulation.step()) == 100
    assert short not in simulation.left


def test_finished_sequences_stay_until_their_blocks_are_needed():
    simulation = Simulation(200, step_tokens=2000)
    simulation.check_blocks = lambda: None

    def computed_for(first, length=100):
        before = simulation.computed
        simulation.add([first] * length, 1)
        simulation.finish()
        return simulation.computed - before

    assert [computed_for(first) for first in range(100)] == [100] * 100
    assert [computed_for(first) for first in range(100)] == [1] * 100
    computed_for(100, 64 * 3)
    assert [computed_for(first) for first in (1, 99, 50)] == [100 - 64, 1, 1]  # The oldest lost their last blocks.


def test_finished_sequences_keep_to_their_limit():
    simulation = Simulation(1000, step_tokens=2000, retained_tokens=64 * 50)
    simulation.check_blocks = lambda: None
    for first, blocks in enumerate([20] * 6 + [60]):
        simulation.add([first] * 64 * blocks, 1)
        simulation.finish()
        used = 1000 - simulation.scheduler.cache.free_tokens // 64
        assert used == max(blocks, min(20 * (first + 1), 50))


def served(simulation):
    return [work.request for work in simulation.step()]


def test_more_streams_than_rows_take_turns():
    simulation = Simulation(100)
    streams = [simulation.add([first], 50) for first in range(20)]
    for _ in range(20):
        simulation.step()
    assert [len(each.tokens) - 1 for each in streams] == [6] * 20


def test_streams_and_a_short_prompt_advance_behind_any_number_of_long_prompts():
    simulation = Simulation(400)
    simulation.check_blocks = lambda: None
    for first in range(20):
        simulation.add([first] * 1000, 1)
    for _ in range(100):  # These wait for the first one's prefix.
        simulation.add([0] * 1000, 1)
    short = simulation.add([30] * 10, 5)
    assert all(short in served(simulation) for _ in range(5))


def test_a_prompt_that_waits_for_room_lets_others_pass_evicts_nothing_and_is_not_starved():
    simulation = Simulation(10, step_tokens=512)
    simulation.reused([9] * 64)
    first = simulation.add([1] * 330, 20)
    simulation.step()
    waiting = simulation.add([2] * 500, 1)
    assert served(simulation) == [first]
    assert len(list(simulation.scheduler.prefixes)) == 1
    endless = simulation.add([3] * 130, 60)
    assert served(simulation) == [first, endless]
    while first in simulation.left:
        simulation.step()
    assert served(simulation) == [waiting]


END = 99
SECRET = [*range(100, 170), END, *range(200, 230)]  # A block, the rest of a message, and an open message.


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("known", [1, 63, 64, 70, 71, 72, 100, 101])
def test_a_guess_at_a_prompt_learns_only_whole_blocks_and_messages(known, is_running):
    simulation = Simulation(20, step_tokens=512, message_ends={END})
    simulation.add(SECRET, 9 if is_running else 1)
    simulation.step()
    guess = simulation.add([*SECRET[:known], 5, 5], 1)
    (work,) = [each for each in simulation.step() if each.request is guess]
    assert known + 2 - len(work.tokens) == max(each for each in (0, 64, 71, 101) if each <= known)


def test_the_next_turn_reuses_all_of_the_last_and_other_scopes_nothing():
    simulation = Simulation(20, step_tokens=512)
    request = simulation.add(SECRET, 9, scope="a")
    simulation.step()
    other = simulation.add(SECRET, 1, scope="b")
    assert [len(work.tokens) for work in simulation.step() if work.request is other] == [len(SECRET)]
    simulation.finish()
    next_turn = [*request.tokens[:-3], 5]
    assert [simulation.reused(next_turn, scope=scope) for scope in ("", "c", "a")] == [0, 0, len(next_turn) - 1]


def test_prompts_that_were_left_as_bait_do_not_tell_which_one_another_client_went_on_from():
    simulation = Simulation(50, step_tokens=512)
    baits = [[7] * 10 + [digit] for digit in range(4)]
    for prompt in [*baits, [*baits[2], 8, 8, 8]]:
        simulation.reused(prompt)
    assert [simulation.reused([*bait, 8, 9]) for bait in baits] == [11] * 4
