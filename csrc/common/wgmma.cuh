// Hopper's warpgroup matrix instructions, for FP8 operands in shared memory.
#pragma once

#include <cstdint>

namespace distfp8::wgmma {

// Of a tile whose rows are 128 bytes of the contracted dimension, under TMA's 128-byte swizzle.
// Adding n to a descriptor moves it 16 n bytes on.
__device__ inline uint32_t descriptor(uint32_t shared_address) { return (shared_address & 0x3ffff) >> 4; }

// The upper word is constant, and is added last so that no arithmetic carries into it.
__device__ inline uint64_t completed(uint32_t descriptor) {
  constexpr uint64_t swizzle_128 = 1ull << 62, eight_rows_apart = (1024ull / 16) << 32;
  return swizzle_128 | eight_rows_apart | descriptor;
}

// Orders earlier register accesses before the wgmmas that follow.
__device__ inline void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int StillRunning>
__device__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

// Keeps the compiler from moving accesses to accumulators across a wait.
template <int Count>
__device__ void pin(float* d) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

#define WGMMA_FIRST_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_SECOND_64 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_16(i) WGMMA_4(i), WGMMA_4(i + 4), WGMMA_4(i + 8), WGMMA_4(i + 12)
#define WGMMA_64(i) WGMMA_16(i), WGMMA_16(i + 16), WGMMA_16(i + 32), WGMMA_16(i + 48)
#define WGMMA(types)                                                                                          \
  if constexpr (N == 128) {                                                                                   \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32." types   \
                 " {" WGMMA_FIRST_64 "}, %64, %65, p, 1, 1;}"                                                 \
                 : WGMMA_64(0)                                                                                \
                 : "l"(a), "l"(b), "r"(int(add)));                                                            \
  } else {                                                                                                    \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256k32.f32." types  \
                 " {" WGMMA_FIRST_64 ", " WGMMA_SECOND_64 "}, %128, %129, p, 1, 1;}"                          \
                 : WGMMA_64(0), WGMMA_64(64)                                                                  \
                 : "l"(a), "l"(b), "r"(int(add)));                                                            \
  }

enum class Formats { e4m3_e4m3, e5m2_e4m3, e4m3_e5m2 };

// d (+)= a[64 x 32] @ b[N x 32].T. Of warp w's 16 rows, d[4 j + 2 h + c] is row lane / 4 + 8 h and
// column 8 j + 2 (lane % 4) + c.
template <int N, Formats F>
__device__ void multiply(float* d, uint32_t a_descriptor, uint32_t b_descriptor, bool add) {
  static_assert(N == 128 || N == 256);
  const uint64_t a = completed(a_descriptor), b = completed(b_descriptor);
  if constexpr (F == Formats::e4m3_e4m3) {
    WGMMA("e4m3.e4m3")
  } else if constexpr (F == Formats::e5m2_e4m3) {
    WGMMA("e5m2.e4m3")
  } else {
    WGMMA("e4m3.e5m2")
  }
}

#undef WGMMA
#undef WGMMA_64
#undef WGMMA_16
#undef WGMMA_4
#undef WGMMA_SECOND_64
#undef WGMMA_FIRST_64

}  // namespace distfp8::wgmma
