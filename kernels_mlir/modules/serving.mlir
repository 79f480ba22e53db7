{% import "ops/macros.mlir" as m %}
// What serving engines need around their matmuls, in f32: shifts, int8 codes, rotations and biased routes.
{% include "ops/types.mlir" %}
{% include "ops/elementwise.mlir" %}
{% include "ops/rope.mlir" %}
{% include "ops/routing.mlir" %}
!bytes = tensor<?x?xi8>

// (x + shift) * factor, where each row takes the shifts and factors of its owner.
util.func public @shift(%x: !rows, %owners: !integers, %shifts: !rows, %factors: !rows, %out: !rows {{ m.output(0) }}, {{ m.scratch }}) -> !rows {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.sizes("%shifts", "!rows", "E") }}
  %last_owner = arith.subi %E, %c1 : index
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,t->th") }} ins(%x, %owners : !rows, !integers) outs(%empty : !rows) {
  ^bb0(%value: f32, %id: i64, %unused: f32):
    {{ m.clamped("%owner", "%id", "%last_owner") }}
    %column = linalg.index 1 : index
    %shift = tensor.extract %shifts[%owner, %column] : !rows
    %factor = tensor.extract %factors[%owner, %column] : !rows
    %moved = arith.addf %value, %shift : f32
    %result = arith.mulf %moved, %factor : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}

// The unnormalized Walsh-Hadamard transform of each row.
util.func public @hadamard(%x: !rows, %out: !rows {{ m.output(0) }}, {{ m.scratch }}) -> !rows {
  {{ m.sizes("%x", "!rows", "T N") }}
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %N") }}
  %y = linalg.generic {{ loops("ti->tj") }} ins(%x : !rows) outs(%zeros : !rows) {
  ^bb0(%value: f32, %sum: f32):
    %output = linalg.index 1 : index
    %input = linalg.index 2 : index
    %common = arith.andi %output, %input : index
    %bits = arith.index_cast %common : index to i32
    %count = math.ctpop %bits : i32
    %is_odd = arith.trunci %count : i32 to i1
    %negated = arith.negf %value : f32
    %term = arith.select %is_odd, %negated, %value : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %y : !rows
}

util.func public @peaks(%x: !rows, %out: !vector {{ m.output(0) }}, {{ m.scratch }}) -> !vector {
  {{ m.sizes("%x", "!rows", "T") }}
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
  %peaks = linalg.reduce ins(%x : !rows) outs(%zeros : !vector) dimensions = [1] (%value: f32, %peak: f32) {
    %magnitude = math.absf %value : f32
    %next = arith.maximumf %magnitude, %peak : f32
    linalg.yield %next : f32
  }
  util.return %peaks : !vector
}

// round(x * %largest / peak), within %largest of zero, for each row's peak. Halves go to even, or %away from zero. NaN gives 0.
util.func public @round(%x: !rows, %peaks: !vector, %largest: f32, %away: i1, %out: !bytes {{ m.output(0) }}, {{ m.scratch }}) -> !bytes {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !bytes
  %codes = linalg.generic {{ loops("th,t->th") }} ins(%x, %peaks : !rows, !vector) outs(%empty : !bytes) {
  ^bb0(%value: f32, %peak: f32, %unused: i8):
    %zero = arith.constant 0.0 : f32
    %half = arith.constant 0.49999997 : f32  // A whole half would round its own neighbour up.
    %rounder = arith.constant 12582912.0 : f32  // 1.5 * 2^23
    %factor = arith.divf %largest, %peak : f32
    %scaled = arith.mulf %value, %factor : f32
    %smallest = arith.negf %largest : f32
    {{ m.bounded("%capped", "%scaled", "ogt", "%largest") }}
    {{ m.bounded("%clipped", "%capped", "olt", "%smallest") }}
    %is_number = arith.cmpf ord, %clipped, %clipped : f32
    %level = arith.select %is_number, %clipped, %zero : f32
    %shifted = arith.addf %level, %rounder : f32
    %even = arith.subf %shifted, %rounder : f32
    %outward = math.copysign %half, %level : f32
    %nudged = arith.addf %level, %outward : f32
    %rounded = arith.select %away, %nudged, %even : f32
    %word = arith.fptosi %rounded : f32 to i32
    %code = arith.trunci %word : i32 to i8
    linalg.yield %code : i8
  } -> !bytes
  util.return %codes : !bytes
}

// Turns each head's pairs of channels by the given angles. A pair is neighbours if %interleaved, and otherwise half a head apart.
util.func public @rotate(%x: !heads, %cosines: !rows, %sines: !rows, %interleaved: i1, %out: !heads {{ m.output(0) }}, {{ m.scratch }}) -> !heads {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!heads", "T H D") }}
  {{ m.sizes("%cosines", "!rows", "_ pairs") }}
  %empty = tensor.empty(%T, %H, %D) : !heads
  %y = linalg.generic {{ loops("thd->thd") }} ins(%x : !heads) outs(%empty : !heads) {
  ^bb0(%value: f32, %unused: f32):
    %token = linalg.index 0 : index
    %head = linalg.index 1 : index
    %channel = linalg.index 2 : index
    %neighbour = arith.xori %channel, %c1 : index
    %across = arith.addi %channel, %pairs : index
    %opposite = arith.remui %across, %D : index
    %other = arith.select %interleaved, %neighbour, %opposite : index
    %first = arith.minui %channel, %other : index
    %halved = arith.shrui %first, %c1 : index
    %pair = arith.select %interleaved, %halved, %first : index
    %partner = tensor.extract %x[%token, %head, %other] : !heads
    %cosine = tensor.extract %cosines[%token, %pair] : !rows
    %sine = tensor.extract %sines[%token, %pair] : !rows
    %is_first = arith.cmpi eq, %first, %channel : index
    %negated = arith.negf %sine : f32
    %signed_sine = arith.select %is_first, %negated, %sine : f32
    %along = arith.mulf %value, %cosine : f32
    %result = math.fma %partner, %signed_sine, %along : f32
    linalg.yield %result : f32
  } -> !heads
  util.return %y : !heads
}

// The k best of softmax(logits) + bias, with their probabilities.
util.func public @route_with_bias(%logits: !rows, %bias: !vector, %k: index, %renormalize: i1,
    %ids_out: !table {{ m.output(0) }}, %weights_out: !rows {{ m.output(1) }}, {{ m.scratch }}) -> (!table, !rows) {
  {{ m.sizes("%logits", "!rows", "T E") }}
  {{ m.filled("%lowest", "0xFF800000", "f32", "!vector", "%T") }}
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
  %empty = tensor.empty(%T, %E) : !rows
  %peaks = linalg.reduce { arith.maximumf } ins(%logits : !rows) outs(%lowest : !vector) dimensions = [1]
  %likelihoods = linalg.generic {{ loops("te,t->te") }} ins(%logits, %peaks : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%logit: f32, %peak: f32, %unused: f32):
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
    linalg.yield %likelihood : f32
  } -> !rows
  %totals = linalg.reduce { arith.addf } ins(%likelihoods : !rows) outs(%zeros : !vector) dimensions = [1]
  %shares, %steered = linalg.generic {{ loops("te,t,e->te,te") }} ins(%likelihoods, %totals, %bias : !rows, !vector, !vector) outs(%empty, %empty : !rows, !rows) {
  ^bb0(%likelihood: f32, %total: f32, %nudge: f32, %unused: f32, %also_unused: f32):
    %share = arith.divf %likelihood, %total : f32
    %sum = arith.addf %share, %nudge : f32
    linalg.yield %share, %sum : f32, f32
  } -> (!rows, !rows)
  %ids, %picked = ktiree.call @pick_best(%steered, %shares, %k)
  %one = arith.constant 1.0 : f32
  %weights = ktiree.call @scale_routes(%picked, %renormalize, %one)
  util.return %ids, %weights : !table, !rows
}

util.func public @angles(%positions: !integers, %frequencies: !frequencies, %cosines_out: !rows {{ m.output(0) }},
    %sines_out: !rows {{ m.output(1) }}, {{ m.scratch }}) -> (!rows, !rows) {
  %gain = arith.constant 1.0 : f32
  %cosines, %sines = ktiree.call @rope_angles(%positions, %frequencies, %gain)
  util.return %cosines, %sines : !rows, !rows
}
