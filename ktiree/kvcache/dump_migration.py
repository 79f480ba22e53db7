"""Reads saved sequences of formats 1 to 3 as if they had today's."""

import dataclasses
from typing import Any

import numpy as np

from ktiree.kvcache.dump_file import Reader
from ktiree.kvcache.pages import PageFormat
from ktiree.runtime.buffers import Array


def header(file: Reader) -> dict[str, Any]:
    stored, plain = file.header, {"importance": False, "selections": None}
    version = (4 if "lengths" in stored else 3) if "groups" in stored else (2 if "importance" in stored else 1)
    if version != file.version:  # No checksum covers the version.
        raise file.damaged()
    if file.version <= 2:
        return plain | stored | {"groups": [stored["cache"] | {"window": 0}], "snapshots": None}
    if file.version == 3:
        return plain | {"lengths": [len(stored["tokens"])] * stored["groups"][0]["layers"]} | stored
    return stored


def read_pages(file: Reader, format: PageFormat, pages: Array) -> None:
    """Formats 1 and 2 repeat latent attention's values after its keys."""
    if file.version > 2:
        file.read_into(pages)
    else:
        stored = np.zeros((len(pages), dataclasses.replace(format, values_in_keys=False).size), np.uint16)
        file.read_into(stored)
        pages[...] = stored[:, : format.size]
