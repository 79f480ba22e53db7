"""Reads Kimi's tokenizer: a tiktoken file of ranks, and the pattern that its remote code would supply."""

import base64
import binascii
from pathlib import Path
from typing import Any

from ktiree.checkpoints.small_files import read_text
from ktiree.errors import CheckpointError
from ktiree.text.byte_pairs import SPLITS, byte_pair_tokenizer, implied_merges, spelled
from ktiree.text.tokenizer import Tokenizer


def read_tiktoken(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """Builds the tokenizer from a tiktoken file and the `settings` of `tokenizer_config.json`."""
    from tokenizers import AddedToken

    try:
        lines = [line.split() for line in read_text(path).splitlines() if line.strip()]
        ranks = {spelled(base64.b64decode(token, validate=True)): int(rank) for token, rank in lines}
        if sorted(ranks.values()) != list(range(len(lines))) or not all(
            spelled(bytes([byte])) in ranks for byte in range(256)
        ):
            raise ValueError("it does not rank every byte, and each token once")
    except (ValueError, binascii.Error) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
    merges = implied_merges(sorted(ranks, key=ranks.__getitem__), ranks)
    try:
        added = {int(id): entry for id, entry in settings.get("added_tokens_decoder", {}).items()}
        if added and not len(ranks) == min(added) <= max(added) < len(ranks) + 2**16:
            raise ValueError(f"their ids do not follow the {len(ranks)} ranks")
        entries = [
            added.get(id, {"content": f"<|reserved_token_{id}|>"})
            for id in range(len(ranks), max(added, default=0) + 1)
        ]
        tokens = [
            AddedToken(entry["content"], special=entry.get("special", True), normalized=False) for entry in entries
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{path} is truncated, or does not fit the added tokens of tokenizer_config.json: {error}"
        ) from None
    tokenizer = byte_pair_tokenizer(ranks, merges, SPLITS["kimi-k2"], whole_words_first=True)
    tokenizer.add_tokens(tokens)
    return Tokenizer(tokenizer)
