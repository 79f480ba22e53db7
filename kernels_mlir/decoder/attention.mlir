{# The two kinds of attention. Each takes %normal, and defines %joined and %next_pages. #}
{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "decoder/macros.mlir" as d with context %}

{# Stores %new_keys and %new_values, and defines %attended for %queries. #}
{% macro attend() %}
  %are_codes = arith.constant false
  %next_pages = util.call @store(%pages, %bits, %new_keys, %new_values, %layer, {{ paging.batch }}, %are_codes)
      : (!pages, index, !heads, !heads, index, {{ paging.batch_types }}, i1) -> !pages
  {{ d.scalar("scale", model.attention_scale) }}
  {{ d.size("V", model.cache_shape[2]) }}
{% if sparse %}
  {{ paging.select() }}
{% else %}
  // Every page. Zeros would do, but would be filled in anew for each layer.
  %every_page = arith.constant dense<[[[0, 1]]]> : tensor<1x1x2xi64>
  %chosen = tensor.cast %every_page : tensor<1x1x2xi64> to !chosen
  {{ m.sizes("%tables", "!table", "_ reach") }}
{% endif %}
  %unsized, %lse = util.call @attend(%queries, %next_pages, %bits, %layer, {{ paging.batch }}, %chosen, %reach, %scale, %V)
      : (!heads, !pages, index, index, {{ paging.batch_types }}, !chosen, index, f32, index) -> (!heads, !rows)
{% if sparse %}
  %next_importance = util.call @receive(%importance, %queries, %lse, %next_pages, %bits, %layer, {{ paging.batch }}, %scale, %V, %raters)
      : (!importance, !heads, !rows, !pages, index, index, {{ paging.batch_types }}, f32, index, index) -> !importance
{% endif %}
{% set sized = "tensor<?x%dx%dxf32>" % (model.query_heads, model.cache_shape[2]) %}
  %sized = tensor.cast %unsized : !heads to {{ sized }}
  %attended = tensor.cast %sized : {{ sized }} to !heads
{% endmacro %}

{% macro grouped(prefix) %}
{% for name, heads, result in [("query", model.query_heads, "queries"), ("key", model.kv_heads, "new_keys")] %}
  {{ d.linear(name, "%normal", prefix ~ name) }}
{% if model.row_norms %}
  {{ d.norm(name ~ "_normal", "%" ~ name, prefix ~ name ~ "_norm") }}
{% endif %}
  {{ d.split_heads(name ~ "_heads", "%" ~ name ~ ("_normal" if model.row_norms else ""), heads, model.head_dim) }}
{% if model.head_norms %}
  %{{ name }}_each = tensor.collapse_shape %{{ name }}_heads [[0, 1], [2]] : !heads into !rows
  {{ d.norm(name ~ "_normal", "%" ~ name ~ "_each", prefix ~ name ~ "_norm") }}
  %{{ name }}_normal_heads = tensor.expand_shape %{{ name }}_normal [[0, 1], [2]]
      output_shape [%T, %{{ name }}_heads_count, %{{ name }}_heads_width] : !rows into !heads
{% endif %}
  {{ d.rotate(result, "%" ~ name ~ ("_normal_heads" if model.head_norms else "_heads")) }}
{% endfor %}
  {{ d.linear("value", "%normal", prefix ~ "value") }}
  {{ d.split_heads("new_values", "%value", model.kv_heads, model.head_dim) }}
  {{ attend() }}
  %joined = tensor.collapse_shape %attended [[0], [1, 2]] : !heads into !rows
{% endmacro %}

{# Defines %value [T, heads, N] as each head of `input` times its own matrix of the stack `name`. #}
{% macro by_head(value, input, name) %}
  %{{ value }}_sorted = util.call @swap_outer_axes({{ input }}) : (!heads) -> !heads
  %{{ value }}_rows = tensor.collapse_shape %{{ value }}_sorted [[0, 1], [2]] : !heads into !rows
  {{ d.linear(value ~ "_each", "%" ~ value ~ "_rows", name) }}
  %{{ value }}_stack = tensor.expand_shape %{{ value }}_each [[0, 1], [2]]
      output_shape [%{{ value }}_each_E, %T, %{{ value }}_each_outputs] : !rows into !heads
  %{{ value }} = util.call @swap_outer_axes(%{{ value }}_stack) : (!heads) -> !heads
{% endmacro %}

{# All heads attend to one head of latents. Their key and value matrices apply to the queries and the results instead. #}
{% macro latent(prefix) %}
{% set epsilon = 1e-6 %}{# The latents' norms ignore the config's. #}
{% if model.query_rank %}
  {{ d.linear("query_latent", "%normal", prefix ~ "query_latent") }}
  {{ d.norm("query_normal", "%query_latent", prefix ~ "query_latent_norm", epsilon) }}
{% endif %}
{% set query_input = "%query_normal" if model.query_rank else "%normal" %}
{% for name, input, heads in [("rotary_query", query_input, model.query_heads), ("rotary_key", "%normal", 1)] %}
  {{ d.linear(name, input, prefix ~ name) }}
  {{ d.split_heads(name ~ "_heads", "%" ~ name, heads, model.rotary_dim) }}
  {{ d.rotate(name ~ "_turned", "%" ~ name ~ "_heads") }}
{% endfor %}
  {{ d.linear("query", query_input, prefix ~ "query") }}
  {{ d.split_heads("query_heads", "%query", model.query_heads, model.head_dim - model.rotary_dim) }}
  {{ by_head("absorbed", "%query_heads", prefix ~ "key") }}
  {{ d.linear("latent", "%normal", prefix ~ "latent") }}
  {{ d.norm("latent_normal", "%latent", prefix ~ "latent_norm", epsilon) }}
  {{ d.split_heads("new_values", "%latent_normal", 1, model.latent_rank) }}
  %queries = util.call @join_channels(%absorbed, %rotary_query_turned) : (!heads, !heads) -> !heads
  %new_keys = util.call @join_channels(%new_values, %rotary_key_turned) : (!heads, !heads) -> !heads
  {{ attend() }}
  {{ by_head("expanded", "%attended", prefix ~ "value") }}
  %joined = tensor.collapse_shape %expanded [[0], [1, 2]] : !heads into !rows
{% endmacro %}
