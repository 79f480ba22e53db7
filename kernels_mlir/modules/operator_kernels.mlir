{% import "ops/macros.mlir" as m %}
// What a user's operator may call. ktiree/compiler/frontend/kernel_calls.py has checked the sizes.
{% include "ops/types.mlir" %}
{% include "ops/elementwise.mlir" %}
{% include "ops/experts.mlir" %}
{% include "ops/settings.mlir" %}

util.func private @ktiree_linear(%x: !rows, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  %y = ktiree.call @dense_linear(%x, {{ m.weight("w") }}, %N)
  util.return %y : !rows
}

util.func private @ktiree_moe(%x: !rows, %ids: !table, %weights: !rows,
    {{ m.weight_arguments("gate") }}, {{ m.weight_arguments("up") }}, {{ m.weight_arguments("down") }},
    %activation: index, %limit: f32, %alpha: f32, %intermediate: index) -> !rows {
  %gated = arith.constant true
  %is_biased = arith.constant false
  {{ m.unused("%gate_bias", 2) }}{{ m.unused("%up_bias", 2) }}{{ m.unused("%down_bias", 2) }}
  %reordered = arith.constant 0 : index
  %shards = arith.constant 1 : index
  %y = ktiree.call @moe(%x, %ids, %weights, {{ m.ffn }})
  util.return %y : !rows
}
