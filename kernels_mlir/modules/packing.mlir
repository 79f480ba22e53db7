{% import "ops/macros.mlir" as m %}
{% include "modules/repacking.mlir" %}

// Quantizes panels of floats into the integer layouts. A group is turned so that its 16 outputs are
// innermost, as they will be stored, which also makes every step below work on whole vectors.
!groups = tensor<?x?x16xf32>     // [panels * groups, inputs of a group, outputs]
!lanes = tensor<?x16xf32>        // one value for each group and output
!scales = tensor<?x16xbf16>

// Each group's value of the largest magnitude, with its sign.
util.func private @extremes(%x: !groups) -> !lanes {
  {{ m.sizes("%x", "!groups", "B") }}
  {{ m.filled("%zeros", "0.0", "f32", "!lanes", "%B") }}
  %extremes = linalg.generic {{ loops("bgn->bn") }} ins(%x : !groups) outs(%zeros : !lanes)
      {{ m.tiled([32, 0], [1, 16], [1]) }} {
  ^bb0(%value: f32, %extreme: f32):
    %size = math.absf %value : f32
    %record = math.absf %extreme : f32
    %larger = arith.cmpf ogt, %size, %record : f32
    %next = arith.select %larger, %value, %extreme : f32
    linalg.yield %next : f32
  } -> !lanes
  util.return %extremes : !lanes
}

{# Defines `name` as 1 / value, or as 0 where that would overflow, which quantizes the group to zeros. #}
{% macro reciprocal(name, value) %}
    %unit = arith.constant 1.0 : f32
    %nothing = arith.constant 0.0 : f32
    %negligible = arith.constant 1.0e-37 : f32
    %size = math.absf {{ value }} : f32
    %usable = arith.cmpf ogt, %size, %negligible : f32
    %quotient = arith.divf %unit, {{ value }} : f32
    {{ name }} = arith.select %usable, %quotient, %nothing : f32
{% endmacro %}

{# Defines %level as `value` rounded to the nearest integer from `low` to `high`. #}
{% macro nearest_level(value, low, high) %}
    %low = arith.constant {{ low }}.0 : f32
    %high = arith.constant {{ high }}.0 : f32
    %rounder = arith.constant 12582912.0 : f32  // 1.5 * 2^23
    {{ m.bounded("%raised", value, "olt", "%low") }}
    {{ m.bounded("%bounded", "%raised", "ogt", "%high") }}
    %shifted = arith.addf %bounded, %rounder : f32
    %level = arith.subf %shifted, %rounder : f32
{% endmacro %}

util.func private @scales_int8(%x: !groups, %extremes: !lanes) -> !scales {
  {{ m.sizes("%x", "!groups", "B") }}
  %empty = tensor.empty(%B) : !scales
  %scales = linalg.generic {{ loops("bn->bn") }} ins(%extremes : !lanes) outs(%empty : !scales) {
  ^bb0(%extreme: f32, %unused: bf16):
    // A little under 127, so that rounding the scale down to bf16 clips nothing.
    %largest = arith.constant 126.9 : f32
    %size = math.absf %extreme : f32
    %scale = arith.divf %size, %largest : f32
    %narrow = arith.truncf %scale : f32 to bf16
    linalg.yield %narrow : bf16
  } -> !scales
  util.return %scales : !scales
}

// Tries several levels for each group's extreme. Each trial's codes q get the least-squares scale
// sum(x q) / sum(q q), and the trial that leaves the least error wins.
{% for bits, trials in [(4, [-8.0, -8.3, -7.7, -8.6, -7.4, -8.9, -7.0]), (5, [-16.0, -16.35, -15.65, -16.7, -15.3, -14.95, -14.6]),
                        (6, [-32.0, -32.4, -31.6, -31.2, -30.8, -30.4, -30.0])] %}
util.func private @scales_int{{ bits }}(%x: !groups, %extremes: !lanes) -> !scales {
  {{ m.sizes("%x", "!groups", "B") }}
  {{ m.filled("%zeros", "0.0", "f32", "!lanes", "%B") }}
  %inverses = linalg.generic {{ loops("bn->bn") }} ins(%extremes : !lanes) outs(%zeros_empty : !lanes) {
  ^bb0(%extreme: f32, %unused: f32):
    {{ reciprocal("%inverse", "%extreme") }}
    linalg.yield %inverse : f32
  } -> !lanes

  {{ m.filled("%no_sums", "0.0", "f32", "tensor<?x%dx16xf32>" % (trials | length), "%B") }}
{% set sums = "tensor<?x%dx16xf32>" % (trials | length) %}
  %trials = arith.constant dense<{{ trials }}> : tensor<{{ trials | length }}xf32>
  %products, %squares = linalg.generic {{ loops("bgn,bn,c->bcn,bcn") }}
      ins(%x, %inverses, %trials : !groups, !lanes, tensor<{{ trials | length }}xf32>) outs(%no_sums, %no_sums : {{ sums }}, {{ sums }}) {
  ^bb0(%value: f32, %inverse: f32, %trial: f32, %product_sum: f32, %square_sum: f32):
    %relative = arith.mulf %value, %inverse : f32
    %stretched = arith.mulf %relative, %trial : f32
    {{ nearest_level("%stretched", -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) }}
    %product = arith.mulf %relative, %level : f32
    %square = arith.mulf %level, %level : f32
    %next_product_sum = arith.addf %product_sum, %product : f32
    %next_square_sum = arith.addf %square_sum, %square : f32
    linalg.yield %next_product_sum, %next_square_sum : f32, f32
  } -> ({{ sums }}, {{ sums }})

  %gains, %fits = linalg.generic {{ loops("bcn,bcn->bn,bn") }}
      ins(%products, %squares : {{ sums }}, {{ sums }}) outs(%zeros, %zeros : !lanes, !lanes)
      {{ m.tiled([32, 0], [1, 16], [1]) }} {
  ^bb0(%product: f32, %square: f32, %best_gain: f32, %best_fit: f32):
    %fit = arith.divf %product, %square : f32
    %gain = arith.mulf %fit, %product : f32
    %better = arith.cmpf ogt, %gain, %best_gain : f32  // Never for a group of zeros, whose gain is NaN.
    %next_gain = arith.select %better, %gain, %best_gain : f32
    %next_fit = arith.select %better, %fit, %best_fit : f32
    linalg.yield %next_gain, %next_fit : f32, f32
  } -> (!lanes, !lanes)

  %empty = tensor.empty(%B) : !scales
  %scales = linalg.generic {{ loops("bn,bn->bn") }} ins(%fits, %extremes : !lanes, !lanes) outs(%empty : !scales) {
  ^bb0(%fit: f32, %extreme: f32, %unused: bf16):
    %scale = arith.mulf %fit, %extreme : f32
    %narrow = arith.truncf %scale : f32 to bf16
    linalg.yield %narrow : bf16
  } -> !scales
  util.return %scales : !scales
}
{% endfor %}

{% set codes = "tensor<?x?x16xi32>" %}
{% for layout in layouts if layout.group_sizes and not layout.is_rotated %}
{% set has_planes = layout.bits not in (4, 8) %}{# Its codes are first made as bytes. #}
{% set parts = 4 if has_planes else 32 // layout.bits %}
{% set words = "tensor<?x?x%dx16xf32>" % parts %}
util.func private @codes_{{ layout.name }}(%x: !groups, %scales: !scales) -> {{ codes }} {
  {{ m.indices(parts) }}
  {{ m.sizes("%x", "!groups", "B G") }}
  %steps = arith.divui %G, %c{{ parts }} : index
  %empty = tensor.empty(%B) : !lanes
  %inverses = linalg.generic {{ loops("bn->bn") }} ins(%scales : !scales) outs(%empty : !lanes) {
  ^bb0(%narrow: bf16, %unused: f32):
    %scale = arith.extf %narrow : bf16 to f32
    {{ reciprocal("%inverse", "%scale") }}
    linalg.yield %inverse : f32
  } -> !lanes

  %words = tensor.expand_shape %x [[0], [1, 2], [3]] output_shape [%B, %steps, {{ parts }}, 16] : !groups into {{ words }}
  %shifts = arith.constant dense<{{ [0, 8, 16, 24] if has_planes else layout.shifts | list }}> : tensor<{{ parts }}xi32>
  {{ m.filled("%blank", 0, "i32", codes, "%B, %steps") }}
  %codes = linalg.generic {{ loops("bsjn,bn,j->bsn") }}
      ins(%words, %inverses, %shifts : {{ words }}, !lanes, tensor<{{ parts }}xi32>) outs(%blank : {{ codes }})
      {{ m.tiled([32, 0, 0], [1, 1, 16], [1]) }} {
  ^bb0(%value: f32, %inverse: f32, %shift: i32, %word: i32):
    %ratio = arith.mulf %value, %inverse : f32
    {{ nearest_level("%ratio", -(2 ** (layout.bits - 1)), 2 ** (layout.bits - 1) - 1) }}
    %offset = arith.constant {{ layout.offset }} : i32
    %mask = arith.constant {{ 2 ** layout.bits - 1 }} : i32
    %code = arith.fptosi %level : f32 to i32
    %stored = arith.addi %code, %offset : i32
    %field = arith.andi %stored, %mask : i32
    %placed = arith.shli %field, %shift : i32
    %next = arith.ori %word, %placed : i32
    linalg.yield %next : i32
  } -> {{ codes }}
{% if has_planes %}
  {{ m.indices(8, 32, layout.bits) }}
  %groups_each = arith.divui %G, %c32 : index
  %groups = arith.muli %B, %groups_each : index
  %quads = flow.tensor.reshape %codes : {{ codes }}{%B, %steps} -> tensor<?x8x16xi32>{%groups}
{% set planes, table = "tensor<?x%dx16xi32>" % layout.bits, "tensor<%dx8xi32>" % layout.bits %}
{% for name, entries in plane_moves(layout).items() %}
  %{{ name }} = arith.constant dense<{{ entries }}> : {{ table }}
{% endfor %}
  {{ m.filled("%no_planes", 0, "i32", planes, "%groups") }}
  %planes = linalg.generic {{ loops("bqn,wq,wq,wq->bwn") }}
      ins(%quads, %drops, %masks, %rises : tensor<?x8x16xi32>, {{ table }}, {{ table }}, {{ table }}) outs(%no_planes : {{ planes }})
      {{ m.tiled([32, 0, 0], [1, 1, 16], [1]) }} {
  ^bb0(%quad: i32, %drop: i32, %mask: i32, %rise: i32, %word: i32):
    %lowered = arith.shrui %quad, %drop : i32
    %field = arith.andi %lowered, %mask : i32
    %placed = arith.shli %field, %rise : i32
    %next = arith.ori %word, %placed : i32
    linalg.yield %next : i32
  } -> {{ planes }}
  %word_count = arith.muli %groups_each, %c{{ layout.bits }} : index
  %packed = flow.tensor.reshape %planes : {{ planes }}{%groups} -> {{ codes }}{%B, %word_count}
{% endif %}
  util.return {{ "%packed" if has_planes else "%codes" }} : {{ codes }}
}
{% endfor %}

{% for layout in layouts if layout.group_sizes %}
{% for type in m.float_types %}
{% set input, fields = "tensor<?x16x?x%s>" % type, "tensor<?x16xi16>" if layout.multipliers else "!scales" %}
util.func public @quantize_{{ layout.name }}_{{ type }}(%input: {{ input }}, %G: index,
    %codes_out: {{ codes }} {{ m.output(0) }}, %scales_out: {{ fields }} {{ m.output(1) }}, {{ m.scratch }}) -> ({{ codes }}, {{ fields }}) {
  {{ m.sizes("%input", input, "P _ K") }}
{% if layout.is_rotated %}
  {{ m.indices(16) }}
  %N = arith.muli %P, %c16 : index
  %rows = flow.tensor.reshape %input : {{ input }}{%P, %K} -> tensor<?x?x{{ type }}>{%N, %K}
  {{ m.convert("%floats", "%rows", type, "f32", "%N, %K") }}
  %rotated_rows = ktiree.call @rotate_groups(%floats)
  %rotated = flow.tensor.reshape %rotated_rows : tensor<?x?xf32>{%N, %K} -> tensor<?x16x?xf32>{%P, %K}
{% endif %}
{% set source, element = ("%rotated", "f32") if layout.is_rotated else ("%input", type) %}
  %empty = tensor.empty(%P, %K) : !groups
  %turned = linalg.generic {{ loops("pnk->pkn") }} ins({{ source }} : tensor<?x16x?x{{ element }}>) outs(%empty : !groups)
      {{ m.tiled([1, 256, 0], [1, 8, 8]) }} {
  ^bb0(%value: {{ element }}, %unused: f32):
    %wide = {{ "arith.bitcast" if element == "f32" else "arith.extf" }} %value : {{ element }} to f32
    linalg.yield %wide : f32
  } -> !groups
  %groups = arith.divui %K, %G : index
  %B = arith.muli %P, %groups : index
  %x = flow.tensor.reshape %turned : !groups{%P, %K} -> !groups{%B, %G}
  %extremes = ktiree.call @extremes(%x)
{% if layout.multipliers %}
  %outer_scales = ktiree.call @scales_int8(%x, %extremes)
  %scale_bits = flow.tensor.bitcast %outer_scales : !scales{%B} -> {{ fields }}{%B}
  %codes, %scales = ktiree.call @fit_{{ layout.name }}(%x, %scale_bits)
{% else %}
  %scales = ktiree.call @scales_int{{ layout.bits }}(%x, %extremes)
  %codes = ktiree.call @codes_int{{ layout.bits }}(%x, %scales)
{% endif %}
  util.return %codes, %scales : {{ codes }}, {{ fields }}
}
{% endfor %}
{% endfor %}
