{% import "common/macros.mlir" as m %}
// A target supplies @linear and @expert_outputs. A slot is one (token, route) pair, in that order.
{% include ("tuned" if target.tuned else "generic") ~ "/matmul.mlir" %}

// Sends every token to expert 0, which makes dense weights a special case of routed ones.
util.func private @single_expert(%T: index) -> !table {
  {{ m.indices(1) }}
  {{ m.filled("%ids", 0, "i64", "!table", "%T, %c1") }}
  util.return %ids : !table
}

util.func private @mlp(%x: !rows, {{ m.ffn_arguments }}) -> !rows {
  {{ m.sizes("%x", "!rows", "T") }}
  %ids = util.call @single_expert(%T) : (index) -> !table
  %y = util.call @expert_outputs(%x, %ids, {{ m.ffn }}) : (!rows, !table, {{ m.ffn_types }}) -> !rows
  util.return %y : !rows
}

// Adds up each token's routes in order. The slots of skipped routes hold nothing meaningful.
util.func private @moe(%x: !rows, %ids: !table, %weights: !rows, {{ m.ffn_arguments }}) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.sizes("%ids", "!table", "_ k") }}
  {{ m.sizes("%gate_codes", "!codes", "E") }}
  %experts = arith.index_cast %E : index to i64
  %slots = util.call @expert_outputs(%x, %ids, {{ m.ffn }}) : (!rows, !table, {{ m.ffn_types }}) -> !rows
  %routes = tensor.expand_shape %slots [[0, 1], [2]] output_shape [%T, %k, %H] : !rows into !heads
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %H") }}
  %y = linalg.generic {{ loops("tkh,tk,tk->th") }}
      ins(%routes, %ids, %weights : !heads, !table, !rows) outs(%zeros : !rows)
      {{ m.tiled([4, 1024], [1, 32], [1]) }} {
  ^bb0(%value: f32, %id: i64, %weight: f32, %sum: f32):
    %routed = arith.cmpi ult, %id, %experts : i64
    %term = arith.mulf %value, %weight : f32
    %kept = arith.select %routed, %term, %zeros_value : f32
    %next = arith.addf %sum, %kept : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %y : !rows
}
