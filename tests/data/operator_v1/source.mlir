func.func @f(%gate: tensor<?x?xf32>, %up: tensor<?x?xf32>) -> (tensor<?x?xf32>) {
%squashed = stablehlo.tanh %gate : tensor<?x?xf32>
%share = stablehlo.divide %squashed, %gate : tensor<?x?xf32>
%y = stablehlo.multiply %share, %up : tensor<?x?xf32>
return %y : tensor<?x?xf32>
}