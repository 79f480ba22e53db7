{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/encode.mlir" as encode %}
// @add_residual, @rms_norm and @encode in one dispatch, for rows of whole groups. A workgroup takes one row.
// What is added may be a dense %update, the weighted sum of a token's slots, or the sum of the shards' parts.
{% set rows = "memref<?x?xf32>" %}
{% for name, dense, terms in [("normalize", false, none), ("add_and_normalize", true, none), ("add_routes_and_normalize", false, "routes"),
                              ("add_both_and_normalize", true, "routes"), ("add_parts_and_normalize", false, "parts")] %}
{% set adds = dense or terms %}
stream.executable private @{{ name }}_rows {
  {{ t.export(name) }}
  builtin.module {
    func.func @{{ name }}({{ "%residual_binding: !stream.binding, %multiplier: f32," if adds else "%x_binding: !stream.binding," }}
        {{ "%update_binding: !stream.binding," if dense }}
        {{ "%terms_binding: !stream.binding, %count: index, %term_rows: index," if terms }}
        {{ "%route_weights_binding: !stream.binding," if terms == "routes" }}
        %norm_weight_binding: !stream.binding, %epsilon: f32, %T: index, %H: index, %width: index, %stride: index,
        {{ "%x_binding: !stream.binding," if adds }} %normed_binding: !stream.binding, %encoded_binding: !stream.binding) {
      {{ m.indices(0, 1, 32) }}
{% for each in ["x", "normed"] + (["residual"] if adds else []) + (["update"] if dense else []) %}
      {{ t.bind(each, rows, "%T, %H") }}
{% endfor %}
      {{ t.bind("terms", "memref<?x?x?xf32>", "%term_rows, %count, %H" if terms == "routes" else "%count, %term_rows, %H") if terms }}
      {{ t.bind("route_weights", rows, "%T, %count") if terms == "routes" }}
      {{ t.bind("norm_weight", "memref<?xf32>", "%H") }}
      {{ t.bind("encoded", "memref<?x?xi32>", "%T, %stride") }}
      %row = stream.dispatch.workgroup.id[0] : index
      %zeros = arith.constant dense<0.0> : vector<32xf32>
      %squares = scf.for %column = %c0 to %H step %c32 iter_args(%so_far = %zeros) -> vector<32xf32> {
{% if adds %}
        %multipliers = vector.broadcast %multiplier : f32 to vector<32xf32>
        %old = vector.load %residual[%row, %column] : {{ rows }}, vector<32xf32>
{% if dense %}
        %new = vector.load %update[%row, %column] : {{ rows }}, vector<32xf32>
        {{ "%updated" if terms else "%values" }} = vector.fma %new, %multipliers, %old : vector<32xf32>
{% endif %}
{% if terms %}
        %term_sum = scf.for %index = %c0 to %count step %c1 iter_args(%earlier = %zeros) -> vector<32xf32> {
{% if terms == "routes" %}
          %slot = vector.load %terms[%row, %index, %column] : memref<?x?x?xf32>, vector<32xf32>
          %route_weight = memref.load %route_weights[%row, %index] : {{ rows }}
          %factors = vector.broadcast %route_weight : f32 to vector<32xf32>
          %with_term = vector.fma %slot, %factors, %earlier : vector<32xf32>  // Rounded as in @sum_routes.
{% else %}
          %term = vector.load %terms[%index, %row, %column] : memref<?x?x?xf32>, vector<32xf32>
          %with_term = arith.addf %earlier, %term : vector<32xf32>
{% endif %}
          scf.yield %with_term : vector<32xf32>
        }
        %values = vector.fma %term_sum, %multipliers, {{ "%updated" if dense else "%old" }} : vector<32xf32>
{% endif %}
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
      {{ encode.store_superblocks("%row", "%H", "%normed", "%row") }}
      return
    }
  }
}

util.func private @{{ name }}(%x: !rows, {{ "%multiplier: f32, " if adds }}{{ "%update: !rows, " if dense }}
    {{- "%slots: !rows, %route_weights: !rows, " if terms == "routes" }}{{ "%parts: !heads, " if terms == "parts" -}}
    %norm_weight: !vector, %epsilon: f32, %width: index) -> (!rows, !rows, !encoded) {
  {{ m.indices(1, 32) }}
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.sizes("%update", "!rows", "update_rows update_columns") if dense }}
  {{ m.sizes("%slots", "!rows", "S slot_columns") ~ m.sizes("%route_weights", "!rows", "routed_rows k") if terms == "routes" }}
  {{ m.sizes("%parts", "!heads", "count part_rows part_columns") if terms == "parts" }}
  {{ m.sizes("%norm_weight", "!vector", "weight_size") }}
  %groups = arith.divui %H, %c32 : index
  %stride = util.call @row_stride(%groups, %width) : (index, index) -> index
  {{ "%sum, " if adds }}%normed, %encoded = flow.dispatch @{{ name }}_rows::@{{ name }}[%T, %c1](
      %x, {{ "%multiplier, " if adds }}{{ "%update, " if dense }}
      {{ "%slots, %k, %T, %route_weights," if terms == "routes" }}{{ "%parts, %count, %part_rows," if terms == "parts" }}
      %norm_weight, %epsilon, %T, %H, %width, %stride)
      : (!rows{%T, %H}, {{ "f32, " if adds }}{{ "!rows{%update_rows, %update_columns}, " if dense }}
         {{ "!rows{%S, %slot_columns}, index, index, !rows{%routed_rows, %k}," if terms == "routes" }}
         {{ "!heads{%count, %part_rows, %part_columns}, index, index," if terms == "parts" }}
         !vector{%weight_size}, f32, index, index, index, index)
      -> ({{ "!rows{%T, %H}, " if adds }}!rows{%T, %H}, !encoded{%T, %stride})
  util.return {{ "%sum" if adds else "%x" }}, %normed, %encoded : !rows, !rows, !encoded
}
{% endfor %}

// Float rows of whole groups are already what f32 weights read.
util.func private @as_encoded(%x: !rows, %H: index) -> !encoded {
  {{ m.sizes("%x", "!rows", "T") }}
  %bits = flow.tensor.bitcast %x : !rows{%T, %H} -> !encoded{%T, %H}
  util.return %bits : !encoded
}
