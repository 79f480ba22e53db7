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
    {{ m.sigmoid("%share", "%logit") }}
    %result = arith.mulf %value, %share : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}

util.func private @swap_outer_axes(%x: !heads) -> !heads {
  {{ m.sizes("%x", "!heads", "A B D") }}
  %empty = tensor.empty(%B, %A, %D) : !heads
  %y = linalg.transpose ins(%x : !heads) outs(%empty : !heads) permutation = [1, 0, 2]
  util.return %y : !heads
}

util.func private @join_channels(%first: !heads, %second: !heads) -> !heads {
  {{ m.sizes("%first", "!heads", "T H A") }}
  {{ m.sizes("%second", "!heads", "_ _ B") }}
  %D = arith.addi %A, %B : index
  %empty = tensor.empty(%T, %H, %D) : !heads
  %begun = tensor.insert_slice %first into %empty[0, 0, 0] [%T, %H, %A] [1, 1, 1] : !heads into !heads
  %y = tensor.insert_slice %second into %begun[0, 0, %A] [%T, %H, %B] [1, 1, 1] : !heads into !heads
  util.return %y : !heads
}
