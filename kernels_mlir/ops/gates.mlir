{% import "ops/macros.mlir" as m %}
// Gates, which multiply one result by a function of another.

// values * sigmoid(gates), or values * silu(gates)
util.func private @gate_heads(%values: !rows, %gates: !rows, %is_silu: i1) -> !rows {
  {{ m.sizes("%values", "!rows", "T C") }}
  %empty = tensor.empty(%T, %C) : !rows
  %y = linalg.map ins(%values, %gates : !rows, !rows) outs(%empty : !rows) (%value: f32, %gate: f32, %unused: f32) {
    %share = ktiree.elementwise @sigmoid(%gate) : f32
    %silu = arith.mulf %gate, %share : f32
    %opening = arith.select %is_silu, %silu, %share : f32
    %result = arith.mulf %value, %opening : f32
    linalg.yield %result : f32
  }
  util.return %y : !rows
}

// sigmoid(x . weight) for each row
util.func private @row_gates(%x: !rows, %weight: !vector) -> !vector {
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
  %logits = linalg.generic {{ loops("th,h->t") }} ins(%x, %weight : !rows, !vector) outs(%zeros : !vector) {
  ^bb0(%value: f32, %factor: f32, %sum: f32):
    %next = math.fma %value, %factor, %sum : f32
    linalg.yield %next : f32
  } -> !vector
  %shares = linalg.map ins(%logits : !vector) outs(%zeros_empty : !vector) (%logit: f32, %unused: f32) {
    %share = ktiree.elementwise @sigmoid(%logit) : f32
    linalg.yield %share : f32
  }
  util.return %shares : !vector
}

util.func private @scale_rows(%values: !rows, %shares: !vector) -> !rows {
  {{ m.sizes("%values", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,t->th") }} ins(%values, %shares : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %share: f32, %unused: f32):
    %result = arith.mulf %value, %share : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}

// The share of an n-gram's value that each stream takes, by how well its query matches its key.
util.func private @ngram_shares(%queries: !heads, %keys: !heads, %scale: f32) -> !rows {
  {{ m.sizes("%queries", "!heads", "T N") }}
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %N") }}
  %dots = linalg.generic {{ loops("tnh,tnh->tn") }} ins(%queries, %keys : !heads, !heads) outs(%zeros : !rows) {
  ^bb0(%query: f32, %key: f32, %sum: f32):
    %next = math.fma %query, %key, %sum : f32
    linalg.yield %next : f32
  } -> !rows
  %shares = linalg.map ins(%dots : !rows) outs(%zeros_empty : !rows) (%dot: f32, %unused: f32) {
    %score = arith.mulf %dot, %scale : f32
    %share = ktiree.elementwise @sigmoid_of_root(%score) : f32
    linalg.yield %share : f32
  }
  util.return %shares : !rows
}

// The decays of Kimi delta attention. Their logarithms are %bound sigmoid(-rate (step + offset)) or, if %bound is 0, as in the microkernel `scan`.
util.func private @decays_by_row(%steps: !rows, %rates: !vector, %step_offsets: !vector, %bound: f32) -> !rows {
  {{ m.sizes("%steps", "!rows", "T C") }}
  %empty = tensor.empty(%T, %C) : !rows
  %decays = linalg.generic {{ loops("tc,c,c->tc") }} ins(%steps, %rates, %step_offsets : !rows, !vector, !vector) outs(%empty : !rows) {
  ^bb0(%raw_step: f32, %rate: f32, %step_offset: f32, %unused: f32):
    %step = arith.addf %raw_step, %step_offset : f32
    %decay = ktiree.elementwise @bounded_decay(%step, %rate, %bound) : f32
    linalg.yield %decay : f32
  } -> !rows
  util.return %decays : !rows
}
