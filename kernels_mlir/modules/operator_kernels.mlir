{% import "common/macros.mlir" as m %}
// What a user's operator may call. ktiree/compiler/frontend/kernel_calls.py has checked the sizes.
{% include "common/types.mlir" %}
{% include "stablehlo/elementwise.mlir" %}
{% include "common/experts.mlir" %}
{% include "tiled/tile_rows.mlir" %}

util.func private @ktiree_linear(%x: !rows, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  %y = util.call @dense_linear(%x, {{ m.weight("w") }}, %N) : (!rows, {{ m.weight_types }}, index) -> !rows
  util.return %y : !rows
}

util.func private @ktiree_moe(%x: !rows, %ids: !table, %weights: !rows,
    {{ m.weight_arguments("gate") }}, {{ m.weight_arguments("up") }}, {{ m.weight_arguments("down") }},
    %activation: index, %limit: f32, %alpha: f32, %intermediate: index) -> !rows {
  %gated = arith.constant true
  %reordered = arith.constant 0 : index
  %y = util.call @moe(%x, %ids, %weights, {{ m.ffn }}) : (!rows, !table, !rows, {{ m.ffn_types }}) -> !rows
  util.return %y : !rows
}
