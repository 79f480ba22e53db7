"""Granite, against llama.cpp and transformers."""

import functools
import importlib.util
import sys
import time
from pathlib import Path

import ktiree
from build_tools.benchmark.interleaving import Figures, Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.peers import Peer
from ktiree.cli import workloads
from ktiree.engine.model import parts_of
from ktiree.modeling.contents import expert_names

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


GGUF_KINDS = ("Q4_0", "Q4_K_M")
DEPTH = 4096


def against_llama(runtime: ktiree.Runtime, limits: Limits, rounds: int, folder: Path) -> Results:
    if not importlib.util.find_spec("llama_cpp"):
        print("llama.cpp is left out; docs/performance.md tells how to add it", file=sys.stderr)
        return {}
    from build_tools.benchmark.llama_model import gguf_file

    results = {}
    for kind in GGUF_KINDS:
        model = ktiree.load(file := gguf_file(GRANITE, kind, folder), runtime=runtime)
        peers = {
            f"llama.cpp{name} tokens/s": Peer("llama_model.LlamaModel", file, runtime.threads, flash)
            for name, flash in [("", False), (" with flash attention", True)]
        }
        for work, depth in [("prefill", None), ("decode", 1), (f"decode at {DEPTH}", DEPTH)]:
            method, settings = ("decode_rate", [depth]) if depth else ("prefill_rate", [])
            theirs = {label: functools.partial(peer.turn, method, *settings) for label, peer in peers.items()}
            ours = functools.partial(turn, getattr(workloads, method), model, *settings)
            figures = interleaved(
                {"ktiree tokens/s": ours, **limits.contenders(None if depth else "bytes"), **theirs}, rounds
            )
            figures["speedup"] = figures["ktiree tokens/s"] / max(figures[label] for label in peers)
            results[f"granite {kind} {work}"] = figures | (_bandwidth_figures(model, depth, figures) if depth else {})
        for peer in peers.values():
            peer.close()
        results[f"granite {kind} decode"]["share outside kernels"] = _share_outside_kernels(model)
    return results


def _share_outside_kernels(model: ktiree.Model) -> float:
    """The calling thread's time, for which the workers wait: Python, submitting, and sampling."""
    workloads.decode_rate(model)
    busy, start = time.thread_time(), time.perf_counter()
    for _ in range(4):
        workloads.decode_rate(model)
    return (time.thread_time() - busy) / (time.perf_counter() - start)


def against_transformers(runtime: ktiree.Runtime, limits: Limits, rounds: int) -> Results:
    model = ktiree.load(GRANITE, weights="int4", runtime=runtime)
    # Without bf16 instructions, transformers is far faster in float32.
    peers = {
        dtype: Peer("transformers_model.TransformersModel", GRANITE, dtype, runtime.threads)
        for dtype in ("bfloat16", "float32")
    }
    plugged = {
        f"transformers with ktiree {weights} experts tokens/s": Peer(
            "transformers_model.TransformersModel", GRANITE, "bfloat16", runtime.threads, weights
        )
        for weights in ("bf16", "int4")
    }
    results = {}
    for phase, rate in [("prefill", workloads.prefill_rate), ("decode", workloads.decode_rate)]:
        theirs = {
            f"transformers {dtype} {experts} tokens/s": functools.partial(peer.turn, f"{phase}_rate", experts)
            for dtype, peer in peers.items()
            for experts in ("eager", "grouped_mm")
        }
        ours = {"ktiree tokens/s": functools.partial(turn, rate, model)}
        ours |= {label: functools.partial(peer.turn, f"{phase}_rate", "ktiree") for label, peer in plugged.items()}
        figures = interleaved({**ours, **limits.contenders(), **theirs}, rounds)
        for dtype in peers:
            best = max(figures[name] for name in theirs if dtype in name)
            figures[f"speedup over {dtype}"] = figures["ktiree tokens/s"] / best
        results[f"granite {phase}"] = figures
    decode = results["granite decode"]
    decode |= _bandwidth_figures(model, 1, decode)
    for peer in [*peers.values(), *plugged.values()]:
        peer.close()
    return results


def _bandwidth_figures(model: ktiree.Model, depth: int, figures: Figures) -> Figures:
    """A token reads its share of the weights, and all of the f16 cache."""
    contents = parts_of(model).runner.contents
    spec, shares = contents.model, {"embedding": float(contents.model.tied_embedding)}
    for layer, ffn in spec.routed_layers.items():
        shares |= dict.fromkeys(expert_names(layer), ffn.router.top_k / ffn.experts)
    total = sum(shares.get(name, 1) * sum(packing.sizes.values()) for name, packing in contents.packings.items())
    for shape, layers in spec.cache_groups.items():
        token_bytes = 2 * len(layers) * shape.kv_heads * (shape.key_dim + shape.value_dim)
        total += token_bytes * (depth + workloads.DECODE_TOKENS / 2)
    share = total * figures["ktiree tokens/s"] / (1e9 * figures["read GB/s"])
    return {"MB per token": total / 1e6, "share of bandwidth": share}
