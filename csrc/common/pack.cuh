// Wide, bounds-checked access to a matrix.
#pragma once

#include "common/launch.cuh"

namespace distfp8 {

constexpr int kPack = 8;

// Held as words: the compiler would give each element of a T[8] its own register.
template <class T>
struct alignas(sizeof(T) * kPack < 16 ? sizeof(T) * kPack : 16) Pack {
  static constexpr int kPerWord = 4 / sizeof(T);
  uint32_t words[kPack / kPerWord];

  __device__ float operator[](int i) const {
    const uint32_t bits = words[i / kPerWord] >> shift(i);
    T value;
    memcpy(&value, &bits, sizeof(T));
    return float(value);
  }

  // Element i must still be zero.
  __device__ void put(int i, T value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof(T));
    words[i / kPerWord] |= bits << shift(i);
  }

  __device__ static int shift(int i) { return i % kPerWord * sizeof(T) * 8; }
};

template <class T>
struct Reader {
  static constexpr bool kWide = sizeof(T) == 4;  // a thread's tile fills 64 registers
  const T* data;
  int64_t rows, columns, stride;
  bool aligned;

  __host__ __device__ explicit Reader(const Matrix& m)
      : data(reinterpret_cast<const T*>(m.data)), rows(m.rows), columns(m.columns), stride(m.stride),
        aligned(m.data % alignof(Pack<T>) == 0 && (m.rows == 1 || m.stride * sizeof(T) % alignof(Pack<T>) == 0)) {}

  // Whether `whole` may read every pack before this row and column.
  __device__ bool covers(int64_t row_end, int64_t column_end) const {
    return aligned && row_end <= rows && column_end <= columns;
  }

  __device__ Pack<T> whole(int64_t row, int64_t column) const {
    return *reinterpret_cast<const Pack<T>*>(data + row * stride + column);
  }

  // Reads zeros outside the matrix.
  __device__ Pack<T> clipped(int64_t row, int64_t column) const {
    if (covers(row + 1, column + kPack)) return whole(row, column);
    Pack<T> pack = {};
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (row < rows && column + i < columns) pack.put(i, data[row * stride + column + i]);
    }
    return pack;
  }
};

// Two 16-bit values.
template <class Out>
__device__ uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<Out, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// Rounds and writes those of the values from `first` on that lie within a row of `length`.
template <class T>
__device__ void store_clipped(T* row, int64_t first, int64_t length, const float (&values)[kPack]) {
  if (first + kPack <= length && reinterpret_cast<Address>(row) % alignof(Pack<T>) == 0) {
    Pack<T> pack = {};
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack.put(i, T(values[i]));
    *reinterpret_cast<Pack<T>*>(row + first) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (first + i < length) row[first + i] = T(values[i]);
  }
}

}  // namespace distfp8
