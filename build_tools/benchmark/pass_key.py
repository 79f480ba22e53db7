"""Tests pass-key retrieval with Granite, with dense attention and with each anchor of sparse attention."""

import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

import ktiree
from build_tools.benchmark.interleaving import Results
from build_tools.benchmark.models import GRANITE
from ktiree.engine.model import parts_of
from ktiree.engine.stream import statistics_of
from ktiree.kvcache.sparse import ANCHORS, within_budget

CONTEXT = 16384
BUDGETS = (512, 1024, 4096)
DEPTHS = range(5, 100, 10)  # Percent of the text that comes before the key.
_FILLER = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again. "


def pass_key(runtime: ktiree.Runtime, prompts: Path) -> Results:
    """Runs the test. Each prompt is prefilled once and saved in `prompts`, since prefill is dense for all anchors."""
    # Room for one prompt at a time, as each model would otherwise keep them all.
    options: dict[str, Any] = {"weights": "int8", "cache_tokens": CONTEXT + CONTEXT // 8, "runtime": runtime}
    models = {
        anchor: ktiree.load(GRANITE, sparse_tokens=BUDGETS[0], anchor=anchor, **options) for anchor in ANCHORS
    } | {"dense": ktiree.load(GRANITE, **options)}
    repeats = CONTEXT * 100 // len(parts_of(models["dense"]).text.encode_prompt(_FILLER * 100)) + 1
    keys = np.random.default_rng(0).integers(10**5, 10**6, len(DEPTHS))
    chats = {depth: _chat(key, repeats * depth // 100, repeats) for depth, key in zip(DEPTHS, keys, strict=True)}
    for depth, chat in chats.items():
        if not (saved := prompts / f"pass-key-{depth}.kv").exists():
            print(f"Reading the text with its key at {depth}%", file=sys.stderr)
            models["dynamic"].chat(chat, max_tokens=1)
            models["dynamic"].save_prompt(saved)

    results: Results = {}
    speeds: dict[str, list[float]] = {}
    for (depth, chat), key in zip(chats.items(), keys, strict=True):
        for name, model in models.items():
            model.load_prompt(prompts / f"pass-key-{depth}.kv")
            for budget in BUDGETS if name in ANCHORS else [None]:
                parts_of(model).runner.sparse = within_budget(budget, name, "kv_head") if budget else None
                reply = model.chat(chat, max_tokens=20, temperature=0, stream=True)
                label = f"pass key, {name}" + (f", {budget} tokens" if budget else "")
                results.setdefault(label, {})[f"found at {depth}%"] = str(key) in "".join(reply)
                speeds.setdefault(label, []).append(statistics_of(reply).decode_tokens_per_s)
    return {label: found | {"tokens/s": statistics.median(speeds[label])} for label, found in results.items()}


def _chat(key: int, before: int, repeats: int) -> list[dict[str, str]]:
    text = (
        "There is a pass key hidden in the text below. Find it and remember it.\n\n"
        f"{_FILLER * before}The pass key is {key}. Remember it. {key} is the pass key. {_FILLER * (repeats - before)}"
        "\n\nWhat is the pass key?"
    )
    return [{"role": "user", "content": text}]
