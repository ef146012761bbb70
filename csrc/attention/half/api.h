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

// `mask` is bool, and goes by batch entry and token. The next three go by `Places`. The bias and its gradient, which
// is added to, are FP32 or have the heads' type. The slopes and the `peaks` are FP32.
struct ScoreMod {
  PerScore mask, bias, bias_gradient, slopes;
  Places queries, keys;
  Address peaks;
  bool fp32_bias, fp32_gradient, early, by_document;
  float scale, cap;
};

// Heads are FP16 or BF16, with at most 256 channels in aligned packs of 8. `lse` is FP32 [batch, heads, queries], whose
// heads lie `lse_stride` apart. With `adds`, a pass joins its result, the output or dq, to the one that is in place.
struct HalfPass {
  Heads q, k, v, out;
  Address lse;
  int64_t lse_stride;
  Address scratch;
  bool adds;
};

// `out` may be FP32, as it must with `adds`. It needs 4 bytes of scratch.
void attend_half(HalfPass pass, Visibility visibility, Dropout dropout, ScoreMod score_mod, WorkOrder order,
                 Stream stream);

int64_t half_scratch_bytes(Heads q, int documents);

// dq is FP32 unless the heads are wider than 128 channels, when it may be. dk and dv may have several heads for each of
// k's, which then share out its query heads. The scratch is `summarized` if this pass adds, and the one that last used
// it had the same queries.
void attend_half_backward(HalfPass pass, Heads grad, Heads dq, Heads dk, Heads dv, bool summarized,
                          Visibility visibility, Dropout dropout, ScoreMod score_mod, WorkOrder order, Stream stream);

// Each head of a total is the sum of as many adjacent heads of its parts as it takes. There are at most three totals,
// of one 16-bit type, and their parts have that or FP32. Channels are as above.
void sum_heads(std::vector<Heads> parts, std::vector<Heads> totals, Stream stream);

}  // namespace distfp8
