"""Creates the runtime for the threads and nodes that kt-kernel's wrapper asks for, whatever the CPU affinity."""

import functools
import os

from ktiree.errors import warn
from ktiree.runtime import topology
from ktiree.runtime.numa import running_on
from ktiree.runtime.runtime import Runtime, execution_of

_ANY_CPU = topology.Placement((frozenset(range(topology.MAX_CPUS)),), ())  # Linux limits this to the cpuset.


@functools.cache
def shared_runtime(threads: int | None, shards: int | None, nodes: tuple[int, ...] | None) -> Runtime:
    """Returns a cached runtime. SGLang binds its scheduler to one node, so the affinity is widened if too narrow."""
    present = topology.nodes_with_cpus()
    count = len(set(nodes)) if nodes else min(shards or 1, len(present))

    def reachable() -> list[int]:
        return [node for node in topology.detect_topology().working_nodes if nodes is None or node in nodes]

    if len(reachable()) >= count or not set(nodes or ()) <= set(present):  # `Runtime` rejects unknown nodes.
        return Runtime(threads=threads, shards=shards, nodes=nodes)
    with running_on(_ANY_CPU):
        if len(usable := reachable()) < count:
            warn(
                f"the experts were to run on {count} NUMA nodes, but this process may use only CPUs "
                f"{topology.ranges(sorted(os.sched_getaffinity(0)))}, which hold {len(usable)} of those; "
                "give its container or cgroup the others with --cpuset-cpus and --cpuset-mems, "
                "or lower --kt-threadpool-count and --kt-cpuinfer"
            )
        runtime = Runtime(threads=threads, shards=shards, nodes=usable or None)
    execution_of(runtime).copies_weights = True
    return runtime
