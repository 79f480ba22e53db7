"""A model's text interface: its tokenizer, chat template, special tokens and default sampling settings."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ktiree.errors import ArgumentError, CheckpointError
from ktiree.runtime.process import new_lock
from ktiree.text.chats import Chat
from ktiree.text.grammar import ReasoningState
from ktiree.text.markers import MarkerGuard
from ktiree.text.renderer import ChatRenderer
from ktiree.text.reply_formats import ReplyFormat, format_of
from ktiree.text.streaming import StreamingDecoder
from ktiree.text.tokenizer import Tokenizer
from ktiree.text.vocabulary import ADDED_TURN_ENDS, TURN_ENDS, Vocabulary
from ktiree.utils import arguments

if TYPE_CHECKING:
    from ktiree.text.constraint import GrammarCompiler

_PROMPT_END = 32  # Enough tokens to spell a marker.
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SAMPLING_BOUNDS = {"temperature": (0, 1e6), "top_k": (0, 2**31 - 1), "top_p": (0, 1), "min_p": (0, 1)}
_PENALTY_BOUNDS = {"repetition_penalty": (1e-3, 1e3), "frequency_penalty": (-1e6, 1e6), "presence_penalty": (-1e6, 1e6)}


class TextCodec:
    """Encodes prompts and chats, and creates streaming decoders and the grammar compiler."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._grammars: GrammarCompiler | None = None
        self._grammars_lock = new_lock()

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._vocabulary.tokenizer, str):
            raise CheckpointError(self._vocabulary.tokenizer)
        return self._vocabulary.tokenizer

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """Returns the end tokens that the checkpoint lists, and any other well-known ones in its vocabulary."""
        id_of = self.tokenizer.id_of
        names = set(TURN_ENDS)
        names |= {name for name in ADDED_TURN_ENDS if id_of(name) in self.tokenizer.added_tokens}
        if id_of("<|return|>") is not None:
            names.remove("<|end|>")  # In gpt-oss's format it ends one of a turn's messages.
        ends = [*self._vocabulary.end_tokens, self._special_id("eos_token"), *map(id_of, names)]
        return frozenset(token for token in ends if isinstance(token, int))

    @property
    def message_ends(self) -> frozenset[int]:
        """Returns the tokens that end a message in a chat, or none if the model has no tokenizer."""
        if isinstance(self._vocabulary.tokenizer, str):
            return frozenset()
        return self.end_tokens | {token for token in map(self.tokenizer.id_of, TURN_ENDS) if token is not None}

    @property
    def reasoning_ends(self) -> frozenset[int]:
        """Returns a set with the token that ends a reply's reasoning, if the model has one."""
        if isinstance(self._vocabulary.tokenizer, str) or self._vocabulary.chat_template is None:
            return frozenset()
        reasoning = self.reply_format.reasoning
        token = self.tokenizer.id_of(reasoning.close) if reasoning else None
        return frozenset(() if token is None else [token])

    @functools.cached_property
    def default_sampling(self) -> dict[str, Any]:
        """Returns the generation config's sampling settings. Only `do_sample: false` asks for greedy decoding."""
        generation = self._vocabulary.generation
        samples = generation.get("do_sample")
        if samples not in (None, True, False):
            raise CheckpointError(f"the model's generation config has do_sample = {samples!r}, not true or false")
        is_greedy = samples is not None and not samples
        settings: dict[str, Any] = {}
        for name, bounds in (_PENALTY_BOUNDS if is_greedy else _SAMPLING_BOUNDS | _PENALTY_BOUNDS).items():
            if generation.get(name) is None or (name == "top_k" and generation[name] == -1):
                continue
            try:
                value = arguments.real(name, generation[name], *bounds)
            except ArgumentError as error:
                raise CheckpointError(f"the model's generation config cannot be followed: {error}") from None
            settings[name] = int(value) if name == "top_k" else value
        return {"temperature": 1.0} | settings if samples else settings

    @property
    def defaults_to_greedy(self) -> bool:
        return self._vocabulary.generation.get("do_sample") not in (None, True)

    def encode_prompt(self, prompt: object, context: int | None = None) -> list[int]:
        """Tokenizes a raw prompt, parsing special tokens. With `context`, a far too long text is refused early."""
        if not isinstance(prompt, str):
            raise ArgumentError(f"a prompt must be a string or token ids, not {type(prompt).__name__}")
        return self.tokenizer.encode(prompt, is_raw=True, context=context)

    def empty_prompt(self) -> list[int]:
        if (beginning := self._special_id("bos_token")) is None:
            raise ArgumentError("the prompt is empty, and this model has no token to begin a text with")
        return [beginning]

    def encode_chat(self, chat: Chat, context: int | None = None, reserved: str = "") -> list[int]:
        """Tokenizes a chat. Only the template and system, developer or assistant text can produce special tokens."""
        if tokens := self._guard.encode(chat, self._renderer.render, context, reserved):
            return tokens
        raise CheckpointError("the model's chat template made no text of these messages")

    def render_chat(self, chat: Chat) -> str:
        """Returns a chat's text, in which anyone's markers look genuine. It is not for a model to read."""
        return self._renderer.render(chat)

    def template_has(self, word: str) -> bool:
        return word in self._template_source

    @functools.cached_property
    def reply_format(self) -> ReplyFormat:
        return format_of(self._template_source)

    def reasoning_after(self, prompt: Sequence[int]) -> ReasoningState:
        """Returns the reasoning state after a prompt. Templates open reasoning to force it, and close it to skip it."""
        reasoning, end = self.reply_format.reasoning, self.tokenizer.decode(prompt[-_PROMPT_END:]).rstrip()
        if reasoning and end.endswith(reasoning.open):
            return "begun"
        # A model whose template and tokens never show the marker was not taught to close it.
        is_taught = reasoning and (self.template_has(reasoning.close) or self.tokenizer.id_of(reasoning.close))
        return "allowed" if reasoning and is_taught and not end.endswith(reasoning.close) else "over"

    def grammars(self, vocab_size: int) -> "GrammarCompiler":
        from ktiree.text.constraint import GrammarCompiler  # Most programs never need llguidance.

        with self._grammars_lock:
            if self._grammars is None:
                self._grammars = GrammarCompiler(self.tokenizer, vocab_size, self.end_tokens)
        return self._grammars

    def nearest_effort(self, effort: str) -> str:
        """Returns the reasoning effort that is nearest to an API's among those that the template knows, if any."""
        lines = " ".join(line for line in self._template_source.splitlines() if "effort" in line)
        known = self.reply_format.efforts or [each for each in _EFFORTS if re.search(f"['\"]{each}['\"]", lines)]
        # A template that names only one effort, or only high ones, does less for any other word.
        has_low = any(each in known for each in ("minimal", "low"))
        if effort not in _EFFORTS or not known or (not has_low and _EFFORTS.index(effort) < _EFFORTS.index("xhigh")):
            return effort
        return min(reversed(known), key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)))

    def with_own_switch(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Adds what `enable_thinking` says to a template's variables, if the template has another word for it."""
        thinks = arguments.get("enable_thinking")
        if (
            thinks is None
            or self._vocabulary.chat_template is None
            or not (switch := self.reply_format.thinking_switch)
        ):
            return arguments
        name, off, on = switch
        return {name: on} | arguments if thinks else arguments | {name: off}

    def streaming_decoder(self, after: Sequence[int] = (), stop: Sequence[str] = ()) -> StreamingDecoder:
        begins_text = list(after[:2]) == [self._special_id("bos_token")]
        return StreamingDecoder(self.tokenizer, () if begins_text else after, stop)

    def shares_tokens_with(self, other: "TextCodec") -> bool:
        return self._tokens_hash == other._tokens_hash

    @functools.cached_property
    def _tokens_hash(self) -> int:
        return hash(frozenset(self.tokenizer.backend.get_vocab(with_added_tokens=False).items()))

    @functools.cached_property
    def _guard(self) -> MarkerGuard:
        return MarkerGuard(self.tokenizer, self._template_source)

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._template_source, self._vocabulary.special_tokens)

    @property
    def _template_source(self) -> str:
        if self._vocabulary.chat_template is None:
            raise CheckpointError("this model has no chat template; continue raw text with generate(), or --raw")
        return self._vocabulary.chat_template

    def _special_id(self, role: str) -> int | None:
        spelling = self._vocabulary.special_tokens.get(role)
        return self.tokenizer.id_of(spelling) if spelling else None
