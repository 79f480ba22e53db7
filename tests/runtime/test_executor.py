"""The executor's C, run by threads of our own on command lists that are written here."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import ROOT

from ktiree.compiler import tables
from ktiree.measuring.many_cores import Machine, Work, own_ranges
from ktiree.runtime.buffers import reserve
from ktiree.runtime.topology import Topology, shares
from ktiree.tables.layouts import LAYOUTS
from ktiree.utils.files import KERNEL_SOURCES
from ktiree.weights import placement
from ktiree.weights.packing import Packing


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("executor")
    for name, text in tables.headers().items():
        (folder / name).write_text(text)
    flags = ["-O1", "-shared", "-fPIC", "-w", "-fno-sanitize=all", f"-I{KERNEL_SOURCES / 'ukernels'}", f"-I{folder}"]
    source, output = ROOT / "tests/support/executor.c", folder / "executor.so"
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, source, "-o", output], check=True)
    return ctypes.CDLL(str(output))


def call(function, *arguments):
    return function(*(ctypes.c_int64(each.ctypes.data if isinstance(each, np.ndarray) else each) for each in arguments))


def set_shards(library, shard_of_worker):
    call(library.ktiree_note_shards, len(shard_of_worker), np.array(shard_of_worker))


def command_list(phases):
    """A phase is its grids, and how many of them come before its matmuls, of which the first two share their input."""
    words, total = [], 0
    for index, (grids, first_matmul) in enumerate(phases):
        words += [2 + 14 * len(grids), first_matmul]
        before = total
        for place, grid in enumerate(grids):
            words += [14, 0, *grid, place == first_matmul + 1, 2**20 * (place >= first_matmul)]
            words += [2, index, before, 0, 24 * total, 0, 0]
            total += int(np.prod(grid))
    return np.array([*words, 0]), total


def run(library, phases, shard_of_worker, present=None, *, spins=False, **variables):
    """Returns each workgroup's records, after the workers that are `present` have done all."""
    workers, (words, total) = len(shard_of_worker), command_list(phases)
    for name, value in ({"done": 0, "arrivals": 0, "in_lockstep": 0, "slow_worker": -1} | variables).items():
        ctypes.c_int64.in_dll(library, name).value = value
    set_shards(library, shard_of_worker)
    records, values = np.zeros((total, 3), int), np.array([workers, spins])
    progress, present = reserve((256 * (1 + workers),), np.uint8, huge_pages=False), present or range(workers)
    with ThreadPoolExecutor(len(present)) as pool:
        list(pool.map(lambda worker: call(library.work, words, values, records, progress, worker), present))
    return records


def own_range(library, grids, first_matmul, worker):
    words, total = command_list([(grids, first_matmul)])
    found = np.zeros((total, 2), int)
    return found[: call(library.own_range, words, worker, found)].tolist()


def equal_shards(workers, shards):
    return np.repeat(range(shards), shares(workers, [1] * shards)).tolist()


GRIDS = st.tuples(st.sampled_from([0, 1, 1, 2, 7, 24, 100]), st.sampled_from([1, 1, 8, 50]), st.sampled_from([1, 1, 3]))
PHASES = st.lists(GRIDS, min_size=1, max_size=4).flatmap(lambda own: st.tuples(st.just(own), st.integers(0, len(own))))
POOLS = st.sampled_from([(1, 1), (2, 1), (2, 2), (5, 3), (20, 2), (64, 1)])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(PHASES, min_size=1, max_size=8), POOLS, st.booleans())
def test_every_workgroup_runs_once_and_after_the_earlier_phases(library, phases, pool, spins):
    assert (run(library, phases, equal_shards(*pool), spins=spins and pool[0] <= 2)[:, :2] == 1).all()


LAYER = [([(128, 1, 1), (16, 1, 1)], 0), ([(1, 1, 1)], 1), ([(24, 8, 1)], 0), ([(64, 8, 1)], 0)]


@pytest.mark.parametrize("present", [[0], [255], [3, 200], range(256)])
def test_workers_that_never_come_are_not_waited_for(library, present):
    assert (run(library, LAYER * 3, equal_shards(256, 2), present)[:, :2] == 1).all()


@pytest.mark.parametrize("spins", [False, True])
def test_a_worker_that_stalls_wakes_those_who_fell_asleep(library, spins):
    assert (run(library, LAYER * 3, equal_shards(4, 2), spins=spins, slow_worker=0)[:, :2] == 1).all()


@pytest.mark.parametrize("shards", [1, 2])
def test_a_worker_writes_at_most_twice_in_a_phase_to_lines_that_all_share(library, shards):
    writes = np.ctypeslib.as_array((ctypes.c_int32 * 514 * 256 * 16).in_dll(library, "writes"))
    writes[...] = 0
    phases = [([(160, 1, 1), (32, 1, 1)], 0), ([(64, 1, 1)], 1), ([(24, 8, 1)], 0), ([(64, 8, 1)], 0)]
    run(library, phases, equal_shards(64, shards), in_lockstep=64)
    assert writes[: len(phases), :64].any(axis=2).all()
    assert writes[..., :2].sum(axis=2).max() == 2
    assert writes[..., 2:].any(axis=0).sum(axis=0).max() == 8  # All other lines are a worker's or a team's.


def test_prefetching_ends_with_each_run(library):
    ends = run(library, [([(24, 8, 1)], 0)], equal_shards(16, 1), in_lockstep=16)[:, 2]
    assert np.flatnonzero(ends).tolist() == list(range(11, 192, 12))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(PHASES, POOLS)
def test_the_model_of_many_cores_has_the_executors_ranges(library, phase, pool):
    grids, first_matmul = [tuple(max(size, 1) for size in grid) for grid in phase[0]], phase[1]
    works = [
        Work(x, x * y * z, 0, 0, (1,) * (index >= first_matmul), index == first_matmul + 1)
        for index, (x, y, z) in enumerate(grids)
    ]
    set_shards(library, equal_shards(*pool))
    for worker, runs in enumerate(own_ranges(works, Machine(*pool))):
        listed = [[each.work, each.first + at] for each in runs for at in range(each.length)]
        assert listed == own_range(library, grids, first_matmul, worker)


def cores(numbers, *siblings):
    return tuple(frozenset(cpu + offset for offset in (0, *siblings)) for cpu in numbers)


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "threads"),
    [
        pytest.param(cores(range(8)), cores(range(8, 16)), None, id="blocks"),
        pytest.param(cores(range(0, 16, 2)), cores(range(1, 16, 2)), None, id="even and odd"),
        pytest.param(cores(range(0, 16, 2), 1), cores(range(16, 32, 2), 1), None, id="adjacent siblings"),
        pytest.param(cores(range(20, 23)), cores(range(40, 44)), None, id="a cpuset"),
        pytest.param(cores(range(8)), cores(range(8, 16)), 6, id="fewer threads"),
        pytest.param(cores(range(192), 384), cores(range(192, 384), 384), None, id="2 x 192 cores"),
    ],
)
def test_each_workers_own_range_lies_on_its_node(library, monkeypatch, first, second, threads, is_routed):
    topology, experts, pairs = Topology({0: first, 1: second}, None), 8, 65
    whole = topology.thread_pool(threads or topology.default_threads, 2)
    packing = Packing(LAYOUTS["f32"], (experts, 32 * pairs, 32), None)
    nodes = np.full((experts * pairs, 1), -1)
    monkeypatch.setattr(placement, "copy_on", lambda shard, copies, _: copies[0].fill(*shard.nodes))
    placement.copy_by_shard(nodes, nodes.copy(), packing, whole.shards, is_routed=is_routed)
    set_shards(library, whole.shard_of_worker)
    for worker, mask in enumerate(whole.masks):
        grid = (pairs, experts, 1) if is_routed else (pairs * experts, 1, 1)
        places = [place for _, place in own_range(library, [grid], 0, worker)]
        if is_routed:
            places = [call(library.place, experts, pairs, 2, *divmod(place, pairs)) for place in places]
        (node,) = set(nodes[places, 0])
        assert mask <= frozenset().union(*topology.nodes[node])


@pytest.mark.parametrize(
    ("threads", "quota", "may_spin"), [(4, None, True), (2, 2, True), (5, None, False), (4, 2, False)]
)
@pytest.mark.parametrize("shards", [1, 2])
def test_workers_spin_only_with_cores_of_their_own(threads, quota, may_spin, shards):
    topology = Topology({node: tuple(frozenset([2 * node + i]) for i in range(2)) for node in range(2)}, quota)
    assert topology.thread_pool(threads, shards).may_spin == may_spin
