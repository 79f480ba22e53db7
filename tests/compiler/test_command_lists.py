"""Command buffers become command lists, which give the results that IREE's own scheduling does."""

import numpy as np
import pytest

import ktiree
from ktiree.compiler import command_lists, templates, toolchain
from ktiree.modeling.mlir import without_unused
from ktiree.runtime.buffers import Buffer, aligned, empty
from ktiree.runtime.device import Call
from ktiree.runtime.modules import Module
from ktiree.runtime.profiler import record
from ktiree.runtime.runtime import execution_of

FRAMING = """
util.func public @frame_{type}(%x: tensor<?x{type}>, %margin: index, %value: {type},
    %out: tensor<?x{type}> {{iree.abi.output = 0 : index}}) -> tensor<?x{type}> {{
  %c0 = arith.constant 0 : index
  %size = tensor.dim %x, %c0 : tensor<?x{type}>
  %total = tensor.dim %out, %c0 : tensor<?x{type}>
  %filled = flow.tensor.splat %value : tensor<?x{type}>{{%total}}
  %y = flow.tensor.update %x, %filled[%margin] : tensor<?x{type}>{{%size}} -> %filled as tensor<?x{type}>{{%total}}
  util.return %y : tensor<?x{type}>
}}
"""
TYPES = {"i8": np.int8, "i16": np.int16, "i32": np.int32}


@pytest.fixture(scope="module")
def framing(tmp_path_factory):
    target, path = execution_of(None).target, tmp_path_factory.mktemp("lists") / "framing.vmfb"
    kernels = templates.render("model_kernels", target, [], in_model=True)
    toolchain.compile_module(
        without_unused(kernels + "".join(FRAMING.format(type=each) for each in TYPES)), target, path
    )
    return Module(path)


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize(("size", "margin"), [(1, 1), (37, 3), (200_001, 70_001)])
def test_fills_and_copies(framing, type, size, margin):
    x = aligned(np.random.default_rng(0).integers(-100, 100, size), TYPES[type])
    room = empty((size + 2 * margin + 64,), x.dtype)
    room.fill(1)
    call = Call(execution_of(None).workers, framing, f"frame_{type}", (Buffer(x), margin, -77, Buffer(room[:-64])))
    (spans,) = record(call, 1)
    assert {span.kernel for span in spans} == {"fill", "copy"}
    assert np.array_equal(room, np.concatenate([np.pad(x, margin, constant_values=-77), np.ones(64)]))


MODULE = """module {
  util.func public @run_command_list() {
    %f = hal.executable.lookup.function target(%e : !hal.executable) function(@a::@b::@run_commands) : i64
  }
  util.func public @step() {
    %cmd = hal.command_buffer.create device(%device : !hal.device) : !hal.command_buffer
    %f = hal.executable.lookup.function target(%e : !hal.executable) function(@a::@b::@norm) : i64
    hal.command_buffer.dispatch<%cmd> target(%e : !hal.executable)[%f] workgroups([%x, %y, %z]) bindings([
      (%buffer : !hal.buffer)[%at, %length]
    ]) flags("None")
    hal.command_buffer.finalize<%cmd>
  }
}
"""


@pytest.mark.parametrize(
    ("printed", "changed", "part"),
    [
        ("run_command_list", "renamed", "executor"),
        ("%cmd = hal", "hal", "command buffers"),
        ("buffer.dispatch", "buffer.collective", "operands"),
        ("[%at,", " [%at,", "operands"),
        ('flags("None")', 'flags("Other")', "straight sequence"),
        ("    hal.command_buffer.fin", "  ^bb1:\n    hal.command_buffer.fin", "straight sequence"),
    ],
)
def test_a_module_that_is_printed_otherwise_is_an_error(printed, changed, part):
    assert "@run_commands" in command_lists.with_command_lists(MODULE, {})
    with pytest.raises(ktiree.Error, match=f"cannot find .*{part}"):
        command_lists.with_command_lists(MODULE.replace(printed, changed), {})
