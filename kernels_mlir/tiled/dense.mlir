{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/encode.mlir" as encode %}
{% import "tiled/weight_macros.mlir" as weight %}
// Matmuls that every row takes part in, and that therefore need no sort. A workgroup multiplies one run of
// consecutive rows by 32 outputs.
{% set input_parameters = "%input_binding: !stream.binding, %input_rows: index, %stride: index, %T: index, %each: index" %}
{% set input_operands = "%input, %input_rows, %stride, %T, %each" %}
{% set input_types = "!encoded{%input_rows, %stride}, index, index, index, index" %}

{# Loops over this workgroup's rows, defining %i and the row's %place. #}
{% macro each_row() %}
      scf.for %i = %c0 to %length step %c1 {
        %place = arith.addi %first, %i : index
        {{ caller() }}
      }
{% endmacro %}

{% macro open_run(x, w) %}
      {{ m.indices(0, 1, 2, 16, 32) }}
      {{ t.bind("input", "memref<?x?xi32>", "%input_rows, %stride") }}
      {{ t.place_in_grid(x, "%run", w ~ "_codes", "x", in_model is defined) }}
      {{ t.share_of("%first", "%end", "%run", "%each", "%T") }}
      %length = arith.subi %end, %first : index
      %sources = memref.alloca() : {{ weight.sources }}
      {% call each_row() %}{{ t.store_index("%place", "%sources[%i]", weight.sources) }}{% endcall %}
{% endmacro %}

{# Cuts %T rows into %R runs of %each, which are about equal and fill whole tiles. #}
{% macro cut_into_runs() %}
  {{ m.sizes("%input", "!encoded", "input_rows stride") }}
  %longest_run = arith.constant {{ t.run_length }} : index
  %tile_rows = arith.constant 8 : index
  %fewest_runs = arith.ceildivui %T, %longest_run : index
  %even_run = arith.ceildivui %T, %fewest_runs : index
  %run_tiles = arith.ceildivui %even_run, %tile_rows : index
  %each = arith.muli %run_tiles, %tile_rows : index
  %R = arith.ceildivui %T, %each : index
{% endmacro %}

{% for name, encodes in [("multiply", false), ("multiply_and_encode", true)] %}
stream.executable private @dense_{{ name }} {
  {{ t.export(name) }}
  builtin.module {
    func.func @{{ name }}({{ input_parameters }}, {{ weight.parameters("w") }},
        %part_words: index, %part_steps: index, %pitch: index, %width: index, %columns: index, %y_binding: !stream.binding) {
      {{ open_run("%workgroup", "w") }}
      %pairs = arith.divui %w_panels, %c2 : index
      %part = arith.divui %workgroup, %pairs : index
      %pair = arith.remui %workgroup, %pairs : index
      %panel = arith.muli %pair, %c2 : index
      %is_sliced = arith.cmpi ult, %part_steps, %w_steps : index
      %expert = arith.select %is_sliced, %c0, %part : index
      %slice = arith.select %is_sliced, %part, %c0 : index
      {{ t.share_of("%first_step", "%end_step", "%slice", "%part_steps", "%w_steps") }}
      %depth = arith.subi %end_step, %first_step : index
      %first_word = arith.muli %part, %part_words : index
      %part_column = arith.muli %part, %pitch : index
      %own_column = arith.muli %pair, %c32 : index
      %column = arith.addi %part_column, %own_column : index
{% if encodes %}
      %encoded = stream.binding.subspan %y_binding[%c0] : !stream.binding -> memref<?x?xi32>{%T, %columns}
      %group = arith.divui %column, %c32 : index
{% else %}
      {{ t.bind("y", "memref<?x?xf32>", "%T, %columns") }}
      %second_line = arith.addi %column, %c16 : index
      {% call each_row() %}
        memref.prefetch %y[%place, %column], write, locality<2>, data : memref<?x?xf32>
        memref.prefetch %y[%place, %second_line], write, locality<2>, data : memref<?x?xf32>
      {% endcall %}
{% endif %}
      {{ weight.multiply("w", "%c0", "%first_word", "%first_step") }}
      {% call each_row() %}
        %values = vector.load %w_tile[%i, %c0] : {{ weight.tile }}, vector<32xf32>
        {{ encode.store_group("%values", "%place", "%group") if encodes else t.store_within("%values", 32, "%y", "%place", "%column", "%columns") }}
      {% endcall %}
      return
    }
  }
}

// Cuts each row into %parts, and gives each part's product %pitch columns. With several, those are whole groups.
// A part meets its own matrix of a stack or, of a single f32 matrix, its own slice of the inputs.
{% if encodes %}
// The result is encoded, %width words wide.
{% endif %}
util.func private @{{ name }}(%input: !encoded, {{ m.weight_arguments("w") }}, %parts: index, %part_inputs: index, %pitch: index
    {{- ", %width: index" if encodes }}) -> {{ "!encoded" if encodes else "!rows" }} {
  {{ m.indices(1, 2, 32) }}
  {{ m.sizes("%input", "!encoded", "T") }}
  {{ cut_into_runs() }}
  {{ weight.sizes("w") }}
  %input_width = util.call @encoded_width(%w_layout) : (index) -> index
  %part_groups = arith.ceildivui %part_inputs, %c32 : index
  {{ encode.pitch("%input_pitch", "%input_width") }}
  %part_words = arith.muli %part_groups, %input_pitch : index
  %is_sliced = arith.cmpi ugt, %parts, %w_experts : index
  %part_steps = arith.select %is_sliced, %part_inputs, %w_steps : index
  %pairs = arith.divui %w_panels, %c2 : index
  %all_pairs = arith.muli %pairs, %parts : index
{% if encodes %}
  %columns = util.call @row_stride(%all_pairs, %width) : (index, index) -> index
{% else %}
  %width = arith.constant 0 : index
  %columns = arith.muli %parts, %pitch : index
{% endif %}
  %y = flow.dispatch @dense_{{ name }}::@{{ name }}[%all_pairs, %R]({{ input_operands }}, {{ weight.operands("w") }},
      %part_words, %part_steps, %pitch, %width, %columns)
      : ({{ input_types }}, {{ weight.types("w") }}, index, index, index, index, index) -> {{ "!encoded" if encodes else "!rows" }}{%T, %columns}
  util.return %y : {{ "!encoded" if encodes else "!rows" }}
}
{% endfor %}

stream.executable private @dense_gating {
  {{ t.export("dense_gate_up") }}
  builtin.module {
    func.func @dense_gate_up({{ input_parameters }}, {{ weight.parameters("gate") }}, {{ weight.parameters("up") }},
        %up_first_row: index, {{ m.activation_arguments }}, %width: index, %hidden_stride: index
        {{- weight.bias_parameters("gate", "up") }}, %encoded_binding: !stream.binding) {
      {{ open_run("%pair", "gate") }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%T, %hidden_stride") }}
      %expert = arith.constant 0 : index
      %panel = arith.muli %pair, %c2 : index
      {{ weight.gate_and_up() }}
      return
    }
  }
}

util.func private @dense_linear(%x: !rows, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ m.indices(0, 1) }}
  %input, %unused = util.call @encode(%x, %c0, %w_layout, %w_layout) : (!rows, index, index, index) -> (!encoded, index)
  %y = util.call @multiply(%input, {{ m.weight("w") }}, %c1, %c0, %N) : (!encoded, {{ m.weight_types }}, index, index, index) -> !rows
  util.return %y : !rows
}

// Down's bias is left to the caller.
util.func private @encoded_mlp(%input: !encoded, %up_first_row: index, %H: index, {{ m.ffn_arguments }}) -> !rows {
  {{ m.indices(0, 1, 2) }}
  {{ m.sizes("%input", "!encoded", "both_rows") }}
  %T = arith.subi %both_rows, %up_first_row : index
  {{ cut_into_runs() }}
  {{ weight.sizes("gate") }}
  {{ weight.sizes("up") }}
  {{ weight.bias_sizes("gate", "up") }}
  %pairs = arith.divui %gate_panels, %c2 : index
  %width = util.call @hidden_width(%down_layout) : (index) -> index
  %hidden_stride = util.call @row_stride(%pairs, %width) : (index, index) -> index
  %hidden = flow.dispatch @dense_gating::@dense_gate_up[%pairs, %R]({{ input_operands }},
      {{ weight.operands("gate") }}, {{ weight.operands("up") }}, %up_first_row, {{ m.activation }}, %width, %hidden_stride
      {{- weight.bias_operands("gate", "up") }})
      : ({{ input_types }}, {{ weight.types("gate") }}, {{ weight.types("up") }}, index, {{ m.activation_types }}, index, index
      {{- weight.bias_types("gate", "up") }}) -> !encoded{%T, %hidden_stride}
  %finished = util.call @finish_hidden(%hidden, %pairs, %down_layout) : (!encoded, index, index) -> !encoded
  %y = util.call @multiply(%finished, {{ m.weight("down") }}, %c1, %c0, %H) : (!encoded, {{ m.weight_types }}, index, index, index) -> !rows
  util.return %y : !rows
}

util.func private @mlp(%x: !rows, {{ m.ffn_arguments }}) -> !rows {
  {{ m.sizes("%x", "!rows", "rows H") }}
  %T = arith.shrui %rows, %reordered : index
  %up_row = arith.muli %T, %reordered : index
  %input, %up_first_row = util.call @encode(%x, %up_row, %gate_layout, %up_layout) : (!rows, index, index, index) -> (!encoded, index)
  %y = util.call @encoded_mlp(%input, %up_first_row, %H, {{ m.ffn }}) : (!encoded, index, index, {{ m.ffn_types }}) -> !rows
  util.return %y : !rows
}
