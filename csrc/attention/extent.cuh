// What all attention kernels share: which rows see which columns, and which weights dropout keeps.
// A block's rows are its own side's tokens, and its columns the other side's.
// Of a thread's values, number i is in its row i / 2 % 2 and its column 8 (i / 4) + i % 2.
#pragma once

#include <algorithm>

#include "attention/heads.cuh"

namespace distfp8::attention {

__device__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

struct Document {
  int2 rows, columns;  // the first, and the end
  int low, high;       // a row sees the columns from low to high after it
  int number;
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

  // Of one side alone.
  static Extent of(const Heads& x, const Documents& documents) {
    return of(Pass::forward, x, x, {0, 0, documents.count, documents.bounds, documents.bounds});
  }

  // Its row in a `Table`. The tokens after the last document take that one's.
  __device__ int sequence(int entry, int document) const {
    return documents ? entry * documents + min(document, documents - 1) : entry;
  }

  __device__ int document_at(int row) const {
    return last_where([&](int document) { return cu_rows[document] <= row; });
  }

  // Document d's tiles are numbered from cu_rows[d] / height + d, which leaves room for all of them. The rows after the
  // last document are one more, with no columns. Some numbers have no tile.
  int tiles(int height) const { return ceil_div(rows, height) + documents; }

  // Makes `tile` count from the start of its document.
  __device__ __forceinline__ Document document_of(int height, int& tile) const {
    const int number = last_where([&](int document) { return cu_rows[document] / height + document <= tile; });
    int2 own = {0, rows}, other = {0, columns};
    if (documents) {
      const int next = min(number + 1, documents);
      own = {max(cu_rows[number], 0), next == number ? rows : min(cu_rows[next], rows)};
      other = {max(cu_columns[number], 0), min(cu_columns[next], columns)};
      tile -= own.x / height + number;
    }
    const int lead = bottom_right ? other.y - own.y : other.x - own.x;
    return {own, other, low + lead, high + lead, number};
  }

  template <class Holds>
  __device__ __forceinline__ int last_where(Holds holds) const {
    int document = 0;
    for (int end = documents + 1; end - document > 1;) {
      const int middle = (document + end) / 2;
      (holds(middle) ? document : end) = middle;
    }
    return document;
  }
};

// The order in which blocks take the tiles of all entries' heads. Within a section, those that are longest under a
// causal mask come first. Only the first section may be short.
struct Turns {
  int tiles, heads, section, last_section, items;

  static Turns of(int tiles, int heads, const WorkOrder& order) {
    const int last_section = std::min(order.last_section, heads);
    return {tiles, heads, std::min(order.section, last_section), last_section, tiles * heads};
  }

  // The head, and the tile of queries or of `keys`.
  __device__ int2 at(int item, bool keys) const {
    uint32_t turn = items - 1 - item, after = 0, width = last_section;  // all three count from the end
    if (turn >= width * tiles) {
      const uint32_t each = section * tiles, before_last = turn - width * tiles;
      after = width + before_last / each * section, turn = before_last % each;
      width = min(section, heads - after);
    }
    return {int(after + turn % width), int(keys ? tiles - 1 - turn / width : turn / width)};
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
