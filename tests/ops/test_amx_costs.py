"""The cycles of AMX's kernels, modelled from their traces. Run with -n0 -s to see the figures."""

import dataclasses
import functools

import published
import pytest
from emulation import amx, amx_costs, make_runtime
from reference import matrices, normal

import ktiree
from ktiree.bundles.experts import read_experts
from ktiree.runtime.runtime import execution_of
from ktiree.tables.layouts import FORMATS, LAYOUTS
from ktiree.tables.targets import TARGETS

ON_TILES = [name for name in LAYOUTS if name not in ("f16", "f32")]
ROWS, INPUTS = 64, 2048
BLOCKS = ROWS // 32 * INPUTS // 32  # Of 32 rows, 32 outputs and 32 inputs.
MAX_CYCLES = dict.fromkeys(["int4", "q4_0", "q4_k", "mxfp4", "fp8", "bf16"], 80) | {"w4a8": 48, "w8a8": 48}
MAX_CYCLES |= {name: 400 for name, layout in LAYOUTS.items() if layout.is_trellis}


@pytest.fixture(scope="module")
def shipped():
    with make_runtime(TARGETS[0], threads=1) as runtime:
        yield runtime


def weight_of(layout, folder):
    """A stack of one matrix with 32 outputs, or for FP8 with 128."""
    if layout in FORMATS:
        return ktiree.quantize(matrices(32, INPUTS), layout)
    if layout not in ("fp8", "uint4"):
        return ktiree.Weight.from_gguf(published.gguf_blocks(layout.upper(), 32, INPUTS)[0], layout)
    make = {"fp8": published.fp8, "uint4": functools.partial(published.gptq, symmetric=False)}[layout]
    published.save_layer(folder, make, experts=1, hidden=INPUTS, intermediate=128)
    gate = read_experts(folder, 3, None, execution_of(None)).weights[0]
    return type(gate)(dataclasses.replace(gate._packing, shape=gate.shape[1:]), gate._codes, gate._scales)


@pytest.mark.skipif(amx.is_real(), reason="only the emulator counts tile instructions")
@pytest.mark.parametrize("layout", ON_TILES)
def test_products_are_full_and_sums_stay_long(amx_runtime, layout, tmp_path):
    weight = weight_of(layout, tmp_path)
    linear, workgroups = ktiree.Linear(weight, runtime=amx_runtime), weight.shape[0] // 32

    def counts(rows):
        amx.take_counts()
        linear(normal(rows, INPUTS))
        return amx.take_counts()

    made, blocks = counts(ROWS), BLOCKS * workgroups
    # Four products take a block's 32 inputs in bf16, or those of two blocks in bytes.
    assert (made["int8"], made["bf16"]) == ((2 * blocks, 0) if LAYOUTS[layout].is_rotated else (0, 4 * blocks))
    assert made["store"] == 4 * blocks // (4 if layout == "fp8" else 8)
    assert made["load"] <= 1.125 * (made["int8"] + made["bf16"])
    assert made["configure"] == made["release"] == workgroups
    assert counts(3).total() == 0


@pytest.mark.parametrize("layout", ON_TILES)
def test_cycles_per_block(shipped, layout, tmp_path):
    weight = weight_of(layout, tmp_path)
    linear = ktiree.Linear(weight, runtime=shipped)
    executed = amx.executed_instructions(lambda: linear(normal(ROWS, INPUTS)))
    cycles = amx_costs.bounds(executed).per(BLOCKS * weight.shape[0] // 32)
    print(f"\n{layout}: {cycles}")
    assert cycles.tile == (32 if LAYOUTS[layout].is_rotated else 64)
    assert max(cycles) <= MAX_CYCLES.get(layout, 200 if LAYOUTS[layout].shares_loops else 104), cycles


@pytest.mark.parametrize(
    ("dtype", "tokens", "heads", "depth", "width", "most"),
    [
        ("bf16", 16, 8, 128, 128, 105),  # Prefill
        ("f16", 8, 8, 128, 128, 205),
        ("bf16", 1, 16, 128, 128, 220),  # Decoding with grouped heads
        ("bf16", 1, 64, 576, 512, 90),  # And with latents
    ],
)
def test_cycles_of_attention(shipped, dtype, tokens, heads, depth, width, most):
    length, sizes = 128, {"kv_heads": 1, "query_heads": heads, "head_dim": depth, "value_dim": width}
    sequence = ktiree.KVCache(layers=1, **sizes, max_tokens=length, dtype=dtype, runtime=shipped).sequence()
    sequence.append(0, normal(length, 1, depth), normal(length, 1, width))
    executed = amx.executed_instructions(lambda: sequence.attend(0, normal(tokens, heads, depth), causal=False))
    cycles = amx_costs.bounds(executed).per(tokens * heads * length * (depth + width) / 32**3)
    print(f"\n{dtype}, {tokens * heads} rows, {depth} channels: {cycles}")
    assert cycles.tile >= 64  # Both products are on tiles.
    assert max(cycles) <= most, cycles
