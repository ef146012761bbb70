#pragma once

#include "common/launch.cuh"

namespace distfp8 {

// Adds up the rows of dense FP32 [count, width] in a fixed order, into `out`; and those of a second such matrix, right
// behind it, into `second_out` if that is given. The kernel before it in the stream wrote them.
void add_up_rows(Address partial_sums, int64_t count, int64_t width, Address out, Address second_out, Type type,
                 const OnStream& on);

// Zeroes one float. Unlike a memset, this lets the launches on both sides of it overlap.
void clear_total(Address total, const OnStream& on);

}  // namespace distfp8
