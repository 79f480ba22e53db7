{% import "common/macros.mlir" as m %}
// DeepSeek-V3's routing, on top of tiled/routing.mlir. A bias steers the choice of experts, but not their weights.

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

// Each expert's score, and that plus its bias.
util.func private @sigmoid_scores(%logits: !rows, %bias: !vector) -> (!rows, !rows) {
  {{ m.sizes("%logits", "!rows", "T E") }}
  %empty = tensor.empty(%T, %E) : !rows
  %scores, %steered = linalg.generic {{ loops("te,e->te,te") }} ins(%logits, %bias : !rows, !vector) outs(%empty, %empty : !rows, !rows) {
  ^bb0(%logit: f32, %nudge: f32, %unused: f32, %also_unused: f32):
    %score = ktiree.elementwise @{{ route_score | default("sigmoid") }}(%logit) : f32
    %sum = arith.addf %score, %nudge : f32
    linalg.yield %score, %sum : f32, f32
  } -> (!rows, !rows)
  util.return %scores, %steered : !rows, !rows
}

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
    %score = ktiree.elementwise @{{ route_score | default("sigmoid") }}(%logit) : f32
    linalg.yield %id, %score : i64, f32
  } -> (!table, !rows)
  util.return %ids, %scores : !table, !rows
}

// Sets scores to -infinity outside the %chosen groups whose two best add up to the most.
util.func private @keep_best_groups(%scores: !rows, %G: index, %chosen: index) -> !rows {
  {{ m.sizes("%scores", "!rows", "T E") }}
  %size = arith.divui %E, %G : index
  %grouped = tensor.expand_shape %scores [[0], [1, 2]] output_shape [%T, %G, %size] : !rows into !heads
  {{ m.filled("%lowest", "0xFF800000", "f32", "!rows", "%T, %G") }}
  %firsts, %seconds = linalg.generic {{ loops("tge->tg,tg") }} ins(%grouped : !heads) outs(%lowest, %lowest : !rows, !rows) {
  ^bb0(%score: f32, %first: f32, %second: f32):
    %leads = arith.cmpf ogt, %score, %first : f32
    %winner = arith.select %leads, %score, %first : f32
    %loser = arith.select %leads, %first, %score : f32
    %follows = arith.cmpf ogt, %loser, %second : f32
    %runner_up = arith.select %follows, %loser, %second : f32
    linalg.yield %winner, %runner_up : f32, f32
  } -> (!rows, !rows)
  %sums = linalg.map { arith.addf } ins(%firsts, %seconds : !rows, !rows) outs(%lowest_empty : !rows)
  %ranks = util.call @rank(%sums) : (!rows) -> !ranks
  %empty = tensor.empty(%T, %G, %size) : !heads
  %kept = linalg.generic {{ loops("tge,tg->tge") }} ins(%grouped, %ranks : !heads, !ranks) outs(%empty : !heads) {
  ^bb0(%score: f32, %rank: i32, %unused: f32):
    %limit = arith.index_cast %chosen : index to i32
    %stays = arith.cmpi ult, %rank, %limit : i32
    %result = arith.select %stays, %score, %lowest_value : f32
    linalg.yield %result : f32
  } -> !heads
  %flat = tensor.collapse_shape %kept [[0], [1, 2]] : !heads into !rows
  util.return %flat : !rows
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
