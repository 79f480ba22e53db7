{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "tuned/macros.mlir" as t %}
// Attention by online softmax. A query is one (token, head) pair. A workgroup takes some queries of one
// KV head through the cache block by block, so that it reads each block once for all of them.
{% set most_queries = 48 %}
{% set lookup, state = "memref<%dxi32>" % most_queries, "memref<%dxf32>" % most_queries %}
{% set cache = "memref<?x?x?x?x?xf16>" %}
{% set cache_block = "memref<1x1x1x1x1xf16, strided<[?, ?, ?, ?, 1], offset: ?>>" %}

{# Defines `name` as the start of entry `page` of the sequence's table within `source`. #}
{% macro block_of(name, source, page) %}
          {{ name }}_id = memref.load %tables[%sequence, {{ page }}] : memref<?x?xi64>
          {{ m.clamped(name ~ "_index", name ~ "_id", "%last_block") }}
          {{ name }} = memref.subview {{ source }}[%layer, {{ name }}_index, %kv_head, 0, 0] [1, 1, 1, 1, 1] [1, 1, 1, 1, 1]
              : {{ cache }} to {{ cache_block }}
{% endmacro %}

{# Loops over the 16-channel pieces of the results of the first `count` queries. #}
{% macro each_piece(count) %}
        scf.for %i = %c0 to {{ count }} step %c1 {
          {{ t.load_index("%row", "%query_rows[%i]", lookup) }}
          scf.for %channel = %c0 to %width step %c16 {
            {{ caller() }}
          }
        }
{% endmacro %}

stream.executable private @attention {
  {{ t.export("attend") }}
  builtin.module {
    func.func @attend(%queries_binding: !stream.binding, %keys_binding: !stream.binding, %values_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %T: index, %H: index, %depth: index, %width: index, %layers: index, %blocks: index, %kv_heads: index,
        %B: index, %M: index, %layer: index, %tile: index, %scale: f32, %y_binding: !stream.binding) {
      {{ paging.limits() }}
      {{ m.indices(16) }}
      %all_rows = arith.muli %T, %H : index
      {{ t.bind("queries", "memref<?x?xf32>", "%all_rows, %depth") }}
      {{ t.bind("keys", cache, "%layers, %blocks, %kv_heads, %depth, %c64") }}
      {{ t.bind("values", cache, "%layers, %blocks, %kv_heads, %c64, %width") }}
      {{ t.bind("sequences", "memref<?xi64>", "%T") }}
      {{ t.bind("positions", "memref<?xi64>", "%T") }}
      {{ t.bind("tables", "memref<?x?xi64>", "%B, %M") }}
      {{ t.bind("y", "memref<?x?xf32>", "%all_rows, %width") }}
      %query_rows = memref.alloca() : {{ lookup }}
      %query_positions = memref.alloca() : {{ lookup }}
      %maxima = memref.alloca() : {{ state }}
      %totals = memref.alloca() : {{ state }}
      %zero = arith.constant 0.0 : f32
      %lowest = arith.constant -3.0e38 : f32
      %log2_e = arith.constant 1.44269504089 : f32
      %base2_scale = arith.mulf %scale, %log2_e : f32

      %tile_index = stream.dispatch.workgroup.id[0] : index
      %kv_head = stream.dispatch.workgroup.id[1] : index
      %group = arith.divui %H, %kv_heads : index
      %first_head = arith.muli %kv_head, %group : index
      %query_count = arith.muli %T, %group : index
      %tile_start = arith.muli %tile_index, %tile : index
      %tile_limit = arith.addi %tile_start, %tile : index
      %tile_end = arith.minui %tile_limit, %query_count : index

      // Each pass takes the next queries that share a sequence.
      %done = scf.while (%next = %tile_start) : (index) -> index {
        %more = arith.cmpi ult, %next, %tile_end : index
        scf.condition(%more) %next : index
      } do {
      ^bb0(%first: index):
        %first_token = arith.divui %first, %group : index
        %sequence_id = memref.load %sequences[%first_token] : memref<?xi64>
        {{ m.clamped("%sequence", "%sequence_id", "%last_sequence") }}
        %count, %farthest = scf.for %query = %first to %tile_end step %c1 iter_args(%taken = %c0, %reach = %c0) -> (index, index) {
          %token = arith.divui %query, %group : index
          %member = arith.remui %query, %group : index
          %token_row = arith.muli %token, %H : index
          %head = arith.addi %first_head, %member : index
          %row = arith.addi %token_row, %head : index
          %position_id = memref.load %positions[%token] : memref<?xi64>
          {{ m.clamped("%position", "%position_id", "%last_position") }}
          %i = arith.subi %query, %first : index
          {{ t.store_index("%row", "%query_rows[%i]", lookup) }}
          {{ t.store_index("%position", "%query_positions[%i]", lookup) }}
          memref.store %lowest, %maxima[%i] : {{ state }}
          memref.store %zero, %totals[%i] : {{ state }}

          %own_sequence = memref.load %sequences[%token] : memref<?xi64>
          %same = arith.cmpi eq, %own_sequence, %sequence_id : i64
          %unbroken = arith.cmpi eq, %i, %taken : index
          %joins = arith.andi %same, %unbroken : i1
          %one_more = arith.addi %taken, %c1 : index
          %farther = arith.maxui %reach, %position : index
          %next_taken = arith.select %joins, %one_more, %taken : index
          %next_reach = arith.select %joins, %farther, %reach : index
          scf.yield %next_taken, %next_reach : index, index
        }

        {% call each_piece("%count") %}
            %zeros = arith.constant dense<0.0> : vector<16xf32>
            vector.store %zeros, %y[%row, %channel] : memref<?x?xf32>, vector<16xf32>
        {% endcall %}
        %last_page = arith.divui %farthest, %c64 : index
        %pages = arith.addi %last_page, %c1 : index
        scf.for %page = %c0 to %pages step %c1 {
          %start = arith.muli %page, %c64 : index
          %following = arith.addi %page, %c1 : index
          %next_page = arith.minui %following, %last_page : index
          {{ block_of("%key_block", "%keys", "%page") }}
          {{ block_of("%value_block", "%values", "%page") }}
          {{ block_of("%next_key_block", "%keys", "%next_page") }}
          %status = iree_codegen.ukernel.generic "ktiree_attend_block"
              ins(%queries, %key_block, %value_block, %next_key_block, %query_rows, %query_positions
                  : memref<?x?xf32>, {{ cache_block }}, {{ cache_block }}, {{ cache_block }}, {{ lookup }}, {{ lookup }})
              outs(%maxima, %totals, %y : {{ state }}, {{ state }}, memref<?x?xf32>)
              (%count, %depth, %width, %start, %base2_scale : index, index, index, index, f32)
              {{ t.microkernel(9) }}
        }
        {% call each_piece("%count") %}
            %total = memref.load %totals[%i] : {{ state }}
            %divisor = vector.broadcast %total : f32 to vector<16xf32>
            %sum = vector.load %y[%row, %channel] : memref<?x?xf32>, vector<16xf32>
            %mean = arith.divf %sum, %divisor : vector<16xf32>
            vector.store %mean, %y[%row, %channel] : memref<?x?xf32>, vector<16xf32>
        {% endcall %}
        %after = arith.addi %first, %count : index
        scf.yield %after : index
      }
      return
    }
  }
}

util.func private @attend_padded(%queries: !heads, %keys: !keys, %values: !values, %layer: index,
    {{ paging.batch_arguments }}, %scale: f32) -> !heads {
  {{ m.indices(8, most_queries) }}
  {{ m.sizes("%queries", "!heads", "T H depth") }}
  {{ m.sizes("%keys", "!keys", "key_layers key_blocks key_heads key_depth") }}
  {{ m.sizes("%values", "!values", "layers blocks kv_heads _ width") }}
  {{ m.sizes("%sequences", "!integers", "sequence_count") }}
  {{ m.sizes("%positions", "!integers", "position_count") }}
  {{ m.sizes("%tables", "!table", "B M") }}
  // Few tokens are likely from different sequences, so they get a workgroup each.
  %group = arith.divui %H, %kv_heads : index
  %tokens_per_tile = arith.ceildivui %T, %c8 : index
  %wanted = arith.muli %tokens_per_tile, %group : index
  %tile = arith.minui %wanted, %c{{ most_queries }} : index
  %query_count = arith.muli %T, %group : index
  %tiles = arith.ceildivui %query_count, %tile : index
  %y = flow.dispatch @attention::@attend[%tiles, %kv_heads](%queries, %keys, %values, {{ paging.batch }},
      %T, %H, %depth, %width, %layers, %blocks, %kv_heads, %B, %M, %layer, %tile, %scale)
      : (!heads{%T, %H, %depth}, !keys{%key_layers, %key_blocks, %key_heads, %key_depth}, !values{%layers, %blocks, %kv_heads, %width},
         !integers{%sequence_count}, !integers{%position_count}, !table{%B, %M},
         index, index, index, index, index, index, index, index, index, index, index, f32) -> !heads{%T, %H, %width}
  util.return %y : !heads
}
