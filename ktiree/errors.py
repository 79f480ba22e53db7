"""The exceptions and warnings that ktiree gives for a user's mistakes."""

import warnings

_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\t\n"}


def printable(text: str) -> str:
    """Spells out the control characters, which a terminal would obey."""
    return text.translate(_CONTROLS)


def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=2)


class Error(Exception):
    """The base of every error that ktiree raises on purpose."""

    def __str__(self) -> str:
        return printable(super().__str__())  # Messages quote untrusted files.


class ArgumentError(Error, ValueError):
    """An argument has the wrong type, shape or value."""


class ContextError(ArgumentError):
    """A prompt has more tokens than the context holds."""


class CheckpointError(Error):
    """A model's files are missing, damaged, or need a feature that ktiree lacks."""


class HubError(CheckpointError):
    """The hub could not be reached, or refused a request."""


class CacheFullError(Error):
    """A KV cache has no room for more tokens. Nothing was stored."""
