{# Activations as the microkernels read them: groups of 32 values, whose width in 32-bit words tells
   the encoding. Integer weights take the Int8Group of ukernels/shared/groups.h, and float weights floats. #}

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

{# Defines the vector<`size`xi16> `name` by adding the lanes `first` of `value` to those `distance` further on. #}
{% macro fold(name, value, first, distance) %}
{% set size = first | length %}
          {{ name }}_left = vector.shuffle {{ value }}, {{ value }} {{ first }} : vector<{{ 2 * size }}xi16>, vector<{{ 2 * size }}xi16>
          {{ name }}_right = vector.shuffle {{ value }}, {{ value }} [{% for lane in first %}{{ lane + distance }}{{ "" if loop.last else ", " }}{% endfor %}]
              : vector<{{ 2 * size }}xi16>, vector<{{ 2 * size }}xi16>
          {{ name }} = arith.addi {{ name }}_left, {{ name }}_right : vector<{{ size }}xi16>
{% endmacro %}

{# Writes the vector<32xf32> `values` as group `group` of row `row` of %encoded, `width` words wide. #}
{% macro store_group(values, row, group, width="%width") %}
        %at = arith.muli {{ group }}, {{ width }} : index
        scf.index_switch {{ width }}
        case {{ int8_words }} {
          // Comparing magnitudes as integers ranks NaN highest, so it reaches the scale and the result.
          %magnitudes = math.absf {{ values }} : vector<32xf32>
          %magnitude_bits = arith.bitcast %magnitudes : vector<32xf32> to vector<32xi32>
          %smallest_peak = arith.constant 0x05000000 : i32  // 2^-117: its scale is still a normal number
          %peak_bits = vector.reduction <maxsi>, %magnitude_bits, %smallest_peak : vector<32xi32> into i32
          %peak = arith.bitcast %peak_bits : i32 to f32
          %largest_code = arith.constant 127.0 : f32
          %scale = arith.divf %peak, %largest_code : f32
          %inverse = arith.divf %largest_code, %peak : f32
          %inverses = vector.broadcast %inverse : f32 to vector<32xf32>
          // Adding 1.5 * 2^23 rounds to an integer in the low bits, and unlike fptosi is defined for NaN.
          %rounder = arith.constant dense<12582912.0> : vector<32xf32>
          %rounder_bits = arith.bitcast %rounder : vector<32xf32> to vector<32xi32>
          %rounded = vector.fma {{ values }}, %inverses, %rounder : vector<32xf32>
          %rounded_bits = arith.bitcast %rounded : vector<32xf32> to vector<32xi32>
          %integers = arith.subi %rounded_bits, %rounder_bits : vector<32xi32>
          %bytes = arith.trunci %integers : vector<32xi32> to vector<32xi8>
          %words = vector.bitcast %bytes : vector<32xi8> to vector<8xi32>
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
          scf.yield
        }
{% if target.multiplies_bf16 %}
        case {{ bf16_words }} {
          %halves = arith.truncf {{ values }} : vector<32xf32> to vector<32xbf16>
          %words = vector.bitcast %halves : vector<32xbf16> to vector<16xi32>
          vector.store %words, %encoded[{{ row }}, %at] : memref<?x?xi32>, vector<16xi32>
          scf.yield
        }
{% endif %}
        default {
          %words = arith.bitcast {{ values }} : vector<32xf32> to vector<32xi32>
          vector.store %words, %encoded[{{ row }}, %at] : memref<?x?xi32>, vector<32xi32>
          scf.yield
        }
{% endmacro %}
