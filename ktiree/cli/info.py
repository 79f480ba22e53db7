"""`ktiree info`: what ktiree makes of this machine."""

import importlib.metadata
import json
from typing import Any

from ktiree.cli.options import AsJson
from ktiree.files import cache_folder
from ktiree.targets import cpu_name, runnable_targets
from ktiree.version import __version__


def info(as_json: AsJson = False) -> None:
    """Show the CPU, the chosen target and why, the threads and the modules."""
    from ktiree.compiler.module_folder import choose_modules
    from ktiree.runtime.modules import installed_modules
    from ktiree.runtime.topology import detect_topology

    target, reason, modules = choose_modules(None)
    topology = detect_topology()
    threads = topology.default_threads
    facts = {
        "version": __version__,
        "iree": importlib.metadata.version("iree-base-runtime"),
        "cpu": cpu_name(),
        "target": target.name,
        "target_reason": reason,
        "tuned_for": target.tuning,
        "runnable_targets": [each.name for each in runnable_targets()],
        "nodes": len(topology.working_nodes),
        "topology": topology.describe(),
        "cores": topology.cores,
        "cpu_quota": topology.quota,
        "threads": threads,
        "shards": list(map(str, topology.place(threads, min(threads, len(topology.working_nodes))))),
        "modules": [str(path) for path in (modules or installed_modules(target)).values()],
        "cache": str(cache_folder()),
    }
    print_facts(facts, as_json)


def print_facts(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        if isinstance(value, dict):
            value = [f"{figure:>9.3f}  {part}" for part, figure in value.items()]
        lines = value if isinstance(value, list) else ["none" if value is None else value]
        print(f"{name.replace('_', ' '):<{width}}" + f"\n{'':<{width}}".join(map(str, lines)))
