// One step of a decoder. The operators are written for any size; inlining them here fixes all but the token count.
!vector = tensor<?xf32>
!rows = tensor<?x?xf32>               // [tokens, features]
!heads = tensor<?x?x?xf32>            // [tokens, heads, channels]
!integers = tensor<?xi64>             // one per token
!table = tensor<?x?xi64>              // expert ids [tokens, k], or block tables [sequences, blocks]
!codes = tensor<?x?x?x16xi32>         // [experts, panels, steps, 16 outputs]
!scales = tensor<?x?x?x16xi16>        // [experts, panels, fields, 16 outputs]
!pages = tensor<?x?x?x?xi16>          // [layers, blocks, heads, the keys and values of 64 tokens]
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
    %count_i32 = arith.index_cast %H : index to i32
    %count = arith.sitofp %count_i32 : i32 to f32
    %mean = arith.divf %sum, %count : f32
    %padded = arith.addf %mean, %epsilon : f32
    %factor = math.rsqrt %padded : f32
    linalg.yield %factor : f32
  } -> !vector
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {indexing_maps = [affine_map<(t, h) -> (t, h)>, affine_map<(t, h) -> (t)>, affine_map<(t, h) -> (h)>, affine_map<(t, h) -> (t, h)>], iterator_types = ["parallel", "parallel"]} ins(%x, %factors, %weight : !rows, !vector, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %factor: f32, %gain: f32, %unused: f32):
    %normal = arith.mulf %value, %factor : f32
    %result = arith.mulf %normal, %gain : f32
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
  %own_key_magnitude = arith.constant 0x7FFFFFFF : i32
  %own_key_bits = arith.bitcast %own : f32 to i32
  %own_key_sign = arith.shrsi %own_key_bits, %own_key_31 : i32
  %own_key_flip = arith.andi %own_key_sign, %own_key_magnitude : i32
  %own_key_complement = arith.xori %own_key_bits, %own_key_flip : i32
  %own_key = arith.subi %own_key_complement, %own_key_sign : i32
  %other_key_31 = arith.constant 31 : i32
  %other_key_magnitude = arith.constant 0x7FFFFFFF : i32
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
// The columns of the k first ranks, and their values.
util.func private @pick(%ranks: !ranks, %values: !rows, %k: index) -> (!table, !rows) {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %values, %T_axis : !rows
  %no_ids_value = arith.constant 0 : i64
  %no_ids_empty = tensor.empty(%T, %k) : !table
  %no_ids = linalg.fill ins(%no_ids_value : i64) outs(%no_ids_empty : !table) -> !table
  %no_values_value = arith.constant 0.0 : f32
  %no_values_empty = tensor.empty(%T, %k) : !rows
  %no_values = linalg.fill ins(%no_values_value : f32) outs(%no_values_empty : !rows) -> !rows
  %ids, %best = linalg.generic {indexing_maps = [affine_map<(t, j, e) -> (t, e)>, affine_map<(t, j, e) -> (t, e)>, affine_map<(t, j, e) -> (t, j)>, affine_map<(t, j, e) -> (t, j)>], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%ranks, %values : !ranks, !rows) outs(%no_ids, %no_values : !table, !rows) {
  ^bb0(%rank: i32, %value: f32, %found_id: i64, %found_value: f32):
    %route = linalg.index 1 : index
    %expert = linalg.index 2 : index
    %wanted = arith.index_cast %route : index to i32
    %id = arith.index_cast %expert : index to i64
    %matches = arith.cmpi eq, %rank, %wanted : i32
    %next_id = arith.select %matches, %id, %found_id : i64
    %next_value = arith.select %matches, %value, %found_value : f32
    linalg.yield %next_id, %next_value : i64, f32
  } -> (!table, !rows)
  util.return %ids, %best : !table, !rows
}
// The k likeliest experts of each token, best first, with their softmax probabilities.
util.func private @top_k(%logits: !rows, %k: index, %renormalize: i1) -> (!table, !rows) {
  %c0 = arith.constant 0 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %logits, %T_axis : !rows
  %E_axis = arith.constant 1 : index
  %E = tensor.dim %logits, %E_axis : !rows
  %ranks = util.call @rank(%logits) : (!rows) -> !ranks
  %ids, %best = util.call @pick(%ranks, %logits, %k) : (!ranks, !rows, index) -> (!table, !rows)
  // Softmax, over the chosen experts when renormalizing and otherwise over all.
  %counted = arith.select %renormalize, %k, %E : index
  %zeros_value = arith.constant 0.0 : f32
  %zeros_empty = tensor.empty(%T) : !vector
  %zeros = linalg.fill ins(%zeros_value : f32) outs(%zeros_empty : !vector) -> !vector
  %totals = linalg.generic {indexing_maps = [affine_map<(t, e) -> (t, e)>, affine_map<(t, e) -> (t, e)>, affine_map<(t, e) -> (t)>], iterator_types = ["parallel", "reduction"]} ins(%ranks, %logits : !ranks, !rows) outs(%zeros : !vector) {
  ^bb0(%rank: i32, %logit: f32, %sum: f32):
    %token = linalg.index 0 : index
    %peak = tensor.extract %best[%token, %c0] : !rows
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
    %limit = arith.index_cast %counted : index to i32
    %counts = arith.cmpi ult, %rank, %limit : i32
    %term = arith.select %counts, %likelihood, %zeros_value : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !vector
  %empty = tensor.empty(%T, %k) : !rows
  %weights = linalg.generic {indexing_maps = [affine_map<(t, j) -> (t, j)>, affine_map<(t, j) -> (t)>, affine_map<(t, j) -> (t, j)>], iterator_types = ["parallel", "parallel"]} ins(%best, %totals : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%logit: f32, %total: f32, %unused: f32):
    %token = linalg.index 0 : index
    %peak = tensor.extract %best[%token, %c0] : !rows
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
    %weight = arith.divf %likelihood, %total : f32
    linalg.yield %weight : f32
  } -> !rows
  util.return %ids, %weights : !table, !rows
}
// DeepSeek-V3's routing, on top of common/routing.mlir. A bias steers the choice of experts, but not their weights.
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
// position. It also gives the log-sum-exp of the scores. A token that sees nothing gets zeros and -infinity.
// Attention in linalg alone. It holds every score at once, so callers limit tokens * heads * positions.
!scores = tensor<?x?x?x64xf32>  // [tokens, heads, pages, 64]
util.func private @attend(%queries: !heads, %pages: !pages, %bits: index, %layer: index, %sequences: !integers, %positions: !integers, %tables: !table,
    %scale: f32, %V: index) -> (!heads, !rows) {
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
  %no_scores_empty = tensor.empty(%T, %H, %M) : !scores
  %no_scores = linalg.fill ins(%no_scores_value : f32) outs(%no_scores_empty : !scores) -> !scores
  %no_peaks_value = arith.constant -3.0e38 : f32
  %no_peaks_empty = tensor.empty(%T, %H) : !rows
  %no_peaks = linalg.fill ins(%no_peaks_value : f32) outs(%no_peaks_empty : !rows) -> !rows
  %scores = linalg.generic {indexing_maps = [affine_map<(t, h, p, n, d) -> (t, h, d)>, affine_map<(t, h, p, n, d) -> (t)>, affine_map<(t, h, p, n, d) -> (t)>, affine_map<(t, h, p, n, d) -> (t, h, p, n)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction"]}
      ins(%queries, %sequences, %positions : !heads, !integers, !integers) outs(%no_scores : !scores) {
  ^bb0(%query: f32, %sequence_id: i64, %position_id: i64, %sum: f32):
    %head = linalg.index 1 : index
    %page = linalg.index 2 : index
    %place = linalg.index 3 : index
    %kv_head = arith.divui %head, %group : index
  %sequence_unchecked = arith.index_cast %sequence_id : i64 to index
  %sequence = arith.minui %sequence_unchecked, %last_sequence : index
    %block_id = tensor.extract %tables[%sequence, %page] : !table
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
    %upper = arith.andi %channel, %c16 : index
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
    %page = linalg.index 3 : index
    %place = linalg.index 4 : index
    %kv_head = arith.divui %head, %group : index
  %sequence_unchecked = arith.index_cast %sequence_id : i64 to index
  %sequence = arith.minui %sequence_unchecked, %last_sequence : index
    %block_id = tensor.extract %tables[%sequence, %page] : !table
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
    %upper = arith.andi %channel, %c16 : index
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
        %B: index, %M: index, %layer: index) {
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
      %head = stream.dispatch.workgroup.id[0] : index
      %chunk = stream.dispatch.workgroup.id[1] : index
      %first_token = arith.muli %chunk, %c64 : index
      %chunk_end = arith.addi %first_token, %c64 : index
      %end = arith.minui %chunk_end, %T : index
      %layer_start = arith.muli %layer, %layer_pages : index
      %head_start = arith.addi %layer_start, %head : index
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
        %block_start = arith.muli %block, %kv_heads : index
        %page_index = arith.addi %head_start, %block_start : index
        %page_start = arith.muli %page_index, %page_bytes : index
        %key_groups = arith.divui %depth, %c32 : index
        scf.index_switch %bits
        case 8 {
          scf.for %group = %c0 to %key_groups step %c1 {
          %first_channel = arith.muli %group, %c32 : index
          %members = vector.load %keys[%token, %head, %first_channel] : memref<?x?x?xf32>, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, %deepest, %highest : f32
          %level = arith.constant 127.0 : f32
          %scale = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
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
          %members = vector.load %keys[%token, %head, %first_channel] : memref<?x?x?xf32>, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, %lowest, %highest : f32
          %level = arith.constant -8.0 : f32
          %scale = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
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
            %single = memref.load %keys[%token, %head, %channel] : memref<?x?x?xf32>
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
          %members = vector.load %values[%token, %head, %first_channel] : memref<?x?x?xf32>, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, %deepest, %highest : f32
          %level = arith.constant 127.0 : f32
          %scale = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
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
          %members = vector.load %values[%token, %head, %first_channel] : memref<?x?x?xf32>, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, %lowest, %highest : f32
          %level = arith.constant -8.0 : f32
          %scale = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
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
            %single = memref.load %values[%token, %head, %channel] : memref<?x?x?xf32>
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
// Reading the old cache afterwards would silently copy all of it.
util.func private @store(%pages: !pages, %bits: index, %keys: !heads, %values: !heads, %layer: index, %sequences: !integers, %positions: !integers, %tables: !table) -> !pages {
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
      %T, %depth, %V, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer)
      : (!pages{%layers, %blocks, %kv_heads, %page_size}, !heads{%T, %H, %depth}, !heads{%value_tokens, %value_heads, %V}, !integers{%sequence_count}, !integers{%position_count}, !table{%B, %M},
         index, index, index, index, index, index, index, index, index, index, index) -> %pages{%layers, %blocks, %kv_heads, %page_size}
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
    %scaled = arith.muli %row, %E : index
    %expert = arith.divui %scaled, %S : index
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
// Adds up each token's routes in order. The slots of skipped routes hold nothing meaningful.
util.func private @moe(%x: !rows, %ids: !table, %weights: !rows, %gate_codes: !codes, %gate_scales: !scales, %gate_layout: index, %up_codes: !codes, %up_scales: !scales, %up_layout: index, %down_codes: !codes, %down_scales: !scales, %down_layout: index, %limit: f32, %reordered: index) -> !rows {
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %ids, %T_axis : !table
  %k_axis = arith.constant 1 : index
  %k = tensor.dim %ids, %k_axis : !table
  %E_axis = arith.constant 0 : index
  %E = tensor.dim %gate_codes, %E_axis : !codes
  %experts = arith.index_cast %E : index to i64
  %slots = util.call @expert_outputs(%x, %ids, %gate_codes, %gate_scales, %gate_layout, %up_codes, %up_scales, %up_layout, %down_codes, %down_scales, %down_layout, %limit, %reordered) : (!rows, !table, !codes, !scales, index, !codes, !scales, index, !codes, !scales, index, f32, index) -> !rows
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
util.global private @embedding.codes = #flow.parameter.named<"model"::"embedding.codes"> : tensor<1x18x8x16xi32>
util.global private @embedding.scales = #flow.parameter.named<"model"::"embedding.scales"> : tensor<1x18x1x16xi16>
util.global private @layers.0.query_latent.codes = #flow.parameter.named<"model"::"layers.0.query_latent.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.0.query_latent.scales = #flow.parameter.named<"model"::"layers.0.query_latent.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.0.query.codes = #flow.parameter.named<"model"::"layers.0.query.codes"> : tensor<1x4x8x16xi32>
util.global private @layers.0.query.scales = #flow.parameter.named<"model"::"layers.0.query.scales"> : tensor<1x4x1x16xi16>
util.global private @layers.0.rotary_query.codes = #flow.parameter.named<"model"::"layers.0.rotary_query.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.0.rotary_query.scales = #flow.parameter.named<"model"::"layers.0.rotary_query.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.0.latent.codes = #flow.parameter.named<"model"::"layers.0.latent.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.0.latent.scales = #flow.parameter.named<"model"::"layers.0.latent.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.0.rotary_key.codes = #flow.parameter.named<"model"::"layers.0.rotary_key.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.0.rotary_key.scales = #flow.parameter.named<"model"::"layers.0.rotary_key.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.0.key.codes = #flow.parameter.named<"model"::"layers.0.key.codes"> : tensor<2x2x8x16xi32>
util.global private @layers.0.key.scales = #flow.parameter.named<"model"::"layers.0.key.scales"> : tensor<2x2x1x16xi16>
util.global private @layers.0.value.codes = #flow.parameter.named<"model"::"layers.0.value.codes"> : tensor<2x2x8x16xi32>
util.global private @layers.0.value.scales = #flow.parameter.named<"model"::"layers.0.value.scales"> : tensor<2x2x1x16xi16>
util.global private @layers.0.output.codes = #flow.parameter.named<"model"::"layers.0.output.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.0.output.scales = #flow.parameter.named<"model"::"layers.0.output.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.0.gate.codes = #flow.parameter.named<"model"::"layers.0.gate.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.0.gate.scales = #flow.parameter.named<"model"::"layers.0.gate.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.0.up.codes = #flow.parameter.named<"model"::"layers.0.up.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.0.up.scales = #flow.parameter.named<"model"::"layers.0.up.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.0.down.codes = #flow.parameter.named<"model"::"layers.0.down.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.0.down.scales = #flow.parameter.named<"model"::"layers.0.down.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.1.query_latent.codes = #flow.parameter.named<"model"::"layers.1.query_latent.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.1.query_latent.scales = #flow.parameter.named<"model"::"layers.1.query_latent.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.1.query.codes = #flow.parameter.named<"model"::"layers.1.query.codes"> : tensor<1x4x8x16xi32>
util.global private @layers.1.query.scales = #flow.parameter.named<"model"::"layers.1.query.scales"> : tensor<1x4x1x16xi16>
util.global private @layers.1.rotary_query.codes = #flow.parameter.named<"model"::"layers.1.rotary_query.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.1.rotary_query.scales = #flow.parameter.named<"model"::"layers.1.rotary_query.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.1.latent.codes = #flow.parameter.named<"model"::"layers.1.latent.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.1.latent.scales = #flow.parameter.named<"model"::"layers.1.latent.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.1.rotary_key.codes = #flow.parameter.named<"model"::"layers.1.rotary_key.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.1.rotary_key.scales = #flow.parameter.named<"model"::"layers.1.rotary_key.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.1.key.codes = #flow.parameter.named<"model"::"layers.1.key.codes"> : tensor<2x2x8x16xi32>
util.global private @layers.1.key.scales = #flow.parameter.named<"model"::"layers.1.key.scales"> : tensor<2x2x1x16xi16>
util.global private @layers.1.value.codes = #flow.parameter.named<"model"::"layers.1.value.codes"> : tensor<2x2x8x16xi32>
util.global private @layers.1.value.scales = #flow.parameter.named<"model"::"layers.1.value.scales"> : tensor<2x2x1x16xi16>
util.global private @layers.1.output.codes = #flow.parameter.named<"model"::"layers.1.output.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.1.output.scales = #flow.parameter.named<"model"::"layers.1.output.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.1.router.codes = #flow.parameter.named<"model"::"layers.1.router.codes"> : tensor<1x2x32x16xi32>
util.global private @layers.1.router.scales = #flow.parameter.named<"model"::"layers.1.router.scales"> : tensor<1x1x1x16xi16>
util.global private @layers.1.gate.codes = #flow.parameter.named<"model"::"layers.1.gate.codes"> : tensor<4x2x8x16xi32>
util.global private @layers.1.gate.scales = #flow.parameter.named<"model"::"layers.1.gate.scales"> : tensor<4x2x1x16xi16>
util.global private @layers.1.up.codes = #flow.parameter.named<"model"::"layers.1.up.codes"> : tensor<4x2x8x16xi32>
util.global private @layers.1.up.scales = #flow.parameter.named<"model"::"layers.1.up.scales"> : tensor<4x2x1x16xi16>
util.global private @layers.1.down.codes = #flow.parameter.named<"model"::"layers.1.down.codes"> : tensor<4x2x8x16xi32>
util.global private @layers.1.down.scales = #flow.parameter.named<"model"::"layers.1.down.scales"> : tensor<4x2x1x16xi16>
util.global private @layers.1.shared_gate.codes = #flow.parameter.named<"model"::"layers.1.shared_gate.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.1.shared_gate.scales = #flow.parameter.named<"model"::"layers.1.shared_gate.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.1.shared_up.codes = #flow.parameter.named<"model"::"layers.1.shared_up.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.1.shared_up.scales = #flow.parameter.named<"model"::"layers.1.shared_up.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.1.shared_down.codes = #flow.parameter.named<"model"::"layers.1.shared_down.codes"> : tensor<1x2x8x16xi32>
util.global private @layers.1.shared_down.scales = #flow.parameter.named<"model"::"layers.1.shared_down.scales"> : tensor<1x2x1x16xi16>
util.global private @layers.0.attention_norm = #flow.parameter.named<"model"::"layers.0.attention_norm"> : tensor<32xf32>
util.global private @layers.0.query_latent_norm = #flow.parameter.named<"model"::"layers.0.query_latent_norm"> : tensor<32xf32>
util.global private @layers.0.latent_norm = #flow.parameter.named<"model"::"layers.0.latent_norm"> : tensor<32xf32>
util.global private @layers.0.ffn_norm = #flow.parameter.named<"model"::"layers.0.ffn_norm"> : tensor<32xf32>
util.global private @layers.1.attention_norm = #flow.parameter.named<"model"::"layers.1.attention_norm"> : tensor<32xf32>
util.global private @layers.1.query_latent_norm = #flow.parameter.named<"model"::"layers.1.query_latent_norm"> : tensor<32xf32>
util.global private @layers.1.latent_norm = #flow.parameter.named<"model"::"layers.1.latent_norm"> : tensor<32xf32>
util.global private @layers.1.ffn_norm = #flow.parameter.named<"model"::"layers.1.ffn_norm"> : tensor<32xf32>
util.global private @layers.1.route_bias = #flow.parameter.named<"model"::"layers.1.route_bias"> : tensor<4xf32>
util.global private @final_norm = #flow.parameter.named<"model"::"final_norm"> : tensor<32xf32>
// A layer's stages are cut where its routed experts begin and end.
util.func private @attention_0(%x: !rows, %cosines: !rows, %sines: !rows, %pages: !pages, %bits: index,
    %layer: index, %sequences: !integers, %positions: !integers, %tables: !table) -> (!rows, !rows, !pages) {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %normal_gains_sized = util.global.load immutable @layers.0.attention_norm : tensor<32xf32>
  %normal_gains = tensor.cast %normal_gains_sized : tensor<32xf32> to !vector
  %normal_epsilon = arith.constant 1.000000000e-02 : f32
  %normal = util.call @rms_norm(%x, %normal_gains, %normal_epsilon) : (!rows, !vector, f32) -> !rows
  %query_latent_codes_sized = util.global.load immutable @layers.0.query_latent.codes : tensor<1x2x8x16xi32>
  %query_latent_codes = tensor.cast %query_latent_codes_sized : tensor<1x2x8x16xi32> to !codes
  %query_latent_scales_sized = util.global.load immutable @layers.0.query_latent.scales : tensor<1x2x1x16xi16>
  %query_latent_scales = tensor.cast %query_latent_scales_sized : tensor<1x2x1x16xi16> to !scales
  %query_latent_layout = arith.constant 1 : index
  %query_latent_outputs = arith.constant 32 : index
  %query_latent_S_axis = arith.constant 0 : index
  %query_latent_S = tensor.dim %normal, %query_latent_S_axis : !rows
  %query_latent_ids = util.call @single_expert(%query_latent_S) : (index) -> !table
  %query_latent_product = util.call @linear(%normal, %query_latent_ids, %query_latent_codes, %query_latent_scales, %query_latent_layout, %query_latent_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %query_latent_sized = tensor.cast %query_latent_product : !rows to tensor<?x32xf32>
  %query_latent = tensor.cast %query_latent_sized : tensor<?x32xf32> to !rows
  %query_normal_gains_sized = util.global.load immutable @layers.0.query_latent_norm : tensor<32xf32>
  %query_normal_gains = tensor.cast %query_normal_gains_sized : tensor<32xf32> to !vector
  %query_normal_epsilon = arith.constant 1.000000000e-06 : f32
  %query_normal = util.call @rms_norm(%query_latent, %query_normal_gains, %query_normal_epsilon) : (!rows, !vector, f32) -> !rows
  %rotary_query_codes_sized = util.global.load immutable @layers.0.rotary_query.codes : tensor<1x2x8x16xi32>
  %rotary_query_codes = tensor.cast %rotary_query_codes_sized : tensor<1x2x8x16xi32> to !codes
  %rotary_query_scales_sized = util.global.load immutable @layers.0.rotary_query.scales : tensor<1x2x1x16xi16>
  %rotary_query_scales = tensor.cast %rotary_query_scales_sized : tensor<1x2x1x16xi16> to !scales
  %rotary_query_layout = arith.constant 1 : index
  %rotary_query_outputs = arith.constant 16 : index
  %rotary_query_S_axis = arith.constant 0 : index
  %rotary_query_S = tensor.dim %query_normal, %rotary_query_S_axis : !rows
  %rotary_query_ids = util.call @single_expert(%rotary_query_S) : (index) -> !table
  %rotary_query_product = util.call @linear(%query_normal, %rotary_query_ids, %rotary_query_codes, %rotary_query_scales, %rotary_query_layout, %rotary_query_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %rotary_query_sized = tensor.cast %rotary_query_product : !rows to tensor<?x16xf32>
  %rotary_query = tensor.cast %rotary_query_sized : tensor<?x16xf32> to !rows
  %rotary_query_heads_count = arith.constant 2 : index
  %rotary_query_heads_width = arith.constant 8 : index
  %rotary_query_heads = tensor.expand_shape %rotary_query [[0], [1, 2]] output_shape [%T, %rotary_query_heads_count, %rotary_query_heads_width] : !rows into !heads
  %rotary_query_turned = util.call @rope(%rotary_query_heads, %cosines, %sines) : (!heads, !rows, !rows) -> !heads
  %rotary_key_codes_sized = util.global.load immutable @layers.0.rotary_key.codes : tensor<1x2x8x16xi32>
  %rotary_key_codes = tensor.cast %rotary_key_codes_sized : tensor<1x2x8x16xi32> to !codes
  %rotary_key_scales_sized = util.global.load immutable @layers.0.rotary_key.scales : tensor<1x2x1x16xi16>
  %rotary_key_scales = tensor.cast %rotary_key_scales_sized : tensor<1x2x1x16xi16> to !scales
  %rotary_key_layout = arith.constant 1 : index
  %rotary_key_outputs = arith.constant 8 : index
  %rotary_key_S_axis = arith.constant 0 : index
  %rotary_key_S = tensor.dim %normal, %rotary_key_S_axis : !rows
  %rotary_key_ids = util.call @single_expert(%rotary_key_S) : (index) -> !table
  %rotary_key_product = util.call @linear(%normal, %rotary_key_ids, %rotary_key_codes, %rotary_key_scales, %rotary_key_layout, %rotary_key_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %rotary_key_sized = tensor.cast %rotary_key_product : !rows to tensor<?x8xf32>
  %rotary_key = tensor.cast %rotary_key_sized : tensor<?x8xf32> to !rows
  %rotary_key_heads_count = arith.constant 1 : index
  %rotary_key_heads_width = arith.constant 8 : index
  %rotary_key_heads = tensor.expand_shape %rotary_key [[0], [1, 2]] output_shape [%T, %rotary_key_heads_count, %rotary_key_heads_width] : !rows into !heads
  %rotary_key_turned = util.call @rope(%rotary_key_heads, %cosines, %sines) : (!heads, !rows, !rows) -> !heads
  %query_codes_sized = util.global.load immutable @layers.0.query.codes : tensor<1x4x8x16xi32>
  %query_codes = tensor.cast %query_codes_sized : tensor<1x4x8x16xi32> to !codes
  %query_scales_sized = util.global.load immutable @layers.0.query.scales : tensor<1x4x1x16xi16>
  %query_scales = tensor.cast %query_scales_sized : tensor<1x4x1x16xi16> to !scales
  %query_layout = arith.constant 1 : index
  %query_outputs = arith.constant 64 : index
  %query_S_axis = arith.constant 0 : index
  %query_S = tensor.dim %query_normal, %query_S_axis : !rows
  %query_ids = util.call @single_expert(%query_S) : (index) -> !table
  %query_product = util.call @linear(%query_normal, %query_ids, %query_codes, %query_scales, %query_layout, %query_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %query_sized = tensor.cast %query_product : !rows to tensor<?x64xf32>
  %query = tensor.cast %query_sized : tensor<?x64xf32> to !rows
  %query_heads_count = arith.constant 2 : index
  %query_heads_width = arith.constant 32 : index
  %query_heads = tensor.expand_shape %query [[0], [1, 2]] output_shape [%T, %query_heads_count, %query_heads_width] : !rows into !heads
  %absorbed_sorted = util.call @swap_outer_axes(%query_heads) : (!heads) -> !heads
  %absorbed_rows = tensor.collapse_shape %absorbed_sorted [[0, 1], [2]] : !heads into !rows
  %absorbed_each_codes_sized = util.global.load immutable @layers.0.key.codes : tensor<2x2x8x16xi32>
  %absorbed_each_codes = tensor.cast %absorbed_each_codes_sized : tensor<2x2x8x16xi32> to !codes
  %absorbed_each_scales_sized = util.global.load immutable @layers.0.key.scales : tensor<2x2x1x16xi16>
  %absorbed_each_scales = tensor.cast %absorbed_each_scales_sized : tensor<2x2x1x16xi16> to !scales
  %absorbed_each_layout = arith.constant 1 : index
  %absorbed_each_outputs = arith.constant 32 : index
  %absorbed_each_S_axis = arith.constant 0 : index
  %absorbed_each_S = tensor.dim %absorbed_rows, %absorbed_each_S_axis : !rows
  %absorbed_each_E = arith.constant 2 : index
  %absorbed_each_ids = util.call @equal_shares(%absorbed_each_S, %absorbed_each_E) : (index, index) -> !table
  %absorbed_each_product = util.call @linear(%absorbed_rows, %absorbed_each_ids, %absorbed_each_codes, %absorbed_each_scales, %absorbed_each_layout, %absorbed_each_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %absorbed_each_sized = tensor.cast %absorbed_each_product : !rows to tensor<?x32xf32>
  %absorbed_each = tensor.cast %absorbed_each_sized : tensor<?x32xf32> to !rows
  %absorbed_stack = tensor.expand_shape %absorbed_each [[0, 1], [2]]
      output_shape [%absorbed_each_E, %T, %absorbed_each_outputs] : !rows into !heads
  %absorbed = util.call @swap_outer_axes(%absorbed_stack) : (!heads) -> !heads
  %latent_codes_sized = util.global.load immutable @layers.0.latent.codes : tensor<1x2x8x16xi32>
  %latent_codes = tensor.cast %latent_codes_sized : tensor<1x2x8x16xi32> to !codes
  %latent_scales_sized = util.global.load immutable @layers.0.latent.scales : tensor<1x2x1x16xi16>
  %latent_scales = tensor.cast %latent_scales_sized : tensor<1x2x1x16xi16> to !scales
  %latent_layout = arith.constant 1 : index
  %latent_outputs = arith.constant 32 : index
  %latent_S_axis = arith.constant 0 : index
  %latent_S = tensor.dim %normal, %latent_S_axis : !rows
  %latent_ids = util.call @single_expert(%latent_S) : (index) -> !table
  %latent_product = util.call @linear(%normal, %latent_ids, %latent_codes, %latent_scales, %latent_layout, %latent_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %latent_sized = tensor.cast %latent_product : !rows to tensor<?x32xf32>
  %latent = tensor.cast %latent_sized : tensor<?x32xf32> to !rows
  %latent_normal_gains_sized = util.global.load immutable @layers.0.latent_norm : tensor<32xf32>
  %latent_normal_gains = tensor.cast %latent_normal_gains_sized : tensor<32xf32> to !vector
  %latent_normal_epsilon = arith.constant 1.000000000e-06 : f32
  %latent_normal = util.call @rms_norm(%latent, %latent_normal_gains, %latent_normal_epsilon) : (!rows, !vector, f32) -> !rows
  %new_values_count = arith.constant 1 : index
  %new_values_width = arith.constant 32 : index
  %new_values = tensor.expand_shape %latent_normal [[0], [1, 2]] output_shape [%T, %new_values_count, %new_values_width] : !rows into !heads
  %queries = util.call @join_channels(%absorbed, %rotary_query_turned) : (!heads, !heads) -> !heads
  %new_keys = util.call @join_channels(%new_values, %rotary_key_turned) : (!heads, !heads) -> !heads
  %next_pages = util.call @store(%pages, %bits, %new_keys, %new_values, %layer, %sequences, %positions, %tables)
      : (!pages, index, !heads, !heads, index, !integers, !integers, !table) -> !pages
  %scale = arith.constant 2.156483401e-01 : f32
  %V = arith.constant 32 : index
  %unsized, %lse = util.call @attend(%queries, %next_pages, %bits, %layer, %sequences, %positions, %tables, %scale, %V)
      : (!heads, !pages, index, index, !integers, !integers, !table, f32, index) -> (!heads, !rows)
  %sized = tensor.cast %unsized : !heads to tensor<?x2x32xf32>
  %attended = tensor.cast %sized : tensor<?x2x32xf32> to !heads
  %expanded_sorted = util.call @swap_outer_axes(%attended) : (!heads) -> !heads
  %expanded_rows = tensor.collapse_shape %expanded_sorted [[0, 1], [2]] : !heads into !rows
  %expanded_each_codes_sized = util.global.load immutable @layers.0.value.codes : tensor<2x2x8x16xi32>
  %expanded_each_codes = tensor.cast %expanded_each_codes_sized : tensor<2x2x8x16xi32> to !codes
  %expanded_each_scales_sized = util.global.load immutable @layers.0.value.scales : tensor<2x2x1x16xi16>
  %expanded_each_scales = tensor.cast %expanded_each_scales_sized : tensor<2x2x1x16xi16> to !scales
  %expanded_each_layout = arith.constant 1 : index
  %expanded_each_outputs = arith.constant 16 : index
  %expanded_each_S_axis = arith.constant 0 : index
  %expanded_each_S = tensor.dim %expanded_rows, %expanded_each_S_axis : !rows
  %expanded_each_E = arith.constant 2 : index
  %expanded_each_ids = util.call @equal_shares(%expanded_each_S, %expanded_each_E) : (index, index) -> !table
  %expanded_each_product = util.call @linear(%expanded_rows, %expanded_each_ids, %expanded_each_codes, %expanded_each_scales, %expanded_each_layout, %expanded_each_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %expanded_each_sized = tensor.cast %expanded_each_product : !rows to tensor<?x16xf32>
  %expanded_each = tensor.cast %expanded_each_sized : tensor<?x16xf32> to !rows
  %expanded_stack = tensor.expand_shape %expanded_each [[0, 1], [2]]
      output_shape [%expanded_each_E, %T, %expanded_each_outputs] : !rows into !heads
  %expanded = util.call @swap_outer_axes(%expanded_stack) : (!heads) -> !heads
  %joined = tensor.collapse_shape %expanded [[0], [1, 2]] : !heads into !rows
  %update_codes_sized = util.global.load immutable @layers.0.output.codes : tensor<1x2x8x16xi32>
  %update_codes = tensor.cast %update_codes_sized : tensor<1x2x8x16xi32> to !codes
  %update_scales_sized = util.global.load immutable @layers.0.output.scales : tensor<1x2x1x16xi16>
  %update_scales = tensor.cast %update_scales_sized : tensor<1x2x1x16xi16> to !scales
  %update_layout = arith.constant 1 : index
  %update_outputs = arith.constant 32 : index
  %update_S_axis = arith.constant 0 : index
  %update_S = tensor.dim %joined, %update_S_axis : !rows
  %update_ids = util.call @single_expert(%update_S) : (index) -> !table
  %update_product = util.call @linear(%joined, %update_ids, %update_codes, %update_scales, %update_layout, %update_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %update_sized = tensor.cast %update_product : !rows to tensor<?x32xf32>
  %update = tensor.cast %update_sized : tensor<?x32xf32> to !rows
  %y_multiplier = arith.constant 1.000000000e+00 : f32
  %y = util.call @add_residual(%x, %update, %y_multiplier) : (!rows, !rows, f32) -> !rows
  %ffn_input_gains_sized = util.global.load immutable @layers.0.ffn_norm : tensor<32xf32>
  %ffn_input_gains = tensor.cast %ffn_input_gains_sized : tensor<32xf32> to !vector
  %ffn_input_epsilon = arith.constant 1.000000000e-02 : f32
  %ffn_input = util.call @rms_norm(%y, %ffn_input_gains, %ffn_input_epsilon) : (!rows, !vector, f32) -> !rows
  util.return %y, %ffn_input, %next_pages : !rows, !rows, !pages
}
// Adds the MLP that every token takes.
util.func private @dense_0(%x: !rows, %normal: !rows) -> !rows {
  %gate_codes_sized = util.global.load immutable @layers.0.gate.codes : tensor<1x2x8x16xi32>
  %gate_codes = tensor.cast %gate_codes_sized : tensor<1x2x8x16xi32> to !codes
  %gate_scales_sized = util.global.load immutable @layers.0.gate.scales : tensor<1x2x1x16xi16>
  %gate_scales = tensor.cast %gate_scales_sized : tensor<1x2x1x16xi16> to !scales
  %gate_layout = arith.constant 1 : index
  %up_codes_sized = util.global.load immutable @layers.0.up.codes : tensor<1x2x8x16xi32>
  %up_codes = tensor.cast %up_codes_sized : tensor<1x2x8x16xi32> to !codes
  %up_scales_sized = util.global.load immutable @layers.0.up.scales : tensor<1x2x1x16xi16>
  %up_scales = tensor.cast %up_scales_sized : tensor<1x2x1x16xi16> to !scales
  %up_layout = arith.constant 1 : index
  %down_codes_sized = util.global.load immutable @layers.0.down.codes : tensor<1x2x8x16xi32>
  %down_codes = tensor.cast %down_codes_sized : tensor<1x2x8x16xi32> to !codes
  %down_scales_sized = util.global.load immutable @layers.0.down.scales : tensor<1x2x1x16xi16>
  %down_scales = tensor.cast %down_scales_sized : tensor<1x2x1x16xi16> to !scales
  %down_layout = arith.constant 1 : index
  %limit = arith.constant 0x7F800000 : f32  // None.
  %reordered = arith.constant 0 : index
  %update_sum = util.call @mlp(%normal, %gate_codes, %gate_scales, %gate_layout, %up_codes, %up_scales, %up_layout, %down_codes, %down_scales, %down_layout, %limit, %reordered)
      : (!rows, !codes, !scales, index, !codes, !scales, index, !codes, !scales, index, f32, index) -> !rows
  %update_sized = tensor.cast %update_sum : !rows to tensor<?x32xf32>
  %update = tensor.cast %update_sized : tensor<?x32xf32> to !rows
  %y_multiplier = arith.constant 1.000000000e+00 : f32
  %y = util.call @add_residual(%x, %update, %y_multiplier) : (!rows, !rows, f32) -> !rows
  util.return %y : !rows
}
util.func private @attention_1(%x: !rows, %cosines: !rows, %sines: !rows, %pages: !pages, %bits: index,
    %layer: index, %sequences: !integers, %positions: !integers, %tables: !table) -> (!rows, !rows, !pages) {
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %normal_gains_sized = util.global.load immutable @layers.1.attention_norm : tensor<32xf32>
  %normal_gains = tensor.cast %normal_gains_sized : tensor<32xf32> to !vector
  %normal_epsilon = arith.constant 1.000000000e-02 : f32
  %normal = util.call @rms_norm(%x, %normal_gains, %normal_epsilon) : (!rows, !vector, f32) -> !rows
  %query_latent_codes_sized = util.global.load immutable @layers.1.query_latent.codes : tensor<1x2x8x16xi32>
  %query_latent_codes = tensor.cast %query_latent_codes_sized : tensor<1x2x8x16xi32> to !codes
  %query_latent_scales_sized = util.global.load immutable @layers.1.query_latent.scales : tensor<1x2x1x16xi16>
  %query_latent_scales = tensor.cast %query_latent_scales_sized : tensor<1x2x1x16xi16> to !scales
  %query_latent_layout = arith.constant 1 : index
  %query_latent_outputs = arith.constant 32 : index
  %query_latent_S_axis = arith.constant 0 : index
  %query_latent_S = tensor.dim %normal, %query_latent_S_axis : !rows
  %query_latent_ids = util.call @single_expert(%query_latent_S) : (index) -> !table
  %query_latent_product = util.call @linear(%normal, %query_latent_ids, %query_latent_codes, %query_latent_scales, %query_latent_layout, %query_latent_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %query_latent_sized = tensor.cast %query_latent_product : !rows to tensor<?x32xf32>
  %query_latent = tensor.cast %query_latent_sized : tensor<?x32xf32> to !rows
  %query_normal_gains_sized = util.global.load immutable @layers.1.query_latent_norm : tensor<32xf32>
  %query_normal_gains = tensor.cast %query_normal_gains_sized : tensor<32xf32> to !vector
  %query_normal_epsilon = arith.constant 1.000000000e-06 : f32
  %query_normal = util.call @rms_norm(%query_latent, %query_normal_gains, %query_normal_epsilon) : (!rows, !vector, f32) -> !rows
  %rotary_query_codes_sized = util.global.load immutable @layers.1.rotary_query.codes : tensor<1x2x8x16xi32>
  %rotary_query_codes = tensor.cast %rotary_query_codes_sized : tensor<1x2x8x16xi32> to !codes
  %rotary_query_scales_sized = util.global.load immutable @layers.1.rotary_query.scales : tensor<1x2x1x16xi16>
  %rotary_query_scales = tensor.cast %rotary_query_scales_sized : tensor<1x2x1x16xi16> to !scales
  %rotary_query_layout = arith.constant 1 : index
  %rotary_query_outputs = arith.constant 16 : index
  %rotary_query_S_axis = arith.constant 0 : index
  %rotary_query_S = tensor.dim %query_normal, %rotary_query_S_axis : !rows
  %rotary_query_ids = util.call @single_expert(%rotary_query_S) : (index) -> !table
  %rotary_query_product = util.call @linear(%query_normal, %rotary_query_ids, %rotary_query_codes, %rotary_query_scales, %rotary_query_layout, %rotary_query_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %rotary_query_sized = tensor.cast %rotary_query_product : !rows to tensor<?x16xf32>
  %rotary_query = tensor.cast %rotary_query_sized : tensor<?x16xf32> to !rows
  %rotary_query_heads_count = arith.constant 2 : index
  %rotary_query_heads_width = arith.constant 8 : index
  %rotary_query_heads = tensor.expand_shape %rotary_query [[0], [1, 2]] output_shape [%T, %rotary_query_heads_count, %rotary_query_heads_width] : !rows into !heads
  %rotary_query_turned = util.call @rope(%rotary_query_heads, %cosines, %sines) : (!heads, !rows, !rows) -> !heads
  %rotary_key_codes_sized = util.global.load immutable @layers.1.rotary_key.codes : tensor<1x2x8x16xi32>
  %rotary_key_codes = tensor.cast %rotary_key_codes_sized : tensor<1x2x8x16xi32> to !codes
  %rotary_key_scales_sized = util.global.load immutable @layers.1.rotary_key.scales : tensor<1x2x1x16xi16>
  %rotary_key_scales = tensor.cast %rotary_key_scales_sized : tensor<1x2x1x16xi16> to !scales
  %rotary_key_layout = arith.constant 1 : index
  %rotary_key_outputs = arith.constant 8 : index
  %rotary_key_S_axis = arith.constant 0 : index
  %rotary_key_S = tensor.dim %normal, %rotary_key_S_axis : !rows
  %rotary_key_ids = util.call @single_expert(%rotary_key_S) : (index) -> !table
  %rotary_key_product = util.call @linear(%normal, %rotary_key_ids, %rotary_key_codes, %rotary_key_scales, %rotary_key_layout, %rotary_key_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %rotary_key_sized = tensor.cast %rotary_key_product : !rows to tensor<?x8xf32>
  %rotary_key = tensor.cast %rotary_key_sized : tensor<?x8xf32> to !rows
  %rotary_key_heads_count = arith.constant 1 : index
  %rotary_key_heads_width = arith.constant 8 : index
  %rotary_key_heads = tensor.expand_shape %rotary_key [[0], [1, 2]] output_shape [%T, %rotary_key_heads_count, %rotary_key_heads_width] : !rows into !heads
  %rotary_key_turned = util.call @rope(%rotary_key_heads, %cosines, %sines) : (!heads, !rows, !rows) -> !heads
  %query_codes_sized = util.global.load immutable @layers.1.query.codes : tensor<1x4x8x16xi32>
  %query_codes = tensor.cast %query_codes_sized : tensor<1x4x8x16xi32> to !codes
  %query_scales_sized = util.global.load immutable @layers.1.query.scales : tensor<1x4x1x16xi16>
  %query_scales = tensor.cast %query_scales_sized : tensor<1x4x1x16xi16> to !scales
  %query_layout = arith.constant 1 : index
  %query_outputs = arith.constant 64 : index
  %query_S_axis = arith.constant 0 : index
  %query_S = tensor.dim %query_normal, %query_S_axis : !rows
  %query_ids = util.call @single_expert(%query_S) : (index) -> !table
  %query_product = util.call @linear(%query_normal, %query_ids, %query_codes, %query_scales, %query_layout, %query_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %query_sized = tensor.cast %query_product : !rows to tensor<?x64xf32>
  %query = tensor.cast %query_sized : tensor<?x64xf32> to !rows
  %query_heads_count = arith.constant 2 : index
  %query_heads_width = arith.constant 32 : index
  %query_heads = tensor.expand_shape %query [[0], [1, 2]] output_shape [%T, %query_heads_count, %query_heads_width] : !rows into !heads
  %absorbed_sorted = util.call @swap_outer_axes(%query_heads) : (!heads) -> !heads
  %absorbed_rows = tensor.collapse_shape %absorbed_sorted [[0, 1], [2]] : !heads into !rows
  %absorbed_each_codes_sized = util.global.load immutable @layers.1.key.codes : tensor<2x2x8x16xi32>
  %absorbed_each_codes = tensor.cast %absorbed_each_codes_sized : tensor<2x2x8x16xi32> to !codes
  %absorbed_each_scales_sized = util.global.load immutable @layers.1.key.scales : tensor<2x2x1x16xi16>
  %absorbed_each_scales = tensor.cast %absorbed_each_scales_sized : tensor<2x2x1x16xi16> to !scales
  %absorbed_each_layout = arith.constant 1 : index
  %absorbed_each_outputs = arith.constant 32 : index
  %absorbed_each_S_axis = arith.constant 0 : index
  %absorbed_each_S = tensor.dim %absorbed_rows, %absorbed_each_S_axis : !rows
  %absorbed_each_E = arith.constant 2 : index
  %absorbed_each_ids = util.call @equal_shares(%absorbed_each_S, %absorbed_each_E) : (index, index) -> !table
  %absorbed_each_product = util.call @linear(%absorbed_rows, %absorbed_each_ids, %absorbed_each_codes, %absorbed_each_scales, %absorbed_each_layout, %absorbed_each_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %absorbed_each_sized = tensor.cast %absorbed_each_product : !rows to tensor<?x32xf32>
  %absorbed_each = tensor.cast %absorbed_each_sized : tensor<?x32xf32> to !rows
  %absorbed_stack = tensor.expand_shape %absorbed_each [[0, 1], [2]]
      output_shape [%absorbed_each_E, %T, %absorbed_each_outputs] : !rows into !heads
  %absorbed = util.call @swap_outer_axes(%absorbed_stack) : (!heads) -> !heads
  %latent_codes_sized = util.global.load immutable @layers.1.latent.codes : tensor<1x2x8x16xi32>
  %latent_codes = tensor.cast %latent_codes_sized : tensor<1x2x8x16xi32> to !codes
  %latent_scales_sized = util.global.load immutable @layers.1.latent.scales : tensor<1x2x1x16xi16>
  %latent_scales = tensor.cast %latent_scales_sized : tensor<1x2x1x16xi16> to !scales
  %latent_layout = arith.constant 1 : index
  %latent_outputs = arith.constant 32 : index
  %latent_S_axis = arith.constant 0 : index
  %latent_S = tensor.dim %normal, %latent_S_axis : !rows
  %latent_ids = util.call @single_expert(%latent_S) : (index) -> !table
  %latent_product = util.call @linear(%normal, %latent_ids, %latent_codes, %latent_scales, %latent_layout, %latent_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %latent_sized = tensor.cast %latent_product : !rows to tensor<?x32xf32>
  %latent = tensor.cast %latent_sized : tensor<?x32xf32> to !rows
  %latent_normal_gains_sized = util.global.load immutable @layers.1.latent_norm : tensor<32xf32>
  %latent_normal_gains = tensor.cast %latent_normal_gains_sized : tensor<32xf32> to !vector
  %latent_normal_epsilon = arith.constant 1.000000000e-06 : f32
  %latent_normal = util.call @rms_norm(%latent, %latent_normal_gains, %latent_normal_epsilon) : (!rows, !vector, f32) -> !rows
  %new_values_count = arith.constant 1 : index
  %new_values_width = arith.constant 32 : index
  %new_values = tensor.expand_shape %latent_normal [[0], [1, 2]] output_shape [%T, %new_values_count, %new_values_width] : !rows into !heads
  %queries = util.call @join_channels(%absorbed, %rotary_query_turned) : (!heads, !heads) -> !heads
  %new_keys = util.call @join_channels(%new_values, %rotary_key_turned) : (!heads, !heads) -> !heads
  %next_pages = util.call @store(%pages, %bits, %new_keys, %new_values, %layer, %sequences, %positions, %tables)
      : (!pages, index, !heads, !heads, index, !integers, !integers, !table) -> !pages
  %scale = arith.constant 2.156483401e-01 : f32
  %V = arith.constant 32 : index
  %unsized, %lse = util.call @attend(%queries, %next_pages, %bits, %layer, %sequences, %positions, %tables, %scale, %V)
      : (!heads, !pages, index, index, !integers, !integers, !table, f32, index) -> (!heads, !rows)
  %sized = tensor.cast %unsized : !heads to tensor<?x2x32xf32>
  %attended = tensor.cast %sized : tensor<?x2x32xf32> to !heads
  %expanded_sorted = util.call @swap_outer_axes(%attended) : (!heads) -> !heads
  %expanded_rows = tensor.collapse_shape %expanded_sorted [[0, 1], [2]] : !heads into !rows
  %expanded_each_codes_sized = util.global.load immutable @layers.1.value.codes : tensor<2x2x8x16xi32>
  %expanded_each_codes = tensor.cast %expanded_each_codes_sized : tensor<2x2x8x16xi32> to !codes
  %expanded_each_scales_sized = util.global.load immutable @layers.1.value.scales : tensor<2x2x1x16xi16>
  %expanded_each_scales = tensor.cast %expanded_each_scales_sized : tensor<2x2x1x16xi16> to !scales
  %expanded_each_layout = arith.constant 1 : index
  %expanded_each_outputs = arith.constant 16 : index
  %expanded_each_S_axis = arith.constant 0 : index
  %expanded_each_S = tensor.dim %expanded_rows, %expanded_each_S_axis : !rows
  %expanded_each_E = arith.constant 2 : index
  %expanded_each_ids = util.call @equal_shares(%expanded_each_S, %expanded_each_E) : (index, index) -> !table
  %expanded_each_product = util.call @linear(%expanded_rows, %expanded_each_ids, %expanded_each_codes, %expanded_each_scales, %expanded_each_layout, %expanded_each_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %expanded_each_sized = tensor.cast %expanded_each_product : !rows to tensor<?x16xf32>
  %expanded_each = tensor.cast %expanded_each_sized : tensor<?x16xf32> to !rows
  %expanded_stack = tensor.expand_shape %expanded_each [[0, 1], [2]]
      output_shape [%expanded_each_E, %T, %expanded_each_outputs] : !rows into !heads
  %expanded = util.call @swap_outer_axes(%expanded_stack) : (!heads) -> !heads
  %joined = tensor.collapse_shape %expanded [[0], [1, 2]] : !heads into !rows
  %update_codes_sized = util.global.load immutable @layers.1.output.codes : tensor<1x2x8x16xi32>
  %update_codes = tensor.cast %update_codes_sized : tensor<1x2x8x16xi32> to !codes
  %update_scales_sized = util.global.load immutable @layers.1.output.scales : tensor<1x2x1x16xi16>
  %update_scales = tensor.cast %update_scales_sized : tensor<1x2x1x16xi16> to !scales
  %update_layout = arith.constant 1 : index
  %update_outputs = arith.constant 32 : index
  %update_S_axis = arith.constant 0 : index
  %update_S = tensor.dim %joined, %update_S_axis : !rows
  %update_ids = util.call @single_expert(%update_S) : (index) -> !table
  %update_product = util.call @linear(%joined, %update_ids, %update_codes, %update_scales, %update_layout, %update_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %update_sized = tensor.cast %update_product : !rows to tensor<?x32xf32>
  %update = tensor.cast %update_sized : tensor<?x32xf32> to !rows
  %y_multiplier = arith.constant 1.000000000e+00 : f32
  %y = util.call @add_residual(%x, %update, %y_multiplier) : (!rows, !rows, f32) -> !rows
  %ffn_input_gains_sized = util.global.load immutable @layers.1.ffn_norm : tensor<32xf32>
  %ffn_input_gains = tensor.cast %ffn_input_gains_sized : tensor<32xf32> to !vector
  %ffn_input_epsilon = arith.constant 1.000000000e-02 : f32
  %ffn_input = util.call @rms_norm(%y, %ffn_input_gains, %ffn_input_epsilon) : (!rows, !vector, f32) -> !rows
  util.return %y, %ffn_input, %next_pages : !rows, !rows, !pages
}
// Adds the MLP that every token takes.
util.func private @dense_1(%x: !rows, %normal: !rows) -> !rows {
  %gate_codes_sized = util.global.load immutable @layers.1.shared_gate.codes : tensor<1x2x8x16xi32>
  %gate_codes = tensor.cast %gate_codes_sized : tensor<1x2x8x16xi32> to !codes
  %gate_scales_sized = util.global.load immutable @layers.1.shared_gate.scales : tensor<1x2x1x16xi16>
  %gate_scales = tensor.cast %gate_scales_sized : tensor<1x2x1x16xi16> to !scales
  %gate_layout = arith.constant 1 : index
  %up_codes_sized = util.global.load immutable @layers.1.shared_up.codes : tensor<1x2x8x16xi32>
  %up_codes = tensor.cast %up_codes_sized : tensor<1x2x8x16xi32> to !codes
  %up_scales_sized = util.global.load immutable @layers.1.shared_up.scales : tensor<1x2x1x16xi16>
  %up_scales = tensor.cast %up_scales_sized : tensor<1x2x1x16xi16> to !scales
  %up_layout = arith.constant 1 : index
  %down_codes_sized = util.global.load immutable @layers.1.shared_down.codes : tensor<1x2x8x16xi32>
  %down_codes = tensor.cast %down_codes_sized : tensor<1x2x8x16xi32> to !codes
  %down_scales_sized = util.global.load immutable @layers.1.shared_down.scales : tensor<1x2x1x16xi16>
  %down_scales = tensor.cast %down_scales_sized : tensor<1x2x1x16xi16> to !scales
  %down_layout = arith.constant 1 : index
  %limit = arith.constant 0x7F800000 : f32  // None.
  %reordered = arith.constant 0 : index
  %update_sum = util.call @mlp(%normal, %gate_codes, %gate_scales, %gate_layout, %up_codes, %up_scales, %up_layout, %down_codes, %down_scales, %down_layout, %limit, %reordered)
      : (!rows, !codes, !scales, index, !codes, !scales, index, !codes, !scales, index, f32, index) -> !rows
  %update_sized = tensor.cast %update_sum : !rows to tensor<?x32xf32>
  %update = tensor.cast %update_sized : tensor<?x32xf32> to !rows
  %y_multiplier = arith.constant 1.000000000e+00 : f32
  %y = util.call @add_residual(%x, %update, %y_multiplier) : (!rows, !rows, f32) -> !rows
  util.return %y : !rows
}
util.func private @route_1(%normal: !rows) -> (!table, !rows) {
  %logits_codes_sized = util.global.load immutable @layers.1.router.codes : tensor<1x2x32x16xi32>
  %logits_codes = tensor.cast %logits_codes_sized : tensor<1x2x32x16xi32> to !codes
  %logits_scales_sized = util.global.load immutable @layers.1.router.scales : tensor<1x1x1x16xi16>
  %logits_scales = tensor.cast %logits_scales_sized : tensor<1x1x1x16xi16> to !scales
  %logits_layout = arith.constant 4 : index
  %logits_outputs = arith.constant 4 : index
  %logits_S_axis = arith.constant 0 : index
  %logits_S = tensor.dim %normal, %logits_S_axis : !rows
  %logits_ids = util.call @single_expert(%logits_S) : (index) -> !table
  %logits_product = util.call @linear(%normal, %logits_ids, %logits_codes, %logits_scales, %logits_layout, %logits_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %logits_sized = tensor.cast %logits_product : !rows to tensor<?x4xf32>
  %logits = tensor.cast %logits_sized : tensor<?x4xf32> to !rows
  %k = arith.constant 2 : index
  %renormalize = arith.constant true
  %bias_sized = util.global.load immutable @layers.1.route_bias : tensor<4xf32>
  %bias = tensor.cast %bias_sized : tensor<4xf32> to !vector
  %scores, %steered = util.call @sigmoid_scores(%logits, %bias) : (!rows, !vector) -> (!rows, !rows)
  %groups = arith.constant 2 : index
  %chosen = arith.constant 1 : index
  %allowed = util.call @keep_best_groups(%steered, %groups, %chosen) : (!rows, index, index) -> !rows
  %ranks = util.call @rank(%allowed) : (!rows) -> !ranks
  %ids, %picked = util.call @pick(%ranks, %scores, %k) : (!ranks, !rows, index) -> (!table, !rows)
  %scale = arith.constant 2.200000000e+00 : f32
  %weights = util.call @scale_routes(%picked, %renormalize, %scale) : (!rows, i1, f32) -> !rows
  util.return %ids, %weights : !table, !rows
}
util.func private @experts_1(%normal: !rows, %ids: !table, %weights: !rows) -> !rows {
  %gate_codes_sized = util.global.load immutable @layers.1.gate.codes : tensor<4x2x8x16xi32>
  %gate_codes = tensor.cast %gate_codes_sized : tensor<4x2x8x16xi32> to !codes
  %gate_scales_sized = util.global.load immutable @layers.1.gate.scales : tensor<4x2x1x16xi16>
  %gate_scales = tensor.cast %gate_scales_sized : tensor<4x2x1x16xi16> to !scales
  %gate_layout = arith.constant 1 : index
  %up_codes_sized = util.global.load immutable @layers.1.up.codes : tensor<4x2x8x16xi32>
  %up_codes = tensor.cast %up_codes_sized : tensor<4x2x8x16xi32> to !codes
  %up_scales_sized = util.global.load immutable @layers.1.up.scales : tensor<4x2x1x16xi16>
  %up_scales = tensor.cast %up_scales_sized : tensor<4x2x1x16xi16> to !scales
  %up_layout = arith.constant 1 : index
  %down_codes_sized = util.global.load immutable @layers.1.down.codes : tensor<4x2x8x16xi32>
  %down_codes = tensor.cast %down_codes_sized : tensor<4x2x8x16xi32> to !codes
  %down_scales_sized = util.global.load immutable @layers.1.down.scales : tensor<4x2x1x16xi16>
  %down_scales = tensor.cast %down_scales_sized : tensor<4x2x1x16xi16> to !scales
  %down_layout = arith.constant 1 : index
  %limit = arith.constant 0x7F800000 : f32  // None.
  %reordered = arith.constant 0 : index
  %update_sum = util.call @moe(%normal, %ids, %weights, %gate_codes, %gate_scales, %gate_layout, %up_codes, %up_scales, %up_layout, %down_codes, %down_scales, %down_layout, %limit, %reordered)
      : (!rows, !table, !rows, !codes, !scales, index, !codes, !scales, index, !codes, !scales, index, f32, index) -> !rows
  %update_sized = tensor.cast %update_sum : !rows to tensor<?x32xf32>
  %update = tensor.cast %update_sized : tensor<?x32xf32> to !rows
  util.return %update : !rows
}
// The logits of the rows named by %picks.
util.func private @predict(%x: !rows, %picks: !integers) -> tensor<?x259xf32> {
  %c1 = arith.constant 1 : index
  %T_axis = arith.constant 0 : index
  %T = tensor.dim %x, %T_axis : !rows
  %H_axis = arith.constant 1 : index
  %H = tensor.dim %x, %H_axis : !rows
  %P_axis = arith.constant 0 : index
  %P = tensor.dim %picks, %P_axis : !integers
  %last_row = arith.subi %T, %c1 : index
  %picked_empty = tensor.empty(%P, %H) : !rows
  %picked = linalg.generic {indexing_maps = [affine_map<(p, h) -> (p)>, affine_map<(p, h) -> (p, h)>], iterator_types = ["parallel", "parallel"]} ins(%picks : !integers) outs(%picked_empty : !rows) {
  ^bb0(%pick: i64, %unused: f32):
  %row_unchecked = arith.index_cast %pick : i64 to index
  %row = arith.minui %row_unchecked, %last_row : index
    %column = linalg.index 1 : index
    %value = tensor.extract %x[%row, %column] : !rows
    linalg.yield %value : f32
  } -> !rows
  %normal_gains_sized = util.global.load immutable @final_norm : tensor<32xf32>
  %normal_gains = tensor.cast %normal_gains_sized : tensor<32xf32> to !vector
  %normal_epsilon = arith.constant 1.000000000e-02 : f32
  %normal = util.call @rms_norm(%picked, %normal_gains, %normal_epsilon) : (!rows, !vector, f32) -> !rows
  %scores_codes_sized = util.global.load immutable @embedding.codes : tensor<1x18x8x16xi32>
  %scores_codes = tensor.cast %scores_codes_sized : tensor<1x18x8x16xi32> to !codes
  %scores_scales_sized = util.global.load immutable @embedding.scales : tensor<1x18x1x16xi16>
  %scores_scales = tensor.cast %scores_scales_sized : tensor<1x18x1x16xi16> to !scales
  %scores_layout = arith.constant 1 : index
  %scores_outputs = arith.constant 259 : index
  %scores_S_axis = arith.constant 0 : index
  %scores_S = tensor.dim %normal, %scores_S_axis : !rows
  %scores_ids = util.call @single_expert(%scores_S) : (index) -> !table
  %scores_product = util.call @linear(%normal, %scores_ids, %scores_codes, %scores_scales, %scores_layout, %scores_outputs)
      : (!rows, !table, !codes, !scales, index, index) -> !rows
  %scores_sized = tensor.cast %scores_product : !rows to tensor<?x259xf32>
  %scores = tensor.cast %scores_sized : tensor<?x259xf32> to !rows
  %divisor = arith.constant 1.000000000e+00 : f32
  %empty = tensor.empty(%P) : tensor<?x259xf32>
  %logits = linalg.map ins(%scores_sized : tensor<?x259xf32>) outs(%empty : tensor<?x259xf32>) (%score: f32, %unused: f32) {
    %logit = arith.divf %score, %divisor : f32
    linalg.yield %logit : f32
  }
  util.return %logits : tensor<?x259xf32>
}
// Runs a packed batch of tokens, adds them to the cache, and gives the logits of the picked rows.
util.func public @step(%tokens: !integers, %sequences: !integers, %positions: !integers, %tables: !table, %picks: !integers,
    %pages: tensor<2x?x1x?xi16> {iree.abi.output = 0 : index}, %bits: index, %out: tensor<?x259xf32> {iree.abi.output = 1 : index}, %scratch: !hal.buffer_view {iree.abi.transients}) -> (tensor<2x?x1x?xi16>, tensor<?x259xf32>) {
  // Opaque numbers let the layers share their code. They come first, since each would end a command buffer.
  %layer_0 = util.unfoldable_constant 0 : index
  %layer_1 = util.unfoldable_constant 1 : index
  %table_codes_sized = util.global.load immutable @embedding.codes : tensor<1x18x8x16xi32>
  %table_codes = tensor.cast %table_codes_sized : tensor<1x18x8x16xi32> to !codes
  %table_scales_sized = util.global.load immutable @embedding.scales : tensor<1x18x1x16xi16>
  %table_scales = tensor.cast %table_scales_sized : tensor<1x18x1x16xi16> to !scales
  %table_layout = arith.constant 1 : index
  %multiplier = arith.constant 1.000000000e+00 : f32
  %H = arith.constant 32 : index
  %x_0 = util.call @embed(%tokens, %table_codes, %table_scales, %H, %multiplier) : (!integers, !codes, !scales, index, f32) -> !rows
  %pages_0 = tensor.cast %pages : tensor<2x?x1x?xi16> to !pages
  %frequencies_sized = arith.constant dense<[1.59154943091895346e-01, 1.54375613621582156e-02, 4.57538291858973088e-04, 8.13630923717191198e-05]> : tensor<4xf64>
  %frequencies = tensor.cast %frequencies_sized : tensor<4xf64> to !frequencies
  %gain = arith.constant 1.123195091e+00 : f32
  %cosines, %sines = util.call @rope_angles(%positions, %frequencies, %gain) : (!integers, !frequencies, f32) -> (!rows, !rows)
  %attended_0, %normal_0, %pages_1 = util.call @attention_0(
      %x_0, %cosines, %sines, %pages_0, %bits, %layer_0, %sequences, %positions, %tables)
      : (!rows, !rows, !rows, !pages, index, index, !integers, !integers, !table) -> (!rows, !rows, !pages)
  %x_1 = util.call @dense_0(%attended_0, %normal_0) : (!rows, !rows) -> !rows
  %attended_1, %normal_1, %pages_2 = util.call @attention_1(
      %x_1, %cosines, %sines, %pages_1, %bits, %layer_1, %sequences, %positions, %tables)
      : (!rows, !rows, !rows, !pages, index, index, !integers, !integers, !table) -> (!rows, !rows, !pages)
  %carried_1 = util.call @dense_1(%attended_1, %normal_1) : (!rows, !rows) -> !rows
  %ids_1, %weights_1 = util.call @route_1(%normal_1) : (!rows) -> (!table, !rows)
  %update_1 = util.call @experts_1(%normal_1, %ids_1, %weights_1) : (!rows, !table, !rows) -> !rows
  %x_2_multiplier = arith.constant 1.000000000e+00 : f32
  %x_2 = util.call @add_residual(%carried_1, %update_1, %x_2_multiplier) : (!rows, !rows, f32) -> !rows
  %last_pages = tensor.cast %pages_2 : !pages to tensor<2x?x1x?xi16>
  %logits = util.call @predict(%x_2, %picks) : (!rows, !integers) -> tensor<?x259xf32>
  util.return %last_pages, %logits : tensor<2x?x1x?xi16>, tensor<?x259xf32>
}
