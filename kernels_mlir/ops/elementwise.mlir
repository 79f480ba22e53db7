// Arithmetic on single values. `%y = ktiree.elementwise @name(%a, %b) : TYPE` applies one of these to f32s or to vectors
// of them, anywhere in this module, and a microkernel can take one as ELEMENTWISE(name).
// ktiree/compiler/elementwise.py puts the function's operations in that line's place.
module @elementwise {
  func.func @sigmoid(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.logistic %x : tensor<f32>
    return %y : tensor<f32>
  }

  func.func @soft_cap(%x: tensor<f32>, %cap: tensor<f32>) -> tensor<f32> {
    %ratio = stablehlo.divide %x, %cap : tensor<f32>
    %share = stablehlo.tanh %ratio : tensor<f32>
    %y = stablehlo.multiply %share, %cap : tensor<f32>
    return %y : tensor<f32>
  }

  // ln(1 + e^x), in a form that cannot overflow.
  func.func @softplus(%x: tensor<f32>) -> tensor<f32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %size = stablehlo.abs %x : tensor<f32>
    %exponent = stablehlo.negate %size : tensor<f32>
    %small = stablehlo.exponential %exponent : tensor<f32>
    %bend = stablehlo.log_plus_one %small : tensor<f32>
    %ramp = stablehlo.maximum %x, %zero : tensor<f32>
    %y = stablehlo.add %ramp, %bend : tensor<f32>
    return %y : tensor<f32>
  }

  func.func @root_softplus(%x: tensor<f32>) -> tensor<f32> {
    %softplus = call @softplus(%x) : (tensor<f32>) -> tensor<f32>
    %y = stablehlo.sqrt %softplus : tensor<f32>
    return %y : tensor<f32>
  }

  func.func @bounded_decay(%step: tensor<f32>, %rate: tensor<f32>, %bound: tensor<f32>) -> tensor<f32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %speed = stablehlo.negate %rate : tensor<f32>
    %logit = stablehlo.multiply %speed, %step : tensor<f32>
    %share = stablehlo.logistic %logit : tensor<f32>
    %bounded = stablehlo.multiply %bound, %share : tensor<f32>
    %softplus = call @softplus(%step) : (tensor<f32>) -> tensor<f32>
    %unbounded = stablehlo.multiply %rate, %softplus : tensor<f32>
    %has_bound = stablehlo.compare LT, %bound, %zero : (tensor<f32>, tensor<f32>) -> tensor<i1>
    %logarithm = stablehlo.select %has_bound, %bounded, %unbounded : tensor<i1>, tensor<f32>
    %y = stablehlo.exponential %logarithm : tensor<f32>
    return %y : tensor<f32>
  }

  // Qwen's gates on its residual streams, of which there are `count`.
  func.func @silu_of_mean(%sum: tensor<f32>, %count: tensor<f32>) -> tensor<f32> {
    %mean = stablehlo.divide %sum, %count : tensor<f32>
    %share = stablehlo.logistic %mean : tensor<f32>
    %y = stablehlo.multiply %mean, %share : tensor<f32>
    return %y : tensor<f32>
  }

  func.func @share_of_mean(%sum: tensor<f32>, %count: tensor<f32>) -> tensor<f32> {
    %mean = stablehlo.divide %sum, %count : tensor<f32>
    %half = stablehlo.logistic %mean : tensor<f32>
    %y = stablehlo.add %half, %half : tensor<f32>
    return %y : tensor<f32>
  }

  func.func @sigmoid_of_root(%x: tensor<f32>) -> tensor<f32> {
    %least = stablehlo.constant dense<1.0e-6> : tensor<f32>
    %size = stablehlo.abs %x : tensor<f32>
    %kept = stablehlo.maximum %size, %least : tensor<f32>
    %root = stablehlo.sqrt %kept : tensor<f32>
    %sign = stablehlo.sign %x : tensor<f32>
    %logit = stablehlo.multiply %root, %sign : tensor<f32>
    %y = stablehlo.logistic %logit : tensor<f32>
    return %y : tensor<f32>
  }

  // The experts' activations, as ktiree/tables/activations.py lists them.
  func.func @silu(%gate: tensor<f32>, %up: tensor<f32>) -> tensor<f32> {
    %share = stablehlo.logistic %gate : tensor<f32>
    %silu = stablehlo.multiply %gate, %share : tensor<f32>
    %hidden = stablehlo.multiply %silu, %up : tensor<f32>
    return %hidden : tensor<f32>
  }

  func.func @gelu(%gate: tensor<f32>, %up: tensor<f32>) -> tensor<f32> {
    %minus_root_half = stablehlo.constant dense<-0.707106781> : tensor<f32>
    %half = stablehlo.constant dense<0.5> : tensor<f32>
    %scaled = stablehlo.multiply %gate, %minus_root_half : tensor<f32>
    %tail = chlo.erfc %scaled : tensor<f32> -> tensor<f32>
    %share = stablehlo.multiply %tail, %half : tensor<f32>
    %gelu = stablehlo.multiply %gate, %share : tensor<f32>
    %hidden = stablehlo.multiply %gelu, %up : tensor<f32>
    return %hidden : tensor<f32>
  }

  // (1 + tanh(z)) / 2 is the sigmoid of 2z, which is quicker, and loses no digits below zero.
  func.func @gelu_tanh(%gate: tensor<f32>, %up: tensor<f32>) -> tensor<f32> {
    %linear = stablehlo.constant dense<1.595769122> : tensor<f32>  // 2 sqrt(2 / pi)
    %cubic = stablehlo.constant dense<0.071354816> : tensor<f32>  // That times 0.044715
    %square = stablehlo.multiply %gate, %gate : tensor<f32>
    %bend = stablehlo.multiply %square, %cubic : tensor<f32>
    %slope = stablehlo.add %linear, %bend : tensor<f32>
    %logit = stablehlo.multiply %gate, %slope : tensor<f32>
    %share = stablehlo.logistic %logit : tensor<f32>
    %gelu = stablehlo.multiply %gate, %share : tensor<f32>
    %hidden = stablehlo.multiply %gelu, %up : tensor<f32>
    return %hidden : tensor<f32>
  }

  func.func @relu2(%gate: tensor<f32>, %up: tensor<f32>) -> tensor<f32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %relu = stablehlo.maximum %gate, %zero : tensor<f32>
    %square = stablehlo.multiply %relu, %relu : tensor<f32>
    %hidden = stablehlo.multiply %square, %up : tensor<f32>
    return %hidden : tensor<f32>
  }

  func.func @limited_silu(%gate: tensor<f32>, %up: tensor<f32>, %limit: tensor<f32>) -> tensor<f32> {
    %capped = stablehlo.minimum %gate, %limit : tensor<f32>
    %clamped = call @within(%up, %limit) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %hidden = call @silu(%capped, %clamped) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    return %hidden : tensor<f32>
  }

  func.func @swiglu_oai(%gate: tensor<f32>, %up: tensor<f32>, %limit: tensor<f32>, %alpha: tensor<f32>) -> tensor<f32> {
    %one = stablehlo.constant dense<1.0> : tensor<f32>
    %capped = stablehlo.minimum %gate, %limit : tensor<f32>
    %clamped = call @within(%up, %limit) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %logit = stablehlo.multiply %capped, %alpha : tensor<f32>
    %share = stablehlo.logistic %logit : tensor<f32>
    %swish = stablehlo.multiply %capped, %share : tensor<f32>
    %raised = stablehlo.add %clamped, %one : tensor<f32>
    %hidden = stablehlo.multiply %swish, %raised : tensor<f32>
    return %hidden : tensor<f32>
  }

  func.func @swiglu_step(%gate: tensor<f32>, %up: tensor<f32>, %limit: tensor<f32>) -> tensor<f32> {
    %one = stablehlo.constant dense<1.0> : tensor<f32>
    %silu = call @silu(%gate, %one) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %capped = stablehlo.minimum %silu, %limit : tensor<f32>
    %clamped = call @within(%up, %limit) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %hidden = stablehlo.multiply %capped, %clamped : tensor<f32>
    return %hidden : tensor<f32>
  }

  func.func @quick_gelu(%gate: tensor<f32>, %up: tensor<f32>) -> tensor<f32> {
    %slope = stablehlo.constant dense<1.702> : tensor<f32>
    %logit = stablehlo.multiply %gate, %slope : tensor<f32>
    %share = stablehlo.logistic %logit : tensor<f32>
    %gelu = stablehlo.multiply %gate, %share : tensor<f32>
    %hidden = stablehlo.multiply %gelu, %up : tensor<f32>
    return %hidden : tensor<f32>
  }

  func.func private @within(%x: tensor<f32>, %limit: tensor<f32>) -> tensor<f32> {
    %floor = stablehlo.negate %limit : tensor<f32>
    %y = stablehlo.clamp %floor, %x, %limit : tensor<f32>
    return %y : tensor<f32>
  }
{% if custom_activation %}

  {{ custom_activation | indent(2) }}
{% endif %}
}
