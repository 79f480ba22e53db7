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

{# Defines `name` as a constant for an optional operand that a kernel will not read. IREE would fill in a constant of equal
   values on every call. #}
{% macro unused(name, rank=1) %}
  {{ name }}_constant = arith.constant dense<{{ "[" * rank }}0.0, 1.0{{ "]" * rank }}> : tensor<{{ "1x" * (rank - 1) }}2xf32>
  {{ name }} = tensor.cast {{ name }}_constant : tensor<{{ "1x" * (rank - 1) }}2xf32> to tensor<{{ "?x" * rank }}f32>
{% endmacro %}

{# A packed weight travels as three values: its codes, its scales and the id of its layout. #}
{% macro weight_arguments(name) %}%{{ name }}_codes: !codes, %{{ name }}_scales: !scales, %{{ name }}_layout: index{% endmacro %}
{% macro weight(name) %}{{ weight_arguments(name) | names }}{% endmacro %}

{# An `Activation` of ktiree/tables/activations.py, and the size before padding. #}
{% set activation_arguments = "%activation: index, %limit: f32, %alpha: f32, %gated: i1, %intermediate: index" %}
{% set activation = activation_arguments | names %}

{# All that describes experts. Without a gate, up is given in its place too. Biases are [experts, outputs], and unread
   unless %is_biased. A stack may be arranged by %shards, as in ukernels/shared/layouts.h. #}
{% set ffn_arguments %}{{ weight_arguments("gate") }}, {{ weight_arguments("up") }}, {{ weight_arguments("down") }},
    {{ activation_arguments }}, %reordered: index, %gate_bias: !rows, %up_bias: !rows, %down_bias: !rows, %is_biased: i1,
    %shards: index{% endset %}
{% set ffn = ffn_arguments | names %}

{# A batch is each token's sequence and position, and each sequence's block table. #}
{% set batch_arguments = "%sequences: !integers, %positions: !integers, %tables: !table" %}
{% set batch = batch_arguments | names %}

{# What @select needs, besides the queries. #}
{% set search_arguments = "%anchors: !anchors, %spans: tensor<?x3xi64>, %streams: index, %initial: index, %kept: index" %}

{# Defines `name` as `bound` where `value` is beyond it. It keeps a NaN, at a fifth of the cost of minimumf. #}
{% macro bounded(name, value, beyond, bound) %}
  {{ name }}_beyond = arith.cmpf {{ beyond }}, {{ value }}, {{ bound }} : f32
  {{ name }} = arith.select {{ name }}_beyond, {{ bound }}, {{ value }} : f32
{% endmacro %}

{# Defines `name` as a softmax's `total`, or as 1 if it had no terms. #}
{% macro nonzero(name, total) %}
  {{ name }}_zero = arith.constant 0.0 : f32
  {{ name }}_one = arith.constant 1.0 : f32
  {{ name }}_is_empty = arith.cmpf oeq, {{ total }}, {{ name }}_zero : f32
  {{ name }} = arith.select {{ name }}_is_empty, {{ name }}_one, {{ total }} : f32
{% endmacro %}

{# Defines `name` as the log-sum-exp behind a softmax's `total` and `peak`. #}
{% macro log_sum(name, total, peak) %}
  {{ nonzero(name ~ "_total", total) }}
  {{ name }}_of_total = math.log {{ name }}_total : f32
  {{ name }}_sum = arith.addf {{ name }}_of_total, {{ peak }} : f32
  {{ name }}_of_nothing = arith.constant 0xFF800000 : f32
  {{ name }} = arith.select {{ name }}_total_is_empty, {{ name }}_of_nothing, {{ name }}_sum : f32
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
