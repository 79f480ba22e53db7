"""Matrices in ik_llama.cpp's types, some from a file that ik_llama.cpp quantized, wrote and decoded."""

import functools

import numpy as np
from paths import DATA

import ktiree
from ktiree.checkpoints.gguf.files import read_header
from ktiree.checkpoints.stored import open_local

# The type of a block's scale, or of a row's in the second table.
BLOCK_SCALES = dict.fromkeys(["Q6_0", "IQ2_K", "IQ3_K", "IQ4_K", "IQ5_K", "IQ6_K"], "f2")
ROW_SCALES = dict.fromkeys(["IQ2_KS", "IQ2_KL", "IQ3_KS"], "f2")
ROW_SCALES |= dict.fromkeys(["IQ4_KS", "IQ4_KSS", "IQ5_KS", "IQ1_KT", "IQ2_KT", "IQ3_KT", "IQ4_KT"], "f4")
PLAIN = BLOCK_SCALES | ROW_SCALES
INTERLEAVED = [f"{type}_R4" for type in ("Q6_0", "IQ2_K", "IQ3_K", "IQ4_K", "IQ5_K", "IQ4_KS", "IQ5_KS")]


@functools.cache
def written(type):
    """Eight rows of 512 inputs, and their values."""
    with open_local(DATA / "ik_types.gguf") as file:
        _, tensors = read_header(file)
    assert tensors[type].gguf_type == type
    return tensors[type][:], tensors[f"{type.removesuffix('_R4')}.values"][:].view(np.float32)


def block_inputs(type):
    return 32 if type == "Q6_0" else 256


def with_scales(type, blocks, scales):
    """Returns the rows of `blocks` [rows, blocks, bytes], with one scale throughout each."""
    bits = np.asarray(scales, PLAIN[type])[:, None].view(np.uint8)
    if type in ROW_SCALES:
        return np.hstack([bits, blocks.reshape(len(blocks), -1)])
    return np.dstack([np.broadcast_to(bits[:, None], (*blocks.shape[:2], 2)), blocks[..., 2:]]).reshape(len(blocks), -1)


def block_bytes(type):
    row_scale_bytes = np.dtype(PLAIN[type]).itemsize if type in ROW_SCALES else 0
    return (written(type)[0].shape[1] - row_scale_bytes) // (512 // block_inputs(type))


def random_rows(type, *shape, seed=0):
    """Random bytes, with scales that keep activations near 1, and their values."""
    random, rows = np.random.default_rng([seed, *shape]), np.prod(shape[:-1])
    blocks = random.integers(0, 256, (rows, shape[-1] // block_inputs(type), block_bytes(type)), np.uint8)
    spread = decoded(type, with_scales(type, blocks[:32], np.ones(len(blocks[:32])))).std()
    scales = random.choice([-1, 1], rows) * random.uniform(0.7, 1.3, rows) * shape[-1] ** -0.5 / spread
    data = with_scales(type, blocks, scales).reshape(*shape[:-1], -1)
    return data, decoded(type, data)


def decoded(type, data):
    """test_ik_types.py holds these values to ik_llama.cpp's."""
    return ktiree.Weight.from_gguf(data, type).dequantize()
