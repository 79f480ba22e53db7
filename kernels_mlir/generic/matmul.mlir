{% import "common/macros.mlir" as m %}
{% import "common/unpack.mlir" as unpack %}
// Matmuls in linalg alone, on f32 activations. Each slot looks up its own expert, so nothing is sorted.

// y[slot] = x[slot / routes] * w[experts[slot]]^T, for every padded output.
{% for layout in layouts %}
{% set inputs = "tensor<?x?x%dxf32>" % (32 // layout.bits) %}
util.func private @project_{{ layout.name }}(%x: !rows, %routes: index, %experts: !integers, %codes: !codes, %scales: !scales)
    -> tensor<?x?x16xf32> {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "_ K") }}
  {{ m.sizes("%experts", "!integers", "S") }}
  {{ m.sizes("%codes", "!codes", "E panels steps") }}
  {{ m.sizes("%scales", "!scales", "_ _ groups") }}
  %parts = arith.constant {{ 32 // layout.bits }} : index
  %last_expert = arith.subi %E, %c1 : index
  %last_column = arith.subi %K, %c1 : index
  %some_groups = arith.maxui %groups, %c1 : index
  %steps_per_scale = arith.divui %steps, %some_groups : index

  // Padding repeats the last input, which meets weights of zero.
  %inputs_empty = tensor.empty(%S, %steps) : {{ inputs }}
  %inputs = linalg.generic {{ loops("->skj") }} outs(%inputs_empty : {{ inputs }}) {
  ^bb0(%unused: f32):
    %slot = linalg.index 0 : index
    %step = linalg.index 1 : index
    %part = linalg.index 2 : index
    %row = arith.divui %slot, %routes : index
    %first = arith.muli %step, %parts : index
    %padded_column = arith.addi %first, %part : index
    %column = arith.minui %padded_column, %last_column : index
    %value = tensor.extract %x[%row, %column] : !rows
    linalg.yield %value : f32
  } -> {{ inputs }}

  {{ m.filled("%zeros", "0.0", "f32", "tensor<?x?x16xf32>", "%S, %panels") }}
  %y = linalg.generic {{ loops("skj,s->spn") }} ins(%inputs, %experts : {{ inputs }}, !integers) outs(%zeros : tensor<?x?x16xf32>) {
  ^bb0(%input: f32, %id: i64, %sum: f32):
    %panel = linalg.index 1 : index
    %lane = linalg.index 2 : index
    %step = linalg.index 3 : index
    %part = linalg.index 4 : index
    {{ m.clamped("%expert", "%id", "%last_expert") }}
    {{ unpack.weight_value(layout) }}
    %product = arith.mulf %input, %weight : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<?x?x16xf32>
  util.return %y : tensor<?x?x16xf32>
}
{% endfor %}

util.func private @project(%x: !rows, %routes: index, %ids: !table, {{ m.weight_arguments("w") }}) -> !rows {
  %experts = tensor.collapse_shape %ids [[0, 1]] : !table into !integers
{% for layout in layouts recursive %}
{% if loop.first %}
{% if loop.length > 1 %}
  %id{{loop.depth}} = arith.constant {{ layout.id }} : index
  %is{{loop.depth}} = arith.cmpi eq, %w_layout, %id{{loop.depth}} : index
  %r{{loop.depth}} = scf.if %is{{loop.depth}} -> tensor<?x?x16xf32> {
    %result = util.call @project_{{ layout.name }}(%x, %routes, %experts, %w_codes, %w_scales)
        : (!rows, index, !integers, !codes, !scales) -> tensor<?x?x16xf32>
    scf.yield %result : tensor<?x?x16xf32>
  } else {
  {{ loop(layouts[loop.depth:]) }}
    scf.yield %r{{loop.depth+1}} : tensor<?x?x16xf32>
  }
{% else %}
    %r{{loop.depth}} = util.call @project_{{ layout.name }}(%x, %routes, %experts, %w_codes, %w_scales)
        : (!rows, index, !integers, !codes, !scales) -> tensor<?x?x16xf32>
{% endif %}
{% endif %}
{% endfor %}
  {{ m.sizes("%experts", "!integers", "S") }}
  {{ m.sizes("%w_codes", "!codes", "_ P") }}
  %sized = flow.tensor.tie_shape %r1 : tensor<?x?x16xf32>{%S, %P}
  %y = tensor.collapse_shape %sized [[0], [1, 2]] : tensor<?x?x16xf32> into !rows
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
