{% import "common/macros.mlir" as m %}
{% import "tiled/macros.mlir" as t %}
// A residual of N streams, which follow each other in a token's row. Each has H channels, in whole groups.
{% set rows, vector = "memref<?x?xf32>", "vector<32xf32>" %}

util.func private @repeat_streams(%x: !rows, %N: index) -> !heads {
  {{ m.sizes("%x", "!rows", "T H") }}
  %empty = tensor.empty(%T, %N, %H) : !heads
  %y = linalg.broadcast ins(%x : !rows) outs(%empty : !heads) dimensions = [1]
  util.return %y : !heads
}

// Each stream gets its share of an update.
util.func private @add_to_streams(%x: !heads, %update: !rows, %shares: !rows) -> !heads {
  {{ m.sizes("%x", "!heads", "T N H") }}
  %empty = tensor.empty(%T, %N, %H) : !heads
  %y = linalg.generic {{ loops("tnh,th,tn->tnh") }} ins(%x, %update, %shares : !heads, !rows, !rows) outs(%empty : !heads) {
  ^bb0(%old: f32, %new: f32, %share: f32, %unused: f32):
    %sum = math.fma %new, %share, %old : f32
    linalg.yield %sum : f32
  } -> !heads
  util.return %y : !heads
}

stream.executable private @mixing_streams {
  {{ t.export("mix_streams") }}
  builtin.module {
    // A workgroup takes 512 channels of a token.
    func.func @mix_streams(%x_binding: !stream.binding, %weights_binding: !stream.binding, %T: index, %N: index, %J: index, %H: index,
        %y_binding: !stream.binding) {
      {{ m.indices(0, 1, 32, 512) }}
      {{ t.bind("x", "memref<?x?x?xf32>", "%T, %N, %H") }}
      {{ t.bind("weights", "memref<?x?x?xf32>", "%T, %N, %J") }}
      {{ t.bind("y", "memref<?x?x?xf32>", "%T, %J, %H") }}
      %part = stream.dispatch.workgroup.id[0] : index
      %token = stream.dispatch.workgroup.id[1] : index
      {{ t.share_of("%first", "%end", "%part", "%c512", "%H") }}
      %zeros = arith.constant dense<0.0> : {{ vector }}
      scf.for %j = %c0 to %J step %c1 {
        scf.for %channel = %first to %end step %c32 {
          %sum = scf.for %i = %c0 to %N step %c1 iter_args(%so_far = %zeros) -> {{ vector }} {
            %weight = memref.load %weights[%token, %i, %j] : memref<?x?x?xf32>
            %factors = vector.broadcast %weight : f32 to {{ vector }}
            %some = vector.load %x[%token, %i, %channel] : memref<?x?x?xf32>, {{ vector }}
            %next = vector.fma %some, %factors, %so_far : {{ vector }}
            scf.yield %next : {{ vector }}
          }
          vector.store %sum, %y[%token, %j, %channel] : memref<?x?x?xf32>, {{ vector }}
        }
      }
      return
    }
  }
}

// J weighted sums of the streams, by %weights [T, N * J].
util.func private @mix_streams(%x: !rows, %weights: !rows, %N: index) -> !rows {
  {{ m.indices(512) }}
  {{ m.sizes("%x", "!rows", "T columns") }}
  {{ m.sizes("%weights", "!rows", "weight_rows weight_count") }}
  %H = arith.divui %columns, %N : index
  %J = arith.divui %weight_count, %N : index
  %outputs = arith.muli %J, %H : index
  %parts = arith.ceildivui %H, %c512 : index
  %y = flow.dispatch @mixing_streams::@mix_streams[%parts, %T](%x, %weights, %T, %N, %J, %H)
      : (!rows{%T, %columns}, !rows{%weight_rows, %weight_count}{{ ", index" * 4 }}) -> !rows{%T, %outputs}
  util.return %y : !rows
}

stream.executable private @hyper_connections {
  {{ t.export("project_streams") }}
  {{ t.export("weigh_streams") }}
  builtin.module {
    // Each stream's part of J products with a matrix, and then its sum of squares. A matmul of so few outputs would keep one core busy.
    // A workgroup takes one of these for 16 tokens.
    func.func @project_streams(%x_binding: !stream.binding, %matrix_binding: !stream.binding, %T: index, %N: index, %J: index, %H: index,
        %products_binding: !stream.binding) {
      {{ m.indices(0, 1, 16, 32) }}
      %sums = arith.addi %J, %c1 : index
      {{ t.bind("x", "memref<?x?x?xf32>", "%T, %N, %H") }}
      {{ t.bind("matrix", "memref<?x?x?xf32>", "%J, %N, %H") }}
      {{ t.bind("products", "memref<?x?x?xf32>", "%T, %sums, %N") }}
      %workgroup = stream.dispatch.workgroup.id[0] : index
      %chunk = stream.dispatch.workgroup.id[1] : index
      %stream = arith.divui %workgroup, %sums : index
      %j = arith.remui %workgroup, %sums : index
      %is_square = arith.cmpi eq, %j, %J : index
      %zeros = arith.constant dense<0.0> : {{ vector }}
      {{ t.share_of("%first_token", "%end_token", "%chunk", "%c16", "%T") }}
      scf.for %token = %first_token to %end_token step %c1 {
        %terms = scf.if %is_square -> {{ vector }} {
{% for other in ["%x[%token", "%matrix[%j"] %}
          %sum = scf.for %channel = %c0 to %H step %c32 iter_args(%so_far = %zeros) -> {{ vector }} {
            %some = vector.load %x[%token, %stream, %channel] : memref<?x?x?xf32>, {{ vector }}
            %factors = vector.load {{ other }}, %stream, %channel] : memref<?x?x?xf32>, {{ vector }}
            %next = vector.fma %some, %factors, %so_far : {{ vector }}
            scf.yield %next : {{ vector }}
          }
          scf.yield %sum : {{ vector }}
        } {{ "else {" if loop.first }}
{% endfor %}
        {{ m.folded("%product", "%terms", 32) }}
        memref.store %product, %products[%token, %j, %stream] : memref<?x?x?xf32>
      }
      return
    }

{# Defines `name` as the token's product `j`, over all streams. #}
{% macro product(name, j) %}
        {{ name }} = scf.for %stream = %c0 to %N step %c1 iter_args(%so_far = %zero) -> f32 {
          %part = memref.load %products[%token, {{ j }}, %stream] : memref<?x?x?xf32>
          %next = arith.addf %so_far, %part : f32
          scf.yield %next : f32
        }
{% endmacro %}
{% macro logit(name, j) %}
        {{ product(name ~ "_product", j) }}
        {{ name }}_base = memref.load %bases[{{ j }}] : memref<?xf32>
        {{ name }} = math.fma {{ name }}_product, %factor, {{ name }}_base : f32
{% endmacro %}
{# Divides each row or column of the mixing matrix by its sum plus `padding`, and adds `floor`. `entry` names the %member of a %line. #}
{% macro normalize(entry, padding, floor) %}
        scf.for %line = %c0 to %N step %c1 {
          %total = scf.for %member = %c0 to %N step %c1 iter_args(%so_far = {{ padding }}) -> f32 {
            %weight = memref.load %mixing[%token, {{ entry }}] : memref<?x?x?xf32>
            %next = arith.addf %so_far, %weight : f32
            scf.yield %next : f32
          }
          scf.for %member = %c0 to %N step %c1 {
            %weight = memref.load %mixing[%token, {{ entry }}] : memref<?x?x?xf32>
            %share = arith.divf %weight, %total : f32
            %raised = arith.addf %share, {{ floor }} : f32
            memref.store %raised, %mixing[%token, {{ entry }}] : memref<?x?x?xf32>
          }
        }
{% endmacro %}
    func.func @weigh_streams(%products_binding: !stream.binding, %bases_binding: !stream.binding, %T: index, %N: index, %J: index,
        %columns: index, %rounds: index, %epsilon: f32, %least: f32,
        %inputs_binding: !stream.binding, %shares_binding: !stream.binding, %mixing_binding: !stream.binding) {
      {{ m.indices(0, 1, 2) }}
      %sums = arith.addi %J, %c1 : index
      {{ t.bind("products", "memref<?x?x?xf32>", "%T, %sums, %N") }}
      {{ t.bind("bases", "memref<?xf32>", "%J") }}
      {{ t.bind("inputs", rows, "%T, %N") }}
      {{ t.bind("shares", rows, "%T, %N") }}
      {{ t.bind("mixing", "memref<?x?x?xf32>", "%T, %N, %N") }}
      %token = stream.dispatch.workgroup.id[0] : index
      %zero = arith.constant 0.0 : f32
      %lowest = arith.constant 0xFF800000 : f32
      {{ product("%squares", "%J") }}
      {{ m.inverse_rms("%factor", "%squares", "%columns") }}
      scf.for %i = %c0 to %N step %c1 {
        {{ logit("%input_logit", "%i") }}
        %opening = ktiree.elementwise @sigmoid(%input_logit) : f32
        %input = arith.addf %opening, %least : f32
        memref.store %input, %inputs[%token, %i] : {{ rows }}
        %share_at = arith.addi %N, %i : index
        {{ logit("%share_logit", "%share_at") }}
        %half = ktiree.elementwise @sigmoid(%share_logit) : f32
        %share = arith.addf %half, %half : f32
        memref.store %share, %shares[%token, %i] : {{ rows }}
        %earlier_rows = arith.addi %i, %c2 : index
        %row_start = arith.muli %earlier_rows, %N : index
        %peak = scf.for %j = %c0 to %N step %c1 iter_args(%highest = %lowest) -> f32 {
          %at = arith.addi %row_start, %j : index
          {{ logit("%mixing_logit", "%at") }}
          memref.store %mixing_logit, %mixing[%token, %i, %j] : memref<?x?x?xf32>
          {{ m.bounded("%higher", "%highest", "olt", "%mixing_logit", "f32") }}
          scf.yield %higher : f32
        }
        scf.for %j = %c0 to %N step %c1 {
          %mixing_logit = memref.load %mixing[%token, %i, %j] : memref<?x?x?xf32>
          %gap = arith.subf %mixing_logit, %peak : f32
          %weight = math.exp %gap : f32
          memref.store %weight, %mixing[%token, %i, %j] : memref<?x?x?xf32>
        }
      }
      {{ normalize("%line, %member", "%zero", "%least") }}
      {{ normalize("%member, %line", "%least", "%zero") }}
      scf.for %round = %c1 to %rounds step %c1 {
        {{ normalize("%line, %member", "%least", "%zero") }}
        {{ normalize("%member, %line", "%least", "%zero") }}
      }
      return
    }
  }
}

// From a %matrix [2N + N^2, N * H] on the normalized residual, and its %bases: the streams' weights in a layer's input, their shares
// of its result, and the weights by which they are mixed. Sinkhorn's %rounds make the rows and the columns of those add up to 1.
util.func private @weigh_streams(%x: !rows, %matrix: !vector, %bases: !vector, %N: index, %rounds: index, %epsilon: f32, %least: f32)
    -> (!rows, !rows, !rows) {
  {{ m.indices(1, 16) }}
  {{ m.sizes("%x", "!rows", "T columns") }}
  {{ m.sizes("%matrix", "!vector", "matrix_size") }}
  {{ m.sizes("%bases", "!vector", "J") }}
  %H = arith.divui %columns, %N : index
  %sums = arith.addi %J, %c1 : index
  %parts = arith.muli %sums, %N : index
  %chunks = arith.ceildivui %T, %c16 : index
  %pairs = arith.muli %N, %N : index
  %products = flow.dispatch @hyper_connections::@project_streams[%parts, %chunks](%x, %matrix, %T, %N, %J, %H)
      : (!rows{%T, %columns}, !vector{%matrix_size}{{ ", index" * 4 }}) -> !rows{%T, %parts}
  %inputs, %shares, %mixing = flow.dispatch @hyper_connections::@weigh_streams[%T, %c1](%products, %bases, %T, %N, %J, %columns, %rounds,
      %epsilon, %least) : (!rows{%T, %parts}, !vector{%J}{{ ", index" * 5 }}, f32, f32) -> (!rows{%T, %N}, !rows{%T, %N}, !rows{%T, %pairs})
  util.return %inputs, %shares, %mixing : !rows, !rows, !rows
}
