{# Shorthand for all templates. `loops`, `layouts`, `target` and other globals come from the compiler driver. #}

{# Defines %c0, %c1, ... #}
{% macro indices() %}
{% for value in varargs %}
  %c{{ value }} = arith.constant {{ value }} : index
{% endfor %}
{% endmacro %}

{# Names a tensor's dimensions: sizes("%x", "!rows", "T _") defines %T. #}
{% macro sizes(tensor, type, names) %}
{% for name in names.split() %}
{% if name != "_" %}
  %{{ name }}_axis = arith.constant {{ loop.index0 }} : index
  %{{ name }} = tensor.dim {{ tensor }}, %{{ name }}_axis : {{ type }}
{% endif %}
{% endfor %}
{% endmacro %}

{# Defines `name` as a tensor that holds one constant. #}
{% macro filled(name, value, element, type, dynamic_sizes="") %}
  {{ name }}_value = arith.constant {{ value }} : {{ element }}
  {{ name }}_empty = tensor.empty({{ dynamic_sizes }}) : {{ type }}
  {{ name }} = linalg.fill ins({{ name }}_value : {{ element }}) outs({{ name }}_empty : {{ type }}) -> {{ type }}
{% endmacro %}

{# Defines the index `name` from a loaded integer. Unsigned, so that a negative one also becomes `last`. #}
{% macro clamped(name, value, last, type="i64") %}
  {{ name }}_unchecked = arith.index_cast {{ value }} : {{ type }} to index
  {{ name }} = arith.minui {{ name }}_unchecked, {{ last }} : index
{% endmacro %}

{# Defines `name` as `index` * `count` / `total`: which of `count` equal shares of `total` holds `index`. #}
{% macro share(name, index, count, total) %}
  {{ name }}_scaled = arith.muli {{ index }}, {{ count }} : index
  {{ name }} = arith.divui {{ name }}_scaled, {{ total }} : index
{% endmacro %}

{# Defines `name` as the sum of a vector of `size` f32s or, given a comparison, its extreme. Halving it is
   quicker than a reduction in order, and has the same order on every target. #}
{% macro folded(name, value, size, beyond=none) %}
{% if size == 1 %}
  {{ name }} = vector.extract {{ value }}[0] : f32 from vector<1xf32>
{% else %}
{% set half, type = name ~ "_" ~ size // 2, "vector<%dxf32>" % (size // 2) %}
{% for side, first in [("low", 0), ("high", size // 2)] %}
  {{ half }}_{{ side }} = vector.shuffle {{ value }}, {{ value }} {{ range(first, first + size // 2) | list }} : vector<{{ size }}xf32>, vector<{{ size }}xf32>
{% endfor %}
{% if beyond %}
  {{ half }}_wins = arith.cmpf {{ beyond }}, {{ half }}_low, {{ half }}_high : {{ type }}
  {{ half }} = arith.select {{ half }}_wins, {{ half }}_low, {{ half }}_high : {{ type.replace("f32", "i1") }}, {{ type }}
{% else %}
  {{ half }} = arith.addf {{ half }}_low, {{ half }}_high : {{ type }}
{% endif %}
  {{ folded(name, half, size // 2, beyond) }}
{% endif %}
{% endmacro %}

{# A packed weight travels as three values: its codes, its scales and the id of its layout. #}
{% set weight_types = "!codes, !scales, index" %}
{% macro weight(name) %}%{{ name }}_codes, %{{ name }}_scales, %{{ name }}_layout{% endmacro %}
{% macro weight_arguments(name) %}%{{ name }}_codes: !codes, %{{ name }}_scales: !scales, %{{ name }}_layout: index{% endmacro %}

{# An `Activation` of ktiree/tables/activations.py, and the size before padding. #}
{% set activation_types = "index, f32, f32, i1, index" %}
{% set activation = "%activation, %limit, %alpha, %gated, %intermediate" %}
{% set activation_arguments = "%activation: index, %limit: f32, %alpha: f32, %gated: i1, %intermediate: index" %}

{# All that describes experts. Without a gate, up is given in its place too. Biases are [experts, outputs], and unread
   unless %is_biased. Only kernels that are rendered with `has_biases` take them. #}
{% set ffn_types = [weight_types, weight_types, weight_types, activation_types, "index"] | join(", ") ~ ", !rows, !rows, !rows, i1" * has_biases %}
{% set ffn %}{{ weight("gate") }}, {{ weight("up") }}, {{ weight("down") }}, {{ activation }}, %reordered
    {{- ", %gate_bias, %up_bias, %down_bias, %is_biased" if has_biases }}{% endset %}
{% set ffn_arguments %}{{ weight_arguments("gate") }}, {{ weight_arguments("up") }}, {{ weight_arguments("down") }},
    {{ activation_arguments }}, %reordered: index{{ ", %gate_bias: !rows, %up_bias: !rows, %down_bias: !rows, %is_biased: i1" if has_biases }}{% endset %}

{# Defines `name` as `bound` where `value` is beyond it. It keeps a NaN, at a fifth of the cost of minimumf. #}
{% macro bounded(name, value, beyond, bound, type) %}
  {{ name }}_beyond = arith.cmpf {{ beyond }}, {{ value }}, {{ bound }} : {{ type }}
  {{ name }} = arith.select {{ name }}_beyond, {{ bound }}, {{ value }} : {{ "" if type == "f32" else type.replace("f32", "i1") ~ ", " }}{{ type }}
{% endmacro %}

{# Defines %hidden as the activation of %gate and %up, which are vectors of so many `lanes` from the `column` on. #}
{% macro activated(column, lanes) %}
{% set type = "vector<%dxf32>" % lanes %}
  %no_factor = arith.constant dense<1.0> : {{ type }}
  %factor = arith.select %gated, %up, %no_factor : {{ type }}
  %limits = vector.broadcast %limit : f32 to {{ type }}
  %alphas = vector.broadcast %alpha : f32 to {{ type }}
{% set chosen = "%unmasked" if custom_activation else "%hidden" %}
{% for function in activations %}
{% set parameters %}{% for each in activation_functions[function] %}, %{{ each }}s{% endfor %}{% endset %}
{% set application = "ktiree.elementwise @%s(%%gate, %%factor%s) : %s" % (function, parameters, type) %}
{% if loop.length == 1 %}
  {{ chosen }} = {{ application }}
{% else %}
{% if loop.first %}
  {{ chosen }} = scf.index_switch %activation -> {{ type }}
{% endif %}
  {{ "default" if loop.last else "case %d" % (activation_functions | list).index(function) }} {
    %{{ function }} = {{ application }}
    scf.yield %{{ function }} : {{ type }}
  }
{% endif %}
{% endfor %}
{% if custom_activation %}
  // Padding must stay finite, and a user's function need not be so at zero.
  %nothing = arith.constant dense<0.0> : {{ type }}
  %real_count = arith.subi %intermediate, {{ column }} : index
  %is_real = vector.create_mask %real_count : vector<{{ lanes }}xi1>
  %hidden = arith.select %is_real, %unmasked, %nothing : vector<{{ lanes }}xi1>, {{ type }}
{% endif %}
{% endmacro %}

{# Defines `name` as a softmax's `total`, or as 1 if it had no terms. #}
{% macro nonzero(name, total) %}
  {{ name }}_zero = arith.constant 0.0 : f32
  {{ name }}_one = arith.constant 1.0 : f32
  {{ name }}_is_empty = arith.cmpf oeq, {{ total }}, {{ name }}_zero : f32
  {{ name }} = arith.select {{ name }}_is_empty, {{ name }}_one, {{ total }} : f32
{% endmacro %}

{# Defines `name` as a softmax's `total` with the term of a %sink. If that overflows, all weights are rightly zero. #}
{% macro with_sink(name, total, peak) %}
  {{ name }}_gap = arith.subf %sink, {{ peak }} : f32
  {{ name }}_term = math.exp {{ name }}_gap : f32
  {{ name }} = arith.addf {{ total }}, {{ name }}_term : f32
{% endmacro %}

{# Defines `name` as the log-sum-exp behind a softmax's `total` and `peak`. #}
{% macro log_sum(name, total, peak) %}
  {{ nonzero(name ~ "_total", total) }}
  {{ name }}_of_total = math.log {{ name }}_total : f32
  {{ name }}_sum = arith.addf {{ name }}_of_total, {{ peak }} : f32
  {{ name }}_of_nothing = arith.constant 0xFF800000 : f32
  {{ name }} = arith.select {{ name }}_total_is_empty, {{ name }}_of_nothing, {{ name }}_sum : f32
{% endmacro %}

{# Defines `name` as 1 / sqrt(`squares` / `count` + %epsilon). #}
{% macro inverse_rms(name, squares, count="%H") %}
  {{ name }}_count_i32 = arith.index_cast {{ count }} : index to i32
  {{ name }}_count = arith.sitofp {{ name }}_count_i32 : i32 to f32
  {{ name }}_mean = arith.divf {{ squares }}, {{ name }}_count : f32
  {{ name }}_padded = arith.addf {{ name }}_mean, %epsilon : f32
  {{ name }} = math.rsqrt {{ name }}_padded : f32
{% endmacro %}

{# Defines the i32 `name`, which sorts as the f32 `value` does, or a vector of them. Unlike floats, such keys always have an order. #}
{% macro sort_key(name, value, lanes=none) %}
{% set key, splat = ("vector<%dxi32>" % lanes, "dense<%d>") if lanes else ("i32", "%d") %}
  {{ name }}_31 = arith.constant {{ splat % 31 }} : {{ key }}
  {{ name }}_magnitude = arith.constant {{ splat % (2 ** 31 - 1) }} : {{ key }}
  {{ name }}_bits = arith.bitcast {{ value }} : {{ key.replace("i32", "f32") }} to {{ key }}
  {{ name }}_sign = arith.shrsi {{ name }}_bits, {{ name }}_31 : {{ key }}
  {{ name }}_flip = arith.andi {{ name }}_sign, {{ name }}_magnitude : {{ key }}
  {{ name }}_complement = arith.xori {{ name }}_bits, {{ name }}_flip : {{ key }}
  {{ name }} = arith.subi {{ name }}_complement, {{ name }}_sign : {{ key }}
{% endmacro %}

{# Defines `name` as the tensor `value`, whose dimensions are `dynamic_sizes`, with another float type. #}
{% macro convert(name, value, source, result, dynamic_sizes) %}
{% set rank = dynamic_sizes.split(",") | length %}
{% set shape = "?x" * rank %}
{% if source == result %}
  {{ name }} = tensor.cast {{ value }} : tensor<{{ shape }}{{ source }}> to tensor<{{ shape }}{{ result }}>
{% else %}
  {{ name }}_empty = tensor.empty({{ dynamic_sizes }}) : tensor<{{ shape }}{{ result }}>
  {{ name }} = linalg.map { arith.{{ "extf" if result == "f32" else "truncf" }} }
      ins({{ value }} : tensor<{{ shape }}{{ source }}>) outs({{ name }}_empty : tensor<{{ shape }}{{ result }}>)
{% endif %}
{% endmacro %}

{# The attributes that fix a linalg.generic's tiles, where IREE's own choice is slow. Sizes follow the
   loops: a workgroup's and a vector's for the parallel ones, then a vector's for the reductions. #}
{% macro tiled(workgroup, vector, reduction=[]) %}
{% set untiled = [0] * (reduction | length) %}
attrs = {compilation_info = #iree_codegen.compilation_info<
    lowering_config = #iree_cpu.lowering_config<distribution = {{ workgroup + untiled }}, vector_common_parallel = {{ vector + untiled }}
        {% if reduction %}, vector_reduction = {{ [0] * (vector | length) + reduction }}{% endif %}>,
    translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {enable_loop_peeling}>>}
{% endmacro %}

{# What operators take and return. Each has an entry point per type. #}
{% set float_types = ["f32", "f16", "bf16"] %}

{# Results go to the caller's buffers, and temporaries to its scratch memory. #}
{% macro output(position) %}{iree.abi.output = {{ position }} : index}{% endmacro %}
{% set queued = 'attributes {iree.abi.model = "coarse-fences"}' %}{# Returns at once, and takes two fences. #}
{% set scratch = "%scratch: !hal.buffer_view {iree.abi.transients}" %}

{# Defines `name` as the vector<32xf32> `values` after the rotation of the w4a8 and w8a8 layouts: some signs flip, and a
   Hadamard transform follows. It keeps dot products, and spreads an outlier over its whole group. #}
{% macro rotated(name, values) %}
  {{ name }}_signs = arith.constant dense<[{% for sign in rotation_signs %}{{ sign * 32 ** -0.5 }}{{ "" if loop.last else ", " }}{% endfor %}]> : vector<32xf32>
  {{ name }}_1 = arith.mulf {{ values }}, {{ name }}_signs : vector<32xf32>
{% for distance in [1, 2, 4, 8, 16] %}
{% set own, repeats = name ~ "_" ~ distance, 16 // distance %}
  {{ own }}_partners = vector.shuffle {{ own }}, {{ own }}
      [{% for lane in range(32) %}{{ lane - distance if lane // distance % 2 else lane + distance }}{{ "" if loop.last else ", " }}{% endfor %}]
      : vector<32xf32>, vector<32xf32>
  {{ own }}_signs = arith.constant dense<{{ ([1.0] * distance + [-1.0] * distance) * repeats }}> : vector<32xf32>
  {{ name if loop.last else name ~ "_" ~ 2 * distance }} = vector.fma {{ own }}, {{ own }}_signs, {{ own }}_partners : vector<32xf32>
{% endfor %}
{% endmacro %}

{# Defines `name` as the finite f16s whose bits the vector of i32 `bits` holds. Without an instruction for it, IREE would
   turn subnormals into zeros. #}
{% macro widened_f16(name, bits, lanes=none) %}
{% set words, floats, splat = ("vector<%dxi32>" % lanes, "vector<%dxf32>" % lanes, "dense<%s>") if lanes else ("i32", "f32", "%s") %}
{% for part, number in [("magnitude_mask", 0x7FFF), ("thirteen", 13), ("sixteen", 16), ("rebias", 112 * 2 ** 23), ("least_normal", 0x400)] %}
  {{ name }}_{{ part }} = arith.constant {{ splat % number }} : {{ words }}
{% endfor %}
  {{ name }}_least_step = arith.constant {{ splat % "0x33800000" }} : {{ floats }}  // 2^-24
  {{ name }}_magnitude = arith.andi {{ bits }}, {{ name }}_magnitude_mask : {{ words }}
  {{ name }}_placed = arith.shli {{ name }}_magnitude, {{ name }}_thirteen : {{ words }}
  {{ name }}_normal_bits = arith.addi {{ name }}_placed, {{ name }}_rebias : {{ words }}
  {{ name }}_normal = arith.bitcast {{ name }}_normal_bits : {{ words }} to {{ floats }}
  {{ name }}_steps = arith.sitofp {{ name }}_magnitude : {{ words }} to {{ floats }}
  {{ name }}_subnormal = arith.mulf {{ name }}_steps, {{ name }}_least_step : {{ floats }}
  {{ name }}_is_small = arith.cmpi slt, {{ name }}_magnitude, {{ name }}_least_normal : {{ words }}
  {{ name }}_size = arith.select {{ name }}_is_small, {{ name }}_subnormal, {{ name }}_normal : {{ "vector<%dxi1>, " % lanes if lanes }}{{ floats }}
  {{ name }}_sign_bits = arith.shli {{ bits }}, {{ name }}_sixteen : {{ words }}
  {{ name }}_sign = arith.bitcast {{ name }}_sign_bits : {{ words }} to {{ floats }}
  {{ name }} = math.copysign {{ name }}_size, {{ name }}_sign : {{ floats }}
{% endmacro %}
