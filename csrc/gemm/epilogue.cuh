// From a warp's 16 rows of sums to global memory. Each warp stores by itself, so none waits for another.
#pragma once

#include "common/pack.cuh"
#include "gemm/gate.cuh"

namespace distfp8::matmul {

constexpr int kSums = kTileColumns / 2;  // for each thread

// Writes 128 bytes of each row in TMA's swizzle, under which 16-byte unit u of row r lies at u ^ r % 8.
template <class Out>
__device__ void fill_box(uint32_t box, const float* sums, float scale, int lane) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(Out) == 2) {
      const float* s = sums + 8 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(box + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16),
                   "r"(pack_pair<Out>(s[0] * scale, s[1] * scale)), "r"(pack_pair<Out>(s[2] * scale, s[3] * scale)),
                   "r"(pack_pair<Out>(s[4] * scale, s[5] * scale)), "r"(pack_pair<Out>(s[6] * scale, s[7] * scale))
                   : "memory");
    } else {
      const uint32_t at = box + lane / 4 * 128 + ((2 * i + lane % 4 / 2) ^ lane / 4) * 16 + lane % 2 * 8;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at + h * 1024), "f"(sums[4 * i + 2 * h] * scale),
                     "f"(sums[4 * i + 2 * h + 1] * scale) : "memory");
      }
    }
  }
}

class Epilogue {
 public:
  __device__ Epilogue(const Problem& problem, Shared& shared, int warp, int lane)
      : p_(problem), boxes_(shared_address(shared.boxes[warp])), stored_(&shared.stored[warp]), lane_(lane) {}

  // `row` is this warp's first.
  __device__ void store(float (&sums)[kSums], float scale, int row, const Tile& tile) {
    switch (p_.out_type) {
      case Type::bfloat16: store_as<__nv_bfloat16>(sums, scale, row, tile); break;
      case Type::float16: store_as<__half>(sums, scale, row, tile); break;
      default: store_as<float>(sums, scale, row, tile);
    }
    unreported_ = p_.counts;
  }

  // Tells the counting warp of the last tile. Called a little into the next one, by when its stores have landed.
  __device__ void report() {
    if (!unreported_) return;
    if (lane_ == 0) {
      tma::wait_until_written();
      tma::fence_global();  // orders TMA's writes before the release below
      publish(stored_, *stored_ + 1);
    }
    __syncwarp();
    unreported_ = false;
  }

 private:
  template <class Out>
  __device__ void store_as(float (&sums)[kSums], float scale, int row, const Tile& tile) {
    constexpr int kBoxColumns = 128 / sizeof(Out);
    const int column_in_part = tile.column - tile.part * p_.order.columns * kTileColumns;
    if (p_.bias) {
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        const int column = tile.column + i / 2 * 8 + lane_ % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
        const float bias = column < p_.n ? float(static_cast<const Out*>(p_.bias)[column]) : 0.f;
        sums[at] = fmaf(sums[at], scale, bias), sums[at + 2] = fmaf(sums[at + 2], scale, bias);
      }
      scale = 1;
    }
#pragma unroll
    for (int i = 0; i < kTileColumns / kBoxColumns; ++i) {
      if (i * kBoxColumns == kHalf && !tile.wide) break;
      const uint32_t box = boxes_ + next_box_ * kBoxBytes;
      next_box_ = (next_box_ + 1) % kBoxes;
      if (lane_ == 0) tma::wait_until_read<kBoxes - 1>();
      __syncwarp();
      fill_box<Out>(box, sums + i * kBoxColumns / 2, scale, lane_);
      tma::fence_shared();  // orders each lane's writes before TMA's read
      __syncwarp();
      if (lane_ == 0) tma::store(p_.out, column_in_part + i * kBoxColumns, row, tile.part, box, p_.accumulate);
    }
  }

  const Problem& p_;
  const uint32_t boxes_;
  uint32_t* const stored_;
  const int lane_;
  uint32_t next_box_ = 0;
  bool unreported_ = false;
};

}  // namespace distfp8::matmul
