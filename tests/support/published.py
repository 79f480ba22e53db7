"""Random matrices as each format publishes them, with their values by that format's own library if it has one."""

import json

import gguf
import ik_types
import numpy as np
import safetensors.torch
import torch

GGUF_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
GGUF_TYPES += ["Q5_1", "Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "NVFP4"]
SCALE_AT = {"Q6_K": 208, "Q2_K": 80, "Q3_K": 108}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def gguf_blocks(type, *shape, seed=0):
    """Random bytes, with scales that keep activations near 1, and their values."""
    if type in ik_types.PLAIN:
        return ik_types.random_rows(type, *shape, seed=seed)
    random, kind = np.random.default_rng([seed, *shape]), gguf.GGMLQuantizationType[type]
    size, width = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // size, width), np.uint8)
    if type == "MXFP4":
        blocks[:, 0] = random.integers(120, 123, len(blocks))
    elif type == "NVFP4":
        blocks[:, :4] = random.integers(0, 12, (len(blocks), 4))  # Subnormals too.
    elif type == "IQ1_M":
        with_scale(blocks, type, np.ones(len(blocks)))
        with_scale(
            blocks,
            type,
            random.uniform(0.7, 1.3, len(blocks)) * shape[-1] ** -0.5 / gguf.dequantize(blocks, kind).std(),
        )
    else:
        at = SCALE_AT.get(type, 0)
        # A minimum of this many scales centres the values.
        minimum = {"Q4_1": -7.5, "Q5_1": -15.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q2_K": 1.5}.get(type)
        scales = blocks[:, at : at + (4 if minimum else 2)].view(np.float16)
        factors = random.uniform(0.7, 1.3, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
        scales[...] = factors * [1, minimum][: scales.shape[1]]
        scales *= shape[-1] ** -0.5 / gguf.dequantize(blocks, kind).std()
    data = blocks.reshape(*shape[:-1], -1)
    return data, gguf.dequantize(data, kind)


def with_scale(blocks, type, scales):
    """Sets the f16 scale of each block, and that of any minimum."""
    bits = np.asarray(scales, np.float16).view(np.uint16)[:, None]
    if type == "IQ1_M":
        halves = blocks[:, 48:].view(np.uint16)
        halves[...] = halves & 0xFFF | bits >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    else:
        at, count = SCALE_AT.get(type, 0), 2 if type in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
        blocks[:, at : at + 2 * count].view(np.uint16)[...] = bits


def compressed_tensors(n, k, seed, *, group=32, dtype=torch.bfloat16, packed=torch.int32, zeros=False, order=False):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    torch.manual_seed(seed)
    group = group or k
    levels, scales = torch.randint(-8, 8, (n, k), dtype=torch.int8), _scales(k, n, k // group).to(dtype)
    points = torch.randint(-2, 2, scales.shape, dtype=torch.int8) if zeros else None
    scheme = QuantizationArgs(num_bits=4, strategy="group", group_size=group, symmetric=not zeros)
    values = dequantize(levels, scales.float(), points, scheme)
    tensors = {"weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    if zeros:
        tensors["weight_zero_point"] = pack_to_int32(points, 4, packed_dim=0)
    if order:
        shuffle = torch.randperm(k)
        levels, values, tensors["weight_g_idx"] = levels[:, shuffle], values[:, shuffle], (shuffle // group).int()
    return tensors | {"weight_packed": pack_to_int32(levels, 4).view(packed)}, values


def compressed_bytes(n, k, seed, *, group=None, dtype=torch.bfloat16, packs=True):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    torch.manual_seed(seed)
    levels, scales = (
        torch.randint(-128, 128, (n, k), dtype=torch.int8),
        (_scales(k, n, k // (group or k)) / 16).to(dtype),
    )
    codes = (
        {"weight_packed": pack_to_int32(levels, 8), "weight_shape": torch.tensor([n, k])}
        if packs
        else {"weight": levels}
    )
    return codes | {"weight_scale": scales}, levels * scales.float().repeat_interleave(group or k, 1)


def gptq(n, k, seed, *, group=64, symmetric=True, order=False, less=1, lowest=6):
    torch.manual_seed(seed)
    codes, scales = torch.randint(0, 16, (k, n)), _scales(k, k // group, n).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(lowest, 11, scales.shape)
    groups = (torch.randperm(k) if order else torch.arange(k)) // group
    tensors = {"qweight": _words(codes.T).T, "scales": scales, "g_idx": groups.int()}
    tensors["qzeros"] = _words(zeros) - less * 0x11111111
    return tensors | {"bias": torch.zeros(n).half()}, ((codes - zeros[groups]) * scales[groups].float()).T


def awq(n, k, seed, *, group=128):
    torch.manual_seed(seed)
    codes, scales = torch.randint(0, 16, (k, n)), _scales(k, k // group, n).half()
    zeros, groups = torch.randint(6, 11, scales.shape), torch.arange(k) // group
    outputs = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    tensors = {"qweight": _words(codes[:, outputs]), "qzeros": _words(zeros[:, outputs]), "scales": scales}
    return tensors, ((codes - zeros[groups]) * scales[groups].float()).T


def fp8(n, k, seed, *, block=(128, 128), name="weight_scale_inv", shape=None, dtype=torch.float32):
    torch.manual_seed(seed)
    codes = (64 * torch.randn(n, k)).to(torch.float8_e4m3fn)
    codes.view(torch.uint8)[:, 0] = torch.arange(n) % 16 + torch.arange(n) // 16 % 2 * 128  # Subnormals, and zeros.
    height, width = block[0] or n, block[1] or k
    scales = (_scales(k, -(-n // height), -(-k // width)) / 16).to(dtype)
    values = codes.float() * scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[:n, :k]
    return {"weight": codes, name: scales if shape is None else scales.reshape(shape)}, values


def mxfp4(n, k, seed, *, names=("weight", "scale"), dtype=torch.uint8):
    torch.manual_seed(seed)
    codes, exponents = torch.randint(0, 16, (n, k)), torch.randint(120, 123, (n, k // 32), dtype=torch.uint8)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])[codes] * 2 ** (exponents.float() - 127).repeat_interleave(32, 1)
    return dict(zip(names, [_words(codes).view(torch.uint8), exponents.view(dtype)], strict=True)), values


def nvfp4(n, k, seed, *, divides=False):
    """As ModelOpt saves it, or as compressed-tensors does."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme

    torch.manual_seed(seed)
    codes, whole = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8), 512 / _scales(k, 1)
    scales = (448 * torch.rand(n, k // 16) ** 0.2).to(torch.float8_e4m3fn)
    scales.view(torch.uint8)[:, 0] = torch.arange(n) % 10  # Subnormals, and zeros.
    levels, scheme = unpack_fp4_from_uint8(codes, n, k, torch.float32), preset_name_to_scheme("NVFP4", []).weights
    values = dequantize(levels, scales.float(), None, scheme, torch.float32, whole)
    if divides:
        return {
            "weight_packed": codes,
            "weight_scale": scales,
            "weight_global_scale": whole,
            "input_global_scale": whole,
        }, values
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": 1 / whole[0], "input_scale": whole[0]}, values


def mxfp8(n, k, seed):
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale

    tensors, _ = fp8(n, k, seed)
    exponents = torch.randint(116, 119, (n, k // 32), dtype=torch.uint8)
    values = tensors["weight"].float() * decompress_mx_scale(exponents).float().repeat_interleave(32, 1)
    return {"weight": tensors["weight"], "weight_scale": exponents}, values


def floats(n, k, seed, *, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    values = (torch.randn(n, k) * k**-0.5).to(dtype)
    return {"weight": values}, values.float()


def save_layer(
    folder, make, *, experts=3, hidden=256, intermediate=128, config=None, block="model.layers.3.mlp", names=PROJECTIONS
):
    """Saves experts that `make(n, k, seed)` gives, and returns the values of gate, up and down."""
    tensors, stacks = {}, [[], [], []]
    for expert in range(experts):
        for index, shape in enumerate([(intermediate, hidden)] * 2 + [(hidden, intermediate)]):
            parts, values = make(*shape, 3 * expert + index)
            tensors |= {f"{block}.experts.{expert}.{names[index]}.{part}": tensor for part, tensor in parts.items()}
            stacks[index].append(values.numpy())
    save(tensors, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return [np.stack(stack) for stack in stacks]


def gpu_buffers(folder, expert, ranks):
    """For each rank, the bytes of its slices of an expert that `save_layer` saved."""
    tensors, buffers = load(folder / "model.safetensors"), [{} for _ in range(ranks)]
    for part in ("weight", "weight_packed", "weight_scale", "weight_scale_inv"):
        names = [f"model.layers.3.mlp.experts.{expert}.{projection}.{part}" for projection in PROJECTIONS]
        if names[0] in tensors:
            gate, up, down = (tensors[name] for name in names)
            columns = [down] * ranks if down.shape[1] == 1 else down.chunk(ranks, 1)
            for own, *slices in zip(buffers, gate.chunk(ranks), up.chunk(ranks), columns, strict=True):
                gates, ups, downs = (each.contiguous().view(torch.uint8).numpy().tobytes() for each in slices)
                own |= {"w13" + "_scale" * ("scale" in part): gates + ups, "w2" + "_scale" * ("scale" in part): downs}
    return buffers


def load(path):
    """Returns copies, sorted by name. Tests derive seeds from the order, which is random with safetensors' `load`."""
    return {name: tensor.clone() for name, tensor in sorted(safetensors.torch.load_file(path).items())}


def save(tensors, path):
    safetensors.torch.save_file(
        {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}, path
    )


def edit_tensors(path, change):
    """`change` takes the tensors by name, and changes them in place."""
    tensors = load(path)
    change(tensors)
    save(tensors, path)


def _scales(k, *shape):
    return (0.7 + 0.6 * torch.rand(shape)) * k**-0.5 / 4.6


def _words(nibbles):
    return (nibbles.reshape(len(nibbles), -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
