{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
// Attention in linalg alone. It holds every score at once, so callers limit tokens * heads * positions.
!scores = tensor<?x?x?x64xf32>  // [tokens, heads, pages, 64]

{# Defines %block, %place and %kv_head, and whether the token at %position_id may see that place. #}
{% macro locate(page_loop) %}
    %head = linalg.index 1 : index
    %rank = linalg.index {{ page_loop }} : index
    %place = linalg.index {{ page_loop + 1 }} : index
    %kv_head = arith.divui %head, %group : index
    {{ m.clamped("%sequence", "%sequence_id", "%last_sequence") }}
    %selection = arith.minui %sequence, %last_selection : index
    {{ m.share("%stream", "%head", "%S", "%H") }}
    {{ paging.selected_page("%page", "%rank", "tensor.extract %chosen[%selection, %stream, @] : !chosen") }}
    %block_id = tensor.extract %tables[%sequence, %page_in_table] : !table
    {{ m.clamped("%block", "%block_id", "%last_block") }}
    {{ paging.seen() }}
    %page_start = arith.muli %page, %c64 : index
    %key_position = arith.addi %page_start, %place : index
    %age = arith.subi %seen, %key_position : index
    %is_past = arith.cmpi ult, %key_position, %seen : index
    %is_recent = arith.cmpi ule, %age, %sight : index
    %visible = arith.andi %is_past, %is_recent : i1
{% endmacro %}

{# Defines `name` as the 16 bits of the page that hold a token's `entry` of `count` in a part. Each has `size` bytes. #}
{% macro half_at(name, side, part, entry, count, size) %}
{% for each in ["key", "value"] %}
    {{ paging.entry_index(name ~ "_" ~ each, each, entry, count) }}
    {{ name }}_{{ each }}_offset = arith.muli {{ name }}_{{ each }}, {{ size }} : index
    {{ name }}_{{ each }}_byte = arith.addi %{{ each }}_{{ part }}_at, {{ name }}_{{ each }}_offset : index
{% endfor %}
    {{ name }}_byte = arith.select %has_values, {{ name }}_{{ side }}_byte, {{ name }}_key_byte : index
    {{ name }}_half = arith.shrui {{ name }}_byte, %c1 : index
    {{ name }}_inside = arith.minui {{ name }}_half, %last_half : index
    {{ name }} = tensor.extract %pages[%layer, %block, %kv_head, {{ name }}_inside] : !pages
{% endmacro %}

{# Defines %stored, the %channel of a key or a value, in any type of cache. #}
{% macro read(side) %}
    {{ paging.quantized_entry() }}
    {{ half_at("%code", side, "codes", "%entry", "%value_entries", "%entry_bytes") }}
    {{ half_at("%scale_bits", side, "scales", "%channel_group", "%value_groups", "%c2") }}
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
{% endmacro %}

util.func private @attend(%queries: !heads, %pages: !pages, %bits: index, %layer: index, {{ paging.batch_arguments }},
    %chosen: !chosen, %reach: index, %window: index, %scale: f32, %V: index{{ ", %sinks: !vector" if has_sinks }}) -> (!heads, !rows) {
  {{ m.sizes("%queries", "!heads", "T H depth") }}
  {{ paging.sizes() }}
  {{ paging.limits() }}
  {{ m.sizes("%chosen", "!chosen", "selections S C") }}
  {{ paging.selection_limits() }}
  {{ paging.offsets() }}
  {{ paging.sight() }}
  %group = arith.divui %H, %kv_heads : index
  %last_half = arith.subi %page_size, %c1 : index
  %entry_bytes = arith.select %is_float, %c2, %c1 : index
  %value_pairs = arith.divui %width, %c2 : index
  %value_entries = arith.select %is_q4, %value_pairs, %width : index
  %value_groups = arith.divui %width, %c32 : index
  %hidden_score = arith.constant 0xFF800000 : f32

  {{ m.filled("%no_scores", "0.0", "f32", "!scores", "%T, %H, %reach") }}
  {{ m.filled("%no_peaks", "-3.0e38", "f32", "!rows", "%T, %H") }}
  %scores = linalg.generic {{ loops("thd,t,t->thpn") }}
      ins(%queries, %sequences, %positions : !heads, !integers, !integers) outs(%no_scores : !scores) {
  ^bb0(%query: f32, %sequence_id: i64, %position_id: i64, %sum: f32):
    {{ locate(2) }}
    %channel = linalg.index 4 : index
    {{ read("key") }}
    %scaled = arith.mulf %query, %scale : f32
    %product = arith.mulf %scaled, %stored : f32
    %term = arith.select %visible, %product, %hidden_score : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !scores

  %peaks = linalg.reduce { arith.maximumf } ins(%scores : !scores) outs(%no_peaks : !rows) dimensions = [2, 3]
  %likelihoods = linalg.generic {{ loops("thpn,th->thpn") }} ins(%scores, %peaks : !scores, !rows) outs(%no_scores_empty : !scores) {
  ^bb0(%score: f32, %peak: f32, %unused: f32):
    %gap = arith.subf %score, %peak : f32
    %likelihood = math.exp %gap : f32
    %is_hidden = arith.cmpf oeq, %score, %hidden_score : f32
    %kept = arith.select %is_hidden, %no_scores_value, %likelihood : f32
    linalg.yield %kept : f32
  } -> !scores

  // Hidden places add exact zeros, so that neither stale values nor the tables' width changes a bit.
  {{ m.filled("%no_totals", "0.0", "f32", "!rows", "%T, %H") }}
  %totals = linalg.reduce { arith.addf } ins(%likelihoods : !scores) outs(%no_totals : !rows) dimensions = [2, 3]
  {{ m.filled("%zeros", "0.0", "f32", "!heads", "%T, %H, %V") }}
  %sums = linalg.generic {{ loops("thpn,t,t->thd") }}
      ins(%likelihoods, %sequences, %positions : !scores, !integers, !integers) outs(%zeros : !heads) {
  ^bb0(%likelihood: f32, %sequence_id: i64, %position_id: i64, %sum: f32):
    {{ locate(3) }}
    %channel = linalg.index 2 : index
    {{ read("value") }}
    %product = arith.mulf %likelihood, %stored : f32
    %term = arith.select %visible, %product, %zeros_value : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !heads
  %y = linalg.generic {{ loops("thd,th->thd") }} ins(%sums, %totals : !heads, !rows) outs(%zeros_empty : !heads) {
  ^bb0(%sum: f32, %total: f32, %unused: f32):
{% if has_sinks %}
    %token = linalg.index 0 : index
    %head = linalg.index 1 : index
    %peak = tensor.extract %peaks[%token, %head] : !rows
    %sink = tensor.extract %sinks[%head] : !vector
    {{ m.with_sink("%divisor", "%total", "%peak") }}
{% else %}
    {{ m.nonzero("%divisor", "%total") }}
{% endif %}
    %mean = arith.divf %sum, %divisor : f32
    linalg.yield %mean : f32
  } -> !heads
  %lse = linalg.map ins(%totals, %peaks : !rows, !rows) outs(%no_totals_empty : !rows) (%total: f32, %peak: f32, %unused: f32) {
    {{ m.log_sum("%result", "%total", "%peak") }}
    linalg.yield %result : f32
  }
  util.return %y, %lse : !heads, !rows
}
