"""Times Granite against llama.cpp."""

import contextlib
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
GGUF_KIND = "Q4_K_M"


def has_llama_cpp() -> bool:
    is_installed = importlib.util.find_spec("llama_cpp") is not None
    if not is_installed:
        print("llama.cpp is left out; docs/performance.md tells how to add it", file=sys.stderr)
    return is_installed


def against_llama(runtime: ktiree.Runtime, limits: Limits, rounds: int, folder: Path) -> Results:
    if not has_llama_cpp():
        return {}
    from build_tools.benchmark.llama_model import gguf_file

    results, file = {}, gguf_file(GRANITE, GGUF_KIND, folder)
    with ktiree.load(file, runtime=runtime) as model, contextlib.ExitStack() as stack:
        peers = {
            f"llama.cpp{name} tokens/s": stack.enter_context(
                contextlib.closing(Peer("llama_model.LlamaModel", file, runtime.threads, flash))
            )
            for name, flash in [("", False), (" with flash attention", True)]
        }
        for phase, peak in [("prefill", "bytes"), ("decode", None)]:
            theirs = {label: functools.partial(peer.turn, f"{phase}_rate") for label, peer in peers.items()}
            ours = functools.partial(turn, workloads.RATES[phase], model)
            figures = interleaved({"ktiree tokens/s": ours, **limits.contenders(peak), **theirs}, rounds)
            figures["speedup"] = figures["ktiree tokens/s"] / max(figures[label] for label in peers)
            results[f"granite {GGUF_KIND} {phase}"] = figures
        figures |= bandwidth_figures(model, figures)
    return results


def bandwidth_figures(model: ktiree.Model, figures: Figures) -> Figures:
    """Returns the bytes that decode reads per token, in active weights and KV cache, and their share of bandwidth."""
    costs = step_costs(parts_of(model).runner, 1, 1 + workloads.DECODE_TOKENS // 2)
    total = sum(cost.bytes for cost in costs.values())
    share = total * figures["ktiree tokens/s"] / (1e9 * figures["read GB/s"])
    return {"MB per token": total / 1e6, "share of bandwidth": share}
