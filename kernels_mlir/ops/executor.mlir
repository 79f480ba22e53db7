{% import "ops/macros.mlir" as m %}
// In a module that includes this, ukernels/executor/ runs the dispatches of each entry point. See
// ktiree/compiler/command_lists.py. The functions whose names begin with `set_` are left to IREE.

// Keeps the executor in the module, until the compiler driver adds its real dispatches.
util.func public @run_command_list(%words: !integers, %values: !integers, %progress: tensor<?xi8> {{ m.output(0) }}
    {% for n in range(29) %}, %buffer_{{ n }}: tensor<?xi8>{% endfor %}) -> tensor<?xi8> {
  %same = ktiree.call @run_commands(%words, %values, %progress{% for n in range(29) %}, %buffer_{{ n }}{% endfor %})
  util.return %same : tensor<?xi8>
}

// Tells that each worker has a core of its own, on which it may spin.
util.global public mutable @workers_spin = 0 : i64
util.func public @keep_workers_awake() {
  %true = arith.constant 1 : i64
  util.global.store %true, @workers_spin : i64
  util.return
}

util.func public @set_shards(%of_worker: !integers {{ m.output(0) }}) -> !integers {
  %same = ktiree.call @note_shards(%of_worker)
  util.return %same : !integers
}

util.func public @set_timeline(%spans: tensor<?x?x18xi64> {{ m.output(0) }}) -> tensor<?x?x18xi64> {
  %same = ktiree.call @note_timeline(%spans)
  util.return %same : tensor<?x?x18xi64>
}
