{% import "ops/macros.mlir" as m %}
// The operators that work on one row at a time: RMS norm, RoPE, top-k routing, and moving rows by their routes.
{% include "ops/types.mlir" %}
{% include "ops/norm.mlir" %}
{% include "ops/rope.mlir" %}

{% for type in m.float_types %}
{% set rows, heads = "tensor<?x?x%s>" % type, "tensor<?x?x?x%s>" % type %}
util.func public @rms_norm_{{ type }}(%input: {{ rows }}, %weight: !vector, %epsilon: f32,
    %out: {{ rows }} {{ m.output(0) }}, {{ m.scratch }}) -> {{ rows }} {
  {{ m.sizes("%input", rows, "T H") }}
  {{ m.convert("%x", "%input", type, "f32", "%T, %H") }}
  %y = ktiree.call @rms_norm(%x, %weight, %epsilon)
  {{ m.convert("%result", "%y", "f32", type, "%T, %H") }}
  util.return %result : {{ rows }}
}

util.func public @add_rms_norm_{{ type }}(%input: {{ rows }}, %earlier: {{ rows }}, %weight: !vector, %epsilon: f32,
    %out: {{ rows }} {{ m.output(0) }}, %sum_out: {{ rows }} {{ m.output(1) }}, {{ m.scratch }}) -> ({{ rows }}, {{ rows }}) {
  {{ m.sizes("%input", rows, "T H") }}
  {{ m.convert("%x", "%input", type, "f32", "%T, %H") }}
  {{ m.convert("%residual", "%earlier", type, "f32", "%T, %H") }}
  %one = arith.constant 1.0 : f32
  %sum = ktiree.call @add_residual(%residual, %x, %one)
  %y = ktiree.call @rms_norm(%sum, %weight, %epsilon)
  {{ m.convert("%result", "%y", "f32", type, "%T, %H") }}
  {{ m.convert("%sum_result", "%sum", "f32", type, "%T, %H") }}
  util.return %result, %sum_result : {{ rows }}, {{ rows }}
}

util.func public @rope_{{ type }}(%input: {{ heads }}, %positions: !integers, %frequencies: !frequencies,
    %out: {{ heads }} {{ m.output(0) }}, {{ m.scratch }}) -> {{ heads }} {
  {{ m.sizes("%input", heads, "T H D") }}
  {{ m.convert("%x", "%input", type, "f32", "%T, %H, %D") }}
  %gain = arith.constant 1.0 : f32
  %cosines, %sines = ktiree.call @rope_angles(%positions, %frequencies, %gain)
  %y = ktiree.call @rope(%x, %cosines, %sines)
  {{ m.convert("%result", "%y", "f32", type, "%T, %H, %D") }}
  util.return %result : {{ heads }}
}
{% endfor %}

util.func public @route(%logits: !rows, %k: index, %renormalize: i1,
    %ids_out: !table {{ m.output(0) }}, %weights_out: !rows {{ m.output(1) }}, {{ m.scratch }}) -> (!table, !rows) {
  %ids, %weights = ktiree.call @top_k(%logits, %k, %renormalize)
  util.return %ids, %weights : !table, !rows
}

{% for type in m.float_types %}
{% set rows = "tensor<?x?x%s>" % type %}
util.func public @gather_{{ type }}(%x: {{ rows }}, %sources: !integers, %out: {{ rows }} {{ m.output(0) }}, {{ m.scratch }}) -> {{ rows }} {
  {{ m.indices(1) }}
  {{ m.sizes("%x", rows, "T H") }}
  {{ m.sizes("%sources", "!integers", "S") }}
  %last_row = arith.subi %T, %c1 : index
  %empty = tensor.empty(%S, %H) : {{ rows }}
  %y = linalg.generic {{ loops("s->sh") }} ins(%sources : !integers) outs(%empty : {{ rows }}) {
  ^bb0(%source: i64, %unused: {{ type }}):
    {{ m.clamped("%row", "%source", "%last_row") }}
    %column = linalg.index 1 : index
    %value = tensor.extract %x[%row, %column] : {{ rows }}
    linalg.yield %value : {{ type }}
  } -> {{ rows }}
  util.return %y : {{ rows }}
}

// Each token's weighted sum of the rows that %places names. A place that is no row adds nothing.
util.func public @combine_{{ type }}(%x: {{ rows }}, %places: !table, %weights: !rows, %out: {{ rows }} {{ m.output(0) }},
    {{ m.scratch }}) -> {{ rows }} {
  {{ m.indices(1) }}
  {{ m.sizes("%x", rows, "S H") }}
  {{ m.sizes("%places", "!table", "T") }}
  %last_row = arith.subi %S, %c1 : index
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %H") }}
  %y = linalg.generic {{ loops("tk,tk->th") }} ins(%places, %weights : !table, !rows) outs(%zeros : !rows) {
  ^bb0(%place: i64, %weight: f32, %sum: f32):
    {{ m.clamped("%row", "%place", "%last_row") }}
    %column = linalg.index 1 : index
    %stored = tensor.extract %x[%row, %column] : {{ rows }}
    %value = {{ "arith.bitcast" if type == "f32" else "arith.extf" }} %stored : {{ type }} to f32
    %routed = arith.cmpi eq, %row, %row_unchecked : index
    %with_route = math.fma %value, %weight, %sum : f32
    %next = arith.select %routed, %with_route, %sum : f32
    linalg.yield %next : f32
  } -> !rows
  {{ m.convert("%result", "%y", "f32", type, "%T, %H") }}
  util.return %result : {{ rows }}
}
{% endfor %}
