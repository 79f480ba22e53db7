{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// Chooses tokens from logits, with a workgroup for each row. Top-k and top-p search for a cutoff, so nothing is sorted.
// A row's settings are the columns of `_Settings` in ktiree/ops/sampling.py.
{% set rows, floats, flags = "memref<?x?xf32>", "vector<16xf32>", "vector<16xi1>" %}
{% set settings = ["temperature", "top_k", "top_p", "min_p", "uniform", "repetition", "frequency", "presence"] %}
{% set tables = [("counts", rows, "!rows"), ("biases", rows, "!rows"), ("masks", "memref<?x?xi32>", "!masks")] %}
{% set columns = settings | length + tables | length %}

{# Defines `name` by folding the row's scores and weights, 16 at a time. The caller makes %next of %so_far. #}
{% macro over_row(name, start, type=floats) %}
      {{ name }} = scf.for %column = %c0 to %V step %c16 iter_args(%so_far = {{ start }}) -> {{ type }} {
        {{ caller() }}
        scf.yield %next : {{ type }}
      }
{% endmacro %}
{% macro load(name, source) %}{{ name }} = vector.load {{ source }}[%row, %column] : {{ rows }}, {{ floats }}{% endmacro %}

{# Defines `name` as the highest sort key at or above which the scores' number, or their weight, still reaches `goal`. #}
{% macro cutoff(name, goal, weighted) %}
        {{ name }} = scf.for %bit = %c0 to %c32 step %c1 iter_args(%settled = %lowest_key) -> i32 {
          %shift = arith.index_cast %bit : index to i32
          %distance = arith.shrui %lowest_key, %shift : i32
          %threshold = arith.addi %settled, %distance : i32
          %thresholds = vector.broadcast %threshold : i32 to vector<16xi32>
          {% call over_row("%masses", "%zeros") %}
            {{ load("%score", "%scores") }}
            {{ load("%weight", "%weights") if weighted }}
            {{ m.sort_key("%key", "%score", 16) }}
            %is_high = arith.cmpi sge, %key, %thresholds : vector<16xi32>
            %term = arith.select %is_high, {{ "%weight" if weighted else "%ones" }}, %zeros : {{ flags }}, {{ floats }}
            %next = arith.addf %so_far, %term : {{ floats }}
          {% endcall %}
          {{ m.folded("%mass", "%masses", 16) }}
          %is_enough = arith.cmpf oge, %mass, {{ goal }} : f32
          %kept = arith.select %is_enough, %threshold, %settled : i32
          scf.yield %kept : i32
        }
{% endmacro %}

{# Defines `name` as the sum of the weights, after setting those to zero whose score is below `key`, or that are below `least`. #}
{% macro weigh(name, key, least) %}
{% set weighing = caller() %}
        {{ name }}_keys = vector.broadcast {{ key }} : i32 to vector<16xi32>
        {{ name }}_floor = vector.broadcast {{ least }} : f32 to {{ floats }}
        {% call over_row(name ~ "_lanes", "%zeros") %}
          {{ load("%score", "%scores") }}
          {{ weighing }}
          {{ m.sort_key("%key", "%score", 16) }}
          %is_high = arith.cmpi sge, %key, {{ name }}_keys : vector<16xi32>
          %is_likely = arith.cmpf ogt, %weight, {{ name }}_floor : {{ floats }}
          %stays = arith.andi %is_high, %is_likely : {{ flags }}
          %kept = arith.select %stays, %weight, %zeros : {{ flags }}, {{ floats }}
          vector.store %kept, %weights[%row, %column] : {{ rows }}, {{ floats }}
          %next = arith.addf %so_far, %kept : {{ floats }}
        {% endcall %}
        {{ m.folded(name, name ~ "_lanes", 16) }}
{% endmacro %}

{% macro read(name, source, row, padding) %}
        {{ name }} = scf.if %is_whole -> {{ floats }} {
          %all = vector.load {{ source }}[{{ row }}, %column] : {{ rows }}, {{ floats }}
          scf.yield %all : {{ floats }}
        } else {
          %padded = vector.transfer_read {{ source }}[{{ row }}, %column], {{ padding }} : {{ rows }}, {{ floats }}
          scf.yield %padded : {{ floats }}
        }
{% endmacro %}

stream.executable private @sampling {
  {{ t.export("sample_rows") }}
  builtin.module {
    func.func @sample_rows(%logits_binding: !stream.binding, %settings_binding: !stream.binding,
{% for name, _, _ in tables %}
        %{{ name }}_binding: !stream.binding, %{{ name }}_rows: index, %{{ name }}_columns: index,
{% endfor %}
        %T: index, %V: index, %pitch: index,
        %tokens_binding: !stream.binding, %scores_binding: !stream.binding, %weights_binding: !stream.binding) {
      {{ m.indices(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16, 32) }}
      {{ t.bind("logits", rows, "%T, %V") }}
      {{ t.bind("settings", "memref<?x%dxf32>" % columns, "%T") }}
      {{ t.bind("tokens", "memref<?xi64>", "%T") }}
      {{ t.bind("scores", rows, "%T, %pitch") }}
      {{ t.bind("weights", rows, "%T, %pitch") }}
      %row = stream.dispatch.workgroup.id[0] : index
{% for name in settings %}
      %{{ name }} = memref.load %settings[%row, %c{{ loop.index0 }}] : memref<?x{{ columns }}xf32>
      %all_{{ name }} = vector.broadcast %{{ name }} : f32 to {{ floats }}
{% endfor %}
{% for name, value in [("zero", "0.0"), ("one", "1.0"), ("never", "0xFF800000"), ("infinite", "0x7F800000")] %}
      %{{ name }} = arith.constant {{ value }} : f32
      %{{ name }}s = arith.constant dense<{{ value }}> : {{ floats }}
{% endfor %}
      %lowest_key = arith.constant {{ -(2 ** 31) }} : i32
{% for name, type, _ in tables %}
      {{ t.bind(name, type, "%" ~ name ~ "_rows, %" ~ name ~ "_columns") }}
      %{{ name }}_setting = memref.load %settings[%row, %c{{ settings | length + loop.index0 }}] : memref<?x{{ columns }}xf32>
      %has_{{ name }} = arith.cmpf oge, %{{ name }}_setting, %zero : f32
      %{{ name }}_number = arith.fptosi %{{ name }}_setting : f32 to i32
      %{{ name }}_row = arith.index_cast %{{ name }}_number : i32 to index
{% endfor %}

      // Scores are the logits after penalties, bans, biases and the mask. NaN counts as infinity, which fails the row.
      {% call over_row("%peaks", "%nevers") %}
        %end = arith.addi %column, %c16 : index
        %is_whole = arith.cmpi ule, %end, %V : index
        {{ read("%logit", "%logits", "%row", "%never") }}
        %counted = scf.if %has_counts -> {{ floats }} {
          {{ read("%count", "%counts", "%counts_row", "%zero") }}
          %is_negative = arith.cmpf olt, %logit, %zeros : {{ floats }}
          %multiplied = arith.mulf %logit, %all_repetition : {{ floats }}
          %divided = arith.divf %logit, %all_repetition : {{ floats }}
          %repeated = arith.select %is_negative, %multiplied, %divided : {{ flags }}, {{ floats }}
          %loss = vector.fma %count, %all_frequency, %all_presence : {{ floats }}
          // A token that only the prompt has counts less than 1, and gets only the repetition penalty.
          %once = arith.constant dense<1.0> : {{ floats }}
          %was_generated = arith.cmpf oge, %count, %once : {{ floats }}
          %own_loss = arith.select %was_generated, %loss, %zeros : {{ flags }}, {{ floats }}
          %lowered = arith.subf %repeated, %own_loss : {{ floats }}
          %has_occurred = arith.cmpf ogt, %count, %zeros : {{ floats }}
          %is_banned = arith.cmpf olt, %count, %zeros : {{ floats }}
          %allowed = arith.select %has_occurred, %lowered, %logit : {{ flags }}, {{ floats }}
          %penalized = arith.select %is_banned, %nevers, %allowed : {{ flags }}, {{ floats }}
          scf.yield %penalized : {{ floats }}
        } else {
          scf.yield %logit : {{ floats }}
        }
        %biased = scf.if %has_biases -> {{ floats }} {
          {{ read("%bias", "%biases", "%biases_row", "%zero") }}
          %sum = arith.addf %counted, %bias : {{ floats }}
          scf.yield %sum : {{ floats }}
        } else {
          scf.yield %counted : {{ floats }}
        }
        %score = scf.if %has_masks -> {{ floats }} {
          %place = arith.divui %column, %c32 : index
          %word = memref.load %masks[%masks_row, %place] : memref<?x?xi32>
          %first_bit = arith.remui %column, %c32 : index
          %shift = arith.index_cast %first_bit : index to i32
          %half = arith.shrui %word, %shift : i32
          %halves = vector.broadcast %half : i32 to vector<16xi32>
          %lane_bits = arith.constant dense<[{% for lane in range(16) %}{{ 2 ** lane }}{{ "" if loop.last else ", " }}{% endfor %}]> : vector<16xi32>
          %own_bits = arith.andi %halves, %lane_bits : vector<16xi32>
          %is_allowed = arith.cmpi eq, %own_bits, %lane_bits : vector<16xi32>
          %masked = arith.select %is_allowed, %biased, %nevers : {{ flags }}, {{ floats }}
          scf.yield %masked : {{ floats }}
        } else {
          scf.yield %biased : {{ floats }}
        }
        vector.store %score, %scores[%row, %column] : {{ rows }}, {{ floats }}
        %is_number = arith.cmpf olt, %score, %infinites : {{ floats }}
        %ordered = arith.select %is_number, %score, %infinites : {{ flags }}, {{ floats }}
        %wins = arith.cmpf ogt, %ordered, %so_far : {{ floats }}
        %next = arith.select %wins, %ordered, %so_far : {{ flags }}, {{ floats }}
      {% endcall %}
      {{ m.folded("%peak", "%peaks", 16, "ogt") }}
      %all_peaks = vector.broadcast %peak : f32 to {{ floats }}

      // The lowest id wins a tie.
      %lanes = arith.constant dense<{{ range(16) | list }}> : vector<16xi32>
      %no_ids = arith.constant dense<{{ 2 ** 31 - 1 }}> : vector<16xi32>
      {% call over_row("%best_ids", "%no_ids", "vector<16xi32>") %}
        {{ load("%score", "%scores") }}
        %first_id = arith.index_cast %column : index to i32
        %first_ids = vector.broadcast %first_id : i32 to vector<16xi32>
        %ids = arith.addi %first_ids, %lanes : vector<16xi32>
        %is_best = arith.cmpf oeq, %score, %all_peaks : {{ floats }}
        %offers = arith.select %is_best, %ids, %no_ids : {{ flags }}, vector<16xi32>
        %next = arith.minsi %offers, %so_far : vector<16xi32>
      {% endcall %}
      %best_id = vector.reduction <minsi>, %best_ids : vector<16xi32> into i32
      %best = arith.index_cast %best_id : i32 to index

      %magnitude = math.absf %peak : f32
      %is_finite = arith.cmpf olt, %magnitude, %infinite : f32
      %is_warm = arith.cmpf ogt, %temperature, %zero : f32
      %draws = arith.andi %is_finite, %is_warm : i1
      %chosen = scf.if %draws -> index {
        %has_top_k = arith.cmpf ogt, %top_k, %zero : f32
        %top_k_key = scf.if %has_top_k -> i32 {
          {{ cutoff("%found", "%top_k", false) }}
          scf.yield %found : i32
        } else {
          scf.yield %lowest_key : i32
        }
        %tiny = arith.constant 1.0e-30 : f32  // IREE's exp gives a little more than zero for -infinity.
        {% call weigh("%within_top_k", "%top_k_key", "%tiny") %}
          %gap = arith.subf %score, %all_peaks : {{ floats }}
          %tempered = arith.divf %gap, %all_temperature : {{ floats }}
          %weight = math.exp %tempered : {{ floats }}
        {% endcall %}
        %has_top_p = arith.cmpf olt, %top_p, %one : f32
        %top_p_key = scf.if %has_top_p -> i32 {
          %wanted = arith.mulf %within_top_k, %top_p : f32
          {{ cutoff("%found", "%wanted", true) }}
          scf.yield %found : i32
        } else {
          scf.yield %lowest_key : i32
        }
        %nearly_one = arith.constant 0.9999999 : f32
        %below_min_p = arith.mulf %min_p, %nearly_one : f32
        {% call weigh("%total", "%top_p_key", "%below_min_p") %}{{ load("%weight", "%weights") }}{% endcall %}

        // Takes the last token with any weight that begins at or before the mark: first its 16, then itself.
        %mark = arith.mulf %total, %uniform : f32
        %wide_mark = arith.extf %mark : f32 to f64
        %nothing = arith.constant 0.0 : f64
{% for name, first, end, step, start in [("vector", "%c0", "%V", "%c16", "%nothing"), ("token", "%vector", "%vector_end", "%c1", "%before_vector")] %}
        %{{ name }}, %before_{{ name }}, %after_{{ name }} = scf.for %column = {{ first }} to {{ end }} step {{ step }}
            iter_args(%taken = {{ "%c0" if loop.first else "%best" }}, %before_taken = {{ start }}, %before = {{ start }}) -> (index, f64, f64) {
{% if loop.first %}
          {{ load("%some", "%weights") }}
          {{ m.folded("%weight", "%some", 16) }}
{% else %}
          %weight = memref.load %weights[%row, %column] : {{ rows }}
{% endif %}
          %has_weight = arith.cmpf ogt, %weight, %zero : f32
          %is_reached = arith.cmpf ole, %before, %wide_mark : f64
          %takes = arith.andi %has_weight, %is_reached : i1
          %next_taken = arith.select %takes, %column, %taken : index
          %next_before_taken = arith.select %takes, %before, %before_taken : f64
          %wide = arith.extf %weight : f32 to f64
          %after = arith.addf %before, %wide : f64
          scf.yield %next_taken, %next_before_taken, %after : index, f64, f64
        }
        {{ "%vector_end = arith.addi %vector, %c16 : index" if loop.first }}
{% endfor %}
        scf.yield %token : index
      } else {
        scf.yield %best : index
      }
      %chosen_id = arith.index_cast %chosen : index to i64
      %no_token = arith.constant -1 : i64
      %result = arith.select %is_finite, %chosen_id, %no_token : i64
      memref.store %result, %tokens[%row] : memref<?xi64>
      return
    }
  }
}

stream.executable private @normalizing {
  {{ t.export("log_sum_exp") }}
  builtin.module {
    // The first of a row's %best is its largest logit.
    func.func @log_sum_exp(%logits_binding: !stream.binding, %best_binding: !stream.binding, %T: index, %V: index, %k: index,
        %logs_binding: !stream.binding) {
      {{ m.indices(0, 16) }}
      {{ t.bind("logits", rows, "%T, %V") }}
      {{ t.bind("best", rows, "%T, %k") }}
      {{ t.bind("logs", "memref<?xf32>", "%T") }}
      %row = stream.dispatch.workgroup.id[0] : index
      %never = arith.constant 0xFF800000 : f32
      %zeros = arith.constant dense<0.0> : {{ floats }}
      %peak = memref.load %best[%row, %c0] : {{ rows }}
      %peaks = vector.broadcast %peak : f32 to {{ floats }}
      {% call over_row("%sums", "%zeros") %}
        %end = arith.addi %column, %c16 : index
        %is_whole = arith.cmpi ule, %end, %V : index
        {{ read("%logit", "%logits", "%row", "%never") }}
        %gap = arith.subf %logit, %peaks : {{ floats }}
        %weight = math.exp %gap : {{ floats }}
        %next = arith.addf %so_far, %weight : {{ floats }}
      {% endcall %}
      {{ m.folded("%total", "%sums", 16) }}
      %log = math.log %total : f32
      %result = arith.addf %peak, %log : f32
      memref.store %result, %logs[%row] : memref<?xf32>
      return
    }
  }
}

// A row's last three settings name its row of each table, or are -1. %counts tell how often each token has occurred, or
// -1 if it is banned, and %masks have a bit for each token that is allowed. A row's token is -1 if any score is NaN, or if
// the largest is infinite. Also gives the scores, in rows that are padded.
util.func private @sample_with_scores(%logits: !rows, %settings: !settings, %counts: !rows, %biases: !rows, %masks: !masks)
    -> (!integers, !rows) {
  {{ m.indices(1, 16) }}
  {{ m.sizes("%logits", "!rows", "T V") }}
  {{ m.sizes("%settings", "!settings", "setting_rows") }}
{% for name, _, type in tables %}
  {{ m.sizes("%" ~ name, type, name ~ "_rows " ~ name ~ "_columns") }}
{% endfor %}
  %vectors = arith.ceildivui %V, %c16 : index
  %pitch = arith.muli %vectors, %c16 : index
  %tokens, %scores, %weights = flow.dispatch @sampling::@sample_rows[%T, %c1](%logits, %settings,
      {% for name, _, _ in tables %}%{{ name }}, %{{ name }}_rows, %{{ name }}_columns, {% endfor %}%T, %V, %pitch)
      : (!rows{%T, %V}, !settings{%setting_rows},
         {% for name, _, type in tables %}{{ type ~ "{%" ~ name ~ "_rows, %" ~ name ~ "_columns}" }}, index, index, {% endfor %}index, index, index)
      -> (!integers{%T}, !rows{%T, %pitch}, !rows{%T, %pitch})
  util.return %tokens, %scores : !integers, !rows
}
