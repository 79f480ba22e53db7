{% import "ops/macros.mlir" as m %}
// Chooses the next tokens from rows of logits.
{% include "ops/types.mlir" %}
!settings = tensor<?x11xf32>
!masks = tensor<?x?xi32>

{% for name, result, type in [("sample", "%tokens", "!integers"), ("penalize", "%scores", "!rows")] %}
util.func public @{{ name }}(%logits: !rows, %settings: !settings, %counts: !rows, %biases: !rows, %masks: !masks,
    %out: {{ type }} {{ m.output(0) }}, {{ m.scratch }}) -> {{ type }} {
  %tokens, %scores = ktiree.call @sample_rows(%logits, %settings, %counts, %biases, %masks)
  util.return {{ result }} : {{ type }}
}

{% endfor %}
// Each row's k likeliest tokens, and what turns its logits into log-probabilities: the logarithm of the sum of their exp.
util.func public @normalizers(%logits: !rows, %k: index, %ids_out: !table {{ m.output(0) }}, %logs_out: !vector {{ m.output(1) }},
    {{ m.scratch }}) -> (!table, !vector) {
  %ids, %best = ktiree.call @pick_best(%logits, %logits, %k)
  %logs = ktiree.call @log_sum_exp(%logits, %best)
  util.return %ids, %logs : !table, !vector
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
  %ids, %shares = ktiree.call @top_k(%scores, %k, %false)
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
