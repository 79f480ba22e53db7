"""The MLIR builder's checks, and the code that a model's layers share."""

import re

import pytest
import tiny_models

from ktiree.bundles.origins import find_source
from ktiree.modeling.builder import Builder
from ktiree.modeling.mlir import tensor
from ktiree.modeling.program import Build, emit_program
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.runtime import execution_of
from ktiree.tables.targets import TARGETS

KERNELS = """
!rows = tensor<?x?xf32>
util.func private @scale(%x: !rows,
    %factor: f32, %count: index) -> !rows {
}
"""
TYPES = {
    "unused": tensor("f32", 1),
    "out": tensor("f32", None, 4),
    "x": tensor("f32", None, 4),
    "ids": tensor("i64", 3),
}


@pytest.fixture
def builder():
    builder = Builder(KERNELS, {"weight": range(64)})
    builder.begin("main", TYPES)
    return builder


def test_an_entry_point_takes_what_it_uses_in_the_given_order(builder):
    builder.write("out", builder.apply("scale", builder.read("x"), count=2, factor=0.5))
    builder.end()
    assert builder.entry_points == {"main": ["out", "x"]}
    assert ": (tensor<?x?xf32>, f32, index) -> (tensor<?x?xf32>)" in builder.module()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.call("scale", b.read("x"), 0.5), r"takes \(x, factor, count\), not \(x, factor\)"),
        (lambda b: b.call("scale", b.read("x"), 0.5, 1, 2), "takes"),
        (lambda b: b.call("scale", b.read("x"), 0.5, 1, factor=2.0), "takes"),
        (lambda b: b.call("scale", b.read("ids"), 0.5, 1), "is tensor<3xi64>, where tensor<.x.xf32> is needed"),
        (lambda b: b.call("scale", b.read("x"), 1, 0.5), "0.5 is a number, where index is needed"),
        (lambda b: b.with_shape(b.read("x"), None, 5), "where tensor<.x5xf32> is needed"),
    ],
)
def test_a_wrong_call_is_refused_before_the_compiler_sees_it(builder, call, message):
    with pytest.raises(TypeError, match=message):
        call(builder)


@pytest.mark.parametrize("staged", [False, True])
def test_more_equal_layers_add_no_code(tmp_path, staged):
    def functions(layers):
        folder = tiny_models.save("deepseek_v3", tmp_path / str(layers), changes={"num_hidden_layers": layers})
        contents = find_source(folder, None, execution_of(None)).contents
        assert ModelSpec.from_json(stored := contents.model.to_json()) == contents.model
        assert (len(stored["layer_kinds"]), stored["layers"]) == (2, [0] + [1] * (layers - 1))
        return re.findall(r"util\.func private @layer_\d+", emit_program(contents, Build(TARGETS[0], staged)).mlir)

    assert 2 <= len(functions(4)) == len(functions(8))
