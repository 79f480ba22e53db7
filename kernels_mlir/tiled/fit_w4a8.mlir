{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// Gives each group of a w4a8 superblock its integer step and base, such that base + code * step fits a byte.
// A trial fixes the step and a first base. Its codes then get their least-squares base, and the least error wins.
{% set floats, words = "vector<16xf32>", "vector<16xi32>" %}

{% macro splat(name, value) %}{{ name }} = arith.constant dense<{{ value | float }}> : {{ floats }}{% endmacro %}

{# Defines `name` as the integer nearest to `value` from `low` to `high`. #}
{% macro nearest(name, value, low, high) %}
          {{ m.bounded(name ~ "_raised", value, "olt", low, floats) }}
          {{ m.bounded(name ~ "_bounded", name ~ "_raised", "ogt", high, floats) }}
          {{ name }}_shifted = arith.addf {{ name }}_bounded, %rounder : {{ floats }}
          {{ name }} = arith.subf {{ name }}_shifted, %rounder : {{ floats }}
{% endmacro %}

{# Defines `name` as the group's value at `offset`, in units of the superblock's scale. #}
{% macro load(name, offset) %}
          {{ name }}_at = arith.addi %first, {{ offset }} : index
          {{ name }}_unscaled = vector.load %x[%superblock, {{ name }}_at, %c0] : memref<?x256x16xf32>, {{ floats }}
          {{ name }} = arith.mulf {{ name }}_unscaled, %inverse : {{ floats }}
{% endmacro %}

{% macro code(name, value, base, inverse_step) %}
          {{ name }}_above = arith.subf {{ value }}, {{ base }} : {{ floats }}
          {{ name }}_steps = arith.mulf {{ name }}_above, {{ inverse_step }} : {{ floats }}
          {{ nearest(name, name ~ "_steps", "%zero", "%fifteen") }}
{% endmacro %}

stream.executable private @fitting {
  {{ t.export("fit_w4a8") }}
  builtin.module {
    func.func @fit_w4a8(%x_binding: !stream.binding, %scales_binding: !stream.binding, %B: index,
                        %codes_binding: !stream.binding, %fields_binding: !stream.binding) {
      {{ m.indices(0, 1, 4, 8, 32) }}
      {{ t.bind("x", "memref<?x256x16xf32>", "%B") }}
      {{ t.bind("scales", "memref<?x16xi16>", "%B") }}
      {{ t.bind("codes", "memref<?x8x4x16xi32>", "%B") }}
      {{ t.bind("fields", "memref<?x9x16xi16>", "%B") }}
{% for name, value in [("zero", 0), ("half", 0.5), ("one", 1), ("fifteen", 15), ("largest_step", 17), ("group_size", 32),
                       ("lowest_byte", -128), ("highest_byte", 127), ("steps_in_range", 15.2), ("rounder", 1.5 * 2 ** 23)] %}
      {{ splat("%" ~ name, value) }}
{% endfor %}
      %negligible = arith.constant dense<1.0e-37> : {{ floats }}
      %huge = arith.constant dense<1.0e30> : {{ floats }}
      %superblock = stream.dispatch.workgroup.id[0] : index
      %scale_bits = vector.load %scales[%superblock, %c0] : memref<?x16xi16>, vector<16xi16>
      vector.store %scale_bits, %fields[%superblock, %c0, %c0] : memref<?x9x16xi16>, vector<16xi16>
      %narrow_scale = arith.bitcast %scale_bits : vector<16xi16> to vector<16xbf16>
      %scale = arith.extf %narrow_scale : vector<16xbf16> to {{ floats }}
      %usable = arith.cmpf ogt, %scale, %negligible : {{ floats }}
      %quotient = arith.divf %one, %scale : {{ floats }}
      %inverse = arith.select %usable, %quotient, %zero : vector<16xi1>, {{ floats }}

      scf.for %group = %c0 to %c8 step %c1 {
        %first = arith.muli %group, %c32 : index
        %low, %high = scf.for %k = %c0 to %c32 step %c1 iter_args(%least = %highest_byte, %most = %lowest_byte) -> ({{ floats }}, {{ floats }}) {
          {{ load("%value", "%k") }}
          {{ m.bounded("%lower", "%least", "ogt", "%value", floats) }}
          {{ m.bounded("%higher", "%most", "olt", "%value", floats) }}
          scf.yield %lower, %higher : {{ floats }}, {{ floats }}
        }
        %range = arith.subf %high, %low : {{ floats }}
        %ideal_step = arith.divf %range, %steps_in_range : {{ floats }}
        %both_ends = arith.addf %high, %low : {{ floats }}
        %middle = arith.mulf %both_ends, %half : {{ floats }}

        %least_error, %step, %base = scf.for %trial = %c0 to %c8 step %c1
            iter_args(%best_error = %huge, %best_step = %one, %best_base = %zero) -> ({{ floats }}, {{ floats }}, {{ floats }}) {
          %step_changes = arith.constant dense<{{ [-0.5] * 4 + [0.5] * 4 }}> : vector<8xf32>
          %middle_codes = arith.constant dense<{{ [7.1, 7.37, 7.63, 7.9] * 2 }}> : vector<8xf32>
{% for name in ["%step_change", "%middle_code"] %}
          {{ name }}_alone = vector.extract {{ name }}s[%trial] : f32 from vector<8xf32>
          {{ name }} = vector.broadcast {{ name }}_alone : f32 to {{ floats }}
{% endfor %}
          %changed_step = arith.addf %ideal_step, %step_change : {{ floats }}
          {{ nearest("%own_step", "%changed_step", "%one", "%largest_step") }}
          %inverse_step = arith.divf %one, %own_step : {{ floats }}
          %minus_step = arith.negf %own_step : {{ floats }}
          %first_base = vector.fma %middle_code, %minus_step, %middle : {{ floats }}
          %sum, %squares = scf.for %k = %c0 to %c32 step %c1 iter_args(%sum_so_far = %zero, %squares_so_far = %zero) -> ({{ floats }}, {{ floats }}) {
            {{ load("%value", "%k") }}
            {{ code("%code", "%value", "%first_base", "%inverse_step") }}
            %rest = vector.fma %code, %minus_step, %value : {{ floats }}
            %next_sum = arith.addf %sum_so_far, %rest : {{ floats }}
            %next_squares = vector.fma %rest, %rest, %squares_so_far : {{ floats }}
            scf.yield %next_sum, %next_squares : {{ floats }}, {{ floats }}
          }
          %mean = arith.divf %sum, %group_size : {{ floats }}
          %highest_base = vector.fma %fifteen, %minus_step, %highest_byte : {{ floats }}
          {{ nearest("%own_base", "%mean", "%lowest_byte", "%highest_base") }}
          // The sum of (rest - base)^2.
          %all_bases = arith.mulf %own_base, %group_size : {{ floats }}
          %twice = arith.addf %sum, %sum : {{ floats }}
          %excess = arith.subf %all_bases, %twice : {{ floats }}
          %error = vector.fma %own_base, %excess, %squares : {{ floats }}
          %better = arith.cmpf olt, %error, %best_error : {{ floats }}
{% for name, own in [("error", "%error"), ("step", "%own_step"), ("base", "%own_base")] %}
          %next_{{ name }} = arith.select %better, {{ own }}, %best_{{ name }} : vector<16xi1>, {{ floats }}
{% endfor %}
          scf.yield %next_error, %next_step, %next_base : {{ floats }}, {{ floats }}, {{ floats }}
        }

        %byte = arith.constant dense<256.0> : {{ floats }}
        %both = vector.fma %base, %byte, %step : {{ floats }}
        %wide_field = arith.fptosi %both : {{ floats }} to {{ words }}
        %field = arith.trunci %wide_field : {{ words }} to vector<16xi16>
        %field_at = arith.addi %group, %c1 : index
        vector.store %field, %fields[%superblock, %field_at, %c0] : memref<?x9x16xi16>, vector<16xi16>
        %inverse_step = arith.divf %one, %step : {{ floats }}
        scf.for %word_at = %c0 to %c4 step %c1 {
          %word_start = arith.muli %word_at, %c8 : index
          %blank = arith.constant dense<0> : {{ words }}
          %word = scf.for %part = %c0 to %c8 step %c1 iter_args(%so_far = %blank) -> {{ words }} {
            %k = arith.addi %word_start, %part : index
            {{ load("%value", "%k") }}
            {{ code("%code", "%value", "%base", "%inverse_step") }}
            %nibble = arith.fptosi %code : {{ floats }} to {{ words }}
            %shifts = arith.constant dense<{{ (layouts | selectattr("name", "eq", "w4a8") | first).shifts | list }}> : vector<8xi32>
            %own_shift = vector.extract %shifts[%part] : i32 from vector<8xi32>
            %shift = vector.broadcast %own_shift : i32 to {{ words }}
            %placed = arith.shli %nibble, %shift : {{ words }}
            %next = arith.ori %so_far, %placed : {{ words }}
            scf.yield %next : {{ words }}
          }
          vector.store %word, %codes[%superblock, %group, %word_at, %c0] : memref<?x8x4x16xi32>, {{ words }}
        }
      }
      return
    }
  }
}

util.func private @fit_w4a8(%x: !groups, %scales: !scales) -> (tensor<?x?x16xi32>, tensor<?x16xi16>) {
  {{ m.indices(1, 9, 32) }}
  {{ m.sizes("%x", "!groups", "B G") }}
  %field_count = arith.muli %B, %c9 : index
  %codes, %fields = flow.dispatch @fitting::@fit_w4a8[%B, %c1](%x, %scales, %B)
      : (!groups{%B, %G}, !scales{%B}, index) -> (tensor<?x?x16xi32>{%B, %c32}, tensor<?x16xi16>{%field_count})
  util.return %codes, %fields : tensor<?x?x16xi32>, tensor<?x16xi16>
}
