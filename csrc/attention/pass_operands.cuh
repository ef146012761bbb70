// How one launch passes over the heads of up to three tensors. A block's x is a head, and its y a share of the tokens.
// Sixteen threads take a token's head. In a pass each has a pack of several heads of one token, which then share its
// cosines and sines, or else of several tokens of one head.
#pragma once

#include <algorithm>

#include "attention/heads.cuh"
#include "common/grid.cuh"
#include "common/lanes.cuh"
#include "quantize/cast.cuh"
#include "quantize/slots.cuh"

namespace distfp8 {

static_assert(kLanes * kPack == kWidest);
constexpr int kPassThreads = 128, kPassRows = kPassThreads / kLanes;
constexpr int kPassBlocks = 4;    // on an SM, which sets their registers
constexpr int kInFlight = 16;     // a thread's packs, in the pass that it uses and those that are arriving
constexpr int kTokensInLine = 4;  // of a lone head, in a pass

// Keys have fewer, since each of their channels holds registers.
__host__ __device__ constexpr int heads_abreast(Role role, bool rotated) {
  return role == Role::query ? 8 : role == Role::key && rotated ? 4 : 1;
}

struct PassOperand : AttentionOperand {
  unsigned first_head;  // among those of all operands
  bool regular;         // whether every pack is aligned, and whole or absent
  Address out;
};

struct PassOperands {
  PassOperand each[3] = {};
  unsigned heads = 0;   // of all of them
  unsigned passes = 0;  // over a lone head of the longest
  bool rotated = false;

  explicit PassOperands(const std::vector<AttentionOperand>& operands) {
    if (operands.size() > 3) throw std::invalid_argument("at most three tensors share a pass");
    for (size_t i = 0; i < operands.size(); ++i) {
      const Heads& x = operands[i].x;
      const RopeTable& rope = operands[i].rope;
      if (rope.batch_stride && rope.batch_stride != x.tokens * 2 * rope.width && x.tokens)
        throw std::invalid_argument("a RoPE table must be dense, with a row for each of its operand's tokens");
      each[i] = {operands[i], heads};
      with_float_type(x.type, [&](auto element) {
        each[i].regular = head_reader<decltype(element)>(x).aligned && x.head_dim % kPack == 0;
      });
      heads += x.heads, rotated |= rope.width > 0;
      passes = std::max<unsigned>(passes, ceil_div(x.tokens, kPassRows * kTokensInLine) * x.batch);
    }
    for (size_t i = operands.size(); i < 3; ++i) each[i].first_head = heads;
  }

  // Calls `body` with a value of the elements' type, and `rotated` as a constant.
  template <class Body>
  void dispatch(Body body) const {
    with_float_type(each[0].x.type, [&](auto element) {
      if (!rotated) return body(element, std::false_type{});
      if constexpr (sizeof(element) == 2) return body(element, std::true_type{});
      throw std::invalid_argument("only 16-bit heads rotate as they are quantized");
    });
  }

  __device__ const PassOperand& own() const {
    return each[(blockIdx.x >= each[1].first_head) + (blockIdx.x >= each[2].first_head)];
  }
};

// Adds what a sample tells to the `ranges` that the kernel before is writing.
void sample_heads(const PassOperands& operands, Ranges* ranges, const OnStream& on);

// The heads that a block reads. Their blocks share out their tokens.
struct Bundle {
  int first, size, member;

  __device__ Bundle(const PassOperand& operand, int most) {
    const int head = blockIdx.x - operand.first_head;
    member = head % unsigned(most), first = head - member, size = min(most, int(operand.x.heads) - first);
  }
};

__device__ inline int own_channel() { return threadIdx.x % kLanes * kPack; }

// The spans of tokens that a block takes: every `step`-th from `first` on, counted through the whole batch.
class Cursor {
 public:
  unsigned entry, span;

  __device__ Cursor(unsigned first, unsigned step, unsigned spans)
      : entry(first / spans), span(first % spans), entries_(step / spans), rest_(step % spans), spans_(spans) {}

  __device__ void advance() {
    entry += entries_, span += rest_;
    if (span >= spans_) entry += 1, span -= spans_;
  }

  __device__ unsigned spans_after() const { return spans_ - 1 - span; }

 private:
  const unsigned entries_, rest_, spans_;
};

constexpr uint32_t kHalfOnes = 0x3c003c00;

// This thread's cosines of a token, whose `row` counts through the batch. Its sines are `rope.width` further on.
template <class T>
__device__ const T* angles_at(const RopeTable& rope, unsigned row, unsigned token) {
  const uint64_t place = rope.batch_stride ? row : token;
  return in_global<const T>(rope.table) + own_channel() + place * unsigned(2 * rope.width);
}

// Rotates a thread's channels. (a, b) needs (-b, a), from within a word or from another thread.
template <class T>
class Rotator {
 public:
  __device__ explicit Rotator(const RopeTable& rope) {
    const int lane = threadIdx.x % kLanes, half = rope.width / (2 * kPack);
    const bool rotating = own_channel() < rope.width;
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
      crossed.words[w] = __byte_perm(__shfl_sync(~0u, own.words[w], partner_, kLanes), 0, order_);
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
template <class T, bool Rotated, Role Kind>
class Lane {
 public:
  static constexpr int kHeads = heads_abreast(Kind, Rotated), kTokens = kHeads > 1 ? 1 : kTokensInLine;
  // A stage of slots holds a pass: its packs, and then its token's cosines and sines.
  static constexpr int kPacks = kHeads * kTokens, kStages = kInFlight / kPacks, kStageSlots = kPacks + 2 * Rotated;
  static constexpr int kBlockBytes = Slots<T, kStages * kStageSlots>::kBytesPerThread * kPassThreads;
  static_assert(kStages > 1 && (kTokens == 1 || !Rotated));

  struct Pass {
    unsigned exists;   // the same for the whole block
    unsigned row;      // of token 0, among the batch's tokens; the others follow `kPassRows` apart
    unsigned tokens;   // that lie in the tensor
    unsigned present;  // bit t says that token t does, and is real

    __device__ bool has(int token) const { return present >> token & 1; }
  };

  __device__ Lane(const PassOperand& operand, bool backwards)
      : bundle(operand, kHeads), operand_(operand), slots_(threadIdx.x), backwards_(backwards),
        tokens_(held(operand.x.tokens)), batch_(held(tokens_ ? operand.x.batch : 0)),
        ahead_(blockIdx.y * bundle.size + bundle.member, gridDim.y * bundle.size, (max(tokens_, 1) - 1) / kSpan + 1) {
    fill_unfetched_slots();
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) arriving_[stage] = fetch(stage);
  }

  // All lanes call `use` with each pass, a head and a token of it, and their values, which are arbitrary if the token
  // is not present.
  template <class Use>
  __device__ void each_pack(Use use) {
    Rotator<T> rotator(operand_.rope);
    int stage = 0, vacant = kStages - 1;
#pragma unroll 1
    while (arriving_[0].exists) {
      const Pass pass = arriving_[0];
#pragma unroll
      for (int i = 0; i < kStages - 2; ++i) arriving_[i] = arriving_[i + 1];
      arriving_[kStages - 2] = fetch(vacant);
      await_copies<kStages - 1>();
      const auto pack = [&](int r) { return slots_.get(stage * kStageSlots + r); };
      if constexpr (Rotated) rotator.aim(pack(kPacks), pack(kPacks + 1));
#pragma unroll
      for (int r = 0; r < kPacks; ++r) {
        Values values;
        if constexpr (Rotated) rotator.apply(pack(r), values);
        else unpack(pack(r), values);
        use(pass, r / kTokens, r % kTokens, values);
        if (kHeads > 1 && r + 1 == bundle.size) break;
      }
      vacant = stage, stage = (stage + 1u) % kStages;
    }
  }

  const Bundle bundle;

 private:
  static constexpr int kSpan = kTokens * kPassRows;  // a block's tokens in a pass

  // Channels past a head's end are 0, and so are the angles past a table's.
  __device__ void fill_unfetched_slots() const {
#pragma unroll 1
    for (int first = 0; first < kStages * kStageSlots; first += kStageSlots) {
      if (own_channel() >= operand_.x.head_dim) {
#pragma unroll
        for (int r = 0; r < kPacks; ++r) slots_.put(first + r, {});
      }
      if (Rotated && own_channel() >= operand_.rope.width)
        slots_.put(first + kPacks, {kHalfOnes, kHalfOnes, kHalfOnes, kHalfOnes}), slots_.put(first + kPacks + 1, {});
    }
  }

  // One group of copies, which is empty after the last pass.
  __device__ Pass fetch(int stage) {
    Pass pass = {ahead_.entry < batch_};
    if (pass.exists) {
      const unsigned entry = backwards_ ? batch_ - 1 - ahead_.entry : ahead_.entry;
      const unsigned first = (backwards_ ? ahead_.spans_after() : ahead_.span) * kSpan + threadIdx.x / kLanes;
      pass.row = entry * tokens_ + first;
      pass.tokens = min((tokens_ + kPassRows - 1 - first) / kPassRows, kTokens);
      pass.present = (1u << pass.tokens) - 1;
      if (pass.tokens && own_channel() < int(operand_.x.head_dim))
        start_copies(pass, entry, first, stage * kStageSlots);
      if (operand_.real) {
#pragma unroll
        for (int t = 0; t < kTokens; ++t)
          pass.present &= ~(!in_global<const bool>(operand_.real)[min(first + t * kPassRows, tokens_ - 1)] << t);
      }
      ahead_.advance();
    }
    close_copies();
    return pass;
  }

  __device__ void start_copies(const Pass& pass, unsigned entry, unsigned first, int slot) const {
    const RopeTable& rope = operand_.rope;
    if (Rotated && own_channel() < rope.width) {
      const T* cosines = angles_at<T>(rope, pass.row, first);
      slots_.fetch(slot + kPacks, cosines), slots_.fetch(slot + kPacks + 1, cosines + rope.width);
    }
    const Heads& x = operand_.x;
    const T* from = in_global<const T>(x.data) + offset(x, entry, first, unsigned(bundle.first)) + own_channel();
    const int64_t step = kHeads > 1 ? x.head_stride : kPassRows * x.token_stride;
    const int count = kHeads > 1 ? bundle.size : pass.tokens;
    if (operand_.regular && count == kPacks) {
#pragma unroll
      for (int r = 0; r < kPacks; ++r, from += step) slots_.fetch(slot + r, from);
      return;
    }
#pragma unroll 1
    for (int r = 0; r < count; ++r, from += step) {
      const Reader<T> pack({Address(from), x.type, 1, min(int(x.head_dim) - own_channel(), kPack), 0});
      slots_.fetch_clipped(slot + r, pack, 0, 0);
    }
  }

  const PassOperand& operand_;
  const Slots<T, kStages * kStageSlots> slots_;
  const bool backwards_;
  const unsigned tokens_, batch_;
  Cursor ahead_;
  Pass arriving_[kStages - 1];
};

template <class T, bool Rotated>
constexpr int kPassBytes =
    std::max({Lane<T, Rotated, Role::query>::kBlockBytes, Lane<T, Rotated, Role::key>::kBlockBytes,
              Lane<T, false, Role::value>::kBlockBytes});

}  // namespace distfp8
