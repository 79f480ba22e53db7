{% import "ops/macros.mlir" as m %}
// The MoE, MLP and Linear operators. Sizes and layouts are given at run time.
{% include "ops/types.mlir" %}
{% include "ops/elementwise.mlir" %}
{% include "ops/experts.mlir" %}
{% include "ops/reorder.mlir" %}
{% include "ops/executor.mlir" %}
{% include "ops/settings.mlir" %}

{% if target.tuned %}
util.func public @probe(%memory: !table {{ m.output(0) }}, %kind: index, %rounds: index) -> !table {
  %same = ktiree.call @run_probe(%memory, %kind, %rounds)
  util.return %same : !table
}
{% endif %}

{% macro entry(name, type, arguments, attributes="") %}
{% set rows = "tensor<?x?x%s>" % type %}
util.func public @{{ name }}_{{ type }}(%input: {{ rows }}, {{ arguments }},
    %out: {{ rows }} {{ m.output(0) }}, {{ m.scratch }}) -> {{ rows }} {{ attributes }} {
  {{ m.sizes("%input", rows, "T K") }}
  {{ m.convert("%x", "%input", type, "f32", "%T, %K") }}
  {{ caller() }}
  {{ m.sizes("%y", "!rows", "y_rows y_columns") }}
  {{ m.convert("%result", "%y", "f32", type, "%y_rows, %y_columns") }}
  util.return %result : {{ rows }}
}
{% endmacro %}

// Each row times the matrix of its own expert. The ids must not descend.
{% call entry("by_expert", "f32", "%ids: !table, " ~ m.weight_arguments("w") ~ ", %N: index") %}
  %y = ktiree.call @linear(%x, %ids, {{ m.weight("w") }}, %N)
{% endcall %}

// The activation alone. Each row holds its gate, if it has one, and then its up.
util.func public @activate(%x: !rows, {{ m.activation_arguments }}, %out: !rows {{ m.output(0) }}, {{ m.scratch }}) -> !rows {
  {{ m.sizes("%x", "!rows", "T columns") }}
  %up_at = arith.subi %columns, %intermediate : index
  %gates = tensor.extract_slice %x[0, 0] [%T, %intermediate] [1, 1] : !rows to !rows
  %ups = tensor.extract_slice %x[0, %up_at] [%T, %intermediate] [1, 1] : !rows to !rows
  %y = ktiree.call @activate_rows(%gates, %ups, {{ m.activation }})
  util.return %y : !rows
}

{% for type in m.float_types %}
{% call entry("linear", type, m.weight_arguments("w") ~ ", %N: index") %}
  %y = ktiree.call @dense_linear(%x, {{ m.weight("w") }}, %N)
{% endcall %}

{% call entry("mlp", type, m.ffn_arguments) %}
  %y = ktiree.call @mlp(%x, {{ m.ffn }})
{% endcall %}

{% set routed = "%ids: !table, %weights: !rows, " ~ m.ffn_arguments %}
{% for name, attributes in [("moe", ""), ("start_moe", m.queued)] %}
{% call entry(name, type, routed, attributes) %}
  %y = ktiree.call @moe(%x, %ids, %weights, {{ m.ffn }})
{% endcall %}
{% endfor %}

// The experts' result plus %earlier, rounded once.
{% call entry("add_moe", type, routed ~ ", %earlier: tensor<?x?x" ~ type ~ ">") %}
  %sum = ktiree.call @moe(%x, %ids, %weights, {{ m.ffn }})
  {{ m.sizes("%sum", "!rows", "sum_rows H") }}
  {{ m.convert("%base", "%earlier", type, "f32", "%sum_rows, %H") }}
  %empty = tensor.empty(%sum_rows, %H) : !rows
  %y = linalg.map { arith.addf } ins(%sum, %base : !rows, !rows) outs(%empty : !rows)
{% endcall %}

{% call entry("reorder", type, "%ids: !table, %first: !columns, %second: !columns, %copies: index") %}
  %y = ktiree.call @reorder(%x, %ids, %first, %second, %copies)
{% endcall %}
{% endfor %}
