{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% set entries = "vector<8xi64>" %}
{% macro relative_likelihood() %}
    %token = linalg.index 0 : index
    %peak = tensor.extract %best[%token, %c0] : !rows
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
{% endmacro %}

stream.executable private @picking {
  {{ t.export("pick") }}
  builtin.module {
    // A workgroup takes one row, and finds its k best in as many passes. An entry is a score's sort key above its
    // negated column, so all are distinct and have an order, even with NaN.
    func.func @pick(%scores_binding: !stream.binding, %values_binding: !stream.binding, %T: index, %E: index, %k: index,
        %ids_binding: !stream.binding, %best_binding: !stream.binding) {
      {{ m.indices(0, 1, 8) }}
{% for name, type, width in [("scores", "f32", "%E"), ("values", "f32", "%E"), ("ids", "i64", "%k"), ("best", "f32", "%k")] %}
      {{ t.bind(name, "memref<?x?x%s>" % type, "%T, " ~ width) }}
{% endfor %}
      %row = stream.dispatch.workgroup.id[0] : index
      %zero = arith.constant 0.0 : f32
      %column_bits = arith.constant 0x7FFFFFFF : i64
      %no_ceiling = arith.constant {{ 2 ** 63 - 1 }} : i64
      %none = arith.constant dense<{{ -(2 ** 63) }}> : {{ entries }}
      %half_word = arith.constant dense<32> : {{ entries }}
      %first_lows = arith.constant dense<{{ range(2 ** 31 - 1, 2 ** 31 - 9, -1) | list }}> : {{ entries }}
      %low_step = arith.constant dense<8> : {{ entries }}
      %count = arith.index_cast %E : index to i64
      %beyond = arith.subi %column_bits, %count : i64
      %all_beyond = vector.broadcast %beyond : i64 to {{ entries }}
      %last = scf.for %route = %c0 to %k step %c1 iter_args(%ceiling = %no_ceiling) -> i64 {
        %ceilings = vector.broadcast %ceiling : i64 to {{ entries }}
        %leaders, %unused = scf.for %column = %c0 to %E step %c8 iter_args(%so_far = %none, %lows = %first_lows) -> ({{ entries }}, {{ entries }}) {
          %some = vector.transfer_read %scores[%row, %column], %zero : memref<?x?xf32>, vector<8xf32>
          {{ m.sort_key("%keys", "%some", 8) }}
          %wide = arith.extsi %keys : vector<8xi32> to {{ entries }}
          %highs = arith.shli %wide, %half_word : {{ entries }}
          %own = arith.ori %highs, %lows : {{ entries }}
          %exists = arith.cmpi sgt, %lows, %all_beyond : {{ entries }}
          %is_left = arith.cmpi slt, %own, %ceilings : {{ entries }}
          %competes = arith.andi %exists, %is_left : vector<8xi1>
          %offers = arith.select %competes, %own, %none : vector<8xi1>, {{ entries }}
          %next = arith.maxsi %offers, %so_far : {{ entries }}
          %next_lows = arith.subi %lows, %low_step : {{ entries }}
          scf.yield %next, %next_lows : {{ entries }}, {{ entries }}
        }
        %winner = vector.reduction <maxsi>, %leaders : {{ entries }} into i64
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
  {{ m.indices(1) }}
  {{ m.sizes("%scores", "!rows", "T E") }}
  {{ m.sizes("%values", "!rows", "value_rows value_columns") }}
  %ids, %best = flow.dispatch @picking::@pick[%T, %c1](%scores, %values, %T, %E, %k)
      : (!rows{%T, %E}, !rows{%value_rows, %value_columns}, index, index, index) -> (!table{%T, %k}, !rows{%T, %k})
  util.return %ids, %best : !table, !rows
}

// The k likeliest experts of each token, best first, with their softmax probabilities.
util.func private @top_k(%logits: !rows, %k: index, %renormalize: i1) -> (!table, !rows) {
  {{ m.indices(0) }}
  {{ m.sizes("%logits", "!rows", "T") }}
  %ids, %best = util.call @pick(%logits, %logits, %k) : (!rows, !rows, index) -> (!table, !rows)

  // Softmax, over the chosen experts when renormalizing and otherwise over all.
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
{% for name in ["best", "logits"] %}
  %{{ name }}_totals = linalg.generic {{ loops("te->t") }} ins(%{{ name }} : !rows) outs(%zeros : !vector) {
  ^bb0(%logit: f32, %sum: f32):
    {{ relative_likelihood() }}
    %next = arith.addf %sum, %likelihood : f32
    linalg.yield %next : f32
  } -> !vector
{% endfor %}
  %empty = tensor.empty(%T, %k) : !rows
  %weights = linalg.generic {{ loops("tj,t,t->tj") }} ins(%best, %best_totals, %logits_totals : !rows, !vector, !vector) outs(%empty : !rows) {
  ^bb0(%logit: f32, %of_chosen: f32, %of_all: f32, %unused: f32):
    %total = arith.select %renormalize, %of_chosen, %of_all : f32
    {{ relative_likelihood() }}
    %weight = arith.divf %likelihood, %total : f32
    linalg.yield %weight : f32
  } -> !rows
  util.return %ids, %weights : !table, !rows
}
