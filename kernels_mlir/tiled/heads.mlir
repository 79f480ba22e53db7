{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/head_macros.mlir" as head %}
// Each head's @rms_norm and @rope in one dispatch. The result ends the heads of %y, whose other channels stay.
stream.executable private @rotating {
  {{ t.export("rotate_heads") }}
  builtin.module {
    func.func @rotate_heads(%y_binding: !stream.binding, %x_binding: !stream.binding, {{ head.parameters }},
        %T: index, %H: index, %D: index, %pitch: index, %each: index) {
      {{ m.indices(0, 1, 8, 16) }}
      {{ t.bind("x", "memref<?x?x?xf32>", "%T, %H, %D") }}
      {{ t.bind("y", "memref<?x?x?xf32>", "%T, %H, %pitch") }}
      {{ head.bind() }}
      %offset = arith.subi %pitch, %D : index
      %all_rows = arith.muli %T, %H : index
      %workgroup = stream.dispatch.workgroup.id[0] : index
      {{ t.share_of("%first_row", "%end_row", "%workgroup", "%each", "%all_rows") }}
      scf.for %row = %first_row to %end_row step %c1 {
        %token = arith.divui %row, %H : index
        %head = arith.remui %row, %H : index
        {{ head.fetch("%x", "%head", "%D", "%c0") }}
        {{ head.normalize_and_rotate("%D") }}
        scf.for %channel = %c0 to %D step %c8 {
          %some = vector.load %head_row[%channel] : {{ head.buffer }}, vector<8xf32>
          %at = arith.addi %offset, %channel : index
          vector.store %some, %y[%token, %head, %at] : memref<?x?x?xf32>, vector<8xf32>
        }
      }
      return
    }
  }
}

util.func private @rotate_into(%y: !heads, %x: !heads, {{ head.arguments }}) -> !heads {
  {{ m.indices(1, 4, 512) }}
  {{ m.sizes("%x", "!heads", "T H D") }}
  {{ m.sizes("%y", "!heads", "y_tokens y_heads pitch") }}
  {{ head.sizes() }}
  %all_rows = arith.muli %T, %H : index
  %even_share = arith.ceildivui %all_rows, %c512 : index
  %each = arith.maxui %even_share, %c4 : index
  %workgroups = arith.ceildivui %all_rows, %each : index
  %rotated = flow.dispatch @rotating::@rotate_heads[%workgroups, %c1](%y, %x, {{ head.operands }}, %T, %H, %D, %pitch, %each)
      : (!heads{%y_tokens, %y_heads, %pitch}, !heads{%T, %H, %D}, {{ head.operand_types }}, index, index, index, index, index)
      -> %y{%y_tokens, %y_heads, %pitch}
  util.return %rotated : !heads
}

util.func private @empty_like(%x: !heads) -> !heads {
  {{ m.sizes("%x", "!heads", "T H D") }}
  %y = flow.tensor.alloca : !heads{%T, %H, %D}
  util.return %y : !heads
}
