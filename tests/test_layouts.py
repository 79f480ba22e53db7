"""The packed layouts are what docs/formats.md says, and AMX tiles can read them."""

import ctypes
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from reference import BF16, matrices, wide

import ktiree
from ktiree.targets import cpu_flags

ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18


@pytest.fixture(scope="module")
def amx_library(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("the AMX emulator runs on x86-64")
    if "amx_tile" in cpu_flags() and ctypes.CDLL(None).syscall(ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA):
        pytest.skip("this CPU has AMX, but Linux refuses its use")
    library = tmp_path_factory.mktemp("amx") / "amx.so"
    flags = ["-O2", "-shared", "-fPIC", "-fno-sanitize=all", "-mcpu=x86_64_v2+amx_tile+amx_int8+amx_bf16"]
    sources = sorted((Path(__file__).parent / "amx").glob("*.c"))
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, *sources, "-lm", "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize(
    ("format", "group_size"), [("int4", 32), ("int4", 64), ("int4", 128), ("int8", 32), ("bf16", None)]
)
def test_an_amx_tile_reads_the_layout(amx_library, format, group_size):
    amx_library.amx_emu_install()  # pytest's fault handler also wants SIGILL.
    weight = ktiree.quantize(matrices(2, 32, 256), format, group_size=group_size)
    x = np.random.default_rng(0).integers(-127, 128, (16, 256))
    total = np.zeros((16, 16))
    for group, codes in enumerate(weight._codes[1, 1].reshape(8, -1)):
        rows = x[:, 32 * group : 32 * group + 32].astype(np.int8 if group_size else BF16)
        product = np.zeros((16, 16), np.int32 if group_size else np.float32)
        getattr(amx_library, f"multiply_{format}")(*(ctypes.c_void_p(a.ctypes.data) for a in (codes, rows, product)))
        total += product * (wide(weight._scales[1, 1, 32 * group // group_size]) if group_size else 1)
    np.testing.assert_allclose(
        total, x @ wide(weight.dequantize()[1, 16:]).T, rtol=0, atol=1e-9 if group_size else 1e-3
    )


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
