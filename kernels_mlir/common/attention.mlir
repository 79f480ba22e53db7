// A target supplies @attend: grouped-query attention in which each token sees its own sequence, up to its own
// position, in the pages that are %chosen, of which it takes the first %reach. It also gives the log-sum-exp of
// the scores. A token that sees nothing gets zeros and -infinity.
// A %window other than 0 hides all but so many tokens. Then every page is chosen, and a sequence's positions are in order.
// Kernels that are rendered with `has_sinks` take one more score for each head, which has no value.
{% set has_sinks = has_sinks | default(false) %}
{% include ("tiled" if target.tuned else "portable") ~ "/attention.mlir" %}
{% include "tiled/store.mlir" %}
