{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
// The operators of a paged KV cache.
{% include "common/types.mlir" %}
{% include "common/attention.mlir" %}

{% for type in m.float_types %}
{% set heads = "tensor<?x?x?x%s>" % type %}
util.func public @store_{{ type }}(%key_input: {{ heads }}, %value_input: {{ heads }},
    %keys: !keys {{ m.output(0) }}, %values: !values {{ m.output(1) }}, %layer: index, {{ paging.batch_arguments }},
    {{ m.scratch }}) -> (!keys, !values) {
  {{ m.sizes("%key_input", heads, "T H D") }}
  {{ m.sizes("%value_input", heads, "_ _ V") }}
  {{ m.convert("%new_keys", "%key_input", type, "f32", "%T, %H, %D") }}
  {{ m.convert("%new_values", "%value_input", type, "f32", "%T, %H, %V") }}
  %next_keys, %next_values = util.call @store(%keys, %values, %new_keys, %new_values, %layer, {{ paging.batch }})
      : (!keys, !values, !heads, !heads, index, {{ paging.batch_types }}) -> (!keys, !values)
  util.return %next_keys, %next_values : !keys, !values
}

util.func public @attend_{{ type }}(%input: {{ heads }}, %keys: !keys, %values: !values, %layer: index,
    {{ paging.batch_arguments }}, %scale: f32, %V: index, %out: {{ heads }} {{ m.output(0) }}, {{ m.scratch }}) -> {{ heads }} {
  {{ m.sizes("%input", heads, "T H D") }}
  {{ m.convert("%queries", "%input", type, "f32", "%T, %H, %D") }}
  %y = util.call @attend(%queries, %keys, %values, %layer, {{ paging.batch }}, %scale, %V)
      : (!heads, !keys, !values, index, {{ paging.batch_types }}, f32, index) -> !heads
  {{ m.convert("%result", "%y", "f32", type, "%T, %H, %V") }}
  util.return %result : {{ heads }}
}
{% endfor %}
