{# A whole model. `model` is its Architecture; `packings` and `vectors` describe its parameters by name. #}
{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "common/embedding.mlir" as embedding %}
// One step of a decoder. The operators are written for any size; inlining them here fixes all but the token count.
{% include "common/types.mlir" %}
{% include "common/norm.mlir" %}
{% include "common/rope.mlir" %}
{% include "common/routing.mlir" %}
{% include "common/attention.mlir" %}
{% include "common/experts.mlir" %}
{% include "common/reorder.mlir" %}
{{ embedding.define(packings["embedding"].layout) }}

{% macro codes_type(name) %}tensor<{{ packings[name].codes_shape | join("x") }}xi32>{% endmacro %}
{% macro scales_type(name) %}tensor<{{ packings[name].scales_shape | join("x") }}xi16>{% endmacro %}
{% macro columns_type(name) %}tensor<{{ packings[name].columns_shape | join("x") }}xi32>{% endmacro %}
{% macro parameter(name, type) %}
util.global private @{{ name }} = #flow.parameter.named<"model"::"{{ name }}"> : {{ type }}
{% endmacro %}
{% for name in packings %}
{{ parameter(name ~ ".codes", codes_type(name)) }}
{{ parameter(name ~ ".scales", scales_type(name)) }}
{% if packings[name].reordered %}
{{ parameter(name ~ ".columns", columns_type(name)) }}
{% endif %}
{% endfor %}
{% for name in vectors %}
{{ parameter(name, "tensor<%dxf32>" % model.hidden) }}
{% endfor %}

{% macro load(value, name, type, operator_type) %}
  %{{ value }}_sized = util.global.load immutable @{{ name }} : {{ type }}
  %{{ value }} = tensor.cast %{{ value }}_sized : {{ type }} to {{ operator_type }}
{% endmacro %}

{% macro load_weight(value, name) %}
  {{ load(value ~ "_codes", name ~ ".codes", codes_type(name), "!codes") }}
  {{ load(value ~ "_scales", name ~ ".scales", scales_type(name), "!scales") }}
  %{{ value }}_layout = arith.constant {{ packings[name].layout.id }} : index
{% if packings[name].reordered %}
  {{ load(value ~ "_columns", name ~ ".columns", columns_type(name), "!columns") }}
{% endif %}
{% endmacro %}

{% macro reorder(value, input, ids, weights) %}
  %{{ value }}_copies = arith.constant {{ weights | length }} : index
  %{{ value }} = util.call @reorder({{ input }}, {{ ids }}, %{{ weights[0] }}_columns, %{{ weights[-1] }}_columns, %{{ value }}_copies)
      : (!rows, !table, !columns, !columns, index) -> !rows
{% endmacro %}

{% macro single_expert(ids, input) %}
  {{ m.sizes(input, "!rows", ids ~ "_rows") }}
  %{{ ids }} = util.call @single_expert(%{{ ids }}_rows) : (index) -> !table
{% endmacro %}

{% macro scalar(value, number) %}
  %{{ value }} = arith.constant {{ "%.9e" % number }} : f32
{% endmacro %}

{# Defines %value as `input` times the weight `name`. #}
{% macro linear(value, input, name) %}
  {{ load_weight(value, name) }}
  %{{ value }}_outputs = arith.constant {{ packings[name].shape[0] }} : index
{% if packings[name].reordered %}
  {{ single_expert(value ~ "_ids", input) }}
  {{ reorder(value ~ "_input", input, "%" ~ value ~ "_ids", [value]) }}
{% set input = "%" ~ value ~ "_input" %}
{% endif %}
  %{{ value }}_product = util.call @linear({{ input }}, {{ m.weight(value) }}, %{{ value }}_outputs) : (!rows, {{ m.weight_types }}, index) -> !rows
  {{ known_width(value, "%" ~ value ~ "_product", packings[name].shape[0]) }}
{% endmacro %}

{# Defines %value as `rows`, and tells the compiler their width. #}
{% macro known_width(value, rows, width) %}
  %{{ value }}_sized = tensor.cast {{ rows }} : !rows to tensor<?x{{ width }}xf32>
  %{{ value }} = tensor.cast %{{ value }}_sized : tensor<?x{{ width }}xf32> to !rows
{% endmacro %}

{% macro norm(value, input, name) %}
  {{ load("gains", name, "tensor<%dxf32>" % model.hidden, "!vector") }}
  {{ scalar("epsilon", model.epsilon) }}
  %{{ value }} = util.call @rms_norm({{ input }}, %gains, %epsilon) : (!rows, !vector, f32) -> !rows
{% endmacro %}

{% macro add_residual(value, residual, update) %}
  {{ scalar(value ~ "_multiplier", model.residual_multiplier) }}
  %{{ value }} = util.call @add_residual({{ residual }}, {{ update }}, %{{ value }}_multiplier) : (!rows, !rows, f32) -> !rows
{% endmacro %}

{% set routed_types = "!rows, !table, !rows" if model.experts else "!rows" %}
{% macro routed(suffix="", input="%normal") %}{{ input }}{{ suffix }}{% if model.experts %}, %ids{{ suffix }}, %weights{{ suffix }}{% endif %}{% endmacro %}

// A layer is three stages, cut where its experts begin and end.
{% for layer in range(model.layers) %}
{% set prefix = "layers.%d." % layer %}
util.func private @attention_{{ layer }}(%x: !rows, %cosines: !rows, %sines: !rows, %keys: !keys, %values: !values,
    %layer: index, {{ paging.batch_arguments }}) -> (!rows, !keys, !values) {
  {{ m.sizes("%x", "!rows", "T") }}
  %D = arith.constant {{ model.head_dim }} : index
  {{ norm("normal", "%x", prefix ~ "attention_norm") }}
{% for name, heads in [("query", model.query_heads), ("key", model.kv_heads), ("value", model.kv_heads)] %}
  {{ linear(name, "%normal", prefix ~ name) }}
  %{{ name }}_count = arith.constant {{ heads }} : index
  %{{ name }}_heads = tensor.expand_shape %{{ name }} [[0], [1, 2]] output_shape [%T, %{{ name }}_count, %D] : !rows into !heads
{% endfor %}
  %queries = util.call @rope(%query_heads, %cosines, %sines) : (!heads, !rows, !rows) -> !heads
  %new_keys = util.call @rope(%key_heads, %cosines, %sines) : (!heads, !rows, !rows) -> !heads
  %next_keys, %next_values = util.call @store(%keys, %values, %new_keys, %value_heads, %layer, {{ paging.batch }})
      : (!keys, !values, !heads, !heads, index, {{ paging.batch_types }}) -> (!keys, !values)
  {{ scalar("scale", model.attention_scale) }}
  %padded = util.call @attend_padded(%queries, %next_keys, %next_values, %layer, {{ paging.batch }}, %scale)
      : (!heads, !keys, !values, index, {{ paging.batch_types }}, f32) -> !heads
{% set padded_type = "tensor<?x%dx%dxf32>" % (model.query_heads, value_width) %}
  %padded_sized = tensor.cast %padded : !heads to {{ padded_type }}
  %attended = tensor.extract_slice %padded_sized[0, 0, 0] [%T, %query_count, %D] [1, 1, 1] : {{ padded_type }} to !heads
  %joined = tensor.collapse_shape %attended [[0], [1, 2]] : !heads into !rows
  {{ linear("update", "%joined", prefix ~ "output") }}
  {{ add_residual("y", "%x", "%update") }}
  util.return %y, %next_keys, %next_values : !rows, !keys, !values
}

// All that the experts need: their input and, unless the layer is dense, its routes.
util.func private @route_{{ layer }}(%x: !rows) -> ({{ routed_types }}) {
  {{ norm("normal", "%x", prefix ~ "ffn_norm") }}
{% if model.experts %}
  {{ linear("scores", "%normal", prefix ~ "router") }}
  %k = arith.constant {{ model.experts_per_token }} : index
  %renormalize = arith.constant {{ model.renormalize_routes | lower }}
  %ids, %weights = util.call @top_k(%scores, %k, %renormalize) : (!rows, index, i1) -> (!table, !rows)
{% endif %}
  util.return {{ routed() }} : {{ routed_types }}
}

util.func private @experts_{{ layer }}(%normal: !rows{{ ", %ids: !table, %weights: !rows" if model.experts else "" }}) -> !rows {
{% for name in ["gate", "up", "down"] %}
  {{ load_weight(name, prefix ~ name) }}
{% endfor %}
  %limit = arith.constant 0x7F800000 : f32  // None.
{% set reordered = packings[prefix ~ "gate"].reordered %}
  %reordered = arith.constant {{ reordered | int }} : index
{% if reordered %}
{% if not model.experts %}
  {{ single_expert("ids", "%normal") }}
{% endif %}
  {{ reorder("slots", "%normal", "%ids", ["gate", "up"]) }}
{% endif %}
  %mixed = util.call @{{ "moe" if model.experts else "mlp" }}({{ routed(input="%slots" if reordered else "%normal") }}, {{ m.ffn }})
      : ({{ routed_types }}, {{ m.ffn_types }}) -> !rows
  {{ known_width("update", "%mixed", model.hidden) }}
  util.return %update : !rows
}
{% endfor %}

{% set logits = "tensor<?x%dxf32>" % model.vocabulary %}
// The logits of the rows named by %picks.
util.func private @predict(%x: !rows, %picks: !integers) -> {{ logits }} {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.sizes("%picks", "!integers", "P") }}
  %last_row = arith.subi %T, %c1 : index
  %picked_empty = tensor.empty(%P, %H) : !rows
  %picked = linalg.generic {{ loops("p->ph") }} ins(%picks : !integers) outs(%picked_empty : !rows) {
  ^bb0(%pick: i64, %unused: f32):
    {{ m.clamped("%row", "%pick", "%last_row") }}
    %column = linalg.index 1 : index
    %value = tensor.extract %x[%row, %column] : !rows
    linalg.yield %value : f32
  } -> !rows
  {{ norm("normal", "%picked", "final_norm") }}
  {{ linear("scores", "%normal", "embedding" if model.tied_embedding else "head") }}
  {{ scalar("divisor", model.logits_divisor) }}
  %empty = tensor.empty(%P) : {{ logits }}
  %logits = linalg.map ins(%scores_sized : {{ logits }}) outs(%empty : {{ logits }}) (%score: f32, %unused: f32) {
    %logit = arith.divf %score, %divisor : f32
    linalg.yield %logit : f32
  }
  util.return %logits : {{ logits }}
}

{% set keys = "tensor<%dx?x%dx%dx64xf16>" % (model.layers, model.kv_heads, model.head_dim) %}
{% set values = "tensor<%dx?x%dx64x%dxf16>" % (model.layers, model.kv_heads, value_width) %}
{% set frequencies = "tensor<%dxf64>" % (model.head_dim // 2) %}
// Runs a packed batch of tokens, adds them to the cache, and gives the logits of the picked rows.
util.func public @step(%tokens: !integers, {{ paging.batch_arguments }}, %picks: !integers,
    %keys: {{ keys }} {{ m.output(0) }}, %values: {{ values }} {{ m.output(1) }}, %out: {{ logits }} {{ m.output(2) }},
    {{ m.scratch }}) -> ({{ keys }}, {{ values }}, {{ logits }}) {
  // Opaque numbers let the layers share their code. They come first, since each would end a command buffer.
{% for i in range(model.layers) %}
  %layer_{{ i }} = util.unfoldable_constant {{ i }} : index
{% endfor %}
  %keys_0 = tensor.cast %keys : {{ keys }} to !keys
  %values_0 = tensor.cast %values : {{ values }} to !values
  %frequencies_sized = arith.constant dense<[{% for turns in rope_turns %}{{ "%.17e" % turns }}{{ "" if loop.last else ", " }}{% endfor %}]> : {{ frequencies }}
  %frequencies = tensor.cast %frequencies_sized : {{ frequencies }} to !frequencies
  %cosines, %sines = util.call @rope_angles(%positions, %frequencies) : (!integers, !frequencies) -> (!rows, !rows)
  {{ load_weight("table", "embedding") }}
  {{ scalar("multiplier", model.embedding_multiplier) }}
  %H = arith.constant {{ model.hidden }} : index
  %x_0 = util.call @embed(%tokens, %table_codes, %table_scales, %H, %multiplier) : (!integers, !codes, !scales, index, f32) -> !rows
{% for i in range(model.layers) %}
  %attended_{{ i }}, %keys_{{ i + 1 }}, %values_{{ i + 1 }} = util.call @attention_{{ i }}(%x_{{ i }}, %cosines, %sines, %keys_{{ i }}, %values_{{ i }}, %layer_{{ i }}, {{ paging.batch }})
      : (!rows, !rows, !rows, !keys, !values, index, {{ paging.batch_types }}) -> (!rows, !keys, !values)
  {{ routed("_%d" % i) }} = util.call @route_{{ i }}(%attended_{{ i }}) : (!rows) -> ({{ routed_types }})
  %update_{{ i }} = util.call @experts_{{ i }}({{ routed("_%d" % i) }}) : ({{ routed_types }}) -> !rows
  {{ add_residual("x_%d" % (i + 1), "%%attended_%d" % i, "%%update_%d" % i) }}
{% endfor %}
  %logits = util.call @predict(%x_{{ model.layers }}, %picks) : (!rows, !integers) -> {{ logits }}
  %last_keys = tensor.cast %keys_{{ model.layers }} : !keys to {{ keys }}
  %last_values = tensor.cast %values_{{ model.layers }} : !values to {{ values }}
  util.return %last_keys, %last_values, %logits : {{ keys }}, {{ values }}, {{ logits }}
}
