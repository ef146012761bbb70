// How one launch passes over the heads of up to three tensors. Sixteen threads take a token's head, and each has four
// tokens in flight. A block's pass is 64 tokens of one head or, if heads turn, fewer tokens of a bundle of heads,
// which then find each other's cosines and sines in L1.
#pragma once

#include <algorithm>

#include "attention/heads.cuh"
#include "quantize/tile.cuh"

#ifndef DISTFP8_TURNED_BUNDLE
#define DISTFP8_TURNED_BUNDLE 4
#endif

namespace distfp8 {

static_assert(kLanes * kPack == kWidest);
constexpr int kPassThreads = 256, kInFlight = 4, kPassRows = kPassThreads / kLanes;

__host__ __device__ constexpr int heads_per_bundle(bool turned) { return turned ? DISTFP8_TURNED_BUNDLE : 1; }

__device__ inline float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Keeps a NaN, as fmaxf does not.
__device__ inline float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

struct PassSide : Side {
  unsigned passes_per_entry, bundles;
  unsigned first_head;  // among those of all sides
  uint8_t* out;

  PassSide() = default;
  PassSide(const Side& side, int bundle, unsigned first_head)
      : Side(side), passes_per_entry(ceil_div(side.x.tokens, kPassRows / bundle * kInFlight)),
        bundles(ceil_div(side.x.heads, bundle)), first_head(first_head), out(nullptr) {}

  __host__ __device__ unsigned passes() const { return passes_per_entry * unsigned(x.batch); }
};

struct Sides {
  PassSide each[3] = {};
  unsigned heads = 0, bundles = 0;  // of all of them
  unsigned passes = 0;              // of the longest
  bool turned;

  explicit Sides(const std::vector<Side>& sides)
      : turned(std::any_of(sides.begin(), sides.end(), [](const Side& side) { return side.turns.width > 0; })) {
    if (sides.size() > 3) throw std::invalid_argument("at most three tensors share a pass");
    for (size_t i = 0; i < sides.size(); ++i) {
      each[i] = PassSide(sides[i], heads_per_bundle(turned), heads);
      heads += sides[i].x.heads, bundles += each[i].bundles, passes = std::max(passes, each[i].passes());
    }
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

  struct Found {
    const PassSide& side;
    int bundle;
  };

  __device__ Found locate(int bundle) const {
    const int first = each[0].bundles, second = first + each[1].bundles;
    const int before = bundle >= second ? second : bundle >= first ? first : 0;
    return {each[(bundle >= first) + (bundle >= second)], bundle - before};
  }
};

// A thread's eight channels of one head.
template <class T, bool Turned>
class Lane {
 public:
  static constexpr int kBundle = heads_per_bundle(Turned), kRows = kPassRows / kBundle;

  struct Loaded {
    Pack<T> packs[kInFlight];  // zeros for a token that is not present
    Pack<__half> cosines[kInFlight], sines[kInFlight];
    bool present[kInFlight];
    int entry, first;

    __device__ int token(int r) const { return first + r * kRows; }
  };

  __device__ Lane(const PassSide& side, int bundle)
      : side_(side), head_(bundle * kBundle + threadIdx.x / kLanes % kBundle) {}
  __device__ static int channel() { return threadIdx.x % kLanes * kPack; }
  __device__ int head() const { return head_; }
  __device__ bool has_head() const { return kBundle == 1 || head_ < side_.x.heads; }

  __device__ Loaded load(unsigned pass) const {
    const Heads& x = side_.x;
    const bool* real = reinterpret_cast<const bool*>(side_.real);
    Loaded loaded;
    loaded.entry = pass / side_.passes_per_entry;
    loaded.first = pass % side_.passes_per_entry * (kRows * kInFlight) + threadIdx.x / (kLanes * kBundle);
#pragma unroll
    for (int r = 0; r < kInFlight; ++r)
      loaded.present[r] = has_head() && loaded.token(r) < x.tokens && (!real || real[loaded.token(r)]);
    Reader<T> reader = head_reader<T>(x);
    reader.data += offset(x, loaded.entry, 0, head_), reader.rows = x.tokens, reader.stride = x.token_stride;
    if (reader.covers(0, channel() + kPack)) {
#pragma unroll
      for (int r = 0; r < kInFlight; ++r)
        loaded.packs[r] = loaded.present[r] ? reader.whole(loaded.token(r), channel()) : Pack<T>{};
    } else {
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) {
        const bool reads = loaded.present[r] && channel() < x.channels;
        loaded.packs[r] = reads ? reader.clipped(loaded.token(r), channel()) : Pack<T>{};
      }
    }
    if constexpr (Turned) load_turns(loaded);
    return loaded;
  }

  // Token r's channels. Turning them needs the whole warp, but for threads that have exited.
  __device__ auto values(const Loaded& loaded, int r) const {
    if constexpr (Turned) {
      return turned(loaded.packs[r], loaded.cosines[r], loaded.sines[r]);
    } else {
      return loaded.packs[r];
    }
  }

 private:
  // Rows past the end take the last token's, so that no load waits for `real`.
  __device__ void load_turns(Loaded& loaded) const {
    const Turns& turns = side_.turns;
    if (channel() >= turns.width) return;
    const __half* table = reinterpret_cast<const __half*>(turns.table) + loaded.entry * turns.batch_stride + channel();
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const __half* row = table + int64_t(min(loaded.token(r), int(side_.x.tokens) - 1)) * (2 * turns.width);
      loaded.cosines[r] = *reinterpret_cast<const Pack<__half>*>(row);
      loaded.sines[r] = *reinterpret_cast<const Pack<__half>*>(row + turns.width);
    }
  }

  // One instruction, where `Pack` takes two for the upper BF16 of a word. Turning leaves few to spare.
  __device__ static float widened(const Pack<T>& pack, int i) {
    return std::is_same_v<T, __nv_bfloat16> && i % 2 ? __uint_as_float(pack.words[i / 2] & 0xffff0000) : pack[i];
  }

  __device__ Pack<float> turned(const Pack<T>& own, const Pack<__half>& cosines, const Pack<__half>& sines) const {
    const Turns& turns = side_.turns;
    const int lane = threadIdx.x % kLanes, half = turns.width / (2 * kPack);
    const bool turning = channel() < turns.width;
    const int partner = turns.interleaved || !turning ? lane : lane < half ? lane + half : lane - half;
    // (a, b) becomes (-b, a), within a word or between two threads.
    const uint32_t order = turns.interleaved ? 0x1032 : 0x3210;
    const uint32_t signs = turns.interleaved ? 0x8000 : lane < half ? 0x80008000 : 0;
    Pack<T> quarter;
#pragma unroll
    for (int w = 0; w < kPack / 2; ++w)
      quarter.words[w] = __byte_perm(__shfl_sync(~0u, own.words[w], partner, kLanes), 0, order) ^ signs;
    Pack<float> values;
#pragma unroll
    for (int i = 0; i < kPack; ++i) values.words[i] = __float_as_uint(widened(own, i));
    if (turning) {
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        values.words[i] = __float_as_uint(fmaf(values[i], cosines[i], __fmul_rn(widened(quarter, i), sines[i])));
    }
    return values;
  }

  const PassSide& side_;
  const int head_;
};

}  // namespace distfp8
