"""Runs kt-kernel's own wrapper on a saved case, with no GPU. Its threads never end, so it has this process."""

import os
import sys

import torch

os.environ["KT_FORCE_SYNC_SUBMIT"] = "1"
for name in ("zeros", "empty", "full"):
    setattr(torch, name, lambda *sizes, made=getattr(torch, name), pin_memory=False, **options: made(*sizes, **options))

import kt_kernel  # noqa: E402

results = []
for case in torch.load(sys.argv[1]):
    wrapper = kt_kernel.KTMoEWrapper(**case["options"])
    wrapper.load_weights(case["map"])
    results.append(wrapper.forward(*case["inputs"], 0).clone())
torch.save(results, sys.argv[2])
os._exit(0)
