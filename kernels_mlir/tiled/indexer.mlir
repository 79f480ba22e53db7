{% import "common/macros.mlir" as m %}
{% import "common/entries.mlir" as entries %}
{% import "common/paging.mlir" as paging %}
{% import "tiled/macros.mlir" as t %}
// Learned sparse attention: each token rates all the index keys that it sees, and lists its best.
{% set at_once = 8 if target.llvm_cpu == "x86-64-v4" else 4 %}{# Keys whose sums hide the latency of an fma. #}
{% set enough_workgroups, widest_key = 256, 512 %}
{% set heads, widened = "vector<16xf32>", "memref<%dx%dxf32>" % (at_once, widest_key) %}
{% set all_heads = ([heads] * at_once) | join(", ") %}
{% macro each(text) %}{% for n in range(at_once) %}{{ text.replace("@", n | string) }}{{ ", " if not loop.last }}{% endfor %}{% endmacro %}

// [T, D + 1, H padded to 16]: the queries with their heads innermost, and then the heads' weights.
util.func private @by_channel(%queries: !heads, %weights: !rows) -> !heads {
  {{ m.indices(1, 16) }}
  {{ m.sizes("%queries", "!heads", "T H D") }}
  %vectors = arith.ceildivui %H, %c16 : index
  %lanes = arith.muli %vectors, %c16 : index
  %rows = arith.addi %D, %c1 : index
  %last_head = arith.subi %H, %c1 : index
  %last_channel = arith.subi %D, %c1 : index
  %empty = tensor.empty(%T, %rows, %lanes) : !heads
  %y = linalg.generic {{ loops("->tdh") }} outs(%empty : !heads) {
  ^bb0(%unused: f32):
    %token = linalg.index 0 : index
    %row = linalg.index 1 : index
    %lane = linalg.index 2 : index
    %channel = arith.minui %row, %last_channel : index
    %head = arith.minui %lane, %last_head : index
    %query = tensor.extract %queries[%token, %head, %channel] : !heads
    %weight = tensor.extract %weights[%token, %head] : !rows
    %is_query = arith.cmpi ult, %row, %D : index
    %is_head = arith.cmpi ult, %lane, %H : index
    %value = arith.select %is_query, %query, %weight : f32
    %zero = arith.constant 0.0 : f32
    %result = arith.select %is_head, %value, %zero : f32
    linalg.yield %result : f32
  } -> !heads
  util.return %y : !heads
}

stream.executable private @rating {
  {{ t.export("rate_entries") }}
  builtin.module {
    // Writes the sort key of each entry's sum of weight * relu(query . key). A workgroup takes every %splits-th run of 64.
    func.func @rate_entries(%queries_binding: !stream.binding, %pages_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %T: index, %H: index, %D: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index, %page_size: index,
        %B: index, %M: index, %layer: index, %pool: index, %room: index, %splits: index, %most: index, %ratings_binding: !stream.binding) {
      {{ paging.limits() }}
      {{ m.indices(3, 5, 6, 7) }}
      %query_rows = arith.addi %D, %c1 : index
      {{ t.bind("queries", "memref<?x?x?xf32>", "%T, %query_rows, %H") }}
      {{ t.bind("pages", entries.cache, "%layers, %blocks, %kv_heads, %page_size") }}
      {{ paging.bind_batch("%T") }}
      {{ t.bind("ratings", "memref<?x?xi32>", "%T, %room") }}
      %keys = memref.alloca() : {{ widened }}
      %token = stream.dispatch.workgroup.id[0] : index
      %split = stream.dispatch.workgroup.id[1] : index
      {{ paging.find_token() }}
      {{ entries.seen("%seen") }}
      %must_choose = arith.cmpi ugt, %seen, %most : index
      %rated = arith.select %must_choose, %seen, %c0 : index
      %last_entry = arith.subi %seen, %c1 : index
      %first_run = arith.muli %split, %c64 : index
      %stride = arith.muli %splits, %c64 : index
      %zeros = arith.constant dense<0.0> : {{ heads }}
      scf.for %run = %first_run to %rated step %stride {
        %run_end = arith.addi %run, %c64 : index
        scf.for %first = %run to %run_end step %c{{ at_once }} {
          scf.for %n = %c0 to %c{{ at_once }} step %c1 {
            %wanted = arith.addi %first, %n : index
            %entry = arith.minui %wanted, %last_entry : index
            {{ entries.find("%key", "%entry", "%D") }}
            scf.for %channel = %c0 to %D step %c16 {
              %at = arith.addi %key_start, %channel : index
              %halves = vector.load %pages[%layer, %key_block, %c0, %at] : {{ entries.cache }}, vector<16xi16>
              {{ entries.converted("%floats", "%halves", "to_floats") }}
              vector.store %floats, %keys[%n, %channel] : {{ widened }}, vector<16xf32>
            }
          }
          %totals:{{ at_once }} = scf.for %head = %c0 to %H step %c16 iter_args({{ each("%total_@ = %zeros") }}) -> ({{ all_heads }}) {
            %dots:{{ at_once }} = scf.for %channel = %c0 to %D step %c1 iter_args({{ each("%dot_@ = %zeros") }}) -> ({{ all_heads }}) {
              %query = vector.load %queries[%token, %channel, %head] : memref<?x?x?xf32>, {{ heads }}
{% for n in range(at_once) %}
              %key_{{ n }} = memref.load %keys[%c{{ n }}, %channel] : {{ widened }}
              %keys_{{ n }} = vector.broadcast %key_{{ n }} : f32 to {{ heads }}
              %next_{{ n }} = vector.fma %query, %keys_{{ n }}, %dot_{{ n }} : {{ heads }}
{% endfor %}
              scf.yield {{ each("%next_@") }} : {{ all_heads }}
            }
            %weights = vector.load %queries[%token, %D, %head] : memref<?x?x?xf32>, {{ heads }}
{% for n in range(at_once) %}
            {{ m.bounded("%positive_" ~ n, "%dots#" ~ n, "olt", "%zeros", heads) }}
            %more_{{ n }} = vector.fma %positive_{{ n }}, %weights, %total_{{ n }} : {{ heads }}
{% endfor %}
            scf.yield {{ each("%more_@") }} : {{ all_heads }}
          }
{% for n in range(at_once) %}
          {{ m.folded("%rating_of_" ~ n, "%totals#" ~ n, 16) }}
          {{ m.sort_key("%sort_key_" ~ n, "%rating_of_" ~ n) }}
          %entry_{{ n }} = arith.addi %first, %c{{ n }} : index
          memref.store %sort_key_{{ n }}, %ratings[%token, %entry_{{ n }}] : memref<?x?xi32>
{% endfor %}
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
  {{ t.export("keep_best_entries") }}
  builtin.module {
    // Finds a token's %most-th best rating bit by bit, and then lists the entries that reach it. The earlier wins a tie.
    func.func @keep_best_entries(%ratings_binding: !stream.binding, %positions_binding: !stream.binding,
        %T: index, %capacity: index, %pool: index, %most: index, %selected_binding: !stream.binding) {
      {{ m.indices(0, 1, 32) }}
      {{ t.bind("ratings", "memref<?x?xi32>", "%T, %capacity") }}
      {{ t.bind("positions", "memref<?xi64>", "%T") }}
      {{ t.bind("selected", "memref<?x?xi32>", "%T, %most") }}
      %token = stream.dispatch.workgroup.id[0] : index
      %all_tokens = arith.muli %capacity, %pool : index
      %last_position = arith.subi %all_tokens, %c1 : index
      %position_id = memref.load %positions[%token] : memref<?xi64>
      {{ m.clamped("%position", "%position_id", "%last_position") }}
      {{ entries.seen("%seen") }}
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

// The %most entries that each token rates best, or all that it sees. Only the order of the ratings counts, so they need no scale.
util.func private @select_entries(%queries: !heads, %weights: !rows, %pages: !pages, %bits: index, %layer: index, {{ paging.batch_arguments }},
    %pool: index, %most: index) -> !selected {
  {{ m.indices(1, 64, enough_workgroups) }}
  {{ paging.sizes() }}
  {{ m.sizes("%queries", "!heads", "T _ D") }}
  %by_channel = util.call @by_channel(%queries, %weights) : (!heads, !rows) -> !heads
  {{ m.sizes("%by_channel", "!heads", "_ query_rows H") }}
  %runs = arith.ceildivui %M, %pool : index
  %room = arith.muli %runs, %c64 : index
  %wanted_splits = arith.ceildivui %c{{ enough_workgroups }}, %T : index
  %splits = arith.minui %wanted_splits, %runs : index
  %ratings = flow.dispatch @rating::@rate_entries[%T, %splits](%by_channel, %pages, {{ paging.batch }},
      %T, %H, %D, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer, %pool, %room, %splits, %most)
      : (!heads{%T, %query_rows, %H}, {{ paging.sized_pages }}, {{ paging.sized_batch }}{{ ", index" * 15 }})
      -> !selected{%T, %room}
  %padded, %selected = flow.dispatch @keeping::@keep_best_entries[%T, %c1](%ratings, %positions, %T, %room, %pool, %most)
      : (!selected{%T, %room}, !integers{%position_count}, index, index, index, index) -> (%ratings{%T, %room}, !selected{%T, %most})
  util.return %selected : !selected
}
