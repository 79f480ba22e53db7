"""ktiree inside other engines. Each module here needs torch, and is imported by its own name."""

import os
import sys


def replace_kt_kernel_if_asked() -> None:
    """SGLang's plug-in. With `KTIREE_SGLANG=1`, its `import kt_kernel` gets `ktiree.integrations.kt_kernel`."""
    if os.environ.get("KTIREE_SGLANG") == "1":
        from ktiree.integrations import kt_kernel

        sys.modules["kt_kernel"] = kt_kernel
