// The kernels are written for any size. Inlining them into a model fixes all but the number of tokens.
!vector = tensor<?xf32>
!rows = tensor<?x?xf32>               // [tokens, features]
!heads = tensor<?x?x?xf32>            // [tokens, heads, channels]
!integers = tensor<?xi64>             // one per token
!table = tensor<?x?xi64>              // expert ids [tokens, k], or block tables [sequences, blocks]
!codes = tensor<?x?x?x16xi32>         // [experts, panels, steps, 16 outputs]
!scales = tensor<?x?x?x16xi16>        // [experts, panels, fields, 16 outputs]
!encoded = tensor<?x?xi32>            // [tokens, words]: rows as tiled/encode.mlir writes them
!pages = tensor<?x?x?x?xi16>          // [layers, blocks, heads, the keys and values of 64 tokens]
!anchors = tensor<?x?x?x?x?xf16>      // [layers, blocks, heads, 1 or 2 rows, channels padded to 16]
!chosen = tensor<?x?x?xi64>           // [sequences, streams, the pages to attend to; all after the last count too]
!selected = tensor<?x?xi32>           // [tokens, the entries that an indexer chose, in ascending order]
// Arithmetic on single values. `%y = ktiree.elementwise @name(%a, %b) : TYPE` applies one of these to f32s or to vectors
// of them, anywhere in this module: ktiree/compiler/elementwise.py puts its operations in that line's place.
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
  func.func private @within(%x: tensor<f32>, %limit: tensor<f32>) -> tensor<f32> {
    %floor = stablehlo.negate %limit : tensor<f32>
    %y = stablehlo.clamp %floor, %x, %limit : tensor<f32>
    return %y : tensor<f32>
  }
}
// residual + update * multiplier. Left to the compiler, it is an fma in some fusions and not in others.
util.func private @add_residual(%residual: !rows, %update: !rows, %multiplier: f32) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %residual, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %residual, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %sum = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%residual, %update : !rows, !rows) outs(%empty : !rows) {
  ^bb0(%old: f32, %new: f32, %unused: f32):
    %next = math.fma %new, %multiplier, %old : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %sum : !rows
}
// Subtracts each row's mean, which turns an @rms_norm into a LayerNorm.
util.func private @centre(%x: !rows) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%T) : !vector
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !vector) -> !vector
  %sums = linalg.reduce { arith.addf } ins(%x : !rows) outs(%zeros : !vector) dimensions = [1]
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%x, %sums : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %sum: f32, %unused: f32):
    %count_i32 = arith.index_cast %H : index to i32
    %count = arith.sitofp %count_i32 : i32 to f32
    %mean = arith.divf %sum, %count : f32
    %centred = arith.subf %value, %mean : f32
    linalg.yield %centred : f32
  } -> !rows
  util.return %y : !rows
}
// x / sqrt(mean(x^2) + epsilon) * weight
util.func private @rms_norm(%x: !rows, %weight: !vector, %epsilon: f32) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%T) : !vector
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !vector) -> !vector
  %squares = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t)>], iterator_types = ["parallel", "reduction"]} ins(%x : !rows) outs(%zeros : !vector) {
  ^bb0(%value: f32, %sum: f32):
    %square = arith.mulf %value, %value : f32
    %next = arith.addf %sum, %square : f32
    linalg.yield %next : f32
  } -> !vector
  %factors = linalg.generic {indexing_maps = [affine_map<(t) -> (t)>, affine_map<(t) -> (t)>], iterator_types = ["parallel"]} ins(%squares : !vector) outs(%zeros_empty : !vector) {
  ^bb0(%sum: f32, %unused: f32):
  %factor_count_i32 = arith.index_cast %H : index to i32
  %factor_count = arith.sitofp %factor_count_i32 : i32 to f32
  %factor_mean = arith.divf %sum, %factor_count : f32
  %factor_padded = arith.addf %factor_mean, %epsilon : f32
  %factor = math.rsqrt %factor_padded : f32
    linalg.yield %factor : f32
  } -> !vector
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t)>, affine_map<(t, h) -> (h)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%x, %factors, %weight : !rows, !vector, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %factor: f32, %channel_weight: f32, %unused: f32):
    %normed = arith.mulf %value, %factor : f32
    %result = arith.mulf %normed, %channel_weight : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
// Rotary position embedding. Channel i pairs with channel i + D/2, as in transformers.
!frequencies = tensor<?xf64>  // turns per position, one for each pair
// The cosine and sine of each token's angles. Whole turns are dropped in f64, so far positions stay exact.
// Both are multiplied by %gain, except in pairs that stand still.
util.func private @rope_angles(%positions: !integers, %frequencies: !frequencies, %gain: f32) -> (!rows, !rows) {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %positions, %T_axis : !integers
  %pairs_axis = arith.constant 0 : index
  %pairs = tensor.dim %frequencies, %pairs_axis : !frequencies
  %empty = tensor.empty(%T, %pairs) : !rows
  %cosines, %sines = linalg.generic {indexing_maps = [affine_map<(t, i) -> (t)>, affine_map<(t, i) -> (i)>, affine_map<(t, i) -> (t, i)>, affine_map<(t, i) -> (t, i)>], iterator_types = ["parallel", "parallel"]}
      ins(%positions, %frequencies : !integers, !frequencies) outs(%empty, %empty : !rows, !rows) {
  ^bb0(%position: i64, %frequency: f64, %unused_cosine: f32, %unused_sine: f32):
    %rounder = arith.constant 6755399441055744.0 : f64  // 1.5 * 2^52
    %turn = arith.constant 6.28318530717958648 : f32
    %steps = arith.sitofp %position : i64 to f64
    %turns = arith.mulf %steps, %frequency : f64
    %shifted = arith.addf %turns, %rounder : f64
    %whole = arith.subf %shifted, %rounder : f64
    %part = arith.subf %turns, %whole : f64
    %fraction = arith.truncf %part : f64 to f32
    %angle = arith.mulf %fraction, %turn : f32
    %cosine = math.cos %angle : f32
    %sine = math.sin %angle : f32
    %still = arith.constant 0.0 : f64
    %rotates = arith.cmpf one, %frequency, %still : f64
    %scaled_cosine = arith.mulf %cosine, %gain : f32
    %scaled_sine = arith.mulf %sine, %gain : f32
    %kept_cosine = arith.select %rotates, %scaled_cosine, %cosine : f32
    linalg.yield %kept_cosine, %scaled_sine : f32, f32
  } -> (!rows, !rows)
  util.return %cosines, %sines : !rows, !rows
}
// The first position of each token's group of %pool.
util.func private @group_starts(%positions: !integers, %pool: i64) -> !integers {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %positions, %T_axis : !integers
  %empty = tensor.empty(%T) : !integers
  %starts = linalg.map ins(%positions : !integers) outs(%empty : !integers) (%position: i64, %unused: i64) {
    %phase = arith.remui %position, %pool : i64
    %start = arith.subi %position, %phase : i64
    linalg.yield %start : i64
  }
  util.return %starts : !integers
}
util.func private @rope(%x: !heads, %cosines: !rows, %sines: !rows) -> !heads {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !heads
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !heads
  %pairs_axis = arith.constant 1 : index
  %pairs = tensor.dim %cosines, %pairs_axis : !rows
  %halves = tensor.expand_shape %x [[0], [1], [2, 3]] output_shape [%T, %H, 2, %pairs] : !heads into tensor<?x?x2x?xf32>
  %empty = tensor.empty(%T, %H, %pairs) : tensor<?x?x2x?xf32>
  %rotated = linalg.generic {indexing_maps = [affine_map<(t, h, s, i) -> (t, h, s, i)>, affine_map<(t, h, s, i) -> (t, i)>, affine_map<(t, h, s, i) -> (t, i)>, affine_map<(t, h, s, i) -> (t, h, s, i)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%halves, %cosines, %sines : tensor<?x?x2x?xf32>, !rows, !rows) outs(%empty : tensor<?x?x2x?xf32>) {
  ^bb0(%value: f32, %cosine: f32, %sine: f32, %unused: f32):
    %token = linalg.index 0 : index
    %head = linalg.index 1 : index
    %half = linalg.index 2 : index
    %pair = linalg.index 3 : index
    %other_half = arith.subi %c1, %half : index
    %partner = tensor.extract %halves[%token, %head, %other_half, %pair] : tensor<?x?x2x?xf32>
    %is_first = arith.cmpi eq, %half, %c0 : index
    %negated = arith.negf %sine : f32
    %signed_sine = arith.select %is_first, %negated, %sine : f32
    %along = arith.mulf %value, %cosine : f32
    %result = math.fma %partner, %signed_sine, %along : f32
    linalg.yield %result : f32
  } -> tensor<?x?x2x?xf32>
  %y = tensor.collapse_shape %rotated [[0], [1], [2, 3]] : tensor<?x?x2x?xf32> into !heads
  util.return %y : !heads
}
stream.executable private @picking {
  stream.executable.export public @pick workgroups(%x: index, %y: index) -> (index, index, index) {
    %z = arith.constant 1 : index
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
    // A workgroup takes one row.
    func.func @pick(%scores_binding: !stream.binding, %values_binding: !stream.binding, %T: index, %E: index, %k: index,
        %ids_binding: !stream.binding, %best_binding: !stream.binding) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
      %scores = stream.binding.subspan %scores_binding[%c0] : !stream.binding -> memref<?x?xf32>{%T, %E}
      %values = stream.binding.subspan %values_binding[%c0] : !stream.binding -> memref<?x?xf32>{%T, %E}
      %ids = stream.binding.subspan %ids_binding[%c0] : !stream.binding -> memref<?x?xi64>{%T, %k}
      %best = stream.binding.subspan %best_binding[%c0] : !stream.binding -> memref<?x?xf32>{%T, %k}
      %row = stream.dispatch.workgroup.id[0] : index
      %zero = arith.constant 0.0 : f32
      %column_bits = arith.constant 0x7FFFFFFF : i64
      %no_ceiling = arith.constant 9223372036854775807 : i64
      %none = arith.constant dense<-9223372036854775808> : vector<8xi64>
      %half_word = arith.constant dense<32> : vector<8xi64>
      %first_lows = arith.constant dense<[2147483647, 2147483646, 2147483645, 2147483644, 2147483643, 2147483642, 2147483641, 2147483640]> : vector<8xi64>
      %low_step = arith.constant dense<8> : vector<8xi64>
      %count = arith.index_cast %E : index to i64
      %beyond = arith.subi %column_bits, %count : i64
      %all_beyond = vector.broadcast %beyond : i64 to vector<8xi64>
      %last = scf.for %route = %c0 to %k step %c1 iter_args(%ceiling = %no_ceiling) -> i64 {
        %ceilings = vector.broadcast %ceiling : i64 to vector<8xi64>
        %leaders, %unused = scf.for %column = %c0 to %E step %c8 iter_args(%so_far = %none, %lows = %first_lows) -> (vector<8xi64>, vector<8xi64>) {
          %some = vector.transfer_read %scores[%row, %column], %zero : memref<?x?xf32>, vector<8xf32>
  %keys_31 = arith.constant dense<31> : vector<8xi32>
  %keys_magnitude = arith.constant dense<2147483647> : vector<8xi32>
  %keys_bits = arith.bitcast %some : vector<8xf32> to vector<8xi32>
  %keys_sign = arith.shrsi %keys_bits, %keys_31 : vector<8xi32>
  %keys_flip = arith.andi %keys_sign, %keys_magnitude : vector<8xi32>
  %keys_complement = arith.xori %keys_bits, %keys_flip : vector<8xi32>
  %keys = arith.subi %keys_complement, %keys_sign : vector<8xi32>
          %wide = arith.extsi %keys : vector<8xi32> to vector<8xi64>
          %highs = arith.shli %wide, %half_word : vector<8xi64>
          %own = arith.ori %highs, %lows : vector<8xi64>
          %exists = arith.cmpi sgt, %lows, %all_beyond : vector<8xi64>
          %is_left = arith.cmpi slt, %own, %ceilings : vector<8xi64>
          %competes = arith.andi %exists, %is_left : vector<8xi1>
          %offers = arith.select %competes, %own, %none : vector<8xi1>, vector<8xi64>
          %next = arith.maxsi %offers, %so_far : vector<8xi64>
          %next_lows = arith.subi %lows, %low_step : vector<8xi64>
          scf.yield %next, %next_lows : vector<8xi64>, vector<8xi64>
        }
        %winner = vector.reduction <maxsi>, %leaders : vector<8xi64> into i64
        %low = arith.andi %winner, %column_bits : i64
        %id = arith.subi %column_bits, %low : i64
        %column = arith.index_cast %id : i64 to index
        %value = memref.load %values[%row, %column] : memref<?x?xf32>
        memref.store %id, %ids[%row, %route] : memref<?x?xi64>
        memref.store %value, %best[%row, %route] : memref<?x?xf32>
        scf.yield %winner : i64
      }
      return
    }
  }
}
// The columns of each row's k highest scores, best first, and their %values. The lower column wins a tie.
util.func private @pick(%scores: !rows, %values: !rows, %k: index) -> (!table, !rows) {
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %scores, %T_axis : !rows
  %E_axis = arith.constant 1 : index
  %E = tensor.dim %scores, %E_axis : !rows
  %value_rows_axis = arith.constant 0 : index
  %value_rows = tensor.dim %values, %value_rows_axis : !rows
  %value_columns_axis = arith.constant 1 : index
  %value_columns = tensor.dim %values, %value_columns_axis : !rows
  %ids, %best = flow.dispatch @picking::@pick[%T, %c1](%scores, %values, %T, %E, %k)
      : (!rows{%T, %E}, !rows{%value_rows, %value_columns}, index, index, index) -> (!table{%T, %k}, !rows{%T, %k})
  util.return %ids, %best : !table, !rows
}
// The k likeliest experts of each token, best first, with their softmax probabilities.
util.func private @top_k(%logits: !rows, %k: index, %renormalize: i1) -> (!table, !rows) {
  %c0 = arith.constant 0 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %logits, %T_axis : !rows
  %ids, %best = util.call @pick(%logits, %logits, %k) : (!rows, !rows, index) -> (!table, !rows)
  // Softmax, over the chosen experts when renormalizing and otherwise over all.
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%T) : !vector
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !vector) -> !vector
  %best_totals = linalg.generic {indexing_maps = [affine_map<(t, e) -> (t, e)>, affine_map<(t, e) -> (t)>], iterator_types = ["parallel", "reduction"]} ins(%best : !rows) outs(%zeros : !vector) {
  ^bb0(%logit: f32, %sum: f32):
    %token = linalg.index 0 : index
    %peak = tensor.extract %best[%token, %c0] : !rows
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
    %next = arith.addf %sum, %likelihood : f32
    linalg.yield %next : f32
  } -> !vector
  %logits_totals = linalg.generic {indexing_maps = [affine_map<(t, e) -> (t, e)>, affine_map<(t, e) -> (t)>], iterator_types = ["parallel", "reduction"]} ins(%logits : !rows) outs(%zeros : !vector) {
  ^bb0(%logit: f32, %sum: f32):
    %token = linalg.index 0 : index
    %peak = tensor.extract %best[%token, %c0] : !rows
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
    %next = arith.addf %sum, %likelihood : f32
    linalg.yield %next : f32
  } -> !vector
  %empty = tensor.empty(%T, %k) : !rows
  %weights = linalg.generic {indexing_maps = [affine_map<(t, j) -> (t, j)>, affine_map<(t, j) -> (t)>, affine_map<(t, j) -> (t)>, affine_map<(t, j) -> (t, j)>], iterator_types = ["parallel", "parallel"]} ins(%best, %best_totals, %logits_totals : !rows, !vector, !vector) outs(%empty : !rows) {
  ^bb0(%logit: f32, %of_chosen: f32, %of_all: f32, %unused: f32):
    %total = arith.select %renormalize, %of_chosen, %of_all : f32
    %token = linalg.index 0 : index
    %peak = tensor.extract %best[%token, %c0] : !rows
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
    %weight = arith.divf %likelihood, %total : f32
    linalg.yield %weight : f32
  } -> !rows
  util.return %ids, %weights : !table, !rows
}
// DeepSeek-V3's routing, on top of tiled/routing.mlir. A bias steers the choice of experts, but not their weights.
!ranks = tensor<?x?xi32>
// Each score's place in its row, from 0 for the best. Counting needs no sort, and gives distinct ranks even to NaN.
util.func private @rank(%scores: !rows) -> !ranks {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %scores, %T_axis : !rows
  %E_axis = arith.constant 1 : index
  %E = tensor.dim %scores, %E_axis : !rows
  %no_ranks_value = arith.constant 0 : i32
  %no_ranks_empty = tensor.empty(%T, %E) : !ranks
  %no_ranks = linalg.fill ins(%no_ranks_value : i32) outs(%no_ranks_empty : !ranks) -> !ranks
  %ranks = linalg.generic {indexing_maps = [affine_map<(t, e, f) -> (t, e)>, affine_map<(t, e, f) -> (t, f)>, affine_map<(t, e, f) -> (t, e)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%scores, %scores : !rows, !rows) outs(%no_ranks : !ranks) {
  ^bb0(%own: f32, %other: f32, %rank: i32):
    %own_id = linalg.index 1 : index
    %other_id = linalg.index 2 : index
  %own_key_31 = arith.constant 31 : i32
  %own_key_magnitude = arith.constant 2147483647 : i32
  %own_key_bits = arith.bitcast %own : f32 to i32
  %own_key_sign = arith.shrsi %own_key_bits, %own_key_31 : i32
  %own_key_flip = arith.andi %own_key_sign, %own_key_magnitude : i32
  %own_key_complement = arith.xori %own_key_bits, %own_key_flip : i32
  %own_key = arith.subi %own_key_complement, %own_key_sign : i32
  %other_key_31 = arith.constant 31 : i32
  %other_key_magnitude = arith.constant 2147483647 : i32
  %other_key_bits = arith.bitcast %other : f32 to i32
  %other_key_sign = arith.shrsi %other_key_bits, %other_key_31 : i32
  %other_key_flip = arith.andi %other_key_sign, %other_key_magnitude : i32
  %other_key_complement = arith.xori %other_key_bits, %other_key_flip : i32
  %other_key = arith.subi %other_key_complement, %other_key_sign : i32
    %higher = arith.cmpi sgt, %other_key, %own_key : i32
    %equal = arith.cmpi eq, %other_key, %own_key : i32
    %earlier = arith.cmpi ult, %other_id, %own_id : index
    %wins_tie = arith.andi %equal, %earlier : i1
    %ahead = arith.ori %higher, %wins_tie : i1
    %step = arith.extui %ahead : i1 to i32
    %next = arith.addi %rank, %step : i32
    linalg.yield %next : i32
  } -> !ranks
  util.return %ranks : !ranks
}
// Each expert's score, and that plus its bias.
util.func private @sigmoid_scores(%logits: !rows, %bias: !vector) -> (!rows, !rows) {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %logits, %T_axis : !rows
  %E_axis = arith.constant 1 : index
  %E = tensor.dim %logits, %E_axis : !rows
  %empty = tensor.empty(%T, %E) : !rows
  %scores, %steered = linalg.generic {indexing_maps = [affine_map<(t, e) -> (t, e)>, affine_map<(t, e) -> (e)>, affine_map<(t, e) -> (t, e)>, affine_map<(t, e) -> (t, e)>], iterator_types = ["parallel", "parallel"]} ins(%logits, %bias : !rows, !vector) outs(%empty, %empty : !rows, !rows) {
  ^bb0(%logit: f32, %nudge: f32, %unused: f32, %also_unused: f32):
    %score = ktiree.elementwise @sigmoid(%logit) : f32
    %sum = arith.addf %score, %nudge : f32
    linalg.yield %score, %sum : f32, f32
  } -> (!rows, !rows)
  util.return %scores, %steered : !rows, !rows
}
// The experts that a %table [vocabulary * k] lists for each token, and their scores.
util.func private @listed_routes(%logits: !rows, %tokens: !integers, %table: !integers, %k: index) -> (!table, !rows) {
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %logits, %T_axis : !rows
  %E_axis = arith.constant 1 : index
  %E = tensor.dim %logits, %E_axis : !rows
  %listed_axis = arith.constant 0 : index
  %listed = tensor.dim %table, %listed_axis : !integers
  %vocabulary = arith.divui %listed, %k : index
  %last_token = arith.subi %vocabulary, %c1 : index
  %last_expert = arith.subi %E, %c1 : index
  %no_ids = tensor.empty(%T, %k) : !table
  %no_scores = tensor.empty(%T, %k) : !rows
  %ids, %scores = linalg.generic {indexing_maps = [affine_map<(t, j) -> (t)>, affine_map<(t, j) -> (t, j)>, affine_map<(t, j) -> (t, j)>], iterator_types = ["parallel", "parallel"]} ins(%tokens : !integers) outs(%no_ids, %no_scores : !table, !rows) {
  ^bb0(%token_id: i64, %unused: i64, %also_unused: f32):
    %row = linalg.index 0 : index
    %route = linalg.index 1 : index
  %token_unchecked = arith.index_cast %token_id : i64 to index
  %token = arith.minui %token_unchecked, %last_token : index
    %first = arith.muli %token, %k : index
    %at = arith.addi %first, %route : index
    %id = tensor.extract %table[%at] : !integers
  %expert_unchecked = arith.index_cast %id : i64 to index
  %expert = arith.minui %expert_unchecked, %last_expert : index
    %logit = tensor.extract %logits[%row, %expert] : !rows
    %score = ktiree.elementwise @sigmoid(%logit) : f32
    linalg.yield %id, %score : i64, f32
  } -> (!table, !rows)
  util.return %ids, %scores : !table, !rows
}
// Sets scores to -infinity outside the %chosen groups whose two best add up to the most.
util.func private @keep_best_groups(%scores: !rows, %G: index, %chosen: index) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %scores, %T_axis : !rows
  %E_axis = arith.constant 1 : index
  %E = tensor.dim %scores, %E_axis : !rows
  %size = arith.divui %E, %G : index
  %grouped = tensor.expand_shape %scores [[0], [1, 2]] output_shape [%T, %G, %size] : !rows into !heads
  %lowest_value = arith.constant 0xFF800000 : f32
  %lowest_empty = tensor.empty(%T, %G) : !rows
  %lowest = linalg.fill ins(%lowest_value : f32) outs(%lowest_empty : !rows) -> !rows
  %firsts, %seconds = linalg.generic {indexing_maps = [affine_map<(t, g, e) -> (t, g, e)>, affine_map<(t, g, e) -> (t, g)>, affine_map<(t, g, e) -> (t, g)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%grouped : !heads) outs(%lowest, %lowest : !rows, !rows) {
  ^bb0(%score: f32, %first: f32, %second: f32):
    %leads = arith.cmpf ogt, %score, %first : f32
    %winner = arith.select %leads, %score, %first : f32
    %loser = arith.select %leads, %first, %score : f32
    %follows = arith.cmpf ogt, %loser, %second : f32
    %runner_up = arith.select %follows, %loser, %second : f32
    linalg.yield %winner, %runner_up : f32, f32
  } -> (!rows, !rows)
  %sums = linalg.map { arith.addf } ins(%firsts, %seconds : !rows, !rows) outs(%lowest_empty : !rows)
  %ranks = util.call @rank(%sums) : (!rows) -> !ranks
  %empty = tensor.empty(%T, %G, %size) : !heads
  %kept = linalg.generic {indexing_maps = [affine_map<(t, g, e) -> (t, g, e)>, affine_map<(t, g, e) -> (t, g)>, affine_map<(t, g, e) -> (t, g, e)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%grouped, %ranks : !heads, !ranks) outs(%empty : !heads) {
  ^bb0(%score: f32, %rank: i32, %unused: f32):
    %limit = arith.index_cast %chosen : index to i32
    %stays = arith.cmpi ult, %rank, %limit : i32
    %result = arith.select %stays, %score, %lowest_value : f32
    linalg.yield %result : f32
  } -> !heads
  %flat = tensor.collapse_shape %kept [[0], [1, 2]] : !heads into !rows
  util.return %flat : !rows
}
// Scales each token's weights by %scale, after making them add up to 1 if asked.
util.func private @scale_routes(%weights: !rows, %renormalize: i1, %scale: f32) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %weights, %T_axis : !rows
  %k_axis = arith.constant 1 : index
  %k = tensor.dim %weights, %k_axis : !rows
  %tiny_value = arith.constant 1.0e-20 : f32
  %tiny_empty = tensor.empty(%T) : !vector
  %tiny = linalg.fill ins(%tiny_value : f32) outs(%tiny_empty : !vector) -> !vector
  %totals = linalg.reduce { arith.addf } ins(%weights : !rows) outs(%tiny : !vector) dimensions = [1]
  %empty = tensor.empty(%T, %k) : !rows
  %scaled = linalg.generic {indexing_maps = [affine_map<(t, j) -> (t, j)>, affine_map<(t, j) -> (t)>, affine_map<(t, j) -> (t, j)>], iterator_types = ["parallel", "parallel"]} ins(%weights, %totals : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%weight: f32, %total: f32, %unused: f32):
    %share = arith.divf %weight, %total : f32
    %plain = arith.select %renormalize, %share, %weight : f32
    %result = arith.mulf %plain, %scale : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %scaled : !rows
}
// The small steps that some families take between operators.
util.func private @add_bias(%x: !rows, %vector: !vector) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (h)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%x, %vector : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %of_column: f32, %unused: f32):
    %result = arith.addf %value, %of_column : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
util.func private @scale_columns(%x: !rows, %vector: !vector) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (h)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%x, %vector : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %of_column: f32, %unused: f32):
    %result = arith.mulf %value, %of_column : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
// values * sigmoid(x . weight)
util.func private @gate_rows(%values: !rows, %x: !rows, %weight: !vector) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%T) : !vector
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !vector) -> !vector
  %logits = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (h)>, affine_map<(t, h) -> (t)>], iterator_types = ["parallel", "reduction"]} ins(%x, %weight : !rows, !vector) outs(%zeros : !vector) {
  ^bb0(%value: f32, %factor: f32, %sum: f32):
    %next = math.fma %value, %factor, %sum : f32
    linalg.yield %next : f32
  } -> !vector
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%values, %logits : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %logit: f32, %unused: f32):
    %share = ktiree.elementwise @sigmoid(%logit) : f32
    %result = arith.mulf %value, %share : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
util.func private @divide(%x: !rows, %divisor: f32) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.map ins(%x : !rows) outs(%empty : !rows) (%value: f32, %unused: f32) {
    %quotient = arith.divf %value, %divisor : f32
    linalg.yield %quotient : f32
  }
  util.return %y : !rows
}
util.func private @soft_cap(%x: !rows, %constant: f32) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.map ins(%x : !rows) outs(%empty : !rows) (%value: f32, %unused: f32) {
    %result = ktiree.elementwise @soft_cap(%value, %constant) : f32
    linalg.yield %result : f32
  }
  util.return %y : !rows
}
util.func private @silu_of_mean(%x: !rows, %constant: f32) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.map ins(%x : !rows) outs(%empty : !rows) (%value: f32, %unused: f32) {
    %result = ktiree.elementwise @silu_of_mean(%value, %constant) : f32
    linalg.yield %result : f32
  }
  util.return %y : !rows
}
util.func private @share_of_mean(%x: !rows, %constant: f32) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.map ins(%x : !rows) outs(%empty : !rows) (%value: f32, %unused: f32) {
    %result = ktiree.elementwise @share_of_mean(%value, %constant) : f32
    linalg.yield %result : f32
  }
  util.return %y : !rows
}
util.func private @filled(%T: index, %H: index, %value: f32) -> !rows {
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.fill ins(%value : f32) outs(%empty : !rows) -> !rows
  util.return %y : !rows
}
// (x + update) * factor[0]
util.func private @add_and_scale(%x: !rows, %update: !rows, %factor: !vector) -> !rows {
  %c0 = arith.constant 0 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%x, %update : !rows, !rows) outs(%empty : !rows) {
  ^bb0(%old: f32, %new: f32, %unused: f32):
    %scale = tensor.extract %factor[%c0] : !vector
    %sum = arith.addf %old, %new : f32
    %result = arith.mulf %sum, %scale : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
// Each route's weight times its expert's scale.
util.func private @scale_by_expert(%weights: !rows, %ids: !table, %scales: !vector) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %weights, %T_axis : !rows
  %k_axis = arith.constant 1 : index
  %k = tensor.dim %weights, %k_axis : !rows
  %empty = tensor.empty(%T, %k) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, k) -> (t, k)>, affine_map<(t, k) -> (t, k)>, affine_map<(t, k) -> (t, k)>], iterator_types = ["parallel", "parallel"]} ins(%weights, %ids : !rows, !table) outs(%empty : !rows) {
  ^bb0(%weight: f32, %id: i64, %unused: f32):
    %expert = arith.index_cast %id : i64 to index
    %scale = tensor.extract %scales[%expert] : !vector
    %result = arith.mulf %weight, %scale : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %y : !rows
}
// queries * (1 + rate * ln(1 + floor(position / period)))
util.func private @grow_queries(%queries: !heads, %positions: !integers, %rate: f32, %period: i64) -> !heads {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %queries, %T_axis : !heads
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %queries, %H_axis : !heads
  %D_axis = arith.constant 2 : index
  %D = tensor.dim %queries, %D_axis : !heads
  %empty = tensor.empty(%T, %H, %D) : !heads
  %y = linalg.generic {indexing_maps = [affine_map<(t, h, d) -> (t, h, d)>, affine_map<(t, h, d) -> (t)>, affine_map<(t, h, d) -> (t, h, d)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%queries, %positions : !heads, !integers) outs(%empty : !heads) {
  ^bb0(%value: f32, %position: i64, %unused: f32):
    %one = arith.constant 1.0 : f32
    %periods = arith.divui %position, %period : i64
    %count = arith.uitofp %periods : i64 to f32
    %logarithm = math.log1p %count : f32
    %factor = math.fma %logarithm, %rate, %one : f32
    %result = arith.mulf %value, %factor : f32
    linalg.yield %result : f32
  } -> !heads
  util.return %y : !heads
}
// Moves activations between rows and heads, with no arithmetic.
util.func private @split_heads(%x: !rows, %heads: index, %channels: index) -> !heads {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %y = tensor.expand_shape %x [[0], [1, 2]] output_shape [%T, %heads, %channels] : !rows into !heads
  util.return %y : !heads
}
util.func private @join_heads(%x: !heads) -> !rows {
  %y = tensor.collapse_shape %x [[0], [1, 2]] : !heads into !rows
  util.return %y : !rows
}
util.func private @split_outer_axis(%x: !rows, %first: index, %second: index) -> !heads {
  %D_axis = arith.constant 1 : index
  %D = tensor.dim %x, %D_axis : !rows
  %y = tensor.expand_shape %x [[0, 1], [2]] output_shape [%first, %second, %D] : !rows into !heads
  util.return %y : !heads
}
util.func private @join_outer_axes(%x: !heads) -> !rows {
  %y = tensor.collapse_shape %x [[0, 1], [2]] : !heads into !rows
  util.return %y : !rows
}
util.func private @swap_outer_axes(%x: !heads) -> !heads {
  %A_axis = arith.constant 0 : index
  %A = tensor.dim %x, %A_axis : !heads
  %B_axis = arith.constant 1 : index
  %B = tensor.dim %x, %B_axis : !heads
  %D_axis = arith.constant 2 : index
  %D = tensor.dim %x, %D_axis : !heads
  %empty = tensor.empty(%B, %A, %D) : !heads
  %y = linalg.transpose ins(%x : !heads) outs(%empty : !heads) permutation = [1, 0, 2]
  util.return %y : !heads
}
util.func private @join_channels(%first: !heads, %second: !heads) -> !heads {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %first, %T_axis : !heads
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %first, %H_axis : !heads
  %A_axis = arith.constant 2 : index
  %A = tensor.dim %first, %A_axis : !heads
  %B_axis = arith.constant 2 : index
  %B = tensor.dim %second, %B_axis : !heads
  %D = arith.addi %A, %B : index
  %empty = tensor.empty(%T, %H, %D) : !heads
  %begun = tensor.insert_slice %first into %empty[0, 0, 0] [%T, %H, %A] [1, 1, 1] : !heads into !heads
  %y = tensor.insert_slice %second into %begun[0, 0, %A] [%T, %H, %B] [1, 1, 1] : !heads into !heads
  util.return %y : !heads
}
util.func private @pick_rows(%x: !rows, %picks: !integers) -> !rows {
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %P_axis = arith.constant 0 : index
  %P = tensor.dim %picks, %P_axis : !integers
  %last_row = arith.subi %T, %c1 : index
  %empty = tensor.empty(%P, %H) : !rows
  %picked = linalg.generic {indexing_maps = [affine_map<(p, h) -> (p)>, affine_map<(p, h) -> (p, h)>], iterator_types = ["parallel", "parallel"]} ins(%picks : !integers) outs(%empty : !rows) {
  ^bb0(%pick: i64, %unused: f32):
  %row_unchecked = arith.index_cast %pick : i64 to index
  %row = arith.minui %row_unchecked, %last_row : index
    %column = linalg.index 1 : index
    %value = tensor.extract %x[%row, %column] : !rows
    linalg.yield %value : f32
  } -> !rows
  util.return %picked : !rows
}
util.func private @pick_encoded_rows(%x: !encoded, %picks: !integers) -> !encoded {
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !encoded
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !encoded
  %P_axis = arith.constant 0 : index
  %P = tensor.dim %picks, %P_axis : !integers
  %last_row = arith.subi %T, %c1 : index
  %empty = tensor.empty(%P, %H) : !encoded
  %picked = linalg.generic {indexing_maps = [affine_map<(p, h) -> (p)>, affine_map<(p, h) -> (p, h)>], iterator_types = ["parallel", "parallel"]} ins(%picks : !integers) outs(%empty : !encoded) {
  ^bb0(%pick: i64, %unused: i32):
  %row_unchecked = arith.index_cast %pick : i64 to index
  %row = arith.minui %row_unchecked, %last_row : index
    %column = linalg.index 1 : index
    %value = tensor.extract %x[%row, %column] : !encoded
    linalg.yield %value : i32
  } -> !encoded
  util.return %picked : !encoded
}
util.func private @table_row(%tables: !table, %row: index) -> !table {
  %M_axis = arith.constant 1 : index
  %M = tensor.dim %tables, %M_axis : !table
  %slice = tensor.extract_slice %tables[%row, 0] [1, %M] [1, 1] : !table to tensor<1x?xi64>
  %table = tensor.cast %slice : tensor<1x?xi64> to !table
  util.return %table : !table
}
// Adds the shards' results in order. Each has at least %T rows, so that all of them are aligned.
util.func private @merge(%parts: !heads, %T: index, %H: index) -> !rows {
  %start_value = arith.constant 0.0 : f32
  %start_empty = tensor.empty(%T, %H) : !rows
  %start = linalg.fill ins(%start_value : f32) outs(%start_empty : !rows) -> !rows
  %N_axis = arith.constant 0 : index
  %N = tensor.dim %parts, %N_axis : !heads
  %used = tensor.extract_slice %parts[0, 0, 0] [%N, %T, %H] [1, 1, 1] : !heads to !heads
  %sum = linalg.generic {indexing_maps = [affine_map<(t, h, n) -> (n, t, h)>, affine_map<(t, h, n) -> (t, h)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%used : !heads) outs(%start : !rows) 
attrs = {compilation_info = #iree_codegen.compilation_info<
    lowering_config = #iree_cpu.lowering_config<distribution = [4, 1024, 0], vector_common_parallel = [1, 32, 0]
        , vector_reduction = [0, 0, 1]>,
    translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {enable_loop_peeling}>>}
 {
  ^bb0(%part: f32, %so_far: f32):
    %next = arith.addf %so_far, %part : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %sum : !rows
}
// A target supplies @attend: grouped-query attention in which each token sees its own sequence, up to its own
// position, in the pages that are %chosen, of which it takes the first %reach. It also gives the log-sum-exp of
// the scores. A token that sees nothing gets zeros and -infinity.
// A %window other than 0 hides all but so many tokens. Then every page is chosen, and a sequence's positions are in order.
// Kernels that are rendered with `has_sinks` take one more score for each head, which has no value.
// Attention in linalg alone. It holds every score at once, so callers limit tokens * heads * positions.
!scores = tensor<?x?x?x64xf32>  // [tokens, heads, pages, 64]
util.func private @attend(%queries: !heads, %pages: !pages, %bits: index, %layer: index, %sequences: !integers, %positions: !integers, %tables: !table,
    %chosen: !chosen, %reach: index, %window: index, %scale: f32, %V: index) -> (!heads, !rows) {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %queries, %T_axis : !heads
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %queries, %H_axis : !heads
  %depth_axis = arith.constant 2 : index
  %depth = tensor.dim %queries, %depth_axis : !heads
  %layers_axis = arith.constant 0 : index
  %layers = tensor.dim %pages, %layers_axis : !pages
  %blocks_axis = arith.constant 1 : index
  %blocks = tensor.dim %pages, %blocks_axis : !pages
  %kv_heads_axis = arith.constant 2 : index
  %kv_heads = tensor.dim %pages, %kv_heads_axis : !pages
  %page_size_axis = arith.constant 3 : index
  %page_size = tensor.dim %pages, %page_size_axis : !pages
  %sequence_count_axis = arith.constant 0 : index
  %sequence_count = tensor.dim %sequences, %sequence_count_axis : !integers
  %position_count_axis = arith.constant 0 : index
  %position_count = tensor.dim %positions, %position_count_axis : !integers
  %B_axis = arith.constant 0 : index
  %B = tensor.dim %tables, %B_axis : !table
  %M_axis = arith.constant 1 : index
  %M = tensor.dim %tables, %M_axis : !table
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %c8 = arith.constant 8 : index
  %c16 = arith.constant 16 : index
  %c32 = arith.constant 32 : index
  %c64 = arith.constant 64 : index
  %last_sequence = arith.subi %B, %c1 : index
  %last_block = arith.subi %blocks, %c1 : index
  %capacity = arith.muli %M, %c64 : index
  %last_position = arith.subi %capacity, %c1 : index
  %selections_axis = arith.constant 0 : index
  %selections = tensor.dim %chosen, %selections_axis : !chosen
  %S_axis = arith.constant 1 : index
  %S = tensor.dim %chosen, %S_axis : !chosen
  %C_axis = arith.constant 2 : index
  %C = tensor.dim %chosen, %C_axis : !chosen
  %last_selection = arith.subi %selections, %c1 : index
  %last_entry = arith.subi %C, %c1 : index
  %last_in_table = arith.subi %M, %c1 : index
  %value_vectors = arith.ceildivui %V, %c16 : index
  %width = arith.muli %value_vectors, %c16 : index
  %is_float = arith.cmpi uge, %bits, %c16 : index
  %is_bf16 = arith.cmpi ugt, %bits, %c16 : index  // It is given as 17.
  %code_bits = arith.minui %bits, %c16 : index
  %is_q4 = arith.cmpi eq, %bits, %c4 : index
  %channel_bytes = arith.muli %code_bits, %c8 : index
  %channel_scale_bytes = arith.select %is_float, %c0, %c4 : index
  %key_codes_at = arith.constant 0 : index
  %key_scales_at = arith.muli %depth, %channel_bytes : index
  %key_scale_bytes = arith.muli %depth, %channel_scale_bytes : index
  %value_codes_at = arith.addi %key_scales_at, %key_scale_bytes : index
  %value_code_bytes = arith.muli %width, %channel_bytes : index
  %value_scales_at = arith.addi %value_codes_at, %value_code_bytes : index
  %page_bytes = arith.muli %page_size, %c2 : index
  %has_values = arith.cmpi ugt, %page_bytes, %value_codes_at : index  // Otherwise they are the keys' first channels.
  %has_window = arith.cmpi ne, %window, %c0 : index
  %no_window = arith.constant 2147483647 : index
  %sight = arith.select %has_window, %window, %no_window : index
  %group = arith.divui %H, %kv_heads : index
  %last_half = arith.subi %page_size, %c1 : index
  %entry_bytes = arith.select %is_float, %c2, %c1 : index
  %value_pairs = arith.divui %width, %c2 : index
  %value_entries = arith.select %is_q4, %value_pairs, %width : index
  %value_groups = arith.divui %width, %c32 : index
  %hidden_score = arith.constant 0xFF800000 : f32
  %no_scores_value = arith.constant 0.0 : f32
  %no_scores_empty = tensor.empty(%T, %H, %reach) : !scores
  %no_scores = linalg.fill ins(%no_scores_value : f32) outs(%no_scores_empty : !scores) -> !scores
  %no_peaks_value = arith.constant -3.0e38 : f32
  %no_peaks_empty = tensor.empty(%T, %H) : !rows
  %no_peaks = linalg.fill ins(%no_peaks_value : f32) outs(%no_peaks_empty : !rows) -> !rows
  %scores = linalg.generic {indexing_maps = [affine_map<(t, h, p, n, d) -> (t, h, d)>, affine_map<(t, h, p, n, d) -> (t)>, affine_map<(t, h, p, n, d) -> (t)>, affine_map<(t, h, p, n, d) -> (t, h, p, n)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction"]}
      ins(%queries, %sequences, %positions : !heads, !integers, !integers) outs(%no_scores : !scores) {
  ^bb0(%query: f32, %sequence_id: i64, %position_id: i64, %sum: f32):
    %head = linalg.index 1 : index
    %rank = linalg.index 2 : index
    %place = linalg.index 3 : index
    %kv_head = arith.divui %head, %group : index
  %sequence_unchecked = arith.index_cast %sequence_id : i64 to index
  %sequence = arith.minui %sequence_unchecked, %last_sequence : index
    %selection = arith.minui %sequence, %last_selection : index
  %stream_scaled = arith.muli %head, %S : index
  %stream = arith.divui %stream_scaled, %H : index
    %page_nearest = arith.minui %rank, %last_entry : index
    %page_listed_id = tensor.extract %chosen[%selection, %stream, %page_nearest] : !chosen
  %page_listed_unchecked = arith.index_cast %page_listed_id : i64 to index
  %page_listed = arith.minui %page_listed_unchecked, %M : index
    %page_beyond = arith.subi %rank, %page_nearest : index
    %page = arith.addi %page_listed, %page_beyond : index
    %page_in_table = arith.minui %page, %last_in_table : index
    %block_id = tensor.extract %tables[%sequence, %page_in_table] : !table
  %block_unchecked = arith.index_cast %block_id : i64 to index
  %block = arith.minui %block_unchecked, %last_block : index
    %signed_position = arith.index_cast %position_id : i64 to index
    %bounded_position = arith.minsi %signed_position, %last_position : index
    %signed_seen = arith.addi %bounded_position, %c1 : index
    %seen = arith.maxsi %signed_seen, %c0 : index
    %page_start = arith.muli %page, %c64 : index
    %key_position = arith.addi %page_start, %place : index
    %age = arith.subi %seen, %key_position : index
    %is_past = arith.cmpi ult, %key_position, %seen : index
    %is_recent = arith.cmpi ule, %age, %sight : index
    %visible = arith.andi %is_past, %is_recent : i1
    %channel = linalg.index 4 : index
    %channel_group = arith.divui %channel, %c32 : index
    %first_pair = arith.muli %channel_group, %c16 : index
    %pair_in_group = arith.remui %channel, %c16 : index
    %pair = arith.addi %first_pair, %pair_in_group : index
    %entry = arith.select %is_q4, %pair, %channel : index
    %upper = arith.andi %channel, %c16 : index
    %code_key_row = arith.muli %entry, %c64 : index
    %code_key = arith.addi %code_key_row, %place : index
    %code_key_offset = arith.muli %code_key, %entry_bytes : index
    %code_key_byte = arith.addi %key_codes_at, %code_key_offset : index
    %code_value_row = arith.muli %place, %value_entries : index
    %code_value = arith.addi %code_value_row, %entry : index
    %code_value_offset = arith.muli %code_value, %entry_bytes : index
    %code_value_byte = arith.addi %value_codes_at, %code_value_offset : index
    %code_byte = arith.select %has_values, %code_key_byte, %code_key_byte : index
    %code_half = arith.shrui %code_byte, %c1 : index
    %code_inside = arith.minui %code_half, %last_half : index
    %code = tensor.extract %pages[%layer, %block, %kv_head, %code_inside] : !pages
    %scale_bits_key_row = arith.muli %channel_group, %c64 : index
    %scale_bits_key = arith.addi %scale_bits_key_row, %place : index
    %scale_bits_key_offset = arith.muli %scale_bits_key, %c2 : index
    %scale_bits_key_byte = arith.addi %key_scales_at, %scale_bits_key_offset : index
    %scale_bits_value_row = arith.muli %place, %value_groups : index
    %scale_bits_value = arith.addi %scale_bits_value_row, %channel_group : index
    %scale_bits_value_offset = arith.muli %scale_bits_value, %c2 : index
    %scale_bits_value_byte = arith.addi %value_scales_at, %scale_bits_value_offset : index
    %scale_bits_byte = arith.select %has_values, %scale_bits_key_byte, %scale_bits_key_byte : index
    %scale_bits_half = arith.shrui %scale_bits_byte, %c1 : index
    %scale_bits_inside = arith.minui %scale_bits_half, %last_half : index
    %scale_bits = tensor.extract %pages[%layer, %block, %kv_head, %scale_bits_inside] : !pages
    %odd = arith.andi %code_byte, %c1 : index
    %byte_shift = arith.muli %odd, %c8 : index
    %nibble_shift = arith.shrui %upper, %c2 : index
    %extra_shift = arith.select %is_q4, %nibble_shift, %c0 : index
    %shift = arith.addi %byte_shift, %extra_shift : index
    %short_shift = arith.index_cast %shift : index to i16
    %shifted = arith.shrui %code, %short_shift : i16
    %byte = arith.trunci %shifted : i16 to i8
    %fifteen = arith.constant 15 : i8
    %eight = arith.constant 8 : i8
    %nibble = arith.andi %byte, %fifteen : i8
    %centred = arith.subi %nibble, %eight : i8
    %level = arith.select %is_q4, %centred, %byte : i8
    %float_level = arith.sitofp %level : i8 to f32
    %float_bits = arith.select %is_float, %code, %scale_bits : i16
    %half = arith.bitcast %float_bits : i16 to f16
    %single = arith.extf %half : f16 to f32
    %dequantized = arith.mulf %float_level, %single : f32
    %code_word = arith.extui %code : i16 to i32
    %half_word = arith.constant 16 : i32
    %upper_half = arith.shli %code_word, %half_word : i32
    %from_bf16 = arith.bitcast %upper_half : i32 to f32
    %float = arith.select %is_bf16, %from_bf16, %single : f32
    %stored = arith.select %is_float, %float, %dequantized : f32
    %scaled = arith.mulf %query, %scale : f32
    %product = arith.mulf %scaled, %stored : f32
    %term = arith.select %visible, %product, %hidden_score : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !scores
  %peaks = linalg.reduce { arith.maximumf } ins(%scores : !scores) outs(%no_peaks : !rows) dimensions = [2, 3]
  %likelihoods = linalg.generic {indexing_maps = [affine_map<(t, h, p, n) -> (t, h, p, n)>, affine_map<(t, h, p, n) -> (t, h)>, affine_map<(t, h, p, n) -> (t, h, p, n)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%scores, %peaks : !scores, !rows) outs(%no_scores_empty : !scores) {
  ^bb0(%score: f32, %peak: f32, %unused: f32):
    %gap = arith.subf %score, %peak : f32
    %likelihood = math.exp %gap : f32
    %is_hidden = arith.cmpf oeq, %score, %hidden_score : f32
    %kept = arith.select %is_hidden, %no_scores_value, %likelihood : f32
    linalg.yield %kept : f32
  } -> !scores
  // Hidden places add exact zeros, so that neither stale values nor the tables' width changes a bit.
  %no_totals_value = arith.constant 0.0 : f32
  %no_totals_empty = tensor.empty(%T, %H) : !rows
  %no_totals = linalg.fill ins(%no_totals_value : f32) outs(%no_totals_empty : !rows) -> !rows
  %totals = linalg.reduce { arith.addf } ins(%likelihoods : !scores) outs(%no_totals : !rows) dimensions = [2, 3]
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%T, %H, %V) : !heads
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !heads) -> !heads
  %sums = linalg.generic {indexing_maps = [affine_map<(t, h, d, p, n) -> (t, h, p, n)>, affine_map<(t, h, d, p, n) -> (t)>, affine_map<(t, h, d, p, n) -> (t)>, affine_map<(t, h, d, p, n) -> (t, h, d)>], iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%likelihoods, %sequences, %positions : !scores, !integers, !integers) outs(%zeros : !heads) {
  ^bb0(%likelihood: f32, %sequence_id: i64, %position_id: i64, %sum: f32):
    %head = linalg.index 1 : index
    %rank = linalg.index 3 : index
    %place = linalg.index 4 : index
    %kv_head = arith.divui %head, %group : index
  %sequence_unchecked = arith.index_cast %sequence_id : i64 to index
  %sequence = arith.minui %sequence_unchecked, %last_sequence : index
    %selection = arith.minui %sequence, %last_selection : index
  %stream_scaled = arith.muli %head, %S : index
  %stream = arith.divui %stream_scaled, %H : index
    %page_nearest = arith.minui %rank, %last_entry : index
    %page_listed_id = tensor.extract %chosen[%selection, %stream, %page_nearest] : !chosen
  %page_listed_unchecked = arith.index_cast %page_listed_id : i64 to index
  %page_listed = arith.minui %page_listed_unchecked, %M : index
    %page_beyond = arith.subi %rank, %page_nearest : index
    %page = arith.addi %page_listed, %page_beyond : index
    %page_in_table = arith.minui %page, %last_in_table : index
    %block_id = tensor.extract %tables[%sequence, %page_in_table] : !table
  %block_unchecked = arith.index_cast %block_id : i64 to index
  %block = arith.minui %block_unchecked, %last_block : index
    %signed_position = arith.index_cast %position_id : i64 to index
    %bounded_position = arith.minsi %signed_position, %last_position : index
    %signed_seen = arith.addi %bounded_position, %c1 : index
    %seen = arith.maxsi %signed_seen, %c0 : index
    %page_start = arith.muli %page, %c64 : index
    %key_position = arith.addi %page_start, %place : index
    %age = arith.subi %seen, %key_position : index
    %is_past = arith.cmpi ult, %key_position, %seen : index
    %is_recent = arith.cmpi ule, %age, %sight : index
    %visible = arith.andi %is_past, %is_recent : i1
    %channel = linalg.index 2 : index
    %channel_group = arith.divui %channel, %c32 : index
    %first_pair = arith.muli %channel_group, %c16 : index
    %pair_in_group = arith.remui %channel, %c16 : index
    %pair = arith.addi %first_pair, %pair_in_group : index
    %entry = arith.select %is_q4, %pair, %channel : index
    %upper = arith.andi %channel, %c16 : index
    %code_key_row = arith.muli %entry, %c64 : index
    %code_key = arith.addi %code_key_row, %place : index
    %code_key_offset = arith.muli %code_key, %entry_bytes : index
    %code_key_byte = arith.addi %key_codes_at, %code_key_offset : index
    %code_value_row = arith.muli %place, %value_entries : index
    %code_value = arith.addi %code_value_row, %entry : index
    %code_value_offset = arith.muli %code_value, %entry_bytes : index
    %code_value_byte = arith.addi %value_codes_at, %code_value_offset : index
    %code_byte = arith.select %has_values, %code_value_byte, %code_key_byte : index
    %code_half = arith.shrui %code_byte, %c1 : index
    %code_inside = arith.minui %code_half, %last_half : index
    %code = tensor.extract %pages[%layer, %block, %kv_head, %code_inside] : !pages
    %scale_bits_key_row = arith.muli %channel_group, %c64 : index
    %scale_bits_key = arith.addi %scale_bits_key_row, %place : index
    %scale_bits_key_offset = arith.muli %scale_bits_key, %c2 : index
    %scale_bits_key_byte = arith.addi %key_scales_at, %scale_bits_key_offset : index
    %scale_bits_value_row = arith.muli %place, %value_groups : index
    %scale_bits_value = arith.addi %scale_bits_value_row, %channel_group : index
    %scale_bits_value_offset = arith.muli %scale_bits_value, %c2 : index
    %scale_bits_value_byte = arith.addi %value_scales_at, %scale_bits_value_offset : index
    %scale_bits_byte = arith.select %has_values, %scale_bits_value_byte, %scale_bits_key_byte : index
    %scale_bits_half = arith.shrui %scale_bits_byte, %c1 : index
    %scale_bits_inside = arith.minui %scale_bits_half, %last_half : index
    %scale_bits = tensor.extract %pages[%layer, %block, %kv_head, %scale_bits_inside] : !pages
    %odd = arith.andi %code_byte, %c1 : index
    %byte_shift = arith.muli %odd, %c8 : index
    %nibble_shift = arith.shrui %upper, %c2 : index
    %extra_shift = arith.select %is_q4, %nibble_shift, %c0 : index
    %shift = arith.addi %byte_shift, %extra_shift : index
    %short_shift = arith.index_cast %shift : index to i16
    %shifted = arith.shrui %code, %short_shift : i16
    %byte = arith.trunci %shifted : i16 to i8
    %fifteen = arith.constant 15 : i8
    %eight = arith.constant 8 : i8
    %nibble = arith.andi %byte, %fifteen : i8
    %centred = arith.subi %nibble, %eight : i8
    %level = arith.select %is_q4, %centred, %byte : i8
    %float_level = arith.sitofp %level : i8 to f32
    %float_bits = arith.select %is_float, %code, %scale_bits : i16
    %half = arith.bitcast %float_bits : i16 to f16
    %single = arith.extf %half : f16 to f32
    %dequantized = arith.mulf %float_level, %single : f32
    %code_word = arith.extui %code : i16 to i32
    %half_word = arith.constant 16 : i32
    %upper_half = arith.shli %code_word, %half_word : i32
    %from_bf16 = arith.bitcast %upper_half : i32 to f32
    %float = arith.select %is_bf16, %from_bf16, %single : f32
    %stored = arith.select %is_float, %float, %dequantized : f32
    %product = arith.mulf %likelihood, %stored : f32
    %term = arith.select %visible, %product, %zeros_value : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !heads
  %y = linalg.generic {indexing_maps = [affine_map<(t, h, d) -> (t, h, d)>, affine_map<(t, h, d) -> (t, h)>, affine_map<(t, h, d) -> (t, h, d)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%sums, %totals : !heads, !rows) outs(%zeros_empty : !heads) {
  ^bb0(%sum: f32, %total: f32, %unused: f32):
  %divisor_zero = arith.constant 0.0 : f32
  %divisor_one = arith.constant 1.0 : f32
  %divisor_is_empty = arith.cmpf oeq, %total, %divisor_zero : f32
  %divisor = arith.select %divisor_is_empty, %divisor_one, %total : f32
    %mean = arith.divf %sum, %divisor : f32
    linalg.yield %mean : f32
  } -> !heads
  %lse = linalg.map ins(%totals, %peaks : !rows, !rows) outs(%no_totals_empty : !rows) (%total: f32, %peak: f32, %unused: f32) {
  %result_total_zero = arith.constant 0.0 : f32
  %result_total_one = arith.constant 1.0 : f32
  %result_total_is_empty = arith.cmpf oeq, %total, %result_total_zero : f32
  %result_total = arith.select %result_total_is_empty, %result_total_one, %total : f32
  %result_of_total = math.log %result_total : f32
  %result_sum = arith.addf %result_of_total, %peak : f32
  %result_of_nothing = arith.constant 0xFF800000 : f32
  %result = arith.select %result_total_is_empty, %result_of_nothing, %result_sum : f32
    linalg.yield %result : f32
  }
  util.return %y, %lse : !heads, !rows
}
// Writes new tokens into a layer of the cache, in place. A token's bytes depend on no other token.
stream.executable private @store_in_pages {
  stream.executable.export public @store workgroups(%x: index, %y: index) -> (index, index, index) {
    %z = arith.constant 1 : index
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
    // A workgroup takes 32 tokens of one head, since neighbouring keys share cache lines.
    func.func @store(%pages_binding: !stream.binding, %keys_binding: !stream.binding, %values_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %T: index, %D: index, %V: index, %depth: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index, %page_size: index,
        %B: index, %M: index, %layer: index, %are_codes: i1) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %c8 = arith.constant 8 : index
  %c16 = arith.constant 16 : index
  %c32 = arith.constant 32 : index
  %c64 = arith.constant 64 : index
  %last_sequence = arith.subi %B, %c1 : index
  %last_block = arith.subi %blocks, %c1 : index
  %capacity = arith.muli %M, %c64 : index
  %last_position = arith.subi %capacity, %c1 : index
  %value_vectors = arith.ceildivui %V, %c16 : index
  %width = arith.muli %value_vectors, %c16 : index
  %is_float = arith.cmpi uge, %bits, %c16 : index
  %is_bf16 = arith.cmpi ugt, %bits, %c16 : index  // It is given as 17.
  %code_bits = arith.minui %bits, %c16 : index
  %is_q4 = arith.cmpi eq, %bits, %c4 : index
  %channel_bytes = arith.muli %code_bits, %c8 : index
  %channel_scale_bytes = arith.select %is_float, %c0, %c4 : index
  %key_codes_at = arith.constant 0 : index
  %key_scales_at = arith.muli %depth, %channel_bytes : index
  %key_scale_bytes = arith.muli %depth, %channel_scale_bytes : index
  %value_codes_at = arith.addi %key_scales_at, %key_scale_bytes : index
  %value_code_bytes = arith.muli %width, %channel_bytes : index
  %value_scales_at = arith.addi %value_codes_at, %value_code_bytes : index
  %page_bytes = arith.muli %page_size, %c2 : index
  %has_values = arith.cmpi ugt, %page_bytes, %value_codes_at : index  // Otherwise they are the keys' first channels.
      %layer_pages = arith.muli %blocks, %kv_heads : index
      %all_pages = arith.muli %layers, %layer_pages : index
      %all_halves = arith.muli %all_pages, %page_size : index
      %all_bytes = arith.muli %all_pages, %page_bytes : index
      %f16s = stream.binding.subspan %pages_binding[%c0] : !stream.binding -> memref<?xf16>{%all_halves}
      %i8s = stream.binding.subspan %pages_binding[%c0] : !stream.binding -> memref<?xi8>{%all_bytes}
      %keys = stream.binding.subspan %keys_binding[%c0] : !stream.binding -> memref<?x?x?xf32>{%T, %kv_heads, %D}
      %values = stream.binding.subspan %values_binding[%c0] : !stream.binding -> memref<?x?x?xf32>{%T, %kv_heads, %V}
      %sequences = stream.binding.subspan %sequences_binding[%c0] : !stream.binding -> memref<?xi64>{%T}
      %positions = stream.binding.subspan %positions_binding[%c0] : !stream.binding -> memref<?xi64>{%T}
      %tables = stream.binding.subspan %tables_binding[%c0] : !stream.binding -> memref<?x?xi64>{%B, %M}
      %stored_values = arith.select %has_values, %V, %c0 : index
      %kv_head = stream.dispatch.workgroup.id[0] : index
      %chunk = stream.dispatch.workgroup.id[1] : index
      %first_token = arith.muli %chunk, %c32 : index
      %end_of_full_share = arith.addi %first_token, %c32 : index
      %end = arith.minui %end_of_full_share, %T : index
      scf.for %token = %first_token to %end step %c1 {
        %sequence_id = memref.load %sequences[%token] : memref<?xi64>
        %position_id = memref.load %positions[%token] : memref<?xi64>
  %sequence_unchecked = arith.index_cast %sequence_id : i64 to index
  %sequence = arith.minui %sequence_unchecked, %last_sequence : index
  %position_unchecked = arith.index_cast %position_id : i64 to index
  %position = arith.minui %position_unchecked, %last_position : index
        %page = arith.divui %position, %c64 : index
        %place = arith.remui %position, %c64 : index
        %block_id = memref.load %tables[%sequence, %page] : memref<?x?xi64>
  %block_unchecked = arith.index_cast %block_id : i64 to index
  %block = arith.minui %block_unchecked, %last_block : index
        %layer_start = arith.muli %layer, %layer_pages : index
        %head_start = arith.addi %layer_start, %kv_head : index
        %block_start = arith.muli %block, %kv_heads : index
        %page_index = arith.addi %head_start, %block_start : index
        %page_start = arith.muli %page_index, %page_bytes : index
        %key_groups = arith.divui %depth, %c32 : index
        scf.index_switch %bits
        case 8 {
          scf.for %group = %c0 to %key_groups step %c1 {
          %first_channel = arith.muli %group, %c32 : index
          %members = vector.load %keys[%token, %kv_head, %first_channel] : memref<?x?x?xf32>, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, %deepest, %highest : f32
          %level = arith.constant 127.0 : f32
          %fitted = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
          %scale = arith.select %are_codes, %one, %fitted : f32
          %inverse = arith.divf %one, %scale : f32
          %inverses = vector.broadcast %inverse : f32 to vector<32xf32>
          %scaled = arith.mulf %members, %inverses : vector<32xf32>
          // Zeros give NaN here, and so does NaN, which stays in the scale.
          %zeros = arith.constant dense<0.0> : vector<32xf32>
          %magnitudes = math.absf %scaled : vector<32xf32>
          %bound = arith.constant dense<127.4> : vector<32xf32>
          %in_range = arith.cmpf olt, %magnitudes, %bound : vector<32xf32>
          %safe = arith.select %in_range, %scaled, %zeros : vector<32xi1>, vector<32xf32>
          %nudge = arith.constant dense<0.5> : vector<32xf32>
          %outward = math.copysign %nudge, %safe : vector<32xf32>
          %nudged = arith.addf %safe, %outward : vector<32xf32>
          %words = arith.fptosi %nudged : vector<32xf32> to vector<32xi32>
          %levels = arith.trunci %words : vector<32xi32> to vector<32xi8>
          %first_byte = arith.muli %group, %c32 : index
          %bytes = arith.muli %key_groups, %c32 : index
          scf.for %i = %c0 to %c32 step %c1 {
            %byte = vector.extract %levels[%i] : i8 from vector<32xi8>
            %entry = arith.addi %first_byte, %i : index
    %byte_codes_row = arith.muli %entry, %c64 : index
    %byte_codes = arith.addi %byte_codes_row, %place : index
          %byte_codes_byte = arith.addi %page_start, %key_codes_at : index
          %byte_codes_first = arith.divui %byte_codes_byte, %c1 : index
          %byte_codes_at = arith.addi %byte_codes_first, %byte_codes : index
          memref.store %byte, %i8s[%byte_codes_at] : memref<?xi8>
          }
          %half = arith.truncf %scale : f32 to f16
    %half_scales_row = arith.muli %group, %c64 : index
    %half_scales = arith.addi %half_scales_row, %place : index
          %half_scales_byte = arith.addi %page_start, %key_scales_at : index
          %half_scales_first = arith.divui %half_scales_byte, %c2 : index
          %half_scales_at = arith.addi %half_scales_first, %half_scales : index
          memref.store %half, %f16s[%half_scales_at] : memref<?xf16>
          }
          scf.yield
        }
        case 4 {
          scf.for %group = %c0 to %key_groups step %c1 {
          %first_channel = arith.muli %group, %c32 : index
          %members = vector.load %keys[%token, %kv_head, %first_channel] : memref<?x?x?xf32>, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, %lowest, %highest : f32
          %level = arith.constant -8.0 : f32
          %fitted = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
          %scale = arith.select %are_codes, %one, %fitted : f32
          %inverse = arith.divf %one, %scale : f32
          %inverses = vector.broadcast %inverse : f32 to vector<32xf32>
          %scaled = arith.mulf %members, %inverses : vector<32xf32>
          // Zeros give NaN here, and so does NaN, which stays in the scale.
          %zeros = arith.constant dense<0.0> : vector<32xf32>
          %magnitudes = math.absf %scaled : vector<32xf32>
          %bound = arith.constant dense<127.4> : vector<32xf32>
          %in_range = arith.cmpf olt, %magnitudes, %bound : vector<32xf32>
          %safe = arith.select %in_range, %scaled, %zeros : vector<32xi1>, vector<32xf32>
          %nudge = arith.constant dense<8.5> : vector<32xf32>
          %nudged = arith.addf %safe, %nudge : vector<32xf32>
          %words = arith.fptosi %nudged : vector<32xf32> to vector<32xi32>
          %levels = arith.trunci %words : vector<32xi32> to vector<32xi8>
          %fifteen = arith.constant dense<15> : vector<32xi8>
          %nibbles = arith.minui %levels, %fifteen : vector<32xi8>
          %low = vector.shuffle %nibbles, %nibbles [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] : vector<32xi8>, vector<32xi8>
          %high = vector.shuffle %nibbles, %nibbles [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31] : vector<32xi8>, vector<32xi8>
          %four = arith.constant dense<4> : vector<16xi8>
          %raised = arith.shli %high, %four : vector<16xi8>
          %paired = arith.ori %low, %raised : vector<16xi8>
          %first_byte = arith.muli %group, %c16 : index
          %bytes = arith.muli %key_groups, %c16 : index
          scf.for %i = %c0 to %c16 step %c1 {
            %byte = vector.extract %paired[%i] : i8 from vector<16xi8>
            %entry = arith.addi %first_byte, %i : index
    %byte_codes_row = arith.muli %entry, %c64 : index
    %byte_codes = arith.addi %byte_codes_row, %place : index
          %byte_codes_byte = arith.addi %page_start, %key_codes_at : index
          %byte_codes_first = arith.divui %byte_codes_byte, %c1 : index
          %byte_codes_at = arith.addi %byte_codes_first, %byte_codes : index
          memref.store %byte, %i8s[%byte_codes_at] : memref<?xi8>
          }
          %half = arith.truncf %scale : f32 to f16
    %half_scales_row = arith.muli %group, %c64 : index
    %half_scales = arith.addi %half_scales_row, %place : index
          %half_scales_byte = arith.addi %page_start, %key_scales_at : index
          %half_scales_first = arith.divui %half_scales_byte, %c2 : index
          %half_scales_at = arith.addi %half_scales_first, %half_scales : index
          memref.store %half, %f16s[%half_scales_at] : memref<?xf16>
          }
          scf.yield
        }
        case 17 {
          scf.for %channel = %c0 to %depth step %c1 {
            %single = memref.load %keys[%token, %kv_head, %channel] : memref<?x?x?xf32>
            %rounded = arith.truncf %single : f32 to bf16
            %half = arith.bitcast %rounded : bf16 to f16
    %half_codes_row = arith.muli %channel, %c64 : index
    %half_codes = arith.addi %half_codes_row, %place : index
          %half_codes_byte = arith.addi %page_start, %key_codes_at : index
          %half_codes_first = arith.divui %half_codes_byte, %c2 : index
          %half_codes_at = arith.addi %half_codes_first, %half_codes : index
          memref.store %half, %f16s[%half_codes_at] : memref<?xf16>
          }
          scf.yield
        }
        default {
          scf.for %channel = %c0 to %depth step %c1 {
            %single = memref.load %keys[%token, %kv_head, %channel] : memref<?x?x?xf32>
            %half = arith.truncf %single : f32 to f16
    %half_codes_row = arith.muli %channel, %c64 : index
    %half_codes = arith.addi %half_codes_row, %place : index
          %half_codes_byte = arith.addi %page_start, %key_codes_at : index
          %half_codes_first = arith.divui %half_codes_byte, %c2 : index
          %half_codes_at = arith.addi %half_codes_first, %half_codes : index
          memref.store %half, %f16s[%half_codes_at] : memref<?xf16>
          }
          scf.yield
        }
        %value_groups = arith.divui %stored_values, %c32 : index
        scf.index_switch %bits
        case 8 {
          scf.for %group = %c0 to %value_groups step %c1 {
          %first_channel = arith.muli %group, %c32 : index
          %members = vector.load %values[%token, %kv_head, %first_channel] : memref<?x?x?xf32>, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, %deepest, %highest : f32
          %level = arith.constant 127.0 : f32
          %fitted = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
          %scale = arith.select %are_codes, %one, %fitted : f32
          %inverse = arith.divf %one, %scale : f32
          %inverses = vector.broadcast %inverse : f32 to vector<32xf32>
          %scaled = arith.mulf %members, %inverses : vector<32xf32>
          // Zeros give NaN here, and so does NaN, which stays in the scale.
          %zeros = arith.constant dense<0.0> : vector<32xf32>
          %magnitudes = math.absf %scaled : vector<32xf32>
          %bound = arith.constant dense<127.4> : vector<32xf32>
          %in_range = arith.cmpf olt, %magnitudes, %bound : vector<32xf32>
          %safe = arith.select %in_range, %scaled, %zeros : vector<32xi1>, vector<32xf32>
          %nudge = arith.constant dense<0.5> : vector<32xf32>
          %outward = math.copysign %nudge, %safe : vector<32xf32>
          %nudged = arith.addf %safe, %outward : vector<32xf32>
          %words = arith.fptosi %nudged : vector<32xf32> to vector<32xi32>
          %levels = arith.trunci %words : vector<32xi32> to vector<32xi8>
          %first_byte = arith.muli %group, %c32 : index
          %bytes = arith.muli %value_groups, %c32 : index
          scf.for %i = %c0 to %c32 step %c1 {
            %byte = vector.extract %levels[%i] : i8 from vector<32xi8>
            %entry = arith.addi %first_byte, %i : index
    %byte_codes_row = arith.muli %place, %bytes : index
    %byte_codes = arith.addi %byte_codes_row, %entry : index
          %byte_codes_byte = arith.addi %page_start, %value_codes_at : index
          %byte_codes_first = arith.divui %byte_codes_byte, %c1 : index
          %byte_codes_at = arith.addi %byte_codes_first, %byte_codes : index
          memref.store %byte, %i8s[%byte_codes_at] : memref<?xi8>
          }
          %half = arith.truncf %scale : f32 to f16
    %half_scales_row = arith.muli %place, %value_groups : index
    %half_scales = arith.addi %half_scales_row, %group : index
          %half_scales_byte = arith.addi %page_start, %value_scales_at : index
          %half_scales_first = arith.divui %half_scales_byte, %c2 : index
          %half_scales_at = arith.addi %half_scales_first, %half_scales : index
          memref.store %half, %f16s[%half_scales_at] : memref<?xf16>
          }
          scf.yield
        }
        case 4 {
          scf.for %group = %c0 to %value_groups step %c1 {
          %first_channel = arith.muli %group, %c32 : index
          %members = vector.load %values[%token, %kv_head, %first_channel] : memref<?x?x?xf32>, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, %lowest, %highest : f32
          %level = arith.constant -8.0 : f32
          %fitted = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
          %scale = arith.select %are_codes, %one, %fitted : f32
          %inverse = arith.divf %one, %scale : f32
          %inverses = vector.broadcast %inverse : f32 to vector<32xf32>
          %scaled = arith.mulf %members, %inverses : vector<32xf32>
          // Zeros give NaN here, and so does NaN, which stays in the scale.
          %zeros = arith.constant dense<0.0> : vector<32xf32>
          %magnitudes = math.absf %scaled : vector<32xf32>
          %bound = arith.constant dense<127.4> : vector<32xf32>
          %in_range = arith.cmpf olt, %magnitudes, %bound : vector<32xf32>
          %safe = arith.select %in_range, %scaled, %zeros : vector<32xi1>, vector<32xf32>
          %nudge = arith.constant dense<8.5> : vector<32xf32>
          %nudged = arith.addf %safe, %nudge : vector<32xf32>
          %words = arith.fptosi %nudged : vector<32xf32> to vector<32xi32>
          %levels = arith.trunci %words : vector<32xi32> to vector<32xi8>
          %fifteen = arith.constant dense<15> : vector<32xi8>
          %nibbles = arith.minui %levels, %fifteen : vector<32xi8>
          %low = vector.shuffle %nibbles, %nibbles [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] : vector<32xi8>, vector<32xi8>
          %high = vector.shuffle %nibbles, %nibbles [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31] : vector<32xi8>, vector<32xi8>
          %four = arith.constant dense<4> : vector<16xi8>
          %raised = arith.shli %high, %four : vector<16xi8>
          %paired = arith.ori %low, %raised : vector<16xi8>
          %first_byte = arith.muli %group, %c16 : index
          %bytes = arith.muli %value_groups, %c16 : index
          scf.for %i = %c0 to %c16 step %c1 {
            %byte = vector.extract %paired[%i] : i8 from vector<16xi8>
            %entry = arith.addi %first_byte, %i : index
    %byte_codes_row = arith.muli %place, %bytes : index
    %byte_codes = arith.addi %byte_codes_row, %entry : index
          %byte_codes_byte = arith.addi %page_start, %value_codes_at : index
          %byte_codes_first = arith.divui %byte_codes_byte, %c1 : index
          %byte_codes_at = arith.addi %byte_codes_first, %byte_codes : index
          memref.store %byte, %i8s[%byte_codes_at] : memref<?xi8>
          }
          %half = arith.truncf %scale : f32 to f16
    %half_scales_row = arith.muli %place, %value_groups : index
    %half_scales = arith.addi %half_scales_row, %group : index
          %half_scales_byte = arith.addi %page_start, %value_scales_at : index
          %half_scales_first = arith.divui %half_scales_byte, %c2 : index
          %half_scales_at = arith.addi %half_scales_first, %half_scales : index
          memref.store %half, %f16s[%half_scales_at] : memref<?xf16>
          }
          scf.yield
        }
        case 17 {
          scf.for %channel = %c0 to %stored_values step %c1 {
            %single = memref.load %values[%token, %kv_head, %channel] : memref<?x?x?xf32>
            %rounded = arith.truncf %single : f32 to bf16
            %half = arith.bitcast %rounded : bf16 to f16
    %half_codes_row = arith.muli %place, %width : index
    %half_codes = arith.addi %half_codes_row, %channel : index
          %half_codes_byte = arith.addi %page_start, %value_codes_at : index
          %half_codes_first = arith.divui %half_codes_byte, %c2 : index
          %half_codes_at = arith.addi %half_codes_first, %half_codes : index
          memref.store %half, %f16s[%half_codes_at] : memref<?xf16>
          }
          scf.yield
        }
        default {
          scf.for %channel = %c0 to %stored_values step %c1 {
            %single = memref.load %values[%token, %kv_head, %channel] : memref<?x?x?xf32>
            %half = arith.truncf %single : f32 to f16
    %half_codes_row = arith.muli %place, %width : index
    %half_codes = arith.addi %half_codes_row, %channel : index
          %half_codes_byte = arith.addi %page_start, %value_codes_at : index
          %half_codes_first = arith.divui %half_codes_byte, %c2 : index
          %half_codes_at = arith.addi %half_codes_first, %half_codes : index
          memref.store %half, %f16s[%half_codes_at] : memref<?xf16>
          }
          scf.yield
        }
      }
      return
    }
  }
}
// Values that %are_codes already get a scale of 1. Reading the old cache afterwards would silently copy all of it.
util.func private @store(%pages: !pages, %bits: index, %keys: !heads, %values: !heads, %layer: index, %sequences: !integers, %positions: !integers, %tables: !table,
    %are_codes: i1) -> !pages {
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %layers_axis = arith.constant 0 : index
  %layers = tensor.dim %pages, %layers_axis : !pages
  %blocks_axis = arith.constant 1 : index
  %blocks = tensor.dim %pages, %blocks_axis : !pages
  %kv_heads_axis = arith.constant 2 : index
  %kv_heads = tensor.dim %pages, %kv_heads_axis : !pages
  %page_size_axis = arith.constant 3 : index
  %page_size = tensor.dim %pages, %page_size_axis : !pages
  %sequence_count_axis = arith.constant 0 : index
  %sequence_count = tensor.dim %sequences, %sequence_count_axis : !integers
  %position_count_axis = arith.constant 0 : index
  %position_count = tensor.dim %positions, %position_count_axis : !integers
  %B_axis = arith.constant 0 : index
  %B = tensor.dim %tables, %B_axis : !table
  %M_axis = arith.constant 1 : index
  %M = tensor.dim %tables, %M_axis : !table
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %keys, %T_axis : !heads
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %keys, %H_axis : !heads
  %D_axis = arith.constant 2 : index
  %D = tensor.dim %keys, %D_axis : !heads
  %value_tokens_axis = arith.constant 0 : index
  %value_tokens = tensor.dim %values, %value_tokens_axis : !heads
  %value_heads_axis = arith.constant 1 : index
  %value_heads = tensor.dim %values, %value_heads_axis : !heads
  %V_axis = arith.constant 2 : index
  %V = tensor.dim %values, %V_axis : !heads
  %depth = arith.addi %D, %c0 : index
  %chunks = arith.ceildivui %T, %c32 : index
  %updated = flow.dispatch @store_in_pages::@store[%kv_heads, %chunks](%pages, %keys, %values, %sequences, %positions, %tables,
      %T, %D, %V, %depth, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer, %are_codes)
      : (!pages{%layers, %blocks, %kv_heads, %page_size}, !heads{%T, %H, %D}, !heads{%value_tokens, %value_heads, %V}, !integers{%sequence_count}, !integers{%position_count}, !table{%B, %M},
         index, index, index, index, index, index, index, index, index, index, index, index, i1) -> %pages{%layers, %blocks, %kv_heads, %page_size}
  util.return %updated : !pages
}
// A target supplies @linear and @expert_outputs, and @dense_linear and @mlp for weights that all rows meet.
// A slot is one (token, route) pair, in that order.
// @linear has one route per row, and its ids must not descend.
// %reordered is 0 if %x has a row per token, and 1 if it is two copies from @reorder.
// An activation that is not fused into a matmul. IREE would not vectorize the choice among them.
stream.executable private @activating {
  stream.executable.export public @activate_rows workgroups(%x: index, %y: index) -> (index, index, index) {
    %z = arith.constant 1 : index
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
    func.func @activate_rows(%gates_binding: !stream.binding, %ups_binding: !stream.binding, %T: index, %I: index,
        %activation: index, %limit: f32, %alpha: f32, %gated: i1, %intermediate: index, %y_binding: !stream.binding) {
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
      %gates = stream.binding.subspan %gates_binding[%c0] : !stream.binding -> memref<?x?xf32>{%T, %I}
      %ups = stream.binding.subspan %ups_binding[%c0] : !stream.binding -> memref<?x?xf32>{%T, %I}
      %y = stream.binding.subspan %y_binding[%c0] : !stream.binding -> memref<?x?xf32>{%T, %I}
      %row = stream.dispatch.workgroup.id[0] : index
      %padding = arith.constant 0.0 : f32
      scf.for %column = %c0 to %I step %c8 {
        %gate = vector.transfer_read %gates[%row, %column], %padding : memref<?x?xf32>, vector<8xf32>
        %up = vector.transfer_read %ups[%row, %column], %padding : memref<?x?xf32>, vector<8xf32>
  %no_factor = arith.constant dense<1.0> : vector<8xf32>
  %factor = arith.select %gated, %up, %no_factor : vector<8xf32>
  %limits = vector.broadcast %limit : f32 to vector<8xf32>
  %alphas = vector.broadcast %alpha : f32 to vector<8xf32>
  %hidden = ktiree.elementwise @silu(%gate, %factor) : vector<8xf32>
          %hidden_end = arith.addi %column, %c8 : index
          %hidden_fits = arith.cmpi ule, %hidden_end, %I : index
          scf.if %hidden_fits {
            vector.store %hidden, %y[%row, %column] : memref<?x?xf32>, vector<8xf32>
          } else {
            vector.transfer_write %hidden, %y[%row, %column] : vector<8xf32>, memref<?x?xf32>
          }
      }
      return
    }
  }
}
util.func private @activate_rows(%gates: !rows, %ups: !rows, %activation: index, %limit: f32, %alpha: f32, %gated: i1, %intermediate: index) -> !rows {
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %gates, %T_axis : !rows
  %I_axis = arith.constant 1 : index
  %I = tensor.dim %gates, %I_axis : !rows
  %y = flow.dispatch @activating::@activate_rows[%T, %c1](%gates, %ups, %T, %I, %activation, %limit, %alpha, %gated, %intermediate)
      : (!rows{%T, %I}, !rows{%T, %I}, index, index, index, f32, f32, i1, index) -> !rows{%T, %I}
  util.return %y : !rows
}
// Matmuls in linalg alone, on f32 activations. Each slot looks up its own expert, so nothing is sorted.
!panels = tensor<?x?x16xf32>  // [slots, panels, outputs]
// y[slot] = x[first_row + slot / routes] * w[experts[slot]]^T, for every padded output. IREE turns the
// lookups into vector loads only if a vector is exactly one panel. Left to cut its own dispatches, it would
// compile each of these anew for every caller.
flow.executable private @int8_matmul {
flow.executable.export public @project_int8 workgroups(%S: index, %panel_count: index) -> (index, index, index) {
  // Only these two: IREE misnumbers a workload in which every caller gives two sizes the same value.
  %x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice(%S, %panel_count)
  flow.return %x, %y, %z : index, index, index
}
builtin.module {
func.func @project_int8(
    %x_binding: !iree_tensor_ext.dispatch.tensor<readonly:!rows>,
    %experts_binding: !iree_tensor_ext.dispatch.tensor<readonly:!integers>,
    %codes_binding: !iree_tensor_ext.dispatch.tensor<readonly:!codes>,
    %scales_binding: !iree_tensor_ext.dispatch.tensor<readonly:!scales>,
    %S_given: index, %panel_count_given: index, %rows: index, %K: index, %E: index, %word_count: index, %scale_experts: index, %scale_panels: index, %field_count: index, %routes: index, %first_row: index,
    %y_binding: !iree_tensor_ext.dispatch.tensor<writeonly:!panels>) {
  %c1 = arith.constant 1 : index
  %S = iree_tensor_ext.dispatch.workload.ordinal %S_given, 0 : index
  %panel_count = iree_tensor_ext.dispatch.workload.ordinal %panel_count_given, 1 : index
  %x_sized = flow.dispatch.tie_shape %x_binding : !iree_tensor_ext.dispatch.tensor<readonly:!rows>{%rows, %K}
  %x = iree_tensor_ext.dispatch.tensor.load %x_sized, offsets = [0, 0],
      sizes = [%rows, %K], strides = [1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:!rows>{%rows, %K} -> !rows
  %experts_sized = flow.dispatch.tie_shape %experts_binding : !iree_tensor_ext.dispatch.tensor<readonly:!integers>{%S}
  %experts = iree_tensor_ext.dispatch.tensor.load %experts_sized, offsets = [0],
      sizes = [%S], strides = [1] : !iree_tensor_ext.dispatch.tensor<readonly:!integers>{%S} -> !integers
  %codes_sized = flow.dispatch.tie_shape %codes_binding : !iree_tensor_ext.dispatch.tensor<readonly:!codes>{%E, %panel_count, %word_count}
  %codes = iree_tensor_ext.dispatch.tensor.load %codes_sized, offsets = [0, 0, 0, 0],
      sizes = [%E, %panel_count, %word_count, 16], strides = [1, 1, 1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:!codes>{%E, %panel_count, %word_count} -> !codes
  %scales_sized = flow.dispatch.tie_shape %scales_binding : !iree_tensor_ext.dispatch.tensor<readonly:!scales>{%scale_experts, %scale_panels, %field_count}
  %scales = iree_tensor_ext.dispatch.tensor.load %scales_sized, offsets = [0, 0, 0, 0],
      sizes = [%scale_experts, %scale_panels, %field_count, 16], strides = [1, 1, 1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:!scales>{%scale_experts, %scale_panels, %field_count} -> !scales
  %words_per_group = arith.constant 8 : index
  %steps_per_group = arith.constant 8 : index
  %groups = arith.divui %word_count, %words_per_group : index
  %steps = arith.muli %groups, %steps_per_group : index
  %leading_fields = arith.constant 1 : index
  %scale_count = arith.divui %field_count, %leading_fields : index
  %steps_per_scale = arith.divui %steps, %scale_count : index
  %fields_per_scale = arith.divui %field_count, %scale_count : index
  %parts = arith.constant 4 : index
  %last_expert = arith.subi %E, %c1 : index
  %last_column = arith.subi %K, %c1 : index
  %bounds = tensor.empty(%panel_count, %steps) : tensor<?x?xi8>  // Never read: it gives the loops their lengths.
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%S, %panel_count) : !panels
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !panels) -> !panels
  %y = linalg.generic {indexing_maps = [affine_map<(s, p, n, k) -> (p, k)>, affine_map<(s, p, n, k) -> (s, p, n)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%bounds : tensor<?x?xi8>) outs(%zeros : !panels)
attrs = {compilation_info = #iree_codegen.compilation_info<
    lowering_config = #iree_cpu.lowering_config<distribution = [16, 2, 0, 0], vector_common_parallel = [1, 1, 16, 0]
        , vector_reduction = [0, 0, 0, 1]>,
    translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {enable_loop_peeling}>>}
 {
  ^bb0(%unused: i8, %sum: f32):
    %slot = linalg.index 0 : index
    %panel = linalg.index 1 : index
    %lane = linalg.index 2 : index
    %step = linalg.index 3 : index
    %id = tensor.extract %experts[%slot] : !integers
  %expert_unchecked = arith.index_cast %id : i64 to index
  %expert = arith.minui %expert_unchecked, %last_expert : index
    %token = arith.divui %slot, %routes : index
    %row = arith.addi %first_row, %token : index
    %first_column = arith.muli %step, %parts : index
    %group = arith.divui %step, %steps_per_group : index
    %step_in_group = arith.remui %step, %steps_per_group : index
    %first_word = arith.muli %group, %words_per_group : index
    %word_at = arith.addi %first_word, %step_in_group : index
    %word = tensor.extract %codes[%expert, %panel, %word_at, %lane] : !codes
    %scale_index = arith.divui %step, %steps_per_scale : index
    %first_field = arith.muli %scale_index, %fields_per_scale : index
    %scale_field_at_number = arith.constant 0 : index
    %scale_field_at = arith.addi %first_field, %scale_field_at_number : index
    %scale_field = tensor.extract %scales[%expert, %panel, %scale_field_at, %lane] : !scales
    %scale_narrow = arith.bitcast %scale_field : i16 to bf16
    %scale = arith.extf %scale_narrow : bf16 to f32
    %shift_0 = arith.constant 0 : i32
    %part_0 = arith.constant 0 : index
    %weight_0_level_shifted = arith.shrui %word, %shift_0 : i32
    %weight_0_level_top_number = arith.constant 24 : i32
    %weight_0_level_top = arith.shli %weight_0_level_shifted, %weight_0_level_top_number : i32
    %weight_0_level_number = arith.constant 24 : i32
    %weight_0_level = arith.shrsi %weight_0_level_top, %weight_0_level_number : i32
    %weight_0 = arith.sitofp %weight_0_level : i32 to f32
    // Padding repeats the last input, which meets weights of zero.
    %padded_column_0 = arith.addi %first_column, %part_0 : index
    %column_0 = arith.minui %padded_column_0, %last_column : index
    %input_0 = tensor.extract %x[%row, %column_0] : !rows
    %dot_0 = arith.mulf %input_0, %weight_0 : f32
    %shift_1 = arith.constant 8 : i32
    %part_1 = arith.constant 1 : index
    %weight_1_level_shifted = arith.shrui %word, %shift_1 : i32
    %weight_1_level_top_number = arith.constant 24 : i32
    %weight_1_level_top = arith.shli %weight_1_level_shifted, %weight_1_level_top_number : i32
    %weight_1_level_number = arith.constant 24 : i32
    %weight_1_level = arith.shrsi %weight_1_level_top, %weight_1_level_number : i32
    %weight_1 = arith.sitofp %weight_1_level : i32 to f32
    // Padding repeats the last input, which meets weights of zero.
    %padded_column_1 = arith.addi %first_column, %part_1 : index
    %column_1 = arith.minui %padded_column_1, %last_column : index
    %input_1 = tensor.extract %x[%row, %column_1] : !rows
    %product_1 = arith.mulf %input_1, %weight_1 : f32
    %dot_1 = arith.addf %dot_0, %product_1 : f32
    %inputs_1 = arith.addf %input_0, %input_1 : f32
    %shift_2 = arith.constant 16 : i32
    %part_2 = arith.constant 2 : index
    %weight_2_level_shifted = arith.shrui %word, %shift_2 : i32
    %weight_2_level_top_number = arith.constant 24 : i32
    %weight_2_level_top = arith.shli %weight_2_level_shifted, %weight_2_level_top_number : i32
    %weight_2_level_number = arith.constant 24 : i32
    %weight_2_level = arith.shrsi %weight_2_level_top, %weight_2_level_number : i32
    %weight_2 = arith.sitofp %weight_2_level : i32 to f32
    // Padding repeats the last input, which meets weights of zero.
    %padded_column_2 = arith.addi %first_column, %part_2 : index
    %column_2 = arith.minui %padded_column_2, %last_column : index
    %input_2 = tensor.extract %x[%row, %column_2] : !rows
    %product_2 = arith.mulf %input_2, %weight_2 : f32
    %dot_2 = arith.addf %dot_1, %product_2 : f32
    %inputs_2 = arith.addf %inputs_1, %input_2 : f32
    %shift_3 = arith.constant 24 : i32
    %part_3 = arith.constant 3 : index
    %weight_3_level_shifted = arith.shrui %word, %shift_3 : i32
    %weight_3_level_top_number = arith.constant 24 : i32
    %weight_3_level_top = arith.shli %weight_3_level_shifted, %weight_3_level_top_number : i32
    %weight_3_level_number = arith.constant 24 : i32
    %weight_3_level = arith.shrsi %weight_3_level_top, %weight_3_level_number : i32
    %weight_3 = arith.sitofp %weight_3_level : i32 to f32
    // Padding repeats the last input, which meets weights of zero.
    %padded_column_3 = arith.addi %first_column, %part_3 : index
    %column_3 = arith.minui %padded_column_3, %last_column : index
    %input_3 = tensor.extract %x[%row, %column_3] : !rows
    %product_3 = arith.mulf %input_3, %weight_3 : f32
    %dot_3 = arith.addf %dot_2, %product_3 : f32
    %inputs_3 = arith.addf %inputs_2, %input_3 : f32
    %scaled = arith.mulf %dot_3, %scale : f32
    %next = arith.addf %sum, %scaled : f32
    linalg.yield %next : f32
  } -> !panels
  %y_sized = flow.dispatch.tie_shape %y_binding : !iree_tensor_ext.dispatch.tensor<writeonly:!panels>{%S, %panel_count}
  iree_tensor_ext.dispatch.tensor.store %y, %y_sized, offsets = [0, 0, 0], sizes = [%S, %panel_count, 16], strides = [1, 1, 1]
      : !panels -> !iree_tensor_ext.dispatch.tensor<writeonly:!panels>{%S, %panel_count}
  return
}
}
}
flow.executable private @f32_matmul {
flow.executable.export public @project_f32 workgroups(%S: index, %panel_count: index) -> (index, index, index) {
  // Only these two: IREE misnumbers a workload in which every caller gives two sizes the same value.
  %x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice(%S, %panel_count)
  flow.return %x, %y, %z : index, index, index
}
builtin.module {
func.func @project_f32(
    %x_binding: !iree_tensor_ext.dispatch.tensor<readonly:!rows>,
    %experts_binding: !iree_tensor_ext.dispatch.tensor<readonly:!integers>,
    %codes_binding: !iree_tensor_ext.dispatch.tensor<readonly:!codes>,
    %scales_binding: !iree_tensor_ext.dispatch.tensor<readonly:!scales>,
    %S_given: index, %panel_count_given: index, %rows: index, %K: index, %E: index, %word_count: index, %scale_experts: index, %scale_panels: index, %field_count: index, %routes: index, %first_row: index,
    %y_binding: !iree_tensor_ext.dispatch.tensor<writeonly:!panels>) {
  %c1 = arith.constant 1 : index
  %S = iree_tensor_ext.dispatch.workload.ordinal %S_given, 0 : index
  %panel_count = iree_tensor_ext.dispatch.workload.ordinal %panel_count_given, 1 : index
  %x_sized = flow.dispatch.tie_shape %x_binding : !iree_tensor_ext.dispatch.tensor<readonly:!rows>{%rows, %K}
  %x = iree_tensor_ext.dispatch.tensor.load %x_sized, offsets = [0, 0],
      sizes = [%rows, %K], strides = [1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:!rows>{%rows, %K} -> !rows
  %experts_sized = flow.dispatch.tie_shape %experts_binding : !iree_tensor_ext.dispatch.tensor<readonly:!integers>{%S}
  %experts = iree_tensor_ext.dispatch.tensor.load %experts_sized, offsets = [0],
      sizes = [%S], strides = [1] : !iree_tensor_ext.dispatch.tensor<readonly:!integers>{%S} -> !integers
  %codes_sized = flow.dispatch.tie_shape %codes_binding : !iree_tensor_ext.dispatch.tensor<readonly:!codes>{%E, %panel_count, %word_count}
  %codes = iree_tensor_ext.dispatch.tensor.load %codes_sized, offsets = [0, 0, 0, 0],
      sizes = [%E, %panel_count, %word_count, 16], strides = [1, 1, 1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:!codes>{%E, %panel_count, %word_count} -> !codes
  %scales_sized = flow.dispatch.tie_shape %scales_binding : !iree_tensor_ext.dispatch.tensor<readonly:!scales>{%scale_experts, %scale_panels, %field_count}
  %scales = iree_tensor_ext.dispatch.tensor.load %scales_sized, offsets = [0, 0, 0, 0],
      sizes = [%scale_experts, %scale_panels, %field_count, 16], strides = [1, 1, 1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:!scales>{%scale_experts, %scale_panels, %field_count} -> !scales
  %words_per_group = arith.constant 32 : index
  %steps_per_group = arith.constant 32 : index
  %groups = arith.divui %word_count, %words_per_group : index
  %steps = arith.muli %groups, %steps_per_group : index
  %leading_fields = arith.constant 1 : index
  %scale_count = arith.divui %field_count, %leading_fields : index
  %steps_per_scale = arith.divui %steps, %scale_count : index
  %fields_per_scale = arith.divui %field_count, %scale_count : index
  %parts = arith.constant 1 : index
  %last_expert = arith.subi %E, %c1 : index
  %last_column = arith.subi %K, %c1 : index
  %bounds = tensor.empty(%panel_count, %steps) : tensor<?x?xi8>  // Never read: it gives the loops their lengths.
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%S, %panel_count) : !panels
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !panels) -> !panels
  %y = linalg.generic {indexing_maps = [affine_map<(s, p, n, k) -> (p, k)>, affine_map<(s, p, n, k) -> (s, p, n)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%bounds : tensor<?x?xi8>) outs(%zeros : !panels)
attrs = {compilation_info = #iree_codegen.compilation_info<
    lowering_config = #iree_cpu.lowering_config<distribution = [16, 2, 0, 0], vector_common_parallel = [1, 1, 16, 0]
        , vector_reduction = [0, 0, 0, 1]>,
    translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {enable_loop_peeling}>>}
 {
  ^bb0(%unused: i8, %sum: f32):
    %slot = linalg.index 0 : index
    %panel = linalg.index 1 : index
    %lane = linalg.index 2 : index
    %step = linalg.index 3 : index
    %id = tensor.extract %experts[%slot] : !integers
  %expert_unchecked = arith.index_cast %id : i64 to index
  %expert = arith.minui %expert_unchecked, %last_expert : index
    %token = arith.divui %slot, %routes : index
    %row = arith.addi %first_row, %token : index
    %first_column = arith.muli %step, %parts : index
    %group = arith.divui %step, %steps_per_group : index
    %step_in_group = arith.remui %step, %steps_per_group : index
    %first_word = arith.muli %group, %words_per_group : index
    %word_at = arith.addi %first_word, %step_in_group : index
    %word = tensor.extract %codes[%expert, %panel, %word_at, %lane] : !codes
    %shift_0 = arith.constant 0 : i32
    %part_0 = arith.constant 0 : index
    %weight_0_shifted = arith.shrui %word, %shift_0 : i32
    %weight_0 = arith.bitcast %weight_0_shifted : i32 to f32
    // Padding repeats the last input, which meets weights of zero.
    %padded_column_0 = arith.addi %first_column, %part_0 : index
    %column_0 = arith.minui %padded_column_0, %last_column : index
    %input_0 = tensor.extract %x[%row, %column_0] : !rows
    %dot_0 = arith.mulf %input_0, %weight_0 : f32
    %next = arith.addf %sum, %dot_0 : f32
    linalg.yield %next : f32
  } -> !panels
  %y_sized = flow.dispatch.tie_shape %y_binding : !iree_tensor_ext.dispatch.tensor<writeonly:!panels>{%S, %panel_count}
  iree_tensor_ext.dispatch.tensor.store %y, %y_sized, offsets = [0, 0, 0], sizes = [%S, %panel_count, 16], strides = [1, 1, 1]
      : !panels -> !iree_tensor_ext.dispatch.tensor<writeonly:!panels>{%S, %panel_count}
  return
}
}
}
util.func private @project(%x: !rows, %routes: index, %first_row: index, %ids: !table, %w_codes: !codes, %w_scales: !scales, %w_layout: index) -> !rows {
  %experts = tensor.collapse_shape %ids [[0, 1]] : !table into !integers
  %S_axis = arith.constant 0 : index
  %S = tensor.dim %experts, %S_axis : !integers
  %rows_axis = arith.constant 0 : index
  %rows = tensor.dim %x, %rows_axis : !rows
  %K_axis = arith.constant 1 : index
  %K = tensor.dim %x, %K_axis : !rows
  %E_axis = arith.constant 0 : index
  %E = tensor.dim %w_codes, %E_axis : !codes
  %panel_count_axis = arith.constant 1 : index
  %panel_count = tensor.dim %w_codes, %panel_count_axis : !codes
  %word_count_axis = arith.constant 2 : index
  %word_count = tensor.dim %w_codes, %word_count_axis : !codes
  %scale_experts_axis = arith.constant 0 : index
  %scale_experts = tensor.dim %w_scales, %scale_experts_axis : !scales
  %scale_panels_axis = arith.constant 1 : index
  %scale_panels = tensor.dim %w_scales, %scale_panels_axis : !scales
  %field_count_axis = arith.constant 2 : index
  %field_count = tensor.dim %w_scales, %field_count_axis : !scales
  %id_2 = arith.constant 1 : index
  %matches_2 = arith.cmpi eq, %w_layout, %id_2 : index
  %y_2 = scf.if %matches_2 -> !panels {
    %matched = flow.dispatch @int8_matmul::@project_int8[%S, %panel_count](
          %x, %experts, %w_codes, %w_scales, %S, %panel_count, %rows, %K, %E, %word_count, %scale_experts, %scale_panels, %field_count, %routes, %first_row)
      : (!rows{%rows, %K}, !integers{%S}, !codes{%E, %panel_count, %word_count}, !scales{%scale_experts, %scale_panels, %field_count},
         index, index, index, index, index, index, index, index, index, index, index) -> !panels{%S, %panel_count}
    scf.yield %matched : !panels
  } else {
  %y_1 = flow.dispatch @f32_matmul::@project_f32[%S, %panel_count](
          %x, %experts, %w_codes, %w_scales, %S, %panel_count, %rows, %K, %E, %word_count, %scale_experts, %scale_panels, %field_count, %routes, %first_row)
      : (!rows{%rows, %K}, !integers{%S}, !codes{%E, %panel_count, %word_count}, !scales{%scale_experts, %scale_panels, %field_count},
         index, index, index, index, index, index, index, index, index, index, index) -> !panels{%S, %panel_count}
    scf.yield %y_1 : !panels
  }
  %sized = flow.tensor.tie_shape %y_2 : !panels{%S, %panel_count}
  %y = tensor.collapse_shape %sized [[0], [1, 2]] : !panels into !rows
  util.return %y : !rows
}
// Adds to each slot the bias of its expert. Where there are no biases, they are a single zero.
util.func private @add_own_bias(%x: !rows, %ids: !table, %bias: !rows) -> !rows {
  %c1 = arith.constant 1 : index
  %S_axis = arith.constant 0 : index
  %S = tensor.dim %x, %S_axis : !rows
  %columns_axis = arith.constant 1 : index
  %columns = tensor.dim %x, %columns_axis : !rows
  %E_axis = arith.constant 0 : index
  %E = tensor.dim %bias, %E_axis : !rows
  %N_axis = arith.constant 1 : index
  %N = tensor.dim %bias, %N_axis : !rows
  %experts = tensor.collapse_shape %ids [[0, 1]] : !table into !integers
  %last_expert = arith.subi %E, %c1 : index
  %last_column = arith.subi %N, %c1 : index
  %empty = tensor.empty(%S, %columns) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(s, n) -> (s, n)>, affine_map<(s, n) -> (s)>, affine_map<(s, n) -> (s, n)>], iterator_types = ["parallel", "parallel"]} ins(%x, %experts : !rows, !integers) outs(%empty : !rows) {
  ^bb0(%value: f32, %id: i64, %unused: f32):
  %expert_unchecked = arith.index_cast %id : i64 to index
  %expert = arith.minui %expert_unchecked, %last_expert : index
    %padded_column = linalg.index 1 : index
    %column = arith.minui %padded_column, %last_column : index
    %offset = tensor.extract %bias[%expert, %column] : !rows
    %sum = arith.addf %value, %offset : f32
    linalg.yield %sum : f32
  } -> !rows
  util.return %y : !rows
}
util.func private @linear(%x: !rows, %ids: !table, %w_codes: !codes, %w_scales: !scales, %w_layout: index, %N: index) -> !rows {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %padded = util.call @project(%x, %c1, %c0, %ids, %w_codes, %w_scales, %w_layout)
      : (!rows, index, index, !table, !codes, !scales, index) -> !rows
  %y = tensor.extract_slice %padded[0, 0] [%T, %N] [1, 1] : !rows to !rows
  util.return %y : !rows
}
util.func private @expert_outputs(%x: !rows, %ids: !table, %gate_codes: !codes, %gate_scales: !scales, %gate_layout: index, %up_codes: !codes, %up_scales: !scales, %up_layout: index, %down_codes: !codes, %down_scales: !scales, %down_layout: index,
    %activation: index, %limit: f32, %alpha: f32, %gated: i1, %intermediate: index, %reordered: index) -> !rows {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %routes, %up_row = util.call @input_rows(%ids, %reordered) : (!table, index) -> (index, index)
  %gates = util.call @project(%x, %routes, %c0, %ids, %gate_codes, %gate_scales, %gate_layout)
      : (!rows, index, index, !table, !codes, !scales, index) -> !rows
  %ups = util.call @project(%x, %routes, %up_row, %ids, %up_codes, %up_scales, %up_layout)
      : (!rows, index, index, !table, !codes, !scales, index) -> !rows
  %S_axis = arith.constant 0 : index
  %S = tensor.dim %gates, %S_axis : !rows
  %biased_gates = tensor.cast %gates : !rows to !rows
  %biased_ups = tensor.cast %ups : !rows to !rows
  %activated = util.call @activate_rows(%biased_gates, %biased_ups, %activation, %limit, %alpha, %gated, %intermediate) : (!rows, !rows, index, f32, f32, i1, index) -> !rows
  %padded = util.call @project(%activated, %c1, %c0, %ids, %down_codes, %down_scales, %down_layout)
      : (!rows, index, index, !table, !codes, !scales, index) -> !rows
  %unbiased = tensor.extract_slice %padded[0, 0] [%S, %H] [1, 1] : !rows to !rows
  %y = tensor.cast %unbiased : !rows to !rows
  util.return %y : !rows
}
// Down's bias is left to the caller.
util.func private @mlp(%x: !rows, %gate_codes: !codes, %gate_scales: !scales, %gate_layout: index, %up_codes: !codes, %up_scales: !scales, %up_layout: index, %down_codes: !codes, %down_scales: !scales, %down_layout: index,
    %activation: index, %limit: f32, %alpha: f32, %gated: i1, %intermediate: index, %reordered: index) -> !rows {
  %c1 = arith.constant 1 : index
  %no_bias_value = arith.constant 0.0 : f32
  %no_bias_empty = tensor.empty(%c1, %c1) : !rows
  %no_bias = linalg.fill ins(%no_bias_value : f32) outs(%no_bias_empty : !rows) -> !rows
  %rows_axis = arith.constant 0 : index
  %rows = tensor.dim %x, %rows_axis : !rows
  %T = arith.shrui %rows, %reordered : index
  %ids = util.call @single_expert(%T) : (index) -> !table
  %y = util.call @expert_outputs(%x, %ids, %gate_codes, %gate_scales, %gate_layout, %up_codes, %up_scales, %up_layout, %down_codes, %down_scales, %down_layout, %activation, %limit, %alpha, %gated, %intermediate, %reordered) : (!rows, !table, !codes, !scales, index, !codes, !scales, index, !codes, !scales, index, index, f32, f32, i1, index, index) -> !rows
  util.return %y : !rows
}
util.func private @dense_linear(%x: !rows, %w_codes: !codes, %w_scales: !scales, %w_layout: index, %N: index) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %ids = util.call @single_expert(%T) : (index) -> !table
  %y = util.call @linear(%x, %ids, %w_codes, %w_scales, %w_layout, %N) : (!rows, !table, !codes, !scales, index, index) -> !rows
  util.return %y : !rows
}
// Sends every token to expert 0, which makes dense weights a special case of routed ones.
util.func private @single_expert(%T: index) -> !table {
  %c1 = arith.constant 1 : index
  %ids_value = arith.constant 0 : i64
  %ids_empty = tensor.empty(%T, %c1) : !table
  %ids = linalg.fill ins(%ids_value : i64) outs(%ids_empty : !table) -> !table
  util.return %ids : !table
}
// Gives each of E experts in turn an equal share of S rows.
util.func private @equal_shares(%S: index, %E: index) -> !table {
  %c1 = arith.constant 1 : index
  %empty = tensor.empty(%S, %c1) : !table
  %ids = linalg.generic {indexing_maps = [affine_map<(s, k) -> (s, k)>], iterator_types = ["parallel", "parallel"]} outs(%empty : !table) {
  ^bb0(%unused: i64):
    %row = linalg.index 0 : index
  %expert_scaled = arith.muli %row, %E : index
  %expert = arith.divui %expert_scaled, %S : index
    %id = arith.index_cast %expert : index to i64
    linalg.yield %id : i64
  } -> !table
  util.return %ids : !table
}
// How many slots in turn read the same row of the input, and at which row up's input begins.
util.func private @input_rows(%ids: !table, %reordered: index) -> (index, index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %ids, %T_axis : !table
  %k_axis = arith.constant 1 : index
  %k = tensor.dim %ids, %k_axis : !table
  %S = arith.muli %T, %k : index
  %by_token = arith.cmpi eq, %reordered, %c0 : index
  %routes = arith.select %by_token, %k, %c1 : index
  %up_row = arith.select %by_token, %c0, %S : index
  util.return %routes, %up_row : index, index
}
util.func private @moe(%x: !rows, %ids: !table, %weights: !rows, %gate_codes: !codes, %gate_scales: !scales, %gate_layout: index, %up_codes: !codes, %up_scales: !scales, %up_layout: index, %down_codes: !codes, %down_scales: !scales, %down_layout: index,
    %activation: index, %limit: f32, %alpha: f32, %gated: i1, %intermediate: index, %reordered: index) -> !rows {
  %E_axis = arith.constant 0 : index
  %E = tensor.dim %gate_codes, %E_axis : !codes
  %slots = util.call @expert_outputs(%x, %ids, %gate_codes, %gate_scales, %gate_layout, %up_codes, %up_scales, %up_layout, %down_codes, %down_scales, %down_layout, %activation, %limit, %alpha, %gated, %intermediate, %reordered) : (!rows, !table, !codes, !scales, index, !codes, !scales, index, !codes, !scales, index, index, f32, f32, i1, index, index) -> !rows
  %y = util.call @sum_routes(%slots, %ids, %weights, %E) : (!rows, !table, !rows, index) -> !rows
  util.return %y : !rows
}
// Adds up each token's routes in order. The slots of skipped routes hold nothing meaningful.
util.func private @sum_routes(%slots: !rows, %ids: !table, %weights: !rows, %E: index) -> !rows {
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %slots, %H_axis : !rows
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %ids, %T_axis : !table
  %k_axis = arith.constant 1 : index
  %k = tensor.dim %ids, %k_axis : !table
  %experts = arith.index_cast %E : index to i64
  %routes = tensor.expand_shape %slots [[0, 1], [2]] output_shape [%T, %k, %H] : !rows into !heads
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%T, %H) : !rows
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !rows) -> !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h, k) -> (t, k, h)>, affine_map<(t, h, k) -> (t, k)>, affine_map<(t, h, k) -> (t, k)>, affine_map<(t, h, k) -> (t, h)>], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%routes, %ids, %weights : !heads, !table, !rows) outs(%zeros : !rows)
attrs = {compilation_info = #iree_codegen.compilation_info<
    lowering_config = #iree_cpu.lowering_config<distribution = [4, 1024, 0], vector_common_parallel = [1, 32, 0]
        , vector_reduction = [0, 0, 1]>,
    translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {enable_loop_peeling}>>}
 {
  ^bb0(%value: f32, %id: i64, %weight: f32, %sum: f32):
    %routed = arith.cmpi ult, %id, %experts : i64
    %with_route = math.fma %value, %weight, %sum : f32
    %next = arith.select %routed, %with_route, %sum : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %y : !rows
}
// GPTQ's act-order groups each matrix's inputs in an order of its own, in which they are packed.
!columns = tensor<?x?xi32>  // [experts, inputs]: the input that each packed column takes
// A row for each slot: its token's inputs, in the order that `first` gives its expert. With 2 copies, the
// same for `second` follow, which makes the input of an expert layer that is told that it is reordered.
util.func private @reorder(%x: !rows, %ids: !table, %first: !columns, %second: !columns, %copies: index) -> !rows {
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %K_axis = arith.constant 1 : index
  %K = tensor.dim %x, %K_axis : !rows
  %k_axis = arith.constant 1 : index
  %k = tensor.dim %ids, %k_axis : !table
  %E_axis = arith.constant 0 : index
  %E = tensor.dim %first, %E_axis : !columns
  %last_expert = arith.subi %E, %c1 : index
  %last_input = arith.subi %K, %c1 : index
  %S = arith.muli %T, %k : index
  %rows = arith.muli %S, %copies : index
  %empty = tensor.empty(%rows, %K) : !rows
  %slots = linalg.generic {indexing_maps = [affine_map<(r, c) -> (r, c)>], iterator_types = ["parallel", "parallel"]} outs(%empty : !rows) {
  ^bb0(%unused: f32):
    %row = linalg.index 0 : index
    %column = linalg.index 1 : index
    %slot = arith.remui %row, %S : index
    %token = arith.divui %slot, %k : index
    %route = arith.remui %slot, %k : index
    %id = tensor.extract %ids[%token, %route] : !table
  %expert_unchecked = arith.index_cast %id : i64 to index
  %expert = arith.minui %expert_unchecked, %last_expert : index
    %first_input = tensor.extract %first[%expert, %column] : !columns
    %second_input = tensor.extract %second[%expert, %column] : !columns
    %is_first = arith.cmpi ult, %row, %S : index
    %listed = arith.select %is_first, %first_input, %second_input : i32
  %input_unchecked = arith.index_cast %listed : i32 to index
  %input = arith.minui %input_unchecked, %last_input : index
    %value = tensor.extract %x[%token, %input] : !rows
    linalg.yield %value : f32
  } -> !rows
  util.return %slots : !rows
}
util.func private @embed(%tokens: !integers, %codes: !codes, %scales: !scales, %H: index, %multiplier: f32) -> !rows {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c16 = arith.constant 16 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %tokens, %T_axis : !integers
  %panels_axis = arith.constant 1 : index
  %panels = tensor.dim %codes, %panels_axis : !codes
  %word_count_axis = arith.constant 2 : index
  %word_count = tensor.dim %codes, %word_count_axis : !codes
  %field_count_axis = arith.constant 2 : index
  %field_count = tensor.dim %scales, %field_count_axis : !scales
  %words_per_group = arith.constant 8 : index
  %steps_per_group = arith.constant 8 : index
  %groups = arith.divui %word_count, %words_per_group : index
  %steps = arith.muli %groups, %steps_per_group : index
  %leading_fields = arith.constant 1 : index
  %scale_count = arith.divui %field_count, %leading_fields : index
  %steps_per_scale = arith.divui %steps, %scale_count : index
  %fields_per_scale = arith.divui %field_count, %scale_count : index
  %parts = arith.constant 4 : index
  %shifts = arith.constant dense<[0, 8, 16, 24]> : tensor<4xi32>
  %row_count = arith.muli %panels, %c16 : index
  %last_row = arith.subi %row_count, %c1 : index
  %empty = tensor.empty(%T, %H) : !rows
  %x = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%tokens : !integers) outs(%empty : !rows) {
  ^bb0(%token: i64, %unused: f32):
  %row_unchecked = arith.index_cast %token : i64 to index
  %row = arith.minui %row_unchecked, %last_row : index
    %column = linalg.index 1 : index
    %expert = arith.constant 0 : index
    %panel = arith.divui %row, %c16 : index
    %lane = arith.remui %row, %c16 : index
    %step = arith.divui %column, %parts : index
    %part = arith.remui %column, %parts : index
    %shift = tensor.extract %shifts[%part] : tensor<4xi32>
    %group = arith.divui %step, %steps_per_group : index
    %step_in_group = arith.remui %step, %steps_per_group : index
    %first_word = arith.muli %group, %words_per_group : index
    %word_at = arith.addi %first_word, %step_in_group : index
    %word = tensor.extract %codes[%expert, %panel, %word_at, %lane] : !codes
    %scale_index = arith.divui %step, %steps_per_scale : index
    %first_field = arith.muli %scale_index, %fields_per_scale : index
    %scale_field_at_number = arith.constant 0 : index
    %scale_field_at = arith.addi %first_field, %scale_field_at_number : index
    %scale_field = tensor.extract %scales[%expert, %panel, %scale_field_at, %lane] : !scales
    %scale_narrow = arith.bitcast %scale_field : i16 to bf16
    %scale = arith.extf %scale_narrow : bf16 to f32
    %level_level_shifted = arith.shrui %word, %shift : i32
    %level_level_top_number = arith.constant 24 : i32
    %level_level_top = arith.shli %level_level_shifted, %level_level_top_number : i32
    %level_level_number = arith.constant 24 : i32
    %level_level = arith.shrsi %level_level_top, %level_level_number : i32
    %level = arith.sitofp %level_level : i32 to f32
    %scaled = arith.mulf %level, %scale : f32
    %result = arith.mulf %scaled, %multiplier : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %x : !rows
}
util.global private @weights = #flow.parameter.named<"model"::"weights"> : tensor<58688xi8>
util.func private @layer_0(
    %tied.0: index,
    %embed.1: tensor<?x32xf32>,
    %attention_norm.2: tensor<32xf32>,
    %latent_codes.3: tensor<1x2x8x16xi32>,
    %latent_scales.4: tensor<1x2x1x16xi16>,
    %rotary_key_codes.5: tensor<1x2x8x16xi32>,
    %rotary_key_scales.6: tensor<1x2x1x16xi16>,
    %latent_norm.7: tensor<32xf32>,
    %rope_angles.8: tensor<?x4xf32>,
    %rope_angles.9: tensor<?x4xf32>,
    %pages.10: tensor<2x?x1x?xi16>,
    %cache_type.11: index,
    %constant.12: index,
    %sequences.13: tensor<?xi64>,
    %positions.14: tensor<?xi64>,
    %block_tables.15: tensor<?x?xi64>,
    %query_latent_codes.16: tensor<1x2x8x16xi32>,
    %query_latent_scales.17: tensor<1x2x1x16xi16>,
    %query_latent_norm.18: tensor<32xf32>,
    %rotary_query_codes.19: tensor<1x2x8x16xi32>,
    %rotary_query_scales.20: tensor<1x2x1x16xi16>,
    %query_codes.21: tensor<1x4x8x16xi32>,
    %query_scales.22: tensor<1x4x1x16xi16>,
    %key_codes.23: tensor<2x2x8x16xi32>,
    %key_scales.24: tensor<2x2x1x16xi16>,
    %value_codes.25: tensor<2x2x8x16xi32>,
    %value_scales.26: tensor<2x2x1x16xi16>,
    %output_codes.27: tensor<1x2x8x16xi32>,
    %output_scales.28: tensor<1x2x1x16xi16>,
    %ffn_norm.29: tensor<32xf32>,
    %gate_codes.30: tensor<1x2x8x16xi32>,
    %gate_scales.31: tensor<1x2x1x16xi16>,
    %up_codes.32: tensor<1x2x8x16xi32>,
    %up_scales.33: tensor<1x2x1x16xi16>,
    %down_codes.34: tensor<1x2x8x16xi32>,
    %down_scales.35: tensor<1x2x1x16xi16>) -> (%tied.0, tensor<2x?x1x?xi16>, tensor<?x32xf32>, tensor<?x32xf32>) attributes {ktiree.shared} {
  %embed.36 = tensor.cast %embed.1 : tensor<?x32xf32> to tensor<?x?xf32>
  %attention_norm.37 = tensor.cast %attention_norm.2 : tensor<32xf32> to tensor<?xf32>
  %constant.38 = arith.constant 1.000000000e-02 : f32
  %rms_norm.39 = util.call @rms_norm(%embed.36, %attention_norm.37, %constant.38) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %rms_norm.40 = tensor.cast %rms_norm.39 : tensor<?x?xf32> to tensor<?x32xf32>
  %rms_norm.41 = tensor.cast %rms_norm.40 : tensor<?x32xf32> to tensor<?x?xf32>
  %latent_codes.42 = tensor.cast %latent_codes.3 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %latent_scales.43 = tensor.cast %latent_scales.4 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.44 = arith.constant 1 : index
  %constant.45 = arith.constant 32 : index
  %dense_linear.46 = util.call @dense_linear(%rms_norm.41, %latent_codes.42, %latent_scales.43, %constant.44, %constant.45) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.47 = tensor.cast %dense_linear.46 : tensor<?x?xf32> to tensor<?x32xf32>
  %dense_linear.48 = tensor.cast %dense_linear.47 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.49 = arith.constant 1 : index
  %constant.50 = arith.constant 32 : index
  %split_heads.51 = util.call @split_heads(%dense_linear.48, %constant.49, %constant.50) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rms_norm.52 = tensor.cast %rms_norm.40 : tensor<?x32xf32> to tensor<?x?xf32>
  %rotary_key_codes.53 = tensor.cast %rotary_key_codes.5 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %rotary_key_scales.54 = tensor.cast %rotary_key_scales.6 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.55 = arith.constant 1 : index
  %constant.56 = arith.constant 8 : index
  %dense_linear.57 = util.call @dense_linear(%rms_norm.52, %rotary_key_codes.53, %rotary_key_scales.54, %constant.55, %constant.56) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.58 = tensor.cast %dense_linear.57 : tensor<?x?xf32> to tensor<?x8xf32>
  %dense_linear.59 = tensor.cast %dense_linear.58 : tensor<?x8xf32> to tensor<?x?xf32>
  %constant.60 = arith.constant 1 : index
  %constant.61 = arith.constant 8 : index
  %split_heads.62 = util.call @split_heads(%dense_linear.59, %constant.60, %constant.61) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %join_outer_axes.63 = util.call @join_outer_axes(%split_heads.51) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %latent_norm.64 = tensor.cast %latent_norm.7 : tensor<32xf32> to tensor<?xf32>
  %constant.65 = arith.constant 1.000000000e-06 : f32
  %rms_norm.66 = util.call @rms_norm(%join_outer_axes.63, %latent_norm.64, %constant.65) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.67 = arith.constant 0 : index
  %size.68 = tensor.dim %split_heads.51, %constant.67 : tensor<?x?x?xf32>
  %constant.69 = arith.constant 1 : index
  %size.70 = tensor.dim %split_heads.51, %constant.69 : tensor<?x?x?xf32>
  %split_outer_axis.71 = util.call @split_outer_axis(%rms_norm.66, %size.68, %size.70) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rope_angles.72 = tensor.cast %rope_angles.8 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope_angles.73 = tensor.cast %rope_angles.9 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope.74 = util.call @rope(%split_heads.62, %rope_angles.72, %rope_angles.73) : (tensor<?x?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_channels.75 = util.call @join_channels(%split_outer_axis.71, %rope.74) : (tensor<?x?x?xf32>, tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %pages.76 = tensor.cast %pages.10 : tensor<2x?x1x?xi16> to tensor<?x?x?x?xi16>
  %constant.77 = arith.constant false
  %store.78 = util.call @store(%pages.76, %cache_type.11, %join_channels.75, %split_outer_axis.71, %constant.12, %sequences.13, %positions.14, %block_tables.15, %constant.77) : (tensor<?x?x?x?xi16>, index, tensor<?x?x?xf32>, tensor<?x?x?xf32>, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, i1) -> (tensor<?x?x?x?xi16>)
  %store.79 = tensor.cast %store.78 : tensor<?x?x?x?xi16> to tensor<2x?x1x?xi16>
  %rms_norm.80 = tensor.cast %rms_norm.40 : tensor<?x32xf32> to tensor<?x?xf32>
  %query_latent_codes.81 = tensor.cast %query_latent_codes.16 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %query_latent_scales.82 = tensor.cast %query_latent_scales.17 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.83 = arith.constant 1 : index
  %constant.84 = arith.constant 32 : index
  %dense_linear.85 = util.call @dense_linear(%rms_norm.80, %query_latent_codes.81, %query_latent_scales.82, %constant.83, %constant.84) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.86 = tensor.cast %dense_linear.85 : tensor<?x?xf32> to tensor<?x32xf32>
  %dense_linear.87 = tensor.cast %dense_linear.86 : tensor<?x32xf32> to tensor<?x?xf32>
  %query_latent_norm.88 = tensor.cast %query_latent_norm.18 : tensor<32xf32> to tensor<?xf32>
  %constant.89 = arith.constant 1.000000000e-06 : f32
  %rms_norm.90 = util.call @rms_norm(%dense_linear.87, %query_latent_norm.88, %constant.89) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %rms_norm.91 = tensor.cast %rms_norm.90 : tensor<?x?xf32> to tensor<?x32xf32>
  %rms_norm.92 = tensor.cast %rms_norm.91 : tensor<?x32xf32> to tensor<?x?xf32>
  %rotary_query_codes.93 = tensor.cast %rotary_query_codes.19 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %rotary_query_scales.94 = tensor.cast %rotary_query_scales.20 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.95 = arith.constant 1 : index
  %constant.96 = arith.constant 16 : index
  %dense_linear.97 = util.call @dense_linear(%rms_norm.92, %rotary_query_codes.93, %rotary_query_scales.94, %constant.95, %constant.96) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.98 = tensor.cast %dense_linear.97 : tensor<?x?xf32> to tensor<?x16xf32>
  %dense_linear.99 = tensor.cast %dense_linear.98 : tensor<?x16xf32> to tensor<?x?xf32>
  %constant.100 = arith.constant 2 : index
  %constant.101 = arith.constant 8 : index
  %split_heads.102 = util.call @split_heads(%dense_linear.99, %constant.100, %constant.101) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rms_norm.103 = tensor.cast %rms_norm.91 : tensor<?x32xf32> to tensor<?x?xf32>
  %query_codes.104 = tensor.cast %query_codes.21 : tensor<1x4x8x16xi32> to tensor<?x?x?x16xi32>
  %query_scales.105 = tensor.cast %query_scales.22 : tensor<1x4x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.106 = arith.constant 1 : index
  %constant.107 = arith.constant 64 : index
  %dense_linear.108 = util.call @dense_linear(%rms_norm.103, %query_codes.104, %query_scales.105, %constant.106, %constant.107) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.109 = tensor.cast %dense_linear.108 : tensor<?x?xf32> to tensor<?x64xf32>
  %dense_linear.110 = tensor.cast %dense_linear.109 : tensor<?x64xf32> to tensor<?x?xf32>
  %constant.111 = arith.constant 2 : index
  %constant.112 = arith.constant 32 : index
  %split_heads.113 = util.call @split_heads(%dense_linear.110, %constant.111, %constant.112) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.114 = util.call @swap_outer_axes(%split_heads.113) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_outer_axes.115 = util.call @join_outer_axes(%swap_outer_axes.114) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.116 = arith.constant 0 : index
  %size.117 = tensor.dim %join_outer_axes.115, %constant.116 : tensor<?x?xf32>
  %constant.118 = arith.constant 2 : index
  %equal_shares.119 = util.call @equal_shares(%size.117, %constant.118) : (index, index) -> (tensor<?x?xi64>)
  %key_codes.120 = tensor.cast %key_codes.23 : tensor<2x2x8x16xi32> to tensor<?x?x?x16xi32>
  %key_scales.121 = tensor.cast %key_scales.24 : tensor<2x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.122 = arith.constant 1 : index
  %constant.123 = arith.constant 32 : index
  %linear.124 = util.call @linear(%join_outer_axes.115, %equal_shares.119, %key_codes.120, %key_scales.121, %constant.122, %constant.123) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.125 = tensor.cast %linear.124 : tensor<?x?xf32> to tensor<?x32xf32>
  %constant.126 = arith.constant 0 : index
  %size.127 = tensor.dim %dense_linear.109, %constant.126 : tensor<?x64xf32>
  %linear.128 = tensor.cast %linear.125 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.129 = arith.constant 2 : index
  %split_outer_axis.130 = util.call @split_outer_axis(%linear.128, %constant.129, %size.127) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.131 = util.call @swap_outer_axes(%split_outer_axis.130) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_heads.132 = util.call @join_heads(%swap_outer_axes.131) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %join_heads.133 = tensor.cast %join_heads.132 : tensor<?x?xf32> to tensor<?x64xf32>
  %join_heads.134 = tensor.cast %join_heads.133 : tensor<?x64xf32> to tensor<?x?xf32>
  %constant.135 = arith.constant 2 : index
  %constant.136 = arith.constant 32 : index
  %split_heads.137 = util.call @split_heads(%join_heads.134, %constant.135, %constant.136) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rope_angles.138 = tensor.cast %rope_angles.8 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope_angles.139 = tensor.cast %rope_angles.9 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope.140 = util.call @rope(%split_heads.102, %rope_angles.138, %rope_angles.139) : (tensor<?x?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_channels.141 = util.call @join_channels(%split_heads.137, %rope.140) : (tensor<?x?x?xf32>, tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %constant.142 = arith.constant dense<[[[0, 1]]]> : tensor<1x1x2xi64>
  %constant.143 = arith.constant 1 : index
  %size.144 = tensor.dim %block_tables.15, %constant.143 : tensor<?x?xi64>
  %store.145 = tensor.cast %store.79 : tensor<2x?x1x?xi16> to tensor<?x?x?x?xi16>
  %constant.146 = tensor.cast %constant.142 : tensor<1x1x2xi64> to tensor<?x?x?xi64>
  %constant.147 = arith.constant 0 : index
  %constant.148 = arith.constant 2.156483401e-01 : f32
  %constant.149 = arith.constant 32 : index
  %attend.150, %attend.151 = util.call @attend(%join_channels.141, %store.145, %cache_type.11, %constant.12, %sequences.13, %positions.14, %block_tables.15, %constant.146, %size.144, %constant.147, %constant.148, %constant.149) : (tensor<?x?x?xf32>, tensor<?x?x?x?xi16>, index, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, tensor<?x?x?xi64>, index, index, f32, index) -> (tensor<?x?x?xf32>, tensor<?x?xf32>)
  %attend.152 = tensor.cast %attend.150 : tensor<?x?x?xf32> to tensor<?x2x32xf32>
  %attend.153 = tensor.cast %attend.152 : tensor<?x2x32xf32> to tensor<?x?x?xf32>
  %join_heads.154 = util.call @join_heads(%attend.153) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %join_heads.155 = tensor.cast %join_heads.154 : tensor<?x?xf32> to tensor<?x64xf32>
  %join_heads.156 = tensor.cast %join_heads.155 : tensor<?x64xf32> to tensor<?x?xf32>
  %constant.157 = arith.constant 2 : index
  %constant.158 = arith.constant 32 : index
  %split_heads.159 = util.call @split_heads(%join_heads.156, %constant.157, %constant.158) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.160 = util.call @swap_outer_axes(%split_heads.159) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_outer_axes.161 = util.call @join_outer_axes(%swap_outer_axes.160) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.162 = arith.constant 0 : index
  %size.163 = tensor.dim %join_outer_axes.161, %constant.162 : tensor<?x?xf32>
  %constant.164 = arith.constant 2 : index
  %equal_shares.165 = util.call @equal_shares(%size.163, %constant.164) : (index, index) -> (tensor<?x?xi64>)
  %value_codes.166 = tensor.cast %value_codes.25 : tensor<2x2x8x16xi32> to tensor<?x?x?x16xi32>
  %value_scales.167 = tensor.cast %value_scales.26 : tensor<2x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.168 = arith.constant 1 : index
  %constant.169 = arith.constant 16 : index
  %linear.170 = util.call @linear(%join_outer_axes.161, %equal_shares.165, %value_codes.166, %value_scales.167, %constant.168, %constant.169) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.171 = tensor.cast %linear.170 : tensor<?x?xf32> to tensor<?x16xf32>
  %constant.172 = arith.constant 0 : index
  %size.173 = tensor.dim %join_heads.155, %constant.172 : tensor<?x64xf32>
  %linear.174 = tensor.cast %linear.171 : tensor<?x16xf32> to tensor<?x?xf32>
  %constant.175 = arith.constant 2 : index
  %split_outer_axis.176 = util.call @split_outer_axis(%linear.174, %constant.175, %size.173) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.177 = util.call @swap_outer_axes(%split_outer_axis.176) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_heads.178 = util.call @join_heads(%swap_outer_axes.177) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %join_heads.179 = tensor.cast %join_heads.178 : tensor<?x?xf32> to tensor<?x32xf32>
  %join_heads.180 = tensor.cast %join_heads.179 : tensor<?x32xf32> to tensor<?x?xf32>
  %output_codes.181 = tensor.cast %output_codes.27 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %output_scales.182 = tensor.cast %output_scales.28 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.183 = arith.constant 1 : index
  %constant.184 = arith.constant 32 : index
  %dense_linear.185 = util.call @dense_linear(%join_heads.180, %output_codes.181, %output_scales.182, %constant.183, %constant.184) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.186 = tensor.cast %dense_linear.185 : tensor<?x?xf32> to tensor<?x32xf32>
  %embed.187 = tensor.cast %embed.1 : tensor<?x32xf32> to tensor<?x?xf32>
  %dense_linear.188 = tensor.cast %dense_linear.186 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.189 = arith.constant 1.000000000e+00 : f32
  %add_residual.190 = util.call @add_residual(%embed.187, %dense_linear.188, %constant.189) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.191 = tensor.cast %add_residual.190 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.192 = tensor.cast %add_residual.191 : tensor<?x32xf32> to tensor<?x?xf32>
  %ffn_norm.193 = tensor.cast %ffn_norm.29 : tensor<32xf32> to tensor<?xf32>
  %constant.194 = arith.constant 1.000000000e-02 : f32
  %rms_norm.195 = util.call @rms_norm(%add_residual.192, %ffn_norm.193, %constant.194) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %rms_norm.196 = tensor.cast %rms_norm.195 : tensor<?x?xf32> to tensor<?x32xf32>
  %rms_norm.197 = tensor.cast %rms_norm.196 : tensor<?x32xf32> to tensor<?x?xf32>
  %gate_codes.198 = tensor.cast %gate_codes.30 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %gate_scales.199 = tensor.cast %gate_scales.31 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.200 = arith.constant 1 : index
  %up_codes.201 = tensor.cast %up_codes.32 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %up_scales.202 = tensor.cast %up_scales.33 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.203 = arith.constant 1 : index
  %down_codes.204 = tensor.cast %down_codes.34 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %down_scales.205 = tensor.cast %down_scales.35 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.206 = arith.constant 1 : index
  %constant.207 = arith.constant 1 : index
  %constant.208 = arith.constant 0x7F800000 : f32
  %constant.209 = arith.constant 0.000000000e+00 : f32
  %constant.210 = arith.constant true
  %constant.211 = arith.constant 32 : index
  %constant.212 = arith.constant 0 : index
  %mlp.213 = util.call @mlp(%rms_norm.197, %gate_codes.198, %gate_scales.199, %constant.200, %up_codes.201, %up_scales.202, %constant.203, %down_codes.204, %down_scales.205, %constant.206, %constant.207, %constant.208, %constant.209, %constant.210, %constant.211, %constant.212) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index, f32, f32, i1, index, index) -> (tensor<?x?xf32>)
  %mlp.214 = tensor.cast %mlp.213 : tensor<?x?xf32> to tensor<?x32xf32>
  util.return %tied.0, %store.79, %add_residual.191, %mlp.214 : index, tensor<2x?x1x?xi16>, tensor<?x32xf32>, tensor<?x32xf32>
}
util.func private @layer_1(
    %tied.0: index,
    %add_residual.1: tensor<?x32xf32>,
    %mlp.2: tensor<?x32xf32>,
    %attention_norm.3: tensor<32xf32>,
    %latent_codes.4: tensor<1x2x8x16xi32>,
    %latent_scales.5: tensor<1x2x1x16xi16>,
    %rotary_key_codes.6: tensor<1x2x8x16xi32>,
    %rotary_key_scales.7: tensor<1x2x1x16xi16>,
    %latent_norm.8: tensor<32xf32>,
    %rope_angles.9: tensor<?x4xf32>,
    %rope_angles.10: tensor<?x4xf32>,
    %store.11: tensor<2x?x1x?xi16>,
    %cache_type.12: index,
    %constant.13: index,
    %sequences.14: tensor<?xi64>,
    %positions.15: tensor<?xi64>,
    %block_tables.16: tensor<?x?xi64>,
    %query_latent_codes.17: tensor<1x2x8x16xi32>,
    %query_latent_scales.18: tensor<1x2x1x16xi16>,
    %query_latent_norm.19: tensor<32xf32>,
    %rotary_query_codes.20: tensor<1x2x8x16xi32>,
    %rotary_query_scales.21: tensor<1x2x1x16xi16>,
    %query_codes.22: tensor<1x4x8x16xi32>,
    %query_scales.23: tensor<1x4x1x16xi16>,
    %key_codes.24: tensor<2x2x8x16xi32>,
    %key_scales.25: tensor<2x2x1x16xi16>,
    %value_codes.26: tensor<2x2x8x16xi32>,
    %value_scales.27: tensor<2x2x1x16xi16>,
    %logits_indices.28: tensor<?xi64>,
    %output_codes.29: tensor<1x2x8x16xi32>,
    %output_scales.30: tensor<1x2x1x16xi16>,
    %ffn_norm.31: tensor<32xf32>,
    %shared_gate_codes.32: tensor<1x2x8x16xi32>,
    %shared_gate_scales.33: tensor<1x2x1x16xi16>,
    %shared_up_codes.34: tensor<1x2x8x16xi32>,
    %shared_up_scales.35: tensor<1x2x1x16xi16>,
    %shared_down_codes.36: tensor<1x2x8x16xi32>,
    %shared_down_scales.37: tensor<1x2x1x16xi16>,
    %router_codes.38: tensor<1x2x32x16xi32>,
    %router_scales.39: tensor<1x1x1x16xi16>,
    %route_bias.40: tensor<4xf32>,
    %gate_codes.41: tensor<4x2x8x16xi32>,
    %gate_scales.42: tensor<4x2x1x16xi16>,
    %up_codes.43: tensor<4x2x8x16xi32>,
    %up_scales.44: tensor<4x2x1x16xi16>,
    %down_codes.45: tensor<4x2x8x16xi32>,
    %down_scales.46: tensor<4x2x1x16xi16>) -> (%tied.0, tensor<2x?x1x?xi16>, tensor<?x32xf32>, tensor<?x32xf32>, tensor<?x?xi64>, tensor<?x2xf32>, tensor<?x32xf32>) attributes {ktiree.shared} {
  %add_residual.47 = tensor.cast %add_residual.1 : tensor<?x32xf32> to tensor<?x?xf32>
  %mlp.48 = tensor.cast %mlp.2 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.49 = arith.constant 1.000000000e+00 : f32
  %add_residual.50 = util.call @add_residual(%add_residual.47, %mlp.48, %constant.49) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.51 = tensor.cast %add_residual.50 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.52 = tensor.cast %add_residual.51 : tensor<?x32xf32> to tensor<?x?xf32>
  %attention_norm.53 = tensor.cast %attention_norm.3 : tensor<32xf32> to tensor<?xf32>
  %constant.54 = arith.constant 1.000000000e-02 : f32
  %rms_norm.55 = util.call @rms_norm(%add_residual.52, %attention_norm.53, %constant.54) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %rms_norm.56 = tensor.cast %rms_norm.55 : tensor<?x?xf32> to tensor<?x32xf32>
  %rms_norm.57 = tensor.cast %rms_norm.56 : tensor<?x32xf32> to tensor<?x?xf32>
  %latent_codes.58 = tensor.cast %latent_codes.4 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %latent_scales.59 = tensor.cast %latent_scales.5 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.60 = arith.constant 1 : index
  %constant.61 = arith.constant 32 : index
  %dense_linear.62 = util.call @dense_linear(%rms_norm.57, %latent_codes.58, %latent_scales.59, %constant.60, %constant.61) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.63 = tensor.cast %dense_linear.62 : tensor<?x?xf32> to tensor<?x32xf32>
  %dense_linear.64 = tensor.cast %dense_linear.63 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.65 = arith.constant 1 : index
  %constant.66 = arith.constant 32 : index
  %split_heads.67 = util.call @split_heads(%dense_linear.64, %constant.65, %constant.66) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rms_norm.68 = tensor.cast %rms_norm.56 : tensor<?x32xf32> to tensor<?x?xf32>
  %rotary_key_codes.69 = tensor.cast %rotary_key_codes.6 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %rotary_key_scales.70 = tensor.cast %rotary_key_scales.7 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.71 = arith.constant 1 : index
  %constant.72 = arith.constant 8 : index
  %dense_linear.73 = util.call @dense_linear(%rms_norm.68, %rotary_key_codes.69, %rotary_key_scales.70, %constant.71, %constant.72) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.74 = tensor.cast %dense_linear.73 : tensor<?x?xf32> to tensor<?x8xf32>
  %dense_linear.75 = tensor.cast %dense_linear.74 : tensor<?x8xf32> to tensor<?x?xf32>
  %constant.76 = arith.constant 1 : index
  %constant.77 = arith.constant 8 : index
  %split_heads.78 = util.call @split_heads(%dense_linear.75, %constant.76, %constant.77) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %join_outer_axes.79 = util.call @join_outer_axes(%split_heads.67) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %latent_norm.80 = tensor.cast %latent_norm.8 : tensor<32xf32> to tensor<?xf32>
  %constant.81 = arith.constant 1.000000000e-06 : f32
  %rms_norm.82 = util.call @rms_norm(%join_outer_axes.79, %latent_norm.80, %constant.81) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.83 = arith.constant 0 : index
  %size.84 = tensor.dim %split_heads.67, %constant.83 : tensor<?x?x?xf32>
  %constant.85 = arith.constant 1 : index
  %size.86 = tensor.dim %split_heads.67, %constant.85 : tensor<?x?x?xf32>
  %split_outer_axis.87 = util.call @split_outer_axis(%rms_norm.82, %size.84, %size.86) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rope_angles.88 = tensor.cast %rope_angles.9 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope_angles.89 = tensor.cast %rope_angles.10 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope.90 = util.call @rope(%split_heads.78, %rope_angles.88, %rope_angles.89) : (tensor<?x?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_channels.91 = util.call @join_channels(%split_outer_axis.87, %rope.90) : (tensor<?x?x?xf32>, tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %store.92 = tensor.cast %store.11 : tensor<2x?x1x?xi16> to tensor<?x?x?x?xi16>
  %constant.93 = arith.constant false
  %store.94 = util.call @store(%store.92, %cache_type.12, %join_channels.91, %split_outer_axis.87, %constant.13, %sequences.14, %positions.15, %block_tables.16, %constant.93) : (tensor<?x?x?x?xi16>, index, tensor<?x?x?xf32>, tensor<?x?x?xf32>, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, i1) -> (tensor<?x?x?x?xi16>)
  %store.95 = tensor.cast %store.94 : tensor<?x?x?x?xi16> to tensor<2x?x1x?xi16>
  %rms_norm.96 = tensor.cast %rms_norm.56 : tensor<?x32xf32> to tensor<?x?xf32>
  %query_latent_codes.97 = tensor.cast %query_latent_codes.17 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %query_latent_scales.98 = tensor.cast %query_latent_scales.18 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.99 = arith.constant 1 : index
  %constant.100 = arith.constant 32 : index
  %dense_linear.101 = util.call @dense_linear(%rms_norm.96, %query_latent_codes.97, %query_latent_scales.98, %constant.99, %constant.100) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.102 = tensor.cast %dense_linear.101 : tensor<?x?xf32> to tensor<?x32xf32>
  %dense_linear.103 = tensor.cast %dense_linear.102 : tensor<?x32xf32> to tensor<?x?xf32>
  %query_latent_norm.104 = tensor.cast %query_latent_norm.19 : tensor<32xf32> to tensor<?xf32>
  %constant.105 = arith.constant 1.000000000e-06 : f32
  %rms_norm.106 = util.call @rms_norm(%dense_linear.103, %query_latent_norm.104, %constant.105) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %rms_norm.107 = tensor.cast %rms_norm.106 : tensor<?x?xf32> to tensor<?x32xf32>
  %rms_norm.108 = tensor.cast %rms_norm.107 : tensor<?x32xf32> to tensor<?x?xf32>
  %rotary_query_codes.109 = tensor.cast %rotary_query_codes.20 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %rotary_query_scales.110 = tensor.cast %rotary_query_scales.21 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.111 = arith.constant 1 : index
  %constant.112 = arith.constant 16 : index
  %dense_linear.113 = util.call @dense_linear(%rms_norm.108, %rotary_query_codes.109, %rotary_query_scales.110, %constant.111, %constant.112) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.114 = tensor.cast %dense_linear.113 : tensor<?x?xf32> to tensor<?x16xf32>
  %dense_linear.115 = tensor.cast %dense_linear.114 : tensor<?x16xf32> to tensor<?x?xf32>
  %constant.116 = arith.constant 2 : index
  %constant.117 = arith.constant 8 : index
  %split_heads.118 = util.call @split_heads(%dense_linear.115, %constant.116, %constant.117) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rms_norm.119 = tensor.cast %rms_norm.107 : tensor<?x32xf32> to tensor<?x?xf32>
  %query_codes.120 = tensor.cast %query_codes.22 : tensor<1x4x8x16xi32> to tensor<?x?x?x16xi32>
  %query_scales.121 = tensor.cast %query_scales.23 : tensor<1x4x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.122 = arith.constant 1 : index
  %constant.123 = arith.constant 64 : index
  %dense_linear.124 = util.call @dense_linear(%rms_norm.119, %query_codes.120, %query_scales.121, %constant.122, %constant.123) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.125 = tensor.cast %dense_linear.124 : tensor<?x?xf32> to tensor<?x64xf32>
  %dense_linear.126 = tensor.cast %dense_linear.125 : tensor<?x64xf32> to tensor<?x?xf32>
  %constant.127 = arith.constant 2 : index
  %constant.128 = arith.constant 32 : index
  %split_heads.129 = util.call @split_heads(%dense_linear.126, %constant.127, %constant.128) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.130 = util.call @swap_outer_axes(%split_heads.129) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_outer_axes.131 = util.call @join_outer_axes(%swap_outer_axes.130) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.132 = arith.constant 0 : index
  %size.133 = tensor.dim %join_outer_axes.131, %constant.132 : tensor<?x?xf32>
  %constant.134 = arith.constant 2 : index
  %equal_shares.135 = util.call @equal_shares(%size.133, %constant.134) : (index, index) -> (tensor<?x?xi64>)
  %key_codes.136 = tensor.cast %key_codes.24 : tensor<2x2x8x16xi32> to tensor<?x?x?x16xi32>
  %key_scales.137 = tensor.cast %key_scales.25 : tensor<2x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.138 = arith.constant 1 : index
  %constant.139 = arith.constant 32 : index
  %linear.140 = util.call @linear(%join_outer_axes.131, %equal_shares.135, %key_codes.136, %key_scales.137, %constant.138, %constant.139) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.141 = tensor.cast %linear.140 : tensor<?x?xf32> to tensor<?x32xf32>
  %constant.142 = arith.constant 0 : index
  %size.143 = tensor.dim %dense_linear.125, %constant.142 : tensor<?x64xf32>
  %linear.144 = tensor.cast %linear.141 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.145 = arith.constant 2 : index
  %split_outer_axis.146 = util.call @split_outer_axis(%linear.144, %constant.145, %size.143) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.147 = util.call @swap_outer_axes(%split_outer_axis.146) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_heads.148 = util.call @join_heads(%swap_outer_axes.147) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %join_heads.149 = tensor.cast %join_heads.148 : tensor<?x?xf32> to tensor<?x64xf32>
  %join_heads.150 = tensor.cast %join_heads.149 : tensor<?x64xf32> to tensor<?x?xf32>
  %constant.151 = arith.constant 2 : index
  %constant.152 = arith.constant 32 : index
  %split_heads.153 = util.call @split_heads(%join_heads.150, %constant.151, %constant.152) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rope_angles.154 = tensor.cast %rope_angles.9 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope_angles.155 = tensor.cast %rope_angles.10 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope.156 = util.call @rope(%split_heads.118, %rope_angles.154, %rope_angles.155) : (tensor<?x?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_channels.157 = util.call @join_channels(%split_heads.153, %rope.156) : (tensor<?x?x?xf32>, tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %constant.158 = arith.constant dense<[[[0, 1]]]> : tensor<1x1x2xi64>
  %constant.159 = arith.constant 1 : index
  %size.160 = tensor.dim %block_tables.16, %constant.159 : tensor<?x?xi64>
  %store.161 = tensor.cast %store.95 : tensor<2x?x1x?xi16> to tensor<?x?x?x?xi16>
  %constant.162 = tensor.cast %constant.158 : tensor<1x1x2xi64> to tensor<?x?x?xi64>
  %constant.163 = arith.constant 0 : index
  %constant.164 = arith.constant 2.156483401e-01 : f32
  %constant.165 = arith.constant 32 : index
  %attend.166, %attend.167 = util.call @attend(%join_channels.157, %store.161, %cache_type.12, %constant.13, %sequences.14, %positions.15, %block_tables.16, %constant.162, %size.160, %constant.163, %constant.164, %constant.165) : (tensor<?x?x?xf32>, tensor<?x?x?x?xi16>, index, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, tensor<?x?x?xi64>, index, index, f32, index) -> (tensor<?x?x?xf32>, tensor<?x?xf32>)
  %attend.168 = tensor.cast %attend.166 : tensor<?x?x?xf32> to tensor<?x2x32xf32>
  %attend.169 = tensor.cast %attend.168 : tensor<?x2x32xf32> to tensor<?x?x?xf32>
  %join_heads.170 = util.call @join_heads(%attend.169) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %join_heads.171 = tensor.cast %join_heads.170 : tensor<?x?xf32> to tensor<?x64xf32>
  %join_heads.172 = tensor.cast %join_heads.171 : tensor<?x64xf32> to tensor<?x?xf32>
  %constant.173 = arith.constant 2 : index
  %constant.174 = arith.constant 32 : index
  %split_heads.175 = util.call @split_heads(%join_heads.172, %constant.173, %constant.174) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.176 = util.call @swap_outer_axes(%split_heads.175) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_outer_axes.177 = util.call @join_outer_axes(%swap_outer_axes.176) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.178 = arith.constant 0 : index
  %size.179 = tensor.dim %join_outer_axes.177, %constant.178 : tensor<?x?xf32>
  %constant.180 = arith.constant 2 : index
  %equal_shares.181 = util.call @equal_shares(%size.179, %constant.180) : (index, index) -> (tensor<?x?xi64>)
  %value_codes.182 = tensor.cast %value_codes.26 : tensor<2x2x8x16xi32> to tensor<?x?x?x16xi32>
  %value_scales.183 = tensor.cast %value_scales.27 : tensor<2x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.184 = arith.constant 1 : index
  %constant.185 = arith.constant 16 : index
  %linear.186 = util.call @linear(%join_outer_axes.177, %equal_shares.181, %value_codes.182, %value_scales.183, %constant.184, %constant.185) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.187 = tensor.cast %linear.186 : tensor<?x?xf32> to tensor<?x16xf32>
  %constant.188 = arith.constant 0 : index
  %size.189 = tensor.dim %join_heads.171, %constant.188 : tensor<?x64xf32>
  %linear.190 = tensor.cast %linear.187 : tensor<?x16xf32> to tensor<?x?xf32>
  %constant.191 = arith.constant 2 : index
  %split_outer_axis.192 = util.call @split_outer_axis(%linear.190, %constant.191, %size.189) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.193 = util.call @swap_outer_axes(%split_outer_axis.192) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_heads.194 = util.call @join_heads(%swap_outer_axes.193) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %join_heads.195 = tensor.cast %join_heads.194 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.196 = tensor.cast %add_residual.51 : tensor<?x32xf32> to tensor<?x?xf32>
  %pick_rows.197 = util.call @pick_rows(%add_residual.196, %logits_indices.28) : (tensor<?x?xf32>, tensor<?xi64>) -> (tensor<?x?xf32>)
  %pick_rows.198 = tensor.cast %pick_rows.197 : tensor<?x?xf32> to tensor<?x32xf32>
  %join_heads.199 = tensor.cast %join_heads.195 : tensor<?x32xf32> to tensor<?x?xf32>
  %pick_rows.200 = util.call @pick_rows(%join_heads.199, %logits_indices.28) : (tensor<?x?xf32>, tensor<?xi64>) -> (tensor<?x?xf32>)
  %pick_rows.201 = tensor.cast %pick_rows.200 : tensor<?x?xf32> to tensor<?x32xf32>
  %pick_rows.202 = tensor.cast %pick_rows.201 : tensor<?x32xf32> to tensor<?x?xf32>
  %output_codes.203 = tensor.cast %output_codes.29 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %output_scales.204 = tensor.cast %output_scales.30 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.205 = arith.constant 1 : index
  %constant.206 = arith.constant 32 : index
  %dense_linear.207 = util.call @dense_linear(%pick_rows.202, %output_codes.203, %output_scales.204, %constant.205, %constant.206) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.208 = tensor.cast %dense_linear.207 : tensor<?x?xf32> to tensor<?x32xf32>
  %pick_rows.209 = tensor.cast %pick_rows.198 : tensor<?x32xf32> to tensor<?x?xf32>
  %dense_linear.210 = tensor.cast %dense_linear.208 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.211 = arith.constant 1.000000000e+00 : f32
  %add_residual.212 = util.call @add_residual(%pick_rows.209, %dense_linear.210, %constant.211) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.213 = tensor.cast %add_residual.212 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.214 = tensor.cast %add_residual.213 : tensor<?x32xf32> to tensor<?x?xf32>
  %ffn_norm.215 = tensor.cast %ffn_norm.31 : tensor<32xf32> to tensor<?xf32>
  %constant.216 = arith.constant 1.000000000e-02 : f32
  %rms_norm.217 = util.call @rms_norm(%add_residual.214, %ffn_norm.215, %constant.216) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %rms_norm.218 = tensor.cast %rms_norm.217 : tensor<?x?xf32> to tensor<?x32xf32>
  %rms_norm.219 = tensor.cast %rms_norm.218 : tensor<?x32xf32> to tensor<?x?xf32>
  %shared_gate_codes.220 = tensor.cast %shared_gate_codes.32 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %shared_gate_scales.221 = tensor.cast %shared_gate_scales.33 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.222 = arith.constant 1 : index
  %shared_up_codes.223 = tensor.cast %shared_up_codes.34 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %shared_up_scales.224 = tensor.cast %shared_up_scales.35 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.225 = arith.constant 1 : index
  %shared_down_codes.226 = tensor.cast %shared_down_codes.36 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %shared_down_scales.227 = tensor.cast %shared_down_scales.37 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.228 = arith.constant 1 : index
  %constant.229 = arith.constant 1 : index
  %constant.230 = arith.constant 0x7F800000 : f32
  %constant.231 = arith.constant 0.000000000e+00 : f32
  %constant.232 = arith.constant true
  %constant.233 = arith.constant 32 : index
  %constant.234 = arith.constant 0 : index
  %mlp.235 = util.call @mlp(%rms_norm.219, %shared_gate_codes.220, %shared_gate_scales.221, %constant.222, %shared_up_codes.223, %shared_up_scales.224, %constant.225, %shared_down_codes.226, %shared_down_scales.227, %constant.228, %constant.229, %constant.230, %constant.231, %constant.232, %constant.233, %constant.234) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index, f32, f32, i1, index, index) -> (tensor<?x?xf32>)
  %mlp.236 = tensor.cast %mlp.235 : tensor<?x?xf32> to tensor<?x32xf32>
  %rms_norm.237 = tensor.cast %rms_norm.218 : tensor<?x32xf32> to tensor<?x?xf32>
  %router_codes.238 = tensor.cast %router_codes.38 : tensor<1x2x32x16xi32> to tensor<?x?x?x16xi32>
  %router_scales.239 = tensor.cast %router_scales.39 : tensor<1x1x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.240 = arith.constant 4 : index
  %constant.241 = arith.constant 4 : index
  %dense_linear.242 = util.call @dense_linear(%rms_norm.237, %router_codes.238, %router_scales.239, %constant.240, %constant.241) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.243 = tensor.cast %dense_linear.242 : tensor<?x?xf32> to tensor<?x4xf32>
  %dense_linear.244 = tensor.cast %dense_linear.243 : tensor<?x4xf32> to tensor<?x?xf32>
  %route_bias.245 = tensor.cast %route_bias.40 : tensor<4xf32> to tensor<?xf32>
  %sigmoid_scores.246, %sigmoid_scores.247 = util.call @sigmoid_scores(%dense_linear.244, %route_bias.245) : (tensor<?x?xf32>, tensor<?xf32>) -> (tensor<?x?xf32>, tensor<?x?xf32>)
  %constant.248 = arith.constant 2 : index
  %constant.249 = arith.constant 1 : index
  %keep_best_groups.250 = util.call @keep_best_groups(%sigmoid_scores.247, %constant.248, %constant.249) : (tensor<?x?xf32>, index, index) -> (tensor<?x?xf32>)
  %constant.251 = arith.constant 2 : index
  %pick.252, %pick.253 = util.call @pick(%keep_best_groups.250, %sigmoid_scores.246, %constant.251) : (tensor<?x?xf32>, tensor<?x?xf32>, index) -> (tensor<?x?xi64>, tensor<?x?xf32>)
  %constant.254 = arith.constant true
  %constant.255 = arith.constant 2.200000000e+00 : f32
  %scale_routes.256 = util.call @scale_routes(%pick.253, %constant.254, %constant.255) : (tensor<?x?xf32>, i1, f32) -> (tensor<?x?xf32>)
  %scale_routes.257 = tensor.cast %scale_routes.256 : tensor<?x?xf32> to tensor<?x2xf32>
  %rms_norm.258 = tensor.cast %rms_norm.218 : tensor<?x32xf32> to tensor<?x?xf32>
  %gate_codes.259 = tensor.cast %gate_codes.41 : tensor<4x2x8x16xi32> to tensor<?x?x?x16xi32>
  %gate_scales.260 = tensor.cast %gate_scales.42 : tensor<4x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.261 = arith.constant 1 : index
  %up_codes.262 = tensor.cast %up_codes.43 : tensor<4x2x8x16xi32> to tensor<?x?x?x16xi32>
  %up_scales.263 = tensor.cast %up_scales.44 : tensor<4x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.264 = arith.constant 1 : index
  %down_codes.265 = tensor.cast %down_codes.45 : tensor<4x2x8x16xi32> to tensor<?x?x?x16xi32>
  %down_scales.266 = tensor.cast %down_scales.46 : tensor<4x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.267 = arith.constant 1 : index
  %constant.268 = arith.constant 1 : index
  %constant.269 = arith.constant 0x7F800000 : f32
  %constant.270 = arith.constant 0.000000000e+00 : f32
  %constant.271 = arith.constant true
  %constant.272 = arith.constant 32 : index
  %constant.273 = arith.constant 0 : index
  %expert_outputs.274 = util.call @expert_outputs(%rms_norm.258, %pick.252, %gate_codes.259, %gate_scales.260, %constant.261, %up_codes.262, %up_scales.263, %constant.264, %down_codes.265, %down_scales.266, %constant.267, %constant.268, %constant.269, %constant.270, %constant.271, %constant.272, %constant.273) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index, f32, f32, i1, index, index) -> (tensor<?x?xf32>)
  %expert_outputs.275 = tensor.cast %expert_outputs.274 : tensor<?x?xf32> to tensor<?x32xf32>
  util.return %tied.0, %store.95, %add_residual.213, %mlp.236, %pick.252, %scale_routes.257, %expert_outputs.275 : index, tensor<2x?x1x?xi16>, tensor<?x32xf32>, tensor<?x32xf32>, tensor<?x?xi64>, tensor<?x2xf32>, tensor<?x32xf32>
}
util.func public @step(
    %tokens.0: tensor<?xi64>,
    %sequences.1: tensor<?xi64>,
    %positions.2: tensor<?xi64>,
    %block_tables.3: tensor<?x?xi64>,
    %logits_indices.4: tensor<?xi64>,
    %pages.5: tensor<2x?x1x?xi16> {iree.abi.output = 0 : index},
    %cache_type.6: index,
    %logits.7: tensor<?x259xf32> {iree.abi.output = 1 : index},
    %scratch: !hal.buffer_view {iree.abi.transients}) -> (tensor<2x?x1x?xi16>, tensor<?x259xf32>) attributes {iree.reflection = {arguments = "tokens,sequences,positions,block_tables,logits_indices,pages,cache_type,logits"}} {
  %weights.8 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.9 = arith.constant 1216 : index
  %constant.10 = arith.constant 9216 : index
  %embedding_codes.11 = flow.tensor.slice %weights.8[%constant.9 for %constant.10] : tensor<58688xi8> -> tensor<9216xi8>
  %embedding_codes.12 = flow.tensor.bitcast %embedding_codes.11 : tensor<9216xi8> -> tensor<1x18x8x16xi32>
  %weights.13 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.14 = arith.constant 10432 : index
  %constant.15 = arith.constant 576 : index
  %embedding_scales.16 = flow.tensor.slice %weights.13[%constant.14 for %constant.15] : tensor<58688xi8> -> tensor<576xi8>
  %embedding_scales.17 = flow.tensor.bitcast %embedding_scales.16 : tensor<576xi8> -> tensor<1x18x1x16xi16>
  %weights.18 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.19 = arith.constant 128 : index
  %constant.20 = arith.constant 128 : index
  %attention_norm.21 = flow.tensor.slice %weights.18[%constant.19 for %constant.20] : tensor<58688xi8> -> tensor<128xi8>
  %attention_norm.22 = flow.tensor.bitcast %attention_norm.21 : tensor<128xi8> -> tensor<32xf32>
  %weights.23 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.24 = arith.constant 15360 : index
  %constant.25 = arith.constant 1024 : index
  %latent_codes.26 = flow.tensor.slice %weights.23[%constant.24 for %constant.25] : tensor<58688xi8> -> tensor<1024xi8>
  %latent_codes.27 = flow.tensor.bitcast %latent_codes.26 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.28 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.29 = arith.constant 16384 : index
  %constant.30 = arith.constant 64 : index
  %latent_scales.31 = flow.tensor.slice %weights.28[%constant.29 for %constant.30] : tensor<58688xi8> -> tensor<64xi8>
  %latent_scales.32 = flow.tensor.bitcast %latent_scales.31 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.33 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.34 = arith.constant 384 : index
  %constant.35 = arith.constant 128 : index
  %latent_norm.36 = flow.tensor.slice %weights.33[%constant.34 for %constant.35] : tensor<58688xi8> -> tensor<128xi8>
  %latent_norm.37 = flow.tensor.bitcast %latent_norm.36 : tensor<128xi8> -> tensor<32xf32>
  %constant.38 = arith.constant dense<[1.59154943091895346e-01, 1.54375613621582156e-02, 4.57538291858973088e-04, 8.13630923717191198e-05]> : tensor<4xf64>
  %constant.39 = tensor.cast %constant.38 : tensor<4xf64> to tensor<?xf64>
  %constant.40 = arith.constant 1.123195091e+00 : f32
  %rope_angles.41, %rope_angles.42 = util.call @rope_angles(%positions.2, %constant.39, %constant.40) : (tensor<?xi64>, tensor<?xf64>, f32) -> (tensor<?x?xf32>, tensor<?x?xf32>)
  %rope_angles.43 = tensor.cast %rope_angles.41 : tensor<?x?xf32> to tensor<?x4xf32>
  %rope_angles.44 = tensor.cast %rope_angles.42 : tensor<?x?xf32> to tensor<?x4xf32>
  %constant.45 = arith.constant 0 : index
  %weights.46 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.47 = arith.constant 20800 : index
  %constant.48 = arith.constant 1024 : index
  %rotary_key_codes.49 = flow.tensor.slice %weights.46[%constant.47 for %constant.48] : tensor<58688xi8> -> tensor<1024xi8>
  %rotary_key_codes.50 = flow.tensor.bitcast %rotary_key_codes.49 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.51 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.52 = arith.constant 21824 : index
  %constant.53 = arith.constant 64 : index
  %rotary_key_scales.54 = flow.tensor.slice %weights.51[%constant.52 for %constant.53] : tensor<58688xi8> -> tensor<64xi8>
  %rotary_key_scales.55 = flow.tensor.bitcast %rotary_key_scales.54 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.56 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.57 = arith.constant 19712 : index
  %constant.58 = arith.constant 1024 : index
  %query_latent_codes.59 = flow.tensor.slice %weights.56[%constant.57 for %constant.58] : tensor<58688xi8> -> tensor<1024xi8>
  %query_latent_codes.60 = flow.tensor.bitcast %query_latent_codes.59 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.61 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.62 = arith.constant 20736 : index
  %constant.63 = arith.constant 64 : index
  %query_latent_scales.64 = flow.tensor.slice %weights.61[%constant.62 for %constant.63] : tensor<58688xi8> -> tensor<64xi8>
  %query_latent_scales.65 = flow.tensor.bitcast %query_latent_scales.64 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.66 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.67 = arith.constant 512 : index
  %constant.68 = arith.constant 128 : index
  %query_latent_norm.69 = flow.tensor.slice %weights.66[%constant.67 for %constant.68] : tensor<58688xi8> -> tensor<128xi8>
  %query_latent_norm.70 = flow.tensor.bitcast %query_latent_norm.69 : tensor<128xi8> -> tensor<32xf32>
  %weights.71 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.72 = arith.constant 21888 : index
  %constant.73 = arith.constant 1024 : index
  %rotary_query_codes.74 = flow.tensor.slice %weights.71[%constant.72 for %constant.73] : tensor<58688xi8> -> tensor<1024xi8>
  %rotary_query_codes.75 = flow.tensor.bitcast %rotary_query_codes.74 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.76 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.77 = arith.constant 22912 : index
  %constant.78 = arith.constant 64 : index
  %rotary_query_scales.79 = flow.tensor.slice %weights.76[%constant.77 for %constant.78] : tensor<58688xi8> -> tensor<64xi8>
  %rotary_query_scales.80 = flow.tensor.bitcast %rotary_query_scales.79 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.81 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.82 = arith.constant 17536 : index
  %constant.83 = arith.constant 2048 : index
  %query_codes.84 = flow.tensor.slice %weights.81[%constant.82 for %constant.83] : tensor<58688xi8> -> tensor<2048xi8>
  %query_codes.85 = flow.tensor.bitcast %query_codes.84 : tensor<2048xi8> -> tensor<1x4x8x16xi32>
  %weights.86 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.87 = arith.constant 19584 : index
  %constant.88 = arith.constant 128 : index
  %query_scales.89 = flow.tensor.slice %weights.86[%constant.87 for %constant.88] : tensor<58688xi8> -> tensor<128xi8>
  %query_scales.90 = flow.tensor.bitcast %query_scales.89 : tensor<128xi8> -> tensor<1x4x1x16xi16>
  %weights.91 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.92 = arith.constant 13184 : index
  %constant.93 = arith.constant 2048 : index
  %key_codes.94 = flow.tensor.slice %weights.91[%constant.92 for %constant.93] : tensor<58688xi8> -> tensor<2048xi8>
  %key_codes.95 = flow.tensor.bitcast %key_codes.94 : tensor<2048xi8> -> tensor<2x2x8x16xi32>
  %weights.96 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.97 = arith.constant 15232 : index
  %constant.98 = arith.constant 128 : index
  %key_scales.99 = flow.tensor.slice %weights.96[%constant.97 for %constant.98] : tensor<58688xi8> -> tensor<128xi8>
  %key_scales.100 = flow.tensor.bitcast %key_scales.99 : tensor<128xi8> -> tensor<2x2x1x16xi16>
  %weights.101 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.102 = arith.constant 24064 : index
  %constant.103 = arith.constant 2048 : index
  %value_codes.104 = flow.tensor.slice %weights.101[%constant.102 for %constant.103] : tensor<58688xi8> -> tensor<2048xi8>
  %value_codes.105 = flow.tensor.bitcast %value_codes.104 : tensor<2048xi8> -> tensor<2x2x8x16xi32>
  %weights.106 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.107 = arith.constant 26112 : index
  %constant.108 = arith.constant 128 : index
  %value_scales.109 = flow.tensor.slice %weights.106[%constant.107 for %constant.108] : tensor<58688xi8> -> tensor<128xi8>
  %value_scales.110 = flow.tensor.bitcast %value_scales.109 : tensor<128xi8> -> tensor<2x2x1x16xi16>
  %weights.111 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.112 = arith.constant 16448 : index
  %constant.113 = arith.constant 1024 : index
  %output_codes.114 = flow.tensor.slice %weights.111[%constant.112 for %constant.113] : tensor<58688xi8> -> tensor<1024xi8>
  %output_codes.115 = flow.tensor.bitcast %output_codes.114 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.116 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.117 = arith.constant 17472 : index
  %constant.118 = arith.constant 64 : index
  %output_scales.119 = flow.tensor.slice %weights.116[%constant.117 for %constant.118] : tensor<58688xi8> -> tensor<64xi8>
  %output_scales.120 = flow.tensor.bitcast %output_scales.119 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.121 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.122 = arith.constant 256 : index
  %constant.123 = arith.constant 128 : index
  %ffn_norm.124 = flow.tensor.slice %weights.121[%constant.122 for %constant.123] : tensor<58688xi8> -> tensor<128xi8>
  %ffn_norm.125 = flow.tensor.bitcast %ffn_norm.124 : tensor<128xi8> -> tensor<32xf32>
  %weights.126 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.127 = arith.constant 12096 : index
  %constant.128 = arith.constant 1024 : index
  %gate_codes.129 = flow.tensor.slice %weights.126[%constant.127 for %constant.128] : tensor<58688xi8> -> tensor<1024xi8>
  %gate_codes.130 = flow.tensor.bitcast %gate_codes.129 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.131 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.132 = arith.constant 13120 : index
  %constant.133 = arith.constant 64 : index
  %gate_scales.134 = flow.tensor.slice %weights.131[%constant.132 for %constant.133] : tensor<58688xi8> -> tensor<64xi8>
  %gate_scales.135 = flow.tensor.bitcast %gate_scales.134 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.136 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.137 = arith.constant 22976 : index
  %constant.138 = arith.constant 1024 : index
  %up_codes.139 = flow.tensor.slice %weights.136[%constant.137 for %constant.138] : tensor<58688xi8> -> tensor<1024xi8>
  %up_codes.140 = flow.tensor.bitcast %up_codes.139 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.141 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.142 = arith.constant 24000 : index
  %constant.143 = arith.constant 64 : index
  %up_scales.144 = flow.tensor.slice %weights.141[%constant.142 for %constant.143] : tensor<58688xi8> -> tensor<64xi8>
  %up_scales.145 = flow.tensor.bitcast %up_scales.144 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.146 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.147 = arith.constant 11008 : index
  %constant.148 = arith.constant 1024 : index
  %down_codes.149 = flow.tensor.slice %weights.146[%constant.147 for %constant.148] : tensor<58688xi8> -> tensor<1024xi8>
  %down_codes.150 = flow.tensor.bitcast %down_codes.149 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.151 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.152 = arith.constant 12032 : index
  %constant.153 = arith.constant 64 : index
  %down_scales.154 = flow.tensor.slice %weights.151[%constant.152 for %constant.153] : tensor<58688xi8> -> tensor<64xi8>
  %down_scales.155 = flow.tensor.bitcast %down_scales.154 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.156 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.157 = arith.constant 640 : index
  %constant.158 = arith.constant 128 : index
  %attention_norm.159 = flow.tensor.slice %weights.156[%constant.157 for %constant.158] : tensor<58688xi8> -> tensor<128xi8>
  %attention_norm.160 = flow.tensor.bitcast %attention_norm.159 : tensor<128xi8> -> tensor<32xf32>
  %weights.161 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.162 = arith.constant 37120 : index
  %constant.163 = arith.constant 1024 : index
  %latent_codes.164 = flow.tensor.slice %weights.161[%constant.162 for %constant.163] : tensor<58688xi8> -> tensor<1024xi8>
  %latent_codes.165 = flow.tensor.bitcast %latent_codes.164 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.166 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.167 = arith.constant 38144 : index
  %constant.168 = arith.constant 64 : index
  %latent_scales.169 = flow.tensor.slice %weights.166[%constant.167 for %constant.168] : tensor<58688xi8> -> tensor<64xi8>
  %latent_scales.170 = flow.tensor.bitcast %latent_scales.169 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.171 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.172 = arith.constant 896 : index
  %constant.173 = arith.constant 128 : index
  %latent_norm.174 = flow.tensor.slice %weights.171[%constant.172 for %constant.173] : tensor<58688xi8> -> tensor<128xi8>
  %latent_norm.175 = flow.tensor.bitcast %latent_norm.174 : tensor<128xi8> -> tensor<32xf32>
  %constant.176 = arith.constant 1 : index
  %weights.177 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.178 = arith.constant 42560 : index
  %constant.179 = arith.constant 1024 : index
  %rotary_key_codes.180 = flow.tensor.slice %weights.177[%constant.178 for %constant.179] : tensor<58688xi8> -> tensor<1024xi8>
  %rotary_key_codes.181 = flow.tensor.bitcast %rotary_key_codes.180 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.182 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.183 = arith.constant 43584 : index
  %constant.184 = arith.constant 64 : index
  %rotary_key_scales.185 = flow.tensor.slice %weights.182[%constant.183 for %constant.184] : tensor<58688xi8> -> tensor<64xi8>
  %rotary_key_scales.186 = flow.tensor.bitcast %rotary_key_scales.185 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.187 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.188 = arith.constant 41472 : index
  %constant.189 = arith.constant 1024 : index
  %query_latent_codes.190 = flow.tensor.slice %weights.187[%constant.188 for %constant.189] : tensor<58688xi8> -> tensor<1024xi8>
  %query_latent_codes.191 = flow.tensor.bitcast %query_latent_codes.190 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.192 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.193 = arith.constant 42496 : index
  %constant.194 = arith.constant 64 : index
  %query_latent_scales.195 = flow.tensor.slice %weights.192[%constant.193 for %constant.194] : tensor<58688xi8> -> tensor<64xi8>
  %query_latent_scales.196 = flow.tensor.bitcast %query_latent_scales.195 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.197 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.198 = arith.constant 1024 : index
  %constant.199 = arith.constant 128 : index
  %query_latent_norm.200 = flow.tensor.slice %weights.197[%constant.198 for %constant.199] : tensor<58688xi8> -> tensor<128xi8>
  %query_latent_norm.201 = flow.tensor.bitcast %query_latent_norm.200 : tensor<128xi8> -> tensor<32xf32>
  %weights.202 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.203 = arith.constant 43648 : index
  %constant.204 = arith.constant 1024 : index
  %rotary_query_codes.205 = flow.tensor.slice %weights.202[%constant.203 for %constant.204] : tensor<58688xi8> -> tensor<1024xi8>
  %rotary_query_codes.206 = flow.tensor.bitcast %rotary_query_codes.205 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.207 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.208 = arith.constant 44672 : index
  %constant.209 = arith.constant 64 : index
  %rotary_query_scales.210 = flow.tensor.slice %weights.207[%constant.208 for %constant.209] : tensor<58688xi8> -> tensor<64xi8>
  %rotary_query_scales.211 = flow.tensor.bitcast %rotary_query_scales.210 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.212 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.213 = arith.constant 39296 : index
  %constant.214 = arith.constant 2048 : index
  %query_codes.215 = flow.tensor.slice %weights.212[%constant.213 for %constant.214] : tensor<58688xi8> -> tensor<2048xi8>
  %query_codes.216 = flow.tensor.bitcast %query_codes.215 : tensor<2048xi8> -> tensor<1x4x8x16xi32>
  %weights.217 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.218 = arith.constant 41344 : index
  %constant.219 = arith.constant 128 : index
  %query_scales.220 = flow.tensor.slice %weights.217[%constant.218 for %constant.219] : tensor<58688xi8> -> tensor<128xi8>
  %query_scales.221 = flow.tensor.bitcast %query_scales.220 : tensor<128xi8> -> tensor<1x4x1x16xi16>
  %weights.222 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.223 = arith.constant 34944 : index
  %constant.224 = arith.constant 2048 : index
  %key_codes.225 = flow.tensor.slice %weights.222[%constant.223 for %constant.224] : tensor<58688xi8> -> tensor<2048xi8>
  %key_codes.226 = flow.tensor.bitcast %key_codes.225 : tensor<2048xi8> -> tensor<2x2x8x16xi32>
  %weights.227 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.228 = arith.constant 36992 : index
  %constant.229 = arith.constant 128 : index
  %key_scales.230 = flow.tensor.slice %weights.227[%constant.228 for %constant.229] : tensor<58688xi8> -> tensor<128xi8>
  %key_scales.231 = flow.tensor.bitcast %key_scales.230 : tensor<128xi8> -> tensor<2x2x1x16xi16>
  %weights.232 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.233 = arith.constant 56512 : index
  %constant.234 = arith.constant 2048 : index
  %value_codes.235 = flow.tensor.slice %weights.232[%constant.233 for %constant.234] : tensor<58688xi8> -> tensor<2048xi8>
  %value_codes.236 = flow.tensor.bitcast %value_codes.235 : tensor<2048xi8> -> tensor<2x2x8x16xi32>
  %weights.237 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.238 = arith.constant 58560 : index
  %constant.239 = arith.constant 128 : index
  %value_scales.240 = flow.tensor.slice %weights.237[%constant.238 for %constant.239] : tensor<58688xi8> -> tensor<128xi8>
  %value_scales.241 = flow.tensor.bitcast %value_scales.240 : tensor<128xi8> -> tensor<2x2x1x16xi16>
  %weights.242 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.243 = arith.constant 38208 : index
  %constant.244 = arith.constant 1024 : index
  %output_codes.245 = flow.tensor.slice %weights.242[%constant.243 for %constant.244] : tensor<58688xi8> -> tensor<1024xi8>
  %output_codes.246 = flow.tensor.bitcast %output_codes.245 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.247 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.248 = arith.constant 39232 : index
  %constant.249 = arith.constant 64 : index
  %output_scales.250 = flow.tensor.slice %weights.247[%constant.248 for %constant.249] : tensor<58688xi8> -> tensor<64xi8>
  %output_scales.251 = flow.tensor.bitcast %output_scales.250 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.252 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.253 = arith.constant 768 : index
  %constant.254 = arith.constant 128 : index
  %ffn_norm.255 = flow.tensor.slice %weights.252[%constant.253 for %constant.254] : tensor<58688xi8> -> tensor<128xi8>
  %ffn_norm.256 = flow.tensor.bitcast %ffn_norm.255 : tensor<128xi8> -> tensor<32xf32>
  %weights.257 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.258 = arith.constant 49984 : index
  %constant.259 = arith.constant 1024 : index
  %shared_gate_codes.260 = flow.tensor.slice %weights.257[%constant.258 for %constant.259] : tensor<58688xi8> -> tensor<1024xi8>
  %shared_gate_codes.261 = flow.tensor.bitcast %shared_gate_codes.260 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.262 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.263 = arith.constant 51008 : index
  %constant.264 = arith.constant 64 : index
  %shared_gate_scales.265 = flow.tensor.slice %weights.262[%constant.263 for %constant.264] : tensor<58688xi8> -> tensor<64xi8>
  %shared_gate_scales.266 = flow.tensor.bitcast %shared_gate_scales.265 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.267 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.268 = arith.constant 51072 : index
  %constant.269 = arith.constant 1024 : index
  %shared_up_codes.270 = flow.tensor.slice %weights.267[%constant.268 for %constant.269] : tensor<58688xi8> -> tensor<1024xi8>
  %shared_up_codes.271 = flow.tensor.bitcast %shared_up_codes.270 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.272 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.273 = arith.constant 52096 : index
  %constant.274 = arith.constant 64 : index
  %shared_up_scales.275 = flow.tensor.slice %weights.272[%constant.273 for %constant.274] : tensor<58688xi8> -> tensor<64xi8>
  %shared_up_scales.276 = flow.tensor.bitcast %shared_up_scales.275 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.277 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.278 = arith.constant 48896 : index
  %constant.279 = arith.constant 1024 : index
  %shared_down_codes.280 = flow.tensor.slice %weights.277[%constant.278 for %constant.279] : tensor<58688xi8> -> tensor<1024xi8>
  %shared_down_codes.281 = flow.tensor.bitcast %shared_down_codes.280 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.282 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.283 = arith.constant 49920 : index
  %constant.284 = arith.constant 64 : index
  %shared_down_scales.285 = flow.tensor.slice %weights.282[%constant.283 for %constant.284] : tensor<58688xi8> -> tensor<64xi8>
  %shared_down_scales.286 = flow.tensor.bitcast %shared_down_scales.285 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.287 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.288 = arith.constant 44736 : index
  %constant.289 = arith.constant 4096 : index
  %router_codes.290 = flow.tensor.slice %weights.287[%constant.288 for %constant.289] : tensor<58688xi8> -> tensor<4096xi8>
  %router_codes.291 = flow.tensor.bitcast %router_codes.290 : tensor<4096xi8> -> tensor<1x2x32x16xi32>
  %weights.292 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.293 = arith.constant 48832 : index
  %constant.294 = arith.constant 32 : index
  %router_scales.295 = flow.tensor.slice %weights.292[%constant.293 for %constant.294] : tensor<58688xi8> -> tensor<32xi8>
  %router_scales.296 = flow.tensor.bitcast %router_scales.295 : tensor<32xi8> -> tensor<1x1x1x16xi16>
  %weights.297 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.298 = arith.constant 1152 : index
  %constant.299 = arith.constant 16 : index
  %route_bias.300 = flow.tensor.slice %weights.297[%constant.298 for %constant.299] : tensor<58688xi8> -> tensor<16xi8>
  %route_bias.301 = flow.tensor.bitcast %route_bias.300 : tensor<16xi8> -> tensor<4xf32>
  %weights.302 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.303 = arith.constant 30592 : index
  %constant.304 = arith.constant 4096 : index
  %gate_codes.305 = flow.tensor.slice %weights.302[%constant.303 for %constant.304] : tensor<58688xi8> -> tensor<4096xi8>
  %gate_codes.306 = flow.tensor.bitcast %gate_codes.305 : tensor<4096xi8> -> tensor<4x2x8x16xi32>
  %weights.307 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.308 = arith.constant 34688 : index
  %constant.309 = arith.constant 256 : index
  %gate_scales.310 = flow.tensor.slice %weights.307[%constant.308 for %constant.309] : tensor<58688xi8> -> tensor<256xi8>
  %gate_scales.311 = flow.tensor.bitcast %gate_scales.310 : tensor<256xi8> -> tensor<4x2x1x16xi16>
  %weights.312 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.313 = arith.constant 52160 : index
  %constant.314 = arith.constant 4096 : index
  %up_codes.315 = flow.tensor.slice %weights.312[%constant.313 for %constant.314] : tensor<58688xi8> -> tensor<4096xi8>
  %up_codes.316 = flow.tensor.bitcast %up_codes.315 : tensor<4096xi8> -> tensor<4x2x8x16xi32>
  %weights.317 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.318 = arith.constant 56256 : index
  %constant.319 = arith.constant 256 : index
  %up_scales.320 = flow.tensor.slice %weights.317[%constant.318 for %constant.319] : tensor<58688xi8> -> tensor<256xi8>
  %up_scales.321 = flow.tensor.bitcast %up_scales.320 : tensor<256xi8> -> tensor<4x2x1x16xi16>
  %weights.322 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.323 = arith.constant 26240 : index
  %constant.324 = arith.constant 4096 : index
  %down_codes.325 = flow.tensor.slice %weights.322[%constant.323 for %constant.324] : tensor<58688xi8> -> tensor<4096xi8>
  %down_codes.326 = flow.tensor.bitcast %down_codes.325 : tensor<4096xi8> -> tensor<4x2x8x16xi32>
  %weights.327 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.328 = arith.constant 30336 : index
  %constant.329 = arith.constant 256 : index
  %down_scales.330 = flow.tensor.slice %weights.327[%constant.328 for %constant.329] : tensor<58688xi8> -> tensor<256xi8>
  %down_scales.331 = flow.tensor.bitcast %down_scales.330 : tensor<256xi8> -> tensor<4x2x1x16xi16>
  %weights.332 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.333 = arith.constant 0 : index
  %constant.334 = arith.constant 128 : index
  %final_norm.335 = flow.tensor.slice %weights.332[%constant.333 for %constant.334] : tensor<58688xi8> -> tensor<128xi8>
  %final_norm.336 = flow.tensor.bitcast %final_norm.335 : tensor<128xi8> -> tensor<32xf32>
  %weights.337 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.338 = arith.constant 1216 : index
  %constant.339 = arith.constant 9216 : index
  %embedding_codes.340 = flow.tensor.slice %weights.337[%constant.338 for %constant.339] : tensor<58688xi8> -> tensor<9216xi8>
  %embedding_codes.341 = flow.tensor.bitcast %embedding_codes.340 : tensor<9216xi8> -> tensor<1x18x8x16xi32>
  %weights.342 = util.global.load immutable @weights : tensor<58688xi8>
  %constant.343 = arith.constant 10432 : index
  %constant.344 = arith.constant 576 : index
  %embedding_scales.345 = flow.tensor.slice %weights.342[%constant.343 for %constant.344] : tensor<58688xi8> -> tensor<576xi8>
  %embedding_scales.346 = flow.tensor.bitcast %embedding_scales.345 : tensor<576xi8> -> tensor<1x18x1x16xi16>
  %embedding_codes.347 = tensor.cast %embedding_codes.12 : tensor<1x18x8x16xi32> to tensor<?x?x?x16xi32>
  %embedding_scales.348 = tensor.cast %embedding_scales.17 : tensor<1x18x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.349 = arith.constant 32 : index
  %constant.350 = arith.constant 1.000000000e+00 : f32
  %embed.351 = util.call @embed(%tokens.0, %embedding_codes.347, %embedding_scales.348, %constant.349, %constant.350) : (tensor<?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, f32) -> (tensor<?x?xf32>)
  %embed.352 = tensor.cast %embed.351 : tensor<?x?xf32> to tensor<?x32xf32>
  %tied.353 = arith.constant 0 : index
  %unused.354, %store.355, %add_residual.356, %mlp.357 = util.call @layer_0(%tied.353, %embed.352, %attention_norm.22, %latent_codes.27, %latent_scales.32, %rotary_key_codes.50, %rotary_key_scales.55, %latent_norm.37, %rope_angles.43, %rope_angles.44, %pages.5, %cache_type.6, %constant.45, %sequences.1, %positions.2, %block_tables.3, %query_latent_codes.60, %query_latent_scales.65, %query_latent_norm.70, %rotary_query_codes.75, %rotary_query_scales.80, %query_codes.85, %query_scales.90, %key_codes.95, %key_scales.100, %value_codes.105, %value_scales.110, %output_codes.115, %output_scales.120, %ffn_norm.125, %gate_codes.130, %gate_scales.135, %up_codes.140, %up_scales.145, %down_codes.150, %down_scales.155) : (index, tensor<?x32xf32>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<?x4xf32>, tensor<?x4xf32>, tensor<2x?x1x?xi16>, index, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x4x8x16xi32>, tensor<1x4x1x16xi16>, tensor<2x2x8x16xi32>, tensor<2x2x1x16xi16>, tensor<2x2x8x16xi32>, tensor<2x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>) -> (%tied.353, tensor<2x?x1x?xi16>, tensor<?x32xf32>, tensor<?x32xf32>)
  %tied.358 = arith.constant 0 : index
  %unused.359, %store.360, %add_residual.361, %mlp.362, %pick.363, %scale_routes.364, %expert_outputs.365 = util.call @layer_1(%tied.358, %add_residual.356, %mlp.357, %attention_norm.160, %latent_codes.165, %latent_scales.170, %rotary_key_codes.181, %rotary_key_scales.186, %latent_norm.175, %rope_angles.43, %rope_angles.44, %store.355, %cache_type.6, %constant.176, %sequences.1, %positions.2, %block_tables.3, %query_latent_codes.191, %query_latent_scales.196, %query_latent_norm.201, %rotary_query_codes.206, %rotary_query_scales.211, %query_codes.216, %query_scales.221, %key_codes.226, %key_scales.231, %value_codes.236, %value_scales.241, %logits_indices.4, %output_codes.246, %output_scales.251, %ffn_norm.256, %shared_gate_codes.261, %shared_gate_scales.266, %shared_up_codes.271, %shared_up_scales.276, %shared_down_codes.281, %shared_down_scales.286, %router_codes.291, %router_scales.296, %route_bias.301, %gate_codes.306, %gate_scales.311, %up_codes.316, %up_scales.321, %down_codes.326, %down_scales.331) : (index, tensor<?x32xf32>, tensor<?x32xf32>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<?x4xf32>, tensor<?x4xf32>, tensor<2x?x1x?xi16>, index, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x4x8x16xi32>, tensor<1x4x1x16xi16>, tensor<2x2x8x16xi32>, tensor<2x2x1x16xi16>, tensor<2x2x8x16xi32>, tensor<2x2x1x16xi16>, tensor<?xi64>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x32x16xi32>, tensor<1x1x1x16xi16>, tensor<4xf32>, tensor<4x2x8x16xi32>, tensor<4x2x1x16xi16>, tensor<4x2x8x16xi32>, tensor<4x2x1x16xi16>, tensor<4x2x8x16xi32>, tensor<4x2x1x16xi16>) -> (%tied.358, tensor<2x?x1x?xi16>, tensor<?x32xf32>, tensor<?x32xf32>, tensor<?x?xi64>, tensor<?x2xf32>, tensor<?x32xf32>)
  %expert_outputs.366 = tensor.cast %expert_outputs.365 : tensor<?x32xf32> to tensor<?x?xf32>
  %scale_routes.367 = tensor.cast %scale_routes.364 : tensor<?x2xf32> to tensor<?x?xf32>
  %constant.368 = arith.constant 16384 : index
  %sum_routes.369 = util.call @sum_routes(%expert_outputs.366, %pick.363, %scale_routes.367, %constant.368) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?xf32>, index) -> (tensor<?x?xf32>)
  %add_residual.370 = tensor.cast %add_residual.361 : tensor<?x32xf32> to tensor<?x?xf32>
  %mlp.371 = tensor.cast %mlp.362 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.372 = arith.constant 1.000000000e+00 : f32
  %add_residual.373 = util.call @add_residual(%add_residual.370, %mlp.371, %constant.372) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.374 = tensor.cast %add_residual.373 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.375 = tensor.cast %add_residual.374 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.376 = arith.constant 1.000000000e+00 : f32
  %add_residual.377 = util.call @add_residual(%add_residual.375, %sum_routes.369, %constant.376) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.378 = tensor.cast %add_residual.377 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.379 = tensor.cast %add_residual.378 : tensor<?x32xf32> to tensor<?x?xf32>
  %final_norm.380 = tensor.cast %final_norm.336 : tensor<32xf32> to tensor<?xf32>
  %constant.381 = arith.constant 1.000000000e-02 : f32
  %rms_norm.382 = util.call @rms_norm(%add_residual.379, %final_norm.380, %constant.381) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %rms_norm.383 = tensor.cast %rms_norm.382 : tensor<?x?xf32> to tensor<?x32xf32>
  %rms_norm.384 = tensor.cast %rms_norm.383 : tensor<?x32xf32> to tensor<?x?xf32>
  %embedding_codes.385 = tensor.cast %embedding_codes.341 : tensor<1x18x8x16xi32> to tensor<?x?x?x16xi32>
  %embedding_scales.386 = tensor.cast %embedding_scales.346 : tensor<1x18x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.387 = arith.constant 1 : index
  %constant.388 = arith.constant 259 : index
  %dense_linear.389 = util.call @dense_linear(%rms_norm.384, %embedding_codes.385, %embedding_scales.386, %constant.387, %constant.388) : (tensor<?x?xf32>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %dense_linear.390 = tensor.cast %dense_linear.389 : tensor<?x?xf32> to tensor<?x259xf32>
  util.return %store.360, %dense_linear.390 : tensor<2x?x1x?xi16>, tensor<?x259xf32>
}
