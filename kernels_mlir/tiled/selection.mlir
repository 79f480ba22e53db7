{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// Picks the blocks whose anchors suit a sequence's queries best. Heads that pick together are a stream.
//
// A row of %spans is a sequence's first query, its number of queries, and the page at which its tail begins.
// Of the pages before the tail, %kept are chosen: the first %initial, and the best of the others.
//
// Every score is linear in the anchor, since max(q M, q m) = max(q, 0) M + min(q, 0) m. So queries are first
// summed into probes that are laid out like anchors, and a stream's score is one dot product.
{% set spans, probes, keys = "memref<?x3xi64>", "memref<?x?x?x?xf32>", "memref<?x?x?xi32>" %}

{% macro load_tail() %}
      {{ t.bind("spans", spans, "%B") }}
      %tail_id = memref.load %spans[%sequence, %c2] : {{ spans }}
      {{ m.clamped("%within_table", "%tail_id", "%M") }}
      %tail = arith.maxui %within_table, %kept : index
{% endmacro %}

{# Defines `name` as the number of this stream's keys that compare so with `bound`. #}
{% macro count_keys(name, comparison, bound) %}
        {{ name }}_bounds = vector.broadcast {{ bound }} : i32 to vector<16xi32>
        {{ name }}_lanes = scf.for %page = %c0 to %tail step %c16 iter_args(%so_far = %no_counts) -> vector<16xi32> {
          %some = vector.load %keys[%sequence, %stream, %page] : {{ keys }}, vector<16xi32>
          %holds = arith.cmpi {{ comparison }}, %some, {{ name }}_bounds : vector<16xi32>
          %steps = arith.extui %holds : vector<16xi1> to vector<16xi32>
          %next = arith.addi %so_far, %steps : vector<16xi32>
          scf.yield %next : vector<16xi32>
        }
        {{ name }}_i32 = vector.reduction <add>, {{ name }}_lanes : vector<16xi32> into i32
        {{ name }} = arith.index_cast {{ name }}_i32 : i32 to index
{% endmacro %}

stream.executable private @selection {
  {{ t.export("probe") }}
  {{ t.export("score") }}
  {{ t.export("choose") }}
  builtin.module {
    // A workgroup makes one of a sequence's %P probes, for the heads that share both a stream and an anchor.
    func.func @probe(%queries_binding: !stream.binding, %spans_binding: !stream.binding, %T: index, %H: index, %depth: index,
        %B: index, %P: index, %R: index, %W: index, %probes_binding: !stream.binding) {
      {{ m.indices(0, 1, 16) }}
      {{ t.bind("queries", "memref<?x?x?xf32>", "%T, %H, %depth") }}
      {{ t.bind("spans", spans, "%B") }}
      {{ t.bind("probes", probes, "%B, %P, %R, %W") }}
      %part = stream.dispatch.workgroup.id[0] : index
      %sequence = stream.dispatch.workgroup.id[1] : index
      %first_id = memref.load %spans[%sequence, %c0] : {{ spans }}
      %count_id = memref.load %spans[%sequence, %c1] : {{ spans }}
      {{ m.clamped("%first", "%first_id", "%T") }}
      %left = arith.subi %T, %first : index
      {{ m.clamped("%count", "%count_id", "%left") }}
      %end = arith.addi %first, %count : index
      %heads = arith.divui %H, %P : index
      %first_head = arith.muli %part, %heads : index
      %end_head = arith.addi %first_head, %heads : index
      %zero = arith.constant 0.0 : f32
      %zeros = arith.constant dense<0.0> : vector<16xf32>
      %one_row = arith.cmpi eq, %R, %c1 : index
      %last_row = arith.subi %R, %c1 : index
      scf.for %channel = %c0 to %W step %c16 {
        %positive, %negative = scf.for %head = %first_head to %end_head step %c1
            iter_args(%above = %zeros, %below = %zeros) -> (vector<16xf32>, vector<16xf32>) {
          %query = scf.for %token = %first to %end step %c1 iter_args(%so_far = %zeros) -> vector<16xf32> {
            %own = vector.transfer_read %queries[%token, %head, %channel], %zero : memref<?x?x?xf32>, vector<16xf32>
            %next = arith.addf %so_far, %own : vector<16xf32>
            scf.yield %next : vector<16xf32>
          }
          {{ m.bounded("%rise", "%query", "olt", "%zeros", "vector<16xf32>") }}
          {{ m.bounded("%fall", "%query", "ogt", "%zeros", "vector<16xf32>") }}
          %next_above = arith.addf %above, %rise : vector<16xf32>
          %next_below = arith.addf %below, %fall : vector<16xf32>
          scf.yield %next_above, %next_below : vector<16xf32>, vector<16xf32>
        }
        %both = arith.addf %positive, %negative : vector<16xf32>
        %first_row = arith.select %one_row, %both, %positive : vector<16xf32>
        vector.store %negative, %probes[%sequence, %part, %last_row, %channel] : {{ probes }}, vector<16xf32>
        vector.store %first_row, %probes[%sequence, %part, %c0, %channel] : {{ probes }}, vector<16xf32>
      }
      return
    }

    // A workgroup scores 64 pages for all streams, as sort keys. A block's anchors are %A values, and a stream's probes %L.
    func.func @score(%probes_binding: !stream.binding, %anchors_binding: !stream.binding, %tables_binding: !stream.binding,
        %spans_binding: !stream.binding, %layers: index, %blocks: index, %A: index, %L: index, %B: index, %M: index, %S: index,
        %K: index, %layer: index, %initial: index, %kept: index, %keys_binding: !stream.binding) {
      {{ m.indices(0, 1, 2, 16, 64) }}
      {{ t.bind("probes", "memref<?x?x?xf32>", "%B, %S, %L") }}
      {{ t.bind("anchors", "memref<?x?x?xf16>", "%layers, %blocks, %A") }}
      {{ t.bind("tables", "memref<?x?xi64>", "%B, %M") }}
      {{ t.bind("keys", keys, "%B, %S, %K") }}
      %chunk = stream.dispatch.workgroup.id[0] : index
      %sequence = stream.dispatch.workgroup.id[1] : index
      {{ load_tail() }}
      %first_page = arith.muli %chunk, %c64 : index
      %end_page = arith.addi %first_page, %c64 : index
      %last_block = arith.subi %blocks, %c1 : index
      %ranges = arith.divui %A, %L : index
      %has_choice = arith.cmpi ugt, %tail, %kept : index
      %always = arith.constant {{ 2 ** 31 - 1 }} : i32
      %never = arith.constant {{ -(2 ** 31) }} : i32
      scf.for %page = %first_page to %end_page step %c1 {
        %before_tail = arith.cmpi ult, %page, %tail : index
        %past_initial = arith.cmpi uge, %page, %initial : index
        %is_between = arith.andi %before_tail, %past_initial : i1
        %competes = arith.andi %is_between, %has_choice : i1
        scf.for %stream = %c0 to %S step %c1 {
          %key = scf.if %competes -> i32 {
            %block_id = memref.load %tables[%sequence, %page] : memref<?x?xi64>
            {{ m.clamped("%block", "%block_id", "%last_block") }}
            {{ m.share("%range", "%stream", "%ranges", "%S") }}
            %start = arith.muli %range, %L : index
            %zeros = arith.constant dense<0.0> : vector<16xf32>
            %sums = scf.for %i = %c0 to %L step %c16 iter_args(%so_far = %zeros) -> vector<16xf32> {
              %at = arith.addi %start, %i : index
              %halves = vector.load %anchors[%layer, %block, %at] : memref<?x?x?xf16>, vector<16xf16>
              %anchor = arith.extf %halves : vector<16xf16> to vector<16xf32>
              %probe = vector.load %probes[%sequence, %stream, %i] : memref<?x?x?xf32>, vector<16xf32>
              %next = vector.fma %anchor, %probe, %so_far : vector<16xf32>
              scf.yield %next : vector<16xf32>
            }
            {{ m.folded("%score", "%sums", 16) }}
            {{ m.sort_key("%scored", "%score") }}
            scf.yield %scored : i32
          } else {
            %settled = arith.select %before_tail, %always, %never : i32
            scf.yield %settled : i32
          }
          memref.store %key, %keys[%sequence, %stream, %page] : {{ keys }}
        }
      }
      return
    }

    // A workgroup finds one stream's cutoff bit by bit, and lists the pages that reach it. Earlier ones win ties.
    func.func @choose(%keys_binding: !stream.binding, %spans_binding: !stream.binding, %B: index, %M: index, %S: index,
        %K: index, %kept: index, %chosen_binding: !stream.binding) {
      {{ m.indices(0, 1, 2, 16, 32) }}
      %width = arith.addi %kept, %c1 : index
      {{ t.bind("keys", keys, "%B, %S, %K") }}
      {{ t.bind("chosen", "memref<?x?x?xi64>", "%B, %S, %width") }}
      %stream = stream.dispatch.workgroup.id[0] : index
      %sequence = stream.dispatch.workgroup.id[1] : index
      {{ load_tail() }}
      %no_counts = arith.constant dense<0> : vector<16xi32>
      %top_bit = arith.constant {{ -(2 ** 31) }} : i32
      %cutoff = scf.for %round = %c0 to %c32 step %c1 iter_args(%settled = %top_bit) -> i32 {
        %shift = arith.index_cast %round : index to i32
        %bit = arith.shrui %top_bit, %shift : i32
        %trial = arith.xori %settled, %bit : i32
        {{ count_keys("%reaching", "sge", "%trial") }}
        %enough = arith.cmpi uge, %reaching, %kept : index
        %higher = arith.select %enough, %trial, %settled : i32
        scf.yield %higher : i32
      }
      {{ count_keys("%above", "sgt", "%cutoff") }}
      %room = arith.subi %kept, %above : index
      // Every page is written to the next free place, and only a chosen one moves that on.
      %listed, %unused = scf.for %page = %c0 to %tail step %c1 iter_args(%place = %c0, %ties_left = %room) -> (index, index) {
        %id = arith.index_cast %page : index to i64
        memref.store %id, %chosen[%sequence, %stream, %place] : memref<?x?x?xi64>
        %key = memref.load %keys[%sequence, %stream, %page] : {{ keys }}
        %wins = arith.cmpi sgt, %key, %cutoff : i32
        %ties = arith.cmpi eq, %key, %cutoff : i32
        %has_room = arith.cmpi ne, %ties_left, %c0 : index
        %wins_tie = arith.andi %ties, %has_room : i1
        %is_chosen = arith.ori %wins, %wins_tie : i1
        %step = arith.index_castui %is_chosen : i1 to index
        %tie_step = arith.index_castui %wins_tie : i1 to index
        %next_place = arith.addi %place, %step : index
        %next_ties = arith.subi %ties_left, %tie_step : index
        scf.yield %next_place, %next_ties : index, index
      }
      %last = arith.index_cast %tail : index to i64
      memref.store %last, %chosen[%sequence, %stream, %kept] : memref<?x?x?xi64>
      return
    }
  }
}

util.func private @select(%queries: !heads, %layer: index, %tables: !table, %anchors: !anchors, %spans: tensor<?x3xi64>,
    %streams: index, %initial: index, %kept: index) -> !chosen {
  {{ m.indices(1, 64) }}
  {{ m.sizes("%queries", "!heads", "T H depth") }}
  {{ m.sizes("%anchors", "!anchors", "layers blocks N R W") }}
  {{ m.sizes("%tables", "!table", "B M") }}
  {{ m.sizes("%spans", "tensor<?x3xi64>", "span_count") }}
  %P = arith.maxui %N, %streams : index
  %anchor_size = arith.muli %R, %W : index
  %A = arith.muli %N, %anchor_size : index
  {{ m.share("%L", "%anchor_size", "%P", "%streams") }}
  %pages = arith.maxui %M, %kept : index
  %chunks = arith.ceildivui %pages, %c64 : index
  %K = arith.muli %chunks, %c64 : index
  %width = arith.addi %kept, %c1 : index
{% set sized_spans, sized_probes, sized_keys = "tensor<?x3xi64>{%span_count}", "tensor<?x?x?x?xf32>{%B, %P, %R, %W}", "tensor<?x?x?xi32>{%B, %streams, %K}" %}
  %probes = flow.dispatch @selection::@probe[%P, %B](%queries, %spans, %T, %H, %depth, %B, %P, %R, %W)
      : (!heads{%T, %H, %depth}, {{ sized_spans }}, {{ (["index"] * 7) | join(", ") }}) -> {{ sized_probes }}
  %keys = flow.dispatch @selection::@score[%chunks, %B](%probes, %anchors, %tables, %spans,
      %layers, %blocks, %A, %L, %B, %M, %streams, %K, %layer, %initial, %kept)
      : ({{ sized_probes }}, !anchors{%layers, %blocks, %N, %R, %W}, !table{%B, %M}, {{ sized_spans }},
         {{ (["index"] * 11) | join(", ") }}) -> {{ sized_keys }}
  %chosen = flow.dispatch @selection::@choose[%streams, %B](%keys, %spans, %B, %M, %streams, %K, %kept)
      : ({{ sized_keys }}, {{ sized_spans }}, {{ (["index"] * 5) | join(", ") }}) -> !chosen{%B, %streams, %width}
  util.return %chosen : !chosen
}
