// A lease's credits as a kernel takes them, and its end.
#pragma once

#include <algorithm>

#include "common/flags.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

struct Credits {
  Address at[kMaxRanks] = {};

  explicit Credits(const std::vector<Address>& list) {
    std::copy_n(list.begin(), std::min<size_t>(list.size(), kMaxRanks), at);
  }
};

// For one whole warp, after every read of the buffer. The release orders those reads before the credit.
__device__ inline void release_lease(const Flags& flags, const Credits& credits) {
  const uint64_t epoch = flags.epoch() + 1;
  for (auto& part : flags.lane->produced) part[threadIdx.x] = 0;
  if (credits.at[threadIdx.x]) store_release(reinterpret_cast<uint64_t*>(credits.at[threadIdx.x]), epoch);
  __syncwarp();  // every thread has read the old epoch
  if (threadIdx.x == 0) {
    flags.lane->epoch = epoch;
    if (const uint64_t fault = load_relaxed(&flags.health->fault)) store_release(flags.health->host_copy, fault);
  }
}

}  // namespace distfp8
