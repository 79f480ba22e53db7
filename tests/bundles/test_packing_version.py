"""The cache keeps packed models until `PACKING_VERSION` changes, so that must change whenever their bytes do."""

import json
import zlib
from functools import partial

import ik_types
import numpy as np
import published
import pytest
import tiny_configs
from paths import DATA
from pinned import noise, replace_floats, save_model

import ktiree
from ktiree.bundles import sources
from ktiree.bundles.experts import read_experts
from ktiree.bundles.origins import find_source
from ktiree.runtime.runtime import execution_of
from ktiree.tables.layouts import FORMATS
from ktiree.weights.weight import arrays_of

PINNED = json.loads((DATA / "packed_checksums.json").read_text())
SCHEMES = {
    "compressed-tensors": partial(published.compressed_tensors, zeros=True),
    "gptq": partial(published.gptq, symmetric=False, order=True),
    "awq": published.awq,
    "fp8": published.fp8,
    "mxfp4": published.mxfp4,
}


def assert_pinned(name, arrays):
    checksum = zlib.crc32(b"".join(array.tobytes() for array in arrays))
    assert (sources.PACKING_VERSION, checksum) == (PINNED["version"], PINNED.get(name)), (
        f"if the bytes are meant to change, raise PACKING_VERSION; then pin {checksum} for {name}"
    )


@pytest.mark.parametrize("format", FORMATS)
def test_quantizers(format):
    assert_pinned(format, arrays_of(ktiree.quantize(noise((40, 256)), format)).values())


@pytest.mark.parametrize("type", published.GGUF_TYPES)
def test_gguf_importers(type):
    shape = published.gguf_blocks(type, 40, 256)[0].shape
    blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    blocks[:, 1::2] &= 0xBF  # Every f16 is then finite.
    if type == "IQ1_M":
        blocks[:, 55::56] &= 0x3F
    if type == "MXFP4":
        blocks[:, ::17] = 120 + blocks[:, ::17] % 8
    assert_pinned(type, arrays_of(ktiree.Weight.from_gguf(blocks, type)).values())


def test_ik_importers():
    weights = [ktiree.Weight.from_gguf(ik_types.written(type)[0], type) for type in ik_types.PLAIN]
    assert_pinned("ik_llama.cpp", [array for weight in weights for array in arrays_of(weight).values()])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_safetensors_importers(scheme, tmp_path):
    published.save_layer(tmp_path, SCHEMES[scheme])
    published.edit_tensors(tmp_path / "model.safetensors", replace_floats)
    weights = read_experts(tmp_path, 3, None, execution_of(None)).weights
    assert_pinned(f"{scheme} experts", [array for weight in weights for array in arrays_of(weight).values()])


@pytest.mark.parametrize("family", tiny_configs.CONFIGS)
def test_whole_models(family, tmp_path):
    save_model(family, tmp_path)
    # In a near tie the quantizer's choice depends on the target, so int4 shows only which layout each matrix gets.
    floats, int4 = (find_source(tmp_path, weights, execution_of(None)) for weights in ("f16", "int4"))
    pieces = sorted((piece for read in floats.parts.values() for piece in read()), key=lambda piece: piece[0])
    layouts = np.array([packing.layout.id for _, packing in sorted(int4.contents.packings.items())])
    assert_pinned(family, [layouts, *(array for _, array in pieces)])
