{% import "common/macros.mlir" as m %}
{% import "common/entries.mlir" as entries %}
{% import "common/paging.mlir" as paging %}
{% import "tiled/macros.mlir" as t %}
// Stores entries, and gathers them into pages that @attend can read.
stream.executable private @storing_entries {
  {{ t.export("store_entries") }}
  builtin.module {
    func.func @store_entries(%pages_binding: !stream.binding, %keys_binding: !stream.binding, %values_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %T: index, %D: index, %V: index, %pool: index, %bits: index, %layers: index, %blocks: index, %kv_heads: index, %page_size: index,
        %B: index, %M: index, %layer: index) {
      {{ paging.limits() }}
      {{ t.bind("pages", entries.cache, "%layers, %blocks, %kv_heads, %page_size") }}
      {{ t.bind("keys", "memref<?x?x?xf32>", "%T, %kv_heads, %D") }}
      {{ t.bind("values", "memref<?x?x?xf32>", "%T, %kv_heads, %V") }}
      {{ paging.bind_batch("%T") }}
      %kv_head = stream.dispatch.workgroup.id[0] : index
      %token = stream.dispatch.workgroup.id[1] : index
      {{ paging.find_token() }}
      {{ entries.seen("%seen") }}
      %entry = arith.divui %position, %pool : index
      %is_whole = arith.cmpi ult, %entry, %seen : index
      scf.if %is_whole {
        %channels = arith.addi %D, %V : index
        {{ entries.find("%keys", "%entry", "%channels") }}
        %values_start = arith.addi %keys_start, %D : index
{% for side, size in [("%keys", "%D"), ("%values", "%V")] %}
        scf.for %channel = %c0 to {{ size }} step %c16 {
          %floats = vector.load {{ side }}[%token, %kv_head, %channel] : memref<?x?x?xf32>, vector<16xf32>
          {{ entries.converted("%halves", "%floats", "to_bits") }}
          %at = arith.addi {{ side }}_start, %channel : index
          vector.store %halves, %pages[%layer, %keys_block, %kv_head, %at] : {{ entries.cache }}, vector<16xi16>
        }
{% endfor %}
      }
      return
    }
  }
}

// A token that ends its group stores its %keys and, if it %has_values, its %values after them.
util.func private @store_entries(%pages: !pages, %bits: index, %keys: !heads, %values: !heads, %has_values: i1, %pool: index,
    %layer: index, {{ paging.batch_arguments }}) -> !pages {
  {{ m.indices(0) }}
  {{ paging.sizes() }}
  {{ m.sizes("%keys", "!heads", "T H D") }}
  {{ m.sizes("%values", "!heads", "value_tokens value_heads value_size") }}
  %V = arith.select %has_values, %value_size, %c0 : index
  %updated = flow.dispatch @storing_entries::@store_entries[%kv_heads, %T](%pages, %keys, %values, {{ paging.batch }},
      %T, %D, %V, %pool, %bits, %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer)
      : ({{ paging.sized_pages }}, !heads{%T, %H, %D}, !heads{%value_tokens, %value_heads, %value_size}, {{ paging.sized_batch }}
         {{ ", index" * 12 }}) -> %pages{%layers, %blocks, %kv_heads, %page_size}
  util.return %updated : !pages
}

{# Gathered pages have owners: each token for what it has selected, or else each sequence for all its entries. #}
{% for name, selects in [("gather_selected", true), ("gather_all", false)] %}
stream.executable private @{{ name }}_entries {
  {{ t.export(name) }}
  builtin.module {
    // A workgroup fills one head of one of an owner's %P pages, eight entries by eight channels at a time. The last entry fills up the rest.
    func.func @{{ name }}(%{{ "selected" if selects else "starts" }}_binding: !stream.binding, %pages_binding: !stream.binding,
        %sequences_binding: !stream.binding, %positions_binding: !stream.binding, %tables_binding: !stream.binding,
        %T: index, %owners: index, %P: index, %D: index, %V: index, %pool: index, {{ "%most: index, %span: index," if selects }}
        %layers: index, %blocks: index, %kv_heads: index, %page_size: index, %B: index, %M: index, %layer: index,
        %gathered_binding: !stream.binding, %own_sequences_binding: !stream.binding, %own_positions_binding: !stream.binding,
        %own_tables_binding: !stream.binding) {
      {{ paging.limits() }}
      {{ m.indices(3, 5, 6, 7) }}
      {{ t.bind("pages", entries.cache, "%layers, %blocks, %kv_heads, %page_size") }}
      {{ paging.bind_batch("%T") }}
      %channels = arith.addi %D, %V : index
      %own_size = arith.muli %channels, %c64 : index
      %own_blocks = arith.muli %owners, %P : index
      {{ t.bind("gathered", "memref<?x?x?xi16>", "%own_blocks, %kv_heads, %own_size") }}
      {{ t.bind("own_sequences", "memref<?xi64>", "%T") }}
      {{ t.bind("own_positions", "memref<?xi64>", "%T") }}
      {{ t.bind("own_tables", "memref<?x?xi64>", "%owners, %P") }}
      %page_and_head = stream.dispatch.workgroup.id[0] : index
      %owner = stream.dispatch.workgroup.id[1] : index
      %own_page = arith.divui %page_and_head, %kv_heads : index
      %kv_head = arith.remui %page_and_head, %kv_heads : index
      %next_owner = arith.addi %owner, %c1 : index
{% if selects %}
      {{ t.bind("selected", "memref<?x?xi32>", "%T, %most") }}
      %last_choice = arith.subi %most, %c1 : index
      %token = arith.subi %next_owner, %c1 : index
      %first_token = arith.subi %next_owner, %c1 : index
{% else %}
      %bounds = arith.addi %owners, %c1 : index
      {{ t.bind("starts", "memref<?xi64>", "%bounds") }}
      %first_id = memref.load %starts[%owner] : memref<?xi64>
      %end_id = memref.load %starts[%next_owner] : memref<?xi64>
      {{ m.clamped("%first_token", "%first_id", "%T") }}
      {{ m.clamped("%end_token", "%end_id", "%T") }}
      %after_token = arith.maxui %end_token, %c1 : index
      %token = arith.subi %after_token, %c1 : index
{% endif %}
      {{ paging.find_token() }}
      {{ entries.seen("%seen") }}
{% if selects %}
      %spans = arith.divui %seen, %span : index
      %kept_spans = arith.minui %spans, %most : index
      %dropped_spans = arith.subi %spans, %kept_spans : index
      %dropped = arith.muli %dropped_spans, %span : index
{% else %}
      %dropped = arith.constant 0 : index
{% endif %}
      %count = arith.subi %seen, %dropped : index
      %last = arith.subi %count, %c1 : index
      %last_seen = arith.subi %seen, %c1 : index

      %first_block = arith.muli %owner, %P : index
      %own_block = arith.addi %first_block, %own_page : index
      %own_block_id = arith.index_cast %own_block : index to i64
      memref.store %own_block_id, %own_tables[%owner, %own_page] : memref<?x?xi64>
      %is_first = arith.cmpi eq, %page_and_head, %c0 : index
      scf.if %is_first {
        %owner_id = arith.index_cast %owner : index to i64
        %end = arith.addi %token, %c1 : index
        scf.for %each = %first_token to %end step %c1 {
          %each_id = memref.load %positions[%each] : memref<?xi64>
          {{ m.clamped("%each_position", "%each_id", "%position") }}
          %each_tokens = arith.addi %each_position, %c1 : index
          %each_seen = arith.divui %each_tokens, %pool : index
          %each_count = arith.subi %each_seen, %dropped : index
          %count_id = arith.index_cast %each_count : index to i64
          %one = arith.constant 1 : i64
          %last_id = arith.subi %count_id, %one : i64
          memref.store %owner_id, %own_sequences[%each] : memref<?xi64>
          memref.store %last_id, %own_positions[%each] : memref<?xi64>
        }
      }

      %first_wanted = arith.muli %own_page, %c64 : index
      %is_used = arith.cmpi ult, %first_wanted, %count : index
      %places = arith.select %is_used, %c64, %c0 : index
      %values_start = arith.muli %D, %c64 : index
      scf.for %place = %c0 to %places step %c8 {
        %wanted = arith.addi %first_wanted, %place : index
{% for n in range(8) %}
        %wanted_{{ n }} = arith.addi %wanted, %c{{ n }} : index
        %rank_{{ n }} = arith.minui %wanted_{{ n }}, %last : index
{% if selects %}
        %choice_{{ n }} = arith.divui %rank_{{ n }}, %span : index
        %member_{{ n }} = arith.remui %rank_{{ n }}, %span : index
        %listed_{{ n }} = arith.minui %choice_{{ n }}, %last_choice : index
        %chosen_id_{{ n }} = memref.load %selected[%token, %listed_{{ n }}] : memref<?x?xi32>
        {{ m.clamped("%chosen_" ~ n, "%chosen_id_" ~ n, "%spans", "i32") }}
        %is_chosen_{{ n }} = arith.cmpi ult, %choice_{{ n }}, %kept_spans : index
        %span_{{ n }} = arith.select %is_chosen_{{ n }}, %chosen_{{ n }}, %spans : index
        %span_start_{{ n }} = arith.muli %span_{{ n }}, %span : index
        %unchecked_{{ n }} = arith.addi %span_start_{{ n }}, %member_{{ n }} : index
{% endif %}
        %entry_{{ n }} = arith.minui %{{ "unchecked" if selects else "rank" }}_{{ n }}, %last_seen : index
        {{ entries.find("%source_" ~ n, "%entry_" ~ n, "%channels") }}
        %place_{{ n }} = arith.addi %place, %c{{ n }} : index
        %value_row_{{ n }} = arith.muli %place_{{ n }}, %V : index
        %to_{{ n }} = arith.addi %values_start, %value_row_{{ n }} : index
        %from_{{ n }} = arith.addi %source_{{ n }}_start, %D : index
        scf.for %channel = %c0 to %V step %c16 {
          %from = arith.addi %from_{{ n }}, %channel : index
          %to = arith.addi %to_{{ n }}, %channel : index
          %values = vector.load %pages[%layer, %source_{{ n }}_block, %kv_head, %from] : {{ entries.cache }}, vector<16xi16>
          vector.store %values, %gathered[%own_block, %kv_head, %to] : memref<?x?x?xi16>, vector<16xi16>
        }
{% endfor %}
        scf.for %channel = %c0 to %D step %c8 {
{% for n in range(8) %}
          %at_{{ n }} = arith.addi %source_{{ n }}_start, %channel : index
          %round_0_{{ n }} = vector.load %pages[%layer, %source_{{ n }}_block, %kv_head, %at_{{ n }}] : {{ entries.cache }}, vector<8xi16>
{% endfor %}
{% for round in range(3) %}{# Three perfect shuffles are a transposition. #}
{% for n in range(8) %}
          %round_{{ round + 1 }}_{{ n }} = vector.shuffle %round_{{ round }}_{{ n // 2 }}, %round_{{ round }}_{{ n // 2 + 4 }}
              {{ [4, 12, 5, 13, 6, 14, 7, 15] if n % 2 else [0, 8, 1, 9, 2, 10, 3, 11] }} : vector<8xi16>, vector<8xi16>
{% endfor %}
{% endfor %}
{% for n in range(8) %}
          %channel_{{ n }} = arith.addi %channel, %c{{ n }} : index
          {{ paging.entry_index("%key_at_" ~ n, "key", "%channel_" ~ n, "%D") }}
          vector.store %round_3_{{ n }}, %gathered[%own_block, %kv_head, %key_at_{{ n }}] : memref<?x?x?xi16>, vector<8xi16>
{% endfor %}
        }
      }
      return
    }
  }
}

// A cache of one layer, and a batch for it, from entries of %D channels of a key and %V of a value.
{% if selects %}
// Each choice stands for %span entries, and those after the last whole span are always taken.
{% endif %}
util.func private @{{ name }}({{ "%selected: !selected, %most: index, %span: index" if selects else "%starts: !integers" }},
    %pages: !pages, %layer: index, {{ paging.batch_arguments }}, %pool: index, %D: index, %V: index) -> (!pages, !integers, !integers, !table) {
  {{ m.indices(1, 64) }}
  {{ paging.sizes() }}
  %all_pages = arith.ceildivui %M, %pool : index
{% set owners, P = ("%position_count", "%P") if selects else ("%B", "%all_pages") %}
{% if selects %}
  {{ m.sizes("%selected", "!selected", "selected_rows selected_columns") }}
  %spans = arith.addi %most, %c1 : index
  %whole_spans = arith.muli %spans, %span : index
  %most_entries = arith.subi %whole_spans, %c1 : index
  %most_pages = arith.ceildivui %most_entries, %c64 : index
  %P = arith.minui %most_pages, %all_pages : index
{% else %}
  {{ m.sizes("%starts", "!integers", "bounds") }}
{% endif %}
  %own_blocks = arith.muli {{ owners }}, {{ P }} : index
  %channels = arith.addi %D, %V : index
  %own_size = arith.muli %channels, %c64 : index
  %pages_and_heads = arith.muli {{ P }}, %kv_heads : index
  %gathered, %own_sequences, %own_positions, %own_tables = flow.dispatch @{{ name }}_entries::@{{ name }}[%pages_and_heads, {{ owners }}](
      {{ "%selected" if selects else "%starts" }}, %pages, {{ paging.batch }}, %position_count, {{ owners }}, {{ P }}, %D, %V, %pool,
      {{ "%most, %span," if selects }} %layers, %blocks, %kv_heads, %page_size, %B, %M, %layer)
      : ({{ "!selected{%selected_rows, %selected_columns}" if selects else "!integers{%bounds}" }}, {{ paging.sized_pages }},
         {{ paging.sized_batch }}{{ ", index" * (15 if selects else 13) }})
      -> (!pages{%c1, %own_blocks, %kv_heads, %own_size}, !integers{%position_count}, !integers{%position_count}, !table{{ "{" ~ owners }}, {{ P }}})
  util.return %gathered, %own_sequences, %own_positions, %own_tables : !pages, !integers, !integers, !table
}
{% endfor %}
