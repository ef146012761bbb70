// Choices that change the GEMM's speed.
#pragma once

// Steps before a tile's end at which its addend starts for L2, a box every other step.
#ifndef GEMM_ADDEND_LEAD
#define GEMM_ADDEND_LEAD 20
#endif

// Of a thread's 8 groups of column scales, those read during the step before. The rest follow the step's first product.
#ifndef GEMM_COLUMNS_AHEAD
#define GEMM_COLUMNS_AHEAD 8
#endif

// Whether sums under column scales are kept in units of their row's latest scale. This may change their last bits.
#ifndef GEMM_ROW_UNITS
#define GEMM_ROW_UNITS 1
#endif

// Whether, under a scale for each half, the branch for extreme scales precedes the wait. That costs one more read.
#ifndef GEMM_BRANCH_EARLY
#define GEMM_BRANCH_EARLY 1
#endif

// Whether the blocks may set themselves up while the kernel before them drains.
#ifndef GEMM_EARLY_LAUNCH
#define GEMM_EARLY_LAUNCH 1
#endif

// Steps by which a narrow tile's operands start for L2 early, since its stages last half as long. 0 for not at all.
#ifndef GEMM_NARROW_LEAD
#define GEMM_NARROW_LEAD 0
#endif
