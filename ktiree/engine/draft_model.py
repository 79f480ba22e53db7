"""Speculative decoding with a smaller draft model."""

from collections.abc import Callable
from concurrent.futures import Future

from ktiree.engine.generation import Generation
from ktiree.engine.loop import Engine, Handle
from ktiree.engine.speculation import completed
from ktiree.errors import Error
from ktiree.ops.guessing import Guesser


class DraftModel:
    """Proposes a smaller model's greedy continuation. Its prefix cache supplies the tokens of earlier proposals.

    A long prompt takes the draft model many steps. It prefills in the background, and proposes nothing meanwhile.
    """

    probe_interval = 32

    def __init__(self, engine: Engine, scope: str) -> None:
        self._engine, self._scope = engine, scope
        self._latest: Handle | None = None  # Dropping it with the request cancels any work in the background.

    def propose(self, tokens: list[int], count: int, new_guesser: Callable[[], Guesser]) -> Future[list[int]]:
        if self._latest and not self._latest.job.has_ended:
            return completed([])
        count = max(0, min(count, self._engine.context - len(tokens)))
        job = _Proposal(tokens, new_guesser(), count, self._scope)
        self._latest = Handle(self._engine, job)
        self._latest.resume()
        return job.result


class _Proposal(Generation):
    """A draft job. It resolves a future, so that two models that draft for each other cannot deadlock."""

    def __init__(self, tokens: list[int], guesser: Guesser, count: int, scope: str) -> None:
        super().__init__(tokens, guesser, count, scope=scope)
        self.result, self.is_proposal = Future[list[int]](), True
        self.reusable_tokens = len(tokens)  # Rejected drafts would only clutter the prefix cache.
        self.uses_prompt_cache = False  # Proposals are too frequent to save to disk.

    @property
    def first_sampler(self) -> None:
        """Its logits may have another width than its guesser, so it is not sampled with the batch."""

    def unblock_target(self) -> None:
        if not self.has_ended and self.cached < self.prompt_length:
            self.is_proposal = False
            self.result.set_result([])

    def end(self, failure: BaseException | None) -> None:
        super().end(failure)
        if self.result.done():
            return
        if failure:
            self.result.set_exception(Error(f"the draft model has failed: {failure}"))
        else:
            self.result.set_result(self.tokens[self.prompt_length :])
