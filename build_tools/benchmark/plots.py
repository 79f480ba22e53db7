"""Draws the plot of the headline."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from build_tools.benchmark.agent_turn import WORK, row_names
from build_tools.benchmark.interleaving import Results

_OURS, _THEIRS, _TIMES = "#1f6fb2", "#9aa0a6", "%.1f\N{MULTIPLICATION SIGN}"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ktiree",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def draw_headline(results: Results, file: Path) -> None:
    """Writes nothing unless the results have the whole headline, with a peer."""
    rows = {
        f"{work.title}, {label} {work.tokens:,}": results.get(row, {})
        for name, work in WORK.items()
        for label, row in zip(("prefill of", "decoding at depth"), row_names(name), strict=True)
    }
    if not all("speedup" in figures for figures in rows.values()):
        return
    peers = [key.removesuffix(" tokens/s") for key in next(iter(rows.values())) if key.endswith(" tokens/s")][1:]
    plt.rcParams.update(_STYLE)
    figure, panel = plt.subplots(figsize=(7, 2.8))
    bars = panel.barh(list(rows), [figures["speedup"] for figures in rows.values()], color=_OURS)
    panel.bar_label(bars, fmt=_TIMES, padding=2)
    panel.axvline(1, color=_THEIRS)
    panel.invert_yaxis()
    panel.set_title(f"Slices in Q4_K: times as fast as {' or '.join(peers)}", loc="left")
    figure.savefig(file, metadata={"Date": None, "Creator": None})
