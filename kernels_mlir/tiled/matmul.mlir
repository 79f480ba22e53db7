{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/encode.mlir" as encode %}
{% import "tiled/weight_macros.mlir" as weight %}
{% include "tiled/sort.mlir" %}
// Routed matmuls on microkernels. A workgroup multiplies one run of slots by 32 outputs of that run's expert.

{# What both matmul dispatches take first. #}
{% set run_operands = "%input, %order, %runs, %input_rows, %stride, %S, %R" %}
{% set run_types = "!encoded{%input_rows, %stride}, !order{%S}, !runs{%R}, index, index, index, index" %}
{% set run_parameters -%}
%input_binding: !stream.binding, %order_binding: !stream.binding, %runs_binding: !stream.binding,
        %input_rows: index, %stride: index, %S: index, %R: index{% endset %}

{# The !encoded result of an `operation` or, if a constant says so, `otherwise`. A branch would cut the command buffer. #}
{% macro only_if(condition, operation, otherwise) -%}
scf.if {{ condition }} -> !encoded {
    %done = {{ operation }}
    scf.yield %done : !encoded
  } else {
    scf.yield {{ otherwise }} : !encoded
  }
{% endmacro %}

{# Loops over this workgroup's slots, defining %i, %slot and its %place in the order. #}
{% macro each_slot() %}
      scf.for %i = %c0 to %length step %c1 {
        %place = arith.addi %first, %i : index
        {{ t.load_index("%slot", "%order[%place]", "memref<?xi32>") }}
        {{ caller() }}
      }
{% endmacro %}

{# Finds this workgroup's outputs, its run, and the input rows of that run: one for each place in the
   order, or else one for each %routes slots. With `by_place` "either", no routes stand for the former. #}
{% macro open_run(w, by_place) %}
      {{ m.indices(0, 1, 2, 32) }}
      {{ t.bind("input", "memref<?x?xi32>", "%input_rows, %stride") }}
      {{ t.bind("order", "memref<?xi32>", "%S") }}
      {{ t.bind("runs", "memref<?x3xi32>", "%R") }}
      {{ t.place_in_grid("%pair", "%run", w ~ "_codes", "x", in_model is defined) }}
      %panel = arith.muli %pair, %c2 : index
      {{ t.load_index("%expert", "%runs[%run, %c0]", "memref<?x3xi32>") }}
      {{ t.load_index("%first", "%runs[%run, %c1]", "memref<?x3xi32>") }}
      {{ t.load_index("%length", "%runs[%run, %c2]", "memref<?x3xi32>") }}
      %sources = memref.alloca() : {{ weight.sources }}
      {% call each_slot() %}
{% if by_place == "either" %}
        %is_sorted = arith.cmpi eq, %routes, %c0 : index
        %divisor = arith.maxui %routes, %c1 : index
        %token = arith.divui %slot, %divisor : index
        %source = arith.select %is_sorted, %place, %token : index
{% elif not by_place %}
        %source = arith.divui %slot, %routes : index
{% endif %}
        {{ t.store_index("%place" if by_place is true else "%source", "%sources[%i]", weight.sources) }}
      {% endcall %}
{% endmacro %}

stream.executable private @matmul {
  {{ t.export("encode") }}
  {{ t.export("gate_up") }}
  {{ t.export("project") }}
{% if has_rotated %}
  {{ t.export("encode_in_place") }}
{% endif %}
{% if target.loads_tiles %}
  {{ t.export("gather") }}
{% endif %}
  builtin.module {
    // A workgroup encodes one row. Rows from %each on have the second width, and wrap around the input.
    func.func @encode(%x_binding: !stream.binding, %T: index, %K: index, %first_width: index, %second_width: index,
                      %each: index, %rows: index, %stride: index, %encoded_binding: !stream.binding) {
      {{ m.indices(0, 32) }}
      {{ t.bind("x", "memref<?x?xf32>", "%T, %K") }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%rows, %stride") }}
      %row = stream.dispatch.workgroup.id[0] : index
      %token = arith.remui %row, %T : index
      %is_first = arith.cmpi ult, %row, %each : index
      %width = arith.select %is_first, %first_width, %second_width : index
      scf.for %column = %c0 to %K step %c32 {
        %column_end = arith.addi %column, %c32 : index
        %whole = arith.cmpi ule, %column_end, %K : index  // Masked access is slow on some CPUs.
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
      {{ encode.store_superblocks("%row", "%K", "%x", "%token") }}
      return
    }

{% if has_rotated %}
    func.func @encode_in_place(%encoded_binding: !stream.binding, %rows: index, %stride: index, %K: index, %width: index) {
      {{ m.indices(0, 32) }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%rows, %stride") }}
      %row = stream.dispatch.workgroup.id[0] : index
      {{ encode.store_superblocks("%row", "%K") }}
      return
    }
{% endif %}

{% if target.loads_tiles %}
    // Copies encoded rows into the order of their slots, once for gate and perhaps again for up.
    func.func @gather(%input_binding: !stream.binding, %order_binding: !stream.binding, %input_rows: index, %stride: index,
                      %S: index, %routes: index, %up_first_row: index, %rows: index, %sorted_binding: !stream.binding) {
      {{ m.indices(0, 1, 16) }}
      {{ t.bind("input", "memref<?x?xi32>", "%input_rows, %stride") }}
      {{ t.bind("order", "memref<?xi32>", "%S") }}
      {{ t.bind("sorted", "memref<?x?xi32>", "%rows, %stride") }}
      %row = stream.dispatch.workgroup.id[0] : index
      %place = arith.remui %row, %S : index
      %copy = arith.divui %row, %S : index
      %last_slot = arith.subi %S, %c1 : index
      %listed = memref.load %order[%place] : memref<?xi32>  // Skipped slots leave the last places unwritten.
      {{ m.clamped("%slot", "%listed", "%last_slot", "i32") }}
      %token = arith.divui %slot, %routes : index
      %first_row = arith.muli %copy, %up_first_row : index
      %source = arith.addi %first_row, %token : index
      scf.for %at = %c0 to %stride step %c16 {
        %words = vector.load %input[%source, %at] : memref<?x?xi32>, vector<16xi32>
        vector.store %words, %sorted[%row, %at] : memref<?x?xi32>, vector<16xi32>
      }
      return
    }
{% endif %}

    // Gate, up, the activation and its encoding for the down projection.
    func.func @gate_up({{ run_parameters }},
        {{ weight.parameters("gate") }},
        {{ weight.parameters("up") }},
        %routes: index, %up_first_row: index, {{ m.activation_arguments }}, %width: index, %hidden_stride: index
        {{- weight.bias_parameters("gate", "up") }}, %encoded_binding: !stream.binding) {
      {{ open_run("gate", by_place="either" if target.loads_tiles else false) }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%S, %hidden_stride") }}
      {{ weight.gate_and_up() }}
      return
    }

    func.func @project({{ run_parameters }},
        {{ weight.parameters("w") }},
        %N: index{{ weight.bias_parameters("w") }}, %y_binding: !stream.binding) {
      {{ open_run("w", by_place=true) }}
      {{ t.bind("y", "memref<?x?xf32>", "%S, %N") }}
      %column = arith.muli %pair, %c32 : index
      {{ m.indices(16) }}
      %second_line = arith.addi %column, %c16 : index
      {% call each_slot() %}
        memref.prefetch %y[%slot, %column], write, locality<2>, data : memref<?x?xf32>
        memref.prefetch %y[%slot, %second_line], write, locality<2>, data : memref<?x?xf32>
      {% endcall %}
      {{ weight.multiply("w", "%c0") }}
      {{ weight.add_bias("w") }}
      {% call each_slot() %}
        %values = vector.load %w_tile[%i, %c0] : {{ weight.tile }}, vector<32xf32>
        {{ t.store_within("%values", 32, "%y", "%slot", "%column", "%N") }}
      {% endcall %}
      return
    }
  }
}

util.func private @encoded_width(%layout: index) -> index {
  {{ encode.width_for("%width", "%layout") }}
  util.return %width : index
}

// The extra cache line keeps a tile's rows from all falling into the same cache sets.
util.func private @row_stride(%groups: index, %width: index) -> index {
  {{ m.indices(16) }}
  {{ encode.pitch("%pitch", "%width") }}
  %words = arith.muli %groups, %pitch : index
  %stride = arith.addi %words, %c16 : index
  util.return %stride : index
}

// Encodes %x for two weights, of which the second reads it from %second_input on: once if they agree in
// all, otherwise twice. Also returns the second's first row.
util.func private @encode(%x: !rows, %second_input: index, %first_layout: index, %second_layout: index) -> (!encoded, index) {
  {{ m.indices(0, 1, 32) }}
  {{ m.sizes("%x", "!rows", "T K") }}
  %first_width = util.call @encoded_width(%first_layout) : (index) -> index
  %second_width = util.call @encoded_width(%second_layout) : (index) -> index
  %agree = arith.cmpi eq, %first_width, %second_width : index
  %each = arith.subi %T, %second_input : index
  %second_row = arith.select %agree, %second_input, %each : index
  %rows = arith.addi %second_row, %each : index
  %groups = arith.ceildivui %K, %c32 : index
  %width = arith.maxui %first_width, %second_width : index
  %stride = util.call @row_stride(%groups, %width) : (index, index) -> index
  %encoded = flow.dispatch @matmul::@encode[%rows, %c1](%x, %T, %K, %first_width, %second_width, %each, %rows, %stride)
      : (!rows{%T, %K}, index, index, index, index, index, index, index) -> !encoded{%rows, %stride}
  util.return %encoded, %second_row : !encoded, index
}

// A workgroup of gate and up has too few outputs for a superblock, so for such a down it leaves floats.
util.func private @hidden_width(%down_layout: index) -> index {
  {{ m.indices(superblock_words, f32_words) }}
  %width = util.call @encoded_width(%down_layout) : (index) -> index
  %is_deferred = arith.cmpi eq, %width, %c{{ superblock_words }} : index
  %hidden_width = arith.select %is_deferred, %c{{ f32_words }}, %width : index
  util.return %hidden_width : index
}

// Encodes those. A model knows its layouts, and has the dispatch only where it is needed.
util.func private @finish_hidden(%hidden: !encoded, %groups: index, %down_layout: index) -> !encoded {
{% if has_rotated %}
  {{ m.indices(0, 1, 32, superblock_words) }}
  {{ m.sizes("%hidden", "!encoded", "rows stride") }}
  %width = util.call @encoded_width(%down_layout) : (index) -> index
  %is_deferred = arith.cmpi eq, %width, %c{{ superblock_words }} : index
  %workgroups = arith.select %is_deferred, %rows, %c0 : index
  %K = arith.muli %groups, %c32 : index
{% set finish %}flow.dispatch @matmul::@encode_in_place[%workgroups, %c1](%hidden, %rows, %stride, %K, %width)
      : (!encoded{%rows, %stride}, index, index, index, index) -> %hidden{%rows, %stride}{% endset %}
  %finished = {{ only_if("%is_deferred", finish, "%hidden") if in_model is defined else finish }}
  util.return %finished : !encoded
{% else %}
  util.return %hidden : !encoded
{% endif %}
}

{% if target.loads_tiles %}
util.func private @gather(%input: !encoded, %order: !order, %routes: index, %up_first_row: index) -> (!encoded, index) {
  {{ m.indices(0, 1) }}
  {{ m.sizes("%input", "!encoded", "input_rows stride") }}
  {{ m.sizes("%order", "!order", "S") }}
  %shared = arith.cmpi eq, %up_first_row, %c0 : index
  %second_row = arith.select %shared, %c0, %S : index
  %rows = arith.addi %second_row, %S : index
  %sorted = flow.dispatch @matmul::@gather[%rows, %c1](%input, %order, %input_rows, %stride, %S, %routes, %up_first_row, %rows)
      : (!encoded{%input_rows, %stride}, !order{%S}, index, index, index, index, index, index) -> !encoded{%rows, %stride}
  util.return %sorted, %second_row : !encoded, index
}
{% endif %}

{% macro run_sizes() %}
  {{ m.indices(1, 2) }}
  {{ m.sizes("%input", "!encoded", "input_rows stride") }}
  {{ m.sizes("%order", "!order", "S") }}
  {{ m.sizes("%runs", "!runs", "R") }}
{% endmacro %}

util.func private @project(%input: !encoded, %order: !order, %runs: !runs, {{ m.weight_arguments("w") }}, %N: index
    {{- ", %w_bias: !rows, %is_biased: i1" if has_biases }}) -> !rows {
  {{ run_sizes() }}
  {{ weight.sizes("w") }}
  {{ weight.bias_sizes("w") }}
  %pairs = arith.divui %w_panels, %c2 : index
  %y = flow.dispatch @matmul::@project[%pairs, %R]({{ run_operands }}, {{ weight.operands("w") }}, %N{{ weight.bias_operands("w") }})
      : ({{ run_types }},
         {{ weight.types("w") }}, index{{ weight.bias_types("w") }}) -> !rows{%S, %N}
  util.return %y : !rows
}

util.func private @linear(%x: !rows, %ids: !table, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ m.indices(0) }}
  {{ m.sizes("%w_codes", "!codes", "E") }}
  %input, %unused = util.call @encode(%x, %c0, %w_layout, %w_layout) : (!rows, index, index, index) -> (!encoded, index)
  %order, %runs = util.call @sort_slots(%ids, %E) : (!table, index) -> (!order, !runs)
  %false = arith.constant false
  %y = util.call @project(%input, %order, %runs, {{ m.weight("w") }}, %N{{ ", %x, %false" if has_biases }})
      : (!encoded, !order, !runs, {{ m.weight_types }}, index{{ ", !rows, i1" if has_biases }}) -> !rows
  util.return %y : !rows
}

util.func private @expert_outputs(%x: !rows, %ids: !table, {{ m.ffn_arguments }}) -> !rows {
  {{ m.sizes("%x", "!rows", "_ H") }}
  %routes, %up_row = util.call @input_rows(%ids, %reordered) : (!table, index) -> (index, index)
  %input, %up_first_row = util.call @encode(%x, %up_row, %gate_layout, %up_layout) : (!rows, index, index, index) -> (!encoded, index)
  {{ m.sizes("%gate_codes", "!codes", "E") }}
  %order, %runs = util.call @sort_slots(%ids, %E) : (!table, index) -> (!order, !runs)
  %false = arith.constant false
  %y = util.call @encoded_expert_outputs(%input, %up_first_row, %H, %ids, %order, %runs, %false, {{ m.ffn }})
      : (!encoded, index, index, !table, !order, !runs, i1, {{ m.ffn_types }}) -> !rows
  util.return %y : !rows
}

util.func private @encoded_expert_outputs({{ "%unsorted: !encoded, %unsorted_up_row" if target.loads_tiles else "%input: !encoded, %up_first_row" }}: index,
    %H: index, %ids: !table, %order: !order, %runs: !runs, %has_single_runs: i1, {{ m.ffn_arguments }}) -> !rows {
  {{ weight.sizes("gate") }}
  {{ weight.sizes("up") }}
  {{ weight.bias_sizes("gate", "up") }}
  {{ "%unsorted_routes" if target.loads_tiles else "%routes" }}, %unused = util.call @input_rows(%ids, %reordered) : (!table, index) -> (index, index)
{% if target.loads_tiles %}
  // A constant. Runs of one row never meet tiles.
  %input, %up_first_row, %routes = scf.if %has_single_runs -> (!encoded, index, index) {
    scf.yield %unsorted, %unsorted_up_row, %unsorted_routes : !encoded, index, index
  } else {
    %sorted, %sorted_up_row = util.call @gather(%unsorted, %order, %unsorted_routes, %unsorted_up_row) : (!encoded, !order, index, index) -> (!encoded, index)
    %none = arith.constant 0 : index
    scf.yield %sorted, %sorted_up_row, %none : !encoded, index, index
  }
{% endif %}
  {{ run_sizes() }}
  %pairs = arith.divui %gate_panels, %c2 : index
  %width = util.call @hidden_width(%down_layout) : (index) -> index
  %hidden_stride = util.call @row_stride(%pairs, %width) : (index, index) -> index
  %hidden = flow.dispatch @matmul::@gate_up[%pairs, %R]({{ run_operands }},
      {{ weight.operands("gate") }}, {{ weight.operands("up") }}, %routes, %up_first_row, {{ m.activation }}, %width, %hidden_stride
      {{- weight.bias_operands("gate", "up") }})
      : ({{ run_types }},
         {{ weight.types("gate") }},
         {{ weight.types("up") }}, index, index, {{ m.activation_types }}, index, index{{ weight.bias_types("gate", "up") }}) -> !encoded{%S, %hidden_stride}
  %finished = util.call @finish_hidden(%hidden, %pairs, %down_layout) : (!encoded, index, index) -> !encoded
  %y = util.call @project(%finished, %order, %runs, {{ m.weight("down") }}, %H{{ ", %down_bias, %is_biased" if has_biases }})
      : (!encoded, !order, !runs, {{ m.weight_types }}, index{{ ", !rows, i1" if has_biases }}) -> !rows
  util.return %y : !rows
}

{% include "tiled/dense.mlir" %}
