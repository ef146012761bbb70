// What every launcher shares: error checks, element types, and the device guard.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/types.h"

namespace distfp8 {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The compiler keeps the result in a uniform register, where it would otherwise derive it again in the inner loop.
__device__ inline uint32_t warp_uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

// Looked up on first use, so that nothing links to libcuda.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  return reinterpret_cast<Function*>(function);
}

// Whether this process uses the device. Asking makes no context.
inline bool has_primary_context(int device) {
  static const auto state = driver_function<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState");
  unsigned flags = 0;
  int active = 0;
  return state(device, &flags, &active) == CUDA_SUCCESS && active;
}

// Makes a stream's device current for one launch. A thread's first launch sets it even if it seems current,
// since a thread that has made no CUDA call yet, such as autograd's, has no context.
class OnStream {
 public:
  explicit OnStream(Stream given) : stream(reinterpret_cast<cudaStream_t>(given.handle)), device(given.device) {
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    thread_local bool has_context = false;
    if (!has_context || previous_ != device) check(cudaSetDevice(device), "cudaSetDevice");
    has_context = true;
    // A thread that never chose a device reports 0, and going back there would make a context on another rank's GPU.
    if (previous_ != device && !has_primary_context(previous_)) previous_ = device;
  }
  ~OnStream() {
    if (previous_ != device) cudaSetDevice(previous_);
  }
  OnStream(const OnStream&) = delete;

  int attribute(cudaDeviceAttr which) const {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
    return value;
  }

  const cudaStream_t stream;
  const int device;

 private:
  int previous_;
};

// Calls `body` with a value of the C++ type that `type` names.
template <class Body>
void with_float_type(Type type, Body body) {
  switch (type) {
    case Type::float32: return body(float{});
    case Type::float16: return body(__half{});
    case Type::bfloat16: return body(__nv_bfloat16{});
    default: throw std::invalid_argument("expected FP32, FP16 or BF16, not type " + std::to_string(int(type)));
  }
}

}  // namespace distfp8
