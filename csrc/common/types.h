// The plain values that cross from Python. No CUDA header is needed to name them.
#pragma once

#include <cstdint>

namespace distfp8 {

using Address = uintptr_t;  // of device memory; 0 for none

enum class Type { float32, float16, bfloat16, float8_e4m3fn, float8_e5m2 };

struct Stream {
  int device;
  Address handle;
};

// Elements of one row are adjacent; rows are `stride` elements apart.
struct Matrix {
  Address data;
  Type type;
  int64_t rows, columns, stride;
};

// One call's use of a lane of peer memory; common/flags.cuh has the protocol.
struct Lease {
  Address lane;    // this rank's `Lane`
  Address health;  // this rank's `Health`
  uint32_t tag;    // 16 bits that stand for the call's shape
  uint64_t timeout_ns;
};

// It waits for its peer's credit, copies, and raises its flag.
struct Transfer {
  Address from, to;
  int64_t bytes;
  int sender, peer;
  Address flag;     // our word of the peer's `arrived`; 0 where more of the message follows
  Address health;   // the peer's
  int64_t awaited;  // elements of chunk `peer` that our GEMM must have written first
};

// How a kernel sends its transfers. With several `parts`, it goes through them so many times: each time from
// `part_stride` bytes further on, to the bytes that follow the last.
struct Sending {
  int parts;
  int64_t part_stride;
  int blocks;          // at most
  float bytes_per_ns;  // above 0, holds each flag back to that rate, to emulate a link
};

}  // namespace distfp8
