// The pooling with which compressed attention makes one key of each group of tokens.
#pragma once

#include "kernels/table.h"
#include "runtime/runtime.h"

namespace kt {

// Each column of a key is the mean of the group's values, weighted by the softmax of their gates plus the bias.
// If the values are twice as wide as the keys, groups overlap: the first half of a group's columns goes into the next
// group's key, and the second half into its own.
struct TokenGroups {
  View values;  // BF16 [batch x groups, tokens of a group, width], as are the gates and both gradients
  View gates;
  View bias;  // FP32 [tokens of a group, width]
};

// `keys` is BF16 [batch, groups, width or half of it]. With room for the two gradients, `keys` holds its own gradient
// instead, and is read.
void pool_groups(Runtime& runtime, const Kernels& kernels, const TokenGroups& groups, const View& keys,
                 const View& grad_values, const View& grad_gates);

}  // namespace kt
