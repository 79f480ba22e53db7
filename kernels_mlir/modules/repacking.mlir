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

// The way back, for layouts whose words hold whole codes. With %nibbles, 4-bit codes are put in the order of their inputs.
util.func public @unpack(%packed: !words, %nibbles: i1, %out: !source_rows {{ m.output(0) }}, {{ m.scratch }}) -> !source_rows {
  {{ m.sizes("%packed", "!words", "P W") }}
  %empty = tensor.empty(%P, %W) : !source_rows
  %rows = linalg.generic {{ loops("pwn->pnw") }} ins(%packed : !words) outs(%empty : !source_rows) {{ m.tiled([1, 0, 1024], [1, 8, 8]) }} {
  ^bb0(%word_0: i32, %unused: i32):
    // Swapping the middle nibbles of each half, and then the middle bytes, turns 04152637 into 01234567.
{% for distance, mask in [(4, "0x00F000F0"), (8, "0x0000FF00")] %}
{% set i = loop.index %}
    %distance_{{ i }} = arith.constant {{ distance }} : i32
    %mask_{{ i }} = arith.constant {{ mask }} : i32
    %above_{{ i }} = arith.shrui %word_{{ i - 1 }}, %distance_{{ i }} : i32
    %differs_{{ i }} = arith.xori %word_{{ i - 1 }}, %above_{{ i }} : i32
    %low_{{ i }} = arith.andi %differs_{{ i }}, %mask_{{ i }} : i32
    %high_{{ i }} = arith.shli %low_{{ i }}, %distance_{{ i }} : i32
    %flips_{{ i }} = arith.ori %low_{{ i }}, %high_{{ i }} : i32
    %word_{{ i }} = arith.xori %word_{{ i - 1 }}, %flips_{{ i }} : i32
{% endfor %}
    %word = arith.select %nibbles, %word_2, %word_0 : i32
    linalg.yield %word : i32
  } -> !source_rows
  util.return %rows : !source_rows
}
