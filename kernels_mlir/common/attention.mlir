{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
// A target supplies @attend_padded, whose result is as wide as the cache's padded values.
{% include ("tuned" if target.tuned else "generic") ~ "/attention.mlir" %}

// Causal grouped-query attention: each token sees its own sequence, up to its own position.
util.func private @attend(%queries: !heads, %keys: !keys, %values: !values, %layer: index, {{ paging.batch_arguments }},
    %scale: f32, %value_width: index) -> !heads {
  {{ m.sizes("%queries", "!heads", "T H") }}
  %padded = util.call @attend_padded(%queries, %keys, %values, %layer, {{ paging.batch }}, %scale)
      : (!heads, !keys, !values, index, {{ paging.batch_types }}, f32) -> !heads
  %y = tensor.extract_slice %padded[0, 0, 0] [%T, %H, %value_width] [1, 1, 1] : !heads to !heads
  util.return %y : !heads
}

// Writes new tokens into a layer of the cache, in place. Reading the old cache afterwards would silently copy all of it.
{% for name, inner in [("keys", "%channel, %place"), ("values", "%place, %channel")] %}
util.func private @store_{{ name }}(%cache: !{{ name }}, %new: !heads, %layer: index, {{ paging.batch_arguments }}) -> !{{ name }} {
  {{ m.sizes("%new", "!heads", "T H D") }}
  {{ m.sizes("%cache", "!" ~ name, "_ blocks") }}
  {{ m.sizes("%tables", "!table", "B M") }}
  {{ paging.limits() }}
  {{ m.convert("%halves", "%new", "f32", "f16", "%T, %H, %D") }}
  %updated = iree_linalg_ext.map_store %halves into %cache {
  ^bb0(%token: index, %head: index, %channel: index):
    %sequence_id = tensor.extract %sequences[%token] : !integers
    %position_id = tensor.extract %positions[%token] : !integers
    {{ m.clamped("%position", "%position_id", "%last_position") }}
    %page = arith.divui %position, %c64 : index
    %place = arith.remui %position, %c64 : index
    {{ paging.find_block("%page") }}
    %always = arith.constant true
    iree_linalg_ext.yield %layer, %block, %head, {{ inner }}, %always : index, index, index, index, index, i1
  } : tensor<?x?x?xf16> into !{{ name }} -> !{{ name }}
  util.return %updated : !{{ name }}
}
{% endfor %}

util.func private @store(%keys: !keys, %values: !values, %new_keys: !heads, %new_values: !heads, %layer: index,
    {{ paging.batch_arguments }}) -> (!keys, !values) {
{% for name in ["keys", "values"] %}
  %next_{{ name }} = util.call @store_{{ name }}(%{{ name }}, %new_{{ name }}, %layer, {{ paging.batch }})
      : (!{{ name }}, !heads, index, {{ paging.batch_types }}) -> !{{ name }}
{% endfor %}
  util.return %next_keys, %next_values : !keys, !values
}
