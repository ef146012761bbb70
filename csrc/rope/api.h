#pragma once

#include <vector>

#include "common/types.h"

namespace distfp8 {

// Tokens lie along two dimensions, whichever of them is the batch.
struct HeadsShape {
  int64_t outer, inner;
  int head_dim;
};

// [outer, inner, heads x terms, channels], by its strides in elements.
struct StridedHeads {
  Address data;
  Type type;
  int heads, terms;
  int64_t outer, inner, head, channel;
};

// An FP32 table of `rows` x `width`. Token (i, j) takes the row i * outer + j * inner or, given the int64
// `positions`, the row that they hold at that index.
struct Angles {
  Address table;
  int64_t rows;
  int width;
  int64_t row_stride, channel_stride;
  Address positions;
  int64_t outer, inner;
};

// Copies the heads of `mixed` to at most three `parts` or, with `join`, from them. `mixed` is `groups` equal runs of
// heads, each with its share of every part in turn. The first two parts rotate on the way: not at all, by one table, or
// each by its own. A join applies the transpose of the split's rotation.
// Where all moves in aligned packs, the parts that are joined to 16 bits may be FP32, or have several terms to a head.
void move_heads(HeadsShape shape, StridedHeads mixed, int groups, std::vector<StridedHeads> parts,
                std::vector<Angles> angles, bool interleaved, bool join, Stream stream);

// The weights of RMSNorms over a head, of Q's and of K's.
struct HeadNorms {
  Address queries, keys;
  Type type;
  float eps;
  bool zero_centered;
};

// From the first heads of `mixed` to two `parts`, Q and K, each normalized and then rotated in all its channels, whose
// pairs are half a head apart. There is a token or more, a head has 16, 32, 64, 128 or 256 channels, and all lie in
// aligned packs.
void norm_and_rotate(HeadsShape shape, StridedHeads mixed, std::vector<StridedHeads> parts, HeadNorms norms,
                     Angles angles, Stream stream);

// The floats of `scratch` that the backward needs.
int64_t norm_and_rotate_scratch(HeadsShape shape);

// The third of `grads`, V's, is copied to the last heads of `mixed_gradient`.
void norm_and_rotate_backward(HeadsShape shape, StridedHeads mixed, std::vector<StridedHeads> grads, HeadNorms norms,
                              Angles angles, StridedHeads mixed_gradient, Address queries_gradient,
                              Address keys_gradient, Address scratch, Stream stream);

// Dense FP16 [outer, inner, 2, width]: each token's cosines, then its sines.
void tabulate_rope(Angles angles, int64_t outer, int64_t inner, Address out, Stream stream);

}  // namespace distfp8
