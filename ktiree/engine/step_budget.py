"""Shares a step's tokens, and its rows of logits, among the requests that could run."""

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from ktiree.engine.request import Request

_Request = TypeVar("_Request", bound=Request)


class StepBudget(Generic[_Request]):
    """Decoding requests get a token each, and take turns if they are too many.

    Of what is left, the shortest prompts get half, so that a long one does not hold them up. The rest goes to the
    oldest, so that it is not held up either.

    Attributes:
        shares: The tokens of each request that takes part.
        tokens: What remains of the step, as do the `rows`.
    """

    def __init__(self, tokens: int, rows: int, requests: Sequence[_Request], awaited: Mapping[_Request, int]) -> None:
        """`requests` are in the order of their arrival. Others wait for the first `awaited` tokens of some."""
        self.shares: dict[_Request, int] = {}
        self.tokens, self.rows = tokens, rows
        decoding = sorted((each for each in requests if each.pending == 1), key=lambda each: each.last_turn)
        prompts = [each for each in requests if each.pending > 1]
        if not prompts:
            self._hand_out(decoding, 0, 0)
            return
        self._hand_out(decoding, tokens // 2, rows // 4)
        shortest = sorted(prompts, key=lambda each: awaited.get(each, len(each.tokens)) - each.cached)
        self._hand_out(shortest, (self.tokens + 1) // 2, (self.rows + 1) // 2)
        self._hand_out([*prompts, *decoding], 0, 0)

    def _hand_out(self, requests: Sequence[_Request], kept_tokens: int, kept_rows: int) -> None:
        """Gives each request in turn all that it can use, but keeps so many tokens and rows back."""
        for request in requests:
            share, rows = self.shares.get(request, 0), self.rows - kept_rows
            more = min(request.pending - share, self.tokens - kept_tokens)
            # A request that may reach its last token needs one row.
            wanted_rows = min(more, rows) if request.scores_all else int(not share)
            if request.scores_all:
                more = wanted_rows
            if more > 0 and wanted_rows <= rows:
                self.shares[request] = share + more
                self.tokens -= more
                self.rows -= wanted_rows
