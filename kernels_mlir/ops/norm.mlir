{% import "ops/macros.mlir" as m %}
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

// Subtracts each row's mean, which turns an @rms_norm into a LayerNorm.
util.func private @centre(%x: !rows) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
  %sums = linalg.reduce { arith.addf } ins(%x : !rows) outs(%zeros : !vector) dimensions = [1]
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,t->th") }} ins(%x, %sums : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %sum: f32, %unused: f32):
    %count_i32 = arith.index_cast %H : index to i32
    %count = arith.sitofp %count_i32 : i32 to f32
    %mean = arith.divf %sum, %count : f32
    %centred = arith.subf %value, %mean : f32
    linalg.yield %centred : f32
  } -> !rows
  util.return %y : !rows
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
    %count_i32 = arith.index_cast %H : index to i32
    %count = arith.sitofp %count_i32 : i32 to f32
    %mean = arith.divf %sum, %count : f32
    %padded = arith.addf %mean, %epsilon : f32
    %factor = math.rsqrt %padded : f32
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
