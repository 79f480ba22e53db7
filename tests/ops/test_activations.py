"""Every kind of expert: named activations and users' own, biases, and no gate."""

import numpy as np
import pytest
import reference
from emulation import has_tiles_on_avx2
from paths import DATA
from reference import ACTIVATIONS, assert_rows_close, assert_same_bits, matrices, normal, routes
from sources import DAMPED, ROWS, SOFT_CAP, SUM, function

import ktiree
from ktiree import Operator
from ktiree.tables.targets import runnable_targets

SETTINGS = {"swiglu_oai": {"swiglu_limit": 1.5, "swiglu_alpha": 1.3}, "swiglu_step": {"swiglu_limit": 1.5}}
EXPERTS, HIDDEN, INTERMEDIATE = 3, 50, 100  # Floats are padded, and three shards get unequal parts.
STACKS = [
    matrices(EXPERTS, *shape, seed=i) for i, shape in enumerate([(INTERMEDIATE, HIDDEN)] * 2 + [(HIDDEN, INTERMEDIATE)])
]
BIASES = {
    f"{role}_bias": normal(*stack.shape[:2], seed=i)
    for i, (role, stack) in enumerate(zip(("gate", "up", "down"), STACKS, strict=True))
}
X, ROUTING = normal(20, HIDDEN, scale=2), routes(20, EXPERTS + 1, 2)


def packed(stacks):
    return [None if each is None else ktiree.quantize(each, "f32") for each in stacks]


def damped(gate, up):
    return np.tanh(gate) / gate * up


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.exhaustive(when=has_tiles_on_avx2)
def test_each_name_over_its_whole_range(any_runtime, name):
    gate, up, down = packed(np.array([each], np.float32) for each in ([[1, 0]], [[0, 1]], [[1], [0]]))
    gates = np.r_[np.linspace(-12, 12, 193), -1e4, -100, 100, 1e4, np.nan].astype(np.float32)
    x, routing = (
        np.stack([gates, np.roll(np.linspace(-3, 3, 198, dtype=np.float32), 50)], 1),
        [np.zeros((198, 1), int), np.ones((198, 1))],
    )
    y = ktiree.MoE(gate, up, down, activation=name, **SETTINGS.get(name, {}), runtime=any_runtime)(x, *routing)
    np.testing.assert_allclose(y[:, 0], ACTIVATIONS[name](*reference.wide(x).T), rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize("is_gated", [True, False])
@pytest.mark.exhaustive(when=has_tiles_on_avx2)
def test_biases_with_and_without_a_gate(any_runtime, is_gated):
    stacks, biases = [STACKS[0] if is_gated else None, *STACKS[1:]], BIASES | ({} if is_gated else {"gate_bias": None})
    options = {"activation": "gelu_tanh", "runtime": any_runtime}
    expected = reference.experts(X, *ROUTING, *stacks, ACTIVATIONS["gelu_tanh"], biases.values())
    assert_rows_close(ktiree.MoE(*packed(stacks), **biases, **options)(X, *ROUTING), expected, 1e-5)

    first = [None if each is None else each[0] for each in [*stacks, *biases.values()]]
    mlp = ktiree.MLP(*packed(first[:3]), **dict(zip(biases, first[3:], strict=True)), **options)
    routing = np.zeros((len(X), 1), int), np.ones((len(X), 1))
    assert_rows_close(mlp(X), reference.experts(X, *routing, *stacks, ACTIVATIONS["gelu_tanh"], biases.values()), 1e-5)


@pytest.mark.parametrize("shards", [1, 2, 3, 5])
@pytest.mark.parametrize("is_own", [False, True])
def test_biases_are_added_once_by_any_shards(shards, is_own):
    activation = Operator.compile(DAMPED) if is_own else "silu"
    slots = [2, 0, 0, 1]
    with ktiree.Runtime(shards=shards) as runtime:
        y = ktiree.MoE(*packed(STACKS), activation=activation, **BIASES, expert_map=slots, runtime=runtime)(X, *ROUTING)
    ids, function = np.take(slots, ROUTING[0]), damped if is_own else ACTIVATIONS["silu"]
    assert_rows_close(y, reference.experts(X, ids, ROUTING[1], *STACKS, function, BIASES.values()), 1e-5)


@pytest.mark.exhaustive(when=lambda any_runtime: any_runtime != runnable_targets()[0])
def test_a_users_activation(any_runtime):
    shapes = [(EXPERTS, 40, 64)] * 2 + [(EXPERTS, 64, 40)]
    stacks = [ktiree.quantize(matrices(*shape, seed=i), "int8" if i < 2 else "f32") for i, shape in enumerate(shapes)]
    moe, x = ktiree.MoE(*stacks, activation=Operator.compile(DAMPED), runtime=any_runtime), normal(20, 64)
    y = moe(x, *ROUTING)
    assert_rows_close(y, reference.experts(x, *ROUTING, *(each.dequantize() for each in stacks), damped), 0.03)
    if not any_runtime._execution.target.loads_tiles:
        assert_same_bits(moe(x[:1], *(each[:1] for each in ROUTING)), y[:1])


IN_LINALG = function(
    "%up: tensor<8xf32>",
    "tensor<8xf32>",
    "%empty = tensor.empty() : tensor<8xf32>",
    "%sizes = linalg.map { math.absf } ins(%up : tensor<8xf32>) outs(%empty : tensor<8xf32>)",
    "%two = arith.constant dense<2.0> : tensor<8xf32>",
    "%y = arith.addf %sizes, %two : tensor<8xf32>",
    "return %y : tensor<8xf32>",
)


@pytest.mark.parametrize(
    ("source", "activation"),
    [
        (DATA / "jax/mish.mlir", lambda g, u: g * np.tanh(np.logaddexp(g, 0)) * u),
        pytest.param(
            DATA / "jax/geglu.mlir",
            lambda g, u: ACTIVATIONS["gelu"](g, np.clip(u, -2, 2)),
            marks=pytest.mark.exhaustive,
        ),
        (SUM.replace("stablehlo.add %a, %b :", f"chlo.broadcast_add %a, %b : ({ROWS}, {ROWS}) ->"), np.add),
        (IN_LINALG, lambda u, _: np.abs(u) + 2),
    ],
    ids=["mish by JAX", "geglu by JAX", "chlo", "linalg"],
)
def test_activations_as_others_write_them(source, activation):
    stacks = [None if source == IN_LINALG else STACKS[0], *STACKS[1:]]
    y = ktiree.MoE(*packed(stacks), activation=Operator.compile(source))(X, *ROUTING)
    assert_rows_close(y, reference.experts(X, *ROUTING, *stacks, activation), 1e-5)


@pytest.mark.parametrize("name", ["swiglu_oai", "relu2", "own"])
def test_dispatched_experts(name):
    gate = None if name == "relu2" else STACKS[0]
    first = STACKS[1] if gate is None else np.concatenate(STACKS[:2], axis=1)
    options = {"activation": Operator.compile(DAMPED) if name == "own" else name, **SETTINGS.get(name, {})}
    layer = ktiree.ops.DispatchedExperts(*packed([first, STACKS[2]]), gated=gate is not None, **options)
    routing = np.repeat([0, 2], 10)[:, None], np.ones((20, 1))
    expected = reference.experts(X, *routing, gate, *STACKS[1:], ACTIVATIONS.get(name, damped))
    assert_rows_close(layer(X, [0, 10, 10, 20]), expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "activation must be one of silu, gelu,"),
        ({"activation": np.tanh}, "activation must be one of"),
        ({"activation": "relu2", "swiglu_limit": 7}, "swiglu_limit is for"),
        ({"swiglu_alpha": 1.7}, "swiglu_alpha is for"),
        ({"gate": None, "activation": "swiglu_oai"}, "swiglu_oai needs a gate"),
        ({"gate": None, "gate_bias": 1}, "gate_bias needs a gate"),
        ({"down_bias": BIASES["up_bias"]}, r"down_bias must have shape \[3, 50\]"),
        ({"source": SOFT_CAP}, "all f32 of one rank"),
        (
            {"source": SUM.replace("add %a, %b :", "transpose %a, dims = [1, 0] : (tensor<?x?xf32>) ->")},
            "moves values .* line 2",
        ),
        ({"source": SUM.replace("add %a, %b :", "dot %a, %b : (tensor<?x?xf32>, tensor<?x?xf32>) ->")}, "a reduction"),
        ({"source": SUM.replace("add %a, %b", "reverse %a, dims = [1]")}, "cannot be an activation"),
        ({"source": SUM, "gate": None}, "takes up alone"),
        ({"source": SUM, "swiglu_limit": 7}, "for named activations"),
    ],
)
def test_what_is_no_expert(options, message):
    options = dict(zip(("gate", "up", "down"), STACKS, strict=True)) | options
    if "source" in options:
        options["activation"] = Operator.compile(options.pop("source"))
    with pytest.raises(ktiree.ArgumentError, match=message):
        ktiree.MoE(**options)
