// Choices that change the GEMM's speed and no result.
#pragma once

// Steps before a tile's end at which its addend starts for L2, a box every other step.
#ifndef GEMM_ADDEND_LEAD
#define GEMM_ADDEND_LEAD 20
#endif

// Of a thread's 8 groups of 4 column scales, those that wait in registers for the product. Six fill the registers.
#ifndef GEMM_EARLY_COLUMNS
#define GEMM_EARLY_COLUMNS 6
#endif

// A band grows past 8 rows of tiles while its part of `a` fits in this much of L2. `b` is read once for each band.
#ifndef GEMM_BAND_MIB
#define GEMM_BAND_MIB 0
#endif

// Whether L2 gives up the output before the operands.
#ifndef GEMM_STREAM_OUTPUT
#define GEMM_STREAM_OUTPUT 0
#endif

// Whether a tile's output borrows a stage, so that the math warps go on without waiting for any of its stores.
#ifndef GEMM_BORROW_STAGE
#define GEMM_BORROW_STAGE 0
#endif

// Steps by which a narrow tile's operands start for L2 early, since its stages last half as long. 0 for not at all.
#ifndef GEMM_NARROW_LEAD
#define GEMM_NARROW_LEAD 0
#endif
