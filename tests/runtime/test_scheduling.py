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
        '#include "shared/rendezvous.h"\n#include "shared/shards.h"\n'
        "Size patience(Size workers) { return patience_microseconds(workers); }\n"
        "Size claimed(Size outer, Size spread, Size inner, Size worker) {\n"
        "  return claim_piece((void*)64, (Piece){}, outer * spread * inner, outer, spread, inner, worker).x;\n"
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


def claims(library, shards, sizes, workers, threads=1, shard_of_worker=None):
    """What workgroups get if these workers run them. By default, each shard has one worker."""
    table = np.array(shard_of_worker or range(shards))
    library.ktiree_note_shards(*map(ctypes.c_int64, (len(table), table.ctypes.data, shards)))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda worker: library.claimed(*map(ctypes.c_int64, (*sizes, worker))), workers))


def cores(numbers, *siblings):
    return tuple(frozenset(cpu + offset for offset in (0, *siblings)) for cpu in numbers)


@pytest.mark.parametrize(
    ("first", "second", "threads"),
    [
        pytest.param(cores(range(8)), cores(range(8, 16)), None, id="blocks"),
        pytest.param(cores(range(0, 16, 2)), cores(range(1, 16, 2)), None, id="even and odd"),
        pytest.param(cores(range(0, 16, 2), 1), cores(range(16, 32, 2), 1), None, id="adjacent siblings"),
        pytest.param(cores(range(20, 24)), cores(range(40, 44)), None, id="a cpuset"),
        pytest.param(cores(range(8)), cores(range(8, 16)), 6, id="fewer threads"),
        pytest.param(cores(range(192), 384), cores(range(192, 384), 384), None, id="2 x 192 cores"),
    ],
)
def test_each_worker_starts_with_a_piece_on_its_node(library, first, second, threads):
    topology = Topology({0: first, 1: second}, None)
    threads = threads or topology.default_threads
    whole = topology.thread_pool(threads, topology.place(threads, 2))
    assert len(whole.masks) == threads <= 256
    pieces = claims(library, 2, (1, threads, 1), range(threads), shard_of_worker=whole.shard_of_worker)
    for piece, mask in zip(pieces, whole.masks, strict=True):
        assert mask <= frozenset().union(*(first if piece < threads // 2 else second))


@pytest.mark.parametrize("workers", [2, 64, 256])
def test_the_rendezvous_outlasts_waking_the_workers(library, workers):
    assert library.patience(ctypes.c_int64(workers)) >= 80 + 5 * workers


def test_workers_take_their_own_shards_outputs_first(library):
    assert claims(library, 2, (2, 4, 1), [1, 0, 1, 1, 1, 1, 1, 0]) == [2, 0, 3, 6, 7, 1, 4, 5]
    assert claims(library, 2, (1, 2, 3), [1, 1, 1, 0, 0, 0]) == [3, 4, 5, 0, 1, 2]


@pytest.mark.parametrize("shards", [2, 3, 8])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (8, 24, 1), (3, 5, 7), (1, 2, 50)])
def test_every_piece_is_claimed_once_each_time(library, shards, sizes):
    count = int(np.prod(sizes))
    for seed in range(5):
        workers = np.random.default_rng(seed).integers(shards, size=count).tolist()
        assert sorted(claims(library, shards, sizes, workers, threads=4)) == list(range(count))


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
