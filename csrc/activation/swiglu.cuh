// SwiGLU and its backward as epilogues of the GEMM, in BF16. They give the bits of a plain GEMM and then the quantizer.
// Under a stored scale they cast. Otherwise they only measure, which spares the quantizer the first of its two passes.
#pragma once

#include "activation/curves.cuh"
#include "gemm/boxes.cuh"

namespace distfp8::matmul {

using Wide = __nv_bfloat16;
constexpr int kStrip = 64;  // columns that are taken at a time: a box of them, or half a box of their bytes

struct SwigluProblem : Problem {
  CUtensorMap rows, columns, recomputed_columns;  // gradients have a layer for the gate, and one for what it multiplies
  CastTarget target, recomputed;
  Address record;

  __device__ bool casts() const { return target.rule != ScaleRule::measure; }
};

__device__ inline Pack<Wide> pack_at(const Words& words, int i) {
  return {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
}

__device__ inline uint2 cast_pack(Values& values, float scale, Type type) {
  turn_inf_to_nan(values);
  return to_bytes(values, {scale}, type);
}

// A pack's bytes, to the i-th 16 of a box's rows.
__device__ inline void write_rows(uint32_t box, int i, uint2 bytes, int lane) {
  asm volatile("{.reg .b16 a, b, c, d; mov.b32 {a, b}, %1; mov.b32 {c, d}, %2; st.shared.b16 [%0], a;"
               " st.shared.b16 [%0 + 1024], b; st.shared.b16 [%0 + 8], c; st.shared.b16 [%0 + 1032], d;}"
               ::"r"(box + lane / 4 * 128 + (i ^ lane / 4) * 16 + lane % 4 * 2), "r"(bytes.x), "r"(bytes.y) : "memory");
}

// The same for a strip's transpose, whose box has a row for each column and 16 bytes of it for each warp.
// stmatrix transposes pairs of bytes, so lanes 4 g to 4 g + 3 first collect rows 2 g and 2 g + 1.
__device__ inline void write_columns(uint32_t box, const uint2 (&bytes)[4], int warp, int lane) {
  const bool odd = lane & 4, lower = lane & 16;
  const int source = lane % 16 / 4 * 8 + lane % 4 + 4 * lower;
  const uint32_t sent = odd ? 0x7632 : 0x5410, kept = lower ? 0x1504 : 0x5140;
  uint32_t pairs[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t a = __shfl_sync(~0u, __byte_perm(bytes[i].x, bytes[i].y, sent), source);
    const uint32_t b = __shfl_sync(~0u, __byte_perm(bytes[i].x, bytes[i].y, sent ^ 0x2222), source ^ 4);
    pairs[2 * i] = __byte_perm(a, b, kept), pairs[2 * i + 1] = __byte_perm(a, b, kept ^ 0x2222);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t* w = pairs + 4 * i;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(box + (32 * i + lane) * 128 + (warp ^ lane % 8) * 16), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
  }
}

// All lanes call this.
__device__ inline void record_amax(Address record, float largest) {
  const uint32_t bits = min(__float_as_uint(largest_in_warp(largest)), kInfinityBits);
  if (record && threadIdx.x % 32 == 0) atomicMax(in_global<uint32_t>(record), bits);
}

// A tile's halves are 128 gates and what they multiply. It stores both, and the rows of their activation. Beside fast
// sums all of that is done during the next tile's steps.
template <Sums Mode>
class Activating {
 public:
  using Job = SwigluProblem;

  __device__ Activating(const Job& job, Shared& shared, int warp, int lane)
      : p_(job), boxes_(shared, warp, lane), warp_(warp), scale_(job.casts() ? given_scale(job.target) : 0.f) {}

  __device__ void store(float (&sums)[kSums], float scale, const Tile& tile, Ring&) {
    add_bias<Wide>(p_, 0, sums, scale, boxes_.lane,
                   [&](int columns) { return tile.column + columns / kHalf * (p_.n / 2) + columns % kHalf; });
    row_ = tile.row + warp_ * kWarpRows, column_ = tile.column;
#pragma unroll
    for (int i = 0; i < 4; ++i) to_words<Wide>(sums + i * kStrip / 2, scale, held_[i % 2][i / 2]);
    if constexpr (Mode == Sums::fast) {
      due_ = 0;
    } else {
      send_strip(), activate_strip(), send_strip(), activate_strip();
      if (p_.casts()) send_rows();
    }
  }

  __device__ int due() const { return Mode == Sums::fast ? due_ : -1; }

  __device__ void resume() {
    if (due_ == 4) send_rows();
    else if (due_ % 2) activate_strip();
    else send_strip();
    due_ = due_ < 3 + p_.casts() ? due_ + 1 : -1;
  }

  __device__ void finish() const { record_amax(p_.record, largest_), boxes_.await<0>(); }

 private:
  __device__ void send_strip() {
    boxes_.send_pair(held_[0], p_.out, column_, p_.n / 2, row_, 0);
    column_ += kStrip;
  }

  // The second strip moves up, and the first one's bytes take its place.
  __device__ void activate_strip() {
    uint2 bytes[4] = {};
    float largest[2] = {};
    const auto each_pack = [&](bool casts) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Values values[1];
        activation_of<true, Wide>(Curve::silu, {pack_at(held_[0][0], i), pack_at(held_[0][1], i)}, values);
#pragma unroll
        for (int j = 0; j < kPack; ++j) largest[j / 2 % 2] = max_keeping_nan(largest[j / 2 % 2], fabsf(values[0][j]));
        if (casts) bytes[i] = cast_pack(values[0], scale_, Type::float8_e4m3fn);
      }
    };
    p_.casts() ? each_pack(true) : each_pack(false);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // Rows past the end hold the bias.
      if (row_ + boxes_.lane / 4 + 8 * h < p_.m) largest_ = max_keeping_nan(largest_, largest[h]);
    }
    move_up(held_);
#pragma unroll
    for (int i = 0; i < 4; ++i) held_[1][0][2 * i] = bytes[i].x, held_[1][0][2 * i + 1] = bytes[i].y;
  }

  __device__ void send_rows() const {
    boxes_.await<1>();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t* words = held_[i / 4][0] + i % 4 * 2;
      write_rows(boxes_[0], i, {words[0], words[1]}, boxes_.lane);
    }
    boxes_.seal();
    boxes_.send(0, p_.rows, column_ - kHalf, row_, 0);
  }

  const Job& p_;
  const Boxes boxes_;
  const int warp_;
  const float scale_;
  float largest_ = 0;
  int due_ = -1, row_, column_;
  Words held_[2][2];  // by strip, the gates and what they multiply
};

// The product is the gradient of the activation's output. The activation's input comes as an addend would, a strip to
// a stage. Casting gives the rows and columns of that input's gradient, and the activation's columns; the columns
// are put together in the stage. Measuring stores the product.
template <Type Format>
class Differentiating {
 public:
  using Job = SwigluProblem;

  __device__ Differentiating(const Job& job, Shared& shared, int warp, int lane)
      : p_(job), boxes_(shared, warp, lane), warp_(warp), scale_(job.casts() ? given_scale(job.target) : 0.f),
        recomputed_scale_(job.casts() ? given_scale(job.recomputed) : 0.f), held_(shared) {}

  __device__ void store(float (&sums)[kSums], float scale, const Tile& tile, Ring& ring) {
    Words grads[4][1];
#pragma unroll
    for (int i = 0; i < 4; ++i) to_words<Wide>(sums + i * kStrip / 2, scale, grads[i][0]);
    const int strips = tile.wide ? 4 : 2;
#pragma unroll 1
    for (int strip = 0; strip < strips; ++strip, ring.advance()) {
      ring.await();
      Pack<Wide> packs[4][3];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t box = boxes_.base + ring.stage() * sizeof(Stage);
        packs[i][0] = read_box<Wide>(box, i, boxes_.lane);
        packs[i][1] = read_box<Wide>(box + kAddendBoxBytes, i, boxes_.lane);
        packs[i][2] = pack_at(grads[0][0], i);
      }
      p_.casts() ? cast_strip(packs, tile, strip, ring) : measure_strip(packs, grads[0][0], tile, strip, ring);
      move_up(grads);
    }
    if (p_.casts()) send_cast(tile, strips - 1), due_ = 1;
  }

  __device__ int due() const { return due_; }

  __device__ void resume() {
    boxes_.await<2>();  // the last two stores are of rows, from the warp's own boxes
    held_.free(held_stage_);
    due_ = -1;
  }

  __device__ void finish() const { record_amax(p_.record, largest_), boxes_.await<0>(); }

 private:
  static constexpr int kColumnBoxBytes = kStrip * kBlockRows;

  __device__ void differentiate(const Pack<Wide> (&packs)[3], Values (&values)[3]) {
    gradients_of<true>(Curve::silu, packs, values);
    largest_ = max_keeping_nan(largest_, max_keeping_nan(largest_of(values[0]), largest_of(values[1])));
  }

  __device__ void measure_strip(const Pack<Wide> (&packs)[4][3], const Words& grad, const Tile& tile, int strip,
                                Ring& ring) {
    boxes_.await<1>();
    write_box<2>(boxes_[strip % 2], grad, boxes_.lane);
    boxes_.seal();
    boxes_.send(strip % 2, p_.out, tile.column + strip * kStrip, tile.row + warp_ * kWarpRows, 0);
    ring.free(ring.stage());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Values values[3];
      differentiate(packs[i], values);
    }
  }

  __device__ void cast_strip(const Pack<Wide> (&packs)[4][3], const Tile& tile, int strip, Ring& ring) {
    send_cast(tile, strip - 1);
    uint2 bytes[3][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Values values[3];
      differentiate(packs[i], values);
#pragma unroll
      for (int o = 0; o < 2; ++o) bytes[o][i] = cast_pack(values[o], scale_, Format);
      bytes[2][i] = cast_pack(values[2], recomputed_scale_, Type::float8_e4m3fn);
    }
    boxes_.await<0>();
    if (strip > 0) ring.free(held_stage_);
    held_stage_ = ring.stage();
#pragma unroll
    for (int o = 0; o < 3; ++o) {
      write_columns(ring.base + held_stage_ * sizeof(Stage) + o * kColumnBoxBytes, bytes[o], warp_, boxes_.lane);
#pragma unroll
      for (int i = 0; i < 4 && o < 2; ++i) write_rows(boxes_[o], strip % 2 * 4 + i, bytes[o][i], boxes_.lane);
    }
    boxes_.seal();
  }

  // Past this barrier, all warps have written this strip's columns, and have read the next strip's stage.
  __device__ void send_cast(const Tile& tile, int strip) const {
    asm volatile("bar.sync 1, %0;" ::"n"(32 * kMathWarps) : "memory");
    if (strip < 0) return;
    const int column = tile.column + strip * kStrip;
    const uint32_t box = held_.base + held_stage_ * sizeof(Stage) + warp_ * kColumnBoxBytes;
    const CUtensorMap& map = warp_ < 2 ? p_.columns : p_.recomputed_columns;
    if (warp_ < 3 && boxes_.lane == 0) tma::store(map, tile.row, column, warp_ % 2, box);
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      if (strip % 2) boxes_.send(o, p_.rows, column - kStrip, tile.row + warp_ * kWarpRows, o);
    }
    __syncwarp();
  }

  const Job& p_;
  const Boxes boxes_;
  const int warp_;
  const float scale_, recomputed_scale_;
  const Ring held_;  // frees the stage that the last strip's columns leave from
  uint32_t held_stage_;
  float largest_ = 0;
  int due_ = -1;
};

}  // namespace distfp8::matmul
