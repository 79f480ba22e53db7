"""What an engine with a GPU asks of an expert layer: masks, maps, partial batches, and a queue."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import published
import pytest
import reference
import torch
from reference import DTYPES, assert_rows_close, assert_same_bits, matrices, normal, resident_bytes, routes

import ktiree

VALUES = [matrices(6, *shape, seed=seed) for seed, shape in enumerate([(64, 48), (64, 48), (48, 64)])]
X, ROUTING = normal(7, 48), routes(7, 6, 3)
EXPECTED = reference.moe(X, *ROUTING, *VALUES)


@pytest.fixture(scope="module", params=[1, 2])
def sharded(request):
    with ktiree.Runtime(shards=request.param) as runtime:
        yield runtime


def layer(runtime, **options):
    return ktiree.MoE(*(ktiree.quantize(each, "f32") for each in VALUES), runtime=runtime, **options)


def test_the_mask_is_read_at_every_call(sharded):
    moe, (ids, weights) = layer(sharded, gpu_experts_mask=(mask := torch.zeros(6, dtype=torch.bool))), ROUTING
    for on_gpu in ([], [0, 5], [1], range(6)):
        mask[:] = torch.from_numpy(np.isin(range(6), on_gpu))
        kept = np.where(np.isin(ids, on_gpu), -1, ids)
        assert_rows_close(moe(X, ids, weights), reference.moe(X, kept, weights, *VALUES), 1e-5)


def test_maps_and_lists_of_experts(sharded, tmp_path):
    slots, (ids, weights) = np.array([5, 0, 0, 2, 4, 1]), ROUTING
    expected = reference.moe(X, slots[ids], weights, *VALUES)
    assert_rows_close(layer(sharded, expert_map=slots)(X, ids, weights), expected, 1e-5)
    lists = [[ktiree.quantize(stack[slot], "f32") for slot in slots] for stack in VALUES]
    assert_rows_close(ktiree.MoE(*lists, runtime=sharded)(X, ids, weights), expected, 1e-5)
    assert_rows_close(
        ktiree.MoE(*(list(stack[slots]) for stack in VALUES), runtime=sharded)(X, ids, weights), expected, 0.02
    )

    values = published.save_layer(tmp_path, published.compressed_tensors, experts=6)
    published.edit_tensors(
        tmp_path / "model.safetensors",
        lambda tensors: tensors["model.layers.3.mlp.experts.3.up_proj.weight_scale"].fill_(torch.nan),
    )
    moe, x = (
        ktiree.MoE.from_checkpoint(tmp_path, 3, expert_map=slots, runtime=sharded),
        normal(7, 256),
    )  # 3 is not read.
    assert_rows_close(moe(x, ids, weights), reference.moe(x, slots[ids], weights, *values), 0.03)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("place", ["aligned", "strided", "x"])
def test_incremental_output_is_rounded_once(sharded, dtype, place):
    moe, x = layer(sharded), X.astype(dtype)
    out = {"aligned": moe(x, *ROUTING), "strided": np.repeat(x, 2, axis=1)[:, ::2], "x": x}[place]
    expected = (moe(x.astype(np.float32), *ROUTING) + out.astype(np.float32)).astype(dtype)
    assert moe(x, *ROUTING, out=out, incremental=True) is out
    assert_same_bits(np.ascontiguousarray(out), expected)


def test_the_batch_size_is_read_when_the_task_runs(sharded):
    moe, count, out, gate = layer(sharded), torch.tensor([7], dtype=torch.int32), np.full_like(X, 9), threading.Event()
    sharded._execution.queue.submit(gate.wait)
    future = moe.submit(X, *ROUTING, out=out, batch_size=count)
    count[0] = 3
    assert not future.done()
    gate.set()
    assert_rows_close(future.result()[:3], EXPECTED[:3], 1e-5)
    assert (out[3:] == 9).all()
    assert count.item() == 3
    assert not moe(X, *ROUTING, batch_size=0).any()


def test_the_queue_keeps_order_and_passes_errors_on(sharded):
    moe, out = layer(sharded), np.zeros_like(X)
    futures = [moe.submit(X, *ROUTING, out=out, incremental=index != 20) for index in range(25)]
    failing, last = moe.submit(X[:, 1:], *ROUTING), ktiree.Linear(VALUES[0][0], runtime=sharded).submit(out)
    with pytest.raises(ktiree.ArgumentError, match="x must have shape"):
        sharded.sync()
    sharded.sync()
    assert isinstance(failing.exception(), ktiree.ArgumentError)
    assert all(future.done() for future in futures)
    assert_rows_close(last.result(), 5 * EXPECTED @ VALUES[0][0].T, 0.01)

    gate = threading.Event()
    first, blocked = moe.submit(X, *ROUTING), sharded._execution.queue.submit(gate.wait)
    sharded.sync(allow_pending=1)
    assert (first.done(), blocked.done()) == (True, False)
    gate.set()


def test_closing_finishes_the_queue():
    with ktiree.Runtime(shards=2) as runtime:
        futures = [(moe := layer(runtime)).submit(X, *ROUTING) for _ in range(9)]
    assert_rows_close(futures[-1].result(0), EXPECTED, 1e-5)
    with pytest.raises(ktiree.Error, match="closed"):
        moe.submit(X, *ROUTING)


def test_python_runs_during_a_call(sharded):
    weights = np.ones((1, 2048, 2048), np.float32)
    moe, x = ktiree.MoE(weights, weights, weights, runtime=sharded), np.zeros((1024, 2048), np.float32)
    future, places = moe.submit(x, np.zeros((1024, 1), int), np.ones((1024, 1))), set()
    while not future.done():
        places |= {frame.f_code.co_name for frame in sys._current_frames().values()}
        time.sleep(0.001)
    assert "call_without_preempting" in places


def test_four_threads_get_the_bits_of_one(sharded):
    moe = layer(sharded)
    calls = [(normal(1 + index % 9, 48, seed=index), *routes(1 + index % 9, 6, 3)) for index in range(800)]
    with ThreadPoolExecutor(4) as pool:
        direct, queued = (
            list(pool.map(lambda call: moe(*call), calls)),
            list(pool.map(lambda call: moe.submit(*call).result(), calls)),
        )
    for call, *results in zip(calls, direct, queued, strict=True):
        for result in results:
            assert_same_bits(result, moe(*call))


def test_idle_workers_sleep(sharded):
    def cpu_ticks():
        lines = [path.read_text().rpartition(")") for path in sorted(Path("/proc/self/task").glob("*/stat"))]
        return [rest.split()[11:13] for name, _, rest in lines if "iree" in name]

    layer(sharded).submit(X, *ROUTING).result()
    gc.collect()  # Other tests' runtimes must not end in between.
    time.sleep(0.2)
    before = cpu_ticks()
    time.sleep(0.5)
    assert before == cpu_ticks() != []


@pytest.mark.slow
@pytest.mark.parametrize("calls", [5_000, 25_000])
@pytest.mark.exhaustive(when=lambda calls, **_: calls > 5_000)
def test_many_calls_leak_nothing(sharded, calls):
    moe, call = layer(sharded), (X[:1], ROUTING[0][:1], ROUTING[1][:1])

    def footprint(calls):
        for index in range(calls):
            moe(*call) if index % 10 else moe.submit(*call).result()
        return resident_bytes(), len(gc.get_objects()), len(list(Path("/proc/self/fd").iterdir()))

    # A leak shows in every quarter, whereas the allocators' own growth comes in rare steps.
    footprints = [footprint(calls if sharded.shards == 1 else calls // 5) for _ in range(5)]
    memory, objects, files = np.diff(footprints, axis=0).min(axis=0)
    assert memory < 50_000
    assert objects < 20
    assert files <= 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layer(None)(X, *ROUTING, incremental=True), "adds to out"),
        (lambda: layer(None)(X, *ROUTING, batch_size=[8]), "batch_size must be from 0 to 7"),
        (lambda: layer(None)(X, *ROUTING, batch_size=[1, 2]), "batch_size must be an integer"),
        (lambda: layer(None, expert_map=[6]), "expert_map must list one or more numbers from 0 to 5"),
        (lambda: layer(None, gpu_experts_mask=[True]), r"gpu_experts_mask must have shape \[6\]"),
        (lambda: layer(None, gpu_experts_mask=np.zeros(6)), "must hold booleans"),
        (lambda: ktiree.MoE([], [], []), "gate lists no experts"),
        (lambda: ktiree.MoE([VALUES[0][0], VALUES[2][0]], *VALUES[1:]), "one shape and format"),
        (lambda: ktiree.ops.expert_ffn(layer(None), X, [0, 3, 2, 7, 7, 7, 7]), "offsets must rise"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        call()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_layer_in_three_steps(runtime, dtype):
    x, ids = X.astype(dtype), np.where(ROUTING[0] == 3, [-1, 6, 2**40], ROUTING[0])
    rows, places, offsets = ktiree.ops.dispatch(x, ids, 6, runtime=runtime)
    order = sorted((id, token, route) for (token, route), id in np.ndenumerate(ids) if 0 <= id < 6)
    assert_same_bits(rows, x[[token for _, token, _ in order]])
    assert [places[token, route] for _, token, route in order] == list(range(len(order)))
    assert (places == -1).sum() == ids.size - len(order) > 0
    assert offsets.tolist() == [sum(id < expert for id, _, _ in order) for expert in range(7)]
    y = ktiree.ops.combine(ktiree.ops.expert_ffn(layer(runtime), rows, offsets), places, ROUTING[1], runtime=runtime)
    assert_rows_close(y, reference.moe(x, ids, ROUTING[1], *VALUES), 1e-5 if dtype == np.float32 else 0.008)
    rows, places, _ = ktiree.ops.dispatch(x, ids * 0 - 1, 6, runtime=runtime)
    assert_same_bits(ktiree.ops.combine(rows, places, ROUTING[1], runtime=runtime), np.zeros_like(x))


@pytest.mark.parametrize("shards", [1, 2])
def test_prepared_calls_outlast_larger_ones_and_leave_earlier_results_alone(shards):
    with ktiree.Runtime(threads=2, shards=shards) as runtime:
        moe, (ids, weights) = layer(runtime), ROUTING
        first = moe(X[:1], ids[:1], weights[:1])
        many = moe(*(np.tile(each, (40, 1)) for each in (X, ids, weights)))  # The scratch memory grows.
        rows = [moe(X[row, None], ids[row, None], weights[row, None]) for row in range(3)]
        np.testing.assert_array_equal(np.concatenate([first, *rows]), many[[0, 0, 1, 2]])
        assert not moe(X[:1], np.full_like(ids[:1], -1), weights[:1]).any()
    with pytest.raises(ktiree.Error, match="closed"):
        moe(X[:1], np.full_like(ids[:1], -1), weights[:1])
