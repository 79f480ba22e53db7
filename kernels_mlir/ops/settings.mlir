{% import "ops/macros.mlir" as m %}
// The entry points by which the runtime tells the microkernels about the machine.
{% if in_model and target.tuned %}
util.func public @set_shards(%of_worker: !integers {{ m.output(0) }}, %count: index) -> !integers {
  %same = ktiree.call @note_shards(%of_worker, %count)
  util.return %same : !integers
}
{% endif %}

{% if target.loads_tiles %}
util.func public @set_tile_rows(%rows: tensor<4xi64> {{ m.output(0) }}) -> tensor<4xi64> {
  %same = ktiree.call @note_tile_rows(%rows)
  util.return %same : tensor<4xi64>
}
{% endif %}
