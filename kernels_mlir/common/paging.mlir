{# How a token finds its place in the cache. A batch is three tensors: each token's sequence, each
   token's position, and the block table of each sequence. docs/kv-cache.md draws a page. #}
{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% set batch = "%sequences, %positions, %tables" %}
{% set batch_types = "!integers, !integers, !table" %}
{% set batch_arguments = "%sequences: !integers, %positions: !integers, %tables: !table" %}

{# What selection.mlir needs, besides the queries. #}
{% set search = "%anchors, %spans, %streams, %initial, %kept" %}
{% set search_types = "!anchors, tensor<?x3xi64>, index, index, index" %}
{% set search_arguments = "%anchors: !anchors, %spans: tensor<?x3xi64>, %streams: index, %initial: index, %kept: index" %}
{% macro select() %}
  %chosen = util.call @select(%queries, %layer, %tables, {{ search }}) : (!heads, index, !table, {{ search_types }}) -> !chosen
{% endmacro %}

{# The sizes of %pages and of a batch, and their types at a dispatch. #}
{% macro sizes() %}
  {{ m.sizes("%pages", "!pages", "layers blocks kv_heads page_size") }}
  {{ m.sizes("%sequences", "!integers", "sequence_count") }}
  {{ m.sizes("%positions", "!integers", "position_count") }}
  {{ m.sizes("%tables", "!table", "B M") }}
{% endmacro %}
{% set sized_pages = "!pages{%layers, %blocks, %kv_heads, %page_size}" %}
{% set sized_batch = "!integers{%sequence_count}, !integers{%position_count}, !table{%B, %M}" %}

{# The largest valid indices, from the sizes %B and %M of the tables and the cache's %blocks. #}
{% macro limits() %}
  {{ m.indices(0, 1, 2, 4, 8, 16, 32, 64) }}
  %last_sequence = arith.subi %B, %c1 : index
  %last_block = arith.subi %blocks, %c1 : index
  %capacity = arith.muli %M, %c64 : index
  %last_position = arith.subi %capacity, %c1 : index
{% endmacro %}

{# Defines %seen, the number of tokens up to %position_id. A negative position sees none. #}
{% macro seen() %}
    %signed_position = arith.index_cast %position_id : i64 to index
    %bounded_position = arith.minsi %signed_position, %last_position : index
    %signed_seen = arith.addi %bounded_position, %c1 : index
    %seen = arith.maxsi %signed_seen, %c0 : index
{% endmacro %}

{# Defines %has_window, and %sight: how many tokens a query can see, given a %window that may be 0. #}
{% macro sight() %}
  %has_window = arith.cmpi ne, %window, %c0 : index
  %no_window = arith.constant {{ 2 ** 31 - 1 }} : index
  %sight = arith.select %has_window, %window, %no_window : index
{% endmacro %}

{# From %bits, the keys' %depth and the values' %V: their padded %width, and where a page's parts begin, in bytes. #}
{% macro offsets() %}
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
{% endmacro %}

{# Defines `name` as the index of the entry `entry` of the token at %place, when a token has `count` of them.
   Keys have their tokens innermost. #}
{% macro entry_index(name, side, entry, count) %}
    {{ name }}_row = arith.muli {{ entry ~ ", %c64" if side == "key" else "%place, " ~ count }} : index
    {{ name }} = arith.addi {{ name }}_row, {{ "%place" if side == "key" else entry }} : index
{% endmacro %}

{# Defines %entry, the row of codes that holds a %channel, and %upper, which is 16 if that is a high nibble. #}
{% macro quantized_entry() %}
    %channel_group = arith.divui %channel, %c32 : index
    %first_pair = arith.muli %channel_group, %c16 : index
    %pair_in_group = arith.remui %channel, %c16 : index
    %pair = arith.addi %first_pair, %pair_in_group : index
    %entry = arith.select %is_q4, %pair, %channel : index
    %upper = arith.andi %channel, %c16 : index
{% endmacro %}

{# Defines `name` as the page at place `entry` of a selection, which `listed` reads, with `@` for the place.
   Nothing is visible in a page beyond the table. #}
{% macro selected_page(name, entry, listed) %}
    {{ name }}_nearest = arith.minui {{ entry }}, %last_entry : index
    {{ name }}_listed_id = {{ listed.replace("@", name ~ "_nearest") }}
    {{ m.clamped(name ~ "_listed", name ~ "_listed_id", "%M") }}
    {{ name }}_beyond = arith.subi {{ entry }}, {{ name }}_nearest : index
    {{ name }} = arith.addi {{ name }}_listed, {{ name }}_beyond : index
    {{ name }}_in_table = arith.minui {{ name }}, %last_in_table : index
{% endmacro %}

{# The limits of a selection of %selections by %S by %C. Sequences share its last row. #}
{% macro selection_limits() %}
  %last_selection = arith.subi %selections, %c1 : index
  %last_entry = arith.subi %C, %c1 : index
  %last_in_table = arith.subi %M, %c1 : index
{% endmacro %}

{# The rest is for hand-written dispatches. This views the cache as %f16s and as %i8s. #}
{% macro bind_flat_pages() %}
      {{ offsets() }}
      %layer_pages = arith.muli %blocks, %kv_heads : index
      %all_pages = arith.muli %layers, %layer_pages : index
      %all_halves = arith.muli %all_pages, %page_size : index
      %all_bytes = arith.muli %all_pages, %page_bytes : index
      %f16s = stream.binding.subspan %pages_binding[%c0] : !stream.binding -> memref<?xf16>{%all_halves}
      %i8s = stream.binding.subspan %pages_binding[%c0] : !stream.binding -> memref<?xi8>{%all_bytes}
{% endmacro %}

{# Defines %page_start, the first byte of the page of a %layer, %block and %kv_head. #}
{% macro page_start() %}
        %layer_start = arith.muli %layer, %layer_pages : index
        %head_start = arith.addi %layer_start, %kv_head : index
        %block_start = arith.muli %block, %kv_heads : index
        %page_index = arith.addi %head_start, %block_start : index
        %page_start = arith.muli %page_index, %page_bytes : index
{% endmacro %}

{% macro bind_batch(tokens) %}
      {{ t.bind("sequences", "memref<?xi64>", tokens) }}
      {{ t.bind("positions", "memref<?xi64>", tokens) }}
      {{ t.bind("tables", "memref<?x?xi64>", "%B, %M") }}
{% endmacro %}

{# Defines the %sequence, %position and %page of a %token. #}
{% macro find_token() %}
        %sequence_id = memref.load %sequences[%token] : memref<?xi64>
        %position_id = memref.load %positions[%token] : memref<?xi64>
        {{ m.clamped("%sequence", "%sequence_id", "%last_sequence") }}
        {{ m.clamped("%position", "%position_id", "%last_position") }}
        %page = arith.divui %position, %c64 : index
{% endmacro %}
