"""The settings that `ktiree tune` has measured, cached for each CPU, target and set of cores."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ktiree.errors import Error, warn
from ktiree.runtime.topology import MAX_CPUS, Topology
from ktiree.tables.targets import Target, cpu_name
from ktiree.utils.files import cache_folder, content_hash, writing_to_cache, written_atomically

_FORMAT_VERSION = 1
NO_TILES = 97  # More rows than a workgroup has.


class TileRows(NamedTuple):
    """The minimum number of rows for which each kind of kernel uses AMX, in the order of `ukernels/amx/tiles.h`."""

    integers: int
    rotated: int
    floats: int
    attention: int


@dataclass(frozen=True)
class Tuning:
    """None keeps a default. Fields other than `tile_rows` apply only to models, and do not change their results."""

    tile_rows: TileRows | None = None
    decode_threads: int | None = None
    decode_spins: bool | None = None
    shards: int | None = None  # 1, or one for each NUMA node.

    def chosen(self) -> dict[str, object]:
        fields = dataclasses.asdict(self) | {"tile_rows": self.tile_rows and self.tile_rows._asdict()}
        return {name: value for name, value in fields.items() if value is not None}


def tuning_file(target: Target, topology: Topology) -> Path:
    cores = repr(([len(topology.nodes[node]) for node in topology.working_nodes], topology.default_threads))
    return cache_folder() / "tuning" / f"{target.label}-{content_hash(cpu_name(), cores)}.json"


def stored_tuning(target: Target, topology: Topology) -> Tuning:
    try:
        data = (path := tuning_file(target, topology)).read_bytes()
    except (OSError, Error):
        return Tuning()
    try:
        return _parsed(data)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        warn(f"{path} is damaged or from a newer ktiree, and is ignored; run: ktiree tune")
        return Tuning()


def store_tuning(tuning: Tuning, target: Target, topology: Topology) -> Path:
    path = tuning_file(target, topology)
    with writing_to_cache(path.parent), written_atomically(path) as partial:
        partial.write_text(json.dumps({"format_version": _FORMAT_VERSION, **tuning.chosen()}, indent=1))
    return path


def _parsed(data: bytes) -> Tuning:
    fields = json.loads(data)
    if fields.pop("format_version") != _FORMAT_VERSION:
        raise ValueError
    rows = TileRows(**fields.pop("tile_rows")) if "tile_rows" in fields else None
    counts = [*(rows or ()), *(fields.get(name, 1) for name in ("decode_threads", "shards"))]
    if not all(type(count) is int and 1 <= count <= MAX_CPUS for count in counts):
        raise ValueError
    if not isinstance(fields.get("decode_spins", True), bool):
        raise TypeError
    return Tuning(rows, **fields)
