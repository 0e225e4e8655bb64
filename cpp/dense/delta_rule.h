// All that a gated delta layer does between its projections: the causal convolution and its SiLU, the queries' and
// keys' norms, the rule, and the gated RMS norm. One thread takes a key head of a sequence through all of it, in FP32,
// so nothing in between reaches memory and the threads do not show in the bits.
#pragma once

#include "kernels/delta.h"
#include "runtime/runtime.h"

namespace kt::delta {

// Forward saves the state after this many tokens, again and again. Backward recomputes what lies between.
inline constexpr Index kSavedEvery = 256;

// A call's inputs, or their gradients. A sequence's tokens follow each other, and so do a key head's value heads. The
// first four are BF16 or FP32, with a unit stride in the last dimension, and the rest are dense FP32.
struct Tensors {
  View query;      // [tokens, key heads, key width], which must be a multiple of kWidthMultiple
  View key;        // the same
  View value;      // [tokens, key heads, group x value width], with the same multiple
  View gate;       // the same
  View log_decay;  // [sequences, length, value heads]
  View beta;       // the same
  View taps;       // [1, taps, channels]: all the queries', keys', then values'. A gradient for each sequence, or none
  View norm_weight;  // [1, value width]. A gradient for each sequence and key head, or none
  View history;      // [sequences, taps - 1, channels]: the convolution's earlier inputs, or none
  View state;        // [sequences x value heads, key width, value width], or none
};

struct Call {
  Tensors inputs;
  Gate gate = Gate::kSilu;
  float epsilon = 0;  // of the RMS norm
  View saved;  // [(length - 1) / kSavedEvery x sequences x value heads, key width, value width]; forward needs none
};

// `output` is shaped as `value`. `final_state` is as `state`, or none.
void forward(Runtime& runtime, const Kernels& tier, const Call& call, const View& output, const View& final_state);

void backward(Runtime& runtime, const Kernels& tier, const Call& call, const View& grad_output,
              const View& grad_final_state, const Tensors& grads);

}  // namespace kt::delta
