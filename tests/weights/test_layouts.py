"""The packed layouts are what docs/formats.md says. Stored weights rely on it."""

import gguf
import numpy as np

import ktiree
from ktiree.layouts import LAYOUTS


def test_ids_never_change():
    names = "int4 int8 bf16 f16 f32 fp8 uint4 mxfp4 q4_0 q4_1 q5_0 q8_0 q4_k q5_k q6_k iq4_nl iq4_xs"
    assert [LAYOUTS[name].id for name in names.split()] == list(range(17))


def test_high_bits_follow_the_nibbles():
    values = np.zeros((1, 32), np.float32)
    values[0, :7] = [-16, -16, -16, -16, -16, -16, 15]  # Codes 0 and 31; the zeros are 16.
    weight = ktiree.Weight.from_gguf(gguf.quantize(values, gguf.GGMLQuantizationType.Q5_0), "Q5_0")
    assert weight._codes[0, 0, :, 0].tobytes().hex(" ", 4) == "0000f000 00000000 00000000 00000000 fcfcfefe"


def test_multipliers_follow_the_scale():
    block = np.zeros((1, 210), np.uint8)
    block[0, 192:] = [*range(1, 17), 0x00, 0x3C]
    block[0, 128 + 21] = 0b11  # The high bits of input 21.
    weight = ktiree.Weight.from_gguf(block, "Q6_K")
    assert weight._scales[0, 0, :, 0].tobytes().hex(" ", 2) == "003c 0102 0304 0506 0708 090a 0b0c 0d0e 0f10"
    assert weight._codes[0, 0, 4:6, 0].tobytes().hex(" ", 4) == "00000000 000c0000"


def test_the_bytes_of_each_layout():
    row = np.array([-8, 1, 2, 3, 4, 5, 6, 7] * 4, np.float32)
    stored = {}
    for format in ("int4", "int8", "bf16", "f16", "f32"):
        values = np.zeros((18, 32), np.float32)
        values[17] = np.where(row == -8, -127, row) if format == "int8" else row
        weight = ktiree.quantize(values, format)
        stored[format] = weight._codes[0, 1, :2, 1].tobytes().hex(" ", 4)  # Output 17 is lane 1 of panel 1.
        if weight.group_size:
            assert weight._scales[0, 1, 0, 1].tobytes().hex() == "803f"
    assert stored == {
        "int4": "c0d9eafb c0d9eafb",
        "int8": "81010203 04050607",
        "bf16": "00c1803f 00404040",
        "f16": "00c8003c 00400042",
        "f32": "000000c1 0000803f",
    }
