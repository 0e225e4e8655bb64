// The indexer of sparse attention, which chooses the keys of each query. It holds the scores of a few queries at a
// time.
#pragma once

#include "kernels/table.h"
#include "runtime/runtime.h"

namespace kt {

// A key's score is the sum, over the query's heads, of weight x max(query . key, 0).
struct Indexer {
  View queries;  // BF16 [batch x length, heads, width]
  View keys;     // BF16 [batch, keys, width]
  View weights;  // FP32 [batch x length, heads]
  View spans;    // int64 [batch, length, 2]: the first key that each query may choose, and one past the last
};

// `selected` has the bytes of int32 [batch, length, budget]. Each query gets the keys with the highest scores in
// ascending order, and then -1 if its span has too few. Of equal scores, the earlier key wins.
void select_keys(Runtime& runtime, const Kernels& kernels, const Indexer& indexer, const View& selected);

}  // namespace kt
