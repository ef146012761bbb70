// Choices that change the GEMM's speed.
#pragma once

#ifndef GEMM_COLUMNS_AHEAD
#define GEMM_COLUMNS_AHEAD 4
#endif

#ifndef GEMM_PAIRS
#define GEMM_PAIRS 1
#endif
