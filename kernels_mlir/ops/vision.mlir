{% import "ops/macros.mlir" as m %}
// The steps of a vision tower that a text model lacks.

// For each patch, a weighted sum of some rows of the position table.
util.func private @sum_table_rows(%table: !rows, %indices: !table, %weights: !rows) -> !rows {
  {{ m.indices(1) }}
  {{ m.sizes("%table", "!rows", "N H") }}
  %last = arith.subi %N, %c1 : index
  {{ m.sizes("%weights", "!rows", "T") }}
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %H") }}
  %y = linalg.generic {{ loops("tk,tk->th") }} ins(%indices, %weights : !table, !rows) outs(%zeros : !rows)
      {{ m.tiled([4, 1024], [1, 32], [1]) }} {
  ^bb0(%index: i64, %weight: f32, %sum: f32):
    {{ m.clamped("%row", "%index", "%last") }}
    %channel = linalg.index 1 : index
    %value = tensor.extract %table[%row, %channel] : !rows
    %next = math.fma %value, %weight, %sum : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %y : !rows
}

// Cuts each head to %D channels, or fills it up with zeros.
util.func private @resize_heads(%x: !heads, %D: index) -> !heads {
  {{ m.sizes("%x", "!heads", "T H old") }}
  {{ m.filled("%zeros", "0.0", "f32", "!heads", "%T, %H, %D") }}
  %kept = arith.minui %D, %old : index
  %part = tensor.extract_slice %x[0, 0, 0] [%T, %H, %kept] [1, 1, 1] : !heads to !heads
  %y = tensor.insert_slice %part into %zeros[0, 0, 0] [%T, %H, %kept] [1, 1, 1] : !heads into !heads
  util.return %y : !heads
}

util.func private @sum_heads(%x: !heads) -> !rows {
  {{ m.sizes("%x", "!heads", "T _ D") }}
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %D") }}
  %y = linalg.reduce { arith.addf } ins(%x : !heads) outs(%zeros : !rows) dimensions = [1]
  util.return %y : !rows
}

// Makes one row of every %count.
util.func private @join_rows(%x: !rows, %count: index) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  %rows = arith.divui %T, %count : index
  %columns = arith.muli %H, %count : index
  %y = flow.tensor.reshape %x : !rows{%T, %H} -> !rows{%rows, %columns}
  util.return %y : !rows
}

// Gives every token of an image this %id.
util.func private @with_image_id(%tokens: !integers, %is_image: !integers, %id: i64) -> !integers {
  {{ m.sizes("%tokens", "!integers", "T") }}
  %empty = tensor.empty(%T) : !integers
  %y = linalg.generic {{ loops("t,t->t") }} ins(%tokens, %is_image : !integers, !integers) outs(%empty : !integers) {
  ^bb0(%token: i64, %flag: i64, %unused: i64):
    %is_set = arith.trunci %flag : i64 to i1
    %own = arith.select %is_set, %id, %token : i64
    linalg.yield %own : i64
  } -> !integers
  util.return %y : !integers
}
