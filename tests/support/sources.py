"""Operators as their authors would write them."""

ROWS = "tensor<?x?xf32>"


def function(arguments, results, *lines):
    """`lines` end with the one that returns. The body begins in line 2."""
    return "\n".join([f"func.func @f({arguments}) -> ({results}) {{", *lines, "}"]).replace("!rows", ROWS)


SOFT_CAP = function(
    "%x: !rows, %cap: tensor<f32>",
    "!rows",
    "%scaled = chlo.broadcast_divide %x, %cap : (!rows, tensor<f32>) -> !rows",
    "%squashed = stablehlo.tanh %scaled : !rows",
    "%y = chlo.broadcast_multiply %squashed, %cap : (!rows, tensor<f32>) -> !rows",
    "return %y : !rows",
)
SUM = function("%a: !rows, %b: !rows", "!rows", "%y = stablehlo.add %a, %b : !rows", "return %y : !rows")
# tanh(gate) / gate * up, which is NaN where the weights are padded.
DAMPED = function(
    "%gate: !rows, %up: !rows",
    "!rows",
    "%squashed = stablehlo.tanh %gate : !rows",
    "%share = stablehlo.divide %squashed, %gate : !rows",
    "%y = stablehlo.multiply %share, %up : !rows",
    "return %y : !rows",
)
# An expert layer on tanh(x @ w.T), and that product.
LAYER = function(
    "%x: !rows, %w: !rows, %ids: tensor<?x2xi32>, %shares: tensor<?x2xf32>, "
    + ", ".join(f"%{name}: tensor<?x?x?xf32>" for name in ("gate", "up", "down")),
    "!rows, !rows",
    "%mixed = stablehlo.custom_call @ktiree.linear(%x, %w) : (!rows, !rows) -> !rows",
    "%squashed = stablehlo.tanh %mixed : !rows",
    '%y = stablehlo.custom_call @ktiree.moe(%squashed, %ids, %shares, %gate, %up, %down) {activation = "gelu_tanh"}',
    f"  : (!rows, tensor<?x2xi32>, tensor<?x2xf32>{', tensor<?x?x?xf32>' * 3}) -> !rows",
    "return %y, %mixed : !rows, !rows",
)
