{% import "common/macros.mlir" as m %}
// Chooses the next token from one row of logits. Top-k and top-p search for a cutoff, so nothing is sorted.
{% include "common/types.mlir" %}
{% include "tiled/routing.mlir" %}
!scalar = tensor<f32>
!token = tensor<i64>

// The index of the largest score; the lowest wins a tie. Scores compete with their negated index below them.
// It is -1 if any score is NaN, or if the largest is infinite.
util.func private @argmax(%scores: !vector) -> !token {
  %infinity = arith.constant 0x7F800000 : f32
  %c32 = arith.constant 32 : i64
  %index_bits = arith.constant 0xFFFFFFFF : i64
  {{ m.filled("%none", -(2 ** 63), "i64", "!token") }}
  %winner = linalg.generic {{ loops("v->") }} ins(%scores : !vector) outs(%none : !token) {
  ^bb0(%score: f32, %best: i64):
    %is_nan = arith.cmpf uno, %score, %score : f32
    %ordered = arith.select %is_nan, %infinity, %score : f32
    {{ m.sort_key("%key", "%ordered") }}
    %position = linalg.index 0 : index
    %id = arith.index_cast %position : index to i64
    %wide = arith.extsi %key : i32 to i64
    %high = arith.shli %wide, %c32 : i64
    %low = arith.xori %id, %index_bits : i64
    %entry = arith.ori %high, %low : i64
    %next = arith.maxsi %entry, %best : i64
    linalg.yield %next : i64
  } -> !token
  %token = linalg.map ins(%winner : !token) outs(%none_empty : !token) (%entry: i64, %unused: i64) {
    %low = arith.andi %entry, %index_bits : i64
    %id = arith.xori %low, %index_bits : i64
    %key = arith.shrsi %entry, %c32 : i64
    %magnitude = math.absi %key : i64
    %infinite_key = arith.constant 0x7F800000 : i64
    %is_finite = arith.cmpi slt, %magnitude, %infinite_key : i64
    %no_token = arith.constant -1 : i64
    %result = arith.select %is_finite, %id, %no_token : i64
    linalg.yield %result : i64
  }
  util.return %token : !token
}

// (logits - max(logits)) / temperature
util.func private @temper(%logits: !vector, %temperature: f32) -> !vector {
  {{ m.sizes("%logits", "!vector", "V") }}
  {{ m.filled("%lowest", "0xFF800000", "f32", "!scalar") }}
  %peak = linalg.reduce { arith.maximumf } ins(%logits : !vector) outs(%lowest : !scalar) dimensions = [0]
  %empty = tensor.empty(%V) : !vector
  %scores = linalg.generic {{ loops("v,->v") }} ins(%logits, %peak : !vector, !scalar) outs(%empty : !vector) {
  ^bb0(%logit: f32, %largest: f32, %unused: f32):
    %gap = arith.subf %logit, %largest : f32
    %score = arith.divf %gap, %temperature : f32
    linalg.yield %score : f32
  } -> !vector
  util.return %scores : !vector
}

{# Defines %threshold: one of 16 candidates from the sort key %base, 2^%shift apart. #}
{% macro threshold() %}
    %candidate = linalg.index 0 : index
    %digit = arith.index_cast %candidate : index to i32
    %distance = arith.shli %digit, %shift : i32
    %threshold = arith.addi %base, %distance : i32
{% endmacro %}

// Settles four more bits of the highest sort key at or above which the weights still add up to %goal.
util.func private @refine_cutoff(%cutoff: tensor<i32>, %shift: i32, %logits: !vector, %weights: !vector, %goal: !scalar) -> tensor<i32> {
  {{ m.filled("%zeros", "0.0", "f32", "tensor<16xf32>") }}
  %masses = linalg.generic {{ loops("v,v,->c") }}
      ins(%logits, %weights, %cutoff : !vector, !vector, tensor<i32>) outs(%zeros : tensor<16xf32>) {
  ^bb0(%logit: f32, %weight: f32, %base: i32, %mass: f32):
    {{ threshold() }}
    {{ m.sort_key("%key", "%logit") }}
    %kept = arith.cmpi sge, %key, %threshold : i32
    %term = arith.select %kept, %weight, %zeros_value : f32
    %next = arith.addf %mass, %term : f32
    linalg.yield %next : f32
  } -> tensor<16xf32>
  {{ m.filled("%lowest", -(2 ** 31), "i32", "tensor<i32>") }}
  %refined = linalg.generic {{ loops("c,,->") }}
      ins(%masses, %goal, %cutoff : tensor<16xf32>, !scalar, tensor<i32>) outs(%lowest : tensor<i32>) {
  ^bb0(%mass: f32, %needed: f32, %base: i32, %best: i32):
    {{ threshold() }}
    %enough = arith.cmpf oge, %mass, %needed : f32
    %offer = arith.select %enough, %threshold, %base : i32
    %next = arith.maxsi %offer, %best : i32
    linalg.yield %next : i32
  } -> tensor<i32>
  util.return %refined : tensor<i32>
}

// Keeps the highest logits whose weights add up to %goal, and any that tie with them. The rest become -inf.
util.func private @keep_highest(%logits: !vector, %weights: !vector, %goal: !scalar) -> !vector {
  {{ m.sizes("%logits", "!vector", "V") }}
  {{ m.filled("%cutoff_32", -(2 ** 31), "i32", "tensor<i32>") }}
{% for shift in range(28, -1, -4) %}
  %shift_{{ shift }} = util.unfoldable_constant {{ shift }} : i32  // So that the rounds share their code.
{% endfor %}
{% for shift in range(28, -1, -4) %}
  %cutoff_{{ shift }} = util.call @refine_cutoff(%cutoff_{{ shift + 4 }}, %shift_{{ shift }}, %logits, %weights, %goal)
      : (tensor<i32>, i32, !vector, !vector, !scalar) -> tensor<i32>
{% endfor %}
  %empty = tensor.empty(%V) : !vector
  %filtered = linalg.generic {{ loops("v,->v") }} ins(%logits, %cutoff_0 : !vector, tensor<i32>) outs(%empty : !vector) {
  ^bb0(%logit: f32, %cutoff: i32, %unused: f32):
    {{ m.sort_key("%key", "%logit") }}
    %never = arith.constant 0xFF800000 : f32
    %is_high = arith.cmpi sge, %key, %cutoff : i32
    %is_nan = arith.cmpf uno, %logit, %logit : f32
    %kept = arith.ori %is_high, %is_nan : i1  // So that the draw fails.
    %result = arith.select %kept, %logit, %never : f32
    linalg.yield %result : f32
  } -> !vector
  util.return %filtered : !vector
}

util.func public @keep_top_k(%logits: !vector, %k: f32, %out: !vector {{ m.output(0) }}, {{ m.scratch }}) -> !vector {
  {{ m.sizes("%logits", "!vector", "V") }}
  {{ m.filled("%ones", "1.0", "f32", "!vector", "%V") }}
  %goal = tensor.splat %k : !scalar
  %filtered = util.call @keep_highest(%logits, %ones, %goal) : (!vector, !vector, !scalar) -> !vector
  util.return %filtered : !vector
}

util.func public @keep_top_p(%logits: !vector, %temperature: f32, %p: f32, %out: !vector {{ m.output(0) }}, {{ m.scratch }}) -> !vector {
  {{ m.sizes("%logits", "!vector", "V") }}
  %scores = util.call @temper(%logits, %temperature) : (!vector, f32) -> !vector
  %empty = tensor.empty(%V) : !vector
  %likelihoods = linalg.map { math.exp } ins(%scores : !vector) outs(%empty : !vector)
  {{ m.filled("%zero", "0.0", "f32", "!scalar") }}
  %goal = linalg.generic {{ loops("v->") }} ins(%likelihoods : !vector) outs(%zero : !scalar) {
  ^bb0(%likelihood: f32, %sum: f32):
    %share = arith.mulf %likelihood, %p : f32
    %next = arith.addf %sum, %share : f32
    linalg.yield %next : f32
  } -> !scalar
  %filtered = util.call @keep_highest(%logits, %likelihoods, %goal) : (!vector, !vector, !scalar) -> !vector
  util.return %filtered : !vector
}

util.func public @greedy(%logits: !vector, %out: !token {{ m.output(0) }}, {{ m.scratch }}) -> !token {
  %token = util.call @argmax(%logits) : (!vector) -> !token
  util.return %token : !token
}

// Draws from softmax(logits / temperature): the argmax after adding Gumbel noise to each token's score.
// Tokens whose score is below %floor are left out: the best one's is 0, so log(min_p) is the floor of min-p.
util.func public @draw(%logits: !vector, %temperature: f32, %floor: f32, %uniform: !vector,
    %out: !token {{ m.output(0) }}, {{ m.scratch }}) -> !token {
  {{ m.sizes("%logits", "!vector", "V") }}
  %scores = util.call @temper(%logits, %temperature) : (!vector, f32) -> !vector
  %empty = tensor.empty(%V) : !vector
  %noisy = linalg.generic {{ loops("v,v->v") }} ins(%scores, %uniform : !vector, !vector) outs(%empty : !vector) {
  ^bb0(%score: f32, %random: f32, %unused: f32):
    // Infinite noise would tie an allowed token with the forbidden ones. This is half of the draws' spacing.
    %least = arith.constant 2.98023224e-08 : f32
    %positive = arith.maximumf %random, %least : f32
    %logarithm = math.log %positive : f32
    %negated = arith.negf %logarithm : f32
    %exponential = arith.maximumf %negated, %least : f32
    %noise = math.log %exponential : f32
    %noisy_score = arith.subf %score, %noise : f32
    %never = arith.constant 0xFF800000 : f32
    %is_unlikely = arith.cmpf olt, %score, %floor : f32
    %result = arith.select %is_unlikely, %never, %noisy_score : f32
    linalg.yield %result : f32
  } -> !vector
  %token = util.call @argmax(%noisy) : (!vector) -> !token
  util.return %token : !token
}

// %counts tells how often each token has occurred, and is negative for one that is banned.
util.func public @penalize(%logits: !vector, %counts: !vector, %repetition: f32, %frequency: f32, %presence: f32,
    %out: !vector {{ m.output(0) }}, {{ m.scratch }}) -> !vector {
  {{ m.sizes("%logits", "!vector", "V") }}
  %empty = tensor.empty(%V) : !vector
  %penalized = linalg.map ins(%logits, %counts : !vector, !vector) outs(%empty : !vector) (%logit: f32, %count: f32, %unused: f32) {
    %zero = arith.constant 0.0 : f32
    %never = arith.constant 0xFF800000 : f32
    %is_negative = arith.cmpf olt, %logit, %zero : f32
    %multiplied = arith.mulf %logit, %repetition : f32
    %divided = arith.divf %logit, %repetition : f32
    %repeated = arith.select %is_negative, %multiplied, %divided : f32
    %loss = math.fma %count, %frequency, %presence : f32
    %lowered = arith.subf %repeated, %loss : f32
    %has_occurred = arith.cmpf ogt, %count, %zero : f32
    %is_banned = arith.cmpf olt, %count, %zero : f32
    %allowed = arith.select %has_occurred, %lowered, %logit : f32
    %result = arith.select %is_banned, %never, %allowed : f32
    linalg.yield %result : f32
  }
  util.return %penalized : !vector
}

// Each row's k likeliest tokens, their probabilities, and how many of them it takes to reach its %top_p.
util.func public @candidates(%logits: !rows, %top_p: !vector, %k: index, %temperature: f32, %ids_out: !table {{ m.output(0) }},
    %shares_out: !rows {{ m.output(1) }}, %counts_out: !integers {{ m.output(2) }}, {{ m.scratch }}) -> (!table, !rows, !integers) {
  {{ m.sizes("%logits", "!rows", "T V") }}
  %empty = tensor.empty(%T, %V) : !rows
  %scores = linalg.map ins(%logits : !rows) outs(%empty : !rows) (%logit: f32, %unused: f32) {
    %score = arith.divf %logit, %temperature : f32
    linalg.yield %score : f32
  }
  %false = arith.constant false
  %ids, %shares = util.call @top_k(%scores, %k, %false) : (!rows, index, i1) -> (!table, !rows)
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %k") }}
  %before = linalg.generic {{ loops("ti->tj") }} ins(%shares : !rows) outs(%zeros : !rows) {
  ^bb0(%share: f32, %sum: f32):
    %own = linalg.index 1 : index
    %other = linalg.index 2 : index
    %precedes = arith.cmpi ult, %other, %own : index
    %term = arith.select %precedes, %share, %zeros_value : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !rows
  {{ m.filled("%ones", 1, "i64", "!integers", "%T") }}
  %counts = linalg.generic {{ loops("tj,t->t") }} ins(%before, %top_p : !rows, !vector) outs(%ones : !integers) {
  ^bb0(%mass: f32, %goal: f32, %count: i64):
    %place = linalg.index 1 : index
    %rank = arith.index_cast %place : index to i64
    %including = arith.addi %rank, %ones_value : i64
    %falls_short = arith.cmpf olt, %mass, %goal : f32
    %offer = arith.select %falls_short, %including, %ones_value : i64
    %next = arith.maxsi %offer, %count : i64
    linalg.yield %next : i64
  } -> !integers
  util.return %ids, %shares, %counts : !table, !rows, !integers
}
