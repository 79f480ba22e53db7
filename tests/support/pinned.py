"""Weights that are the same on every machine, for tests that pin their bytes."""

import numpy as np
import published
import tiny_models
import torch


def noise(shape, seed=0):
    """Multiples of 1/256, which every CPU draws alike."""
    return np.random.default_rng(seed).integers(-127, 128, shape).astype(np.float32) / 256


def replace_floats(tensors):
    for seed, name in enumerate(sorted(tensors)):
        if tensors[name].is_floating_point() and not name.endswith("bias"):
            tensors[name] = torch.from_numpy(noise(tensors[name].shape, seed)).to(tensors[name].dtype)


def save_model(family, folder):
    def replace_all(tensors):
        tensors.update({name: tensor.mul(0).add(0.5) for name, tensor in tensors.items()})
        replace_floats(tensors)

    published.edit_tensors(tiny_models.save(family, folder) / "model.safetensors", replace_all)
    return folder
