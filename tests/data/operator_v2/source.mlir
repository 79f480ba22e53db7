func.func @f(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %y = stablehlo.custom_call @running_sum(%x) : (tensor<?x?xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}
