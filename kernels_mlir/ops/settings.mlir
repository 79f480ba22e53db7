{% import "ops/macros.mlir" as m %}
// The entry points by which the runtime tells the microkernels about the machine.
{% if in_model %}
// The number of shards by which the routed experts are arranged in memory.
util.global private mutable @shards_of_weights = 1 : index
util.func public @set_weight_shards(%count: index) {
  util.global.store %count, @shards_of_weights : index
  util.return
}

util.func private @weight_shards() -> index {
  %count = util.global.load @shards_of_weights : index
  util.return %count : index
}

// Whether the routed experts are mapped from a file that does not fit the memory.
util.global private mutable @paged = 0 : index
util.func public @read_experts_ahead() {
  {{ m.indices(1) }}
  util.global.store %c1, @paged : index
  util.return
}

util.func private @is_paged() -> index {
  %is_paged = util.global.load @paged : index
  util.return %is_paged : index
}
{% endif %}

{% if target.loads_tiles %}
util.func public @set_tile_rows(%rows: tensor<4xi64> {{ m.output(0) }}) -> tensor<4xi64> {
  %same = ktiree.call @note_tile_rows(%rows)
  util.return %same : tensor<4xi64>
}
{% endif %}
