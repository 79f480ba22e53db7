"""Constrained decoding with llguidance, which computes the mask of tokens that a grammar allows next."""

import copy
import functools
import json
import sys
from collections.abc import Callable, Collection

import llguidance
import numpy as np
import numpy.typing as npt

from ktiree.errors import ArgumentError, CheckpointError
from ktiree.runtime.process import run_on_large_stack
from ktiree.text.grammar import OutputSpec, split_at_special_tokens
from ktiree.text.loosening import enforceable_tools
from ktiree.text.sandbox import Sandbox
from ktiree.text.tokenizer import Tokenizer
from ktiree.text.tools import Tool

_MAX_REASON_LENGTH = 500
_TRIAL_SECONDS, _TRIAL_STACK_BYTES = 3, 2**23
_GRAMMAR_CACHE_SIZE = 16
# sglang-kt requires llguidance 0.7, which lacks this option.
_QUIET_ERRORS = {"verbose_errors": False} if hasattr(llguidance.LLParserLimits, "verbose_errors") else {}
_sandbox = Sandbox()  # Separate from the templates' sandbox, so that a costly schema blocks no chat.


class GrammarCompiler:
    """Holds llguidance's index of a vocabulary, which takes about a second to make."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        if not (ends := sorted(token for token in end_tokens if 0 <= token < vocab_size)):
            raise CheckpointError("this model has no end token, without which it cannot follow a schema")
        size = max(vocab_size, tokenizer.backend.get_vocab_size())
        try:
            self._index = llguidance.LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=ends[0])
        except ValueError as error:
            raise CheckpointError(f"a schema cannot be enforced with this model's tokenizer: {error}") from None
        self._ends = ends
        added = tokenizer.added_tokens.items()
        self.special_tokens = {token.content: id for id, token in added if self._index.is_special_token(id)}
        self._compiled = functools.lru_cache(_GRAMMAR_CACHE_SIZE)(self._compile)
        self._loosened: dict[str, dict[str, Tool]] = {}  # Agents send the same tools with each request.

    def compile(self, grammar: str) -> "GrammarConstraint":
        """Returns a new constraint for a grammar. Requests with equal grammars share one compilation."""
        return GrammarConstraint(functools.partial(self._compiled, sys.intern(grammar)), self._ends)

    def compile_loosening(
        self, write: Callable[[OutputSpec], str], spec: OutputSpec, *, keeps_strict: bool
    ) -> "GrammarConstraint":
        """Compiles the grammar that `write` generates, loosening the tools' schemas as far as necessary."""
        schemas = json.dumps(
            [keeps_strict, {name: (tool.parameters, tool.is_strict) for name, tool in spec.tools.items()}]
        )
        if (tools := self._loosened.get(schemas)) is None:
            try:
                return self.compile(write(spec))
            except ArgumentError:
                if not spec.tools:
                    raise
            tools = enforceable_tools(
                spec.tools, lambda one: self._compile(write(OutputSpec(None, one))), keeps_strict=keeps_strict
            )
            self._loosened = dict(list(self._loosened.items())[-_GRAMMAR_CACHE_SIZE:]) | {schemas: tools}
        return self.compile(write(spec._replace(tools=tools)))

    def tokens_of(self, text: str) -> list[int]:
        """Returns tokens that spell a text as a grammar expects it, with nothing added before them."""
        tokens: list[int] = []
        for piece in split_at_special_tokens(text, self.special_tokens):
            special = self.special_tokens.get(piece)
            tokens += self._index.greedy_tokenize(piece) if special is None else [special]
        return tokens

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        """Compiles a grammar after a trial in the sandbox, since some schemas hang llguidance or overflow its stack."""
        _ask_sandbox("try", grammar=grammar, stack_bytes=_TRIAL_STACK_BYTES)
        limits = llguidance.LLParserLimits(**_QUIET_ERRORS)
        make = functools.partial(llguidance.LLMatcher, self._index, grammar, log_level=0, limits=limits)
        return _checked(run_on_large_stack(make, 4 * _TRIAL_STACK_BYTES))


class GrammarConstraint:
    """One reply's state in a grammar. It copies the shared matcher only when the reply begins."""

    def __init__(self, compile: Callable[[], llguidance.LLMatcher], ends: list[int]) -> None:
        # The matcher knows only the first end token, since llguidance 0.7 accepts just one.
        self._compile, self._ends = compile, ends
        self._compiled: llguidance.LLMatcher | None = compile()

    def restart(self) -> None:
        vars(self).pop("_matcher", None)

    def copy(self) -> "GrammarConstraint":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def release(self) -> None:
        """Frees the compiled grammar while a request waits in a long queue. It is compiled again when needed."""
        self._compiled = None

    @property
    def is_complete(self) -> bool:
        """Tells whether the grammar allows no further token."""
        return self._matcher.is_stopped()

    @property
    def is_accepting(self) -> bool:
        """Tells whether the grammar could end here."""
        return self._matcher.is_accepting()

    @property
    def has_failed(self) -> bool:
        return self._matcher.is_error()

    def fill_mask(self, mask: npt.NDArray[np.int32]) -> None:
        """Fills the token bitmask. On failure it allows an end token and `advance` raises, so other rows go on."""
        mask[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(mask))
        if self._matcher.is_accepting():
            for token in self._ends:
                mask.view(np.uint32)[token // 32] |= 1 << token % 32

    def advance(self, token: int) -> None:
        is_end = token in self._ends and self._matcher.is_accepting()
        self._matcher.consume_token(self._ends[0] if is_end else token)
        _checked(self._matcher)

    @functools.cached_property
    def _matcher(self) -> llguidance.LLMatcher:
        return (self._compiled or self._compile()).deep_copy()


@functools.lru_cache(_GRAMMAR_CACHE_SIZE)
def as_lark(grammar: str) -> str:
    """Converts a grammar in llama.cpp's GBNF to Lark. One that is in Lark already stays as it is."""
    return _ask_sandbox("convert", grammar=grammar)


def _ask_sandbox(task: str, **arguments: object) -> str:
    kind, text = _sandbox.ask(task, _TRIAL_SECONDS, **arguments)
    if kind == "failed":
        raise ArgumentError(f"the grammar is neither GBNF nor Lark: {text}")
    if kind != "text":
        raise ArgumentError(
            f"the schema is too complex to compile within {_TRIAL_SECONDS} seconds and the limits on memory"
        )
    return text


def _checked(matcher: llguidance.LLMatcher) -> llguidance.LLMatcher:
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2]
        raise ArgumentError(f"the schema cannot be enforced: {reason[:_MAX_REASON_LENGTH]}")
    return matcher
