// What all attention kernels share: which rows see which columns, and which weights dropout keeps.
// A block's rows are its own side's tokens, and its columns the other side's.
// Of a thread's values, number i is in its row i / 2 % 2 and its column 8 (i / 4) + i % 2.
#pragma once

#include "attention/heads.cuh"

namespace distfp8::attention {

__device__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

struct Document {
  int2 rows, columns;  // the first, and the end
  int low, high;       // a row sees the columns from low to high after it
};

struct Extent {
  int rows, columns, low, high, documents;
  const int *cu_rows, *cu_columns;
  bool bottom_right;

  static Extent of(Pass pass, const Heads& own, const Heads& other, const Visibility& v) {
    const int *queries = reinterpret_cast<const int*>(v.cu_queries), *keys = reinterpret_cast<const int*>(v.cu_keys);
    const int rows = own.tokens, columns = other.tokens;
    if (pass == Pass::keys) return {rows, columns, -v.high, -v.low, v.documents, keys, queries, v.bottom_right};
    return {rows, columns, v.low, v.high, v.documents, queries, keys, v.bottom_right};
  }

  // Document d's tiles are numbered from cu_rows[d] / height + d, which leaves room for all of them. The rows after the
  // last document are one more, with no columns. Some numbers have no tile.
  int tiles(int height) const { return ceil_div(rows, height) + documents; }

  // Makes `tile` count from the start of its document.
  template <int Height>
  __device__ Document document_of(int& tile) const {
    int2 own = {0, rows}, other = {0, columns};
    if (documents) {
      int document = 0;
      for (int end = documents + 1; end - document > 1;) {
        const int middle = (document + end) / 2;
        (cu_rows[middle] / Height + middle <= tile ? document : end) = middle;
      }
      const int next = min(document + 1, documents);
      own = {max(cu_rows[document], 0), next == document ? rows : min(cu_rows[next], rows)};
      other = {max(cu_columns[document], 0), min(cu_columns[next], columns)};
      tile -= own.x / Height + document;
    }
    const int lead = bottom_right ? other.y - own.y : other.x - own.x;
    return {own, other, low + lead, high + lead};
  }
};

__device__ inline uint32_t scrambled(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  return (x ^ x >> 15) * 0x846ca68b;
}

// `flat_head` counts the query heads of all batch entries.
__device__ inline uint32_t random_key(const Dropout& dropout, int flat_head) {
  const uint64_t seed = dropout.seed + (dropout.drawn ? __ldg(reinterpret_cast<const uint64_t*>(dropout.drawn)) : 0);
  return scrambled(scrambled(uint32_t(seed) + flat_head) ^ uint32_t(seed >> 32));
}

// Dropout's choice depends on the query and the key alone, whichever of them is the row.
template <Pass P>
class Lottery {
 public:
  // The row and column are those of the thread's first value.
  __device__ Lottery(const Dropout& dropout, uint32_t key, int row, int column)
      : start_(key + row * kRow + column * kColumn), threshold_(dropout.threshold) {}

  __device__ bool keeps(int i) const {
    return scrambled(start_ + 8 * row_of(i) * kRow + column_of(i) * kColumn) >= threshold_;
  }

 private:
  static constexpr uint32_t kQuery = 0x9e3779b1, kKey = 0x85ebca77;
  static constexpr uint32_t kRow = P == Pass::keys ? kKey : kQuery, kColumn = P == Pass::keys ? kQuery : kKey;
  uint32_t start_, threshold_;
};

}  // namespace distfp8::attention
