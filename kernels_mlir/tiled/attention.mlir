{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "tiled/macros.mlir" as t %}
// Attention by online softmax. A query is one (token, head) pair. A head group is the heads that share both a KV
// head and a selection. A workgroup takes some queries of one head group through one segment of its pages, so that
// it reads each page once for all of them.
// Segments begin at fixed positions and are joined in order, so prefill and decode give the same bits.
{% set most_queries, enough_workgroups = 48, 120 %}
{% set lookup, state = "memref<%dxi32>" % most_queries, "memref<%dxf32>" % most_queries %}
{% set cache = "memref<?x?x?x?xi16>" %}
{% set cache_page = "memref<1x1x1x1xi16, strided<[?, ?, ?, 1], offset: ?>>" %}
{% set segment_sums = "memref<1x1x1xf32, strided<[?, ?, 1], offset: ?>>" %}

{% set listed = "memref.load %chosen[%selection, %stream, @] : memref<?x?x?xi64>" %}

{# Defines `name` as the page at place `entry` of the selection, and `name`_page as its place in the sequence. #}
{% macro page_of(name, entry) %}
          {{ paging.selected_page(name ~ "_page", entry, listed) }}
          {{ name }}_id = memref.load %tables[%sequence, {{ name }}_page_in_table] : memref<?x?xi64>
          {{ m.clamped(name ~ "_block", name ~ "_id", "%last_block") }}
          {{ name }} = memref.subview %pages[%layer, {{ name }}_block, %kv_head, 0] [1, 1, 1, 1] [1, 1, 1, 1] : {{ cache }} to {{ cache_page }}
{% endmacro %}

{# For each segment and query: its weighted sum, and the maximum and total behind that, in base 2. A query's
   extent is how many of its segments are written. #}
{% macro bind_segments() %}
      {{ t.bind("sums", "memref<?x?x?xf32>", "%segments, %all_rows, %width") }}
      {{ t.bind("states", "memref<?x?x2xf32>", "%segments, %all_rows") }}
      {{ t.bind("extents", "memref<?xi32>", "%all_rows") }}
      %zero = arith.constant 0.0 : f32
      %zeros = arith.constant dense<0.0> : vector<16xf32>
      %lowest = arith.constant -3.0e38 : f32
{% endmacro %}

{% macro segment_weight() %}
          %maximum = memref.load %states[%segment, %row, %c0] : memref<?x?x2xf32>
          %gap = arith.subf %maximum, %peak : f32
          %natural_gap = arith.mulf %gap, %ln_2 : f32
          %weight = math.exp %natural_gap : f32
{% endmacro %}

stream.executable private @attention {
  {{ t.export("attend") }}
  {{ t.export("join") }}
  builtin.module {
    func.func @attend(%queries_binding: !stream.binding, %pages_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %chosen_binding: !stream.binding, %selections: index, %S: index, %C: index,
        %T: index, %H: index, %depth: index, %width: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index,
        %page_size: index, %B: index, %M: index, %layer: index, %tile: index, %segments: index, %kv_splits: index, %scale: f32,
        %sums_binding: !stream.binding, %states_binding: !stream.binding, %extents_binding: !stream.binding) {
      {{ paging.limits() }}
      %all_rows = arith.muli %T, %H : index
      {{ t.bind("queries", "memref<?x?xf32>", "%all_rows, %depth") }}
      {{ t.bind("pages", cache, "%layers, %blocks, %kv_heads, %page_size") }}
      {{ paging.bind_batch("%T") }}
      {{ t.bind("chosen", "memref<?x?x?xi64>", "%selections, %S, %C") }}
      {{ paging.selection_limits() }}
      {{ bind_segments() }}
      %query_rows = memref.alloca() : {{ lookup }}
      %query_lengths = memref.alloca() : {{ lookup }}
      %maxima = memref.alloca() : {{ state }}
      %totals = memref.alloca() : {{ state }}
      %log2_e = arith.constant 1.44269504089 : f32
      %base2_scale = arith.mulf %scale, %log2_e : f32

      %tile_index = stream.dispatch.workgroup.id[0] : index
      %group_split = stream.dispatch.workgroup.id[1] : index
      %head_group = arith.divui %group_split, %kv_splits : index
      %head_groups = arith.maxui %kv_heads, %S : index
      {{ m.share("%kv_head", "%head_group", "%kv_heads", "%head_groups") }}
      {{ m.share("%stream", "%head_group", "%S", "%head_groups") }}
      %first_segment = arith.remui %group_split, %kv_splits : index
      %is_first_split = arith.cmpi eq, %first_segment, %c0 : index
      %segment_pages = arith.constant {{ segment_blocks }} : index
      %group_heads = arith.divui %H, %head_groups : index
      %first_head = arith.muli %head_group, %group_heads : index
      %query_count = arith.muli %T, %group_heads : index
      %tile_start = arith.muli %tile_index, %tile : index
      %tile_limit = arith.addi %tile_start, %tile : index
      %tile_end = arith.minui %tile_limit, %query_count : index

      // Each pass takes the next queries that share a sequence.
      %done = scf.while (%next = %tile_start) : (index) -> index {
        %more = arith.cmpi ult, %next, %tile_end : index
        scf.condition(%more) %next : index
      } do {
      ^bb0(%first: index):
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
        %needed = arith.ceildivui %entries, %segment_pages : index
        %wanted = arith.maxui %needed, %c1 : index
        %used = arith.minui %wanted, %segments : index
        scf.for %segment = %first_segment to %used step %kv_splits {
          scf.for %i = %c0 to %count step %c1 {
            memref.store %lowest, %maxima[%i] : {{ state }}
            memref.store %zero, %totals[%i] : {{ state }}
            {{ t.load_index("%row", "%query_rows[%i]", lookup) }}
            scf.for %channel = %c0 to %width step %c16 {
              vector.store %zeros, %sums[%segment, %row, %channel] : memref<?x?x?xf32>, vector<16xf32>
            }
          }
          %own_sums = memref.subview %sums[%segment, 0, 0] [1, 1, 1] [1, 1, 1] : memref<?x?x?xf32> to {{ segment_sums }}
          %first_entry = arith.muli %segment, %segment_pages : index
          %segment_end = arith.addi %first_entry, %segment_pages : index
          %end_entry = arith.minui %entries, %segment_end : index
          %final_entry = arith.subi %end_entry, %c1 : index
          scf.for %entry = %first_entry to %end_entry step %c1 {
            %following = arith.addi %entry, %c1 : index
            %next_entry = arith.minui %following, %final_entry : index
            {{ page_of("%this", "%entry") }}
            {{ page_of("%coming", "%next_entry") }}
            %start = arith.muli %this_page, %c64 : index
            %status = iree_codegen.ukernel.generic "ktiree_attend_block"
                ins(%queries, %this, %coming, %query_rows, %query_lengths
                    : memref<?x?xf32>, {{ cache_page }}, {{ cache_page }}, {{ lookup }}, {{ lookup }})
                outs(%maxima, %totals, %own_sums : {{ state }}, {{ state }}, {{ segment_sums }})
                (%count, %depth, %width, %bits, %start, %base2_scale : index, index, index, index, index, f32)
                {{ t.microkernel(8) }}
          }
          scf.for %i = %c0 to %count step %c1 {
            {{ t.load_index("%row", "%query_rows[%i]", lookup) }}
            %maximum = memref.load %maxima[%i] : {{ state }}
            %total = memref.load %totals[%i] : {{ state }}
            memref.store %maximum, %states[%segment, %row, %c0] : memref<?x?x2xf32>
            memref.store %total, %states[%segment, %row, %c1] : memref<?x?x2xf32>
          }
        }
        scf.if %is_first_split {
          scf.for %i = %c0 to %count step %c1 {
            {{ t.load_index("%row", "%query_rows[%i]", lookup) }}
            {{ t.store_index("%used", "%extents[%row]", "memref<?xi32>") }}
          }
        }
        %after = arith.addi %first, %count : index
        scf.yield %after : index
      }
      return
    }

    // A workgroup joins the segments of one token. Those that it does not see add exact zeros.
    func.func @join(%sums_binding: !stream.binding, %states_binding: !stream.binding, %extents_binding: !stream.binding, %all_rows: index, %H: index,
        %segments: index, %width: index, %V: index, %y_binding: !stream.binding, %lse_binding: !stream.binding) {
      {{ m.indices(0, 1, 16) }}
      {{ bind_segments() }}
      {{ t.bind("y", "memref<?x?xf32>", "%all_rows, %V") }}
      {{ t.bind("lse", "memref<?xf32>", "%all_rows") }}
      %ln_2 = arith.constant 0.69314718056 : f32
      %token = stream.dispatch.workgroup.id[0] : index
      %first_row = arith.muli %token, %H : index
      %end_row = arith.addi %first_row, %H : index
      scf.for %row = %first_row to %end_row step %c1 {
        {{ t.load_index("%extent", "%extents[%row]", "memref<?xi32>") }}
        %peak = scf.for %segment = %c0 to %extent step %c1 iter_args(%so_far = %lowest) -> f32 {
          %maximum = memref.load %states[%segment, %row, %c0] : memref<?x?x2xf32>
          {{ m.bounded("%higher", "%so_far", "olt", "%maximum", "f32") }}
          scf.yield %higher : f32
        }
        %total = scf.for %segment = %c0 to %extent step %c1 iter_args(%so_far = %zero) -> f32 {
          %own = memref.load %states[%segment, %row, %c1] : memref<?x?x2xf32>
          {{ segment_weight() }}
          %next = math.fma %own, %weight, %so_far : f32
          scf.yield %next : f32
        }
        {{ m.nonzero("%divisor", "%total") }}
        %natural_peak = arith.mulf %peak, %ln_2 : f32
        {{ m.log_sum("%logarithm", "%total", "%natural_peak") }}
        memref.store %logarithm, %lse[%row] : memref<?xf32>
        scf.for %segment = %c0 to %extent step %c1 {
          {{ segment_weight() }}
          %share = arith.divf %weight, %divisor : f32
          %shares = vector.broadcast %share : f32 to vector<16xf32>
          %is_first = arith.cmpi eq, %segment, %c0 : index
          scf.for %channel = %c0 to %V step %c16 {
            %sum = vector.load %sums[%segment, %row, %channel] : memref<?x?x?xf32>, vector<16xf32>
            %channel_end = arith.addi %channel, %c16 : index
            %whole = arith.cmpi ule, %channel_end, %V : index
            // Masked access is slow on some CPUs.
            scf.if %whole {
              %earlier = vector.load %y[%row, %channel] : memref<?x?xf32>, vector<16xf32>
              %base = arith.select %is_first, %zeros, %earlier : vector<16xf32>
              %next = vector.fma %sum, %shares, %base : vector<16xf32>
              vector.store %next, %y[%row, %channel] : memref<?x?xf32>, vector<16xf32>
            } else {
              %earlier = vector.transfer_read %y[%row, %channel], %zero : memref<?x?xf32>, vector<16xf32>
              %base = arith.select %is_first, %zeros, %earlier : vector<16xf32>
              %next = vector.fma %sum, %shares, %base : vector<16xf32>
              vector.transfer_write %next, %y[%row, %channel] : vector<16xf32>, memref<?x?xf32>
            }
          }
        }
      }
      return
    }
  }
}

util.func private @attend(%queries: !heads, %pages: !pages, %bits: index, %layer: index, {{ paging.batch_arguments }},
    %chosen: !chosen, %reach: index, %scale: f32, %V: index) -> (!heads, !rows) {
  {{ m.indices(1, 8, 16, most_queries, enough_workgroups) }}
  {{ m.sizes("%queries", "!heads", "T H depth") }}
  {{ paging.sizes() }}
  %vectors = arith.ceildivui %V, %c16 : index
  %width = arith.muli %vectors, %c16 : index
  {{ m.sizes("%chosen", "!chosen", "selections S C") }}
  %head_groups = arith.maxui %kv_heads, %S : index
  // Few tokens are likely from different sequences, so they get a workgroup each.
  %group_heads = arith.divui %H, %head_groups : index
  %tokens_per_tile = arith.ceildivui %T, %c8 : index
  %wanted = arith.muli %tokens_per_tile, %group_heads : index
  %tile = arith.minui %wanted, %c{{ most_queries }} : index
  %query_count = arith.muli %T, %group_heads : index
  %tiles = arith.ceildivui %query_count, %tile : index
  %segment_pages = arith.constant {{ segment_blocks }} : index
  %segments = arith.ceildivui %reach, %segment_pages : index
  // The table may be far wider than the sequences, so beyond a point workgroups take several segments in turn.
  %most_kv_splits = arith.ceildivui %c{{ enough_workgroups }}, %head_groups : index
  %kv_splits = arith.minui %segments, %most_kv_splits : index
  %group_splits = arith.muli %kv_splits, %head_groups : index
  %all_rows = arith.muli %T, %H : index
{% set segment_types = "!heads{%segments, %all_rows, %width}, tensor<?x?x2xf32>{%segments, %all_rows}, tensor<?xi32>{%all_rows}" %}
  %sums, %states, %extents = flow.dispatch @attention::@attend[%tiles, %group_splits](%queries, %pages, {{ paging.batch }}, %chosen, %selections, %S, %C,
      %T, %H, %depth, %width, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer, %tile, %segments, %kv_splits, %scale)
      : (!heads{%T, %H, %depth}, {{ paging.sized_pages }}, {{ paging.sized_batch }}, !chosen{%selections, %S, %C},
         {{ (["index"] * 18) | join(", ") }}, f32)
      -> ({{ segment_types }})
  %y, %lse = flow.dispatch @attention::@join[%T, %c1](%sums, %states, %extents, %all_rows, %H, %segments, %width, %V)
      : ({{ segment_types }}, index, index, index, index, index) -> (!heads{%T, %H, %V}, !rows{%T, %H})
  util.return %y, %lse : !heads, !rows
}
