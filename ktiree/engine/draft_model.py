"""A smaller model as the source of drafts."""

from concurrent.futures import Future

from ktiree.engine.generation import Generation
from ktiree.engine.loop import Engine
from ktiree.errors import Error
from ktiree.ops.sampling import Sampler


class DraftModel:
    """Proposes what a smaller model would say. It finds its earlier tokens in its cache, as any prompt does."""

    probe_interval = 32

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        """`vocabulary` is that of the model that it drafts for, which may be padded less."""
        self._engine, self._vocabulary = engine, vocabulary
        self._sampler = Sampler(runtime=engine.runner.execution, temperature=0)

    def propose(self, tokens: list[int], count: int) -> Future[list[int]]:
        job = _Proposal(tokens, self._sampler, max(0, min(count, self._engine.context - len(tokens))), self._vocabulary)
        self._engine.submit(job)
        return job.result


class _Proposal(Generation):
    """Ends in a future, since one engine must never block on another: two models may draft for each other."""

    is_proposal = True

    def __init__(self, tokens: list[int], sampler: Sampler, count: int, vocabulary: int) -> None:
        super().__init__(tokens, sampler, count)
        self._vocabulary, self.result = vocabulary, Future[list[int]]()

    def end(self, failure: BaseException | None) -> None:
        super().end(failure)
        if failure:
            self.result.set_exception(Error(f"the draft model has failed: {failure}"))
        else:
            self.result.set_result([min(token, self._vocabulary - 1) for token in self.tokens[self.prompt_length :]])
