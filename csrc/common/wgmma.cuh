// Hopper's warpgroup matrix instructions, for 8-bit and 16-bit operands.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace distfp8::wgmma {

// Of a tile whose rows are 128 bytes of the contracted dimension, or 64 where that is said, under TMA's swizzle.
// Adding n to a descriptor moves it 16 n bytes on.
__device__ inline uint32_t descriptor(uint32_t shared_address) { return (shared_address & 0x3ffff) >> 4; }

// The upper word is constant, and is added last so that no arithmetic carries into it.
template <int RowBytes>
__device__ uint64_t completed(uint32_t descriptor) {
  constexpr uint64_t swizzle = (RowBytes == 128 ? 1ull : 2ull) << 62, eight_rows_apart = (8ull * RowBytes / 16) << 32;
  return swizzle | eight_rows_apart | descriptor;
}

// Orders earlier register accesses before the wgmmas that follow.
__device__ inline void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int StillRunning>
__device__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

// The assembler moves a wait up past any math that does not depend on it, and so undoes their overlap. It moves
// nothing past this branch, which is never taken. `value` must be one that it cannot know to differ from `Never`.
template <int Never>
__device__ void keep_order(int value) {
  asm volatile("{.reg .pred p; setp.eq.s32 p, %0, %1; again: @p nanosleep.u32 0; @p bra.uni again;}"
               ::"r"(value), "n"(Never) : "memory");
}

// Keeps the compiler from moving accesses to these registers across a wait.
template <int Count>
__device__ void pin(float* d) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int Count>
__device__ void pin(uint32_t* d) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

#define NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_72 NAMES_64 ", %32, %33, %34, %35"
#define NAMES_128 NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_136 NAMES_128 ", %64, %65, %66, %67"
#define NAMES_256 NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define EIGHT(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define SUMS_64(c, i) EIGHT(c, i), EIGHT(c, i + 8), EIGHT(c, i + 16), EIGHT(c, i + 24)
#define SUMS_72(c, i) SUMS_64(c, i), c(d[32]), c(d[33]), c(d[34]), c(d[35])
#define SUMS_128(c, i) SUMS_64(c, i), SUMS_64(c, i + 32)
#define SUMS_136(c, i) SUMS_128(c, i), c(d[64]), c(d[65]), c(d[66]), c(d[67])
#define SUMS_256(c, i) SUMS_128(c, i), SUMS_128(c, i + 64)
// The inputs are `add`, then b, then a. `adds` and `operands` name them by their numbers.
#define WGMMA(n, constraint, types, adds, operands, tail, ...)                                                    \
  if constexpr (N == n) {                                                                                         \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n types          \
                 " {" NAMES_##n "}, " operands ", p" tail ";}"                                                    \
                 : SUMS_##n(constraint, 0)                                                                        \
                 : "r"(int(add)), "l"(completed<RowBytes>(b)), __VA_ARGS__);                                      \
  }
#define FROM_SHARED(constraint, types, tail)                                     \
  WGMMA(64, constraint, types, "%32", "%34, %33", tail, "l"(completed<128>(a)))  \
  WGMMA(128, constraint, types, "%64", "%66, %65", tail, "l"(completed<128>(a))) \
  WGMMA(256, constraint, types, "%128", "%130, %129", tail, "l"(completed<128>(a)))
#define A_WORDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define FROM_REGISTERS(types, tail)                                          \
  WGMMA(64, "+f", types, "%32", "{%34, %35, %36, %37}, %33", tail, A_WORDS)  \
  WGMMA(72, "+f", types, "%36", "{%38, %39, %40, %41}, %37", tail, A_WORDS)  \
  WGMMA(128, "+f", types, "%64", "{%66, %67, %68, %69}, %65", tail, A_WORDS) \
  WGMMA(136, "+f", types, "%68", "{%70, %71, %72, %73}, %69", tail, A_WORDS)

enum class Formats { e4m3_e4m3, e5m2_e4m3, e4m3_e5m2, int8 };

// d (+)= a[64 x 32] @ b[N x 32].T, from descriptors. Of warp w's 16 rows, d[4 j + 2 h + c] is row lane / 4 + 8 h and
// column 8 j + 2 (lane % 4) + c. Integers give their sums' bits in uint32_t.
template <int N, Formats F, int RowBytes = 128, class Sum>
__device__ void multiply(Sum* d, uint32_t a, uint32_t b, bool add) {
  static_assert(N == 64 || N == 128 || N == 256);
  if constexpr (F == Formats::int8) {
    FROM_SHARED("+r", "k32.s32.s8.s8", "")
  } else if constexpr (F == Formats::e4m3_e4m3) {
    FROM_SHARED("+f", "k32.f32.e4m3.e4m3", ", 1, 1")
  } else if constexpr (F == Formats::e5m2_e4m3) {
    FROM_SHARED("+f", "k32.f32.e5m2.e4m3", ", 1, 1")
  } else {
    FROM_SHARED("+f", "k32.f32.e4m3.e5m2", ", 1, 1")
  }
}

// With a in registers: a[h + 2 u] holds row lane / 4 + 8 h, from column 16 u + 4 (lane % 4) on.
template <int N, Formats F, int RowBytes = 128>
__device__ void multiply(float* d, const uint32_t* a, uint32_t b, bool add) {
  static_assert((N == 64 || N == 72 || N == 128 || N == 136) && (F == Formats::e4m3_e4m3 || F == Formats::e5m2_e4m3));
  if constexpr (F == Formats::e4m3_e4m3) {
    FROM_REGISTERS("k32.f32.e4m3.e4m3", ", 1, 1")
  } else {
    FROM_REGISTERS("k32.f32.e5m2.e4m3", ", 1, 1")
  }
}

// d (+)= a[64 x 16] @ b[N x 16].T in T, which is FP16 or BF16. If `Transposed`, both tiles' rows are contracted.
template <class T, int N, bool Transposed = false, int RowBytes = 128>
__device__ void multiply_16_bits(float* d, uint32_t a, uint32_t b, bool add) {
  static_assert(N == 64 || N == 128);
  if constexpr (std::is_same_v<T, __half> && Transposed) {
    FROM_SHARED("+f", "k16.f32.f16.f16", ", 1, 1, 1, 1")
  } else if constexpr (std::is_same_v<T, __half>) {
    FROM_SHARED("+f", "k16.f32.f16.f16", ", 1, 1, 0, 0")
  } else if constexpr (Transposed) {
    FROM_SHARED("+f", "k16.f32.bf16.bf16", ", 1, 1, 1, 1")
  } else {
    FROM_SHARED("+f", "k16.f32.bf16.bf16", ", 1, 1, 0, 0")
  }
}

// For a tile whose rows are contracted, and whose next 64 columns lie so many bytes on.
__device__ inline uint32_t with_pitch(uint32_t descriptor, int bytes) { return descriptor + (bytes / 16 << 16); }

// d (+)= a[64 x 16] @ b[16 x N], so here b's rows are contracted. a's words hold pairs of values in d's order.
template <class T, int N, int RowBytes = 128>
__device__ void multiply_16_bits(float* d, const uint32_t* a, uint32_t b, bool add) {
  static_assert(N == 64 || N == 128);
  if constexpr (std::is_same_v<T, __half>) {
    FROM_REGISTERS("k16.f32.f16.f16", ", 1, 1, 1")
  } else {
    FROM_REGISTERS("k16.f32.bf16.bf16", ", 1, 1, 1")
  }
}

#undef FROM_REGISTERS
#undef A_WORDS
#undef FROM_SHARED
#undef WGMMA
#undef SUMS_256
#undef SUMS_136
#undef SUMS_128
#undef SUMS_72
#undef SUMS_64
#undef EIGHT
#undef NAMES_256
#undef NAMES_136
#undef NAMES_128
#undef NAMES_72
#undef NAMES_64

}  // namespace distfp8::wgmma
