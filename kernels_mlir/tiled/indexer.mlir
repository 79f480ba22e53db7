{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "tiled/macros.mlir" as t %}
// Learned sparse attention. The cache's pages hold index keys in the keys' place, and latents in the values'. Each token
// rates all that it sees, and the latents of its best are gathered into pages of its own, for @attend.
{% set cache = "memref<?x?x?x?xi16>" %}
{% set lanes = 64 if target.llvm_cpu == "x86-64-v4" else 16 %}
{% set scores, keys = "vector<%dxf32>" % lanes, "vector<%dxi32>" % lanes %}
{% set enough_workgroups, heads_at_once = 256, 4 %}
!selected = tensor<?x?xi32>  // [tokens, positions in ascending order]

// Subtracts each row's mean, which turns an @rms_norm into a LayerNorm.
util.func private @centre(%x: !rows) -> !rows {
  {{ m.sizes("%x", "!rows", "T H") }}
  {{ m.filled("%zeros", "0.0", "f32", "!vector", "%T") }}
  %sums = linalg.reduce { arith.addf } ins(%x : !rows) outs(%zeros : !vector) dimensions = [1]
  %empty = tensor.empty(%T, %H) : !rows
  %y = linalg.generic {{ loops("th,t->th") }} ins(%x, %sums : !rows, !vector) outs(%empty : !rows) {
  ^bb0(%value: f32, %sum: f32, %unused: f32):
    %count_i32 = arith.index_cast %H : index to i32
    %count = arith.sitofp %count_i32 : i32 to f32
    %mean = arith.divf %sum, %count : f32
    %centred = arith.subf %value, %mean : f32
    linalg.yield %centred : f32
  } -> !rows
  util.return %y : !rows
}

stream.executable private @rating {
  {{ t.export("rate_tokens") }}
  builtin.module {
    // Writes the sort key of each seen token's sum of weight * relu(query . key). A workgroup takes every %splits-th page of a token.
    func.func @rate_tokens(%queries_binding: !stream.binding, %weights_binding: !stream.binding, %pages_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %T: index, %H: index, %D: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index, %page_size: index,
        %B: index, %M: index, %layer: index, %splits: index, %most: index, %ratings_binding: !stream.binding) {
      {{ paging.limits() }}
      {{ m.indices(3) }}
      {{ t.bind("queries", "memref<?x?x?xf32>", "%T, %H, %D") }}
      {{ t.bind("weights", "memref<?x?xf32>", "%T, %H") }}
      {{ t.bind("pages", cache, "%layers, %blocks, %kv_heads, %page_size") }}
      {{ paging.bind_batch("%T") }}
      {{ t.bind("ratings", "memref<?x?xi32>", "%T, %capacity") }}
      %token = stream.dispatch.workgroup.id[0] : index
      %split = stream.dispatch.workgroup.id[1] : index
      {{ paging.find_token() }}
      %must_choose = arith.cmpi uge, %position, %most : index
      %seen_pages = arith.addi %page, %c1 : index
      %rated_pages = arith.select %must_choose, %seen_pages, %c0 : index
      %is_bf16 = arith.cmpi ugt, %bits, %c16 : index
      %zeros = arith.constant dense<0.0> : {{ scores }}
      scf.for %own_page = %split to %rated_pages step %splits {
        %block_id = memref.load %tables[%sequence, %own_page] : memref<?x?xi64>
        {{ m.clamped("%block", "%block_id", "%last_block") }}
        %page_start = arith.muli %own_page, %c64 : index
        scf.for %place = %c0 to %c64 step %c{{ lanes }} {
          %rating = scf.for %first_head = %c0 to %H step %c{{ heads_at_once }} iter_args(%rating_0 = %zeros) -> {{ scores }} {
{% set all_scores = ([scores] * heads_at_once) | join(", ") %}
{% for n in range(heads_at_once) %}
            %head_{{ n }} = arith.addi %first_head, %c{{ n }} : index
{% endfor %}
            %dots:{{ heads_at_once }} = scf.if %is_bf16 -> ({{ all_scores }}) {
{% for type in ["bf16", "f16"] %}
              %sums:{{ heads_at_once }} = scf.for %channel = %c0 to %D step %c1
                  iter_args({% for n in range(heads_at_once) %}%sum_{{ n }} = %zeros{{ ", " if not loop.last }}{% endfor %}) -> ({{ all_scores }}) {
                {{ paging.entry_index("%at", "key", "%channel", "%D") }}
                %halves = vector.load %pages[%layer, %block, %c0, %at] : {{ cache }}, vector<{{ lanes }}xi16>
                %narrow = arith.bitcast %halves : vector<{{ lanes }}xi16> to vector<{{ lanes }}x{{ type }}>
                %key = arith.extf %narrow : vector<{{ lanes }}x{{ type }}> to {{ scores }}
{% for n in range(heads_at_once) %}
                %query_{{ n }} = memref.load %queries[%token, %head_{{ n }}, %channel] : memref<?x?x?xf32>
                %queries_{{ n }} = vector.broadcast %query_{{ n }} : f32 to {{ scores }}
                %next_{{ n }} = vector.fma %queries_{{ n }}, %key, %sum_{{ n }} : {{ scores }}
{% endfor %}
                scf.yield {% for n in range(heads_at_once) %}%next_{{ n }}{{ ", " if not loop.last }}{% endfor %} : {{ all_scores }}
              }
              scf.yield {% for n in range(heads_at_once) %}%sums#{{ n }}{{ ", " if not loop.last }}{% endfor %} : {{ all_scores }}
            } {{ "else {" if loop.first }}
{% endfor %}
{% for n in range(heads_at_once) %}
            {{ m.bounded("%positive_" ~ n, "%dots#" ~ n, "olt", "%zeros", scores) }}
            %weight_{{ n }} = memref.load %weights[%token, %head_{{ n }}] : memref<?x?xf32>
            %weights_{{ n }} = vector.broadcast %weight_{{ n }} : f32 to {{ scores }}
            %rating_{{ n + 1 }} = vector.fma %positive_{{ n }}, %weights_{{ n }}, %rating_{{ n }} : {{ scores }}
{% endfor %}
            scf.yield %rating_{{ heads_at_once }} : {{ scores }}
          }
          {{ m.sort_key("%sort_keys", "%rating", lanes) }}
          %first_position = arith.addi %page_start, %place : index
          vector.store %sort_keys, %ratings[%token, %first_position] : memref<?x?xi32>, {{ keys }}
        }
      }
      return
    }
  }
}

{# Defines `name` as how many of a token's ratings compare to `bound` in this way. #}
{% macro count(name, comparison, bound) %}
        {{ name }}_bounds = vector.broadcast {{ bound }} : i32 to vector<32xi32>
        {{ name }}_by_lane = scf.for %at = %c0 to %seen step %c32 iter_args(%so_far = %no_counts) -> vector<32xi32> {
          %some = vector.load %ratings[%token, %at] : memref<?x?xi32>, vector<32xi32>
          %hits = arith.cmpi {{ comparison }}, %some, {{ name }}_bounds : vector<32xi32>
          %ones = arith.extui %hits : vector<32xi1> to vector<32xi32>
          %more = arith.addi %so_far, %ones : vector<32xi32>
          scf.yield %more : vector<32xi32>
        }
        {{ name }}_i32 = vector.reduction <add>, {{ name }}_by_lane : vector<32xi32> into i32
        {{ name }} = arith.index_cast {{ name }}_i32 : i32 to index
{% endmacro %}

stream.executable private @keeping {
  {{ t.export("keep_best_tokens") }}
  builtin.module {
    // Finds a token's %most-th best rating bit by bit, and then lists the positions that reach it. The earlier wins a tie.
    func.func @keep_best_tokens(%ratings_binding: !stream.binding, %positions_binding: !stream.binding,
        %T: index, %capacity: index, %most: index, %selected_binding: !stream.binding) {
      {{ m.indices(0, 1, 32) }}
      {{ t.bind("ratings", "memref<?x?xi32>", "%T, %capacity") }}
      {{ t.bind("positions", "memref<?xi64>", "%T") }}
      {{ t.bind("selected", "memref<?x?xi32>", "%T, %most") }}
      %token = stream.dispatch.workgroup.id[0] : index
      %last_position = arith.subi %capacity, %c1 : index
      %position_id = memref.load %positions[%token] : memref<?xi64>
      {{ paging.seen() }}
      %must_choose = arith.cmpi ugt, %seen, %most : index
      scf.if %must_choose {
        %lowest = arith.constant {{ -(2 ** 31) }} : i32
        %no_counts = arith.constant dense<0> : vector<32xi32>
        %vectors = arith.ceildivui %seen, %c32 : index
        %padded = arith.muli %vectors, %c32 : index
        scf.for %at = %seen to %padded step %c1 {
          memref.store %lowest, %ratings[%token, %at] : memref<?x?xi32>
        }
        %threshold = scf.for %round = %c0 to %c32 step %c1 iter_args(%reached = %lowest) -> i32 {
          %shift = arith.index_cast %round : index to i32
          %bit = arith.shrui %lowest, %shift : i32
          %trial = arith.addi %reached, %bit : i32
          {{ count("%reaching", "sge", "%trial") }}
          %are_enough = arith.cmpi uge, %reaching, %most : index
          %next = arith.select %are_enough, %trial, %reached : i32
          scf.yield %next : i32
        }
        {{ count("%better", "sgt", "%threshold") }}
        %wanted_ties = arith.subi %most, %better : index
        %all, %no_ties = scf.for %at = %c0 to %seen step %c1 iter_args(%listed = %c0, %ties = %wanted_ties) -> (index, index) {
          %rating = memref.load %ratings[%token, %at] : memref<?x?xi32>
          %is_better = arith.cmpi sgt, %rating, %threshold : i32
          %is_equal = arith.cmpi eq, %rating, %threshold : i32
          %wants_tie = arith.cmpi ne, %ties, %c0 : index
          %is_tie = arith.andi %is_equal, %wants_tie : i1
          %is_kept = arith.ori %is_better, %is_tie : i1
          scf.if %is_kept {
            {{ t.store_index("%at", "%selected[%token, %listed]", "memref<?x?xi32>") }}
          }
          %kept_step = arith.index_castui %is_kept : i1 to index
          %tie_step = arith.index_castui %is_tie : i1 to index
          %next_listed = arith.addi %listed, %kept_step : index
          %next_ties = arith.subi %ties, %tie_step : index
          scf.yield %next_listed, %next_ties : index, index
        }
      } else {
        scf.for %at = %c0 to %seen step %c1 {
          {{ t.store_index("%at", "%selected[%token, %at]", "memref<?x?xi32>") }}
        }
      }
      return
    }
  }
}

// The %most positions that each token rates best, or all that it sees. Only the order of the ratings counts, so they need no scale.
util.func private @select_tokens(%queries: !heads, %weights: !rows, %pages: !pages, %bits: index, %layer: index, {{ paging.batch_arguments }},
    %most: index) -> !selected {
  {{ m.indices(1, 64, enough_workgroups) }}
  {{ paging.sizes() }}
  {{ m.sizes("%queries", "!heads", "T H D") }}
  {{ m.sizes("%weights", "!rows", "weight_rows weight_columns") }}
  %capacity = arith.muli %M, %c64 : index
  %wanted_splits = arith.ceildivui %c{{ enough_workgroups }}, %T : index
  %splits = arith.minui %wanted_splits, %M : index
  %ratings = flow.dispatch @rating::@rate_tokens[%T, %splits](%queries, %weights, %pages, {{ paging.batch }},
      %T, %H, %D, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer, %splits, %most)
      : (!heads{%T, %H, %D}, !rows{%weight_rows, %weight_columns}, {{ paging.sized_pages }}, {{ paging.sized_batch }}{{ ", index" * 13 }})
      -> !selected{%T, %capacity}
  %padded, %selected = flow.dispatch @keeping::@keep_best_tokens[%T, %c1](%ratings, %positions, %T, %capacity, %most)
      : (!selected{%T, %capacity}, !integers{%position_count}, index, index, index) -> (%ratings{%T, %capacity}, !selected{%T, %most})
  util.return %selected : !selected
}

stream.executable private @gathering {
  {{ t.export("gather_latents") }}
  builtin.module {
    // A workgroup fills one of a token's %P pages, eight latents by eight channels at a time. The last latent fills up the rest.
    func.func @gather_latents(%selected_binding: !stream.binding, %pages_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %T: index, %most: index, %P: index, %depth: index, %layers: index, %blocks: index, %kv_heads: index, %page_size: index,
        %B: index, %M: index, %layer: index, %gathered_binding: !stream.binding,
        %own_sequences_binding: !stream.binding, %own_positions_binding: !stream.binding, %own_tables_binding: !stream.binding) {
      {{ paging.limits() }}
      {{ m.indices(3, 5, 6, 7) }}
      {{ t.bind("selected", "memref<?x?xi32>", "%T, %most") }}
      {{ t.bind("pages", cache, "%layers, %blocks, %kv_heads, %page_size") }}
      {{ paging.bind_batch("%T") }}
      {{ t.bind("gathered", "memref<?x?x?x64xi16>", "%T, %P, %depth") }}
      {{ t.bind("own_sequences", "memref<?xi64>", "%T") }}
      {{ t.bind("own_positions", "memref<?xi64>", "%T") }}
      {{ t.bind("own_tables", "memref<?x?xi64>", "%T, %P") }}
      %own_page = stream.dispatch.workgroup.id[0] : index
      %token = stream.dispatch.workgroup.id[1] : index
      {{ paging.find_token() }}
      %last_choice = arith.subi %most, %c1 : index
      %last = arith.minui %position, %last_choice : index
      %first_block = arith.muli %token, %P : index
      %own_block = arith.addi %first_block, %own_page : index
      %own_block_id = arith.index_cast %own_block : index to i64
      memref.store %own_block_id, %own_tables[%token, %own_page] : memref<?x?xi64>
      %is_first = arith.cmpi eq, %own_page, %c0 : index
      scf.if %is_first {
        %token_id = arith.index_cast %token : index to i64
        %last_id = arith.index_cast %last : index to i64
        memref.store %token_id, %own_sequences[%token] : memref<?xi64>
        memref.store %last_id, %own_positions[%token] : memref<?xi64>
      }

      %vectors = arith.ceildivui %depth, %c16 : index
      %width = arith.muli %vectors, %c16 : index
      %value_halves = arith.muli %width, %c64 : index
      %values_start = arith.subi %page_size, %value_halves : index
      %first_choice = arith.muli %own_page, %c64 : index
      %is_used = arith.cmpi ule, %first_choice, %last : index
      %places = arith.select %is_used, %c64, %c0 : index
      scf.for %place = %c0 to %places step %c8 {
        %choice = arith.addi %first_choice, %place : index
{% for n in range(8) %}
        %wanted_{{ n }} = arith.addi %choice, %c{{ n }} : index
        %choice_{{ n }} = arith.minui %wanted_{{ n }}, %last : index
        %source_id_{{ n }} = memref.load %selected[%token, %choice_{{ n }}] : memref<?x?xi32>
        {{ m.clamped("%source_" ~ n, "%source_id_" ~ n, "%position", "i32") }}
        %page_{{ n }} = arith.divui %source_{{ n }}, %c64 : index
        %place_{{ n }} = arith.remui %source_{{ n }}, %c64 : index
        %block_id_{{ n }} = memref.load %tables[%sequence, %page_{{ n }}] : memref<?x?xi64>
        {{ m.clamped("%block_" ~ n, "%block_id_" ~ n, "%last_block") }}
        %offset_{{ n }} = arith.muli %place_{{ n }}, %width : index
        %start_{{ n }} = arith.addi %values_start, %offset_{{ n }} : index
{% endfor %}
        scf.for %channel = %c0 to %depth step %c8 {
{% for n in range(8) %}
          %at_{{ n }} = arith.addi %start_{{ n }}, %channel : index
          %round_0_{{ n }} = vector.load %pages[%layer, %block_{{ n }}, %c0, %at_{{ n }}] : {{ cache }}, vector<8xi16>
{% endfor %}
{% for round in range(3) %}{# Three perfect shuffles are a transposition. #}
{% for n in range(8) %}
          %round_{{ round + 1 }}_{{ n }} = vector.shuffle %round_{{ round }}_{{ n // 2 }}, %round_{{ round }}_{{ n // 2 + 4 }}
              {{ [4, 12, 5, 13, 6, 14, 7, 15] if n % 2 else [0, 8, 1, 9, 2, 10, 3, 11] }} : vector<8xi16>, vector<8xi16>
{% endfor %}
{% endfor %}
{% for n in range(8) %}
          %row_{{ n }} = arith.addi %channel, %c{{ n }} : index
          vector.store %round_3_{{ n }}, %gathered[%token, %own_page, %row_{{ n }}, %place] : memref<?x?x?x64xi16>, vector<8xi16>
{% endfor %}
        }
      }
      return
    }
  }
}

// A cache of one layer, and a batch for it in which each token is a sequence that ends after its selected latents.
util.func private @gather_latents(%selected: !selected, %pages: !pages, %layer: index, {{ paging.batch_arguments }},
    %most: index, %depth: index) -> (!pages, !integers, !integers, !table) {
  {{ m.indices(1, 64) }}
  {{ paging.sizes() }}
  {{ m.sizes("%selected", "!selected", "selected_rows selected_columns") }}
  %most_pages = arith.ceildivui %most, %c64 : index
  %P = arith.minui %most_pages, %M : index
  %own_blocks = arith.muli %position_count, %P : index
  %own_size = arith.muli %depth, %c64 : index
  %gathered, %own_sequences, %own_positions, %own_tables = flow.dispatch @gathering::@gather_latents[%P, %position_count](
      %selected, %pages, {{ paging.batch }}, %position_count, %most, %P, %depth, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer)
      : (!selected{%selected_rows, %selected_columns}, {{ paging.sized_pages }}, {{ paging.sized_batch }}{{ ", index" * 11 }})
      -> (!pages{%c1, %own_blocks, %c1, %own_size}, !integers{%position_count}, !integers{%position_count}, !table{%position_count, %P})
  util.return %gathered, %own_sequences, %own_positions, %own_tables : !pages, !integers, !integers, !table
}
