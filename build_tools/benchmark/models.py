"""Times Granite against llama.cpp."""

import functools
import importlib.util
import sys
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


def bandwidth_figures(model: ktiree.Model, depth: int, figures: Figures) -> Figures:
    """Returns the bytes that decode reads per token, in active weights and KV cache, and their share of bandwidth."""
    costs = step_costs(parts_of(model).runner, 1, depth + workloads.DECODE_TOKENS // 2)
    total = sum(cost.bytes for cost in costs.values())
    share = total * figures["ktiree tokens/s"] / (1e9 * figures["read GB/s"])
    return {"MB per token": total / 1e6, "share of bandwidth": share}
