{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/encode.mlir" as encode %}
// A mixer's output gate: heads of whole groups are multiplied by the sigmoid of their %gates, or by the SiLU.
// Unless %norm_size is 0, each head is normalized first. A workgroup takes some heads.
{% set rows = "memref<?x?xf32>" %}
{% for name, encodes in [("gate_heads", false), ("gate_and_encode", true)] if target.tuned or not encodes %}
stream.executable private @{{ name }}_rows {
  {{ t.export(name) }}
  builtin.module {
    func.func @{{ name }}(%x_binding: !stream.binding, %gates_binding: !stream.binding, %norm_weight_binding: !stream.binding,
        %norm_size: index, %epsilon: f32, %is_silu: i1, %T: index, %H: index, %D: index, %each: index,
        {{ "%width: index, %stride: index, %encoded_binding" if encodes else "%y_binding" }}: !stream.binding) {
      {{ m.indices(0, 1, 32) }}
      %all_rows = arith.muli %T, %H : index
      {{ t.bind("x", rows, "%all_rows, %D") }}
      {{ t.bind("gates", rows, "%all_rows, %D") }}
      {{ t.bind("norm_weight", "memref<?xf32>", "%norm_size") }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%T, %stride") if encodes else t.bind("y", rows, "%all_rows, %D") }}
      %has_norm = arith.cmpi ne, %norm_size, %c0 : index
      %zeros = arith.constant dense<0.0> : vector<32xf32>
      %workgroup = stream.dispatch.workgroup.id[0] : index
      {{ t.share_of("%first_row", "%end_row", "%workgroup", "%each", "%all_rows") }}
      scf.for %row = %first_row to %end_row step %c1 {
        %squares = scf.for %channel = %c0 to %norm_size step %c32 iter_args(%so_far = %zeros) -> vector<32xf32> {
          %some = vector.load %x[%row, %channel] : {{ rows }}, vector<32xf32>
          %next = vector.fma %some, %some, %so_far : vector<32xf32>
          scf.yield %next : vector<32xf32>
        }
        {{ m.folded("%square_sum", "%squares", 32) }}
        {{ m.inverse_rms("%factor", "%square_sum", "%D") }}
        %factors = vector.broadcast %factor : f32 to vector<32xf32>
        scf.for %channel = %c0 to %D step %c32 {
          %some = vector.load %x[%row, %channel] : {{ rows }}, vector<32xf32>
          %normed = scf.if %has_norm -> vector<32xf32> {
            %weights = vector.load %norm_weight[%channel] : memref<?xf32>, vector<32xf32>
            %unit = arith.mulf %some, %factors : vector<32xf32>
            %weighted = arith.mulf %unit, %weights : vector<32xf32>
            scf.yield %weighted : vector<32xf32>
          } else {
            scf.yield %some : vector<32xf32>
          }
          %gate = vector.load %gates[%row, %channel] : {{ rows }}, vector<32xf32>
          %share = ktiree.elementwise @sigmoid(%gate) : vector<32xf32>
          %silu = arith.mulf %gate, %share : vector<32xf32>
          %opening = arith.select %is_silu, %silu, %share : vector<32xf32>
          %result = arith.mulf %normed, %opening : vector<32xf32>
{% if encodes %}
          %token = arith.divui %row, %H : index
          %head = arith.remui %row, %H : index
          %head_start = arith.muli %head, %D : index
          %column = arith.addi %head_start, %channel : index
          %group = arith.divui %column, %c32 : index
          {{ encode.store_group("%result", "%token", "%group") }}
{% else %}
          vector.store %result, %y[%row, %channel] : {{ rows }}, vector<32xf32>
{% endif %}
        }
      }
      return
    }
  }
}

util.func private @{{ name }}(%x: !rows, %gates: !rows, %D: index, %is_silu: i1, %norm_weight: !vector, %norm_size: index,
    %epsilon: f32{{ ", %width: index" if encodes }}) -> {{ "!encoded" if encodes else "!rows" }} {
  {{ m.indices(1, 32, 512) }}
  {{ m.sizes("%x", "!rows", "T columns") }}
  {{ m.sizes("%gates", "!rows", "gate_rows gate_columns") }}
  {{ m.sizes("%norm_weight", "!vector", "weight_size") }}
  %H = arith.divui %columns, %D : index
  %all_rows = arith.muli %T, %H : index
  %each = arith.ceildivui %all_rows, %c512 : index
  %workgroups = arith.ceildivui %all_rows, %each : index
{% if encodes %}
  %groups = arith.divui %columns, %c32 : index
  %stride = util.call @row_stride(%groups, %width) : (index, index) -> index
{% endif %}
  %y = flow.dispatch @{{ name }}_rows::@{{ name }}[%workgroups, %c1](%x, %gates, %norm_weight, %norm_size, %epsilon, %is_silu,
      %T, %H, %D, %each{{ ", %width, %stride" if encodes }})
      : (!rows{%T, %columns}, !rows{%gate_rows, %gate_columns}, !vector{%weight_size}, index, f32, i1{{ ", index" * (6 if encodes else 4) }})
      -> {{ "!encoded{%T, %stride}" if encodes else "!rows{%T, %columns}" }}
  util.return %y : {{ "!encoded" if encodes else "!rows" }}
}
{% endfor %}
