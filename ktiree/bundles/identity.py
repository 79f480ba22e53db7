"""Names a model, so that a saved or lent prompt is not taken for another model's."""

import dataclasses
import json
import re
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktiree.bundles.manifest import Manifest
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.modeling.parameters import VISION
from ktiree.utils.files import content_hash
from ktiree.utils.progress import Report
from ktiree.utils.threads import thread_pool
from ktiree.weights.stored_tensor import StoredTensor

_READ_BYTES = 2**22
_NAME = re.compile(r"(?:(?P<source>[0-9a-f]{20})-)?(?P<packed>[0-9a-f]{20})")


@dataclass(frozen=True)
class Identity:
    """The hashes by which a model is known.

    Attributes:
        source: Hashes the checkpoint, the requested format and the model's settings. It is the same on every machine
            and with every packer. A bundle that does not know its checkpoint has none.
        packed: Hashes the packed weights and the exact RoPE frequencies, both of which can differ between CPUs.
    """

    source: str | None
    packed: str

    @staticmethod
    def of(manifest: Manifest) -> "Identity":
        # A prompt stays valid when the model gains or loses a draft head or a tower. Its images name the latter.
        contents = manifest.contents.without_tower()
        model = dataclasses.replace(contents.model, draft_head=None, vision=None).to_json()
        entries = {name: manifest.entries[name] for name in contents.entry_sizes if not contents.is_of_draft_head(name)}
        facts = manifest.checkpoint_hash, manifest.requested_weights, with_rounded_floats(model)
        source = content_hash(json.dumps(facts, sort_keys=True)) if manifest.checkpoint_hash else None
        return Identity(source, content_hash(json.dumps([model, entries], sort_keys=True)))

    @property
    def name(self) -> str:
        """Returns the name under which a prompt is saved."""
        return f"{self.source}-{self.packed}" if self.source else self.packed

    def matches(self, name: object) -> bool | None:
        """Tells whether a saved prompt's name is this model's, or returns None if the hashes cannot settle that."""
        if not (isinstance(name, str) and (parts := _NAME.fullmatch(name))):
            return False
        if parts["packed"] == self.packed:
            return True
        return parts["source"] == self.source if parts["source"] and self.source else None


def hash_tower(manifest: Manifest) -> str:
    """Hashes a model's vision tower, on which the keys and values of its images depend."""
    checksums = {name: checksum for name, checksum in manifest.entries.items() if name.startswith(VISION)}
    tower = with_rounded_floats(manifest.contents.model.to_json().get("vision"))
    return content_hash(json.dumps([tower, checksums], sort_keys=True))


def hash_checkpoint(checkpoint: Checkpoint, report: Report) -> str:
    """Reads and hashes every tensor, and the settings that say how tensors are read. Sharding makes no difference."""
    tensors, tensor_map = checkpoint.tensors(), checkpoint.describe().tensors
    done, total = 0, sum(tensor.nbytes for tensor in tensors.stored.values())
    described = {}
    with thread_pool() as pool:
        checksums = pool.map(_checksum, tensors.stored.values())
        for (name, tensor), checksum in zip(tensors.stored.items(), checksums, strict=True):
            described[name] = tensor.shape, tensor.gguf_type or tensor.dtype.name, checksum
            report(done := done + tensor.nbytes, total)
    names = [name for name in tensor_map.names.values() if isinstance(name, str)]
    in_metadata = {name: tensors.listed(name) for name in names if name in tensors.lists}
    # Defaults are left out, so that a new setting renames no model.
    settings = {
        field.name: getattr(each, field.name)
        for each in (tensors.settings, tensor_map)
        for field in dataclasses.fields(each)
        if field.name != "names" and getattr(each, field.name) != field.default
    }
    return content_hash(json.dumps([described, in_metadata, settings], sort_keys=True))


def with_rounded_floats(value: Any) -> Any:
    """Rounds the floats in JSON-like data to float32, since the last bits of a power or a logarithm vary by CPU."""
    if isinstance(value, dict):
        return {key: with_rounded_floats(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_rounded_floats(each) for each in value]
    return float(np.float32(value)) if isinstance(value, float) else value


def _checksum(tensor: StoredTensor) -> int:
    data, checksum = dataclasses.replace(tensor, shape=(tensor.nbytes,), dtype=np.dtype(np.uint8)), 0
    for start in range(0, tensor.nbytes, _READ_BYTES):
        checksum = zlib.crc32(data[start : start + _READ_BYTES].data, checksum)
    return checksum
