{% import "ops/macros.mlir" as m %}
// Moves the bits of quantized rows into panels and back. The packing module includes this.
!source_rows = tensor<?x16x?xi32>  // [panels, outputs, source words]
!words = tensor<?x?x16xi32>        // [panels, words, outputs]
!moves = tensor<?x?xi32>           // [packed words, moves]

util.func public @repack(%rows: !source_rows, %sources: !moves, %rotations: !moves, %masks: !moves,
    %out: !words {{ m.output(0) }}, {{ m.scratch }}) -> !words {
  {{ m.sizes("%rows", "!source_rows", "P _ W") }}
  %empty = tensor.empty(%P, %W) : !words
  %turned = linalg.generic {{ loops("pnw->pwn") }} ins(%rows : !source_rows) outs(%empty : !words)
      {{ m.tiled([1, 1024, 0], [1, 8, 8]) }} {
  ^bb0(%word: i32, %unused: i32):
    linalg.yield %word : i32
  } -> !words
  %packed = ktiree.call @move_bits(%turned, %sources, %rotations, %masks)
  util.return %packed : !words
}

// The way back, for layouts whose words hold whole codes.
util.func public @export(%stack: tensor<?x?x?xi8>, %shards: index, %expert: index, %item_bytes: index, %has_nibbles: i1,
    %rows: index, %rank_rows: index, %rank_bytes: index, %rank_step: index, %addresses: tensor<?xi64> {{ m.output(0) }}) -> tensor<?xi64> {
  %same = ktiree.call @export_rows(%stack, %shards, %expert, %item_bytes, %has_nibbles, %rows, %rank_rows, %rank_bytes, %rank_step, %addresses)
  util.return %same : tensor<?xi64>
}
