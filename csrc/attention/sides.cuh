// How one launch passes over the heads of up to three tensors. Sixteen threads take a token's head, and a block's
// pass is 64 tokens, of which each thread has four in flight.
#pragma once

#include <algorithm>

#include "attention/heads.cuh"
#include "quantize/tile.cuh"

namespace distfp8 {

static_assert(kLanes * kPack == kWidest);
constexpr int kPassThreads = 256, kInFlight = 4, kTokensPerPass = kPassThreads / kLanes * kInFlight;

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
  unsigned passes_per_entry;
  uint8_t* out;

  PassSide() = default;
  explicit PassSide(const Side& side)
      : Side(side), passes_per_entry(ceil_div(side.x.tokens, kTokensPerPass)), out(nullptr) {}

  __host__ __device__ unsigned passes() const { return passes_per_entry * unsigned(x.batch); }
};

struct Sides {
  PassSide each[3] = {};
  unsigned heads = 0, passes = 0;  // of all of them, and of the longest

  explicit Sides(const std::vector<Side>& sides) {
    if (sides.size() > 3) throw std::invalid_argument("at most three tensors share a pass");
    for (size_t i = 0; i < sides.size(); ++i)
      each[i] = PassSide(sides[i]), heads += sides[i].x.heads, passes = std::max(passes, each[i].passes());
  }

  struct Found {
    const PassSide& side;
    int head;
  };

  __device__ Found locate(int head) const {
    const int first = each[0].x.heads, second = first + each[1].x.heads;
    return {each[(head >= first) + (head >= second)], head - (head >= second ? second : head >= first ? first : 0)};
  }
};

// A thread's eight channels of one head.
template <class T>
class Lane {
 public:
  struct Loaded {
    Pack<T> packs[kInFlight];  // zeros for a token that is not present
    bool present[kInFlight];
    int entry, first;

    __device__ int token(int r) const { return first + r * (kPassThreads / kLanes); }
  };

  __device__ Lane(const PassSide& side, int head) : side_(side), head_(head) {}
  __device__ static int channel() { return threadIdx.x % kLanes * kPack; }

  __device__ Loaded load(unsigned pass) const {
    const Heads& x = side_.x;
    const bool* real = reinterpret_cast<const bool*>(side_.real);
    Loaded loaded;
    loaded.entry = pass / side_.passes_per_entry;
    loaded.first = pass % side_.passes_per_entry * kTokensPerPass + threadIdx.x / kLanes;
#pragma unroll
    for (int r = 0; r < kInFlight; ++r)
      loaded.present[r] = loaded.token(r) < x.tokens && (!real || real[loaded.token(r)]);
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
    return loaded;
  }

 private:
  const PassSide& side_;
  const int head_;
};

}  // namespace distfp8
