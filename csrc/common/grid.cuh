// Launching a kernel while the one before it drains, with any shared memory, and on a grid that fits the GPU.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>

#include "common/ptx.cuh"

namespace distfp8 {

struct KernelFit {
  int sms, blocks_per_sm;
  bool can_await;  // code for an older GPU, compiled on loading, lacks `await_previous_kernel`
};

// `blocks_per_sm` holds only if a kernel's shared memory follows from its threads.
inline KernelFit fit_of(const void* kernel, int threads, int shared_bytes, const OnStream& on) {
  thread_local std::map<std::tuple<const void*, int, int>, KernelFit> known;
  if (const auto found = known.find({kernel, threads, on.device}); found != known.end()) return found->second;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "cudaFuncGetAttributes");
  const int room = on.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - int(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room), "cudaFuncSetAttribute");
  KernelFit fit = {on.attribute(cudaDevAttrMultiProcessorCount), 0, attributes.ptxVersion >= 90};
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&fit.blocks_per_sm, kernel, threads, shared_bytes), "occupancy");
  return known[{kernel, threads, on.device}] = fit;
}

template <class... Parameters>
class FittedKernel {
 public:
  FittedKernel(void (*kernel)(Parameters...), dim3 block, int shared_bytes, const OnStream& on)
      : kernel_(kernel), block_(block), shared_bytes_(shared_bytes), stream_(on.stream),
        fit_(fit_of(reinterpret_cast<const void*>(kernel), block.x * block.y * block.z, shared_bytes, on)) {}

  // The blocks that run at once on all SMs but `margin`.
  int64_t resident(int margin) const { return std::max(1, fit_.sms - margin) * fit_.blocks_per_sm; }

  // The kernel must call `await_previous_kernel`.
  void launch(dim3 grid, Parameters... arguments) const { launch_clusters(1, grid, arguments...); }

  // More than one block to a cluster needs Hopper.
  void launch_clusters(unsigned blocks, dim3 grid, Parameters... arguments) const {
    cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                        {cudaLaunchAttributeClusterDimension}};
    attributes[0].val.programmaticStreamSerializationAllowed = 1, attributes[1].val.clusterDim = {blocks, 1, 1};
    const unsigned count = fit_.can_await + (blocks > 1);
    const cudaLaunchConfig_t config = {grid, block_, size_t(shared_bytes_), stream_, attributes, count};
    check(cudaLaunchKernelEx(&config, kernel_, arguments...), "launching a kernel");
  }

 private:
  void (*kernel_)(Parameters...);
  dim3 block_;
  int shared_bytes_;
  cudaStream_t stream_;
  KernelFit fit_;
};

}  // namespace distfp8
