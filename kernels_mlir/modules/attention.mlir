{% import "ops/macros.mlir" as m %}
// The operators of a paged KV cache. %bits tells its type: 16 for f16, 17 for bf16, 8 for q8_0 and 4 for q4_0.
{% include "ops/types.mlir" %}
{% include "ops/attention.mlir" %}
{% include "ops/selection.mlir" %}
{% include "ops/settings.mlir" %}
{% set select = "%chosen = ktiree.call @select(%queries, %layer, %tables, " ~ m.search_arguments | names ~ ")" %}

{# Defines %name as `value`. Fused with what each entry point does around it, linalg's attention would compile six times. #}
{% macro unfused(name, value, type) %}
{% if target.tuned %}
  %{{ name }} = tensor.cast {{ value }} : {{ type }} to {{ type }}
{% else %}
  {{ m.sizes(value, type, "%s_0 %s_1 %s_2" % (name, name, name)) }}
  %{{ name }}_unsized = util.optimization_barrier {{ value }} : {{ type }}
  %{{ name }} = flow.tensor.tie_shape %{{ name }}_unsized : {{ type }}{%{{ name }}_0, %{{ name }}_1, %{{ name }}_2}
{% endif %}
{% endmacro %}

{% for type in m.float_types %}
{% set heads = "tensor<?x?x?x%s>" % type %}
util.func public @store_{{ type }}(%key_input: {{ heads }}, %value_input: {{ heads }}, %pages: !pages {{ m.output(0) }}, %bits: index,
    %layer: index, {{ m.batch_arguments }}, %are_codes: i1, {{ m.scratch }}) -> !pages {
  {{ m.sizes("%key_input", heads, "T H D") }}
  {{ m.sizes("%value_input", heads, "_ _ V") }}
  {{ m.convert("%keys", "%key_input", type, "f32", "%T, %H, %D") }}
  {{ m.convert("%values", "%value_input", type, "f32", "%T, %H, %V") }}
  %updated = ktiree.call @store(%pages, %bits, %keys, %values, %layer, {{ m.batch }}, %are_codes)
  util.return %updated : !pages
}

{% for picks in [false, true] %}
{% set picked = ", !chosen" if picks else "" %}
util.func public @{{ "pick_and_" if picks else "" }}attend_{{ type }}(%input: {{ heads }}, %pages: !pages, %bits: index, %layer: index,
    {{ m.batch_arguments }}, %reach: index, %scale: f32, %V: index, %out: {{ heads }} {{ m.output(0) }}, %lse_out: !rows {{ m.output(1) }},
    {{ m.search_arguments ~ ", %chosen_out: !chosen " ~ m.output(2) if picks else "%chosen: !chosen" }},
    {{ m.scratch }}) -> ({{ heads }}, !rows{{ picked }}) {
  {{ m.sizes("%input", heads, "T H D") }}
  {{ m.convert("%queries", "%input", type, "f32", "%T, %H, %D") }}
  {{ select if picks }}
  {{ unfused("attending", "%queries", "!heads") }}
  {{ unfused("pages_to_read", "%chosen", "!chosen") }}
  {{ m.unused("%no_sinks") }}
  %false = arith.constant false
  %none = arith.constant 0 : index
  %workers = ktiree.call @worker_count()
  %attended, %lse = ktiree.call @attention(%attending, %pages, %bits, %layer, {{ m.batch }}, %pages_to_read, %reach, %none, %none, %none,
      %positions, %none, %none, %scale, %V, %workers, %no_sinks, %false)
  {{ unfused("y", "%attended", "!heads") }}
  {{ m.convert("%result", "%y", "f32", type, "%T, %H, %V") }}
  util.return %result, %lse{{ ", %chosen" if picks else "" }} : {{ heads }}, !rows{{ picked }}
}
{% endfor %}
{% endfor %}

util.func public @refresh(%anchors: !anchors {{ m.output(0) }}, %pages: !pages, %bits: index, %depth: index, %V: index,
    %importance: !importance, %stale: tensor<?x2xi64>, %kind: index, %count: index, {{ m.scratch }}) -> !anchors {
  %updated = ktiree.call @summarize(%anchors, %pages, %bits, %depth, %importance, %stale, %kind, %count)
  util.return %updated : !anchors
}

util.func public @pick(%queries: !heads, %layer: index, %tables: !table, {{ m.search_arguments }},
    %out: !chosen {{ m.output(0) }}, {{ m.scratch }}) -> !chosen {
  {{ select }}
  util.return %chosen : !chosen
}

// Joins attention over N disjoint sets of keys, for R queries: %parts is [N, R, V], and %lses [N, R].
util.func public @merge(%parts: !heads, %lses: !rows, %out: !rows {{ m.output(0) }}, %lse_out: !vector {{ m.output(1) }},
    {{ m.scratch }}) -> (!rows, !vector) {
  {{ m.sizes("%parts", "!heads", "N R V") }}
  %empty_part = arith.constant 0xFF800000 : f32
  {{ m.filled("%no_peaks", "-3.0e38", "f32", "!vector", "%R") }}
  {{ m.filled("%no_totals", "0.0", "f32", "!vector", "%R") }}
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%R, %V") }}
  %peaks = linalg.reduce { arith.maximumf } ins(%lses : !rows) outs(%no_peaks : !vector) dimensions = [0]
  %no_weights = tensor.empty(%N, %R) : !rows
  %weights = linalg.generic {{ loops("nr,r->nr") }} ins(%lses, %peaks : !rows, !vector) outs(%no_weights : !rows) {
  ^bb0(%lse: f32, %peak: f32, %unused: f32):
    %gap = arith.subf %lse, %peak : f32
    %weight = math.exp %gap : f32
    %is_empty = arith.cmpf oeq, %lse, %empty_part : f32
    %kept = arith.select %is_empty, %zeros_value, %weight : f32
    linalg.yield %kept : f32
  } -> !rows
  %totals = linalg.reduce { arith.addf } ins(%weights : !rows) outs(%no_totals : !vector) dimensions = [0]
  %y = linalg.generic {{ loops("nrv,nr,r->rv") }} ins(%parts, %weights, %totals : !heads, !rows, !vector) outs(%zeros : !rows) {
  ^bb0(%value: f32, %weight: f32, %total: f32, %sum: f32):
    {{ m.nonzero("%divisor", "%total") }}
    %share = arith.divf %weight, %divisor : f32
    %term = arith.mulf %value, %share : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !rows
  %lse = linalg.map ins(%totals, %peaks : !vector, !vector) outs(%no_totals_empty : !vector) (%total: f32, %peak: f32, %unused: f32) {
    {{ m.log_sum("%result", "%total", "%peak") }}
    linalg.yield %result : f32
  }
  util.return %y, %lse : !rows, !vector
}
