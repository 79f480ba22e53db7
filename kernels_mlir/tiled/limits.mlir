{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// Runs a probe of ukernels/shared/limits.h on each row of %memory, whose first word then holds the work done.
stream.executable private @limits {
  {{ t.export("probe") }}
  builtin.module {
    func.func @probe(%memory_binding: !stream.binding, %rows: index, %words: index, %kind: index, %rounds: index) {
{% set row = "memref<1x1xi64, strided<[?, 1], offset: ?>>" %}
      {{ m.indices(0) }}
      {{ t.bind("memory", "memref<?x?xi64>", "%rows, %words") }}
      %own = stream.dispatch.workgroup.id[0] : index
      %row = memref.subview %memory[%own, 0] [1, 1] [1, 1] : memref<?x?xi64> to {{ row }}
      %status = iree_codegen.ukernel.generic "ktiree_probe" outs(%row : {{ row }}) (%words, %kind, %rounds : index, index, index)
          {{ t.microkernel(1) }}
      return
    }
  }
}

util.func public @probe(%memory: !table {{ m.output(0) }}, %kind: index, %rounds: index) -> !table {{ m.queued }} {
  {{ m.indices(1) }}
  {{ m.sizes("%memory", "!table", "rows words") }}
  %same = flow.dispatch @limits::@probe[%rows, %c1](%memory, %rows, %words, %kind, %rounds)
      : (!table{%rows, %words}, index, index, index, index) -> %memory{%rows, %words}
  util.return %same : !table
}
