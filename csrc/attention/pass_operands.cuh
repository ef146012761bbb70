// How one launch passes over the heads of up to three tensors. A block takes a stretch of one sequence's tokens, for
// each head. Sixteen threads take a token's head, or 32 a wide one. In a pass each has a pack of several heads of one
// token, which then share its cosines and sines, or else of several tokens of one head.
#pragma once

#include <algorithm>

#include "attention/extent.cuh"
#include "common/grid.cuh"
#include "common/lanes.cuh"
#include "quantize/cast.cuh"
#include "quantize/slots.cuh"

namespace distfp8 {

constexpr int kPassThreads = 128;
constexpr int kPassBlocks = 4;    // on an SM, which sets their registers
constexpr int kInFlight = 16;     // a thread's packs, in the pass that it uses and those that are arriving
constexpr int kInLine = 4;        // a thread's packs in a pass
constexpr int kShortestStretch = 64, kLongestStretch = 768;

template <class Element, bool Rotated, int Lanes>
struct Reading {
  using T = Element;
  using Unrotated = Reading<T, false, Lanes>;
  static constexpr bool kRotated = Rotated;
  static constexpr int kLanes = Lanes, kChannels = Lanes * kPack, kRows = kPassThreads / Lanes;

  __device__ static int channel() { return threadIdx.x % Lanes * kPack; }

  // All lanes call this.
  __device__ static float largest_in_token(float magnitude) {
    return Lanes == 32 ? largest_in_warp(magnitude) : largest_in_strip(magnitude);
  }
};

struct PassOperand : AttentionOperand {
  attention::Extent extent;
  unsigned first_head;  // among those of all operands
  bool regular;         // whether every pack is aligned, and whole or absent
};

struct PassOperands {
  PassOperand each[3] = {};
  unsigned heads = 0;  // of all of them
  int stretch, stretches = 0;  // its tokens, and how many an entry has

  PassOperands(const std::vector<AttentionOperand>& operands, const OnStream& on) {
    if (operands.size() > 3) throw std::invalid_argument("at most three tensors share a pass");
    int64_t rows = 0;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Heads& x = operands[i].x;
      const RopeTable& rope = operands[i].rope;
      if (rope.batch_stride && rope.batch_stride != x.tokens * 2 * rope.width && x.tokens)
        throw std::invalid_argument("a RoPE table must be dense, with a row for each of its operand's tokens");
      each[i] = {operands[i], attention::Extent::of(x, operands[i].documents), heads};
      with_float_type(x.type, [&](auto element) {
        each[i].regular = head_reader<decltype(element)>(x).aligned && x.head_dim % kPack == 0;
      });
      heads += x.heads, rows += x.batch * x.tokens * x.heads;
    }
    const int64_t for_one_wave = ceil_div(rows, on.attribute(cudaDevAttrMultiProcessorCount) * kPassBlocks);
    stretch = std::clamp<int64_t>(round_up(for_one_wave, kShortestStretch), kShortestStretch, kLongestStretch);
    for (size_t i = 0; i < 3; ++i) {
      if (i < operands.size()) stretches = std::max(stretches, each[i].extent.tiles(stretch));
      else each[i].first_head = heads;
    }
  }

  unsigned blocks() const { return heads * stretches * each[0].x.batch; }

  // Calls `body` with a value of their `Reading`.
  template <class Body>
  void dispatch(Body body) const {
    const bool rotated = std::any_of(each, each + 3, [](const PassOperand& one) { return one.rope.width > 0; });
    const bool wide = std::any_of(each, each + 3, [](const PassOperand& one) { return one.width > kTile; });
    with_float_type(each[0].x.type, [&](auto element) {
      using T = decltype(element);
      if (!rotated) return wide ? body(Reading<T, false, 32>{}) : body(Reading<T, false, 16>{});
      if constexpr (sizeof(T) == 2) return wide ? body(Reading<T, true, 32>{}) : body(Reading<T, true, 16>{});
      throw std::invalid_argument("only 16-bit heads rotate as they are quantized");
    });
  }

  __device__ unsigned head() const { return blockIdx.x % heads; }
  __device__ const PassOperand& own() const {
    return each[(head() >= each[1].first_head) + (head() >= each[2].first_head)];
  }
};

// Starts the `ranges`, with what a sample tells of all but a gradient.
void sample_heads(const PassOperands& operands, const Table& ranges, const OnStream& on);

// The tokens that a block reads. There may be none.
struct Stretch {
  int entry, sequence, first, end;
  bool absent;  // they follow the last document

  __device__ Stretch(const PassOperands& operands, bool backwards) {
    const attention::Extent& extent = operands.own().extent;
    const unsigned number = (backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x) / operands.heads;
    int tile = number % operands.stretches;
    const attention::Document document = extent.document_of(operands.stretch, tile);
    entry = number / operands.stretches, sequence = extent.sequence(entry, document.number);
    first = document.rows.x + max(tile, 0) * operands.stretch, end = min(first + operands.stretch, document.rows.y);
    absent = extent.documents && document.number == extent.documents;
  }
};

// The heads that a block reads. Their blocks share out the stretch.
struct Bundle {
  int first, size, member;

  __device__ Bundle(const PassOperands& operands, int most) {
    const int head = operands.head() - operands.own().first_head;
    member = head % unsigned(most), first = head - member, size = min(most, int(operands.own().x.heads) - first);
  }
};

constexpr uint32_t kHalfOnes = 0x3c003c00;

// This thread's cosines of a token, whose `row` counts through the batch. Its sines are `rope.width` further on.
template <class R>
__device__ auto angles_at(const RopeTable& rope, unsigned row, unsigned token) {
  const uint64_t place = rope.batch_stride ? row : token;
  return in_global<const typename R::T>(rope.table) + R::channel() + place * unsigned(2 * rope.width);
}

// Rotates a thread's channels. (a, b) needs (-b, a), from within a word or from another thread.
template <class R>
class Rotator {
  using T = typename R::T;

 public:
  __device__ explicit Rotator(const RopeTable& rope) {
    const int lane = threadIdx.x % R::kLanes, half = rope.width / (2 * kPack);
    const bool rotating = R::channel() < rope.width;
    partner_ = rope.interleaved || !rotating ? lane : lane < half ? lane + half : lane - half;
    order_ = held(rope.interleaved && rotating ? 0x1032 : 0x3210);
    signs_ = rope.interleaved ? 0x8000 : lane < half ? 0x80008000 : 0;
  }

  // Both hold FP16, whatever T is.
  __device__ void aim(const Pack<T>& cosines, const Pack<T>& sines) {
    Pack<__half> plain, flipped;
#pragma unroll
    for (int w = 0; w < kPack / 2; ++w) plain.words[w] = cosines.words[w], flipped.words[w] = sines.words[w] ^ signs_;
    unpack(plain, cosines_), unpack(flipped, sines_);
  }

  // All lanes call this.
  __device__ void apply(const Pack<T>& own, Values& values) const {
    Pack<T> crossed;
#pragma unroll
    for (int w = 0; w < kPack / 2; ++w)
      crossed.words[w] = __byte_perm(__shfl_sync(~0u, own.words[w], partner_, R::kLanes), 0, order_);
    Values others;
    unpack(own, values), unpack(crossed, others);
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = fmaf(values[i], cosines_[i], __fmul_rn(others[i], sines_[i]));
  }

 private:
  int partner_;
  uint32_t order_, signs_;
  Values cosines_, sines_;
};

// A thread's eight channels, on their way through an operand. The first passes start to arrive when it is made.
template <class R>
class Lane {
  using T = typename R::T;

 public:
  static constexpr int kHeads = R::kRotated ? kInLine : 1, kTokens = kInLine / kHeads;
  // A stage of slots holds a pass: its packs, and then its token's cosines and sines.
  static constexpr int kPacks = kHeads * kTokens, kStages = kInFlight / kPacks, kStageSlots = kPacks + 2 * R::kRotated;
  static constexpr int kBlockBytes = Slots<T, kStages * kStageSlots>::kBytesPerThread * kPassThreads;

  struct Pass {
    unsigned exists;   // the same for the whole block
    unsigned row;      // of token 0, among the batch's tokens; the others follow `R::kRows` apart
    unsigned tokens;   // that lie in the stretch
    unsigned present;  // bit t says that token t does, and is real

    __device__ bool has(int token) const { return present >> token & 1; }
  };

  __device__ Lane(const PassOperands& operands, const Stretch& stretch)
      : bundle(operands, kHeads), operand_(operands.own()), slots_(threadIdx.x), entry_(stretch.entry),
        end_(held(stretch.end)), absent_(stretch.absent), ahead_(stretch.first + bundle.member * kSpan) {
    fill_unfetched_slots();
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) arriving_[stage] = fetch(stage);
  }

  // All lanes call `use` with each pass, a head and a token of it, and their values, which are arbitrary if the token
  // is not present.
  template <class Use>
  __device__ void each_pack(Use use) {
    Rotator<R> rotator(operand_.rope);
    int stage = 0, vacant = kStages - 1;
#pragma unroll 1
    while (arriving_[0].exists) {
      const Pass pass = arriving_[0];
#pragma unroll
      for (int i = 0; i < kStages - 2; ++i) arriving_[i] = arriving_[i + 1];
      arriving_[kStages - 2] = fetch(vacant);
      await_copies<kStages - 1>();
      const auto pack = [&](int r) { return slots_.get(stage * kStageSlots + r); };
      if constexpr (R::kRotated) rotator.aim(pack(kPacks), pack(kPacks + 1));
#pragma unroll
      for (int r = 0; r < kPacks; ++r) {
        Values values;
        if constexpr (R::kRotated) rotator.apply(pack(r), values);
        else unpack(pack(r), values);
        use(pass, r / kTokens, r % kTokens, values);
        if (kHeads > 1 && r + 1 == bundle.size) break;
      }
      vacant = stage, stage = (stage + 1u) % kStages;
    }
  }

  const Bundle bundle;

 private:
  static constexpr int kSpan = kTokens * R::kRows;  // a block's tokens in a pass

  // Channels past a head's end are 0, and so are the angles past a table's.
  __device__ void fill_unfetched_slots() const {
#pragma unroll 1
    for (int first = 0; first < kStages * kStageSlots; first += kStageSlots) {
      if (R::channel() >= operand_.x.head_dim) {
#pragma unroll
        for (int r = 0; r < kPacks; ++r) slots_.put(first + r, {});
      }
      if (R::kRotated && R::channel() >= operand_.rope.width)
        slots_.put(first + kPacks, {kHalfOnes, kHalfOnes, kHalfOnes, kHalfOnes}), slots_.put(first + kPacks + 1, {});
    }
  }

  // One group of copies, which is empty after the last pass.
  __device__ Pass fetch(int stage) {
    Pass pass = {ahead_ < end_};
    if (pass.exists) {
      const int first = ahead_ + threadIdx.x / R::kLanes;
      pass.row = entry_ * unsigned(operand_.x.tokens) + first;
      pass.tokens = min(unsigned(end_ + R::kRows - 1 - first) / R::kRows, kTokens);
      pass.present = absent_ ? 0 : (1u << pass.tokens) - 1;
      if (pass.present && R::channel() < int(operand_.x.head_dim)) start_copies(pass, first, stage * kStageSlots);
      if (operand_.real) {
#pragma unroll
        for (int t = 0; t < kTokens; ++t)
          pass.present &= ~(!in_global<const bool>(operand_.real)[min(first + t * R::kRows, end_ - 1)] << t);
      }
      ahead_ += bundle.size * kSpan;
    }
    close_copies();
    return pass;
  }

  __device__ void start_copies(const Pass& pass, unsigned first, int slot) const {
    const RopeTable& rope = operand_.rope;
    if (R::kRotated && R::channel() < rope.width) {
      const T* cosines = angles_at<R>(rope, pass.row, first);
      slots_.fetch(slot + kPacks, cosines), slots_.fetch(slot + kPacks + 1, cosines + rope.width);
    }
    const Heads& x = operand_.x;
    const T* from = in_global<const T>(x.data) + offset(x, entry_, first, unsigned(bundle.first)) + R::channel();
    const int64_t step = kHeads > 1 ? x.head_stride : R::kRows * x.token_stride;
    const int count = kHeads > 1 ? bundle.size : pass.tokens;
    if (operand_.regular && count == kPacks) {
#pragma unroll
      for (int r = 0; r < kPacks; ++r, from += step) slots_.fetch(slot + r, from);
      return;
    }
#pragma unroll 1
    for (int r = 0; r < count; ++r, from += step) {
      const Reader<T> pack({Address(from), x.type, 1, min(int(x.head_dim) - R::channel(), kPack), 0});
      slots_.fetch_clipped(slot + r, pack, 0, 0);
    }
  }

  const PassOperand& operand_;
  const Slots<T, kStages * kStageSlots> slots_;
  const int entry_, end_;
  const bool absent_;
  int ahead_;  // the first token of the next pass to fetch
  Pass arriving_[kStages - 1];
};

}  // namespace distfp8
