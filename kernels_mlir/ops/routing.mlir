{% import "ops/macros.mlir" as m %}
// The parts of routing that need no search. The rest is in ukernels/ops/routing.h.

// The experts that a %table [vocabulary * k] lists for each token, and their scores.
util.func private @listed_routes(%logits: !rows, %tokens: !integers, %table: !integers, %k: index) -> (!table, !rows) {
  {{ m.indices(1) }}
  {{ m.sizes("%logits", "!rows", "T E") }}
  {{ m.sizes("%table", "!integers", "listed") }}
  %vocabulary = arith.divui %listed, %k : index
  %last_token = arith.subi %vocabulary, %c1 : index
  %last_expert = arith.subi %E, %c1 : index
  %no_ids = tensor.empty(%T, %k) : !table
  %no_scores = tensor.empty(%T, %k) : !rows
  %ids, %scores = linalg.generic {{ loops("t->tj,tj") }} ins(%tokens : !integers) outs(%no_ids, %no_scores : !table, !rows) {
  ^bb0(%token_id: i64, %unused: i64, %also_unused: f32):
    %row = linalg.index 0 : index
    %route = linalg.index 1 : index
    {{ m.clamped("%token", "%token_id", "%last_token") }}
    %first = arith.muli %token, %k : index
    %at = arith.addi %first, %route : index
    %id = tensor.extract %table[%at] : !integers
    {{ m.clamped("%expert", "%id", "%last_expert") }}
    %logit = tensor.extract %logits[%row, %expert] : !rows
    %score = ktiree.elementwise @{{ route_score }}(%logit) : f32
    linalg.yield %id, %score : i64, f32
  } -> (!table, !rows)
  util.return %ids, %scores : !table, !rows
}

// Scales each token's weights by %scale, after making them add up to 1 if asked.
util.func private @scale_routes(%weights: !rows, %renormalize: i1, %scale: f32) -> !rows {
  {{ m.sizes("%weights", "!rows", "T k") }}
  {{ m.filled("%tiny", "1.0e-20", "f32", "!vector", "%T") }}
  %totals = linalg.reduce { arith.addf } ins(%weights : !rows) outs(%tiny : !vector) dimensions = [1]
  %empty = tensor.empty(%T, %k) : !rows
  %scaled = linalg.generic {{ loops("tj,t->tj") }} ins(%weights, %totals : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%weight: f32, %total: f32, %unused: f32):
    %share = arith.divf %weight, %total : f32
    %plain = arith.select %renormalize, %share, %weight : f32
    %result = arith.mulf %plain, %scale : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %scaled : !rows
}

// Each route's weight times its expert's scale.
util.func private @scale_by_expert(%weights: !rows, %ids: !table, %scales: !vector) -> !rows {
  {{ m.sizes("%weights", "!rows", "T k") }}
  %empty = tensor.empty(%T, %k) : !rows
  %y = linalg.generic {{ loops("tk,tk->tk") }} ins(%weights, %ids : !rows, !table) outs(%empty : !rows) {
  ^bb0(%weight: f32, %id: i64, %unused: f32):
    %expert = arith.index_cast %id : i64 to index
    %scale = tensor.extract %scales[%expert] : !vector
    %result = arith.mulf %weight, %scale : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
