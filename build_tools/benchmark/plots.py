"""Draws the plots of the docs, for the works that were run."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from build_tools.benchmark.interleaving import Results
from build_tools.benchmark.pass_key import CONTEXT, DEPTHS

_OURS, _MISS, _THEIRS = "#1f6fb2", "#d1495b", "#9aa0a6"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ktiree",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def draw_plots(results: Results, folder: Path) -> None:
    for name, draw in [("pass-key", _pass_key)]:
        with plt.rc_context(_STYLE):
            if figure := draw(results):
                figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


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
