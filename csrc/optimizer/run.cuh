// A thread's eight adjacent elements of a dense tensor, whose type is known only at run time.
#pragma once

#include "quantize/cast.cuh"

namespace distfp8 {

// Loading and widening are apart, so that several tensors' loads are in flight together.
class Run {
 public:
  __device__ Run(Address data, Type type, int64_t first, int count)
      : type_(type), at_(data + first * (type == Type::float32 ? 4 : 2)), count_(count) {}

  __device__ void load() {
    if (type_ == Type::float32) {
      bits_ = read<float>();
    } else {
      const Pack<__half> narrow = read<__half>();
      memcpy(bits_.words, narrow.words, sizeof(narrow));
    }
  }

  __device__ uint32_t half_word(int i) const { return bits_.words[i / 2] >> i % 2 * 16 & 0xffff; }

  __device__ void widen(Values& values) const {
    const uint32_t* w = bits_.words;
    if (type_ == Type::float32) unpack(bits_, values);
    else if (type_ == Type::bfloat16) unpack(Pack<__nv_bfloat16>{w[0], w[1], w[2], w[3]}, values);
    else unpack(Pack<__half>{w[0], w[1], w[2], w[3]}, values);
  }

  // To nearest.
  __device__ void store(const Values& values) const {
    if (type_ == Type::float32) store_values(in_global<float>(at_), count_, values);
    else if (type_ == Type::bfloat16) store_values(in_global<__nv_bfloat16>(at_), count_, values);
    else store_values(in_global<__half>(at_), count_, values);
  }

  // The lower half of each.
  __device__ void store_half_words(const uint32_t (&words)[kPack]) const {
    const auto pair = [&](int i) { return __byte_perm(words[i], words[i + 1], 0x5410); };
    if (is_whole()) return store_16_bytes(in_global<uint16_t>(at_), pair(0), pair(2), pair(4), pair(6));
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count_) in_global<uint16_t>(at_)[i] = words[i];
    }
  }

  __device__ Type type() const { return type_; }

 private:
  __device__ bool is_whole() const { return count_ == kPack && at_ % sizeof(uint4) == 0; }

  template <class T>
  __device__ Pack<T> read() const {
    if (is_whole()) return *in_global<const Pack<T>>(at_);
    return Reader<T>({at_, type_, 1, count_, 0}).clipped(0, 0);
  }

  const Type type_;
  const Address at_;
  const int count_;
  Pack<float> bits_;
};

}  // namespace distfp8
