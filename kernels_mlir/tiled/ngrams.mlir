{% import "common/macros.mlir" as m %}
{% import "common/recurrence.mlir" as recurrence %}
{% import "tiled/macros.mlir" as t %}
// N-gram embeddings. The state lists the last tokens, latest first, each as a float of its id plus 1.
// A zero stands for the end token, which is taken for all before the start, and before the last end token.
stream.executable private @hashing {
  {{ t.export("hash_ngrams") }}
  builtin.module {
    func.func @hash_ngrams({{ recurrence.parameters }}, %tokens_binding: !stream.binding, %multipliers_binding: !stream.binding,
        %sizes_binding: !stream.binding, %first_rows_binding: !stream.binding, %T: index, %longest: index, %heads: index, %end: index,
        %rows_binding: !stream.binding) {
      {{ m.indices(0, 1) }}
      {{ recurrence.bind() }}
{% for name, size in [("tokens", "%T"), ("multipliers", "%longest"), ("sizes", "%heads"), ("first_rows", "%heads")] %}
      {{ t.bind(name, "memref<?xi64>", size) }}
{% endfor %}
      {{ t.bind("rows", "memref<?x?xi64>", "%T, %heads") }}
      %kept = arith.subi %longest, %c1 : index
      %heads_each = arith.divui %heads, %kept : index
      %end_id = arith.index_cast %end : index to i64
      %one = arith.constant 1 : i64
      %none = arith.constant 0.0 : f32
      scf.for %token = %first_token to %end_token step %c1 {
        {{ recurrence.find_slots() }}
        %id = memref.load %tokens[%token] : memref<?xi64>
        %is_end = arith.cmpi eq, %id, %end_id : i64
        %first_multiplier = memref.load %multipliers[%c0] : memref<?xi64>
        %own_hash = arith.muli %id, %first_multiplier : i64
        %raised = arith.addi %id, %one : i64
        %own_entry = arith.sitofp %raised : i64 to f32
        %longest_hash, %dropped = scf.for %age = %c0 to %kept step %c1 iter_args(%shorter = %own_hash, %later = %own_entry) -> (i64, f32) {
          %at = arith.addi %offset, %age : index
          %entry = memref.load %states[%old, %at] : {{ recurrence.pool }}
          %remembered = arith.select %is_end, %none, %later : f32
          memref.store %remembered, %states[%new, %at] : {{ recurrence.pool }}
          %is_none = arith.cmpf oeq, %entry, %none : f32
          %whole = arith.fptosi %entry : f32 to i64
          %lowered = arith.subi %whole, %one : i64
          %earlier = arith.select %is_none, %end_id, %lowered : i64
          %length = arith.addi %age, %c1 : index
          %multiplier = memref.load %multipliers[%length] : memref<?xi64>
          %term = arith.muli %earlier, %multiplier : i64
          %hash = arith.xori %shorter, %term : i64
          {{ t.share_of("%first_head", "%end_head", "%age", "%heads_each", "%heads") }}
          scf.for %head = %first_head to %end_head step %c1 {
            %given_size = memref.load %sizes[%head] : memref<?xi64>
            %size = arith.maxui %given_size, %one : i64
            %first_row = memref.load %first_rows[%head] : memref<?xi64>
            %place = arith.remui %hash, %size : i64
            %row = arith.addi %first_row, %place : i64
            memref.store %row, %rows[%token, %head] : memref<?x?xi64>
          }
          scf.yield %hash, %entry : i64, f32
        }
      }
      return
    }
  }
}

// The table's row for each token and head. The heads are shared out among the n-grams, from 2 tokens to as many as there are %multipliers.
util.func private @hash_ngrams({{ recurrence.arguments }}, %tokens: !integers, %multipliers: !integers, %sizes: !integers,
    %first_rows: !integers, %end: index) -> (!rows, !integers) {
  {{ m.indices(1) }}
  {{ recurrence.sizes() }}
  {{ m.sizes("%tokens", "!integers", "T") }}
  {{ m.sizes("%multipliers", "!integers", "longest") }}
  {{ m.sizes("%sizes", "!integers", "heads") }}
  {{ m.sizes("%first_rows", "!integers", "first_count") }}
  %count = arith.muli %T, %heads : index
  %updated, %rows = flow.dispatch @hashing::@hash_ngrams[%c1, %B]({{ recurrence.operands }}, %tokens, %multipliers, %sizes, %first_rows,
      %T, %longest, %heads, %end)
      : ({{ recurrence.operand_types }}, !integers{%T}, !integers{%longest}, !integers{%heads}, !integers{%first_count}{{ ", index" * 4 }})
      -> ({{ recurrence.result }}, !integers{%count})
  util.return %updated, %rows : !rows, !integers
}

// The share of an n-gram's value that each stream takes, by how well its query matches its key.
util.func private @ngram_shares(%queries: !heads, %keys: !heads, %scale: f32) -> !rows {
  {{ m.sizes("%queries", "!heads", "T N") }}
  {{ m.filled("%zeros", "0.0", "f32", "!rows", "%T, %N") }}
  %dots = linalg.generic {{ loops("tnh,tnh->tn") }} ins(%queries, %keys : !heads, !heads) outs(%zeros : !rows) {
  ^bb0(%query: f32, %key: f32, %sum: f32):
    %next = math.fma %query, %key, %sum : f32
    linalg.yield %next : f32
  } -> !rows
  %shares = linalg.map ins(%dots : !rows) outs(%zeros_empty : !rows) (%dot: f32, %unused: f32) {
    %score = arith.mulf %dot, %scale : f32
    %share = ktiree.elementwise @sigmoid_of_root(%score) : f32
    linalg.yield %share : f32
  }
  util.return %shares : !rows
}
