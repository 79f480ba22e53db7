// N-gram embeddings. The state lists the last tokens, latest first, each as a float of its id plus 1. A zero
// stands for the padding token, which is taken for all before the start, and for all up to the last `restart` token.
#pragma once
#include "shared/recurrence.h"

// Gives the table's row for each token and head. The heads are shared out among the n-grams, from 2 tokens to
// `longest`.
MICROKERNEL(hash_ngrams, STATES, Size T, const int64_t tokens[T], Size longest, const uint64_t multipliers[longest],
            Size heads, const uint64_t sizes[heads], const int64_t first_rows[heads], Size padding, Size restart,
            OUT int64_t rows[T * heads], EACH_SEQUENCE) {
  FOR_OWN_TOKENS(token, T) {
    float *old = OLD_STATE(token), *updated = NEW_STATE(token), later = tokens[token] + 1;
    uint64_t hash = tokens[token] * multipliers[0];
    ROLLED for (Size age = 0; age < longest - 1; ++age) {
      const float earlier = old[age];
      updated[age] = tokens[token] == restart ? 0 : later, later = earlier;
      hash ^= (earlier == 0 ? padding : (int64_t)earlier - 1) * multipliers[age + 1];
      FOR_SHARE(head, age, heads / (longest - 1), heads) {
        rows[token * heads + head] = first_rows[head] + (sizes[head] ? hash % sizes[head] : 0);
      }
    }
  }
}
