{% import "common/macros.mlir" as m %}
{% import "common/recurrence.mlir" as recurrence %}
{% import "tiled/macros.mlir" as t %}
// Pools each group of %pool tokens into one row, by a softmax over its tokens in each channel. That is an online softmax, so the
// state is three rows, whatever the group's size: the peak, the total and the weighted sum. With overlap, inputs are twice as wide.
// A token's second half then counts for its own group and its first half for the next, which has three more rows.
{% set rows, vector, parts = "memref<?x?xf32>", "vector<16xf32>", ["peak", "total", "sum"] %}

{# Adds the %token's channels from `column` on to the softmax that is `name`_peak, _total and _sum, and stores that as `side`. #}
{% macro fold(name, side, column) %}
        {{ name }}_value = vector.load %x[%token, {{ column }}] : {{ rows }}, {{ vector }}
        {{ name }}_gate = vector.load %gates[%token, {{ column }}] : {{ rows }}, {{ vector }}
        {{ name }}_bias = vector.load %biases[%phase, {{ column }}] : {{ rows }}, {{ vector }}
        {{ name }}_logit = arith.addf {{ name }}_gate, {{ name }}_bias : {{ vector }}
        {{ name }}_is_empty = arith.cmpf oeq, {{ name }}_total, %zeros : {{ vector }}
        {{ name }}_last_peak = arith.select {{ name }}_is_empty, {{ name }}_logit, {{ name }}_peak : vector<16xi1>, {{ vector }}
        {{ m.bounded(name ~ "_new_peak", name ~ "_last_peak", "olt", name ~ "_logit", vector) }}
{% for weight, logit in [("_fading", "_last_peak"), ("_weight", "_logit")] %}
        {{ name ~ weight }}_gap = arith.subf {{ name ~ logit }}, {{ name }}_new_peak : {{ vector }}
        {{ name ~ weight }} = math.exp {{ name ~ weight }}_gap : {{ vector }}
{% endfor %}
        {{ name }}_new_total = vector.fma {{ name }}_total, {{ name }}_fading, {{ name }}_weight : {{ vector }}
        {{ name }}_term = arith.mulf {{ name }}_value, {{ name }}_weight : {{ vector }}
        {{ name }}_new_sum = vector.fma {{ name }}_sum, {{ name }}_fading, {{ name }}_term : {{ vector }}
{% for part in parts %}
        vector.store {{ name }}_new_{{ part }}, %states[%new, %at_{{ 3 * side + loop.index0 }}] : {{ recurrence.pool }}, {{ vector }}
{% endfor %}
{% endmacro %}

{% for name, overlaps in [("pool", false), ("pool_with_overlap", true)] %}
stream.executable private @{{ name }}_groups {
  {{ t.export(name) }}
  builtin.module {
    // A workgroup takes 16 channels of one sequence.
    func.func @{{ name }}({{ recurrence.parameters }}, %x_binding: !stream.binding, %gates_binding: !stream.binding,
        %biases_binding: !stream.binding, %positions_binding: !stream.binding, %T: index, %C: index, %D: index, %pool: index,
        %y_binding: !stream.binding) {
      {{ m.indices(0, 1, 16) }}
      {{ recurrence.bind() }}
      {{ t.bind("x", rows, "%T, %C") }}
      {{ t.bind("gates", rows, "%T, %C") }}
      {{ t.bind("biases", rows, "%pool, %C") }}
      {{ t.bind("positions", "memref<?xi64>", "%T") }}
      {{ t.bind("y", rows, "%T, %D") }}
      %workgroup = stream.dispatch.workgroup.id[0] : index
      %column = arith.muli %workgroup, %c16 : index
      %second_column = arith.addi %column, %D : index
      %at_0 = arith.addi %offset, %column : index
{% for n in range(1, 6) %}
      %at_{{ n }} = arith.addi %at_{{ n - 1 }}, %D : index
{% endfor %}
      %zeros = arith.constant dense<0.0> : {{ vector }}
      scf.for %token = %first_token to %end_token step %c1 {
        {{ recurrence.find_slots() }}
        %position_id = memref.load %positions[%token] : memref<?xi64>
        %position = arith.index_cast %position_id : i64 to index
        %phase = arith.remui %position, %pool : index
        %begins = arith.cmpi eq, %phase, %c0 : index
{% for part in parts %}
        %old_{{ part }} = vector.load %states[%old, %at_{{ loop.index0 }}] : {{ recurrence.pool }}, {{ vector }}
{% if overlaps %}
        %coming_{{ part }} = vector.load %states[%old, %at_{{ 3 + loop.index0 }}] : {{ recurrence.pool }}, {{ vector }}
        %next_{{ part }} = arith.select %begins, %zeros, %coming_{{ part }} : {{ vector }}
{% endif %}
        %own_{{ part }} = arith.select %begins, {{ "%coming_" ~ part if overlaps else "%zeros" }}, %old_{{ part }} : {{ vector }}
{% endfor %}
        {{ fold("%own", 0, "%second_column" if overlaps else "%column") }}
        {{ fold("%next", 1, "%column") if overlaps }}
        %mean = arith.divf %own_new_sum, %own_new_total : {{ vector }}
        vector.store %mean, %y[%token, %column] : {{ rows }}, {{ vector }}
      }
      return
    }
  }
}

// The logits are %gates plus %biases [pool, C]. A token's result is that of its group so far.
util.func private @{{ name }}({{ recurrence.arguments }}, %x: !rows, %gates: !rows, %biases: !vector, %positions: !integers,
    %pool: index) -> (!rows, !rows) {
  {{ m.indices(1, 2, 16) }}
  {{ recurrence.sizes() }}
  {{ m.sizes("%x", "!rows", "T C") }}
  {{ m.sizes("%gates", "!rows", "gate_rows gate_columns") }}
  {{ m.sizes("%biases", "!vector", "bias_count") }}
  {{ m.sizes("%positions", "!integers", "position_count") }}
  %D = arith.divui %C, {{ "%c2" if overlaps else "%c1" }} : index
  %workgroups = arith.divui %D, %c16 : index
  %updated, %y = flow.dispatch @{{ name }}_groups::@{{ name }}[%workgroups, %B]({{ recurrence.operands }}, %x, %gates, %biases, %positions,
      %T, %C, %D, %pool)
      : ({{ recurrence.operand_types }}, !rows{%T, %C}, !rows{%gate_rows, %gate_columns}, !vector{%bias_count}, !integers{%position_count}
         {{ ", index" * 4 }}) -> ({{ recurrence.result }}, !rows{%T, %D})
  util.return %updated, %y : !rows, !rows
}
{% endfor %}
