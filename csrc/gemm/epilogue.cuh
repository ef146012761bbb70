// From a warp's 16 rows of sums to global memory. Each warp stores by itself, so none waits for another.
#pragma once

#include "common/pack.cuh"
#include "gemm/gate.cuh"

namespace distfp8::matmul {

constexpr int kSums = kTileColumns / 2;  // for each thread

// This lane's place in the i-th 32 bytes of a box's rows. Under TMA's swizzle, 16-byte unit u of row r lies at
// u ^ r % 8. Sixteen-bit values move as 8 x 8 matrices, and FP32 in pairs, with the lane's second row 1024 bytes on.
template <class Out>
__device__ uint32_t place_in_box(int i, int lane) {
  return sizeof(Out) == 2 ? lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16
                          : lane / 4 * 128 + ((2 * i + lane % 4 / 2) ^ lane / 4) * 16 + lane % 2 * 8;
}

template <class Out>
__device__ void fill_box(uint32_t box, const float* sums, int lane) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t at = box + place_in_box<Out>(i, lane);
    if constexpr (sizeof(Out) == 2) {
      const float* s = sums + 8 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(at), "r"(pack_pair<Out>(s[0], s[1])), "r"(pack_pair<Out>(s[2], s[3])),
                   "r"(pack_pair<Out>(s[4], s[5])), "r"(pack_pair<Out>(s[6], s[7])) : "memory");
    } else {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at + h * 1024), "f"(sums[4 * i + 2 * h]),
                     "f"(sums[4 * i + 2 * h + 1]) : "memory");
      }
    }
  }
}

// sums = sums * scale + box
template <class Out>
__device__ void add_box(uint32_t box, float* sums, float scale, int lane) {
  constexpr int kCount = 16 / sizeof(Out);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t at = box + place_in_box<Out>(i, lane);
    Pack<Out> pack;
    uint32_t* w = pack.words;
    if constexpr (sizeof(Out) == 2) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(at) : "memory");
    } else {
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%4]; ld.shared.v2.b32 {%2, %3}, [%4 + 1024];"
                   : "=&r"(w[0]), "=&r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(at) : "memory");
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const bool masks = std::is_same_v<Out, __nv_bfloat16> && j % 2;  // the conversion would take two shifts
      const float addend = masks ? __uint_as_float(w[j / 2] & 0xffff0000) : pack[j];
      sums[kCount * i + j] = fmaf(sums[kCount * i + j], scale, addend);
    }
  }
}

// Each warp has so many `Boxes` of output in flight.
template <int Boxes>
class Epilogue {
 public:
  __device__ Epilogue(const Problem& problem, Shared& shared, int warp, int lane)
      : p_(problem), stored_(&shared.stored[warp]), warp_base_(shared_address(&shared) + warp * kBoxBytes),
        lane_(lane) {}

  // `row` is this warp's first.
  __device__ void store(float (&sums)[kSums], float scale, int row, const Tile& tile, Ring& ring) {
    switch (p_.out_type) {
      case Type::bfloat16: store_as<__nv_bfloat16>(sums, scale, row, tile, ring); break;
      case Type::float16: store_as<__half>(sums, scale, row, tile, ring); break;
      default: store_as<float>(sums, scale, row, tile, ring);
    }
    if (p_.counts) due_ = 2;
  }

  // The step of the next tile in which to `settle`, by when the last one's stores should be done; or -1.
  __device__ int due() const { return due_; }

  // Gives back the stage that the last tile borrowed, or tells the counting warp of that tile.
  __device__ void settle(const Ring& ring) {
    if (GEMM_BORROW_STAGE && !p_.counts) {
      if (lane_ == 0) tma::wait_until_read<0>();
      __syncwarp();
      ring.free(borrowed_, lane_);
    } else if (lane_ == 0) {
      tma::wait_until_written();
      tma::fence_global();  // orders TMA's writes before the release below
      publish(stored_, *stored_ + 1);
    }
    __syncwarp();
    due_ = -1;
  }

 private:
  template <class Out>
  __device__ void store_as(float (&sums)[kSums], float scale, int row, const Tile& tile, Ring& ring) {
    constexpr int kBoxColumns = 128 / sizeof(Out);
    const int column_in_part = p_.column_in_part(tile);
    const bool borrows = sizeof(Out) == 2 && p_.borrows_stage(tile);
    if (borrows) {
      ring.await();
      borrowed_ = ring.stage(), due_ = 1;
      ring.advance();
    }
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
      float* values = sums + i * kBoxColumns / 2;
      const int in_stage = i % kAddendBoxesPerStage;
      if (p_.addend_boxes) {
        if (in_stage == 0) ring.await();
        add_box<Out>(warp_base_ + ring.stage() * sizeof(Stage) + in_stage * kAddendBoxBytes, values, scale, lane_);
      } else {
#pragma unroll
        for (int j = 0; j < kBoxColumns / 2; ++j) values[j] *= scale;
      }
      // A tile has an even number of boxes, so each starts with the first.
      uint32_t box = warp_base_ + (i % Boxes ? offsetof(Shared, second_boxes) : offsetof(Shared, boxes));
      if (borrows && i >= Boxes) {
        box = warp_base_ + borrowed_ * sizeof(Stage) + (i - Boxes) * sizeof(Shared::boxes);
      } else {
        if (lane_ == 0) tma::wait_until_read<Boxes - 1>();
        __syncwarp();
      }
      fill_box<Out>(box, values, lane_);
      tma::fence_shared();  // orders each lane's writes before TMA's read, and its reads of the addend before a refill
      __syncwarp();
      if (lane_ == 0) tma::store<GEMM_STREAM_OUTPUT>(p_.out, column_in_part + i * kBoxColumns, row, tile.part, box);
      if (p_.addend_boxes && in_stage == kAddendBoxesPerStage - 1) {
        ring.free(ring.stage(), lane_);
        ring.advance();
      }
    }
  }

  const Problem& p_;
  uint32_t* const stored_;
  const uint32_t warp_base_;  // Shared's address, moved on to this warp's rows of any box
  const int lane_;
  int due_ = -1;
  uint32_t borrowed_ = 0;
};

}  // namespace distfp8::matmul
