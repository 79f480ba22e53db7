{% import "ops/macros.mlir" as m %}
// Moves activations between rows and heads, with no arithmetic.
util.func private @split_heads(%x: !rows, %heads: index, %channels: index) -> !heads {
  {{ m.sizes("%x", "!rows", "T") }}
  %y = tensor.expand_shape %x [[0], [1, 2]] output_shape [%T, %heads, %channels] : !rows into !heads
  util.return %y : !heads
}

util.func private @join_heads(%x: !heads) -> !rows {
  %y = tensor.collapse_shape %x [[0], [1, 2]] : !heads into !rows
  util.return %y : !rows
}

util.func private @split_outer_axis(%x: !rows, %first: index, %second: index) -> !heads {
  {{ m.sizes("%x", "!rows", "_ D") }}
  %y = tensor.expand_shape %x [[0, 1], [2]] output_shape [%first, %second, %D] : !rows into !heads
  util.return %y : !heads
}

util.func private @join_outer_axes(%x: !heads) -> !rows {
  %y = tensor.collapse_shape %x [[0, 1], [2]] : !heads into !rows
  util.return %y : !rows
}

util.func private @swap_outer_axes(%x: !heads) -> !heads {
  {{ m.sizes("%x", "!heads", "A B D") }}
  %empty = tensor.empty(%B, %A, %D) : !heads
  %y = linalg.transpose ins(%x : !heads) outs(%empty : !heads) permutation = [1, 0, 2]
  util.return %y : !heads
}

util.func private @swap_inner_axes(%x: !heads) -> !heads {
  {{ m.sizes("%x", "!heads", "T A B") }}
  %empty = tensor.empty(%T, %B, %A) : !heads
  %y = linalg.transpose ins(%x : !heads) outs(%empty : !heads) permutation = [0, 2, 1]
  util.return %y : !heads
}

util.func private @repeat_channels(%x: !rows, %D: index) -> !heads {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H, %D) : !heads
  %y = linalg.broadcast ins(%x : !rows) outs(%empty : !heads) dimensions = [2]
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

// Makes each token's selection a list of one stream.
util.func private @as_chosen(%selected: !table) -> !chosen {
  {{ m.sizes("%selected", "!table", "T K") }}
  %lists = flow.tensor.reshape %selected : !table{%T, %K} -> tensor<?x1x?xi64>{%T, %K}
  %chosen = tensor.cast %lists : tensor<?x1x?xi64> to !chosen
  util.return %chosen : !chosen
}

util.func private @empty_like(%x: !heads) -> !heads {
  {{ m.sizes("%x", "!heads", "T H D") }}
  %y = flow.tensor.alloca : !heads{%T, %H, %D}
  util.return %y : !heads
}

// Float rows of whole groups are already what f32 weights read.
util.func private @as_encoded(%x: !rows, %H: index) -> !encoded {
  {{ m.sizes("%x", "!rows", "T") }}
  %bits = flow.tensor.bitcast %x : !rows{%T, %H} -> !encoded{%T, %H}
  util.return %bits : !encoded
}
