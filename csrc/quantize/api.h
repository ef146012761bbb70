#pragma once

#include <vector>

#include "common/types.h"
#include "groups/api.h"

namespace distfp8 {

enum class ScaleRule {
  stored,    // *value is the scale
  inverse,   // *value is its inverse, and scale_inv is not written
  amax,      // it is derived from *value
  own_amax,  // it is derived from a pass of its own, for which `value` has room for kMostShares floats
  strips,    // one for each 1 x 128 of the rows, and of the columns
  squares,   // one for each 128 x 128
  measure,   // nothing is cast, and the job's *record is set to the amax
};

constexpr int kMostShares = 2048;

// A matrix in FP8, as [rows, columns] and as [columns, rows], each with its rows zero-padded to 16 bytes. Either may be
// left out. distfp8/kernels/matrix.py has the layouts of the scales.
struct CastTarget {
  Type type;
  ScaleRule rule;
  Address value;
  float epsilon;
  bool power_of_two;
  Address rows, columns, scale_inv, column_scales;
  int shares;  // of the amax, at `value`; the launcher sets it
};

// *record is raised to the amax, with NaN counted as +Inf. `sums` gets each column's, in FP32, by way of
// `partial_sums`, which has room for a row of them for every 128 rows. Both may be left out.
struct CastJob {
  CastTarget target;
  Address record, sums, partial_sums;
};

void quantize(Matrix x, CastJob job, Stream stream);

constexpr int kMostStacked = 4;

// Of matrices one below another. They have one type and stride, and all but the last are multiples of 128 high.
void quantize_stacked(std::vector<Matrix> parts, CastJob job, Stream stream);

// Of matrices that are laid out like the `first`, each by itself. The target is the first one's, and the others' follow
// each of its parts. Nothing is recorded or summed.
void quantize_layers(Matrix first, std::vector<Address> layers, CastJob job, Stream stream);

// Of the groups' rows. quantize/grouped.cuh has the layout of the results.
void quantize_groups(Matrix x, Groups groups, CastJob job, Stream stream);

// Of FP8 values times their scale_inv, whose blocks have 1 or 128 rows, or 0 for one scale.
void quantize_again(Matrix x, Address scale_inv, int block_height, CastJob job, Stream stream);

// The transpose of an FP8 matrix, with its rows zero-padded to 16 bytes.
void transpose(Matrix x, Address columns, Stream stream);

// To dense E4M3, with a power of two for each row's scale_inv; and back, saturating at `largest`.
void quantize_rows(Matrix x, Address out, Address scale_inv, Stream stream);
void dequantize_rows(Matrix x, Address scale_inv, float largest, Address out, Type type, Stream stream);

// Delayed scaling's update. `table` holds three int64 per slot: the address of its state (pending amax, scale,
// history with the newest first), its position in `amaxes` and `old_scales`, and whether it scales a gradient.
// Without `amaxes`, each slot takes its pending one.
void update_scales(Address table, int slots, Address amaxes, Address old_scales, int history_length, bool most_recent,
                   float forward_limit, float gradient_limit, Stream stream);

}  // namespace distfp8
