{# How a token finds its place in the cache. A batch is three tensors: each token's sequence, each
   token's position, and the block table of each sequence. #}
{% import "common/macros.mlir" as m %}
{% set batch = "%sequences, %positions, %tables" %}
{% set batch_types = "!integers, !integers, !table" %}
{% set batch_arguments = "%sequences: !integers, %positions: !integers, %tables: !table" %}

{# The largest valid indices, from the sizes %B and %M of the tables and the cache's %blocks. #}
{% macro limits() %}
  {{ m.indices(0, 1, 64) }}
  %last_sequence = arith.subi %B, %c1 : index
  %last_block = arith.subi %blocks, %c1 : index
  %capacity = arith.muli %M, %c64 : index
  %last_position = arith.subi %capacity, %c1 : index
{% endmacro %}

{# Defines %block, which is entry `page` in the table of %sequence_id. #}
{% macro find_block(page) %}
    {{ m.clamped("%sequence", "%sequence_id", "%last_sequence") }}
    %block_id = tensor.extract %tables[%sequence, {{ page }}] : !table
    {{ m.clamped("%block", "%block_id", "%last_block") }}
{% endmacro %}
