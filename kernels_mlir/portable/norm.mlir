{% import "common/macros.mlir" as m %}
// residual + update * multiplier. Left to the compiler, it is an fma in some fusions and not in others.
util.func private @add_residual(%residual: !rows, %update: !rows, %multiplier: f32) -> !rows {
  {{ m.sizes("%residual", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !rows
  %sum = linalg.generic {{ loops("th,th->th") }} ins(%residual, %update : !rows, !rows) outs(%empty : !rows) {
  ^bb0(%old: f32, %new: f32, %unused: f32):
    %next = math.fma %new, %multiplier, %old : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %sum : !rows
}

// x / sqrt(mean(x^2) + epsilon) * weight
util.func private @rms_norm(%x: !rows, %weight: !vector, %epsilon: f32) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
  %squares = linalg.generic {{ loops("th->t") }} ins(%x : !rows) outs(%zeros : !vector) {
  ^bb0(%value: f32, %sum: f32):
    %square = arith.mulf %value, %value : f32
    %next = arith.addf %sum, %square : f32
    linalg.yield %next : f32
  } -> !vector
  %factors = linalg.generic {{ loops("t->t") }} ins(%squares : !vector) outs(%zeros_empty : !vector) {
  ^bb0(%sum: f32, %unused: f32):
    {{ m.inverse_rms("%factor", "%sum") }}
    linalg.yield %factor : f32
  } -> !vector
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,t,h->th") }} ins(%x, %factors, %weight : !rows, !vector, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %factor: f32, %channel_weight: f32, %unused: f32):
    %normed = arith.mulf %value, %factor : f32
    %result = arith.mulf %normed, %channel_weight : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
