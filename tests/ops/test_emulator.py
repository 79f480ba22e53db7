"""A host with no more than AVX-512 can run the shipped amx modules, and gets the hardware's bits."""

import platform

import published
import pytest
from emulation import amx
from reference import assert_same_bits, matrices, normal

import ktiree
from ktiree.compiler.operators import OPERATOR_MODULES, build_operator_module
from ktiree.tables.targets import TARGETS, runnable_targets

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates x86")


@pytest.mark.exhaustive(when=lambda module: "avx512-base" not in (target.name for target in runnable_targets()))
@pytest.mark.parametrize("module", OPERATOR_MODULES[:2])
def test_it_knows_every_instruction_that_such_a_host_lacks(module):
    from build_tools.audit import features_of, instructions_of

    beyond = {"avx512_vnni", "avx512_bf16", "avx512vbmi"}
    used = [
        str(each) for each in instructions_of(build_operator_module(module, TARGETS[0])) if features_of(each) & beyond
    ]
    known = "vpdpbusd", "vpdpwssd", "vdpbf16ps", "vpermi2b", "vpermt2b", "vpermb", "vpmultishiftqb"
    assert used
    assert [each for each in used if each.split()[0] not in known or "{k" in each or " zmm" not in each] == []


@pytest.mark.parametrize("format", ["bf16", "IQ2_XS", "IQ3_S"])
def test_its_extensions_give_the_hardwares_bits(format):
    if "avx512-bf16" not in (target.name for target in runnable_targets()):
        pytest.skip("this CPU lacks the instructions themselves")
    with ktiree.Runtime(target="avx512-bf16") as runtime:
        runtime._execution.workers = runtime._execution.inline
        weight = (
            matrices(32, 256)
            if format == "bf16"
            else ktiree.Weight.from_gguf(published.gguf_blocks(format, 32, 256)[0], format)
        )
        linear, x = ktiree.Linear(weight, runtime=runtime), normal(5, 256)
        expected = linear(x)
        result, count = amx.with_extensions_emulated(lambda: linear(x))
    assert count >= 5 * 32 * 256 // 64
    assert_same_bits(result, expected)
