"""Drafts with a model's own head, for all the requests of a step together.

A draft grows for as long as that raises its request's expected tokens per unit of time.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ktiree.engine.draft_policy import DraftCosts, HeadRequest
from ktiree.engine.generation import Generation, Job
from ktiree.engine.head_runner import Chain, HeadRunner
from ktiree.engine.scheduler import Scheduler
from ktiree.engine.step_arguments import Segment
from ktiree.kvcache.states import MAX_DRAFTING
from ktiree.ops.guessing import Guesser
from ktiree.tables.layouts import PADDING

_CONTEXT_UNIT = 4096  # Costs are measured apart for contexts of so many tokens, of twice as many, and so on.
_WORTH_TIMING = 0.5  # A guess with a lower chance is not verified just to time a step.


@dataclass
class _Draft:
    job: Generation
    request: HeadRequest
    guesser: Guesser
    chain: Chain
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # That all of them are accepted.
    expected_tokens: float = 1.0  # That the next step will give.
    cost: float = 1.0  # Of that step and the guesses, as in `DraftCosts`.

    def gains_by(self, chance: float, cost: float) -> bool:
        """Tells whether one more token pays, if it has this chance and this cost."""
        return self.chance * chance * self.cost > self.expected_tokens * cost


class HeadDrafter:
    def __init__(self) -> None:
        self._costs: dict[tuple[int, int], DraftCosts] = {}

    def draft(
        self,
        head: HeadRunner,
        scheduler: Scheduler[Job],
        step: Sequence[tuple[Job, Segment]],
        step_seconds: float,
    ) -> None:
        """Sets the `draft` of the jobs that a step has just advanced."""
        decoding = [job for job, segment in step if segment.rows and isinstance(job, Generation)]
        requests = {job: job.head_request for job in decoding if job.head_request and not job.is_done}
        for job, request in requests.items():
            request.observe(job.tokens)
        if not requests or len(decoding) > MAX_DRAFTING:
            return
        context = sum(job.cached for job in decoding) // len(decoding) // _CONTEXT_UNIT
        key = (len(decoding) - 1).bit_length(), context.bit_length()
        costs = self._costs[key] = self._costs.get(key) or DraftCosts(len(decoding))
        if all(segment.rows == len(segment.tokens) and segment.is_generated for _, segment in step):
            costs.add_step(len(step), sum(segment.rows - 1 for _, segment in step), step_seconds)
            if costs.wants_plain_step:
                return
        drafts = []
        for index, (job, request) in enumerate(requests.items()):
            if job.room_for_draft and _is_worth_a_guess(request, costs):
                chain = head.begin(scheduler.running[job], job.cached, job.tokens[-1], index)
                drafts.append(_Draft(job, request, job.new_guesser(), chain))
        growing = drafts
        while growing:
            growing = _extended(head, growing, costs)
            growing = [each for each in growing if scheduler.reserve(each.job, head.place_of(each.chain), 1)]
        for each in drafts:
            if each.job.draft[: len(each.tokens)] != each.tokens:  # Prompt lookup may carry the head's draft on.
                each.job.draft = each.tokens


def _is_worth_a_guess(request: HeadRequest, costs: DraftCosts) -> bool:
    is_timed = costs.wants_draft and request.acceptance > _WORTH_TIMING
    return request.acceptance > costs.token + costs.head or is_timed or (request.is_probe_due and costs.may_pay)


def _extended(head: HeadRunner, drafts: list[_Draft], costs: DraftCosts) -> list[_Draft]:
    """Guesses one more token for each draft, and returns the drafts that should grow further."""
    start = time.perf_counter()
    groups = np.flatnonzero(np.logical_or.reduce([each.request.groups for each in drafts]))
    logits, hidden_states = head.run([each.chain for each in drafts], groups)
    token_cost, head_cost, growing = costs.token, costs.head, []
    for each, row, hidden_state in zip(drafts, logits, hidden_states, strict=True):
        if len(drafts) > 1:  # A request's guesses must not show which tokens another one holds.
            row.reshape(-1, PADDING)[~each.request.groups[groups]] = -np.inf
        if not (guess := each.guesser.guess(row, groups)):
            continue
        each.request.record(guess)
        each.cost += head_cost
        chance = each.request.chance_of(guess)
        is_timed = costs.wants_draft and not each.tokens and chance > _WORTH_TIMING
        if each.job.ends_at(guess.token) or not (is_timed or each.gains_by(chance, token_cost)):
            continue
        each.tokens.append(each.guesser.record(guess.token))
        each.chance *= chance
        each.expected_tokens, each.cost = each.expected_tokens + each.chance, each.cost + token_cost
        each.chain = each.chain._replace(tokens=[*each.chain.tokens, guess.token], hidden_state=hidden_state)
        has_room = len(each.tokens) < min(each.request.max_length, each.job.room_for_draft)
        if has_room and each.gains_by(each.request.acceptance, token_cost + head_cost):
            growing.append(each)
    costs.add_guesses(len(drafts), time.perf_counter() - start)
    return growing
