{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
// Attention in linalg alone. It holds every score at once, so callers limit tokens * heads * positions.
!scores = tensor<?x?x?x64xf32>  // [tokens, heads, pages, 64]

{# Defines %block, %place and %kv_head, and whether the token at %position may see that place. #}
{% macro locate(page_loop) %}
    %head = linalg.index 1 : index
    %page = linalg.index {{ page_loop }} : index
    %place = linalg.index {{ page_loop + 1 }} : index
    %kv_head = arith.divui %head, %group : index
    {{ paging.find_block("%page") }}
    {{ m.clamped("%position", "%position_id", "%last_position") }}
    %page_start = arith.muli %page, %c64 : index
    %key_position = arith.addi %page_start, %place : index
    %visible = arith.cmpi ule, %key_position, %position : index
{% endmacro %}

util.func private @attend_padded(%queries: !heads, %keys: !keys, %values: !values, %layer: index,
    {{ paging.batch_arguments }}, %scale: f32) -> !heads {
  {{ m.sizes("%queries", "!heads", "T H") }}
  {{ m.sizes("%values", "!values", "_ blocks kv_heads _ width") }}
  {{ m.sizes("%tables", "!table", "B M") }}
  {{ paging.limits() }}
  %group = arith.divui %H, %kv_heads : index

  {{ m.filled("%no_scores", "0.0", "f32", "!scores", "%T, %H, %M") }}
  {{ m.filled("%no_peaks", "0xFF800000", "f32", "!rows", "%T, %H") }}
  %scores = linalg.generic {{ loops("thd,t,t->thpn") }}
      ins(%queries, %sequences, %positions : !heads, !integers, !integers) outs(%no_scores : !scores) {
  ^bb0(%query: f32, %sequence_id: i64, %position_id: i64, %sum: f32):
    {{ locate(2) }}
    %channel = linalg.index 4 : index
    %stored = tensor.extract %keys[%layer, %block, %kv_head, %channel, %place] : !keys
    %key = arith.extf %stored : f16 to f32
    %scaled = arith.mulf %query, %scale : f32
    %product = arith.mulf %scaled, %key : f32
    %term = arith.select %visible, %product, %no_peaks_value : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !scores

  %peaks = linalg.reduce { arith.maximumf } ins(%scores : !scores) outs(%no_peaks : !rows) dimensions = [2, 3]
  %likelihoods = linalg.generic {{ loops("thpn,th->thpn") }} ins(%scores, %peaks : !scores, !rows) outs(%no_scores_empty : !scores) {
  ^bb0(%score: f32, %peak: f32, %unused: f32):
    %gap = arith.subf %score, %peak : f32
    %likelihood = math.exp %gap : f32
    linalg.yield %likelihood : f32
  } -> !scores

  // Hidden places add exact zeros, so that neither stale values nor the tables' width changes a bit.
  {{ m.filled("%zeros", "0.0", "f32", "!heads", "%T, %H, %width") }}
  %sums, %totals = linalg.generic {{ loops("thpn,t,t->thd,thd") }}
      ins(%likelihoods, %sequences, %positions : !scores, !integers, !integers) outs(%zeros, %zeros : !heads, !heads) {
  ^bb0(%likelihood: f32, %sequence_id: i64, %position_id: i64, %sum: f32, %total: f32):
    {{ locate(3) }}
    %channel = linalg.index 2 : index
    %stored = tensor.extract %values[%layer, %block, %kv_head, %place, %channel] : !values
    %value = arith.extf %stored : f16 to f32
    %product = arith.mulf %likelihood, %value : f32
    %term = arith.select %visible, %product, %zeros_value : f32
    %share = arith.select %visible, %likelihood, %zeros_value : f32
    %next_sum = arith.addf %sum, %term : f32
    %next_total = arith.addf %total, %share : f32
    linalg.yield %next_sum, %next_total : f32, f32
  } -> (!heads, !heads)
  %y = linalg.map { arith.divf } ins(%sums, %totals : !heads, !heads) outs(%zeros_empty : !heads)
  util.return %y : !heads
}
