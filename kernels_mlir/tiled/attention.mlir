{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/segments.mlir" as segments %}
// Attention by online softmax. A query is one (token, head) pair. A head group is the heads that share both a KV
// head and a selection. A workgroup takes a tile of one head group's queries through its pages, so that it reads
// each page once for all of them.
//
// Pages fall into segments, which begin at fixed positions, are summed on their own, and are folded in order. With
// many tiles, each workgroup folds its segments as it goes. With few, the segments are split among workgroups, and
// `join` folds them. So prefill and decoding give the same bits.
{% set most_queries, most_split_queries, enough_workgroups, most_split_floats = 48, 32, 128, 2 ** 27 %}
{% set fewest_rounding_heads = 4 %}
{% set lookup, state = "memref<%dxi32>" % most_queries, "memref<%dxf32>" % most_queries %}
{% set cache = "memref<?x?x?x?xi16>" %}
{% set cache_page = "memref<1x1x1x1xi16, strided<[?, ?, ?, 1], offset: ?>>" %}
{% set segment_sums = "memref<1x1x1xf32, strided<[?, ?, 1], offset: ?>>" %}
{% set split_rounded = "memref<1x1x1xi32, strided<[?, ?, 1], offset: ?>>" %}
{% set listed = "memref.load %chosen[%selection, %stream, @] : memref<?x?x?xi64>" %}

{# Defines `name` as the page at place `entry` of the selection, and `name`_page as its place in the sequence. #}
{% macro page_of(name, entry) %}
          {{ paging.selected_page(name ~ "_page", entry, listed) }}
          {{ name }}_id = memref.load %tables[%sequence, {{ name }}_page_in_table] : memref<?x?xi64>
          {{ m.clamped(name ~ "_block", name ~ "_id", "%last_block") }}
          {{ name }} = memref.subview %pages[%layer, {{ name }}_block, %kv_head, 0] [1, 1, 1, 1] [1, 1, 1, 1] : {{ cache }} to {{ cache_page }}
{% endmacro %}

{# Rounded queries are in the order of their head groups. AMX loads whole tiles of them, and so reads past the last. #}
{% macro rounded_rows() %}
      %spare_rows = arith.constant {{ 15 if target.loads_tiles else 0 }} : index
      %rounded_rows = arith.addi %all_rows, %spare_rows : index
{% endmacro %}

stream.executable private @attention {
  {{ t.export("attend") }}
  builtin.module {
    func.func @attend(%queries_binding: !stream.binding, %pages_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %chosen_binding: !stream.binding, %selections: index, %S: index, %C: index,
        %T: index, %H: index, %depth: index, %width: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index,
        %page_size: index, %B: index, %M: index, %layer: index, %tile: index, %segments: index, %slots: index, %kv_splits: index,
        %rounded_width: index, %rounded_pitch: index, %window: index, %scale: f32,
        %sums_binding: !stream.binding, %states_binding: !stream.binding, %extents_binding: !stream.binding, %rounded_binding: !stream.binding) {
      {{ paging.limits() }}
      %all_rows = arith.muli %T, %H : index
      {{ t.bind("queries", "memref<?x?xf32>", "%all_rows, %depth") }}
      {{ t.bind("pages", cache, "%layers, %blocks, %kv_heads, %page_size") }}
      {{ paging.bind_batch("%T") }}
      {{ t.bind("chosen", "memref<?x?x?xi64>", "%selections, %S, %C") }}
      {{ paging.selection_limits() }}
      {{ segments.window_segment() }}
      {{ segments.bind_slots() }}
      {{ rounded_rows() }}
      {{ t.bind("rounded", "memref<?x?x?xi32>", "%kv_splits, %rounded_rows, %rounded_pitch") }}
      %zeros = arith.constant dense<0.0> : vector<16xf32>
      %lowest = arith.constant -3.0e38 : f32
      %query_rows = memref.alloca() : {{ lookup }}
      %query_lengths = memref.alloca() : {{ lookup }}
      %maxima = memref.alloca() : {{ state }}
      %totals = memref.alloca() : {{ state }}
      %log2_e = arith.constant 1.44269504089 : f32
      %base2_scale = arith.mulf %scale, %log2_e : f32

      {{ t.place_in_grid("%tile_index", "%group_split", "pages", "y", in_model is defined) }}
      %head_group = arith.divui %group_split, %kv_splits : index
      %head_groups = arith.maxui %kv_heads, %S : index
      {{ m.share("%kv_head", "%head_group", "%kv_heads", "%head_groups") }}
      {{ m.share("%stream", "%head_group", "%S", "%head_groups") }}
      %first_segment = arith.remui %group_split, %kv_splits : index
      %is_first_split = arith.cmpi eq, %first_segment, %c0 : index
      %is_whole = arith.cmpi eq, %kv_splits, %c1 : index
      %last_slot = arith.subi %slots, %c1 : index
      %group_heads = arith.divui %H, %head_groups : index
      %first_head = arith.muli %head_group, %group_heads : index
      %query_count = arith.muli %T, %group_heads : index
      %group_start = arith.muli %head_group, %query_count : index
      %tile_start = arith.muli %tile_index, %tile : index
      %tile_limit = arith.addi %tile_start, %tile : index
      %tile_end = arith.minui %tile_limit, %query_count : index

      // Each pass takes the next queries that share a sequence.
      %done = scf.while (%next = %tile_start) : (index) -> index {
        %more = arith.cmpi ult, %next, %tile_end : index
        scf.condition(%more) %next : index
      } do {
      ^bb0(%first: index):
        %first_rounded = arith.addi %group_start, %first : index
        %own_rounded = memref.subview %rounded[%first_segment, %first_rounded, 0] [1, 1, 1] [1, 1, 1] : memref<?x?x?xi32> to {{ split_rounded }}
        %first_token = arith.divui %first, %group_heads : index
        %sequence_id = memref.load %sequences[%first_token] : memref<?xi64>
        {{ m.clamped("%sequence", "%sequence_id", "%last_sequence") }}
        %count, %longest = scf.for %query = %first to %tile_end step %c1 iter_args(%taken = %c0, %reach = %c0) -> (index, index) {
          %token = arith.divui %query, %group_heads : index
          %member = arith.remui %query, %group_heads : index
          %token_row = arith.muli %token, %H : index
          %head = arith.addi %first_head, %member : index
          %row = arith.addi %token_row, %head : index
          %position_id = memref.load %positions[%token] : memref<?xi64>
          {{ paging.seen() }}
          %i = arith.subi %query, %first : index
          {{ t.store_index("%row", "%query_rows[%i]", lookup) }}
          {{ t.store_index("%seen", "%query_lengths[%i]", lookup) }}

          %own_sequence = memref.load %sequences[%token] : memref<?xi64>
          %same = arith.cmpi eq, %own_sequence, %sequence_id : i64
          %unbroken = arith.cmpi eq, %i, %taken : index
          %joins = arith.andi %same, %unbroken : i1
          %one_more = arith.addi %taken, %c1 : index
          %farther = arith.maxui %reach, %seen : index
          %next_taken = arith.select %joins, %one_more, %taken : index
          %next_reach = arith.select %joins, %farther, %reach : index
          scf.yield %next_taken, %next_reach : index, index
        }

        %pages_seen = arith.ceildivui %longest, %c64 : index
        %selection = arith.minui %sequence, %last_selection : index
        {{ paging.selected_page("%tail", "%last_entry", listed) }}
        %tail_end = arith.maxui %pages_seen, %tail : index
        %tail_pages = arith.subi %tail_end, %tail : index
        %entries = arith.addi %last_entry, %tail_pages : index
        {{ t.load_index("%shortest", "%query_lengths[%c0]", lookup) }}
        %in_sight = arith.minui %shortest, %sight : index
        %expired = arith.subi %shortest, %in_sight : index
        %expired_pages = arith.divui %expired, %c64 : index
        %expired_segments = arith.divui %expired_pages, %window_segment : index
        %begun_segments = arith.ceildivui %entries, %window_segment : index
        %window_segments = arith.subi %begun_segments, %expired_segments : index
        {{ segments.segment_count("%all_segments", "%entries") }}
        %wanted = arith.select %has_window, %window_segments, %all_segments : index
        %used = arith.minui %wanted, %segments : index
        {{ segments.segment_start("%opening_entry", "%first_segment") }}
        scf.for %segment = %first_segment to %used step %kv_splits {
          %slot = arith.minui %segment, %last_slot : index
          scf.for %i = %c0 to %count step %c1 {
            memref.store %lowest, %maxima[%i] : {{ state }}
            memref.store %zero, %totals[%i] : {{ state }}
            {{ t.load_index("%row", "%query_rows[%i]", lookup) }}
            scf.for %channel = %c0 to %width step %c16 {
              vector.store %zeros, %sums[%slot, %row, %channel] : memref<?x?x?xf32>, vector<16xf32>
            }
          }
          %is_later = arith.cmpi ugt, %segment, %c0 : index
          %folds = arith.andi %is_whole, %is_later : i1
          %own_sums = memref.subview %sums[%slot, 0, 0] [1, 1, 1] [1, 1, 1] : memref<?x?x?xf32> to {{ segment_sums }}
          %next_segment = arith.addi %segment, %c1 : index
          {{ segments.segment_start("%first_entry", "%segment") }}
          {{ segments.segment_start("%segment_end", "%next_segment") }}
          %own_next_segment = arith.addi %segment, %kv_splits : index
          {{ segments.segment_start("%resuming_entry", "%own_next_segment") }}
          %end_entry = arith.minui %entries, %segment_end : index
          %final_entry = arith.subi %entries, %c1 : index
          scf.for %entry = %first_entry to %end_entry step %c1 {
            %following = arith.addi %entry, %c1 : index
            %goes_on = arith.cmpi ult, %following, %end_entry : index
            %upcoming = arith.select %goes_on, %following, %resuming_entry : index
            %next_entry = arith.minui %upcoming, %final_entry : index
            {{ page_of("%this", "%entry") }}
            {{ page_of("%coming", "%next_entry") }}
            %start = arith.muli %this_page, %c64 : index
            %opens = arith.cmpi eq, %entry, %opening_entry : index
            %is_first = arith.index_castui %opens : i1 to index
            %status = iree_codegen.ukernel.generic "ktiree_attend_block"
                ins(%queries, %this, %coming, %query_rows, %query_lengths
                    : memref<?x?xf32>, {{ cache_page }}, {{ cache_page }}, {{ lookup }}, {{ lookup }})
                outs(%maxima, %totals, %own_sums, %own_rounded : {{ state }}, {{ state }}, {{ segment_sums }}, {{ split_rounded }})
                (%rounded_width, %is_first, %count, %depth, %width, %bits, %page_size, %start, %sight, %base2_scale
                    : index, index, index, index, index, index, index, index, index, f32)
                {{ t.microkernel(9) }}
          }
          scf.for %i = %c0 to %count step %c1 {
            {{ t.load_index("%row", "%query_rows[%i]", lookup) }}
            %maximum = memref.load %maxima[%i] : {{ state }}
            %total = memref.load %totals[%i] : {{ state }}
            scf.if %folds {
              %earlier_maximum = memref.load %states[%c0, %row, %c0] : memref<?x?x2xf32>
              %earlier_total = memref.load %states[%c0, %row, %c1] : memref<?x?x2xf32>
              {{ segments.fold("%sums[%c0, %row, %channel]", "memref<?x?x?xf32>") }}
              memref.store %peak, %states[%c0, %row, %c0] : memref<?x?x2xf32>
              memref.store %new_total, %states[%c0, %row, %c1] : memref<?x?x2xf32>
            } else {
              memref.store %maximum, %states[%slot, %row, %c0] : memref<?x?x2xf32>
              memref.store %total, %states[%slot, %row, %c1] : memref<?x?x2xf32>
            }
          }
        }
        scf.if %is_first_split {
          %extent = arith.select %is_whole, %c1, %used : index
          scf.for %i = %c0 to %count step %c1 {
            {{ t.load_index("%row", "%query_rows[%i]", lookup) }}
            {{ t.store_index("%extent", "%extents[%row]", "memref<?xi32>") }}
          }
        }
        %after = arith.addi %first, %count : index
        scf.yield %after : index
      }
      return
    }
  }
}

{% for name, encodes in [("attend", false), ("attend_and_encode", true)] if in_model is defined or not encodes %}
{% set join = name.replace("attend", "join") %}
{% include "tiled/join.mlir" %}

{% if encodes %}
// @attend, whose heads of whole groups are joined and encoded for the matmul that follows.
{% endif %}
util.func private @{{ name }}(%queries: !heads, %pages: !pages, %bits: index, %layer: index, {{ paging.batch_arguments }},
    %chosen: !chosen, %reach: index, %window: index, %scale: f32, %V: index{{ ", %sinks: !vector" if has_sinks }}
    {{- ", %encoded_width: index" if encodes }}) -> ({{ "!encoded" if encodes else "!heads" }}, !rows) {
  {{ m.indices(0, 1, 2, 8, 16, 17, 32, 64, 512) }}
  {{ m.sizes("%queries", "!heads", "T H depth") }}
  {{ paging.sizes() }}
  %vectors = arith.ceildivui %V, %c16 : index
  %width = arith.muli %vectors, %c16 : index
  {{ m.sizes("%chosen", "!chosen", "selections S C") }}
  %head_groups = arith.maxui %kv_heads, %S : index
  %all_rows = arith.muli %T, %H : index

  // Few tokens are likely from different sequences, so they get tiles of their own.
  %group_heads = arith.divui %H, %head_groups : index
  %tokens_per_tile = arith.ceildivui %T, %c8 : index
  %wanted = arith.muli %tokens_per_tile, %group_heads : index
  %are_few = arith.cmpi eq, %tokens_per_tile, %c1 : index
  %small_tile = arith.constant {{ most_split_queries }} : index
  %large_tile = arith.constant {{ most_queries }} : index
  %most_queries = arith.select %are_few, %small_tile, %large_tile : index
  %tile = arith.minui %wanted, %most_queries : index
  %query_count = arith.muli %T, %group_heads : index
  %tiles = arith.ceildivui %query_count, %tile : index

  // The table may be far wider than the sequences, so beyond a point workgroups take several segments in turn.
  {{ segments.segment_count("%all_segments", "%reach") }}
  {{ segments.window_segment() }}
  %span = arith.addi %window, %large_tile : index
  %span_pages = arith.ceildivui %span, %c64 : index
  %span_segments = arith.ceildivui %span_pages, %window_segment : index
  %window_segments = arith.addi %span_segments, %c1 : index
  %segments = arith.select %has_window, %window_segments, %all_segments : index
  %enough = arith.constant {{ enough_workgroups }} : index
  %all_tiles = arith.muli %tiles, %head_groups : index
  %wanted_splits = arith.ceildivui %enough, %all_tiles : index
  %useful_splits = arith.minui %segments, %wanted_splits : index
  %slot_floats = arith.muli %all_rows, %width : index
  %split_floats = arith.muli %segments, %slot_floats : index
  %most_floats = arith.constant {{ most_split_floats }} : index
  %has_room = arith.cmpi ule, %split_floats, %most_floats : index
  %kv_splits = arith.select %has_room, %useful_splits, %c1 : index
  %is_whole = arith.cmpi eq, %kv_splits, %c1 : index
  %whole_slots = arith.minui %segments, %c2 : index
  %slots = arith.select %is_whole, %whole_slots, %segments : index
  %group_splits = arith.muli %kv_splits, %head_groups : index

  // Products in 16 bits need room for each split's rounded queries. They add about as much error as f16 has, so
  // the operator, which promises less, keeps them for bf16. Rounding a page pays only if several heads read it.
  %both_sizes = arith.ori %depth, %width : index
  %odd_channels = arith.remui %both_sizes, %c32 : index
  %has_whole_groups = arith.cmpi eq, %odd_channels, %c0 : index
  %may_round = arith.cmpi uge, %bits, {{ "%c16" if in_model is defined else "%c17" }} : index
  %fewest_heads = arith.constant {{ fewest_rounding_heads }} : index
  %sharing_heads = arith.divui %H, %kv_heads : index
  %pays = arith.cmpi uge, %sharing_heads, %fewest_heads : index
  %can_round = arith.andi %has_whole_groups, %may_round : i1
  %rounds = arith.andi %can_round, %pays : i1
  %query_pairs = arith.divui %depth, %c2 : index
  %step_lines = arith.ceildivui %depth, %c512 : index
  %step_words = arith.muli %step_lines, %c16 : index
  %query_words = arith.addi %query_pairs, %step_words : index
  %rounded_width = arith.select %rounds, %query_words, %c0 : index
  {{ rounded_rows() }}
  %rounded_pitch = arith.maxui %rounded_width, %c1 : index
  %sums, %states, %extents, %rounded = flow.dispatch @attention::@attend[%tiles, %group_splits](%queries, %pages, {{ paging.batch }}, %chosen, %selections, %S, %C,
      %T, %H, %depth, %width, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer, %tile, %segments, %slots, %kv_splits,
      %rounded_width, %rounded_pitch, %window, %scale)
      : (!heads{%T, %H, %depth}, {{ paging.sized_pages }}, {{ paging.sized_batch }}, !chosen{%selections, %S, %C},
         {{ (["index"] * 22) | join(", ") }}, f32)
      -> ({{ segments.slot_types }}, tensor<?x?x?xi32>{%kv_splits, %rounded_rows, %rounded_pitch})

  %each = arith.ceildivui %all_rows, %c512 : index
  {{ m.sizes("%sinks", "!vector", "sink_count") if has_sinks }}
  %joiners = arith.ceildivui %all_rows, %each : index
{% if encodes %}
  %columns = arith.muli %H, %V : index
  %groups = arith.divui %columns, %c32 : index
  %stride = util.call @row_stride(%groups, %encoded_width) : (index, index) -> index
{% endif %}
  %y, %lse = flow.dispatch @joining_for_{{ name }}::@{{ join }}[%joiners, %c1](%sums, %states, %extents, %all_rows, %each, %slots, %width, %V
      {{- ", %sinks, %H" if has_sinks }}{{ ", %T, %H, %encoded_width, %stride" if encodes }})
      : ({{ segments.slot_types }}{{ ", index" * 5 }}{{ ", !vector{%sink_count}, index" if has_sinks }}{{ ", index" * 4 if encodes }})
      -> ({{ "!encoded{%T, %stride}" if encodes else "!heads{%T, %H, %V}" }}, !rows{%T, %H})
  util.return %y, %lse : {{ "!encoded" if encodes else "!heads" }}, !rows
}
{% endfor %}
