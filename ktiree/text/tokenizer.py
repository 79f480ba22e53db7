"""Wraps the `tokenizers` library with limits and clear errors, since a checkpoint's tokenizer is untrusted."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers

from ktiree.errors import ArgumentError, CheckpointError, ContextError
from ktiree.text.byte_pairs import BYTE_OF_CHARACTER

MAX_TEXT_BYTES = 2**23  # About two million tokens. The library needs up to 200 bytes of memory for each.
MAX_TOKEN_IDS = 2**22
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PIECE = 2**16  # The characters that are counted at a time.
_TOKENS_PER_CUT = 16  # An upper bound on the extra tokens that splitting a text in two causes.


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        self.backend = backend

    @staticmethod
    def from_json(source: str, origin: object) -> "Tokenizer":
        with _as_checkpoint_error(f"{origin} is truncated or damaged"):
            backend = tokenizers.Tokenizer.from_str(source)
        # A tokenizer saved after training can still have these on.
        backend.no_truncation()
        backend.no_padding()
        return Tokenizer(backend)

    def to_json(self) -> str:
        # The library goes through every id up to the largest.
        if (largest := max(self.backend.get_vocab().values(), default=0)) >= MAX_TOKEN_IDS:
            raise CheckpointError(f"the model's tokenizer has the id {largest:,}, and the limit is {MAX_TOKEN_IDS:,}")
        return str(self.backend.to_str())

    @functools.cached_property
    def added_tokens(self) -> dict[int, Any]:
        """Returns the added tokens by id. These are matched in a text before the rest is split."""
        return dict(self.backend.get_added_tokens_decoder())

    def spelling(self, token: int) -> str | None:
        spelling: str | None = self.backend.id_to_token(token)
        return spelling

    def id_of(self, spelling: str) -> int | None:
        token: int | None = self.backend.token_to_id(spelling)
        return token

    def set_bos_token(self, spelling: str | None) -> None:
        """Makes this the only token that is added around a raw text."""
        added = [] if spelling is None else [{"id": "bos", "ids": [self.id_of(spelling)], "tokens": [spelling]}]
        template = "bos $A" if added else "$A"
        self.backend.post_processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=added)

    def encode(self, text: str, *, is_raw: bool, context: int | None = None) -> list[int]:
        """Tokenizes a text, adding the BOS token if it is raw. A text far beyond `context` tokens is refused early."""
        require_text(text)
        with _as_checkpoint_error("the model's tokenizer failed"):
            if context is None or len(text) <= max(context, _PIECE) or not self._exceeds(text, context):
                return list(self._encoding(text, is_raw).ids)
        raise ContextError(f"there are more tokens than the {context} that the context holds; shorten the input")

    def decode(self, tokens: Sequence[int]) -> str:
        try:
            return str(self.backend.decode(tokens, skip_special_tokens=False))
        except BaseException:
            with _as_checkpoint_error("the model's tokenizer failed"):  # Entering it for every token would cost time.
                raise

    def bytes_of(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text, which may be part of a character."""
        spelling = self.spelling(token) or ""
        if match := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(match[1])
        text = self.decode([token, token])[len(self.decode([token])) :]  # A text's first space may be dropped.
        is_partial = "\N{REPLACEMENT CHARACTER}" in self.decode([token]) and set(spelling) <= BYTE_OF_CHARACTER.keys()
        return bytes(map(BYTE_OF_CHARACTER.__getitem__, spelling)) if is_partial else text.encode()

    def _encoding(self, text: str, is_raw: bool) -> Any:
        """Encodes a long text as a batch, which releases the GIL for the engine, but starts a thread for each core."""
        if len(text) < _PIECE // 4:
            return self.backend.encode(text, add_special_tokens=is_raw)
        return self.backend.encode_batch_fast([text], add_special_tokens=is_raw)[0]

    def _exceeds(self, text: str, tokens: int) -> bool:
        pieces = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
        counts = (len(self._encoding(piece, False)) - _TOKENS_PER_CUT for piece in pieces)
        return any(total > tokens for total in itertools.accumulate(counts))


@functools.lru_cache(maxsize=256)
def any_marker(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a regex that matches the longest of the markers at a position."""
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


def require_text(text: str) -> None:
    try:
        is_too_long = len(text) > MAX_TEXT_BYTES or len(text.encode()) > MAX_TEXT_BYTES
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the prompt is not valid Unicode at character {error.start}") from None
    if is_too_long:
        raise ArgumentError(f"the prompt is longer than the limit of {MAX_TEXT_BYTES >> 20} MiB; shorten the input")


@contextlib.contextmanager
def _as_checkpoint_error(problem: str) -> Iterator[None]:
    """Reraises the library's errors as CheckpointError. They are plain `Exception`s, or Rust panics."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise CheckpointError(f"{problem}: {error}") from None
