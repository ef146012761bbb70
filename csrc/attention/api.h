#pragma once

#include <vector>

#include "common/types.h"

namespace distfp8 {

// [batch, tokens, heads, head_dim], with adjacent channels. Strides count elements.
struct Heads {
  Address data;
  Type type;
  int64_t batch, tokens, heads, head_dim, batch_stride, token_stride, head_stride;
};

// Adds `part` to rows of `total`, which is FP32: those that the int64 `index` lists, each at most once, or else
// those from `first` on. Given their log-sum-exps, each dense FP32 [batch, heads, tokens], it merges two softmaxes.
void accumulate(Heads total, Heads part, Address index, int64_t first, Address total_lse, Address part_lse,
                Stream stream);

// Gives each head's FP32 sink its share of a finished `out` and of its log-sum-exp, which is as above.
void add_sinks(Heads out, Address lse, Address sinks, Stream stream);

// Each query's share of its sink's gradient, laid out as `lse` is. `grad` has the type of `out`.
void sink_gradients(Heads grad, Heads out, Address lse, Address sinks, Address shares, Stream stream);

// The rest is quantized attention; distfp8/kernels/attention/quantized.py explains its numbers. Quantized heads of Q and
// K have 64, 128, 192 or 256 channels, and the others then 64, 128, 128 or 256.

// FP32 [sequences, heads, row], whose rows are dense. A sequence is a document of a batch entry, or else the entry.
struct Table {
  Address data;
  int64_t stride;
  int sequences, heads, row;
};

// The int32 bounds of so many in each entry, or none. Tokens after the last count as absent.
struct Documents {
  Address bounds;
  int count;
};

enum class Role { query, key, value, gradient, output };

// A rotation that 16-bit queries or keys are given as they are read. `table` is as `tabulate_rope` writes it, and
// `width` is a multiple of 16, or 0 for none.
struct RopeTable {
  Address table;
  int64_t batch_stride;
  int width;
  bool interleaved;
};

// `real`, if given, is a bool for each token, and the others count as absent. A pass's operands have one type.
// Quantized, they are dense at `out`, with `width` bytes to a head, and zeros for absent tokens and channels.
struct AttentionOperand {
  int role;
  Heads x;
  Documents documents;
  Address real;
  RopeTable rope;
  bool centred;  // whether keys or values may lose a centre
  Address out;
  int width;
};

// The `Ranges` of all their heads, with NaN counted as +Inf.
void measure_heads(std::vector<AttentionOperand> operands, Table ranges, Stream stream);

// The forward's `HeadScales` from the ranges of q, k and v or, with those `known`, the backward's from the gradient's.
void derive_scales(Table ranges, Table known, Table scales, int key_heads, float softmax_scale, float dropout,
                   Stream stream);

void quantize_heads(std::vector<AttentionOperand> operands, Table scales, Stream stream);

// E4M3 [batch, heads, channels, tokens rounded up to 16], with each 16 tokens in the order that wgmma needs.
// `integers` is the Q or K of the same tokens, and may be `x`. `marks` gets a byte for each 128 of them,
// [batch, heads, tiles], which says whether any has a step of its own.
void transpose_heads(int role, Heads x, Heads integers, Documents documents, Table scales, Address out, Address marks,
                     Stream stream);

// [batch, heads, kSummaries, `length`]: what the backward adds to a query's scores and to their gradients.
// The same pass transposes `grad`.
void summarize_queries(Heads grad, Heads out, Address lse, Documents documents, Table scales, Address transposed,
                       Address summaries, int64_t length, Stream stream);

// Query row i sees key row j if low <= j - i <= high. With `documents`, that is within each, from its top-left or
// bottom-right corner, and the two addresses hold their int32 bounds. Rows after the last see nothing.
struct Visibility {
  int low, high, documents;
  Address cu_queries, cu_keys;
  bool bottom_right;
};

// As `packing_order` in distfp8/kernels/attention/packing.py, of a dense mask that is not empty.
void pack_tokens(Address padding, int batch, int tokens, bool sequence_first, Address cu_seqlens, Address order,
                 Address places, Stream stream);

// Rows of so many `bytes`, which like the `stride` of the source's are a multiple of 16. The results are dense.
struct MovedRows {
  Address from, to;
  int64_t stride, bytes;
};

// As `moved_rows` there, of at most three tensors. `real` holds the int32 count of the real tokens.
void move_rows(std::vector<MovedRows> tensors, Address index, int rows, Address real, bool packs, Stream stream);

// Asserts on the device that the int32 bounds start at 0, rise by at most `longest`, and end within `tokens`.
void check_documents(Address cu_seqlens, int documents, int longest, int tokens, Stream stream);

// A weight is dropped where its 32 random bits are below `threshold`. Any int64 at `drawn` is added to the seed.
struct Dropout {
  uint64_t seed;
  uint32_t threshold;
  Address drawn;
  bool drawn_on_device;

  // For a kernel.
  Dropout without_host() const {
    return drawn && !drawn_on_device ? Dropout{seed + *reinterpret_cast<const uint64_t*>(drawn), threshold} : *this;
  }
};

enum class Pass { forward, queries, keys };

// A block takes a tile of one head of the result at a time. The heads of a `section` take turns, and so share L2.
struct WorkOrder {
  int section, last_section, sm_margin;
  bool repeatable;  // tiles of keys add to dq in their order
};

// A block keeps a tile of `own`, and for each tile of the other side multiplies it by `early`, and the result by
// `late`, which are transposed.
//   forward: own q, early k, late v; gives the output, and its log-sum-exp in `statistics`
//   queries: own q and grad, early k and v, late k; gives dq from the summaries in `statistics`
//   keys:    own k and v, early q and grad, late q and grad; gives dk and dv likewise
// `marks` are those of the early q or k.
// With `adds`, the first two join their result, and its log-sum-exp, to the FP32 one that is in place.
// The forward needs 128 bytes of `scratch`, and the backward `attention_scratch_bytes`.
struct AttentionPass {
  std::vector<Heads> own, early;
  std::vector<Address> late;
  std::vector<Heads> results;
  Address marks;
  Table scales;
  Address statistics;
  int64_t statistics_length;
  Address scratch;
  bool adds;
};

int64_t attention_scratch_bytes(int device);
void attend(int pass, AttentionPass tensors, Visibility visibility, Dropout dropout, WorkOrder order, Stream stream);

}  // namespace distfp8
