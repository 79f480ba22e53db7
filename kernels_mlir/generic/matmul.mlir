{% import "common/macros.mlir" as m %}
{% import "common/unpack.mlir" as unpack %}
// Matmuls in linalg alone, on f32 activations. Each slot looks up its own expert, so nothing is sorted.

!panels = tensor<?x?x16xf32>  // [slots, panels, outputs]

// y[slot] = x[slot / routes] * w[experts[slot]]^T, for every padded output. IREE turns the lookups into
// vector loads only if a vector is exactly one panel.
{% for layout in layouts %}
util.func private @project_{{ layout.name }}(%x: !rows, %routes: index, %experts: !integers, %codes: !codes, %scales: !scales) -> !panels {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "_ K") }}
  {{ m.sizes("%experts", "!integers", "S") }}
  {{ m.sizes("%codes", "!codes", "E panels steps") }}
  {{ m.sizes("%scales", "!scales", "_ _ groups") }}
  %parts = arith.constant {{ layout.shifts | length }} : index
  %last_expert = arith.subi %E, %c1 : index
  %last_column = arith.subi %K, %c1 : index
  %steps_per_scale = arith.divui %steps, %groups : index
  %bounds = tensor.empty(%panels, %steps) : tensor<?x?xi8>  // Never read: it gives the loops their lengths.
  {{ m.filled("%zeros", "0.0", "f32", "!panels", "%S, %panels") }}
  %y = linalg.generic {{ loops("pk->spn") }} ins(%bounds : tensor<?x?xi8>) outs(%zeros : !panels)
      {{ m.tiled([16, 2, 0], [1, 1, 16], [1]) }} {
  ^bb0(%unused: i8, %sum: f32):
    %slot = linalg.index 0 : index
    %panel = linalg.index 1 : index
    %lane = linalg.index 2 : index
    %step = linalg.index 3 : index
    %id = tensor.extract %experts[%slot] : !integers
    {{ m.clamped("%expert", "%id", "%last_expert") }}
    %row = arith.divui %slot, %routes : index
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
{% endif %}
{% endfor %}
{% set dot = "%%dot_%d" % (layout.shifts | length - 1) %}
{% if layout.group_sizes %}
    %scaled = arith.mulf {{ dot }}, %scale : f32
{% endif %}
    %next = arith.addf %sum, {{ "%scaled" if layout.group_sizes else dot }} : f32
    linalg.yield %next : f32
  } -> !panels
  util.return %y : !panels
}
{% endfor %}

{# Defines %y_<n> with the function of the first of `candidates` whose id is %w_layout. #}
{% macro project_with(candidates) %}
{% set n = candidates | length %}
{% set project = "util.call @project_%s(%%x, %%routes, %%experts, %%w_codes, %%w_scales)" % candidates[0].name
    ~ " : (!rows, index, !integers, !codes, !scales) -> !panels" %}
{% if n == 1 %}
  %y_1 = {{ project }}
{% else %}
  %id_{{ n }} = arith.constant {{ candidates[0].id }} : index
  %matches_{{ n }} = arith.cmpi eq, %w_layout, %id_{{ n }} : index
  %y_{{ n }} = scf.if %matches_{{ n }} -> !panels {
    %matched = {{ project }}
    scf.yield %matched : !panels
  } else {
    {{ project_with(candidates[1:]) }}
    scf.yield %y_{{ n - 1 }} : !panels
  }
{% endif %}
{% endmacro %}

util.func private @project(%x: !rows, %routes: index, %ids: !table, {{ m.weight_arguments("w") }}) -> !rows {
  %experts = tensor.collapse_shape %ids [[0, 1]] : !table into !integers
  {{ m.sizes("%experts", "!integers", "S") }}
  {{ m.sizes("%w_codes", "!codes", "_ panels") }}
  {{ project_with(layouts) }}
  %sized = flow.tensor.tie_shape %y_{{ layouts | length }} : !panels{%S, %panels}
  %y = tensor.collapse_shape %sized [[0], [1, 2]] : !panels into !rows
  util.return %y : !rows
}

{% macro project(name, x, routes, w) %}
  {{ name }} = util.call @project({{ x }}, {{ routes }}, %ids, {{ m.weight(w) }}) : (!rows, index, !table, {{ m.weight_types }}) -> !rows
{% endmacro %}

util.func private @linear(%x: !rows, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "T") }}
  %ids = util.call @single_expert(%T) : (index) -> !table
  {{ project("%padded", "%x", "%c1", "w") }}
  %y = tensor.extract_slice %padded[0, 0] [%T, %N] [1, 1] : !rows to !rows
  util.return %y : !rows
}

util.func private @expert_outputs(%x: !rows, %ids: !table, {{ m.ffn_arguments }}) -> !rows {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "_ H") }}
  {{ m.sizes("%ids", "!table", "_ routes") }}
  {{ project("%gates", "%x", "%routes", "gate") }}
  {{ project("%ups", "%x", "%routes", "up") }}
  {{ m.sizes("%gates", "!rows", "S I") }}
  %empty = tensor.empty(%S, %I) : !rows
  %activated = linalg.generic {{ loops("si,si->si") }} ins(%gates, %ups : !rows, !rows) outs(%empty : !rows) {
  ^bb0(%gate: f32, %up: f32, %unused: f32):
    {{ m.swiglu("f32", "%limit") }}
    linalg.yield %hidden : f32
  } -> !rows
  {{ project("%padded", "%activated", "%c1", "down") }}
  %y = tensor.extract_slice %padded[0, 0] [%S, %H] [1, 1] : !rows to !rows
  util.return %y : !rows
}
