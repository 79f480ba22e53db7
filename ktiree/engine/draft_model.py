"""Speculative decoding with a smaller draft model."""

from concurrent.futures import Future

from ktiree.engine.generation import Generation
from ktiree.engine.loop import Engine, Handle
from ktiree.engine.speculation import completed
from ktiree.errors import Error
from ktiree.ops.sampling import Sampler


class DraftModel:
    """Proposes a smaller model's greedy continuation. Its prefix cache supplies the tokens of earlier proposals.

    A long prompt takes the draft model many steps. It prefills in the background, and proposes nothing meanwhile.
    """

    probe_interval = 32

    def __init__(self, engine: Engine, vocabulary: int, scope: str) -> None:
        """Takes the target model's `vocabulary` size, which may be padded less than the draft model's."""
        self._engine, self._vocabulary, self._scope = engine, vocabulary, scope
        self._sampler = Sampler(runtime=engine.runner.execution, temperature=0)
        self._latest: Handle | None = None  # Dropping it with the request cancels any work in the background.

    def propose(self, tokens: list[int], count: int) -> Future[list[int]]:
        if self._latest and not self._latest.job.has_ended:
            return completed([])
        count = max(0, min(count, self._engine.context - len(tokens)))
        job = _Proposal(tokens, self._sampler, count, self._vocabulary, self._scope)
        self._latest = Handle(self._engine, job)
        self._latest.resume()
        return job.result


class _Proposal(Generation):
    """A draft job. It resolves a future, so that two models that draft for each other cannot deadlock."""

    def __init__(self, tokens: list[int], sampler: Sampler, count: int, vocabulary: int, scope: str) -> None:
        super().__init__(tokens, sampler, count, scope=scope)
        self._vocabulary, self.result, self.is_proposal = vocabulary, Future[list[int]](), True
        self.reusable_tokens = len(tokens)  # Rejected drafts would only clutter the prefix cache.
        self.uses_prompt_cache = False  # Proposals are too frequent to save to disk.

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
            self.result.set_result([min(token, self._vocabulary - 1) for token in self.tokens[self.prompt_length :]])
