{% import "ops/macros.mlir" as m %}
// Sparse attention's choice of blocks by their anchors, and an indexer's choice of entries.

util.func private @select(%queries: !heads, %layer: index, %tables: !table, {{ m.search_arguments }}) -> !chosen {
  {{ m.sizes("%anchors", "!anchors", "_ _ N R W") }}
  {{ m.sizes("%tables", "!table", "B M") }}
  %P = arith.maxui %N, %streams : index
  %probes = ktiree.call @sum_probes(%queries, %spans, %B, %P, %R, %W)
  %keys = ktiree.call @score_blocks(%anchors, %probes, %tables, %spans, %layer, %streams, %initial, %kept)
  %chosen = ktiree.call @choose_blocks(%keys, %spans, %M, %kept)
  util.return %chosen : !chosen
}

// [T, D + 1, H padded to 16]: the queries with their heads innermost, and then the heads' weights.
util.func private @by_channel(%queries: !heads, %weights: !rows) -> !heads {
  {{ m.indices(1, 16) }}
  {{ m.sizes("%queries", "!heads", "T H D") }}
  %vectors = arith.ceildivui %H, %c16 : index
  %lanes = arith.muli %vectors, %c16 : index
  %rows = arith.addi %D, %c1 : index
  %last_head = arith.subi %H, %c1 : index
  %last_channel = arith.subi %D, %c1 : index
  %empty = tensor.empty(%T, %rows, %lanes) : !heads
  %y = linalg.generic {{ loops("->tdh") }} outs(%empty : !heads) {
  ^bb0(%unused: f32):
    %token = linalg.index 0 : index
    %row = linalg.index 1 : index
    %lane = linalg.index 2 : index
    %channel = arith.minui %row, %last_channel : index
    %head = arith.minui %lane, %last_head : index
    %query = tensor.extract %queries[%token, %head, %channel] : !heads
    %weight = tensor.extract %weights[%token, %head] : !rows
    %is_query = arith.cmpi ult, %row, %D : index
    %is_head = arith.cmpi ult, %lane, %H : index
    %value = arith.select %is_query, %query, %weight : f32
    %zero = arith.constant 0.0 : f32
    %result = arith.select %is_head, %value, %zero : f32
    linalg.yield %result : f32
  } -> !heads
  util.return %y : !heads
}
