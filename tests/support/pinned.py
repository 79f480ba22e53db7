"""Weights that are the same on every machine, for tests that pin their bytes."""

import gguf
import gguf_models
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


def save_in_q5_1(folder):
    def encode(name, values):
        data = gguf.quantize(values, gguf.GGMLQuantizationType.Q5_1)
        return data, "Q5_1", values

    gguf_models.convert(save_model("granitemoe", folder / "original"), folder / "q5_1.gguf", encode=encode)
    return folder / "q5_1.gguf"


def save_model(family, folder):
    def replace_all(tensors):
        tensors.update({name: each.mul(0).add(0.5) for name, each in tensors.items() if each.is_floating_point()})
        replace_floats(tensors)

    published.edit_tensors(tiny_models.save(family, folder) / "model.safetensors", replace_all)
    return folder
