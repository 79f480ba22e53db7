"""Experts give the same results on any number of shards, in operators and in whole models."""

import contextlib
import functools
import multiprocessing
import re
import sys
from pathlib import Path

import numpy as np
import published
import pytest
import reference
import tiny_models
from reference import DTYPES, assert_rows_close, assert_same_bits, matrices, normal, resident_bytes, routes

import ktiree
from ktiree.kvcache import group
from ktiree.ops.matmul import CHUNK_TOKENS
from ktiree.weights import placement

SCHEMES = {
    "int4": published.compressed_tensors,
    "int4 by row": functools.partial(published.compressed_tensors, group=None),
    "act-order": functools.partial(published.gptq, symmetric=False, order=True),
    "fp8": published.fp8,
    "fp8 by row": functools.partial(published.fp8, block=(1, None), name="weight_scale"),
    "bf16": published.floats,
}


@pytest.fixture(scope="module", params=[1, 2, 3, 4])
def sharded(request):
    with ktiree.Runtime(shards=request.param) as runtime:
        yield runtime


@pytest.mark.parametrize("scheme", SCHEMES)
def test_published_formats(sharded, scheme, tmp_path):
    values = published.save_layer(tmp_path, SCHEMES[scheme], intermediate=640)  # Its 20 pairs split unevenly.
    moe = ktiree.MoE.from_checkpoint(tmp_path, 3, runtime=sharded)
    x, routing = normal(21, 256), routes(21, 3, 2)
    assert_rows_close(y := moe(x, *routing), reference.moe(x, *routing, *values), 0.01 if "f" in scheme else 0.03)
    assert_same_bits(moe(x[-1:], *(each[-1:] for each in routing)), y[-1:])
    assert_same_bits(ktiree.MoE.from_checkpoint(tmp_path, 3)(x, *routing), y)


@pytest.mark.parametrize(("intermediate", "types"), [(768, ["Q4_K", "Q5_K", "Q6_K"]), (256, ["Q4_0", "Q8_0", "Q4_K"])])
def test_k_quants(sharded, intermediate, types):
    shapes = [(3, intermediate, 256)] * 2 + [(3, 256, intermediate)]
    blocks = [
        published.gguf_blocks(type, *shape, seed=i) for i, (type, shape) in enumerate(zip(types, shapes, strict=True))
    ]
    moe = ktiree.MoE(
        *(ktiree.Weight.from_gguf(data, type) for (data, _), type in zip(blocks, types, strict=True)), runtime=sharded
    )
    x, routing = normal(7, 256), routes(7, 3, 2)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *(values for _, values in blocks)), 0.03)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [0, 3, CHUNK_TOKENS + 1])
def test_awkward_sizes(sharded, dtype, tokens):
    values = [matrices(3, *shape, seed=seed) for seed, shape in enumerate([(101, 263), (101, 263), (263, 101)])]
    moe = ktiree.MoE(*(ktiree.quantize(each, "f32") for each in values), runtime=sharded)
    x, routing = normal(tokens, 263).astype(dtype), routes(tokens, 3, 2)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *values), 1e-5 if dtype == np.float32 else 0.004)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("scheme", ["int4", "fp8", "fp8 by row", "bf16"])
def test_exported_buffers_are_slices_of_the_checkpoint(sharded, scheme, ranks, tmp_path):
    published.save_layer(tmp_path, SCHEMES[scheme], intermediate=512)
    moe = ktiree.MoE.from_checkpoint(tmp_path, 3, runtime=sharded)
    expected = [published.gpu_buffers(tmp_path, expert, ranks) for expert in (2, 0)]
    for rank, (one, both) in enumerate(zip(moe.export(2, ranks), moe.export([2, 0], ranks), strict=True)):
        assert {name: array.tobytes() for name, array in one.items()} == expected[0][rank]
        assert {name: array.tobytes() for name, array in both.items()} == {
            name: data + expected[1][rank][name] for name, data in expected[0][rank].items()
        }
        assert one["w13"].shape[0] == 1024 // ranks


def test_what_cannot_be_exported(tmp_path):
    for make, arguments, message in [
        (published.compressed_tensors, (0, 3), "3 ranks cannot each take a multiple of 32"),
        (published.compressed_tensors, (3, 1), "from 0 to 2"),
        (published.awq, (0, 1), "not uint4"),
    ]:
        published.save_layer(tmp_path, make)
        with pytest.raises(ktiree.ArgumentError, match=message):
            ktiree.MoE.from_checkpoint(tmp_path, 3).export(*arguments)


def test_only_one_copy_stays(sharded):
    packer = ktiree.Runtime(threads=1)  # Other threads' heaps would keep freed pieces, out of malloc_trim's reach.

    def make():
        shapes = [(1536, 2048), (1536, 2048), (2048, 1536)]
        packed = [
            ktiree.quantize(np.broadcast_to(np.ones(shape, np.float32), (16, *shape)), "bf16", runtime=packer)
            for shape in shapes
        ]
        return ktiree.MoE(*packed, runtime=sharded)

    make().warm_up()  # Modules, threads and scratch memory are no weights.
    before, moe = resident_bytes(), make()
    moe.warm_up()
    assert 0.9 <= (resident_bytes() - before) / (3 * 16 * 1536 * 2048 * 2) <= 1.1


@pytest.mark.parametrize(
    ("family", "shards"), [("granitemoe", 2), ("granitemoe", 4), ("deepseek_v3", 3), ("qwen3_moe", 2), ("llama", 2)]
)
@pytest.mark.exhaustive(when=lambda family, shards: family in ("qwen3_moe", "llama"))
def test_whole_models(family, shards, tmp_path):
    """Dense layers come first in one, last in another, and are all that one has."""
    tiny_models.save(family, tmp_path, changes={"moe_intermediate_size": 96})
    with ktiree.Runtime(shards=shards) as runtime:
        tiny_models.assert_matches_transformers(model := ktiree.load(tmp_path, runtime=runtime), tmp_path)
    with pytest.raises(ktiree.Error, match="runtime is closed"):
        model.logits([1])


@pytest.mark.parametrize("shards", [2, 3])
def test_a_models_shards_change_no_bit(tiny_granite, shards):
    one, several = (ktiree.load(tiny_granite, runtime=ktiree.Runtime(shards=each)) for each in (1, shards))
    assert_same_bits(several.logits(tiny_models.TOKENS), one.logits(tiny_models.TOKENS))


@pytest.mark.exhaustive
def test_the_generic_target_needs_no_stages_for_its_shards(tiny_granite):
    model = ktiree.load(tiny_granite, runtime=ktiree.Runtime(shards=2, target="generic"))
    assert list(model._parts.runner.compiled.entry_points) == ["step"]
    tiny_models.assert_matches_transformers(model, tiny_granite)


def test_weights_and_pages_are_first_written_from_their_shards(tiny_granite, monkeypatch):
    runtime, written, visited = ktiree.Runtime(threads=2, shards=2), [0, 0], []
    if not runtime._execution.target.tuned:
        pytest.skip("the generic target does not place its weights")
    shards, copy_on = runtime._execution.whole.shards, placement.copy_on

    def place_of(shard):
        return next(index for index, each in enumerate(shards) if each is shard)

    def counted(shard, copies, arrays):
        written[place_of(shard)] += copies[0].nbytes
        copy_on(shard, copies, arrays)

    monkeypatch.setattr(placement, "copy_on", counted)
    monkeypatch.setattr(group, "running_on", lambda shard: contextlib.nullcontext(visited.append(place_of(shard))))
    model = ktiree.load(tiny_granite, runtime=runtime)
    assert sum(written) == sum(each.sizes["codes"] for each in model._parts.runner.contents.packings.values())
    assert min(written) > 0.4 * sum(written)
    for _ in range(2):
        model.logits(tiny_models.TOKENS[:70])
    assert visited[:4] == [0, 1, 0, 1]  # Two heads in each of two blocks.


def test_a_shards_share_of_the_experts_asks_for_huge_pages():
    runtime = ktiree.Runtime(threads=2, shards=2)
    if not (runtime._execution.target.tuned and Path("/sys/kernel/mm/transparent_hugepage").exists()):
        pytest.skip("the generic target does not place its weights, or this kernel has no huge pages")
    stack = ktiree.quantize(np.broadcast_to(np.ones((512, 512), np.float32), (64, 512, 512)), "bf16")
    codes = ktiree.MoE(stack, stack, stack, runtime=runtime)._gated.weights[0]._codes  # Each expert has 0.5 MB.
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    huge = [[int(each, 16) - codes.ctypes.data for each in span] for *span, flags in mappings if " hg" in flags]
    for first, end in [(0, 2**24), (2**24, 2**25)]:
        assert sum(stop - start for start, stop in huge if first <= start and stop <= end) >= 2**24 - 2**22


@pytest.mark.parametrize(("limit", "place"), [("available_memory", "the memory"), ("available_on_node", "NUMA node")])
def test_weights_that_do_not_fit_their_nodes_stay_mapped(tiny_granite, monkeypatch, limit, place):
    runtime = ktiree.Runtime(threads=2, shards=2)
    if not runtime._execution.target.tuned:
        pytest.skip("the generic target does not place its weights")
    expected = ktiree.load(tiny_granite, runtime=runtime).logits([1, 2])
    monkeypatch.setattr(placement, limit, lambda *_: 1000)
    monkeypatch.delattr(placement, "copy_on")
    with pytest.warns(UserWarning, match=f"{place}.* stay where they are"):
        assert_same_bits(ktiree.load(tiny_granite, runtime=runtime).logits([1, 2]), expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_shards_work_in_a_forked_child(tiny_granite):
    model = ktiree.load(tiny_granite, runtime=ktiree.Runtime(shards=2))
    expected = model.logits([1, 2]).tolist()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(model.logits([1, 2]).tolist() != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
