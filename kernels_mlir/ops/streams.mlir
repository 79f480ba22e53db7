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

// J weighted sums of the streams, by %weights [T, N * J].
util.func private @mix_streams(%x: !rows, %weights: !rows, %N: index) -> !rows {
  {{ m.sizes("%x", "!rows", "T columns") }}
  {{ m.sizes("%weights", "!rows", "_ weight_count") }}
  %H = arith.divui %columns, %N : index
  %J = arith.divui %weight_count, %N : index
  %outputs = arith.muli %J, %H : index
  // IREE would fuse a tensor.expand_shape into the sum, whose tiles then would not fit its loops.
  %streams = flow.tensor.reshape %x : !rows{%T, %columns} -> !heads{%T, %N, %H}
  %matrices = flow.tensor.reshape %weights : !rows{%T, %weight_count} -> !heads{%T, %N, %J}
  {{ m.filled("%zeros", "0.0", "f32", "!heads", "%T, %J, %H") }}
  %sums = linalg.generic {{ loops("tnh,tnj->tjh") }} ins(%streams, %matrices : !heads, !heads) outs(%zeros : !heads)
      {{ m.tiled([1, 0, 512], [1, 1, 32], [1]) }} {
  ^bb0(%value: f32, %weight: f32, %sum: f32):
    %next = math.fma %value, %weight, %sum : f32
    linalg.yield %next : f32
  } -> !heads
  %y = flow.tensor.reshape %sums : !heads{%T, %J, %H} -> !rows{%T, %outputs}
  util.return %y : !rows
}
