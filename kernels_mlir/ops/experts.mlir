{% import "ops/macros.mlir" as m %}
// A target supplies @linear and @expert_outputs, and @dense_linear and @mlp for weights that all rows meet.
// A slot is one (token, route) pair, in that order.
// @linear has one route per row, and its ids must not descend.
// %reordered is 0 if %x has a row per token, and 1 if it is two copies from @reorder.
{% include "ops/tiled_matmul.mlir" if target.tuned else "ops/linalg_matmul.mlir" %}

// Sends every token to expert 0, which makes dense weights a special case of routed ones.
util.func private @single_expert(%T: index) -> !table {
  {{ m.indices(1) }}
  {{ m.filled("%ids", 0, "i64", "!table", "%T, %c1") }}
  util.return %ids : !table
}

// Gives each of E experts in turn an equal share of S rows.
util.func private @equal_shares(%S: index, %E: index) -> !table {
  {{ m.indices(1) }}
  %empty = tensor.empty(%S, %c1) : !table
  %ids = linalg.generic {{ loops("->sk") }} outs(%empty : !table) {
  ^bb0(%unused: i64):
    %row = linalg.index 0 : index
    {{ m.share("%expert", "%row", "%E", "%S") }}
    %id = arith.index_cast %expert : index to i64
    linalg.yield %id : i64
  } -> !table
  util.return %ids : !table
}

// How many slots in turn read the same row of the input, and at which row up's input begins.
util.func private @input_rows(%ids: !table, %reordered: index) -> (index, index) {
  {{ m.indices(0, 1) }}
  {{ m.sizes("%ids", "!table", "T k") }}
  %S = arith.muli %T, %k : index
  %by_token = arith.cmpi eq, %reordered, %c0 : index
  %routes = arith.select %by_token, %k, %c1 : index
  %up_row = arith.select %by_token, %c0, %S : index
  util.return %routes, %up_row : index, index
}

util.func private @moe(%x: !rows, %ids: !table, %weights: !rows, {{ m.ffn_arguments }}) -> !rows {
  {{ m.sizes("%gate_codes", "!codes", "E") }}
  %slots = ktiree.call @expert_outputs(%x, %ids, {{ m.ffn }})
  %y = ktiree.call @sum_routes(%slots, %ids, %weights, %E)
  util.return %y : !rows
}

// Adds up each token's routes in order. The slots of skipped routes hold nothing meaningful.
util.func private @sum_routes(%slots: !rows, %ids: !table, %weights: !rows, %E: index) -> !rows {
  {{ m.sizes("%slots", "!rows", "_ H") }}
  {{ m.sizes("%ids", "!table", "T k") }}
  %experts = arith.index_cast %E : index to i64
  %routes = tensor.expand_shape %slots [[0, 1], [2]] output_shape [%T, %k, %H] : !rows into !heads
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %H") }}
  %y = linalg.generic {{ loops("tkh,tk,tk->th") }}
      ins(%routes, %ids, %weights : !heads, !table, !rows) outs(%zeros : !rows)
      {{ m.tiled([4, 1024], [1, 32], [1]) }} {
  ^bb0(%value: f32, %id: i64, %weight: f32, %sum: f32):
    %routed = arith.cmpi ult, %id, %experts : i64
    %with_route = math.fma %value, %weight, %sum : f32
    %next = arith.select %routed, %with_route, %sum : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %y : !rows
}
