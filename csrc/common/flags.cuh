// The flag protocol between ranks. docs/architecture.md argues each fence;
// userbuffers/peer/layout.py mirrors the structs.
#pragma once

#include "common/launch.cuh"

namespace distfp8 {

constexpr int kMaxRanks = 32;
constexpr int kMaxParts = 8;  // in which a message may travel, each flagged as it lands

// A rank's control words for one buffer. `arrived` and `credits` are written by peers, each at its own index.
struct Lane {
  uint64_t epoch;                           // the leases that this rank has closed
  uint64_t stamp;                           // this lease's flag value, for the copy engine to send
  uint64_t arrived[kMaxRanks];              // the source's latest stamp
  uint64_t credits[kMaxRanks];              // the peer's epoch: its buffer is free once that equals ours
  uint64_t produced[kMaxParts][kMaxRanks];  // elements of each chunk that this rank's GEMM has written
  uint64_t pushed[kMaxParts][kMaxRanks];    // blocks that have finished their share of each transfer
};

enum class Fault : uint64_t { none, never_sent, other_shape, never_freed, never_produced, gave_up };

// The first fault, as Fault << 8 | peer. It stays set, and fails every later wait for a message at once.
struct Health {
  uint64_t fault;
  uint64_t* host_copy;  // in pinned memory, where the host reads it without waiting for the GPU
  uint64_t link_free;   // of an emulated link: when all that it was given will have crossed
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

__device__ inline void store_relaxed(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Adds 1 and gives the count before. It both releases and acquires, among the blocks of this GPU.
__device__ inline int count_in(uint64_t* word) {
  uint64_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word) : "memory");
  return before;
}

__device__ inline void store_release(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Between the warps of a block, through a word in shared memory.
__device__ inline void publish(uint32_t* word, uint32_t value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(word)), "r"(value) : "memory");
}

// Needs no deadline of its own: every word is published, even after a fault.
__device__ inline void await_published(const uint32_t* word, uint32_t least) {
  for (uint32_t value;; __nanosleep(100)) {
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(word)) : "memory");
    if (value >= least) return;
  }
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

  // Not from L1, where a kernel that started early may find what an earlier one read.
  __device__ uint64_t epoch() const { return load_relaxed(&lane->epoch); }

  // Of this lease's message, when so many of its parts are still to come.
  __device__ uint64_t stamp(int to_come = 0) const { return ((epoch() + 1) * kMaxParts - to_come) << 16 | tag; }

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

  // Acquires the source's message. Its next one needs our credit, so the flag cannot pass this lease's last stamp.
  __device__ bool await_message(int source, int to_come = 0) const {
    if (!reaches(&lane->arrived[source], stamp(to_come) >> 16 << 16, Fault::never_sent, source)) return false;
    const uint64_t seen = load_relaxed(&lane->arrived[source]);
    return (seen <= stamp() && (seen & 0xffff) == tag && !faulted()) || fail(Fault::other_shape, source);
  }

  // Orders the peer's reads of its buffer, in its previous lease, before our writes to it.
  __device__ bool await_credit(int peer) const {
    return reaches(&lane->credits[peer], epoch(), Fault::never_freed, peer);
  }

  // Acquires the chunk from this rank's GEMM.
  __device__ bool await_chunk(int part, int chunk, uint64_t elements) const {
    return reaches(&lane->produced[part][chunk], elements, Fault::never_produced, chunk);
  }

  // Releases those elements to whatever sends them, which runs on this GPU.
  __device__ void add_produced(int part, int chunk, uint64_t elements) const {
    asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(&lane->produced[part][chunk]), "l"(elements)
                 : "memory");
  }
};

}  // namespace distfp8
