{# Activations as the microkernels read them: groups of 32 values, whose width in 32-bit words tells
   the encoding. Integer weights take the Int8Group of ukernels/shared/groups.h, rotated ones the Superblock of
   ukernels/shared/superblocks.h, and float weights floats. #}
{% import "common/macros.mlir" as m %}

{# Defines `name` as the width that a weight of this layout needs. #}
{% macro width_for(name, layout_id) %}
{% for layout in layouts %}
  {{ name }}_of_{{ layout.name }} = arith.constant {{ encoded_words(layout, target) }} : index
  {{ name }}_id_{{ layout.name }} = arith.constant {{ layout.id }} : index
  {{ name }}_is_{{ layout.name }} = arith.cmpi eq, {{ layout_id }}, {{ name }}_id_{{ layout.name }} : index
  {{ name if loop.last else name ~ "_" ~ layout.name }} = arith.select {{ name }}_is_{{ layout.name }},
      {{ name }}_of_{{ layout.name }}, {{ name ~ "_of_" ~ layout.name if loop.first else name ~ "_" ~ loop.previtem.name }} : index
{% endfor %}
{% endmacro %}

{# Defines `name` as the words from one group to the next. A tile's rows must each be one cache line. #}
{% macro pitch(name, width) %}
        {{ name }}_of_tiles = arith.constant {{ group_words if target.loads_tiles else f32_words }} : index
        {{ name }}_of_lines = arith.constant {{ f32_words }} : index
        {{ name }}_is_padded = arith.cmpi eq, {{ width }}, {{ name }}_of_tiles : index
        {{ name }} = arith.select {{ name }}_is_padded, {{ name }}_of_lines, {{ width }} : index
{% endmacro %}

{# Defines `name` as the bits of the largest magnitude among `values` and the bits `least`. Comparing as integers ranks NaN
   highest, so it reaches the scale and the result. #}
{% macro peak_bits(name, values, least) %}
          %magnitudes = math.absf {{ values }} : vector<32xf32>
          %magnitude_bits = arith.bitcast %magnitudes : vector<32xf32> to vector<32xi32>
          {{ name }} = vector.reduction <maxsi>, %magnitude_bits, {{ least }} : vector<32xi32> into i32
{% endmacro %}
{% set smallest_peak = "arith.constant 0x05000000 : i32" %}{# 2^-117: its scale is still a normal number. #}

{# Defines the %scale for %peak_bits, and its %inverses. #}
{% macro scale_for_peak() %}
          %peak = arith.bitcast %peak_bits : i32 to f32
          %largest_code = arith.constant 127.0 : f32
          %scale = arith.divf %peak, %largest_code : f32
          %inverse = arith.divf %largest_code, %peak : f32
          %inverses = vector.broadcast %inverse : f32 to vector<32xf32>
{% endmacro %}

{# Defines the codes of `values` as %integers, and as the bytes of eight %words. #}
{% macro codes(values) %}
          // Adding 1.5 * 2^23 rounds to an integer in the low bits, and unlike fptosi is defined for NaN.
          %rounder = arith.constant dense<12582912.0> : vector<32xf32>
          %rounder_bits = arith.bitcast %rounder : vector<32xf32> to vector<32xi32>
          %rounded = vector.fma {{ values }}, %inverses, %rounder : vector<32xf32>
          %rounded_bits = arith.bitcast %rounded : vector<32xf32> to vector<32xi32>
          %integers = arith.subi %rounded_bits, %rounder_bits : vector<32xi32>
          %bytes = arith.trunci %integers : vector<32xi32> to vector<32xi8>
          %words = vector.bitcast %bytes : vector<32xi8> to vector<8xi32>
{% endmacro %}

{% macro store_bf16(values, row, at) %}
          %halves = arith.truncf {{ values }} : vector<32xf32> to vector<32xbf16>
          %bf16_pairs = vector.bitcast %halves : vector<32xbf16> to vector<16xi32>
          vector.store %bf16_pairs, %encoded[{{ row }}, {{ at }}] : memref<?x?xi32>, vector<16xi32>
{% endmacro %}

{# Defines the vector<`size`xi16> `name` by adding the lanes `first` of `value` to those `distance` further on. #}
{% macro fold(name, value, first, distance) %}
{% set size = first | length %}
          {{ name }}_left = vector.shuffle {{ value }}, {{ value }} {{ first }} : vector<{{ 2 * size }}xi16>, vector<{{ 2 * size }}xi16>
          {{ name }}_right = vector.shuffle {{ value }}, {{ value }} [{% for lane in first %}{{ lane + distance }}{{ "" if loop.last else ", " }}{% endfor %}]
              : vector<{{ 2 * size }}xi16>, vector<{{ 2 * size }}xi16>
          {{ name }} = arith.addi {{ name }}_left, {{ name }}_right : vector<{{ size }}xi16>
{% endmacro %}

{# Writes the vector<32xf32> `values` as group `group` of row `row` of %encoded, `width` words wide.
   Superblocks are left to `store_superblocks`. #}
{% macro store_group(values, row, group, width="%width") %}
        {{ pitch("%group_pitch", width) }}
        %at = arith.muli {{ group }}, %group_pitch : index
        scf.index_switch {{ width }}
        case {{ group_words }} {
          %smallest_peak = {{ smallest_peak }}
          {{ peak_bits("%peak_bits", values, "%smallest_peak") }}
          {{ scale_for_peak() }}
          {{ codes(values) }}
          // A 32-bit lane multiplies four codes, two in each of its halves. Sum them by span and half.
          %by_code = arith.trunci %integers : vector<32xi32> to vector<32xi16>
          {{ fold("%by_octet", "%by_code", [0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23], 8) }}
          {{ fold("%by_quad", "%by_octet", [0, 1, 2, 3, 8, 9, 10, 11], 4) }}
          {{ fold("%by_span", "%by_quad", [0, 2, 4, 6], 1) }}
          {{ fold("%by_half", "%by_span", [0, 1], 2) }}
          %both_spans = vector.shuffle %by_half, %by_span [0, 1, 2, 3] : vector<2xi16>, vector<4xi16>
          {{ fold("%narrow_sums", "%both_spans", [0, 2], 1) }}
          %code_sums = arith.extsi %narrow_sums : vector<2xi16> to vector<2xi32>
{% if target.sums_in_halves %}
          %minus_eight = arith.constant dense<-8> : vector<4xi16>
          %halved_offsets = arith.muli %both_spans, %minus_eight : vector<4xi16>
          %offsets = vector.bitcast %halved_offsets : vector<4xi16> to vector<2xi32>
{% else %}
          %minus_eight = arith.constant dense<-8> : vector<2xi32>
          %offsets = arith.muli %code_sums, %minus_eight : vector<2xi32>
{% endif %}
          %code_sum = vector.extract %code_sums[0] : i32 from vector<2xi32>
          %float_sum = arith.sitofp %code_sum : i32 to f32
          %value_sum = arith.mulf %float_sum, %scale : f32
          %floats = vector.from_elements %scale, %value_sum : vector<2xf32>
          %float_bits = arith.bitcast %floats : vector<2xf32> to vector<2xi32>
          %tail = vector.shuffle %float_bits, %offsets [0, 1, 2, 3] : vector<2xi32>, vector<2xi32>
          %code_words = arith.constant 8 : index
          %tail_at = arith.addi %at, %code_words : index
          vector.store %words, %encoded[{{ row }}, %at] : memref<?x?xi32>, vector<8xi32>
          vector.store %tail, %encoded[{{ row }}, %tail_at] : memref<?x?xi32>, vector<4xi32>
{% if target.loads_tiles %}
          %line_words = arith.constant 16 : index
          %next_line = arith.addi %at, %line_words : index
          {{ store_bf16(values, row, "%next_line") }}
{% endif %}
          scf.yield
        }
{% if target.multiplies_bf16 %}
        case {{ bf16_words }} {
          {{ store_bf16(values, row, "%at") }}
          scf.yield
        }
{% endif %}
{% if has_rotated %}
        case {{ superblock_words }} {
          scf.yield
        }
{% endif %}
        default {
          %words = arith.bitcast {{ values }} : vector<32xf32> to vector<32xi32>
          vector.store %words, %encoded[{{ row }}, %at] : memref<?x?xi32>, vector<32xi32>
          scf.yield
        }
{% endmacro %}

{# If %width asks for it, encodes the `columns` floats of a row of `source` as that `row` of %encoded. Given no
   source, those are the bits of the same row. #}
{% macro store_superblocks(row, columns, source=none, source_row=none) %}
{% if has_rotated %}
      %superblock_width = arith.constant {{ superblock_words }} : index
      %has_superblocks = arith.cmpi eq, %width, %superblock_width : index
      %superblock_columns = arith.select %has_superblocks, {{ columns }}, %c0 : index
      %superblock_size = arith.constant 256 : index
      %superblock = memref.alloca() alignment = 64 : memref<256xf32>
      scf.for %first_column = %c0 to %superblock_columns step %superblock_size {
        %smallest_peak = {{ smallest_peak }}
        %peak_bits = scf.for %offset = %c0 to %superblock_size step %c32 iter_args(%so_far = %smallest_peak) -> i32 {
          %column = arith.addi %first_column, %offset : index
{% if source %}
          %values = vector.load {{ source }}[{{ source_row }}, %column] : memref<?x?xf32>, vector<32xf32>
{% else %}
          %bits = vector.load %encoded[{{ row }}, %column] : memref<?x?xi32>, vector<32xi32>
          %values = arith.bitcast %bits : vector<32xi32> to vector<32xf32>
{% endif %}
          {{ m.rotated("%rotated", "%values") }}
          vector.store %rotated, %superblock[%offset] : memref<256xf32>, vector<32xf32>
          {{ peak_bits("%larger", "%rotated", "%so_far") }}
          scf.yield %larger : i32
        }
        {{ scale_for_peak() }}
        %first_group = arith.divui %first_column, %c32 : index
        %first_word = arith.muli %first_group, %superblock_width : index
        %code_words = arith.constant 8 : index
        %no_sums = arith.constant dense<0> : vector<32xi32>
        %tail_at, %sums = scf.for %offset = %c0 to %superblock_size step %c32 iter_args(%at = %first_word, %so_far = %no_sums) -> (index, vector<32xi32>) {
          %values = vector.load %superblock[%offset] : memref<256xf32>, vector<32xf32>
          {{ codes("%values") }}
          vector.store %words, %encoded[{{ row }}, %at] : memref<?x?xi32>, vector<8xi32>
          %next_at = arith.addi %at, %code_words : index
          %next_sums = arith.addi %so_far, %integers : vector<32xi32>
          scf.yield %next_at, %next_sums : index, vector<32xi32>
        }
        %scale_bits = arith.bitcast %scale : f32 to i32
        %code_sum = vector.reduction <add>, %sums : vector<32xi32> into i32
        %tail = vector.from_elements %scale_bits, %code_sum : vector<2xi32>
        vector.store %tail, %encoded[{{ row }}, %tail_at] : memref<?x?xi32>, vector<2xi32>
      }
{% endif %}
{% endmacro %}
