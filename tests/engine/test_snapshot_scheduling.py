"""The scheduler with a window and a recurrent state, each of which holds a hash of the tokens that made it."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktiree.engine.request import Request
from ktiree.engine.scheduler import Scheduler
from ktiree.engine.step_arguments import Segment
from ktiree.kvcache.manager import CacheManager
from ktiree.kvcache.states import States

END = 5


class Pages:
    def __init__(self, capacity, window):
        self.capacity, self.window, self.memory = capacity, window, [[None] * 64 for _ in range(capacity)]

    def place_block(self, block):
        pass

    def copy_block(self, old, new):
        self.memory[new] = list(self.memory[old])


def hashes(tokens):
    """After each number of tokens, from none on."""
    return list(itertools.accumulate(tokens, lambda state, token: hash((state, token)), initial=0))


class Simulation:
    def __init__(self, blocks, slots, *, is_recurrent, step_tokens=512):
        self.groups, self.is_recurrent, self.step_tokens = (
            [Pages(blocks, 0), Pages(blocks, 70)],
            is_recurrent,
            step_tokens,
        )
        self.cache = CacheManager(self.groups, States(slots, int(is_recurrent)))
        self.scheduler = Scheduler(self.cache, message_ends={END})
        self.states, self.left, self.computed = [0] * slots, {}, 0

    def add(self, prompt, new_tokens=1, drafts=0, **fields):
        self.scheduler.add(request := Request(list(prompt), **fields))
        self.left[request] = [new_tokens, drafts]
        return request

    def cancel(self, request):
        self.scheduler.remove(request)
        del self.left[request]

    def step(self):
        planned = self.scheduler.plan(lambda length: self.step_tokens, 30)
        assert planned
        assert next(iter(self.left)) in self.scheduler.running
        for work in planned:
            self.compute(*work)
        for request, _, tokens, rows, _ in planned:
            drafted = len(tokens) - (len(request.tokens) - request.cached)
            request.cached = min(request.cached + len(tokens), len(request.tokens))
            if rows:
                accepted = request.draft[: drafted // 2]
                request.cached += len(accepted)
                request.tokens += [*accepted, len(request.tokens) % 3]
                left = self.left[request]
                left[0] -= 1 + len(accepted)
                request.draft = [9] * min(left[1], left[0] - 1)
                if left[0] <= 0:
                    self.cancel(request)
        self.check_owners()

    def compute(self, request, allocation, tokens, rows, slot):
        start, expected = request.cached, hashes(request.tokens[: request.cached] + tokens)
        self.computed += len(tokens)
        slots = Segment(allocation, start, tokens, rows, slot).slots()
        for at, (old, new) in enumerate(zip(slots[::2], slots[1::2], strict=True), start):
            assert not self.is_recurrent or self.states[old] == expected[at]
            self.states[new] = expected[at + 1]
        for group, table in zip(self.groups, allocation.tables, strict=True):
            for at in range(max(0, start + 1 - group.window) if group.window else 0, start + len(tokens)):
                assert table[at // 64] >= 0
                if at >= start:
                    group.memory[table[at // 64]][at % 64] = expected[at + 1]
                assert group.memory[table[at // 64]][at % 64] == expected[at + 1]

    def check_owners(self):
        holders = [*self.scheduler.running.values(), *(prefix.allocation for prefix in self.scheduler.prefixes)]
        assert self.cache._slots._owners == Counter(
            [0, *(slot for each in holders for slot in each.snapshots.values())]
        )
        assert self.cache._allocators[1]._owners == Counter(
            block for each in holders for block in each.tables[1] if block >= 0
        )

    def cost_of(self, *prompts):
        before = self.computed
        for prompt in prompts:
            self.add(prompt)
        self.finish()
        return self.computed - before

    def finish(self):
        while self.left:
            self.step()


MESSAGES = st.tuples(st.integers(6, 7), st.sampled_from([3, 40, 64, 110])).map(lambda each: [each[0]] * each[1] + [END])
PROMPTS = st.lists(MESSAGES, min_size=1, max_size=3).map(lambda messages: list(itertools.chain(*messages, [8])))
ARRIVALS = st.tuples(st.just("add"), PROMPTS, st.integers(1, 30), st.integers(0, 5))
EVENTS = st.one_of(ARRIVALS, st.tuples(st.sampled_from(["step", "cancel"]), st.integers(0, 12)))


@settings(max_examples=60)
@given(
    st.integers(6, 30),
    st.sampled_from([18, 40]),
    st.booleans(),
    st.sampled_from([20, 512]),
    st.lists(EVENTS, min_size=8, max_size=40),
)
def test_every_step_starts_from_the_right_state_and_window(blocks, slots, is_recurrent, step_tokens, events):
    simulation = Simulation(blocks, slots, is_recurrent=is_recurrent, step_tokens=step_tokens)
    for kind, *details in events:
        if kind == "add":
            simulation.add(*details)
        elif kind == "cancel" and simulation.left:
            simulation.cancel(list(simulation.left)[details[0] % len(simulation.left)])
        for _ in range(details[0] if kind == "step" else 0):
            if simulation.left:
                simulation.step()
    simulation.finish()


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_large_step_gets_all_its_window_and_spares_other_snapshots(is_recurrent):
    simulation = Simulation(200, 24, is_recurrent=is_recurrent, step_tokens=4096)
    chat = [*[6] * 100, END, *[7] * 100, END, 8]
    simulation.cost_of(chat)
    request = simulation.add([7] * 5000)
    simulation.step()
    assert request.cached == 4096
    assert len(simulation.scheduler.running[request].snapshots) <= 3
    simulation.finish()
    assert simulation.cost_of(chat) == 1


def test_more_requests_than_slots_wait_their_turn():
    simulation = Simulation(100, 18, is_recurrent=True)
    for first in range(10, 50):
        simulation.add([first] * 9, 5, 3)
    simulation.finish()
    assert not simulation.scheduler.requests


def test_prompts_that_arrive_together_compute_what_they_share_once():
    prompts = [[7] * 320 + [own] * 10 for own in range(10, 14)]
    assert Simulation(100, 100, is_recurrent=True).cost_of(*prompts) == 320 + 4 * 10


def test_where_prompts_have_parted_once_the_next_resumes():
    simulation = Simulation(100, 100, is_recurrent=True)
    assert [simulation.cost_of([7] * 300 + [own] * 50) for own in (10, 11, 12)] == [350, 350, 350 - 256]


def test_an_edit_anywhere_costs_little_more_than_what_follows_it():
    for at in (19990, 19000, 15000, 9000):
        simulation = Simulation(700, 100, is_recurrent=True)
        simulation.cost_of([7] * 20000)
        assert simulation.cache.used_slots <= 10
        assert simulation.cost_of([7] * at + [8] * (20000 - at)) <= 2.5 * (20000 - at) + 512


def test_finished_sequences_stay_within_the_budget():
    simulation = Simulation(700, 24, is_recurrent=True)
    for first in range(10, 30):
        simulation.cost_of([first] * 100 + [END] + [6] * 100)
        assert simulation.cache.used_slots <= 13
    assert simulation.cost_of([28] * 100 + [END, 8]) == 1


def test_the_system_prompt_and_the_users_turn_outlive_any_number_of_steps_in_few_slots():
    simulation = Simulation(900, 24, is_recurrent=True)
    system, question = [7] * 300 + [END], [6] * 100 + [END]
    turn_ends = len(system), len(system + question)
    prompt = system + question

    def cost(prompt):
        before = simulation.computed
        simulation.add([*prompt, 8, 9], turn_ends=turn_ends)  # The template opens each reply in its own way.
        simulation.finish()
        return simulation.computed - before

    cost(prompt)
    for step in range(60):
        prompt = [*prompt, *[10 + step] * 50, END, *[10] * 90, END]
        assert cost(prompt) == 142 + 2
    assert (cost([*system, *question, 4, END]), cost([*system, 4, END])) == (4, 4)


def test_a_reply_that_is_rewritten_resumes_from_the_end_of_its_reasoning_or_within_a_block_of_its_end():
    simulation = Simulation(100, 100, is_recurrent=True)
    request = simulation.add([7] * 10, 1500)
    while len(request.tokens) < 201:
        simulation.step()
    request.tokens[200] = END
    simulation.finish()
    assert simulation.cost_of([*request.tokens[:203], 8]) == 3
    assert simulation.cost_of([*request.tokens[:-5], 8]) <= 64


def test_a_busy_conversation_does_not_evict_an_idle_one():
    simulation = Simulation(900, 24, is_recurrent=True)
    idle, busy = [6] * 200 + [END], [7] * 200 + [END]
    simulation.cost_of([*idle, 8, 9])
    for step in range(40):
        simulation.cost_of([*(busy := [*busy, *[10 + step] * 30, END]), 8, 9])
    assert simulation.cost_of([*idle, 4]) == 1
