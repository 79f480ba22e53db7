// Hyper-connections, which mix a residual of `N` streams of `H` channels in whole groups.
#pragma once
#include "shared/rms.h"

// Gives `J` weighted sums of the streams, by `weights` [N][J]. In linalg, this takes five times as long.
MICROKERNEL(mix_streams, Size T, Size columns, const float x[T][columns], Size weight_count,
            const float weights[T][weight_count], Size N, LET(H, columns / N), LET(J, weight_count / N),
            OUT float y[T][J * H], GRID(part, ceil_div(H, 512)), GRID(token, T)) {
  ROLLED for (Size j = 0; j < J; ++j) {
    FOR_SHARE(group, part, 512 / 32, H / 32) {
      f32x32 sum = 0;
      for (Size n = 0; n < N; ++n) sum = FMA(load_32(&x[token][n * H + group * 32]), weights[token][n * J + j], sum);
      store_32(&y[token][j * H + group * 32], sum);
    }
  }
}

// Gives each stream's part of the `J` products with a matrix [J][N][H], and then its sum of squares. A matmul
// of so few outputs would keep one core busy. A workgroup takes one of these sums for 16 tokens.
MICROKERNEL(project_streams, Size T, Size N, Size H, const float x[T][N][H], Size J, const float matrix[J][N][H],
            OUT float products[T][J + 1][N], GRID(sum, N * (J + 1)), GRID(chunk, ceil_div(T, 16))) {
  const Size stream = sum / (J + 1), j = sum % (J + 1);
  FOR_SHARE(token, chunk, 16, T) {
    const float *values = x[token][stream], *factors = j == J ? values : matrix[j][stream];
    f32x32 terms = 0;
    ROLLED for (Size at = 0; at < H; at += 32)
      terms = FMA(load_32(values + at), load_32(factors + at), terms);
    products[token][j][stream] = sum_32(terms);
  }
}

INLINE float sum_in_order(float sum, const float* values, Size count, Size stride) {
  for (Size i = 0; i < count; ++i) sum += values[i * stride];
  return sum;
}

// Divides each row or each column of a square matrix by its sum plus `padding`, and adds `floor`.
INLINE void normalize_lines(float* matrix, Size N, const bool by_rows, float padding, float floor) {
  const Size stride = by_rows ? 1 : N;
  ROLLED for (Size line = 0; line < N; ++line) {
    float* first = matrix + (by_rows ? line * N : line);
    const float total = sum_in_order(padding, first, N, stride);
    ROLLED for (Size i = 0; i < N; ++i)
      first[i * stride] = first[i * stride] / total + floor;
  }
}

// From 2N + N^2 such products and their `bases`, gives the streams' weights in a block's input, their shares
// of its result, and the weights by which they are mixed. Sinkhorn's iterations make the rows and the columns
// of those add up to 1.
MICROKERNEL(weigh_streams, Size T, Size sums, Size N, const float products[T][sums][N], const float bases[], Size H,
            Size sinkhorn_iters, float epsilon, float sinkhorn_eps, OUT float inputs[T][N], OUT float shares[T][N],
            OUT float mixing[T][N * N], ELEMENTWISE(sigmoid), ELEMENTWISE(exp), GRID(token, T)) {
  const float factor = inverse_rms(sum_in_order(0, products[token][sums - 1], N, 1), N * H, epsilon);
#define LOGIT(j) FMA(sum_in_order(0, products[token][j], N, 1), factor, bases[j])
  ROLLED for (Size i = 0; i < N; ++i) {
    inputs[token][i] = apply_1(sigmoid, LOGIT(i)) + sinkhorn_eps;
    shares[token][i] = 2 * apply_1(sigmoid, LOGIT(N + i));
    float *row = &mixing[token][i * N], peak = -INFINITY;
    ROLLED for (Size j = 0; j < N; ++j)
      row[j] = LOGIT((i + 2) * N + j), peak = LARGER(peak, row[j]);
    ROLLED for (Size j = 0; j < N; ++j)
      row[j] = apply_1(exp, row[j] - peak);
  }
#undef LOGIT
  ROLLED for (Size round = 0; round < max(sinkhorn_iters, 1); ++round) {
    normalize_lines(mixing[token], N, true, round ? sinkhorn_eps : 0, round ? 0 : sinkhorn_eps);
    normalize_lines(mixing[token], N, false, sinkhorn_eps, 0);
  }
}
