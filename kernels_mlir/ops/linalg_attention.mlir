{% import "ops/macros.mlir" as m %}
// Attention in linalg alone. It holds every score at once, so callers limit tokens * heads * positions.
!scores = tensor<?x?x?x64xf32>  // [tokens, heads, pages, 64]

{# Defines %block, %place and %kv_head, and whether the token at %position_id may see that place. #}
{% macro locate(page_loop) %}
    %head = linalg.index 1 : index
    %rank = linalg.index {{ page_loop }} : index
    %place = linalg.index {{ page_loop + 1 }} : index
    %kv_head = arith.divui %head, %group : index
    {{ m.clamped("%sequence", "%sequence_id", "%last_sequence") }}
    %token = linalg.index 0 : index
    %chooser = arith.select %tokens_choose, %token, %sequence : index
    %selection = arith.minui %chooser, %last_selection : index
    {{ m.share("%stream", "%head", "%S", "%H") }}
    // The list's last item stands for all pages after it. Nothing is visible in a page beyond the table.
    %item = arith.minui %rank, %last_item : index
    %listed_id = tensor.extract %chosen[%selection, %stream, %item] : !chosen
    {{ m.clamped("%listed", "%listed_id", "%M") }}
    %beyond = arith.subi %rank, %item : index
    %page = arith.addi %listed, %beyond : index
    %page_in_table = arith.minui %page, %last_in_table : index
    %block_id = tensor.extract %tables[%sequence, %page_in_table] : !table
    {{ m.clamped("%block", "%block_id", "%last_block") }}
    %signed_position = arith.index_cast %position_id : i64 to index
    %bounded_position = arith.minsi %signed_position, %last_position : index
    %signed_seen = arith.addi %bounded_position, %c1 : index
    %seen = arith.maxsi %signed_seen, %c0 : index
    %page_start = arith.muli %page, %c64 : index
    %key_position = arith.addi %page_start, %place : index
    %age = arith.subi %seen, %key_position : index
{% if in_model %}{# An operator never looks ahead, and its dispatch has no room for more operands. #}
    %ahead_id = tensor.extract %lookahead[%token] : !integers
    {{ m.clamped("%ahead", "%ahead_id", "%most_ahead") }}
    %unbounded_end = arith.addi %seen, %ahead : index
    %end = arith.minui %unbounded_end, %capacity : index
{% endif %}
    %is_before_end = arith.cmpi ult, %key_position, {{ "%end" if in_model else "%seen" }} : index
    %is_recent = arith.cmpi sle, %age, %sight : index
    %visible = arith.andi %is_before_end, %is_recent : i1
{% endmacro %}

{# Defines `name` as the 16 bits of the page that hold a token's `entry` of `count` in a part. Each has `size` bytes. #}
{% macro half_at(name, side, part, entry, count, size) %}
    // Keys have their tokens innermost.
    {{ name }}_key_row = arith.muli {{ entry }}, %c64 : index
    {{ name }}_key = arith.addi {{ name }}_key_row, %place : index
    {{ name }}_value_row = arith.muli %place, {{ count }} : index
    {{ name }}_value = arith.addi {{ name }}_value_row, {{ entry }} : index
{% for each in ["key", "value"] %}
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
    // A group's first 16 channels are the low nibbles, and its others the high ones.
    %channel_group = arith.divui %channel, %c32 : index
    %first_pair = arith.muli %channel_group, %c16 : index
    %pair_in_group = arith.remui %channel, %c16 : index
    %pair = arith.addi %first_pair, %pair_in_group : index
    %entry = arith.select %is_q4, %pair, %channel : index
    %upper = arith.andi %channel, %c16 : index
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

util.func private @attention({{ arguments }}) -> (!heads, !rows) {
  {{ m.indices(0, 1, 2, 4, 8, 16, 32, 64) }}
  {{ m.sizes("%queries", "!heads", "T H depth") }}
  {{ m.sizes("%pages", "!pages", "_ blocks kv_heads page_size") }}
  {{ m.sizes("%tables", "!table", "B M") }}
  {{ m.sizes("%chosen", "!chosen", "selections S items") }}
  {{ m.sizes("%sinks", "!vector", "sink_count") }}
  %capacity = arith.muli %M, %c64 : index
{% for name, count in [("sequence", "B"), ("block", "blocks"), ("position", "capacity"), ("selection", "selections"), ("item", "items"),
                       ("in_table", "M"), ("sink", "sink_count")] %}
  %last_{{ name }} = arith.subi %{{ count }}, %c1 : index
{% endfor %}
  %tokens_choose = arith.cmpi ne, %span, %c0 : index
  %has_window = arith.cmpi ne, %window, %c0 : index
  %no_window = arith.constant {{ 2 ** 31 - 1 }} : index
  %sight = arith.select %has_window, %window, %no_window : index

  // Where a page's parts begin, in bytes. docs/kv-cache.md draws them.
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
    %token = linalg.index 0 : index
    %head = linalg.index 1 : index
    %peak = tensor.extract %peaks[%token, %head] : !rows
    %sink_index = arith.minui %head, %last_sink : index
    %sink = tensor.extract %sinks[%sink_index] : !vector
    %gap = arith.subf %sink, %peak : f32
    %sink_term = math.exp %gap : f32  // If it overflows, all weights are rightly zero.
    %with_sink = arith.addf %total, %sink_term : f32
    {{ m.nonzero("%without_sink", "%total") }}
    %divisor = arith.select %has_sinks, %with_sink, %without_sink : f32
    %mean = arith.divf %sum, %divisor : f32
    linalg.yield %mean : f32
  } -> !heads
  %lse = linalg.map ins(%totals, %peaks : !rows, !rows) outs(%no_totals_empty : !rows) (%total: f32, %peak: f32, %unused: f32) {
    {{ m.log_sum("%result", "%total", "%peak") }}
    linalg.yield %result : f32
  }
  util.return %y, %lse : !heads, !rows
}
