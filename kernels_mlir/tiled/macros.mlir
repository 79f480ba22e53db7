{# Shorthand for hand-written dispatches. #}

{# Declares a dispatch whose caller gives its two-dimensional grid. Workgroups run with x fastest. #}
{% macro export(name) %}
  stream.executable.export public @{{ name }} workgroups(%x: index, %y: index) -> (index, index, index) {
    %z = arith.constant 1 : index
    stream.return %x, %y, %z : index, index, index
  }
{% endmacro %}

{# Views the argument %name_binding as the memref %name. #}
{% macro bind(name, type, dynamic_sizes) %}
      %{{ name }} = stream.binding.subspan %{{ name }}_binding[%c0] : !stream.binding -> {{ type }}{{ "{" ~ dynamic_sizes ~ "}" }}
{% endmacro %}

{# Loads an index that an earlier dispatch of this module wrote, and that is therefore in range. #}
{% macro load_index(name, element, type) %}
      {{ name }}_i32 = memref.load {{ element }} : {{ type }}
      {{ name }} = arith.index_cast {{ name }}_i32 : i32 to index
{% endmacro %}

{% macro store_index(name, element, type) %}
      {{ name }}_stored = arith.index_cast {{ name }} : index to i32
      memref.store {{ name }}_stored, {{ element }} : {{ type }}
{% endmacro %}

{# Defines the range from `first` up to `end`: the share of `total` items that a `workgroup` takes, if all take `each`. #}
{% macro share_of(first, end, workgroup, each, total) %}
      {{ first }} = arith.muli {{ workgroup }}, {{ each }} : index
      {{ end }}_of_full_share = arith.addi {{ first }}, {{ each }} : index
      {{ end }} = arith.minui {{ end }}_of_full_share, {{ total }} : index
{% endmacro %}

{# Stores a vector of `size` f32s in rows of this `width`, which it may overhang. Masked access is slow on some CPUs. #}
{% macro store_within(values, size, rows, row, column, width) %}
          {{ values }}_end = arith.addi {{ column }}, %c{{ size }} : index
          {{ values }}_fits = arith.cmpi ule, {{ values }}_end, {{ width }} : index
          scf.if {{ values }}_fits {
            vector.store {{ values }}, {{ rows }}[{{ row }}, {{ column }}] : memref<?x?xf32>, vector<{{ size }}xf32>
          } else {
            vector.transfer_write {{ values }}, {{ rows }}[{{ row }}, {{ column }}] : vector<{{ size }}xf32>, memref<?x?xf32>
          }
{% endmacro %}

{# Calls a microkernel. Each of the `buffers` reaches C as a pointer and an offset, without strides. #}
{% macro microkernel(buffers) %}
fn_def_attrs {hal.import.bitcode = true} strided_dims([{{ (["[]"] * buffers) | join(", ") }}]) -> i32{% endmacro %}

{# Defines `x` and `y`: a workgroup's place in the grid. In a model, that is one whose share of the axis `spread`, and so of
   the `binding`, is on the worker's own shard. #}
{% macro place_in_grid(x, y, binding, spread, in_model) %}
{% if in_model %}
      %own_x = stream.dispatch.workgroup.id[0] : index
      %own_y = stream.dispatch.workgroup.id[1] : index
      %grid_x = stream.dispatch.workgroup.count[0] : index
      %grid_y = stream.dispatch.workgroup.count[1] : index
      %own_row = arith.muli %own_y, %grid_x : index
      %own_place = arith.addi %own_row, %own_x : index
      %spread_memory = stream.binding.subspan %{{ binding }}_binding[%c0] : !stream.binding -> memref<1xi16>
      %claimed = iree_codegen.ukernel.generic "ktiree_claim" ins(%spread_memory : memref<1xi16>)
          (%own_place, {{ "%grid_y, %grid_x, %c1" if spread == "x" else "%c1, %grid_y, %grid_x" }} : index, index, index, index)
          fn_def_attrs {hal.import.bitcode = true, hal.import.fields = ["processor_id"]} strided_dims([[]]) -> i32
      %claimed_place = arith.index_castui %claimed : i32 to index
      {{ x }} = arith.remui %claimed_place, %grid_x : index
      {{ y }} = arith.divui %claimed_place, %grid_x : index
{% else %}
      {{ x }} = stream.dispatch.workgroup.id[0] : index
      {{ y }} = stream.dispatch.workgroup.id[1] : index
{% endif %}
{% endmacro %}

{# The most slots that one workgroup multiplies: a multiple of the integer tiles' heights, whose
   gate and up results fit IREE's 32 KiB of stack. #}
{% set run_length = 96 %}
