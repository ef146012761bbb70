// What a plan needs of the CUDA runtime besides kernels: events and copies.
#include <cstring>

#include "common/launch.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

Event::Event(int device) {
  const OnStream on({device, 0});
  check(cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t*>(&handle), cudaEventDisableTiming), "cudaEventCreate");
}

// The runtime may have shut down before the interpreter lets go of a plan.
Event::~Event() {
  if (cudaEventDestroy(static_cast<cudaEvent_t>(handle)) != cudaSuccess) cudaGetLastError();
}

void record_event(std::shared_ptr<Event> event, Stream stream) {
  const OnStream on(stream);
  check(cudaEventRecord(static_cast<cudaEvent_t>(event->handle), on.stream), "cudaEventRecord");
}

void wait_event(std::shared_ptr<Event> event, Stream stream) {
  const OnStream on(stream);
  check(cudaStreamWaitEvent(on.stream, static_cast<cudaEvent_t>(event->handle), 0), "cudaStreamWaitEvent");
}

void copy_bytes(Address to, Address from, int64_t bytes, Stream stream) {
  const auto target = reinterpret_cast<void*>(to), source = reinterpret_cast<void*>(from);
  if (stream.device < 0) return void(std::memmove(target, source, bytes));
  const OnStream on(stream);
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, on.stream), "cudaMemcpyAsync");
}

}  // namespace distfp8
