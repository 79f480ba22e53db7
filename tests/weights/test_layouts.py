"""The packed layouts are what docs/formats.md says. Stored weights rely on it."""

import functools

import gguf
import numpy as np
import pytest
from reference import BF16, assert_rows_close, normal

import ktiree
from ktiree.tables.layouts import LAYOUTS


def test_ids_never_change():
    names = "int4 int8 bf16 f16 f32 fp8 uint4 mxfp4 q4_0 q4_1 q5_0 q8_0 q4_k q5_k q6_k iq4_nl iq4_xs w4a8 w8a8"
    names += " int5 int6 q5_1 q2_k q3_k nvfp4 iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s"
    names += " q6_0 iq2_ks iq2_k iq2_kl iq3_ks iq3_k iq4_ks iq4_k iq5_ks iq5_k iq6_k iq1_kt iq2_kt iq3_kt iq4_kt"
    assert [LAYOUTS[name].id for name in names.split()] == list(range(47))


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


@pytest.mark.parametrize("format", ["w4a8", "w8a8"])
def test_rotated_layouts_decode_as_documented(format):
    values = normal(1, 256)
    weight = ktiree.quantize(values, format)
    codes, fields = weight._codes[0, 0, :, 0].copy().view(np.uint8), weight._scales[0, 0, :, 0].copy()
    if format == "w8a8":
        levels = codes.view(np.int8).reshape(8, 32)
    else:
        nibbles = np.hstack([codes.reshape(-1, 4) & 15, codes.reshape(-1, 4) >> 4]).reshape(8, 32)
        steps, bases = fields[1:].view(np.int8).reshape(8, 2, 1).swapaxes(0, 1).astype(int)
        levels = nibbles * steps + bases
        assert -128 <= bases.min() <= (15 * steps + bases).max() <= 127
    hadamard = functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 5) / 32**0.5
    signs = [int(sign + "1") for sign in "+++-++-++++---+-+++-++-+---+++-+"]
    decoded = (levels * float(fields[:1].view(BF16)[0]) @ hadamard * signs).reshape(1, 256)
    np.testing.assert_allclose(weight.dequantize(), decoded, atol=1e-5)
    assert_rows_close(decoded, values, 0.09 if format == "w4a8" else 0.01)
