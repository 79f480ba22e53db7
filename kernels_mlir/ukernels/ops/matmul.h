// The matmuls. A workgroup multiplies one run of rows by 32 outputs, which is a pair of panels. In a routed
// matmul, a run is some slots of one expert. In a dense one it is consecutive rows, which need no sort.
#pragma once
#include "ops/activate.h"
#include "ops/routing.h"
#include "shared/encode.h"
#include "shared/matmul.h"

// Encodes `x` for two weights, of which the second reads it from row `second_input` on. The rows are encoded
// once if the weights agree in their width, and otherwise twice. The second weight's rows begin at
// `second_row`.
MICROKERNEL(encode, Size T, Size K, const float x[T][K], Size second_input, Size second_row, Size first_width,
            Size second_width, LET(rows, second_row + T - second_input),
            OUT int32_t encoded[rows][ROW_STRIDE(K, max(first_width, second_width))], GRID(row, rows)) {
  const Size width = row < T - second_input ? first_width : second_width;
  const float* values = x[row % T];
  if (width == SUPERBLOCK_WORDS) {
    OUTLINE return encode_superblocks(values, K, encoded[row]);
  }
  ROLLED for (Size at = 0; at < K; at += GROUP)
    encode_group(load_32_within(values + at, K - at, 0), encoded[row], at / GROUP, width);
}

// A workgroup of gate and up has too few outputs for a superblock, so for a rotated down projection it leaves
// floats.
#define HIDDEN_WIDTH(width) choose(width == SUPERBLOCK_WORDS, F32_WORDS, width)

// Turns those floats into superblocks. For any other `width`, it has no workgroups.
MICROKERNEL(encode_in_place, Size T, Size stride, INOUT int32_t encoded[T][stride], Size width,
            GRID(row, T * (width == SUPERBLOCK_WORDS))) {
  const Size columns = stride - ROW_STRIDE(0, F32_WORDS);
  OUTLINE encode_superblocks((const float*)encoded[row], columns, encoded[row]);
}

#ifdef __AMX_TILE__
// Tiles load consecutive rows, so this copies encoded rows into the order of their slots: once for gate and,
// if up's rows are others, again for up. Unless it `is_needed`, it has no workgroups.
MICROKERNEL(gather_rows, Size stride, const int32_t input[][stride], Size S, const int32_t order[S], Size routes,
            Size up_row, Size is_needed, LET(rows, S * (1 + (up_row > 0))), OUT int32_t sorted[rows][stride],
            GRID(row, rows * is_needed)) {
  const Size slot = clamped(order[row % S], S - 1);  // Skipped slots leave the last places unwritten.
  const int32_t* source = input[row / S * up_row + slot / routes];
  ROLLED for (Size at = 0; at < stride; at += 16)
    *(i32x16*)&sorted[row][at] = *(const i32x16*)(source + at);
}
#endif

// A packed weight, with any bias. `possible_layouts` has a bit for each layout that the module can meet.
typedef struct {
  Panels first;
  Size experts, pairs, layout, possible_layouts, is_last_of_run;
  const float* bias;  // [experts][bias_width], or null.
  Size bias_width, shards;
} Weight;

// The parameters of every matmul: its encoded rows, and what it needs to choose its code and its prefetching.
#define MATMUL \
  Size T, Size stride, const int32_t input[T][stride], MODULE_CONSTANT(possible_layouts), LAST_OF_RUN(is_last_of_run)
// The parameters of a weight's bias, which is not read unless `is_biased`.
#define BIAS(w) Size w##_bias_width, const float w##_bias[][w##_bias_width]
// The `Weight` that a matmul takes as `WEIGHT(w)`, without and with its `BIAS(w)` and the `shards` of a stack.
#define OWN_WEIGHT(w, ...)                                                                                    \
  (Weight) {                                                                                                  \
    {***w##_codes, ***w##_scales, w##_steps, w##_fields, w##_steps}, w##_experts, w##_panels / 2, w##_layout, \
        possible_layouts, is_last_of_run, __VA_ARGS__                                                         \
  }
#define OWN_BIASED_WEIGHT(w) OWN_WEIGHT(w, is_biased ? *w##_bias : 0, w##_bias_width, shards)

// The parameters of a routed matmul. Its grid has a workgroup for each pair of panels of `w` and each run.
#define ROUTED(w)                                                                                          \
  Size S, const int32_t order[S], Size R, const int32_t runs[R][3], WEIGHT(w), GRID(pair, w##_panels / 2), \
      GRID(own_run, R)
// The grid of a dense matmul. Its runs are about equal, and fill whole tiles.
#define DENSE(rows, pairs)                                                                           \
  LET(each, round_up(ceil_div(rows, ceil_div(rows, LONGEST_RUN)), 8)), LET(R, ceil_div(rows, each)), \
      GRID(own_pair, pairs), GRID(own_run, R)

typedef struct {
  _Alignas(CACHE_LINE) float rows[LONGEST_RUN][COLUMNS];
} Products;

// Multiplies `length` rows by one pair of panels of an expert, and adds its bias.
INLINE void multiply_run(Weight w, Size expert, Size pair, Rows x, Size length, Products* products) {
  Panels panels = w.first;
  const Size place = place_in_stack(w.experts, w.pairs, w.shards, expert, pair);
  panels.codes += place * COLUMNS * panels.steps, panels.scales += place * COLUMNS * panels.fields;
  panels.end = w.is_last_of_run ? (uintptr_t)(panels.codes + PANEL * (panels.steps + panels.depth)) : UINTPTR_MAX;
  multiply_panels(w.layout, w.possible_layouts, panels, x, length, *products->rows);
  if (!w.bias) return;
  const f32x32 bias = load_32_within(w.bias + expert * w.bias_width + pair * COLUMNS, w.bias_width - pair * COLUMNS, 0);
  ROLLED for (Size i = 0; i < length; ++i)
    store_32(products->rows[i], load_32(products->rows[i]) + bias);
}

INLINE void prefetch_for_writing(float* columns) {
  __builtin_prefetch(columns, 1, 2), __builtin_prefetch(columns + PANEL, 1, 2);
}

// Returns a run of a dense matmul, and lists its rows in `sources`.
INLINE Run consecutive_rows(Size run, Size each, Size total, int32_t* sources) {
  const Run rows = {0, run * each, min(total - run * each, each)};
  ROLLED for (int i = 0; i < rows.length; ++i)
    sources[i] = rows.first + i;
  return rows;
}

// y[slot] = input[its place in the order] * w[its expert]^T
MICROKERNEL(project, MATMUL, ROUTED(w), Size N, BIAS(w), bool is_biased, Size shards, OUT float y[S][N]) {
  const Run run = *(const Run*)runs[own_run];
  const int32_t* slots = order + run.first;
  const Size column = pair * COLUMNS;
  int32_t sources[LONGEST_RUN];
  ROLLED for (int i = 0; i < run.length; ++i)
    sources[i] = run.first + i, prefetch_for_writing(&y[slots[i]][column]);
  Products products;
  multiply_run(OWN_BIASED_WEIGHT(w), run.expert, pair, (Rows){*input, sources, stride}, run.length, &products);
  ROLLED for (int i = 0; i < run.length; ++i)
    store_32_within(&y[slots[i]][column], N - column, load_32(products.rows[i]));
}

// The parameters of gate and up that follow gate's weight. Up reads the input from `up_row` on. `width` is down's.
#define GATING(rows)                                                                                  \
  WEIGHT(up), Size up_row, ACTIVATION, BIAS(gate), BIAS(up), bool is_biased, Size shards, Size width, \
      LET(hidden_stride, ROW_STRIDE(gate_panels* PANEL, HIDDEN_WIDTH(width))), OUT int32_t hidden[rows][hidden_stride]
// The `Gating` of a microkernel that has those parameters.
#define OWN_GATING                                                                                  \
  (Gating) {                                                                                        \
    OWN_BIASED_WEIGHT(gate), OWN_BIASED_WEIGHT(up), OWN_ACTIVATION, up_row, *hidden, hidden_stride, \
        HIDDEN_WIDTH(width)                                                                         \
  }

typedef struct {
  Weight gate, up;
  Activation activation;
  Size up_row;
  int32_t* hidden;
  Size hidden_stride, hidden_width;
} Gating;

// Multiplies a run by one pair of panels of gate and of up, and encodes the activation as that group of the hidden
// rows.
INLINE void multiply_gate_and_up(Gating g, Run run, Size pair, Rows x) {
  Products gates, ups;
  multiply_run(g.gate, run.expert, pair, x, run.length, &gates);
  multiply_run(g.up, run.expert, pair, from_word(x, g.up_row * x.stride), g.activation.gated * run.length, &ups);
  ROLLED for (int i = 0; i < run.length; ++i) {
    float *gate = gates.rows[i], *up = ups.rows[i];
    ROLLED for (int at = 0; at < COLUMNS; at += 16) {
      store_16(gate + at, activated(g.activation, load_16(gate + at), load_16(up + at), pair * COLUMNS + at));
    }
    encode_group(load_32(gate), g.hidden + (run.first + i) * g.hidden_stride, pair, g.hidden_width);
  }
}

// Gives a row for each place in the order. The input has a row for each `routes` slots. If that is 0, `sorted` is read
// instead, which has a row for each place.
MICROKERNEL(gate_up, MATMUL, const int32_t sorted[][stride], Size routes, ROUTED(gate), GATING(S)) {
  const Run run = *(const Run*)runs[own_run];
  int32_t sources[LONGEST_RUN];
  ROLLED for (int i = 0; i < run.length; ++i)
    sources[i] = routes ? order[run.first + i] / (uint32_t)routes : run.first + i;
  multiply_gate_and_up(OWN_GATING, run, pair, (Rows){routes ? *input : *sorted, sources, stride});
}

MICROKERNEL(dense_gate_up, MATMUL, WEIGHT(gate), GATING(T - up_row), DENSE(T - up_row, gate_panels / 2)) {
  int32_t sources[LONGEST_RUN];
  const Run run = consecutive_rows(own_run, each, T - up_row, sources);
  multiply_gate_and_up(OWN_GATING, run, own_pair, (Rows){*input, sources, stride});
}

// The parameters of a dense matmul that cuts each row into `parts` of `part_inputs`, and gives each part's product
// `pitch` columns. With several parts, both are whole groups.
#define IN_PARTS \
  MATMUL, Size input_width, WEIGHT(w), Size parts, Size part_inputs, Size pitch, DENSE(T, w_panels / 2 * parts)

// A part meets its own matrix of a stack or, of a single f32 matrix, its own slice of the inputs.
INLINE void multiply_part(Weight w, Size parts, Size part, Size part_inputs, Size pair, Rows x, Size input_width,
                          Size length, Products* products) {
  const bool is_sliced = parts > w.experts;
  if (is_sliced) {
    w.first.codes += part * part_inputs * PANEL;
    w.first.depth = min(part_inputs, w.first.steps - part * part_inputs);
  }
  const Rows own = from_word(x, part * ceil_div(part_inputs, GROUP) * GROUP_PITCH(input_width));
  multiply_run(w, is_sliced ? 0 : part, pair, own, length, products);
}

MICROKERNEL(multiply, IN_PARTS, OUT float y[T][parts * pitch]) {
  const Weight w = OWN_WEIGHT(w);
  // Workgroups follow the order of the weights, in which a pair's slices are neighbours.
  const bool is_sliced = parts > w.experts;
  const Size part = is_sliced ? own_pair % parts : own_pair / w.pairs;
  const Size pair = is_sliced ? own_pair / parts : own_pair % w.pairs, column = part * pitch + pair * COLUMNS;
  int32_t sources[LONGEST_RUN];
  const Run run = consecutive_rows(own_run, each, T, sources);
  ROLLED for (int i = 0; i < run.length; ++i)
    prefetch_for_writing(&y[run.first + i][column]);
  Products products;
  multiply_part(w, parts, part, part_inputs, pair, (Rows){*input, sources, stride}, input_width, run.length, &products);
  ROLLED for (int i = 0; i < run.length; ++i)
    store_32_within(&y[run.first + i][column], parts * pitch - column, load_32(products.rows[i]));
}

// Gives only the listed groups of 32 outputs, of the `N` that a weight has. Its padding gives -infinity.
MICROKERNEL(multiply_groups, MATMUL, WEIGHT(w), Size N, Size G, const int64_t groups[G], DENSE(T, G),
            OUT float y[T][G * 2 * PANEL]) {
  const Weight w = OWN_WEIGHT(w);
  const Size pair = clamped(groups[own_pair], w.pairs - 1);
  int32_t sources[LONGEST_RUN];
  const Run run = consecutive_rows(own_run, each, T, sources);
  Products products;
  multiply_run(w, 0, pair, (Rows){*input, sources, stride}, run.length, &products);
  ROLLED for (int i = 0; i < run.length; ++i)
    store_32(&y[run.first + i][own_pair * COLUMNS], load_32_within(products.rows[i], N - pair * COLUMNS, -INFINITY));
}

// For a `pitch` of exactly a matrix's outputs.
MICROKERNEL(multiply_and_encode, IN_PARTS, Size width, OUT int32_t encoded[T][ROW_STRIDE(parts * pitch, width)]) {
  const Weight w = OWN_WEIGHT(w);
  int32_t sources[LONGEST_RUN];
  const Run run = consecutive_rows(own_run, each, T, sources);
  Products products;
  multiply_part(w, parts, own_pair / w.pairs, part_inputs, own_pair % w.pairs, (Rows){*input, sources, stride},
                input_width, run.length, &products);
  ROLLED for (int i = 0; i < run.length; ++i)
    encode_group(load_32(products.rows[i]), encoded[run.first + i], own_pair, width);
}
