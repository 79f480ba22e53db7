// Keeps the workers awake within a step. It has no operands, so no call could keep it in its place.
// ktiree/compiler/rendezvous.py ends each phase of an entry point with this
// dispatch, with as many workgroups as the global that the entry point names. All is public, so as to last until then.
stream.executable public @rendezvous {
  stream.executable.export public @rendezvous workgroups(%workers: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %workers, %one, %one : index, index, index
  }
  builtin.module {
    func.func @rendezvous() {
      %workers = stream.dispatch.workgroup.count[0] : index
      %status = func.call @ktiree_rendezvous(%workers) : (index) -> i32
      return
    }
    func.func private @ktiree_rendezvous(index) -> i32 attributes {hal.import.bitcode = true}
  }
}

// A recorded command buffer can only depend on what is known at loading.
util.global public @all_workers : index
util.initializer {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %device = hal.devices.get %c0 : !hal.device
  %known, %concurrency = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i64 = 0 : i64
  %count = arith.index_cast %concurrency : i64 to index
  %is_alone = arith.cmpi eq, %count, %c1 : index
  %workers = arith.select %is_alone, %c0, %count : index
  util.global.store %workers, @all_workers : index
  util.return
}

util.global public mutable @awake_workers = 0 : index
util.func public @keep_workers_awake() {
  %workers = util.global.load @all_workers : index
  util.global.store %workers, @awake_workers : index
  util.return
}
