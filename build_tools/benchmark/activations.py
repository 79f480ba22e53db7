"""Measures the cost of a custom activation against the built-in one."""

import argparse
import functools
from typing import Any

import ktiree
from build_tools.benchmark import formats
from build_tools.benchmark.interleaving import Results, interleaved, turn
from ktiree.measuring import workloads

_SOFT_CAPPED = """
!rows = tensor<?x?xf32>
func.func @capped(%gate: !rows, %up: !rows) -> !rows {
  %cap = stablehlo.constant dense<4.0> : tensor<f32>
  %share = stablehlo.logistic %gate : !rows
  %silu = stablehlo.multiply %gate, %share : !rows
  %plain = stablehlo.multiply %silu, %up : !rows
  %scaled = chlo.broadcast_divide %plain, %cap : (!rows, tensor<f32>) -> !rows
  %squashed = stablehlo.tanh %scaled : !rows
  %hidden = chlo.broadcast_multiply %squashed, %cap : (!rows, tensor<f32>) -> !rows
  return %hidden : !rows
}
"""


def custom_activation(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """Times both activations on the same weight buffers, since memory's speed varies with its address."""
    made: list[ktiree.Weight] = []

    def fresh(*arguments: Any) -> ktiree.Weight:
        made.append(formats.random_weight(*arguments))
        return made[-1]

    layer = functools.partial(workloads.ExpertLayer, workloads.QWEN, "int4", runtime)
    layers = {"silu": layer(fresh), "custom": layer(lambda *_: made.pop(0), ktiree.Operator.compile(_SOFT_CAPPED))}
    results = {}
    for tokens in (1, 512):
        contenders = {name: functools.partial(turn, each.seconds, tokens) for name, each in layers.items()}
        built_in, custom = interleaved(contenders, 3 * options.rounds).values()
        results[f"custom activation, {tokens} tokens"] = {"silu ms": 1000 * built_in, "ratio": built_in / custom}
    return results
