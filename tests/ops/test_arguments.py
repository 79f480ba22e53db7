"""What the matmul operators accept, refuse and promise about memory."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reference import BF16, assert_same_bits, matrices, normal, routes

import ktiree
from ktiree.runtime import buffers

GATE, UP, DOWN = matrices(4, 32, 64), matrices(4, 32, 64, seed=1), matrices(4, 64, 32)
X, (IDS, SHARES) = normal(5, 64), routes(5, 4, 2)


@pytest.fixture(scope="module")
def moe():
    return ktiree.MoE(GATE, UP, DOWN)


def misaligned(array):
    memory = buffers.empty((array.nbytes + 1,), np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


def read_only(array):
    copy = buffers.aligned(misaligned(array))
    copy.flags.writeable = False
    return copy


ARRANGEMENTS = [misaligned, np.asfortranarray, lambda a: a.repeat(2, axis=1)[:, ::2], lambda a: a[::-1].copy()[::-1]]


@pytest.mark.parametrize("arrange", [*ARRANGEMENTS, read_only, lambda a: a.astype(a.dtype.newbyteorder())])
def test_inputs_in_any_arrangement(moe, arrange):
    assert_same_bits(moe(arrange(X), arrange(IDS), arrange(SHARES)), moe(X, IDS, SHARES))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "u8"])
def test_ids_of_any_integer_type(moe, dtype):
    ids, skipped = IDS.astype(dtype), IDS.copy()
    ids[0, 0], skipped[0, 0] = np.iinfo(dtype).max, -1
    assert_same_bits(moe(X, ids, SHARES.tolist()), moe(X, skipped.tolist(), SHARES))


@pytest.mark.parametrize(("kind", "dtype"), [(torch.float32, "f4"), (torch.float16, "f2"), (torch.bfloat16, BF16)])
def test_torch_tensors(moe, kind, dtype):
    x = torch.tensor(X).to(kind).T.contiguous().T.requires_grad_()
    from_tensors = ktiree.MoE(*(torch.nn.Parameter(torch.tensor(w).bfloat16()) for w in (GATE, UP, DOWN)))
    y = from_tensors(x, torch.tensor(IDS).int(), torch.tensor(SHARES))
    assert y.dtype == kind
    np.testing.assert_array_equal(y.float().numpy(), moe(X.astype(dtype), IDS, SHARES).astype(np.float32))
    out = torch.empty_like(y)
    assert moe(x, IDS, SHARES, out=out) is out
    assert torch.equal(out, y)


@pytest.mark.parametrize("arrange", [*ARRANGEMENTS, buffers.aligned])
def test_out_in_any_arrangement(moe, arrange):
    out = arrange(np.zeros_like(X))
    assert moe(X, IDS, SHARES, out=out) is out
    assert_same_bits(np.ascontiguousarray(out), moe(X, IDS, SHARES))


def test_out_may_be_x(moe):
    x = buffers.aligned(misaligned(X))
    assert_same_bits(moe(x, IDS, SHARES, out=x), moe(X, IDS, SHARES))


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_nothing_is_written_past_out(runtime, dtype):
    memory = buffers.empty((32 + 3 * 37 + 64,), dtype)
    memory[:] = 7
    ktiree.Linear(matrices(37, 45), runtime=runtime)(normal(3, 45).astype(dtype), out=memory[32:-64].reshape(3, 37))
    assert (memory[:32] == 7).all()
    assert (memory[-64:] == 7).all()
    assert (memory[32:-64] != 7).all()


def test_aligned_arrays_are_not_copied():
    linear = ktiree.Linear(matrices(512, 512))
    x, out = buffers.aligned(normal(512, 512)), buffers.empty((512, 512), np.float32)
    linear(x, out=out)
    tracemalloc.start()
    linear(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_a_result_outlives_later_calls_and_its_runtime():
    with ktiree.Runtime(threads=1) as runtime:
        linear = ktiree.Linear(GATE[0], runtime=runtime)
        first = linear(X)
        saved = first.copy()
        linear(-X)
    assert_same_bits(first, saved)
    with pytest.raises(ktiree.Error, match="runtime is closed"):
        linear(X)


def test_calls_from_several_threads(moe):
    cases = [(normal(size, 64), *routes(size, 4, 2, seed)) for seed, size in enumerate([1, 1, 3, 40] * 50)]
    with ThreadPoolExecutor(4) as pool:
        for case, result in zip(cases, list(pool.map(lambda case: moe(*case), cases)), strict=True):
            assert_same_bits(result, moe(*case))


def test_an_empty_batch(moe):
    assert moe(X[:0], IDS[:0], SHARES[:0]).shape == (0, 64)
    assert ktiree.Linear(GATE[0])(X[:0]).shape == (0, 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[:, :63]}, r"x must have shape \[T, 64\], not \[5, 63\]"),
        ({"x": X[0]}, "x must have shape"),
        ({"x": X.astype(np.float64)}, "float32, float16 or bfloat16, not float64"),
        ({"x": None}, "not object"),
        ({"x": torch.empty(5, 64, device="meta")}, "on the CPU"),
        ({"x": torch.tensor(X).to_sparse()}, "cannot read"),
        ({"expert_ids": SHARES}, "must hold integers"),
        ({"expert_ids": IDS[:4]}, r"expert_ids must have shape \[5, k\]"),
        ({"expert_ids": IDS[:, :0], "expert_weights": SHARES[:, :0]}, "routes per token"),
        ({"expert_weights": SHARES[:, :1]}, "expert_weights must have shape"),
        ({"expert_weights": IDS}, "must hold floats"),
        ({"out": np.zeros((4, 64), np.float32)}, "out must have shape"),
        ({"out": np.zeros((5, 64), np.float16)}, "like x"),
        ({"out": read_only(X)}, "read-only"),
        ({"out": X.tolist()}, "NumPy array or a torch tensor"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(moe, changes, message):
    expected = moe(X, IDS, SHARES)
    with pytest.raises(ValueError, match=message) as error:
        moe(**{"x": X, "expert_ids": IDS, "expert_weights": SHARES} | changes)
    assert isinstance(error.value, ktiree.Error)
    assert_same_bits(moe(X, IDS, SHARES), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ktiree.MoE(GATE[0], UP, DOWN), r"gate must have shape \[E, I, H\]"),
        (lambda: ktiree.MoE(GATE, UP[:3], DOWN), r"up must have shape \[4, 32, 64\]"),
        (lambda: ktiree.MoE(GATE, UP, ktiree.quantize(UP, "int4")), r"down must have shape \[4, 64, 32\]"),
        (lambda: ktiree.MoE(GATE, UP * np.nan, DOWN), "up holds NaN"),
        (lambda: ktiree.MoE(GATE, UP, DOWN, swiglu_limit=-1), "swiglu_limit"),
        (lambda: ktiree.MLP(GATE, UP, DOWN), r"\[I, H\]"),
        (lambda: ktiree.Linear(GATE[0], runtime="avx2"), "ktiree.Runtime"),
    ],
)
def test_weights_that_do_not_fit(build, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        build()
