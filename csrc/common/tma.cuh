// Hopper's tensor copies, the barriers that they complete on, and clusters. Shared memory goes by 32-bit address.
#pragma once

#include <cuda.h>

#include "common/launch.cuh"

namespace distfp8 {

// A map in boxes of `box_bytes`, 128 or 64, by `box_rows`, swizzled. Loads read zeros past its edges, and stores skip
// them. Sizes go from the innermost dimension out, and the strides of all but that count elements.
template <int Rank>
CUtensorMap tensor_map(Address data, Type element, const int64_t (&shape)[Rank], const int64_t (&outer)[Rank - 1],
                       int box_rows, unsigned box_bytes = 128) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto [type, bytes] = element == Type::float32    ? std::pair(CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4u)
                             : element == Type::float16  ? std::pair(CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2u)
                             : element == Type::bfloat16 ? std::pair(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2u)
                                                         : std::pair(CU_TENSOR_MAP_DATA_TYPE_UINT8, 1u);
  cuuint64_t sizes[Rank], strides[Rank - 1];
  for (int i = 0; i < Rank; ++i) sizes[i] = shape[i];
  for (int i = 0; i < Rank - 1; ++i) strides[i] = outer[i] * bytes;
  const cuuint32_t box[] = {box_bytes / bytes, cuuint32_t(box_rows), 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  const auto swizzle = box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  if (encode(&map, type, Rank, reinterpret_cast<void*>(data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::invalid_argument("TMA needs rows aligned to 16 bytes, but a " + std::to_string(shape[1]) + " x " +
                                std::to_string(shape[0]) + " matrix has a stride of " + std::to_string(strides[0]) +
                                " bytes and starts at offset " + std::to_string(data % 16));
  }
  return map;
}

inline CUtensorMap tensor_map(const Matrix& m, int box_rows) {
  return tensor_map<2>(m.data, m.type, {m.columns, m.rows}, {m.stride}, box_rows);
}

// Of so many such matrices, one after another.
inline CUtensorMap tensor_map(const Matrix& m, int box_rows, int layers) {
  return tensor_map<3>(m.data, m.type, {m.columns, m.rows, layers}, {m.stride, m.stride * m.rows}, box_rows);
}

// True in one lane of a whole warp.
__device__ inline bool elected() {
  uint32_t chosen;
  asm volatile("{.reg .pred one; elect.sync _|one, -1; selp.u32 %0, 1, 0, one;}" : "=r"(chosen));
  return chosen;
}

namespace cluster {

__device__ inline uint32_t rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline void sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Writes a word to that place in one of the cluster's blocks, and arrives on its barrier once the word is there.
__device__ inline void send(uint32_t block, uint32_t to, int word, uint32_t barrier) {
  asm volatile("{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %3, %0;"
               " mbarrier.arrive.expect_tx.shared::cluster.b64 _, [barrier], 4;"
               " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [barrier];}"
               ::"r"(block), "r"(to), "r"(word), "r"(barrier) : "memory");
}

}  // namespace cluster

namespace mbarrier {

__device__ inline void init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Orders the inits before the cluster's use of the barriers, given a cluster::sync after it.
__device__ inline void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

__device__ inline void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Once for the whole warp, after all its threads' earlier accesses.
__device__ inline void arrive_as_warp(uint32_t barrier) {
  __syncwarp();
  asm volatile("{.reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier)
               : "memory");
}

// Once for the whole warp, on the same barrier of both blocks in a cluster of two.
__device__ inline void arrive_at_pair(uint32_t barrier) {
  asm volatile("{.reg .pred one; .reg .b32 first, second; elect.sync _|one, -1;"
               " mapa.shared::cluster.u32 first, %0, 0; mapa.shared::cluster.u32 second, %0, 1;"
               " @one mbarrier.arrive.shared::cluster.b64 _, [first];"
               " @one mbarrier.arrive.shared::cluster.b64 _, [second];}" ::"r"(barrier) : "memory");
}

// Until the phase of this parity is complete.
__device__ inline void wait(uint32_t barrier, uint32_t parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra again;}" ::"r"(barrier), "r"(parity)
               : "memory");
}

}  // namespace mbarrier

// For so many threads, those that wait and those that only arrive.
namespace named_barrier {

template <int Threads>
__device__ void sync(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}

template <int Threads>
__device__ void arrive(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}

}  // namespace named_barrier

// A place in a ring of stages, in one register.
template <int Stages>
class Cursor {
 public:
  __device__ uint32_t stage() const { return kWraps ? count_ % Stages : count_ % kLap; }
  __device__ uint32_t parity() const { return count_ / kLap % 2; }
  __device__ void advance() { count_ += kWraps || stage() < Stages - 1 ? 1 : kLap - Stages + 1; }

  // The place after as many turns in another ring.
  template <int Others>
  __device__ Cursor<Others> among() const {
    static_assert(kWraps && Cursor<Others>::kWraps);
    Cursor<Others> other;
    return other.count_ = count_, other;
  }

 private:
  template <int>
  friend class Cursor;
  static constexpr bool kWraps = (Stages & (Stages - 1)) == 0;
  static constexpr uint32_t kLap = kWraps ? Stages : 16;
  uint32_t count_ = 0;
};

// Of a ring of stages.
template <int Stages>
struct Barriers {
  uint64_t full[Stages], empty[Stages];

  __device__ void init(int readers, int writers = 1) {
    for (int i = 0; i < Stages; ++i)
      mbarrier::init(shared_address(full + i), writers), mbarrier::init(shared_address(empty + i), readers);
  }

  // For the loader: waits until the stage is free, and gives the barrier that will mark it full.
  __device__ uint32_t claim(const Cursor<Stages>& at) {
    mbarrier::wait(shared_address(empty + at.stage()), at.parity() ^ 1);
    return shared_address(full + at.stage());
  }

  // For the reading warps.
  __device__ void await(const Cursor<Stages>& at) { mbarrier::wait(shared_address(full + at.stage()), at.parity()); }
  __device__ void free(const Cursor<Stages>& at) { mbarrier::arrive_as_warp(shared_address(empty + at.stage())); }

  // Where the loaders of both blocks in a cluster write to the stage.
  __device__ void free_for_pair(const Cursor<Stages>& at) {
    __syncwarp(), mbarrier::arrive_at_pair(shared_address(empty + at.stage()));
  }
};

namespace tma {

__device__ inline void prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

__device__ inline void load(uint32_t to, const CUtensorMap& map, int column, int row, uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier)
               : "memory");
}

__device__ inline void load(uint32_t to, const CUtensorMap& map, int column, int row, int layer, uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(layer), "r"(barrier)
               : "memory");
}

// Brings a box into L2.
__device__ inline void prefetch(const CUtensorMap& map, int column, int row, int layer) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               ::"l"(&map), "r"(column), "r"(row), "r"(layer));
}

__device__ inline void load(uint32_t to, const CUtensorMap& map, const int (&at)[4], uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]),
               "r"(at[3]), "r"(barrier) : "memory");
}

__device__ inline void load(uint32_t to, const CUtensorMap& map, const int (&at)[5], uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]),
               "r"(at[3]), "r"(at[4]), "r"(barrier) : "memory");
}

// Plain bytes, aligned to 16.
__device__ inline void load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// To the same place and barrier in every block whose bit is set.
__device__ inline void multicast(uint32_t to, const CUtensorMap& map, int column, int row, uint32_t barrier,
                                 uint16_t blocks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks)
               : "memory");
}

__device__ inline void multicast(uint32_t to, const CUtensorMap& map, int column, int row, int layer, uint32_t barrier,
                                 uint16_t blocks) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(layer),
               "r"(barrier), "h"(blocks) : "memory");
}

__device__ inline void multicast(uint32_t to, const CUtensorMap& map, const int (&at)[4], uint32_t barrier,
                                 uint16_t blocks) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]),
               "r"(at[3]), "r"(barrier), "h"(blocks) : "memory");
}

// Each store is a group of its own.
__device__ inline void store(const CUtensorMap& map, int column, int row, int layer, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(&map), "r"(column), "r"(row), "r"(layer), "r"(from) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Plain bytes, aligned to 16.
__device__ inline void store(void* to, uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ inline void store(const CUtensorMap& map, const int (&at)[5], uint32_t from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// A store that adds.
__device__ inline void add(const CUtensorMap& map, const int (&at)[5], uint32_t from) {
  asm volatile("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until this thread's stores, but for the newest few, have read their shared memory. They may not have landed.
template <int Newest>
__device__ void wait_until_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Newest) : "memory");
}

__device__ inline void wait_until_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// TMA goes through another proxy than ordinary accesses. These order the two, for each kind of memory.
__device__ inline void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void fence_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace tma
}  // namespace distfp8
