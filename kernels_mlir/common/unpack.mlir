{# Defines the f32 %weight as value %part of the word %codes[%expert, %panel, %step, %lane], scaled.
   The caller defines %steps_per_scale. #}
{% macro weight_value(layout) %}
    %word = tensor.extract %codes[%expert, %panel, %step, %lane] : !codes
    %part_i32 = arith.index_cast %part : index to i32
    %bits = arith.constant {{ layout.bits }} : i32
{% if layout.bits == 4 %}
    // The low nibbles of a word's bytes are its first four values.
    %byte = arith.remui %part_i32, %bits : i32
    %is_high = arith.divui %part_i32, %bits : i32
    %low_nibble = arith.addi %byte, %byte : i32
    %field = arith.addi %low_nibble, %is_high : i32
    %shift = arith.muli %field, %bits : i32
{% else %}
    %shift = arith.muli %part_i32, %bits : i32
{% endif %}
    %shifted = arith.shrui %word, %shift : i32
{% if layout.group_sizes %}
    %mask = arith.constant {{ 2 ** layout.bits - 1 }} : i32
    %middle = arith.constant {{ 2 ** (layout.bits - 1) }} : i32
    // Nibbles are stored with an offset; flipping the sign bit gives bytes one too.
    %flip = arith.constant {{ 0 if layout.bits == 4 else 128 }} : i32
    %stored = arith.andi %shifted, %mask : i32
    %unsigned = arith.xori %stored, %flip : i32
    %code = arith.subi %unsigned, %middle : i32
    %level = arith.sitofp %code : i32 to f32
    %group = arith.divui %step, %steps_per_scale : index
    %narrow_scale = tensor.extract %scales[%expert, %panel, %group, %lane] : !scales
    %scale = arith.extf %narrow_scale : bf16 to f32
    %weight = arith.mulf %level, %scale : f32
{% elif layout.bits == 16 %}
    %half = arith.trunci %shifted : i32 to i16
    %narrow = arith.bitcast %half : i16 to {{ layout.element }}
    %weight = arith.extf %narrow : {{ layout.element }} to f32
{% else %}
    %weight = arith.bitcast %shifted : i32 to f32
{% endif %}
{% endmacro %}
