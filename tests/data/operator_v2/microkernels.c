#include "ktiree.h"

MICROKERNEL(running_sum, Size T, Size N, const float x[T][N], OUT float y[T][N], GRID(row, T)) {
  float sum = 0;
  for (Size i = 0; i < N; ++i) y[row][i] = sum += x[row][i];
}
