// 16-bit attention with the terms of distfp8/kernels/attention/task.py, and with arbitrary masks.
#pragma once

#include "attention/api.h"

namespace distfp8 {

// A value for each score, or none at all. Strides count elements, and are 0 where the value is shared.
struct PerScore {
  Address data;
  int64_t entry, head, query, key;
};

// int64 [3, tokens]: each token's document, position and index in the bias.
struct Places {
  Address data;
  int64_t stride;
};

// `mask` is bool, and goes by batch entry and token. The next three go by `Places`. The bias is FP32 or has the
// heads' type. The slopes, the `peaks` and the bias's gradient, which is added to, are FP32.
struct ScoreMod {
  PerScore mask, bias, bias_gradient, slopes;
  Places queries, keys;
  Address peaks;
  bool fp32_bias, early, by_document;
  float scale, cap;
};

// All heads have one type, and the same channels: at most 256, in aligned packs of 8. `lse` is contiguous FP32
// [batch, heads, queries], and `statistics` has a pair for each of its values.
//   forward: own q, other k and v; gives the output and `lse`
//   queries: own q, grad and the output, other k and v; gives dq, `statistics` and the bias's gradient
//   keys:    own k and v, other q and grad; gives dk and dv
struct ScoreModPass {
  std::vector<Heads> own, other, results;
  Address lse, statistics;
};

void attend_score_mod(int pass, ScoreModPass tensors, Visibility visibility, Dropout dropout, ScoreMod score_mod,
                      Stream stream);

}  // namespace distfp8
