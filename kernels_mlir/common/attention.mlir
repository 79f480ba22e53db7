// A target supplies @attend: grouped-query attention in which each token sees its own sequence, up to its own
// position, in the pages that are %chosen, of which it takes the first %reach. It also gives the log-sum-exp of
// the scores. A token that sees nothing gets zeros and -infinity.
{% include ("tiled" if target.tuned else "portable") ~ "/attention.mlir" %}
{% include "tiled/store.mlir" %}
