// The kernels are written for any size. Inlining them into a model fixes all but the number of tokens.
!vector = tensor<?xf32>
!rows = tensor<?x?xf32>               // [tokens, features]
!heads = tensor<?x?x?xf32>            // [tokens, heads, channels]
!integers = tensor<?xi64>             // one per token
!table = tensor<?x?xi64>              // expert ids [tokens, k], or block tables [sequences, blocks]
!codes = tensor<?x?x?x16xi32>         // [experts, panels, steps, 16 outputs]
!scales = tensor<?x?x?x16xi16>        // [experts, panels, fields, 16 outputs]
!pages = tensor<?x?x?x?xi16>          // [layers, blocks, heads, the keys and values of 64 tokens]
!anchors = tensor<?x?x?x?x?xf16>      // [layers, blocks, heads, 1 or 2 rows, channels padded to 16]
!chosen = tensor<?x?x?xi64>           // [sequences, streams, the pages to attend to; all after the last count too]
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
    // A workgroup takes one row, and finds its k best in as many passes. An entry is a score's sort key above its
    // negated column, so all are distinct and have an order, even with NaN.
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
  %score_one = arith.constant 1.0 : f32
  %score_negated = arith.negf %logit : f32
  %score_decay = math.exp %score_negated : f32
  %score_divisor = arith.addf %score_decay, %score_one : f32
  %score = arith.divf %score_one, %score_divisor : f32
    %sum = arith.addf %score, %nudge : f32
    linalg.yield %score, %sum : f32, f32
  } -> (!rows, !rows)
  util.return %scores, %steered : !rows, !rows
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
util.func private @add_bias(%x: !rows, %bias: !vector) -> !rows {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (h)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%x, %bias : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %offset: f32, %unused: f32):
    %sum = arith.addf %value, %offset : f32
    linalg.yield %sum : f32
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
  %share_one = arith.constant 1.0 : f32
  %share_negated = arith.negf %logit : f32
  %share_decay = math.exp %share_negated : f32
  %share_divisor = arith.addf %share_decay, %share_one : f32
  %share = arith.divf %share_one, %share_divisor : f32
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
// Attention in linalg alone. It holds every score at once, so callers limit tokens * heads * positions.
!scores = tensor<?x?x?x64xf32>  // [tokens, heads, pages, 64]
util.func private @attend(%queries: !heads, %pages: !pages, %bits: index, %layer: index, %sequences: !integers, %positions: !integers, %tables: !table,
    %chosen: !chosen, %reach: index, %scale: f32, %V: index) -> (!heads, !rows) {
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
  %is_f16 = arith.cmpi eq, %bits, %c16 : index
  %is_q4 = arith.cmpi eq, %bits, %c4 : index
  %channel_bytes = arith.muli %bits, %c8 : index
  %channel_scale_bytes = arith.select %is_f16, %c0, %c4 : index
  %key_codes_at = arith.constant 0 : index
  %key_scales_at = arith.muli %depth, %channel_bytes : index
  %key_scale_bytes = arith.muli %depth, %channel_scale_bytes : index
  %value_codes_at = arith.addi %key_scales_at, %key_scale_bytes : index
  %value_code_bytes = arith.muli %width, %channel_bytes : index
  %value_scales_at = arith.addi %value_codes_at, %value_code_bytes : index
  %group = arith.divui %H, %kv_heads : index
  %last_half = arith.subi %page_size, %c1 : index
  %entry_bytes = arith.select %is_f16, %c2, %c1 : index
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
    %visible = arith.cmpi ult, %key_position, %seen : index
    %channel = linalg.index 4 : index
    %channel_group = arith.divui %channel, %c32 : index
    %first_pair = arith.muli %channel_group, %c16 : index
    %pair_in_group = arith.remui %channel, %c16 : index
    %pair = arith.addi %first_pair, %pair_in_group : index
    %entry = arith.select %is_q4, %pair, %channel : index
    %upper = arith.andi %channel, %c16 : index
    %code_index_row = arith.muli %entry, %c64 : index
    %code_index = arith.addi %code_index_row, %place : index
    %scale_index_row = arith.muli %channel_group, %c64 : index
    %scale_index = arith.addi %scale_index_row, %place : index
    %code_offset = arith.muli %code_index, %entry_bytes : index
    %code_byte = arith.addi %key_codes_at, %code_offset : index
    %code_half = arith.shrui %code_byte, %c1 : index
    %code_inside = arith.minui %code_half, %last_half : index
    %code = tensor.extract %pages[%layer, %block, %kv_head, %code_inside] : !pages
    %scale_bits_offset = arith.muli %scale_index, %c2 : index
    %scale_bits_byte = arith.addi %key_scales_at, %scale_bits_offset : index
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
    %float_bits = arith.select %is_f16, %code, %scale_bits : i16
    %half = arith.bitcast %float_bits : i16 to f16
    %single = arith.extf %half : f16 to f32
    %dequantized = arith.mulf %float_level, %single : f32
    %stored = arith.select %is_f16, %single, %dequantized : f32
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
    %visible = arith.cmpi ult, %key_position, %seen : index
    %channel = linalg.index 2 : index
    %channel_group = arith.divui %channel, %c32 : index
    %first_pair = arith.muli %channel_group, %c16 : index
    %pair_in_group = arith.remui %channel, %c16 : index
    %pair = arith.addi %first_pair, %pair_in_group : index
    %entry = arith.select %is_q4, %pair, %channel : index
    %upper = arith.andi %channel, %c16 : index
    %code_index_row = arith.muli %place, %value_entries : index
    %code_index = arith.addi %code_index_row, %entry : index
    %scale_index_row = arith.muli %place, %value_groups : index
    %scale_index = arith.addi %scale_index_row, %channel_group : index
    %code_offset = arith.muli %code_index, %entry_bytes : index
    %code_byte = arith.addi %value_codes_at, %code_offset : index
    %code_half = arith.shrui %code_byte, %c1 : index
    %code_inside = arith.minui %code_half, %last_half : index
    %code = tensor.extract %pages[%layer, %block, %kv_head, %code_inside] : !pages
    %scale_bits_offset = arith.muli %scale_index, %c2 : index
    %scale_bits_byte = arith.addi %value_scales_at, %scale_bits_offset : index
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
    %float_bits = arith.select %is_f16, %code, %scale_bits : i16
    %half = arith.bitcast %float_bits : i16 to f16
    %single = arith.extf %half : f16 to f32
    %dequantized = arith.mulf %float_level, %single : f32
    %stored = arith.select %is_f16, %single, %dequantized : f32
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
stream.executable private @storing {
  stream.executable.export public @store workgroups(%x: index, %y: index) -> (index, index, index) {
    %z = arith.constant 1 : index
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
    // A workgroup takes 64 tokens of one head, since neighbouring keys share cache lines.
    func.func @store(%pages_binding: !stream.binding, %keys_binding: !stream.binding, %values_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %T: index, %depth: index, %V: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index, %page_size: index,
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
  %is_f16 = arith.cmpi eq, %bits, %c16 : index
  %is_q4 = arith.cmpi eq, %bits, %c4 : index
  %channel_bytes = arith.muli %bits, %c8 : index
  %channel_scale_bytes = arith.select %is_f16, %c0, %c4 : index
  %key_codes_at = arith.constant 0 : index
  %key_scales_at = arith.muli %depth, %channel_bytes : index
  %key_scale_bytes = arith.muli %depth, %channel_scale_bytes : index
  %value_codes_at = arith.addi %key_scales_at, %key_scale_bytes : index
  %value_code_bytes = arith.muli %width, %channel_bytes : index
  %value_scales_at = arith.addi %value_codes_at, %value_code_bytes : index
      %page_bytes = arith.muli %page_size, %c2 : index
      %layer_pages = arith.muli %blocks, %kv_heads : index
      %all_pages = arith.muli %layers, %layer_pages : index
      %all_halves = arith.muli %all_pages, %page_size : index
      %all_bytes = arith.muli %all_pages, %page_bytes : index
      %f16s = stream.binding.subspan %pages_binding[%c0] : !stream.binding -> memref<?xf16>{%all_halves}
      %i8s = stream.binding.subspan %pages_binding[%c0] : !stream.binding -> memref<?xi8>{%all_bytes}
      %keys = stream.binding.subspan %keys_binding[%c0] : !stream.binding -> memref<?x?x?xf32>{%T, %kv_heads, %depth}
      %values = stream.binding.subspan %values_binding[%c0] : !stream.binding -> memref<?x?x?xf32>{%T, %kv_heads, %V}
      %sequences = stream.binding.subspan %sequences_binding[%c0] : !stream.binding -> memref<?xi64>{%T}
      %positions = stream.binding.subspan %positions_binding[%c0] : !stream.binding -> memref<?xi64>{%T}
      %tables = stream.binding.subspan %tables_binding[%c0] : !stream.binding -> memref<?x?xi64>{%B, %M}
      %kv_head = stream.dispatch.workgroup.id[0] : index
      %chunk = stream.dispatch.workgroup.id[1] : index
      %first_token = arith.muli %chunk, %c64 : index
      %chunk_end = arith.addi %first_token, %c64 : index
      %end = arith.minui %chunk_end, %T : index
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
          %pairs = arith.ori %low, %raised : vector<16xi8>
          %first_byte = arith.muli %group, %c16 : index
          %bytes = arith.muli %key_groups, %c16 : index
          scf.for %i = %c0 to %c16 step %c1 {
            %byte = vector.extract %pairs[%i] : i8 from vector<16xi8>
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
        %value_groups = arith.divui %V, %c32 : index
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
          %pairs = arith.ori %low, %raised : vector<16xi8>
          %first_byte = arith.muli %group, %c16 : index
          %bytes = arith.muli %value_groups, %c16 : index
          scf.for %i = %c0 to %c16 step %c1 {
            %byte = vector.extract %pairs[%i] : i8 from vector<16xi8>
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
        default {
          scf.for %channel = %c0 to %V step %c1 {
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
  %c64 = arith.constant 64 : index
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
  %depth_axis = arith.constant 2 : index
  %depth = tensor.dim %keys, %depth_axis : !heads
  %value_tokens_axis = arith.constant 0 : index
  %value_tokens = tensor.dim %values, %value_tokens_axis : !heads
  %value_heads_axis = arith.constant 1 : index
  %value_heads = tensor.dim %values, %value_heads_axis : !heads
  %V_axis = arith.constant 2 : index
  %V = tensor.dim %values, %V_axis : !heads
  %chunks = arith.ceildivui %T, %c64 : index
  %updated = flow.dispatch @storing::@store[%kv_heads, %chunks](%pages, %keys, %values, %sequences, %positions, %tables,
      %T, %depth, %V, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer, %are_codes)
      : (!pages{%layers, %blocks, %kv_heads, %page_size}, !heads{%T, %H, %depth}, !heads{%value_tokens, %value_heads, %V}, !integers{%sequence_count}, !integers{%position_count}, !table{%B, %M},
         index, index, index, index, index, index, index, index, index, index, index, i1) -> %pages{%layers, %blocks, %kv_heads, %page_size}
  util.return %updated : !pages
}
// A target supplies @linear and @expert_outputs. A slot is one (token, route) pair, in that order.
// @linear has one route per row, and its ids must not descend.
// %reordered is 0 if %x has a row per token, and 1 if it is two copies from @reorder.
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
util.func private @expert_outputs(%x: !rows, %ids: !table, %gate_codes: !codes, %gate_scales: !scales, %gate_layout: index, %up_codes: !codes, %up_scales: !scales, %up_layout: index, %down_codes: !codes, %down_scales: !scales, %down_layout: index, %limit: f32, %reordered: index) -> !rows {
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
  %I_axis = arith.constant 1 : index
  %I = tensor.dim %gates, %I_axis : !rows
  %empty = tensor.empty(%S, %I) : !rows
  %activated = linalg.generic {indexing_maps = [affine_map<(s, i) -> (s, i)>, affine_map<(s, i) -> (s, i)>, affine_map<(s, i) -> (s, i)>], iterator_types = ["parallel", "parallel"]} ins(%gates, %ups : !rows, !rows) outs(%empty : !rows) {
  ^bb0(%gate: f32, %up: f32, %unused: f32):
  %one = arith.constant 1.0 : f32
  %floor = arith.negf %limit : f32
  %gate_capped_beyond = arith.cmpf ogt, %gate, %limit : f32
  %gate_capped = arith.select %gate_capped_beyond, %limit, %gate : f32
  %up_capped_beyond = arith.cmpf ogt, %up, %limit : f32
  %up_capped = arith.select %up_capped_beyond, %limit, %up : f32
  %up_clamped_beyond = arith.cmpf olt, %up_capped, %floor : f32
  %up_clamped = arith.select %up_clamped_beyond, %floor, %up_capped : f32
  %negated = arith.negf %gate_capped : f32
  %decay = math.exp %negated : f32
  %divisor = arith.addf %decay, %one : f32
  %silu = arith.divf %gate_capped, %divisor : f32
  %hidden = arith.mulf %silu, %up_clamped : f32
    linalg.yield %hidden : f32
  } -> !rows
  %padded = util.call @project(%activated, %c1, %c0, %ids, %down_codes, %down_scales, %down_layout)
      : (!rows, index, index, !table, !codes, !scales, index) -> !rows
  %y = tensor.extract_slice %padded[0, 0] [%S, %H] [1, 1] : !rows to !rows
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
util.func private @mlp(%x: !rows, %gate_codes: !codes, %gate_scales: !scales, %gate_layout: index, %up_codes: !codes, %up_scales: !scales, %up_layout: index, %down_codes: !codes, %down_scales: !scales, %down_layout: index, %limit: f32, %reordered: index) -> !rows {
  %rows_axis = arith.constant 0 : index
  %rows = tensor.dim %x, %rows_axis : !rows
  %T = arith.shrui %rows, %reordered : index
  %ids = util.call @single_expert(%T) : (index) -> !table
  %y = util.call @expert_outputs(%x, %ids, %gate_codes, %gate_scales, %gate_layout, %up_codes, %up_scales, %up_layout, %down_codes, %down_scales, %down_layout, %limit, %reordered) : (!rows, !table, !codes, !scales, index, !codes, !scales, index, !codes, !scales, index, f32, index) -> !rows
  util.return %y : !rows
}
util.func private @moe(%x: !rows, %ids: !table, %weights: !rows, %gate_codes: !codes, %gate_scales: !scales, %gate_layout: index, %up_codes: !codes, %up_scales: !scales, %up_layout: index, %down_codes: !codes, %down_scales: !scales, %down_layout: index, %limit: f32, %reordered: index) -> !rows {
  %E_axis = arith.constant 0 : index
  %E = tensor.dim %gate_codes, %E_axis : !codes
  %slots = util.call @expert_outputs(%x, %ids, %gate_codes, %gate_scales, %gate_layout, %up_codes, %up_scales, %up_layout, %down_codes, %down_scales, %down_layout, %limit, %reordered) : (!rows, !table, !codes, !scales, index, !codes, !scales, index, !codes, !scales, index, f32, index) -> !rows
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
    %term = arith.mulf %value, %weight : f32
    %kept = arith.select %routed, %term, %zeros_value : f32
    %next = arith.addf %sum, %kept : f32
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
util.global private @weights = #flow.parameter.named<"model"::"weights"> : tensor<45632xi8>
util.func private @block_0(
    %tied.0: index,
    %embed.1: tensor<?x32xf32>,
    %attention_norm.2: tensor<32xf32>,
    %query_latent_codes.3: tensor<1x2x8x16xi32>,
    %query_latent_scales.4: tensor<1x2x1x16xi16>,
    %query_latent_norm.5: tensor<32xf32>,
    %rotary_query_codes.6: tensor<1x2x8x16xi32>,
    %rotary_query_scales.7: tensor<1x2x1x16xi16>,
    %rope_angles.8: tensor<?x4xf32>,
    %rope_angles.9: tensor<?x4xf32>,
    %rotary_key_codes.10: tensor<1x2x8x16xi32>,
    %rotary_key_scales.11: tensor<1x2x1x16xi16>,
    %query_codes.12: tensor<1x4x8x16xi32>,
    %query_scales.13: tensor<1x4x1x16xi16>,
    %key_codes.14: tensor<2x2x8x16xi32>,
    %key_scales.15: tensor<2x2x1x16xi16>,
    %latent_codes.16: tensor<1x2x8x16xi32>,
    %latent_scales.17: tensor<1x2x1x16xi16>,
    %latent_norm.18: tensor<32xf32>,
    %pages.19: tensor<2x?x1x?xi16>,
    %bits.20: index,
    %constant.21: index,
    %sequences.22: tensor<?xi64>,
    %positions.23: tensor<?xi64>,
    %tables.24: tensor<?x?xi64>,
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
    %down_scales.35: tensor<1x2x1x16xi16>) -> (%tied.0, tensor<2x?x1x?xi16>, tensor<?x32xf32>) attributes {ktiree.shared} {
  %embed.36 = tensor.cast %embed.1 : tensor<?x32xf32> to tensor<?x?xf32>
  %attention_norm.37 = tensor.cast %attention_norm.2 : tensor<32xf32> to tensor<?xf32>
  %constant.38 = arith.constant 1.000000000e-02 : f32
  %rms_norm.39 = util.call @rms_norm(%embed.36, %attention_norm.37, %constant.38) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.40 = arith.constant 0 : index
  %size.41 = tensor.dim %rms_norm.39, %constant.40 : tensor<?x?xf32>
  %single_expert.42 = util.call @single_expert(%size.41) : (index) -> (tensor<?x?xi64>)
  %query_latent_codes.43 = tensor.cast %query_latent_codes.3 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %query_latent_scales.44 = tensor.cast %query_latent_scales.4 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.45 = arith.constant 1 : index
  %constant.46 = arith.constant 32 : index
  %linear.47 = util.call @linear(%rms_norm.39, %single_expert.42, %query_latent_codes.43, %query_latent_scales.44, %constant.45, %constant.46) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.48 = tensor.cast %linear.47 : tensor<?x?xf32> to tensor<?x32xf32>
  %linear.49 = tensor.cast %linear.48 : tensor<?x32xf32> to tensor<?x?xf32>
  %query_latent_norm.50 = tensor.cast %query_latent_norm.5 : tensor<32xf32> to tensor<?xf32>
  %constant.51 = arith.constant 1.000000000e-06 : f32
  %rms_norm.52 = util.call @rms_norm(%linear.49, %query_latent_norm.50, %constant.51) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.53 = arith.constant 0 : index
  %size.54 = tensor.dim %rms_norm.52, %constant.53 : tensor<?x?xf32>
  %single_expert.55 = util.call @single_expert(%size.54) : (index) -> (tensor<?x?xi64>)
  %rotary_query_codes.56 = tensor.cast %rotary_query_codes.6 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %rotary_query_scales.57 = tensor.cast %rotary_query_scales.7 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.58 = arith.constant 1 : index
  %constant.59 = arith.constant 16 : index
  %linear.60 = util.call @linear(%rms_norm.52, %single_expert.55, %rotary_query_codes.56, %rotary_query_scales.57, %constant.58, %constant.59) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.61 = tensor.cast %linear.60 : tensor<?x?xf32> to tensor<?x16xf32>
  %linear.62 = tensor.cast %linear.61 : tensor<?x16xf32> to tensor<?x?xf32>
  %constant.63 = arith.constant 2 : index
  %constant.64 = arith.constant 8 : index
  %split_heads.65 = util.call @split_heads(%linear.62, %constant.63, %constant.64) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rope_angles.66 = tensor.cast %rope_angles.8 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope_angles.67 = tensor.cast %rope_angles.9 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope.68 = util.call @rope(%split_heads.65, %rope_angles.66, %rope_angles.67) : (tensor<?x?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) -> (tensor<?x?x?xf32>)
  %constant.69 = arith.constant 0 : index
  %size.70 = tensor.dim %rms_norm.39, %constant.69 : tensor<?x?xf32>
  %single_expert.71 = util.call @single_expert(%size.70) : (index) -> (tensor<?x?xi64>)
  %rotary_key_codes.72 = tensor.cast %rotary_key_codes.10 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %rotary_key_scales.73 = tensor.cast %rotary_key_scales.11 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.74 = arith.constant 1 : index
  %constant.75 = arith.constant 8 : index
  %linear.76 = util.call @linear(%rms_norm.39, %single_expert.71, %rotary_key_codes.72, %rotary_key_scales.73, %constant.74, %constant.75) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.77 = tensor.cast %linear.76 : tensor<?x?xf32> to tensor<?x8xf32>
  %linear.78 = tensor.cast %linear.77 : tensor<?x8xf32> to tensor<?x?xf32>
  %constant.79 = arith.constant 1 : index
  %constant.80 = arith.constant 8 : index
  %split_heads.81 = util.call @split_heads(%linear.78, %constant.79, %constant.80) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rope_angles.82 = tensor.cast %rope_angles.8 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope_angles.83 = tensor.cast %rope_angles.9 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope.84 = util.call @rope(%split_heads.81, %rope_angles.82, %rope_angles.83) : (tensor<?x?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) -> (tensor<?x?x?xf32>)
  %constant.85 = arith.constant 0 : index
  %size.86 = tensor.dim %rms_norm.52, %constant.85 : tensor<?x?xf32>
  %single_expert.87 = util.call @single_expert(%size.86) : (index) -> (tensor<?x?xi64>)
  %query_codes.88 = tensor.cast %query_codes.12 : tensor<1x4x8x16xi32> to tensor<?x?x?x16xi32>
  %query_scales.89 = tensor.cast %query_scales.13 : tensor<1x4x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.90 = arith.constant 1 : index
  %constant.91 = arith.constant 64 : index
  %linear.92 = util.call @linear(%rms_norm.52, %single_expert.87, %query_codes.88, %query_scales.89, %constant.90, %constant.91) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.93 = tensor.cast %linear.92 : tensor<?x?xf32> to tensor<?x64xf32>
  %linear.94 = tensor.cast %linear.93 : tensor<?x64xf32> to tensor<?x?xf32>
  %constant.95 = arith.constant 2 : index
  %constant.96 = arith.constant 32 : index
  %split_heads.97 = util.call @split_heads(%linear.94, %constant.95, %constant.96) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.98 = util.call @swap_outer_axes(%split_heads.97) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_outer_axes.99 = util.call @join_outer_axes(%swap_outer_axes.98) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.100 = arith.constant 0 : index
  %size.101 = tensor.dim %join_outer_axes.99, %constant.100 : tensor<?x?xf32>
  %constant.102 = arith.constant 2 : index
  %equal_shares.103 = util.call @equal_shares(%size.101, %constant.102) : (index, index) -> (tensor<?x?xi64>)
  %key_codes.104 = tensor.cast %key_codes.14 : tensor<2x2x8x16xi32> to tensor<?x?x?x16xi32>
  %key_scales.105 = tensor.cast %key_scales.15 : tensor<2x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.106 = arith.constant 1 : index
  %constant.107 = arith.constant 32 : index
  %linear.108 = util.call @linear(%join_outer_axes.99, %equal_shares.103, %key_codes.104, %key_scales.105, %constant.106, %constant.107) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.109 = tensor.cast %linear.108 : tensor<?x?xf32> to tensor<?x32xf32>
  %constant.110 = arith.constant 0 : index
  %size.111 = tensor.dim %split_heads.97, %constant.110 : tensor<?x?x?xf32>
  %linear.112 = tensor.cast %linear.109 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.113 = arith.constant 2 : index
  %split_outer_axis.114 = util.call @split_outer_axis(%linear.112, %constant.113, %size.111) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.115 = util.call @swap_outer_axes(%split_outer_axis.114) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %constant.116 = arith.constant 0 : index
  %size.117 = tensor.dim %rms_norm.39, %constant.116 : tensor<?x?xf32>
  %single_expert.118 = util.call @single_expert(%size.117) : (index) -> (tensor<?x?xi64>)
  %latent_codes.119 = tensor.cast %latent_codes.16 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %latent_scales.120 = tensor.cast %latent_scales.17 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.121 = arith.constant 1 : index
  %constant.122 = arith.constant 32 : index
  %linear.123 = util.call @linear(%rms_norm.39, %single_expert.118, %latent_codes.119, %latent_scales.120, %constant.121, %constant.122) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.124 = tensor.cast %linear.123 : tensor<?x?xf32> to tensor<?x32xf32>
  %linear.125 = tensor.cast %linear.124 : tensor<?x32xf32> to tensor<?x?xf32>
  %latent_norm.126 = tensor.cast %latent_norm.18 : tensor<32xf32> to tensor<?xf32>
  %constant.127 = arith.constant 1.000000000e-06 : f32
  %rms_norm.128 = util.call @rms_norm(%linear.125, %latent_norm.126, %constant.127) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.129 = arith.constant 1 : index
  %constant.130 = arith.constant 32 : index
  %split_heads.131 = util.call @split_heads(%rms_norm.128, %constant.129, %constant.130) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %join_channels.132 = util.call @join_channels(%swap_outer_axes.115, %rope.68) : (tensor<?x?x?xf32>, tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_channels.133 = util.call @join_channels(%split_heads.131, %rope.84) : (tensor<?x?x?xf32>, tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %pages.134 = tensor.cast %pages.19 : tensor<2x?x1x?xi16> to tensor<?x?x?x?xi16>
  %constant.135 = arith.constant false
  %store.136 = util.call @store(%pages.134, %bits.20, %join_channels.133, %split_heads.131, %constant.21, %sequences.22, %positions.23, %tables.24, %constant.135) : (tensor<?x?x?x?xi16>, index, tensor<?x?x?xf32>, tensor<?x?x?xf32>, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, i1) -> (tensor<?x?x?x?xi16>)
  %store.137 = tensor.cast %store.136 : tensor<?x?x?x?xi16> to tensor<2x?x1x?xi16>
  %constant.138 = arith.constant dense<[[[0, 1]]]> : tensor<1x1x2xi64>
  %constant.139 = arith.constant 1 : index
  %size.140 = tensor.dim %tables.24, %constant.139 : tensor<?x?xi64>
  %store.141 = tensor.cast %store.137 : tensor<2x?x1x?xi16> to tensor<?x?x?x?xi16>
  %constant.142 = tensor.cast %constant.138 : tensor<1x1x2xi64> to tensor<?x?x?xi64>
  %constant.143 = arith.constant 2.156483401e-01 : f32
  %constant.144 = arith.constant 32 : index
  %attend.145, %attend.146 = util.call @attend(%join_channels.132, %store.141, %bits.20, %constant.21, %sequences.22, %positions.23, %tables.24, %constant.142, %size.140, %constant.143, %constant.144) : (tensor<?x?x?xf32>, tensor<?x?x?x?xi16>, index, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, tensor<?x?x?xi64>, index, f32, index) -> (tensor<?x?x?xf32>, tensor<?x?xf32>)
  %attend.147 = tensor.cast %attend.145 : tensor<?x?x?xf32> to tensor<?x2x32xf32>
  %attend.148 = tensor.cast %attend.147 : tensor<?x2x32xf32> to tensor<?x?x?xf32>
  %swap_outer_axes.149 = util.call @swap_outer_axes(%attend.148) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_outer_axes.150 = util.call @join_outer_axes(%swap_outer_axes.149) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.151 = arith.constant 0 : index
  %size.152 = tensor.dim %join_outer_axes.150, %constant.151 : tensor<?x?xf32>
  %constant.153 = arith.constant 2 : index
  %equal_shares.154 = util.call @equal_shares(%size.152, %constant.153) : (index, index) -> (tensor<?x?xi64>)
  %value_codes.155 = tensor.cast %value_codes.25 : tensor<2x2x8x16xi32> to tensor<?x?x?x16xi32>
  %value_scales.156 = tensor.cast %value_scales.26 : tensor<2x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.157 = arith.constant 1 : index
  %constant.158 = arith.constant 16 : index
  %linear.159 = util.call @linear(%join_outer_axes.150, %equal_shares.154, %value_codes.155, %value_scales.156, %constant.157, %constant.158) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.160 = tensor.cast %linear.159 : tensor<?x?xf32> to tensor<?x16xf32>
  %constant.161 = arith.constant 0 : index
  %size.162 = tensor.dim %attend.147, %constant.161 : tensor<?x2x32xf32>
  %linear.163 = tensor.cast %linear.160 : tensor<?x16xf32> to tensor<?x?xf32>
  %constant.164 = arith.constant 2 : index
  %split_outer_axis.165 = util.call @split_outer_axis(%linear.163, %constant.164, %size.162) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.166 = util.call @swap_outer_axes(%split_outer_axis.165) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_heads.167 = util.call @join_heads(%swap_outer_axes.166) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.168 = arith.constant 0 : index
  %size.169 = tensor.dim %join_heads.167, %constant.168 : tensor<?x?xf32>
  %single_expert.170 = util.call @single_expert(%size.169) : (index) -> (tensor<?x?xi64>)
  %output_codes.171 = tensor.cast %output_codes.27 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %output_scales.172 = tensor.cast %output_scales.28 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.173 = arith.constant 1 : index
  %constant.174 = arith.constant 32 : index
  %linear.175 = util.call @linear(%join_heads.167, %single_expert.170, %output_codes.171, %output_scales.172, %constant.173, %constant.174) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.176 = tensor.cast %linear.175 : tensor<?x?xf32> to tensor<?x32xf32>
  %embed.177 = tensor.cast %embed.1 : tensor<?x32xf32> to tensor<?x?xf32>
  %linear.178 = tensor.cast %linear.176 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.179 = arith.constant 1.000000000e+00 : f32
  %add_residual.180 = util.call @add_residual(%embed.177, %linear.178, %constant.179) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.181 = tensor.cast %add_residual.180 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.182 = tensor.cast %add_residual.181 : tensor<?x32xf32> to tensor<?x?xf32>
  %ffn_norm.183 = tensor.cast %ffn_norm.29 : tensor<32xf32> to tensor<?xf32>
  %constant.184 = arith.constant 1.000000000e-02 : f32
  %rms_norm.185 = util.call @rms_norm(%add_residual.182, %ffn_norm.183, %constant.184) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.186 = arith.constant 0 : index
  %size.187 = tensor.dim %rms_norm.185, %constant.186 : tensor<?x?xf32>
  %single_expert.188 = util.call @single_expert(%size.187) : (index) -> (tensor<?x?xi64>)
  %gate_codes.189 = tensor.cast %gate_codes.30 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %gate_scales.190 = tensor.cast %gate_scales.31 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.191 = arith.constant 1 : index
  %up_codes.192 = tensor.cast %up_codes.32 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %up_scales.193 = tensor.cast %up_scales.33 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.194 = arith.constant 1 : index
  %down_codes.195 = tensor.cast %down_codes.34 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %down_scales.196 = tensor.cast %down_scales.35 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.197 = arith.constant 1 : index
  %constant.198 = arith.constant 0x7F800000 : f32
  %constant.199 = arith.constant 0 : index
  %expert_outputs.200 = util.call @expert_outputs(%rms_norm.185, %single_expert.188, %gate_codes.189, %gate_scales.190, %constant.191, %up_codes.192, %up_scales.193, %constant.194, %down_codes.195, %down_scales.196, %constant.197, %constant.198, %constant.199) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, f32, index) -> (tensor<?x?xf32>)
  %expert_outputs.201 = tensor.cast %expert_outputs.200 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.202 = tensor.cast %add_residual.181 : tensor<?x32xf32> to tensor<?x?xf32>
  %expert_outputs.203 = tensor.cast %expert_outputs.201 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.204 = arith.constant 1.000000000e+00 : f32
  %add_residual.205 = util.call @add_residual(%add_residual.202, %expert_outputs.203, %constant.204) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.206 = tensor.cast %add_residual.205 : tensor<?x?xf32> to tensor<?x32xf32>
  util.return %tied.0, %store.137, %add_residual.206 : index, tensor<2x?x1x?xi16>, tensor<?x32xf32>
}
util.func private @block_1(
    %tied.0: index,
    %add_residual.1: tensor<?x32xf32>,
    %attention_norm.2: tensor<32xf32>,
    %query_latent_codes.3: tensor<1x2x8x16xi32>,
    %query_latent_scales.4: tensor<1x2x1x16xi16>,
    %query_latent_norm.5: tensor<32xf32>,
    %rotary_query_codes.6: tensor<1x2x8x16xi32>,
    %rotary_query_scales.7: tensor<1x2x1x16xi16>,
    %rope_angles.8: tensor<?x4xf32>,
    %rope_angles.9: tensor<?x4xf32>,
    %rotary_key_codes.10: tensor<1x2x8x16xi32>,
    %rotary_key_scales.11: tensor<1x2x1x16xi16>,
    %query_codes.12: tensor<1x4x8x16xi32>,
    %query_scales.13: tensor<1x4x1x16xi16>,
    %key_codes.14: tensor<2x2x8x16xi32>,
    %key_scales.15: tensor<2x2x1x16xi16>,
    %latent_codes.16: tensor<1x2x8x16xi32>,
    %latent_scales.17: tensor<1x2x1x16xi16>,
    %latent_norm.18: tensor<32xf32>,
    %store.19: tensor<2x?x1x?xi16>,
    %bits.20: index,
    %constant.21: index,
    %sequences.22: tensor<?xi64>,
    %positions.23: tensor<?xi64>,
    %tables.24: tensor<?x?xi64>,
    %value_codes.25: tensor<2x2x8x16xi32>,
    %value_scales.26: tensor<2x2x1x16xi16>,
    %output_codes.27: tensor<1x2x8x16xi32>,
    %output_scales.28: tensor<1x2x1x16xi16>,
    %ffn_norm.29: tensor<32xf32>,
    %shared_gate_codes.30: tensor<1x2x8x16xi32>,
    %shared_gate_scales.31: tensor<1x2x1x16xi16>,
    %shared_up_codes.32: tensor<1x2x8x16xi32>,
    %shared_up_scales.33: tensor<1x2x1x16xi16>,
    %shared_down_codes.34: tensor<1x2x8x16xi32>,
    %shared_down_scales.35: tensor<1x2x1x16xi16>,
    %router_codes.36: tensor<1x2x32x16xi32>,
    %router_scales.37: tensor<1x1x1x16xi16>,
    %route_bias.38: tensor<4xf32>) -> (%tied.0, tensor<2x?x1x?xi16>, tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?xf32>, tensor<?x?xf32>) attributes {ktiree.shared} {
  %add_residual.39 = tensor.cast %add_residual.1 : tensor<?x32xf32> to tensor<?x?xf32>
  %attention_norm.40 = tensor.cast %attention_norm.2 : tensor<32xf32> to tensor<?xf32>
  %constant.41 = arith.constant 1.000000000e-02 : f32
  %rms_norm.42 = util.call @rms_norm(%add_residual.39, %attention_norm.40, %constant.41) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.43 = arith.constant 0 : index
  %size.44 = tensor.dim %rms_norm.42, %constant.43 : tensor<?x?xf32>
  %single_expert.45 = util.call @single_expert(%size.44) : (index) -> (tensor<?x?xi64>)
  %query_latent_codes.46 = tensor.cast %query_latent_codes.3 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %query_latent_scales.47 = tensor.cast %query_latent_scales.4 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.48 = arith.constant 1 : index
  %constant.49 = arith.constant 32 : index
  %linear.50 = util.call @linear(%rms_norm.42, %single_expert.45, %query_latent_codes.46, %query_latent_scales.47, %constant.48, %constant.49) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.51 = tensor.cast %linear.50 : tensor<?x?xf32> to tensor<?x32xf32>
  %linear.52 = tensor.cast %linear.51 : tensor<?x32xf32> to tensor<?x?xf32>
  %query_latent_norm.53 = tensor.cast %query_latent_norm.5 : tensor<32xf32> to tensor<?xf32>
  %constant.54 = arith.constant 1.000000000e-06 : f32
  %rms_norm.55 = util.call @rms_norm(%linear.52, %query_latent_norm.53, %constant.54) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.56 = arith.constant 0 : index
  %size.57 = tensor.dim %rms_norm.55, %constant.56 : tensor<?x?xf32>
  %single_expert.58 = util.call @single_expert(%size.57) : (index) -> (tensor<?x?xi64>)
  %rotary_query_codes.59 = tensor.cast %rotary_query_codes.6 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %rotary_query_scales.60 = tensor.cast %rotary_query_scales.7 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.61 = arith.constant 1 : index
  %constant.62 = arith.constant 16 : index
  %linear.63 = util.call @linear(%rms_norm.55, %single_expert.58, %rotary_query_codes.59, %rotary_query_scales.60, %constant.61, %constant.62) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.64 = tensor.cast %linear.63 : tensor<?x?xf32> to tensor<?x16xf32>
  %linear.65 = tensor.cast %linear.64 : tensor<?x16xf32> to tensor<?x?xf32>
  %constant.66 = arith.constant 2 : index
  %constant.67 = arith.constant 8 : index
  %split_heads.68 = util.call @split_heads(%linear.65, %constant.66, %constant.67) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rope_angles.69 = tensor.cast %rope_angles.8 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope_angles.70 = tensor.cast %rope_angles.9 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope.71 = util.call @rope(%split_heads.68, %rope_angles.69, %rope_angles.70) : (tensor<?x?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) -> (tensor<?x?x?xf32>)
  %constant.72 = arith.constant 0 : index
  %size.73 = tensor.dim %rms_norm.42, %constant.72 : tensor<?x?xf32>
  %single_expert.74 = util.call @single_expert(%size.73) : (index) -> (tensor<?x?xi64>)
  %rotary_key_codes.75 = tensor.cast %rotary_key_codes.10 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %rotary_key_scales.76 = tensor.cast %rotary_key_scales.11 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.77 = arith.constant 1 : index
  %constant.78 = arith.constant 8 : index
  %linear.79 = util.call @linear(%rms_norm.42, %single_expert.74, %rotary_key_codes.75, %rotary_key_scales.76, %constant.77, %constant.78) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.80 = tensor.cast %linear.79 : tensor<?x?xf32> to tensor<?x8xf32>
  %linear.81 = tensor.cast %linear.80 : tensor<?x8xf32> to tensor<?x?xf32>
  %constant.82 = arith.constant 1 : index
  %constant.83 = arith.constant 8 : index
  %split_heads.84 = util.call @split_heads(%linear.81, %constant.82, %constant.83) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %rope_angles.85 = tensor.cast %rope_angles.8 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope_angles.86 = tensor.cast %rope_angles.9 : tensor<?x4xf32> to tensor<?x?xf32>
  %rope.87 = util.call @rope(%split_heads.84, %rope_angles.85, %rope_angles.86) : (tensor<?x?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) -> (tensor<?x?x?xf32>)
  %constant.88 = arith.constant 0 : index
  %size.89 = tensor.dim %rms_norm.55, %constant.88 : tensor<?x?xf32>
  %single_expert.90 = util.call @single_expert(%size.89) : (index) -> (tensor<?x?xi64>)
  %query_codes.91 = tensor.cast %query_codes.12 : tensor<1x4x8x16xi32> to tensor<?x?x?x16xi32>
  %query_scales.92 = tensor.cast %query_scales.13 : tensor<1x4x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.93 = arith.constant 1 : index
  %constant.94 = arith.constant 64 : index
  %linear.95 = util.call @linear(%rms_norm.55, %single_expert.90, %query_codes.91, %query_scales.92, %constant.93, %constant.94) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.96 = tensor.cast %linear.95 : tensor<?x?xf32> to tensor<?x64xf32>
  %linear.97 = tensor.cast %linear.96 : tensor<?x64xf32> to tensor<?x?xf32>
  %constant.98 = arith.constant 2 : index
  %constant.99 = arith.constant 32 : index
  %split_heads.100 = util.call @split_heads(%linear.97, %constant.98, %constant.99) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.101 = util.call @swap_outer_axes(%split_heads.100) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_outer_axes.102 = util.call @join_outer_axes(%swap_outer_axes.101) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.103 = arith.constant 0 : index
  %size.104 = tensor.dim %join_outer_axes.102, %constant.103 : tensor<?x?xf32>
  %constant.105 = arith.constant 2 : index
  %equal_shares.106 = util.call @equal_shares(%size.104, %constant.105) : (index, index) -> (tensor<?x?xi64>)
  %key_codes.107 = tensor.cast %key_codes.14 : tensor<2x2x8x16xi32> to tensor<?x?x?x16xi32>
  %key_scales.108 = tensor.cast %key_scales.15 : tensor<2x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.109 = arith.constant 1 : index
  %constant.110 = arith.constant 32 : index
  %linear.111 = util.call @linear(%join_outer_axes.102, %equal_shares.106, %key_codes.107, %key_scales.108, %constant.109, %constant.110) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.112 = tensor.cast %linear.111 : tensor<?x?xf32> to tensor<?x32xf32>
  %constant.113 = arith.constant 0 : index
  %size.114 = tensor.dim %split_heads.100, %constant.113 : tensor<?x?x?xf32>
  %linear.115 = tensor.cast %linear.112 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.116 = arith.constant 2 : index
  %split_outer_axis.117 = util.call @split_outer_axis(%linear.115, %constant.116, %size.114) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.118 = util.call @swap_outer_axes(%split_outer_axis.117) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %constant.119 = arith.constant 0 : index
  %size.120 = tensor.dim %rms_norm.42, %constant.119 : tensor<?x?xf32>
  %single_expert.121 = util.call @single_expert(%size.120) : (index) -> (tensor<?x?xi64>)
  %latent_codes.122 = tensor.cast %latent_codes.16 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %latent_scales.123 = tensor.cast %latent_scales.17 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.124 = arith.constant 1 : index
  %constant.125 = arith.constant 32 : index
  %linear.126 = util.call @linear(%rms_norm.42, %single_expert.121, %latent_codes.122, %latent_scales.123, %constant.124, %constant.125) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.127 = tensor.cast %linear.126 : tensor<?x?xf32> to tensor<?x32xf32>
  %linear.128 = tensor.cast %linear.127 : tensor<?x32xf32> to tensor<?x?xf32>
  %latent_norm.129 = tensor.cast %latent_norm.18 : tensor<32xf32> to tensor<?xf32>
  %constant.130 = arith.constant 1.000000000e-06 : f32
  %rms_norm.131 = util.call @rms_norm(%linear.128, %latent_norm.129, %constant.130) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.132 = arith.constant 1 : index
  %constant.133 = arith.constant 32 : index
  %split_heads.134 = util.call @split_heads(%rms_norm.131, %constant.132, %constant.133) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %join_channels.135 = util.call @join_channels(%swap_outer_axes.118, %rope.71) : (tensor<?x?x?xf32>, tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_channels.136 = util.call @join_channels(%split_heads.134, %rope.87) : (tensor<?x?x?xf32>, tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %store.137 = tensor.cast %store.19 : tensor<2x?x1x?xi16> to tensor<?x?x?x?xi16>
  %constant.138 = arith.constant false
  %store.139 = util.call @store(%store.137, %bits.20, %join_channels.136, %split_heads.134, %constant.21, %sequences.22, %positions.23, %tables.24, %constant.138) : (tensor<?x?x?x?xi16>, index, tensor<?x?x?xf32>, tensor<?x?x?xf32>, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, i1) -> (tensor<?x?x?x?xi16>)
  %store.140 = tensor.cast %store.139 : tensor<?x?x?x?xi16> to tensor<2x?x1x?xi16>
  %constant.141 = arith.constant dense<[[[0, 1]]]> : tensor<1x1x2xi64>
  %constant.142 = arith.constant 1 : index
  %size.143 = tensor.dim %tables.24, %constant.142 : tensor<?x?xi64>
  %store.144 = tensor.cast %store.140 : tensor<2x?x1x?xi16> to tensor<?x?x?x?xi16>
  %constant.145 = tensor.cast %constant.141 : tensor<1x1x2xi64> to tensor<?x?x?xi64>
  %constant.146 = arith.constant 2.156483401e-01 : f32
  %constant.147 = arith.constant 32 : index
  %attend.148, %attend.149 = util.call @attend(%join_channels.135, %store.144, %bits.20, %constant.21, %sequences.22, %positions.23, %tables.24, %constant.145, %size.143, %constant.146, %constant.147) : (tensor<?x?x?xf32>, tensor<?x?x?x?xi16>, index, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, tensor<?x?x?xi64>, index, f32, index) -> (tensor<?x?x?xf32>, tensor<?x?xf32>)
  %attend.150 = tensor.cast %attend.148 : tensor<?x?x?xf32> to tensor<?x2x32xf32>
  %attend.151 = tensor.cast %attend.150 : tensor<?x2x32xf32> to tensor<?x?x?xf32>
  %swap_outer_axes.152 = util.call @swap_outer_axes(%attend.151) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_outer_axes.153 = util.call @join_outer_axes(%swap_outer_axes.152) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.154 = arith.constant 0 : index
  %size.155 = tensor.dim %join_outer_axes.153, %constant.154 : tensor<?x?xf32>
  %constant.156 = arith.constant 2 : index
  %equal_shares.157 = util.call @equal_shares(%size.155, %constant.156) : (index, index) -> (tensor<?x?xi64>)
  %value_codes.158 = tensor.cast %value_codes.25 : tensor<2x2x8x16xi32> to tensor<?x?x?x16xi32>
  %value_scales.159 = tensor.cast %value_scales.26 : tensor<2x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.160 = arith.constant 1 : index
  %constant.161 = arith.constant 16 : index
  %linear.162 = util.call @linear(%join_outer_axes.153, %equal_shares.157, %value_codes.158, %value_scales.159, %constant.160, %constant.161) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.163 = tensor.cast %linear.162 : tensor<?x?xf32> to tensor<?x16xf32>
  %constant.164 = arith.constant 0 : index
  %size.165 = tensor.dim %attend.150, %constant.164 : tensor<?x2x32xf32>
  %linear.166 = tensor.cast %linear.163 : tensor<?x16xf32> to tensor<?x?xf32>
  %constant.167 = arith.constant 2 : index
  %split_outer_axis.168 = util.call @split_outer_axis(%linear.166, %constant.167, %size.165) : (tensor<?x?xf32>, index, index) -> (tensor<?x?x?xf32>)
  %swap_outer_axes.169 = util.call @swap_outer_axes(%split_outer_axis.168) : (tensor<?x?x?xf32>) -> (tensor<?x?x?xf32>)
  %join_heads.170 = util.call @join_heads(%swap_outer_axes.169) : (tensor<?x?x?xf32>) -> (tensor<?x?xf32>)
  %constant.171 = arith.constant 0 : index
  %size.172 = tensor.dim %join_heads.170, %constant.171 : tensor<?x?xf32>
  %single_expert.173 = util.call @single_expert(%size.172) : (index) -> (tensor<?x?xi64>)
  %output_codes.174 = tensor.cast %output_codes.27 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %output_scales.175 = tensor.cast %output_scales.28 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.176 = arith.constant 1 : index
  %constant.177 = arith.constant 32 : index
  %linear.178 = util.call @linear(%join_heads.170, %single_expert.173, %output_codes.174, %output_scales.175, %constant.176, %constant.177) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.179 = tensor.cast %linear.178 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.180 = tensor.cast %add_residual.1 : tensor<?x32xf32> to tensor<?x?xf32>
  %linear.181 = tensor.cast %linear.179 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.182 = arith.constant 1.000000000e+00 : f32
  %add_residual.183 = util.call @add_residual(%add_residual.180, %linear.181, %constant.182) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.184 = tensor.cast %add_residual.183 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.185 = tensor.cast %add_residual.184 : tensor<?x32xf32> to tensor<?x?xf32>
  %ffn_norm.186 = tensor.cast %ffn_norm.29 : tensor<32xf32> to tensor<?xf32>
  %constant.187 = arith.constant 1.000000000e-02 : f32
  %rms_norm.188 = util.call @rms_norm(%add_residual.185, %ffn_norm.186, %constant.187) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.189 = arith.constant 0 : index
  %size.190 = tensor.dim %rms_norm.188, %constant.189 : tensor<?x?xf32>
  %single_expert.191 = util.call @single_expert(%size.190) : (index) -> (tensor<?x?xi64>)
  %shared_gate_codes.192 = tensor.cast %shared_gate_codes.30 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %shared_gate_scales.193 = tensor.cast %shared_gate_scales.31 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.194 = arith.constant 1 : index
  %shared_up_codes.195 = tensor.cast %shared_up_codes.32 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %shared_up_scales.196 = tensor.cast %shared_up_scales.33 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.197 = arith.constant 1 : index
  %shared_down_codes.198 = tensor.cast %shared_down_codes.34 : tensor<1x2x8x16xi32> to tensor<?x?x?x16xi32>
  %shared_down_scales.199 = tensor.cast %shared_down_scales.35 : tensor<1x2x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.200 = arith.constant 1 : index
  %constant.201 = arith.constant 0x7F800000 : f32
  %constant.202 = arith.constant 0 : index
  %expert_outputs.203 = util.call @expert_outputs(%rms_norm.188, %single_expert.191, %shared_gate_codes.192, %shared_gate_scales.193, %constant.194, %shared_up_codes.195, %shared_up_scales.196, %constant.197, %shared_down_codes.198, %shared_down_scales.199, %constant.200, %constant.201, %constant.202) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, f32, index) -> (tensor<?x?xf32>)
  %expert_outputs.204 = tensor.cast %expert_outputs.203 : tensor<?x?xf32> to tensor<?x32xf32>
  %add_residual.205 = tensor.cast %add_residual.184 : tensor<?x32xf32> to tensor<?x?xf32>
  %expert_outputs.206 = tensor.cast %expert_outputs.204 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.207 = arith.constant 1.000000000e+00 : f32
  %add_residual.208 = util.call @add_residual(%add_residual.205, %expert_outputs.206, %constant.207) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.209 = tensor.cast %add_residual.208 : tensor<?x?xf32> to tensor<?x32xf32>
  %constant.210 = arith.constant 0 : index
  %size.211 = tensor.dim %rms_norm.188, %constant.210 : tensor<?x?xf32>
  %single_expert.212 = util.call @single_expert(%size.211) : (index) -> (tensor<?x?xi64>)
  %router_codes.213 = tensor.cast %router_codes.36 : tensor<1x2x32x16xi32> to tensor<?x?x?x16xi32>
  %router_scales.214 = tensor.cast %router_scales.37 : tensor<1x1x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.215 = arith.constant 4 : index
  %constant.216 = arith.constant 4 : index
  %linear.217 = util.call @linear(%rms_norm.188, %single_expert.212, %router_codes.213, %router_scales.214, %constant.215, %constant.216) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.218 = tensor.cast %linear.217 : tensor<?x?xf32> to tensor<?x4xf32>
  %linear.219 = tensor.cast %linear.218 : tensor<?x4xf32> to tensor<?x?xf32>
  %route_bias.220 = tensor.cast %route_bias.38 : tensor<4xf32> to tensor<?xf32>
  %sigmoid_scores.221, %sigmoid_scores.222 = util.call @sigmoid_scores(%linear.219, %route_bias.220) : (tensor<?x?xf32>, tensor<?xf32>) -> (tensor<?x?xf32>, tensor<?x?xf32>)
  %constant.223 = arith.constant 2 : index
  %constant.224 = arith.constant 1 : index
  %keep_best_groups.225 = util.call @keep_best_groups(%sigmoid_scores.222, %constant.223, %constant.224) : (tensor<?x?xf32>, index, index) -> (tensor<?x?xf32>)
  %constant.226 = arith.constant 2 : index
  %pick.227, %pick.228 = util.call @pick(%keep_best_groups.225, %sigmoid_scores.221, %constant.226) : (tensor<?x?xf32>, tensor<?x?xf32>, index) -> (tensor<?x?xi64>, tensor<?x?xf32>)
  %constant.229 = arith.constant true
  %constant.230 = arith.constant 2.200000000e+00 : f32
  %scale_routes.231 = util.call @scale_routes(%pick.228, %constant.229, %constant.230) : (tensor<?x?xf32>, i1, f32) -> (tensor<?x?xf32>)
  %add_residual.232 = tensor.cast %add_residual.209 : tensor<?x32xf32> to tensor<?x?xf32>
  util.return %tied.0, %store.140, %rms_norm.188, %pick.227, %scale_routes.231, %add_residual.232 : index, tensor<2x?x1x?xi16>, tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?xf32>, tensor<?x?xf32>
}
util.func public @stage_0(
    %tokens.0: tensor<?xi64>,
    %sequences.1: tensor<?xi64>,
    %positions.2: tensor<?xi64>,
    %tables.3: tensor<?x?xi64>,
    %pages.4: tensor<2x?x1x?xi16> {iree.abi.output = 0 : index},
    %bits.5: index,
    %next_residual.6: tensor<?x?xf32> {iree.abi.output = 1 : index},
    %expert_input.7: tensor<?x?xf32> {iree.abi.output = 2 : index},
    %expert_ids.8: tensor<?x?xi64> {iree.abi.output = 3 : index},
    %expert_weights.9: tensor<?x?xf32> {iree.abi.output = 4 : index},
    %scratch: !hal.buffer_view {iree.abi.transients}) -> (tensor<2x?x1x?xi16>, tensor<?x?xf32>, tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?xf32>) attributes {iree.reflection = {arguments = "tokens,sequences,positions,tables,pages,bits,next_residual,expert_input,expert_ids,expert_weights"}, iree.abi.model = "coarse-fences"} {
  %weights.10 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.11 = arith.constant 1216 : index
  %constant.12 = arith.constant 9216 : index
  %embedding_codes.13 = flow.tensor.slice %weights.10[%constant.11 for %constant.12] : tensor<45632xi8> -> tensor<9216xi8>
  %embedding_codes.14 = flow.tensor.bitcast %embedding_codes.13 : tensor<9216xi8> -> tensor<1x18x8x16xi32>
  %weights.15 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.16 = arith.constant 10432 : index
  %constant.17 = arith.constant 576 : index
  %embedding_scales.18 = flow.tensor.slice %weights.15[%constant.16 for %constant.17] : tensor<45632xi8> -> tensor<576xi8>
  %embedding_scales.19 = flow.tensor.bitcast %embedding_scales.18 : tensor<576xi8> -> tensor<1x18x1x16xi16>
  %weights.20 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.21 = arith.constant 128 : index
  %constant.22 = arith.constant 128 : index
  %attention_norm.23 = flow.tensor.slice %weights.20[%constant.21 for %constant.22] : tensor<45632xi8> -> tensor<128xi8>
  %attention_norm.24 = flow.tensor.bitcast %attention_norm.23 : tensor<128xi8> -> tensor<32xf32>
  %weights.25 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.26 = arith.constant 19712 : index
  %constant.27 = arith.constant 1024 : index
  %query_latent_codes.28 = flow.tensor.slice %weights.25[%constant.26 for %constant.27] : tensor<45632xi8> -> tensor<1024xi8>
  %query_latent_codes.29 = flow.tensor.bitcast %query_latent_codes.28 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.30 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.31 = arith.constant 20736 : index
  %constant.32 = arith.constant 64 : index
  %query_latent_scales.33 = flow.tensor.slice %weights.30[%constant.31 for %constant.32] : tensor<45632xi8> -> tensor<64xi8>
  %query_latent_scales.34 = flow.tensor.bitcast %query_latent_scales.33 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.35 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.36 = arith.constant 512 : index
  %constant.37 = arith.constant 128 : index
  %query_latent_norm.38 = flow.tensor.slice %weights.35[%constant.36 for %constant.37] : tensor<45632xi8> -> tensor<128xi8>
  %query_latent_norm.39 = flow.tensor.bitcast %query_latent_norm.38 : tensor<128xi8> -> tensor<32xf32>
  %weights.40 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.41 = arith.constant 21888 : index
  %constant.42 = arith.constant 1024 : index
  %rotary_query_codes.43 = flow.tensor.slice %weights.40[%constant.41 for %constant.42] : tensor<45632xi8> -> tensor<1024xi8>
  %rotary_query_codes.44 = flow.tensor.bitcast %rotary_query_codes.43 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.45 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.46 = arith.constant 22912 : index
  %constant.47 = arith.constant 64 : index
  %rotary_query_scales.48 = flow.tensor.slice %weights.45[%constant.46 for %constant.47] : tensor<45632xi8> -> tensor<64xi8>
  %rotary_query_scales.49 = flow.tensor.bitcast %rotary_query_scales.48 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %constant.50 = arith.constant dense<[1.59154943091895346e-01, 1.54375613621582156e-02, 4.57538291858973088e-04, 8.13630923717191198e-05]> : tensor<4xf64>
  %constant.51 = tensor.cast %constant.50 : tensor<4xf64> to tensor<?xf64>
  %constant.52 = arith.constant 1.123195091e+00 : f32
  %rope_angles.53, %rope_angles.54 = util.call @rope_angles(%positions.2, %constant.51, %constant.52) : (tensor<?xi64>, tensor<?xf64>, f32) -> (tensor<?x?xf32>, tensor<?x?xf32>)
  %rope_angles.55 = tensor.cast %rope_angles.53 : tensor<?x?xf32> to tensor<?x4xf32>
  %rope_angles.56 = tensor.cast %rope_angles.54 : tensor<?x?xf32> to tensor<?x4xf32>
  %weights.57 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.58 = arith.constant 20800 : index
  %constant.59 = arith.constant 1024 : index
  %rotary_key_codes.60 = flow.tensor.slice %weights.57[%constant.58 for %constant.59] : tensor<45632xi8> -> tensor<1024xi8>
  %rotary_key_codes.61 = flow.tensor.bitcast %rotary_key_codes.60 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.62 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.63 = arith.constant 21824 : index
  %constant.64 = arith.constant 64 : index
  %rotary_key_scales.65 = flow.tensor.slice %weights.62[%constant.63 for %constant.64] : tensor<45632xi8> -> tensor<64xi8>
  %rotary_key_scales.66 = flow.tensor.bitcast %rotary_key_scales.65 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.67 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.68 = arith.constant 17536 : index
  %constant.69 = arith.constant 2048 : index
  %query_codes.70 = flow.tensor.slice %weights.67[%constant.68 for %constant.69] : tensor<45632xi8> -> tensor<2048xi8>
  %query_codes.71 = flow.tensor.bitcast %query_codes.70 : tensor<2048xi8> -> tensor<1x4x8x16xi32>
  %weights.72 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.73 = arith.constant 19584 : index
  %constant.74 = arith.constant 128 : index
  %query_scales.75 = flow.tensor.slice %weights.72[%constant.73 for %constant.74] : tensor<45632xi8> -> tensor<128xi8>
  %query_scales.76 = flow.tensor.bitcast %query_scales.75 : tensor<128xi8> -> tensor<1x4x1x16xi16>
  %weights.77 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.78 = arith.constant 13184 : index
  %constant.79 = arith.constant 2048 : index
  %key_codes.80 = flow.tensor.slice %weights.77[%constant.78 for %constant.79] : tensor<45632xi8> -> tensor<2048xi8>
  %key_codes.81 = flow.tensor.bitcast %key_codes.80 : tensor<2048xi8> -> tensor<2x2x8x16xi32>
  %weights.82 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.83 = arith.constant 15232 : index
  %constant.84 = arith.constant 128 : index
  %key_scales.85 = flow.tensor.slice %weights.82[%constant.83 for %constant.84] : tensor<45632xi8> -> tensor<128xi8>
  %key_scales.86 = flow.tensor.bitcast %key_scales.85 : tensor<128xi8> -> tensor<2x2x1x16xi16>
  %weights.87 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.88 = arith.constant 15360 : index
  %constant.89 = arith.constant 1024 : index
  %latent_codes.90 = flow.tensor.slice %weights.87[%constant.88 for %constant.89] : tensor<45632xi8> -> tensor<1024xi8>
  %latent_codes.91 = flow.tensor.bitcast %latent_codes.90 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.92 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.93 = arith.constant 16384 : index
  %constant.94 = arith.constant 64 : index
  %latent_scales.95 = flow.tensor.slice %weights.92[%constant.93 for %constant.94] : tensor<45632xi8> -> tensor<64xi8>
  %latent_scales.96 = flow.tensor.bitcast %latent_scales.95 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.97 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.98 = arith.constant 384 : index
  %constant.99 = arith.constant 128 : index
  %latent_norm.100 = flow.tensor.slice %weights.97[%constant.98 for %constant.99] : tensor<45632xi8> -> tensor<128xi8>
  %latent_norm.101 = flow.tensor.bitcast %latent_norm.100 : tensor<128xi8> -> tensor<32xf32>
  %constant.102 = arith.constant 0 : index
  %weights.103 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.104 = arith.constant 24064 : index
  %constant.105 = arith.constant 2048 : index
  %value_codes.106 = flow.tensor.slice %weights.103[%constant.104 for %constant.105] : tensor<45632xi8> -> tensor<2048xi8>
  %value_codes.107 = flow.tensor.bitcast %value_codes.106 : tensor<2048xi8> -> tensor<2x2x8x16xi32>
  %weights.108 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.109 = arith.constant 26112 : index
  %constant.110 = arith.constant 128 : index
  %value_scales.111 = flow.tensor.slice %weights.108[%constant.109 for %constant.110] : tensor<45632xi8> -> tensor<128xi8>
  %value_scales.112 = flow.tensor.bitcast %value_scales.111 : tensor<128xi8> -> tensor<2x2x1x16xi16>
  %weights.113 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.114 = arith.constant 16448 : index
  %constant.115 = arith.constant 1024 : index
  %output_codes.116 = flow.tensor.slice %weights.113[%constant.114 for %constant.115] : tensor<45632xi8> -> tensor<1024xi8>
  %output_codes.117 = flow.tensor.bitcast %output_codes.116 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.118 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.119 = arith.constant 17472 : index
  %constant.120 = arith.constant 64 : index
  %output_scales.121 = flow.tensor.slice %weights.118[%constant.119 for %constant.120] : tensor<45632xi8> -> tensor<64xi8>
  %output_scales.122 = flow.tensor.bitcast %output_scales.121 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.123 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.124 = arith.constant 256 : index
  %constant.125 = arith.constant 128 : index
  %ffn_norm.126 = flow.tensor.slice %weights.123[%constant.124 for %constant.125] : tensor<45632xi8> -> tensor<128xi8>
  %ffn_norm.127 = flow.tensor.bitcast %ffn_norm.126 : tensor<128xi8> -> tensor<32xf32>
  %weights.128 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.129 = arith.constant 12096 : index
  %constant.130 = arith.constant 1024 : index
  %gate_codes.131 = flow.tensor.slice %weights.128[%constant.129 for %constant.130] : tensor<45632xi8> -> tensor<1024xi8>
  %gate_codes.132 = flow.tensor.bitcast %gate_codes.131 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.133 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.134 = arith.constant 13120 : index
  %constant.135 = arith.constant 64 : index
  %gate_scales.136 = flow.tensor.slice %weights.133[%constant.134 for %constant.135] : tensor<45632xi8> -> tensor<64xi8>
  %gate_scales.137 = flow.tensor.bitcast %gate_scales.136 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.138 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.139 = arith.constant 22976 : index
  %constant.140 = arith.constant 1024 : index
  %up_codes.141 = flow.tensor.slice %weights.138[%constant.139 for %constant.140] : tensor<45632xi8> -> tensor<1024xi8>
  %up_codes.142 = flow.tensor.bitcast %up_codes.141 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.143 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.144 = arith.constant 24000 : index
  %constant.145 = arith.constant 64 : index
  %up_scales.146 = flow.tensor.slice %weights.143[%constant.144 for %constant.145] : tensor<45632xi8> -> tensor<64xi8>
  %up_scales.147 = flow.tensor.bitcast %up_scales.146 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.148 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.149 = arith.constant 11008 : index
  %constant.150 = arith.constant 1024 : index
  %down_codes.151 = flow.tensor.slice %weights.148[%constant.149 for %constant.150] : tensor<45632xi8> -> tensor<1024xi8>
  %down_codes.152 = flow.tensor.bitcast %down_codes.151 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.153 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.154 = arith.constant 12032 : index
  %constant.155 = arith.constant 64 : index
  %down_scales.156 = flow.tensor.slice %weights.153[%constant.154 for %constant.155] : tensor<45632xi8> -> tensor<64xi8>
  %down_scales.157 = flow.tensor.bitcast %down_scales.156 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.158 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.159 = arith.constant 640 : index
  %constant.160 = arith.constant 128 : index
  %attention_norm.161 = flow.tensor.slice %weights.158[%constant.159 for %constant.160] : tensor<45632xi8> -> tensor<128xi8>
  %attention_norm.162 = flow.tensor.bitcast %attention_norm.161 : tensor<128xi8> -> tensor<32xf32>
  %weights.163 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.164 = arith.constant 32768 : index
  %constant.165 = arith.constant 1024 : index
  %query_latent_codes.166 = flow.tensor.slice %weights.163[%constant.164 for %constant.165] : tensor<45632xi8> -> tensor<1024xi8>
  %query_latent_codes.167 = flow.tensor.bitcast %query_latent_codes.166 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.168 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.169 = arith.constant 33792 : index
  %constant.170 = arith.constant 64 : index
  %query_latent_scales.171 = flow.tensor.slice %weights.168[%constant.169 for %constant.170] : tensor<45632xi8> -> tensor<64xi8>
  %query_latent_scales.172 = flow.tensor.bitcast %query_latent_scales.171 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.173 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.174 = arith.constant 1024 : index
  %constant.175 = arith.constant 128 : index
  %query_latent_norm.176 = flow.tensor.slice %weights.173[%constant.174 for %constant.175] : tensor<45632xi8> -> tensor<128xi8>
  %query_latent_norm.177 = flow.tensor.bitcast %query_latent_norm.176 : tensor<128xi8> -> tensor<32xf32>
  %weights.178 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.179 = arith.constant 34944 : index
  %constant.180 = arith.constant 1024 : index
  %rotary_query_codes.181 = flow.tensor.slice %weights.178[%constant.179 for %constant.180] : tensor<45632xi8> -> tensor<1024xi8>
  %rotary_query_codes.182 = flow.tensor.bitcast %rotary_query_codes.181 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.183 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.184 = arith.constant 35968 : index
  %constant.185 = arith.constant 64 : index
  %rotary_query_scales.186 = flow.tensor.slice %weights.183[%constant.184 for %constant.185] : tensor<45632xi8> -> tensor<64xi8>
  %rotary_query_scales.187 = flow.tensor.bitcast %rotary_query_scales.186 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.188 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.189 = arith.constant 33856 : index
  %constant.190 = arith.constant 1024 : index
  %rotary_key_codes.191 = flow.tensor.slice %weights.188[%constant.189 for %constant.190] : tensor<45632xi8> -> tensor<1024xi8>
  %rotary_key_codes.192 = flow.tensor.bitcast %rotary_key_codes.191 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.193 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.194 = arith.constant 34880 : index
  %constant.195 = arith.constant 64 : index
  %rotary_key_scales.196 = flow.tensor.slice %weights.193[%constant.194 for %constant.195] : tensor<45632xi8> -> tensor<64xi8>
  %rotary_key_scales.197 = flow.tensor.bitcast %rotary_key_scales.196 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.198 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.199 = arith.constant 30592 : index
  %constant.200 = arith.constant 2048 : index
  %query_codes.201 = flow.tensor.slice %weights.198[%constant.199 for %constant.200] : tensor<45632xi8> -> tensor<2048xi8>
  %query_codes.202 = flow.tensor.bitcast %query_codes.201 : tensor<2048xi8> -> tensor<1x4x8x16xi32>
  %weights.203 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.204 = arith.constant 32640 : index
  %constant.205 = arith.constant 128 : index
  %query_scales.206 = flow.tensor.slice %weights.203[%constant.204 for %constant.205] : tensor<45632xi8> -> tensor<128xi8>
  %query_scales.207 = flow.tensor.bitcast %query_scales.206 : tensor<128xi8> -> tensor<1x4x1x16xi16>
  %weights.208 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.209 = arith.constant 26240 : index
  %constant.210 = arith.constant 2048 : index
  %key_codes.211 = flow.tensor.slice %weights.208[%constant.209 for %constant.210] : tensor<45632xi8> -> tensor<2048xi8>
  %key_codes.212 = flow.tensor.bitcast %key_codes.211 : tensor<2048xi8> -> tensor<2x2x8x16xi32>
  %weights.213 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.214 = arith.constant 28288 : index
  %constant.215 = arith.constant 128 : index
  %key_scales.216 = flow.tensor.slice %weights.213[%constant.214 for %constant.215] : tensor<45632xi8> -> tensor<128xi8>
  %key_scales.217 = flow.tensor.bitcast %key_scales.216 : tensor<128xi8> -> tensor<2x2x1x16xi16>
  %weights.218 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.219 = arith.constant 28416 : index
  %constant.220 = arith.constant 1024 : index
  %latent_codes.221 = flow.tensor.slice %weights.218[%constant.219 for %constant.220] : tensor<45632xi8> -> tensor<1024xi8>
  %latent_codes.222 = flow.tensor.bitcast %latent_codes.221 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.223 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.224 = arith.constant 29440 : index
  %constant.225 = arith.constant 64 : index
  %latent_scales.226 = flow.tensor.slice %weights.223[%constant.224 for %constant.225] : tensor<45632xi8> -> tensor<64xi8>
  %latent_scales.227 = flow.tensor.bitcast %latent_scales.226 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.228 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.229 = arith.constant 896 : index
  %constant.230 = arith.constant 128 : index
  %latent_norm.231 = flow.tensor.slice %weights.228[%constant.229 for %constant.230] : tensor<45632xi8> -> tensor<128xi8>
  %latent_norm.232 = flow.tensor.bitcast %latent_norm.231 : tensor<128xi8> -> tensor<32xf32>
  %constant.233 = arith.constant 1 : index
  %weights.234 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.235 = arith.constant 43456 : index
  %constant.236 = arith.constant 2048 : index
  %value_codes.237 = flow.tensor.slice %weights.234[%constant.235 for %constant.236] : tensor<45632xi8> -> tensor<2048xi8>
  %value_codes.238 = flow.tensor.bitcast %value_codes.237 : tensor<2048xi8> -> tensor<2x2x8x16xi32>
  %weights.239 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.240 = arith.constant 45504 : index
  %constant.241 = arith.constant 128 : index
  %value_scales.242 = flow.tensor.slice %weights.239[%constant.240 for %constant.241] : tensor<45632xi8> -> tensor<128xi8>
  %value_scales.243 = flow.tensor.bitcast %value_scales.242 : tensor<128xi8> -> tensor<2x2x1x16xi16>
  %weights.244 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.245 = arith.constant 29504 : index
  %constant.246 = arith.constant 1024 : index
  %output_codes.247 = flow.tensor.slice %weights.244[%constant.245 for %constant.246] : tensor<45632xi8> -> tensor<1024xi8>
  %output_codes.248 = flow.tensor.bitcast %output_codes.247 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.249 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.250 = arith.constant 30528 : index
  %constant.251 = arith.constant 64 : index
  %output_scales.252 = flow.tensor.slice %weights.249[%constant.250 for %constant.251] : tensor<45632xi8> -> tensor<64xi8>
  %output_scales.253 = flow.tensor.bitcast %output_scales.252 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.254 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.255 = arith.constant 768 : index
  %constant.256 = arith.constant 128 : index
  %ffn_norm.257 = flow.tensor.slice %weights.254[%constant.255 for %constant.256] : tensor<45632xi8> -> tensor<128xi8>
  %ffn_norm.258 = flow.tensor.bitcast %ffn_norm.257 : tensor<128xi8> -> tensor<32xf32>
  %weights.259 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.260 = arith.constant 41280 : index
  %constant.261 = arith.constant 1024 : index
  %shared_gate_codes.262 = flow.tensor.slice %weights.259[%constant.260 for %constant.261] : tensor<45632xi8> -> tensor<1024xi8>
  %shared_gate_codes.263 = flow.tensor.bitcast %shared_gate_codes.262 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.264 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.265 = arith.constant 42304 : index
  %constant.266 = arith.constant 64 : index
  %shared_gate_scales.267 = flow.tensor.slice %weights.264[%constant.265 for %constant.266] : tensor<45632xi8> -> tensor<64xi8>
  %shared_gate_scales.268 = flow.tensor.bitcast %shared_gate_scales.267 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.269 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.270 = arith.constant 42368 : index
  %constant.271 = arith.constant 1024 : index
  %shared_up_codes.272 = flow.tensor.slice %weights.269[%constant.270 for %constant.271] : tensor<45632xi8> -> tensor<1024xi8>
  %shared_up_codes.273 = flow.tensor.bitcast %shared_up_codes.272 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.274 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.275 = arith.constant 43392 : index
  %constant.276 = arith.constant 64 : index
  %shared_up_scales.277 = flow.tensor.slice %weights.274[%constant.275 for %constant.276] : tensor<45632xi8> -> tensor<64xi8>
  %shared_up_scales.278 = flow.tensor.bitcast %shared_up_scales.277 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.279 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.280 = arith.constant 40192 : index
  %constant.281 = arith.constant 1024 : index
  %shared_down_codes.282 = flow.tensor.slice %weights.279[%constant.280 for %constant.281] : tensor<45632xi8> -> tensor<1024xi8>
  %shared_down_codes.283 = flow.tensor.bitcast %shared_down_codes.282 : tensor<1024xi8> -> tensor<1x2x8x16xi32>
  %weights.284 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.285 = arith.constant 41216 : index
  %constant.286 = arith.constant 64 : index
  %shared_down_scales.287 = flow.tensor.slice %weights.284[%constant.285 for %constant.286] : tensor<45632xi8> -> tensor<64xi8>
  %shared_down_scales.288 = flow.tensor.bitcast %shared_down_scales.287 : tensor<64xi8> -> tensor<1x2x1x16xi16>
  %weights.289 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.290 = arith.constant 36032 : index
  %constant.291 = arith.constant 4096 : index
  %router_codes.292 = flow.tensor.slice %weights.289[%constant.290 for %constant.291] : tensor<45632xi8> -> tensor<4096xi8>
  %router_codes.293 = flow.tensor.bitcast %router_codes.292 : tensor<4096xi8> -> tensor<1x2x32x16xi32>
  %weights.294 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.295 = arith.constant 40128 : index
  %constant.296 = arith.constant 32 : index
  %router_scales.297 = flow.tensor.slice %weights.294[%constant.295 for %constant.296] : tensor<45632xi8> -> tensor<32xi8>
  %router_scales.298 = flow.tensor.bitcast %router_scales.297 : tensor<32xi8> -> tensor<1x1x1x16xi16>
  %weights.299 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.300 = arith.constant 1152 : index
  %constant.301 = arith.constant 16 : index
  %route_bias.302 = flow.tensor.slice %weights.299[%constant.300 for %constant.301] : tensor<45632xi8> -> tensor<16xi8>
  %route_bias.303 = flow.tensor.bitcast %route_bias.302 : tensor<16xi8> -> tensor<4xf32>
  %embedding_codes.304 = tensor.cast %embedding_codes.14 : tensor<1x18x8x16xi32> to tensor<?x?x?x16xi32>
  %embedding_scales.305 = tensor.cast %embedding_scales.19 : tensor<1x18x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.306 = arith.constant 32 : index
  %constant.307 = arith.constant 1.000000000e+00 : f32
  %embed.308 = util.call @embed(%tokens.0, %embedding_codes.304, %embedding_scales.305, %constant.306, %constant.307) : (tensor<?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, f32) -> (tensor<?x?xf32>)
  %embed.309 = tensor.cast %embed.308 : tensor<?x?xf32> to tensor<?x32xf32>
  %tied.310 = arith.constant 0 : index
  %unused.311, %store.312, %add_residual.313 = util.call @block_0(%tied.310, %embed.309, %attention_norm.24, %query_latent_codes.29, %query_latent_scales.34, %query_latent_norm.39, %rotary_query_codes.44, %rotary_query_scales.49, %rope_angles.55, %rope_angles.56, %rotary_key_codes.61, %rotary_key_scales.66, %query_codes.71, %query_scales.76, %key_codes.81, %key_scales.86, %latent_codes.91, %latent_scales.96, %latent_norm.101, %pages.4, %bits.5, %constant.102, %sequences.1, %positions.2, %tables.3, %value_codes.107, %value_scales.112, %output_codes.117, %output_scales.122, %ffn_norm.127, %gate_codes.132, %gate_scales.137, %up_codes.142, %up_scales.147, %down_codes.152, %down_scales.157) : (index, tensor<?x32xf32>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<?x4xf32>, tensor<?x4xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x4x8x16xi32>, tensor<1x4x1x16xi16>, tensor<2x2x8x16xi32>, tensor<2x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<2x?x1x?xi16>, index, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, tensor<2x2x8x16xi32>, tensor<2x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>) -> (%tied.310, tensor<2x?x1x?xi16>, tensor<?x32xf32>)
  %tied.314 = arith.constant 0 : index
  %unused.315, %store.316, %rms_norm.317, %pick.318, %scale_routes.319, %add_residual.320 = util.call @block_1(%tied.314, %add_residual.313, %attention_norm.162, %query_latent_codes.167, %query_latent_scales.172, %query_latent_norm.177, %rotary_query_codes.182, %rotary_query_scales.187, %rope_angles.55, %rope_angles.56, %rotary_key_codes.192, %rotary_key_scales.197, %query_codes.202, %query_scales.207, %key_codes.212, %key_scales.217, %latent_codes.222, %latent_scales.227, %latent_norm.232, %store.312, %bits.5, %constant.233, %sequences.1, %positions.2, %tables.3, %value_codes.238, %value_scales.243, %output_codes.248, %output_scales.253, %ffn_norm.258, %shared_gate_codes.263, %shared_gate_scales.268, %shared_up_codes.273, %shared_up_scales.278, %shared_down_codes.283, %shared_down_scales.288, %router_codes.293, %router_scales.298, %route_bias.303) : (index, tensor<?x32xf32>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<?x4xf32>, tensor<?x4xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x4x8x16xi32>, tensor<1x4x1x16xi16>, tensor<2x2x8x16xi32>, tensor<2x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<2x?x1x?xi16>, index, index, tensor<?xi64>, tensor<?xi64>, tensor<?x?xi64>, tensor<2x2x8x16xi32>, tensor<2x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<32xf32>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x8x16xi32>, tensor<1x2x1x16xi16>, tensor<1x2x32x16xi32>, tensor<1x1x1x16xi16>, tensor<4xf32>) -> (%tied.314, tensor<2x?x1x?xi16>, tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?xf32>, tensor<?x?xf32>)
  util.return %store.316, %add_residual.320, %rms_norm.317, %pick.318, %scale_routes.319 : tensor<2x?x1x?xi16>, tensor<?x?xf32>, tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?xf32>
}
util.func private @block_2(
    %tied.0: index,
    %residual.1: tensor<?x32xf32>,
    %partial_sums.2: tensor<?x?x?xf32>) -> (%tied.0, tensor<?x32xf32>) attributes {ktiree.shared} {
  %constant.3 = arith.constant 0 : index
  %size.4 = tensor.dim %residual.1, %constant.3 : tensor<?x32xf32>
  %constant.5 = arith.constant 32 : index
  %merge.6 = util.call @merge(%partial_sums.2, %size.4, %constant.5) : (tensor<?x?x?xf32>, index, index) -> (tensor<?x?xf32>)
  %residual.7 = tensor.cast %residual.1 : tensor<?x32xf32> to tensor<?x?xf32>
  %constant.8 = arith.constant 1.000000000e+00 : f32
  %add_residual.9 = util.call @add_residual(%residual.7, %merge.6, %constant.8) : (tensor<?x?xf32>, tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %add_residual.10 = tensor.cast %add_residual.9 : tensor<?x?xf32> to tensor<?x32xf32>
  util.return %tied.0, %add_residual.10 : index, tensor<?x32xf32>
}
util.func public @stage_1(
    %residual.0: tensor<?x32xf32>,
    %partial_sums.1: tensor<?x?x?xf32>,
    %picks.2: tensor<?xi64>,
    %logits.3: tensor<?x259xf32> {iree.abi.output = 0 : index},
    %scratch: !hal.buffer_view {iree.abi.transients}) -> (tensor<?x259xf32>) attributes {iree.reflection = {arguments = "residual,partial_sums,picks,logits"}, iree.abi.model = "coarse-fences"} {
  %weights.4 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.5 = arith.constant 0 : index
  %constant.6 = arith.constant 128 : index
  %final_norm.7 = flow.tensor.slice %weights.4[%constant.5 for %constant.6] : tensor<45632xi8> -> tensor<128xi8>
  %final_norm.8 = flow.tensor.bitcast %final_norm.7 : tensor<128xi8> -> tensor<32xf32>
  %weights.9 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.10 = arith.constant 1216 : index
  %constant.11 = arith.constant 9216 : index
  %embedding_codes.12 = flow.tensor.slice %weights.9[%constant.10 for %constant.11] : tensor<45632xi8> -> tensor<9216xi8>
  %embedding_codes.13 = flow.tensor.bitcast %embedding_codes.12 : tensor<9216xi8> -> tensor<1x18x8x16xi32>
  %weights.14 = util.global.load immutable @weights : tensor<45632xi8>
  %constant.15 = arith.constant 10432 : index
  %constant.16 = arith.constant 576 : index
  %embedding_scales.17 = flow.tensor.slice %weights.14[%constant.15 for %constant.16] : tensor<45632xi8> -> tensor<576xi8>
  %embedding_scales.18 = flow.tensor.bitcast %embedding_scales.17 : tensor<576xi8> -> tensor<1x18x1x16xi16>
  %tied.19 = arith.constant 0 : index
  %unused.20, %add_residual.21 = util.call @block_2(%tied.19, %residual.0, %partial_sums.1) : (index, tensor<?x32xf32>, tensor<?x?x?xf32>) -> (%tied.19, tensor<?x32xf32>)
  %add_residual.22 = tensor.cast %add_residual.21 : tensor<?x32xf32> to tensor<?x?xf32>
  %pick_rows.23 = util.call @pick_rows(%add_residual.22, %picks.2) : (tensor<?x?xf32>, tensor<?xi64>) -> (tensor<?x?xf32>)
  %pick_rows.24 = tensor.cast %pick_rows.23 : tensor<?x?xf32> to tensor<?x32xf32>
  %pick_rows.25 = tensor.cast %pick_rows.24 : tensor<?x32xf32> to tensor<?x?xf32>
  %final_norm.26 = tensor.cast %final_norm.8 : tensor<32xf32> to tensor<?xf32>
  %constant.27 = arith.constant 1.000000000e-02 : f32
  %rms_norm.28 = util.call @rms_norm(%pick_rows.25, %final_norm.26, %constant.27) : (tensor<?x?xf32>, tensor<?xf32>, f32) -> (tensor<?x?xf32>)
  %constant.29 = arith.constant 0 : index
  %size.30 = tensor.dim %rms_norm.28, %constant.29 : tensor<?x?xf32>
  %single_expert.31 = util.call @single_expert(%size.30) : (index) -> (tensor<?x?xi64>)
  %embedding_codes.32 = tensor.cast %embedding_codes.13 : tensor<1x18x8x16xi32> to tensor<?x?x?x16xi32>
  %embedding_scales.33 = tensor.cast %embedding_scales.18 : tensor<1x18x1x16xi16> to tensor<?x?x?x16xi16>
  %constant.34 = arith.constant 1 : index
  %constant.35 = arith.constant 259 : index
  %linear.36 = util.call @linear(%rms_norm.28, %single_expert.31, %embedding_codes.32, %embedding_scales.33, %constant.34, %constant.35) : (tensor<?x?xf32>, tensor<?x?xi64>, tensor<?x?x?x16xi32>, tensor<?x?x?x16xi16>, index, index) -> (tensor<?x?xf32>)
  %linear.37 = tensor.cast %linear.36 : tensor<?x?xf32> to tensor<?x259xf32>
  %linear.38 = tensor.cast %linear.37 : tensor<?x259xf32> to tensor<?x?xf32>
  %constant.39 = arith.constant 1.000000000e+00 : f32
  %divide.40 = util.call @divide(%linear.38, %constant.39) : (tensor<?x?xf32>, f32) -> (tensor<?x?xf32>)
  %divide.41 = tensor.cast %divide.40 : tensor<?x?xf32> to tensor<?x259xf32>
  util.return %divide.41 : tensor<?x259xf32>
}
