#include <map>

#include "gemm/counters.h"

namespace distfp8::matmul {
namespace {

// Captures take theirs round a ring, so graphs that are this many captures apart must not run at once.
constexpr int kStreams = 1 << 12, kCaptures = 1 << 16;

__device__ Counters counters[kStreams + kCaptures][2];

struct OfStream {
  CounterPair eager, captured;
  unsigned long long capture = 0;
};

struct OfDevice {
  Counters* all = nullptr;
  std::map<cudaStream_t, OfStream> streams;
  unsigned captures = 0;
};

std::map<int, OfDevice> devices;  // launchers hold the GIL

}  // namespace

Counters* all_counters(int device) {
  Counters*& all = devices[device].all;
  if (!all) check(cudaGetSymbolAddress(reinterpret_cast<void**>(&all), counters), "gemm");
  return all;
}

CounterPair& counters_of(const OnStream& on) {
  OfDevice& device = devices[on.device];
  if (!device.streams.count(on.stream)) {
    if (device.streams.size() == kStreams) throw std::runtime_error("gemm: too many streams on one device");
    Counters* sets = all_counters(on.device) + 2 * device.streams.size();
    device.streams[on.stream].eager.sets = sets;
  }
  OfStream& stream = device.streams[on.stream];
  cudaStreamCaptureStatus status;
  unsigned long long capture;
  check(cudaStreamGetCaptureInfo(on.stream, &status, &capture), "gemm");
  if (status == cudaStreamCaptureStatusNone) return stream.eager;
  if (!stream.captured.sets || stream.capture != capture) {
    stream.captured.sets = device.all + 2 * (kStreams + device.captures++ % kCaptures), stream.capture = capture;
  }
  return stream.captured;
}

}  // namespace distfp8::matmul
