"""Integrations with other engines. These modules need torch, so import each one explicitly."""

import os
import sys


def replace_kt_kernel_if_asked() -> None:
    """Serves as SGLang's plug-in. With `KTIREE_SGLANG=1`, it replaces `kt_kernel` here and in child processes."""
    if os.environ.get("KTIREE_SGLANG") == "1":
        from ktiree.integrations import kt_kernel, shadow_path

        sys.modules["kt_kernel"] = kt_kernel
        sys.path.insert(0, shadow_path.SHADOWS)  # multiprocessing passes sys.path to spawned processes.
        os.environ["PYTHONPATH"] = shadow_path.shadowing_path()
