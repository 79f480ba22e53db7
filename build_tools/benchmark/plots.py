"""Draws the manual's plots for the benchmarks that were run."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from build_tools.benchmark.agent_turn import WORK, row_names
from build_tools.benchmark.formats import FORMATS
from build_tools.benchmark.interleaving import Results
from build_tools.benchmark.models import DEPTH, GGUF_KINDS
from build_tools.benchmark.pass_key import CONTEXT, DEPTHS

_OURS, _MISS, _THEIRS = "#1f6fb2", "#d1495b", "#9aa0a6"
_TOKENS, _TIMES = (1, 8, 64, 512), "%.1f\N{MULTIPLICATION SIGN}"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ktiree",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def draw_plots(results: Results, folder: Path) -> None:
    for name, draw in [("headline", _headline), ("peers", _peers), ("layers", _layers), ("pass-key", _pass_key)]:
        with plt.rc_context(_STYLE):
            if figure := draw(results):
                figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def _headline(results: Results) -> Any:
    rows = {
        f"{work.title}, {label} {work.tokens:,}": results.get(row, {})
        for name, work in WORK.items()
        for label, row in zip(("prefill of", "decoding at depth"), row_names(name), strict=True)
    }
    if not all("speedup" in figures for figures in rows.values()):
        return None
    peers = [key.removesuffix(" tokens/s") for key in next(iter(rows.values())) if key.endswith(" tokens/s")][1:]
    figure, panel = plt.subplots(figsize=(7, 2.8))
    bars = panel.barh(list(rows), [figures["speedup"] for figures in rows.values()], color=_OURS)
    panel.bar_label(bars, fmt=_TIMES, padding=2)
    panel.axvline(1, color=_THEIRS)
    panel.invert_yaxis()
    panel.set_title(f"Slices in Q4_K: times as fast as {' or '.join(peers)}", loc="left")
    return figure


def _token_count(tokens: int) -> str:
    return "1 token" if tokens == 1 else f"{tokens} tokens"


def _peers(results: Results) -> Any:
    layers = {
        f"{model} int4 expert layer, {_token_count(tokens)}": f"{shape} int4 layer, {tokens} tokens"
        for shape, model in [("qwen", "Qwen3-30B"), ("kimi", "Kimi-K2")]
        for tokens in _TOKENS
    }
    phases = {"prefill": "prefill", "decode": "decoding", f"decode at {DEPTH}": f"decoding at depth {DEPTH:,}"}
    models = {
        f"Granite {kind}, {name}": f"granite {kind} {phase}" for kind in GGUF_KINDS for phase, name in phases.items()
    }
    panels = {"kt-kernel": layers, "llama.cpp": models}
    if not all("speedup" in results.get(row, {}) for rows in panels.values() for row in rows.values()):
        return None
    figure, axes = plt.subplots(2, sharex=True, figsize=(7, 4.4), height_ratios=[len(layers), len(models)])
    for panel, (peer, rows) in zip(axes, panels.items(), strict=True):
        speedups = [results[row]["speedup"] for row in rows.values()]
        panel.bar_label(panel.barh(list(rows), speedups, color=_OURS), fmt=_TIMES, padding=2)
        panel.axvline(1, color=_THEIRS)
        panel.invert_yaxis()
        panel.set_title(f"Times as fast as {peer}", loc="left")
    return figure


def _layers(results: Results) -> Any:
    rows = [[results.get(f"qwen {format} layer, {tokens} tokens", {}) for format in FORMATS] for tokens in _TOKENS]
    if not all("speedup" in figures for row in rows for figures in row):
        return None
    figure, axes = plt.subplots(1, len(_TOKENS), sharex=True, sharey=True, figsize=(8, 2.8))
    for panel, tokens, row in zip(axes, _TOKENS, rows, strict=True):
        speedups = [figures["speedup"] for figures in row]
        bars = panel.barh(FORMATS, speedups, color=[_OURS if each >= 1 else _MISS for each in speedups])
        panel.bar_label(bars, fmt=_TIMES, padding=2)
        panel.axvline(1, color=_THEIRS)
        panel.set(title=_token_count(tokens), xmargin=0.2)
    axes[0].invert_yaxis()
    figure.suptitle("A Qwen3-30B expert layer: times as fast as kt-kernel")
    return figure


def _pass_key(results: Results) -> Any:
    rows = {row.removeprefix("pass key, "): figures for row, figures in results.items() if row.startswith("pass key")}
    if not rows:
        return None
    rows = {"dense": rows.pop("dense")} | rows
    figure, (found, speed) = plt.subplots(1, 2, sharey=True, figsize=(8, 4.4), width_ratios=[3, 2])
    for place, figures in enumerate(rows.values()):
        for outcome, style in [(1, {"color": _OURS}), (0, {"color": _MISS, "marker": "x"})]:
            depths = [depth for depth in DEPTHS if figures[f"found at {depth}%"] == outcome]
            found.scatter(depths, [place] * len(depths), **style)
    found.set_yticks(range(len(rows)), list(rows))
    found.set(xticks=DEPTHS, xlabel="Depth of the key, %", title="● found, \N{MULTIPLICATION SIGN} missed")
    found.invert_yaxis()
    speeds = [figures["tokens/s"] for figures in rows.values()]
    speed.bar_label(speed.barh(range(len(rows)), speeds, color=[_THEIRS, *[_OURS] * (len(rows) - 1)]), padding=2)
    speed.set(xlabel="Tokens per second", title="Decoding")
    figure.suptitle(f"A pass key in {CONTEXT:,} tokens, Granite 3.1 1B-A400M")
    return figure
