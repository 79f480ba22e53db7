{% import "ops/macros.mlir" as m %}
// Joins the microkernels of ukernels/ops/matmul.h into whole operators.

// The form in which a weight of this layout needs its input. See ukernels/shared/encode.h.
// One choice for each width, and not for each layout: IREE's analysis of dispatch arguments fails on a long chain.
{% set masks = {} %}
{% for layout in layouts %}
{% set words = activation_words(layout, target) %}
{% set _ = masks.update({words: masks.get(words, 0) + 2 ** layout.id}) %}
{% endfor %}
util.func private @encoded_width(%layout: index) -> index {
  %width_0 = arith.constant 0 : index
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %id = arith.index_cast %layout : index to i64
  %bit = arith.shli %one, %id : i64
{% for words, mask in masks | dictsort %}
  %mask_{{ loop.index }} = arith.constant {{ mask }} : i64
  %own_{{ loop.index }} = arith.constant {{ words }} : index
  %shared_{{ loop.index }} = arith.andi %bit, %mask_{{ loop.index }} : i64
  %matches_{{ loop.index }} = arith.cmpi ne, %shared_{{ loop.index }}, %zero : i64
  %width_{{ loop.index }} = arith.select %matches_{{ loop.index }}, %own_{{ loop.index }}, %width_{{ loop.index0 }} : index
{% endfor %}
  util.return %width_{{ masks | length }} : index
}

// Encodes %x for two weights, of which the second reads it from %second_input on. Also returns the second's first encoded row.
util.func private @encode_for(%x: !rows, %second_input: index, %first_layout: index, %second_layout: index) -> (!encoded, index) {
  {{ m.sizes("%x", "!rows", "T") }}
  %first_width = ktiree.call @encoded_width(%first_layout)
  %second_width = ktiree.call @encoded_width(%second_layout)
  %agree = arith.cmpi eq, %first_width, %second_width : index
  %each = arith.subi %T, %second_input : index
  %second_row = arith.select %agree, %second_input, %each : index
  %encoded = ktiree.call @encode(%x, %second_input, %second_row, %first_width, %second_width)
  util.return %encoded, %second_row : !encoded, index
}

// Quantizes the activations for a rotated down projection. A model knows its layouts, and has the dispatch only where it is
// needed. In an operator, a branch would cut the command buffer.
util.func private @finish_hidden(%hidden: !encoded, %width: index) -> !encoded {
  {{ m.indices(superblock_words) }}
  %is_needed = {{ "arith.cmpi eq, %width, %c" ~ superblock_words ~ " : index" if in_model else "arith.constant " ~ has_rotated | lower }}
  %finished = scf.if %is_needed -> !encoded {
    %encoded = ktiree.call @encode_in_place(%hidden, %width)
    scf.yield %encoded : !encoded
  } else {
    scf.yield %hidden : !encoded
  }
  util.return %finished : !encoded
}

util.func private @linear(%x: !rows, %ids: !table, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ m.indices(0, 1) }}
  {{ m.sizes("%w_codes", "!codes", "E") }}
  {{ m.unused("%no_bias", 2) }}
  %false = arith.constant false
  %input, %unused = ktiree.call @encode_for(%x, %c0, %w_layout, %w_layout)
  %order, %runs = ktiree.call @sort(%ids, %E)
  %y = ktiree.call @project(%input, %order, %runs, {{ m.weight("w") }}, %N, %no_bias, %false, %c1)
  util.return %y : !rows
}

util.func private @dense_linear(%x: !rows, {{ m.weight_arguments("w") }}, %N: index) -> !rows {
  {{ m.indices(0, 1) }}
  %width = ktiree.call @encoded_width(%w_layout)
  %input = ktiree.call @encode(%x, %c0, %c0, %width, %width)
  %y = ktiree.call @multiply(%input, %width, {{ m.weight("w") }}, %c1, %c0, %N)
  util.return %y : !rows
}

{% macro gating(up_row="%up_row") %}{{ m.weight("gate") }}, {{ m.weight("up") }}, {{ up_row }}, {{ m.activation }}, %gate_bias, %up_bias, %is_biased, %shards, %width{% endmacro %}

// %has_single_runs tells that each run is one row if there is only one token. Such runs never meet AMX's tiles.
util.func private @encoded_expert_outputs(%encoded: !encoded, %encoded_up_row: index, %H: index, %ids: !table, %order: !order, %runs: !runs,
    %has_single_runs: i1, {{ m.ffn_arguments }}) -> !rows {
  %slots_per_row, %unused = ktiree.call @input_rows(%ids, %reordered)
{% if target.loads_tiles %}
  {{ m.indices(0, 1) }}
  {{ m.sizes("%ids", "!table", "T") }}
  {{ m.sizes("%order", "!order", "S") }}
  %is_one_token = arith.cmpi eq, %T, %c1 : index
  %is_single = arith.andi %is_one_token, %has_single_runs : i1
  %is_needed = arith.select %is_single, %c0, %c1 : index
  %sorted = ktiree.call @gather_rows(%encoded, %order, %slots_per_row, %encoded_up_row, %is_needed)
  %is_shared = arith.cmpi eq, %encoded_up_row, %c0 : index
  %sorted_up_row = arith.select %is_shared, %c0, %S : index
  %up_row = arith.select %is_single, %encoded_up_row, %sorted_up_row : index
  %routes = arith.select %is_single, %slots_per_row, %c0 : index
{% set inputs = "%encoded, %sorted, %routes" %}
{% else %}
{% set inputs = "%encoded, %encoded, %slots_per_row" %}
{% endif %}
  %width = ktiree.call @encoded_width(%down_layout)
  %hidden = ktiree.call @gate_up({{ inputs }}, %order, %runs, {{ gating("%up_row" if target.loads_tiles else "%encoded_up_row") }})
  %finished = ktiree.call @finish_hidden(%hidden, %width)
  %y = ktiree.call @project(%finished, %order, %runs, {{ m.weight("down") }}, %H, %down_bias, %is_biased, %shards)
  util.return %y : !rows
}

util.func private @expert_outputs(%x: !rows, %ids: !table, {{ m.ffn_arguments }}) -> !rows {
  {{ m.sizes("%x", "!rows", "_ H") }}
  {{ m.sizes("%gate_codes", "!codes", "E") }}
  %false = arith.constant false
  %routes, %up_input = ktiree.call @input_rows(%ids, %reordered)
  %input, %up_row = ktiree.call @encode_for(%x, %up_input, %gate_layout, %up_layout)
  %order, %runs = ktiree.call @sort(%ids, %E)
  %y = ktiree.call @encoded_expert_outputs(%input, %up_row, %H, %ids, %order, %runs, %false, {{ m.ffn }})
  util.return %y : !rows
}

// Down's bias is left to the caller.
util.func private @encoded_mlp(%input: !encoded, %up_row: index, %H: index, {{ m.ffn_arguments }}) -> !rows {
  {{ m.indices(0, 1) }}
  %width = ktiree.call @encoded_width(%down_layout)
  %hidden = ktiree.call @dense_gate_up(%input, {{ gating() }})
  %finished = ktiree.call @finish_hidden(%hidden, %width)
  %y = ktiree.call @multiply(%finished, %width, {{ m.weight("down") }}, %c1, %c0, %H)
  util.return %y : !rows
}

util.func private @mlp(%x: !rows, {{ m.ffn_arguments }}) -> !rows {
  {{ m.sizes("%x", "!rows", "rows H") }}
  %T = arith.shrui %rows, %reordered : index
  %up_input = arith.muli %T, %reordered : index
  %input, %up_row = ktiree.call @encode_for(%x, %up_input, %gate_layout, %up_layout)
  %y = ktiree.call @encoded_mlp(%input, %up_row, %H, {{ m.ffn }})
  util.return %y : !rows
}
