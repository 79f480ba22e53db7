{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
{% from "tiled/pick_macro.mlir" import pick_best %}
// All of a model's routing in one dispatch, from the router's products with %parts slices of a token.
// A single token's routes need no sort, so it also writes their order and runs, and @sort_routes then does nothing.
{% set rows = "memref<?x?xf32>" %}

{# Sets the scores to -infinity outside the %chosen of %G groups whose two best add up to the most. %marks holds those sums. #}
{% macro keep_best_groups() %}
        %size = arith.divui %E, %G : index
        %never = arith.constant 0xFF800000 : f32
{% for pass in ["rate", "drop"] %}
        scf.for %group = %c0 to %G step %c1 {
          {{ t.share_of("%first_member", "%end_member", "%group", "%size", "%E") }}
{% if pass == "rate" %}
          %leader, %follower = scf.for %member = %first_member to %end_member step %c1 iter_args(%first = %never, %second = %never) -> (f32, f32) {
            %score = memref.load %scores[%row, %member] : {{ rows }}
            %leads = arith.cmpf ogt, %score, %first : f32
            %winner = arith.select %leads, %score, %first : f32
            %loser = arith.select %leads, %first, %score : f32
            {{ m.bounded("%runner_up", "%second", "olt", "%loser", "f32") }}
            scf.yield %winner, %runner_up : f32, f32
          }
          %mark = arith.addf %leader, %follower : f32
          memref.store %mark, %marks[%row, %group] : {{ rows }}
{% else %}
          %own_mark = memref.load %marks[%row, %group] : {{ rows }}
          %rank = scf.for %other = %c0 to %G step %c1 iter_args(%so_far = %c0) -> index {
            %other_mark = memref.load %marks[%row, %other] : {{ rows }}
            %higher = arith.cmpf ogt, %other_mark, %own_mark : f32
            %equal = arith.cmpf oeq, %other_mark, %own_mark : f32
            %earlier = arith.cmpi ult, %other, %group : index
            %wins_tie = arith.andi %equal, %earlier : i1
            %ahead = arith.ori %higher, %wins_tie : i1
            %step = arith.index_castui %ahead : i1 to index
            %next = arith.addi %so_far, %step : index
            scf.yield %next : index
          }
          %stays = arith.cmpi ult, %rank, %chosen : index
          %first_dropped = arith.select %stays, %end_member, %first_member : index
          scf.for %member = %first_dropped to %end_member step %c1 {
            memref.store %never, %scores[%row, %member] : {{ rows }}
          }
{% endif %}
        }
{% endfor %}
{% endmacro %}

{# Defines `name` as the sum of the first `count` of a %row in `source`, each as the caller makes a %term of its %value. #}
{% macro total(name, source, count, start) %}
      {{ name }} = scf.for %column = %c0 to {{ count }} step %c1 iter_args(%so_far = {{ start }}) -> f32 {
        %value = memref.load {{ source }}[%row, %column] : {{ rows }}
        {{ caller() }}
        %next = arith.addf %so_far, %term : f32
        scf.yield %next : f32
      }
{% endmacro %}

{% macro term(sigmoid) %}
{% if sigmoid %}
        %term = arith.addf %value, %zero : f32
{% else %}
        %gap = arith.subf %value, %peak : f32
        %term = math.exp %gap : f32
{% endif %}
{% endmacro %}

{% for name, sigmoid in [("softmax_routes", false), ("sigmoid_routes", true)] %}
{% set biased = sigmoid or has_router_bias %}
stream.executable private @choosing_{{ name }} {
  {{ t.export(name) }}
  builtin.module {
    func.func @{{ name }}(%products_binding: !stream.binding,
        {{ "%bias_binding: !stream.binding," if biased }} {{ "%G: index, %chosen: index, %scale: f32," if sigmoid }}
        %T: index, %parts: index, %pitch: index, %E: index, %k: index, %renormalize: i1, %S: index, %R: index,
        %ids_binding: !stream.binding, %best_binding: !stream.binding, %order_binding: !stream.binding, %runs_binding: !stream.binding,
        %scores_binding: !stream.binding, %values_binding: !stream.binding, %marks_binding: !stream.binding) {
      {{ m.indices(0, 1, 2, 8, 16) }}
      {{ t.bind("products", "memref<?x?x?xf32>", "%T, %parts, %pitch") }}
      {{ t.bind("bias", "memref<?xf32>", "%E") if biased }}
      {{ t.bind("ids", "memref<?x?xi64>", "%T, %k") }}
      {{ t.bind("best", rows, "%T, %k") }}
      {{ t.bind("order", "memref<?xi32>", "%S") }}
      {{ t.bind("runs", "memref<?x3xi32>", "%R") }}
{% for each in ["scores", "values", "marks"] %}
      {{ t.bind(each, rows, "%T, %pitch") }}
{% endfor %}
      %row = stream.dispatch.workgroup.id[0] : index
      scf.for %column = %c0 to %E step %c16 {
        %nothing = arith.constant dense<0.0> : vector<16xf32>
{% if biased %}
        %no_nudge = arith.constant 0.0 : f32
        %nudges = vector.transfer_read %bias[%column], %no_nudge : memref<?xf32>, vector<16xf32>
{% endif %}
        %logits = scf.for %part = %c0 to %parts step %c1 iter_args(%so_far = {{ "%nudges" if biased and not sigmoid else "%nothing" }}) -> vector<16xf32> {
          %product = vector.load %products[%row, %part, %column] : memref<?x?x?xf32>, vector<16xf32>
          %next = arith.addf %so_far, %product : vector<16xf32>
          scf.yield %next : vector<16xf32>
        }
{% if sigmoid %}
        %shares = ktiree.elementwise @{{ route_score }}(%logits) : vector<16xf32>
        %steered = arith.addf %shares, %nudges : vector<16xf32>
{% endif %}
        vector.store {{ "%steered" if sigmoid else "%logits" }}, %scores[%row, %column] : {{ rows }}, vector<16xf32>
        vector.store {{ "%shares" if sigmoid else "%logits" }}, %values[%row, %column] : {{ rows }}, vector<16xf32>
      }
{% if sigmoid %}
      %has_groups = arith.cmpi ult, %chosen, %G : index
      scf.if %has_groups {
        {{ keep_best_groups() }}
      }
{% endif %}
      {{ pick_best() }}

{% if sigmoid %}
      %tiny = arith.constant 1.0e-20 : f32
      %one = arith.constant 1.0 : f32
      {% call total("%of_chosen", "%best", "%k", "%tiny") %}{{ term(sigmoid) }}{% endcall %}
      %total = arith.select %renormalize, %of_chosen, %one : f32
{% else %}
      // Softmax, over the chosen experts when renormalizing and otherwise over all.
      %peak = memref.load %best[%row, %c0] : {{ rows }}
      %chosen_count = arith.select %renormalize, %k, %c0 : index
      %all_count = arith.select %renormalize, %c0, %E : index
      {% call total("%of_chosen", "%best", "%chosen_count", "%zero") %}{{ term(sigmoid) }}{% endcall %}
      {% call total("%total", "%values", "%all_count", "%of_chosen") %}{{ term(sigmoid) }}{% endcall %}
      %scale = arith.constant 1.0 : f32
{% endif %}
      %is_alone = arith.cmpi eq, %T, %c1 : index
      scf.for %route = %c0 to %k step %c1 {
        %value = memref.load %best[%row, %route] : {{ rows }}
        {{ term(sigmoid) }}
        %share = arith.divf %term, %total : f32
        %weight = arith.mulf %share, %scale : f32
        memref.store %weight, %best[%row, %route] : {{ rows }}
        scf.if %is_alone {
          %id = memref.load %ids[%row, %route] : memref<?x?xi64>
          %expert = arith.index_cast %id : i64 to index
          {{ t.store_index("%route", "%order[%route]", "memref<?xi32>") }}
          {{ t.store_index("%expert", "%runs[%route, %c0]", "memref<?x3xi32>") }}
          memref.store %route_stored, %runs[%route, %c1] : memref<?x3xi32>
          {{ t.store_index("%c1", "%runs[%route, %c2]", "memref<?x3xi32>") }}
        }
      }
      return
    }
  }
}

util.func private @{{ name }}(%products: !rows, %parts: index, %E: index, %k: index, %renormalize: i1
    {{- ", %bias: !vector" if biased }}{{ ", %G: index, %chosen: index, %scale: f32" if sigmoid }}) -> (!table, !rows, !order, !runs) {
  {{ m.indices(1) }}
  {{ m.sizes("%products", "!rows", "T columns") }}
  {{ m.sizes("%bias", "!vector", "biases") if biased }}
  %pitch = arith.divui %columns, %parts : index
  %S = arith.muli %T, %k : index
  %R = util.call @most_runs(%S, %E) : (index, index) -> index
  %ids, %weights, %order, %runs, %scores, %values, %marks = flow.dispatch @choosing_{{ name }}::@{{ name }}[%T, %c1](%products,
      {{ "%bias," if biased }} {{ "%G, %chosen, %scale," if sigmoid }} %T, %parts, %pitch, %E, %k, %renormalize, %S, %R)
      : (!rows{%T, %columns}, {{ "!vector{%biases}," if biased }} {{ "index, index, f32," if sigmoid }} index, index, index, index, index, i1, index, index)
      -> (!table{%T, %k}, !rows{%T, %k}, !order{%S}, !runs{%R}, !rows{%T, %pitch}, !rows{%T, %pitch}, !rows{%T, %pitch})
  util.return %ids, %weights, %order, %runs : !table, !rows, !order, !runs
}
{% endfor %}

util.func private @sort_routes(%single_order: !order, %single_runs: !runs, %ids: !table, %E: index) -> (!order, !runs) {
  {{ m.indices(0, 1) }}
  {{ m.sizes("%ids", "!table", "T") }}
  %is_alone = arith.cmpi eq, %T, %c1 : index
  %workgroups = arith.select %is_alone, %c0, %c1 : index
  %order, %runs = util.call @sort_into(%single_order, %single_runs, %ids, %E, %workgroups)
      : (!order, !runs, !table, index, index) -> (!order, !runs)
  util.return %order, %runs : !order, !runs
}
