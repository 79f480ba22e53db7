{% import "ops/macros.mlir" as m %}
// Sparse attention's choice of blocks by their anchors.

util.func private @select(%queries: !heads, %layer: index, %tables: !table, {{ m.search_arguments }}) -> !chosen {
  {{ m.sizes("%anchors", "!anchors", "_ _ N R W") }}
  {{ m.sizes("%tables", "!table", "B M") }}
  %P = arith.maxui %N, %streams : index
  %probes = ktiree.call @sum_probes(%queries, %spans, %B, %P, %R, %W)
  %keys = ktiree.call @score_blocks(%anchors, %probes, %tables, %spans, %layer, %streams, %initial, %kept)
  %chosen = ktiree.call @choose_blocks(%keys, %spans, %M, %kept)
  util.return %chosen : !chosen
}
