"""One rank of a test of expert parallelism: `run_rank.py SCENARIO MODEL OUTPUT_FOLDER`."""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import ktiree
from ktiree.integrations.distributed import ExpertGroup

scenario, source, folder = sys.argv[1:]
runtime = ktiree.Runtime(threads=1)
TOKENS = list(range(40, 70))


def report(**results):
    Path(folder, f"rank{os.environ['RANK']}").write_bytes(pickle.dumps(results))


def error_of(call):
    try:
        call()
    except ktiree.Error as error:
        return str(error)
    return None


if scenario == "generate":
    with ExpertGroup(runtime=runtime) as group:
        model = group.load(source, weights="int4")
        held = [layer._own._experts for layer in group._layers]
        # Rank 1 only serves.
        results = (
            {}
            if group.rank
            else {"logits": model.logits(TOKENS), "text": model.generate("The capital of France is", max_tokens=5)}
        )
    report(held=held, **results)
elif scenario == "mixed":
    with ExpertGroup(redundant=2, loads={"0": [1, 90, 1, 1, 50]}, runtime=runtime) as group:
        mistake = error_of(lambda: group.moe(source, 7 * group.rank))
        model, moe = group.load(source), group.moe(source, 1)
        x, ids = np.full((3, 96), group.rank + 1, np.float16), [[0, 4], [-1, 9], [2, 2]]
        # The ranks are at different layers, with different numbers of rows.
        if group.rank:
            y, logits = moe(x, ids, np.ones((3, 2))), model.logits(TOKENS[:7])
        else:
            logits, y = model.logits(TOKENS), moe(x, ids, np.ones((3, 2)))
    late = error_of(lambda: model.logits([1]))
    report(mistake=mistake, y=y, logits=logits, loads=group.loads, held=group._layers[0]._placement.held, late=late)
else:
    group = ExpertGroup(timeout=3, runtime=runtime)
    moe = group.moe(source, 0)
    inputs = np.ones((1, 96), np.float32), [[0]], [[1.0]]
    moe(*inputs)
    if group.rank:
        os.kill(os.getpid(), getattr(signal, scenario))
    report(errors=[error_of(lambda: moe(*inputs)) for _ in range(2)])
    group.close()
