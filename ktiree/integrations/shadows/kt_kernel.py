"""What `import kt_kernel` finds while this folder leads the path."""

import os
import sys

import ktiree
from ktiree.integrations import kt_kernel

sys.modules[__name__] = kt_kernel
print(f"ktiree {ktiree.__version__} takes the place of kt-kernel in process {os.getpid()}", file=sys.stderr, flush=True)
