{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// Tells ukernels/shared/shards.h which of %count shards each CPU belongs to. Until then there is one.
stream.executable private @sharding {
  {{ t.export("note_shards") }}
  builtin.module {
    func.func @note_shards(%of_cpu_binding: !stream.binding, %cpus: index, %count: index) {
      {{ m.indices(0) }}
      {{ t.bind("of_cpu", "memref<?xi64>", "%cpus") }}
      %status = iree_codegen.ukernel.generic "ktiree_set_shards" outs(%of_cpu : memref<?xi64>) (%cpus, %count : index, index)
          {{ t.microkernel(1) }}
      return
    }
  }
}

util.func public @set_shards(%of_cpu: !integers {{ m.output(0) }}, %count: index) -> !integers {
  {{ m.indices(1) }}
  {{ m.sizes("%of_cpu", "!integers", "cpus") }}
  %same = flow.dispatch @sharding::@note_shards[%c1, %c1](%of_cpu, %cpus, %count) : (!integers{%cpus}, index, index) -> %of_cpu{%cpus}
  util.return %same : !integers
}
