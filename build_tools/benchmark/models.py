"""Times Granite against llama.cpp and transformers."""

import functools
import importlib.util
import resource
import sys
import threading
import time
from pathlib import Path

import ktiree
from build_tools.benchmark.interleaving import Figures, Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.peers import Peer
from ktiree.engine.model import parts_of
from ktiree.measuring import workloads
from ktiree.measuring.step_costs import step_costs

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GGUF_KINDS = ("Q4_0", "Q4_K_M")
DEPTH = 4096


def has_llama_cpp() -> bool:
    is_installed = importlib.util.find_spec("llama_cpp") is not None
    if not is_installed:
        print("llama.cpp is left out; docs/performance.md tells how to add it", file=sys.stderr)
    return is_installed


def against_llama(runtime: ktiree.Runtime, limits: Limits, rounds: int, folder: Path) -> Results:
    if not has_llama_cpp():
        return {}
    from build_tools.benchmark.llama_model import gguf_file

    results = {}
    for kind in GGUF_KINDS:
        model = ktiree.load(file := gguf_file(GRANITE, kind, folder), runtime=runtime)
        peers = {
            f"llama.cpp{name} tokens/s": Peer("llama_model.LlamaModel", file, runtime.threads, flash)
            for name, flash in [("", False), (" with flash attention", True)]
        }
        for phase, depth in [("prefill", None), ("decode", 1), (f"decode at {DEPTH}", DEPTH)]:
            method, settings = ("decode_rate", [depth]) if depth else ("prefill_rate", [])
            theirs = {label: functools.partial(peer.turn, method, *settings) for label, peer in peers.items()}
            ours = functools.partial(turn, getattr(workloads, method), model, *settings)
            figures = interleaved(
                {"ktiree tokens/s": ours, **limits.contenders(None if depth else "bytes"), **theirs}, rounds
            )
            figures["speedup"] = figures["ktiree tokens/s"] / max(figures[label] for label in peers)
            results[f"granite {kind} {phase}"] = figures | (bandwidth_figures(model, depth, figures) if depth else {})
        for peer in peers.values():
            peer.close()
    return results


def decoding_overheads(runtime: ktiree.Runtime) -> Results:
    """Measures the engine thread's share of a decode step, for which the workers wait, and the sleeps per step."""
    others = set(threading.enumerate())
    model = ktiree.load(GRANITE, weights="int4", runtime=runtime)
    workloads.decode_rate(model)
    (engine,) = (thread for thread in set(threading.enumerate()) - others if thread.name == "ktiree-engine")
    assert engine.ident
    clock, repeats = time.pthread_getcpuclockid(engine.ident), 8

    def counters() -> list[float]:
        return [time.perf_counter(), time.clock_gettime(clock), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw]

    before = counters()
    for _ in range(repeats):
        workloads.decode_rate(model)
    seconds, busy, sleeps = (now - then for now, then in zip(counters(), before, strict=True))
    steps = repeats * (workloads.DECODE_TOKENS + 1)
    return {"granite int4 decode": {"share outside kernels": busy / seconds, "sleeps per step": sleeps / steps}}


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
    for phase, rate in workloads.RATES.items():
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
    decode |= bandwidth_figures(model, 1, decode)
    for peer in [*peers.values(), *plugged.values()]:
        peer.close()
    return results


def bandwidth_figures(model: ktiree.Model, depth: int, figures: Figures) -> Figures:
    """Returns the bytes that decode reads per token, in active weights and KV cache, and their share of bandwidth."""
    costs = step_costs(parts_of(model).runner, 1, depth + workloads.DECODE_TOKENS // 2)
    total = sum(cost.bytes for cost in costs.values())
    share = total * figures["ktiree tokens/s"] / (1e9 * figures["read GB/s"])
    return {"MB per token": total / 1e6, "share of bandwidth": share}
