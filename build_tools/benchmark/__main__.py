"""Runs the benchmarks: `python -m build_tools.benchmark`, on an idle machine. docs/performance.md has the method."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import ktiree
from build_tools.benchmark import attention, calls, formats, layers, many_cores, models, real_widths, server
from build_tools.benchmark.accuracy import accuracy
from build_tools.benchmark.activations import custom_activation
from build_tools.benchmark.agent_turn import WORK, agent_turns
from build_tools.benchmark.bundling import bundling
from build_tools.benchmark.draft_head import draft_head
from build_tools.benchmark.interleaving import Results
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.paging import paging
from build_tools.benchmark.pass_key import pass_key
from build_tools.benchmark.plots import draw_plots
from build_tools.benchmark.prompt_cache import prompt_cache
from build_tools.benchmark.repacking import repacking
from build_tools.benchmark.scaling import scaling
from build_tools.benchmark.serving import serving
from build_tools.benchmark.sharding import sharding
from build_tools.benchmark.start_up import start_up
from build_tools.benchmark.thread_scaling import thread_scaling
from build_tools.benchmark.tool_calls import tool_calls
from build_tools.benchmark.tower import tower
from ktiree.tables.targets import cpu_name

Benchmark = Callable[[ktiree.Runtime, Limits, argparse.Namespace], Results]
BENCHMARKS: dict[str, Benchmark] = {
    "headline": lambda runtime, _, options: agent_turns(runtime, options),
    "slices": lambda *context: real_widths.against_llama_bench(real_widths.SHORT, *context),
    "few-tokens": lambda runtime, _, options: real_widths.few_tokens(runtime, options),
    "draft-head": lambda runtime, _, options: draft_head(runtime, options),
    "no-amx": lambda runtime, *context: real_widths.without_amx(runtime.threads, *context),
    "hybrids": lambda *context: real_widths.against_llama_bench(real_widths.HYBRIDS, *context),
    "indexer": lambda runtime, _, options: real_widths.indexer(runtime, options),
    "low-bit": lambda *context: real_widths.against_llama_bench(real_widths.LOW_BIT, *context),
    "ik-types": lambda *context: real_widths.against_llama_bench(real_widths.IK_TYPES, *context),
    "tower": lambda runtime, _, options: tower(runtime, options),
    "paging": lambda runtime, _, options: paging(runtime, options),
    "many-cores": lambda runtime, _, options: many_cores.modelled(runtime, options),
    "host": lambda runtime, _, options: many_cores.host_time(runtime, options),
    "threads": lambda runtime, _, options: thread_scaling(runtime.threads, options),
    "two-shards": lambda runtime, _, options: real_widths.two_shards(runtime.threads, options),
    "overheads": lambda runtime, *_: models.decoding_overheads(runtime),
    "qwen": lambda runtime, limits, options: layers.expert_layers("qwen", formats.FORMATS, runtime, limits, options),
    "kimi": lambda runtime, limits, options: layers.expert_layers("kimi", ["int4"], runtime, limits, options),
    "avx2": lambda runtime, limits, options: layers.limited_to_avx2(runtime.threads, limits, options),
    "targets": lambda runtime, _, options: layers.by_target(runtime.threads, options),
    "granite": lambda runtime, limits, options: models.against_transformers(runtime, limits, options.rounds),
    "gguf": lambda runtime, limits, options: models.against_llama(runtime, limits, options.rounds, options.keep),
    "attention": lambda runtime, limits, options: attention.dense_attention(runtime, limits, options.rounds),
    "sparse": lambda runtime, _, options: attention.sparse_attention(runtime, options.rounds),
    "pass-key": lambda runtime, _, options: pass_key(runtime, options.keep),
    "serving": lambda runtime, _, options: serving(runtime, options.rounds),
    "server": lambda runtime, _, options: server.throughput(
        runtime, options.rounds, options.keep, options.llama_batched_bench
    ),
    "schema": lambda runtime, _, options: server.schema_cost(runtime, options.rounds),
    "tool-calls": lambda runtime, _, options: tool_calls(runtime, options.rounds),
    "endurance": lambda runtime, *_: server.endurance(runtime),
    "prompt-cache": lambda runtime, _, options: prompt_cache(runtime.threads, options.chat_tokens, options.keep),
    "calls": lambda runtime, _, options: calls.empty_calls(runtime.threads, options.rounds),
    "scaling": lambda runtime, _, options: scaling(runtime.threads, options.rounds),
    "sharding": lambda runtime, _, options: sharding(runtime, options),
    "activation": lambda runtime, _, options: custom_activation(runtime, options),
    "accuracy": lambda runtime, _, options: accuracy(runtime, options.keep),
    "start-up": lambda runtime, _, options: start_up(options.rounds),
    "repacking": lambda runtime, _, options: repacking(runtime, options.rounds),
    "bundling": lambda *_: bundling(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--slices", nargs="+", choices=WORK, help="for the headline, by default all")
    parser.add_argument("--formats", nargs="+", choices=formats.FORMATS, help="by default all for qwen, int4 for kimi")
    parser.add_argument("--tokens", nargs="+", type=int, choices=range(1, 513), metavar="N", default=[1, 8, 64, 512])
    parser.add_argument("--chat-tokens", type=int, default=20_000, help="the length of the chat in prompt-cache")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="for results.json and the plots")
    parser.add_argument("--keep", type=Path, help="a folder that keeps prompts and GGUF files between runs")
    parser.add_argument(
        "--llama-bench",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "PATH"),
        help="a baseline for the slices",
    )
    parser.add_argument(
        "--llama-batched-bench", type=Path, metavar="PATH", help="llama.cpp's program, as the server's baseline"
    )
    options = parser.parse_args()
    options.llama_bench = [(name, Path(path).resolve()) for name, path in options.llama_bench]
    runtime = ktiree.Runtime(threads=options.threads)
    limits = Limits(runtime.threads)
    results: Results = {}
    with tempfile.TemporaryDirectory() as temporary:
        options.keep = options.keep or Path(temporary)
        for folder in (options.keep, options.output):
            folder.mkdir(parents=True, exist_ok=True)
        for benchmark in options.only:
            print(f"Timing {benchmark}", file=sys.stderr)
            for row, figures in BENCHMARKS[benchmark](runtime, limits, options).items():
                results[row] = {name: float(f"{value:.3g}") for name, value in figures.items()}
            machine = {"cpu": cpu_name(), "target": runtime.target, "threads": runtime.threads}
            (options.output / "results.json").write_text(report := json.dumps(machine | results, indent=2))
    print(report)
    draw_plots(results, options.output)


if __name__ == "__main__":
    main()
