{% import "common/macros.mlir" as m %}
// Moves the bits of quantized rows into panels, whatever their format. Packed word s of an output is the
// union, over its moves t, of the output's source word sources[s, t], rotated left and masked.
!source_rows = tensor<?x16x?xi32>  // [panels, outputs, source words]
!words = tensor<?x?x16xi32>        // [panels, words, outputs]
!moves = tensor<?x?xi32>           // [packed words, moves]

util.func public @repack(%rows: !source_rows, %sources: !moves, %rotations: !moves, %masks: !moves,
    %out: !words {{ m.output(0) }}, {{ m.scratch }}) -> !words {
  {{ m.indices(1) }}
  {{ m.sizes("%rows", "!source_rows", "P _ W") }}
  {{ m.sizes("%sources", "!moves", "S") }}
  %last_word = arith.subi %W, %c1 : index
  // With the outputs innermost, each move is one vector operation.
  %empty = tensor.empty(%P, %W) : !words
  %turned = linalg.generic {{ loops("pnw->pwn") }} ins(%rows : !source_rows) outs(%empty : !words)
      {{ m.tiled([1, 1024, 0], [1, 8, 8]) }} {
  ^bb0(%word: i32, %unused: i32):
    linalg.yield %word : i32
  } -> !words

  {{ m.filled("%blank", 0, "i32", "!words", "%P, %S") }}
  %packed = linalg.generic {{ loops("st,st,st->psn") }} ins(%sources, %rotations, %masks : !moves, !moves, !moves) outs(%blank : !words)
      {{ m.tiled([1, 1024, 0], [1, 1, 16], [1]) }} {
  ^bb0(%listed: i32, %rotation: i32, %mask: i32, %so_far: i32):
    %panel = linalg.index 0 : index
    %lane = linalg.index 2 : index
    {{ m.clamped("%source", "%listed", "%last_word", "i32") }}
    %word = tensor.extract %turned[%panel, %source, %lane] : !words
    %last_bit = arith.constant 31 : i32
    %negated = arith.subi %blank_value, %rotation : i32
    %back = arith.andi %negated, %last_bit : i32
    %left = arith.shli %word, %rotation : i32
    %right = arith.shrui %word, %back : i32
    %rotated = arith.ori %left, %right : i32
    %moved = arith.andi %rotated, %mask : i32
    %next = arith.ori %so_far, %moved : i32
    linalg.yield %next : i32
  } -> !words
  util.return %packed : !words
}
