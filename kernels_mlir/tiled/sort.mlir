{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// Groups slots by expert with a counting sort, dropping those whose id names no expert.
!order = tensor<?xi32>     // the slots, by expert
!runs = tensor<?x3xi32>    // expert, first place in the order, length; unused runs have length 0

{% macro each_routed_slot() %}
      scf.for %slot = %c0 to %S step %c1 {
        %id = memref.load %ids[%slot] : memref<?xi64>
        %expert = arith.index_cast %id : i64 to index
        %routed = arith.cmpi ult, %expert, %E : index
        scf.if %routed {
          {{ t.load_index("%place", "%cursors[%expert]", "memref<?xi32>") }}
          %next = arith.addi %place, %c1 : index
          {{ t.store_index("%next", "%cursors[%expert]", "memref<?xi32>") }}
          {{ caller() }}
        }
      }
{% endmacro %}

stream.executable private @sorting {
  {{ t.export("sort") }}
  builtin.module {
    func.func @sort(%order_binding: !stream.binding, %runs_binding: !stream.binding, %ids_binding: !stream.binding,
                    %S: index, %E: index, %R: index, %cursors_binding: !stream.binding) {
      {{ m.indices(0, 1, 2) }}
      %run_length = arith.constant {{ t.run_length }} : index
      %zero = arith.constant 0 : i32
      {{ t.bind("ids", "memref<?xi64>", "%S") }}
      {{ t.bind("order", "memref<?xi32>", "%S") }}
      {{ t.bind("runs", "memref<?x3xi32>", "%R") }}
      {{ t.bind("cursors", "memref<?xi32>", "%E") }}

      // Count each expert's slots.
      scf.for %expert = %c0 to %E step %c1 {
        memref.store %zero, %cursors[%expert] : memref<?xi32>
      }
      {% call each_routed_slot() %}{% endcall %}

      // Turn the counts into first places, and cut each expert's range into runs.
      %placed, %used = scf.for %expert = %c0 to %E step %c1 iter_args(%start = %c0, %first_run = %c0) -> (index, index) {
        {{ t.load_index("%count", "%cursors[%expert]", "memref<?xi32>") }}
        {{ t.store_index("%start", "%cursors[%expert]", "memref<?xi32>") }}
        %end = arith.addi %start, %count : index
        %last_run = scf.for %first = %start to %end step %run_length iter_args(%run = %first_run) -> index {
          %left = arith.subi %end, %first : index
          %length = arith.minui %left, %run_length : index
          {{ t.store_index("%expert", "%runs[%run, %c0]", "memref<?x3xi32>") }}
          {{ t.store_index("%first", "%runs[%run, %c1]", "memref<?x3xi32>") }}
          {{ t.store_index("%length", "%runs[%run, %c2]", "memref<?x3xi32>") }}
          %next_run = arith.addi %run, %c1 : index
          scf.yield %next_run : index
        }
        scf.yield %end, %last_run : index, index
      }
      scf.for %run = %used to %R step %c1 {
        %unused = arith.constant dense<0> : vector<3xi32>
        vector.store %unused, %runs[%run, %c0] : memref<?x3xi32>, vector<3xi32>
      }

      {% call each_routed_slot() %}
      {{ t.store_index("%slot", "%order[%place]", "memref<?xi32>") }}
      {% endcall %}
      return
    }
  }
}

// The grid is fixed before the ids are known. Runs are most when each expert's last holds one slot.
util.func private @most_runs(%S: index, %E: index) -> index {
  %run_length = arith.constant {{ t.run_length }} : index
  %single = arith.minui %S, %E : index
  %rest = arith.subi %S, %single : index
  %full = arith.divui %rest, %run_length : index
  %R = arith.addi %single, %full : index
  util.return %R : index
}

// With no %workgroups, the order and the runs stay as they are given.
util.func private @sort_into(%given_order: !order, %given_runs: !runs, %ids: !table, %E: index, %workgroups: index) -> (!order, !runs) {
  {{ m.indices(1) }}
  {{ m.sizes("%ids", "!table", "T k") }}
  {{ m.sizes("%given_order", "!order", "S") }}
  {{ m.sizes("%given_runs", "!runs", "R") }}
  %order, %runs, %cursors = flow.dispatch @sorting::@sort[%workgroups, %c1](%given_order, %given_runs, %ids, %S, %E, %R)
      : (!order{%S}, !runs{%R}, !table{%T, %k}, index, index, index) -> (%given_order{%S}, %given_runs{%R}, tensor<?xi32>{%E})
  util.return %order, %runs : !order, !runs
}

util.func private @sort_slots(%ids: !table, %E: index) -> (!order, !runs) {
  {{ m.indices(1) }}
  {{ m.sizes("%ids", "!table", "T k") }}
  %S = arith.muli %T, %k : index
  %R = util.call @most_runs(%S, %E) : (index, index) -> index
  %no_order = flow.tensor.alloca : !order{%S}
  %no_runs = flow.tensor.alloca : !runs{%R}
  %order, %runs = util.call @sort_into(%no_order, %no_runs, %ids, %E, %c1) : (!order, !runs, !table, index, index) -> (!order, !runs)
  util.return %order, %runs : !order, !runs
}
