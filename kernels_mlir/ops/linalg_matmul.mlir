{% import "ops/macros.mlir" as m %}
{% import "ops/unpack.mlir" as unpack %}
{% set own_layouts, decoded_layouts = layouts | selectattr("has_own_linalg") | list, layouts | rejectattr("has_own_linalg") | list %}
{% set all_candidates = own_layouts + decoded_layouts[:1] %}
// Matmuls in linalg alone, on f32 activations. Each slot looks up its own expert, so nothing is sorted.

!panels = tensor<?x?x16xf32>  // [slots, panels, outputs]

{% set sizes = ["S", "panel_count", "rows", "K", "E", "word_count", "scale_experts", "scale_panels", "field_count"] %}
{% set size_values = "%" ~ sizes | join(", %") %}
{% set size_types = (["index"] * (sizes | length)) | join(", ") %}

{# Reads all of the argument %name_binding as the tensor %name. #}
{% macro load(name, type, dynamic_sizes, last=[]) %}
{% set binding = "!iree_tensor_ext.dispatch.tensor<readonly:%s>{%s}" % (type, dynamic_sizes | join(", ")) %}
{% set rank = (dynamic_sizes + last) | length %}
  %{{ name }}_sized = flow.dispatch.tie_shape %{{ name }}_binding : {{ binding }}
  %{{ name }} = iree_tensor_ext.dispatch.tensor.load %{{ name }}_sized, offsets = {{ [0] * rank }},
      sizes = [{{ (dynamic_sizes + last) | join(", ") }}], strides = {{ [1] * rank }} : {{ binding }} -> {{ type }}
{% endmacro %}

// y[slot] = x[first_row + slot / routes] * w[experts[slot]]^T, for every padded output. IREE turns the
// lookups into vector loads only if a vector is exactly one panel. Left to cut its own dispatches, it would
// compile each of these anew for every caller.
{% for layout in own_layouts %}
flow.executable private @{{ layout.name }}_matmul {
flow.executable.export public @project_{{ layout.name }} workgroups(%S: index, %panel_count: index) -> (index, index, index) {
  // Only these two: IREE misnumbers a workload in which every caller gives two sizes the same value.
  %x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice(%S, %panel_count)
  flow.return %x, %y, %z : index, index, index
}
builtin.module {
func.func @project_{{ layout.name }}(
{% for name, type in [("x", "!rows"), ("experts", "!integers"), ("codes", "!codes"), ("scales", "!scales")] %}
    %{{ name }}_binding: !iree_tensor_ext.dispatch.tensor<readonly:{{ type }}>,
{% endfor %}
    {% for size in sizes %}%{{ size }}{{ "_given" if size in sizes[:2] else "" }}: index, {% endfor %}%routes: index, %first_row: index,
    %y_binding: !iree_tensor_ext.dispatch.tensor<writeonly:!panels>) {
  {{ m.indices(1) }}
{% for size in sizes[:2] %}
  %{{ size }} = iree_tensor_ext.dispatch.workload.ordinal %{{ size }}_given, {{ loop.index0 }} : index
{% endfor %}
  {{ load("x", "!rows", ["%rows", "%K"]) }}
  {{ load("experts", "!integers", ["%S"]) }}
  {{ load("codes", "!codes", ["%E", "%panel_count", "%word_count"], [16]) }}
  {{ load("scales", "!scales", ["%scale_experts", "%scale_panels", "%field_count"], [16]) }}
  {{ unpack.sizes(layout) }}
  %parts = arith.constant {{ layout.shifts | length }} : index
  %last_expert = arith.subi %E, %c1 : index
  %last_column = arith.subi %K, %c1 : index
  %bounds = tensor.empty(%panel_count, %steps) : tensor<?x?xi8>  // Never read: it gives the loops their lengths.
  {{ m.filled("%zeros", "0.0", "f32", "!panels", "%S, %panel_count") }}
  %y = linalg.generic {{ loops("pk->spn") }} ins(%bounds : tensor<?x?xi8>) outs(%zeros : !panels)
      {{ m.tiled([16, 2, 0], [1, 1, 16], [1]) }} {
  ^bb0(%unused: i8, %sum: f32):
    %slot = linalg.index 0 : index
    %panel = linalg.index 1 : index
    %lane = linalg.index 2 : index
    %step = linalg.index 3 : index
    %id = tensor.extract %experts[%slot] : !integers
    {{ m.clamped("%expert", "%id", "%last_expert") }}
    %token = arith.divui %slot, %routes : index
    %row = arith.addi %first_row, %token : index
    %first_column = arith.muli %step, %parts : index
    {{ unpack.load(layout) }}
{% for shift in layout.shifts %}
{% set i = loop.index0 %}
    %shift_{{ i }} = arith.constant {{ shift }} : i32
    %part_{{ i }} = arith.constant {{ i }} : index
    {{ unpack.value("%%weight_%d" % i, layout, "%%shift_%d" % i) }}
    // Padding repeats the last input, which meets weights of zero.
    %padded_column_{{ i }} = arith.addi %first_column, %part_{{ i }} : index
    %column_{{ i }} = arith.minui %padded_column_{{ i }}, %last_column : index
    %input_{{ i }} = tensor.extract %x[%row, %column_{{ i }}] : !rows
    %{{ "dot" if loop.first else "product" }}_{{ i }} = arith.mulf %input_{{ i }}, %weight_{{ i }} : f32
{% if not loop.first %}
    %dot_{{ i }} = arith.addf %dot_{{ i - 1 }}, %product_{{ i }} : f32
    %inputs_{{ i }} = arith.addf %input{{ "s" if i > 1 else "" }}_{{ i - 1 }}, %input_{{ i }} : f32
{% endif %}
{% endfor %}
{% set last = layout.shifts | length - 1 %}
{% if layout.scale %}
    %scaled = arith.mulf %dot_{{ last }}, %scale : f32
{% endif %}
{% if layout.minimum %}
    %minima = arith.mulf %inputs_{{ last }}, %minimum : f32
    %moved = arith.addf %scaled, %minima : f32
{% endif %}
    %next = arith.addf %sum, {{ "%moved" if layout.minimum else "%scaled" if layout.scale else "%dot_" ~ last }} : f32
    linalg.yield %next : f32
  } -> !panels
{% set binding = "!iree_tensor_ext.dispatch.tensor<writeonly:!panels>{%S, %panel_count}" %}
  %y_sized = flow.dispatch.tie_shape %y_binding : {{ binding }}
  iree_tensor_ext.dispatch.tensor.store %y, %y_sized, offsets = [0, 0, 0], sizes = [%S, %panel_count, 16], strides = [1, 1, 1]
      : !panels -> {{ binding }}
  return
}
}
}
{% endfor %}

{# Defines %y_<n> with the dispatch of the first of `candidates` whose id is %w_layout. #}
{% macro project_with(candidates) %}
{% set n = candidates | length %}
{% set rotation %}
{% if candidates[0].is_rotated %}
    %rotated_{{ n }} = ktiree.call @rotate_groups(%x)
{% endif %}
{% endset %}
{% set project -%}
{% if not candidates[0].has_own_linalg -%}
ktiree.call @project_decoded(%x, %routes, %first_row, %experts, {{ m.weight("w") }})
{% else -%}
flow.dispatch @{{ candidates[0].name }}_matmul::@project_{{ candidates[0].name }}[%S, %panel_count](
          {{ "%rotated_" ~ n if candidates[0].is_rotated else "%x" }}, %experts, %w_codes, %w_scales, {{ size_values }}, %routes, %first_row)
      : (!rows{%rows, %K}, !integers{%S}, !codes{%E, %panel_count, %word_count}, !scales{%scale_experts, %scale_panels, %field_count},
         {{ size_types }}, index, index) -> !panels{%S, %panel_count}{% endif %}{% endset %}
{% if n == 1 %}
  {{ rotation }}
  %y_1 = {{ project }}
{% else %}
  %id_{{ n }} = arith.constant {{ candidates[0].id }} : index
  %matches_{{ n }} = arith.cmpi eq, %w_layout, %id_{{ n }} : index
  %y_{{ n }} = scf.if %matches_{{ n }} -> !panels {
    {{ rotation }}
    %matched = {{ project }}
    scf.yield %matched : !panels
  } else {
    {{ project_with(candidates[1:]) }}
    scf.yield %y_{{ n - 1 }} : !panels
  }
{% endif %}
{% endmacro %}

util.func private @project(%x: !rows, %routes: index, %first_row: index, %ids: !table, {{ m.weight_arguments("w") }}) -> !rows {
  %experts = tensor.collapse_shape %ids [[0, 1]] : !table into !integers
  {{ m.sizes("%experts", "!integers", "S") }}
  {{ m.sizes("%x", "!rows", "rows K") }}
  {{ m.sizes("%w_codes", "!codes", "E panel_count word_count") }}
  {{ m.sizes("%w_scales", "!scales", "scale_experts scale_panels field_count") }}
  {{ project_with(all_candidates) }}
  %sized = flow.tensor.tie_shape %y_{{ all_candidates | length }} : !panels{%S, %panel_count}
  %y = tensor.collapse_shape %sized [[0], [1, 2]] : !panels into !rows
  util.return %y : !rows
}

// Adds to each slot the bias of its expert. If %is_biased is a constant false, IREE drops it all.
util.func private @add_own_bias(%x: !rows, %ids: !table, %bias: !rows, %is_biased: i1) -> !rows {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "S columns") }}
  {{ m.sizes("%bias", "!rows", "E N") }}
  %experts = tensor.collapse_shape %ids [[0, 1]] : !table into !integers
  %last_expert = arith.subi %E, %c1 : index
  %last_column = arith.subi %N, %c1 : index
  %empty = tensor.empty(%S, %columns) : !rows
  %y = linalg.generic {{ loops("sn,s->sn") }} ins(%x, %experts : !rows, !integers) outs(%empty : !rows) {
  ^bb0(%value: f32, %id: i64, %unused: f32):
    {{ m.clamped("%expert", "%id", "%last_expert") }}
    %padded_column = linalg.index 1 : index
    %column = arith.minui %padded_column, %last_column : index
    %offset = tensor.extract %bias[%expert, %column] : !rows
    %sum = arith.addf %value, %offset : f32
    %result = arith.select %is_biased, %sum, %value : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}

util.func private @linear(%x: !rows, %ids: !table, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ m.indices(0, 1) }}
  {{ m.sizes("%x", "!rows", "T") }}
  %padded = ktiree.call @project(%x, %c1, %c0, %ids, {{ m.weight("w") }})
  %y = tensor.extract_slice %padded[0, 0] [%T, %N] [1, 1] : !rows to !rows
  util.return %y : !rows
}

util.func private @expert_outputs(%x: !rows, %ids: !table, {{ m.ffn_arguments }}) -> !rows {
  {{ m.indices(0, 1) }}
  {{ m.sizes("%x", "!rows", "_ H") }}
  %routes, %up_row = ktiree.call @input_rows(%ids, %reordered)
  %gates = ktiree.call @project(%x, %routes, %c0, %ids, {{ m.weight("gate") }})
  %ups = ktiree.call @project(%x, %routes, %up_row, %ids, {{ m.weight("up") }})
  {{ m.sizes("%gates", "!rows", "S") }}
  %biased_gates = ktiree.call @add_own_bias(%gates, %ids, %gate_bias, %is_biased)
  %biased_ups = ktiree.call @add_own_bias(%ups, %ids, %up_bias, %is_biased)
  %activated = ktiree.call @activate_rows(%biased_gates, %biased_ups, {{ m.activation }})
  %padded = ktiree.call @project(%activated, %c1, %c0, %ids, {{ m.weight("down") }})
  %unbiased = tensor.extract_slice %padded[0, 0] [%S, %H] [1, 1] : !rows to !rows
  %y = ktiree.call @add_own_bias(%unbiased, %ids, %down_bias, %is_biased)
  util.return %y : !rows
}

// Down's bias is left to the caller.
util.func private @mlp(%x: !rows, {{ m.ffn_arguments }}) -> !rows {
  {{ m.indices(1) }}
  {{ m.filled("%no_bias", "0.0", "f32", "!rows", "%c1, %c1") }}
  {{ m.sizes("%x", "!rows", "rows") }}
  %T = arith.shrui %rows, %reordered : index
  %ids = ktiree.call @single_expert(%T)
  %y = ktiree.call @expert_outputs(%x, %ids, {{ m.ffn.replace("%down_bias", "%no_bias") }})
  util.return %y : !rows
}

util.func private @dense_linear(%x: !rows, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ m.sizes("%x", "!rows", "T") }}
  %ids = ktiree.call @single_expert(%T)
  %y = ktiree.call @linear(%x, %ids, {{ m.weight("w") }}, %N)
  util.return %y : !rows
}
