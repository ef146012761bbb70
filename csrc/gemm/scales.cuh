// Block scales: a spare warp copies them beside each stage, and the math warps weigh the stage's product by them.
#pragma once

#include "gemm/tiles.cuh"

namespace distfp8::matmul {

constexpr int kHalfSums = kHalf / 2;  // for each thread

// Four bytes at a time, so that a table may have any strides and alignment. Each 16 scales are shuffled on the way,
// so that a thread's two rows, or its four columns, are adjacent.
template <Sums Mode>
__device__ void copy_scales(const Problem& p, Shared& shared, int lane) {
  constexpr bool kColumns = Mode == Sums::scaled_columns;
  constexpr int kRowCopies = kBlockRows / 32, kColumnCopies = kColumns ? kTileColumns / 32 : 1;
  const auto copy = [](const float* to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
  };
  const int row = lane / 16 * 16 + lane % 2 * 8 + lane % 16 / 2;
  const int column = kColumns ? lane / 16 * 16 + lane / 2 % 2 * 8 + lane / 4 % 4 * 2 + lane % 2 : lane % 2 * kHalf;
  Cursor<kStages> at;
  p.for_each_tile([&](const Tile& tile) {
    uint32_t rows[kRowCopies], columns[kColumnCopies];
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) rows[i] = p.a_scales.offset(tile.row + 32 * i + row, p.m);
#pragma unroll
    for (int i = 0; i < kColumnCopies; ++i) columns[i] = p.b_scales.offset(tile.column + 32 * i + column, p.n);
    const float *a = p.a_scales.data, *b = p.b_scales.data;
#pragma unroll 1
    for (int step = 0; step < p.steps + p.epilogue_stages(tile); ++step, at.advance()) {
      mbarrier::wait(shared_address(&shared.empty[at.stage()]), at.parity() ^ 1);
      if (step < p.steps) {
        StageScales& scales = shared.scales[at.stage()];
#pragma unroll
        for (int i = 0; i < kRowCopies; ++i) copy(&scales.rows[32 * i + lane], a + rows[i]);
        float* to = kColumns ? shared.column_scales[at.stage()] : scales.halves;
#pragma unroll
        for (int i = 0; i < kColumnCopies; ++i) {
          if (kColumns || lane < 2) copy(&to[32 * i + lane], b + columns[i]);
        }
        a += p.a_scales.step_stride, b += p.b_scales.step_stride;
      }
      // Each lane arrives once its copies have landed.
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&shared.full[at.stage()]))
                   : "memory");
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Adds a stage's product to the sums, a half at a time. The tensor cores may idle during `add`, so it does the least:
// the constructor starts reading scales a step ahead, and `prepare` runs while the half is being multiplied.
// `add` calls `release` once it needs the stage no more. Of a thread's sums, those with i & 2 are in its second row.
template <Sums Mode>
struct Promotion {
  __device__ explicit Promotion(const Ring&) {}
  __device__ void prepare(const Ring&, int) {}

  template <class Release>
  __device__ void add(float* sums, float* product, int, Release release) {
    release();
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] += product[i];
  }
};

// From the current stage's StageScales.
__device__ inline void read_pair(float (&pair)[2], const Ring& ring, uint32_t offset) {
  const uint32_t at = ring.base + offsetof(Shared, scales) + ring.stage() * sizeof(StageScales) + offset;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair[0]), "=f"(pair[1]) : "r"(at) : "memory");
}

template <>
struct Promotion<Sums::scaled_halves> {
  float rows[2], halves[2], both[2], smaller[2], larger[2];
  bool extreme;  // the product of two scales may not fit, though the results do

  __device__ explicit Promotion(const Ring& ring) {
    read_pair(rows, ring, threadIdx.x / 4 * 8);
    read_pair(halves, ring, offsetof(StageScales, halves));
  }

  __device__ void prepare(const Ring&, int half) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      both[h] = halves[half] * rows[h];
      asm volatile("min.NaN.f32 %0, %2, %3; max.NaN.f32 %1, %2, %3;" : "=&f"(smaller[h]), "=f"(larger[h])
                   : "f"(halves[half]), "f"(rows[h]));
    }
    // The vote also orders every lane's reads before the release.
    extreme = __any_sync(~0u, (fminf(both[0], both[1]) < 0x1p-126f) | (fmaxf(both[0], both[1]) >= 0x1p127f));
  }

  template <class Release>
  __device__ void add(float* sums, float* product, int, Release release) {
    release();
    if (__builtin_expect(extreme, false)) {
      both[0] = larger[0], both[1] = larger[1];
#pragma unroll
      for (int i = 0; i < kHalfSums; ++i) product[i] *= smaller[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] = fmaf(product[i], both[i / 2 % 2], sums[i]);
  }
};

template <>
struct Promotion<Sums::scaled_columns> {
  static constexpr int kGroups = kHalfSums / 8, kEarly = GEMM_EARLY_COLUMNS;
  float rows[2], columns[kGroups][4];
  uint32_t address;
  // A row's scale is above 1, so its product with a column's may overflow, though the results do not. A product that
  // underflows is left to lose bits gradually, which only results below 2^-94 can feel.
  bool large;

  __device__ explicit Promotion(const Ring& ring) { read_pair(rows, ring, threadIdx.x / 4 * 8); }

  __device__ void prepare(const Ring& ring, int half) {
    address = ring.base + offsetof(Shared, column_scales) + (ring.stage() * kTileColumns + half * kHalf) * 4 +
              threadIdx.x % 4 * 16;
#pragma unroll
    for (int group = 0; group < kEarly; ++group) read(group);
    if (half == 0) large = __any_sync(~0u, fmaxf(rows[0], rows[1]) > 1);
  }

  template <class Release>
  __device__ void add(float* sums, float* product, int, Release release) {
    if (__builtin_expect(large, false)) {
      const float inner[] = {rows[0] > 1 ? 1 : rows[0], rows[1] > 1 ? 1 : rows[1]};  // fminf would hide a NaN
      const float outer[] = {fmaxf(rows[0], 1), fmaxf(rows[1], 1)};
      each_sum(release, [&](int i, int h, float column) {
        sums[i] = fmaf(product[i] * (inner[h] * column), outer[h], sums[i]);
      });
    } else {
      each_sum(release, [&](int i, int h, float column) { sums[i] = fmaf(product[i], rows[h] * column, sums[i]); });
    }
  }

 private:
  __device__ void read(int group) {
    float* c = columns[group];
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3])
                 : "r"(address + 64 * group) : "memory");
  }

  template <class Release, class Body>
  __device__ void each_sum(Release release, Body body) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int j = 0; j < 8; ++j) body(8 * group + j, j / 2 % 2, columns[group][j / 4 * 2 + j % 2]);
      if (group + kEarly < kGroups) read(group + kEarly);
      if (group + kEarly == kGroups) {
        __syncwarp();  // orders every lane's reads before the release
        release();
      }
    }
  }
};

}  // namespace distfp8::matmul
