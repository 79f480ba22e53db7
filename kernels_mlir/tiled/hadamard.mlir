{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
stream.executable private @rotation {
  {{ t.export("hadamard") }}
  builtin.module {
    func.func @hadamard(%x_binding: !stream.binding, %T: index, %K: index, %y_binding: !stream.binding) {
      {{ m.indices(0, 32) }}
      {{ t.bind("x", "memref<?x?xf32>", "%T, %K") }}
      {{ t.bind("y", "memref<?x?xf32>", "%T, %K") }}
      %row = stream.dispatch.workgroup.id[0] : index
      scf.for %column = %c0 to %K step %c32 {
        %values = vector.load %x[%row, %column] : memref<?x?xf32>, vector<32xf32>
        {{ m.rotated("%rotated", "%values") }}
        vector.store %rotated, %y[%row, %column] : memref<?x?xf32>, vector<32xf32>
      }
      return
    }
  }
}

// Rotates rows of whole groups.
util.func private @hadamard(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "tensor<?x?xf32>", "T K") }}
  %y = flow.dispatch @rotation::@hadamard[%T, %c1](%x, %T, %K) : (tensor<?x?xf32>{%T, %K}, index, index) -> tensor<?x?xf32>{%T, %K}
  util.return %y : tensor<?x?xf32>
}
