"""The exceptions that ktiree raises for a user's mistakes."""


class Error(Exception):
    """The base of every error that ktiree raises on purpose."""


class ArgumentError(Error, ValueError):
    """An argument has the wrong type, shape or value."""


class CheckpointError(Error):
    """A model's files are missing, damaged, or need a feature that ktiree lacks."""


class CacheFullError(Error):
    """A KV cache has no room for more tokens. Nothing was stored."""
