{# The function `name`, which a microkernel takes as ELEMENTWISE(name) and LLVM then inlines. It is `exp`, `log`, the model's
   `route_score`, the experts' activation, or any function of one value in elementwise.mlir. #}
{% set type, operands = "vector<16xf32>", ["x", "up", "limit", "alpha"] if name == "activate" else ["x"] %}
func.func private @{{ name }}.callback(%operands: !llvm.ptr, %choice: index) attributes {llvm.linkage = #llvm.linkage<internal>} {
{% for operand in operands %}
  %{{ operand }}_at = llvm.getelementptr %operands[{{ loop.index0 }}] : (!llvm.ptr) -> !llvm.ptr, {{ type }}
  %{{ operand }} = llvm.load %{{ operand }}_at : !llvm.ptr -> {{ type }}
{% endfor %}
{% if name in ["exp", "log"] %}
  %y = math.{{ name }} %x : {{ type }}
{% elif name == "activate" %}
  %y = scf.index_switch %choice -> {{ type }}
{% for function in activations or ["silu"] %}
  {{ "default" if loop.last else "case %d" % (activation_functions | list).index(function) }} {
    %hidden = ktiree.elementwise @{{ function }}(%x, %up{% for each in activation_functions[function] %}, %{{ each }}{% endfor %}) : {{ type }}
    scf.yield %hidden : {{ type }}
  }
{% endfor %}
{% else %}
  %y = ktiree.elementwise @{{ route_score if name == "route_score" else name }}(%x) : {{ type }}
{% endif %}
  llvm.store %y, %operands : {{ type }}, !llvm.ptr
  return
}
