{% import "ops/macros.mlir" as m %}
// The small steps that some families take between operators.
{% for name, operation in [("add_bias", "addf"), ("scale_columns", "mulf")] %}
util.func private @{{ name }}(%x: !rows, %vector: !vector) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,h->th") }} ins(%x, %vector : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %of_column: f32, %unused: f32):
    %result = arith.{{ operation }} %value, %of_column : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
{% endfor %}

util.func private @divide(%x: !rows, %divisor: f32) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.map ins(%x : !rows) outs(%empty : !rows) (%value: f32, %unused: f32) {
    %quotient = arith.divf %value, %divisor : f32
    linalg.yield %quotient : f32
  }
  util.return %y : !rows
}

{# Each applies the function of its name in elementwise.mlir. #}
{% for name in ["soft_cap", "silu_of_mean", "share_of_mean"] %}
util.func private @{{ name }}(%x: !rows, %constant: f32) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.map ins(%x : !rows) outs(%empty : !rows) (%value: f32, %unused: f32) {
    %result = ktiree.elementwise @{{ name }}(%value, %constant) : f32
    linalg.yield %result : f32
  }
  util.return %y : !rows
}
{% endfor %}

util.func private @filled(%T: index, %H: index, %value: f32) -> !rows {
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.fill ins(%value : f32) outs(%empty : !rows) -> !rows
  util.return %y : !rows
}

// (x + update) * factor[0]
util.func private @add_and_scale(%x: !rows, %update: !rows, %factor: !vector) -> !rows {
  {{ m.indices(0) }}
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,th->th") }} ins(%x, %update : !rows, !rows) outs(%empty : !rows) {
  ^bb0(%old: f32, %new: f32, %unused: f32):
    %scale = tensor.extract %factor[%c0] : !vector
    %sum = arith.addf %old, %new : f32
    %result = arith.mulf %sum, %scale : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}

// queries * (1 + rate * ln(1 + floor(position / period)))
util.func private @grow_queries(%queries: !heads, %positions: !integers, %rate: f32, %period: i64) -> !heads {
  {{ m.sizes("%queries", "!heads", "T H D") }}
  %empty = tensor.empty(%T, %H, %D) : !heads
  %y = linalg.generic {{ loops("thd,t->thd") }} ins(%queries, %positions : !heads, !integers) outs(%empty : !heads) {
  ^bb0(%value: f32, %position: i64, %unused: f32):
    %one = arith.constant 1.0 : f32
    %periods = arith.divui %position, %period : i64
    %count = arith.uitofp %periods : i64 to f32
    %logarithm = math.log1p %count : f32
    %factor = math.fma %logarithm, %rate, %one : f32
    %result = arith.mulf %value, %factor : f32
    linalg.yield %result : f32
  } -> !heads
  util.return %y : !heads
}
