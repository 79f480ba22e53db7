"""Runs kt-kernel's own wrapper on a saved case, with no GPU. Its threads never end, so it has this process."""

import os
import sys

import torch

os.environ["KT_FORCE_SYNC_SUBMIT"] = "1"


def unpinned(make):
    return lambda *sizes, pin_memory=False, **options: make(*sizes, **options)


torch.zeros, torch.empty, torch.full = map(unpinned, (torch.zeros, torch.empty, torch.full))

import kt_kernel  # noqa: E402

results = []
for case in torch.load(sys.argv[1]):
    wrapper = kt_kernel.KTMoEWrapper(**case["options"])
    wrapper.load_weights(case["map"])
    results.append(wrapper.forward(*case["inputs"], 0).clone())
torch.save(results, sys.argv[2])
os._exit(0)
