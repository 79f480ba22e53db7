"""The CPUs that this process may use."""

import math
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Topology:
    cpus: frozenset[int]  # The affinity mask.
    cores: int  # Physical cores among them.
    nodes: int  # NUMA nodes among them.
    quota: int | None  # Whole CPUs that the cgroup allows, if it sets a limit.

    @property
    def default_threads(self) -> int:
        """A worker per core. Workers beyond a quota would be stopped while the others wait for them."""
        return min(self.cores, self.quota or self.cores)


def detect_topology(root: Path = Path("/")) -> Topology:
    cpus = frozenset(os.sched_getaffinity(0))
    folders = [root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus]
    cores = {_read(folder / "topology/thread_siblings_list") or folder.name for folder in folders}
    nodes = {node.name for folder in folders for node in folder.glob("node[0-9]*")}
    return Topology(cpus, len(cores), len(nodes) or 1, _cpu_quota(root))


def _cpu_quota(root: Path) -> int | None:
    cgroups = root / "sys/fs/cgroup"
    memberships = _read(root / "proc/self/cgroup").splitlines()
    own = next((Path(line.removeprefix("0::/")) for line in memberships if line.startswith("0::/")), Path())
    limits = [_read(cgroups / group / "cpu.max").split() for group in (own, *own.parents)]
    limits.append([_read(cgroups / "cpu/cpu.cfs_quota_us"), _read(cgroups / "cpu/cpu.cfs_period_us")])  # Version 1.
    shares = [int(limit[0]) / int(limit[1]) for limit in limits if limit and all(map(str.isdigit, limit))]
    return max(1, math.floor(min(shares))) if shares else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
