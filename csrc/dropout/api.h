#pragma once

#include "common/types.h"

namespace distfp8 {

// out = x * gain where an element's 16 random bits are at least `threshold`, else x * 0. x is one row.
// The bits depend on *seed (an int64), `subsequence` and the element's index alone.
// `residual`, if given, is a row like x, and is added before the result is rounded.
void dropout(Matrix x, Address residual, Address out, Address seed, int64_t subsequence, uint32_t threshold, float gain,
             Stream stream);

}  // namespace distfp8
