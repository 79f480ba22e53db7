{% import "common/macros.mlir" as m %}
{% import "tuned/macros.mlir" as t %}
{% import "tuned/encode.mlir" as encode %}
{% include "tuned/sort.mlir" %}
// Matmuls on microkernels. A workgroup multiplies one run of slots by 32 outputs of that run's expert.
!encoded = tensor<?x?xi32>
{% set tile = "memref<%dx32xf32>" % t.run_length %}
{% set sources = "memref<%dxi32>" % t.run_length %}

{# A packed weight at the call site, in the dispatch's signature, and the types of the former. #}
{% macro weight_sizes(w) %}
  {{ m.sizes("%" ~ w ~ "_codes", "!codes", "{0}_experts {0}_panels {0}_steps".format(w)) }}
  {{ m.sizes("%" ~ w ~ "_scales", "!scales", "{0}_scale_experts {0}_scale_panels {0}_groups".format(w)) }}
{% endmacro %}
{% macro weight_operands(w) %}{{ m.weight(w) }}, %{{ w }}_experts, %{{ w }}_panels, %{{ w }}_steps, %{{ w }}_groups{% endmacro %}
{% macro weight_parameters(w) -%}
%{{ w }}_codes_binding: !stream.binding, %{{ w }}_scales_binding: !stream.binding, %{{ w }}_layout: index,
        %{{ w }}_experts: index, %{{ w }}_panels: index, %{{ w }}_steps: index, %{{ w }}_groups: index{% endmacro %}
{% macro weight_types(w) -%}
!codes{%{{ w }}_experts, %{{ w }}_panels, %{{ w }}_steps}, !scales{%{{ w }}_scale_experts, %{{ w }}_scale_panels, %{{ w }}_groups},
         index, index, index, index, index{% endmacro %}

{# What both matmul dispatches take first. Slot s reads input row s / %routes. #}
{% set run_operands = "%input, %order, %runs, %input_rows, %stride, %routes, %S, %R" %}
{% set run_types = "!encoded{%input_rows, %stride}, !order{%S}, !runs{%R}, index, index, index, index, index" %}
{% set run_parameters -%}
%input_binding: !stream.binding, %order_binding: !stream.binding, %runs_binding: !stream.binding,
        %input_rows: index, %stride: index, %routes: index, %S: index, %R: index{% endset %}

{# Loops over this workgroup's slots, defining %i and %slot. #}
{% macro each_slot() %}
      scf.for %i = %c0 to %length step %c1 {
        %place = arith.addi %first, %i : index
        {{ t.load_index("%slot", "%order[%place]", "memref<?xi32>") }}
        {{ caller() }}
      }
{% endmacro %}

{# Finds this workgroup's outputs, its run, and the input rows of that run. #}
{% macro open_run() %}
      {{ m.indices(0, 1, 2, 32) }}
      {{ t.bind("input", "memref<?x?xi32>", "%input_rows, %stride") }}
      {{ t.bind("order", "memref<?xi32>", "%S") }}
      {{ t.bind("runs", "memref<?x3xi32>", "%R") }}
      %pair = stream.dispatch.workgroup.id[0] : index
      %run = stream.dispatch.workgroup.id[1] : index
      %panel = arith.muli %pair, %c2 : index
      {{ t.load_index("%expert", "%runs[%run, %c0]", "memref<?x3xi32>") }}
      {{ t.load_index("%first", "%runs[%run, %c1]", "memref<?x3xi32>") }}
      {{ t.load_index("%length", "%runs[%run, %c2]", "memref<?x3xi32>") }}
      %sources = memref.alloca() : {{ sources }}
      {% call each_slot() %}
        %source = arith.divui %slot, %routes : index
        {{ t.store_index("%source", "%sources[%i]", sources) }}
      {% endcall %}
{% endmacro %}

{# Defines %w_tile, the run times this workgroup's panels of `w`, reading the input from `first_row`. #}
{% macro multiply(w, first_row) %}
{% set codes, scales = "memref<16xi32, strided<[1], offset: ?>>", "memref<16xbf16, strided<[1], offset: ?>>" %}
{% set row = "memref<1x1xi32, strided<[?, 1], offset: ?>>" %}
      {{ t.bind(w ~ "_codes", "memref<?x?x?x16xi32>", "%{0}_experts, %{0}_panels, %{0}_steps".format(w)) }}
      {{ t.bind(w ~ "_scales", "memref<?x?x?x16xbf16>", "%{0}_experts, %{0}_panels, %{0}_groups".format(w)) }}
      %{{ w }}_first_codes = memref.subview %{{ w }}_codes[%expert, %panel, 0, 0] [1, 1, 1, 16] [1, 1, 1, 1]
          : memref<?x?x?x16xi32> to {{ codes }}
      %{{ w }}_first_scales = memref.subview %{{ w }}_scales[%expert, %panel, 0, 0] [1, 1, 1, 16] [1, 1, 1, 1]
          : memref<?x?x?x16xbf16> to {{ scales }}
      %{{ w }}_input = memref.subview %input[{{ first_row }}, 0] [1, 1] [1, 1] : memref<?x?xi32> to {{ row }}
      %{{ w }}_tile = memref.alloca() alignment = 64 : {{ tile }}
      %{{ w }}_status = iree_codegen.ukernel.generic "ktiree_matmul"
          ins(%{{ w }}_first_codes, %{{ w }}_first_scales, %{{ w }}_input, %sources : {{ codes }}, {{ scales }}, {{ row }}, {{ sources }})
          outs(%{{ w }}_tile : {{ tile }})
          (%{{ w }}_layout, %{{ w }}_steps, %{{ w }}_groups, %stride, %length : index, index, index, index, index)
          {{ t.microkernel(5) }}
{% endmacro %}

{# Defines %whole: whether 32 values from %column lie within `width`. Masked access is slow on some CPUs. #}
{% macro whole_group(width) %}
        %column_end = arith.addi %column, %c32 : index
        %whole = arith.cmpi ule, %column_end, {{ width }} : index
{% endmacro %}

stream.executable private @matmul {
  {{ t.export("encode") }}
  {{ t.export("gate_up") }}
  {{ t.export("project") }}
  builtin.module {
    // A workgroup encodes one row. Rows from %T on repeat the input in the second width.
    func.func @encode(%x_binding: !stream.binding, %T: index, %K: index, %first_width: index, %second_width: index,
                      %rows: index, %stride: index, %encoded_binding: !stream.binding) {
      {{ m.indices(0, 32) }}
      {{ t.bind("x", "memref<?x?xf32>", "%T, %K") }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%rows, %stride") }}
      %row = stream.dispatch.workgroup.id[0] : index
      %token = arith.remui %row, %T : index
      %is_first = arith.cmpi ult, %row, %T : index
      %width = arith.select %is_first, %first_width, %second_width : index
      scf.for %column = %c0 to %K step %c32 {
        {{ whole_group("%K") }}
        %values = scf.if %whole -> vector<32xf32> {
          %all = vector.load %x[%token, %column] : memref<?x?xf32>, vector<32xf32>
          scf.yield %all : vector<32xf32>
        } else {
          %zero = arith.constant 0.0 : f32
          %padded = vector.transfer_read %x[%token, %column], %zero : memref<?x?xf32>, vector<32xf32>
          scf.yield %padded : vector<32xf32>
        }
        %group = arith.divui %column, %c32 : index
        {{ encode.store_group("%values", "%row", "%group") }}
      }
      return
    }

    // Gate, up, the activation and its encoding for the down projection.
    func.func @gate_up({{ run_parameters }},
        {{ weight_parameters("gate") }},
        {{ weight_parameters("up") }},
        %up_first_row: index, %limit: f32, %width: index, %hidden_stride: index, %encoded_binding: !stream.binding) {
      {{ open_run() }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%S, %hidden_stride") }}
      {{ multiply("gate", "%c0") }}
      {{ multiply("up", "%up_first_row") }}
      %cap = vector.broadcast %limit : f32 to vector<32xf32>
      {% call each_slot() %}
        %gate = vector.load %gate_tile[%i, %c0] : {{ tile }}, vector<32xf32>
        %up = vector.load %up_tile[%i, %c0] : {{ tile }}, vector<32xf32>
        {{ m.swiglu("vector<32xf32>", "%cap") }}
        {{ encode.store_group("%hidden", "%slot", "%pair") }}
      {% endcall %}
      return
    }

    func.func @project({{ run_parameters }},
        {{ weight_parameters("w") }},
        %N: index, %y_binding: !stream.binding) {
      {{ open_run() }}
      {{ t.bind("y", "memref<?x?xf32>", "%S, %N") }}
      {{ multiply("w", "%c0") }}
      %column = arith.muli %pair, %c32 : index
      {{ whole_group("%N") }}
      {% call each_slot() %}
        %values = vector.load %w_tile[%i, %c0] : {{ tile }}, vector<32xf32>
        scf.if %whole {
          vector.store %values, %y[%slot, %column] : memref<?x?xf32>, vector<32xf32>
        } else {
          vector.transfer_write %values, %y[%slot, %column] : vector<32xf32>, memref<?x?xf32>
        }
      {% endcall %}
      return
    }
  }
}

util.func private @encoded_width(%layout: index) -> index {
  {{ encode.width_for("%width", "%layout") }}
  util.return %width : index
}

// Encodes %x for two weights: once if they agree, otherwise twice. Also returns the second's first row.
util.func private @encode(%x: !rows, %first_layout: index, %second_layout: index) -> (!encoded, index) {
  {{ m.indices(0, 1, 32) }}
  {{ m.sizes("%x", "!rows", "T K") }}
  %first_width = util.call @encoded_width(%first_layout) : (index) -> index
  %second_width = util.call @encoded_width(%second_layout) : (index) -> index
  %agree = arith.cmpi eq, %first_width, %second_width : index
  %second_row = arith.select %agree, %c0, %T : index
  %rows = arith.addi %second_row, %T : index
  %groups = arith.ceildivui %K, %c32 : index
  %width = arith.maxui %first_width, %second_width : index
  %stride = arith.muli %groups, %width : index
  %encoded = flow.dispatch @matmul::@encode[%rows, %c1](%x, %T, %K, %first_width, %second_width, %rows, %stride)
      : (!rows{%T, %K}, index, index, index, index, index, index) -> !encoded{%rows, %stride}
  util.return %encoded, %second_row : !encoded, index
}

{% macro run_sizes() %}
  {{ m.indices(1, 2) }}
  {{ m.sizes("%input", "!encoded", "input_rows stride") }}
  {{ m.sizes("%order", "!order", "S") }}
  {{ m.sizes("%runs", "!runs", "R") }}
{% endmacro %}

util.func private @project(%input: !encoded, %order: !order, %runs: !runs, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ run_sizes() }}
  {{ weight_sizes("w") }}
  %routes = arith.constant 1 : index
  %pairs = arith.divui %w_panels, %c2 : index
  %y = flow.dispatch @matmul::@project[%pairs, %R]({{ run_operands }}, {{ weight_operands("w") }}, %N)
      : ({{ run_types }},
         {{ weight_types("w") }}, index) -> !rows{%S, %N}
  util.return %y : !rows
}

util.func private @linear(%x: !rows, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "T") }}
  %ids = util.call @single_expert(%T) : (index) -> !table
  %order, %runs = util.call @sort_slots(%ids, %c1) : (!table, index) -> (!order, !runs)
  %input, %unused = util.call @encode(%x, %w_layout, %w_layout) : (!rows, index, index) -> (!encoded, index)
  %y = util.call @project(%input, %order, %runs, {{ m.weight("w") }}, %N)
      : (!encoded, !order, !runs, {{ m.weight_types }}, index) -> !rows
  util.return %y : !rows
}

util.func private @expert_outputs(%x: !rows, %ids: !table, {{ m.ffn_arguments }}) -> !rows {
  {{ m.sizes("%x", "!rows", "_ H") }}
  {{ m.sizes("%ids", "!table", "_ routes") }}
  {{ weight_sizes("gate") }}
  {{ weight_sizes("up") }}
  %order, %runs = util.call @sort_slots(%ids, %gate_experts) : (!table, index) -> (!order, !runs)
  %input, %up_first_row = util.call @encode(%x, %gate_layout, %up_layout) : (!rows, index, index) -> (!encoded, index)
  {{ run_sizes() }}
  %pairs = arith.divui %gate_panels, %c2 : index
  %width = util.call @encoded_width(%down_layout) : (index) -> index
  %hidden_stride = arith.muli %pairs, %width : index
  %hidden = flow.dispatch @matmul::@gate_up[%pairs, %R]({{ run_operands }},
      {{ weight_operands("gate") }}, {{ weight_operands("up") }}, %up_first_row, %limit, %width, %hidden_stride)
      : ({{ run_types }},
         {{ weight_types("gate") }},
         {{ weight_types("up") }}, index, f32, index, index) -> !encoded{%S, %hidden_stride}
  %y = util.call @project(%hidden, %order, %runs, {{ m.weight("down") }}, %H)
      : (!encoded, !order, !runs, {{ m.weight_types }}, index) -> !rows
  util.return %y : !rows
}
