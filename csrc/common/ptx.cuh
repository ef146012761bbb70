// The instructions of the memory-bound kernels that CUDA C++ has no name for.
#pragma once

#include "common/launch.cuh"

extern "C" __device__ int __nvvm_reflect(const char*);

namespace distfp8 {

// --use_fast_math defines no macro, but it turns on the flushing of subnormal numbers. This folds to a constant.
__device__ __forceinline__ bool built_with_fast_math() { return __nvvm_reflect("__CUDA_FTZ"); }

__device__ inline float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One instruction. NaN, as arithmetic leaves it, becomes +limit.
__device__ inline float clamp_magnitude(float x, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return fmaxf(fminf(x, limit), -limit);
#endif
}

// Each is one instruction, good to 2 ulp, and flushes subnormal numbers.
__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Good to 11 bits.
__device__ inline float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Tells the compiler the address space, which an integer does not carry.
template <class T>
__device__ T* in_global(Address address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Makes the compiler hold a value in a register, where it would derive it again in every turn of a loop.
__device__ inline int held(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The compiler splits an ordinary store of four words where it can share one of them with a narrower path.
__device__ inline void store_16_bytes(void* global, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

__device__ inline void add_to_global(float* to, float v) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(v) : "memory");
}

// An aligned pair of 16-bit values. One alone would take a loop of compare-and-swap.
template <class T>
__device__ void add_pair_to_global(T* to, uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    asm volatile("red.global.add.noftz.f16x2 [%0], %1;" ::"l"(to), "r"(pair) : "memory");
  } else {
    asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(to), "r"(pair) : "memory");
  }
}

__device__ inline void add_to_global(float2* to, float2 v) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(v.x), "f"(v.y) : "memory");
}

__device__ inline void add_to_global(float4* to, float4 v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

__device__ inline uint4* dynamic_shared() {
  extern __shared__ uint4 dynamic_words[];
  return dynamic_words;
}

template <int Bytes, bool ThroughL1>
__device__ void start_copy(void* shared, const void* global) {
  const uint32_t to = shared_address(shared);
  if constexpr (ThroughL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(Bytes) : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(Bytes) : "memory");
  }
}

// Closes a group of this thread's copies, which may be empty.
__device__ inline void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest few.
template <int Newest>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Newest) : "memory");
}

// A `FittedKernel` may start once every block before it has called the first of these, or has exited. All its threads
// call the second before they touch global memory or exit.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Admitted blocks hold their SMs while they wait. In this order they wait only for blocks that are already running,
// so they cannot keep out a kernel on which those depend. They also know that all earlier kernels have finished.
__device__ inline void follow_previous_kernel() { await_previous_kernel(), admit_next_kernel(); }

}  // namespace distfp8
