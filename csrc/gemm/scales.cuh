// Block scales: spare warps copy them beside each stage, and the math warps weigh the stage's product by them.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/draws.cuh"

namespace distfp8::matmul {

constexpr int kHalfSums = kHalf / 2;  // for each thread

// Four bytes at a time, so that a table may have any strides and alignment. Each 16 scales are shuffled on the way,
// so that a thread's two rows, or its four columns, are adjacent.
template <Sums Mode, class Job>
__device__ void copy_scales(const Job& p, Shared& shared, int thread) {
  constexpr bool kColumns = Mode == Sums::scaled_columns;
  constexpr int kCopying = 32 * copiers_of(Mode);
  constexpr int kRowCopies = kBlockRows / kCopying, kColumnCopies = kColumns ? kTileColumns / kCopying : 1;
  const auto copy = [](const float* to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
  };
  const int row = thread / 16 * 16 + thread % 2 * 8 + thread % 16 / 2;
  const int column = kColumns ? thread / 16 * 16 + thread / 2 % 2 * 8 + thread / 4 % 4 * 2 + thread % 2
                              : thread % 2 * kHalf;
  Cursor<kStages> at;
  for_each_tile(p, shared, [&](const typename Job::Piece& tile, uint32_t) {
    uint32_t rows[kRowCopies], columns[kColumnCopies];
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) rows[i] = p.a_scales.offset(tile.row + kCopying * i + row, p.rows_of(tile));
#pragma unroll
    for (int i = 0; i < kColumnCopies; ++i) columns[i] = p.b_scales.offset(tile.column + kCopying * i + column, p.n);
    const float *a = p.a_scales_of(tile), *b = p.b_scales_of(tile);
#pragma unroll 1
    for (int step = 0; step < p.steps_of(tile) + p.epilogue_stages(tile); ++step, at.advance()) {
      mbarrier::wait(shared_address(&shared.empty[at.stage()]), at.parity() ^ 1);
      if (step < p.steps_of(tile)) {
        float* to = shared.row_scales[at.stage()];
#pragma unroll
        for (int i = 0; i < kRowCopies; ++i) copy(&to[kCopying * i + thread], a + rows[i]);
        to = kColumns ? shared.column_scales[at.stage()] : shared.half_scales[at.stage()];
#pragma unroll
        for (int i = 0; i < kColumnCopies; ++i) {
          if (kColumns || thread < 2) copy(&to[kCopying * i + thread], b + columns[i]);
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

__device__ inline void await_product(float* product) {
  wgmma::wait<0>();
  wgmma::pin<kHalfSums>(product);
}

// An addition takes a cycle more if both its registers are even or both are odd, and the promoted loop has no cycle to
// spare. The assembler often allocates them so. Products lie in order, so stores that want each pair of sums swapped
// put every sum in the other bank. They never run.
template <int Count>
__device__ void keep_banks_apart(const float* sums, bool never) {
  if (!never) return;
#pragma unroll
  for (int i = 0; i < Count; i += 2)
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(0), "f"(sums[i + 1]), "f"(sums[i]));
}

// Adds a tile's products to its sums, a half at a time. The tensor cores may idle during `add`, so it does the least:
// `prepare` runs while the half is being multiplied, and `look_ahead` once the next stage is there. If
// `add_extremes` acts, it leaves `add` only zeros. Sums with i & 2 are in a thread's second row.
template <Sums Mode, int Halves>
struct Promotion {
  __device__ Promotion(const Ring&, int, int) {}
  __device__ void prepare(float*, float*, const Ring&, int) {}
  __device__ void look_ahead(const Ring&) {}
  __device__ void add_extremes(float*, float*) {}

  __device__ void add(float* sums, const float* product, const Ring&, int) {
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] += product[i];
  }
};

__device__ inline void read_pair(float (&pair)[2], uint32_t at) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair[0]), "=f"(pair[1]) : "r"(at) : "memory");
}

// The compiler would otherwise regroup the sum, and keep a register for the lane's part of each address.
__device__ inline uint32_t in_lane(uint32_t warps_address, uint32_t offset) {
  asm volatile("add.u32 %0, %0, %1;" : "+r"(warps_address) : "r"(offset));
  return warps_address;
}

// Where the current stage's scales start for the 16 rows that are `warp`th in the block.
__device__ inline uint32_t rows_of(const Ring& ring, int warp) {
  return ring.base + offsetof(Shared, row_scales) + (ring.stage() * kBlockRows + warp * kWarpRows) * 4;
}

// Of two scales whose product may not fit though the result does, the smaller is applied first. A NaN gives two.
__device__ inline float2 in_order(float a, float b) {
  float2 pair;
  asm volatile("min.NaN.f32 %0, %2, %3; max.NaN.f32 %1, %2, %3;" : "=&f"(pair.x), "=f"(pair.y) : "f"(a), "f"(b));
  return pair;
}

template <int Halves>
struct Promotion<Sums::scaled_halves, Halves> {
  const int warp, lane;
  float rows[2], checked[2], halves[2], both[2];

  __device__ Promotion(const Ring& ring, int warp, int lane) : warp(warp), lane(lane) { look_ahead(ring); }

  __device__ void look_ahead(const Ring& ring) {
    read_pair(rows, in_lane(rows_of(ring, warp), lane / 4 * 8));
    read_pair(halves, ring.base + offsetof(Shared, half_scales) + ring.stage() * 8);
    // A warpgroup must wait for its product at one place, so each of its warps checks all its rows.
    read_pair(checked, in_lane(rows_of(ring, warp / 4 * 4), lane * 8));
  }

  __device__ void prepare(float* sums, float* product, const Ring&, int half) {
    both[0] = halves[half] * rows[0], both[1] = halves[half] * rows[1];
    const float x = halves[half] * checked[0], y = halves[half] * checked[1];
    // The vote also orders every lane's reads before the stage is freed.
    const bool extreme = __any_sync(~0u, (fminf(x, y) < 0x1p-126f) | (fmaxf(x, y) >= 0x1p127f));
    if (extreme) await_product(product), add_in_order(sums, product, half);
  }

  __device__ void add_extremes(float*, float*) {}  // `prepare` has

  __device__ void add(float* sums, const float* product, const Ring&, int) {
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] = fmaf(product[i], both[i / 2 % 2], sums[i]);
  }

 private:
  __device__ void add_in_order(float* sums, const float* product, int half) {
    const float2 scales[] = {in_order(halves[half], rows[0]), in_order(halves[half], rows[1])};
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] = fmaf(product[i] * scales[i / 2 % 2].x, scales[i / 2 % 2].y, sums[i]);
    both[0] = both[1] = 0;
  }
};

// Under column scales each sum takes two multiplications. Their count sets the speed, wherever they are placed.
template <int Halves>
struct Promotion<Sums::scaled_columns, Halves> {
  static constexpr int kGroups = kHalfSums / 8;
  static constexpr int kAhead = 6;  // groups that are read during the step before
  // A product is 0, or between 2^-25 and 2^32, so it can take any row scale between these first.
  static constexpr float kLeast = 0x1p-100f, kMost = 0x1p95f;
  const int warp, lane;
  // Shuffled so that it stays in a register. Made afresh it lands in one of the product's, which then awaits the reads.
  const uint32_t column_offset = __shfl_sync(~0u, lane % 4 * 16, lane);
  float next_rows[2], rows[2], columns[kGroups][4];
  bool extreme;

  __device__ Promotion(const Ring& ring, int warp, int lane) : warp(warp), lane(lane) {
    look_ahead(ring);
#pragma unroll
    for (int group = 0; group < kAhead; ++group) read(ring, group);
  }

  __device__ void look_ahead(const Ring& ring) { read_rows(ring, 0); }

  __device__ void prepare(float*, float*, const Ring& ring, int half) {
#pragma unroll
    for (int group = kAhead; group < kGroups; ++group) {
      if (half == 0) read(ring, group);
    }
    rows[0] = next_rows[0], rows[1] = next_rows[1];
    const bool safe = (rows[0] >= kLeast) & (rows[0] <= kMost) & (rows[1] >= kLeast) & (rows[1] <= kMost);
    extreme = __any_sync(~0u, !safe);  // also orders every lane's reads before the stage is freed
    if (half < Halves - 1) read_rows(ring, half + 1);
  }

  __device__ void add_extremes(float* sums, float* product) const {
    if (!extreme) return;
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) {
      const float2 scales = in_order(rows[i / 2 % 2], column_of(i));
      product[i] *= scales.x;
      sums[i] = fmaf(product[i], scales.y, sums[i]);
      product[i] *= 0;  // constants would crowd out the uniform registers
    }
  }

  __device__ void add(float* sums, const float* product, const Ring& ring, int half) {
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) {
      sums[i] = fmaf(product[i] * rows[i / 2 % 2], column_of(i), sums[i]);
      if (half == Halves - 1 && i % 8 == 7 && i / 8 < kAhead) read(ring, i / 8);
    }
  }

 private:
  __device__ float column_of(int sum) const { return columns[sum / 8][sum % 8 / 4 * 2 + sum % 2]; }

  __device__ void read_rows(const Ring& ring, int half) {
    read_pair(next_rows, in_lane(rows_of(ring, warp ^ 4 * half), lane / 4 * 8));
  }

  __device__ void read(const Ring& ring, int group) {
    const int column = corner_of<Sums::scaled_columns>(warp / 4, 0, Halves == 2).column;
    const uint32_t at = ring.base + offsetof(Shared, column_scales) + (ring.stage() * kTileColumns + column) * 4;
    float* c = columns[group];
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3])
                 : "r"(in_lane(at, column_offset) + 64 * group) : "memory");
  }
};

}  // namespace distfp8::matmul
