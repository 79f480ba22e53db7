{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// What DeepSeek-V4's attention needs besides pooling and entries.
{% set rows, vector = "memref<?x?xf32>", "vector<16xf32>" %}

stream.executable private @rotating_neighbours {
  {{ t.export("rotate_neighbours") }}
  builtin.module {
    func.func @rotate_neighbours(%x_binding: !stream.binding, %norm_weight_binding: !stream.binding, %cosines_binding: !stream.binding,
        %sines_binding: !stream.binding, %norm_size: index, %epsilon: f32, %T: index, %H: index, %D: index, %R: index, %each: index,
        %y_binding: !stream.binding) {
      {{ m.indices(0, 1, 16) }}
      %all_rows = arith.muli %T, %H : index
      {{ t.bind("x", rows, "%all_rows, %D") }}
      {{ t.bind("y", rows, "%all_rows, %D") }}
      {{ t.bind("norm_weight", "memref<?xf32>", "%norm_size") }}
      {{ t.bind("cosines", rows, "%T, %R") }}
      {{ t.bind("sines", rows, "%T, %R") }}
      %plain = arith.subi %D, %R : index
      %zeros = arith.constant dense<0.0> : {{ vector }}
      %workgroup = stream.dispatch.workgroup.id[0] : index
      {{ t.share_of("%first_row", "%end_row", "%workgroup", "%each", "%all_rows") }}
      scf.for %row = %first_row to %end_row step %c1 {
        %squares = scf.for %channel = %c0 to %D step %c16 iter_args(%so_far = %zeros) -> {{ vector }} {
          %some = vector.load %x[%row, %channel] : {{ rows }}, {{ vector }}
          vector.store %some, %y[%row, %channel] : {{ rows }}, {{ vector }}
          %next = vector.fma %some, %some, %so_far : {{ vector }}
          scf.yield %next : {{ vector }}
        }
        {{ m.folded("%square_sum", "%squares", 16) }}
        {{ m.inverse_rms("%factor", "%square_sum", "%D") }}
        %factors = vector.broadcast %factor : f32 to {{ vector }}
        scf.for %channel = %c0 to %norm_size step %c16 {
          %some = vector.load %y[%row, %channel] : {{ rows }}, {{ vector }}
          %weights = vector.load %norm_weight[%channel] : memref<?xf32>, {{ vector }}
          %unit = arith.mulf %some, %factors : {{ vector }}
          %normed = arith.mulf %unit, %weights : {{ vector }}
          vector.store %normed, %y[%row, %channel] : {{ rows }}, {{ vector }}
        }
        %token = arith.divui %row, %H : index
        scf.for %rotary = %c0 to %R step %c16 {
          %channel = arith.addi %plain, %rotary : index
          %some = vector.load %y[%row, %channel] : {{ rows }}, {{ vector }}
          %neighbours = vector.shuffle %some, %some [{% for lane in range(0, 16, 2) %}{{ lane + 1 }}, {{ lane }}{{ ", " if not loop.last }}{% endfor %}] : {{ vector }}, {{ vector }}
          %cosine = vector.load %cosines[%token, %rotary] : {{ rows }}, {{ vector }}
          %sine = vector.load %sines[%token, %rotary] : {{ rows }}, {{ vector }}
          %along = arith.mulf %some, %cosine : {{ vector }}
          %rotated = vector.fma %neighbours, %sine, %along : {{ vector }}
          vector.store %rotated, %y[%row, %channel] : {{ rows }}, {{ vector }}
        }
      }
      return
    }
  }
}

// Normalizes each head, unless %norm_size is 0. Each of its last channels then has an angle of its own, and its neighbour as its partner.
// Reordering rows as for @rope would not do, as the results are rotated too, and a quantized matrix cannot reorder its inputs.
util.func private @rotate_neighbours(%x: !heads, %norm_weight: !vector, %norm_size: index, %epsilon: f32, %cosines: !rows, %sines: !rows) -> !heads {
  {{ m.indices(1, 512) }}
  {{ m.sizes("%x", "!heads", "T H D") }}
  {{ m.sizes("%norm_weight", "!vector", "weight_size") }}
  {{ m.sizes("%cosines", "!rows", "cosine_rows R") }}
  {{ m.sizes("%sines", "!rows", "sine_rows sine_columns") }}
  %all_rows = arith.muli %T, %H : index
  %each = arith.ceildivui %all_rows, %c512 : index
  %workgroups = arith.ceildivui %all_rows, %each : index
  %y = flow.dispatch @rotating_neighbours::@rotate_neighbours[%workgroups, %c1](%x, %norm_weight, %cosines, %sines, %norm_size, %epsilon,
      %T, %H, %D, %R, %each)
      : (!heads{%T, %H, %D}, !vector{%weight_size}, !rows{%cosine_rows, %R}, !rows{%sine_rows, %sine_columns}, index, f32{{ ", index" * 5 }})
      -> !heads{%T, %H, %D}
  util.return %y : !heads
}

// Two results of @attend, each with its log-sum-exp, as if one softmax had covered the keys of both and the %sinks.
util.func private @join_softmaxes(%first: !heads, %first_lse: !rows, %second: !heads, %second_lse: !rows, %sinks: !vector) -> !heads {
  {{ m.sizes("%first", "!heads", "T H D") }}
  %no_shares = tensor.empty(%T, %H) : !rows
  %shares:2 = linalg.generic {{ loops("th,th,h->th,th") }} ins(%first_lse, %second_lse, %sinks : !rows, !rows, !vector)
      outs(%no_shares, %no_shares : !rows, !rows) {
  ^bb0(%score_0: f32, %score_1: f32, %score_2: f32, %unused: f32, %also_unused: f32):
    {{ m.bounded("%higher", "%score_0", "olt", "%score_1", "f32") }}
    {{ m.bounded("%peak", "%higher", "olt", "%score_2", "f32") }}
{% for n in range(3) %}
    %gap_{{ n }} = arith.subf %score_{{ n }}, %peak : f32
    %weight_{{ n }} = math.exp %gap_{{ n }} : f32
{% endfor %}
    %of_keys = arith.addf %weight_0, %weight_1 : f32
    %total = arith.addf %of_keys, %weight_2 : f32
    %share_0 = arith.divf %weight_0, %total : f32
    %share_1 = arith.divf %weight_1, %total : f32
    linalg.yield %share_0, %share_1 : f32, f32
  } -> (!rows, !rows)
  %empty = tensor.empty(%T, %H, %D) : !heads
  %y = linalg.generic {{ loops("thd,th,thd,th->thd") }} ins(%first, %shares#0, %second, %shares#1 : !heads, !rows, !heads, !rows)
      outs(%empty : !heads) {
  ^bb0(%value_0: f32, %share_0: f32, %value_1: f32, %share_1: f32, %unused: f32):
    %part = arith.mulf %value_0, %share_0 : f32
    %sum = math.fma %value_1, %share_1, %part : f32
    linalg.yield %sum : f32
  } -> !heads
  util.return %y : !heads
}
