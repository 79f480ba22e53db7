{% import "ops/macros.mlir" as m %}
// Rotary position embedding. Channel i pairs with channel i + D/2, as in transformers.
!frequencies = tensor<?xf64>  // turns per position, one for each pair

// The cosine and sine of each token's angles. Whole turns are dropped in f64, so far positions stay exact.
// Both are multiplied by %gain, except in pairs that stand still.
// In the second form a token has several positions, such as its row and its column, and each pair takes one of its %axes.
{% for by_axis in [false, true] %}
{% set positions = "!table" if by_axis else "!integers" %}
util.func private @rope_angles{{ "_by_axis" if by_axis }}(%positions: {{ positions }}, %frequencies: !frequencies,
    {{ "%axes: !integers, " if by_axis }}%gain: f32) -> (!rows, !rows) {
  {{ m.sizes("%positions", positions, "T") }}
  {{ m.sizes("%frequencies", "!frequencies", "pairs") }}
  %empty = tensor.empty(%T, %pairs) : !rows
  %cosines, %sines = linalg.generic {{ loops("i,i->ti,ti" if by_axis else "t,i->ti,ti") }}
      ins({{ "%axes" if by_axis else "%positions" }}, %frequencies : !integers, !frequencies) outs(%empty, %empty : !rows, !rows) {
  ^bb0({{ "%axis_id" if by_axis else "%position" }}: i64, %frequency: f64, %unused_cosine: f32, %unused_sine: f32):
{% if by_axis %}
    %token = linalg.index 0 : index
    %axis = arith.index_cast %axis_id : i64 to index
    %position = tensor.extract %positions[%token, %axis] : !table
{% endif %}
    %rounder = arith.constant 6755399441055744.0 : f64  // 1.5 * 2^52
    %turn = arith.constant 6.28318530717958648 : f32
    %steps = arith.sitofp %position : i64 to f64
    %turns = arith.mulf %steps, %frequency : f64
    %shifted = arith.addf %turns, %rounder : f64
    %whole = arith.subf %shifted, %rounder : f64
    %part = arith.subf %turns, %whole : f64
    %fraction = arith.truncf %part : f64 to f32
    %angle = arith.mulf %fraction, %turn : f32
    %cosine = math.cos %angle : f32
    %sine = math.sin %angle : f32
    %still = arith.constant 0.0 : f64
    %rotates = arith.cmpf one, %frequency, %still : f64
    %scaled_cosine = arith.mulf %cosine, %gain : f32
    %scaled_sine = arith.mulf %sine, %gain : f32
    %kept_cosine = arith.select %rotates, %scaled_cosine, %cosine : f32
    linalg.yield %kept_cosine, %scaled_sine : f32, f32
  } -> (!rows, !rows)
  util.return %cosines, %sines : !rows, !rows
}
{% endfor %}

// The first position of each token's group of %pool.
util.func private @group_starts(%positions: !integers, %pool: i64) -> !integers {
  {{ m.sizes("%positions", "!integers", "T") }}
  %empty = tensor.empty(%T) : !integers
  %starts = linalg.map ins(%positions : !integers) outs(%empty : !integers) (%position: i64, %unused: i64) {
    %phase = arith.remui %position, %pool : i64
    %start = arith.subi %position, %phase : i64
    linalg.yield %start : i64
  }
  util.return %starts : !integers
}

util.func private @shift_positions(%positions: !integers, %offset: i64) -> !integers {
  {{ m.sizes("%positions", "!integers", "T") }}
  %empty = tensor.empty(%T) : !integers
  %shifted = linalg.map ins(%positions : !integers) outs(%empty : !integers) (%position: i64, %unused: i64) {
    %sum = arith.addi %position, %offset : i64
    linalg.yield %sum : i64
  }
  util.return %shifted : !integers
}

util.func private @rope(%x: !heads, %cosines: !rows, %sines: !rows) -> !heads {
  {{ m.indices(0, 1) }}
  {{ m.sizes("%x", "!heads", "T H") }}
  {{ m.sizes("%cosines", "!rows", "_ pairs") }}
  %halves = tensor.expand_shape %x [[0], [1], [2, 3]] output_shape [%T, %H, 2, %pairs] : !heads into tensor<?x?x2x?xf32>
  %empty = tensor.empty(%T, %H, %pairs) : tensor<?x?x2x?xf32>
  %rotated = linalg.generic {{ loops("thsi,ti,ti->thsi") }}
      ins(%halves, %cosines, %sines : tensor<?x?x2x?xf32>, !rows, !rows) outs(%empty : tensor<?x?x2x?xf32>) {
  ^bb0(%value: f32, %cosine: f32, %sine: f32, %unused: f32):
    %token = linalg.index 0 : index
    %head = linalg.index 1 : index
    %half = linalg.index 2 : index
    %pair = linalg.index 3 : index
    %other_half = arith.subi %c1, %half : index
    %partner = tensor.extract %halves[%token, %head, %other_half, %pair] : tensor<?x?x2x?xf32>
    %is_first = arith.cmpi eq, %half, %c0 : index
    %negated = arith.negf %sine : f32
    %signed_sine = arith.select %is_first, %negated, %sine : f32
    %along = arith.mulf %value, %cosine : f32
    %result = math.fma %partner, %signed_sine, %along : f32
    linalg.yield %result : f32
  } -> tensor<?x?x2x?xf32>
  %y = tensor.collapse_shape %rotated [[0], [1], [2, 3]] : tensor<?x?x2x?xf32> into !heads
  util.return %y : !heads
}
