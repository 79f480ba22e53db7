{# Shorthand for a model's stages, to be imported with context. Each macro defines %value. #}
{% import "common/macros.mlir" as m %}
{% import "tiled/encode.mlir" as encode %}

{% macro array_type(name, array) %}tensor<{{ packings[name].arrays[array][0] | join("x") }}x{{ "i16" if array == "scales" else "i32" }}>{% endmacro %}
{% macro vector_type(name) %}tensor<{{ vectors[name] }}xf32>{% endmacro %}

{% macro load(value, name, type, operator_type) %}
  %{{ value }}_sized = util.global.load immutable @{{ name }} : {{ type }}
  %{{ value }} = tensor.cast %{{ value }}_sized : {{ type }} to {{ operator_type }}
{% endmacro %}

{% macro load_vector(value, name) %}{{ load(value, name, vector_type(name), "!vector") }}{% endmacro %}

{% macro load_weight(value, name) %}
{% for array in packings[name].arrays %}
  {{ load(value ~ "_" ~ array, name ~ "." ~ array, array_type(name, array), "!" ~ array) }}
{% endfor %}
  %{{ value }}_layout = arith.constant {{ packings[name].layout.id }} : index
{% endmacro %}

{% macro scalar(value, number) %}
  %{{ value }} = arith.constant {{ "%.9e" % number }} : f32
{% endmacro %}

{% macro size(value, number) %}
  %{{ value }} = arith.constant {{ number }} : index
{% endmacro %}

{# Tells the compiler the width of `rows`. #}
{% macro known_width(value, rows, width) %}
  %{{ value }}_sized = tensor.cast {{ rows }} : !rows to tensor<?x{{ width }}xf32>
  %{{ value }} = tensor.cast %{{ value }}_sized : tensor<?x{{ width }}xf32> to !rows
{% endmacro %}

{# `rows` in the order of act-order `weights`. Without `ids`, they are dense. #}
{% macro reorder(value, rows, ids, weights) %}
{% if not ids %}
  {{ m.sizes(rows, "!rows", value ~ "_rows") }}
  %{{ value }}_ids = util.call @single_expert(%{{ value }}_rows) : (index) -> !table
{% endif %}
  {{ size(value ~ "_copies", weights | length) }}
  %{{ value }} = util.call @reorder({{ rows }}, {{ ids or "%" ~ value ~ "_ids" }}, %{{ weights[0] }}_columns, %{{ weights[-1] }}_columns, %{{ value }}_copies)
      : (!rows, !table, !columns, !columns, index) -> !rows
{% endmacro %}

{# Where a norm of the hidden state is fused with encoding, its result `rows` comes with `rows`_encoded, in the width
   that most weights take. A function that is given the one is also given the other. #}
{% set fuses_norms = target.tuned and model.hidden % 32 == 0 %}
{% set usual_words = encode.words_for(packings["layers.0.output"].layout) %}
{% set normal_types = "!rows, !encoded" if fuses_norms else "!rows" %}
{% set normal_arguments = "%normal: !rows, %normal_encoded: !encoded" if fuses_norms else "%normal: !rows" %}
{% macro normal(rows="%normal") %}{{ rows }}{{ ", " ~ rows ~ "_encoded" if fuses_norms else "" }}{% endmacro %}

{# Not empty if `rows` is encoded already, as `words` wide, for the weight `name`. #}
{% macro is_ready(rows, name, words=usual_words) -%}
{{ "yes" if fuses_norms and rows == "%normal" and not packings[name].reordered and encode.words_for(packings[name].layout) == words | string else "" }}{% endmacro %}

{# `rows` times the weight `name`, plus its bias if it has one. A stack's matrices take equal shares of the rows. #}
{% macro linear(value, rows, name) %}
{% set outputs, biased = packings[name].shape[-2], name ~ "_bias" in vectors %}
  {{ load_weight(value, name) }}
  {{ size(value ~ "_outputs", outputs) }}
{% if packings[name].reordered %}
  {{ reorder(value ~ "_input", rows, none, [value]) }}
{% set rows = "%" ~ value ~ "_input" %}
{% endif %}
  {{ m.sizes(rows, "!rows", value ~ "_S") }}
{% if packings[name].shape | length == 2 %}
  %{{ value }}_ids = util.call @single_expert(%{{ value }}_S) : (index) -> !table
{% else %}
  {{ size(value ~ "_E", packings[name].shape[0]) }}
  %{{ value }}_ids = util.call @equal_shares(%{{ value }}_S, %{{ value }}_E) : (index, index) -> !table
{% endif %}
{% if is_ready(rows, name) %}
  %{{ value }}_product = util.call @encoded_linear(%normal_encoded,
{% elif is_ready(rows, name, encode.f32_words) %}
  {{ size(value ~ "_H", model.hidden) }}
  %{{ value }}_bits = flow.tensor.bitcast %normal : !rows{%{{ value }}_S, %{{ value }}_H} -> !encoded{%{{ value }}_S, %{{ value }}_H}
  %{{ value }}_product = util.call @encoded_linear(%{{ value }}_bits,
{% else %}
  %{{ value }}_product = util.call @linear({{ rows }},
{% endif %}
      %{{ value }}_ids, {{ m.weight(value) }}, %{{ value }}_outputs)
      : ({{ "!encoded" if is_ready(rows, name) or is_ready(rows, name, encode.f32_words) else "!rows" }}, !table, {{ m.weight_types }}, index) -> !rows
  {{ known_width(value ~ "_unbiased" if biased else value, "%" ~ value ~ "_product", outputs) }}
{% if biased %}
  {{ load_vector(value ~ "_bias", name ~ "_bias") }}
  %{{ value }} = util.call @add_bias(%{{ value }}_unbiased, %{{ value }}_bias) : (!rows, !vector) -> !rows
{% endif %}
{% endmacro %}

{# The MLP whose weights' names begin with `prefix` or, given `routes`, its experts. #}
{% macro gated(value, rows, prefix, routes=[]) %}
{% for name in ["gate", "up", "down"] %}
  {{ load_weight(name, prefix ~ name) }}
{% endfor %}
  %limit = arith.constant 0x7F800000 : f32  // None.
  {{ size("reordered", packings[prefix ~ "gate"].reordered | int) }}
{% if packings[prefix ~ "gate"].reordered %}
  {{ reorder("slots", rows, routes[0] if routes else none, ["gate", "up"]) }}
{% set rows = "%slots" %}
{% endif %}
{% if is_ready(rows, prefix ~ "gate") and is_ready(rows, prefix ~ "up") %}
  {{ size("H", model.hidden) }}
  {{ size("up_row", 0) }}
{% if not routes %}
  {{ m.sizes(rows, "!rows", "T") }}
  %ids = util.call @single_expert(%T) : (index) -> !table
{% endif %}
  %{{ value }}_{{ "slots" if routes else "sum" }} = util.call @encoded_expert_outputs(%normal_encoded, %up_row, %H, %ids, {{ m.ffn }})
      : (!encoded, index, index, !table, {{ m.ffn_types }}) -> !rows
{% if routes %}
  {{ size("E", model.experts) }}
  %{{ value }}_sum = util.call @sum_routes(%{{ value }}_slots, {{ routes | join(", ") }}, %E) : (!rows, !table, !rows, index) -> !rows
{% endif %}
{% else %}
  %{{ value }}_sum = util.call @{{ "moe" if routes else "mlp" }}({{ ([rows] + routes) | join(", ") }}, {{ m.ffn }})
      : (!rows, {{ "!table, !rows, " if routes else "" }}{{ m.ffn_types }}) -> !rows
{% endif %}
  {{ known_width(value, "%" ~ value ~ "_sum", model.hidden) }}
{% endmacro %}

{% macro norm(value, rows, name, epsilon=model.epsilon) %}
  {{ load_vector(value ~ "_gains", name) }}
  {{ scalar(value ~ "_epsilon", epsilon) }}
  %{{ value }} = util.call @rms_norm({{ rows }}, %{{ value }}_gains, %{{ value }}_epsilon) : (!rows, !vector, f32) -> !rows
{% endmacro %}

{% macro add(value, residual, update, multiplier=model.residual_multiplier) %}
  {{ scalar(value ~ "_multiplier", multiplier) }}
  %{{ value }} = util.call @add_residual({{ residual }}, {{ update }}, %{{ value }}_multiplier) : (!rows, !rows, f32) -> !rows
{% endmacro %}

{# A norm of the hidden state `rows`, after adding any `update` to it, which gives %<value>_input. #}
{% macro hidden_norm(value, rows, name, update=none) %}
{% if fuses_norms %}
  {{ load_vector(value ~ "_gains", name) }}
  {{ scalar(value ~ "_epsilon", model.epsilon) }}
  {{ scalar(value ~ "_multiplier", model.residual_multiplier) }}
  {{ size(value ~ "_words", usual_words) }}
  %{{ value }}_input, %{{ value }}, %{{ value }}_encoded = util.call @{{ "add_and_" if update else "" }}normalize(
      {{ rows }}, {{ update ~ ", %" ~ value ~ "_multiplier, " if update else "" }}%{{ value }}_gains, %{{ value }}_epsilon, %{{ value }}_words)
      : (!rows, {{ "!rows, f32, " if update else "" }}!vector, f32, index) -> (!rows, !rows, !encoded)
{% else %}
  {{ add(value ~ "_input", rows, update) if update else "" }}
  {{ norm(value, "%" ~ value ~ "_input" if update else rows, name) }}
{% endif %}
{% endmacro %}

{# Cuts each of the %T `rows` into heads. #}
{% macro split_heads(value, rows, heads, width) %}
  {{ size(value ~ "_count", heads) }}
  {{ size(value ~ "_width", width) }}
  %{{ value }} = tensor.expand_shape {{ rows }} [[0], [1, 2]] output_shape [%T, %{{ value }}_count, %{{ value }}_width] : !rows into !heads
{% endmacro %}

{% macro rotate(value, heads) %}
  %{{ value }} = util.call @rope({{ heads }}, %cosines, %sines) : (!heads, !rows, !rows) -> !heads
{% endmacro %}
