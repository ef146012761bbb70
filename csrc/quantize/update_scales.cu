#include "common/grid.cuh"
#include "quantize/api.h"
#include "quantize/scale.cuh"

namespace distfp8 {

constexpr int kUpdateThreads = 256;

struct SlotEntry {
  float* state;  // pending amax, scale, history
  int64_t position, gradient;
};

// One block per slot.
__global__ void __launch_bounds__(kUpdateThreads)
    update_scales_kernel(const SlotEntry* table, const float* amaxes, float* old_scales, int length, bool most_recent,
                         float forward_limit, float gradient_limit) {
  follow_previous_kernel();
  const SlotEntry slot = table[blockIdx.x];
  const float amax = amaxes ? amaxes[slot.position] : slot.state[0];
  __syncthreads();  // every thread has read the pending amax
  if (threadIdx.x == 0) {
    old_scales[slot.position] = slot.state[1];
    slot.state[0] = 0;
  }
  if (!usable(amax)) return;

  float* history = slot.state + 2;
  uint32_t largest = 0;
  // Oldest entries first, so that no round reads what an earlier one wrote.
  for (int end = length; end > 0; end -= kUpdateThreads) {
    const int i = end - 1 - int(threadIdx.x);
    const float value = i > 0 ? history[i - 1] : amax;
    __syncthreads();  // this round's reads come before its writes
    if (i >= 0) history[i] = value;
    largest = max(largest, magnitude_bits(value));
  }
  largest = block_maximum<kUpdateThreads>(largest);
  if (threadIdx.x == 0) {
    slot.state[1] =
        scale_for(most_recent ? amax : __uint_as_float(largest), slot.gradient ? gradient_limit : forward_limit);
  }
}

void update_scales(Address table, int slots, Address amaxes, Address old_scales, int history_length, bool most_recent,
                   float forward_limit, float gradient_limit, Stream stream) {
  const OnStream on(stream);
  FittedKernel(update_scales_kernel, kUpdateThreads, 0, on)
      .launch(slots, reinterpret_cast<const SlotEntry*>(table), reinterpret_cast<const float*>(amaxes),
              reinterpret_cast<float*>(old_scales), history_length, most_recent, forward_limit, gradient_limit);
}

}  // namespace distfp8
