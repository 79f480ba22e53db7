{# The kernels that a forward pass may call, besides the microkernels. ktiree/modeling/forward.py adds the calls. #}
// The kernels are written for any size. Inlining them into a model fixes all but the number of tokens.
{% for name in ["types", "elementwise", "norm", "rope", "routing", "gates", "glue", "reshape", "streams", "attention", "selection",
                "experts", "reorder", "vision", "settings", "executor"] %}
{% include "ops/" ~ name ~ ".mlir" %}
{% endfor %}
