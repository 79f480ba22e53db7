{# A whole model. `model` is its Architecture; `packings` and `vectors` describe its parameters by name.
   If `staged`, its routed experts run elsewhere, between its stages. If `sparse`, its attention selects blocks. #}
{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "portable/embedding.mlir" as embedding %}
{% import "decoder/macros.mlir" as d with context %}
{% import "decoder/attention.mlir" as attention with context %}
// One step of a decoder. The operators are written for any size; inlining them here fixes all but the token count.
{% include "common/types.mlir" %}
{% include "portable/norm.mlir" %}
{% include "portable/rope.mlir" %}
{% include "tiled/routing.mlir" %}
{% include "portable/sigmoid_routing.mlir" %}
{% include "portable/glue.mlir" %}
{% include "portable/merge.mlir" %}
{% include "common/attention.mlir" %}
{% if sparse %}
{% include "tiled/summaries.mlir" %}
{% include "tiled/selection.mlir" %}
{% endif %}
{% include "common/experts.mlir" %}
{% include "portable/reorder.mlir" %}
{% if d.fuses_norms %}
{% include "tiled/norm.mlir" %}
{% endif %}
{{ embedding.define(packings["embedding"].layout) }}

{# A sparse step takes these last, and threads the importance through its layers as it does the pages. #}
{% macro if_sparse(text) %}{{ ", " ~ text if sparse else "" }}{% endmacro %}
{% macro sparse_arguments(importance="") -%}
{{ if_sparse(paging.search_arguments ~ ", %reach: index, %raters: index, %importance: !importance " ~ importance) }}{% endmacro %}
{% set importance_type = if_sparse("!importance") %}

{% macro parameter(name, type) %}
util.global private @{{ name }} = #flow.parameter.named<"model"::"{{ name }}"> : {{ type }}
{% endmacro %}
{% for name, packing in packings.items() %}
{% for array in packing.arrays %}
{{ parameter(name ~ "." ~ array, d.array_type(name, array)) }}
{% endfor %}
{% endfor %}
{% for name in vectors %}
{{ parameter(name, d.vector_type(name)) }}
{% endfor %}

// A layer's stages are cut where its routed experts begin and end.
{% for layer in range(model.layers) %}
{% set prefix = "layers.%d." % layer %}
util.func private @attention_{{ layer }}(%x: !rows, %cosines: !rows, %sines: !rows, %pages: !pages, %bits: index,
    %layer: index, {{ paging.batch_arguments }}{{ sparse_arguments() }}) -> (!rows, !pages{{ importance_type }}) {
  {{ m.sizes("%x", "!rows", "T") }}
  {{ d.hidden_norm("normal", "%x", prefix ~ "attention_norm") }}
  {{ attention.latent(prefix) if model.latent_rank else attention.grouped(prefix) }}
  util.return %joined, %next_pages{{ if_sparse("%next_importance") }} : !rows, !pages{{ importance_type }}
}

util.func private @output_{{ layer }}(%x: !rows, %joined: !rows) -> (!rows, {{ d.normal_types }}) {
  {{ d.linear("update", "%joined", prefix ~ "output") }}
  {{ d.hidden_norm("normal", "%x", prefix ~ "ffn_norm", "%update") }}
  util.return %normal_input, {{ d.normal() }} : !rows, {{ d.normal_types }}
}

{% set routed = layer not in model.dense_layers %}
{% if model.shared_intermediate or not routed %}
// Adds the MLP that every token takes.
util.func private @dense_{{ layer }}(%x: !rows, {{ d.normal_arguments }}) -> !rows {
  {{ d.gated("update", "%normal", prefix ~ ("shared_" if routed else "")) }}
{% if routed and model.gates_shared %}
  {{ d.load_vector("router", prefix ~ "shared_router") }}
  %gated = util.call @gate_rows(%update, %normal, %router) : (!rows, !rows, !vector) -> !rows
{% endif %}
  {{ d.add("y", "%x", "%gated" if routed and model.gates_shared else "%update") }}
  util.return %y : !rows
}
{% endif %}

{% if routed %}
util.func private @route_{{ layer }}({{ d.normal_arguments }}) -> (!table, !rows) {
  {{ d.linear("logits", "%normal", prefix ~ "router") }}
  {{ d.size("k", model.experts_per_token) }}
  %renormalize = arith.constant {{ model.renormalize_routes | lower }}
{% if model.sigmoid_routes %}
{% set by_groups = model.chosen_groups < model.route_groups %}
  {{ d.load_vector("bias", prefix ~ "route_bias") }}
  %scores, %steered = util.call @sigmoid_scores(%logits, %bias) : (!rows, !vector) -> (!rows, !rows)
{% if by_groups %}
  {{ d.size("groups", model.route_groups) }}
  {{ d.size("chosen", model.chosen_groups) }}
  %allowed = util.call @keep_best_groups(%steered, %groups, %chosen) : (!rows, index, index) -> !rows
{% endif %}
  %ids, %picked = util.call @pick({{ "%allowed" if by_groups else "%steered" }}, %scores, %k) : (!rows, !rows, index) -> (!table, !rows)
  {{ d.scalar("scale", model.route_scale) }}
  %weights = util.call @scale_routes(%picked, %renormalize, %scale) : (!rows, i1, f32) -> !rows
{% else %}
  %ids, %weights = util.call @top_k(%logits, %k, %renormalize) : (!rows, index, i1) -> (!table, !rows)
{% endif %}
  util.return %ids, %weights : !table, !rows
}
{% endif %}

{% if routed and not staged %}
util.func private @experts_{{ layer }}({{ d.normal_arguments }}, %ids: !table, %weights: !rows) -> !rows {
  {{ d.gated("update", "%normal", prefix, ["%ids", "%weights"]) }}
  util.return %update : !rows
}
{% endif %}
{% endfor %}

{% set logits = "tensor<?x%dxf32>" % model.vocabulary %}
util.func private @pick_rows(%x: !rows, %picks: !integers) -> !rows {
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
  util.return %picked : !rows
}

util.func private @predict(%x: !rows) -> {{ logits }} {
  {{ m.sizes("%x", "!rows", "P") }}
  {{ d.hidden_norm("normal", "%x", "final_norm") }}
  {{ d.linear("scores", "%normal", "embedding" if model.tied_embedding else "head") }}
  {{ d.scalar("divisor", model.logits_divisor) }}
  %empty = tensor.empty(%P) : {{ logits }}
  %logits = linalg.map ins(%scores_sized : {{ logits }}) outs(%empty : {{ logits }}) (%score: f32, %unused: f32) {
    %logit = arith.divf %score, %divisor : f32
    linalg.yield %logit : f32
  }
  util.return %logits : {{ logits }}
}

{% set pages = "tensor<%dx?x%dx?xi16>" % (model.layers, model.cache_shape[0]) %}
{% set frequencies = "tensor<%dxf64>" % (rope_turns | length) %}
{% set cache = "%%pages: %s %s, %%bits: index" % (pages, m.output(0)) %}

{# Defines %x_0. #}
{% macro embed() %}
  {{ d.load_weight("table", "embedding") }}
  {{ d.scalar("multiplier", model.embedding_multiplier) }}
  %H = arith.constant {{ model.hidden }} : index
  %x_0 = util.call @embed(%tokens, %table_codes, %table_scales, %H, %multiplier) : (!integers, !codes, !scales, index, f32) -> !rows
{% endmacro %}

{# Takes %x_<first> through `layers`, and defines %last_pages. A staged layer stops short of its experts.
   If it `narrows`, only the rows in %picks go on from the last attention. #}
{% macro run(layers, narrows=false) %}
  // Opaque numbers let the layers share linalg's code. They come first, since each would end a command buffer.
{% for i in layers %}
  %layer_{{ i }} = {{ "arith.constant" if target.tuned else "util.unfoldable_constant" }} {{ i }} : index
{% endfor %}
  {{ caller() }}
  %pages_{{ layers.start }} = tensor.cast %pages : {{ pages }} to !pages
  %frequencies_sized = arith.constant dense<[{% for turns in rope_turns %}{{ "%.17e" % turns }}{{ "" if loop.last else ", " }}{% endfor %}]> : {{ frequencies }}
  %frequencies = tensor.cast %frequencies_sized : {{ frequencies }} to !frequencies
  {{ d.scalar("gain", model.rope_gain) }}
  %cosines, %sines = util.call @rope_angles(%positions, %frequencies, %gain) : (!integers, !frequencies, f32) -> (!rows, !rows)
{% for i in layers %}
{% set takes_mlp = model.shared_intermediate or i in model.dense_layers %}
{% set carried = ("%%x_%d" % (i + 1)) if staged or i in model.dense_layers else "%%carried_%d" % i %}
{% set normal = d.normal("%%normal_%d" % i) %}
  %joined_{{ i }}, %pages_{{ i + 1 }}{{ if_sparse("%last_importance" if loop.last else "%%importance_%d" % (i + 1)) }}
      = util.call @attention_{{ i }}(%x_{{ i }}, %cosines, %sines, %pages_{{ i }}, %bits, %layer_{{ i }}, {{ paging.batch }}
          {{ if_sparse(paging.search ~ ", %reach, %raters, " ~ ("%importance" if loop.first else "%%importance_%d" % i)) }})
      : (!rows, !rows, !rows, !pages, index, index, {{ paging.batch_types }}{{ if_sparse(paging.search_types ~ ", index, index, !importance") }})
      -> (!rows, !pages{{ importance_type }})
{% set kept = "picked" if narrows and loop.last else i %}
{% for name in (["x", "joined"] if kept == "picked" else []) %}
  %{{ name }}_picked = util.call @pick_rows(%{{ name }}_{{ i }}, %picks) : (!rows, !integers) -> !rows
{% endfor %}
  {{ "%%attended_%d" % i if takes_mlp else carried }}, {{ normal }} = util.call @output_{{ i }}(%x_{{ kept }}, %joined_{{ kept }})
      : (!rows, !rows) -> (!rows, {{ d.normal_types }})
{% if takes_mlp %}
  {{ carried }} = util.call @dense_{{ i }}(%attended_{{ i }}, {{ normal }}) : (!rows, {{ d.normal_types }}) -> !rows
{% endif %}
{% if i not in model.dense_layers %}
  %ids_{{ i }}, %weights_{{ i }} = util.call @route_{{ i }}({{ normal }}) : ({{ d.normal_types }}) -> (!table, !rows)
{% if not staged %}
  %update_{{ i }} = util.call @experts_{{ i }}({{ normal }}, %ids_{{ i }}, %weights_{{ i }}) : ({{ d.normal_types }}, !table, !rows) -> !rows
  {{ d.add("x_%d" % (i + 1), carried, "%%update_%d" % i) }}
{% endif %}
{% endif %}
{% endfor %}
{% if sparse and not layers %}
  %last_importance = tensor.cast %importance : !importance to !importance
{% endif %}
  %last_pages = tensor.cast %pages_{{ layers.stop }} : !pages to {{ pages }}
{% endmacro %}

{% macro return_logits(rows) %}
  %logits = util.call @predict({{ rows }}) : (!rows) -> {{ logits }}
  util.return %last_pages, %logits{{ if_sparse("%last_importance") }} : {{ pages }}, {{ logits }}{{ importance_type }}
{% endmacro %}

{% if not staged %}
// Runs a packed batch of tokens, adds them to the cache, and gives the logits of the picked rows.
util.func public @step(%tokens: !integers, {{ paging.batch_arguments }}, %picks: !integers,
    {{ cache }}, %out: {{ logits }} {{ m.output(1) }}{{ sparse_arguments(m.output(2)) }}, {{ m.scratch }})
    -> ({{ pages }}, {{ logits }}{{ importance_type }}) {
  {% call run(range(model.layers), narrows=true) %}{{ embed() }}{% endcall %}
  {{ return_logits("%%x_%d" % model.layers) }}
}
{% if full_cache %}
// The step of one token, in an f16 cache of the model's whole context. With every size fixed, IREE records its
// commands only once. The size of a scratch buffer would count as a dynamic one.
{% set one, table, whole = "tensor<1xi64>", "tensor<1x%dxi64>" % full_cache[1], "tensor<%sxi16>" % (full_cache | join("x")) %}
{% set row = "tensor<1x%dxf32>" % model.vocabulary %}
util.func public @decode(%token: {{ one }}, %sequence: {{ one }}, %position: {{ one }}, %table_of_one: {{ table }},
    %whole: {{ whole }} {{ m.output(0) }}, %out: {{ row }} {{ m.output(1) }}) -> ({{ whole }}, {{ row }}) {
{% for name in ["token", "sequence", "position"] %}
  %{{ name }}s = tensor.cast %{{ name }} : {{ one }} to !integers
{% endfor %}
  %tables = tensor.cast %table_of_one : {{ table }} to !table
  %pages = tensor.cast %whole : {{ whole }} to {{ pages }}
  {{ d.size("bits", 16) }}
  {% call run(range(model.layers)) %}{{ embed() }}{% endcall %}
  %logits = util.call @predict(%x_{{ model.layers }}) : (!rows) -> {{ logits }}
  %updated = tensor.cast %last_pages : {{ pages }} to {{ whole }}
  %row = tensor.cast %logits : {{ logits }} to {{ row }}
  util.return %updated, %row : {{ whole }}, {{ row }}
}
{% endif %}
{% else %}
// The same step, in stages. Each adds the parts that the last experts gave, and ends with the next ones' input and routes.
{% set hidden = "tensor<?x%dxf32>" % model.hidden %}
{% for last in model.routed_layers + [model.layers - 1] %}
{% set first = 0 if loop.first else loop.previtem + 1 %}
util.func public @stage_{{ loop.index0 }}({{ "%tokens: !integers" if loop.first else "%carried: " ~ hidden ~ ", %parts: !heads" }},
    {{ paging.batch_arguments }}, {{ cache }},
{% if loop.last %}
    %picks: !integers, %out: {{ logits }} {{ m.output(1) }}{{ sparse_arguments(m.output(2)) }}, {{ m.scratch }})
    -> ({{ pages }}, {{ logits }}{{ importance_type }})
{% else %}
    %x_out: !rows {{ m.output(1) }}, %normal_out: !rows {{ m.output(2) }}, %ids_out: !table {{ m.output(3) }},
    %weights_out: !rows {{ m.output(4) }}{{ sparse_arguments(m.output(5)) }}, {{ m.scratch }})
    -> ({{ pages }}, !rows, !rows, !table, !rows{{ importance_type }})
{% endif %}
    {{ m.queued }} {
  {% call run(range(first, last + 1)) %}
{% if first == 0 %}
  {{ embed() }}
{% else %}
  %residual = tensor.cast %carried : {{ hidden }} to !rows
  {{ m.sizes("%residual", "!rows", "T H") }}
  %update = util.call @merge(%parts, %T, %H) : (!heads, index, index) -> !rows
  {{ d.add("x_%d" % first, "%residual", "%update") }}
{% endif %}
  {% endcall %}
{% if loop.last %}
  %picked = util.call @pick_rows(%x_{{ model.layers }}, %picks) : (!rows, !integers) -> !rows
  {{ return_logits("%picked") }}
{% else %}
  util.return %last_pages, %x_{{ last + 1 }}, %normal_{{ last }}, %ids_{{ last }}, %weights_{{ last }}{{ if_sparse("%last_importance") }}
      : {{ pages }}, !rows, !rows, !table, !rows{{ importance_type }}
{% endif %}
}
{% endfor %}
{% endif %}
