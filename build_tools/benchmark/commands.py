"""Measures the time and peak memory of a `ktiree` command in a subprocess."""

import os
import subprocess
import sys
import time
from pathlib import Path

from build_tools.benchmark.interleaving import Figures

# A child's peak starts from its parent's size, so a small process in between starts the command and reports on it.
_REPORTER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def command_costs(cache: Path, *arguments: object) -> Figures:
    """Returns the wall-clock time, and the peak resident set of the command or of any compiler that it starts."""
    command = [sys.executable, "-c", _REPORTER, sys.executable, "-m", "ktiree", *map(str, arguments)]
    environment, start = os.environ | {"KTIREE_CACHE": str(cache)}, time.perf_counter()
    kibibytes = subprocess.check_output(command, env=environment, stdin=subprocess.DEVNULL)
    return {"s": time.perf_counter() - start, "peak MB": int(kibibytes) * 1024 / 1e6}
