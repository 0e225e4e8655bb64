// All that a recurrent layer does between its projections: the causal convolution and its SiLU, the queries' and keys'
// norms, the rule, and the gated RMS norm. The rule is the gated delta rule, KDA or Mamba-2, as `scan_rule.h` has them.
//
// One thread takes some tokens of a slice through all of it, in FP32, so nothing in between reaches memory. A slice is
// a key head with its value heads, or with an equal share of those. The threads do not show in the bits.
#pragma once

#include "kernels/scan.h"
#include "runtime/runtime.h"

namespace kt::scan {

// Forward saves the state after this many tokens, again and again. Backward recomputes what lies between.
inline constexpr Index kSavedEvery = 256;

// Mamba-2 calls the query, key, value, beta and skip C, B, x, dt and D. Its tensors are laid out as its checkpoints and
// caches have them: the convolution's channels are the values', keys', then queries', and its states are transposed.
enum class Rule : std::uint8_t { kDelta, kMamba };

// A call's inputs, or their gradients. A sequence's tokens follow each other, and so do a key head's slices and a
// slice's value heads. The first five are BF16 or FP32, with a unit stride in the last dimension, and the rest are
// dense FP32. Among the gradients, each slice has a key head of its own, and the caller sums those.
struct Tensors {
  View query;          // [tokens, key heads, key width], which must be a multiple of kWidthMultiple
  View key;            // the same
  View value;          // [tokens, slices, group x value width], with the same multiple
  View gate;           // the same
  View channel_decay;  // KDA's logarithms of the decays, [tokens, slices, key width], in place of the next
  View log_decay;      // [sequences, length, value heads]
  View beta;           // the same

  // Each weight has a gradient for each sequence, in place of the 1, or none. All but `taps` may be none.
  View taps;           // [1, taps, channels]: all the queries', keys', then values'
  View bias;           // [1, 1, channels], of the convolution
  View decay_weights;  // [1, 2, slices x key width]: the logarithms are then [0] * softplus(channel_decay + [1])
  View skip;           // [1, value heads]: how much of its value Mamba-2 adds to a token's output
  View norm_weight;    // [1, value width]. A gradient for each sequence and slice. Without it there is only the gate

  View history;  // [sequences, taps - 1, channels]: the convolution's earlier inputs, or none
  View state;    // [sequences x value heads, key width, value width], or none
};

struct Call {
  Tensors inputs;
  Rule rule = Rule::kDelta;
  Gate gate = Gate::kSilu;
  float epsilon = 0;  // of the RMS norm
  View saved;         // (length - 1) / kSavedEvery times the shape of `state`; forward needs none
};

// `output` is shaped as `value`. `final_state` is as `state`, or none.
void forward(Runtime& runtime, const Kernels& tier, const Call& call, const View& output, const View& final_state);

void backward(Runtime& runtime, const Kernels& tier, const Call& call, const View& grad_output,
              const View& grad_final_state, const Tensors& grads);

}  // namespace kt::scan
