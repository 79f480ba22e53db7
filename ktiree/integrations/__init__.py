"""ktiree inside other engines. The modules here need torch, and are imported by their own names."""

import os
import sys


def replace_kt_kernel_if_asked() -> None:
    """SGLang's plug-in. With `KTIREE_SGLANG=1`, `import kt_kernel` gives ours, here and in the processes to come."""
    if os.environ.get("KTIREE_SGLANG") == "1":
        from ktiree.integrations import kt_kernel, shadow_path

        sys.modules["kt_kernel"] = kt_kernel
        sys.path.insert(0, shadow_path.SHADOWS)  # A spawned process is sent this.
        os.environ["PYTHONPATH"] = shadow_path.shadowing_path()
