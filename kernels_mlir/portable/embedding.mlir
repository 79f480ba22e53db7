{% import "common/macros.mlir" as m %}
{% import "portable/unpack.mlir" as unpack %}
{# Defines the function `name`: the tokens' rows of a packed weight, which the output head can therefore share. #}
{% macro define(name, layout) %}
{% set parts = layout.shifts | length %}
util.func private @{{ name }}(%tokens: !integers, %codes: !codes, %scales: !scales, %H: index, %multiplier: f32) -> !rows {
  {{ m.indices(0, 1, 16) }}
  {{ m.sizes("%tokens", "!integers", "T") }}
  {{ m.sizes("%codes", "!codes", "_ panels word_count") }}
  {{ m.sizes("%scales", "!scales", "_ _ field_count") }}
  {{ unpack.sizes(layout) }}
  %parts = arith.constant {{ parts }} : index
  %shifts = arith.constant dense<{{ layout.shifts | list }}> : tensor<{{ parts }}xi32>
  %row_count = arith.muli %panels, %c16 : index
  %last_row = arith.subi %row_count, %c1 : index
  %empty = tensor.empty(%T, %H) : !rows
  %x = linalg.generic {{ loops("t->th") }} ins(%tokens : !integers) outs(%empty : !rows) {
  ^bb0(%token: i64, %unused: f32):
    {{ m.clamped("%row", "%token", "%last_row") }}
    %column = linalg.index 1 : index
    %expert = arith.constant 0 : index
    %panel = arith.divui %row, %c16 : index
    %lane = arith.remui %row, %c16 : index
    %step = arith.divui %column, %parts : index
    %part = arith.remui %column, %parts : index
    %shift = tensor.extract %shifts[%part] : tensor<{{ parts }}xi32>
    {{ unpack.load(layout) }}
    {{ unpack.value("%level", layout, "%shift") }}
{% if layout.scale %}
    %scaled = arith.mulf %level, %scale : f32
{% endif %}
{% if layout.minimum %}
    %moved = arith.addf %scaled, %minimum : f32
{% endif %}
    %result = arith.mulf {{ "%moved" if layout.minimum else "%scaled" if layout.scale else "%level" }}, %multiplier : f32
    linalg.yield %result : f32
  } -> !rows
  util.return %x : !rows
}
{% endmacro %}
