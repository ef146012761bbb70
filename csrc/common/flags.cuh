// The flag protocol between ranks. docs/protocol.md argues each fence; userbuffers/peer/layout.py mirrors the structs.
#pragma once

#include "common/launch.cuh"

namespace distfp8 {

constexpr int kMaxRanks = 32;

// A rank's control words for one buffer. `arrived` and `credits` are written by peers, each at its own index.
struct Lane {
  uint64_t epoch;                // the leases that this rank has closed
  uint64_t stamp;                // this lease's flag value, for the copy engine to send
  uint64_t arrived[kMaxRanks];   // the stamp of the source's latest message
  uint64_t credits[kMaxRanks];   // the peer's epoch: its buffer is free for this lease once that equals ours
  uint64_t produced[kMaxRanks];  // elements of each chunk that this rank's GEMM has written
  uint64_t pushed[kMaxRanks];    // blocks that have finished their part of each transfer
};

enum class Fault : uint64_t { none, never_sent, other_shape, never_freed, never_produced, gave_up };

// The first fault, as Fault << 8 | peer. It stays set, and fails every later wait for a message at once.
struct Health {
  uint64_t fault;
  uint64_t* host_copy;  // in pinned memory, where the host reads it without waiting for the GPU
};

__device__ inline uint64_t load_acquire(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline uint64_t load_relaxed(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void store_release(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ inline uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline uint64_t fault_word(Fault fault, int peer) { return uint64_t(fault) << 8 | peer; }

// Every wait gives false, rather than hang, after the deadline or an earlier fault.
struct Flags {
  Lane* lane;
  Health* health;
  uint64_t tag, timeout_ns;

  Flags() = default;
  explicit Flags(const Lease& lease)
      : lane(reinterpret_cast<Lane*>(lease.lane)), health(reinterpret_cast<Health*>(lease.health)), tag(lease.tag),
        timeout_ns(lease.timeout_ns) {}

  __device__ uint64_t stamp() const { return (lane->epoch + 1) << 16 | tag; }

  __device__ bool faulted() const { return load_relaxed(&health->fault) != 0; }

  __device__ bool fail(Fault fault, int peer) const {
    const uint64_t word = fault_word(fault, peer);
    const uint64_t first = atomicCAS_system(reinterpret_cast<unsigned long long*>(&health->fault), 0, word);
    store_release(health->host_copy, first ? first : word);
    return false;
  }

  __device__ bool reaches(const uint64_t* word, uint64_t least, Fault fault, int peer) const {
    const uint64_t start = nanoseconds();
    for (;;) {
      if (load_acquire(word) >= least) return true;
      if (faulted() || int64_t(nanoseconds() - start) > int64_t(timeout_ns)) return fail(fault, peer);
      __nanosleep(100);
    }
  }

  // Acquires the source's message. Its next one needs our credit, so the flag holds still once it is up.
  __device__ bool await_message(int source) const {
    const uint64_t expected = stamp();
    if (!reaches(&lane->arrived[source], expected >> 16 << 16, Fault::never_sent, source)) return false;
    return (load_relaxed(&lane->arrived[source]) == expected && !faulted()) || fail(Fault::other_shape, source);
  }

  // Orders the peer's reads of its buffer, in its previous lease, before our writes to it.
  __device__ bool await_credit(int peer) const {
    return reaches(&lane->credits[peer], lane->epoch, Fault::never_freed, peer);
  }

  // Acquires the chunk from this rank's GEMM.
  __device__ bool await_chunk(int chunk, uint64_t elements) const {
    return reaches(&lane->produced[chunk], elements, Fault::never_produced, chunk);
  }

  // Releases those elements to whatever sends them, which runs on this GPU.
  __device__ void add_produced(int chunk, uint64_t elements) const {
    asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(&lane->produced[chunk]), "l"(elements) : "memory");
  }
};

}  // namespace distfp8
