{% import "ops/macros.mlir" as m %}
// A residual of N streams, which follow each other in a token's row. Each has H channels, in whole groups.

util.func private @repeat_streams(%x: !rows, %N: index) -> !heads {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %N, %H) : !heads
  %y = linalg.broadcast ins(%x : !rows) outs(%empty : !heads) dimensions = [1]
  util.return %y : !heads
}

// Each stream gets its share of an update.
util.func private @add_to_streams(%x: !heads, %update: !rows, %shares: !rows) -> !heads {
  {{ m.sizes("%x", "!heads", "T N H") }}
  %empty = tensor.empty(%T, %N, %H) : !heads
  %y = linalg.generic {{ loops("tnh,th,tn->tnh") }} ins(%x, %update, %shares : !heads, !rows, !rows) outs(%empty : !heads) {
  ^bb0(%old: f32, %new: f32, %share: f32, %unused: f32):
    %sum = math.fma %new, %share, %old : f32
    linalg.yield %sum : f32
  } -> !heads
  util.return %y : !heads
}
