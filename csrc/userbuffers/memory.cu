#include "common/launch.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

Address allocate(int64_t bytes, int device) {
  const OnStream on({device, 0});
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return 0;
  }
  check(status, "cudaMalloc");
  check(cudaMemset(memory, 0, bytes), "cudaMemset");
  check(cudaDeviceSynchronize(), "cudaMemset");  // peers may write as soon as they hear of it
  return reinterpret_cast<Address>(memory);
}

void deallocate(Address memory, int device) {
  const OnStream on({device, 0});
  check(cudaFree(reinterpret_cast<void*>(memory)), "cudaFree");
}

std::string export_memory(Address memory, int device) {
  const OnStream on({device, 0});
  cudaIpcMemHandle_t handle;
  check(cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(memory)), "cudaIpcGetMemHandle");
  return {handle.reserved, sizeof(handle)};
}

Address map_memory(const std::string& bytes, int device) {
  const OnStream on({device, 0});
  cudaIpcMemHandle_t handle = {};
  bytes.copy(handle.reserved, sizeof(handle));
  void* memory = nullptr;
  check(cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess), "cudaIpcOpenMemHandle");
  return reinterpret_cast<Address>(memory);
}

void unmap_memory(Address memory, int device) {
  const OnStream on({device, 0});
  check(cudaIpcCloseMemHandle(reinterpret_cast<void*>(memory)), "cudaIpcCloseMemHandle");
}

bool has_peer_atomics(int device, int peer) {
  const OnStream on({device, 0});
  int supported = 0;
  check(cudaDeviceGetP2PAttribute(&supported, cudaDevP2PAttrNativeAtomicSupported, device, peer),
        "cudaDeviceGetP2PAttribute");
  return supported;
}

}  // namespace distfp8
