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

template <Sums Mode>
class Epilogue {
 public:
  __device__ Epilogue(const Problem& problem, Shared& shared, int warp, int lane)
      : p_(problem), shared_(shared), warp_base_(shared_address(&shared) + warp * kBoxBytes), warp_(warp),
        lane_(lane) {}

  __device__ void store(float (&sums)[kSums], float scale, const Tile& tile, Ring& ring) {
    switch (p_.out_type) {
      case Type::bfloat16: store_as<__nv_bfloat16>(sums, scale, tile, ring); break;
      case Type::float16: store_as<__half>(sums, scale, tile, ring); break;
      default: store_as<float>(sums, scale, tile, ring);
    }
    if (p_.counts) due_ = 2;
  }

  // The step of the next tile in which to `settle`, by when the last one's stores should be done; or -1.
  __device__ int due() const { return due_; }

  // Tells the counting warp of the last tile.
  __device__ void settle() {
    const uint32_t thread = thread_afresh();
    if (thread % 32 == 0) {
      uint32_t* stored = &shared_.stored[thread / 32];
      tma::wait_until_written();
      tma::fence_global();  // orders TMA's writes before the release below
      publish(stored, *stored + 1);
    }
    __syncwarp();
    due_ = -1;
  }

 private:
  static constexpr int kBoxes = Mode == Sums::scaled_columns ? 1 : 2;  // that each warp has in flight

  template <class Out>
  __device__ void store_as(float (&sums)[kSums], float scale, const Tile& tile, Ring& ring) {
    constexpr int kBoxColumns = 128 / sizeof(Out);
    const int column_in_part = p_.column_in_part(tile), row = tile.row + warp_ % 4 * kWarpRows;
    // Of the sums that are so many columns into this warp's.
    const auto place_of = [&](int columns) {
      const Corner corner = corner_of<Mode>(warp_ / 4, columns / kHalf, tile.wide);
      return Corner{corner.row, corner.column + columns % kHalf};
    };
    if (p_.bias) {
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        const int column = tile.column + place_of(i / 2 * 8).column + lane_ % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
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
      const uint32_t box = warp_base_ + (i % kBoxes ? offsetof(Shared, second_boxes) : offsetof(Shared, boxes));
      if (lane_ == 0) tma::wait_until_read<kBoxes - 1>();
      __syncwarp();
      fill_box<Out>(box, values, lane_);
      tma::fence_shared();  // orders each lane's writes before TMA's read, and its reads of the addend before a refill
      __syncwarp();
      const Corner place = place_of(i * kBoxColumns);
      if (lane_ == 0) tma::store(p_.out, column_in_part + place.column, row + place.row, tile.part, box);
      if (p_.addend_boxes && in_stage == kAddendBoxesPerStage - 1) {
        ring.free(ring.stage());
        ring.advance();
      }
    }
  }

  const Problem& p_;
  Shared& shared_;
  const uint32_t warp_base_;  // Shared's address, moved on to this warp's rows of any box
  const int warp_, lane_;
  int due_ = -1;
};

}  // namespace distfp8::matmul
