{% import "ops/macros.mlir" as m %}
// @attention is grouped-query attention in which each token sees its own sequence, up to its own position, in the pages that
// are %chosen, of which it takes the first %reach. It also gives the log-sum-exp of the scores. A token that sees nothing gets
// zeros and -infinity. %sinks are one more score for each head, which has no value.
// A %window other than 0 hides all but so many tokens. Then every page is chosen, and a sequence's positions are in order.
// Each token also sees so many later ones as its %lookahead says, up to %most_ahead. Gemma's image tokens see each other so.
// With a %span other than 0, each token has its own list in %chosen, and otherwise each sequence.
// With a %pool other than 0 the cache holds entries, and %chosen is each token's `Selection` of ukernels/shared/entries.h.
// The generic target has no such form, and calls @gather_entries first.
// %padding says how many channels at the end of each query and value are zero, and so need not be multiplied.
// %workers is at least the number of the device's workers.
{% set cache_arguments = "%queries: !heads, %pages: !pages, %bits: index, %layer: index, " ~ m.batch_arguments %}
{% set softmax_arguments = "%chosen: !chosen, %reach: index, %window: index, %pool: index, %span: index, "
    ~ "%lookahead: !integers, %most_ahead: index, %padding: index, %scale: f32, %V: index" %}
{% set arguments = cache_arguments ~ ",\n    " ~ softmax_arguments ~ ", %workers: index, %sinks: !vector, %has_sinks: i1" %}
{% if not target.tuned %}
{% include "ops/linalg_attention.mlir" %}
{% endif %}

util.global private @workers : index
util.initializer {
  %c0 = arith.constant 0 : index
  %device = hal.devices.get %c0 : !hal.device
  %known, %concurrency = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i64 = 256 : i64
  %count = arith.index_cast %concurrency : i64 to index
  util.global.store %count, @workers : index
  util.return
}

util.func private @worker_count() -> index {
  %workers = util.global.load immutable @workers : index
  util.return %workers : index
}

{# The second form, for models, applies any gates, and encodes heads of whole groups for the matmul that follows. #}
{% for suffix, more, result in [("", "", "!heads"), ("_and_encode", ", %gates: !rows, %has_gates: i1, %encoded_width: index", "!encoded")] if target.tuned and (in_model or not suffix) %}
util.func private @attention{{ suffix }}({{ arguments ~ more }}) -> ({{ result }}, !rows) {
  %in_model = arith.constant {{ in_model | lower }}
  %sums, %states, %extents = ktiree.call @attend({{ cache_arguments | names }}, {{ softmax_arguments | names }}, %in_model, %workers)
  %lse, %y = ktiree.call @join{{ suffix }}(%sums, %states, %extents, %V, %sinks, %has_sinks{{ ", %gates, %has_gates, %encoded_width" if more }})
  util.return %y, %lse : {{ result }}, !rows
}
{% endfor %}

// Two results of @attention, each with its log-sum-exp, as if one softmax had covered the keys of both and the %sinks.
util.func private @join_softmaxes(%first: !heads, %first_lse: !rows, %second: !heads, %second_lse: !rows, %sinks: !vector) -> !heads {
  {{ m.sizes("%first", "!heads", "T H D") }}
  %no_shares = tensor.empty(%T, %H) : !rows
  %shares:2 = linalg.generic {{ loops("th,th,h->th,th") }} ins(%first_lse, %second_lse, %sinks : !rows, !rows, !vector)
      outs(%no_shares, %no_shares : !rows, !rows) {
  ^bb0(%score_0: f32, %score_1: f32, %score_2: f32, %unused: f32, %also_unused: f32):
    {{ m.bounded("%higher", "%score_0", "olt", "%score_1") }}
    {{ m.bounded("%peak", "%higher", "olt", "%score_2") }}
{% for n in range(3) %}
    %gap_{{ n }} = arith.subf %score_{{ n }}, %peak : f32
    %weight_{{ n }} = math.exp %gap_{{ n }} : f32
{% endfor %}
    %of_keys = arith.addf %weight_0, %weight_1 : f32
    %total = arith.addf %of_keys, %weight_2 : f32
    %share_0 = arith.divf %weight_0, %total : f32
    %share_1 = arith.divf %weight_1, %total : f32
    linalg.yield %share_0, %share_1 : f32, f32
  } -> (!rows, !rows)
  %empty = tensor.empty(%T, %H, %D) : !heads
  %y = linalg.generic {{ loops("thd,th,thd,th->thd") }} ins(%first, %shares#0, %second, %shares#1 : !heads, !rows, !heads, !rows)
      outs(%empty : !heads) {
  ^bb0(%value_0: f32, %share_0: f32, %value_1: f32, %share_1: f32, %unused: f32):
    %part = arith.mulf %value_0, %share_0 : f32
    %sum = math.fma %value_1, %share_1, %part : f32
    linalg.yield %sum : f32
  } -> !heads
  util.return %y : !heads
}
