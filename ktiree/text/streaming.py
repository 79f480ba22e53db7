"""Decodes tokens into text as they are generated."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class StreamingDecoder:
    """Gives text as soon as it is made of whole characters, and can no longer become a stop string."""

    def __init__(self, tokenizer: Any, after: Sequence[int], stop: Sequence[str]) -> None:
        """`after` decides on a leading space."""
        self._tokenizer, self._stop, self._held, self.stopped = tokenizer, stop, "", False
        self._stream = _stream_after(tokenizer, after[-8:])  # Enough to hold the whole of the last character.

    def read(self, token: int) -> str:
        try:
            piece = self._stream.step(self._tokenizer, token) or ""
        except Exception:  # A stray byte can change how a byte-fallback tokenizer reads earlier ones.
            self._stream = _stream_after(self._tokenizer, [token])  # So that the token keeps its leading space.
            piece = "\N{REPLACEMENT CHARACTER}" + (self._stream.step(self._tokenizer, token) or "")
        if not self._stop:
            return piece
        text = self._held + piece
        if found := [text.find(each) for each in self._stop if each in text]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        safe = next(at for at in range(len(text) + 1) if any(each.startswith(text[at:]) for each in self._stop))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        return self._held


def _stream_after(tokenizer: Any, tokens: Sequence[int]) -> Any:
    stream = DecodeStream(skip_special_tokens=True)
    for token in tokens:
        stream.step(tokenizer, token)
    return stream
