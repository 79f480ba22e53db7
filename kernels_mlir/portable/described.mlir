{# Reads the layouts that share their loops, by tables that describe them, so that one dispatch serves them all.
   `Layout.key_bits` and ktiree/compiler/tables.py say what the tables hold. #}
{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% set elements = {"facts": "i32", "levels": "i8", "multipliers": "f32"} %}
{% set header = ["words", "leading_fields", "extra_bytes", "scale_type", "has_minimum", "entry", "first_level", "first_multiplier"] %}

{# A weight and the tables: made at the call site, passed, their types, and in the dispatch's signature. #}
{% macro prepare(tables) %}
{% for name, (data, length) in tables.items() %}
  %{{ name }} = arith.constant dense<{{ data }}> : tensor<{{ length }}x{{ elements[name] }}>
{% endfor %}
  {{ m.sizes("%w_codes", "!codes", "E panel_count word_count") }}
  {{ m.sizes("%w_scales", "!scales", "scale_experts scale_panels field_count") }}
{% endmacro %}
{% set operands = "%w_codes, %w_scales, %facts, %levels, %multipliers, %w_layout, %E, %panel_count, %word_count, %field_count" %}
{% macro types(tables) -%}
!codes{%E, %panel_count, %word_count}, !scales{%scale_experts, %scale_panels, %field_count},
         {% for name, (data, length) in tables.items() %}tensor<{{ length }}x{{ elements[name] }}>, {% endfor %}index, index, index, index, index{% endmacro %}
{% set parameters -%}
%codes_binding: !stream.binding, %scales_binding: !stream.binding, %facts_binding: !stream.binding, %levels_binding: !stream.binding,
        %multipliers_binding: !stream.binding, %layout: index, %E: index, %panel_count: index, %word_count: index, %field_count: index{% endset %}

{% macro fact(name, first, offset, tables) %}
      {{ name }}_offset = arith.constant {{ offset }} : index
      {{ name }}_at = arith.addi {{ first }}, {{ name }}_offset : index
      {{ t.load_index(name, "%facts[" ~ name ~ "_at]", "memref<%dxi32>" % tables.facts[1]) }}
{% endmacro %}

{# Defines %groups, and all that `each_value` needs. #}
{% macro open(tables, lanes) %}
      {{ m.indices(0, 1, 2, 8, 10, 16, 32) }}
      {{ t.bind("codes", "memref<?x?x?x16xi32>", "%E, %panel_count, %word_count") }}
      {{ t.bind("scales", "memref<?x?x?x16xi16>", "%E, %panel_count, %field_count") }}
{% for name, (data, length) in tables.items() %}
      %{{ name }} = stream.binding.subspan %{{ name }}_binding[%c0] : !stream.binding -> memref<{{ length }}x{{ elements[name] }}>
{% endfor %}
      {{ fact("%own_facts", "%layout", 0, tables) }}
{% for name in header %}
      {{ fact("%" ~ name, "%own_facts", loop.index0, tables) }}
{% endfor %}
      %groups = arith.divui %word_count, %words : index
      %all_extra_bytes = arith.muli %groups, %extra_bytes : index
      %extra_fields = arith.divui %all_extra_bytes, %c2 : index
      %all_leading_fields = arith.subi %field_count, %extra_fields : index
      %scale_count = arith.divui %all_leading_fields, %leading_fields : index
      %groups_per_scale = arith.divui %groups, %scale_count : index
      %fields_per_scale = arith.divui %field_count, %scale_count : index
      %last_field = arith.subi %field_count, %c1 : index
      %staged = memref.alloca() : memref<8x{{ lanes }}xi32>  // A group's words, and then its extra bytes.
{% endmacro %}

{# Defines `name` as the index `value` in each lane. #}
{% macro splat(name, value, lanes) %}
        {{ name }}_word = arith.index_cast {{ value }} : index to i32
        {{ name }} = vector.broadcast {{ name }}_word : i32 to vector<{{ lanes }}xi32>
{% endmacro %}

{% macro field(name, first, offset, lanes) %}
        {{ name }}_unchecked = arith.addi {{ first }}, {{ offset }} : index
        {{ name }}_at = arith.minui {{ name }}_unchecked, %last_field : index
        {{ name }}_narrow = vector.load %scales[%expert, %panel, {{ name }}_at, %lane] : memref<?x?x?x16xi16>, vector<{{ lanes }}xi16>
        {{ name }} = arith.extui {{ name }}_narrow : vector<{{ lanes }}xi16> to vector<{{ lanes }}xi32>
{% endmacro %}

{# Defines `name` as the bits that the pair `number` of a column's `facts` places. #}
{% macro picked(name, facts, number, tables, lanes) %}
{% set words = "vector<%dxi32>" % lanes %}
          {{ fact(name ~ "_start", facts, header | length + 2 * number, tables) }}
          {{ fact(name ~ "_width", facts, header | length + 2 * number + 1, tables) }}
          {{ name }}_in_word = arith.divui {{ name }}_start, %c32 : index
          {{ name }}_shift = arith.remui {{ name }}_start, %c32 : index
          {{ name }}_count = arith.shli %c1, {{ name }}_width : index
          {{ name }}_mask = arith.subi {{ name }}_count, %c1 : index
          {{ splat(name ~ "_shifts", name ~ "_shift", lanes) }}
          {{ splat(name ~ "_masks", name ~ "_mask", lanes) }}
          {{ splat(name ~ "_widths", name ~ "_width", lanes) }}
          {{ name }}_staged = vector.load %staged[{{ name }}_in_word, %c0] : memref<8x{{ lanes }}xi32>, {{ words }}
          {{ name }}_shifted = arith.shrui {{ name }}_staged, {{ name }}_shifts : {{ words }}
          {{ name }} = arith.andi {{ name }}_shifted, {{ name }}_masks : {{ words }}
{% endmacro %}

{% macro looked_up(name, table, first, places, tables, lanes) %}
{% set type = "vector<%dx%s>" % (lanes, elements[table]) %}
          {{ name }}_all = vector.constant_mask [{{ lanes }}] : vector<{{ lanes }}xi1>
          {{ name }}_unused = arith.constant dense<{{ "0.0" if table == "multipliers" else 0 }}> : {{ type }}
          {{ name }} = vector.gather %{{ table }}[{{ first }}] [{{ places }}], {{ name }}_all, {{ name }}_unused
              : memref<{{ tables[table][1] }}x{{ elements[table] }}>, vector<{{ lanes }}xi32>, vector<{{ lanes }}xi1>, {{ type }} into {{ type }}
{% endmacro %}

{# Has the caller use each %column of a %group, and its %values: those of so many lanes from %lane on, in a %panel of an %expert. #}
{% macro each_value(tables, lanes) %}
{% set words, floats = "vector<%dxi32>" % lanes, "vector<%dxf32>" % lanes %}
        %first_word = arith.muli %group, %words : index
        scf.for %word = %c0 to %words step %c1 {
          %word_at = arith.addi %first_word, %word : index
          %stored = vector.load %codes[%expert, %panel, %word_at, %lane] : memref<?x?x?x16xi32>, {{ words }}
          vector.store %stored, %staged[%word, %c0] : memref<8x{{ lanes }}xi32>, {{ words }}
        }
        %scale_index = arith.divui %group, %groups_per_scale : index
        %group_in_scale = arith.remui %group, %groups_per_scale : index
        %first_field = arith.muli %scale_index, %fields_per_scale : index
        %bytes_before = arith.muli %group_in_scale, %extra_bytes : index
        %fields_before = arith.divui %bytes_before, %c2 : index
        %after_leading = arith.addi %first_field, %leading_fields : index
        %extra_field = arith.addi %after_leading, %fields_before : index
        %odd_byte = arith.remui %bytes_before, %c2 : index
        %odd_bits = arith.muli %odd_byte, %c8 : index
        {{ splat("%skipped", "%odd_bits", lanes) }}
        {{ splat("%sixteen", "%c16", lanes) }}
{% for name, first in [("%leading", "%first_field"), ("%extra", "%extra_field")] %}
        {{ field(name ~ "_low", first, "%c0", lanes) }}
        {{ field(name ~ "_high", first, "%c1", lanes) }}
        {{ name }}_raised = arith.shli {{ name }}_high, %sixteen : {{ words }}
        {{ name }} = arith.ori {{ name }}_low, {{ name }}_raised : {{ words }}
{% endfor %}
        %own_extra = arith.shrui %extra, %skipped : {{ words }}
        vector.store %own_extra, %staged[%words, %c0] : memref<8x{{ lanes }}xi32>, {{ words }}

        {{ m.widened_f16("%in_f16", "%leading_low", lanes) }}
        {{ m.widened_f16("%any_minimum", "%leading_high", lanes) }}
        %bf16_bits = arith.shli %leading_low, %sixteen : {{ words }}
        %is_f16 = arith.cmpi eq, %scale_type, %c0 : index
        %is_bf16 = arith.cmpi eq, %scale_type, %c1 : index
        %wide_bits = arith.select %is_bf16, %bf16_bits, %leading : {{ words }}
        %wide = arith.bitcast %wide_bits : {{ words }} to {{ floats }}
        %outer_scale = arith.select %is_f16, %in_f16, %wide : {{ floats }}
        %no_minimum = arith.constant dense<0.0> : {{ floats }}
        %is_centred = arith.cmpi eq, %has_minimum, %c0 : index
        %outer_minimum = arith.select %is_centred, %no_minimum, %any_minimum : {{ floats }}
        {{ splat("%entries", "%entry", lanes) }}
        %first_column = arith.muli %group, %c32 : index

        scf.for %span = %c0 to %c32 step %c16 {
          %span_facts_before = arith.muli %span, %c10 : index
          %span_facts = arith.addi %own_facts, %span_facts_before : index
{% for name in ["scale", "minimum"] %}
          {{ picked("%" ~ name ~ "_bits", "%span_facts", 2 + loop.index, tables, lanes) }}
          {{ looked_up("%" ~ name ~ "_factor", "multipliers", "%first_multiplier", "%" ~ name ~ "_bits", tables, lanes) }}
          %{{ name }} = arith.mulf %outer_{{ name }}, %{{ name }}_factor : {{ floats }}
{% endfor %}
          %span_end = arith.addi %span, %c16 : index
          scf.for %input = %span to %span_end step %c1 {
            %facts_before = arith.muli %input, %c10 : index
            %column_facts = arith.addi %own_facts, %facts_before : index
{% for name in ["%low", "%high", "%sign"] %}
            {{ picked(name, "%column_facts", loop.index0, tables, lanes) }}
{% endfor %}
            %sign_raised = arith.shli %sign, %high_widths : {{ words }}
            %upper = arith.ori %sign_raised, %high : {{ words }}
            %upper_raised = arith.shli %upper, %low_widths : {{ words }}
            %key = arith.ori %upper_raised, %low : {{ words }}
            %places = arith.muli %key, %entries : {{ words }}
            %last_in_entry = arith.subi %entry, %c1 : index
            %in_entry = arith.andi %input, %last_in_entry : index
            %own_levels = arith.addi %first_level, %in_entry : index
            {{ looked_up("%bytes", "levels", "%own_levels", "%places", tables, lanes) }}
            %unscaled = arith.sitofp %bytes : vector<{{ lanes }}xi8> to {{ floats }}
            %scaled = arith.mulf %unscaled, %scale : {{ floats }}
            %values = arith.addf %scaled, %minimum : {{ floats }}
            %column = arith.addi %first_column, %input : index
            {{ caller() }}
          }
        }
{% endmacro %}

{# Defines @project_described, which is @project of portable/matmul.mlir for these layouts. #}
{% macro define_matmul(layouts) %}
{% set tables = described(layouts) %}
stream.executable private @described_matmul {
  {{ t.export("project_described") }}
  builtin.module {
    func.func @project_described(%x_binding: !stream.binding, %experts_binding: !stream.binding, {{ parameters }},
        %S: index, %rows: index, %K: index, %routes: index, %first_row: index, %y_binding: !stream.binding) {
      {{ open(tables, 16) }}
      {{ t.bind("x", "memref<?x?xf32>", "%rows, %K") }}
      {{ t.bind("experts", "memref<?xi64>", "%S") }}
      {{ t.bind("y", "memref<?x?x16xf32>", "%S, %panel_count") }}
      %panel = stream.dispatch.workgroup.id[0] : index
      %slot = stream.dispatch.workgroup.id[1] : index
      %lane = arith.constant 0 : index
      %last_expert = arith.subi %E, %c1 : index
      %id = memref.load %experts[%slot] : memref<?xi64>
      {{ m.clamped("%expert", "%id", "%last_expert") }}
      %token = arith.divui %slot, %routes : index
      %row = arith.addi %first_row, %token : index
      %zeros = arith.constant dense<0.0> : vector<16xf32>
      vector.store %zeros, %y[%slot, %panel, %c0] : memref<?x?x16xf32>, vector<16xf32>
      %is_routed = arith.cmpi eq, %expert, %expert_unchecked : index
      %needed_groups = arith.select %is_routed, %groups, %c0 : index
      scf.for %group = %c0 to %needed_groups step %c1 {
        {% call each_value(tables, 16) %}
            %factor = memref.load %x[%row, %column] : memref<?x?xf32>
            %factors = vector.broadcast %factor : f32 to vector<16xf32>
            %products = arith.mulf %values, %factors : vector<16xf32>
            %so_far = vector.load %y[%slot, %panel, %c0] : memref<?x?x16xf32>, vector<16xf32>
            %sums = arith.addf %so_far, %products : vector<16xf32>
            vector.store %sums, %y[%slot, %panel, %c0] : memref<?x?x16xf32>, vector<16xf32>
        {% endcall %}
      }
      return
    }
  }
}

util.func private @project_described(%x: !rows, %routes: index, %first_row: index, %experts: !integers, {{ m.weight_arguments("w") }}) -> !panels {
  {{ prepare(tables) }}
  {{ m.sizes("%experts", "!integers", "S") }}
  {{ m.sizes("%x", "!rows", "rows K") }}
  %y = flow.dispatch @described_matmul::@project_described[%panel_count, %S](%x, %experts, {{ operands }}, %S, %rows, %K, %routes, %first_row)
      : (!rows{%rows, %K}, !integers{%S}, {{ types(tables) }}, index, index, index, index, index) -> !panels{%S, %panel_count}
  util.return %y : !panels
}
{% endmacro %}

{# Defines @embed, as portable/embedding.mlir does for other layouts. A workgroup reads eight groups of a token's row. #}
{% macro define_embedding(name, layout) %}
{% set tables = described([layout]) %}
stream.executable private @{{ name }}_by_tables {
  {{ t.export(name) }}
  builtin.module {
    func.func @{{ name }}(%tokens_binding: !stream.binding, {{ parameters }}, %T: index, %H: index, %multiplier: f32, %x_binding: !stream.binding) {
      {{ open(tables, 1) }}
      {{ t.bind("tokens", "memref<?xi64>", "%T") }}
      {{ t.bind("x", "memref<?x?xf32>", "%T, %H") }}
      %part = stream.dispatch.workgroup.id[0] : index
      %token = stream.dispatch.workgroup.id[1] : index
      %row_count = arith.muli %panel_count, %c16 : index
      %last_row = arith.subi %row_count, %c1 : index
      %id = memref.load %tokens[%token] : memref<?xi64>
      {{ m.clamped("%row", "%id", "%last_row") }}
      %expert = arith.constant 0 : index
      %panel = arith.divui %row, %c16 : index
      %lane = arith.remui %row, %c16 : index
      {{ t.share_of("%first_group", "%end_group", "%part", "%c8", "%groups") }}
      scf.for %group = %first_group to %end_group step %c1 {
        {% call each_value(tables, 1) %}
            %value = vector.extract %values[0] : f32 from vector<1xf32>
            %result = arith.mulf %value, %multiplier : f32
            memref.store %result, %x[%token, %column] : memref<?x?xf32>
        {% endcall %}
      }
      return
    }
  }
}

util.func private @{{ name }}(%tokens: !integers, %w_codes: !codes, %w_scales: !scales, %H: index, %multiplier: f32) -> !rows {
  {{ m.indices(256) }}
  {{ prepare(tables) }}
  {{ m.sizes("%tokens", "!integers", "T") }}
  %w_layout = arith.constant {{ layout.id }} : index
  %parts = arith.ceildivui %H, %c256 : index
  %x = flow.dispatch @{{ name }}_by_tables::@{{ name }}[%parts, %T](%tokens, {{ operands }}, %T, %H, %multiplier)
      : (!integers{%T}, {{ types(tables) }}, index, index, f32) -> !rows{%T, %H}
  util.return %x : !rows
}
{% endmacro %}
