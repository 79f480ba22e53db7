"""Builds the benchmark's C helpers for this CPU."""

import subprocess
import sys
from pathlib import Path

from ktiree.utils.files import BUILT_KERNELS


def build_library(name: str) -> Path:
    output = BUILT_KERNELS / "benchmark" / f"{name}.so"
    output.parent.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name(f"{name}.c")
    flags = ["-O3", "-march=native", "-shared", "-fPIC", "-fno-sanitize=all"]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, str(source), "-o", str(output)], check=True)
    return output
