"""The prefilling side of test_sharing.py, in a process of its own."""

import sys

from reference import normal

import ktiree
from ktiree import ops

SIZES = {"layers": 3, "kv_heads": 1, "query_heads": 2, "head_dim": 32, "max_tokens": 256}
PROMPT = "A long text, and more. " * 7

if __name__ == "__main__":
    name, source = sys.argv[1:]
    if source == "layers":
        with ktiree.KVCache(**SIZES, shared=name) as cache, ops.LayerSignals(name) as signals:
            sequence = cache.sequence(blocks=[3, 1])
            for layer in range(3):
                ops.BlockAttention(cache, layer, signals=signals)(normal(70, 128, seed=layer), [sequence], [70])
    else:
        with ktiree.load(source, context=256, shared_cache=name) as model, ops.TokenQueue(name) as queue:
            model.generate(PROMPT, max_tokens=1)
            with model.lend_prompt() as ticket:
                model.generate("Other work. " * 5, max_tokens=3)
                queue.send(ticket)
                sys.stdin.read()
