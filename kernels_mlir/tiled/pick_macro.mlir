{# Writes the columns of a %row's %k highest %scores of %E to %ids, and their %values to %best, in as many passes. An entry
   is a score's sort key above its negated column, so all are distinct and have an order, even with NaN. #}
{% import "common/macros.mlir" as m %}
{% set entries = "vector<8xi64>" %}
{% macro pick_best() %}
      %zero = arith.constant 0.0 : f32
      %column_bits = arith.constant 0x7FFFFFFF : i64
      %no_ceiling = arith.constant {{ 2 ** 63 - 1 }} : i64
      %none = arith.constant dense<{{ -(2 ** 63) }}> : {{ entries }}
      %half_word = arith.constant dense<32> : {{ entries }}
      %first_lows = arith.constant dense<{{ range(2 ** 31 - 1, 2 ** 31 - 9, -1) | list }}> : {{ entries }}
      %low_step = arith.constant dense<8> : {{ entries }}
      %count = arith.index_cast %E : index to i64
      %beyond = arith.subi %column_bits, %count : i64
      %all_beyond = vector.broadcast %beyond : i64 to {{ entries }}
      %last = scf.for %route = %c0 to %k step %c1 iter_args(%ceiling = %no_ceiling) -> i64 {
        %ceilings = vector.broadcast %ceiling : i64 to {{ entries }}
        %leaders, %unused = scf.for %column = %c0 to %E step %c8 iter_args(%so_far = %none, %lows = %first_lows) -> ({{ entries }}, {{ entries }}) {
          %some = vector.transfer_read %scores[%row, %column], %zero : memref<?x?xf32>, vector<8xf32>
          {{ m.sort_key("%keys", "%some", 8) }}
          %wide = arith.extsi %keys : vector<8xi32> to {{ entries }}
          %highs = arith.shli %wide, %half_word : {{ entries }}
          %own = arith.ori %highs, %lows : {{ entries }}
          %exists = arith.cmpi sgt, %lows, %all_beyond : {{ entries }}
          %is_left = arith.cmpi slt, %own, %ceilings : {{ entries }}
          %competes = arith.andi %exists, %is_left : vector<8xi1>
          %offers = arith.select %competes, %own, %none : vector<8xi1>, {{ entries }}
          %next = arith.maxsi %offers, %so_far : {{ entries }}
          %next_lows = arith.subi %lows, %low_step : {{ entries }}
          scf.yield %next, %next_lows : {{ entries }}, {{ entries }}
        }
        %winner = vector.reduction <maxsi>, %leaders : {{ entries }} into i64
        %low = arith.andi %winner, %column_bits : i64
        %id = arith.subi %column_bits, %low : i64
        %column = arith.index_cast %id : i64 to index
        %value = memref.load %values[%row, %column] : memref<?x?xf32>
        memref.store %id, %ids[%row, %route] : memref<?x?xi64>
        memref.store %value, %best[%row, %route] : memref<?x?xf32>
        scf.yield %winner : i64
      }
{% endmacro %}
