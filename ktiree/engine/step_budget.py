"""Divides a step's token budget, and its rows of logits, among the runnable requests."""

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from ktiree.engine.request import Request

_Request = TypeVar("_Request", bound=Request)


class StepBudget(Generic[_Request]):
    """Gives each decoding request one token, round-robin if there are too many, and the rest to chunked prefill.

    Half of the prefill tokens go to the shortest prompts, so that a long prompt does not block them. The other half
    goes to the oldest prompts, so that those do not starve.
    """

    def __init__(self, tokens: int, rows: int, requests: Sequence[_Request], awaited: Mapping[_Request, int]) -> None:
        """Takes `requests` in order of arrival. `awaited` has the lengths of prefixes that other requests wait for."""
        self.shares: dict[_Request, int] = {}  # The number of tokens of each scheduled request.
        self.tokens, self.rows = tokens, rows  # The unassigned part of the budget.
        decoding = sorted((each for each in requests if each.pending == 1), key=lambda each: each.last_scheduled)
        prompts = [each for each in requests if each.pending > 1]
        if not prompts:
            self._hand_out(decoding, 0, 0)
            return
        self._hand_out(decoding, tokens // 2, rows // 4)
        shortest = sorted(prompts, key=lambda each: awaited.get(each, len(each.tokens)) - each.cached)
        self._hand_out(shortest, (self.tokens + 1) // 2, (self.rows + 1) // 2)
        self._hand_out([*prompts, *decoding], 0, 0)

    def _hand_out(self, requests: Sequence[_Request], kept_tokens: int, kept_rows: int) -> None:
        """Gives each request in turn as much as it can use, but reserves `kept_tokens` and `kept_rows`."""
        for request in requests:
            share, rows = self.shares.get(request, 0), self.rows - kept_rows
            more = min(request.pending - share, self.tokens - kept_tokens)
            # A request that may reach its last token needs one row.
            wanted_rows = min(more, rows) if request.needs_all_logits else int(not share)
            if request.needs_all_logits:
                more = wanted_rows
            if more > 0 and wanted_rows <= rows:
                self.shares[request] = share + more
                self.tokens -= more
                self.rows -= wanted_rows
