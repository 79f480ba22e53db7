"""The microkernels that steer workers, called from threads of our own, and what the compiler adds for them."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ktiree
from ktiree.compiler import rendezvous
from ktiree.runtime.profiler import Dispatch, core_utilization
from ktiree.runtime.topology import Topology
from ktiree.utils.files import KERNEL_SOURCES


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    (folder / "shards.c").write_text(
        '#include "shared/shards.h"\n'
        "Size claimed(Size outer, Size spread, Size inner, Size cpu) {\n"
        "  return claim_piece((void*)64, (Piece){}, outer * spread * inner, outer, spread, inner, cpu).x;\n"
        "}\n"
    )
    command = [
        sys.executable,
        "-m",
        "ziglang",
        "cc",
        "-O2",
        "-shared",
        "-fPIC",
        "-w",
        f"-I{KERNEL_SOURCES / 'ukernels'}",
    ]
    subprocess.run([*command, folder / "shards.c", "-o", folder / "shards.so"], check=True)
    return ctypes.CDLL(str(folder / "shards.so"))


def claims(library, shards, sizes, cpus, threads=1):
    """What workgroups get if they run on these CPUs, of which each is a shard's."""
    table = np.arange(shards)
    library.ktiree_note_shards(*map(ctypes.c_int64, (shards, table.ctypes.data, shards)))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda cpu: library.claimed(*map(ctypes.c_int64, (*sizes, cpu))), cpus))


def test_workers_take_their_own_shards_outputs_first(library):
    assert claims(library, 2, (2, 4, 1), [1, 0, 1, 1, 1, 1, 1, 0]) == [2, 0, 3, 6, 7, 1, 4, 5]
    assert claims(library, 2, (1, 2, 3), [1, 1, 1, 0, 0, 0]) == [3, 4, 5, 0, 1, 2]


@pytest.mark.parametrize("shards", [2, 3, 8])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (8, 24, 1), (3, 5, 7), (1, 2, 50)])
def test_every_piece_is_claimed_once_each_time(library, shards, sizes):
    count = int(np.prod(sizes))
    for seed in range(5):
        cpus = np.random.default_rng(seed).integers(shards, size=count).tolist()
        assert sorted(claims(library, shards, sizes, cpus, threads=4)) == list(range(count))


@pytest.mark.parametrize(
    ("threads", "quota", "may_spin"), [(4, None, True), (2, 2, True), (5, None, False), (4, 2, False)]
)
@pytest.mark.parametrize("shards", [1, 2])
def test_workers_spin_only_with_cores_of_their_own(threads, quota, may_spin, shards):
    topology = Topology({node: tuple(frozenset([2 * node + i]) for i in range(2)) for node in range(2)}, quota)
    assert topology.thread_pool(threads, topology.place(threads, shards)).may_spin == may_spin


def function(name, reflection):
    return (
        f"  util.func public @{name}() attributes {{iree.reflection = {{{reflection}}}}} {{\n"
        "    %0 = stream.cmd.execute with() {\n"
        "      stream.cmd.dispatch @a {\n      }\n"
        "      stream.cmd.concurrent {\n        stream.cmd.dispatch @b\n        stream.cmd.dispatch @c\n      }\n"
        "    } => !stream.timepoint\n  }\n"
    )


@pytest.mark.parametrize(
    ("printed", "changed", "part"),
    [
        ("  util.func", "util.func", "entry points"),
        ("rendezvous", "renamed", "entry points"),
        ("%0 = stream.cmd.execute", "stream.cmd.execute", "command buffers"),
        ("      stream.cmd.dispatch @a", "     stream.cmd.dispatch @a", "phases"),
    ],
)
def test_a_module_that_is_printed_otherwise_is_an_error(printed, changed, part):
    with pytest.raises(ktiree.Error, match=f"cannot find the {part}"):
        rendezvous.with_rendezvous(function("decode", 'rendezvous = "all"').replace(printed, changed))


def test_each_phase_ends_with_one_rendezvous():
    other = function("other", "")
    changed = rendezvous.with_rendezvous(other + function("decode", 'rendezvous = "all"'))
    assert changed.startswith(other)
    assert "load immutable @all" in changed
    names = [part.split("@")[1][0] for part in changed.removeprefix(other).split("stream.cmd.dispatch")[1:]]
    assert names == ["a", "r", "b", "c", "r"]


def test_the_share_of_cores():
    wide, narrow = Dispatch("wide", 64, 64.0), Dispatch("narrow", 1, 1.0)
    assert core_utilization([[wide]], 48) == pytest.approx(64 / 96)
    assert core_utilization([[wide], [narrow]], 64) == pytest.approx(65 / 128)
    assert core_utilization([[wide, narrow]], 16) == pytest.approx(1)
