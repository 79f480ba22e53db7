{# How a token finds its place in the cache. A batch is three tensors: each token's sequence, each
   token's position, and the block table of each sequence. docs/cache.md draws a page. #}
{% import "common/macros.mlir" as m %}
{% set batch = "%sequences, %positions, %tables" %}
{% set batch_types = "!integers, !integers, !table" %}
{% set batch_arguments = "%sequences: !integers, %positions: !integers, %tables: !table" %}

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

{# From %bits, the keys' %depth and the values' %V: their padded %width, and where a page's parts begin, in bytes. #}
{% macro offsets() %}
  %value_vectors = arith.ceildivui %V, %c16 : index
  %width = arith.muli %value_vectors, %c16 : index
  %is_f16 = arith.cmpi eq, %bits, %c16 : index
  %is_q4 = arith.cmpi eq, %bits, %c4 : index
  %channel_bytes = arith.muli %bits, %c8 : index
  %channel_scale_bytes = arith.select %is_f16, %c0, %c4 : index
  %key_codes_at = arith.constant 0 : index
  %key_scales_at = arith.muli %depth, %channel_bytes : index
  %key_scale_bytes = arith.muli %depth, %channel_scale_bytes : index
  %value_codes_at = arith.addi %key_scales_at, %key_scale_bytes : index
  %value_code_bytes = arith.muli %width, %channel_bytes : index
  %value_scales_at = arith.addi %value_codes_at, %value_code_bytes : index
{% endmacro %}

{# Defines `name` as the index of the entry `entry` of the token at %place, when a token has `count` of them.
   Keys have their tokens innermost. #}
{% macro entry_index(name, side, entry, count) %}
    {{ name }}_row = arith.muli {{ entry ~ ", %c64" if side == "key" else "%place, " ~ count }} : index
    {{ name }} = arith.addi {{ name }}_row, {{ "%place" if side == "key" else entry }} : index
{% endmacro %}
