#pragma once

#include "common/types.h"

namespace distfp8 {

// *result = max |x|, with NaN counted as +Inf.
void amax(Matrix x, Address result, Queue queue);

// The scale is *scale if that is given, and is otherwise derived from *amax.
struct ScaleSource {
  Address scale, amax;
  float epsilon;
  bool power_of_two;
};

// Writes x * scale as [rows, columns] and as [columns, rows], each with its rows zero-padded to 16 bytes,
// and raises *record to max |x|. Any of the three may be left out.
void quantize(Matrix x, Type fp8, ScaleSource source, Address rows, Address columns, Address scale_inv,
              Address record, Queue queue);

// The transpose of an FP8 matrix, with its rows zero-padded to 16 bytes.
void transpose(Matrix x, Address columns, Queue queue);

// To dense E4M3, with a power of two for each row's scale_inv; and back, saturating at `largest`.
void quantize_rows(Matrix x, Address out, Address scale_inv, Queue queue);
void dequantize_rows(Matrix x, Address scale_inv, float largest, Address out, Type type, Queue queue);

// Delayed scaling's update. `table` holds three int64 per slot: the address of its state (pending amax, scale,
// history with the newest first), its position in `amaxes` and `old_scales`, and whether it scales a gradient.
void update_scales(Address table, int slots, Address amaxes, Address old_scales, int history_length, bool most_recent,
                   float forward_limit, float gradient_limit, Queue queue);

}  // namespace distfp8
