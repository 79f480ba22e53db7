{% import "common/macros.mlir" as m %}
// The small steps that some families take between operators.
util.func private @add_bias(%x: !rows, %bias: !vector) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,h->th") }} ins(%x, %bias : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %offset: f32, %unused: f32):
    %sum = arith.addf %value, %offset : f32
    linalg.yield %sum : f32
  } -> !rows
  util.return %y : !rows
}

// values * sigmoid(x . weight)
util.func private @gate_rows(%values: !rows, %x: !rows, %weight: !vector) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
  %logits = linalg.generic {{ loops("th,h->t") }} ins(%x, %weight : !rows, !vector) outs(%zeros : !vector) {
  ^bb0(%value: f32, %factor: f32, %sum: f32):
    %next = math.fma %value, %factor, %sum : f32
    linalg.yield %next : f32
  } -> !vector
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,t->th") }} ins(%values, %logits : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %logit: f32, %unused: f32):
    %share = ktiree.elementwise @sigmoid(%logit) : f32
    %result = arith.mulf %value, %share : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}

util.func private @divide(%x: !rows, %divisor: f32) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.map ins(%x : !rows) outs(%empty : !rows) (%value: f32, %unused: f32) {
    %quotient = arith.divf %value, %divisor : f32
    linalg.yield %quotient : f32
  }
  util.return %y : !rows
}
