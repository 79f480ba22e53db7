{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "tiled/macros.mlir" as t %}
// What sparse attention knows of a block without reading it: the importance of its tokens, and its anchors.
!importance = tensor<?x?x?x64xf32>  // [layers, blocks, query heads, tokens]
{% set importance = "memref<?x?x?x64xf32>" %}
{% set cache_parameters = "%depth: index, %V: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index, %page_size: index" %}
{% set cache_operands = "%depth, %V, %bits, %layers, %blocks, %kv_heads, %page_size" %}

{# Defines %keys: one %channel of the 64 keys of the page at %page_start. #}
{% macro key_channel() %}
          %keys = scf.if %is_float -> vector<64xf32> {
            {{ halves_at("%widened", "%key_codes_at", "%channel") }}
            %as_bf16 = arith.bitcast %widened_halves : vector<64xf16> to vector<64xbf16>
            %from_bf16 = arith.extf %as_bf16 : vector<64xbf16> to vector<64xf32>
            %floats = arith.select %is_bf16, %from_bf16, %widened : vector<64xf32>
            scf.yield %floats : vector<64xf32>
          } else {
            %group = arith.divui %channel, %c32 : index
            {{ halves_at("%scales", "%key_scales_at", "%group") }}
            {{ paging.quantized_entry() }}
            %row_start = arith.muli %entry, %c64 : index
            %codes_at = arith.addi %page_start, %row_start : index
            %codes = vector.load %i8s[%codes_at] : memref<?xi8>, vector<64xi8>
            %four = arith.constant dense<4> : vector<64xi8>
            %eight = arith.constant dense<8> : vector<64xi8>
            %fifteen = arith.constant dense<15> : vector<64xi8>
            %is_low = arith.cmpi eq, %upper, %c0 : index
            %low = arith.andi %codes, %fifteen : vector<64xi8>
            %high = arith.shrui %codes, %four : vector<64xi8>
            %nibbles = arith.select %is_low, %low, %high : vector<64xi8>
            %centred = arith.subi %nibbles, %eight : vector<64xi8>
            %levels = arith.select %is_q4, %centred, %codes : vector<64xi8>
            %floats = arith.sitofp %levels : vector<64xi8> to vector<64xf32>
            %dequantized = arith.mulf %floats, %scales : vector<64xf32>
            scf.yield %dequantized : vector<64xf32>
          }
{% endmacro %}

{% macro halves_at(name, part, row) %}
            {{ name }}_byte = arith.addi %page_start, {{ part }} : index
            {{ name }}_first = arith.divui {{ name }}_byte, %c2 : index
            {{ name }}_row = arith.muli {{ row }}, %c64 : index
            {{ name }}_at = arith.addi {{ name }}_first, {{ name }}_row : index
            {{ name }}_halves = vector.load %f16s[{{ name }}_at] : memref<?xf16>, vector<64xf16>
            {{ name }} = arith.extf {{ name }}_halves : vector<64xf16> to vector<64xf32>
{% endmacro %}

stream.executable private @summaries {
  {{ t.export("summarize") }}
  {{ t.export("receive") }}
  builtin.module {
    // A workgroup makes one head's anchor of one block. %kind is 0 for the mean of %count evenly spaced keys, 1 for
    // that of the most important ones, and 2 for each channel's maximum and, given a second row, its minimum.
    func.func @summarize(%anchors_binding: !stream.binding, %pages_binding: !stream.binding, %importance_binding: !stream.binding,
        %stale_binding: !stream.binding, {{ cache_parameters }},
        %N: index, %R: index, %W: index, %S: index, %kind: index, %count: index) {
      {{ m.indices(0, 1, 2, 4, 8, 16, 32, 64) }}
      {{ paging.bind_flat_pages() }}
      {{ t.bind("anchors", "memref<?x?x?x?x?xf16>", "%layers, %blocks, %N, %R, %W") }}
      {{ t.bind("importance", importance, "%layers, %blocks, %N") }}
      {{ t.bind("stale", "memref<?x2xi64>", "%S") }}
      %head = stream.dispatch.workgroup.id[0] : index
      %item = stream.dispatch.workgroup.id[1] : index
      %layer_id = memref.load %stale[%item, %c0] : memref<?x2xi64>
      %block_id = memref.load %stale[%item, %c1] : memref<?x2xi64>
      %last_layer = arith.subi %layers, %c1 : index
      %last_block = arith.subi %blocks, %c1 : index
      {{ m.clamped("%layer", "%layer_id", "%last_layer") }}
      {{ m.clamped("%block", "%block_id", "%last_block") }}
      {{ m.share("%kv_head", "%head", "%kv_heads", "%N") }}
      {{ paging.page_start() }}

      %places = arith.constant dense<{{ range(64) | list }}> : vector<64xi32>
      %count_i32 = arith.index_cast %count : index to i32
      %counts = vector.broadcast %count_i32 : i32 to vector<64xi32>
      %by_importance = arith.cmpi eq, %kind, %c1 : index
      %ranks = scf.if %by_importance -> vector<64xi32> {
        %own = vector.load %importance[%layer, %block, %head, %c0] : {{ importance }}, vector<64xf32>
        %none = arith.constant dense<0> : vector<64xi32>
        %counted = scf.for %place = %c0 to %c64 step %c1 iter_args(%so_far = %none) -> vector<64xi32> {
          %other = memref.load %importance[%layer, %block, %head, %place] : {{ importance }}
          %others = vector.broadcast %other : f32 to vector<64xf32>
          %place_i32 = arith.index_cast %place : index to i32
          %other_places = vector.broadcast %place_i32 : i32 to vector<64xi32>
          %higher = arith.cmpf ogt, %others, %own : vector<64xf32>
          %equal = arith.cmpf oeq, %others, %own : vector<64xf32>
          %earlier = arith.cmpi slt, %other_places, %places : vector<64xi32>
          %wins_tie = arith.andi %equal, %earlier : vector<64xi1>
          %ahead = arith.ori %higher, %wins_tie : vector<64xi1>
          %steps = arith.extui %ahead : vector<64xi1> to vector<64xi32>
          %next = arith.addi %so_far, %steps : vector<64xi32>
          scf.yield %next : vector<64xi32>
        }
        scf.yield %counted : vector<64xi32>
      } else {
        %block_tokens = arith.constant dense<64> : vector<64xi32>
        %spacing = arith.divui %block_tokens, %counts : vector<64xi32>
        %ordinals = arith.divui %places, %spacing : vector<64xi32>
        %rounded = arith.muli %ordinals, %spacing : vector<64xi32>
        %on_grid = arith.cmpi eq, %rounded, %places : vector<64xi32>
        %spaced = arith.select %on_grid, %ordinals, %block_tokens : vector<64xi1>, vector<64xi32>
        scf.yield %spaced : vector<64xi32>
      }
      %counts_in = arith.cmpi slt, %ranks, %counts : vector<64xi32>
      %divisor = arith.sitofp %count_i32 : i32 to f32
      %by_extremes = arith.cmpi eq, %kind, %c2 : index
      %last_row = arith.subi %R, %c1 : index
      scf.for %channel = %c0 to %depth step %c1 {
        {{ key_channel() }}
        %first, %second = scf.if %by_extremes -> (f32, f32) {
          {{ m.folded("%highest", "%keys", 64, "ogt") }}
          {{ m.folded("%lowest", "%keys", 64, "olt") }}
          scf.yield %highest, %lowest : f32, f32
        } else {
          %zeros = arith.constant dense<0.0> : vector<64xf32>
          %terms = arith.select %counts_in, %keys, %zeros : vector<64xi1>, vector<64xf32>
          {{ m.folded("%sum", "%terms", 64) }}
          %mean = arith.divf %sum, %divisor : f32
          scf.yield %mean, %mean : f32, f32
        }
{% for name, row in [("%second", "%last_row"), ("%first", "%c0")] %}
        {{ name }}_half = arith.truncf {{ name }} : f32 to f16
        memref.store {{ name }}_half, %anchors[%layer, %block, %head, {{ row }}, %channel] : memref<?x?x?x?x?xf16>
{% endfor %}
      }
      return
    }

    // A workgroup takes one head of the first %count queries, in order. Each adds the attention that it gave to
    // the block before its own, so a block's importance is final once the next is full.
    func.func @receive(%importance_binding: !stream.binding, %queries_binding: !stream.binding, %lse_binding: !stream.binding,
        %pages_binding: !stream.binding, %sequences_binding: !stream.binding, %positions_binding: !stream.binding,
        %tables_binding: !stream.binding, {{ cache_parameters }},
        %count: index, %H: index, %B: index, %M: index, %layer: index, %scale: f32) {
      {{ paging.limits() }}
      {{ paging.bind_flat_pages() }}
      {{ t.bind("importance", importance, "%layers, %blocks, %H") }}
      {{ t.bind("queries", "memref<?x?x?xf32>", "%count, %H, %depth") }}
      {{ t.bind("lse", "memref<?x?xf32>", "%count, %H") }}
      {{ paging.bind_batch("%count") }}
      %head = stream.dispatch.workgroup.id[0] : index
      {{ m.share("%kv_head", "%head", "%kv_heads", "%H") }}
      scf.for %token = %c0 to %count step %c1 {
        {{ paging.find_token() }}
        %follows_a_block = arith.cmpi ne, %page, %c0 : index
        scf.if %follows_a_block {
          %previous = arith.subi %page, %c1 : index
          %block_id = memref.load %tables[%sequence, %previous] : memref<?x?xi64>
          {{ m.clamped("%block", "%block_id", "%last_block") }}
          {{ paging.page_start() }}
          %own_lse = memref.load %lse[%token, %head] : memref<?x?xf32>
          %offset = arith.negf %own_lse : f32
          %offsets = vector.broadcast %offset : f32 to vector<64xf32>
          %scores = scf.for %channel = %c0 to %depth step %c1 iter_args(%sums = %offsets) -> vector<64xf32> {
            {{ key_channel() }}
            %query = memref.load %queries[%token, %head, %channel] : memref<?x?x?xf32>
            %factor = arith.mulf %query, %scale : f32
            %factors = vector.broadcast %factor : f32 to vector<64xf32>
            %next = vector.fma %keys, %factors, %sums : vector<64xf32>
            scf.yield %next : vector<64xf32>
          }
          %shares = math.exp %scores : vector<64xf32>
          %earlier = vector.load %importance[%layer, %block, %head, %c0] : {{ importance }}, vector<64xf32>
          %totals = arith.addf %earlier, %shares : vector<64xf32>
          vector.store %totals, %importance[%layer, %block, %head, %c0] : {{ importance }}, vector<64xf32>
        }
      }
      return
    }
  }
}

{% macro importance_sizes() %}{{ m.sizes("%importance", "!importance", "rated_layers rated_blocks rated_heads") }}{% endmacro %}
{% set sized_importance = "{%rated_layers, %rated_blocks, %rated_heads}" %}

// Makes the anchors of the (layer, block) pairs in %stale.
util.func private @summarize(%anchors: !anchors, %pages: !pages, %bits: index, %depth: index, %V: index,
    %importance: !importance, %stale: tensor<?x2xi64>, %kind: index, %count: index) -> !anchors {
  {{ m.sizes("%pages", "!pages", "layers blocks kv_heads page_size") }}
  {{ m.sizes("%anchors", "!anchors", "anchor_layers anchor_blocks N R W") }}
  {{ m.sizes("%stale", "tensor<?x2xi64>", "S") }}
  {{ importance_sizes() }}
  %updated = flow.dispatch @summaries::@summarize[%N, %S](%anchors, %pages, %importance, %stale, {{ cache_operands }}, %N, %R, %W, %S, %kind, %count)
      : (!anchors{%anchor_layers, %anchor_blocks, %N, %R, %W}, {{ paging.sized_pages }}, !importance{{ sized_importance }}, tensor<?x2xi64>{%S},
         {{ (["index"] * 13) | join(", ") }}) -> %anchors{%anchor_layers, %anchor_blocks, %N, %R, %W}
  util.return %updated : !anchors
}

util.func private @receive(%importance: !importance, %queries: !heads, %lse: !rows, %pages: !pages, %bits: index, %layer: index,
    {{ paging.batch_arguments }}, %scale: f32, %V: index, %most: index) -> !importance {
  {{ m.indices(1) }}
  {{ paging.sizes() }}
  {{ m.sizes("%queries", "!heads", "T H depth") }}
  {{ m.sizes("%lse", "!rows", "lse_tokens lse_heads") }}
  {{ importance_sizes() }}
  %count = arith.minui %most, %T : index
  %updated = flow.dispatch @summaries::@receive[%H, %c1](%importance, %queries, %lse, %pages, {{ paging.batch }},
      {{ cache_operands }}, %count, %H, %B, %M, %layer, %scale)
      : (!importance{{ sized_importance }}, !heads{%T, %H, %depth}, !rows{%lse_tokens, %lse_heads}, {{ paging.sized_pages }},
         {{ paging.sized_batch }}, {{ (["index"] * 12) | join(", ") }}, f32) -> %importance{{ sized_importance }}
  util.return %updated : !importance
}
