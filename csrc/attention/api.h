#pragma once

#include "common/types.h"

namespace distfp8 {

// [batch, tokens, heads, channels], with adjacent channels. Strides count elements.
struct Heads {
  Address data;
  Type type;
  int64_t batch, tokens, heads, channels, batch_stride, token_stride, head_stride;
};

// Adds `part` to rows of `total`, which is FP32: those that the int64 `index` lists, each at most once, or else
// those from `first` on. Given their log-sum-exps, each dense FP32 [batch, heads, tokens], it merges two softmaxes.
void accumulate(Heads total, Heads part, Address index, int64_t first, Address total_lse, Address part_lse, Queue queue);

}  // namespace distfp8
