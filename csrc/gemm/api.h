#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/types.h"
#include "groups/api.h"

namespace distfp8 {

// FP8 values and their FP32 scale_inv. With `block_rows` 0 that is one number, and the strides are 0. Or it is
// [ceil(K / 128), ceil(rows / block_rows)] with these strides, for blocks of 1 or 128 rows by 128 columns.
struct Operand {
  Matrix values;
  Address scale_inv;
  int block_rows;
  int64_t step_stride, block_stride;
};

// Ties the GEMM's rows, in chunks, to a lease. One that waits reads each chunk of `a` after its flag is up, except
// for `first_chunk`, which is local. One that does not counts the elements of each chunk of `out` as they land.
// Both start at `first_chunk` and go upwards. With chunks of no rows, it does neither.
// With several `parts`, `out` is the first of as many matrices, one after another, which take the product's columns
// in turn. Each is a multiple of 256 wide, and is counted by itself.
struct Gate {
  Lease lease;
  bool waits;
  int rows_per_chunk, first_chunk, parts;
  Sending sending;
};

// Whether this is a Hopper GPU, and the build has code for it.
bool has_gemm(int device);

// out = a @ b.T + bias + addend, on sm_90. Rows are aligned to 16 bytes. `bias` has the type of `out`; `addend` has its
// layout too, and may be `out` itself. `fast` keeps the sums in the tensor cores' short accumulator; block scales never
// do. The kernel itself sends the lease's `transfers`, if there are any.
void gemm(Operand a, Operand b, Matrix out, Address bias, Address addend, bool fast, int sm_margin, Gate gate,
          std::vector<Transfer> transfers, Stream stream);

// Each group's rows of `a` times its own matrix, plus its own row of `bias`. `b` is the first group's, and the others
// follow it, as their scales do. Rows of no group are left alone.
void gemm_by_rows(Operand a, Operand b, Matrix out, Address bias, Groups groups, bool fast, int sm_margin,
                  Stream stream);

// Each group's sum over its rows, from two transposes. `a` and `b` are their first tiles, `out` is the first group's,
// and the others follow. A sum of at most 2048 terms is always `fast`, since its tile could not hide its own store.
void gemm_by_depth(Operand a, Operand b, Matrix out, Address addend, Groups groups, bool fast, int sm_margin,
                   Stream stream);

// Whether a cuBLASLt of this file name is loaded. What follows uses that one.
bool find_cublas(const std::string& name);

// Its algorithm for matrices of these layouts, aligned to 16 bytes. Choosing one takes longer than a launch.
struct LibraryGemm {
  struct State;

  LibraryGemm(Address handle, Matrix a, Matrix b, Matrix out, bool biased, bool fast, int device);
  int64_t workspace_bytes() const;

  std::shared_ptr<State> state;
};

// out = a @ b.T + bias, for operands with one scale each.
void gemm_by_library(LibraryGemm gemm, Operand a, Operand b, Address out, Address bias, Address workspace, Stream stream);

}  // namespace distfp8
