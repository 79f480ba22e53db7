{# A head's norm and RoPE, in the buffer %head_row. Both take a multiple of 16 channels. #}
{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% set buffer = "memref<2048xf32>" %}

{# What a dispatch takes for them. Without a norm, any vector can stand in for its weight. #}
{% set parameters = "%norm_weight_binding: !stream.binding, %cosines_binding: !stream.binding, %sines_binding: !stream.binding, %norm_size: index, %epsilon: f32, %pairs: index" %}
{% set arguments = "%norm_weight: !vector, %norm_size: index, %epsilon: f32, %cosines: !rows, %sines: !rows" %}
{% set operands = "%norm_weight, %cosines, %sines, %norm_size, %epsilon, %pairs" %}
{% set operand_types = "!vector{%weight_size}, !rows{%cosine_rows, %pairs}, !rows{%sine_rows, %sine_pairs}, index, f32, index" %}
{% macro sizes() %}
  {{ m.sizes("%norm_weight", "!vector", "weight_size") }}
  {{ m.sizes("%cosines", "!rows", "cosine_rows pairs") }}
  {{ m.sizes("%sines", "!rows", "sine_rows sine_pairs") }}
{% endmacro %}

{% macro bind() %}
      {{ t.bind("norm_weight", "memref<?xf32>", "%norm_size") }}
      {{ t.bind("cosines", "memref<?x?xf32>", "%T, %pairs") }}
      {{ t.bind("sines", "memref<?x?xf32>", "%T, %pairs") }}
      %head_row = memref.alloca() alignment = 64 : {{ buffer }}
{% endmacro %}

{# Copies the `size` channels of a %token's `head` in `source` to the buffer, from `first` on. #}
{% macro fetch(source, head, size, first) %}
        scf.for %channel = %c0 to {{ size }} step %c16 {
          %some = vector.load {{ source }}[%token, {{ head }}, %channel] : memref<?x?x?xf32>, vector<16xf32>
          %at = arith.addi {{ first }}, %channel : index
          vector.store %some, %head_row[%at] : {{ buffer }}, vector<16xf32>
        }
{% endmacro %}

{# Normalizes the first %norm_size channels, which may be none, and rotates the %pairs that end at `end`. #}
{% macro normalize_and_rotate(end) %}
        %no_squares = arith.constant dense<0.0> : vector<16xf32>
        %squares = scf.for %channel = %c0 to %norm_size step %c16 iter_args(%so_far = %no_squares) -> vector<16xf32> {
          %some = vector.load %head_row[%channel] : {{ buffer }}, vector<16xf32>
          %next = vector.fma %some, %some, %so_far : vector<16xf32>
          scf.yield %next : vector<16xf32>
        }
        {{ m.folded("%square_sum", "%squares", 16) }}
        {{ m.inverse_rms("%factor", "%square_sum", "%norm_size") }}
        %factors = vector.broadcast %factor : f32 to vector<16xf32>
        scf.for %channel = %c0 to %norm_size step %c16 {
          %some = vector.load %head_row[%channel] : {{ buffer }}, vector<16xf32>
          %weights = vector.load %norm_weight[%channel] : memref<?xf32>, vector<16xf32>
          %unit = arith.mulf %some, %factors : vector<16xf32>
          %normed = arith.mulf %unit, %weights : vector<16xf32>
          vector.store %normed, %head_row[%channel] : {{ buffer }}, vector<16xf32>
        }
        %second_half = arith.subi {{ end }}, %pairs : index
        %first_half = arith.subi %second_half, %pairs : index
        scf.for %pair = %c0 to %pairs step %c8 {
          %first_at = arith.addi %first_half, %pair : index
          %second_at = arith.addi %second_half, %pair : index
          %first = vector.load %head_row[%first_at] : {{ buffer }}, vector<8xf32>
          %second = vector.load %head_row[%second_at] : {{ buffer }}, vector<8xf32>
          %cosine = vector.load %cosines[%token, %pair] : memref<?x?xf32>, vector<8xf32>
          %sine = vector.load %sines[%token, %pair] : memref<?x?xf32>, vector<8xf32>
          %negated_sine = arith.negf %sine : vector<8xf32>
          %first_along = arith.mulf %first, %cosine : vector<8xf32>
          %second_along = arith.mulf %second, %cosine : vector<8xf32>
          %new_first = vector.fma %second, %negated_sine, %first_along : vector<8xf32>
          %new_second = vector.fma %first, %sine, %second_along : vector<8xf32>
          vector.store %new_first, %head_row[%first_at] : {{ buffer }}, vector<8xf32>
          vector.store %new_second, %head_row[%second_at] : {{ buffer }}, vector<8xf32>
        }
{% endmacro %}
