// The passes over memory that make attention's byte operands.
#include <cuda_fp8.h>

#include "attention/own_steps.cuh"
#include "attention/pass_operands.cuh"

namespace distfp8 {
namespace {

// An integer n, with these bits added, reads as the float kShift + n. That is cheaper than a conversion.
constexpr uint32_t kShiftBits = 0x4b400000;
constexpr float kShift = 12582912.f;

// The nearest integer in INT8's range whose last bit is `odd`.
__device__ float with_last_bit(float value, uint32_t odd) {
  return (clamp_magnitude(value, 126.f) - odd + 2 * kShift) - 2 * kShift + odd;
}

// All lanes call this.
template <class R>
__device__ uint2 to_integers(Values& values, const Values& gains) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = __fmul_rn(values[i], gains[i]);
  const float size = R::largest_in_token(largest_of(values));
  if (size > 127.5f || (size < kLeastFill && size > 0)) {
    const int exponent = max(min((__float_as_int(size) >> 23) - (127 + 6), kFarthest), -kFarthest);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      values[i] = __fmul_rn(values[i], power_of_two(-exponent));
      if (R::channel() == 0) values[i] = with_last_bit(values[i], mark_of(exponent) >> i & 1);
    }
  } else if (R::channel() == 0) {
    values[0] = with_last_bit(values[0], 0);
  }
  const auto rounded = [&](int i) { return __float_as_uint(kShift + clamp_magnitude(values[i], 127.f)); };
  const auto pair = [&](int i) { return __byte_perm(rounded(i), rounded(i + 1), 0x40); };
  return {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
}

// Q and K become `Integers`, and all others E4M3.
template <class R, bool Integers>
__device__ void quantize_operand(const PassOperands& operands, const Stretch& stretch, const Table& scales) {
  Lane<R> lane(operands, stretch);
  constexpr int kHeads = decltype(lane)::kHeads;
  const PassOperand& operand = operands.own();
  const Role role = Role(operand.role);
  const int heads = operand.x.heads, group = scales.heads / heads, width = operand.width;
  Values gains[kHeads];
  Pack<float> centres[kHeads] = {};
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    const int query_head = (lane.bundle.first + min(head, lane.bundle.size - 1)) * group;
    HeadScales& f = HeadScales::of(scales, stretch.sequence, query_head);
    const auto own = [](const float* channels) {
      return *reinterpret_cast<const Pack<float>*>(channels + R::channel());
    };
    if (role != Role::query && role != Role::gradient)
      centres[head] = own(Integers ? f.key_centre(scales) : f.value_centre());
    const float gain = __frcp_rn(role == Role::query      ? f.query_step
                                 : role == Role::key      ? f.key_step
                                 : role == Role::value    ? f.value_step
                                 : role == Role::gradient ? f.gradient_step
                                                          : f.output_step);
    const Pack<float> balance = own(f.balance(scales));
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      gains[head][i] = !Integers ? gain : gain * (role == Role::key ? quick_reciprocal(balance[i]) : balance[i]);
  }
  const unsigned stride = held(heads * width), writes = held(R::channel() < width ? -1 : 0);
  uint8_t* const out = in_global<uint8_t>(operand.out) + lane.bundle.first * width + R::channel();
  lane.each_pack([&](const auto& pass, int head, int token, Values& values) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] -= centres[head][i];
    const uint2 bytes =
        Integers ? to_integers<R>(values, gains[head]) : to_bytes(values, {gains[head][0]}, Type::float8_e4m3fn);
    uint8_t* row = out + uint64_t(pass.row + token * R::kRows) * stride + unsigned(head * width);
    if (token < (pass.tokens & writes)) *reinterpret_cast<uint2*>(row) = pass.has(token) ? bytes : uint2{};
  });
}

template <class R>
__global__ void __launch_bounds__(kPassThreads, kPassBlocks)
    quantize_heads_kernel(const __grid_constant__ PassOperands operands, const Table scales) {
  follow_previous_kernel();
  const Stretch stretch(operands, true);  // measuring has left the last tokens in L2
  const Role role = Role(operands.own().role);
  if (stretch.first >= stretch.end) return;
  if (role == Role::query || role == Role::key) quantize_operand<R, true>(operands, stretch, scales);
  else quantize_operand<typename R::Unrotated, false>(operands, stretch, scales);
}

// A block's 128 tokens of one head.
struct Place {
  int head, entry, chunk;

  __device__ explicit Place(const Heads& x)
      : head(blockIdx.x % unsigned(x.heads)), entry(blockIdx.x / unsigned(x.heads) % unsigned(x.batch)),
        chunk(blockIdx.x / unsigned(x.heads * x.batch)) {}

  __device__ int64_t flat_head(int64_t heads) const { return entry * heads + head; }

  // Those of the thread's token, if it is among the first 128.
  __device__ HeadScales& scales_in(const Table& scales, const attention::Extent& extent, int query_head) const {
    return HeadScales::of(scales, extent.sequence(entry, extent.document_at(chunk * kTile + threadIdx.x)), query_head);
  }
};

unsigned blocks(const Heads& x, int64_t tokens) { return x.heads * x.batch * ceil_div(tokens, kTile); }

__device__ uint32_t integers_as_e4m3(uint32_t word, float gain) {
  const auto pair = [&](int byte) -> uint32_t {
    const auto value = [&](int i) {
      return (__uint_as_float(__byte_perm(word ^ 0x80808080, kShiftBits, 0x7650 + i)) - (kShift + 128)) * gain;
    };
    return __nv_cvt_float2_to_fp8x2({value(byte), value(byte + 1)}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(0) | pair(2) << 16;
}

// A thread's sums hold tokens 2 t, 2 t + 1, 2 t + 8 and 2 t + 9 of each 16, and as an operand it gives places
// 4 t to 4 t + 3. Storing the tokens in that order spares the attention kernels a shuffle.
__device__ int64_t token_at(int64_t place) { return (place & ~14) | (place & 12) >> 1 | (place & 2) << 2; }

template <class T>
__device__ void load_tokens(const Heads& x, const Place& at, const Tile& tile, Pack<T> (&packs)[kPack]) {
  Reader<T> reader = head_reader<T>(x);
  reader.data += offset(x, at.entry, 0, at.head), reader.rows = x.tokens, reader.stride = x.token_stride;
  if (reader.covers(tile.top + kTile, tile.column() + kPack)) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) packs[i] = reader.whole(token_at(tile.row(i)), tile.column());
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      packs[i] = tile.column() < x.head_dim ? reader.clipped(token_at(tile.row(i)), tile.column()) : Pack<T>{};
  }
}

// Among the tile's 128.
__device__ int own_token(const Tile& tile, int i) { return token_at(tile.y * kPack + i); }

__device__ void store_transposed(const Heads& x, const Place& at, const Tile& tile, const uint2 (&bytes)[kPack],
                                 uint8_t* out) {
  tile.store_columns(out + at.flat_head(x.heads) * x.head_dim * round_up(x.tokens, kRowAlignment), bytes);
}

// A block's y is 128 of the channels.
template <Role Kind>
__global__ void __launch_bounds__(kTileThreads)
    transpose_heads_kernel(Heads x, Heads integers, attention::Extent extent, Table scales, uint8_t* out,
                           uint8_t* marks) {
  __shared__ float gains[kTile];
  follow_previous_kernel();
  const Place at(x);
  const Tile tile(x.tokens, x.head_dim, at.chunk, blockIdx.y);
  const int64_t token = tile.top + threadIdx.x;
  uint2 first_bytes = {}, bytes[kPack];
  if (threadIdx.x < kTile && token < x.tokens)
    first_bytes = *in_global<const uint2>(integers.data + offset(integers, at.entry, token, at.head));
  Pack<__nv_fp8_e4m3> packs[kPack];
  load_tokens(x, at, tile, packs);
  if (Kind != Role::value && threadIdx.x < kTile) {
    const HeadScales& f = at.scales_in(scales, extent, at.head * (scales.heads / unsigned(x.heads)));
    gains[threadIdx.x] =
        token < x.tokens ? step_of(first_bytes) * (Kind == Role::query ? f.query_gain : f.key_gain) : 0;
  }
  const bool marked = __syncthreads_or(has_own_step(first_bytes.x));
  if (threadIdx.x == 0 && blockIdx.y == 0) marks[at.flat_head(x.heads) * ceil_div(x.tokens, kTile) + at.chunk] = marked;
  memcpy(bytes, packs, sizeof(bytes));
  if constexpr (Kind != Role::value) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float gain = gains[own_token(tile, i)];
      bytes[i] = {integers_as_e4m3(bytes[i].x, gain), integers_as_e4m3(bytes[i].y, gain)};
    }
  }
  store_transposed(x, at, tile, bytes, out);
}

// A query that saw no key, or lies past the end, gets weights of 0.
template <class T, int Tiles>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 2 && Tiles == 1 ? 3 : 2)
    summarize_kernel(Heads grad, Heads out, const float* lse, attention::Extent extent, Table scales,
                     uint8_t* transposed, float* summaries, int64_t length) {
  __shared__ HeadScales* of_token[kTile];
  follow_previous_kernel();
  const Place at(grad);
  const int64_t head = at.flat_head(grad.heads);
  const int place = token_at(threadIdx.x / kLanes * kPack + threadIdx.x % kPack), token = at.chunk * kTile + place;
  const float total = token < grad.tokens ? lse[head * grad.tokens + token] : -INFINITY;
  float expectation = 0;
#pragma unroll
  for (int across = 0; across < Tiles; ++across) {
    const Tile tile(grad.tokens, grad.head_dim, at.chunk, across);
    Pack<__nv_fp8_e4m3> grads[kPack];
    Pack<T> outs[kPack];
    load_tokens(grad, at, tile, grads), load_tokens(out, at, tile, outs);
    if (across == 0 && threadIdx.x < kTile) of_token[threadIdx.x] = &at.scales_in(scales, extent, at.head);
    __syncthreads();  // also after the reads of the last transpose
    Pack<float> centre;
    float factor;
#pragma unroll
    for (int r = 0; r < kPack; ++r) {
      if (HeadScales* f = of_token[own_token(tile, r)]; r == 0 || f != of_token[own_token(tile, r - 1)])
        centre = *reinterpret_cast<const Pack<float>*>(f->value_centre() + tile.column()), factor = f->expectation;
      float product = 0;
#pragma unroll
      for (int i = 0; i < kPack; ++i) product = fmaf(grads[r][i], (outs[r][i] - centre[i]) * factor, product);
      product = sum_of_lanes<kLanes>(product);
      if (tile.x == r) expectation += product;
    }
    uint2 bytes[kPack];
    memcpy(bytes, grads, sizeof(bytes));
    store_transposed(grad, at, tile, bytes, transposed);
  }
  if (threadIdx.x % kLanes >= kPack || token >= length) return;
  const float offset = total == -INFINITY ? total : fmaf(total, -kLog2E, 127 + kBackwardBits - kChordExcess);
  const float in_scores = offset / of_token[place]->fixed_score;
  float* own = summaries + kSummaries * head * length + token;
  own[kScoreOffset * length] =
      __int_as_float(__float2int_rn(fminf(fmaxf(in_scores, -2 * kLargestScore), 160 * kSlopeOfABit)));
  own[kExpectation * length] = -expectation, own[kLogitOffset * length] = (offset - kLeastExponent) / kExponentSpan;
}

}  // namespace

void quantize_heads(std::vector<AttentionOperand> given, Table scales, Stream stream) {
  const OnStream on(stream);
  const PassOperands operands(given, on);
  if (operands.blocks() == 0) return;
  operands.dispatch([&](auto reading) {
    using R = decltype(reading);
    FittedKernel(quantize_heads_kernel<R>, kPassThreads, Lane<R>::kBlockBytes, on)
        .launch(operands.blocks(), operands, scales);
  });
}

void transpose_heads(int role, Heads x, Heads integers, Documents documents, Table scales, Address out, Address marks,
                     Stream stream) {
  const OnStream on(stream);
  const auto kernel = Role(role) == Role::query ? transpose_heads_kernel<Role::query>
                      : Role(role) == Role::key ? transpose_heads_kernel<Role::key>
                                                : transpose_heads_kernel<Role::value>;
  FittedKernel(kernel, kTileThreads, 0, on)
      .launch(dim3(blocks(x, x.tokens), ceil_div(x.head_dim, kTile)), x, integers, attention::Extent::of(x, documents),
              scales, reinterpret_cast<uint8_t*>(out), reinterpret_cast<uint8_t*>(marks));
}

void summarize_queries(Heads grad, Heads out, Address lse, Documents documents, Table scales, Address transposed,
                       Address summaries, int64_t length, Stream stream) {
  const OnStream on(stream);
  with_float_type(out.type, [&](auto element) {
    using T = decltype(element);
    FittedKernel(grad.head_dim > kTile ? summarize_kernel<T, 2> : summarize_kernel<T, 1>, kTileThreads, 0, on)
        .launch(blocks(grad, length), grad, out, reinterpret_cast<const float*>(lse),
                attention::Extent::of(grad, documents), scales, reinterpret_cast<uint8_t*>(transposed),
                reinterpret_cast<float*>(summaries), length);
  });
}

}  // namespace distfp8
