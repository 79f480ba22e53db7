"""Times a vision tower of Qwen's real size, with random weights, on one image of 1,024 by 1,024 pixels."""

import argparse
import contextlib
import functools
import time
from pathlib import Path

import gguf
import numpy as np

import ktiree
from build_tools.benchmark.interleaving import Contenders, Results, interleaved
from build_tools.benchmark.peers import Peer
from ktiree.engine.model import parts_of
from ktiree.images.resizing import Tiles
from ktiree.measuring.slices import SLICES, slice_file

SIDE = 1024
_TEXT_MODEL = "qwen3.6-35b"
_WIDTH, _INTERMEDIATE, _LAYERS, _HEADS, _PATCH, _TABLE_SIDE = 1152, 4304, 27, 16, 16, 48


def tower(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """llama.cpp's `libmtmd.so` must be beside the `--llama-bench` that is called llama.cpp."""
    programs, ours = dict(options.llama_bench), {}
    theirs: Contenders = {}
    with contextlib.ExitStack() as stack:

        def peer(name: str, *arguments: object) -> functools.partial[float]:
            started = stack.enter_context(contextlib.closing(Peer(f"tower_peers.{name}", *arguments, runtime.threads)))
            return functools.partial(started.turn, "seconds")

        for label, weights in [("F16", None), ("int8", "int8")]:
            model = ktiree.load(_model_folder(options.keep, "F16") / "model.gguf", weights=weights, runtime=runtime)
            ours[f"ktiree {label} s"] = functools.partial(_our_seconds, stack.enter_context(model))
        for kind in ("F16", "Q8_0") if "llama.cpp" in programs else ():
            mmproj = _model_folder(options.keep, kind) / "mmproj.gguf"
            theirs[f"llama.cpp {kind} s"] = peer("LlamaTower", programs["llama.cpp"].parent, mmproj)
        for dtype in ("float32", "bfloat16") if runtime.target in ("amx", "avx512-bf16") else ("float32",):
            theirs[f"transformers {dtype} s"] = peer("TransformersTower", dtype)
        figures = interleaved(ours | theirs, options.long_rounds)
    best = min(figures[label] for label in theirs)
    return {"qwen tower": figures | {f"{label[:-2]} speedup": best / figures[label] for label in ours}}


def _our_seconds(model: ktiree.Model) -> float:
    encoder = parts_of(model).engine.images
    assert encoder
    encoder.tower.load()
    pixels = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    start = time.perf_counter()
    list(encoder.tower.encode(Tiles([pixels])))
    return time.perf_counter() - start


def _model_folder(keep: Path, kind: str) -> Path:
    (folder := keep / f"tower-{kind}").mkdir(exist_ok=True)
    if not (folder / "model.gguf").exists():
        _write_mmproj(folder / "mmproj.gguf", gguf.GGMLQuantizationType[kind])
        (folder / "model.gguf").hardlink_to(slice_file(_TEXT_MODEL, keep, layers=1))
    return folder


def _write_mmproj(file: Path, kind: gguf.GGMLQuantizationType) -> None:
    writer, random, output = gguf.GGUFWriter(file, "clip"), np.random.default_rng(0), SLICES[_TEXT_MODEL].hidden
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("qwen3vl_merger")
    settings = {"projection_dim": output, "image_size": _PATCH * _TABLE_SIDE, "patch_size": _PATCH, "use_gelu": True}
    settings |= {"embedding_length": _WIDTH, "feed_forward_length": _INTERMEDIATE, "block_count": _LAYERS}
    floats = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "attention_layernorm_eps": 1e-6}
    for name, value in (settings | floats | {"head_count": _HEADS, "spatial_merge_size": 2}).items():
        getattr(writer, f"add_vision_{name}")(value)

    layer = {"ln1": (_WIDTH,), "ln2": (_WIDTH,), "attn_qkv": (3 * _WIDTH, _WIDTH), "attn_out": (_WIDTH, _WIDTH)}
    layer |= {"ffn_up": (_INTERMEDIATE, _WIDTH), "ffn_down": (_WIDTH, _INTERMEDIATE)}
    shapes = {f"v.blk.{index}.{name}": shape for index in range(_LAYERS) for name, shape in layer.items()}
    shapes |= {"v.post_ln": (_WIDTH,), "mm.0": (4 * _WIDTH, 4 * _WIDTH), "mm.2": (output, 4 * _WIDTH)}
    shapes["v.patch_embd"] = _WIDTH, 3, _PATCH, _PATCH
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    tensors |= {"v.patch_embd.weight.1": shapes["v.patch_embd"], "v.position_embd.weight": (_TABLE_SIDE**2, _WIDTH)}
    for name, shape in tensors.items():
        values = random.standard_normal(shape, np.float32) * 0.02 + (len(shape) == 1 and name.endswith("weight"))
        if len(shape) != 2 or "position" in name:
            writer.add_tensor(name, values)
        else:  # As llama.cpp's converter does, it leaves in F16 the rows that whole blocks do not fit.
            own = gguf.GGMLQuantizationType.F16 if shape[1] % 32 else kind
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
