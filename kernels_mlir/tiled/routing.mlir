{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% from "tiled/pick_macro.mlir" import pick_best %}
{% macro relative_likelihood() %}
    %token = linalg.index 0 : index
    %peak = tensor.extract %best[%token, %c0] : !rows
    %gap = arith.subf %logit, %peak : f32
    %likelihood = math.exp %gap : f32
{% endmacro %}

stream.executable private @picking {
  {{ t.export("pick") }}
  builtin.module {
    // A workgroup takes one row.
    func.func @pick(%scores_binding: !stream.binding, %values_binding: !stream.binding, %T: index, %E: index, %k: index,
        %ids_binding: !stream.binding, %best_binding: !stream.binding) {
      {{ m.indices(0, 1, 8) }}
{% for name, type, width in [("scores", "f32", "%E"), ("values", "f32", "%E"), ("ids", "i64", "%k"), ("best", "f32", "%k")] %}
      {{ t.bind(name, "memref<?x?x%s>" % type, "%T, " ~ width) }}
{% endfor %}
      %row = stream.dispatch.workgroup.id[0] : index
      {{ pick_best() }}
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
