"""Follows a reply through a grammar with llguidance, which tells the tokens that may come next."""

import functools
from collections.abc import Collection

import llguidance
import numpy as np
import numpy.typing as npt

from ktiree.errors import ArgumentError, CheckpointError
from ktiree.runtime.process import on_large_stack
from ktiree.text.sandbox import Sandbox
from ktiree.text.tokenizer import Tokenizer

_LONGEST_REASON = 500
_TRIAL_SECONDS, _TRIAL_STACK_BYTES = 3, 2**23
# sglang-kt requires llguidance 0.7, which lacks this option.
_QUIET_ERRORS = {"verbose_errors": False} if hasattr(llguidance.LLParserLimits, "verbose_errors") else {}
_sandbox = Sandbox()  # Not that of the templates, so that a costly schema holds up no chat.


class GrammarCompiler:
    """Holds llguidance's index of a vocabulary, which takes about a second to make."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        """`vocabulary` is the number of the model's logits."""
        if not (ends := sorted(token for token in end_tokens if 0 <= token < vocabulary)):
            raise CheckpointError("this model has no end token, without which it cannot follow a schema")
        size = max(vocabulary, tokenizer.backend.get_vocab_size())
        try:
            self._index = llguidance.LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=ends[0])
        except ValueError as error:
            raise CheckpointError(f"a schema cannot be enforced with this model's tokenizer: {error}") from None
        self._ends = ends
        added = tokenizer.added_tokens.items()
        self.special_tokens = {token.content: id for id, token in added if self._index.is_special_token(id)}

    def compile(self, grammar: str) -> "GrammarConstraint":
        """Despite llguidance's limits, some schemas overflow its stack or take for ever. So each has a trial first."""
        _, status = _sandbox.ask("try", _TRIAL_SECONDS, grammar=grammar, stack_bytes=_TRIAL_STACK_BYTES)
        if status is not None:
            raise ArgumentError(
                f"the schema is too complex to compile within {_TRIAL_SECONDS} seconds and the limits on memory"
            )
        limits = llguidance.LLParserLimits(**_QUIET_ERRORS)
        make = functools.partial(llguidance.LLMatcher, self._index, grammar, log_level=0, limits=limits)
        return GrammarConstraint(on_large_stack(make, 4 * _TRIAL_STACK_BYTES), self._ends)


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, ends: list[int]) -> None:
        """The matcher knows only the first of the end tokens, since llguidance 0.7 takes no more."""
        self._matcher, self._ends = matcher, ends
        self._check()

    @property
    def is_complete(self) -> bool:
        """Nothing more may follow."""
        return self._matcher.is_stopped()

    def fill_mask(self, mask: npt.NDArray[np.int32]) -> None:
        """A failure allows one end token, and is raised by `advance`. So it leaves a batch's other rows alone."""
        mask[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(mask))
        if self._matcher.is_accepting():
            for token in self._ends:
                mask.view(np.uint32)[token // 32] |= 1 << token % 32

    def advance(self, token: int) -> None:
        is_end = token in self._ends and self._matcher.is_accepting()
        self._matcher.consume_token(self._ends[0] if is_end else token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2]
            raise ArgumentError(f"the schema cannot be enforced: {reason[:_LONGEST_REASON]}")
