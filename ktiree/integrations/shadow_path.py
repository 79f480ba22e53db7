"""Puts our `kt_kernel` before kt-kernel's own. This module needs no torch."""

import os
from pathlib import Path

SHADOWS = str(Path(__file__).with_name("shadows"))


def shadowing_path() -> str:
    """A PYTHONPATH under which no process can import another `kt_kernel` than ours, however early it tries."""
    return os.pathsep.join(filter(None, [SHADOWS, os.environ.get("PYTHONPATH")]))
