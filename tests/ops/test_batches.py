"""Operators take leading batch dimensions, and `torch.compile` traces them whole."""

import pickle

import numpy as np
import pytest
import reference
import torch
from paths import DATA
from reference import assert_rows_close, assert_same_bits, matrices, normal, routes
from sources import SOFT_CAP

import ktiree
from ktiree import ops
from ktiree.runtime.handles import handle_of, owner_of

STACKS = [matrices(4, 32, 32, seed=seed) for seed in range(3)]
X = normal(6, 32)


def layers():
    gate, up, down = (ktiree.quantize(each[0], "f32") for each in STACKS)
    linear = ktiree.Linear(ktiree.quantize(STACKS[0][0, :20], "f32"), bias=1)
    return linear, ktiree.MLP(gate, up, down), ktiree.MoE(*(ktiree.quantize(each, "f32") for each in STACKS))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_leading_dimensions_change_no_bit(kind):
    linear, mlp, moe = layers()
    for operator, *rows in [
        (linear, X),
        (mlp, X),
        (moe, X, *routes(6, 4, 2)),
        (lambda x, residual: ops.rms_norm(x=x, weight=X[0], residual=residual), X, 2 * X),
        (ops.rope, X.reshape(6, 2, 16), np.arange(6)),
        (lambda x, *angles: ops.rope(x, angles=angles), X.reshape(6, 2, 16), X[:, :8], X[:, 8:16]),
        (lambda x: ops.top_k_routing(x, 3), X),
        (lambda x: ops.shift_and_smooth(ops.hadamard(x, 8), X[0]), X),
        (ops.quantize_rows, X, np.abs(X[:, 0])),
    ]:
        flat, batched = operator(*rows), operator(*(kind(each.reshape(2, 1, 3, *each.shape[1:])) for each in rows))
        for one, other in zip(*((flat, batched) if isinstance(flat, tuple) else ([flat], [batched])), strict=True):
            assert type(other) is type(kind(one))
            assert_same_bits(np.asarray(other), one.reshape(2, 1, 3, *one.shape[1:]))


def test_out_with_leading_dimensions():
    _, _, moe = layers()
    x, routing = X.reshape(2, 3, 32), [each.reshape(2, 3, 2) for each in routes(6, 4, 2)]
    for out in (np.ones_like(x), np.ones((3, 2, 32), np.float32).swapaxes(0, 1)):
        assert moe(x, *routing, out=out, incremental=True) is out
        np.testing.assert_allclose(out, 1 + moe(x, *routing), atol=1e-6)
    with pytest.raises(ktiree.ArgumentError, match=r"expert_ids must have a shape that begins with \[2, 3\]"):
        moe(x, routing[0].reshape(3, 2, 2), routing[1])
    assert moe(x[:0], *(each[:0] for each in routing)).shape == (0, 3, 32)


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_traces_them_as_custom_operators(dynamic):
    (linear, mlp, moe), soft_cap = layers(), ktiree.Operator.compile(SOFT_CAP)
    softmax = ktiree.Operator.compile(DATA / "jax/softmax.mlir")
    tanh_linear = ktiree.Operator.compile(DATA / "jax/linear.mlir", formats=["f32"])
    norm_weight, weight = torch.nn.Parameter(torch.from_numpy(X[0])), ktiree.quantize(matrices(48, 64), "f32")

    def block(x, ids, shares):
        normed, total = ops.rms_norm(x, norm_weight, residual=x, eps=0.5)
        rows = (mlp(normed) + moe(ops.rms_norm(total, norm_weight), ids, shares)).flatten(0, 1)
        scores, best = softmax(soft_cap(linear(rows), 2.0), torch.zeros(20))
        return scores + 1, best, tanh_linear(torch.cat([rows, rows], 1), weight)

    graphs = []

    def backend(graph, inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    traced = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=backend)
    for tokens in (7, 5):
        first_graphs, graphs[:] = list(graphs), []
        given = [
            torch.from_numpy(each).unflatten(0, (2, tokens))
            for each in (normal(2 * tokens, 32), *routes(2 * tokens, 4, 2))
        ]
        for ours, eager in zip(traced(*given), block(*given), strict=True):
            assert_same_bits(ours.numpy(), eager.numpy())
    assert {f"ktiree.{name}.default" for name in ("linear", "mlp", "moe", "rms_norm", "operator")} <= first_graphs[0]
    assert bool(graphs) != dynamic  # A second shape needs a new graph only without dynamic sizes.
    torch._dynamo.reset()


def test_their_fakes_tell_the_truth():
    from ktiree.ops import torch_ops

    linear, soft_cap, x = layers()[0], ktiree.Operator.compile(SOFT_CAP), torch.from_numpy(X)
    torch.library.opcheck(torch_ops.DENSE["linear"], (x.view(2, 3, 32), 20, linear._handle))
    torch.library.opcheck(torch.ops.ktiree.operator, ([x, torch.tensor(2.0)], [-1, -1], soft_cap._handle))
    assert_rows_close(
        torch.ops.ktiree.linear(x, 20, linear._handle).numpy(), reference.wide(X) @ STACKS[0][0, :20].T + 1, 1e-5
    )


def test_a_copy_of_a_weight_has_its_own_handle():
    copied = pickle.loads(pickle.dumps(ktiree.quantize(STACKS[0], "f32")))
    assert owner_of(handle_of(copied)) is copied
