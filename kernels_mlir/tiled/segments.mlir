{# Where attention's segments of pages begin, and how their sums are folded. #}
{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "tiled/macros.mlir" as t %}

{# Segments have 2 pages at first. Their size doubles with the position, so that none is more than a sixteenth of a
   long sequence, up to 32 pages. With a window they all have %window_segment pages, and a tile counts them from the
   first that it sees. #}
{% set doublings, segments_per_doubling = 4, 16 %}

{# Defines `name` as the first entry of a `segment`. #}
{% macro segment_start(name, segment) %}
          {{ name }}_per_doubling = arith.constant {{ segments_per_doubling }} : index
          {{ name }}_most = arith.constant {{ doublings + 1 }} : index
          {{ name }}_round = arith.divui {{ segment }}, {{ name }}_per_doubling : index
          {{ name }}_capped = arith.minui {{ name }}_round, {{ name }}_most : index
          {{ name }}_shift = arith.maxui {{ name }}_capped, %c1 : index
          {{ name }}_doublings = arith.subi {{ name }}_shift, %c1 : index
          {{ name }}_smaller = arith.muli {{ name }}_doublings, {{ name }}_per_doubling : index
          {{ name }}_rank = arith.subi {{ segment }}, {{ name }}_smaller : index
          {{ name }}_of_all = arith.shli {{ name }}_rank, {{ name }}_shift : index
          {{ name }}_number = arith.addi %expired_segments, {{ segment }} : index
          {{ name }}_aligned = arith.muli {{ name }}_number, %window_segment : index
          {{ name }}_in_window = arith.maxui {{ name }}_aligned, %expired_pages : index
          {{ name }} = arith.select %has_window, {{ name }}_in_window, {{ name }}_of_all : index
{% endmacro %}

{# Defines `name` as the number of segments in so many `entries`, and at least 1. #}
{% macro segment_count(name, entries) %}
{% for doubled in range(doublings + 1) %}
{% set own = name ~ "_" ~ doubled %}
        {{ own }}_size = arith.constant {{ 2 * 2 ** doubled }} : index
        {{ own }}_smaller = arith.constant {{ segments_per_doubling * doubled }} : index
        {{ own }}_whole = arith.ceildivui {{ entries }}, {{ own }}_size : index
        {{ own }}_count = arith.addi {{ own }}_whole, {{ own }}_smaller : index
        {{ own }} = arith.minui {{ own }}_count, {{ name ~ "_" ~ (doubled - 1) if doubled else own ~ "_count" }} : index
{% endfor %}
        {{ name }} = arith.maxui {{ name }}_{{ doublings }}, %c1 : index
{% endmacro %}

{% macro window_segment() %}
      {{ paging.sight() }}
      %tokens_per_doubling = arith.constant {{ 64 * segments_per_doubling }} : index
      %even_segment = arith.ceildivui %window, %tokens_per_doubling : index
      %window_segment = arith.maxui %even_segment, %c2 : index
{% endmacro %}

{# For each slot and query: a weighted sum, and the maximum and total behind that, in base 2. A query's extent is how
   many of its slots remain to be folded. #}
{% macro bind_slots() %}
      {{ t.bind("sums", "memref<?x?x?xf32>", "%slots, %all_rows, %width") }}
      {{ t.bind("states", "memref<?x?x2xf32>", "%slots, %all_rows") }}
      {{ t.bind("extents", "memref<?xi32>", "%all_rows") }}
      %zero = arith.constant 0.0 : f32
{% endmacro %}
{% set slot_types = "!heads{%slots, %all_rows, %width}, tensor<?x?x2xf32>{%slots, %all_rows}, tensor<?xi32>{%all_rows}" %}

{# Defines `name` as 2^(`maximum` - %peak). Maxima are whole numbers, so that is an exponent's bits. #}
{% macro rescaling(name, maximum) %}
            {{ name }}_gap = arith.subf {{ maximum }}, %peak : f32
            {{ m.bounded(name ~ "_bounded", name ~ "_gap", "olt", "%vanishing", "f32") }}
            {{ name }}_biased = arith.addf {{ name }}_bounded, %rounder_and_bias : f32
            {{ name }}_low_bits = arith.bitcast {{ name }}_biased : f32 to i32
            {{ name }}_bits = arith.shli {{ name }}_low_bits, %mantissa_bits : i32
            {{ name }} = arith.bitcast {{ name }}_bits : i32 to f32
            {{ name }}s = vector.broadcast {{ name }} : f32 to vector<16xf32>
{% endmacro %}

{# Folds %slot of a %row, with its %maximum and %total, into the vectors at `earlier`, with their %earlier_maximum
   and %earlier_total. Defines the new %peak and %new_total. #}
{% macro fold(earlier, type) %}
            %vanishing = arith.constant -127.0 : f32
            %rounder_and_bias = arith.constant 12583039.0 : f32  // 1.5 * 2^23 + 127
            %mantissa_bits = arith.constant 23 : i32
            {{ m.bounded("%peak", "%earlier_maximum", "olt", "%maximum", "f32") }}
            {{ rescaling("%old_factor", "%earlier_maximum") }}
            {{ rescaling("%new_factor", "%maximum") }}
            %kept_total = arith.mulf %earlier_total, %old_factor : f32
            %new_total = math.fma %total, %new_factor, %kept_total : f32
            scf.for %channel = %c0 to %width step %c16 {
              %old = vector.load {{ earlier }} : {{ type }}, vector<16xf32>
              %new = vector.load %sums[%slot, %row, %channel] : memref<?x?x?xf32>, vector<16xf32>
              %kept = arith.mulf %old, %old_factors : vector<16xf32>
              %both = vector.fma %new, %new_factors, %kept : vector<16xf32>
              vector.store %both, {{ earlier }} : {{ type }}, vector<16xf32>
            }
{% endmacro %}
