{% import "common/macros.mlir" as m %}
{% macro relative_likelihood() %}
    %token = linalg.index 0 : index
    %peak = tensor.extract %best[%token, %c0] : !rows
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
{% endmacro %}
!ranks = tensor<?x?xi32>

// Each score's place in its row, from 0 for the best. Counting needs no sort, and gives distinct ranks even to NaN.
util.func private @rank(%scores: !rows) -> !ranks {
  {{ m.sizes("%scores", "!rows", "T E") }}
  {{ m.filled("%no_ranks", 0, "i32", "!ranks", "%T, %E") }}
  %ranks = linalg.generic {{ loops("te,tf->te") }} ins(%scores, %scores : !rows, !rows) outs(%no_ranks : !ranks) {
  ^bb0(%own: f32, %other: f32, %rank: i32):
    %own_id = linalg.index 1 : index
    %other_id = linalg.index 2 : index
    {{ m.sort_key("%own_key", "%own") }}
    {{ m.sort_key("%other_key", "%other") }}
    %higher = arith.cmpi sgt, %other_key, %own_key : i32
    %equal = arith.cmpi eq, %other_key, %own_key : i32
    %earlier = arith.cmpi ult, %other_id, %own_id : index
    %wins_tie = arith.andi %equal, %earlier : i1
    %ahead = arith.ori %higher, %wins_tie : i1
    %step = arith.extui %ahead : i1 to i32
    %next = arith.addi %rank, %step : i32
    linalg.yield %next : i32
  } -> !ranks
  util.return %ranks : !ranks
}

// The columns of the k first ranks, and their values.
util.func private @pick(%ranks: !ranks, %values: !rows, %k: index) -> (!table, !rows) {
  {{ m.sizes("%values", "!rows", "T") }}
  {{ m.filled("%no_ids", 0, "i64", "!table", "%T, %k") }}
  {{ m.filled("%no_values", "0.0", "f32", "!rows", "%T, %k") }}
  %ids, %best = linalg.generic {{ loops("te,te->tj,tj") }}
      ins(%ranks, %values : !ranks, !rows) outs(%no_ids, %no_values : !table, !rows) {
  ^bb0(%rank: i32, %value: f32, %found_id: i64, %found_value: f32):
    %route = linalg.index 1 : index
    %expert = linalg.index 2 : index
    %wanted = arith.index_cast %route : index to i32
    %id = arith.index_cast %expert : index to i64
    %matches = arith.cmpi eq, %rank, %wanted : i32
    %next_id = arith.select %matches, %id, %found_id : i64
    %next_value = arith.select %matches, %value, %found_value : f32
    linalg.yield %next_id, %next_value : i64, f32
  } -> (!table, !rows)
  util.return %ids, %best : !table, !rows
}

// The k likeliest experts of each token, best first, with their softmax probabilities.
util.func private @top_k(%logits: !rows, %k: index, %renormalize: i1) -> (!table, !rows) {
  {{ m.indices(0) }}
  {{ m.sizes("%logits", "!rows", "T E") }}
  %ranks = util.call @rank(%logits) : (!rows) -> !ranks
  %ids, %best = util.call @pick(%ranks, %logits, %k) : (!ranks, !rows, index) -> (!table, !rows)

  // Softmax, over the chosen experts when renormalizing and otherwise over all.
  %counted = arith.select %renormalize, %k, %E : index
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
  %totals = linalg.generic {{ loops("te,te->t") }} ins(%ranks, %logits : !ranks, !rows) outs(%zeros : !vector) {
  ^bb0(%rank: i32, %logit: f32, %sum: f32):
    {{ relative_likelihood() }}
    %limit = arith.index_cast %counted : index to i32
    %counts = arith.cmpi ult, %rank, %limit : i32
    %term = arith.select %counts, %likelihood, %zeros_value : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !vector
  %empty = tensor.empty(%T, %k) : !rows
  %weights = linalg.generic {{ loops("tj,t->tj") }} ins(%best, %totals : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%logit: f32, %total: f32, %unused: f32):
    {{ relative_likelihood() }}
    %weight = arith.divf %likelihood, %total : f32
    linalg.yield %weight : f32
  } -> !rows
  util.return %ids, %weights : !table, !rows
}
