"""Runs the benchmarks: `python -m build_tools.benchmark`, on an idle machine. docs/performance.md has the method."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import ktiree
from build_tools.benchmark import formats, many_cores, real_widths
from build_tools.benchmark.accuracy import accuracy
from build_tools.benchmark.agent_turn import agent_turns
from build_tools.benchmark.draft_head import draft_head
from build_tools.benchmark.interleaving import Results
from build_tools.benchmark.layers import expert_layers
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.models import against_llama
from build_tools.benchmark.paging import paging
from build_tools.benchmark.plots import draw_headline
from build_tools.benchmark.start_up import start_up
from build_tools.benchmark.tower import tower
from ktiree.measuring.slices import SLICES
from ktiree.tables.targets import cpu_name

Benchmark = Callable[[ktiree.Runtime, Limits, argparse.Namespace], Results]
BENCHMARKS: dict[str, Benchmark] = {
    "headline": lambda runtime, _, options: agent_turns(runtime, options),
    "short": lambda *context: real_widths.against_llama_bench(real_widths.SHORT, *context),
    "ik-types": lambda *context: real_widths.against_llama_bench(real_widths.IK_TYPES, *context),
    "granite": lambda runtime, limits, options: against_llama(runtime, limits, options.rounds, options.keep),
    "layer": expert_layers,
    "draft-head": lambda runtime, _, options: draft_head(runtime, options),
    "tower": lambda runtime, _, options: tower(runtime, options),
    "paging": lambda runtime, _, options: paging(runtime, options),
    "many-cores": lambda runtime, _, options: many_cores.modelled(runtime, options),
    "host": lambda runtime, _, options: many_cores.host_time(runtime, options),
    "accuracy": lambda runtime, _, options: accuracy(runtime, options.keep),
    "start-up": lambda runtime, _, options: start_up(options.rounds),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--slices", nargs="+", choices=SLICES, default=list(SLICES), help="for headline and short")
    parser.add_argument(
        "--formats", nargs="+", choices=formats.FORMATS, default=["int4", "int8", "fp8"], help="for layer"
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=1, help="for headline and tower, whose turns take minutes")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="for results.json and the plot")
    parser.add_argument("--keep", type=Path, help="a folder that keeps GGUF files and the peers' settings between runs")
    parser.add_argument(
        "--llama-bench",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "PATH"),
        help="a peer for the slices; the headline takes only the first",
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
    draw_headline(results, options.output / "headline.svg")


if __name__ == "__main__":
    main()
