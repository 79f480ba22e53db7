{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// Moves the bits of quantized rows into panels, whatever their format. Packed word s of an output is the
// exclusive or, over its moves t, of the output's source word sources[s, t], rotated left and masked.
!source_rows = tensor<?x16x?xi32>  // [panels, outputs, source words]
!words = tensor<?x?x16xi32>        // [panels, words, outputs]
!moves = tensor<?x?xi32>           // [packed words, moves]
{% set tables = ["sources", "rotations", "masks"] %}

// A move is one vector operation on a panel. In linalg, it would be a gather of 16 words.
stream.executable private @repacking {
  {{ t.export("move_bits") }}
  builtin.module {
    func.func @move_bits(%turned_binding: !stream.binding, {% for name in tables %}%{{ name }}_binding: !stream.binding, {% endfor %}
        %P: index, %W: index, %S: index, %M: index, %packed_binding: !stream.binding) {
      {{ m.indices(0, 1) }}
      {{ t.bind("turned", "memref<?x?x16xi32>", "%P, %W") }}
      {{ t.bind("packed", "memref<?x?x16xi32>", "%P, %S") }}
{% for name in tables %}
      {{ t.bind(name, "memref<?x?xi32>", "%S, %M") }}
{% endfor %}
      %panel = stream.dispatch.workgroup.id[0] : index
      %last_word = arith.subi %W, %c1 : index
      %blank = arith.constant dense<0> : vector<16xi32>
      %last_bit = arith.constant dense<31> : vector<16xi32>
      scf.for %step = %c0 to %S step %c1 {
        %union = scf.for %move = %c0 to %M step %c1 iter_args(%so_far = %blank) -> vector<16xi32> {
{% for name in tables %}
          %{{ name }}_entry = memref.load %{{ name }}[%step, %move] : memref<?x?xi32>
{% endfor %}
          {{ m.clamped("%source", "%sources_entry", "%last_word", "i32") }}
          %word = vector.load %turned[%panel, %source, %c0] : memref<?x?x16xi32>, vector<16xi32>
          %rotation = vector.broadcast %rotations_entry : i32 to vector<16xi32>
          %mask = vector.broadcast %masks_entry : i32 to vector<16xi32>
          %negated = arith.subi %blank, %rotation : vector<16xi32>
          %forth = arith.andi %rotation, %last_bit : vector<16xi32>
          %back = arith.andi %negated, %last_bit : vector<16xi32>
          %left = arith.shli %word, %forth : vector<16xi32>
          %right = arith.shrui %word, %back : vector<16xi32>
          %rotated = arith.ori %left, %right : vector<16xi32>
          %moved = arith.andi %rotated, %mask : vector<16xi32>
          %next = arith.xori %so_far, %moved : vector<16xi32>
          scf.yield %next : vector<16xi32>
        }
        vector.store %union, %packed[%panel, %step, %c0] : memref<?x?x16xi32>, vector<16xi32>
      }
      return
    }
  }
}

util.func public @repack(%rows: !source_rows, %sources: !moves, %rotations: !moves, %masks: !moves,
    %out: !words {{ m.output(0) }}, {{ m.scratch }}) -> !words {
  {{ m.indices(1) }}
  {{ m.sizes("%rows", "!source_rows", "P _ W") }}
{% for name in tables %}
  {{ m.sizes("%" ~ name, "!moves", "{0}_steps {0}_moves".format(name)) }}
{% endfor %}
  %empty = tensor.empty(%P, %W) : !words
  %turned = linalg.generic {{ loops("pnw->pwn") }} ins(%rows : !source_rows) outs(%empty : !words)
      {{ m.tiled([1, 1024, 0], [1, 8, 8]) }} {
  ^bb0(%word: i32, %unused: i32):
    linalg.yield %word : i32
  } -> !words
  %packed = flow.dispatch @repacking::@move_bits[%P, %c1](%turned, %sources, %rotations, %masks, %P, %W, %masks_steps, %masks_moves)
      : (!words{%P, %W}, {% for name in tables %}!moves{%{{ name }}_steps, %{{ name }}_moves}, {% endfor %}index, index, index, index) -> !words{%P, %masks_steps}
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
