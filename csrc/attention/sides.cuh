// How one launch passes over the heads of up to three tensors. A block's x is a head, and its y a share of the tokens.
// Sixteen threads take a token's head, and each has four packs to a pass. Those are four tokens or, for queries, four
// heads of one token, which then share its cosines and sines.
#pragma once

#include <algorithm>

#include "attention/heads.cuh"
#include "common/grid.cuh"
#include "quantize/cast.cuh"
#include "quantize/slots.cuh"

namespace distfp8 {

static_assert(kLanes * kPack == kWidest);
constexpr int kPassThreads = 256, kInFlight = 4, kPassRows = kPassThreads / kLanes;

template <class T>
using PassSlots = Slots<T, 2 * kInFlight>;  // one pass arrives while another is used

template <class T>
constexpr int kPassBytes = PassSlots<T>::kBytesPerThread * kPassThreads;

__device__ inline float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

struct PassSide : Side {
  unsigned first_head;  // among those of all sides
  bool regular;         // whether every pack is aligned, and whole or absent
  Address out;
};

struct Sides {
  PassSide each[3] = {};
  unsigned heads = 0;   // of all of them
  unsigned passes = 0;  // over a head of the longest
  bool turned = false;

  explicit Sides(const std::vector<Side>& sides) {
    if (sides.size() > 3) throw std::invalid_argument("at most three tensors share a pass");
    for (size_t i = 0; i < sides.size(); ++i) {
      const Heads& x = sides[i].x;
      const Turns& turns = sides[i].turns;
      if (turns.batch_stride && turns.batch_stride != x.tokens * 2 * turns.width && x.tokens)
        throw std::invalid_argument("a table of turns must be dense, with a row for each of its side's tokens");
      each[i] = {sides[i], heads};
      with_float_type(x.type, [&](auto element) {
        each[i].regular = head_reader<decltype(element)>(x).aligned && x.channels % kPack == 0;
      });
      heads += x.heads, turned |= turns.width > 0;
      passes = std::max<unsigned>(passes, ceil_div(x.tokens, kPassRows * kInFlight) * x.batch);
    }
    for (size_t i = sides.size(); i < 3; ++i) each[i].first_head = heads;
  }

  // Calls `body` with a value of the elements' type, and `turned` as a constant.
  template <class Body>
  void dispatch(Body body) const {
    with_float_type(each[0].x.type, [&](auto element) {
      if (!turned) return body(element, std::false_type{});
      if constexpr (sizeof(element) == 2) return body(element, std::true_type{});
      throw std::invalid_argument("only 16-bit heads turn as they are quantized");
    });
  }

  __device__ const PassSide& own() const {
    return each[(blockIdx.x >= each[1].first_head) + (blockIdx.x >= each[2].first_head)];
  }
};

// The heads that a block reads. Their blocks share out their tokens.
struct Bundle {
  int first, size, member;

  __device__ Bundle(const PassSide& side, int most) {
    const int head = blockIdx.x - side.first_head;
    member = head % unsigned(most), first = head - member, size = min(most, int(side.x.heads) - first);
  }
};

__device__ inline int own_channel() { return threadIdx.x % kLanes * kPack; }

// Turns a thread's channels. (a, b) needs (-b, a), from within a word or from another thread.
template <class T>
class Turner {
 public:
  __device__ explicit Turner(const PassSide& side)
      : table_(in_global<const __half>(side.turns.table) + own_channel()), width_(held(side.turns.width)),
        turning_(own_channel() < side.turns.width) {
    const int lane = threadIdx.x % kLanes, half = side.turns.width / (2 * kPack);
    const bool interleaved = side.turns.interleaved;
    partner_ = interleaved || !turning_ ? lane : lane < half ? lane + half : lane - half;
    order_ = interleaved && turning_ ? 0x1032 : 0x3210;
    signs_ = interleaved ? 0x8000 : lane < half ? 0x80008000 : 0;
  }

  // Starts loading a row of the table. Channels past its end keep an angle of 0.
  __device__ void fetch(unsigned row, bool wanted) {
    if (!turning_ || !wanted) return;
    const __half* from = table_ + uint64_t(row) * (2 * width_);
    next_cosines_ = *reinterpret_cast<const Pack<__half>*>(from);
    next_sines_ = *reinterpret_cast<const Pack<__half>*>(from + width_);
  }

  // To the row that was fetched last.
  __device__ void advance() {
    Pack<__half> sines = next_sines_;
#pragma unroll
    for (uint32_t& word : sines.words) word ^= signs_;
    unpack(next_cosines_, cosines_), unpack(sines, sines_);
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
  static constexpr uint32_t kOnes = 0x3c003c00;
  const __half* const table_;
  const unsigned width_;
  const bool turning_;
  int partner_;
  uint32_t order_, signs_;
  Pack<__half> next_cosines_ = {kOnes, kOnes, kOnes, kOnes}, next_sines_ = {};
  Values cosines_, sines_;
};

// A thread's eight channels, on their way through a side. `Abreast`, a pass has four heads and not four tokens.
template <class T, bool Turned, bool Abreast>
class Lane {
  static constexpr int kTokenStep = Abreast ? 0 : kPassRows, kTokens = Abreast ? kPassRows : kPassRows * kInFlight;

 public:
  struct Pass {
    unsigned row, table_row;   // of pack 0, among the batch's tokens and in the table of turns
    unsigned within, present;  // bit r says that pack r lies in the tensor, and that it is also real

    __device__ bool has(int r) const { return present >> r & 1; }
  };

  __device__ Lane(const PassSide& side, bool backwards)
      : bundle(side, Abreast ? kInFlight : 1), side_(side), slots_(threadIdx.x), backwards_(backwards),
        per_entry_((unsigned(side.x.tokens) + kTokens - 1) / kTokens), passes_(per_entry_ * unsigned(side.x.batch)) {}

  // All lanes call `use` with each pass, r and the values of pack r. Those are arbitrary if it is not present.
  template <class Use>
  __device__ void each_pack(Use use) const {
    if (own_channel() >= side_.x.channels) {
#pragma unroll
      for (int slot = 0; slot < 2 * kInFlight; ++slot) slots_.put(slot, {});
    }
    Turner<T> turner(side_);
    unsigned turn = blockIdx.y * bundle.size + bundle.member;
    Pass next = fetch(turn, 0);
    if (Turned) turner.fetch(next.table_row, next.has(0));
#pragma unroll 1
    for (int stage = 0; turn < passes_; stage ^= kInFlight) {
      const Pass pass = next;
      next = fetch(turn += gridDim.y * bundle.size, stage ^ kInFlight);
      await_copies<1>();
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) {
        Values values;
        if constexpr (Turned) {
          if (!Abreast || r == 0) {
            turner.advance();
            if (Abreast || r == kInFlight - 1) turner.fetch(next.table_row, next.has(0));
            else turner.fetch(pass.table_row + (r + 1) * kTokenStep, pass.has(r + 1));
          }
          turner.apply(slots_.get(stage + r), values);
        } else {
          unpack(slots_.get(stage + r), values);
        }
        use(pass, r, values);
      }
    }
  }

  const Bundle bundle;

 private:
  // One group of copies, which is empty after the last pass.
  __device__ Pass fetch(unsigned turn, int stage) const {
    Pass pass = {};
    if (turn < passes_) {
      const unsigned index = backwards_ ? passes_ - 1 - turn : turn;
      const unsigned entry = index / per_entry_, first = index % per_entry_ * kTokens + threadIdx.x / kLanes;
      pass.row = entry * unsigned(side_.x.tokens) + first;
      pass.table_row = side_.turns.batch_stride ? pass.row : first;
      const int left = int(side_.x.tokens) - int(first);
      const int count = left <= 0 ? 0 : Abreast ? bundle.size : min((left + kPassRows - 1) / kPassRows, kInFlight);
      pass.present = pass.within = (1u << count) - 1;
      if (side_.real && count) {
#pragma unroll
        for (int r = 0; r < kInFlight; ++r)
          pass.present &= ~(!in_global<const bool>(side_.real)[first + min(r, count - 1) * kTokenStep] << r);
      }
      if (own_channel() < side_.x.channels) start_copies(pass, entry, first, stage);
    }
    close_copies();
    return pass;
  }

  __device__ void start_copies(const Pass& pass, unsigned entry, unsigned first, int stage) const {
    const Heads& x = side_.x;
    const T* from = in_global<const T>(x.data) + offset(x, entry, first, unsigned(bundle.first)) + own_channel();
    const int64_t step = Abreast ? x.head_stride : kPassRows * x.token_stride;
    if (side_.regular) {
#pragma unroll
      for (int r = 0; r < kInFlight; ++r, from += step) {
        if (pass.has(r)) slots_.fetch(stage + r, from);
      }
      return;
    }
#pragma unroll 1
    for (int r = 0; r < kInFlight; ++r, from += step) {
      const Reader<T> pack({Address(from), x.type, 1, min(int(x.channels) - own_channel(), kPack), 0});
      if (pass.has(r)) slots_.fetch_clipped(stage + r, pack, 0, 0);
    }
  }

  const PassSide& side_;
  const PassSlots<T> slots_;
  const bool backwards_;
  const unsigned per_entry_, passes_;
};

}  // namespace distfp8
