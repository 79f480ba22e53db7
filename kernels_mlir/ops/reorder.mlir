{% import "ops/macros.mlir" as m %}
// GPTQ's act-order groups each matrix's inputs in an order of its own, in which they are packed.
!columns = tensor<?x?xi32>  // [experts, inputs]: the input that each packed column takes

// A row for each slot: its token's inputs, in the order that `first` gives its expert. With 2 copies, the
// same for `second` follow, which makes the input of an expert layer that is told that it is reordered.
util.func private @reorder(%x: !rows, %ids: !table, %first: !columns, %second: !columns, %copies: index) -> !rows {
  {{ m.indices(1) }}
  {{ m.sizes("%x", "!rows", "T K") }}
  {{ m.sizes("%ids", "!table", "_ k") }}
  {{ m.sizes("%first", "!columns", "E") }}
  %last_expert = arith.subi %E, %c1 : index
  %last_input = arith.subi %K, %c1 : index
  %S = arith.muli %T, %k : index
  %rows = arith.muli %S, %copies : index
  %empty = tensor.empty(%rows, %K) : !rows
  %slots = linalg.generic {{ loops("->rc") }} outs(%empty : !rows) {
  ^bb0(%unused: f32):
    %row = linalg.index 0 : index
    %column = linalg.index 1 : index
    %slot = arith.remui %row, %S : index
    %token = arith.divui %slot, %k : index
    %route = arith.remui %slot, %k : index
    %id = tensor.extract %ids[%token, %route] : !table
    {{ m.clamped("%expert", "%id", "%last_expert") }}
    %first_input = tensor.extract %first[%expert, %column] : !columns
    %second_input = tensor.extract %second[%expert, %column] : !columns
    %is_first = arith.cmpi ult, %row, %S : index
    %listed = arith.select %is_first, %first_input, %second_input : i32
    {{ m.clamped("%input", "%listed", "%last_input", "i32") }}
    %value = tensor.extract %x[%token, %input] : !rows
    linalg.yield %value : f32
  } -> !rows
  util.return %slots : !rows
}
