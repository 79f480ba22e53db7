"""Runs kt-kernel's own wrapper on a saved case, with no GPU. Its threads never end, so it has this process."""

import os
import sys

import torch

os.environ["KT_FORCE_SYNC_SUBMIT"] = "1"


def unpinned(make):
    return lambda *sizes, pin_memory=False, **options: make(*sizes, **options)


torch.zeros, torch.empty, torch.full = map(unpinned, (torch.zeros, torch.empty, torch.full))

import kt_kernel.utils.amx  # noqa: E402

# Its AVX2 kernel for RAWINT4 reads the checkpoint's tensors in place, and crashes once its wrapper has deleted them.
kt_kernel.utils.amx.NativeMoEWrapper.__delattr__ = lambda wrapper, name: None

results = []
for case in torch.load(sys.argv[1]):
    wrapper = kt_kernel.KTMoEWrapper(**case["options"])
    wrapper.load_weights(case["map"])
    results.append(wrapper.forward(*case["inputs"], 0).clone())
torch.save(results, sys.argv[2])
os._exit(0)
