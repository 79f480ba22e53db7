{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% if target.loads_tiles %}
// Tells ukernels/amx/tiles.h from how many rows on each kind of work goes to tiles.
stream.executable private @tuning {
  {{ t.export("note_tile_rows") }}
  builtin.module {
    func.func @note_tile_rows(%rows_binding: !stream.binding) {
      {{ m.indices(0) }}
      %rows = stream.binding.subspan %rows_binding[%c0] : !stream.binding -> memref<4xi64>
      %status = iree_codegen.ukernel.generic "ktiree_set_tile_rows" outs(%rows : memref<4xi64>) {{ t.microkernel(1) }}
      return
    }
  }
}

util.func public @set_tile_rows(%rows: tensor<4xi64> {{ m.output(0) }}) -> tensor<4xi64> {
  {{ m.indices(1) }}
  %same = flow.dispatch @tuning::@note_tile_rows[%c1, %c1](%rows) : (tensor<4xi64>) -> %rows
  util.return %same : tensor<4xi64>
}
{% endif %}
