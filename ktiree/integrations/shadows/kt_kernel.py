"""Replaces `kt_kernel` with ktiree's module while this folder is first on the import path."""

import os
import sys

import ktiree
from ktiree.integrations import kt_kernel

sys.modules[__name__] = kt_kernel
print(f"ktiree {ktiree.__version__} takes the place of kt-kernel in process {os.getpid()}", file=sys.stderr, flush=True)
