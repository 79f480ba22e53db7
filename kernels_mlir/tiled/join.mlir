{# The second dispatch of the attention function `name`. It is called `join`, and `encodes` its result or not. #}
{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/encode.mlir" as encode %}
{% import "tiled/segments.mlir" as segments %}
{% set joined = "memref<4096xf32>" %}
stream.executable private @joining_for_{{ name }} {
  {{ t.export(join) }}
  builtin.module {
    // Folds what is left of some queries' slots, and divides by their totals.
    func.func @{{ join }}(%sums_binding: !stream.binding, %states_binding: !stream.binding, %extents_binding: !stream.binding,
        %all_rows: index, %each: index, %slots: index, %width: index, %V: index,
        {{ "%sinks_binding: !stream.binding, %heads: index," if has_sinks }}
        {{ "%T: index, %H: index, %encoded_width: index, %stride: index, %encoded_binding" if encodes else "%y_binding" }}: !stream.binding,
        %lse_binding: !stream.binding) {
      {{ m.indices(0, 1, 16, 32) }}
      {{ segments.bind_slots() }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%T, %stride") if encodes else t.bind("y", "memref<?x?xf32>", "%all_rows, %V") }}
      {{ t.bind("lse", "memref<?xf32>", "%all_rows") }}
      {{ t.bind("sinks", "memref<?xf32>", "%heads") if has_sinks }}
      %joined = memref.alloca() alignment = 64 : {{ joined }}
      %workgroup = stream.dispatch.workgroup.id[0] : index
      {{ t.share_of("%first_row", "%end_row", "%workgroup", "%each", "%all_rows") }}
      scf.for %row = %first_row to %end_row step %c1 {
        {{ t.load_index("%extent", "%extents[%row]", "memref<?xi32>") }}
        scf.for %channel = %c0 to %width step %c16 {
          %sum = vector.load %sums[%c0, %row, %channel] : memref<?x?x?xf32>, vector<16xf32>
          vector.store %sum, %joined[%channel] : {{ joined }}, vector<16xf32>
        }
        %first_maximum = memref.load %states[%c0, %row, %c0] : memref<?x?x2xf32>
        %first_total = memref.load %states[%c0, %row, %c1] : memref<?x?x2xf32>
        %last_maximum, %last_total = scf.for %slot = %c1 to %extent step %c1
            iter_args(%earlier_maximum = %first_maximum, %earlier_total = %first_total) -> (f32, f32) {
          %maximum = memref.load %states[%slot, %row, %c0] : memref<?x?x2xf32>
          %total = memref.load %states[%slot, %row, %c1] : memref<?x?x2xf32>
          {{ segments.fold("%joined[%channel]", joined) }}
          scf.yield %peak, %new_total : f32, f32
        }
        %ln_2 = arith.constant 0.69314718056 : f32
        %natural_peak = arith.mulf %last_maximum, %ln_2 : f32
        {{ m.log_sum("%logarithm", "%last_total", "%natural_peak") }}
        memref.store %logarithm, %lse[%row] : memref<?xf32>
{% if has_sinks %}
        %own_head = arith.remui %row, %heads : index
        %sink = memref.load %sinks[%own_head] : memref<?xf32>
        {{ m.with_sink("%divisor", "%last_total", "%natural_peak") }}
{% else %}
        {{ m.nonzero("%divisor", "%last_total") }}
{% endif %}
        %one = arith.constant 1.0 : f32
        %share = arith.divf %one, %divisor : f32
{% set size = 32 if encodes else 16 %}
        %shares = vector.broadcast %share : f32 to vector<{{ size }}xf32>
        scf.for %channel = %c0 to %V step %c{{ size }} {
          %sum = vector.load %joined[%channel] : {{ joined }}, vector<{{ size }}xf32>
          %mean = arith.mulf %sum, %shares : vector<{{ size }}xf32>
{% if encodes %}
          %token = arith.divui %row, %H : index
          %head = arith.remui %row, %H : index
          %head_start = arith.muli %head, %V : index
          %column = arith.addi %head_start, %channel : index
          %group = arith.divui %column, %c32 : index
          {{ encode.store_group("%mean", "%token", "%group", "%encoded_width") }}
{% else %}
          {{ t.store_within("%mean", 16, "%y", "%row", "%channel", "%V") }}
{% endif %}
        }
      }
      return
    }
  }
}
