"""Reads saved sequences of format versions 1 to 5 as if they had the current version."""

import dataclasses
from typing import Any

import numpy as np

from ktiree.kvcache.dump_file import Reader
from ktiree.kvcache.pages import PageFormat
from ktiree.runtime.buffers import Array


def header(file: Reader) -> dict[str, Any]:
    stored, plain = file.header, {"importance": False, "selections": None}
    if "groups" in stored:
        version = 6 if "draft_head" in stored else 5 if "paired" in stored else 4 if "lengths" in stored else 3
    else:
        version = 2 if "importance" in stored else 1
    if version != file.version:  # No checksum covers the version.
        raise file.damaged()
    if file.version <= 2:
        stored = plain | stored | {"groups": [stored["cache"] | {"window": 0}], "snapshots": None}
    if file.version == 3:
        stored = plain | {"lengths": [len(stored["tokens"])] * stored["groups"][0]["layers"]} | stored
    return {"paired": [False] * len(stored["groups"])} | stored


def read_pages(file: Reader, format: PageFormat, pages: Array) -> None:
    """Reads one block's pages. Versions 1 and 2 also store latent attention's values, which are dropped."""
    if file.version > 2:
        file.read_into(pages)
    else:
        stored = np.zeros((len(pages), dataclasses.replace(format, values_in_keys=False).size), np.uint16)
        file.read_into(stored)
        pages[...] = stored[:, : format.size]
