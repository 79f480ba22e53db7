{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// An activation that is not fused into a matmul. IREE would not vectorize the choice among them.
stream.executable private @activating {
  {{ t.export("activate_rows") }}
  builtin.module {
    func.func @activate_rows(%gates_binding: !stream.binding, %ups_binding: !stream.binding, %T: index, %I: index,
        {{ m.activation_arguments }}, %y_binding: !stream.binding) {
      {{ m.indices(0, 8) }}
{% for name in ["gates", "ups", "y"] %}
      {{ t.bind(name, "memref<?x?xf32>", "%T, %I") }}
{% endfor %}
      %row = stream.dispatch.workgroup.id[0] : index
      %padding = arith.constant 0.0 : f32
      scf.for %column = %c0 to %I step %c8 {
        %gate = vector.transfer_read %gates[%row, %column], %padding : memref<?x?xf32>, vector<8xf32>
        %up = vector.transfer_read %ups[%row, %column], %padding : memref<?x?xf32>, vector<8xf32>
        {{ m.activated("%column", 8) }}
        {{ t.store_within("%hidden", 8, "%y", "%row", "%column", "%I") }}
      }
      return
    }
  }
}

util.func private @activate_rows(%gates: !rows, %ups: !rows, {{ m.activation_arguments }}) -> !rows {
  {{ m.indices(1) }}
  {{ m.sizes("%gates", "!rows", "T I") }}
  %y = flow.dispatch @activating::@activate_rows[%T, %c1](%gates, %ups, %T, %I, {{ m.activation }})
      : (!rows{%T, %I}, !rows{%T, %I}, index, index, {{ m.activation_types }}) -> !rows{%T, %I}
  util.return %y : !rows
}
