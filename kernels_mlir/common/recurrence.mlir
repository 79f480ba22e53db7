{# How a token finds its recurrent state. %states is [slots, floats], and a kernel's part begins at %offset. A token reads the state in its first of
   %slots, and leaves the next in its second, which may be the same. So a step can keep a snapshot after any token at no cost,
   and a token's arithmetic is the same wherever steps begin and end. Sequence b has the tokens from %starts[b] to %starts[b + 1]. #}
{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% set pool = "memref<?x?xf32>" %}
{% set arguments = "%states: !rows, %offset: index, %slots: !table, %starts: !integers" %}
{% set parameters = "%states_binding: !stream.binding, %slots_binding: !stream.binding, %starts_binding: !stream.binding, %slot_count: index, %floats: index, %offset: index, %bounds: index" %}
{% set operands = "%states, %slots, %starts, %slot_count, %floats, %offset, %bounds" %}
{% set operand_types = "!rows{%slot_count, %floats}, !table{%slot_rows, %slot_columns}, !integers{%bounds}, index, index, index, index" %}
{% set result = "%states{%slot_count, %floats}" %}

{# Also defines %B, the number of sequences. #}
{% macro sizes() %}
  {{ m.sizes("%states", "!rows", "slot_count floats") }}
  {{ m.sizes("%slots", "!table", "slot_rows slot_columns") }}
  {{ m.sizes("%starts", "!integers", "bounds") }}
  %B = arith.subi %bounds, %c1 : index
{% endmacro %}

{# Defines %first_token and %end_token for the sequence that is the workgroup's y. #}
{% macro bind() %}
      {{ t.bind("states", pool, "%slot_count, %floats") }}
      {{ t.bind("slots", "memref<?x2xi64>", "%T") }}
      {{ t.bind("starts", "memref<?xi64>", "%bounds") }}
      %last_slot = arith.subi %slot_count, %c1 : index
      %sequence = stream.dispatch.workgroup.id[1] : index
      %next_sequence = arith.addi %sequence, %c1 : index
{% for name, at in [("%first_token", "%sequence"), ("%end_token", "%next_sequence")] %}
      {{ name }}_id = memref.load %starts[{{ at }}] : memref<?xi64>
      {{ m.clamped(name, name ~ "_id", "%T") }}
{% endfor %}
{% endmacro %}

{# Defines the %old and the %new slot of a %token. #}
{% macro find_slots() %}
{% for name in ["%old", "%new"] %}
        {{ name }}_id = memref.load %slots[%token, %c{{ loop.index0 }}] : memref<?x2xi64>
        {{ m.clamped(name, name ~ "_id", "%last_slot") }}
{% endfor %}
{% endmacro %}
