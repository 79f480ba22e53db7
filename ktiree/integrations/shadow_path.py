"""Puts ktiree's `kt_kernel` before the real one on the import path. This module does not need torch."""

import os
from pathlib import Path

SHADOWS = str(Path(__file__).with_name("shadows"))


def shadowing_path() -> str:
    """Returns a PYTHONPATH under which even a process's earliest `import kt_kernel` finds ktiree's module."""
    return os.pathsep.join(filter(None, [SHADOWS, os.environ.get("PYTHONPATH")]))
