{# How a dispatch takes a packed weight, and multiplies by two of its panels. #}
{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/encode.mlir" as encode %}
{% set tile = "memref<%dx32xf32>" % t.run_length %}
{% set sources = "memref<%dxi32>" % t.run_length %}
{% set layout_mask = layouts | sum(attribute="bit") %}

{# A packed weight at the call site, in the dispatch's signature, and the types of the former. #}
{% macro sizes(w) %}
  {{ m.sizes("%" ~ w ~ "_codes", "!codes", "{0}_experts {0}_panels {0}_steps".format(w)) }}
  {{ m.sizes("%" ~ w ~ "_scales", "!scales", "{0}_scale_experts {0}_scale_panels {0}_fields".format(w)) }}
{% endmacro %}
{% macro operands(w) %}{{ m.weight(w) }}, %{{ w }}_experts, %{{ w }}_panels, %{{ w }}_steps, %{{ w }}_fields{% endmacro %}
{% macro parameters(w) -%}
%{{ w }}_codes_binding: !stream.binding, %{{ w }}_scales_binding: !stream.binding, %{{ w }}_layout: index,
        %{{ w }}_experts: index, %{{ w }}_panels: index, %{{ w }}_steps: index, %{{ w }}_fields: index{% endmacro %}
{% macro types(w) -%}
!codes{%{{ w }}_experts, %{{ w }}_panels, %{{ w }}_steps}, !scales{%{{ w }}_scale_experts, %{{ w }}_scale_panels, %{{ w }}_fields},
         index, index, index, index, index{% endmacro %}

{# Defines %w_tile: the %length rows that %sources lists, from `first_row` and `first_word` on, times the panels of `w`
   from %panel on, in its matrix %expert. Given a `first_step`, only %depth steps of the panels are multiplied. #}
{% macro multiply(w, first_row, first_word="0", first_step=none) %}
{% set codes, scales = "memref<16xi32, strided<[1], offset: ?>>", "memref<16xi16, strided<[1], offset: ?>>" %}
{% set row = "memref<1x1xi32, strided<[?, 1], offset: ?>>" %}
      {{ t.bind(w ~ "_codes", "memref<?x?x?x16xi32>", "%{0}_experts, %{0}_panels, %{0}_steps".format(w)) }}
      {{ t.bind(w ~ "_scales", "memref<?x?x?x16xi16>", "%{0}_experts, %{0}_panels, %{0}_fields".format(w)) }}
      %{{ w }}_first_codes = memref.subview %{{ w }}_codes[%expert, %panel, {{ first_step or 0 }}, 0] [1, 1, 1, 16] [1, 1, 1, 1]
          : memref<?x?x?x16xi32> to {{ codes }}
      %{{ w }}_first_scales = memref.subview %{{ w }}_scales[%expert, %panel, 0, 0] [1, 1, 1, 16] [1, 1, 1, 1]
          : memref<?x?x?x16xi16> to {{ scales }}
      %{{ w }}_input = memref.subview %input[{{ first_row }}, {{ first_word }}] [1, 1] [1, 1] : memref<?x?xi32> to {{ row }}
      %{{ w }}_tile = memref.alloca() alignment = 64 : {{ tile }}
      %{{ w }}_possible = arith.constant {{ layout_mask }} : index
      %{{ w }}_status = iree_codegen.ukernel.generic "ktiree_matmul"
          ins(%{{ w }}_first_codes, %{{ w }}_first_scales, %{{ w }}_input, %sources : {{ codes }}, {{ scales }}, {{ row }}, {{ sources }})
          outs(%{{ w }}_tile : {{ tile }})
          (%{{ w }}_layout, %{{ w }}_possible, %{{ w }}_steps, %{{ w }}_fields, {{ "%depth" if first_step else "%" ~ w ~ "_steps" }}, %stride, %length
              : index, index, index, index, index, index, index)
          {{ t.microkernel(5) }}
{% endmacro %}

{# Encodes the activation of row %i of %gate_tile and %up_tile as group %pair of row %place. #}
{% macro activate() %}
        %cap = vector.broadcast %limit : f32 to vector<32xf32>
        %gate = vector.load %gate_tile[%i, %c0] : {{ tile }}, vector<32xf32>
        %up = vector.load %up_tile[%i, %c0] : {{ tile }}, vector<32xf32>
        {{ m.swiglu("vector<32xf32>", "%cap") }}
        {{ encode.store_group("%hidden", "%place", "%pair") }}
{% endmacro %}
