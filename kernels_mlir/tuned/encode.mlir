{# Activations as the microkernels read them: groups of 32 values, whose width in 32-bit words tells
   the encoding. Integer weights take int8 codes, a scale and an offset; float weights take floats. #}
{% set int8_words, bf16_words, f32_words = 10, 16, 32 %}

{# Defines `name` as the width that a weight of this layout needs. #}
{% macro width_for(name, layout_id) %}
{% for layout in layouts %}
{% set words = int8_words if layout.group_sizes else bf16_words if layout.element == "bf16" and target.multiplies_bf16 else f32_words %}
  {{ name }}_of_{{ layout.name }} = arith.constant {{ words }} : index
  {{ name }}_id_{{ layout.name }} = arith.constant {{ layout.id }} : index
  {{ name }}_is_{{ layout.name }} = arith.cmpi eq, {{ layout_id }}, {{ name }}_id_{{ layout.name }} : index
  {{ name if loop.last else name ~ "_" ~ layout.name }} = arith.select {{ name }}_is_{{ layout.name }},
      {{ name }}_of_{{ layout.name }}, {{ name ~ "_of_" ~ layout.name if loop.first else name ~ "_" ~ loop.previtem.name }} : index
{% endfor %}
{% endmacro %}

{# Writes the vector<32xf32> `values` as group `group` of row `row` of %encoded, %width words wide. #}
{% macro store_group(values, row, group) %}
        %at = arith.muli {{ group }}, %width : index
        scf.index_switch %width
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
          %sum = vector.reduction <add>, %integers : vector<32xi32> into i32
          %minus_eight = arith.constant -8 : i32
          %offset = arith.muli %sum, %minus_eight : i32
          %scale_bits = arith.bitcast %scale : f32 to i32
          %tail = vector.from_elements %scale_bits, %offset : vector<2xi32>
          %code_words = arith.constant 8 : index
          %tail_at = arith.addi %at, %code_words : index
          vector.store %words, %encoded[{{ row }}, %at] : memref<?x?xi32>, vector<8xi32>
          vector.store %tail, %encoded[{{ row }}, %tail_at] : memref<?x?xi32>, vector<2xi32>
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
