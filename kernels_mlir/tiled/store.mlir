{% import "common/macros.mlir" as m %}
{% import "common/paging.mlir" as paging %}
{% import "tiled/macros.mlir" as t %}
{% import "tiled/head_macros.mlir" as head %}
// Writes new tokens into a layer of the cache, in place. A token's bytes depend on no other token.

{# Stores `value` as entry `entry` of `count` in a part of the page, through the view `%<type>s`. #}
{% macro put(value, type, side, part, entry, count) %}
{% set name = value ~ "_" ~ part %}
          {{ paging.entry_index(name, side, entry, count) }}
          {{ name }}_byte = arith.addi %page_start, %{{ side }}_{{ part }}_at : index
          {{ name }}_first = arith.divui {{ name }}_byte, {{ "%c2" if type == "f16" else "%c1" }} : index
          {{ name }}_at = arith.addi {{ name }}_first, {{ name }} : index
          memref.store {{ value }}, %{{ type }}s[{{ name }}_at] : memref<?x{{ type }}>
{% endmacro %}

{# ggml's Q8_0 or Q4_0, on the 32 values of a %group. #}
{% macro quantize_group(source, side, size, bits) %}
          %first_channel = arith.muli %group, %c32 : index
          %members = vector.load {{ source.replace("@", "%first_channel") }}, vector<32xf32>
          %highest = vector.reduction <maximumf>, %members : vector<32xf32> into f32
          %lowest = vector.reduction <minimumf>, %members : vector<32xf32> into f32
          %deepest = arith.negf %lowest : f32
          %is_negative = arith.cmpf ogt, %deepest, %highest : f32
          %extreme = arith.select %is_negative, {{ "%deepest" if bits == 8 else "%lowest" }}, %highest : f32
          %level = arith.constant {{ "127.0" if bits == 8 else "-8.0" }} : f32
          %fitted = arith.divf %extreme, %level : f32
          %one = arith.constant 1.0 : f32
          %scale = arith.select %are_codes, %one, %fitted : f32
          %inverse = arith.divf %one, %scale : f32
          %inverses = vector.broadcast %inverse : f32 to vector<32xf32>
          %scaled = arith.mulf %members, %inverses : vector<32xf32>
          // Zeros give NaN here, and so does NaN, which stays in the scale.
          %zeros = arith.constant dense<0.0> : vector<32xf32>
          %magnitudes = math.absf %scaled : vector<32xf32>
          %bound = arith.constant dense<127.4> : vector<32xf32>
          %in_range = arith.cmpf olt, %magnitudes, %bound : vector<32xf32>
          %safe = arith.select %in_range, %scaled, %zeros : vector<32xi1>, vector<32xf32>
          %nudge = arith.constant dense<{{ "0.5" if bits == 8 else "8.5" }}> : vector<32xf32>
{% if bits == 8 %}
          %outward = math.copysign %nudge, %safe : vector<32xf32>
{% endif %}
          %nudged = arith.addf %safe, {{ "%outward" if bits == 8 else "%nudge" }} : vector<32xf32>
          %words = arith.fptosi %nudged : vector<32xf32> to vector<32xi32>
          %levels = arith.trunci %words : vector<32xi32> to vector<32xi8>
{% if bits == 4 %}
          %fifteen = arith.constant dense<15> : vector<32xi8>
          %nibbles = arith.minui %levels, %fifteen : vector<32xi8>
          %low = vector.shuffle %nibbles, %nibbles {{ range(16) | list }} : vector<32xi8>, vector<32xi8>
          %high = vector.shuffle %nibbles, %nibbles {{ range(16, 32) | list }} : vector<32xi8>, vector<32xi8>
          %four = arith.constant dense<4> : vector<16xi8>
          %raised = arith.shli %high, %four : vector<16xi8>
          %paired = arith.ori %low, %raised : vector<16xi8>
{% endif %}
{% set count = 4 * bits %}
          %first_byte = arith.muli %group, %c{{ count }} : index
          %bytes = arith.muli {{ size }}, %c{{ count }} : index
          scf.for %i = %c0 to %c{{ count }} step %c1 {
            %byte = vector.extract {{ "%levels" if bits == 8 else "%paired" }}[%i] : i8 from vector<{{ count }}xi8>
            %entry = arith.addi %first_byte, %i : index
            {{ put("%byte", "i8", side, "codes", "%entry", "%bytes") }}
          }
          %half = arith.truncf %scale : f32 to f16
          {{ put("%half", "f16", side, "scales", "%group", size) }}
{% endmacro %}

{# A model's kinds also finish the keys. `rotate_and_store` applies their norm and RoPE. `store_latents` normalizes
   them, and appends its second operand, rotated. That is for pages without values. #}
{% for name in ["store"] + (["rotate_and_store", "store_latents"] if in_model is defined and target.tuned else []) %}
{% set finishes = name != "store" %}
stream.executable private @{{ name }}_in_pages {
  {{ t.export(name) }}
  builtin.module {
    // A workgroup takes 32 tokens of one head, since neighbouring keys share cache lines.
    func.func @{{ name }}(%pages_binding: !stream.binding, %keys_binding: !stream.binding, %values_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        {{ head.parameters ~ "," if finishes }}
        %T: index, %D: index, %V: index, %depth: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index, %page_size: index,
        %B: index, %M: index, %layer: index, %are_codes: i1) {
      {{ paging.limits() }}
      {{ paging.bind_flat_pages() }}
      {{ t.bind("keys", "memref<?x?x?xf32>", "%T, %kv_heads, %D") }}
      {{ t.bind("values", "memref<?x?x?xf32>", "%T, %kv_heads, %V") }}
      {{ paging.bind_batch("%T") }}
      {{ head.bind() if finishes }}
      %stored_values = arith.select %has_values, %V, %c0 : index
      %kv_head = stream.dispatch.workgroup.id[0] : index
      %chunk = stream.dispatch.workgroup.id[1] : index
      {{ t.share_of("%first_token", "%end", "%chunk", "%c32", "%T") }}
      scf.for %token = %first_token to %end step %c1 {
        {{ paging.find_token() }}
        %place = arith.remui %position, %c64 : index
        %block_id = memref.load %tables[%sequence, %page] : memref<?x?xi64>
        {{ m.clamped("%block", "%block_id", "%last_block") }}
        {{ paging.page_start() }}
{% if finishes %}
        {{ head.fetch("%keys", "%kv_head", "%D", "%c0") }}
        {{ head.fetch("%values", "%kv_head", "%V", "%D") if name == "store_latents" }}
        {{ head.normalize_and_rotate("%depth") }}
{% endif %}
{% for side, size, stride in [("key", "%depth", "%depth"), ("value", "%stored_values", "%width")] %}
{% set source = "%head_row[@] : " ~ head.buffer if finishes and side == "key" else "%" ~ side ~ "s[%token, %kv_head, @] : memref<?x?x?xf32>" %}
        %{{ side }}_groups = arith.divui {{ size }}, %c32 : index
        scf.index_switch %bits
{% for bits in [8, 4] %}
        case {{ bits }} {
          scf.for %group = %c0 to %{{ side }}_groups step %c1 {
            {{ quantize_group(source, side, "%" ~ side ~ "_groups", bits) }}
          }
          scf.yield
        }
{% endfor %}
{% for case, type in [("case 17", "bf16"), ("default", "f16")] %}
        {{ case }} {
          scf.for %channel = %c0 to {{ size }} step %c1 {
            %single = memref.load {{ source.replace("@", "%channel") }}
            {{ "%half" if type == "f16" else "%rounded" }} = arith.truncf %single : f32 to {{ type }}
            {{ "%half = arith.bitcast %rounded : bf16 to f16" if type == "bf16" }}
            {{ put("%half", "f16", side, "codes", "%channel", stride) }}
          }
          scf.yield
        }
{% endfor %}
{% endfor %}
      }
      return
    }
  }
}

// Values that %are_codes already get a scale of 1. Reading the old cache afterwards would silently copy all of it.
util.func private @{{ name }}(%pages: !pages, %bits: index, %keys: !heads, %values: !heads, %layer: index, {{ paging.batch_arguments }},
    %are_codes: i1{{ ", " ~ head.arguments if finishes }}) -> !pages {
  {{ m.indices(0, 32) }}
  {{ paging.sizes() }}
  {{ m.sizes("%keys", "!heads", "T H D") }}
  {{ m.sizes("%values", "!heads", "value_tokens value_heads V") }}
  {{ head.sizes() if finishes }}
  %depth = arith.addi %D, {{ "%V" if name == "store_latents" else "%c0" }} : index
  %chunks = arith.ceildivui %T, %c32 : index
  %updated = flow.dispatch @{{ name }}_in_pages::@{{ name }}[%kv_heads, %chunks](%pages, %keys, %values, {{ paging.batch }},
      {{ head.operands ~ "," if finishes }}
      %T, %D, %V, %depth, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer, %are_codes)
      : ({{ paging.sized_pages }}, !heads{%T, %H, %D}, !heads{%value_tokens, %value_heads, %V}, {{ paging.sized_batch }},
         {{ head.operand_types ~ "," if finishes }}
         {{ (["index"] * 12) | join(", ") }}, i1) -> %pages{%layers, %blocks, %kv_heads, %page_size}
  util.return %updated : !pages
}
{% endfor %}
