#pragma once

#include "common/types.h"

namespace distfp8 {

// One rank's share of a cross-entropy. `logits` has a row for each token, and holds the words from `first` on.
// Its columns from `words` on are padding. `target` is an int64 word for each token.
struct Logits {
  Matrix logits;
  int words;
  int64_t first;
  Address target;
};

// Writes FP64 [5, tokens]: the fields of `Summary` in kernels/vocabulary.py.
void summarize_logits(Logits in, Address summary, Stream stream);

// Every rank's summary, FP64 [5, ranks, tokens] with adjacent tokens.
struct Summaries {
  Address data;
  int64_t ranks, tokens, field_stride, rank_stride;
};

// Writes each token's FP32 loss, its `softmax` and its likeliest word, an int64. A target that is neither in the
// vocabulary nor `ignored` fails an assertion.
void conclude_loss(Summaries in, Address target, int64_t vocabulary, double smoothing, int64_t ignored, Address loss,
                   Address softmax, Address best, Stream stream);

// out = (probability - spread - peak at the target) * dy, and 0 for padding and where the target is `ignored`.
// `softmax` is FP32 [2, tokens], the whole vocabulary's top and mass, and dy is FP32. `out` is contiguous, and may
// be the logits.
void logit_gradient(Logits in, Address softmax, Address dy, float spread, float peak, int64_t ignored, Address out,
                    Stream stream);

}  // namespace distfp8
