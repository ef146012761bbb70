// userbuffers/peer/host.py has a twin of each protocol function, for shared memory between CPU ranks.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/types.h"

namespace distfp8 {

// Zeroed device memory that other processes can map; 0 if there is too little.
Address allocate(int64_t bytes, int device);
void deallocate(Address memory, int device);
std::string export_memory(Address memory, int device);
Address map_memory(const std::string& handle, int device);
void unmap_memory(Address memory, int device);
// Whether the link from one GPU to another carries atomic operations, as flags of system scope need.
bool has_peer_atomics(int device, int peer);

// Takes the transfers in order or, if `together`, all at once.
void push_by_kernel(Lease lease, std::vector<Transfer> transfers, Sending how, bool together, Stream stream);
// The same, in order and in one part, by the copy engine. Its helper kernels are single warps.
void push_by_copy_engine(Lease lease, std::vector<Transfer> transfers, Stream stream);

// Waits as a transfer to `peer` does, then sets the lane's `stamp` to this lease's with one part still to come.
void announce(Lease lease, int peer, int64_t awaited, Stream stream);

// One of the parts of a message, and the elements of it that our GEMM must have written to chunk `own`.
struct Part {
  int index, count, own;
  int64_t awaited;
};

// Waits for that part from each rank whose bit is set. On a fault, fills `buffer` with NaN.
void await_messages(Lease lease, uint32_t sources, Part part, Address buffer, int64_t bytes, Stream stream);

// Holds the stream back, on no SM, until our GEMM has begun to count `chunk`. By then the GEMM has taken its SMs.
void await_counting(Lease lease, int chunk, Stream stream);

// Ends the lease, and writes the new epoch to our word of each peer's `credits`.
void release(Lease lease, std::vector<Address> credits, Stream stream);

// Replaces `count` FP32 values by their maximum over the ranks, or by NaN on a fault, and ends the lease. There is one
// transfer to each peer, and `slots` is this rank's buffer.
void maximum(Lease lease, std::vector<Transfer> transfers, Address values, int count, Address slots,
             std::vector<Address> credits, Stream stream);

// A plan keeps its events, and records them again at each run.
struct Event {
  explicit Event(int device);
  Event(const Event&) = delete;
  ~Event();

  void* handle;
};

void record_event(std::shared_ptr<Event> event, Stream stream);
void wait_event(std::shared_ptr<Event> event, Stream stream);

// Within one device, or within the host if the stream's device is -1.
void copy_bytes(Address to, Address from, int64_t bytes, Stream stream);

// Zeroed words in pinned memory, for the two functions below. They are never freed.
Address new_watch(int device);
void begin_wait(Address watch, Stream stream);
// If the host has given up on the wait, fills `outputs`, each an address and its bytes, with NaN.
void end_wait(Address watch, std::vector<std::pair<Address, int64_t>> outputs, Stream stream);

// Adds the rows of `slots` in order in FP32, lays the sums out as `out`, and adds `bias` to each of its rows.
// `own`, if given, stands for row `own_row`. Unless `out` is dense, its rows are a multiple of 8 long.
// `addend`, if given, is laid out as `out`, and is added last.
void sum_rows(Matrix slots, Address own, int own_row, Address bias, Address addend, Matrix out, Stream stream);

// Each row becomes a message of E4M3 values, padded to blocks of 256, then an FP32 scale for each block.
void encode_rows(Matrix rows, Address messages, int64_t message_bytes, Stream stream);
// Each row of `out` is the sum of `sources` adjacent messages.
void decode_rows(Address messages, int64_t message_bytes, int sources, Matrix out, Stream stream);

}  // namespace distfp8
