{# The kernels that a forward pass may call. ktiree/modeling/forward.py adds the calls. #}
{% import "portable/described.mlir" as by_tables %}
{% import "portable/embedding.mlir" as embedding %}
{% set in_model = true %}
// The kernels are written for any size. Inlining them into a model fixes all but the number of tokens.
{% include "common/types.mlir" %}
{% include "stablehlo/elementwise.mlir" %}
{% include "portable/norm.mlir" %}
{% include "portable/rope.mlir" %}
{% include "tiled/routing.mlir" %}
{% include "portable/sigmoid_routing.mlir" %}
{% include "portable/glue.mlir" %}
{% include "portable/reshape.mlir" %}
{% include "portable/merge.mlir" %}
{% include "common/attention.mlir" %}
{% if sparse %}
{% include "tiled/summaries.mlir" %}
{% include "tiled/selection.mlir" %}
{% endif %}
{% include "common/experts.mlir" %}
{% include "portable/reorder.mlir" %}
{% for file in files | sort %}
{% include file %}
{% endfor %}
{% if target.tuned %}
{% include "tiled/norm.mlir" %}
{% include "tiled/heads.mlir" %}
{% include "tiled/router.mlir" %}
{% include "tiled/rendezvous.mlir" %}
{% include "tiled/shards.mlir" %}
{% include "tiled/tile_rows.mlir" %}
{% endif %}
{% for name, layout in lookups.items() %}
{{ (by_tables.define_embedding if layout.shares_loops else embedding.define)(name, layout) }}
{% endfor %}
