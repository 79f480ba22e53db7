{% import "common/macros.mlir" as m %}
{% import "common/recurrence.mlir" as recurrence %}
{% import "tiled/macros.mlir" as t %}
// The gated delta net. A row of C channels holds the queries and keys of %key_heads heads of %K, and then the values of
// %value_heads heads of %V. The convolution's state is its last %taps - 1 rows, and the scan's a matrix [K, V] for each value head.
{% set rows, pool = "memref<?x?xf32>", recurrence.pool %}

stream.executable private @convolving {
  {{ t.export("convolve") }}
  builtin.module {
    // A workgroup takes one head of one sequence.
    func.func @convolve({{ recurrence.parameters }}, %x_binding: !stream.binding, %weights_binding: !stream.binding,
        %T: index, %C: index, %taps: index, %key_heads: index, %K: index, %V: index, %y_binding: !stream.binding) {
      {{ m.indices(0, 1, 2, 16) }}
      {{ recurrence.bind() }}
      {{ t.bind("x", rows, "%T, %C") }}
      {{ t.bind("y", rows, "%T, %C") }}
      {{ t.bind("weights", rows, "%taps, %C") }}
      %head = stream.dispatch.workgroup.id[0] : index
      %unit_heads = arith.muli %key_heads, %c2 : index
      %is_unit = arith.cmpi ult, %head, %unit_heads : index
      %earlier_units = arith.minui %head, %unit_heads : index
      %earlier_values = arith.subi %head, %earlier_units : index
      %unit_channels = arith.muli %earlier_units, %K : index
      %value_channels = arith.muli %earlier_values, %V : index
      %first = arith.addi %unit_channels, %value_channels : index
      %size = arith.select %is_unit, %K, %V : index
      %end = arith.addi %first, %size : index
      %unit_end = arith.select %is_unit, %end, %first : index
      %kept = arith.subi %taps, %c1 : index
      %zeros = arith.constant dense<0.0> : vector<16xf32>
      %ones = arith.constant dense<1.0> : vector<16xf32>
      scf.for %token = %first_token to %end_token step %c1 {
        {{ recurrence.find_slots() }}
        %squares = scf.for %channel = %first to %end step %c16 iter_args(%so_far = %zeros) -> vector<16xf32> {
          %input = vector.load %x[%token, %channel] : {{ rows }}, vector<16xf32>
          %last_weights = vector.load %weights[%kept, %channel] : {{ rows }}, vector<16xf32>
          %own_term = arith.mulf %input, %last_weights : vector<16xf32>
          // From the newest row to the oldest, each gives its place to the one after it.
          %sum, %dropped = scf.for %age = %c1 to %taps step %c1 iter_args(%terms = %own_term, %later = %input) -> (vector<16xf32>, vector<16xf32>) {
            %tap = arith.subi %kept, %age : index
            %row_start = arith.muli %tap, %C : index
            %in_state = arith.addi %row_start, %channel : index
            %at = arith.addi %offset, %in_state : index
            %earlier = vector.load %states[%old, %at] : {{ pool }}, vector<16xf32>
            vector.store %later, %states[%new, %at] : {{ pool }}, vector<16xf32>
            %tap_weights = vector.load %weights[%tap, %channel] : {{ rows }}, vector<16xf32>
            %more = vector.fma %earlier, %tap_weights, %terms : vector<16xf32>
            scf.yield %more, %earlier : vector<16xf32>, vector<16xf32>
          }
          %output = ktiree.elementwise @silu(%sum, %ones) : vector<16xf32>
          vector.store %output, %y[%token, %channel] : {{ rows }}, vector<16xf32>
          %next = vector.fma %output, %output, %so_far : vector<16xf32>
          scf.yield %next : vector<16xf32>
        }
        {{ m.folded("%square_sum", "%squares", 16) }}
        %epsilon = arith.constant 1.0e-6 : f32
        %padded = arith.addf %square_sum, %epsilon : f32
        %factor = math.rsqrt %padded : f32
        %factors = vector.broadcast %factor : f32 to vector<16xf32>
        scf.for %channel = %first to %unit_end step %c16 {
          %some = vector.load %y[%token, %channel] : {{ rows }}, vector<16xf32>
          %unit = arith.mulf %some, %factors : vector<16xf32>
          vector.store %unit, %y[%token, %channel] : {{ rows }}, vector<16xf32>
        }
      }
      return
    }
  }
}

// A causal convolution of each channel by %weights [taps, C], and SiLU. Each query and key then gets the length 1.
util.func private @convolve({{ recurrence.arguments }}, %x: !rows, %weights: !vector,
    %key_heads: index, %K: index, %value_heads: index, %V: index) -> (!rows, !rows) {
  {{ m.indices(1, 2) }}
  {{ recurrence.sizes() }}
  {{ m.sizes("%x", "!rows", "T C") }}
  {{ m.sizes("%weights", "!vector", "weight_count") }}
  %taps = arith.divui %weight_count, %C : index
  %unit_heads = arith.muli %key_heads, %c2 : index
  %heads = arith.addi %unit_heads, %value_heads : index
  %updated, %y = flow.dispatch @convolving::@convolve[%heads, %B]({{ recurrence.operands }}, %x, %weights, %T, %C, %taps, %key_heads, %K, %V)
      : ({{ recurrence.operand_types }}, !rows{%T, %C}, !vector{%weight_count}{{ ", index" * 6 }})
      -> ({{ recurrence.result }}, !rows{%T, %C})
  util.return %updated, %y : !rows, !rows
}

{# A column of the matrix depends on no other, so each is stored and scanned in strips [K, 32], which stay in the L1 cache. #}
{% set strip = "vector<32xf32>" %}
{% set chains = 4 if target.llvm_cpu == "x86-64-v4" else 2 %}{# Sums that hide the latency of an fma. #}

{# Defines `name` as the sum over a strip's rows of what the caller makes of each: %term_N from %so_far_N, %i_N and %at_N. #}
{% macro over_rows(name) %}
        {{ name }}_parts:{{ chains }} = scf.for %first_i = %c0 to %K step %c{{ chains }}
            iter_args({% for n in range(chains) %}%so_far_{{ n }} = %zeros{{ ", " if not loop.last }}{% endfor %}) -> ({{ ([strip] * chains) | join(", ") }}) {
{% for n in range(chains) %}
          %i_{{ n }} = arith.addi %first_i, %c{{ n }} overflow<nuw> : index
          %row_start_{{ n }} = arith.muli %i_{{ n }}, %c32 : index
          %at_{{ n }} = arith.addi %strip_start, %row_start_{{ n }} : index
          %row_{{ n }} = vector.load %states[%old, %at_{{ n }}] : {{ pool }}, {{ strip }}
          {{ caller(n) }}
{% endfor %}
          scf.yield {% for n in range(chains) %}%term_{{ n }}{{ ", " if not loop.last }}{% endfor %} : {{ ([strip] * chains) | join(", ") }}
        }
{% for n in range(1, chains) %}
        {{ name if loop.last else name ~ "_" ~ n }} = arith.addf {{ name ~ ("_parts#0" if loop.first else "_" ~ (n - 1)) }}, {{ name }}_parts#{{ n }} : {{ strip }}
{% endfor %}
{% endmacro %}

{# Defines `name` as a strip's worth of one channel of the token, `i` after `start`. #}
{% macro channel(name, source, start, i) %}
          {{ name }}_at = arith.addi {{ start }}, {{ i }} : index
          {{ name }}_alone = memref.load {{ source }}[%token, {{ name }}_at] : {{ rows }}
          {{ name }} = vector.broadcast {{ name }}_alone : f32 to {{ strip }}
{% endmacro %}

{% for name, by_row in [("scan", false), ("scan_by_row", true)] %}
{% set vectors = [] if by_row else ["rates", "step_offsets"] %}
stream.executable private @{{ name }}_strips {
  {{ t.export(name) }}
  builtin.module {
    // A workgroup takes one strip of one sequence.
    func.func @{{ name }}({{ recurrence.parameters }}, %x_binding: !stream.binding, %betas_binding: !stream.binding, %steps_binding: !stream.binding,
        {% for each in vectors %}%{{ each }}_binding: !stream.binding, {% endfor %}%T: index, %C: index, %step_columns: index,
        %key_heads: index, %K: index, %value_heads: index, %V: index, %cycles: i1, %scale: f32, %y_binding: !stream.binding) {
      {{ m.indices(0, 1, 2, 3, 4, 32) }}
      {{ recurrence.bind() }}
      %columns = arith.muli %value_heads, %V : index
      {{ t.bind("x", rows, "%T, %C") }}
      {{ t.bind("y", rows, "%T, %columns") }}
      {{ t.bind("betas", rows, "%T, %value_heads") }}
      {{ t.bind("steps", rows, "%T, %step_columns") }}
{% for each in vectors %}
      {{ t.bind(each, "memref<?xf32>", "%value_heads") }}
{% endfor %}
      %strip = stream.dispatch.workgroup.id[0] : index
      %column = arith.muli %strip, %c32 : index
      %head = arith.divui %column, %V : index
      {{ m.share("%key_head_of_run", "%head", "%key_heads", "%value_heads") }}
      %key_head_of_cycle = arith.remui %head, %key_heads : index
      %key_head = arith.select %cycles, %key_head_of_cycle, %key_head_of_run : index
      %key_channels = arith.muli %key_heads, %K : index
      %query_start = arith.muli %key_head, %K : index
      %key_start = arith.addi %key_channels, %query_start : index
      %values_start = arith.muli %key_channels, %c2 : index
      %value_start = arith.addi %values_start, %column : index
      %earlier_floats = arith.muli %column, %K : index
      %strip_start = arith.addi %offset, %earlier_floats : index
      %zeros = arith.constant dense<0.0> : {{ strip }}
      %scales = vector.broadcast %scale : f32 to {{ strip }}
      scf.for %token = %first_token to %end_token step %c1 {
        {{ recurrence.find_slots() }}
        %beta_logit = memref.load %betas[%token, %head] : {{ rows }}
        %beta = ktiree.elementwise @sigmoid(%beta_logit) : f32
{% if by_row %}
        %decays = arith.constant dense<1.0> : {{ strip }}
{% else %}
        %rate = memref.load %rates[%head] : memref<?xf32>
        %step_offset = memref.load %step_offsets[%head] : memref<?xf32>
        %raw_step = memref.load %steps[%token, %head] : {{ rows }}
        %offset_step = arith.addf %raw_step, %step_offset : f32
        %step = ktiree.elementwise @softplus(%offset_step) : f32
        %log_decay = arith.mulf %rate, %step : f32
        %decay = math.exp %log_decay : f32
        %decays = vector.broadcast %decay : f32 to {{ strip }}
{% endif %}

        {% call(n) over_rows("%recalled") %}
          {{ channel("%key_" ~ n, "%x", "%key_start", "%i_" ~ n) }}
{% if by_row %}
          {{ channel("%decays_" ~ n, "%steps", "%query_start", "%i_" ~ n) }}
          %faded_key_{{ n }} = arith.mulf %key_{{ n }}, %decays_{{ n }} : {{ strip }}
{% endif %}
          %term_{{ n }} = vector.fma %row_{{ n }}, %{{ "faded_" if by_row }}key_{{ n }}, %so_far_{{ n }} : {{ strip }}
        {% endcall %}
        %value = vector.load %x[%token, %value_start] : {{ rows }}, {{ strip }}
        %negated_decays = arith.negf %decays : {{ strip }}
        %error = vector.fma %recalled, %negated_decays, %value : {{ strip }}
        %strengths = vector.broadcast %beta : f32 to {{ strip }}
        %delta = arith.mulf %error, %strengths : {{ strip }}

        {% call(n) over_rows("%read") %}
          {{ channel("%key_" ~ n, "%x", "%key_start", "%i_" ~ n) }}
          {{ channel("%query_" ~ n, "%x", "%query_start", "%i_" ~ n) }}
          {{ channel("%decays_" ~ n, "%steps", "%query_start", "%i_" ~ n) if by_row }}
          %faded_{{ n }} = arith.mulf %row_{{ n }}, %decays{{ "_" ~ n if by_row }} : {{ strip }}
          %written_{{ n }} = vector.fma %key_{{ n }}, %delta, %faded_{{ n }} : {{ strip }}
          vector.store %written_{{ n }}, %states[%new, %at_{{ n }}] : {{ pool }}, {{ strip }}
          %term_{{ n }} = vector.fma %written_{{ n }}, %query_{{ n }}, %so_far_{{ n }} : {{ strip }}
        {% endcall %}
        %output = arith.mulf %read, %scales : {{ strip }}
        vector.store %output, %y[%token, %column] : {{ rows }}, {{ strip }}
      }
      return
    }
  }
}

// For each token and value head: S decays, then S += k sigmoid(beta) (v - S^T k)^T, and the result is %scale S^T q.
// Value heads take the key heads in equal runs or, if %cycles, in turn.
// {{ "%steps hold a decay for each channel of the keys, which is a row of S." if by_row else "The decay is exp(rate softplus(step + offset))." }}
util.func private @{{ name }}({{ recurrence.arguments }}, %x: !rows, %betas: !rows, %steps: !rows, {% for each in vectors %}%{{ each }}: !vector, {% endfor %}
    %key_heads: index, %K: index, %value_heads: index, %V: index, %cycles: i1, %scale: f32) -> (!rows, !rows) {
  {{ m.indices(1, 32) }}
  {{ recurrence.sizes() }}
  {{ m.sizes("%x", "!rows", "T C") }}
  {{ m.sizes("%betas", "!rows", "beta_rows beta_columns") }}
  {{ m.sizes("%steps", "!rows", "step_rows step_columns") }}
{% for each in vectors %}
  {{ m.sizes("%" ~ each, "!vector", each ~ "_size") }}
{% endfor %}
  %columns = arith.muli %value_heads, %V : index
  %strips = arith.divui %columns, %c32 : index
  %updated, %y = flow.dispatch @{{ name }}_strips::@{{ name }}[%strips, %B]({{ recurrence.operands }}, %x, %betas, %steps,
      {% for each in vectors %}%{{ each }}, {% endfor %}%T, %C, %step_columns, %key_heads, %K, %value_heads, %V, %cycles, %scale)
      : ({{ recurrence.operand_types }}, !rows{%T, %C}, !rows{%beta_rows, %beta_columns}, !rows{%step_rows, %step_columns}
         {% for each in vectors %}, !vector{{ "{%" ~ each }}_size}{% endfor %}{{ ", index" * 7 }}, i1, f32)
      -> ({{ recurrence.result }}, !rows{%T, %columns})
  util.return %updated, %y : !rows, !rows
}
{% endfor %}

// The decays of Kimi delta attention. Their logarithms are %bound sigmoid(-rate (step + offset)) or, if %bound is 0, as @scan's.
util.func private @decays_by_row(%steps: !rows, %rates: !vector, %step_offsets: !vector, %bound: f32) -> !rows {
  {{ m.sizes("%steps", "!rows", "T C") }}
  %empty = tensor.empty(%T, %C) : !rows
  %decays = linalg.generic {{ loops("tc,c,c->tc") }} ins(%steps, %rates, %step_offsets : !rows, !vector, !vector) outs(%empty : !rows) {
  ^bb0(%raw_step: f32, %rate: f32, %step_offset: f32, %unused: f32):
    %step = arith.addf %raw_step, %step_offset : f32
    %decay = ktiree.elementwise @bounded_decay(%step, %rate, %bound) : f32
    linalg.yield %decay : f32
  } -> !rows
  util.return %decays : !rows
}
