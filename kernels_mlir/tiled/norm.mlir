{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/encode.mlir" as encode %}
// @add_residual, @rms_norm and @encode in one dispatch, for rows of whole groups. A workgroup takes one row.
{% set rows = "memref<?x?xf32>" %}
{% set kinds = [("normalize", false), ("add_and_normalize", true)] %}

stream.executable private @norms {
{% for name, adds in kinds %}
  {{ t.export(name) }}
{% endfor %}
  builtin.module {
{% for name, adds in kinds %}
    func.func @{{ name }}({{ "%residual_binding: !stream.binding, %update_binding: !stream.binding, %multiplier: f32" if adds else "%x_binding: !stream.binding" }},
        %norm_weight_binding: !stream.binding, %epsilon: f32, %T: index, %H: index, %width: index, %stride: index,
        {{ "%x_binding: !stream.binding, " if adds else "" }}%normed_binding: !stream.binding, %encoded_binding: !stream.binding) {
      {{ m.indices(0, 32) }}
{% for each in ["x", "normed"] + (["residual", "update"] if adds else []) %}
      {{ t.bind(each, rows, "%T, %H") }}
{% endfor %}
      {{ t.bind("norm_weight", "memref<?xf32>", "%H") }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%T, %stride") }}
      %row = stream.dispatch.workgroup.id[0] : index
      %zeros = arith.constant dense<0.0> : vector<32xf32>
      %squares = scf.for %column = %c0 to %H step %c32 iter_args(%so_far = %zeros) -> vector<32xf32> {
{% if adds %}
        %old = vector.load %residual[%row, %column] : {{ rows }}, vector<32xf32>
        %new = vector.load %update[%row, %column] : {{ rows }}, vector<32xf32>
        %multipliers = vector.broadcast %multiplier : f32 to vector<32xf32>
        %values = vector.fma %new, %multipliers, %old : vector<32xf32>
        vector.store %values, %x[%row, %column] : {{ rows }}, vector<32xf32>
{% else %}
        %values = vector.load %x[%row, %column] : {{ rows }}, vector<32xf32>
{% endif %}
        %next = vector.fma %values, %values, %so_far : vector<32xf32>
        scf.yield %next : vector<32xf32>
      }
      {{ m.folded("%sum", "%squares", 32) }}
      {{ m.inverse_rms("%factor", "%sum") }}
      %factors = vector.broadcast %factor : f32 to vector<32xf32>
      scf.for %column = %c0 to %H step %c32 {
        %values = vector.load %x[%row, %column] : {{ rows }}, vector<32xf32>
        %weights = vector.load %norm_weight[%column] : memref<?xf32>, vector<32xf32>
        %unit = arith.mulf %values, %factors : vector<32xf32>
        %result = arith.mulf %unit, %weights : vector<32xf32>
        vector.store %result, %normed[%row, %column] : {{ rows }}, vector<32xf32>
        %group = arith.divui %column, %c32 : index
        {{ encode.store_group("%result", "%row", "%group") }}
      }
      return
    }
{% endfor %}
  }
}

{% for name, adds in kinds %}
util.func private @{{ name }}(%x: !rows, {{ "%update: !rows, %multiplier: f32, " if adds else "" }}%norm_weight: !vector, %epsilon: f32, %width: index)
    -> (!rows, !rows, !encoded) {
  {{ m.indices(1, 32) }}
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.sizes("%update", "!rows", "update_rows update_columns") if adds else "" }}
  {{ m.sizes("%norm_weight", "!vector", "weight_size") }}
  %groups = arith.divui %H, %c32 : index
  %stride = util.call @row_stride(%groups, %width) : (index, index) -> index
  {{ "%sum, " if adds else "" }}%normed, %encoded = flow.dispatch @norms::@{{ name }}[%T, %c1](
      %x, {{ "%update, %multiplier, " if adds else "" }}%norm_weight, %epsilon, %T, %H, %width, %stride)
      : (!rows{%T, %H}, {{ "!rows{%update_rows, %update_columns}, f32, " if adds else "" }}!vector{%weight_size}, f32, index, index, index, index)
      -> ({{ "!rows{%T, %H}, " if adds else "" }}!rows{%T, %H}, !encoded{%T, %stride})
  util.return {{ "%sum" if adds else "%x" }}, %normed, %encoded : !rows, !rows, !encoded
}
{% endfor %}

// Float rows of whole groups are already what f32 weights read.
util.func private @as_encoded(%x: !rows, %H: index) -> !encoded {
  {{ m.sizes("%x", "!rows", "T") }}
  %bits = flow.tensor.bitcast %x : !rows{%T, %H} -> !encoded{%T, %H}
  util.return %bits : !encoded
}
