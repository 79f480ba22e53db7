"""Masks the sampler's tokens to enforce a grammar, a tool call's schema or a reasoning budget."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from ktiree.errors import ArgumentError, CheckpointError, warn
from ktiree.text.codec import TextCodec
from ktiree.text.grammar import OutputSpec, grammar_of, grammar_of_calls
from ktiree.text.reply_parser import ReplyParser

if TYPE_CHECKING:
    from ktiree.text.constraint import GrammarConstraint


class ReplyRules(NamedTuple):
    """The constraints on one reply."""

    whole: OutputSpec | None  # Constrains the whole reply.
    calls: OutputSpec | None  # Otherwise, constrains each tool call once the model has begun it.
    reasoning_budget: int | None  # In tokens.


class ReplyGuide:
    """Follows one reply token by token, on the engine's thread. Free text needs no mask, and so costs little."""

    def __init__(
        self,
        text: TextCodec,
        vocab_size: int,
        rules: ReplyRules,
        grammar: "GrammarConstraint | None",
        is_reasoning: bool,
    ) -> None:
        self._text, self._vocab_size, self._rules, self._grammar = text, vocab_size, rules, grammar
        self.constrains_whole_reply = self._is_masking = rules.whole is not None
        self._has_made_its_call = False
        self._parser = self._new_parser(is_reasoning) if rules.calls or rules.reasoning_budget is not None else None
        self._decoder = text.streaming_decoder()
        self._reasoning_tokens = self._closings = 0
        self._forced = collections.deque[int]()
        self._enforce_budget()

    @property
    def is_complete(self) -> bool:
        """Tells whether the rules allow no further token."""
        return self._grammar.is_complete if self._grammar and self.constrains_whole_reply else self._has_made_its_call

    def release(self) -> None:
        """Frees the compiled grammar while a request waits in a long queue."""
        if self._grammar:
            self._grammar.release()

    def fill_mask(self, mask: npt.NDArray[np.int32]) -> bool:
        if self._grammar and self._is_masking:
            self._grammar.fill_mask(mask)
            self._is_masking = self.constrains_whole_reply or not self._grammar.has_failed
        if self._forced:
            words, (word, bit) = mask.view(np.uint32), divmod(self._forced[0], 32)
            if not self._is_masking or words[word] >> bit & 1:
                words[:], words[word] = 0, 1 << bit
                return True
            self._forced.clear()  # The grammar does not allow the forced token here. The next step tries again.
        return self._is_masking

    def advance(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        if self._grammar and self.constrains_whole_reply:
            self._grammar.advance(token)
        if not self._parser:
            return
        self._reasoning_tokens += self._parser.is_reasoning
        piece = self._decoder.read(token)
        if self._is_masking and not self.constrains_whole_reply:
            self._follow_call([token])
            return
        self._parser.read(piece)
        self._enforce_budget()
        # Bare JSON may be an answer as well as a call.
        if self._grammar and self._rules.calls and (begun := self._parser.held) and not begun.startswith("{"):
            self._grammar.restart()
            self._parser = self._new_parser(is_reasoning=False)
            self._follow_call(self._text.grammars(self._vocab_size).tokens_of(begun))

    def fork(self) -> "_Lookahead | None":
        grammar = self._grammar.copy() if self._grammar and self._is_masking else None
        return (
            _Lookahead(grammar, self._forced.copy(), self.constrains_whole_reply) if grammar or self._forced else None
        )

    def _follow_call(self, tokens: Sequence[int]) -> None:
        """Advances a call's grammar. If the opening marker's last token already violates it, the call is left free."""
        assert self._grammar and self._rules.calls
        self._is_masking = False
        with contextlib.suppress(ArgumentError):
            for token in tokens:
                self._grammar.advance(token)
            self._is_masking = not self._grammar.is_accepting
            self._has_made_its_call = not (self._is_masking or self._rules.calls.is_parallel)

    def _enforce_budget(self) -> None:
        budget = self._rules.reasoning_budget
        if budget is None or self._reasoning_tokens < budget or self._forced:
            return
        reply_format = self._text.reply_format
        if self._parser and self._parser.is_reasoning and (reasoning := reply_format.reasoning):
            # If the model has started reasoning again, also force the start of its answer.
            ending = reasoning.close + reasoning.before_answer + (reply_format.before_text if self._closings else "")
            self._forced.extend(self._text.grammars(self._vocab_size).tokens_of(ending))
            self._closings += 1

    def _new_parser(self, is_reasoning: bool) -> ReplyParser:
        tools = self._rules.calls.tools if self._rules.calls else {}
        return ReplyParser(self._text.reply_format, tools, is_reasoning=is_reasoning)


class _Lookahead:
    """Masks draft tokens as its guide would, up to the end of the present grammar. It reads no text."""

    def __init__(self, grammar: "GrammarConstraint | None", forced: collections.deque[int], is_whole: bool) -> None:
        self._grammar, self._forced, self._is_whole = grammar, forced, is_whole

    def fill_mask(self, mask: npt.NDArray[np.int32]) -> bool:
        if self._forced:
            mask[:], mask.view(np.uint32)[self._forced[0] // 32] = 0, 1 << self._forced[0] % 32
        elif self._grammar:
            self._grammar.fill_mask(mask)
        return bool(self._forced or self._grammar)

    def advance(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        try:
            if self._grammar:
                self._grammar.advance(token)
        except ArgumentError:  # The guide will meet the same failure, and report it.
            self._grammar = None
        if self._grammar and not self._is_whole and self._grammar.is_accepting:
            self._grammar = None

    def fork(self) -> "_Lookahead":
        return _Lookahead(self._grammar and self._grammar.copy(), self._forced.copy(), self._is_whole)


def guide_for(
    text: TextCodec, vocab_size: int, chat_prompt: Sequence[int] | None, rules: ReplyRules
) -> ReplyGuide | None:
    """Returns the guide for a reply to a chat or to raw text, or None if the reply is unconstrained."""
    if rules == (None, None, None):
        return None
    state = text.reasoning_after(chat_prompt) if chat_prompt else "over"
    grammar = None
    if spec := rules.whole:
        from ktiree.text.constraint import as_lark

        compiler, reply_format = text.grammars(vocab_size), text.reply_format if chat_prompt else None
        spec = spec._replace(grammar=spec.grammar and as_lark(spec.grammar))
        write = functools.partial(
            grammar_of, reply_format=reply_format, state=state, special_tokens=compiler.special_tokens
        )
        grammar = compiler.compile_loosening(write, spec, keeps_strict=True)
    elif spec := rules.calls:
        try:
            compiler = text.grammars(vocab_size)
            write = functools.partial(
                grammar_of_calls, calls=text.reply_format.calls, special_tokens=compiler.special_tokens
            )
            grammar = compiler.compile_loosening(write, spec, keeps_strict=False)
        except (ArgumentError, CheckpointError) as error:  # No call is demanded, so the reply can still be given.
            warn(f"calls are not held to their tools' schemas: {error}")
    if rules.reasoning_budget is not None:
        text.grammars(vocab_size)  # Builds the index now, so that the engine's thread does not have to.
    return ReplyGuide(text, vocab_size, rules, grammar, state == "begun")
