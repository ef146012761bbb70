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
__device__ uint2 to_integers(Values& values, float scale) {
#pragma unroll
  for (float& value : values) value = __fmul_rn(value, scale);
  const float size = largest_in_strip(largest_of(values));
  if (size > 127.5f || (size < kLeastFill && size > 0)) {
    const int exponent = max(min((__float_as_int(size) >> 23) - (127 + 6), kFarthest), -kFarthest);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      values[i] = __fmul_rn(values[i], power_of_two(-exponent));
      if (own_channel() == 0) values[i] = with_last_bit(values[i], mark_of(exponent) >> i & 1);
    }
  } else if (own_channel() == 0) {
    values[0] = with_last_bit(values[0], 0);
  }
  const auto rounded = [&](int i) { return __float_as_uint(kShift + clamp_magnitude(values[i], 127.f)); };
  const auto pair = [&](int i) { return __byte_perm(rounded(i), rounded(i + 1), 0x40); };
  return {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
}

// `Kind` is query, key, or else value for all that become E4M3.
// The last tokens come first: measuring has left them in L2.
template <class T, bool Rotated, Role Kind>
__device__ void quantize_operand(const PassOperand& operand, const HeadScales* scales, int query_heads, int width) {
  Lane<T, Rotated, Kind> lane(operand, true);
  constexpr int kHeads = decltype(lane)::kHeads;
  const Role role = Kind == Role::value ? Role(operand.role) : Kind;
  const int heads = operand.x.heads, group = query_heads / heads;
  float gains[kHeads];
  Pack<float> centres[kHeads] = {};
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    const HeadScales& f = scales[(lane.bundle.first + min(head, lane.bundle.size - 1)) * group];
    const float* centre = (role == Role::key ? f.key_centre : f.value_centre) + own_channel();
    if (role != Role::query && role != Role::gradient) centres[head] = *reinterpret_cast<const Pack<float>*>(centre);
    gains[head] = role == Role::query      ? f.query_step
                   : role == Role::key      ? f.key_step
                   : role == Role::value    ? f.value_step
                   : role == Role::gradient ? f.gradient_step
                                            : f.output_step;
  }
#pragma unroll
  for (float& scale : gains) scale = __frcp_rn(scale);
  const unsigned stride = held(heads * width), writes = held(own_channel() < width ? -1 : 0);
  uint8_t* const out = in_global<uint8_t>(operand.out) + lane.bundle.first * width + own_channel();
  lane.each_pack([&](const auto& pass, int head, int token, Values& values) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] -= centres[head][i];
    const uint2 bytes =
        Kind == Role::value ? to_bytes(values, {gains[head]}, Type::float8_e4m3fn) : to_integers(values, gains[head]);
    uint8_t* row = out + uint64_t(pass.row + token * kPassRows) * stride + unsigned(head * width);
    if (token < (pass.tokens & writes)) *reinterpret_cast<uint2*>(row) = pass.has(token) ? bytes : uint2{};
  });
}

template <class T, bool Rotated>
__global__ void __launch_bounds__(kPassThreads, kPassBlocks)
    quantize_heads_kernel(const __grid_constant__ PassOperands operands, const HeadScales* scales, int query_heads,
                          int width) {
  follow_previous_kernel();
  const PassOperand& operand = operands.own();
  if (Role(operand.role) == Role::query) quantize_operand<T, Rotated, Role::query>(operand, scales, query_heads, width);
  else if (Role(operand.role) == Role::key)
    quantize_operand<T, Rotated, Role::key>(operand, scales, query_heads, width);
  else quantize_operand<T, false, Role::value>(operand, scales, query_heads, width);
}

// A block's 128 tokens of one head.
struct Place {
  int head, entry, chunk;

  __device__ explicit Place(const Heads& x)
      : head(blockIdx.x % unsigned(x.heads)), entry(blockIdx.x / unsigned(x.heads) % unsigned(x.batch)),
        chunk(blockIdx.x / unsigned(x.heads * x.batch)) {}

  __device__ int64_t flat_head(int64_t heads) const { return entry * heads + head; }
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

template <bool Integers>
__device__ void store_transposed(const Heads& x, const Place& at, const Tile& tile,
                                 const Pack<__nv_fp8_e4m3> (&packs)[kPack], uint8_t* out, float gain = 1) {
  uint2 bytes[kPack];
  memcpy(bytes, packs, sizeof(bytes));
  if constexpr (Integers) {
#pragma unroll
    for (uint2& each : bytes) {
      const float own = __shfl_sync(~0u, step_of(each), 0, kLanes) * gain;
      each = {integers_as_e4m3(each.x, own), integers_as_e4m3(each.y, own)};
    }
  }
  tile.store_columns(out + at.flat_head(x.heads) * x.head_dim * round_up(x.tokens, kRowAlignment), bytes);
}

template <Role Kind>
__global__ void __launch_bounds__(kTileThreads)
    transpose_heads_kernel(Heads x, Heads integers, const HeadScales* scales, int group, uint8_t* out, uint8_t* marks) {
  follow_previous_kernel();
  const Place at(x);
  const Tile tile(x.tokens, x.head_dim, at.chunk);
  const int64_t token = tile.top + threadIdx.x;
  uint8_t first_byte = 0;
  if (threadIdx.x < kTile && token < x.tokens)
    first_byte = in_global<const uint8_t>(integers.data)[offset(integers, at.entry, token, at.head)];
  const HeadScales& f = scales[at.head * group];
  const float gain = Kind == Role::query ? f.query_gain : f.key_gain;
  Pack<__nv_fp8_e4m3> packs[kPack];
  load_tokens(x, at, tile, packs);
  store_transposed<Kind != Role::value>(x, at, tile, packs, out, gain);
  const bool marked = __syncthreads_or(has_own_step(first_byte));
  if (threadIdx.x == 0) marks[at.flat_head(x.heads) * ceil_div(x.tokens, kTile) + at.chunk] = marked;
}

// A query that saw no key, or lies past the end, gets weights of 0.
template <class T>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 2 ? 3 : 2)
    summarize_kernel(Heads grad, Heads out, const float* lse, const HeadScales* scales, uint8_t* transposed,
                     float* summaries, int64_t length) {
  follow_previous_kernel();
  const Place at(grad);
  const Tile tile(grad.tokens, grad.head_dim, at.chunk);
  Pack<__nv_fp8_e4m3> grads[kPack];
  Pack<T> outs[kPack];
  load_tokens(grad, at, tile, grads), load_tokens(out, at, tile, outs);
  const int64_t head = at.flat_head(grad.heads), token = token_at(tile.row(tile.x % kPack));
  const float total = token < grad.tokens ? lse[head * grad.tokens + token] : -INFINITY;
  const HeadScales& f = scales[at.head];
  const Pack<float> centre = *reinterpret_cast<const Pack<float>*>(f.value_centre + tile.column());
  float expectation = 0;
#pragma unroll
  for (int r = 0; r < kPack; ++r) {
    float product = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) product = fmaf(grads[r][i], (outs[r][i] - centre[i]) * f.expectation, product);
    product = sum_of_lanes<kLanes>(product);
    if (tile.x == r) expectation = product;
  }
  if (tile.x < kPack && token < length) {
    const float offset = total == -INFINITY ? total : fmaf(total, -kLog2E, 127 + kBackwardBits - kChordExcess);
    const int bounded = __float2int_rn(fminf(fmaxf(offset / f.fixed_score, -2 * kLargestScore), 160 * kSlopeOfABit));
    float* own = summaries + kSummaries * head * length + token;
    own[kScoreOffset * length] = __int_as_float(bounded), own[kExpectation * length] = -expectation;
    own[kLogitOffset * length] = (offset - kLeastExponent) / kExponentSpan;
  }
  store_transposed<false>(grad, at, tile, grads, transposed);
}

}  // namespace

void quantize_heads(std::vector<AttentionOperand> given, Address scales, int heads, std::vector<Address> outs,
                    int width, Stream stream) {
  const OnStream on(stream);
  PassOperands operands(given);
  if (operands.passes == 0 || operands.heads == 0) return;
  for (size_t i = 0; i < given.size(); ++i) operands.each[i].out = outs.at(i);
  operands.dispatch([&](auto element, auto rotated) {
    using T = decltype(element);
    constexpr bool kRotated = decltype(rotated)::value;
    const FittedKernel kernel(quantize_heads_kernel<T, kRotated>, kPassThreads, kPassBytes<T, kRotated>, on);
    const dim3 grid(operands.heads, std::clamp<int64_t>(kernel.resident(0) / operands.heads, 1, operands.passes));
    kernel.launch(grid, operands, reinterpret_cast<const HeadScales*>(scales), heads, width);
  });
}

void transpose_heads(int role, Heads x, Heads integers, Address scales, int heads, Address out, Address marks,
                     Stream stream) {
  const OnStream on(stream);
  const auto kernel = Role(role) == Role::query ? transpose_heads_kernel<Role::query>
                      : Role(role) == Role::key ? transpose_heads_kernel<Role::key>
                                                : transpose_heads_kernel<Role::value>;
  FittedKernel(kernel, kTileThreads, 0, on)
      .launch(blocks(x, x.tokens), x, integers, reinterpret_cast<const HeadScales*>(scales), heads / x.heads,
              reinterpret_cast<uint8_t*>(out), reinterpret_cast<uint8_t*>(marks));
}

void summarize_queries(Heads grad, Heads out, Address lse, Address scales, Address transposed, Address summaries,
                       int64_t length, Stream stream) {
  const OnStream on(stream);
  with_float_type(out.type, [&](auto element) {
    FittedKernel(summarize_kernel<decltype(element)>, kTileThreads, 0, on)
        .launch(blocks(grad, length), grad, out, reinterpret_cast<const float*>(lse),
                reinterpret_cast<const HeadScales*>(scales), reinterpret_cast<uint8_t*>(transposed),
                reinterpret_cast<float*>(summaries), length);
  });
}

}  // namespace distfp8
