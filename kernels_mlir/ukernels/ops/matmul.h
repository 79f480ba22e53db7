// The matmuls. A workgroup multiplies one run of rows by 32 outputs, which is a pair of panels. In a routed
// matmul, a run is some slots of one expert. In a dense one it is consecutive rows, which need no sort.
#pragma once
#include "ops/activate.h"
#include "ops/routing.h"
#include "shared/encode.h"
#include "shared/matmul.h"
#include "shared/shards.h"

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
            GRID(row, T*(width == SUPERBLOCK_WORDS))) {
  const Size columns = stride - ROW_STRIDE(0, F32_WORDS);
  OUTLINE encode_superblocks((const float*)encoded[row], columns, encoded[row]);
}

#ifdef __AMX_TILE__
// Tiles load consecutive rows, so this copies encoded rows into the order of their slots: once for gate and,
// if up's rows are others, again for up.
MICROKERNEL(gather_rows, Size stride, const int32_t input[][stride], Size S, const int32_t order[S],
            Size routes, Size up_row, LET(rows, S * (1 + (up_row > 0))), OUT int32_t sorted[rows][stride],
            GRID(row, rows)) {
  const Size slot = clamped(order[row % S], S - 1);  // Skipped slots leave the last places unwritten.
  const int32_t* source = input[row / S * up_row + slot / routes];
  ROLLED for (Size at = 0; at < stride; at += 16) * (i32x16*)&sorted[row][at] = *(const i32x16*)(source + at);
}
#endif

// The parameters of every matmul: its encoded rows, and a bit for each layout that the module can meet.
#define MATMUL Size stride, const int32_t input[][stride], MODULE_CONSTANT(possible_layouts), WORKER(worker)
// The parameters of a routed matmul. Its grid has a workgroup for each pair of panels of `w` and each run.
#define ROUTED(w)                                                              \
  Size S, const int32_t order[S], Size R, const int32_t runs[R][3], WEIGHT(w), \
      GRID(own_pair, w##_panels / 2), GRID(own_run, R)
// The same for a dense one, of `T` rows. Its runs are about equal, and fill whole tiles.
#define DENSE(pairs)                                                                        \
  LET(each, round_up(ceil_div(T, ceil_div(T, LONGEST_RUN)), 8)), LET(R, ceil_div(T, each)), \
      GRID(own_pair, pairs), GRID(own_run, R)
// The parameters of a weight's bias, which is not read unless `is_biased`.
#define BIAS(w) Size w##_bias_width, const float w##_bias[][w##_bias_width]

// A pair of panels of the weight `w`, in the body of a microkernel that takes it.
#define PANELS_OF(w, expert, pair)                                                                    \
  (Panels) {                                                                                          \
    *w##_codes[expert][2 * (pair)], *w##_scales[expert][2 * (pair)], w##_steps, w##_fields, w##_steps \
  }

typedef float Products[LONGEST_RUN][COLUMNS];

INLINE void add_bias(Products products, Size length, const float* bias, Size width, Size column) {
  const f32x32 offsets = load_32_within(bias + column, width - column, 0);
  ROLLED for (Size i = 0; i < length; ++i) store_32(products[i], load_32(products[i]) + offsets);
}

INLINE void prefetch_for_writing(float* columns) {
  __builtin_prefetch(columns, 1, 2), __builtin_prefetch(columns + PANEL, 1, 2);
}

INLINE Run consecutive_rows(Size run, Size each, Size T, int32_t* sources) {
  const Run rows = {0, run * each, min(T - run * each, each)};
  ROLLED for (int i = 0; i < rows.length; ++i) sources[i] = rows.first + i;
  return rows;
}

// y[slot] = input[its place in the order] * w[its expert]^T
MICROKERNEL(project, MATMUL, ROUTED(w), Size N, BIAS(w), bool is_biased, OUT float y[S][N]) {
  const Piece piece = claim_column(w_codes, own_pair, w_panels / 2, own_run, R, worker);
  const Run run = *(const Run*)runs[piece.y];
  const Size column = piece.x * COLUMNS;
  int32_t sources[LONGEST_RUN];
  ROLLED for (int i = 0; i < run.length; ++i) sources[i] = run.first + i,
                                              prefetch_for_writing(&y[order[run.first + i]][column]);
  _Alignas(CACHE_LINE) Products products;
  multiply_panels(w_layout, possible_layouts, PANELS_OF(w, run.expert, piece.x),
                  (Rows){*input, sources, stride}, run.length, *products);
  if (is_biased) add_bias(products, run.length, w_bias[run.expert], w_bias_width, column);
  ROLLED for (int i = 0; i < run.length; ++i)
      store_32_within(&y[order[run.first + i]][column], N - column, load_32(products[i]));
}

// The parameters of gate and up, after those of gate. Up reads the input from `up_row` on. `width` is down's.
#define GATING(rows)                                                                     \
  WEIGHT(up), Size up_row, ACTIVATION, BIAS(gate), BIAS(up), bool is_biased, Size width, \
      OUT int32_t hidden[rows][ROW_STRIDE(gate_panels * PANEL, HIDDEN_WIDTH(width))]

// The body of a microkernel with those parameters. It encodes the activation of a run's rows as one group of
// `hidden`.
#define MULTIPLY_GATE_AND_UP(run, sources, pair)                                                       \
  _Alignas(CACHE_LINE) Products gates, ups;                                                            \
  multiply_panels(gate_layout, possible_layouts, PANELS_OF(gate, run.expert, pair),                    \
                  (Rows){input[0], sources, stride}, run.length, *gates);                              \
  multiply_panels(up_layout, possible_layouts, PANELS_OF(up, run.expert, pair),                        \
                  (Rows){input[up_row], sources, stride}, gated* run.length, *ups);                    \
  if (is_biased) add_bias(gates, run.length, gate_bias[run.expert], gate_bias_width, pair* COLUMNS);   \
  if (is_biased) add_bias(ups, gated* run.length, up_bias[run.expert], up_bias_width, pair* COLUMNS);  \
  ROLLED for (int i = 0; i < run.length; ++i) {                                                        \
    encode_group(activated_group(OWN_ACTIVATION, gates[i], ups[i], pair), hidden[run.first + i], pair, \
                 HIDDEN_WIDTH(width));                                                                 \
  }

INLINE f32x32 activated_group(Activation activation, float* gate, const float* up, Size group) {
  ROLLED for (int at = 0; at < GROUP; at += 16)
      store_16(gate + at, activated(activation, load_16(gate + at), load_16(up + at), group * GROUP + at));
  return load_32(gate);
}

// Gives a row for each place in the order. The input has a row for each `routes` slots or, if that is 0, for
// each place.
MICROKERNEL(gate_up, MATMUL, Size routes, ROUTED(gate), GATING(S)) {
  const Piece piece = claim_column(gate_codes, own_pair, gate_panels / 2, own_run, R, worker);
  const Run run = *(const Run*)runs[piece.y];
  int32_t sources[LONGEST_RUN];
  ROLLED for (int i = 0; i < run.length; ++i) sources[i] =
      routes ? order[run.first + i] / (uint32_t)routes : run.first + i;
  MULTIPLY_GATE_AND_UP(run, sources, piece.x);
}

MICROKERNEL(dense_gate_up, MATMUL, Size T, WEIGHT(gate), GATING(T), DENSE(gate_panels / 2)) {
  const Piece piece = claim_column(gate_codes, own_pair, gate_panels / 2, own_run, R, worker);
  int32_t sources[LONGEST_RUN];
  const Run run = consecutive_rows(piece.y, each, T, sources);
  MULTIPLY_GATE_AND_UP(run, sources, piece.x);
}

// The parameters of a dense matmul that cuts each row into `parts` of `part_inputs`, and gives each part's
// product `pitch` columns. With several parts, both are whole groups. A part meets its own matrix of a stack
// or, of a single f32 matrix, its own slice of the inputs.
#define IN_PARTS                                                                                \
  Size T, Size stride, const int32_t input[T][stride], Size input_width, WEIGHT(w), Size parts, \
      Size part_inputs, Size pitch, MODULE_CONSTANT(possible_layouts), WORKER(worker),          \
      DENSE(w_panels / 2 * parts)

// The start of the body of a microkernel with those parameters. It defines the workgroup's `run` and first
// `column`.
#define CLAIM_PART(run, column)                                                                            \
  const Piece piece = claim_column(w_codes, own_pair, w_panels / 2 * parts, own_run, R, worker);           \
  const Size part = piece.x / (w_panels / 2), pair = piece.x % (w_panels / 2),                             \
             column = part * pitch + pair * COLUMNS;                                                       \
  int32_t sources[LONGEST_RUN];                                                                            \
  const Run run = consecutive_rows(piece.y, each, T, sources);                                             \
  const Rows rows = {*input + part * ceil_div(part_inputs, GROUP) * GROUP_PITCH(input_width), sources,     \
                     stride};                                                                              \
  const Panels panels = parts > w_experts ? sliced(PANELS_OF(w, 0, pair), part * part_inputs, part_inputs) \
                                          : PANELS_OF(w, part, pair)

INLINE Panels sliced(Panels w, Size first_step, Size steps) {
  w.codes += first_step * PANEL, w.depth = min(steps, w.steps - first_step);
  return w;
}

MICROKERNEL(multiply, IN_PARTS, OUT float y[T][parts * pitch]) {
  CLAIM_PART(run, column);
  ROLLED for (int i = 0; i < run.length; ++i) prefetch_for_writing(&y[run.first + i][column]);
  _Alignas(CACHE_LINE) Products products;
  multiply_panels(w_layout, possible_layouts, panels, rows, run.length, *products);
  ROLLED for (int i = 0; i < run.length; ++i)
      store_32_within(&y[run.first + i][column], parts * pitch - column, load_32(products[i]));
}

MICROKERNEL(multiply_and_encode, IN_PARTS, Size width,
            OUT int32_t encoded[T][ROW_STRIDE(parts * w_panels * PANEL, width)]) {
  CLAIM_PART(run, column);
  _Alignas(CACHE_LINE) Products products;
  multiply_panels(w_layout, possible_layouts, panels, rows, run.length, *products);
  ROLLED for (int i = 0; i < run.length; ++i)
      encode_group(load_32(products[i]), encoded[run.first + i], column / GROUP, width);
}
