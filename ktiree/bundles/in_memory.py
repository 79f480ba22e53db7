"""A model that is packed into memory, for lack of room on disk."""

import zlib

import numpy as np

from ktiree.bundles.archive import as_bytes
from ktiree.bundles.manifest import FORMAT_VERSION, Manifest
from ktiree.bundles.packed_model import PackedModel
from ktiree.bundles.sources import Source
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.numa import reserve_on
from ktiree.utils.progress import progress_bar


def pack_into_memory(source: Source, execution: ExecutionContext, progress: bool) -> PackedModel:
    contents, size = source.contents, source.contents.size
    whole = reserve_on(execution.whole.nodes if execution.whole.shards else (), (size,), np.uint8)
    unfilled, checksums, done = contents.entries(whole), dict.fromkeys(contents.entry_sizes, 0), 0
    with progress_bar("Packing", shown=progress) as report:
        for name, piece in (each for read in source.parts.values() for each in read()):
            data = as_bytes(piece)
            unfilled[name][: data.size] = data
            unfilled[name], checksums[name] = unfilled[name][data.size :], zlib.crc32(data.data, checksums[name])
            report(done := done + data.size, size)
    manifest = Manifest(FORMAT_VERSION, contents, source.requested_weights, {}, 0, {}, {}, {}, checksums, None)
    return PackedModel(manifest, whole)
