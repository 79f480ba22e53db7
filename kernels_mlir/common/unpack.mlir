{# Reading packed weights in linalg. `load` fetches the word %codes[%expert, %panel, %step, %lane] and
   its scale, given %steps_per_scale. #}
{% macro load(layout) %}
    %word = tensor.extract %codes[%expert, %panel, %step, %lane] : !codes
{% if layout.group_sizes %}
    %group = arith.divui %step, %steps_per_scale : index
    %narrow_scale = tensor.extract %scales[%expert, %panel, %group, %lane] : !scales
    %scale = arith.extf %narrow_scale : bf16 to f32
{% endif %}
{% endmacro %}

{# Defines the f32 `name` as the value that %word holds at bit `shift`, before any scale. #}
{% macro value(name, layout, shift) %}
    {{ name }}_shifted = arith.shrui %word, {{ shift }} : i32
{% if layout.group_sizes %}
    // Flipping the sign bit turns a two's complement code into one with an offset.
    {{ name }}_mask = arith.constant {{ 2 ** layout.bits - 1 }} : i32
    {{ name }}_middle = arith.constant {{ 2 ** (layout.bits - 1) }} : i32
    {{ name }}_flip = arith.constant {{ 2 ** (layout.bits - 1) - layout.offset }} : i32
    {{ name }}_stored = arith.andi {{ name }}_shifted, {{ name }}_mask : i32
    {{ name }}_unsigned = arith.xori {{ name }}_stored, {{ name }}_flip : i32
    {{ name }}_code = arith.subi {{ name }}_unsigned, {{ name }}_middle : i32
    {{ name }} = arith.sitofp {{ name }}_code : i32 to f32
{% elif layout.bits == 16 %}
    {{ name }}_half = arith.trunci {{ name }}_shifted : i32 to i16
    {{ name }}_narrow = arith.bitcast {{ name }}_half : i16 to {{ layout.element }}
    {{ name }} = arith.extf {{ name }}_narrow : {{ layout.element }} to f32
{% else %}
    {{ name }} = arith.bitcast {{ name }}_shifted : i32 to f32
{% endif %}
{% endmacro %}
