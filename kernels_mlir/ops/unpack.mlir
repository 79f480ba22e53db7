{# Reading packed weights in linalg. A step is the inputs of one word, or of one word of nibbles. #}

{# Defines %steps and what `load` needs, from an output's %word_count and %field_count. #}
{% macro sizes(layout) %}
  %words_per_group = arith.constant {{ layout.bits }} : index
  %steps_per_group = arith.constant {{ 32 // (layout.shifts | length) }} : index
  %groups = arith.divui %word_count, %words_per_group : index
  %steps = arith.muli %groups, %steps_per_group : index
  %leading_fields = arith.constant {{ layout.leading_fields }} : index
{% if layout.multipliers %}
  %all_leading_fields = arith.subi %field_count, %groups : index
{% endif %}
  %scale_count = arith.divui {{ "%all_leading_fields" if layout.multipliers else "%field_count" }}, %leading_fields : index
  %steps_per_scale = arith.divui %steps, %scale_count : index
  %fields_per_scale = arith.divui %field_count, %scale_count : index
{% endmacro %}

{# Defines `name` as `operation` of `value` and a number. #}
{% macro with(name, operation, value, number, type="i32") %}
    {{ name }}_number = arith.constant {{ number }} : {{ type }}
    {{ name }} = arith.{{ operation }} {{ value }}, {{ name }}_number : {{ type }}
{% endmacro %}

{% macro field(name, first, offset) %}
    {{ with(name ~ "_at", "addi", first, offset, "index") }}
    {{ name }} = tensor.extract %scales[%expert, %panel, {{ name }}_at, %lane] : !scales
{% endmacro %}

{% macro float_field(name, type, offset) %}
    {{ field(name ~ "_field", "%first_field", offset) }}
    {{ name }}_narrow = arith.bitcast {{ name }}_field : i16 to {{ type }}
    {{ name }} = arith.extf {{ name }}_narrow : {{ type }} to f32
{% endmacro %}

{# Defines `name` as `value` times the signed byte that `shift` moves to the top of %multipliers. #}
{% macro multiplied(name, value, shift) %}
    {{ name }}_top = arith.shli %multipliers, {{ shift }} : i32
    {{ with(name ~ "_byte", "shrsi", name ~ "_top", 24) }}
    {{ name }}_multiplier = arith.sitofp {{ name }}_byte : i32 to f32
    {{ name }} = arith.mulf {{ value }}, {{ name }}_multiplier : f32
{% endmacro %}

{# Fetches what output %lane of %panel of %expert needs for %step: %word, and any %high_word, %scale
   and %minimum. #}
{% macro load(layout) %}
    %group = arith.divui %step, %steps_per_group : index
    %step_in_group = arith.remui %step, %steps_per_group : index
    %first_word = arith.muli %group, %words_per_group : index
    %word_at = arith.addi %first_word, %step_in_group : index
    %word = tensor.extract %codes[%expert, %panel, %word_at, %lane] : !codes
{% if layout.bits in (5, 6) %}
    {{ with("%high_bits_before", "muli", "%step_in_group", 2 * (layout.bits - 4), "index") }}
    {{ with("%high_words_before", "divui", "%high_bits_before", 8, "index") }}
    {{ with("%high_start", "remui", "%high_bits_before", 8, "index") }}
    {{ with("%first_high_word", "addi", "%first_word", 4, "index") }}
    %high_at = arith.addi %first_high_word, %high_words_before : index
    %high_stored = tensor.extract %codes[%expert, %panel, %high_at, %lane] : !codes
    %high_shift = arith.index_cast %high_start : index to i32
    %high_word = arith.shrui %high_stored, %high_shift : i32
{% endif %}
{% if layout.scale %}
{% set level = "%outer_" if layout.multipliers else "%" %}
    %scale_index = arith.divui %step, %steps_per_scale : index
    %first_field = arith.muli %scale_index, %fields_per_scale : index
{% if layout.scale == "f32" %}
{% for half in range(2) %}
    {{ field("%%half_%d" % half, "%first_field", half) }}
    %wide_{{ half }} = arith.extui %half_{{ half }} : i16 to i32
{% endfor %}
    {{ with("%upper_half", "shli", "%wide_1", 16) }}
    %scale_bits = arith.ori %upper_half, %wide_0 : i32
    %scale = arith.bitcast %scale_bits : i32 to f32
{% else %}
    {{ float_field(level ~ "scale", layout.scale, 0) }}
{% endif %}
{% if layout.minimum == "value" %}
    {{ float_field(level ~ "minimum", layout.scale, 1) }}
{% elif layout.minimum == "zero" %}
    {{ float_field("%zero", layout.scale, 1) }}
    %negated_zero = arith.negf %zero : f32
    %minimum = arith.mulf %negated_zero, %scale : f32
{% endif %}
{% if layout.multipliers %}
    %step_in_scale = arith.remui %step, %steps_per_scale : index
    %group_in_scale = arith.divui %step_in_scale, %steps_per_group : index
    %group_field = arith.addi %first_field, %group_in_scale : index
    {{ field("%multiplier_field", "%group_field", layout.leading_fields) }}
    %multipliers = arith.extui %multiplier_field : i16 to i32
    %low_byte = arith.constant 24 : i32
    %high_byte = arith.constant 16 : i32
    %span_steps = arith.constant {{ layout.multipliers // 8 }} : index
    %in_first_span = arith.cmpi ult, %step_in_group, %span_steps : index
    %span_byte = arith.select %in_first_span, %low_byte, %high_byte : i32
    {{ multiplied("%scale", "%outer_scale", "%span_byte") }}
{% if layout.minimum %}
    {{ multiplied("%minimum", "%outer_" ~ ("scale" if layout.minimum == "scale" else "minimum"), "%high_byte") }}
{% endif %}
{% endif %}
{% endif %}
{% endmacro %}

{# Defines the i32 `name` as the level of the code that %word holds at bit `shift`. #}
{% macro integer_level(name, layout, shift) %}
    {{ name }}_shifted = arith.shrui %word, {{ shift }} : i32
{% if layout.bits == 8 %}
    {{ with(name ~ "_top", "shli", name ~ "_shifted", 24) }}
    {{ with(name, "shrsi", name ~ "_top", 24) }}
{% elif layout.levels %}
    // A chain of selections, since a lookup in memory would make the whole loop scalar.
    {{ with(name ~ "_code", "andi", name ~ "_shifted", 15) }}
{% for level in layout.levels %}
{% set entry = name ~ "_" ~ loop.index0 %}
    {{ with(entry ~ "_matches", "cmpi eq,", name ~ "_code", loop.index0) }}
    {{ entry }}_level = arith.constant {{ level }} : i32
    {{ name if loop.last else entry }} = arith.select {{ entry }}_matches, {{ entry }}_level,
        {{ entry ~ "_level" if loop.first else name ~ "_" ~ (loop.index0 - 1) }} : i32
{% endfor %}
{% else %}
    {{ with(name ~ "_nibble", "andi", name ~ "_shifted", 15) }}
{% if layout.bits > 4 %}
    // The higher bits of an upper nibble follow those of the lower one, in the same byte.
    {{ with(name ~ "_byte", "andi", shift, 24) }}
    {{ with(name ~ "_upper", "andi", shift, 4) }}
    {{ with(name ~ "_skipped", "shrui", name ~ "_upper", 6 - layout.bits + 1) }}
    {{ name }}_high_shift = arith.ori {{ name }}_byte, {{ name }}_skipped : i32
    {{ name }}_high_shifted = arith.shrui %high_word, {{ name }}_high_shift : i32
    {{ with(name ~ "_high", "andi", name ~ "_high_shifted", 2 ** (layout.bits - 4) - 1) }}
    {{ with(name ~ "_placed", "shli", name ~ "_high", 4) }}
    {{ name }}_code = arith.ori {{ name }}_nibble, {{ name }}_placed : i32
{% endif %}
    {{ with(name, "subi", name ~ ("_code" if layout.bits > 4 else "_nibble"), layout.offset) }}
{% endif %}
{% endmacro %}

{# Defines the f32 `name` as the value that %word holds at bit `shift`, before any scale and minimum. #}
{% macro value(name, layout, shift) %}
{% if layout.is_integer %}
    {{ integer_level(name ~ "_level", layout, shift) }}
    {{ name }} = arith.sitofp {{ name }}_level : i32 to f32
{% else %}
    {{ name }}_shifted = arith.shrui %word, {{ shift }} : i32
{% if layout.bits == 32 %}
    {{ name }} = arith.bitcast {{ name }}_shifted : i32 to f32
{% else %}
    {{ name }}_bits = arith.trunci {{ name }}_shifted : i32 to i{{ layout.bits }}
    {{ name }}_narrow = arith.bitcast {{ name }}_bits : i{{ layout.bits }} to {{ layout.element }}
    {{ name }} = arith.extf {{ name }}_narrow : {{ layout.element }} to f32
{% endif %}
{% endif %}
{% endmacro %}
