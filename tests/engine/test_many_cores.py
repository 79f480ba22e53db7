"""What decides the speed on many cores, counted on real steps."""

import gc
import os
import subprocess
from pathlib import Path

import iree.runtime
import numpy as np
import pytest
import tiny_models
from reference import assert_same_bits, matrices, normal, routes

import ktiree
from ktiree.measuring import decode_steps, limits, many_cores, report
from ktiree.measuring.made_up_step import record_step
from ktiree.measuring.many_cores import Machine, PhaseWork, Work
from ktiree.measuring.profiles import modelled_phases
from ktiree.measuring.slices import SLICES, last_layers, write_slice
from ktiree.runtime import runtime as runtime_module
from ktiree.runtime.buffers import Buffer
from ktiree.runtime.device import Device
from ktiree.runtime.profiler import phases_of, record
from ktiree.runtime.topology import Topology

DEEPSEEK, ROUTE_BIAS = SLICES["deepseek-v3"], {"exp_probs_b.bias": ((16,), "F32")}
tuned = pytest.mark.skipif(ktiree.Runtime().target == "generic", reason="the generic target's matmuls are in linalg")


@tuned
@pytest.mark.parametrize(
    ("model", "most_phases"),
    [
        pytest.param(last_layers(SLICES["qwen3-30b"], 2), 8, id="qwen3-30b"),
        pytest.param(last_layers(SLICES["qwen3.6-35b"], 1), 8, id="qwen3.6-35b"),
        # With fewer experts, only the router's runs change, and get shorter.
        pytest.param(
            DEEPSEEK._replace(experts=16, own_tensors=DEEPSEEK.own_tensors | ROUTE_BIAS), 12, id="deepseek-v3"
        ),
    ],
)
@pytest.mark.exhaustive
def test_a_decode_step_has_few_phases_and_long_runs(model, most_phases, tmp_path):
    write_slice(model, tmp_path / "slice.gguf")
    with ktiree.load(tmp_path / "slice.gguf", runtime=ktiree.Runtime(threads=64)) as loaded:
        phases = phases_of(record_step(loaded, 1, 2000))
        work = modelled_phases(loaded._parts.runner, phases, 1, 2000)
    kernels = [{each.kernel for each in phase.dispatches} for phase in phases if not phase.is_serial]
    ends = [index for index, own in enumerate(kernels) if "project" in own]
    first = next(index for index, own in enumerate(kernels) if "multiply" in own)
    assert len(ends) == model.layers
    assert max(np.diff([first - 1, *ends])) <= most_phases
    assert many_cores.share_in_long_runs(work, Machine(64)) >= 0.9


@tuned
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="this needs two CPUs")
@pytest.mark.filterwarnings("ignore:Linux refuses to bind")  # This machine may lack the mocked nodes.
def test_real_workers_that_are_pinned_in_reverse_begin_on_their_own_nodes(monkeypatch):
    low, high = sorted(os.sched_getaffinity(0))[:2]
    topology = Topology({0: (frozenset([high]),), 1: (frozenset([low]),)}, None)
    monkeypatch.setattr(runtime_module, "detect_topology", lambda: topology)
    gc.collect()  # Other tests' workers must not end while they are listed.
    before = set(Path("/proc/self/task").glob("*"))
    with ktiree.Runtime(shards=2) as runtime:
        moe = ktiree.MoE(*(matrices(4, 512, 512, seed=seed) for seed in range(3)), runtime=runtime)
        new = set(Path("/proc/self/task").glob("*")) - before
        cpus = {(task / "comm").read_text().strip(): os.sched_getaffinity(int(task.name)) for task in new}
        x, (ids, weights) = normal(64, 512), routes(64, 4, 4)
        call = moe._gated.call(*map(Buffer, (x, ids.astype(np.int64), weights, x.copy())))
        columns = [set(), set()]
        for _ in range(200):  # On a busy machine, one worker may do a whole call.
            spans = [span for span in record(call, 1)[0] if span.kernel == "gate_up"]
            for worker, first in {span.worker: span for span in reversed(spans)}.items():
                columns[worker].add(first.first % first.width)
            if all(columns):
                break
    assert (cpus["iree-worker-0"], cpus["iree-worker-1"]) == ({high}, {low})
    assert columns == [{0}, {8}]  # Of 16 pairs of panels, node 0 holds the first half.


@pytest.mark.parametrize("shards", [1, 2])
def test_256_threads_give_the_same_bits(tiny_granite, shards):
    tokens = tiny_models.TOKENS[:70]
    with ktiree.Runtime(threads=256, shards=shards) as runtime:
        decoded = tiny_models.decoded_logits(ktiree.load(tiny_granite, runtime=runtime), tokens, 66)
    assert_same_bits(np.stack(decoded), ktiree.load(tiny_granite).logits(tokens)[66:])


@pytest.mark.parametrize("options", [{}, {"context": 200}, {"cache_tokens": 5000}, {"cache_dtype": "bf16"}])
@pytest.mark.parametrize("requests", [1, 4])
def test_decode_steps_share_one_prepared_call(tiny_granite, options, requests, monkeypatch):
    model, calls, run = ktiree.load(tiny_granite, **options), [], Device.run
    monkeypatch.setattr(Device, "run", lambda device, call: calls.append(call) or run(device, call))
    model.generate([{"prompt": [7 + each] * 3, "logit_bias": {9: 100}} for each in range(requests)], max_tokens=30)
    steps = [call for call in calls if call.name == "step"]
    assert len(steps) >= 30
    assert len(set(steps[requests:-requests])) == 1


@pytest.mark.parametrize("options", [{}, {"context": 200}, {"cache_tokens": 5000}])
def test_any_size_of_cache_decodes_with_the_bits_of_a_prefill(tiny_granite, options):
    model, tokens = ktiree.load(tiny_granite, **options), tiny_models.TOKENS[:140]
    expected = model.logits(tokens)[60:]
    assert_same_bits(np.stack(tiny_models.decoded_logits(model, tokens, 60)), expected)


def test_a_step_is_one_dispatch_for_iree(tiny_granite):
    tool = Path(iree.runtime.__file__).parents[1] / "_runtime_libs/iree-dump-module"
    path = ktiree.load(tiny_granite)._parts.runner.compiled.module.path
    listing = subprocess.check_output([tool, "--output=disassembly", path], text=True)
    body = listing.partition("vm.func @step(")[2].partition("\n}")[0]
    assert body.count("hal.command_buffer.dispatch") == 1


def test_the_model_counts_imbalance_barriers_and_the_memory():
    free = {"transfer_seconds": 0, "run_start_seconds": 0}
    wide, narrow = PhaseWork([Work(64, 64, 1.0)]), PhaseWork([Work(1, 1, 1.0)], is_serial=True)
    assert many_cores.step_seconds([wide], Machine(48, **free)) == 2
    assert many_cores.step_seconds([wide, narrow], Machine(64, **free)) == 2
    assert Machine(64).barrier_seconds == pytest.approx(17 * 100e-9)
    reading = PhaseWork([Work(64, 64, 0, 800e9, (1,))])
    assert many_cores.step_seconds([reading], Machine(64, **free)) == pytest.approx(2)
    assert many_cores.step_seconds([reading], Machine(16, **free)) == pytest.approx(5)
    assert many_cores.share_of_bandwidth([reading, narrow], Machine(64, **free)) == pytest.approx(2 / 3)


@tuned
@pytest.mark.exhaustive
def test_the_report_times_whole_steps_beside_their_model(monkeypatch):
    for module in (limits, decode_steps):
        monkeypatch.setattr(module, "uncached_bytes", lambda threads: 2**25)
    runtime = ktiree.Runtime(threads=2, shards=1)
    constants = report._limits(runtime)
    assert constants.get("line_transfer_ns", 1) > 0
    table = report._decode_steps(runtime, constants)["decode_steps"]
    assert list(table) == ["threads 1, shards 1", "threads 2, shards 1", "threads 2, shards 2"]
    assert all(row["ms"] > 0 and row["modelled_ms"] > 0 for row in table.values())
