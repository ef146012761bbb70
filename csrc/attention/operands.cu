// The passes over memory that make attention's byte operands.
#include <cuda_fp8.h>

#include "attention/heads.cuh"
#include "quantize/scale.cuh"
#include "quantize/tile.cuh"

namespace distfp8 {
namespace {

// Sixteen threads take a token's head. A block's tokens are in flight four at a time.
static_assert(kLanes == 16);
constexpr int kThreads = 256, kInFlight = 4, kTokensPerPass = kThreads / kLanes * kInFlight;
constexpr int kMeasuredTokens = 8 * kTokensPerPass;

// Heads vary fastest, since they lie side by side.
struct Place {
  int head, entry, chunk, lane, row;

  __device__ explicit Place(const Heads& x)
      : head(blockIdx.x % unsigned(x.heads)), entry(blockIdx.x / unsigned(x.heads) % unsigned(x.batch)),
        chunk(blockIdx.x / unsigned(x.heads * x.batch)), lane(threadIdx.x % kLanes), row(threadIdx.x / kLanes) {}

  __device__ int64_t flat_head(int64_t heads) const { return entry * heads + head; }
  __device__ int token(int first, int i) const { return first + row + i * (kThreads / kLanes); }

  // Zeros for an absent token.
  template <class T>
  __device__ Pack<T> read(const Heads& x, Reader<T> reader, int token, bool present) const {
    reader.data += offset(x, entry, token, head);
    return present ? reader.clipped(0, lane * kPack) : Pack<T>{};
  }
};

unsigned blocks(const Heads& x, int64_t tokens, int each) { return x.heads * x.batch * ceil_div(tokens, each); }

__device__ bool is_present(const Heads& x, const bool* real, int token) {
  return token < x.tokens && (!real || real[token]);
}

__device__ float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Floats from +0 up order as their bits do, and the others in reverse.
__device__ void raise_to(float* maximum, float value) {
  if (__float_as_int(value) >= 0) {
    atomicMax(reinterpret_cast<int*>(maximum), __float_as_int(value));
  } else {
    atomicMin(reinterpret_cast<unsigned*>(maximum), __float_as_uint(value));
  }
}

// Keeps a NaN, as fmaxf does not.
__device__ float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    measure_kernel(Heads x, Reader<T> reader, const bool* real, float* ranges, int width) {
  __shared__ float found[kThreads / kLanes][2 * kLanes * kPack + 1];
  const Place at(x);
  float high[kPack], low[kPack], norm = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) high[i] = low[i] = -INFINITY;
  for (int first = at.chunk * kMeasuredTokens; first < min((at.chunk + 1) * kMeasuredTokens, int(x.tokens));
       first += kTokensPerPass) {
    Pack<T> packs[kInFlight];
    bool present[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      present[r] = is_present(x, real, at.token(first, r));
      packs[r] = at.read(x, reader, at.token(first, r), present[r]);
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      float square = 0;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float value = packs[r][i];
        square = fmaf(value, value, square);
        if (present[r]) high[i] = larger(high[i], value), low[i] = larger(low[i], -value);
      }
      norm = larger(norm, sum_of_lanes(square));
    }
  }
  if (at.lane * kPack < width) {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      found[at.row][at.lane * kPack + i] = high[i], found[at.row][width + at.lane * kPack + i] = low[i];
  }
  if (at.lane == 0) found[at.row][2 * width] = norm;
  __syncthreads();
  for (int i = threadIdx.x; i <= 2 * width; i += kThreads) {
    float value = -INFINITY;
#pragma unroll
    for (const auto& row : found) value = larger(value, row[i]);
    raise_to(ranges + at.head * (2 * width + 1) + i, value == value ? value : INFINITY);
  }
}

template <class T, bool Integers>
__global__ void __launch_bounds__(kThreads)
    quantize_heads_kernel(Heads x, Reader<T> reader, const bool* real, const float* centres, const float* scales,
                          Heads out) {
  const Place at(x);
  if (at.lane * kPack >= out.channels) return;
  Pack<T> packs[kInFlight];
  bool present[kInFlight];
#pragma unroll
  for (int r = 0; r < kInFlight; ++r) {
    present[r] = is_present(x, real, at.token(at.chunk * kTokensPerPass, r));
    packs[r] = at.read(x, reader, at.token(at.chunk * kTokensPerPass, r), present[r]);
  }
  const float scale = scales[at.head];
  const Pack<float> centre =
      centres ? reinterpret_cast<const Pack<float>*>(centres + at.head * out.channels)[at.lane] : Pack<float>{};
#pragma unroll
  for (int r = 0; r < kInFlight; ++r) {
    uint32_t pairs[kPack / 2];
#pragma unroll
    for (int i = 0; i < kPack; i += 2) {
      const float a = __fmul_rn(packs[r][i] - centre[i], scale), b = __fmul_rn(packs[r][i + 1] - centre[i + 1], scale);
      const auto rounded = [](float value) { return __float_as_uint(fminf(fmaxf(value, -127.f), 127.f) + kShift); };
      pairs[i / 2] = Integers ? __byte_perm(rounded(a), rounded(b), 0x40)
                              : __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3);
    }
    const int token = at.token(at.chunk * kTokensPerPass, r);
    const uint2 bytes = {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
    if (token < x.tokens)
      reinterpret_cast<uint2*>(out.data + offset(out, at.entry, token, at.head))[at.lane] =
          present[r] ? bytes : uint2{};
  }
}

__device__ uint32_t integers_as_e4m3(uint32_t word) {
  const auto pair = [&](int byte) -> uint32_t {
    const auto value = [&](int i) {
      return __uint_as_float(__byte_perm(word ^ 0x80808080, kShiftBits, 0x7650 + i)) - (kShift + 128);
    };
    return __nv_cvt_float2_to_fp8x2({value(byte), value(byte + 1)}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(0) | pair(2) << 16;
}

// A thread's sums hold tokens 2 t, 2 t + 1, 2 t + 8 and 2 t + 9 of each 16, and as an operand it gives places
// 4 t to 4 t + 3. Storing the tokens in that order spares the attention kernels a shuffle.
__device__ int64_t token_at(int64_t place) { return (place & ~14) | (place & 12) >> 1 | (place & 2) << 2; }

template <bool Integers>
__global__ void __launch_bounds__(kTileThreads) transpose_heads_kernel(Heads x, uint8_t* out) {
  const Place at(x);
  const Tile tile(x.tokens, x.channels, at.chunk);
  uint2 bytes[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int64_t token = token_at(tile.row(i));
    const bool inside = token < x.tokens && tile.column() < x.channels;
    bytes[i] = inside ? *reinterpret_cast<const uint2*>(x.data + offset(x, at.entry, token, at.head) + tile.column())
                      : uint2{};
  }
#pragma unroll
  for (uint2& each : bytes) each = Integers ? uint2{integers_as_e4m3(each.x), integers_as_e4m3(each.y)} : each;
  tile.store_columns(out + at.flat_head(x.heads) * x.channels * round_up(x.tokens, kRowAlignment), bytes);
}

// A query that saw no key, or lies past the end, gets weights of 0.
template <class T>
__global__ void __launch_bounds__(kThreads)
    summarize_kernel(Heads grad, Reader<__nv_fp8_e4m3> grads, Heads out, Reader<T> outs, const float* lse,
                     const Factors* factors, float* summaries, int64_t length) {
  const Place at(grad);
  const int64_t head = at.flat_head(grad.heads);
  Pack<__nv_fp8_e4m3> first[kInFlight];
  Pack<T> second[kInFlight];
  float total[kInFlight];
#pragma unroll
  for (int r = 0; r < kInFlight; ++r) {
    const int token = at.token(at.chunk * kTokensPerPass, r);
    first[r] = at.read(grad, grads, token, token < grad.tokens),
    second[r] = at.read(out, outs, token, token < grad.tokens);
    total[r] = token < grad.tokens ? lse[head * grad.tokens + token] : -INFINITY;
  }
#pragma unroll
  for (int r = 0; r < kInFlight; ++r) {
    const int token = at.token(at.chunk * kTokensPerPass, r);
    float product = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) product = fmaf(first[r][i], second[r][i] * factors[at.head].expectation, product);
    product = sum_of_lanes(product);
    if (at.lane == 0 && token < length) {
      const float addend = fmaf(-kShift, factors[at.head].score, fmaf(total[r], -kLog2E, kBackwardBits));
      summaries[2 * head * length + token] = total[r] == -INFINITY ? -INFINITY : addend;
      summaries[(2 * head + 1) * length + token] = -product;
    }
  }
}

}  // namespace

void measure_heads(Heads x, Address real, Address ranges, int width, Queue queue) {
  const OnQueue on(queue);
  with_float_type(x.type, [&](auto element) {
    measure_kernel<<<blocks(x, x.tokens, kMeasuredTokens), kThreads, 0, on.stream>>>(
        x, head_reader<decltype(element)>(x), reinterpret_cast<const bool*>(real), reinterpret_cast<float*>(ranges),
        width);
  });
  check(cudaGetLastError(), "measure_heads");
}

void quantize_heads(Heads x, Address real, Address centres, Address scales, bool integers, Heads out, Queue queue) {
  const OnQueue on(queue);
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = integers ? quantize_heads_kernel<T, true> : quantize_heads_kernel<T, false>;
    kernel<<<blocks(x, x.tokens, kTokensPerPass), kThreads, 0, on.stream>>>(
        x, head_reader<T>(x), reinterpret_cast<const bool*>(real), reinterpret_cast<const float*>(centres),
        reinterpret_cast<const float*>(scales), out);
  });
  check(cudaGetLastError(), "quantize_heads");
}

void transpose_heads(Heads x, bool integers, Address out, Queue queue) {
  const OnQueue on(queue);
  const auto kernel = integers ? transpose_heads_kernel<true> : transpose_heads_kernel<false>;
  kernel<<<blocks(x, x.tokens, kTile), kTileThreads, 0, on.stream>>>(x, reinterpret_cast<uint8_t*>(out));
  check(cudaGetLastError(), "transpose_heads");
}

void summarize_queries(Heads grad, Heads out, Address lse, Address factors, Address summaries, int64_t length,
                       Queue queue) {
  const OnQueue on(queue);
  with_float_type(out.type, [&](auto element) {
    summarize_kernel<<<blocks(grad, length, kTokensPerPass), kThreads, 0, on.stream>>>(
        grad, head_reader<__nv_fp8_e4m3>(grad), out, head_reader<decltype(element)>(out),
        reinterpret_cast<const float*>(lse), reinterpret_cast<const Factors*>(factors),
        reinterpret_cast<float*>(summaries), length);
  });
  check(cudaGetLastError(), "summarize_queries");
}

}  // namespace distfp8
