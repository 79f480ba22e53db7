"""Granite, against transformers."""

import functools

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.peers import Peer
from ktiree.cli import workloads

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def whole_model(runtime: ktiree.Runtime, limits: Limits, rounds: int) -> Results:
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
    decode["MB per token"] = weight_bytes_per_token(model) / 1e6
    decode["share of bandwidth"] = decode["MB per token"] * decode["ktiree tokens/s"] / (1000 * decode["read GB/s"])
    for peer in [*peers.values(), *plugged.values()]:
        peer.close()
    return results


def weight_bytes_per_token(model: ktiree.Model) -> float:
    contents = model._decoder.contents
    sizes = contents.architecture
    total = 0.0
    for name, packing in contents.packings.items():
        if name != "embedding" or sizes.tied_embedding:
            share = sizes.experts_per_token / sizes.experts if len(packing.shape) == 3 else 1
            total += share * sum(packing.sizes.values())
    return total
