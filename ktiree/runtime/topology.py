"""The CPUs and memory nodes that this process may use, and how workers are placed on them."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from ktiree.errors import ArgumentError

MAX_WORKERS = 256  # IREE starts no more on one device. As in kernels_mlir/ukernels/executor/ranges.h.
MAX_CPUS = 4096

_Item = TypeVar("_Item")
Core = frozenset[int]  # A core's hardware threads, as far as the affinity mask allows them.


@dataclass(frozen=True)
class Placement:
    """Where the workers of one thread pool run, and where their memory is."""

    masks: tuple[frozenset[int], ...]  # Each worker's CPU affinity.
    nodes: tuple[int, ...]  # The NUMA nodes for its memory.
    may_spin: bool = False  # True if each worker has its own core, within the cgroup's CPU quota.
    shards: tuple["Placement", ...] = ()  # Set if the workers span several NUMA shards.

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset().union(*self.masks)

    @property
    def shard_of_worker(self) -> list[int]:
        return [index for index, shard in enumerate(self.shards) for _ in shard.masks]

    def __str__(self) -> str:
        threads = "1 thread" if len(self.masks) == 1 else f"{len(self.masks)} threads"
        return f"{threads} on CPUs {ranges(sorted(self.cpus))}, memory on node {ranges(self.nodes)}"


@dataclass(frozen=True)
class Topology:
    nodes: dict[int, tuple[Core, ...]]  # A node that has only memory, or is outside the affinity mask, has no cores.
    quota: int | None  # Whole CPUs that the cgroup allows, if it sets a limit.

    @property
    def cores(self) -> int:
        return sum(map(len, self.nodes.values()))

    @property
    def working_nodes(self) -> list[int]:
        return [node for node, cores in self.nodes.items() if cores]

    @property
    def default_threads(self) -> int:
        """Returns one per core, within the quota. Extra workers would be throttled while the others wait for them."""
        return min(self.cores, self.quota or self.cores, MAX_WORKERS)

    def only(self, nodes: Sequence[int]) -> "Topology":
        if unusable := [node for node in nodes if node not in self.working_nodes]:
            raise ArgumentError(f"node {unusable[0]} has no CPU for this process; use any of {self.working_nodes}")
        return Topology({node: self.nodes[node] for node in nodes}, self.quota)

    def place(self, threads: int, shards: int) -> list[Placement]:
        """Returns each shard's placement. A shard gets whole nodes or part of one. Needs `threads >= shards`."""
        nodes = self.working_nodes
        if shards <= len(nodes):
            groups = [(home, [core for node in home for core in self.nodes[node]]) for home in _split(nodes, shards)]
        else:
            groups = []
            for node, count in zip(nodes, shares(shards, [len(self.nodes[n]) for n in nodes], minimum=1), strict=True):
                groups += [([node], part or list(self.nodes[node])) for part in _split(self.nodes[node], count)]
        placements = []
        counts = shares(threads, [len(cores) for _, cores in groups], minimum=1)
        for (home, own), count in zip(groups, counts, strict=True):
            # Pinning to a subset of the cores would crowd all such processes onto the same cores.
            masks = own if count == len(own) else [frozenset().union(*own)] * count
            may_spin = count <= len(own) and threads <= self.default_threads
            placements.append(Placement(tuple(masks), tuple(home), may_spin))
        return placements

    def thread_pool(self, threads: int, shards: int) -> Placement:
        """Returns one thread pool, whose workers are those of each shard in turn. Needs `threads >= shards`."""
        (whole,), parts = self.place(threads, 1), self.place(threads, shards)
        if shards == 1:
            return whole
        masks = tuple(mask for part in parts for mask in part.masks)
        return Placement(masks, whole.nodes, all(part.may_spin for part in parts), tuple(parts))

    def fewer(self, whole: Placement, threads: int | None, spins: bool | None) -> Placement:
        """Returns `whole` limited to `threads` workers. They spin only if `whole` may and `spins` is not False."""
        shards = max(len(whole.shards), 1)
        if threads is not None and shards <= threads < len(whole.masks):
            whole = self.thread_pool(threads, shards)
        return replace(whole, may_spin=whole.may_spin and spins is not False)

    def describe(self) -> list[str]:
        return [
            f"node {node}: {len(cores)} cores, CPUs {ranges(sorted(frozenset().union(*cores)))}"
            if cores
            else f"node {node}: no CPUs"
            for node, cores in self.nodes.items()
        ]


def detect_topology(root: Path = Path("/")) -> Topology:
    system = root / "sys/devices/system"
    nodes: dict[int, dict[str, set[int]]] = {int(path.name[4:]): {} for path in system.glob("node/node[0-9]*")}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = system / f"cpu/cpu{cpu}"
        node = next((int(path.name[4:]) for path in folder.glob("node[0-9]*")), 0)
        core = _read(folder / "topology/thread_siblings_list") or folder.name
        nodes.setdefault(node, {}).setdefault(core, set()).add(cpu)
    return Topology({node: tuple(map(frozenset, nodes[node].values())) for node in sorted(nodes)}, _cpu_quota(root))


def nodes_with_cpus(root: Path = Path("/")) -> list[int]:
    """Returns all of the machine's nodes that have CPUs, whether or not this process may use them."""
    links = root.glob("sys/devices/system/cpu/cpu[0-9]*/node[0-9]*")
    return sorted({int(link.name[4:]) for link in links}) or [0]


def available_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that this process could allocate if Linux dropped its page cache."""
    available = re.search(r"MemAvailable: +(\d+) kB", _read(root / "proc/meminfo"))
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [_read(group / name) for group in _cgroups(root, "memory") for name in names]
    total = 1024 * int(available[1]) if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min([total, *(int(limit) for limit in limits if limit.isdigit())])


def available_on_node(node: int, root: Path = Path("/")) -> int | None:
    """Returns the bytes that a NUMA node could supply if Linux dropped its page cache, or None if that is unknown."""
    meminfo = _read(root / f"sys/devices/system/node/node{node}/meminfo")
    sizes = re.findall(r" (?:MemFree|Active\(file\)|Inactive\(file\)): +(\d+) kB", meminfo)
    return 1024 * sum(map(int, sizes)) if sizes else None


def shares(total: int, weights: Sequence[int], *, minimum: int = 0) -> list[int]:
    """Splits `total` into integers in proportion to `weights`. Earlier parts get the remainder."""
    parts = [minimum] * len(weights)
    for _ in range(total - sum(parts)):
        parts[min(range(len(parts)), key=lambda index: (parts[index] + 0.5) / weights[index])] += 1
    return parts


def ranges(numbers: Sequence[int]) -> str:
    """Formats numbers as a Linux CPU list, such as 0-3,8."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in run] for _, run in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _split(items: Sequence[_Item], count: int) -> list[list[_Item]]:
    remaining = iter(items)
    return [list(itertools.islice(remaining, size)) for size in shares(len(items), [1] * count)]


def _cgroups(root: Path, controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and its ancestors. In cgroup v1, each controller has a tree."""
    cgroups = root / "sys/fs/cgroup"
    groups = {cgroups: "", cgroups / controller: ""}
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers:
            groups[cgroups] = group
        elif controller in controllers.split(","):
            groups[cgroups / controller] = groups[cgroups / controllers] = group
    return [tree / each for tree, group in groups.items() for each in (Path(group), *Path(group).parents)]


def _cpu_quota(root: Path) -> int | None:
    groups = _cgroups(root, "cpu")
    limits = [_read(group / "cpu.max").split() for group in groups]
    limits += [[_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")] for group in groups]
    shares = [int(limit[0]) / int(limit[1]) for limit in limits if limit and all(map(str.isdigit, limit))]
    return max(1, math.floor(min(shares))) if shares else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
