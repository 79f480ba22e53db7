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

{# Defines %w_tile: the `length` rows that %sources lists, from `first_row` and `first_word` on, times the panels of `w`
   from %panel on, in its matrix %expert. Given a `first_step`, only %depth steps of the panels are multiplied. #}
{% macro multiply(w, first_row, first_word="0", first_step=none, length="%length") %}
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
          (%{{ w }}_layout, %{{ w }}_possible, %{{ w }}_steps, %{{ w }}_fields, {{ "%depth" if first_step else "%" ~ w ~ "_steps" }}, %stride, {{ length }}
              : index, index, index, index, index, index, index)
          {{ t.microkernel(5) }}
{% endmacro %}

{# The biases of some weights, in the same four forms. They come last, each part with its own comma. #}
{% macro bias_sizes() %}
{% for w in varargs if has_biases %}
  {{ m.sizes("%" ~ w ~ "_bias", "!rows", "{0}_bias_rows {0}_bias_columns".format(w)) }}
{% endfor %}
{% endmacro %}
{% macro bias_operands() %}{% for w in varargs if has_biases %}, %{{ w }}_bias, %{{ w }}_bias_rows, %{{ w }}_bias_columns
    {{- ", %is_biased" if loop.last }}{% endfor %}{% endmacro %}
{% macro bias_parameters() %}{% for w in varargs if has_biases %}, %{{ w }}_bias_binding: !stream.binding, %{{ w }}_bias_rows: index, %{{ w }}_bias_columns: index
    {{- ", %is_biased: i1" if loop.last }}{% endfor %}{% endmacro %}
{% macro bias_types() %}{% for w in varargs if has_biases %}, !rows{%{{ w }}_bias_rows, %{{ w }}_bias_columns}, index, index
    {{- ", i1" if loop.last }}{% endfor %}{% endmacro %}

{# Adds the bias of %expert, from %column on, to each row of %w_tile. #}
{% macro add_bias(w) %}
{% if has_biases %}
      {{ t.bind(w ~ "_bias", "memref<?x?xf32>", "%{0}_bias_rows, %{0}_bias_columns".format(w)) }}
      %{{ w }}_biased_rows = arith.select %is_biased, %length, %c0 : index
      scf.for %i = %c0 to %{{ w }}_biased_rows step %c1 {
        %padding = arith.constant 0.0 : f32
        %offsets = vector.transfer_read %{{ w }}_bias[%expert, %column], %padding : memref<?x?xf32>, vector<32xf32>
        %products = vector.load %{{ w }}_tile[%i, %c0] : {{ tile }}, vector<32xf32>
        %sums = arith.addf %products, %offsets : vector<32xf32>
        vector.store %sums, %{{ w }}_tile[%i, %c0] : {{ tile }}, vector<32xf32>
      }
{% endif %}
{% endmacro %}

{# Multiplies by gate and up, and encodes each row's activation as its group %pair, from the row %first on. #}
{% macro gate_and_up() %}
      %column = arith.muli %pair, %c32 : index
      %up_length = arith.select %gated, %length, %c0 : index
      {{ multiply("gate", "%c0") }}
      {{ multiply("up", "%up_first_row", length="%up_length") }}
      {{ add_bias("gate") }}
      {{ add_bias("up") }}
      scf.for %i = %c0 to %length step %c1 {
        %place = arith.addi %first, %i : index
        %gate = vector.load %gate_tile[%i, %c0] : {{ tile }}, vector<32xf32>
        %up = vector.load %up_tile[%i, %c0] : {{ tile }}, vector<32xf32>
        {{ m.activated("%column", 32) }}
        {{ encode.store_group("%hidden", "%place", "%pair") }}
      }
{% endmacro %}
