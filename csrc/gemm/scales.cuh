// Block scales: spare warps copy them beside each stage, and the math warps weigh the stage's product by them.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/tiles.cuh"

namespace distfp8::matmul {

constexpr int kHalfSums = kHalf / 2;  // for each thread

// Four bytes at a time, so that a table may have any strides and alignment. Each 16 scales are shuffled on the way,
// so that a thread's two rows, or its four columns, are adjacent.
template <Sums Mode>
__device__ void copy_scales(const Problem& p, Shared& shared, int thread) {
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
  p.for_each_tile([&](const Tile& tile) {
    uint32_t rows[kRowCopies], columns[kColumnCopies];
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) rows[i] = p.a_scales.offset(tile.row + kCopying * i + row, p.m);
#pragma unroll
    for (int i = 0; i < kColumnCopies; ++i) columns[i] = p.b_scales.offset(tile.column + kCopying * i + column, p.n);
    const float *a = p.a_scales.data, *b = p.b_scales.data;
#pragma unroll 1
    for (int step = 0; step < p.steps + p.epilogue_stages(tile); ++step, at.advance()) {
      mbarrier::wait(shared_address(&shared.empty[at.stage()]), at.parity() ^ 1);
      if (step < p.steps) {
        float* to = shared.row_scales[at.stage()];
#pragma unroll
        for (int i = 0; i < kRowCopies; ++i) copy(&to[kCopying * i + thread], a + rows[i]);
        to = kColumns ? shared.column_scales.stages[at.stage()] : shared.half_scales[at.stage()];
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

// Adds a tile's products to its sums, a half at a time. The tensor cores may idle during `add`, so it does the least:
// `prepare` runs while the half is being multiplied, and `look_ahead` once the next stage is there. `add_extremes` is
// the last to read a stage, and if it acts it leaves `add` only zeros. Sums with i & 2 are in a thread's second row.
template <Sums Mode, int Halves>
struct Promotion {
  __device__ Promotion(const Ring&, int, int) {}
  __device__ void prepare(float*, float*, const Ring&, int) {}
  __device__ void look_ahead(const Ring&) {}
  __device__ void add_extremes(float*, float*, const Ring&, const Ring&, int) {}

  __device__ void add(float* sums, const float* product, const Ring&, int) {
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] += product[i];
  }
};

__device__ inline void read_pair(float (&pair)[2], uint32_t at) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair[0]), "=f"(pair[1]) : "r"(at) : "memory");
}

__device__ inline void write_pair(uint32_t at, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at), "f"(first), "f"(second) : "memory");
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
  bool extreme;

  __device__ Promotion(const Ring& ring, int warp, int lane) : warp(warp), lane(lane) { look_ahead(ring); }

  __device__ void look_ahead(const Ring& ring) {
    read_pair(rows, in_lane(rows_of(ring, warp), lane / 4 * 8));
    read_pair(halves, ring.base + offsetof(Shared, half_scales) + ring.stage() * 8);
    // A warpgroup must wait for its product at one place, so each of its warps checks all its rows.
    if (GEMM_BRANCH_EARLY) read_pair(checked, in_lane(rows_of(ring, warp / 4 * 4), lane * 8));
  }

  __device__ void prepare(float* sums, float* product, const Ring&, int half) {
    both[0] = halves[half] * rows[0], both[1] = halves[half] * rows[1];
    const float x = GEMM_BRANCH_EARLY ? halves[half] * checked[0] : both[0];
    const float y = GEMM_BRANCH_EARLY ? halves[half] * checked[1] : both[1];
    // The vote also orders every lane's reads before the stage is freed.
    extreme = __any_sync(~0u, (fminf(x, y) < 0x1p-126f) | (fmaxf(x, y) >= 0x1p127f));
    if (GEMM_BRANCH_EARLY && extreme) await_product(product), add_in_order(sums, product, half);
  }

  __device__ void add_extremes(float* sums, float* product, const Ring& ring, const Ring&, int half) {
    if (GEMM_BRANCH_EARLY || !extreme) return;
    Promotion(ring, warp, lane).add_in_order(sums, product, half);
    both[0] = both[1] = 0;
    __syncwarp();  // orders every lane's reads before the stage is freed
  }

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

// The units of a lane's two rows wait in shared memory, as the registers are full. Four lanes share them.
__device__ inline uint32_t unit_of(const Ring& ring, int warp, int lane, int half) {
  constexpr int kUnits = offsetof(Shared, column_scales) + offsetof(ColumnScales, units);
  return in_lane(ring.base + kUnits + (half * kBlockRows + warp * kWarpRows) * 4, lane / 4 * 8);
}

// At a tile's end. Wide and narrow tiles must share this call, or the assembler spills half of the sums.
__device__ inline void apply_units(float* sums, const Ring& ring, int warp, int lane) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float unit[2];
    read_pair(unit, unit_of(ring, warp, lane, half));
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[half * kHalfSums + i] *= unit[i / 2 % 2];
  }
  __syncwarp();  // orders every lane's reads before the next tile's reset
}

// Under column scales each sum takes two multiplications. If it is kept in units of its row's latest scale, one of
// them needs no product and moves to `prepare`. Once a warp meets a scale under which that could overflow, all is
// `extreme` until the tile's end. The unit is then -1, whose sign says so.
template <int Halves>
struct Promotion<Sums::scaled_columns, Halves> {
  static constexpr int kGroups = kHalfSums / 8;
  // A product is 0, or between 2^-25 and 2^32. So a sum of 2^19 steps fits in any unit between these.
  static constexpr float kLeast = GEMM_ROW_UNITS ? 0x1p-60f : 0x1p-100f, kMost = GEMM_ROW_UNITS ? 0x1p8f : 0x1p95f;
  const int warp, lane;
  // Shuffled so that it stays in a register. Made afresh it lands in one of the product's, which then awaits the reads.
  const uint32_t column_offset = __shfl_sync(~0u, lane % 4 * 16, lane);
  float rows[2], unit[2], columns[kGroups][4];
  bool extreme;

  __device__ Promotion(const Ring& ring, int warp, int lane) : warp(warp), lane(lane) {
#pragma unroll
    for (int half = 0; half < 2 * GEMM_ROW_UNITS; ++half) write_pair(unit_of(ring, warp, lane, half), 1, 1);
    look_ahead(ring);
#pragma unroll
    for (int group = 0; group < GEMM_COLUMNS_AHEAD; ++group) read(ring, group);
  }

  __device__ void look_ahead(const Ring& ring) { read_rows(ring, 0, lane); }

  __device__ void prepare(float* sums, float*, const Ring& ring, int half) {
#pragma unroll
    for (int group = GEMM_COLUMNS_AHEAD; group < kGroups; ++group) {
      if (half == 0) read(ring, group);
    }
    bool risky = !((rows[0] >= kLeast) & (rows[0] <= kMost) & (rows[1] >= kLeast) & (rows[1] <= kMost));
    if (GEMM_ROW_UNITS) {
      risky |= (unit[0] < 0) | (half == 0 ? has_large_column() : extreme);
      rescale(sums);
    } else {
      unit[0] = rows[0], unit[1] = rows[1];
    }
    extreme = __any_sync(~0u, risky);  // also orders every lane's reads before the unit changes or the stage is freed
    if (GEMM_ROW_UNITS) {
      write_pair(unit_of(ring, warp, lane, half), unit[0], unit[1]);
      if (half < Halves - 1) wgmma::keep_order<-2>(warp);  // the last half has the next stage's barrier for this
    }
    if (half < Halves - 1) read_rows(ring, half + 1, lane);
  }

  __device__ void add_extremes(float* sums, float* product, const Ring& ring, const Ring& next, int half) {
    if (!extreme) return;
    if (!GEMM_ROW_UNITS) return add_in_order(sums, product, unit, 1);
    // There are no spare registers, so this borrows those of `look_ahead`.
    read_rows(ring, half, thread_afresh() % 32);
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] *= -unit[i / 2 % 2];
    add_in_order(sums, product, rows, -1);
    __syncwarp();  // orders every lane's reads before the unit changes or the stage is freed
    write_pair(unit_of(ring, warp, lane, half), -1, -1);
    read_rows(next, (half + 1) % Halves, thread_afresh() % 32);
  }

  __device__ void add(float* sums, const float* product, const Ring& ring, int half) {
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) {
      sums[i] = fmaf(GEMM_ROW_UNITS ? product[i] : product[i] * unit[i / 2 % 2], column_of(i), sums[i]);
      if (half == Halves - 1 && i % 8 == 7 && i / 8 < GEMM_COLUMNS_AHEAD) read(ring, i / 8);
    }
  }

 private:
  __device__ float column_of(int sum) const { return columns[sum / 8][sum % 8 / 4 * 2 + sum % 2]; }

  __device__ void read_rows(const Ring& ring, int half, int lane) {
    read_pair(rows, in_lane(rows_of(ring, warp ^ 4 * half), lane / 4 * 8));
    if (GEMM_ROW_UNITS) read_pair(unit, unit_of(ring, warp, lane, half));
  }

  __device__ void read(const Ring& ring, int group) {
    const int column = corner_of<Sums::scaled_columns>(warp / 4, 0, Halves == 2).column;
    const uint32_t at = ring.base + offsetof(Shared, column_scales) + (ring.stage() * kTileColumns + column) * 4;
    float* c = columns[group];
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3])
                 : "r"(in_lane(at, column_offset) + 64 * group) : "memory");
  }

  __device__ void add_in_order(float* sums, float* product, const float (&row)[2], float sign) const {
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) {
      const float2 scales = in_order(row[i / 2 % 2], column_of(i));
      product[i] *= scales.x;
      sums[i] = fmaf(sign * product[i], scales.y, sums[i]);
      product[i] *= 0;  // constants would crowd out the uniform registers
    }
  }

  __device__ void rescale(float* sums) {
    float ratios[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float next = unit[h] < 0 ? -1 : fminf(fmaxf(rows[h], kLeast), kMost);
      asm("div.approx.ftz.f32 %0, %1, %2;" : "=f"(ratios[h]) : "f"(unit[h]), "f"(next));
      unit[h] = next;
    }
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] *= ratios[i / 2 % 2];
    wgmma::pin<kHalfSums>(sums);
  }

  __device__ bool has_large_column() const {
    uint32_t most = 0;  // as bits, NaN and negatives are the largest
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const float* pair = &columns[i / 2][i % 2 * 2];
      most = __vimax3_u32(most, __float_as_uint(pair[0]), __float_as_uint(pair[1]));
    }
    return most > __float_as_uint(kMost);
  }
};

}  // namespace distfp8::matmul
