"""Decodes tokens into text as they are generated."""

import itertools
from collections.abc import Sequence

from ktiree.text.tokenizer import BYTE_TOKEN, Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # Enough tokens to hold the whole of the last character.


class StreamingDecoder:
    """An incremental detokenizer, which returns text once no later token can change it or complete a stop string.

    The pieces, joined, are the decoding of the tokens, special ones included, up to the first stop string.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int], stop: Sequence[str]) -> None:
        """Starts decoding after the tokens `after`, which only determine whether the reply gets a leading space."""
        self._tokenizer, self._stop = tokenizer, stop
        self.stopped_by: str | None = None
        self._window = self._context(after)  # The last few tokens.
        self._settled = len(tokenizer.decode(self._window))  # The number of the window's characters already handled.
        self._held = ""  # What may be the start of a stop string.

    def read(self, token: int) -> str:
        if self._tokenizer.spelling(token) is None:  # Models pad their vocabularies.
            return ""
        self._window.append(token)
        if self._is_byte(token):
            return self._after_byte()
        text = self._tokenizer.decode(self._window)
        unsettled = int(text.endswith(_REPLACEMENT))  # It may be the first bytes of a character.
        piece = text[self._settled : len(text) - unsettled]
        if len(self._window) > 2 * _CONTEXT:
            del self._window[:-_CONTEXT]
            text = self._tokenizer.decode(self._window)
        self._settled = len(text) - unsettled
        return self._until_stop(piece)

    def finish(self) -> str:
        """Returns the text that is still held back."""
        return "" if self.stopped_by else self._until_stop(self._unsettled()) + self._held

    def _after_byte(self) -> str:
        """Holds back a run of fallback bytes unless it completes a stop string, as one later byte can spoil the run."""
        if self._stop:
            run = self._unsettled()
            if not run.endswith(_REPLACEMENT) and any(each in self._held + run for each in self._stop):
                return self._until_stop(run)
        return ""

    def _unsettled(self) -> str:
        return self._tokenizer.decode(self._window)[self._settled :]

    def _until_stop(self, piece: str) -> str:
        if not self._stop:
            return piece
        text = self._held + piece
        if found := [(text.find(each), each) for each in self._stop if each in text]:
            self._held, (at, self.stopped_by) = "", min(found)
            return text[:at]
        safe = next(at for at in range(len(text) + 1) if any(each.startswith(text[at:]) for each in self._stop))
        self._held = text[safe:]
        return text[:safe]

    def _context(self, after: Sequence[int]) -> list[int]:
        """Returns the last tokens of the preceding text, without fallback bytes, which would merge with the reply's."""
        if not after:
            return []
        usable = [token for token in after[-_CONTEXT:] if not self._is_byte(token)]
        return usable or [next(token for token in itertools.count() if not self._is_byte(token))]

    def _is_byte(self, token: int) -> bool:
        return bool(BYTE_TOKEN.fullmatch(self._tokenizer.spelling(token) or ""))
