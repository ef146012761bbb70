// A warp's 16 rows of wgmma's sums in shared memory, in a box of 128 bytes a row under TMA's swizzle.
#pragma once

#include <cstdint>

namespace distfp8 {

constexpr int kBoxWords = 16;  // for each thread

// This lane's place in the i-th 32 bytes of a box's rows. Under TMA's swizzle, 16-byte unit u of row r lies at
// u ^ r % 8. Sixteen-bit values move as 8 x 8 matrices, and FP32 in pairs, with the lane's second row 1024 bytes on.
template <int Bytes>
__device__ uint32_t place_in_box(int i, int lane) {
  return Bytes == 2 ? lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16
                    : lane / 4 * 128 + ((2 * i + lane % 4 / 2) ^ lane / 4) * 16 + lane % 2 * 8;
}

template <int Bytes>
__device__ void write_box(uint32_t box, const uint32_t* words, int lane) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t at = box + place_in_box<Bytes>(i, lane), *w = words + 4 * i;
    if constexpr (Bytes == 2) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(at), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
    } else {
      asm volatile("st.shared.v2.b32 [%0], {%1, %2}; st.shared.v2.b32 [%0 + 1024], {%3, %4};"
                   ::"r"(at), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
    }
  }
}

}  // namespace distfp8
