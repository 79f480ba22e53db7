"""Workers and memory go where they belong: on mocked machines, and as Linux reports on this one."""

import ctypes
import errno
import gc
import os
import platform
import re
from pathlib import Path

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_rows_close, matrices, normal, routes

import ktiree
from ktiree.runtime import numa, runtime
from ktiree.runtime.device import Device
from ktiree.runtime.topology import Placement, Topology, available_memory, available_on_node, detect_topology

TWO_SOCKETS = {0: [[0], [1], [2], [3]], 1: [[4], [5], [6], [7]]}
WITH_SMT = {0: [[0, 4], [2, 6]], 1: [[1, 5], [3, 7]]}
SIXTEEN = {0: [[cpu] for cpu in range(16)]}


@pytest.fixture
def pretend_machine(tmp_path, monkeypatch):
    def pretend(nodes, *, allowed=None, limits=None):
        files = {"proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/slurm/job\n3:memory:/slurm/job\n0::/pod/job"} | {
            f"sys/fs/cgroup/{name}": text for name, text in (limits or {}).items()
        }
        for node, cores in nodes.items():
            files[f"sys/devices/system/node/node{node}/cpulist"] = ",".join(str(cpu) for core in cores for cpu in core)
            for core in cores:
                for folder in (f"sys/devices/system/cpu/cpu{cpu}" for cpu in core):
                    files[f"{folder}/topology/thread_siblings_list"] = ",".join(map(str, core))
                    files[f"{folder}/node{node}/cpulist"] = ""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        with monkeypatch.context() as patch:
            patch.setattr(
                os,
                "sched_getaffinity",
                lambda pid: allowed or {cpu for cores in nodes.values() for core in cores for cpu in core},
            )
            topology = detect_topology(tmp_path)
        monkeypatch.setattr(runtime, "detect_topology", lambda: topology)
        monkeypatch.setattr(numa, "_refused", False)
        return topology

    return pretend


def computes_correctly(runtime):
    weights = [matrices(4, *shape, seed=seed) for seed, shape in enumerate([(128, 64), (128, 64), (64, 128)])]
    moe = ktiree.MoE(*(ktiree.quantize(each, "f32") for each in weights), runtime=runtime)
    x, routing = normal(5, 64), routes(5, 4, 2)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *weights), 1e-5)
    return moe


@pytest.mark.filterwarnings("ignore:Linux refuses to bind")  # This machine lacks the mocked nodes.
@pytest.mark.parametrize(
    ("machine", "options", "expected"),
    [
        ({"nodes": TWO_SOCKETS}, {}, [([0], "0 1 2 3"), ([1], "4 5 6 7")]),
        ({"nodes": TWO_SOCKETS | {2: []}}, {}, [([0], "0 1 2 3"), ([1], "4 5 6 7")]),
        ({"nodes": {0: [], 3: [[0], [1]]}}, {}, [([3], "0 1")]),
        ({"nodes": WITH_SMT}, {}, [([0], "04 26"), ([1], "15 37")]),
        ({"nodes": TWO_SOCKETS, "allowed": {5, 6}}, {}, [([1], "5 6")]),
        ({"nodes": TWO_SOCKETS, "allowed": {0, 4, 5, 6}}, {}, [([0], "0"), ([1], "4 5 6")]),
        ({"nodes": TWO_SOCKETS, "limits": {"cpu.max": "200000 100000"}}, {}, [([0], "0123"), ([1], "4567")]),
        ({"nodes": SIXTEEN, "limits": {"cpu.max": "200000 100000"}}, {}, [([0], "0123456789abcdef " * 2)]),
        ({"nodes": TWO_SOCKETS}, {"shards": 1}, [([0, 1], "0 1 2 3 4 5 6 7")]),
        ({"nodes": TWO_SOCKETS}, {"shards": 3}, [([0], "0 1"), ([0], "2 3"), ([1], "4 5 6 7")]),
        ({"nodes": TWO_SOCKETS}, {"threads": 1}, [([0, 1], "01234567")]),
        ({"nodes": TWO_SOCKETS}, {"nodes": [1], "threads": 2}, [([1], "4567 4567")]),
    ],
)
def test_mocked_machines(pretend_machine, machine, options, expected):
    """Each shard's nodes, and each of its workers' CPUs in hexadecimal."""
    pretend_machine(**machine)
    with ktiree.Runtime(**options) as made:
        found = [
            (list(each.nodes), ["".join(f"{cpu:x}" for cpu in sorted(mask)) for mask in each.masks])
            for each in made._execution.placements
        ]
        assert found == [(nodes, workers.split()) for nodes, workers in expected]
        assert (made.shards, made.threads) == (len(expected), sum(len(workers) for _, workers in found))
        computes_correctly(made)


@pytest.mark.parametrize(
    ("limits", "threads"),
    [
        ({"cpu.max": "max 100000"}, 4),
        ({"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/slurm/job/cpu.cfs_quota_us": "200000", "cpu/slurm/job/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu,cpuacct/slurm/cpu.cfs_quota_us": "100000", "cpu,cpuacct/slurm/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/other/cpu.cfs_quota_us": "100000", "cpu/other/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_quotas(pretend_machine, limits, threads):
    assert pretend_machine(WITH_SMT, limits=limits).default_threads == threads


@pytest.mark.parametrize("file", ["memory/slurm/job/memory.limit_in_bytes", "pod/memory.max"])
def test_memory_limits(pretend_machine, tmp_path, file):
    pretend_machine(WITH_SMT, limits={file: "4096"})
    assert available_memory(tmp_path) == 4096


def test_a_nodes_page_cache_counts_as_available(tmp_path):
    (folder := tmp_path / "sys/devices/system/node/node1").mkdir(parents=True)
    sizes = {"MemTotal": 900, "MemFree": 1, "Active": 500, "Active(file)": 20, "Inactive(file)": 300, "Shmem": 70}
    (folder / "meminfo").write_text("".join(f"Node 1 {name}: {size:12} kB\n" for name, size in sizes.items()))
    assert [available_on_node(node, tmp_path) for node in (0, 1)] == [None, 321 * 1024]


def test_threads_beyond_the_limit_are_left_out_evenly(pretend_machine):
    pretend_machine(TWO_SOCKETS)
    with pytest.warns(UserWarning, match="384 threads were asked for, but IREE starts at most 256"):
        made = ktiree.Runtime(threads=384)
    assert made.threads == 256
    assert made._execution.whole.shard_of_worker == [0] * 128 + [1] * 128


def test_a_node_without_cpus(pretend_machine):
    assert pretend_machine(WITH_SMT | {2: []}).describe() == [
        "node 0: 2 cores, CPUs 0,2,4,6",
        "node 1: 2 cores, CPUs 1,3,5,7",
        "node 2: no CPUs",
    ]
    with pytest.raises(ktiree.ArgumentError, match=r"node 2 has no CPU for this process; use any of \[0, 1\]"):
        ktiree.Runtime(nodes=[2])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any), st.integers(1, 12), st.integers(0, 20))
def test_every_worker_is_on_its_shards_nodes(sizes, shards, spare):
    nodes = {node: tuple(frozenset({10 * node + core}) for core in range(size)) for node, size in enumerate(sizes)}
    placements = Topology(nodes, None).place(shards + spare, shards)
    assert (len(placements), sum(len(each.masks) for each in placements)) == (shards, shards + spare)
    for each in placements:
        assert each.masks
        assert all(mask and {cpu // 10 for cpu in mask} <= set(each.nodes) for mask in each.masks)


def test_binding_refused(pretend_machine, monkeypatch):
    pretend_machine(TWO_SOCKETS)
    monkeypatch.setattr(numa, "_call_with_nodes", lambda array, policy, nodes: errno.EPERM)
    with pytest.warns(UserWarning, match="Operation not permitted") as warnings:
        computes_correctly(ktiree.Runtime())
    assert len(warnings) == 1


def workers():
    tasks = (task for task in Path("/proc/self/task").iterdir() if re.match("iree-worker", (task / "comm").read_text()))
    return {int(task.name) for task in tasks}


def test_each_worker_gets_the_mask_at_its_index():
    cpus = sorted(os.sched_getaffinity(0), reverse=True)
    masks = tuple(frozenset({cpus[index // 3 % len(cpus)]}) for index in range(12))
    gc.collect()
    before, device = workers(), Device(Placement(masks, (0,)))
    device.start()
    found = {
        Path(f"/proc/self/task/{each}/comm").read_text(): os.sched_getaffinity(each) for each in workers() - before
    }
    device.close()
    assert found == {f"iree-worker-{index}\n": mask for index, mask in enumerate(masks)}


def test_a_thread_that_copies_weights_is_bound_to_their_node(monkeypatch):
    placement, policies = detect_topology().place(1, 1)[0], []
    memory_policy(None)  # Skips the test if there are no policies.
    monkeypatch.setattr(np, "copyto", lambda *_: policies.append(memory_policy(None)))
    numa.copy_on(placement, [np.zeros(1)], [np.ones(1)])
    assert policies == [(2, list(placement.nodes))]  # MPOL_BIND
    assert memory_policy(None)[0] == 0


def memory_policy(array):
    """That of an array's first page, or else that of this thread."""
    mode, mask, by_address = ctypes.c_int(), (ctypes.c_uint64 * 16)(), 2
    number = {"x86_64": 239, "aarch64": 236}[platform.machine()]
    rest = map(ctypes.c_long, (1024, 0, 0) if array is None else (1024, array.ctypes.data, by_address))
    if ctypes.CDLL(None).syscall(number, ctypes.byref(mode), mask, *rest):
        pytest.skip("this kernel or sandbox has no memory policies")
    return mode.value, [node for node in range(64) if mask[0] >> node & 1]


def test_what_linux_reports(monkeypatch):
    monkeypatch.setattr(numa, "_refused", False)
    gc.collect()  # Other tests' workers must not end while they are listed.
    with ktiree.Runtime(shards=max(2, len(detect_topology().working_nodes))) as made:
        before, whole = workers(), made._execution.whole
        made._execution.workers.start()
        found = [os.sched_getaffinity(worker) for worker in workers() - before]
        assert sorted(map(sorted, found)) == sorted(map(sorted, whole.masks))
        assert memory_policy(np.zeros(8))[0] == 0
        for weight in computes_correctly(made)._gated.weights if made._execution.target.tuned else ():
            assert memory_policy(weight._codes)[0] == 4  # MPOL_LOCAL, under which Linux does not move the pages.
