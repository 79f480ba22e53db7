{# Pages of entries, which are gathered before they are attended to. An entry is a row of 16-bit floats for each %pool
   tokens, in the page of the last of them. #}
{% import "common/macros.mlir" as m %}
{% set cache = "memref<?x?x?x?xi16>" %}

{# Defines `name` as the number of entries that are whole at %position. #}
{% macro seen(name) %}
      {{ name }}_tokens = arith.addi %position, %c1 : index
      {{ name }} = arith.divui {{ name }}_tokens, %pool : index
{% endmacro %}

{# Defines `name`_block and `name`_start: where an `entry` of %sequence is, if each has so many `channels`. #}
{% macro find(name, entry, channels) %}
        {{ name }}_count = arith.addi {{ entry }}, %c1 : index
        {{ name }}_end = arith.muli {{ name }}_count, %pool : index
        {{ name }}_last = arith.subi {{ name }}_end, %c1 : index
        {{ name }}_page = arith.divui {{ name }}_last, %c64 : index
        {{ name }}_token = arith.remui {{ name }}_last, %c64 : index
        {{ name }}_place = arith.divui {{ name }}_token, %pool : index
        {{ name }}_id = memref.load %tables[%sequence, {{ name }}_page] : memref<?x?xi64>
        {{ m.clamped(name ~ "_block", name ~ "_id", "%last_block") }}
        {{ name }}_start = arith.muli {{ name }}_place, {{ channels }} : index
{% endmacro %}

{# Defines `name` as 16 `values` converted "to_bits" or "to_floats", in the cache's type. #}
{% macro converted(name, values, direction) %}
{% set result = "vector<16xi16>" if direction == "to_bits" else "vector<16xf32>" %}
          {{ name }}_is_bf16 = arith.cmpi ugt, %bits, %c16 : index
          {{ name }} = scf.if {{ name }}_is_bf16 -> {{ result }} {
{% for type in ["vector<16xbf16>", "vector<16xf16>"] %}
{% if direction == "to_bits" %}
            %narrow = arith.truncf {{ values }} : vector<16xf32> to {{ type }}
            %result = arith.bitcast %narrow : {{ type }} to {{ result }}
{% else %}
            %narrow = arith.bitcast {{ values }} : vector<16xi16> to {{ type }}
            %result = arith.extf %narrow : {{ type }} to {{ result }}
{% endif %}
            scf.yield %result : {{ result }}
          } {{ "else {" if loop.first }}
{% endfor %}
{% endmacro %}
