// Attention, with grouped queries, in memory that is linear in the length. No bit depends on the number of threads.
#pragma once

#include "kernels/table.h"
#include "runtime/runtime.h"

namespace kt {

inline constexpr Index kMaxHeadWidth = 512;

// Queries, keys, values, the output and their gradients are BF16, [batch x length, heads, width].
struct Attention {
  View queries;
  View keys;
  View values;
  View spans;      // int64 [batch, queries, 2]: the first key that each query sees, and one past its last
  View present{};  // uint8 [batch, keys]: no query sees a key that has a zero
  View sinks{};    // [heads]: one more score in each softmax, which has no value
  float scale = 1;
  // The bytes of int32 [batch, queries, any count]: keys that each query sees besides, in any order. A number that is
  // no key's stands for nothing. During a call, these take one more bit for each query and key.
  View selected{};
};

// `log_sums` is FP32 [batch, heads, queries]: the base-2 logarithm of each softmax's sum. A query that sees nothing
// gets an output of zero.
void attention_forward(Runtime& runtime, const Kernels& kernels, const Attention& attention, const View& output,
                       const View& log_sums);

struct AttentionGradients {
  View queries;
  View keys;
  View values;
  View deltas;  // like `log_sums`: each output's dot product with its gradient, from which the sinks' gradient follows
};

void attention_backward(Runtime& runtime, const Kernels& kernels, const Attention& attention, const View& output,
                        const View& log_sums, const View& grad_output, const AttentionGradients& gradients);

}  // namespace kt
