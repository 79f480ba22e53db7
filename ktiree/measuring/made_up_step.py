"""A model's step at any depth, on a made-up KV cache, since a real prefill could take hours."""

import itertools

import numpy as np

import ktiree
from ktiree.engine.model import parts_of
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.group import CacheGroup
from ktiree.modeling.arguments import group_argument
from ktiree.runtime.buffers import FLOAT_TYPES, Buffer
from ktiree.runtime.device import Argument
from ktiree.runtime.profiler import Span, record


def record_step(model: "ktiree.Model", tokens: int, start: int, logits_rows: int = 1) -> list[list[Span]]:
    """Records several runs of one sequence's step, by the entry point and on the workers that the engine would use."""
    runner, random = parts_of(model).runner, np.random.default_rng(0)
    sizes, dynamic = runner.model.step_sizes, {"tokens": tokens, "logits_rows": logits_rows, "state_slots": 1}
    names = "tokens", "sequences", "logits", "hidden_states", "states", "state_slots"
    arrays = {name: sizes.zeros(name, dynamic) for name in names}
    arrays |= {name: np.array(each) for name, each in runner.latent_forms.arguments([0, tokens]).items()}
    arrays |= {
        "positions": start + np.arange(tokens),
        "logits_indices": np.arange(tokens - logits_rows, tokens),
        "sequence_starts": np.array([0, tokens]),
        "expanded_runs": arrays.get("expanded_runs", np.zeros(0)).reshape(-1, 2),
    }
    buffers = {name: Buffer(array) for name, array in arrays.items() if array.size}
    named: dict[str, Argument] = dict(buffers)
    for index, real in enumerate(runner.cache.groups):
        shards = runner.execution.whole.shards
        group = CacheGroup(real.layers, real.kv_heads, real.query_heads, real.format, start + tokens, shards=shards)
        for block in range(group.capacity):
            group.place_block(block)
        pages = group.pages.array
        pages.fill(0)  # Untouched pages would all be one, which stays in the CPU's caches.
        if group.format.pool:  # With equal keys, an indexer would rate too many again, and select neighbours.
            values = random.standard_normal(pages.shape, np.float32)
            pages[...] = values.astype(FLOAT_TYPES[group.format.dtype]).view(np.uint16)
        named[group_argument("block_tables", index)] = Buffer(np.arange(blocks_for(start + tokens))[None])
        named[group_argument("pages", index)] = group.pages
        named[group_argument("cache_type", index)] = group.format.type_code

    repeats = 3 if tokens > logits_rows else 30
    prompts = itertools.cycle(random.integers(sizes.vocab_size, size=(repeats, tokens)))

    def choose_tokens() -> None:
        buffers["tokens"].array[:] = next(prompts)

    with runner.execution.lock:
        call = runner.call_for([tokens], named)
        for _ in range(1 if tokens > logits_rows else repeats):  # This maps the experts that will be read.
            choose_tokens()
            call.device.run(call)
        return record(call, repeats, choose_tokens)
